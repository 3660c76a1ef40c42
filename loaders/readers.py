"""Reads documents from files as people really save them."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from json import JSONDecodeError, loads
from pathlib import Path
from typing import IO, Any

import core
from core import UserError

_TEXT_SUFFIXES = frozenset(
    ".txt .text .md .markdown .rst .tex .py .pyi .c .h .cc .cpp .hpp .cu .cs .go .rs .java .kt .scala .swift .js .jsx "
    ".ts .tsx .rb .php .pl .lua .r .jl .hs .ml .ex .sh .sql .html .css".split()
)
_JSONL_SUFFIXES = frozenset({".jsonl", ".ndjson"})
_TEXT_FIELDS = ("text", "content", "body", "document")
_MAX_RECORD_CHARS = 2**26
_DOCUMENT_CHARS = 8192


def _as_cp1252(error: Any) -> tuple[str, int]:
    """A stray Windows byte in a UTF-8 file means what Windows meant by it."""
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("as_cp1252", _as_cp1252)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _encoding_of(head: bytes, name: Path) -> str:
    """The encoding of a text that begins with these bytes."""
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "utf-32" if head.startswith(b"\xff\xfe\0\0") else "utf-16"
    for encoding, high, low in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        if 2 * high.count(0) > len(high) and 0 not in low:
            return encoding
    text = head.decode("utf-8", "surrogateescape")[:-3]  # the end may be part of a character
    n_broken = len(re.findall("[\udc80-\udcff]", text))
    if 0 in head or n_broken > 0.2 * len(text) + 4:  # too many for accents: Cyrillic, say, which cp1252 would garble
        raise UserError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8, or remove it.")
    return "cp1252" if 2 * n_broken > len(re.findall("[^\0-\x7f]", text)) else "utf-8-sig"


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Opens a plain or gzipped file in whatever encoding it has, with every line ending read as a newline."""
    try:
        with path.open("rb") as raw:
            stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            encoding = _encoding_of(stream.read(2**16), path)
            stream.seek(0)
            yield io.TextIOWrapper(stream, encoding, "as_cp1252" if encoding == "utf-8-sig" else "replace")
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise UserError(f"{path} is a truncated or damaged archive: download or compress it again.") from None


def find_text_files(pattern: str) -> list[Path]:
    """The readable files that a pattern names. A file named on its own is taken whatever its suffix."""
    files = core.list_files(pattern)
    if len(files) == 1 and Path(pattern).is_file():
        return files
    readable = [path for path in files if _suffix(path) in _TEXT_SUFFIXES | _JSONL_SUFFIXES]
    if not readable:
        raise UserError(f"{pattern} holds no token files or text (.txt, .md, .jsonl, source code): check the path.")
    if others := sorted(set(files) - set(readable)):
        core.warn(f"skipping {len(others)} files that are not text by their suffix, such as {others[0]}.")
    return readable


def read_documents(files: Sequence[Path]) -> Iterator[str]:
    """Each row of JSONL is a document. Plain text is cut into documents, so that even one file has some to hold out."""
    size = _document_size([path for path in files if _suffix(path) not in _JSONL_SUFFIXES])
    for path in files:
        documents = _jsonl_texts(path) if _suffix(path) in _JSONL_SUFFIXES else _cut_text(path, size)
        yield from (text for text in documents if text.strip())


def _document_size(files: Sequence[Path]) -> int:
    """Shorter documents for a small corpus. Counts characters, so that the encoding makes no difference."""
    wanted = 64 * _DOCUMENT_CHARS
    missing = wanted
    for path in files:
        if missing:
            with open_text(path) as file:
                missing -= len(file.read(missing))
    return max(256, (wanted - missing) // 64)


def _cut_text(path: Path, size: int) -> Iterator[str]:
    with open_text(path) as file:
        text = ""
        while len(text := text + file.read(2 * size - len(text))) == 2 * size:
            ends = (text.rfind(mark, size // 2, size * 3 // 2) + len(mark) for mark in ("\n\n", "\n", " "))
            end = next((end for end in ends if end > size // 2), size)
            yield text[:end]
            text = text[end:]
        yield text


def _jsonl_texts(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_RECORD_CHARS), ""), 1):
            if len(line) == _MAX_RECORD_CHARS:
                raise UserError(f"{path}, line {number}, is over {_MAX_RECORD_CHARS:,} characters: split the record.")
            if line.strip():
                yield _text_of(line, f"{path}, line {number}")


def _text_of(line: str, where: str) -> str:
    try:
        row = loads(line, strict=False)
    except (JSONDecodeError, RecursionError):
        raise UserError(f"{where}, is not valid JSON: mend or remove the line.") from None
    columns = {str(key).strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
    field = next((name for name in _TEXT_FIELDS if name in columns), None)
    if field is None:
        raise UserError(f"{where}, has no 'text' column, only {list(columns)}: rename the one that holds the text.")
    if not isinstance(columns[field], str | int | float):
        raise UserError(f"{where}: {field!r} holds {columns[field]!r:.40} and not text: mend or remove the line.")
    return str(columns[field]).encode(errors="replace").decode()  # JSON can spell half a surrogate pair
