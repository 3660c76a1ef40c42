"""Reads records from local files: text, JSONL, JSON, CSV, Parquet, Arrow and the extracts of documents."""

import csv
import io
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from json import JSONDecodeError, loads
from pathlib import Path
from typing import IO, Any, NamedTuple

from loaders.read.data_files import Formats
from loaders.read.divided_text import articles_in, stories_in
from loaders.read.extraction import Extracted, read_extract
from loaders.read.nulls import without_nulls
from loaders.read.report import Report
from loaders.read.samples import Sample
from loaders.read.schema import KNOWN_COLUMNS
from loaders.read.tables import table_rows
from loaders.read.text_files import content_suffix, open_text
from loaders.read.turns import as_turns
from loaders.read.values import MAX_DEPTH, Columns, decoded, nests_too_deep
from runtime.console import UserError, needs

_MAX_RECORD_CHARS = 2**26
_MAX_JSON_CHARS = 2**31
DOCUMENT_CHARS = 8192
_MOST_UNCUT_CHARS = 2**16  # A longer page, book or story is cut as plain text is.
_WRAPPERS = ("row", "data", "request", "body", "record", "example", "sample", "item")
_TOO_DEEP = f"nested over {MAX_DEPTH} levels deep"


@dataclass(frozen=True)
class ReadOptions:
    encoding: str = ""  # guessed if empty
    document_size: int = DOCUMENT_CHARS  # the mean length at which plain text is cut
    named_columns: Collection[str] = ()  # by the user, which helps to find a header
    sample: Sample = field(default_factory=Sample)  # which records are wanted; the others need not be parsed
    report: Report = field(default_factory=Report)
    by_lines: bool = False  # each line of plain text is a row, as in a file of prompts; so is each JSON string


class Record(NamedTuple):
    """A row of a table, or a piece of plain text."""

    origin: str  # the file or dataset
    place: str  # within it, for messages
    columns: dict[str, Any]  # by lower-case name
    fault: str = ""  # why it could not be read, if so
    given: Mapping[Any, Any] | None = None  # the row as the file has it

    @classmethod
    def of(cls, origin: object, place: str, row: Any) -> "Record":
        if nests_too_deep(row):
            return cls(str(origin), place, {}, _TOO_DEEP)
        if isinstance(row, list) and as_turns(row):
            row = {"messages": row}
        if not isinstance(row, dict):
            return cls(str(origin), place, {}, "not an object with columns")
        columns = _unwrapped(_by_lower_case(row))
        if isinstance(question := columns.get("question"), dict) and "stem" in question:  # ARC's own files
            columns.update(question=question["stem"], choices=question.get("choices"))
        if any(isinstance(value, str) and len(value) > _MAX_RECORD_CHARS for value in columns.values()):
            return cls(str(origin), place, {}, f"a text of over {_MAX_RECORD_CHARS:,} characters")
        return cls(str(origin), place, columns, given=row)

    @classmethod
    def of_arrow(cls, origin: object, place: str, row: dict[str, Any]) -> "Record":
        return cls.of(origin, place, {name: without_nulls(value) for name, value in row.items()})

    @property
    def is_plain_text(self) -> bool:
        return not self.place

    @property
    def by_own_names(self) -> dict[str, Any]:
        """The columns under the names that the file gives them, and in lower case too."""
        given = self.given or {}
        return self.columns | {str(name): _without_nan(value) for name, value in given.items()}

    def refusal(self, error: Exception) -> UserError:
        remedy = "Fix it, or give --skip_bad_rows if such rows are few"
        return UserError(f"{self.origin}, {self.place or 'as text'}: {error}. {remedy}.")


def _by_lower_case(row: dict[Any, Any]) -> dict[str, Any]:
    return {str(name).strip().lower(): _without_nan(value) for name, value in row.items()}


def _without_nan(value: Any) -> Any:
    """pandas writes a missing value as NaN, the only value that differs from itself."""
    return value if value == value else None


def _unwrapped(columns: dict[str, Any]) -> Columns:
    """Lifts a row that is wrapped in one key, as in {"id": 1, "request": {"contents": ...}}."""
    if any(name in KNOWN_COLUMNS and not isinstance(value, dict) for name, value in columns.items()):
        return Columns(columns)
    inner = {name: _by_lower_case(row) for name, cell in columns.items() if isinstance(row := decoded(cell), dict)}
    holders = (name for name, row in inner.items() if name in _WRAPPERS or "messages" in row)
    wrappers = list(inner) if len(columns) == 1 else [name for name in holders if KNOWN_COLUMNS & inner[name].keys()]
    if len(wrappers) != 1 or as_turns(columns[wrappers[0]]) or "preferred_output" in columns:
        return Columns(columns)
    (wrapper,) = wrappers
    is_text = isinstance(columns[wrapper], str) and KNOWN_COLUMNS.isdisjoint(inner[wrapper])  # A template may want it.
    lifted = Columns(inner[wrapper] | {name: value for name, value in columns.items() if is_text or name != wrapper})
    lifted.wrapper = wrapper
    return lifted


def document_size(texts: Sequence[Path], encoding: str) -> int:
    """The characters per document when plain text is cut: fewer for a small corpus, whatever its encoding."""
    missing = wanted = 64 * DOCUMENT_CHARS
    for path in texts:
        if missing:
            with open_text(path, encoding) as file:
                missing -= len(file.read(missing))
    return max(256, (wanted - missing) // 64)


def read_records(path: Path, options: ReadOptions, kind: str = "", extract: Path | None = None) -> Iterator[Record]:
    """A file of an extracted kind is read from its `extract`."""
    if options.sample.is_empty:
        return iter(())
    kind = kind or Formats().kind_of(path)
    if extract:
        return _document_records(path, read_extract(extract), options)
    if kind == "json":
        return _json_records(path, options)
    if kind == "csv":
        return csv_records(path, options)
    if kind == "arrow":
        return _arrow_records(path, options)
    if kind == "dump":
        raise UserError(f"{path} is a dump of a wiki's markup: run WikiExtractor on it, and give what that writes.")
    if kind in ("wiki", "stories"):
        return _document_records(path, _divided_documents(path, kind, options), options)
    if options.by_lines:
        lines = enumerate(_bounded_lines(path, options), 1)
        return (Record(str(path), f"line {number}", {"text": line.removesuffix("\n")}) for number, line in lines)
    return _text_records(path, options)


def _text_records(path: Path, options: ReadOptions) -> Iterator[Record]:
    with open_text(path, options.encoding, options.report) as file:
        for number, text in enumerate(_cut_text(file, options.document_size), 1):
            if options.sample.takes(number) and text.strip():
                yield Record(str(path), "", {"text": text})


def _cut_text(file: IO[str], size: int) -> Iterator[str]:
    """Cuts at the end of a paragraph, else of a line or word, so that even one file has documents to hold out."""
    text = file.read(2 * size)
    while len(text) == 2 * size:
        longest = size // 8 + zlib.crc32(text[:64].encode()) % (size * 7 // 4)  # mixed lengths pack tightly
        reaches = [(mark, stop) for mark in ("\n\n", "\n", " ") for stop in (longest, len(text))]
        ends = (text.rfind(mark, longest // 4, stop) + len(mark) for mark, stop in reaches)
        end = next((end for end in ends if end > longest // 4), longest)
        yield text[:end]
        text = text[end:] + file.read(end)
    yield text


def _divided_documents(path: Path, kind: str, options: ReadOptions) -> Iterator[Extracted]:
    heading = "read as WikiExtractor's articles" if kind == "wiki" else "cut into documents at <|endoftext|>"
    options.report.name(heading, [path])
    with open_text(path, options.encoding, options.report) as file:
        for text in articles_in(file) if kind == "wiki" else stories_in(file):
            yield Extracted(text, note="" if text else "without text")


def _document_records(path: Path, documents: Iterable[Extracted], options: ReadOptions) -> Iterator[Record]:
    for number, (text, url, note) in enumerate(documents, 1):
        if not options.sample.takes(number):
            continue
        if note:
            options.report.name(f"{note}, in", [path])
        if not text:
            options.report.count(f"dropped: {note}")
            continue
        is_long = len(text) > _MOST_UNCUT_CHARS
        for piece in _cut_text(io.StringIO(text), DOCUMENT_CHARS) if is_long else [text]:
            yield Record(str(path), f"document {number}", {"text": piece}, given={"url": url} if url else None)


def _bounded_lines(path: Path, options: ReadOptions) -> Iterator[str]:
    with open_text(path, options.encoding, options.report) as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_RECORD_CHARS), ""), 1):
            if len(line) == _MAX_RECORD_CHARS:
                raise UserError(f"{path}, line {number}: over {_MAX_RECORD_CHARS:,} characters: split the record.")
            yield line


def _json_records(path: Path, options: ReadOptions) -> Iterator[Record]:
    """Reads JSON or JSONL. The content decides which, and not the suffix."""
    with open_text(path, options.encoding, options.report) as file:
        filled = filter(str.strip, iter(lambda: file.readline(_MAX_RECORD_CHARS), ""))
        first = next(filled, "").strip()
        second = next(filled, "").strip()
    is_whole_line = first[:1] + first[-1:] == "{}" or (first[:1] + first[-1:] == "[]" and second[:1] == "[")
    is_wrapper = content_suffix(path) not in (".jsonl", ".ndjson") and not second
    is_one_value = is_wrapper or (not is_whole_line and (first[:1] == "[" or first[-1:] in ("{", "[")))
    del first, second
    if is_one_value:
        with open_text(path, options.encoding) as file:
            yield from _array_records(path, file.read(_MAX_JSON_CHARS), options)
        return
    for number, line in enumerate(_bounded_lines(path, options), 1):
        if options.sample.takes(number) and not line.isspace():
            try:
                row = loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                fault = _TOO_DEEP if isinstance(error, RecursionError) else "not valid JSON"
                yield Record(str(path), f"line {number}", {}, fault)
            else:
                yield _json_record(path, f"line {number}", row, options)


def _array_records(path: Path, text: str, options: ReadOptions) -> Iterator[Record]:
    if len(text) == _MAX_JSON_CHARS:
        raise UserError(f"{path} is one JSON value of over {_MAX_JSON_CHARS:,} characters: save it as JSONL.")
    try:
        value = loads(text, strict=False) if text.strip() else []
    except (ValueError, RecursionError) as error:
        place = f", line {error.lineno}" if isinstance(error, JSONDecodeError) else ""
        fault = _TOO_DEEP if isinstance(error, RecursionError) else "not valid JSON, or cut short"
        raise UserError(f"{path}{place}: {fault}: fix the file.") from None
    for number, row in enumerate(_rows_in(value, options.report), 1):
        if options.sample.takes(number):
            yield _json_record(path, f"item {number}", row, options)


def _json_record(path: Path, place: str, row: Any, options: ReadOptions) -> Record:
    return Record.of(path, place, {"text": row} if options.by_lines and isinstance(row, str) else row)


def _rows_in(value: Any, report: Report) -> list[Any]:
    """A file's rows may be wrapped in one key, as in {"version": 2, "data": [...]}."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict) or any(isinstance(_by_lower_case(value).get(name), str) for name in KNOWN_COLUMNS):
        return [value]
    lists = [key for key, rows in value.items() if rows and isinstance(rows, list) and isinstance(rows[0], dict | list)]
    if len(lists) != 1 or as_turns(value[lists[0]]) or "messages" in value:
        return [value]
    report.name("unread beside the list of rows", (key for key in value if key not in lists))
    return value[lists[0]]


def csv_records(path: Path, options: ReadOptions) -> Iterator[Record]:
    csv.field_size_limit(_MAX_RECORD_CHARS)
    named = {*options.named_columns, *(name.partition(".")[0] for name in options.named_columns)}
    rows = table_rows(path, lambda: _bounded_lines(path, options), named, options.report)
    for number, (line, row) in enumerate(rows, 1):
        if options.sample.takes(number):
            place = f"line {line}"
            yield Record.of(path, place, row) if row else Record(str(path), place, {}, "more cells than the header has")


def _arrow_records(path: Path, options: ReadOptions) -> Iterator[Record]:
    with needs(f"reading {path}", "pip install datasets"):
        import pyarrow
        import pyarrow.parquet
    try:
        with pyarrow.input_stream(path) as stream:  # undoes a compression that the suffix names
            file = stream if stream.seekable() else pyarrow.BufferReader(stream.read())
            magic = file.read(4)
            file.seek(0)
            if magic == b"PAR1":
                groups = _row_groups(pyarrow.parquet.ParquetFile(file), options.sample)
            elif magic == b"ARRO":
                table = pyarrow.ipc.open_file(file)
                groups = [(0, options.sample, map(table.get_batch, range(table.num_record_batches)))]
            else:
                groups = [(0, options.sample, pyarrow.ipc.open_stream(file))]
            for n_before, sample, batches in groups:
                for batch in batches:
                    taken = [index for index in range(len(batch)) if sample.takes(n_before + index + 1)]
                    rows = batch if len(taken) == len(batch) else batch.take(pyarrow.array(taken, "int64"))
                    for index, row in zip(taken, rows.to_pylist(), strict=True):
                        yield Record.of_arrow(path, f"row {n_before + index + 1}", row)
                    n_before += len(batch)
    except (pyarrow.ArrowException, OSError):
        raise UserError(f"{path} is truncated, damaged or only a git-LFS pointer: download it again.") from None


def _row_groups(table: Any, sample: Sample) -> Iterable[tuple[int, Sample, Iterable[Any]]]:
    """For each of a Parquet file's groups that the sample touches: the rows before it, its sample and its batches."""
    n_rows = max(1, table.metadata.num_rows)
    starts = [0, *accumulate(table.metadata.row_group(n).num_rows for n in range(table.num_row_groups))]
    for group, (start, stop) in enumerate(pairwise(starts)):
        own = sample.within(start / n_rows, stop / n_rows)
        if not own.is_empty:
            yield start, own, table.iter_batches(1024, [group])
