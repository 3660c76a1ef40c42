"""Sources are mixed by their weights, and huge ones are read in parts."""

from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loaders import tokenizing
from loaders.dealing import deal
from loaders.read import source as source_module
from loaders.read.source import Source
from runtime.batches import read_rows
from runtime.files import digest
from runtime.resume import Resume
from tests.helpers import column, prose, train, write_jsonl
from tests.loaders.helpers import ROWS, mix_of, texts_in


def test_a_mix_read_together_has_the_rows_that_stored_runs_were_given():
    for name, seed in (("a", 1), ("b", 2)):
        write_jsonl(f"{name}.jsonl", [{"text": text} for text in prose(80, seed).split("\n\n")])
    stored = Resume(identity={"seq_len": 64}, defaults={"migration": {"data": "", "data files": ""}})
    mix = mix_of(Source("a.jsonl", "a", 2.0), Source("b.jsonl", "b", 1.0), seq_len=64, resume=stored)
    for rows in (read_rows(mix, range(400)), [mix[number] for number in range(400)]):
        assert digest(np.array(rows).tobytes()) == "1eb14e4d122e848c8370d233"


@given(st.lists(st.integers(0, 50), min_size=1, max_size=6).filter(any), st.integers(0, 10**12))
def test_dealing_is_even_at_every_point_of_a_run(weights, number):
    shares = [Fraction(weight, sum(weights)) for weight in weights]
    before, after = np.array(deal(number, shares)), np.array(deal(number + 1, shares))
    assert sorted(after - before) == [0] * (len(shares) - 1) + [1]
    assert all(
        abs(count - number * share) <= len(shares) / 2 for count, share in zip(before.tolist(), shares, strict=True)
    )


@pytest.mark.parametrize("mix_by", ["tokens", "documents"])
def test_measured_shares_match_for_sources_of_3_and_3000_rows(mix_by):
    write_jsonl("few.jsonl", [{"text": f"f{n}" * 10} for n in range(3)])
    write_jsonl("many.jsonl", [{"text": f"m{n}"} for n in range(3000)])
    mix, measured = mix_of(Source("few.jsonl", "few", 0.3), Source("many.jsonl", "many", 0.7), mix_by=mix_by), Counter()
    for text in texts_in(mix, range(600)):
        measured[text[0]] += len(text) + 1 if mix_by == "tokens" else 1
    assert measured["f"] / measured.total() == pytest.approx(0.3, abs=0.01)


def test_without_weights_an_epoch_sees_each_document_once_and_none_that_is_held_out():
    texts = [f"doc {n}" for n in range(200)]
    write_jsonl("a.jsonl", [{"text": text} for text in texts])
    write_jsonl("b.jsonl", [{"text": text} for text in texts[:70]])
    mix = mix_of(Source("a.jsonl", "a"), Source("b.jsonl", "b"))
    held = {name: set(texts_in(rows, range(len(rows)))) for name, rows in mix.val_sets.items()}
    assert held["b"] and held["b"] < held["a"]
    epochs = [texts_in(mix, range(start, start + len(mix))) for start in (0, len(mix))]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(set(texts) - held["a"])
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("others", [[], [Source("b.jsonl", "b")]])
def test_a_validation_file_within_the_data_is_not_trained_on(others):
    write_jsonl("b.jsonl", ROWS)
    Path("d").mkdir()
    Path("d/held.txt").write_text(prose(99, words="ZZ ZZZ"))
    Path("d/rest.txt").write_text(prose(900), "utf-8")
    mix = mix_of(Source("d", "d"), *others, val_data="d/held.txt")
    assert "Z" not in "".join(texts_in(mix, range(len(mix))))


@pytest.fixture
def huge(monkeypatch):
    monkeypatch.setattr(source_module, "_HUGE_BYTES", 1000)
    monkeypatch.setattr(tokenizing, "_FIRST_PART_CHARS", 1000)
    for file in range(5):
        write_jsonl(f"huge/{file}.jsonl", [{"text": f"{file} {n:05}"} for n in range(1000)])


def test_a_huge_source_is_read_only_as_far_as_needed_and_a_larger_budget_only_appends(huge):
    small = mix_of(Source("huge", "huge"))
    small.read_for(60)
    assert sum(part.n_records for part in small.sources[0].cached.parts) < 500
    assert {text[0] for text in texts_in(small, range(60))} == set("01234")
    whole = mix_of(Source("huge", "huge"))
    whole.read_for(float("inf"), epochs=1)
    assert (texts_in(whole, range(60)), whole.fingerprint) == (texts_in(small, range(60)), small.fingerprint)
    everything = texts_in(whole, range(len(whole))) + texts_in(
        whole.val_sets["huge"], range(len(whole.val_sets["huge"]))
    )
    n_for_later_stages = whole.sources[0].sides.split.report.counts.total()
    assert len(everything) == len(set(everything)) == 5000 - n_for_later_stages
    assert n_for_later_stages < 5000 / 20


def test_a_fraction_of_an_epoch_is_not_measured_on_the_part_read_so_far(huge):
    mix = mix_of(Source("huge", "huge"))
    mix.read_for(60, epochs=0.1)
    assert 0.1 * len(mix) >= 60


def test_pretraining_on_a_huge_source_continues_into_later_parts_as_one_run_would(huge):
    flags = {"vocab_size": 260, "schedule": "constant"}
    train("huge", max_steps=2, **flags)
    n_cached = len(list(Path("out/cache").iterdir()))
    resumed, whole = (train("huge", max_steps=30, out=out, **flags) for out in ("out", "whole"))
    assert n_cached < len(list(Path("out/cache").iterdir()))
    assert column(resumed, "train_loss") == column(whole, "train_loss")
