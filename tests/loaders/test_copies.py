"""Copies of a document are trained on once."""

import random
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loaders.read.source import Source
from loaders.select import copies, sketches
from loaders.select.shingles import is_sampled, key_of, letters_of, shingles_of
from loaders.select.sketches import Content, Sketches
from tests.helpers import prose, write_jsonl
from tests.loaders.helpers import mix_of, pairs

ALPHABETS = {"Latin": "abcdefghijklmnop", "Hindi": "कखगघचजटडतनपमािीुे", "Chinese": "天地人山水火木金土日月的一是不了"}


def page(seed, script="Latin", n_words=300):
    rng = random.Random(seed)
    if script == "Chinese":
        return rng.choices(ALPHABETS[script], k=2 * n_words)
    return ["".join(rng.choices(ALPHABETS[script], k=rng.randint(2, 7))) + " " for _ in range(n_words)]


def copies_among(texts, tmp_path):
    cache = tmp_path / str(random.getrandbits(64))
    return copies.find_copies([Sketches.of([Content(text) for text in texts])], [], cache)[0].tolist()


@pytest.mark.parametrize("script", ALPHABETS)
def test_a_page_with_another_date_or_a_few_other_words_is_a_copy_and_half_of_one_is_not(script, tmp_path):
    words = page(0, script)
    edited = [word if n % 50 else "x" for n, word in enumerate(words)]
    half = words[: len(words) // 2] + page(1, script, 150)
    texts = ["".join(text) for text in (words, ["12 May\n", *words], edited, half, page(2, script))]
    assert copies_among(texts, tmp_path) == [False, True, True, False, False]


def test_text_that_is_made_of_few_phrases_is_not_taken_for_copies(tmp_path):
    rng = random.Random(0)
    phrases = ["".join(page(seed, n_words=5)) for seed in range(40)]
    assert not any(copies_among(["".join(rng.choices(phrases, k=40)) for _ in range(200)], tmp_path))


def test_pages_that_share_only_a_menu_or_a_rule_are_all_kept(tmp_path):
    menu = "".join(page(99)) + "=" * 9000
    assert not any(copies_among([menu + "".join(page(seed)) for seed in range(20)], tmp_path))


def test_forms_that_are_filled_in_with_other_facts_are_kept_and_a_page_crawled_20_times_is_not(tmp_path):
    form = "".join(page(0, n_words=12)) + "{} " + "".join(page(1, n_words=40)) + "{}"
    forms = [form.format(*("".join(page(seed + n, n_words=3)) for n in (0, 500))) for seed in range(2, 100)]
    assert not any(copies_among(forms, tmp_path))
    crawls = [f"{day} May\n" + "".join(page(0)) for day in range(20)]
    assert copies_among(crawls, tmp_path) == [False] + [True] * 19


def test_the_counts_are_those_of_plain_sets_however_small_the_buckets(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "_BUCKET_SHINGLES", 3000)
    monkeypatch.setattr(sketches, "_BLOCK_SHINGLES", 2000)
    texts = ["".join(page(0)[: 10 * n] + page(n + 1, n_words=30)) for n in range(30)]
    windows = [{own[start : start + 32] for start in range(len(own) - 31)} for own in map(letters_of, texts)]
    n_owners = Counter(window for own in windows for window in own)
    expected = []
    for number, own in enumerate(windows):
        seen = own & set().union(*windows[:number])
        rare = {window for window in own if n_owners[window] <= 8}
        expected.append([len(own), len(seen), len(rare), len(rare & seen)])
    earlier, *parts = (Sketches.of([Content(text) for text in texts[n : n + 10]]) for n in (0, 10, 20))
    assert np.transpose(copies._count(parts, [earlier], 1, 0, tmp_path)).tolist() == expected[10:]


def test_short_documents_that_differ_only_in_punctuation_are_kept():
    write_jsonl("a.jsonl", [{"text": text} for text in ("1.5+2", "15+2", "a != b", "a = b", "15+2")])
    assert mix_of(Source("a.jsonl", "a"), allow_overlap=True).sources[0].packed[0].n_documents == 4


@given(st.binary(min_size=40, max_size=300), st.binary(max_size=20), st.sampled_from([1, 2, 8, 32]))
def test_a_passage_has_the_same_shingles_wherever_it_stands_and_a_sparse_sample_is_part_of_the_dense(
    text, before, stride
):
    _, sparse = shingles_of(text, stride)
    starts, dense = shingles_of(before + text, 1)
    assert np.array_equal(sparse, dense[(starts >= len(before)) & is_sampled(dense, stride)])


def test_keys_never_change_and_ignore_only_spelling():
    assert key_of(letters_of("Où est le café? 天 2+3")) == 14746194280826670071
    assert letters_of(unicodedata.normalize("NFD", "“OÙ est\nle  café” 天 ２+3.")) == letters_of(
        "Où est le café? 天 2+3"
    )
    assert len({letters_of(text) for text in ("2+3", "2*3", "2-3", "天", "地", "का", "कि")}) == 7


def test_copies_are_counted_within_and_across_sources_unless_dedup_is_off():
    pages = ["".join(page(seed, n_words=60)) for seed in range(30)]
    write_jsonl("a.jsonl", [{"text": f"Day {day}. {text}"} for day in range(3) for text in pages])
    write_jsonl("b.jsonl", [{"text": text} for text in pages[:10]])
    sources = (Source("a.jsonl", "a"), Source("b.jsonl", "b"))
    a, b = mix_of(*sources, allow_overlap=True).sources
    assert (a.packed[0].n_documents, b.packed[0].n_documents) == (20, 10)
    assert sorted(a.sides.split.report.counts.values()) == [10, 60]
    assert mix_of(*sources, allow_overlap=True, dedup=False).sources[0].packed[0].n_documents == 90


def test_repeated_instruction_rows_stay():
    Path("v.txt").write_text(prose(9), "utf-8")
    mix = mix_of(Source(write_jsonl("a.jsonl", pairs(10) * 3), "a"), val_data="v.txt")
    assert mix.sources[0].packed[0].n_documents == 30
