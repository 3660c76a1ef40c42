"""Trains a byte-level BPE tokenizer that is lossless and suits any script."""

import re
from collections.abc import Iterable, Iterator

from loaders.encode.encoders import PIECE_CHARS
from runtime.console import UserError
from runtime.tokenizer import tokenizers_library

# llama.cpp stores a splitting rule only by name. This one, its "qwen35", keeps combining marks in their word, where
# those of GPT-2 and Llama 3 would shred Hindi.
SPLIT_RULE = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RESERVED = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # the last two are ChatML's, for tuning later
# A thousand letters with no break, or one character as many times. Training takes quadratic time in such a word.
_ENDLESS_WORD = re.compile(r"(?<![^\W\d_])[^\W\d_]{1024,}|(.)\1{1023,}")
_WORD_PIECE_CHARS = 32
_MOST_ENDLESS_CHARS = 2**20  # in all: no two of their pieces are alike, so each takes the trainer's memory
_BETWEEN_WORDS = re.compile(r"(?<=\S)(?= \S|[0-9])|(?<=[^\W\d_])(?=[\n,.，。])")  # where SPLIT_RULE always splits


def train_bpe(texts: Iterable[str], vocab_size: int) -> str:
    """The text of a tokenizer.json with at most `vocab_size` ids: fewer if the texts run out of pairs to merge."""
    if vocab_size < (smallest := 256 + len(_RESERVED)):
        raise UserError(f"--vocab_size={vocab_size} cannot hold every byte: give at least {smallest}.")
    tokenizers = tokenizers_library()
    steps = tokenizers.pre_tokenizers
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = steps.Sequence(
        [
            steps.Split(tokenizers.Regex(SPLIT_RULE), "isolated"),
            steps.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    bpe.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=_RESERVED,
        initial_alphabet=steps.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(_pieces(texts), trainer)
    return bpe.to_str()


def _pieces(texts: Iterable[str]) -> Iterator[str]:
    """Pieces with the same words as the texts, but for endless ones."""
    n_left = _MOST_ENDLESS_CHARS
    for text in texts:
        start = 0
        if len(text) > 2**22 or max(map(len, text.split()), default=0) >= 1024:  # quicker than the search
            for word in _ENDLESS_WORD.finditer(text):
                yield from _bounded(text[start : word.start()])
                taken = text[word.start() : min(word.end(), word.start() + n_left)]
                yield from (taken[at : at + _WORD_PIECE_CHARS] for at in range(0, len(taken), _WORD_PIECE_CHARS))
                start = word.end()
                n_left = n_left - len(taken)
        yield from _bounded(text[start:])


def _bounded(text: str) -> Iterator[str]:
    """The trainer takes some 200 bytes for each character of a text."""
    start = 0
    while cut := _BETWEEN_WORDS.search(text, start + PIECE_CHARS):
        yield text[start : cut.start()]
        start = cut.start()
    yield text[start:]
