"""Windows of tokens, their order and the held-out blocks."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import core
from loaders.read.spans import Span
from loaders.select.blocks import hold_out
from loaders.windows import Windows
from runtime.batches import micro_batches, read_rows, shuffled
from runtime.plan import TrainState, plan_batches
from tests.helpers import small_tokenizer, train_config
from tests.loaders.helpers import rows_of, targets_of


def numbered(folder, sizes):
    """Files in which each token is its own number."""
    files = np.split(np.arange(sum(sizes), dtype="<u4"), np.cumsum(sizes)[:-1])
    for number, ids in enumerate(files):
        ids.tofile(Path(folder, f"{number}.bin"))
    return [Span(Path(folder, f"{number}.bin"), "<u4", 0, size) for number, size in enumerate(sizes)]


@given(st.lists(st.integers(2, 90), min_size=1, max_size=5), st.integers(1, 20), st.integers(0, 3))
def test_each_token_is_a_target_once_in_every_epoch(sizes, seq_len, epoch):
    with tempfile.TemporaryDirectory() as folder:
        rows = Windows(numbered(folder, sizes), seq_len, 1000, seed=5)
        assert sorted(targets_of(rows, range(epoch * len(rows), (epoch + 1) * len(rows)))) == list(range(1, sum(sizes)))
        assert all(row.inputs[0] + 1 == row.targets[0] for row in map(rows.__getitem__, range(len(rows))))


def test_the_order_is_shuffled_anew_by_epoch_and_seed():
    orders = [[shuffled(n + 500 * epoch, 500, seed) for n in range(500)] for epoch, seed in ((0, 0), (1, 0), (0, 1))]
    assert np.abs(np.corrcoef([*orders, range(500)]) - np.eye(4)).max() < 0.15


@pytest.mark.parametrize("n_ranks", [1, 2, 3])
@pytest.mark.parametrize("sizes", [[200], [50, 7, 143], [40] * 5])
def test_the_ranks_together_see_each_row_once(sizes, n_ranks, monkeypatch):
    rows, seen = Windows(numbered(".", sizes), 8, 1000), []
    config = train_config(seq_len=8, global_tokens=88, epochs=1, max_steps=None)
    monkeypatch.setenv("WORLD_SIZE", str(n_ranks))
    for rank in range(n_ranks):
        monkeypatch.setenv("RANK", str(rank))
        plan = plan_batches(config, len(rows), n_ranks, 2, TrainState())
        assert plan.step_rows == 11
        for step in range(plan.steps):
            for batch in micro_batches(rows, plan.rows_from(step * plan.step_rows), plan, torch.device("cpu")):
                seen += batch.targets.flatten()[batch.target_index].tolist()
    assert sorted(seen) == list(range(1, 200))


@given(st.lists(st.integers(100, 99_999), min_size=1, max_size=4))
def test_held_out_blocks_are_a_twentieth_and_spread_out_and_not_trained_on(sizes):
    with tempfile.TemporaryDirectory() as folder:
        training, held = (np.concatenate([s.ids() for s in side]) for side in hold_out(numbered(folder, sizes)))
    assert np.array_equal(np.sort(np.concatenate([training, held])), np.arange(sum(sizes)))
    assert len(held) == pytest.approx(sum(sizes) / 20, rel=0.3)
    assert held.min() < 0.3 * sum(sizes) < 0.7 * sum(sizes) < held.max()


def test_stride_overlaps_windows():
    rows = Windows(numbered(".", [17]), 8, 100, stride=4)
    assert sorted(rows[number].inputs[0] for number in range(len(rows))) == [0, 4, 8]


@pytest.mark.parametrize(("name", "is_target"), [("<pad>", False), ("<other>", True)])
def test_pad_is_never_a_target_and_eos_always_is(tokens, name, is_target):
    (tokens / "tokenizer.json").write_text(small_tokenizer(".").definition.replace("<|im_start|>", name), "utf-8")
    targets = targets_of(rows_of(tokens)[0])
    assert (0 in targets, 1 in targets) == (True, is_target)


def test_the_order_is_the_one_that_stored_runs_were_given():
    assert [shuffled(number, 1000, 1337) for number in (0, 1, 999, 1000)] == [95, 606, 583, 138]
    assert shuffled(12345, 10**7, 0) == 7374689


@given(st.lists(st.integers(1, 40), min_size=2, max_size=6), st.lists(st.integers(0, 500), max_size=9))
def test_rows_that_are_read_together_are_windows_of_the_tokens(sizes, numbers):
    with tempfile.TemporaryDirectory() as folder:
        rows = Windows(numbered(folder, sizes), 8, 1000, seed=3)
        together = read_rows(rows, numbers)
    for number, row in zip(numbers, together, strict=True):
        window = np.arange(sum(sizes))[8 * shuffled(number, len(rows), 3) :][:9].tolist()
        assert row.inputs.tolist() == window[:-1] + [0] * (9 - len(window))
        assert row.targets.tolist() == window[1:] + [core.IGNORE] * (9 - len(window))


@given(st.lists(st.integers(2, 90), min_size=1, max_size=5), st.integers(1, 20), st.integers(0, 50))
def test_rows_that_are_cut_anew_still_have_all_tokens_but_one_as_targets_once(sizes, seq_len, epoch):
    with tempfile.TemporaryDirectory() as folder:
        rows = Windows(numbered(folder, sizes), seq_len, 1000, seed=5, recut=True)
        numbers = range(epoch * len(rows), (epoch + 1) * len(rows))
        targets = targets_of(rows, numbers)
        assert len(targets) == len(set(targets)) == sum(sizes) - 1
        for row in read_rows(rows, numbers):
            is_target = row.targets != core.IGNORE
            assert ((row.inputs + 1) % sum(sizes) == row.targets)[is_target].all()


def test_each_epoch_is_cut_elsewhere_and_the_first_at_the_start():
    rows = Windows(numbered(".", [641]), 64, 1000, recut=True)
    offsets = [rows[epoch * len(rows)].inputs[0] % 64 for epoch in range(20)]
    assert offsets[0] == 0
    assert len(set(offsets)) == 20
