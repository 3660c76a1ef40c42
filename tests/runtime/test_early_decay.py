"""A run that overfits goes back to its best point, and decays from there."""

import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import core
import pretrain
from tests import processes
from tests.helpers import TINY, assert_same_weights, column, load, read_log, train, untimed
from tests.processes import Job

# An epoch of the `tokens` fixture is 9 steps.
FLAGS = {"max_steps": 100, "eval_every": 4, "lr": 0.01, "vocab_size": 64, "sample_every": 0}


def script_validation(losses, assign=setattr):
    """The losses at steps 4, 8 and so on. The last one holds from then on."""

    def evaluate(run, _rows):
        return {"val_loss": losses[min(len(losses), -(-run.step // 4)) - 1]}

    assign(core.Run, "evaluate", evaluate)


OVERFITS = [3.0, 2.5, 2.0, 2.2, 2.3, 1.9]


def test_it_goes_back_to_the_best_weights_decays_to_nothing_and_says_so(tokens, monkeypatch, capsys):
    script_validation(OVERFITS, monkeypatch.setattr)
    started_from = {}
    plain = core.Run.train_step

    def noting(run):
        started_from[run.step] = {name: weight.clone() for name, weight in run.model.state_dict().items()}
        plain(run)

    monkeypatch.setattr(core.Run, "train_step", noting)
    log = train(tokens, **FLAGS)
    assert column(log, "lr") == pytest.approx([0.01] * 20 + [0.01 * n / 11 for n in range(10, 0, -1)], rel=1e-4)
    torch.testing.assert_close(started_from[20], started_from[12], atol=0, rtol=0)
    printed = capsys.readouterr().out
    assert "step 20  The run overfits, so it decays from best.pt for 10 steps" in printed
    assert "it overfitted, and has decayed from its best point" in printed

    pretrain.main(out="out", max_steps=200)
    assert "--early_decay=false, with budget to spare, resumes it" in capsys.readouterr().out
    pretrain.main(out="out", max_steps=32, early_decay=False)
    assert load()["step"] == 32


@pytest.mark.parametrize(
    ("losses", "flags"),
    [
        ([3.0, 2.5, 2.0, 2.05, 2.05], {}),  # noise
        ([3.0, 2.5, 2.0, 2.5, 2.0, 2.5, 1.9], {}),  # spikes
        ([2.0, 3.0, 3.0, 1.9], {"global_tokens": 64}),  # within the first epoch
        (OVERFITS, {"early_decay": False}),
        (OVERFITS, {"schedule": "constant"}),
    ],
)
def test_other_runs_go_on(tokens, monkeypatch, losses, flags):
    script_validation(losses, monkeypatch.setattr)
    assert len(train(tokens, **FLAGS | {"max_steps": 40} | flags)) == 40


def test_the_decay_fits_into_what_is_left_of_the_budget(tokens, monkeypatch):
    script_validation(OVERFITS, monkeypatch.setattr)
    rates = column(train(tokens, **FLAGS | {"max_steps": 23}), "lr")
    assert rates[20:] == pytest.approx([rates[19] * n / 4 for n in (3, 2, 1)], rel=1e-4)


def test_a_finished_run_that_gets_more_budget_may_get_worse_first(tokens, monkeypatch):
    script_validation([3.0, 2.5, 2.0, 2.6, 2.5, 2.4, 1.9], monkeypatch.setattr)
    train(tokens, **FLAGS | {"max_steps": 12})
    assert len(train(tokens, **FLAGS | {"max_steps": 40})) == 40


def test_branches_from_snapshots_of_its_decay_end_as_it_did_or_as_they_are_told(tokens, monkeypatch):
    script_validation(OVERFITS, monkeypatch.setattr)
    train(tokens, keep_every=4, keep_optimizer=True, **FLAGS)
    pretrain.main(resume_from="out/step_20.pt", out="same")
    assert_same_weights("out/last.pt", "same/last.pt")
    pretrain.main(resume_from="out/step_24.pt", cooldown_steps=12, out="longer")
    assert load("longer/last.pt")["step"] == 36


def test_without_its_best_pt_it_decays_from_where_it_is(tokens, monkeypatch, capsys):
    def evaluate(run, _rows):
        run.wait_for_saves()
        Path("out/best.pt").unlink(missing_ok=True)
        return {"val_loss": float(run.step)}

    monkeypatch.setattr(core.Run, "evaluate", evaluate)
    assert len(train(tokens, **FLAGS)) == 26
    assert "decays from here" in capsys.readouterr().out


def overfit_and(plant):
    script_validation(OVERFITS)
    plant()


@pytest.mark.parametrize(
    ("ranks", "shard", "number", "step"),
    [(1, False, signal.SIGKILL, 26), (1, False, signal.SIGTERM, 20), (2, True, signal.SIGKILL, 26)],
)
def test_a_run_that_is_stopped_around_its_return_ends_as_if_whole(tokens, ranks, shard, number, step):
    flags = TINY | FLAGS | {"data": tokens, "shard": shard, "save_every": 18, "dropout": 0}
    plant = partial(script_validation, OVERFITS)
    stop = processes.at("stepping", step, processes.signalled(number))
    Job("pretrain", ranks, plant, out="whole", **flags).wait()
    Job("pretrain", ranks, partial(overfit_and, stop), **flags).wait(None)
    assert "resuming at step 20" in Job("pretrain", ranks, plant, **flags).wait()
    assert_same_weights("whole/last.pt", "out/last.pt")
    assert untimed(read_log()) == untimed(read_log("whole"))
    if shard:
        Job("pretrain", 1, plant, out="alone", **flags).wait()
        assert_same_weights("whole/last.pt", "alone/last.pt", 1e-3)


def test_a_run_that_learns_noise_by_heart_ends_better_and_sooner():
    ids = np.random.default_rng(0).integers(1, 9, 3000).cumsum() % 64
    np.save("train.npy", ids[:1500].astype(np.uint16))
    np.save("val.npy", ids[1500:].astype(np.uint16))
    flags = FLAGS | {"max_steps": 200, "eval_every": 10, "weight_decay": 0, "dropout": 0, "prime": False}
    running_on = column(train("train.npy", val_data="val.npy", early_decay=False, **flags), "val_loss")
    shutil.rmtree("out")
    log = train("train.npy", val_data="val.npy", **flags)
    assert len(log) < 150
    assert min(column(log, "val_loss")) <= min(running_on)
    assert column(log, "val_loss")[-1] < 1.05 * min(running_on) < running_on[-1]
