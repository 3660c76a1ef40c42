"""Reads CSV and TSV as people write them. Every cell stays text: "007" is no number, nor "NA" missing."""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from loaders.read.report import Report
from loaders.read.schema import KNOWN_COLUMNS
from loaders.read.text_files import content_suffix
from runtime.console import UserError

_USUAL_COLUMNS = KNOWN_COLUMNS | set("year sentence phrase goal sol1 sol2 choices endings label".split())
_MMLU_HEADER = ["question", "A", "B", "C", "D", "answer"]


class _Header(NamedTuple):
    line: int  # from 0
    delimiter: str
    cells: list[str]


def table_rows(
    path: Path, read_lines: Callable[[], Iterator[str]], named: Collection[str], report: Report
) -> Iterator[tuple[int, dict[str, str] | None]]:
    """Each row after its last line's number. None stands for one with too many cells. `named` are expected columns."""
    lines = read_lines()
    top = list(islice(lines, 200))
    usual = "\t" if content_suffix(path) == ".tsv" else ","
    skipped, delimiter, _ = _find_header(top, usual, _USUAL_COLUMNS.union(named))
    if mmlu_delimiter := _delimiter_of_mmlu(top):
        report.name(f"read as {', '.join(_MMLU_HEADER)}, for lack of a header", [path])
        skipped = 0
        delimiter = mmlu_delimiter
    if any(line.strip() for line in top[:skipped]):
        report.name("unread above the header", [f"{path} to line {skipped}"])
    spaced = any(f"{delimiter} " in header for header in top[skipped : skipped + 1])  # typed as "a, b, c"
    if mmlu_delimiter:
        spaced = bool(re.search(r" [A-D]\s*$", top[0]))
    is_quoted = delimiter != "\t" or _is_quoted_tsv(islice(read_lines(), skipped, None))
    if not is_quoted:
        report.name("read with quotation marks as text, since they do not pair up around cells", [path])
    reader = csv.reader(
        chain(top[skipped:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
    )  # fmt: skip
    try:
        header = _MMLU_HEADER if mmlu_delimiter else next(reader, [])
        for cells in reader:
            number = skipped + reader.line_num
            if _has_swallowed_rows(cells, delimiter):
                report.name("one cell holds what look like rows; check the quotation marks above", [f"{path}:{number}"])
            if any(cell.strip() for cell in cells[len(header) :]):
                yield number, None
            elif any(cell.strip() for cell in cells) and cells != header:
                yield number, dict(zip_longest(_distinct(header), cells[: len(header)], fillvalue=""))
    except csv.Error as error:
        fault = f"a cell of over {csv.field_size_limit():,} characters" if "limit" in str(error) else error
        raise UserError(f"{path}, line {skipped + reader.line_num}: {fault}: check its quotation marks.") from None


def _delimiter_of_mmlu(top: list[str]) -> str:
    """MMLU's own files have no header. Each row has six cells, of which the last is a letter."""
    for delimiter in ",;\t|":
        with suppress(csv.Error):
            rows = islice(csv.reader(top, delimiter=delimiter, skipinitialspace=True), 10)
            ends = ["".join(cells[5:]).strip() for cells in rows if "".join(cells).strip()]
            is_letter = [end in ("A", "B", "C", "D") for end in ends]
            if ends and is_letter[0] and sum(is_letter) > len(ends) / 2:
                return delimiter
    return ""


def _distinct(header: list[str]) -> list[str]:
    """Of columns with one name the last is read. The others are numbered, so that the plan can name them."""
    names = [name.strip().lower() for name in header]
    if len(set(names)) == len(names):
        return names
    return [f"{name} (column {n + 1})" if name in names[n + 1 :] else name for n, name in enumerate(names)]


def _has_swallowed_rows(cells: list[str], delimiter: str) -> bool:
    """Two stray quotation marks make one record of several lines, each of which is as wide as a row."""
    lines = delimiter.join(cells).split("\n")
    is_enough = len(cells) > 1 and len(lines) >= (2 if delimiter == "\t" else 3)
    return is_enough and all(line.count(delimiter) == len(cells) - 1 and line[0] != delimiter for line in lines)


def _is_quoted_tsv(lines: Iterator[str]) -> bool:
    """Many tab-separated files never quote, and then a cell that begins with a quotation mark would swallow rows."""
    n_swallowing = n_plausible = 0  # of the records with several lines
    try:
        for cells in csv.reader(lines, delimiter="\t", strict=True):
            if _has_swallowed_rows(cells, "\t"):
                n_swallowing += 1
            elif any("\n" in cell for cell in cells):
                n_plausible += 1
    except csv.Error:
        return False
    return n_plausible >= n_swallowing


def _find_header(top: list[str], usual: str, known: Collection[str]) -> _Header:
    """The first record that names a known column, unless it is a title; failing that, the first record."""
    options = []
    quoted_lines = set[int]()
    for delimiter in dict.fromkeys([usual, *",;\t|"]):
        reader = csv.reader(top, delimiter=delimiter, skipinitialspace=True)
        line = 0
        with suppress(csv.Error):
            for cells in islice(reader, 10):
                if any(cell.strip() for cell in cells):
                    options.append(_Header(line, delimiter, [cell.strip().lower() for cell in cells]))
                quoted_lines.update(range(line + 1, reader.line_num))
                line = reader.line_num
    if not options:
        return _Header(0, usual, [])

    def n_known(option: _Header) -> int:
        return sum(cell in known for cell in option.cells)

    options.sort(key=lambda option: (option.line, -n_known(option), -len(option.cells)))
    first = options[0]
    later = [o for o in options if o.line > first.line and o.line not in quoted_lines and max(map(len, o.cells)) < 40]
    n_filled = sum(map(bool, first.cells))
    if n_known(first):
        return next((o for o in later if n_filled == 1 and n_known(o) > 1), first)
    return next((o for o in later if n_known(o) and (n_known(o) > 1 or _is_title(first, o))), first)


def _is_title(first: _Header, later: _Header) -> bool:
    """A header has a name in most cells, and the rows under it are just as wide."""
    filled = [cell for cell in first.cells if cell]
    is_as_wide = (first.delimiter, len(filled)) == (later.delimiter, len(later.cells))
    return len(filled) == 1 or not is_as_wide or any(char.isdigit() for char in filled[-1])
