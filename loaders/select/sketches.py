"""What is kept of each example in order to compare it: keys and shingles of its content, and nothing of its tokens.

So every recipe, tokenizer and chat template sees the same. An example is a *row* if it has a prompt, else a document.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loaders.read.cache import Documents, damaged
from loaders.read.schema import Conversation, Example
from loaders.read.token_ids import TokenIds
from loaders.read.turns import Message
from loaders.select.shingles import (
    SPARSEST_STRIDE,
    WIDTH,
    is_sampled,
    joined,
    key_of,
    letters_of,
    shingles_of,
    stride_for,
)
from runtime.files import digest

SKETCH = np.dtype(
    [
        ("keys", "<u8", 3),  # A row's opening, prompt and everything. A document's least shingle, then all of it twice.
        ("n_shingles", "<u4", 2),  # Of its two segments: the prompt, and the text
        ("is_row", "?"),
        ("folder", "<u4"),  # The number of the source's sub-folder that it is in
        ("n_documents", "<u4"),  # That it became in the cache; none if it could not be encoded
        ("hash", "<u8"),  # That of those documents, also if they were dropped as too long
    ]
)
_BLOCK_SHINGLES = 2**20
_LABELS = re.compile(r"\A\s*(Question|Q):|\s(Answer|A):\s*\Z")  # Some datasets put them around a prompt.
_OPTION = re.compile(r"(?<=\n[A-Z]\. ).*")


class Content(NamedTuple):
    text: str  # A document, or a row's responses
    prompt: str = ""  # All the other turns
    opening: str = ""  # The user's first turn

    @classmethod
    def of(cls, example: Example) -> Content:
        if isinstance(example, Conversation):
            rejected = [turn for turn in example.rejected or () if turn["role"] == "assistant"]
            return cls.of_turns(example.messages + rejected)
        if isinstance(example, TokenIds):
            n_prompt = example.is_target.index(True) if example.is_target and any(example.is_target) else 0
            prompt = str(example.ids[:n_prompt]) if n_prompt > 1 else ""
            return cls(str(example.ids[n_prompt:]).replace(",", "/"), prompt, prompt)
        return cls(example)

    @classmethod
    def of_turns(cls, turns: Sequence[Message], answer: str = "") -> Content:
        answers = [turn["content"] + str(turn.get("tool_calls", "")) for turn in turns if turn["role"] == "assistant"]
        prompt = "\n".join(turn["content"] for turn in turns if turn["role"] != "assistant")
        opening = next((turn["content"] for turn in turns if turn["role"] == "user"), prompt)
        return cls("\n".join([*answers, answer]), prompt, _with_sorted_options(opening))


def _with_sorted_options(question: str) -> str:
    """A question gives itself away in whatever order its options come."""
    if "\nB. " not in question:
        return question
    texts = iter(sorted(_OPTION.findall(question)))
    return _OPTION.sub(lambda _: next(texts), question)


def sketch(contents: Sequence[Content], stride: int) -> tuple[np.ndarray, np.ndarray]:
    """A SKETCH of each, and the shingles of their segments, end to end. A segment has each shingle once."""
    keys = []
    segments = []
    for text, prompt, opening in contents:
        prompt_letters = letters_of(_LABELS.sub("", prompt)) if prompt else b""
        text_letters = letters_of(text)
        segments += [prompt_letters, text_letters]
        whole_key = key_of(prompt_letters + text_letters)
        prompt_key = key_of(prompt_letters) if prompt else whole_key
        opening_key = prompt_key if opening == prompt else key_of(letters_of(_LABELS.sub("", opening)))
        keys.append((opening_key, prompt_key, whole_key))

    ends = np.cumsum([len(segment) for segment in segments], dtype=np.int64)
    starts, hashes = shingles_of(b"".join(segments), stride)
    owners = np.searchsorted(ends, starts, "right")
    is_kept = np.zeros(len(starts), bool)
    is_kept[np.unique(joined(hashes, owners.astype(np.uint64)), return_index=True)[1]] = True
    is_kept &= starts + WIDTH <= ends[owners]

    sketches = np.zeros(len(contents), SKETCH)
    sketches["keys"] = np.array(keys, np.uint64).reshape(-1, 3)
    sketches["n_shingles"] = np.bincount(owners[is_kept], minlength=len(segments)).reshape(-1, 2)
    sketches["is_row"] = [bool(content.prompt) for content in contents]
    # A document's near copies most likely have the same least shingle, and so are held out with it, in any source.
    in_sample = is_kept & is_sampled(hashes, SPARSEST_STRIDE) & ~sketches["is_row"][owners // 2]
    documents, firsts = np.unique(owners[in_sample] // 2, return_index=True)
    least = np.minimum.reduceat(hashes[in_sample], firsts)
    sketches["keys"][documents, 0] = joined(least, least)  # Hashed again, as a least hash is a low one
    return sketches, hashes[is_kept]


class Sketches:
    """Those of a cached part, whose shingles stay in their file, or of examples that are held in memory."""

    def __init__(self, sketches: np.ndarray, shingles: np.ndarray | Path, stride: int) -> None:
        self.keys = sketches["keys"]  # (n, 3)
        self.n_shingles = sketches["n_shingles"]  # (n, 2)
        self.is_row = sketches["is_row"]
        self.folders = sketches["folder"]
        self.n_documents = sketches["n_documents"]
        self.hashes = sketches["hash"]
        self.stride = stride
        self.cache_key = shingles.parent.name if isinstance(shingles, Path) else digest(self.keys.tobytes())
        self._shingles = shingles

    @classmethod
    def of_part(cls, part: Documents) -> Sketches:
        with suppress(FileNotFoundError):
            sketches = np.fromfile(part.folder / "sketches", SKETCH)
            has_shingles = (part.folder / "shingles").stat().st_size == 8 * sketches["n_shingles"].sum()
            if has_shingles and sketches["n_documents"].sum() == len(part.lengths):
                return cls(sketches, part.folder / "shingles", part.stride)
        raise damaged(part.folder)

    @classmethod
    def of(cls, contents: Sequence[Content]) -> Sketches:
        stride = stride_for(sum(len(content.prompt) + len(content.text) for content in contents))
        batches = [sketch(contents[start : start + 1024], stride) for start in range(0, len(contents) + 1, 1024)]
        sketches, shingles = map(np.concatenate, zip(*batches, strict=True))
        sketches["n_documents"] = 1
        sketches["hash"] = sketches["keys"][:, -1]
        return cls(sketches, shingles, stride)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def exact_keys(self) -> np.ndarray:
        """(n, 3), without the documents' least shingles, which may be boilerplate."""
        return np.where(self.is_row[:, None], self.keys, self.keys[:, -1:])

    def for_documents(self, values: np.ndarray) -> np.ndarray:
        """Given a value for each example, one for each of the cache's documents."""
        return np.repeat(values, self.n_documents)

    def count(self, chosen: np.ndarray) -> int:
        """How many of the chosen examples could be encoded."""
        return int(np.count_nonzero(self.n_documents[chosen]))

    def shingles(self, chosen: np.ndarray, stride: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Those of the chosen examples, in blocks of whole examples: their hashes, and the numbers of their segments.

        Example n has the segments 2n, its prompt, and 2n + 1, its text.
        """
        starts = np.concatenate([[0], np.cumsum(self.n_shingles.sum(1, dtype=np.int64))])
        edges = np.unique([*np.searchsorted(starts, np.arange(0, starts[-1], _BLOCK_SHINGLES)), len(self)])
        for first, stop in pairwise(edges):
            if isinstance(self._shingles, Path):
                hashes = np.fromfile(self._shingles, "<u8", starts[stop] - starts[first], offset=8 * starts[first])
            else:
                hashes = self._shingles[starts[first] : starts[stop]]
            segments = np.repeat(np.arange(2 * first, 2 * stop), self.n_shingles[first:stop].ravel())
            is_wanted = chosen[segments >> 1] & is_sampled(hashes, stride)
            yield hashes[is_wanted], segments[is_wanted]
