"""Joins the pages of a PDF into one text, without running heads, page numbers and broken words."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

_BREAK = "\ufffe"  # PDFium puts this in place of a hyphen and the line's end after it.
_NEAR_PAGES = 4  # A head may name its chapter, and differ between left and right pages.
_LONGEST_HEAD = 150
_MOST_HEAD_LINES = 3


def text_of_pages(pages: Sequence[str]) -> str:
    lines = [_lines_of(page) for page in pages]
    for edge in (0, -1) * _MOST_HEAD_LINES:
        _drop_running_lines(lines, edge)
    for own in lines:
        if own:
            own[-1] = re.sub(r"(?<=[^\W\d_])-$", _BREAK, own[-1])  # PDFium sees one page at a time.
    text = "\n".join(line for own in lines for line in own)
    text = re.sub("[\ufb00-\ufb06]", lambda ligature: unicodedata.normalize("NFKC", ligature[0]), text)
    return _with_whole_words(text)


def _lines_of(page: str) -> list[str]:
    page = re.sub(f"[{_BREAK}\x02\xad][\r\n]*", _BREAK + "\n", page)
    page = re.sub(r"[\x00-\x08\x0e-\x1f]", "", page)  # A symbol whose font does not tell its character
    return [line.rstrip() for line in page.splitlines() if line.strip()]


def _drop_running_lines(pages: Sequence[list[str]], edge: int) -> None:
    """A page's first or last line is running if two pages near it have the same there, or a number that counts on."""
    marks = [_marks(lines[edge], number) if lines else set() for number, lines in enumerate(pages)]
    least = 2 if len(pages) == 2 else 3
    for number, own in enumerate(marks):
        near = marks[max(0, number - _NEAR_PAGES) : number + _NEAR_PAGES + 1]
        if any(sum(mark in theirs for theirs in near) >= least for mark in own):
            pages[number].pop(edge)


def _marks(line: str, page_number: int) -> set[str | int]:
    """What would be the same on other pages: the words without Roman numerals, and each number less the page's."""
    if len(line) > _LONGEST_HEAD:
        return set()
    words = re.sub(r"\b[ivxl]+\b", "", line).strip()
    return {words, *(int(number) - page_number for number in re.findall(r"(?<![\w.])\d+(?!\w|\.\d)", line))}


def _with_whole_words(text: str) -> str:
    """A hyphen stays before a capital or a digit, or if the rest of the text mostly spells the word with it."""
    spellings = Counter(re.findall(r"\w+(?:-\w+)?", text.lower()))

    def joined(match: re.Match[str]) -> str:
        first, second = match[1], match[2]
        is_compound = spellings[f"{first}-{second}".lower()] > spellings[f"{first}{second}".lower()]
        starts_anew = second[0].isdigit() or (second[0].isupper() and not first.isupper())
        return first + ("-" if is_compound or starts_anew else "")

    return re.sub(rf"\b(\w+){_BREAK}\n(?=(\w+))", joined, text).replace(_BREAK, "-")
