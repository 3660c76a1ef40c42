"""Packs whole documents into rows, and chains the rows of a source's parts."""

import math
from bisect import bisect_left, insort
from collections.abc import Sequence

import numpy as np

import core
from loaders.cache import Documents


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The row of each item. Longest first, each goes into the fullest row that has room for it."""
    order = np.argsort(-lengths, kind="stable")
    rows_by_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # the keys of rows_by_room, sorted
    chosen, n_rows = [], 0
    for length in lengths[order].tolist():
        place = bisect_left(rooms, length)
        if place == len(rooms):
            row, room, n_rows = n_rows, capacity, n_rows + 1
        else:
            room = rooms[place]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rows_by_room[room], rooms[place]
        chosen.append(row)
        if room := room - length:
            if room not in rows_by_room:
                insort(rooms, room)
            rows_by_room.setdefault(room, []).append(row)
    rows = np.empty(len(lengths), np.int64)
    rows[order] = chosen
    return rows


class Packed:
    """Rows of whole documents. Only one that is longer than a row is split, and it loses no target by that."""

    def __init__(self, documents: Documents, chosen: np.ndarray, seq_len: int, *, seed: int, isolated: bool) -> None:
        self._span, self._seq_len, self._seed, self._isolated = documents.span, seq_len, seed, isolated
        indices = np.flatnonzero(chosen & (documents.lengths > 0))
        indices = indices[np.argsort(documents.hashes[indices], kind="stable")]  # neighbours do not share a row
        starts, lengths = documents.starts[indices], documents.lengths[indices]
        self.n_documents, self.n_tokens = len(indices), int(lengths.sum())
        self.fingerprint = core.digest(documents.digest, np.packbits(chosen).tobytes(), str(isolated))

        n_pieces = -(-lengths // seq_len)
        owner = np.repeat(np.arange(len(indices)), n_pieces)
        offsets = seq_len * (np.arange(len(owner)) - (np.cumsum(n_pieces) - n_pieces)[owner])
        piece_starts, left = starts[owner] + offsets, lengths[owner] - offsets
        rows = best_fit(np.minimum(left, seq_len), seq_len)
        rows = np.argsort(np.argsort(-np.bincount(rows), kind="stable"))[rows]  # renumbered: most documents first
        order = np.argsort(rows, kind="stable")
        self._pieces = np.stack([piece_starts, left], axis=1)[order]  # where each starts, and its document's rest
        self._first_piece = np.concatenate([[0], np.cumsum(np.bincount(rows))])

    def __len__(self) -> int:
        return len(self._first_piece) - 1

    def _row_at(self, number: int) -> int:
        """Shuffles within bands of like rows and takes one from each in turn, as one row may hold a hundred documents
        and the next only one. So any stretch of a run has its share of short ones."""
        n_bands = min(256, math.isqrt(len(self)))
        band_size = len(self) // n_bands
        epoch, place = divmod(number, len(self))
        if place >= n_bands * band_size:  # the few that are left over
            return place
        turn = epoch * band_size + place // n_bands
        band = core.shuffled(turn * n_bands + place % n_bands, n_bands, self._seed)
        return band * band_size + core.shuffled(turn, band_size, self._seed + band + 1)

    def __getitem__(self, number: int) -> core.Row:
        index, used = self._row_at(number), 0
        inputs, targets, _ = core.empty_row(self._seq_len)
        positions = np.zeros(self._seq_len, np.int64)
        for start, left in self._pieces[self._first_piece[index] : self._first_piece[index + 1]]:
            size = min(left, self._seq_len)
            piece = self._span.cut(start, start + min(left, size + 1))  # a split document's next token is a target
            ids = piece.ids().astype(np.int64)
            inputs[used : used + size], positions[used : used + size] = ids[:size], np.arange(size)
            targets[used : used + len(ids) - 1] = np.where(piece.mask(), ids, core.IGNORE)[1:]
            used += size
        return core.Row(inputs, targets, positions if self._isolated else None)


class Chained:
    """The rows of several parts, one after another. Adding a part only appends to the first epoch."""

    def __init__(self, parts: Sequence[core.Rows]) -> None:
        self._parts = parts

    @property
    def fingerprint(self) -> str:
        return self._parts[0].fingerprint

    @property
    def origin(self) -> str:
        return getattr(self._parts[0], "origin", "")

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def __getitem__(self, number: int) -> core.Row:
        epoch, index = divmod(number, len(self))
        for part in self._parts:
            if index < len(part):
                break
            index -= len(part)
        return part[epoch * len(part) + index]
