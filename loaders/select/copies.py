"""Finds the documents that are copies of earlier ones, exact or near.

A document is compared with all that came before, and not with each document in turn as in MinHash. So a copy is found
even if it was cut into other documents than its original, as two editions of a book are.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loaders.read.cache import build_once, damaged
from loaders.select.shingles import joined
from loaders.select.sketches import Sketches

_RULE_VERSION = "1"  # Raise it whenever the rule changes, as its results are cached.
_LEAST_SHINGLES = 8  # With fewer, only an exact copy counts.
_MOST_OWNERS = 8  # A shingle that more documents have may be a template's.
_PAIR_LETTERS = 64
_BUCKET_SHINGLES = 2**21  # So many are sorted at a time, which bounds the memory.


class _Counts(NamedTuple):
    """Of each document's shingles. One is *seen* if an earlier document has it, and *rare* if few documents do."""

    total: np.ndarray
    seen: np.ndarray
    rare: np.ndarray
    rare_and_seen: np.ndarray


def find_copies(parts: Sequence[Sketches], earlier: Sequence[Sketches], cache: Path) -> list[np.ndarray]:
    """For each part, a mask of its documents that repeat those before them, or those of the `earlier` parts."""
    sizes = [len(part) for part in parts]
    if all(part.is_row.all() for part in parts):
        return [np.zeros(size, bool) for size in sizes]

    def build(folder: Path) -> None:
        is_copy = _exact_copies(parts, earlier) | _near_copies(parts, earlier, folder)
        (folder / "copies").write_bytes(is_copy.tobytes())  # numpy's tofile may not notice a full disk.

    key = ["copies", _RULE_VERSION, str(len(earlier)), *(part.cache_key for part in (*earlier, *parts))]
    folder = build_once(cache, key, build)
    with suppress(FileNotFoundError):
        if len(is_copy := np.fromfile(folder / "copies", bool)) == sum(sizes):
            return np.split(is_copy, np.cumsum(sizes)[:-1])
    raise damaged(folder)


def _exact_copies(parts: Sequence[Sketches], earlier: Sequence[Sketches]) -> np.ndarray:
    # In a very short text, punctuation may be the whole difference, as between 1.5 and 15.
    everything = (*earlier, *parts)
    keys = np.concatenate([np.where(p.n_shingles.any(1), p.keys[:, -1], p.hashes) for p in everything])
    is_document = np.concatenate([~part.is_row for part in everything])
    documents = np.flatnonzero(is_document)
    is_document[documents[np.unique(keys[documents], return_index=True)[1]]] = False
    return is_document[sum(map(len, earlier)) :]


def _near_copies(parts: Sequence[Sketches], earlier: Sequence[Sketches], folder: Path) -> np.ndarray:
    """Tables and forms may have only familiar shingles, in a new order. So pairs of shingles must be familiar too."""
    stride = max(part.stride for part in (*earlier, *parts))
    single = _count(parts, earlier, stride, 0, folder)
    pairs = _count(parts, earlier, stride, _PAIR_LETTERS // stride, folder)
    is_almost_all_seen = (single.seen >= 0.9 * single.total) & (pairs.seen > 0.85 * pairs.total)
    # Three quarters are left if one word in 30 is changed. But what a template supplies is no sign of a copy.
    is_edited = (single.rare >= single.total / 3) & (single.rare_and_seen >= 0.75 * single.rare)
    is_edited &= pairs.rare_and_seen > 0.25 * pairs.rare
    return (single.total >= _LEAST_SHINGLES) & (is_almost_all_seen | is_edited)


def _count(parts: Sequence[Sketches], earlier: Sequence[Sketches], stride: int, gap: int, folder: Path) -> _Counts:
    """With a `gap`, each shingle is first paired with that which comes so many later."""
    n_owners = 1 + sum(map(len, parts))
    owner_bits = np.uint64(n_owners.bit_length())
    n_shingles = sum(int(part.n_shingles.sum()) * part.stride // stride for part in (*earlier, *parts))
    counts = np.zeros((len(_Counts._fields), n_owners), np.int64)
    for entries in sorted_buckets(_entries(parts, earlier, stride, gap, owner_bits), n_shingles, folder):
        hashes = entries >> owner_bits
        owners = (entries - (hashes << owner_bits)).view(np.int64)
        is_seen = np.concatenate([[False], hashes[1:] == hashes[:-1]])
        run = np.cumsum(~is_seen)
        is_rare = np.bincount(run)[run] <= _MOST_OWNERS
        counts += [np.bincount(owners[m], minlength=n_owners) for m in (..., is_seen, is_rare, is_rare & is_seen)]
    return _Counts(*counts[:, 1:])


def _entries(
    parts: Sequence[Sketches], earlier: Sequence[Sketches], stride: int, gap: int, owner_bits: np.uint64
) -> Iterator[np.ndarray]:
    """Hashes whose last bits are their owner: 0 in an earlier part, or else the document's number, counted from 1.

    So once they are sorted, a shingle's first owner comes first.
    """
    firsts = [0] * len(earlier) + list(1 + np.cumsum([0, *map(len, parts[:-1])]))
    for part, first in zip((*earlier, *parts), firsts, strict=True):
        for hashes, segments in part.shingles(~part.is_row, stride):
            if gap:
                is_pair = segments[:-gap] == segments[gap:]
                hashes = joined(hashes[:-gap], hashes[gap:])[is_pair]
                segments = segments[gap:][is_pair]
            entries = hashes >> owner_bits << owner_bits
            yield entries | (first + segments // 2).astype(np.uint64) if first else entries


def sorted_buckets(blocks: Iterator[np.ndarray], n_entries: int, folder: Path) -> Iterator[np.ndarray]:
    """Sorts on disk, by dealing the entries into files by their first bits."""
    n_buckets = 1 + n_entries // _BUCKET_SHINGLES
    bounds = np.array([number * 2**32 // n_buckets << 32 for number in range(1, n_buckets)], np.uint64)
    buckets = [folder / f"bucket {number}" for number in range(n_buckets)]
    for entries in blocks:
        entries.sort()
        for bucket, own in zip(buckets, np.split(entries, np.searchsorted(entries, bounds)), strict=True):
            if len(own):
                with bucket.open("ab") as file:
                    file.write(own.tobytes())
    for bucket in filter(Path.exists, buckets):
        entries = np.fromfile(bucket, np.uint64)
        bucket.unlink()
        entries.sort()
        yield entries
