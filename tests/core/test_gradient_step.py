"""One gradient step: accumulation, loss scaling and reads from the device."""

import math

import pytest
import torch
from torch.overrides import TorchFunctionMode

import core
from runtime.parallel import ParallelModel
from runtime.plan import TrainState, plan_batches
from runtime.trainable import cross_entropy
from tests import gradient_probe
from tests.helpers import (
    ListedRows,
    column,
    lively_model,
    load,
    read_log,
    rows_with_targets,
    run_settings,
    train_config,
)
from tests.processes import Job
from tests.runtime.helpers import Parts
from tests.training.helpers import documents


def plain_gradient():
    model, batch = lively_model(), core.Batch.of(rows_with_targets(gradient_probe.COUNTS))
    model(batch.inputs, batch.targets)[1].backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    "flags", [{"batch_size": 8}, {"batch_size": 2}, {"batch_size": 1, "activation_checkpointing": 1}]
)
def test_the_gradient_is_the_mean_over_all_targets_however_they_are_batched(flags):
    gradient_probe.main(**flags)
    torch.testing.assert_close(load("gradient.pt"), plain_gradient(), atol=1e-5, rtol=0)


def test_the_gradient_is_the_same_on_two_ranks_of_which_one_has_no_targets():
    Job("tests.gradient_probe", 2, batch_size=2).wait()
    torch.testing.assert_close(load("gradient.pt"), plain_gradient(), atol=1e-5, rtol=0)


def test_float16_gradients_are_unscaled_before_clipping():
    gradient_probe.main(dtype="float16", grad_clip=0.5, max_steps=12, log_every=1)
    assert torch.nn.utils.get_total_norm(load("gradient.pt").values()).item() == pytest.approx(0.5, rel=1e-3)
    expected = torch.nn.utils.get_total_norm(plain_gradient().values()).item()
    assert column(read_log(), "grad_norm")[-1] == pytest.approx(expected, rel=0.02)


def test_the_loss_scale_keeps_small_float16_gradients_from_vanishing():
    model, batch = lively_model(vocab_size=2000), core.Batch.of(rows_with_targets([16], seq_len=16))
    model.norm.weight.data *= 3  # sharp predictions: most probabilities are below what float16 holds
    config, state, n_zeros = train_config(dtype="float16", seq_len=16, global_tokens=16), TrainState(), []
    plan = plan_batches(config, 1, 1, 1, state)
    engine = core.GradientStep(ParallelModel(model, cross_entropy, config), plan, state)
    for scale in (1.0, 256.0):
        model.zero_grad()
        state.loss_scale = scale * plan.global_tokens
        engine.forward_backward([batch])
        n_zeros.append(int((model.head.grad == 0).sum()))
    assert n_zeros[1] < n_zeros[0] / 10


def test_a_step_with_no_targets_changes_nothing_and_empty_validation_is_an_error():
    model, rows = lively_model(), rows_with_targets([0, 0])
    training = core.Run(model, None, rows, run_settings(seq_len=128, global_tokens=256))
    with pytest.raises(core.UserError, match="skipped 1 of 1 steps"), training:
        for _ in training:
            training.train_step()
        with pytest.raises(core.UserError, match="no targets"):
            training.evaluate(rows)
    torch.testing.assert_close(model.state_dict(), lively_model().state_dict(), atol=0, rtol=0)


def test_the_gradient_step_halves_the_loss_scale_on_overflow_and_doubles_it_later():
    parts = Parts(dtype="float16")
    engine, state = core.GradientStep(parts.parallel, parts.schedule.plan, parts.state), parts.state
    state.loss_scale = 64
    engine.update_state({"skipped": True, "loss": 1.0, "count": 9})
    assert (state.loss_scale, state.bad_steps) == (32, 0)
    engine.update_state({"skipped": True, "loss": math.nan, "count": 9})
    assert (state.loss_scale, state.bad_steps) == (32, 1)
    state.step = 999
    engine.update_state({"skipped": False, "loss": 1.0, "count": 9})
    assert (state.loss_scale, state.bad_steps) == (64, 0)


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_step_reads_from_the_device_once_after_all_its_work_is_queued(dtype):
    reads = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__", "__format__", "nonzero"}
    rows = ListedRows(row._replace(positions=documents(3, 128)) for row in rows_with_targets([9, 50]))
    settings = run_settings(seq_len=128, global_tokens=256, batch_size=1, dtype=dtype)
    with core.Run(lively_model(), None, rows, settings) as training:
        for _ in training:
            with Calls() as calls:
                training.train_step()
    assert [name for name in calls.names if name in reads] == ["tolist"] == calls.names[-1:]
