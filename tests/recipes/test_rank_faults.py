"""Ranks and nodes fail or change, as in docs/reliability.md. `make soak` runs more cases."""

import math
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM

import pytest

from tests import processes
from tests.helpers import ROOT, TINY, column, command, load, read_log, train
from tests.processes import Job, at, bug, forked, poison, signalled
from tests.recipes.helpers import FOLDERS, RECIPES, assert_same_run, essence, here

soak = pytest.mark.soak


def assert_same_losses(expected, got="out"):
    for name in ("iter", "tokens", "train_loss", "val_loss", "grad_norm"):
        assert column(read_log(got), name) == pytest.approx(column(read_log(expected), name), abs=1e-4), name


@pytest.mark.parametrize("recipe", ["pretrain", "sft", *(pytest.param(r, marks=soak) for r in ("cpt", "finetune_mix"))])
def test_a_run_resumes_with_any_ranks_and_batch_sharded_or_not(flags_of, whole, recipe):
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
