"""A resumed run ends as an uninterrupted one does."""

import shutil
import signal
import subprocess
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import core
import pretrain
from bench.patching import patch_everywhere
from tests.helpers import TINY, assert_same_weights, column, command, load, read_log, resolved, train, untimed
from tests.processes import Job
from tests.runtime.helpers import contents, crash

BUSY = {"max_steps": 20, "dropout": 0.1, "batch_size": 2, "eval_every": 5}  # an epoch is 9 steps


def stop(_):
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("flags", [{}, {"optimizer": "adamw", "tie_embeddings": True}, {"dtype": "float16"}])
def test_7_6_and_7_steps_equal_20_bit_for_bit(tokens, at_step, flags):
    whole = train(tokens, out="whole", **BUSY, **flags)
    at_step |= {7: stop, 13: stop}
    for step in (7, 13):
        with pytest.raises(core.UserError, match=f"saved at step {step}"):
            train(tokens, **BUSY, **flags)
    assert untimed(train(tokens, **BUSY, **flags)) == untimed(whole)
    assert_same_weights("whole/last.pt", "out/last.pt")
    assert_same_weights("whole/best.pt", "out/best.pt")


@pytest.mark.parametrize("save_every", [4, 0])
def test_a_crash_repeats_no_row_of_the_log(tokens, at_step, save_every):
    whole = train(tokens, out="whole", **BUSY)
    at_step[11] = crash
    with pytest.raises(ConnectionError):
        train(tokens, save_every=save_every, **BUSY)
    assert untimed(train(tokens, **BUSY)) == untimed(whole)


def test_a_signal_to_torchrun_saves_and_the_same_command_ends_as_if_whole(tokens):
    flags, ranks = TINY | BUSY | {"data": tokens, "vocab_size": 64, "max_steps": 50, "global_tokens": 96}, 3
    Job("pretrain", ranks, out="whole", **flags).wait()
    arguments = command("pretrain.py", ranks, **flags)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step 3/"))
        process.send_signal(signal.SIGTERM)
        assert "Run the same command to resume" in process.communicate(timeout=60)[1]
    assert process.returncode != 0
    assert 3 <= load()["step"] < 50
    Job("pretrain", ranks, **flags).wait()
    assert_same_weights("whole/last.pt", "out/last.pt")
    assert untimed(read_log()) == untimed(read_log("whole"))


def test_a_finished_run_says_so_and_a_larger_budget_resumes(tokens, capsys):
    train(tokens, max_steps=4, schedule="constant")
    before = contents()
    train(tokens, max_steps=4, schedule="constant")
    assert "is finished" in capsys.readouterr().out
    assert contents() == before
    train(tokens, max_steps=8, schedule="constant")
    train(tokens, max_steps=8, schedule="constant", out="whole")
    assert_same_weights("whole/last.pt", "out/last.pt")


def test_resume_order_is_out_then_resume_from_then_kaggle(tokens, monkeypatch, capsys):
    patch_everywhere("KAGGLE_INPUT", Path("kaggle"), monkeypatch.setattr)
    train(tokens, max_steps=9, seed=1, out="other")
    for out, steps in (("near", 1), ("far", 2), ("named", 3)):
        train(tokens, max_steps=steps, out=out)
    for out in ("other", "near", "far"):
        shutil.move(out, f"kaggle/{out}/out")
    before, moved = contents("named") | contents("kaggle"), shutil.move(tokens, "moved")
    for flags, source in (
        ({"out": "a", "max_steps": 4}, "step 2 from kaggle/far/out/last.pt"),
        ({"out": "b", "max_steps": 4, "resume_from": "named"}, "step 3 from named/last.pt"),
        ({"out": "b", "max_steps": 5, "resume_from": "named"}, "step 4 from b/last.pt"),
    ):
        assert column(train(moved, **flags), "iter") == list(range(1, flags["max_steps"] + 1))
        assert source in capsys.readouterr().out
    assert contents("named") | contents("kaggle") == before


@pytest.mark.parametrize("flags", [{"max_steps": 6}, {"resume_from": "out", "cooldown_steps": 2, "out": "branch"}])
def test_a_resumed_run_reads_last_pt_once(tokens, monkeypatch, flags):
    train(tokens, max_steps=3, schedule="constant")
    reading = Mock(wraps=torch.load)
    monkeypatch.setattr(torch, "load", reading)
    pretrain.main(**{"out": "out"} | flags)
    names = [Path(call.args[0]).name for call in reading.call_args_list]
    assert names.count("last.pt") == 1


def test_on_kaggle_a_run_is_never_resumed_under_the_defaults_of_another(tokens, monkeypatch):
    patch_everywhere("KAGGLE_INPUT", Path("kaggle"), monkeypatch.setattr)
    other = shutil.copytree(tokens, "other")
    Path(other, "train.bin").write_bytes((tokens / "train.bin").read_bytes()[2:] + b"\0\0")
    train(tokens, max_steps=2, lr=1e-3, out="ours")
    train(other, max_steps=3, lr=2e-3, out="theirs")
    for out in ("ours", "theirs"):
        shutil.move(out, f"kaggle/{out}")
    with pytest.raises(core.UserError, match=r"give --resume_from=kaggle/ours/last\.pt"):
        train(tokens, max_steps=4)
    train(tokens, max_steps=4, resume_from="kaggle/ours/last.pt")
    assert resolved("out")["lr"] == 1e-3
