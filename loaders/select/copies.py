"""Finds the documents that are copies of earlier ones, exact or near.

A document is compared with all that came before, and not with each document in turn as in MinHash. So a copy is found
even if it was cut into other documents than its original, as two editions of a book are.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from loaders.read.cache import build_once, damaged
from loaders.select.shingles import joined
from loaders.select.sketches import Sketches

_RULE_VERSION = "1"  # Raise it whenever the rule changes, as its results are cached.
_COPY_SHARE = 0.75  # Of its shingles. So many are left if one word in 25 is changed.
_LEAST_SHINGLES = 8  # With fewer, only an exact copy counts.
# Tables and logs may have only familiar shingles, in a new order. So some must also follow each other as they did.
_PAIR_LETTERS = 64
_PAIR_SHARE = 0.25
_BUCKET_SHINGLES = 2**22  # So many are sorted at a time, which bounds the memory.


def find_copies(part: Sketches, earlier: Sequence[Sketches], cache: Path) -> np.ndarray:
    """A mask of the part's documents that repeat its own earlier ones, or those of the `earlier` parts."""
    if part.is_row.all():
        return np.zeros(len(part), bool)

    def build(folder: Path) -> None:
        n_seen, n_shingles = _count_seen(part, earlier, 0, folder)
        n_pairs_seen, n_pairs = _count_seen(part, earlier, _PAIR_LETTERS // part.stride, folder)
        is_near = (n_shingles >= _LEAST_SHINGLES) & (n_seen >= _COPY_SHARE * n_shingles)
        is_near &= n_pairs_seen > _PAIR_SHARE * n_pairs
        is_copy = is_near | _exact_copies(part, earlier)
        (folder / "copies").write_bytes(is_copy.tobytes())  # numpy's tofile may not notice a full disk.

    key = ["copies", _RULE_VERSION, *(sketches.cache_key for sketches in (*earlier, part))]
    folder = build_once(cache, key, build)
    with suppress(FileNotFoundError):
        if len(is_copy := np.fromfile(folder / "copies", bool)) == len(part):
            return is_copy
    raise damaged(folder)


def _exact_copies(part: Sketches, earlier: Sequence[Sketches]) -> np.ndarray:
    keys = part.keys[:, -1]
    is_copy = np.ones(len(part), bool)
    is_copy[np.unique(keys, return_index=True)[1]] = False
    for sketches in earlier:
        is_copy |= np.isin(keys, sketches.keys[~sketches.is_row, -1])
    return is_copy & ~part.is_row


def _count_seen(part: Sketches, earlier: Sequence[Sketches], gap: int, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """For each document: how many of its shingles an earlier one has, and how many it has.

    With a `gap`, each shingle is first paired with that which comes so many later.
    """
    # An entry is a hash whose last bits are its owner: 0 in an earlier part, else the document's number plus 1.
    # Once they are sorted, a shingle's first owner comes first.
    owner_bits = np.uint64(len(part).bit_length())
    n_buckets = 1 + sum(int(s.n_shingles.sum()) * s.stride // part.stride for s in (*earlier, part)) // _BUCKET_SHINGLES
    bounds = np.array([number * 2**32 // n_buckets << 32 for number in range(1, n_buckets)], np.uint64)
    buckets = [folder / f"bucket {number}" for number in range(n_buckets)]
    for sketches in (*earlier, part):
        for hashes, segments in sketches.shingles(~sketches.is_row, part.stride):
            if gap:
                is_pair = segments[:-gap] == segments[gap:]
                hashes = joined(hashes[:-gap], hashes[gap:])[is_pair]
                segments = segments[gap:][is_pair]
            entries = hashes >> owner_bits << owner_bits
            if sketches is part:
                entries |= (segments // 2 + 1).astype(np.uint64)
            entries.sort()
            for bucket, own in zip(buckets, np.split(entries, np.searchsorted(entries, bounds)), strict=True):
                with bucket.open("ab") as file:
                    file.write(own.tobytes())

    n_seen = np.zeros(len(part) + 1, np.int64)
    n_all = np.zeros(len(part) + 1, np.int64)
    for bucket in filter(Path.exists, buckets):
        entries = np.fromfile(bucket, np.uint64)
        bucket.unlink()
        entries.sort()
        hashes = entries >> owner_bits
        owners = (entries - (hashes << owner_bits)).view(np.int64)
        n_seen += np.bincount(owners[1:][hashes[1:] == hashes[:-1]], minlength=len(n_seen))
        n_all += np.bincount(owners, minlength=len(n_all))
    return n_seen[1:], n_all[1:]
