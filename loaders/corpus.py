"""Turns raw text into the tokens that pretraining reads: tokenizer, cache and validation split."""

from collections.abc import Sequence
from dataclasses import astuple
from itertools import islice
from pathlib import Path

import numpy as np

import core
from loaders.bpe import SPLIT_RULE, train_bpe
from loaders.cache import Documents, build_once, files_digest, write_documents
from loaders.readers import find_text_files, read_documents

_TOKENIZER_SAMPLE_BYTES = 2**27
_MAX_HELD_DOCUMENTS = 8192


def tokenize_corpus(
    data: str, val_data: str, tokenizer: core.Tokenizer | int, cache: Path
) -> tuple[list[core.Span], list[core.Span], core.Tokenizer]:
    """Training spans, validation spans and the tokenizer, which is trained if only its size is given."""
    train_files, val_files = _split_files(find_text_files(data), find_text_files(val_data) if val_data else [])
    for name, files in ((data, train_files), (val_data or data, val_files or train_files)):
        if next(read_documents(files), None) is None:
            raise core.UserError(f"{name} holds no text{' but its validation files' * (not files)}: check the files.")
    content = files_digest(train_files)
    if isinstance(tokenizer, int):
        tokenizer = _trained_tokenizer(train_files, content, tokenizer, cache)
    train = _cached(train_files, content, tokenizer, cache)
    if not val_files:
        return *_hold_out_documents(train), tokenizer
    val = _cached(val_files, files_digest(val_files), tokenizer, cache)
    return train.spans(~np.isin(train.hashes, val.hashes)), [val.span], tokenizer


def _split_files(files: list[Path], val_files: list[Path]) -> tuple[list[Path], list[Path]]:
    """Beside a file named for training, those named for validation or testing are not trained on."""
    if any(core.split_of(path) == "train" for path in files):
        val_files = val_files or [path for path in files if core.split_of(path) == "val"]
        files = [path for path in files if core.split_of(path) in (None, "train")]
    held = {path.resolve() for path in val_files}
    return [path for path in files if path.resolve() not in held], val_files


def _trained_tokenizer(files: Sequence[Path], content: str, vocab_size: int, cache: Path) -> core.Tokenizer:
    def build(folder: Path) -> None:
        core.say(f"training a tokenizer of {vocab_size} ids")
        n_bytes = sum(path.stat().st_size * (3 if path.suffix == ".gz" else 1) for path in files)
        sample = islice(read_documents(files), 0, None, 1 + n_bytes // _TOKENIZER_SAMPLE_BYTES)
        (folder / "tokenizer.json").write_text(train_bpe(sample, vocab_size), encoding="utf-8")

    return core.Tokenizer.from_file(build_once(cache, [content, SPLIT_RULE, str(vocab_size)], build) / "tokenizer.json")


def _cached(files: Sequence[Path], content: str, tokenizer: core.Tokenizer, cache: Path) -> Documents:
    key = [content, repr(astuple(tokenizer))]
    return Documents(
        build_once(cache, key, lambda to: write_documents(to, read_documents(files), tokenizer)), tokenizer
    )


def _hold_out_documents(documents: Documents) -> tuple[list[core.Span], list[core.Span]]:
    """Those with the lowest hashes: they lie all over the data, and take their exact copies with them."""
    wanted = core.validation_tokens(len(documents.span))
    order = np.argsort(documents.hashes)
    fitting = min(int(np.searchsorted(np.cumsum(documents.lengths[order]), wanted, "right")), _MAX_HELD_DOCUMENTS)
    held = documents.hashes < documents.hashes[order[fitting]]
    if fitting < _MAX_HELD_DOCUMENTS and documents.lengths[held].sum() <= wanted // 4:  # a few huge documents
        return core.hold_out([documents.span])
    return documents.spans(~held), documents.spans(held)
