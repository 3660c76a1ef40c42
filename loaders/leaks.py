"""Keeps a copy of validation text out of training, wherever the two were cut into documents.

Rows of tables are compared whole, by their hashes. Plain text is cut by us, and a copy is cut elsewhere, so where
either side is plain text they are compared by windows of tokens.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from loaders.read.cache import Documents
from loaders.read.spans import Span
from runtime.console import some_names, warn
from runtime.tokenizer import Tokenizer

_WINDOW_BYTES = 64  # of text; so long a stretch seldom recurs by chance
_MOST_WINDOWS = 2**22
_COPY_SHARE = 0.5  # below it, what two files share is more likely a licence or a quotation
_NOTABLE_SHARE = 0.05
_BLOCK_TOKENS = 2**21


class LeakCheck:
    def __init__(self, held: Sequence[tuple[str, Documents]], tokenizer: Tokenizer) -> None:
        """`held` has the path and the documents of each source of validation data."""
        self._marks = [*tokenizer.start_ids, *tokenizer.stop_ids[:1]]  # put between documents by us
        self._files: list[tuple[str, np.ndarray]] = []  # the sorted hashes of each one's windows
        spans = [
            (name, part.span.cut(part.starts[first], part.starts[first] + part.lengths[first:stop].sum()))
            for _, part in held
            for name, first, stop in part.text_files
        ]
        self._tables = {f"in {name}" for name, part in held if not part.text_files}
        spans += [(f"in {name}", part.span) for name, part in held if not part.text_files]
        if not spans:
            return
        sample = np.concatenate([span.cut(0, 2**14).ids() for _, span in spans[:16]])
        self._width = int(np.clip(_WINDOW_BYTES * len(sample) / max(1, tokenizer.count_bytes(sample)), 8, 128))
        stride = 1 + sum(len(span) for _, span in spans) // _MOST_WINDOWS
        for name, span in spans:
            hashes = [block[::stride].copy() for block, _ in self._windows(span)]
            if len(distinct := np.unique(np.concatenate(hashes))) > 8:
                self._files.append((name, distinct))

    def without_copies(self, part: Documents, chosen: np.ndarray) -> np.ndarray:
        """`chosen`, a mask of the documents to train on, less those with text of a validation file that is a copy."""
        files = [file for file in self._files if part.text_files or file[0] not in self._tables]
        if not files:
            return chosen
        hashes, documents = self._shared_windows(part, chosen)
        shares = [float(np.isin(windows, hashes).mean()) for _, windows in files]
        copies = [file for file, share in zip(files, shares, strict=True) if share > _COPY_SHARE]
        leaks = np.zeros(len(chosen), bool)
        if copies:
            leaks[documents[np.isin(hashes, np.concatenate([windows for _, windows in copies]))]] = True
            is_short = part.lengths < 2 * self._width  # too short to have a window of their own
            for _ in range(4):
                leaks |= is_short & (np.roll(leaks, 1) | np.roll(leaks, -1))
        kept = chosen & ~leaks
        if copies and kept.any():
            n_left_out = (chosen & leaks).sum()
            names = some_names(dict.fromkeys(name for name, _ in copies))
            warn(f"{n_left_out:,} documents are not trained on, as they are a copy of the validation text {names}.")
        for (name, _), share in zip(files, shares, strict=True):
            if share > _NOTABLE_SHARE and not (share > _COPY_SHARE and kept.any()):
                warn(f"{share:.0%} of the validation text {name} is also trained on, so its loss will look better.")
        return kept if kept.any() else chosen

    def _shared_windows(self, part: Documents, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their hashes, each with its document: once for that of its first token, and once for that of its last."""
        wanted = np.unique(np.concatenate([windows for _, windows in self._files]))
        may_be_wanted = np.zeros(2**25, bool)  # by a hash's top bits: far quicker than searching for each
        may_be_wanted[wanted >> np.uint64(39)] = True
        hashes = []
        documents = []
        for block, places in self._windows(part.span):
            hits = np.flatnonzero(may_be_wanted[block >> np.uint64(39)])
            hits = hits[wanted[np.searchsorted(wanted, block[hits]) % len(wanted)] == block[hits]]
            for token in (hits, hits + self._width - 1):
                owners = np.searchsorted(part.starts, places[token], "right") - 1
                hashes.append(block[hits][chosen[owners]])
                documents.append(owners[chosen[owners]])
        return np.concatenate(hashes), np.concatenate(documents)

    def _windows(self, span: Span) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each block of the span: the hash of the window at each token, and each token's place in the span."""
        for start in range(0, len(span), _BLOCK_TOKENS):
            ids = span.cut(start, start + _BLOCK_TOKENS + self._width).ids()
            places = np.flatnonzero(~np.isin(ids, self._marks))
            hashes = ids[places].astype(np.uint64) + np.uint64(1)
            width = 1
            while width < self._width:  # each pass joins two windows, so that their width doubles
                step = min(width, self._width - width)
                hashes = (hashes[:-step] * np.uint64(0x9E3779B97F4A7C15) + hashes[step:]) * np.uint64(
                    0xBF58476D1CE4E5B9
                )
                hashes ^= hashes >> np.uint64(31)
                width += step
            yield hashes, start + places
