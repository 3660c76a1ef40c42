"""The tokenizer that a checkpoint carries."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from json import dumps, loads
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from runtime.console import UserError, needs, some_names
from runtime.files import digest

_EOS_NAMES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[eos]", "<|end|>", "[sep]")
_BOS_NAMES = ("<|begin_of_text|>", "<s>", "<bos>", "<|bos|>", "[bos]")
_PAD_NAMES = ("<pad>", "<|pad|>", "[pad]", "<|padding|>")


def tokenizers_library() -> Any:
    with needs("a tokenizer", 'pip install "tokenizers<1"'):
        import tokenizers
    if not tokenizers.__version__.startswith("0."):  # 1.0 has another interface, and cannot train
        raise UserError(f'stockpot does not work with tokenizers {tokenizers.__version__}: pip install "tokenizers<1".')
    return tokenizers


@dataclass(frozen=True)
class Tokenizer:
    """A `tokenizer.json` and the conventions that the file leaves out. Every checkpoint carries one, if known."""

    definition: str  # the text of tokenizer.json
    bos_id: int | None = None
    adds_bos: bool = False  # whether documents and prompts start with it: many tokenizers name one and never add it
    eos_id: int | None = None  # ends every document
    pad_id: int | None = None
    extra_stop_ids: tuple[int, ...] = ()  # end generation as EOS does: the end of a chat turn, say
    chat_template: str | None = None

    @classmethod
    def from_file(cls, path: Path) -> Tokenizer:
        """Reads a tokenizer.json. Its special tokens are told by what it adds to a text, and by their usual names."""
        try:
            bare = cls(path.read_text(encoding="utf-8-sig"))
            marked = bare.backend.encode(bare.letter)
        except UserError:
            raise
        except Exception as error:  # tokenizers raises plain Exception
            raise UserError(f"cannot read {path} as a tokenizer.json ({error}): check --tokenizer.") from None
        ids = {token.lower(): number for number, token in bare.special_tokens.items()}
        added = [number if mark else None for number, mark in zip(marked.ids, marked.special_tokens_mask, strict=True)]
        before, after = (added[0], added[-1]) if added else (None, None)

        def named(names: Sequence[str], otherwise: int | None = None) -> int | None:
            return next((ids[name] for name in names if name in ids), otherwise)

        bos_id = named(_BOS_NAMES) if before is None else before
        return cls(bare.definition, bos_id, before is not None, named(_EOS_NAMES, after), named(_PAD_NAMES))

    @cached_property
    def backend(self) -> Any:
        backend = tokenizers_library().Tokenizer.from_str(self.definition)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True  # text that spells a special token stays text
        return backend

    @cached_property
    def size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        return {number: t.content for number, t in self.backend.get_added_tokens_decoder().items() if t.special}

    @cached_property
    def vocabulary_digest(self) -> str:
        return digest(repr(sorted(self.backend.get_vocab().items())))

    def fits(self, other: Tokenizer) -> bool:
        """Whether text gets the same ids. `other` may still have a token that the model has no row for, as Gemma's."""
        kept = {t: n for t, n in other.backend.get_vocab().items() if n < self.size or n not in other.special_tokens}
        return kept == self.backend.get_vocab()

    @property
    def letter(self) -> str:
        """A text to try it on. A vocabulary of characters may lack "a"."""
        return self.backend.id_to_token(0) if self.backend.token_to_id("a") is None else "a"

    @property
    def role_tokens(self) -> dict[str, str | None]:
        """BOS, EOS and pad as text, under the names that chat templates and tokenizer_config.json use."""
        roles = {"bos_token": self.bos_id, "eos_token": self.eos_id, "pad_token": self.pad_id}
        return {role: None if number is None else self.backend.id_to_token(number) for role, number in roles.items()}

    @property
    def start_ids(self) -> list[int]:
        return [self.bos_id] if self.adds_bos and self.bos_id is not None else []

    @property
    def stop_ids(self) -> list[int]:
        return [number for number in (self.eos_id, *self.extra_stop_ids) if number is not None]

    @property
    def stop_tokens(self) -> list[str]:
        return [self.backend.id_to_token(number) for number in self.stop_ids]

    @cached_property
    def _byte_lengths(self) -> np.ndarray:
        """How many bytes of text each id stands for."""
        byte_level = "ByteLevel" in dumps(loads(self.definition)["decoder"])
        lengths = np.zeros(self.size, np.int64)
        for token, number in self.backend.get_vocab().items():
            lengths[number] = len(token if byte_level else re.sub("▁|^<0x..>$", " ", token).encode())
        lengths[list(self.special_tokens)] = 0
        return lengths

    def count_bytes(self, ids: Tensor | np.ndarray | Sequence[int]) -> int:
        """Of the text that these ids stand for."""
        return int(self._byte_lengths[np.asarray(ids, np.int64)].sum())

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, with no special tokens."""
        with self.naming_unknown(texts):
            return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    @contextmanager
    def naming_unknown(self, texts: Sequence[str]) -> Iterator[None]:
        """Wraps the encoding of these texts, which a vocabulary of characters may not cover."""
        try:
            yield
        except Exception as error:  # tokenizers raises plain Exception
            if not str(error).startswith("Unk token"):
                raise
            unknown = some_names(map(repr, sorted(set().union(*texts) - self.backend.get_vocab().keys())))
            lacked = unknown or "some that the chat format adds"
            raise UserError(f"the model knows only the characters of its training text: take out {lacked}.") from None

    def encode_prompt(self, text: str) -> list[int]:
        """The ids that begin a training document with this text. With neither text nor BOS, the EOS before it."""
        ids = self.start_ids + self.encode([text.encode(errors="replace").decode()])[0]
        return ids or self.stop_ids[:1] or self.encode(["\n"])[0]

    def decode(self, ids: Sequence[int], *, continues: bool = False) -> str:
        """The text of ids. If they continue a text, a leading space is kept that SentencePiece would drop."""
        before = self.encode([self.letter])[0] if continues else []
        return self.backend.decode([*before, *ids])[len(self.backend.decode(before)) :]


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """How many items two sequences have in common at their start."""
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
