"""A small budget tokenizes an even sample of a large source."""

from collections import Counter
from functools import partial
from itertools import chain
from pathlib import Path

import pytest

import sft
from loaders import tokenizing
from tests.helpers import CPU, assert_same_weights, write_jsonl
from tests.loaders.helpers import OURS, cached, chats
from tests.mock_hub import write_repository


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_small_budget_takes_an_even_sample_and_a_larger_one_continues_from_it(base, kind, monkeypatch, capsys):
    def n_encoded(out):
        return sum(path.stat().st_size // 4 for path in Path(out).glob("cache/*/lengths"))

    monkeypatch.setattr(tokenizing, "_FIRST_PART_CHARS", 2000)
    data = write_jsonl("a.jsonl", chats(800))
    if kind == "parquet":
        data = write_repository(".", "d", {"train": chats(800)}) + "/d"
    run = partial(sft.main, base=base, data=data, seq_len=128, global_tokens=1024, schedule="constant", **CPU)
    run = partial(run, warmup_steps=0, sample_every=0, patience=0, val_docs=1)
    run(max_steps=1)
    assert "only an even sample is read" in capsys.readouterr().out
    assert n_encoded("out/sft") < 100
    run(max_steps=1, out="other")
    run(max_steps=20)  # too large a budget to begin with a sample
    assert n_encoded("out/sft") > 150
    run(max_steps=9, out="other")
    run(max_steps=20, out="other")
    assert_same_weights("out/sft/last.pt", "other/last.pt")


def test_the_samples_are_even_and_together_hold_each_row_once(monkeypatch):
    monkeypatch.setattr(tokenizing, "_FIRST_PART_CHARS", 20_000)
    whole = cached(write_jsonl("a.jsonl", chats(900)))
    got = tokenizing.CachedSource(whole.source, OURS, tokenizing.Reading(True), Path("cache"), may_sample=True)
    first = got.parts[0]
    tasks = Counter(OURS.decode(first.document(n).ids().tolist())[-1] for n in range(len(first.lengths)))
    assert len(first.lengths) < 100 and len(tasks) == 9 and max(tasks.values()) < 2 * min(tasks.values())
    parts = list(got.parts_from(0, lambda: True))
    assert sorted(chain(*(part.hashes for part in parts))) == sorted(whole.parts[0].hashes)
