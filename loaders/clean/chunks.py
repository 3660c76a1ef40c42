"""A pile as numbered files of about a megabyte each: the unit of work, and of resuming."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from json import dumps, loads
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from loaders.encode.examples import Reading
from loaders.read.data_files import CODE_SUFFIXES
from loaders.read.readers import Record
from loaders.read.report import Report
from loaders.read.source import Source
from loaders.read.text_files import content_suffix
from loaders.read.values import BadRow, EmptyRow
from loaders.select.sketches import Content
from runtime.files import check_stamps, file_stamps, read_json, write_atomically

_CHUNK_CHARS = 2**20


class Document(NamedTuple):
    text: str
    source: str  # Its name
    file: str
    url: str = ""
    site: str = ""  # The host of its URL, or a saved page's folder. What is no web page has none.
    is_code: bool = False
    # An example with a prompt is no document. Its row is passed on, and `text` holds only its responses.
    row: dict[str, Any] | None = None
    prompt: str = ""
    opening: str = ""
    # What became of it
    step: str = ""  # That which removed it
    reason: str = ""
    lines_gone: Sequence[str] = ()
    n_masked: Mapping[str, int] | None = None

    def as_row(self) -> dict[str, Any]:
        row = self.row or {"text": self.text, "file": self.file, "url": self.url}
        return {"removed_by": self.step, "reason": self.reason} | row if self.step else row


class Pile(NamedTuple):
    n_chunks: int
    n_chars: int
    notes: list[str]  # What reading has guessed, dropped or left unread


def write_chunk(path: Path, documents: Iterable[Document]) -> None:
    with write_atomically(path) as file:
        file.write(dumps(list(documents), ensure_ascii=False, default=str).encode(errors="replace"))


def read_chunk(path: Path) -> list[Document]:
    return [Document(*fields) for fields in loads(path.read_bytes())]


def read_pile(sources: Sequence[Source], reading: Reading, cache: Path, folder: Path) -> Pile:
    """Writes those of the files N.read that are missing."""
    if about := read_json(folder / "pile.json"):
        return Pile(**about)
    stamps = file_stamps(path for source in sources for path in source.files)
    report = Report()
    documents = (document for source in sources for document in _documents(source, reading, cache, report))
    n_chunks = 0
    n_chars = 0
    for chunk in _chunks(documents):
        if not (folder / f"{n_chunks}.read").exists():
            write_chunk(folder / f"{n_chunks}.read", chunk)
        n_chunks += 1
        n_chars += sum(len(document.text) + len(document.prompt) for document in chunk)
    check_stamps(stamps)
    pile = Pile(n_chunks, n_chars, report.lines())
    with write_atomically(folder / "pile.json") as file:
        file.write(dumps(pile._asdict()).encode())
    return pile


def _chunks(documents: Iterable[Document]) -> Iterator[list[Document]]:
    chunk = []
    n_chars = 0
    for document in documents:
        chunk.append(document)
        n_chars += len(document.text) + len(document.prompt)
        if n_chars >= _CHUNK_CHARS:
            yield chunk
            chunk = []
            n_chars = 0
    if chunk:
        yield chunk


def _documents(source: Source, reading: Reading, cache: Path, report: Report) -> Iterator[Document]:
    folders = {str(path): str(path.parent) for path, kind in source.kinds.items() if kind == "html"}
    code = {str(path) for path in source.plain_texts if content_suffix(path) in {*CODE_SUFFIXES, ".htm", ".xhtml"}}
    for record in source.records(cache, reading.options(source, report), interleaved=False):
        try:
            example = reading.example(record, source, report)
        except (BadRow, EmptyRow) as error:
            reading.drop(record, error, report)
            continue
        if isinstance(example, str):
            url = _url_of(record)
            site = _host_of(url) or folders.get(record.origin, "")
            yield Document(example, source.name, record.origin, url, site, is_code=record.origin in code)
        else:
            text, prompt, opening = Content.of(example)
            row = dict(record.given or record.columns)
            yield Document(text, source.name, record.origin, row=row, prompt=prompt, opening=opening)


def _url_of(record: Record) -> str:
    columns = record.by_own_names
    metadata = columns.get("metadata")  # datatrove keeps it there.
    url = columns.get("url") or (isinstance(metadata, dict) and metadata.get("url"))
    return url if isinstance(url, str) else ""


def _host_of(url: str) -> str:
    with suppress(ValueError):
        return (urlsplit(url).hostname or "").removeprefix("www.")
    return ""
