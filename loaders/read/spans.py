"""Stretches of tokens in files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from runtime.console import UserError
from runtime.files import check_stamps


@dataclass(frozen=True)
class Span:
    """Tokens `start` to `stop` of a file. Each read opens it anew: a lasting memory map keeps what it touched."""

    path: Path
    dtype: str
    start: int
    stop: int
    header_bytes: int = 0
    mask_path: Path | None = None  # one byte for each token: 1 if it is a target
    stamps: tuple[tuple[Path, int, int], ...] = ()  # of files that must not change while they are read

    def __len__(self) -> int:
        return self.stop - self.start

    def cut(self, start: int, stop: int) -> Span:
        """The part between two offsets into this span, which may lie outside it."""
        start, stop = (self.start + min(max(int(offset), 0), len(self)) for offset in (start, stop))
        return replace(self, start=start, stop=max(start, stop))

    def ids(self) -> np.ndarray:
        ids = np.empty(len(self), self.dtype)
        _read_into(self, self.path, self.header_bytes, ids, [(self.start, len(self), 0)])
        return ids


def read_pieces(pieces: Sequence[tuple[Span, int, int, int]], size: int) -> tuple[np.ndarray, np.ndarray]:
    """`size` ids, and which of them are targets. A piece is (span, offset in it, count, place in the result)."""
    by_file: dict[Path, tuple[Span, list[tuple[int, int, int]]]] = {}
    by_dtype = {kind: np.zeros(size, kind) for kind in {piece[0].dtype for piece in pieces}}
    mask = np.zeros(size, "u1")
    for span, offset, count, place in pieces:
        by_file.setdefault(span.path, (span, []))[1].append((span.start + offset, count, place))
        if not span.mask_path:
            mask[place : place + count] = 1
    for span, stretches in by_file.values():
        _read_into(span, span.path, span.header_bytes, by_dtype[span.dtype], stretches)
        if span.mask_path:
            _read_into(span, span.mask_path, 0, mask, stretches)
    return reduce(np.add, (ids.astype(np.int64) for ids in by_dtype.values())), mask != 0


def _read_into(
    span: Span, path: Path, header_bytes: int, values: Any, stretches: Sequence[tuple[int, int, int]]
) -> None:
    """A stretch is (start in the file, count, place in the values)."""
    try:
        with open(path, "rb", buffering=0) as file:
            for start, count, place in stretches:
                file.seek(header_bytes + start * values.itemsize)
                if file.readinto(values[place : place + count]) < count * values.itemsize:
                    raise EOFError
    except (FileNotFoundError, EOFError):
        raise UserError(f"{path} is cut short or gone: if it is cached, delete its folder and run again.") from None
    finally:
        check_stamps(span.stamps)
