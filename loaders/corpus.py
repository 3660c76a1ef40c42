"""Turns raw text into the tokens that pretraining reads: tokenizer, cache and validation split."""

import math
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from loaders.encode.bpe import SPLIT_RULE, train_bpe
from loaders.encode.examples import Reading
from loaders.read.cache import build_once
from loaders.read.samples import Sample
from loaders.read.schema import TokenIds, text_of
from loaders.read.source import Source
from loaders.read.spans import Span
from loaders.select.selector import SelectOptions, Selector, nothing_left
from loaders.split_source import SplitSource
from loaders.tokenizing import N_LAPS, CachedSource, sample_examples
from runtime.console import UserError, say
from runtime.migrations import hashes_held_by_pretraining
from runtime.tokenizer import Tokenizer

_TOKENIZER_SAMPLE_CHARS = 2**27


class TextCorpus:
    """Training spans for each part of the source, and validation spans."""

    def __init__(
        self, source: Source, reading: Reading, tokenizer: Tokenizer | int, cache: Path, options: SelectOptions
    ) -> None:
        """If `tokenizer` is a vocabulary size, trains a tokenizer of that size."""
        source.say_files()
        if isinstance(tokenizer, int):
            from_start = source.is_huge(cache) and bool(source.streaming or options.migration)
            tokenizer = _trained_tokenizer(source, reading, tokenizer, cache, from_start)
        self.tokenizer = tokenizer
        self.cached = CachedSource(source, tokenizer, reading, cache)
        first = self.cached.parts[0]
        self.n_tokens = int(min(source.text_bytes(cache) / 4, 1e15)) if self.cached.in_parts else len(first.span)
        self.sides = SplitSource(self.cached, options, cache)
        if source.validation:
            self.sides.val_documents.report.warn(f"validation data {source.validation.path}")
        elif options.migration:
            self.sides.keep_held_out(lambda part, _: hashes_held_by_pretraining(part.hashes, part.lengths))
        if self.sides.has_few_documents or not self.sides.split.is_held.any():
            self.sides.hold_out_blocks()
        self._selector = Selector([self.sides.split], options, cache)
        self._parts: list[list[Span]] = []
        self._n_documents = 0
        self._said: set[str] = set()

    def read(self, n_tokens: float = math.inf) -> tuple[list[list[Span]], list[Span]]:
        """Reads a huge source only as far as `n_tokens`, and says what has become of it."""
        parts = self._parts
        split = self.sides.split
        for part in self.cached.parts_from(len(parts), wanted=lambda: sum(map(len, chain(*parts))) <= n_tokens):
            chosen = self.sides.training(part, self._selector)
            self._n_documents += len(part.lengths) if self.sides.in_blocks else int(chosen.mask.sum())
            parts.append(chosen.spans())
            if not parts[0] and split.n_overlaps:
                raise nothing_left(split)
        more = "" if self.cached.is_complete else "+"
        held = "blocks of them" if self.sides.in_blocks else f"{split.val.count(split.is_held):,}"
        heading = f"source    {self.cached.source.path}: {self._n_documents:,}{more} documents, {held} held out"
        summary = "\n  ".join([heading, *self.cached.notes(), *split.report.lines()])
        if summary not in self._said:
            self._said.add(summary)
            say(summary)
        return list(parts), self.sides.validation().spans()


def _trained_tokenizer(source: Source, reading: Reading, vocab_size: int, cache: Path, from_start: bool) -> Tokenizer:
    def sample() -> Iterator[str]:
        """Texts spread evenly over the source, unless only its start can be read."""
        is_sampled = source.is_huge(cache) and not from_start
        share = Sample(0, _TOKENIZER_SAMPLE_CHARS / source.text_bytes(cache), N_LAPS) if is_sampled else None
        stride = 1 if source.is_huge(cache) else 1 + int(source.text_bytes(cache) // _TOKENIZER_SAMPLE_CHARS)
        n_chars = 0
        for example in islice(sample_examples(source, reading, cache, share), 0, None, stride):
            if isinstance(example, TokenIds):
                raise UserError(f"{source.path} holds token ids: give the --tokenizer that they were made with.")
            text = text_of(example)
            yield text
            n_chars += len(text)
            if n_chars > _TOKENIZER_SAMPLE_CHARS and not is_sampled:
                return

    def build(folder: Path) -> None:
        say(f"training a tokenizer of {vocab_size} ids")
        # The trainer reads on its own threads, where a download would block on our lock and ignore Ctrl-C.
        texts = list(sample()) if source.is_on_hub else sample()
        (folder / "tokenizer.json").write_text(train_bpe(texts, vocab_size), encoding="utf-8")

    key = [source.content_key(cache) + source.encoding, SPLIT_RULE, str(vocab_size)]
    folder = build_once(cache, [*key, "even"] if source.is_huge(cache) and not from_start else key, build)
    return Tokenizer.from_file(folder / "tokenizer.json")
