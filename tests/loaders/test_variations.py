"""Short rows and BPE dropout."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import core
from core import IGNORE
from loaders.encode.bpe import train_bpe
from loaders.variations import BPEDropout, ShortRows, halves_of_tokens
from runtime.batches import micro_batches, read_rows
from runtime.plan import TrainState, plan_batches
from tests.helpers import BYTES, SCRIPTS, ListedRows, lively_model, prose, train_config
from tests.loaders.helpers import targets_of

TEXT = prose(60) + SCRIPTS * 3
TOKENIZER = core.Tokenizer(train_bpe([TEXT], 400), eos_id=0)
HALVES = halves_of_tokens(TOKENIZER)


def rows_of(ids, seq_len):
    starts = range(0, len(ids) - seq_len, seq_len)
    return ListedRows(core.Row(ids[at : at + seq_len], ids[at + 1 : at + seq_len + 1]) for at in starts)


def spelled(ids):
    return "".join(map(TOKENIZER.backend.id_to_token, ids))


@given(st.integers(1, 400), st.integers(0, 2))
def test_short_rows_keep_the_targets_of_every_epoch_and_each_targets_input(n_rows, epoch):
    rows = ShortRows(rows_of(np.arange(8 * n_rows + 1), 8), 8)
    numbers = range(epoch * n_rows, (epoch + 1) * n_rows)
    assert sorted(targets_of(rows, numbers)) == list(range(1, 8 * n_rows + 1))
    assert all((row.inputs + 1 == row.targets).all() for row in read_rows(rows, numbers))


def test_three_rows_in_four_come_from_four_places_and_so_does_a_small_step():
    rows = read_rows(ShortRows(rows_of(np.arange(8 * 256 + 1), 8), 8), range(256))
    assert Counter(len(set(row.inputs // 8)) for row in rows) == {4: 192, 1: 64}
    assert len({source for row in rows[:16] for source in row.inputs // 8}) == 64


@pytest.mark.parametrize("batch_size", [8, 5, 32])
def test_a_piece_sees_only_itself_in_any_micro_batch(batch_size):
    model = lively_model()
    rows = ShortRows(rows_of(np.random.default_rng(0).integers(64, size=16 * 128 + 1), 16), 16)
    expected = 0
    for row in read_rows(rows, range(32)):
        length = 16 if row.positions is None else 4
        inputs, targets = (torch.from_numpy(ids).view(-1, length) for ids in row[:2])
        expected += 16 * model(inputs, targets)[1].item()
    plan = plan_batches(train_config(seq_len=16, batch_size=batch_size), 128, 1, 8, TrainState())
    batches = list(micro_batches(rows, range(32), plan, torch.device("cpu")))
    assert sum(model.loss(batch).item() for batch in batches) == pytest.approx(expected, rel=1e-5)
    if batch_size == 8:
        assert [tuple(batch.inputs.shape) for batch in batches] == [(32, 4)] * 3 + [(8, 16)]
        assert all(batch.positions is None for batch in batches)


@given(st.floats(0, 0.99), st.integers(-5, 5), st.lists(st.integers(0, 10**12), min_size=1, max_size=5))
def test_a_row_under_bpe_dropout_spells_the_same_text_whatever_it_is_read_with(rate, seed, numbers):
    plain = rows_of(np.array(TOKENIZER.encode([TEXT])[0]), 24)
    rows = BPEDropout(plain, HALVES, rate, seed)
    for number, row in zip(numbers, read_rows(rows, numbers), strict=True):
        assert len(row.inputs) == len(row.targets) == 24
        assert row.targets.tolist() == rows[number].targets.tolist()
        n_first = np.flatnonzero(row.targets != IGNORE)[0]  # The pieces of the first token are no targets.
        assert spelled(row.inputs[: n_first + 1]) == spelled(plain[number].inputs[:1])
        assert row.inputs[n_first + 1 :].tolist() == row.targets[n_first:-1].tolist()
        whole = spelled([*plain[number].inputs, plain[number].targets[-1]])
        assert whole.startswith(spelled([*row.inputs, row.targets[-1]]))


def test_tokens_and_their_halves_fall_at_the_rate_and_anew_for_each_number_and_seed():
    halves = np.array([[-1, -1]] * 4 + [[0, 1], [2, 3], [4, 5]])
    plain = ListedRows([core.Row(np.full(400, 6), np.full(400, 6))])
    rows = read_rows(BPEDropout(plain, halves, 0.3, seed=0), range(100))
    counts = np.bincount(np.concatenate([row.inputs for row in rows]))
    shares = counts / (counts[6] + counts[4] + counts[0])
    assert shares == pytest.approx([0.09] * 4 + [0.21, 0.21, 0.7], abs=0.01)
    both_fell = sum(row.inputs.tobytes().count(np.arange(4).tobytes()) for row in rows)
    assert both_fell / counts[0] == pytest.approx(0.3, abs=0.03)
    others = read_rows(BPEDropout(plain, halves, 0.3, seed=1), range(100))
    assert len({row.inputs.tobytes() for row in rows + others}) == 200


def test_the_pieces_of_a_token_that_is_no_target_are_none():
    halves = np.array([[-1, -1]] * 4 + [[0, 1], [2, 3]])
    ids = np.tile([4, 5], 20)
    plain = ListedRows([core.Row(ids[:-1], np.where(ids[1:] == 5, 5, IGNORE))])
    for row in read_rows(BPEDropout(plain, halves, 0.5, seed=0), range(10)):
        following = row.inputs[1:]
        expected = np.where(np.isin(following, [2, 3, 5]), following, IGNORE)
        assert row.targets[1:-1].tolist() == expected[1:].tolist()


def test_merges_are_read_in_both_notations_and_a_special_token_stays_whole():
    definition = json.loads(TOKENIZER.definition)
    definition["model"]["merges"] = [" ".join(pair) for pair in definition["model"]["merges"]]
    cat = TOKENIZER.backend.token_to_id("Ġcat")
    definition["added_tokens"].append(definition["added_tokens"][0] | {"id": cat, "content": "Ġcat"})
    halves = halves_of_tokens(core.Tokenizer(json.dumps(definition)))
    assert np.flatnonzero((halves != HALVES).any(1)).tolist() == [cat]
    assert (halves[cat].tolist(), spelled(HALVES[cat])) == ([-1, -1], "Ġcat")
    assert halves_of_tokens(BYTES) is halves_of_tokens(None) is None
