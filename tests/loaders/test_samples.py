"""Samples of a huge source are even, and together hold each record once."""

import os
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from loaders.read import cache, readers
from loaders.read.readers import ReadOptions
from loaders.read.samples import Sample
from loaders.read.source import Source
from tests.helpers import write_jsonl

ROWS = [{"text": f"{number:05}"} for number in range(6000)]


def write_sorted(layout):
    Path("d").mkdir()
    if layout == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "d/a.parquet", row_group_size=20)
    elif layout == "saved":
        pytest.importorskip("datasets").Dataset.from_list(ROWS).save_to_disk("d")
    else:
        edges = {"one file": [0, 6000], "many files": range(0, 6001, 20), "uneven": [*range(0, 601, 20), 6000]}[layout]
        for start, stop in pairwise(edges):
            write_jsonl(f"d/{start:05}.jsonl", ROWS[start:stop])


def numbers_in(low, high):
    records = Source("d").records(Path("cache"), ReadOptions(sample=Sample(low, high, 64)), interleaved=False)
    return [int(record.columns["text"]) for record in records]


@pytest.mark.parametrize("layout", ["one file", "many files", "uneven", "parquet", "saved"])
def test_each_tenth_of_a_sorted_source_has_its_share(layout):
    write_sorted(layout)
    samples = [numbers_in(*edges) for edges in pairwise([0, 1 / 16, 1 / 8, 1 / 2, 1])]
    assert sorted(number for sample in samples for number in sample) == list(range(6000))
    tenths = Counter(number // 600 for number in samples[0])
    assert all(28 < tenths[tenth] < 47 for tenth in range(10))


def test_a_small_sample_opens_few_of_many_files(monkeypatch):
    write_sorted("many files")
    opened = []
    monkeypatch.setattr(readers, "_json_records", lambda path, _: opened.append(path) or iter(()))
    numbers_in(0, 1 / 64)
    assert 60 < len(opened) < 80


def test_any_edit_of_a_large_file_changes_its_digest_and_an_unchanged_one_is_hashed_once(monkeypatch):
    monkeypatch.setattr(cache, "_QUICKLY_HASHED_BYTES", 10)
    path = Path("a.txt")
    path.write_bytes(bytes(2**21))
    before = path.stat()
    first = cache.files_digest([path], Path("cache"))
    with monkeypatch.context() as patch:
        patch.delattr(cache, "_hash_files")
        assert cache.files_digest([path], Path("cache")) == first
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The clock may be coarse.
        path.write_bytes(bytes(2**20 + 77) + b"x" + bytes(2**20 - 78))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cache.files_digest([path], Path("cache")) != first
