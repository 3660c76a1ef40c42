"""Gives a tokenizer's own ids, but sooner for chats and in little memory for huge texts."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain, pairwise, product
from json import dumps, loads
from typing import Any

from runtime.tokenizer import Tokenizer

SEAM = "\ufdd1"  # a noncharacter that forces a boundary between tokens, in a backend that has it as a token
_BEFORE_WORD = re.compile(r" (?<=\S )(?=\S)")  # a lone space
_MOST_CACHED_CHARS = 2**21
PIECE_CHARS = 2**16  # the tokenizer takes some 200 bytes for each character that it is given at once
_OVERLAP = 256


class WordCache:
    """Most tokenizers never let a token span the start of a word, so the ids of a word can be remembered. That takes a
    tenth of the time. Under any other tokenizer, a whole text is one word."""

    def __init__(self, backend: Any, tokenizer: Tokenizer) -> None:
        self._backend = backend
        self._tokenizer = tokenizer
        self._splits = _splits_before_words(tokenizer)
        self._ids: dict[str, list[int]] = {}
        self._n_chars = 0
        self._cut_short_word = lru_cache(2**14)(self._cut_word)

    def words(self, text: str) -> list[str]:
        first, *others = _BEFORE_WORD.split(text) if self._splits else [text]
        return [first, *[" " + word for word in others]]

    def ids_of(self, words: Sequence[str]) -> list[list[int]]:
        """The lists are shared, and must not be changed."""
        if self._n_chars > _MOST_CACHED_CHARS:
            self._ids = {}
            self._n_chars = 0
        if new := list(set(words).difference(self._ids)):
            with self._tokenizer.naming_unknown(new):
                encodings = self._backend.encode_batch_fast(new, add_special_tokens=False)
            self._ids.update(zip(new, (encoding.ids for encoding in encodings), strict=True))
            self._n_chars += sum(map(len, new))
        return list(map(self._ids.__getitem__, words))

    def encode(self, text: str) -> list[int]:
        return list(chain.from_iterable(self.ids_of(self.words(text))))

    def encode_with_places(
        self, text: str, starts: Sequence[int], ends: Sequence[int]
    ) -> tuple[list[int], dict[int, int]]:
        """The ids, and the index of the first token at or after each of these places. No token spans a start."""
        words = self.words(text)
        offsets = [0, *accumulate(map(len, words))]
        places_by_word = defaultdict(list)
        for place in {*starts, *ends}:
            places_by_word[min(bisect_right(offsets, place), len(words)) - 1].append(place)
        others = list(words)
        for number in places_by_word:
            others[number] = ""
        by_word = self.ids_of(others)
        within: dict[int, tuple[int, int]] = {}
        for number, places in places_by_word.items():
            seams = tuple(start - offsets[number] for start in starts if start in places)
            cut = self._cut_short_word if len(words[number]) < 256 else self._cut_word
            by_word[number], begins = cut(words[number], seams)
            within |= {place: (number, bisect_left(begins, place - offsets[number])) for place in places}
        n_before = [0, *accumulate(map(len, by_word))]
        return list(chain.from_iterable(by_word)), {place: n_before[word] + n for place, (word, n) in within.items()}

    def _cut_word(self, text: str, starts: Sequence[int]) -> tuple[list[int], list[int]]:
        """Ids, and where each begins. A response begins at each of `starts`, so no token may span one."""
        encoding = self._backend.encode(text)
        spans = encoding.offsets
        ends = [end for _, end in spans]
        seams = [s for s in starts if (index := bisect_right(ends, s)) < len(spans) and spans[index][0] < s]
        if not seams:
            return encoding.ids, [begin for begin, _ in spans]
        pieces = [text[start:stop] for start, stop in zip([0, *seams], [*seams, len(text)], strict=True)]
        encoding = self._backend.encode(SEAM.join(pieces))
        seam_id = self._backend.token_to_id(SEAM)
        ids = []
        begins = []
        shift = 0
        for number, (begin, _) in zip(encoding.ids, encoding.offsets, strict=True):
            if number == seam_id:
                shift += 1
            else:
                ids.append(number)
                begins.append(begin - shift)
        return ids, begins


def _splits_before_words(tokenizer: Tokenizer) -> bool:
    definition = loads(tokenizer.definition)
    backend = tokenizer.backend
    steps = re.findall(r'"type": "(\w+)"', dumps([definition["normalizer"], definition["pre_tokenizer"]]))
    if not set(steps) <= {"Sequence", "NFC", "Split", "Digits", "ByteLevel"} or "ByteLevel" not in steps:
        return False
    for token in definition["added_tokens"]:
        has_space = " " in token["content"] and not re.fullmatch(r"\s{2,}", token["content"])
        if has_space or token["lstrip"] or token["rstrip"] or token["single_word"]:
            return False

    def pieces(text: str) -> list[str]:
        return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)]

    kinds = ["a", "A", "the", "1", "1234", ".", "'s", "é", "\u0301", "中", "😀", "<", "/", "-", "_"]
    return all(pieces(f"{a} {b}") == pieces(a) + pieces(f" {b}") for a, b in product(kinds, kinds))


def encode_in_pieces(backend: Any, text: str) -> Iterator[list[int]]:
    """The ids of a huge text, a piece at a time. Each piece is encoded after the end of the one before, whose ids are
    then dropped: many tokenizers treat the start of a text specially."""

    def encode(*texts: str) -> list[list[int]]:
        return [encoding.ids for encoding in backend.encode_batch_fast(list(texts), add_special_tokens=False)]

    def cut_near(wanted: int) -> int:
        """A place that no token spans, if there is one: the start of a word, else of any character."""
        words = [match.start() for match in _BEFORE_WORD.finditer(text, wanted, wanted + 4096)]
        for place in [*words[:4], *range(wanted, wanted + 64)]:
            before, across = encode(text[place - _OVERLAP : place], text[place - _OVERLAP : place + _OVERLAP])
            if across[: len(before)] == before:
                return place
        return wanted

    cuts = [0, *map(cut_near, range(PIECE_CHARS, len(text) - PIECE_CHARS // 2, PIECE_CHARS)), len(text)]
    spans = list(pairwise(cuts))
    for first in range(0, len(spans), 16):  # several at once, for the tokenizer's threads
        some = spans[first : first + 16]
        overlaps = encode(*(text[max(0, start - _OVERLAP) : start] for start, _ in some))
        pieces = encode(*(text[max(0, start - _OVERLAP) : stop] for start, stop in some))
        for (start, stop), overlap, ids in zip(some, overlaps, pieces, strict=True):
            yield ids[len(overlap) :] if ids[: len(overlap)] == overlap else encode(text[start:stop])[0]
