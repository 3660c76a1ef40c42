"""Packs whole documents into rows, and chains the rows of a source's parts."""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from loaders.read.cache import Documents
from loaders.read.spans import read_pieces
from runtime.batches import IGNORE, Row, Rows, read_rows, shuffled
from runtime.files import digest


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Best-fit decreasing: longest first, each item goes into the fullest row with room. Returns each item's row."""
    order = np.argsort(-lengths, kind="stable")
    rows_by_room: dict[int, list[int]] = {}
    rooms: list[int] = []  # the keys of rows_by_room, sorted
    chosen = []
    n_rows = 0
    for length in lengths[order].tolist():
        place = bisect_left(rooms, length)
        if place == len(rooms):
            row = n_rows
            room = capacity
            n_rows = n_rows + 1
        else:
            room = rooms[place]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rows_by_room[room], rooms[place]
        chosen.append(row)
        room -= length
        if room:
            if room not in rows_by_room:
                insort(rooms, room)
            rows_by_room.setdefault(room, []).append(row)
    rows = np.empty(len(lengths), np.int64)
    rows[order] = chosen
    return rows


class Packed:
    """Rows of whole documents. A document is split only if it is longer than a row, and loses no target by that."""

    rows_per_group = 1

    def __init__(self, documents: Documents, chosen: np.ndarray, seq_len: int, *, seed: int, isolated: bool) -> None:
        self._span = documents.span
        self._seq_len = seq_len
        self._seed = seed
        self._isolated = isolated
        indices = np.flatnonzero(chosen & (documents.lengths > 0))
        indices = indices[np.argsort(documents.hashes[indices], kind="stable")]  # neighbours do not share a row
        starts = documents.starts[indices]
        lengths = documents.lengths[indices]
        self.n_documents = len(indices) // self.rows_per_group
        self.n_tokens = int(lengths.sum())
        self.fingerprint = digest(documents.digest, np.packbits(chosen).tobytes(), str(isolated))

        n_pieces = (lengths + seq_len - 1) // seq_len
        owner = np.repeat(np.arange(len(indices)), n_pieces)  # the document of each piece
        offsets = seq_len * (np.arange(len(owner)) - (np.cumsum(n_pieces) - n_pieces)[owner])
        piece_starts = starts[owner] + offsets
        left = lengths[owner] - offsets
        rows = self._rows_for(np.minimum(left, seq_len))
        order = np.argsort(rows, kind="stable")
        self._pieces = np.stack([piece_starts, left], axis=1)[order]  # (n_pieces, 2): start, tokens left in document
        self._first_piece = np.concatenate([[0], np.cumsum(np.bincount(rows))])

    def _rows_for(self, lengths: np.ndarray) -> np.ndarray:
        rows = best_fit(lengths, self._seq_len)
        return np.argsort(np.argsort(-np.bincount(rows), kind="stable"))[rows]  # renumbered: most documents first

    def __len__(self) -> int:
        return len(self._first_piece) - 1

    def _row_at(self, number: int) -> int:
        """A stratified shuffle. A row may hold one document or a hundred, so rows are grouped into bands by that
        count and the bands take turns. Any stretch of a run then gets its share of short documents."""
        n_rows = len(self) // self.rows_per_group
        n_bands = min(256, math.isqrt(n_rows))
        band_size = n_rows // n_bands
        epoch, place = divmod(number, n_rows)
        if place >= n_bands * band_size:  # the few that are left over
            return place
        turn = epoch * band_size + place // n_bands
        band = shuffled(turn * n_bands + place % n_bands, n_bands, self._seed)
        return band * band_size + shuffled(turn, band_size, self._seed + band + 1)

    def __getitem__(self, number: int) -> Row:
        return self.__getitems__([number])[0]

    def __getitems__(self, numbers: Sequence[int]) -> list[Row]:
        seq_len = self._seq_len
        width = self._seq_len + 1  # a split document's next token is a target too
        positions = np.zeros((len(numbers), seq_len), np.int64)  # (B, T)
        counting = np.arange(seq_len)
        pieces = []
        indices = np.array([self._row_at(number) for number in numbers])
        for row, (first, stop) in enumerate(self._first_piece[indices[:, None] + [0, 1]].tolist()):
            used = 0
            for start, left in self._pieces[first:stop].tolist():
                size = min(left, seq_len)
                pieces.append((self._span, start, min(left, width), row * width + used))
                positions[row, used : used + size] = counting[:size]
                used += size
        ids, mask = read_pieces(pieces, len(numbers) * width)  # each (B * (T + 1),)
        mask[[place for *_, place in pieces]] = False  # the document before does not predict this one's first token
        inputs = ids.reshape(-1, width)[:, :-1]  # (B, T)
        targets = np.where(mask, ids, IGNORE).reshape(-1, width)[:, 1:]  # (B, T)
        return list(map(Row, inputs, targets, positions) if self._isolated else map(Row, inputs, targets))


class PackedPairs(Packed):
    """Documents that come in twos, none longer than a row. An even row has the chosen sides of some pairs, and the
    next their rejected sides."""

    rows_per_group = 2

    def _rows_for(self, lengths: np.ndarray) -> np.ndarray:
        groups = super()._rows_for(lengths.reshape(-1, 2).max(1))
        return np.stack([2 * groups, 2 * groups + 1], axis=1).ravel()

    def _row_at(self, number: int) -> int:
        return 2 * super()._row_at(number // 2) + number % 2


def read_from(sources: Sequence[Rows], places: Iterable[tuple[int, int]]) -> list[Row]:
    """The rows at these (source index, row number) pairs, in order. Each source is read in one call."""
    numbers = defaultdict(list)
    order = []
    for source, number in places:
        numbers[source].append(number)
        order.append(source)
    rows = {source: iter(read_rows(sources[source], own)) for source, own in numbers.items()}
    return [next(rows[source]) for source in order]


class Chained:
    """The rows of several parts, one after another. Adding a part only appends to the first epoch."""

    def __init__(self, parts: Sequence[Rows], epoch_scale: float = 1.0) -> None:
        """A stored run's epoch may be more than one pass, so that it keeps its length when rows are left out."""
        self._parts = parts
        self._epoch_scale = epoch_scale

    @property
    def fingerprint(self) -> str:
        return self._parts[0].fingerprint

    @property
    def origin(self) -> str:
        return getattr(self._parts[0], "origin", "")

    def __len__(self) -> int:
        return round(sum(map(len, self._parts)) * self._epoch_scale)

    def __getitem__(self, number: int) -> Row:
        return self.__getitems__([number])[0]

    def __getitems__(self, numbers: Sequence[int]) -> list[Row]:
        if len(self._parts) == 1:
            return read_rows(self._parts[0], numbers)
        sizes = list(map(len, self._parts))

        def place(number: int) -> tuple[int, int]:
            part = 0
            (epoch, index) = divmod(number, sum(sizes))
            while index >= sizes[part]:
                index = index - sizes[part]
                part = part + 1
            return part, epoch * sizes[part] + index

        return read_from(self._parts, map(place, numbers))
