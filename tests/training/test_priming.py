"""A new model starts from the data's counts of token pairs."""

import json
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import core
from tests.helpers import column, load, train
from training.priming import prime_weights

SHAPE = {"vocab_size": 16, "seq_len": 64, "n_layer": 1, "n_head": 1, "n_embd": 64}


def chain(length, seed=0):
    """Each of 16 tokens has its own odds for the next."""
    rng, ids = np.random.default_rng(seed), [0]
    bounds = rng.dirichlet(np.full(16, 0.3), 16).cumsum(1)
    for draw in rng.random(length):
        ids.append(int(bounds[ids[-1]].searchsorted(draw)))
    return np.array(ids)


def primed(ids, targets=None, **shape):
    torch.manual_seed(0)
    model = core.get_model(SHAPE | shape)
    prime_weights(model, [core.Row(ids[:-1], ids[1:] if targets is None else targets)])
    return model


def test_with_room_for_every_factor_it_predicts_the_smoothed_counts():
    ids = chain(5000)
    pairs, singles = Counter(pairwise(ids)), Counter(ids[1:])
    prior = [(singles[token] + 1) / (5000 + 16) for token in range(16)]
    expected = torch.tensor([[pairs[a, b] + 100 * prior[b] for b in range(16)] for a in range(16)])
    got = primed(ids)(torch.arange(16)[None])[0][0].softmax(-1)
    torch.testing.assert_close(got, (expected / expected.sum(1, keepdim=True)).float(), atol=2e-3, rtol=0)


def test_tokens_that_are_not_targets_are_not_counted():
    ids = chain(2000)
    masked = primed(ids, np.where(np.arange(2000) < 1000, ids[1:], core.IGNORE))
    torch.testing.assert_close(masked.state_dict(), primed(ids[:1001]).state_dict())


@pytest.mark.parametrize("qk_norm", [True, False])
def test_attention_starts_on_the_near_tokens(qk_norm, monkeypatch):
    seen, ids = [], chain(5000)

    def attend(q, k, v, *_, **__):
        seen.append(q[0, 0] @ k[0, 0].T / 8)
        return v

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    primed(ids, qk_norm=qk_norm)(torch.from_numpy(ids[None, :200]))
    near, far = (seen[0].diagonal(-distance).mean() for distance in (1, 100))
    assert 1.5 < near - far < 4


@given(st.lists(st.sampled_from([core.IGNORE, 0, 1, 2]), min_size=1), st.sampled_from([2, 4, 32]), st.integers(3, 40))
def test_any_data_and_shape_give_a_finite_start(targets, width, vocab_size):
    ids = np.array([0, *targets]).clip(0)
    model = primed(ids, np.array(targets), n_embd=width, vocab_size=vocab_size)
    assert model(torch.arange(vocab_size)[None])[0].isfinite().all()


def test_pretraining_counts_the_training_tokens_alone():
    Path("data").mkdir()
    np.save("data/train.npy", np.arange(4000) % 8)
    np.save("data/val.npy", -np.arange(4000) % 8)
    log = train("data", max_steps=1)
    assert column(log, "train_loss")[0] < 0.3
    assert column(log, "val_loss")[0] > 3


@pytest.mark.parametrize("flags", [{"prime": False}, {"tie_embeddings": True}])
def test_without_it_the_first_prediction_is_uniform(tokens, flags):
    assert column(train(tokens, max_steps=1, **flags), "train_loss")[0] == pytest.approx(np.log(64), abs=0.25)
    assert json.loads(Path("out/settings.json").read_text())["prime"] is False


def test_it_never_replaces_trained_weights(tokens):
    train(tokens, max_steps=3, out="first")
    train(tokens, base="first", max_steps=1, lr=1e-12)
    torch.testing.assert_close(load()["model"], load("first/best.pt")["model"])
    with pytest.raises(core.UserError, match="--prime needs a new model"):
        train(tokens, base="first", prime=True, out="other")


@pytest.mark.parametrize("prime", [True, False])
def test_a_run_keeps_the_optimizer_that_it_began_with(tokens, prime):
    train(tokens, max_steps=6, schedule="constant", prime=prime, out="whole")
    train(tokens, max_steps=3, schedule="constant", prime=prime)
    train(tokens, max_steps=6, schedule="constant", prime=not prime)
    torch.testing.assert_close(load()["model"], load("whole/last.pt")["model"], atol=0, rtol=0)


def test_the_start_does_not_depend_on_the_signs_that_the_solver_happens_to_give(monkeypatch):
    expected, solve = primed(chain(2000)), torch.svd_lowrank

    def flipped(*arguments, **options):
        left, strengths, right = solve(*arguments, **options)
        return -left, strengths, -right

    monkeypatch.setattr(torch, "svd_lowrank", flipped)
    torch.testing.assert_close(primed(chain(2000)).state_dict(), expected.state_dict())
