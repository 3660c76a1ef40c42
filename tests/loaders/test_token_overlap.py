"""Held-out tokens are cut out of the training tokens, however many those are."""

from pathlib import Path

import numpy as np
import pytest

from loaders.read.spans import Span
from loaders.select import token_overlap

IDS = np.random.default_rng(0).permutation(60_000).astype("<u2")


def span_of(ids, name):
    ids.tofile(name)
    return Span(Path(name), "<u2", 0, len(ids))


def kept_of(train, val):
    spans = token_overlap.without_overlap([span_of(train, "train.bin")], [span_of(val, "val.bin")], Path("cache"))
    return np.concatenate([span.ids() for span in spans])


@pytest.mark.parametrize("copy", [slice(0, 900), slice(20_123, 29_000), slice(59_000, None)])
@pytest.mark.parametrize("way", ["sampled", "probed"])
def test_a_copy_is_cut_out_of_many_tokens_with_a_small_margin(copy, way, monkeypatch):
    limits = {"_DENSE_TOKENS": 4000, "_BLOCK_TOKENS": 7000}
    if way == "probed":
        limits |= {"_SCANNED_TOKENS": 1000, "_N_PROBES": 16, "_PROBE_TOKENS": 256}
    for name, value in limits.items():
        monkeypatch.setattr(token_overlap, name, value)
    kept = kept_of(IDS, IDS[copy])
    assert not np.isin(kept, IDS[copy]).any()
    assert len(kept) > len(IDS) - len(IDS[copy]) - 120


def test_padding_and_a_prompt_that_recurs_on_both_sides_stay():
    def rows(numbers):
        return np.concatenate([[*IDS[:50], *IDS[100 * n : 100 * n + 20], *[0] * 70] for n in numbers]).astype("<u2")

    train = rows(range(1, 40))
    assert np.array_equal(kept_of(train, rows(range(40, 45))), train)


def test_a_text_that_both_sides_repeat_is_no_boilerplate():
    train = np.concatenate([np.tile(IDS[:2000], 10), IDS[5000:6000]])
    assert np.array_equal(kept_of(train, np.tile(IDS[:2000], 2)), IDS[5000:6000])
