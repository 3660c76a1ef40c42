"""The two sides of a preference pair may share the computation of their prefix."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import core
from interop.logits import target_log_probs
from tests.helpers import lively_model
from training.shared_prefixes import SharingTransformer


@given(
    st.lists(st.tuples(st.lists(st.integers(1, 2), min_size=2, max_size=8), st.integers(0, 7)), min_size=1, max_size=6)
)
def test_computing_each_prefix_once_changes_nothing(documents):
    inputs, positions, targets = np.zeros((3, 2, 32), np.int64)
    targets[:], ends = core.IGNORE, [0, 0]
    for number, (ids, n_prompt) in enumerate(documents):
        row, start, n_prompt = number % 2, ends[number % 2], n_prompt % len(ids)
        ends[row] += len(ids)
        inputs[row, start : ends[row]], positions[row, start : ends[row]] = ids, range(len(ids))
        targets[row, start + n_prompt : ends[row]] = 5 + number
    batch, plain = core.Batch.of(list(map(core.Row, inputs, targets, positions))), lively_model()
    results = []
    for model in (plain, SharingTransformer(plain.config, plain.state_dict())):
        log_probs = target_log_probs(model, model.to_device(batch, torch.device("cpu")))
        results.append([log_probs, *torch.autograd.grad(log_probs.sum(), list(model.parameters()))])
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)
    n_prefixes = len({tuple(ids[: end + 1]) for ids, _ in documents for end in range(len(ids))})
    assert len(model.to_device(batch, torch.device("cpu")).extras["prefix_at"].unique()) == 1 + n_prefixes  # padding
