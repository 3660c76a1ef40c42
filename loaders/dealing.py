"""Deals a mix's rows among its sources, evenly and by their shares. A row's source follows from its number alone."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np

from loaders.packing import read_from
from runtime.batches import Row, Rows


def deal(n_rows: int, shares: Sequence[Fraction]) -> list[int]:
    """How many of the first `n_rows` come from each source.

    Each takes its rounded share of the rows that the earlier ones leave. So one more row raises exactly one count, and
    all along the run every count stays within a few rows of its share.
    """
    counts = []
    for numerator, denominator in _shares_of_remainder(shares):
        counts.append((2 * n_rows * numerator + denominator) // (2 * denominator))  # rounded half up
        n_rows -= counts[-1]
    return counts


def _shares_of_remainder(shares: Sequence[Fraction]) -> list[tuple[int, int]]:
    """shares[n] / sum(shares[n:]) as (numerator, denominator): Fraction is too slow to use for every row."""
    return [(share / sum(shares[n:])).as_integer_ratio() if share else (0, 1) for n, share in enumerate(shares)]


class Dealer:
    def __init__(self, shares: Sequence[Fraction]) -> None:
        self._parts = _shares_of_remainder(shares)

    def place(self, number: int) -> tuple[int, int]:
        """The source whose count grows at this row, and the row's number within it."""
        for source, (numerator, denominator) in enumerate(self._parts):
            count, excess = divmod(2 * number * numerator + denominator, 2 * denominator)
            if excess + 2 * numerator >= 2 * denominator:
                return source, count
            number -= count
        raise ValueError("no source has a share")


class Mixed:
    """Rows from several sources. An epoch is one pass over the `heaviest`.

    A source's `shift` is added to the numbers of its rows. So after a change of shares, it goes on where it stood.
    """

    def __init__(
        self, sources: Sequence[Rows], shares: Sequence[Fraction], shifts: Sequence[int], heaviest: int
    ) -> None:
        self._sources = sources
        self._shares = shares
        self._shifts = shifts
        self._heaviest = heaviest
        self._dealer = Dealer(shares)
        self.fingerprint = ""
        self.origin = ""

    def counts(self, n_rows: int) -> list[int]:
        """How far each source has been read after so many rows."""
        return [count + shift for count, shift in zip(deal(n_rows, self._shares), self._shifts, strict=True)]

    def __len__(self) -> int:
        return round(len(self._sources[self._heaviest]) / self._shares[self._heaviest])

    def __getitem__(self, number: int) -> Row:
        return self.__getitems__([number])[0]

    def __getitems__(self, numbers: Sequence[int]) -> list[Row]:
        def places() -> Iterator[tuple[int, int]]:
            for source, own in map(self._dealer.place, numbers):
                yield source, abs(own + self._shifts[source])  # Only a row from before the change can fall below 0.

        return read_from(self._sources, places())


def weighted_mean(by_source: Mapping[str, float], weights: Mapping[str, float]) -> float:
    """Sources that are only evaluated count alike, if there are no others."""
    own = [weights[name] for name in by_source]
    return float(np.average(list(by_source.values()), weights=own if any(own) else None))
