"""Hashes text so that copies match, whatever their spacing, case, punctuation, normal form and script.

A shingle is a window of 32 letters, about six words. Its own first letters decide whether it is in a sample, so two
texts sample the same shingles of a passage that they share, wherever they were cut.
"""

import hashlib
import math
import unicodedata
from functools import lru_cache

import numpy as np

from runtime.plan import power_of_two_below

WIDTH = 32
SPARSEST_STRIDE = 32
_ODD = np.uint64(0x9E3779B97F4A7C15)
_SENTENCE_MARKS = ".,;:!?'\"`¡¿、。।॥،؛؟"


@lru_cache
def _letter_table() -> np.ndarray:
    """For each UTF-16 unit, up to three bytes, and zeros for the rest. Operators stay: 2+3 is not 2*3."""
    table = []
    for code in range(2**16):
        character = chr(code)
        kind = unicodedata.category(character)
        lower = ord(character.lower()[0])
        if kind[0] == "Z" or kind in ("Cc", "Cf", "Pi", "Pf") or character in _SENTENCE_MARKS:
            table.append(0)
        elif kind == "Pd":
            table.append(ord("-"))
        elif lower < 128:
            table.append(lower)
        elif kind == "Lo" and unicodedata.east_asian_width(character) == "W":  # It says as much as three letters.
            table.append(0x808080 | code & 127 | (code >> 7 & 127) << 8 | code >> 14 << 16)
        else:
            table.append(128 | lower & 127)
    return np.array(table, "<u4")


def letters_of(text: str) -> bytes:
    units = unicodedata.normalize("NFKC", text).encode("utf-16-le", "surrogatepass")
    return _letter_table().take(np.frombuffer(units, "<u2")).tobytes().translate(None, b"\0")


def key_of(letters: bytes) -> int:
    """It decides what is held out, in every release, so it must never change."""
    return int.from_bytes(hashlib.blake2b(letters, digest_size=8).digest(), "little")


def stride_for(n_bytes: float) -> int:
    """One shingle in so many is sampled. It grows with the text: 1 below 256 KB, 8 at 4 MB, and 32 from 64 MB on."""
    return power_of_two_below(min(math.sqrt(n_bytes / 2**16), SPARSEST_STRIDE))


def joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """One hash of each two."""
    hashes = (first ^ first >> np.uint64(32)) * _ODD + second
    return (hashes ^ hashes >> np.uint64(29)) * _ODD


def shingles_of(data: bytes, stride: int, width: int = WIDTH, unit: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """The sampled windows of `width` symbols, each of `unit` bytes: where they start, and their hashes."""
    n_windows = len(data) // unit - width + 1
    if n_windows < 1:
        return np.empty(0, np.int64), np.empty(0, np.uint64)
    words = np.ndarray((len(data) - 8) // unit + 1, "<u8", data, strides=(unit,))  # The 8 bytes from each symbol on
    marks = words[:n_windows] * _ODD
    marks >>= np.uint64(59)
    starts = np.flatnonzero(is_sampled(marks, stride))
    starts = starts[words[starts] != words[starts + 1]]  # A run of one symbol, such as padding, says nothing.
    hashes = words[starts]
    for offset in range(8 // unit, width, 8 // unit):
        hashes = joined(hashes, words[starts + offset])
    return starts, hashes >> np.uint64(5) << np.uint64(5) | marks[starts]


def is_sampled(hashes: np.ndarray, stride: int) -> np.ndarray:
    """A hash's last five bits tell which strides sample it. So a sparser sample can be taken of a denser one."""
    return hashes.astype(np.uint8) & (stride - 1) == 0


class Index:
    """Finds distinct, sorted hashes among many more."""

    def __init__(self, hashes: np.ndarray) -> None:
        self._hashes = hashes
        n_bits = min(26, 6 + len(hashes).bit_length())
        self._shift = np.uint64(64 - n_bits)
        self._may_hold = np.zeros(2**n_bits, bool)  # By a hash's first bits, which is far quicker than a search
        self._may_hold[hashes >> self._shift] = True

    def find(self, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each match: its index among the others, and among its own."""
        theirs = np.flatnonzero(self._may_hold[others >> self._shift])
        own = np.searchsorted(self._hashes, others[theirs]).clip(max=len(self._hashes) - 1)
        is_match = self._hashes[own] == others[theirs]
        return theirs[is_match], own[is_match]
