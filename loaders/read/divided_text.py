"""Text files that mark where each document ends: with GPT-2's token, or with WikiExtractor's tags."""

import html
import re
from collections.abc import Iterator
from typing import IO

END_OF_TEXT = "<|endoftext|>"
_BLOCK_CHARS = 2**20  # A longer document is given in pieces, so that the memory stays flat.


def stories_in(file: IO[str]) -> Iterator[str]:
    for text in _divided(file, END_OF_TEXT):
        yield text.strip().removeprefix("<|startoftext|>").strip()


def articles_in(file: IO[str]) -> Iterator[str]:
    """An article begins with its title. That of a redirect is all that it has, so it is empty here."""
    for text in _divided(file, "\n</doc>"):
        text = html.unescape(re.sub(r"\A\s*<doc .*>", "", text)).strip()
        yield text if "\n" in text else ""


def _divided(file: IO[str], separator: str) -> Iterator[str]:
    rest = ""
    while block := file.read(_BLOCK_CHARS):
        *texts, rest = (rest + block).split(separator)
        yield from texts
        if len(rest) > 2 * _BLOCK_CHARS:
            end = rest.rfind("\n", 0, _BLOCK_CHARS) + 1 or _BLOCK_CHARS
            yield rest[:end]
            rest = rest[end:]
    if rest.strip():
        yield rest
