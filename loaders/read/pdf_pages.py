"""Joins the pages of a PDF into one text, without running heads, page numbers and broken words."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import product

_BREAK = "\ufffe"  # PDFium puts this in place of a hyphen and the line's end after it.
_NEAR_PAGES = 4  # A head may name its chapter, and differ between left and right pages.
_LONGEST_HEAD = 150
_MOST_HEAD_LINES = 3


def text_of_pages(pages: Sequence[str]) -> str:
    lines = [_lines_of(page) for page in pages]
    for depth, edge in product(range(_MOST_HEAD_LINES), (0, -1)):
        _drop_running_lines(lines, edge, is_outermost=depth == 0)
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


def _drop_running_lines(pages: Sequence[list[str]], edge: int, is_outermost: bool) -> None:
    """A page's first or last line is running if it shares a mark with those of two pages near it."""
    may_vary = is_outermost and len(pages) > 2
    marks = [_marks(lines[edge], number, may_vary) if lines else set() for number, lines in enumerate(pages)]
    least = 2 if len(pages) == 2 else 3
    for number, own in enumerate(marks):
        near = marks[max(0, number - _NEAR_PAGES) : number + _NEAR_PAGES + 1]
        if any(sum(mark in theirs for theirs in near) >= least for mark in own):
            pages[number].pop(edge)


def _marks(line: str, page: int, may_vary: bool) -> set[tuple[str, int | None]]:
    """What a head has in common with the next: its words, and a number that counts on with the pages.

    If the words `may_vary`, as a section's title does, a number at either end is enough.
    """
    if len(line) > _LONGEST_HEAD:
        return set()
    marks: set[tuple[str, int | None]] = {(re.sub(r"\b[ivxl]+\b", "", line).strip(), None)}
    if line.endswith((".", "?", "!", ",", "。", "।")):  # That is the body's.
        return marks
    for number in re.finditer(r"\b\d+\b", line):
        words = line[: number.start()] + line[number.end() :]
        marks.add((words, int(number[0]) - page))
    parts = line.split()
    numbers = [part for part in parts if part.isdecimal()]
    if may_vary and len(numbers) <= max(1, len(parts) // 2):  # A row of a table has more.
        marks.update(("", int(part) - page) for part in (parts[0], parts[-1]) if part.isdecimal())
    return marks


def _with_whole_words(text: str) -> str:
    """A hyphen stays before a capital or a digit, or if the rest of the text mostly spells the word with it."""
    spellings = Counter(re.findall(r"\w+(?:-\w+)?", text.lower()))

    def joined(match: re.Match[str]) -> str:
        first, second = match[1], match[2]
        is_compound = spellings[f"{first}-{second}".lower()] > spellings[f"{first}{second}".lower()]
        is_compound |= text[match.start() - 1 : match.start()] == "-"  # As in state-of-the-art
        starts_anew = second[0].isdigit() or (second[0].isupper() and not first.isupper())
        return first + ("-" if is_compound or starts_anew else "")

    return re.sub(rf"\b(\w+){_BREAK}\n(?=(\w+))", joined, text).replace(_BREAK, "-")
