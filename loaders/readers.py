"""Reads records from local files: text, JSONL, JSON, CSV, Parquet and Arrow."""

import csv
import re
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, zip_longest
from json import JSONDecodeError, loads
from pathlib import Path
from typing import IO, Any, NamedTuple

import core
from core import UserError
from loaders.shapes import MAX_DEPTH, nests_too_deep
from loaders.text_files import content_suffix, open_text

CODE_SUFFIXES = frozenset(
    ".py .pyi .c .h .cc .cpp .hpp .cu .cs .go .rs .java .kt .scala .swift .js .jsx "
    ".ts .tsx .rb .php .pl .lua .r .jl .hs .ml .ex .sh .sql .html .css".split()
)
_TEXT_SUFFIXES = CODE_SUFFIXES | {".txt", ".text", ".md", ".markdown", ".rst", ".tex"}
_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_CSV_SUFFIXES = {".csv", ".tsv"}
_ARROW_SUFFIXES = {".parquet", ".arrow"}
TABLE_SUFFIXES = _JSON_SUFFIXES | _CSV_SUFFIXES | _ARROW_SUFFIXES
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|manifest|dataset_infos?|meta|metadata|stats)\.(md|txt|json)", re.I)
LABELS_ENDING = "-labels.lst"  # of the file with the answers to a file of questions
_USUAL_COLUMNS = frozenset(
    "text content body document prompt response completion question answer input output instruction "
    "year sentence phrase goal sol1 sol2 choices endings label".split()
)
_MAX_RECORD_CHARS = 2**26
_MAX_JSON_CHARS = 2**31
_DOCUMENT_CHARS = 8192
_TOO_DEEP = f"nested over {MAX_DEPTH} levels deep"


class Record(NamedTuple):
    """A row of a table, or a piece of plain text."""

    origin: str  # the file or dataset
    place: str  # within it, for messages
    columns: dict[str, Any]  # by lower-case name
    fault: str = ""  # why it could not be read, if so

    @classmethod
    def of(cls, origin: object, place: str, row: Any) -> "Record":
        if not isinstance(row, dict):
            return cls(str(origin), place, {}, "not an object with columns")
        if nests_too_deep(row):
            return cls(str(origin), place, {}, _TOO_DEEP)
        if any(isinstance(value, str) and len(value) > _MAX_RECORD_CHARS for value in row.values()):
            return cls(str(origin), place, {}, f"a text of over {_MAX_RECORD_CHARS:,} characters")
        # pandas writes a missing value as NaN, the only value that differs from itself.
        columns = {str(name).strip().lower(): value if value == value else None for name, value in row.items()}
        return cls(str(origin), place, columns)

    @property
    def is_plain_text(self) -> bool:
        return not self.place

    def refusal(self, error: Exception) -> UserError:
        remedy = "Mend it, or give --skip_bad_rows if such rows are few"
        return UserError(f"{self.origin}, {self.place or 'as text'}: {error}. {remedy}.")


def may_be_data(path: Path) -> bool:
    return content_suffix(path) in _TEXT_SUFFIXES | TABLE_SUFFIXES and not _ABOUT_THE_DATA.fullmatch(path.name)


def find_data_files(pattern: str) -> list[Path]:
    """The readable files that a pattern names. A file named on its own is taken whatever its suffix."""
    files = core.list_files(pattern)
    if len(files) == 1 and Path(pattern).is_file():
        return files
    texts = [path for path in files if content_suffix(path) in _TEXT_SUFFIXES]
    tables = [path for path in files if content_suffix(path) in TABLE_SUFFIXES]
    tables = [path for path in tables if not _ABOUT_THE_DATA.fullmatch(path.name)]
    if sum(path.stat().st_size for path in texts) > sum(path.stat().st_size for path in tables):
        tables = [path for path in tables if path.suffix.lower() not in (".json", ".csv", ".tsv")]  # likely config
    else:
        texts = [path for path in texts if not _ABOUT_THE_DATA.fullmatch(path.name)]
    kept = {*texts, *tables}
    if not kept:
        raise UserError(f"{pattern} holds no data that can be read (text, JSONL, CSV, Parquet): check the path.")
    if others := [path for path in files if path not in kept and not path.name.lower().endswith(LABELS_ENDING)]:
        core.warn(f"skipping {len(others)} files in {pattern} that do not look like data, such as {others[0].name}.")
    return [path for path in files if path in kept]


def document_size(files: Sequence[Path]) -> int:
    """The characters per document when plain text is cut: fewer for a small corpus, whatever its encoding."""
    missing = wanted = 64 * _DOCUMENT_CHARS
    for path in files:
        if missing and content_suffix(path) not in TABLE_SUFFIXES:
            with open_text(path) as file:
                missing -= len(file.read(missing))
    return max(256, (wanted - missing) // 64)


def read_records(path: Path, size: int = _DOCUMENT_CHARS) -> Iterator[Record]:
    suffix = content_suffix(path)
    if suffix in _JSON_SUFFIXES:
        return _json_records(path)
    if suffix in _CSV_SUFFIXES:
        return csv_records(path)
    if suffix in _ARROW_SUFFIXES:
        return _arrow_records(path)
    return (Record(str(path), "", {"text": text}) for text in _cut_text(path, size) if text.strip())


def _cut_text(path: Path, size: int) -> Iterator[str]:
    """Cuts at the end of a paragraph, else of a line or word, so that even one file has documents to hold out."""
    with open_text(path) as file:
        text = file.read(2 * size)
        while len(text) == 2 * size:
            longest = size // 8 + zlib.crc32(text[:64].encode()) % (size * 7 // 4)  # mixed lengths pack tightly
            reaches = [(mark, stop) for mark in ("\n\n", "\n", " ") for stop in (longest, len(text))]
            ends = (text.rfind(mark, longest // 4, stop) + len(mark) for mark, stop in reaches)
            end = next((end for end in ends if end > longest // 4), longest)
            yield text[:end]
            text = text[end:] + file.read(end)
        yield text


def _bounded_lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(_MAX_RECORD_CHARS), ""), 1):
        if len(line) == _MAX_RECORD_CHARS:
            raise UserError(f"{path}, line {number}: over {_MAX_RECORD_CHARS:,} characters: split the record.")
        yield line


def _json_records(path: Path) -> Iterator[Record]:
    """Reads JSON or JSONL. The content decides which, and not the suffix."""
    with open_text(path) as file:
        is_one_value = re.match(r"\s*(\[|\{\s*\n)", file.read(4096))
    with open_text(path) as file:
        if is_one_value:
            yield from _array_records(path, file.read(_MAX_JSON_CHARS))
            return
        for number, line in enumerate(_bounded_lines(file, path), 1):
            if not line.isspace():
                try:
                    row = loads(line, strict=False)
                except (ValueError, RecursionError) as error:
                    fault = _TOO_DEEP if isinstance(error, RecursionError) else "not valid JSON"
                    yield Record(str(path), f"line {number}", {}, fault)
                else:
                    yield Record.of(path, f"line {number}", row)


def _array_records(path: Path, text: str) -> Iterator[Record]:
    if len(text) == _MAX_JSON_CHARS:
        raise UserError(f"{path} is one JSON value of over {_MAX_JSON_CHARS:,} characters: save it as JSONL.")
    try:
        rows = loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        place = f", line {error.lineno}" if isinstance(error, JSONDecodeError) else ""
        fault = _TOO_DEEP if isinstance(error, RecursionError) else "not valid JSON, or cut short"
        raise UserError(f"{path}{place}: {fault}: mend the file.") from None
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        yield Record.of(path, f"item {number}", row)


def csv_records(path: Path) -> Iterator[Record]:
    """Every cell stays text: "007" is not a number, nor "NA" missing."""
    csv.field_size_limit(_MAX_RECORD_CHARS)
    with open_text(path) as file:
        lines = _bounded_lines(file, path)
        top = list(islice(lines, 10))
        skipped, delimiter = _find_header(top, "\t" if content_suffix(path) == ".tsv" else ",")
        spaced = any(f"{delimiter} " in header for header in top[skipped : skipped + 1])  # typed as "a, b, c"
        quoting: Any = csv.QUOTE_NONE if delimiter == "\t" and not _is_quoted_tsv(path) else csv.QUOTE_MINIMAL
        reader = csv.reader(
            chain(top[skipped:], lines), delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True
        )
        try:
            header = next(reader, [])
            for cells in reader:
                place = f"line {skipped + reader.line_num}"
                if any(cell.strip() for cell in cells[len(header) :]):
                    yield Record(str(path), place, {}, "more cells than the header has")
                elif any(cell.strip() for cell in cells) and cells != header:
                    yield Record.of(path, place, dict(zip_longest(header, cells[: len(header)], fillvalue="")))
        except csv.Error as error:
            fault = f"a cell of over {_MAX_RECORD_CHARS:,} characters" if "limit" in str(error) else error
            raise UserError(f"{path}, line {skipped + reader.line_num}: {fault}: check its quotation marks.") from None


def _is_quoted_tsv(path: Path) -> bool:
    """Many tab-separated files never quote, and then a cell that begins with a quotation mark would swallow rows."""
    with open_text(path) as file, suppress(csv.Error):
        deque(csv.reader(file, delimiter="\t", strict=True), maxlen=0)
        return True
    return False


def _find_header(top: list[str], usual: str) -> tuple[int, str]:
    """The line and delimiter that give the most known column names; else the first line that is not blank."""
    options = [(number, mark) for number, line in enumerate(top) if line.strip() for mark in (usual, *",;\t|")]

    def merit(option: tuple[int, str]) -> tuple[int, int, int]:
        number, delimiter = option
        cells = [cell.strip(' "\n').lower() for cell in top[number].split(delimiter)]
        could_be_header = number == options[0][0] or max(map(len, cells)) < 40
        n_known = len(_USUAL_COLUMNS.intersection(cells)) if could_be_header else 0
        return n_known, -number, len(cells)

    return max(options, key=merit, default=(0, usual))


def _arrow_records(path: Path) -> Iterator[Record]:
    with core.needs(f"reading {path}", "pip install datasets"):
        import pyarrow
        import pyarrow.parquet
    try:
        with pyarrow.input_stream(path) as stream:  # undoes a compression that the suffix names
            file = stream if stream.seekable() else pyarrow.BufferReader(stream.read())
            magic = file.read(4)
            file.seek(0)
            if magic == b"PAR1":
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(1024)
            elif magic == b"ARRO":
                table = pyarrow.ipc.open_file(file)
                batches = map(table.get_batch, range(table.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield Record.of(path, f"row {number}", row)
    except (pyarrow.ArrowException, OSError):
        raise UserError(f"{path} is truncated, damaged or only a git-LFS pointer: download it again.") from None
