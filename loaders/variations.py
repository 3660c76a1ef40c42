"""Varies pretraining's rows so that a model learns more from them. A row stays a pure function of seed and number."""

from collections.abc import Sequence
from json import loads

import numpy as np

from runtime.batches import IGNORE, Row, Rows, read_rows
from runtime.files import digest
from runtime.tokenizer import Tokenizer

N_PIECES = 4  # The short rows in the place of one


class _Varied:
    """The same data as `rows`, so a run may change from one to the other."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self.fingerprint = rows.fingerprint
        self.origin = getattr(rows, "origin", "")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> Row:
        return self.__getitems__([number])[0]

    def __getitems__(self, numbers: Sequence[int]) -> list[Row]:
        raise NotImplementedError


class ShortRows(_Varied):
    """Three rows in four hold a quarter each of four rows, and each quarter sees only itself.

    A step of a few rows thereby samples four times as many places in the data. Rows only trade their quarters, so an
    epoch keeps its targets. The whole rows, which teach the long context, come 8 together: a micro-batch on a CPU.
    """

    _PERIOD = 32
    _N_SHORT = 24  # The first so many of each period
    _BLOCK = N_PIECES * _PERIOD  # These rows trade among themselves.

    def __init__(self, rows: Rows, seq_len: int) -> None:
        super().__init__(rows)
        self.piece_len = seq_len // N_PIECES
        self._positions = np.arange(seq_len) % self.piece_len

    def _sources(self, number: int) -> list[int]:
        """The row that gives each piece, or just the row itself."""
        start = number - number % self._BLOCK
        spans_epochs = start // len(self) != (start + self._BLOCK - 1) // len(self)
        if spans_epochs or number % self._PERIOD >= self._N_SHORT:
            return [number]
        return [start + (number + piece * self._PERIOD) % self._BLOCK for piece in range(N_PIECES)]

    def __getitems__(self, numbers: Sequence[int]) -> list[Row]:
        sources = list(map(self._sources, numbers))
        needed = sorted(set().union(*sources))
        whole = dict(zip(needed, read_rows(self._rows, needed), strict=True))
        return [self._joined([whole[number] for number in own]) for own in sources]

    def _joined(self, rows: Sequence[Row]) -> Row:
        if len(rows) == 1:
            return rows[0]
        pieces = [(row, slice(n * self.piece_len, (n + 1) * self.piece_len)) for n, row in enumerate(rows)]
        inputs = np.concatenate([row.inputs[piece] for row, piece in pieces])
        targets = np.concatenate([row.targets[piece] for row, piece in pieces])
        return Row(inputs, targets, self._positions)


class BPEDropout(_Varied):
    """Undoes merges at random (after Provilkov et al., 2020), so a text is other tokens each time that it is read.

    A token falls into its two halves at `rate`, and so does each half. What no longer fits the row is left out of it.
    """

    def __init__(self, rows: Rows, halves: np.ndarray, rate: float, seed: int) -> None:
        super().__init__(rows)
        self._halves = halves
        self._threshold = np.uint64(rate * 2**64)
        self._seed = np.uint64(int(digest(f"bpe {seed}")[:15], 16))

    def __getitems__(self, numbers: Sequence[int]) -> list[Row]:
        rows = read_rows(self._rows, numbers)
        inputs = np.stack([row.inputs for row in rows])  # (B, T)
        targets = np.stack([row.targets for row in rows])
        is_target = targets != IGNORE
        following = np.where(is_target, targets, np.roll(inputs, -1, 1))
        ids = np.concatenate([inputs[:, :1], following], 1)  # (B, T + 1)
        mask = np.pad(is_target, ((0, 0), (1, 0)))

        width = ids.shape[1]
        keys = _hashed(np.array(numbers, np.uint64) + self._seed)[:, None] + np.arange(width, dtype=np.uint64)
        pieces, places = self._split(ids.flatten(), keys.flatten())
        starts = np.searchsorted(places, width * np.arange(len(rows)))
        kept = starts[:, None] + np.arange(width)  # (B, T + 1)
        ids = pieces[kept]
        targets = np.where(mask.flatten()[places[kept]], ids, IGNORE)
        return list(map(Row, ids[:, :-1], targets[:, 1:]))

    def _split(self, ids: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The pieces of the tokens, and for each the place of its token. A token's key alone decides its fate."""
        places = np.arange(len(ids))
        is_undecided = np.ones(len(ids), bool)
        while is_undecided.any():
            keys = _hashed(keys)
            falls = is_undecided & (self._halves[ids, 0] >= 0) & (keys < self._threshold)
            halves = self._halves[ids[falls]]
            ids, keys, places, is_undecided = (np.repeat(array, 1 + falls) for array in (ids, keys, places, falls))
            ids[is_undecided] = halves.flatten()
            keys[np.flatnonzero(is_undecided)[1::2]] += np.uint64(1)
        return ids, places


def halves_of_tokens(tokenizer: Tokenizer | None) -> np.ndarray | None:
    """For each id, the two that were merged into it, or -1 twice: (V, 2). None if the tokenizer has no merges."""
    if tokenizer is None:
        return None
    definition = loads(tokenizer.definition)
    vocab = definition["model"].get("vocab")
    halves = np.full((tokenizer.size, 2), -1)
    for merge in reversed(definition["model"].get("merges", [])):  # Of several that give one token, the first counts.
        left, right = merge.split(" ") if isinstance(merge, str) else merge
        if left + right in vocab:
            halves[vocab[left + right]] = vocab[left], vocab[right]
    halves[list(tokenizer.special_tokens)] = -1
    return halves if (halves >= 0).any() else None


def _hashed(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's hash. A generator for each row would take longer than all the rest."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(factor)
    return keys ^ keys >> np.uint64(31)
