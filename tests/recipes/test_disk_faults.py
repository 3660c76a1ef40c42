"""Writes fail and saves are damaged, as in docs/reliability.md. `make soak` runs more cases."""

import fcntl
import itertools
import multiprocessing
import os
import shutil
from functools import partial
from pathlib import Path
from signal import SIGKILL

import pytest

import core
from runtime.overwriting import saves_in
from tests import processes
from tests.helpers import load, train
from tests.processes import Job, at, bug, signalled, stuck, written
from tests.recipes.helpers import RECIPES, assert_same_run, essence, here, reports

soak = pytest.mark.soak


@pytest.mark.parametrize("how", ["full", "forbidden"])
@pytest.mark.parametrize(
    ("recipe", "stride"), [("cpt", 13), *(pytest.param(recipe, 1, marks=soak) for recipe in RECIPES)]
)
def test_each_write_that_fails_is_explained_and_the_run_resumes(flags_of, whole, recipe, stride, how, record_property):
    changes = {"max_steps": 3, "save_every": 1, "eval_every": 2, "keep_every": 3, "sample_every": 0}
    flags = flags_of[recipe] | changes
    for first in itertools.count(stride, stride):
        shutil.rmtree("out", ignore_errors=True)
        job = Job(recipe, 1, partial(processes.fail_writes, first, how), **flags)
        printed = job.wait(None)
        if job.processes[0].exitcode == 0:
            break
        assert printed.splitlines()[-1].startswith("error: cannot "), printed
        assert "Traceback" not in printed
        saves = [load(path)["step"] for path in saves_in(Path("out"))]
        resumed = Job(recipe, **flags).wait()
        assert f"resuming at step {saves[0]}" in resumed if saves else "resuming" not in resumed
        assert_same_run(whole(recipe, **changes).out)
        record_property(f"writes failed in turn, disk {how}", 1)
    assert first > (10 if recipe == "grpo" else 20)  # which writes no cache


def test_room_for_checkpoints_is_checked_before_step_1(tokens, monkeypatch, capsys):
    train(tokens, max_steps=2, out="first")
    peak = 2 * sum(Path("first", name).stat().st_size for name in ("last.pt", "best.pt"))

    def with_free(n_bytes, **flags):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(2**40, 0, n_bytes))
        return train(tokens, **{"max_steps": 4} | flags)

    with pytest.raises(core.UserError, match=r"lacks .* for the checkpoints"):
        with_free(0.8 * peak)
    assert not list(Path("out").glob("*.pt"))
    with_free(0.5 * peak, out="first")  # what it has written counts
    with_free(peak)
    assert "lacks" not in capsys.readouterr().err
    with_free(peak, out="kept", keep_every=1)
    assert "for snapshots" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_damaged_last_pt_falls_back_to_the_save_before(flags_of, whole, recipe, capsys):
    Job(recipe, 1, at("stepping", 8, written, signalled(SIGKILL)), **flags_of[recipe]).wait(-SIGKILL)
    os.truncate("out/last.pt", 9000)
    shutil.copytree("out", "copy", symlinks=True)
    here(recipe, flags_of[recipe])
    assert "last.pt is damaged or gone: going back to step 3" in capsys.readouterr().err
    assert_same_run(whole(recipe).out)
    here(recipe, flags_of[recipe] | {"out": "other", "resume_from": "copy"})
    assert essence(Path("other/last.pt")) == essence(Path("out/last.pt"))


def test_a_disk_without_links_keeps_the_save_before_too(tokens, monkeypatch):
    monkeypatch.setattr(os, "link", lambda *_: os.readlink("out"))
    monkeypatch.setattr(core.Run, "evaluate", lambda *_: bug())
    with pytest.raises(KeyError):
        train(tokens, max_steps=5, save_every=2)
    assert [load(path)["step"] for path in saves_in(Path("out"))] == [5, 4]


def test_a_damaged_best_pt_is_reported_and_written_anew(tokens, capsys):
    train(tokens, max_steps=2)
    os.truncate("out/best.pt", 9000)
    train(tokens, max_steps=3)
    assert ("best.pt is damaged" in capsys.readouterr().err, load("out/best.pt")["step"]) == (True, 3)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_second_run_in_one_out_is_refused_and_a_dead_ones_lock_is_not_in_the_way(flags_of, whole, recipe):
    reader, writer = multiprocessing.Pipe(duplex=False)
    first = Job(recipe, 1, at("stepping", 5, written, partial(writer.send, "here"), stuck), **flags_of[recipe])
    assert next(reports(reader))
    for overwrite in (False, True):
        with pytest.raises(core.UserError, match="another run is using --out=out"):
            here(recipe, flags_of[recipe] | {"overwrite": overwrite})
    first.send(SIGKILL)
    first.wait(-SIGKILL)
    assert load()["step"] == 3
    here(recipe, flags_of[recipe])
    assert_same_run(whole(recipe).out)


def test_a_disk_without_locks_gets_a_warning(tokens, monkeypatch, capsys):
    monkeypatch.setattr(fcntl, "flock", lambda *_: os.close(-1))
    assert len(train(tokens, max_steps=1)) == 1
    assert "has no locks" in capsys.readouterr().err
