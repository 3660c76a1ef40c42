"""When checkpoints are written, also in the background, and that no save harms an earlier one."""

import math
import resource
import signal
import threading
from functools import partial
from pathlib import Path

import pytest
import torch

import core
import cpt
from bench.patching import patch_everywhere
from interop.export import hf_folder as export
from runtime.files import write_atomically
from tests.helpers import (
    CPU,
    TINY,
    assert_same_weights,
    hf_folder,
    lively_model,
    load,
    rows_with_targets,
    run_settings,
    train,
)
from tests.processes import Job, at, impatient, signalled, slow_disk, stuck
from tests.runtime.helpers import Parts, contents

FLAGS = {"max_steps": 9, "save_every": 4, "eval_every": 4, "keep_every": 4, "vocab_size": 64}


def test_a_lost_last_pt_does_not_cost_a_better_best_pt(tokens, capsys):
    train(tokens, max_steps=20)
    Path("out/last.pt").unlink()
    train(tokens, max_steps=2)
    assert "starts again" in capsys.readouterr().err
    assert load("out/best.pt")["step"] == 20


def test_a_full_disk_leaves_the_previous_checkpoint(tokens):
    train(tokens, max_steps=2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path("out/last.pt").stat().st_size // 2 + 20_000, limits[1]))
    try:
        with pytest.raises(core.UserError, match=r"cannot write out/last\.pt"):
            train(tokens, max_steps=4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (load()["step"], list(Path("out").glob("*.tmp"))) == (2, [])
    assert len(train(tokens, max_steps=4)) == 4


@pytest.mark.parametrize("save_every", [2, 0])
def test_weights_that_are_not_finite_never_replace_a_checkpoint(tokens, at_step, save_every):
    train(tokens, max_steps=2)
    before = {path: content for path, content in contents().items() if path.suffix == ".pt"}
    at_step[3] = lambda training: training.model.norm.weight.data.fill_(math.nan)
    with pytest.raises(core.UserError, match=r"finite.*lower --lr"):
        train(tokens, max_steps=30, eval_every=1, save_every=save_every)
    assert before.items() <= contents().items()


@pytest.mark.parametrize(("save_s", "interval"), [(1, 120), (10, 500), (99, 1800)])
def test_the_checkpointer_saves_by_the_clock_in_a_fiftieth_of_the_time(save_s, interval):
    parts = Parts()
    checkpointer, parts.now = parts.checkpointer(), save_s
    checkpointer.save_last()
    for seconds, expected in ((interval - 1, False), (interval + 1, True)):
        parts.now = save_s + seconds
        checkpointer.update_state(checkpointer.control_flags())
        assert checkpointer.is_due == expected
    checkpointer.close()


def test_the_checkpointer_saves_a_whole_update_and_never_half_of_one():
    parts = Parts()
    checkpointer = parts.checkpointer()
    with checkpointer.deferred():
        parts.state.step = 1
    checkpointer.emergency_save()
    with checkpointer.deferred():
        parts.state.step = 2
    with pytest.raises(KeyError), checkpointer.deferred():
        raise KeyError
    checkpointer.emergency_save()
    checkpointer.close()
    resumed = Parts()
    resumed.checkpointer().close()
    assert (load()["step"], resumed.state.step, resumed.state.is_midway) == (1, 1, True)


@pytest.fixture
def held_until_step_7(monkeypatch):
    """A write from another thread waits until step 7 begins. Gives the names of the files that were so written."""
    released, names, step, write = threading.Event(), [], core.Run.train_step, write_atomically

    def train_step(run):
        if run.step == 6:
            released.set()
        step(run)

    def held(plain, path, *rest, **options):
        if threading.current_thread() is not threading.main_thread():
            assert released.wait(60)
            names.append(path.name)
        return plain(path, *rest, **options)

    monkeypatch.setattr(core.Run, "train_step", train_step)
    patch_everywhere("write_atomically", partial(held, write), monkeypatch.setattr)
    monkeypatch.setattr(export, "replace_folder", partial(held, export.replace_folder))
    return names


@pytest.mark.parametrize("tied", [False, True])
def test_training_continues_and_the_files_hold_the_step_that_they_were_saved_at(tokens, held_until_step_7, tied):
    flags = FLAGS | {"schedule": "constant", "tie_embeddings": tied}
    with pytest.MonkeyPatch.context() as patch:
        patch_everywhere("discard", lambda _: None, patch.setattr)  # keeps previous.pt
        train(tokens, **flags | {"max_steps": 7})
    assert held_until_step_7[:3] == ["best.pt", "step_4.pt", "last.pt"]
    train(tokens, out="four", **flags | {"max_steps": 4})
    assert_same_weights("four/last.pt", "out/step_4.pt")
    saved, expected = (load(path)["resume"]["optimizer"] for path in ("out/previous.pt", "four/last.pt"))
    torch.testing.assert_close(saved, expected, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_exported_folders_are_written_behind_training_too(text, held_until_step_7, family):
    hf_folder("hf", family)
    flags = CPU | {"base": "hf", "data": text, "seq_len": 32, "global_tokens": 32, "save_every": 4, "lr": 0.01}
    flags |= {"schedule": "constant", "warmup_steps": 0, "eval_every": 0}
    cpt.main(out="out", max_steps=7, **flags)
    assert held_until_step_7[:2] == ["step-000004", "last.pt"]
    cpt.main(out="four", max_steps=4, **flags)
    assert len({Path(out, "step-000004/model.safetensors").read_bytes() for out in ("out", "four")}) == 1
    assert Path("out/latest").resolve().name == "step-000007"


def test_without_room_on_the_host_for_copies_it_waits_for_the_disk(tokens, held_until_step_7, monkeypatch):
    patch_everywhere("bytes_available", lambda *_: 2**20, monkeypatch.setattr)
    train(tokens, **FLAGS)
    assert (held_until_step_7, load()["step"]) == ([], 9)


def test_a_recipe_may_read_what_it_saved_and_best_pt_once_it_has_waited(monkeypatch):
    patch_everywhere("write_atomically", write_atomically, monkeypatch.setattr)
    slow_disk(0.05)
    rows, settings = rows_with_targets([9]), run_settings(seq_len=128, global_tokens=128, max_steps=2)
    with core.Run(lively_model(), None, rows, settings) as run:
        for step in run:
            run.train_step()
            run.record({"val_loss": 1 / step})
            run.wait_for_saves()
            assert load("out/best.pt")["step"] == step
            run.save("mine.pt")
            assert load("mine.pt")["step"] == step
        assert load("out/best.pt")["step"] == load()["step"] == 2


def test_a_write_that_fails_stops_the_run_with_its_steps_saved(tokens, held_until_step_7, monkeypatch):
    plain, flags = core.Run.evaluate, FLAGS | {"max_steps": 40}
    with monkeypatch.context() as patch, pytest.raises(core.UserError, match=r"cannot write out/step_4\.pt"):
        patch.setattr(core.Run, "evaluate", lambda *given: Path("out/step_4.pt").mkdir(exist_ok=True) or plain(*given))
        train(tokens, **flags)
    assert held_until_step_7 == ["best.pt", "step_4.pt"]  # and not the last.pt that was waiting behind it
    assert load()["step"] in (7, 8)
    for out in ("out", "whole"):
        train(tokens, out=out, **flags | {"keep_every": 0, "save_every": 0, "eval_every": 8})
    assert_same_weights("whole/last.pt", "out/last.pt")


def slow_then(plant):
    slow_disk(0.3)
    plant()


@pytest.mark.parametrize("actions", [[signalled(signal.SIGTERM)], [impatient, signalled(signal.SIGTERM), stuck]])
def test_a_signal_says_saved_only_when_the_disk_has_it_all(tokens, actions):
    plant = partial(slow_then, at("stepping", 5, *actions))
    printed = Job("pretrain", 1, plant, data=tokens, **TINY, **FLAGS).wait(143)
    assert f"Stopped and saved at step {load()['step']}." in printed
    assert load("out/step_4.pt")["step"] == load("out/best.pt")["step"] == 4


def test_a_kill_while_writes_are_waiting_loses_none_of_their_files(tokens):
    train(tokens, out="whole", **FLAGS)
    plant = partial(slow_then, at("stepping", 9, signalled(signal.SIGKILL)))
    Job("pretrain", 1, plant, data=tokens, **TINY, **FLAGS).wait(-signal.SIGKILL)
    assert (load()["step"], Path("out/step_8.pt").exists()) == (4, False)
    train(tokens, **FLAGS)
    for name in ("step_4.pt", "step_8.pt", "best.pt", "last.pt"):
        assert_same_weights(f"whole/{name}", f"out/{name}")
