"""The chunked loss, against plain cross-entropy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import core
from interop.hf_model import CappedCrossEntropy
from tests.helpers import lively_model, rows_with_targets


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("cap", [None, 2.0])
def test_chunked_loss_and_gradients_equal_plain_cross_entropy(cap, tied):
    model = lively_model(tie_embeddings=tied)
    if cap:
        model.criterion = CappedCrossEntropy(cap)
    batch = core.Batch.of(rows_with_targets([128] * 8 + [0, 1, 77]))  # three chunks
    logits = model(batch.inputs)[0]
    logits = cap * torch.tanh(logits / cap) if cap else logits
    expected, got = F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten()), model.loss(batch) / 1102
    torch.testing.assert_close(got, expected)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (got, expected)]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-4)


def test_the_output_matrix_sees_only_targets_and_a_chunk_at_a_time():
    model, sizes = lively_model(), []
    model.criterion.register_forward_pre_hook(lambda _, arguments: sizes.append(len(arguments[0])))
    model.loss(core.Batch.of(rows_with_targets([100] * 6)))
    assert sizes == [512, 88]


@pytest.mark.parametrize("packed", [False, True])
def test_bfloat16_takes_other_kernels_to_the_same_gradients(packed):
    model, rows = lively_model(), rows_with_targets([128, 90])
    batch = core.Batch.of([row._replace(positions=np.arange(128) % 50 if packed else None) for row in rows])
    exact = torch.autograd.grad(model.loss(batch), list(model.parameters()))
    with torch.autocast("cpu", torch.bfloat16):
        loss = model.loss(batch)
    for got, expected in zip(torch.autograd.grad(loss, list(model.parameters())), exact, strict=True):
        assert (got - expected).norm() < 0.1 * expected.norm()
