"""Hang-ups, SLURM, and how long ranks wait for each other."""

import os
import signal
import time
from functools import partial
from unittest import mock

import pytest

from interop.slurm import take_ranks_from_slurm
from tests.helpers import TINY, column, load, read_log, train
from tests.processes import Job, at, signalled

FLAGS = TINY | {"data": "tokens", "vocab_size": 64, "max_steps": 4}


def hang_up():
    """As a dropped ssh session does: the signal comes, and the terminal can no longer be written to."""
    master, terminal = os.openpty()
    for stream in (1, 2):
        os.dup2(terminal, stream)
    os.close(master)
    signal.raise_signal(signal.SIGHUP)


def under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    at("stepping", 2, signalled(signal.SIGHUP))()


def test_a_hang_up_saves_but_not_under_nohup(tokens):
    Job("pretrain", 1, at("stepping", 2, hang_up), **FLAGS).wait(None)
    assert load()["step"] == 2
    assert "Finished at step 4" in Job("pretrain", 1, under_nohup, out="nohup", **FLAGS).wait()


def under_srun(warned):
    rank, size = os.environ.pop("RANK"), os.environ.pop("WORLD_SIZE")
    del os.environ["MASTER_ADDR"]
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_STEP_NUM_TASKS=size, SLURM_JOB_ID="7")
    os.environ.update(SLURM_STEP_NODELIST="127.0.0.[1-2]", SLURM_RESTART_COUNT="0" if warned else "1")
    if warned:
        at("stepping", 2, signalled(signal.SIGUSR1))()


def test_srun_gives_the_ranks_its_warning_saves_and_a_requeued_job_goes_on_even_under_overwrite(tokens):
    Job("pretrain", 2, partial(under_srun, True), overwrite=True, **FLAGS).wait(128 + signal.SIGUSR1)
    printed = Job("pretrain", 2, partial(under_srun, False), overwrite=True, **FLAGS).wait()
    assert "machine   2 x" in printed
    assert "resuming at step 2" in printed
    alone = train(tokens, max_steps=4, out="alone")
    assert column(read_log(), "train_loss") == pytest.approx(column(alone, "train_loss"), abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("9", "16", "1", "8", "gpu03")),
        ({"SLURM_STEP_NODELIST": "a7,b[1,2]"}, ("9", "16", "1", "8", "a7")),
        ({"SLURM_STEP_NODELIST": "r[2-3]n[01,04]"}, ("9", "16", "1", "8", "r2n01")),
        ({"SLURM_STEP_NUM_TASKS": "1"}, (None,) * 5),
        ({"WORLD_SIZE": "1"}, (None, "1", None, None, None)),
    ],
)
def test_slurms_variables(changes, expected):
    env = {"SLURM_PROCID": "9", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "16", "SLURM_JOB_ID": "7"}
    env |= {"SLURM_STEP_TASKS_PER_NODE": "8(x2)", "SLURM_STEP_NODELIST": "gpu[03-05,09],login"} | changes
    with mock.patch.dict(os.environ, env):
        take_ranks_from_slurm()
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
        assert tuple(map(os.environ.get, names)) == expected


def test_ranks_wait_for_each_other_as_long_as_they_are_told(tokens):
    job = Job("pretrain", 2, at("stepping", 2, partial(time.sleep, 4), ranks=[0]), timeout_min=0.05, **FLAGS)
    job.wait(1)
    assert "raise --timeout_min" in job.printed[1]
