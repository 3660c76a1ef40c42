"""Documents are packed into rows."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import core
from loaders.packing import best_fit
from loaders.read.source import Source
from tests.helpers import BYTES, write_jsonl
from tests.loaders.helpers import mix_of, pieces_of


@given(st.lists(st.integers(1, 20), max_size=60))
def test_best_fit_equals_its_plain_definition(lengths):
    rooms = []
    for length in sorted(lengths, reverse=True):
        room = min((room for room in rooms if room >= length), default=None)
        rooms.remove(room) if room else None
        rooms.append((room or 20) - length)
    rows = best_fit(np.array(lengths, int), 20)
    assert sorted(20 - np.bincount(rows, lengths)) == sorted(rooms)


@given(st.lists(st.text("abc", min_size=1, max_size=80), min_size=1, max_size=12), st.integers(2, 40))
def test_packing_keeps_every_target_once_and_splits_only_what_exceeds_a_row(texts, seq_len):
    write_jsonl("a.jsonl", [{"text": text} for text in texts])
    write_jsonl("v.jsonl", [{"text": "val"}])
    mix, expected = mix_of(Source("a.jsonl", "a"), seq_len=seq_len, val_data="v.jsonl", dedup=False), []
    for ids in BYTES.encode(texts):
        inputs, targets = [*ids, 0], [*ids[1:], 0, core.IGNORE]  # EOS does not predict the next document
        expected += [(inputs[i : i + seq_len], targets[i : i + seq_len]) for i in range(0, len(ids), seq_len)]
    for epoch in range(2):
        got = [piece for number in range(len(mix)) for piece in pieces_of(mix[epoch * len(mix) + number])]
        assert sorted(got) == sorted(expected)
