"""Muon and AdamW, against torch's optimizers and plain formulas."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from runtime.optim import _NEWTON_SCHULZ, _QUICK_NEWTON_SCHULZ, OptimizerConfig, _newton_schulz
from tests.helpers import lively_model, optimizer_for, some_ids


def test_adamw_equals_torch_and_never_decays_norms():
    ours, theirs, ids = lively_model(), lively_model(), some_ids(2, 9)
    groups = [
        {"params": [w for w in theirs.parameters() if w.ndim == n], "weight_decay": decay}
        for n, decay in ((2, 0.1), (1, 0))
    ]
    optimizer, reference = optimizer_for(ours, optimizer="adamw"), torch.optim.AdamW(groups, 0.01, (0.8, 0.95), 1e-10)
    for _ in range(3):
        ours.zero_grad()
        ours(ids[:, :-1], ids[:, 1:])[1].backward()
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = mine.grad.clone()
        optimizer.step(0.01, skip=torch.tensor(False))
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_muon_in_stacks_equals_torchs_one_matrix_at_a_time():
    ours, theirs, start = lively_model(), lively_model(), lively_model()
    optimizer = optimizer_for(ours)
    hidden = [name for name, weight in ours.named_parameters() if name.startswith("layers") and weight.ndim == 2]
    assert list(optimizer.groups["muon"]) == hidden
    reference = torch.optim.Muon(map(theirs.get_parameter, hidden), lr=0.01, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        optimizer.step(0.01, skip=torch.tensor(False))
        reference.step()
    for name in hidden:
        got, expected = (model.get_parameter(name) - start.get_parameter(name) for model in (ours, theirs))
        assert (got - expected).norm() < 0.05 * expected.norm()  # torch's works in bfloat16


def test_normuon_divides_each_neurons_update_by_its_running_size():
    model = lively_model()
    optimizer, weight = optimizer_for(model, OptimizerConfig({}, normuon=True)), model.layers[1].mlp.up_proj.weight
    expected, mean, square = weight.detach().clone(), 0, 1 / 48
    for _ in range(3):
        for each in model.parameters():
            each.grad = torch.randn_like(each) * torch.logspace(0, -1, len(each)).view(-1, *[1] * (each.ndim - 1))
        mean = 0.95 * mean + 0.05 * weight.grad
        ahead = 0.95 * mean + 0.05 * weight.grad
        left, values, right = torch.linalg.svd(ahead / ahead.norm(), full_matrices=False)
        for a, b, c in _NEWTON_SCHULZ:
            values = a * values + b * values**3 + c * values**5
        update = left * values @ right
        square = 0.95 * square + 0.05 * update.square().mean(1, keepdim=True)
        expected = expected * (1 - 0.01 * 0.1) - 0.01 * 0.2 * update / square.sqrt()
        optimizer.step(0.01, skip=torch.tensor(False))
    torch.testing.assert_close(weight.detach(), expected)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16, torch.float16])
def test_three_newton_schulz_steps_bring_singular_values_near_one(precision):
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(size, 32))[0] for size in (96, 32))
    flat, steep, single = torch.ones(32), torch.logspace(0, -1.2, 32), torch.eye(32)[0]
    stack = torch.stack([left * values / values.norm() @ right for values in (flat, steep, single)])
    got = torch.linalg.svdvals(_newton_schulz(stack.to(precision), _QUICK_NEWTON_SCHULZ).float())
    assert got[:2].min() > 0.85
    assert got.max() < 1.2


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append(func)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("n_layer", [12, 30])
def test_the_optimizer_dispatches_at_most_200_operations_at_any_depth(n_layer):
    model = lively_model(n_layer=n_layer)
    optimizer, skip = optimizer_for(model, OptimizerConfig({}, normuon=True)), torch.tensor(False)
    optimizer.dtype = torch.bfloat16  # as on a GPU, where the casts count too
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    optimizer.step(0.01, skip)
    with Operations() as seen:
        optimizer.step(0.01, skip)
    assert len(seen.calls) <= 200


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_skipped_step_changes_neither_weights_nor_state(optimizer):
    model, ids = lively_model(), some_ids(2, 9)
    stepper = optimizer_for(model, OptimizerConfig({}, normuon=True), optimizer=optimizer)
    model(ids[:, :-1], ids[:, 1:])[1].backward()
    stepper.step(0.01, skip=torch.tensor(False))
    before = torch.utils._pytree.tree_map(torch.clone, (model.state_dict(), stepper.state))
    for weight in model.parameters():
        weight.grad.view(-1)[:2] = torch.tensor([torch.nan, torch.inf])
    stepper.step(0.01, skip=torch.tensor(True))
    torch.testing.assert_close((model.state_dict(), stepper.state), before, atol=0, rtol=0)
