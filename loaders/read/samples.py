"""An even sample of a source that is too large to read whole, however it is sorted.

Each record has a place between 0 and 1, and a sample takes those within a range. So samples of ranges that touch hold
each record once.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples spread evenly, whatever the period of the data.


@dataclass(frozen=True)
class Sample:
    """Of a source, or of a stretch of it: a file, or a group of Parquet's rows.

    From the source's first byte to its last, places run `n_laps` times from 0 to 1. A stretch that is shorter than a
    lap has only a narrow range of them, so most samples need not open it. With no laps, every stretch has all places.
    """

    low: float = 0.0
    high: float = 1.0
    n_laps: float = 0.0
    start: float = 0.0  # The place of the stretch's first byte
    first_row: int = 0  # Added to the rows' numbers, so that not all short files give the same places

    def within(self, start: float, stop: float) -> Sample:
        """The sample of the stretch between two fractions of this one."""
        return replace(self, start=(self.start + start * self.n_laps) % 1, n_laps=(stop - start) * self.n_laps)

    @property
    def is_empty(self) -> bool:
        if not 0 < self.n_laps < 1 or self.low <= self.start < self.high:
            return False
        return (self.low - self.start) % 1 > self.n_laps

    def takes(self, row: int) -> bool:
        place = (row + self.first_row) * _GOLDEN_RATIO % 1
        if 0 < self.n_laps < 1:
            place = (self.start + place * self.n_laps) % 1
        return self.low <= place < self.high
