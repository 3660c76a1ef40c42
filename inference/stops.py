"""Stop strings: a text ends where the first of them begins."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import core

_THOUGHT_TAG = re.compile(r"(?i)think|thought|channel")
_ESCAPES = {"n": "\n", "t": "\t", "|": "|", "\\": "\\"}


def stop_strings(given: object) -> list[str]:
    """Splits a flag at its bars, though not at those of <|im_end|>. A list from Python is taken as it is."""
    if isinstance(given, list | tuple):
        return [str(text) for text in given if text]
    pieces = re.findall(r"(?:<\|[^|<>]*\|>|\\.|[^|])+", str(given or ""))
    return [re.sub(r"\\([nt|\\])", lambda match: _ESCAPES[match[1]], piece) for piece in pieces]


class Stops:
    """Turns a sample's ids into text, and finds where that ends."""

    def __init__(self, tokenizer: core.Tokenizer, strings: Sequence[str], continues: bool) -> None:
        """`continues` says that the text follows its prompt directly, and so keeps a leading space."""
        # A special token has no text in which to find it. So a stop string that spells one makes it a stop token.
        spelled = [number for number, token in tokenizer.special_tokens.items() if token in strings]
        if not set(spelled) <= set(tokenizer.stop_ids):
            tokenizer = replace(tokenizer, extra_stop_ids=(*tokenizer.extra_stop_ids, *spelled))
        self.tokenizer = tokenizer
        self.strings = strings
        self._continues = continues
        # Decoding drops special tokens, and without these a thought would pass for an answer.
        self._thought_tags = {i: tag for i, tag in tokenizer.special_tokens.items() if _THOUGHT_TAG.search(tag)}
        self._pattern = re.compile("|".join(map(re.escape, strings)) or "(?!)")  # (?!) never matches.
        # A stop string has no more tokens than bytes.
        self.most_tokens = max((len(text.encode(errors="replace")) for text in strings), default=0)

    def text_of(self, ids: Sequence[int]) -> str:
        stop_ids = self.tokenizer.stop_ids
        text = ""
        for tag, run in groupby((i for i in ids if i not in stop_ids), self._thought_tags.get):
            text += tag or self.tokenizer.decode(list(run), continues=self._continues or bool(text))
        return text

    def opens_thought(self, prompt: Sequence[int]) -> bool:
        """Some chat templates end a prompt with the tag, so that a response has only the closing one."""
        ending = self.tokenizer.backend.decode(list(prompt[-12:]), skip_special_tokens=False)
        return ending.rstrip().endswith("<think>")

    def may_be_in(self, tail: Sequence[int]) -> bool:
        """Takes a quick look at the last tokens alone."""
        return bool(self._pattern.search(self.tokenizer.decode(tail, continues=True)))

    def cut(self, ids: Sequence[int]) -> tuple[int, str] | None:
        """Returns how many tokens it takes to complete a stop string, and the text before it, or else None."""

        def match(n_tokens: int) -> re.Match[str] | None:
            return self._pattern.search(self.text_of(ids[:n_tokens]))

        if not self.strings or not match(len(ids)):
            return None
        n_tokens = bisect_left(range(len(ids)), True, key=lambda count: bool(match(count)))
        return n_tokens, self._pattern.split(self.text_of(ids[:n_tokens]), maxsplit=1)[0]

    def settled(self, ids: Sequence[int]) -> str:
        """Returns what can be shown of a text that is still being written."""
        # A character that is split across tokens decodes as U+FFFD until its last byte comes.
        text = self.text_of(ids).rstrip("\ufffd")
        if match := self._pattern.search(text):
            return text[: match.start()]
        for start in range(max(0, len(text) - self.most_tokens), len(text)):
            if any(stop.startswith(text[start:]) for stop in self.strings):
                return text[:start]  # The rest may turn out to be a stop string.
        return text
