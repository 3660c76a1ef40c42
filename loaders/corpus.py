"""Turns raw text into the tokens that pretraining reads: tokenizer, cache and validation split."""

import math
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from loaders.encode.bpe import SPLIT_RULE, train_bpe
from loaders.encode.examples import Reading
from loaders.leaks import LeakCheck
from loaders.read.cache import Documents, build_once
from loaders.read.schema import TokenIds, text_of
from loaders.read.source import Source
from loaders.read.spans import Span
from loaders.tokenizing import CachedSource, sample_examples
from loaders.windows import hold_out, validation_tokens
from runtime.console import UserError, say
from runtime.tokenizer import Tokenizer

_TOKENIZER_SAMPLE_CHARS = 2**27
_MAX_HELD_DOCUMENTS = 8192


class TextCorpus:
    """Training spans for each part of the source, and validation spans."""

    def __init__(self, source: Source, reading: Reading, tokenizer: Tokenizer | int, cache: Path) -> None:
        """If `tokenizer` is a vocabulary size, trains a tokenizer of that size."""
        source.say_files()
        if isinstance(tokenizer, int):
            tokenizer = _trained_tokenizer(source, reading, tokenizer, cache)
        self.tokenizer = tokenizer
        self.cached = CachedSource(source, tokenizer, reading, cache)
        first = self.cached.parts[0]
        self.n_tokens = int(min(source.text_bytes / 4, 1e15)) if self.cached.in_parts else len(first.span)
        self._trained: list[np.ndarray] = []  # a mask of each part's documents
        self._said: set[str] = set()
        if source.validation:
            held = CachedSource(source.validation, tokenizer, reading, cache).parts[0]
            held.report.warn(f"validation data {source.validation.path}")
            self._unseen = held.hashes
            self.val = [held.span]
            self._leaks = LeakCheck([(source.validation.path, held)], tokenizer)
        else:
            self._unseen = _lowest_hashes(first)
            self._leaks = LeakCheck([], tokenizer)
            self.val = first.spans(np.isin(first.hashes, self._unseen))

    def read(self, n_tokens: float = math.inf) -> tuple[list[list[Span]], list[Span]]:
        """Reads a huge source only as far as `n_tokens`, and says what has become of it."""
        parts: list[list[Span]] = []
        for part in self.cached.parts_from(0, wanted=lambda: sum(map(len, chain(*parts))) <= n_tokens):
            if len(parts) == len(self._trained):
                self._trained.append(self._leaks.without_copies(part, ~np.isin(part.hashes, self._unseen)))
            parts.append(part.spans(self._trained[len(parts)]))
        n_documents = sum(map(np.count_nonzero, self._trained))
        more = "" if self.cached.is_complete else "+"
        heading = (
            f"source    {self.cached.source.path}: {n_documents:,}{more} documents, {len(self._unseen):,} held out"
        )
        summary = "\n  ".join([heading, *self.cached.report.lines()])
        if summary not in self._said:
            self._said.add(summary)
            say(summary)
        if self.val:
            return parts, self.val
        first, val = hold_out(parts[0])
        return [first, *parts[1:]], val


def _trained_tokenizer(source: Source, reading: Reading, vocab_size: int, cache: Path) -> Tokenizer:
    def sample() -> Iterator[str]:
        """Texts spread evenly over the source, or the start of a huge one, whose files are interleaved."""
        stride = 1 if source.is_huge else 1 + int(source.text_bytes // _TOKENIZER_SAMPLE_CHARS)
        n_chars = 0
        for example in islice(sample_examples(source, reading, cache), 0, None, stride):
            if isinstance(example, TokenIds):
                raise UserError(f"{source.path} holds token ids: give the --tokenizer that they were made with.")
            text = text_of(example)
            yield text
            n_chars += len(text)
            if n_chars > _TOKENIZER_SAMPLE_CHARS:
                return

    def build(folder: Path) -> None:
        say(f"training a tokenizer of {vocab_size} ids")
        # The trainer reads on its own threads, where a download would block on our lock and ignore Ctrl-C.
        texts = list(sample()) if source.is_on_hub else sample()
        (folder / "tokenizer.json").write_text(train_bpe(texts, vocab_size), encoding="utf-8")

    folder = build_once(cache, [source.content_key + source.encoding, SPLIT_RULE, str(vocab_size)], build)
    return Tokenizer.from_file(folder / "tokenizer.json")


def _lowest_hashes(documents: Documents) -> np.ndarray:
    """The hashes of the documents to hold out. Empty if all are huge: blocks of tokens are then held out."""
    wanted = validation_tokens(len(documents.span))
    order = np.argsort(documents.hashes)
    fitting = min(int(np.searchsorted(np.cumsum(documents.lengths[order]), wanted, "right")), _MAX_HELD_DOCUMENTS)
    held = documents.hashes < documents.hashes[order[fitting]]
    enough = fitting == _MAX_HELD_DOCUMENTS or documents.lengths[held].sum() > wanted // 4
    return documents.hashes[held] if enough else documents.hashes[:0]
