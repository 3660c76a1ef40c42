"""A worse model never replaces best.pt, whatever becomes of the validation data."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import core
from tests.helpers import assert_same_weights, column, lively_model, load, rows_with_targets, run_settings, train
from tests.runtime.helpers import TRUNK

RUINOUS = TRUNK | {"lr": 1.0, "warmup_steps": 0, "eval_every": 1}


def new_validation(tokens):
    """One row of 16 tokens, with the pattern of the training data."""
    ids = np.random.default_rng(1).integers(1, 3, 17).cumsum() % 64
    ids.astype("<u2").tofile(tokens / "val.bin")
    return torch.tensor(ids)


@pytest.mark.parametrize("tells_its_data", [True, False])
def test_best_pt_is_scored_again_and_training_goes_on_undisturbed(tokens, capsys, tells_its_data):
    train(tokens, max_steps=4, **TRUNK)
    if not tells_its_data:
        torch.save(
            {k: v for k, v in load("out/best.pt").items() if k not in ("validated_on", "best_by")}, "out/best.pt"
        )
    shutil.copytree("out", "same")
    train(tokens, max_steps=6, out="same", **RUINOUS)
    ids = new_validation(tokens)
    log = train(tokens, max_steps=6, **RUINOUS)

    expected = F.cross_entropy(core.load_checkpoint("out").model(ids[None, :-1])[0][0], ids[1:]).item()
    assert load("out/best.pt")["step"] == 4
    assert load("out/best.pt")["val_loss"] == pytest.approx(expected)
    assert min(column(log, "val_loss")[1:]) > expected
    assert f"Best val_loss {expected:.4f}" in capsys.readouterr().out
    assert [row["iter"] for row in log] == list("123456")
    assert_same_weights("out/last.pt", "same/last.pt")


def test_a_better_model_wins_though_the_new_validation_is_harder(tokens, monkeypatch):
    train(tokens, max_steps=2, **TRUNK)
    old = load("out/best.pt")["val_loss"]
    new_validation(tokens)
    plain = core.Run.evaluate
    monkeypatch.setattr(core.Run, "evaluate", lambda *given: {"val_loss": plain(*given)["val_loss"] + 9})
    train(tokens, max_steps=4, lr=1e-3)
    assert load("out/best.pt")["val_loss"] > old
    assert load("out/best.pt")["step"] == 4


def test_a_crash_while_best_pt_is_scored_saves_the_runs_own_weights(tokens, monkeypatch):
    train(tokens, max_steps=4, **TRUNK)
    shutil.copytree("out", "same")
    train(tokens, max_steps=6, out="same", **RUINOUS)
    new_validation(tokens)
    plain, calls = core.Run.evaluate, iter([1, 0, 1, 1, 1])
    monkeypatch.setattr(core.Run, "evaluate", lambda *given: 1 / next(calls) and plain(*given))
    with pytest.raises(ZeroDivisionError):
        train(tokens, max_steps=6, **RUINOUS)
    train(tokens, max_steps=6, **RUINOUS)
    assert load("out/best.pt")["step"] == 4
    assert_same_weights("out/last.pt", "same/last.pt")


def test_a_recipe_that_evaluates_outside_its_loop_keeps_the_old_best_under_another_name():
    for steps in (1, 2):
        rows = rows_with_targets([9, 9], seq_len=16)
        with core.Run(lively_model(), None, rows, run_settings(seq_len=16, global_tokens=16, max_steps=steps)) as run:
            for _ in run:
                run.train_step()
            run.validated_on(str(steps))
            run.record(run.evaluate(rows))
    assert (load("out/earlier_best_1.pt")["step"], load("out/best.pt")["step"]) == (1, 2)
