"""What docs/reliability.md promises about faults, for each training recipe. `make soak` runs many more cases."""

import fcntl
import importlib
import itertools
import json
import math
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import time
from collections import namedtuple
from contextlib import suppress
from functools import partial
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM

import numpy as np
import pytest
import torch

import core
from loaders import source, tokenizing
from tests import processes
from tests.helpers import CPU, ROOT, TINY, column, command, load, prose, read_log, train, untimed, write_jsonl
from tests.processes import (
    Job,
    at,
    bug,
    ctrl_c_twice,
    forked,
    impatient,
    poison,
    signalled,
    slow_passes,
    stuck,
    written,
)

RECIPES = ["pretrain", "cpt", "sft", "finetune_mix", "dpo", "grpo"]
soak = pytest.mark.soak


@pytest.fixture(scope="session")
def flags_of(base, tmp_path_factory):
    """For each recipe, a short run that does all that the recipe can do between steps."""
    data = tmp_path_factory.mktemp("data")
    (data / "story.txt").write_text(prose(100), encoding="utf-8")
    (data / "probes.csv").write_text("year,sentence,phrase\n2020,the cat sat on the mat,mat\n")
    for name, seed in (("news", 1), ("web", 2)):
        write_jsonl(data / f"corpus/{name}/a.jsonl", [{"text": text} for text in prose(60, seed).split("\n\n")])
    turns = [[{"role": "user", "content": f"cat {n}"}, {"role": "assistant", "content": "a dog"}] for n in range(60)]
    write_jsonl(data / "chats.jsonl", [{"messages": messages} for messages in turns])
    write_jsonl(
        data / "pairs.jsonl", [{"prompt": f"cat {n}", "chosen": "a dog", "rejected": "a mat"} for n in range(60)]
    )
    (data / "reward.py").write_text("def reward(completions): return [text.count('a') for text in completions]")
    sampling = {"reward": data / "reward.py", "max_new_tokens": 6, "group_size": 3, "sample_every": 5}
    shared = CPU | {"out": "out", "max_steps": 12, "eval_every": 4, "save_every": 3, "log_every": 1, "patience": 0}
    tuning = shared | {"base": base, "seq_len": 32, "global_tokens": 192, "val_docs": 4}
    return {
        "pretrain": TINY | shared | {"data": data / "story.txt", "vocab_size": 300, "global_tokens": 96},
        "cpt": tuning | {"data": data / "corpus", "probes": data / "probes.csv", "export_hf": True, "keep_last": 2},
        "sft": tuning | {"data": data / "chats.jsonl", "export_hf": True, "keep_every": 5, "sample_every": 0},
        "finetune_mix": tuning | {"data": f"{data / 'corpus/news'},{data / 'chats.jsonl'}", "steps_per_round": 5},
        "dpo": tuning | {"data": data / "pairs.jsonl", "sample_every": 0},
        "grpo": tuning | sampling | {"data": data / "chats.jsonl"},
    }


def here(recipe, flags):
    importlib.import_module(recipe).main(**flags)


@pytest.fixture(scope="session")
def whole(flags_of, tmp_path_factory):
    """Gives the `out` of a run that nothing disturbed, and how long each call of each phase took in it."""
    known = {}

    def of(recipe, ranks=1, **changes):
        if (key := repr((recipe, ranks, changes))) not in known:
            folder, (reader, writer) = tmp_path_factory.mktemp("whole"), multiprocessing.Pipe(duplex=False)
            job = Job(recipe, ranks, partial(processes.journal, writer), [folder] * ranks, **flags_of[recipe] | changes)
            writer.close()
            events, seconds = [(phase, time.monotonic()) for phase in reports(reader)], {}
            for (phase, start), (_, stop) in itertools.pairwise(events):
                seconds.setdefault(phase, []).append(stop - start)
            job.wait()
            known[key] = namedtuple("Whole", "out seconds")(folder / "out", seconds)
        return known[key]

    return of


def reports(pipe):
    with suppress(EOFError):
        while pipe.poll(90):
            yield pipe.recv()


def essence(path):
    """A file's content, but for timings and the folder of the data."""
    if path.name == "log.csv":
        return untimed(read_log(path.parent))
    if path.name == "settings.json":  # it lists the libraries that the process has imported
        return json.loads(path.read_text()) | {"versions": None}
    if path.name == "about.json":  # it names text files by their paths, and data may move
        about = json.loads(path.read_text())
        return about | {"text files": [(Path(name).name, *span) for name, *span in about["text files"]]}
    if path.suffix != ".pt":
        return os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
    saved = load(path)
    saved["val_loss"] = repr(saved.get("val_loss"))  # grpo.py's is NaN
    if resume := saved.get("resume"):
        resume["state"] = {name: value for name, value in resume["state"].items() if not name.endswith("_s")}
        resume["log"] = untimed(json.loads(resume["log"]))
        del resume["settings"]  # they name the folders; settings.json is compared
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.numpy().tobytes(), saved)


def assert_same_run(expected, got="out", but=()):
    """The same files, hidden ones too, with the same bits."""
    one, other = (
        {path.relative_to(out): essence(path) for path in Path(out).rglob("*") if not any(w in str(path) for w in but)}
        for out in (expected, got)
    )
    assert sorted(one) == sorted(other)
    assert [name for name in one if one[name] != other[name]] == []


# kill -9 --------------------------------------------------------------------------------------------------------------

PHASES = ["tokenizing", "stepping", "evaluating", "saving", "exporting"]
QUICK_KILLS = {("pretrain", 0), ("finetune_mix", 1), ("sft", 2), ("pretrain", 3), ("cpt", 4), ("sft", 8), ("cpt", 23)}
QUICK_KILLS |= {("dpo", 1), ("dpo", 22), ("grpo", 1), ("grpo", 21)}


def kill_at_random(job_with, seconds, phase, rng):
    """Kills all ranks at a random moment within a random call of the phase. Returns where rank 0 really was."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    job, call = job_with(partial(processes.journal, writer)), rng.randrange(len(seconds[phase]))
    writer.close()
    heard = reports(reader)
    if next(itertools.islice(filter(phase.__eq__, filter(None, heard)), call, None), None):
        time.sleep(rng.random() * seconds[phase][call])
        job.send(SIGKILL)
    last = [phase, *heard][-1]
    job.wait(None)
    return job.processes[0].exitcode == -SIGKILL and (last or "between those")


@pytest.mark.parametrize(
    ("recipe", "seed"),
    [pytest.param(r, n, marks=[] if (r, n) in QUICK_KILLS else soak) for r in RECIPES for n in range(25)],
)
def test_a_run_killed_at_random_ends_as_if_whole(flags_of, whole, recipe, seed, record_property):
    ranks, rng = 1 + (seed >= 17), random.Random(f"{recipe} {seed}")
    extra = {"dropout": 0.1} if recipe == "pretrain" else {"lora_rank": 2} if 5 <= seed < 10 else {}
    changes = extra | ({"shard": True} if seed >= 21 else {})
    expected, flags = whole(recipe, ranks, **changes), flags_of[recipe] | changes
    first = PHASES[seed % 5] if PHASES[seed % 5] in expected.seconds else "saving"
    for phase in (first, rng.choice(PHASES[1:4])):  # the resumed run is killed too, if it gets that far
        if place := kill_at_random(partial(Job, recipe, ranks, **flags), expected.seconds, phase, rng):
            record_property(f"kills while {place}", 1)
    Job(recipe, ranks, **flags).wait()
    assert_same_run(expected.out)
    record_property("killed runs that ended bit for bit", 1)


def test_what_a_killed_run_left_half_written_is_cleared_and_nothing_else(tokens):
    train(tokens, max_steps=2)
    before = {*Path("out").iterdir(), Path("out/notes.tmp")}
    for name in (
        "best.pt.tmp",
        "step_7.pt.tmp",
        ".step-000007.tmp/a",
        ".step-000003.old/a",
        "notes.tmp",
        "previous.pt",
    ):
        Path("out", name).parent.mkdir(exist_ok=True)
        Path("out", name).touch()
    train(tokens, max_steps=2)
    assert set(Path("out").iterdir()) == before


# Signals --------------------------------------------------------------------------------------------------------------

FOLDERS = ("step-0", "latest")  # a signal exports one more


@pytest.mark.parametrize(
    ("recipe", "number", "ranks", "signalled_ranks"),
    [
        pytest.param(recipe, number, ranks, chosen, marks=[] if place == RECIPES.index(recipe) else soak)
        for recipe in RECIPES
        for place, (number, ranks, chosen) in enumerate(
            [(SIGINT, 2, [1]), (SIGTERM, 1, [0]), (SIGINT, 1, [0]), (SIGTERM, 2, [0, 1]), (SIGINT, 2, [0])]
        )
    ],
)
def test_a_signal_ends_the_step_and_saves_once(flags_of, whole, recipe, number, ranks, signalled_ranks):
    plant = at("stepping", 2, signalled(number), ranks=signalled_ranks)
    printed = Job(recipe, ranks, plant, **flags_of[recipe]).wait(128 + number)
    assert "Stopped and saved at step 2. Run the same command to resume." in printed
    assert (load()["step"], Path("out/previous.pt").exists()) == (2, False)
    Job(recipe, ranks, **flags_of[recipe]).wait()
    assert_same_run(whole(recipe, ranks).out, but=FOLDERS)


@pytest.mark.parametrize(
    ("recipe", "place", "call", "step"),
    [
        ("sft", "stepping", 6, 5),
        ("cpt", "stepping", 3, 2),
        ("pretrain", "evaluating", 3, 12),
        ("finetune_mix", "evaluating", 6, 5),
    ],
)
def test_a_step_or_evaluation_that_outlasts_the_grace_period_is_not_waited_for(
    flags_of, whole, recipe, place, call, step
):
    plant = at(place, call, impatient, signalled(SIGTERM), stuck)
    assert f"Stopped and saved at step {step}." in Job(recipe, 1, plant, **flags_of[recipe]).wait(128 + SIGTERM)
    here(recipe, flags_of[recipe])
    assert_same_run(whole(recipe).out)


@pytest.mark.parametrize(("shard", "codes"), [(False, (143, 1)), (True, (143, 143))])
def test_several_ranks_save_in_the_middle_of_a_long_step(flags_of, whole, shard, codes):
    changes = {"shard": shard, "batch_size": 1, "eval_every": 0}
    flags = flags_of["pretrain"] | changes
    Job("pretrain", 2, partial(slow_passes, signal_in=3 * 4 + 2), **flags).wait(*codes)
    assert load()["step"] == 4
    Job("pretrain", 2, **flags).wait()
    assert_same_run(whole("pretrain", 2, **changes).out)


def test_a_signal_in_the_last_step_lets_the_run_finish_and_still_stops_a_chain_of_commands(flags_of, whole):
    assert "Finished" in Job("pretrain", 1, at("stepping", 12, signalled(SIGINT)), **flags_of["pretrain"]).wait(130)
    assert_same_run(whole("pretrain").out)


def test_a_second_ctrl_c_exits_at_once(flags_of):
    Job("pretrain", 1, at("stepping", 5, written, ctrl_c_twice, stuck), **flags_of["pretrain"]).wait(130)
    assert load()["step"] == 3


def test_a_notebook_gets_an_error_and_its_own_signal_handlers_back(tokens, monkeypatch):
    monkeypatch.setattr(core, "GRACE_S", 0.05)
    monkeypatch.setitem(sys.modules, "ipykernel", core)
    handler, plain = core.signal.getsignal(SIGINT), core.Run.evaluate

    def endless(*_):
        core.signal.raise_signal(SIGINT)
        for _ in range(3000):
            time.sleep(0.01)

    monkeypatch.setattr(core.Run, "evaluate", endless)
    with pytest.raises(core.UserError, match="saved at step 2"):
        train(tokens, max_steps=2)
    assert core.signal.getsignal(SIGINT) == handler
    monkeypatch.setattr(core.Run, "evaluate", plain)
    assert [bool(row["val_loss"]) for row in train(tokens, max_steps=2)] == [False, True]


# Ranks and nodes ------------------------------------------------------------------------------------------------------


def assert_same_losses(expected, got="out"):
    for name in ("iter", "tokens", "train_loss", "val_loss", "grad_norm"):
        assert column(read_log(got), name) == pytest.approx(column(read_log(expected), name), abs=1e-4), name


@pytest.mark.parametrize("recipe", ["pretrain", "sft", *(pytest.param(r, marks=soak) for r in ("cpt", "finetune_mix"))])
def test_a_run_goes_on_with_any_ranks_and_batch_sharded_or_not(flags_of, whole, recipe):
    for ranks, changes in ((2, {"shard": True}), (3, {"batch_size": 1}), (3, {"shard": True})):
        Job(recipe, ranks, at("stepping", 3, signalled(SIGTERM)), **flags_of[recipe] | changes).wait(143)
    here(recipe, flags_of[recipe] | {"shard": True, "batch_size": 2})
    assert_same_losses(whole(recipe).out)


@pytest.mark.parametrize("recipe", [pytest.param(r, marks=[] if r == "cpt" else soak) for r in RECIPES])
@pytest.mark.parametrize(("action", "code"), [(bug, 1), (signalled(SIGKILL), -SIGKILL)], ids=["raises", "dies"])
def test_a_rank_that_fails_ends_the_others_and_no_step_is_lost(flags_of, whole, recipe, action, code):
    job = Job(recipe, 2, at("stepping", 6, action, ranks=[1]), **flags_of[recipe])
    first = job.wait(1, code)
    assert ("a bug on this rank" in job.printed[1]) == (action is bug)
    assert "rank 0 cannot reach the others" in first
    assert ("Traceback" in first, load()["step"]) == (False, 5)
    Job(recipe, 2, **flags_of[recipe]).wait()
    assert_same_run(whole(recipe, 2).out)


RESTARTING = f"""
import os, sys, time; sys.path.insert(0, {str(ROOT)!r})
import core, pretrain
from tests.processes import at, bug
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    at("stepping", 6, bug, ranks=[1])()
else:
    time.sleep(2 * core.rank())  # rank 0 finds only rank 1's old address
core.run_script(pretrain.main)
"""


def test_torchrun_restarts_a_failed_run_from_its_save_even_under_overwrite(flags_of, whole):
    Path("failing.py").write_text(RESTARTING)
    arguments = command(Path("failing.py").resolve(), 2, overwrite=True, **flags_of["pretrain"])
    done = forked([*arguments[:3], "--max-restarts=1", *arguments[3:]])
    assert "a bug on this rank" in done.stderr
    assert "resuming at step" in done.stdout
    assert_same_run(whole("pretrain", 2).out, but=["settings.json"])


LATE_THREAD = f"""
import contextlib, os, sys, threading, time; sys.path.insert(0, {str(ROOT)!r})
import torch, torch.distributed as dist
import core, pretrain
from tests.processes import at, bug
if os.environ["ENDING"] == "fails":
    at("stepping", 2, bug)()
with contextlib.suppress(KeyError):
    core.run_script(pretrain.main)

class SlowToFree:
    def __del__(self):
        print("freed by gloo:", threading.current_thread() is not threading.main_thread(), flush=True)
        freeing.set()
        time.sleep(0.02)

freeing, last = threading.Event(), torch.ones(1)
if core.rank() == 0:  # it lets go of the tensor before rank 1 joins in, so gloo's thread holds it last
    last.extra = SlowToFree()
    dist.all_reduce(last, async_op=True)
    del last
    dist.send(torch.ones(1), 1)
    freeing.wait(60)
else:
    dist.recv(last, 0)
    dist.all_reduce(last)
"""


@pytest.mark.parametrize("ending", [pytest.param("finishes", marks=soak), "fails"])
def test_a_rank_does_not_abort_if_gloo_still_frees_a_tensor_as_it_exits(flags_of, ending, monkeypatch):
    monkeypatch.setenv("ENDING", ending)
    Path("late.py").write_text(LATE_THREAD)
    done = forked(command(Path("late.py").resolve(), 2, **flags_of["pretrain"] | {"max_steps": 2}))
    assert "freed by gloo: True" in done.stdout
    assert ("Finished at step 2" in done.stdout) == (ending == "finishes")


def test_a_restart_still_overwrites_a_run_that_this_launch_has_not_replaced_yet(tokens, monkeypatch):
    train(tokens, max_steps=4)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert [len(train(tokens, max_steps=steps, overwrite=True)) for steps in (3, 2, 1)] == [3, 3, 3]


@pytest.mark.parametrize("recipe", [pytest.param(r, marks=[] if r == "finetune_mix" else soak) for r in RECIPES])
def test_nodes_need_share_no_folder(flags_of, whole, recipe):
    for node in "ab":
        Path(node).mkdir()
    Job(recipe, 2, at("stepping", 5, signalled(SIGTERM), ranks=[1]), "ab", **flags_of[recipe]).wait(143)
    Job(recipe, 2, None, "ab", **flags_of[recipe]).wait()
    assert_same_run(whole(recipe, 2).out, "a/out", but=FOLDERS)
    assert [path.name for path in Path("b").glob("out/*")] == ([] if recipe == "grpo" else ["cache"])


@soak
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("nodes", ["aa", "ab"])
def test_two_torchruns_on_loopback_stop_at_ctrl_c_and_resume(flags_of, whole, recipe, nodes):
    changes = {"max_steps": 150, "eval_every": 50, "save_every": 50, "keep_every": 0}

    def start(port):
        meeting = ["--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
        script = command(f"{recipe}.py", **flags_of[recipe] | changes)[1:]
        for number, node in enumerate(nodes):
            Path(node).mkdir(exist_ok=True)
            arguments = [sys.executable, "-m", "torch.distributed.run", *meeting, f"--node_rank={number}", *script]
            yield subprocess.Popen(arguments, cwd=node, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    first, second = start(processes.free_port())
    next(line for line in first.stdout if line.startswith("step 3/"))
    second.send_signal(SIGINT)
    assert all("Run the same command to resume" in node.communicate(timeout=90)[0] for node in (first, second))
    resumed = list(start(processes.free_port()))
    assert "resuming at step" in resumed[0].communicate(timeout=200)[0]
    assert [node.wait(90) for node in resumed] == [0, 0]
    assert_same_run(whole(recipe, 2, **changes).out, "a/out", but=FOLDERS)


def test_a_node_with_other_data_is_refused(tokens):
    for node in "ab":
        shutil.copytree(tokens, f"{node}/tokens")
    os.truncate("b/tokens/train.bin", 2000)
    job = Job("pretrain", 2, None, "ab", data="tokens", vocab_size=64, **TINY)
    job.wait(1)
    assert all("rank 1 differs from rank 0 in data" in printed for printed in job.printed)


def test_a_gradient_that_is_not_finite_on_one_rank_skips_the_step_on_all(flags_of):
    for shard in (False, True):
        flags = flags_of["pretrain"] | {"shard": shard, "keep_every": 1, "max_steps": 4, "overwrite": True}
        assert "step 3 is skipped" in Job("pretrain", 2, partial(poison, [3]), **flags).wait()
        weights = [essence(Path(f"out/step_{step}.pt"))["model"] for step in (2, 3, 4)]
        assert weights[0] == weights[1] != weights[2]
        assert math.isfinite(column(read_log(), "val_loss")[-1])


@pytest.mark.parametrize("recipe", [pytest.param(r, marks=[] if r == "sft" else soak) for r in RECIPES[:4]])
def test_if_it_persists_the_run_stops_with_advice_and_its_saves_intact(flags_of, recipe):
    job = Job(recipe, 2, partial(poison, range(8, 99)), **flags_of[recipe] | {"max_steps": 30})
    job.wait(1)
    assert all("not finite for 10 steps in a row" in printed and "lower --lr" in printed for printed in job.printed)
    assert (load()["step"], load("out/previous.pt")["step"]) == (6, 3)
    assert all(weight.isfinite().all() for weight in load("out/best.pt")["model"].values())


# The disk -------------------------------------------------------------------------------------------------------------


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
        saves = [load(path)["step"] for path in core.saves_in(Path("out"))]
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
    assert [load(path)["step"] for path in core.saves_in(Path("out"))] == [5, 4]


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


# The data -------------------------------------------------------------------------------------------------------------


def test_a_token_file_that_changes_during_a_run_stops_it_and_nothing_is_lost(tokens, monkeypatch):
    expected, plain = train(tokens, max_steps=9, out="whole"), core.Run.evaluate
    ids = np.fromfile(tokens / "train.bin", "<u2")
    monkeypatch.setattr(core.Run, "evaluate", lambda *args: ids[::-1].tofile(tokens / "train.bin") or plain(*args))
    with pytest.raises(core.UserError, match=r"train\.bin has changed since the run began"):
        train(tokens, max_steps=9, eval_every=3)
    assert load()["step"] in (3, 4)  # the next step's rows may have been read already
    monkeypatch.setattr(core.Run, "evaluate", plain)
    ids.tofile(tokens / "train.bin")
    assert column(train(tokens, max_steps=9), "train_loss") == column(expected, "train_loss")


@pytest.mark.parametrize("recipe", RECIPES)
def test_data_may_move_without_its_cache_but_not_change(flags_of, whole, recipe):
    flags, data = flags_of[recipe], flags_of["pretrain"]["data"].parent
    Job(recipe, 1, at("stepping", 5, written, signalled(SIGKILL)), **flags).wait(-SIGKILL)
    shutil.rmtree("out/cache", ignore_errors=recipe == "grpo")  # which has none
    moved = {"data": str(flags["data"]).replace(str(data), str(shutil.copytree(data, Path("dátá 2").resolve())))}
    here(recipe, flags | moved)
    assert_same_run(whole(recipe).out, but=["settings.json"])
    for path in Path("dátá 2").rglob("*.*"):
        path.write_bytes(path.read_bytes().replace(b"dog", b"cat", 9))
    with pytest.raises(core.UserError, match=r"differs in .*data"):
        here(recipe, flags | moved)


@pytest.mark.parametrize("recipe", ["pretrain", "cpt"])
def test_a_change_deep_in_a_huge_source_is_noticed(flags_of, base, text, recipe, monkeypatch):
    monkeypatch.setattr(source, "_HUGE_BYTES", 0)
    monkeypatch.setattr(tokenizing, "_FIRST_PART_CHARS", 4000)
    Path("tokenizer.json").write_text(load(base)["tokenizer"]["definition"], encoding="utf-8")
    flags = flags_of[recipe] | {"data": text, "max_steps": 1, "tokenizer": "tokenizer.json"}
    here(recipe, flags)
    text.write_bytes(text.read_bytes()[:-9] + b"cat cat.\n")
    with pytest.raises(core.UserError, match="differs in data files"):
        here(recipe, flags)


def test_text_that_changes_while_it_is_tokenized_is_not_cached(text, monkeypatch):
    plain = tokenizing._PartWriter.write
    monkeypatch.setattr(tokenizing._PartWriter, "write", lambda *args: text.write_text("new") and plain(*args))
    with pytest.raises(core.UserError, match=r"story\.txt has changed"):
        train(text)
    assert not list(Path("out/cache").glob("*/ids"))


@pytest.mark.parametrize("name", ["ids", "lengths", "hashes", "about.json"])
def test_a_damaged_cache_is_named(text, name):
    train(text, max_steps=1)
    os.truncate(next(Path("out/cache").glob(f"*/{name}")), 8)
    with pytest.raises(core.UserError, match="are damaged: delete that folder"):
        train(text, max_steps=2)
