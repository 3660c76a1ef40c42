"""Turns raw text into the tokens that pretraining reads: tokenizer, cache and validation split."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

import core
from loaders.bpe import SPLIT_RULE, train_bpe
from loaders.cache import Documents, build_once
from loaders.sources import Source
from loaders.tokenizing import CachedSource, Reading, sample_examples, text_of

_TOKENIZER_SAMPLE_CHARS = 2**27
_MAX_HELD_DOCUMENTS = 8192


class TextCorpus:
    """Training spans for each part of the source, and validation spans."""

    def __init__(self, settings: core.Settings, tokenizer: core.Tokenizer | int, cache: Path) -> None:
        """If `tokenizer` is a vocabulary size, trains a tokenizer of that size."""
        source = Source(settings.data, val_path=settings.val_data, streaming=Source(settings.data).is_on_hub)
        reading = Reading(skip_bad_rows=settings.skip_bad_rows)
        if isinstance(tokenizer, int):
            tokenizer = _trained_tokenizer(source, reading, tokenizer, cache)
        self.tokenizer, self.cached = tokenizer, CachedSource(source, tokenizer, reading, cache)
        first, self._reported = self.cached.parts[0], Counter[str]()
        self.n_tokens = int(min(source.text_bytes / 4, 1e15)) if self.cached.in_parts else len(first.span)
        if source.validation:
            held = CachedSource(source.validation, tokenizer, reading, cache).parts[0]
            self._unseen, self.val = held.hashes, [held.span]
        else:
            self._unseen = _lowest_hashes(first)
            self.val = first.spans(np.isin(first.hashes, self._unseen))

    def read(self, n_tokens: float = math.inf) -> tuple[list[list[core.Span]], list[core.Span]]:
        """Reads a huge source only as far as `n_tokens`."""
        parts: list[list[core.Span]] = []
        for part in self.cached.parts_from(0, wanted=lambda: sum(map(len, chain(*parts))) <= n_tokens):
            parts.append(part.spans(~np.isin(part.hashes, self._unseen)))
        for note, count in (self.cached.notes - self._reported).most_common():
            core.warn(f"{self.cached.source.path}: {count:,} {note}")
        self._reported = self.cached.notes
        if self.val:
            return parts, self.val
        first, val = core.hold_out(parts[0])
        return [first, *parts[1:]], val


def _trained_tokenizer(source: Source, reading: Reading, vocab_size: int, cache: Path) -> core.Tokenizer:
    def sample() -> Iterator[str]:
        """Texts spread evenly over the source, or the start of a huge one, whose files are interleaved."""
        stride = 1 if source.is_huge else 1 + int(source.text_bytes // _TOKENIZER_SAMPLE_CHARS)
        n_chars = 0
        for text in map(text_of, islice(sample_examples(source, reading, cache), 0, None, stride)):
            yield text
            n_chars += len(text)
            if n_chars > _TOKENIZER_SAMPLE_CHARS:
                return

    def build(folder: Path) -> None:
        core.say(f"training a tokenizer of {vocab_size} ids")
        # The trainer reads on its own threads, where a download would block on our lock and ignore Ctrl-C.
        texts = list(sample()) if source.is_on_hub else sample()
        (folder / "tokenizer.json").write_text(train_bpe(texts, vocab_size), encoding="utf-8")

    folder = build_once(cache, [source.content_key, SPLIT_RULE, str(vocab_size)], build)
    return core.Tokenizer.from_file(folder / "tokenizer.json")


def _lowest_hashes(documents: Documents) -> np.ndarray:
    """The hashes of the documents to hold out. Empty if all are huge: blocks of tokens are then held out."""
    wanted = core.validation_tokens(len(documents.span))
    order = np.argsort(documents.hashes)
    fitting = min(int(np.searchsorted(np.cumsum(documents.lengths[order]), wanted, "right")), _MAX_HELD_DOCUMENTS)
    held = documents.hashes < documents.hashes[order[fitting]]
    enough = fitting == _MAX_HELD_DOCUMENTS or documents.lengths[held].sum() > wanted // 4
    return documents.hashes[held] if enough else documents.hashes[:0]
