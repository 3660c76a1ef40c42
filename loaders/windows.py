"""Pretraining's rows: windows of a fixed length, cut from tokens that lie end to end."""

from __future__ import annotations

import hashlib
import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from loaders.read.spans import Span, read_pieces
from runtime.batches import IGNORE, Row, shuffled
from runtime.console import UserError
from runtime.files import digest
from runtime.tokenizer import Tokenizer


class Windows:
    """Rows cut from spans of tokens laid end to end. Without a `stride`, each token is a target once an epoch.

    With `recut`, each later epoch begins at another token, and reads on from the last one to the first.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        seq_len: int,
        vocab_size: int,
        *,
        seed: int = 0,
        stride: int | None = None,
        recut: bool = False,
        pad_id: int | None = None,
        origin: str = "",
    ) -> None:
        self.origin = origin
        self._spans = [span for span in spans if len(span)]
        self._starts = [0, *accumulate(map(len, self._spans))]
        self._seq_len = seq_len
        self._stride = stride or seq_len
        self._recut = recut
        self._n_ids = vocab_size
        self._seed = seed
        self._pad_id = -1 if pad_id is None else pad_id
        self.n_tokens = self._starts[-1]
        # Checks and hashes 64M tokens before step 1: all of a small corpus, and blocks from all over a large one.
        content = hashlib.sha256()
        block = 2**18
        self.has_targets = False
        for start in range(0, self.n_tokens, max(block, self.n_tokens // 256)):
            (ids,), (mask,) = self._read([start], [0], min(block, self.n_tokens - start))
            content.update(ids.astype("<u4").tobytes() + np.packbits(mask).tobytes())
            self.has_targets |= bool(mask[1:].any())
        self.fingerprint = digest(content.digest(), f"{self.n_tokens} {self._stride}")

    @classmethod
    def for_tokenizer(
        cls, spans: Sequence[Span], tokenizer: Tokenizer | None, vocab_size: int, **options: Any
    ) -> Windows:
        """Ids that the tokenizer lacks are refused, and padding is no target, unless it is also a stop token."""
        pad_id = tokenizer.pad_id if tokenizer and tokenizer.pad_id not in tokenizer.stop_ids else None
        return cls(spans, vocab_size=tokenizer.size if tokenizer else vocab_size, pad_id=pad_id, **options)

    def _read(self, starts: Sequence[int], shifts: Sequence[int], width: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids from each start on, and which are targets: (starts, width). Past the last token there are none."""
        pieces = []
        for row, (start, shift) in enumerate(zip(starts, shifts, strict=True)):
            at = start
            stop = min(start + width, self.n_tokens)
            while at < stop:
                token = (at + shift) % self.n_tokens
                index = bisect_right(self._starts, token) - 1
                count = min(stop - at, self._starts[index + 1] - token)
                pieces.append((self._spans[index], token - self._starts[index], count, row * width + at - start))
                at += count
        ids, mask = read_pieces(pieces, len(starts) * width)
        if ids.min() < 0 or ids.max() >= self._n_ids:
            worst = ids.argmin() if ids.min() < 0 else ids.argmax()
            path = next(span.path for span, _, count, place in pieces if worst < place + count)
            remedy = "give its --tokenizer, a larger --vocab_size or the right --token_dtype"
            raise UserError(f"{path} holds the id {ids[worst]}, outside the vocabulary of {self._n_ids}: {remedy}.")
        return ids.reshape(-1, width), (mask & (ids != self._pad_id)).reshape(-1, width)

    def __len__(self) -> int:
        n_more = math.ceil((self.n_tokens - 1 - self._seq_len) / self._stride)
        return 1 + max(0, n_more) if self.n_tokens >= 2 else 0

    def _shift(self, epoch: int) -> int:
        """Steps of the golden ratio spread the cuts evenly, however many epochs there are."""
        return int(epoch * 0.618034 % 1 * self._stride) if self._recut else 0

    def __getitem__(self, number: int) -> Row:
        return self.__getitems__([number])[0]

    def __getitems__(self, numbers: Sequence[int]) -> list[Row]:
        starts = [shuffled(number, len(self), self._seed) * self._stride for number in numbers]
        shifts = [self._shift(number // len(self)) for number in numbers]
        ids, mask = self._read(starts, shifts, self._seq_len + 1)
        targets = np.where(mask[:, 1:], ids[:, 1:], IGNORE)
        for row in np.flatnonzero(~mask[:, -1]):  # the last window may be short, and its last token is no input
            ids[row, self.n_tokens - 1 - starts[row] :] = 0
        return list(map(Row, ids[:, :-1], targets))
