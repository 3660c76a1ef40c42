"""The loss on a sample of the vocabulary."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import core
import pretrain
from tests.helpers import TINY, ListedRows, assert_same_weights, column, lively_model, read_log, train
from tests.processes import Job
from training.sampled_softmax import SampledSoftmax


def loss_and_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return loss.detach(), [weight.grad.clone() for weight in model.parameters()]


def turn_at(objective, step):
    objective.follow(SimpleNamespace(step=step, is_ending=False))
    return objective._turn


@pytest.mark.parametrize("period", [1, 2, 4, 8, 32])
def test_rows_that_come_every_so_many_steps_meet_every_id(period):
    ids = np.arange(64)
    objective = SampledSoftmax(ListedRows([core.Row(ids, ids)]), 64, 64)
    assert {turn_at(objective, step) for step in range(0, 100 * period, period)} == set(range(8))


@pytest.mark.parametrize("vocab_size", [64, 77])
@pytest.mark.parametrize("step", [0, 3, 15])
def test_the_loss_and_its_gradient_are_those_of_the_plain_formula(vocab_size, step):
    model = lively_model(vocab_size=vocab_size)
    by_count = np.random.default_rng(0).permutation(vocab_size)
    ids = np.repeat(by_count, np.arange(vocab_size, 0, -1))
    objective = SampledSoftmax(ListedRows([core.Row(ids, ids)]), vocab_size, len(ids))
    turn = turn_at(objective, step)
    targets = np.append(by_count[::3][:20], core.IGNORE)
    batch = core.Batch.of([core.Row(np.arange(21), targets)])

    logits = model(batch.inputs)[0][0]
    n_common = {64: 8, 77: 13}[vocab_size]
    groups = by_count[n_common:].reshape(-1, 8)
    expected = 0
    for row, target in zip(logits.exp(), targets[:-1], strict=False):
        rare = sum(row[target] if target in group else 8 * row[group[turn]] for group in groups)
        expected -= torch.log(row[target] / (row[by_count[:n_common]].sum() + rare))
    loss = objective(model, batch)
    assert loss.count == 20
    got, wanted = (loss_and_gradients(model, total) for total in (loss.total, expected))
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)

    objective.follow(SimpleNamespace(step=step, is_ending=True))
    whole = torch.nn.functional.cross_entropy(logits, batch.targets[0], reduction="sum")
    assert objective(model, batch).total.item() == pytest.approx(whole.item(), rel=1e-5)


def test_a_run_learns_resumes_exactly_and_is_the_same_on_two_sharded_ranks(text):
    flags = TINY | {"data": text, "vocab_size": 300, "max_steps": 30, "sample_every": 0, "prime": False}
    plain = train(out="plain", **flags)
    flags["sampled_softmax"] = True
    sampled = train(out="whole", keep_every=11, keep_optimizer=True, **flags)
    assert column(sampled, "train_loss") != column(plain, "train_loss")
    assert column(sampled, "val_loss")[-1] < column(plain, "val_loss")[-1] + 0.1 < math.log(300) - 1
    pretrain.main(resume_from="whole/step_11.pt", out="resumed")
    assert_same_weights("whole/last.pt", "resumed/last.pt")
    Job("pretrain", 2, shard=True, batch_size=2, **flags).wait()
    assert column(read_log(), "train_loss") == pytest.approx(column(sampled, "train_loss"), abs=1e-3)


def test_a_teacher_is_refused(text, base):
    with pytest.raises(core.UserError, match="--sampled_softmax needs"):
        train(text, teacher=base, vocab_size=None, sampled_softmax=True, max_steps=1)
