"""Trains a byte-level BPE tokenizer that is lossless and suits any script."""

from collections.abc import Iterable

import core

# llama.cpp stores a splitting rule only by name. This one, its "qwen35", keeps combining marks in their word, where
# those of GPT-2 and Llama 3 would shred Hindi.
SPLIT_RULE = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RESERVED = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # the last two are ChatML's, for tuning later


def train_bpe(texts: Iterable[str], vocab_size: int) -> str:
    """The text of a tokenizer.json with at most `vocab_size` ids: fewer if the texts run out of pairs to merge."""
    if vocab_size < (smallest := 256 + len(_RESERVED)):
        raise core.UserError(f"--vocab_size={vocab_size} cannot hold every byte: give at least {smallest}.")
    tokenizers = core.tokenizers_library()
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
    bpe.train_from_iterator(texts, trainer)
    return bpe.to_str()
