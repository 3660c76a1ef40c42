"""A cached source whose documents are divided into training and validation."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loaders.read.cache import Documents
from loaders.read.spans import Span
from loaders.select.blocks import hold_out
from loaders.select.lines import LINES_LEFT_OUT
from loaders.select.selector import SelectOptions, Selector, Split
from loaders.select.sketches import Sketches
from loaders.select.token_overlap import without_overlap
from loaders.tokenizing import CachedSource


class Chosen(NamedTuple):
    documents: Documents
    mask: np.ndarray

    def spans(self) -> list[Span]:
        return self.documents.spans(self.mask)


class SplitSource:
    def __init__(
        self, cached: CachedSource, options: SelectOptions, cache: Path, *, is_validation: bool = False
    ) -> None:
        """If `is_validation`, all of it is held out."""
        self.cached = cached
        self._options = options
        self._cache = cache
        source = cached.source
        first = cached.parts[0]
        self.val_documents = cached.alike(source.validation).parts[0] if source.validation else first
        self.has_own_validation = is_validation or source.validation is not None
        sketches = Sketches.of_part(first)
        validation = Sketches.of_part(self.val_documents) if source.validation else sketches if is_validation else None
        self.split = Split(source, sketches, cache, validation)
        self.in_blocks = False
        self._stored_hashes: np.ndarray | None = None

    def keep_held_out(self, hashes_of: Callable[[Documents, Sketches], np.ndarray]) -> None:
        """A run from an earlier release goes on with the documents that it held out."""
        val = self.split.val
        if self.cached.was_read_from_start and not self.cached.source.validation:
            self.val_documents = self.cached.alike(self.cached.source, from_start=True).parts[0]
            val = Sketches.of_part(self.val_documents)
        self._stored_hashes = hashes_of(self.val_documents, val)
        if not self.has_own_validation:
            self.split.keep_held_out(val, np.isin(val.hashes, self._stored_hashes))

    @property
    def has_few_documents(self) -> bool:
        """Whether holding out whole ones would take none of the text, or over a fifth of it."""
        if not self.split.holds_out or self.split.first.is_row.any():
            return False
        n_held = self.val_documents.lengths[self.split.val.for_documents(self.split.is_held)].sum()
        return not 0 < n_held <= len(self.val_documents.span) / 5

    def hold_out_blocks(self) -> None:
        self.in_blocks = True
        self.split.is_held[:] = False

    def validation(self, limit: int | None = None) -> Chosen:
        """What is scored of the held-out data: at most `limit` examples."""
        documents = self.val_documents
        if self.in_blocks:
            blocks = documents.cut_to(hold_out([documents.span])[1])
            return Chosen(blocks, np.ones(len(blocks.lengths), bool))
        if limit is None:
            return Chosen(documents, self.split.val.for_documents(self.split.is_held))
        if self._stored_hashes is not None:
            return Chosen(documents, np.isin(documents.hashes, self._stored_hashes))
        return Chosen(documents, self.split.val.for_documents(self.split.scored(limit)))

    def training(self, part: Documents, selector: Selector) -> Chosen:
        """It is called once for each part, in order."""
        is_first = part is self.cached.parts[0]
        sketches = self.split.first if is_first else Sketches.of_part(part)
        chosen = Chosen(part, sketches.for_documents(selector.trained(self.split, sketches)))
        if not (self.in_blocks and is_first) or self._options.allow_overlap:
            return chosen
        spans, blocks = hold_out([self.val_documents.span])
        if part is not self.val_documents:
            spans = [part.span]
        kept = without_overlap(spans, blocks, self._cache)
        if n_cut := sum(map(len, spans)) - sum(map(len, kept)):
            self.split.report.count("tokens are left out, as the held-out blocks have them too", n_cut)
            self.split.n_overlaps += 1
        pieces = part.cut_to(kept)
        return Chosen(pieces, chosen.mask[np.searchsorted(part.starts, pieces.starts, "right") - 1])

    def trained_before(self, held_hashes: np.ndarray) -> Chosen:
        """What an earlier release chose of the first part. It tells whether a stored run's data is still the same."""
        first = self.cached.parts[0]
        if self.in_blocks:
            rest = first.cut_to(hold_out([first.span])[0])
            return Chosen(rest, np.ones(len(rest.lengths), bool))
        return Chosen(first, ~np.isin(first.hashes, held_hashes))

    @property
    def held_hashes(self) -> np.ndarray:
        return self.split.val.hashes[self.split.is_held]

    @property
    def is_read_otherwise(self) -> bool:
        """Whether an earlier release may have made other documents of the same files, or left some out by a rule."""
        counts = self.cached.parts[0].report.counts
        has_other_text = LINES_LEFT_OUT in counts or (bool(counts) and bool(self.split.first.is_row.any()))
        has_given_validation = self.has_own_validation or bool(self.cached.source.val_path)
        return self.cached.was_read_from_start or has_other_text or (has_given_validation and self.split.n_overlaps > 0)
