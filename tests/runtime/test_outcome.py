"""What a run says of itself at its end."""

import math

import pytest

import core
from tests.helpers import lively_model, rows_with_targets, run_settings, train


def run_with(factors, val_losses=()):
    """Each step's loss is multiplied by its factor, and None leaves the step without a batch."""

    def objective(model, batch):
        return core.Loss(model.loss(batch) * factors[run.step], len(batch.target_index))

    rows = rows_with_targets([9, 9], seq_len=16)
    settings = run_settings(seq_len=16, global_tokens=16, max_steps=len(factors))
    with core.Run(lively_model(), None, rows, settings, objective=objective) as run:
        if val_losses and not run.step:
            run.record({"val_loss": val_losses[0]})
        for step in run:
            run.train_step([] if factors[step - 1] is None else None)
            if val_losses:
                run.record({"val_loss": val_losses[step]})


@pytest.mark.parametrize(("factor", "cause"), [(math.nan, "were not finite"), (None, "had nothing to train on")])
def test_a_run_that_skipped_most_steps_fails_and_again_when_it_is_repeated(capsys, factor, cause):
    for _ in range(2):
        with pytest.raises(core.UserError, match=f"skipped 7 of 8 steps, as 7 {cause}"):
            run_with([1] + [factor] * 7)
    assert "Finished" not in capsys.readouterr().out


def test_a_few_skipped_steps_are_counted(capsys):
    run_with([1, math.nan, 1])
    assert "It skipped 1 of 3 steps" in capsys.readouterr().out


def test_steps_with_nothing_left_to_learn_are_no_failure(capsys):
    run_with([1, None, None], val_losses=[2, 1, 1, 1])
    assert "Best val_loss 1.0000" in capsys.readouterr().out


@pytest.mark.parametrize("closest", [0.7, math.log(2)])
def test_a_model_that_does_not_beat_its_base_is_not_called_best(capsys, closest):
    run_with([1, 1], val_losses=[math.log(2), closest, 0.9])
    printed = capsys.readouterr().out
    assert "NO STEP BEAT THE BASE, which has 0.6931" in printed and "Best" not in printed


def test_pretraining_from_a_base_is_compared_with_it(base, text, capsys):
    train(text, base=base, max_steps=1, lr=1.0, warmup_steps=0)
    assert "NO STEP BEAT THE BASE" in capsys.readouterr().out
