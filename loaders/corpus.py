"""Pretraining's sources, of text or of token files, as spans of tokens to train and to validate on."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import chain
from pathlib import Path

from loaders.encode.examples import Reading
from loaders.read.source import Source
from loaders.read.source_flags import VAL_DATA
from loaders.read.spans import Span
from loaders.select.blocks import hold_out
from loaders.select.selector import SelectOptions, Selector, nothing_left
from loaders.select.token_overlap import without_held_tokens, without_overlap
from loaders.split_source import SplitSource
from loaders.tokenizing import CachedSource
from runtime.console import say
from runtime.migrations import hashes_held_by_pretraining
from runtime.tokenizer import Tokenizer


class TokenSource:
    origin = ""
    is_complete = True
    holds_out_documents = False

    def __init__(self, spec: Source, train: list[Span], val: list[Span]) -> None:
        self.spec = spec
        self.has_own_validation = bool(val)
        self._n_files = len(train)
        self._spans, self.val = (train, val) if val else hold_out(train)
        self._kept = train

    def leave_out(self, held: list[Span], tokenizer: Tokenizer | None, options: SelectOptions, cache: Path) -> None:
        self._kept = without_held_tokens(self._spans, held, tokenizer, options.tasks, cache)

    @property
    def n_tokens(self) -> int:
        return sum(map(len, self._kept))

    def read(self, n_tokens: float = math.inf) -> list[list[Span]]:
        return [self._kept]

    def earlier(self) -> tuple[list[Span], bool]:
        """The spans that an earlier release chose, and whether it may have read them otherwise."""
        return self._spans, len({span.path for span in self._kept}) < self._n_files

    def say_what_was_read(self) -> None:
        """Token files are taken as they are."""


class TextSource:
    def __init__(
        self, spec: Source, reading: Reading, tokenizer: Tokenizer, cache: Path, options: SelectOptions
    ) -> None:
        self.spec = spec
        self._cache = cache
        self._cached = CachedSource(spec, tokenizer, reading, cache)
        self.origin = self._cached.origin
        is_validation = spec.name == VAL_DATA and spec.weight == 0
        self.sides = SplitSource(self._cached, options, cache, is_validation=is_validation)
        if spec.validation:
            self.sides.val_documents.report.warn(f"validation data {spec.validation.path}")
        elif options.migration and not is_validation:
            self.sides.keep_held_out(lambda part, _: hashes_held_by_pretraining(part.hashes, part.lengths))
        if self.sides.has_few_documents or not self.sides.split.is_held.any():
            self.sides.hold_out_blocks()
        self.has_own_validation = self.sides.has_own_validation
        self.val = self.sides.validation().spans()
        self.holds_out_documents = not self.sides.in_blocks
        self._parts: list[list[Span]] = []
        self._n_documents = 0

    def leave_out(self, selector: Selector, held_tokens: list[Span]) -> None:
        """The selector knows the documents that are held out. `held_tokens` are what other sources have instead."""
        self._selector = selector
        self._held_tokens = held_tokens

    @property
    def is_complete(self) -> bool:
        return self._cached.is_complete

    @property
    def n_tokens(self) -> int:
        """To train on, with copies left out. Of a source that is read in parts, it is a guess."""
        if self._cached.in_parts:
            return int(min(self.spec.text_bytes(self._cache) / 4, 1e15))
        return sum(map(len, self.read()[0]))

    def read(self, n_tokens: float = math.inf) -> list[list[Span]]:
        """The training spans of each part. A huge source is read only as far as `n_tokens`."""
        parts = self._parts
        split = self.sides.split
        for part in self._cached.parts_from(len(parts), wanted=lambda: sum(map(len, chain(*parts))) <= n_tokens):
            chosen = self.sides.training(part, self._selector)
            self._n_documents += len(part.lengths) if self.sides.in_blocks else int(chosen.mask.sum())
            parts.append(self._without_held_tokens(chosen.spans()))
            if not parts[0] and (split.n_overlaps or split.n_copies):
                raise nothing_left(split)
        return list(parts)

    def _without_held_tokens(self, spans: list[Span]) -> list[Span]:
        kept = without_overlap(spans, self._held_tokens, self._cache) if spans and self._held_tokens else spans
        if n_cut := sum(map(len, spans)) - sum(map(len, kept)):
            self.sides.split.report.count("tokens are left out, as another source holds them out", n_cut)
            self.sides.split.n_overlaps += 1
        return kept

    def earlier(self) -> tuple[list[Span], bool]:
        return self.sides.trained_before(self.sides.held_hashes).spans(), self.sides.is_read_otherwise

    def say_what_was_read(self) -> None:
        split = self.sides.split
        more = "" if self.is_complete else "+"
        held = "blocks of them" if self.sides.in_blocks else f"{split.val.count(split.is_held):,}"
        heading = f"source    {self.spec.path}: {self._n_documents:,}{more} documents, {held} held out"
        say("\n  ".join([heading, *self._cached.notes(), *split.report.lines()]))


class Corpus:
    """The sources and their shares. None trains on what any of them holds out."""

    def __init__(
        self,
        sources: Sequence[TextSource | TokenSource],
        tokenizer: Tokenizer | None,
        cache: Path,
        options: SelectOptions,
    ) -> None:
        self.sources = sources
        self.trained = [source for source in sources if source.spec.weight != 0]
        self.tokenizer = tokenizer
        selector = Selector([s.sides.split for s in sources if isinstance(s, TextSource)], options, cache)
        for source in self.trained:
            if isinstance(source, TextSource):
                others = [other for other in sources if other is not source and not other.holds_out_documents]
                held_tokens = [] if options.allow_overlap else [span for other in others for span in other.val]
                source.leave_out(selector, held_tokens)
            elif not options.allow_overlap:
                source.leave_out([span for other in sources for span in other.val], tokenizer, options, cache)

        sizes = [source.n_tokens for source in self.trained]
        weights = [Fraction(str(s.spec.weight or max(1, size))) for s, size in zip(self.trained, sizes, strict=True)]
        self.shares = [weight / sum(weights) for weight in weights]  # Of the trained sources
        self.heaviest = max(range(len(sizes)), key=lambda number: (weights[number], sizes[number]))
        self.n_tokens = int(sizes[self.heaviest] / self.shares[self.heaviest])  # In an epoch
