"""Extracts the text of documents and web archives on all cores, into the cache.

Each file becomes an *extract*: JSONL with a line for each document, which is named by a hash of the file. An unfinished
one keeps its lines, so a kill loses no more than the documents at hand.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from functools import lru_cache
from itertools import groupby, islice
from json import dumps, loads
from pathlib import Path
from typing import NamedTuple

from loaders.read.cache import cache_lock, files_digest
from loaders.read.documents import DAMAGED, MOST_BYTES, Unreadable, import_libraries, text_of_document
from loaders.read.processes import map_on_all_cores
from loaders.read.text_files import given_encoding, open_bytes
from runtime.console import UserError
from runtime.files import digest, file_stamps

EXTRACTS = "extracts"  # Their folder in the cache
# The libraries' versions are not in the key: a run must resume on the same text after an upgrade.
_EXTRACTOR_VERSION = "1"
_KINDS_BY_TYPE = {"text/html": "html", "application/xhtml+xml": "html", "application/pdf": "pdf", "text/plain": "text"}


class Extracted(NamedTuple):
    """A line of an extract."""

    text: str = ""
    url: str = ""
    note: str = ""  # Why there is no text, or else what it lacks


class _Job(NamedTuple):
    kind: str = ""
    content: bytes = b""
    url: str = ""
    fault: str = ""


def extract_all(kinds: Mapping[Path, str], cache: Path, encoding: str, markup: bool) -> dict[Path, Path]:
    """The extract of each file. With `markup`, the pages of a web archive stay HTML."""
    encoding = encoding and given_encoding(encoding)
    extracts = {}
    for path, kind in kinds.items():
        how = (kind, encoding if kind == "html" else "", markup and kind == "warc")
        key = digest(_EXTRACTOR_VERSION, _content_digest(path, cache, file_stamps([path])), repr(how))
        extracts[path] = cache / EXTRACTS / f"{key}.jsonl"
    if not all(map(Path.exists, extracts.values())):
        with cache_lock(cache):
            missing = {extract: path for path, extract in extracts.items() if not extract.exists()}
            for kind, path in {kinds[path]: path for path in missing.values()}.items():
                import_libraries(kind, path)
            (cache / EXTRACTS).mkdir(exist_ok=True)
            _write_extracts(missing, kinds, encoding, markup)
    return extracts


@lru_cache(2**20)
def _content_digest(path: Path, cache: Path, _stamp: object) -> str:
    return files_digest([path], cache)


def _write_extracts(files: Mapping[Path, Path], kinds: Mapping[Path, str], encoding: str, markup: bool) -> None:
    """`files` gives the file of each extract."""
    from tqdm.auto import tqdm

    def jobs() -> Iterator[tuple[Path, _Job | None]]:
        for extract, path in files.items():
            n_done = _keep_whole_lines(extract.with_suffix(".part"))
            yield from ((extract, job) for job in islice(_jobs_in(path, kinds[path], markup), n_done, None))
            yield extract, None  # So that even an empty extract is finished

    def line_of(item: tuple[Path, _Job | None]) -> tuple[Path, str]:
        extract, job = item
        return extract, dumps(_extracted(job, encoding), ensure_ascii=False) + "\n" if job else ""

    bar = tqdm(desc="extracting text", unit=" documents", leave=False, disable=None)
    with bar, closing(map_on_all_cores(line_of, jobs())) as lines:
        for extract, own in groupby(lines, key=lambda result: result[0]):
            with extract.with_suffix(".part").open("ab") as file:
                for _, line in own:
                    file.write(line.encode(errors="replace"))
                    file.flush()
                    bar.update(bool(line))
                os.fsync(file.fileno())
            extract.with_suffix(".part").replace(extract)


def _keep_whole_lines(unfinished: Path) -> int:
    """Cuts off what a kill has left of the last line, and counts the others."""
    n_lines = 0
    n_bytes = 0
    with suppress(FileNotFoundError), unfinished.open("r+b") as file:
        for line in file:
            if not line.endswith(b"\n") or b"\0" in line:  # A power loss may leave zeros.
                break
            n_lines += 1
            n_bytes += len(line)
        file.truncate(n_bytes)
    return n_lines


def _jobs_in(path: Path, kind: str, markup: bool) -> Iterator[_Job]:
    try:
        with open_bytes(path) as file:
            if kind == "warc":
                yield from _archived_jobs(file, markup)
                file.read(1)  # warcio takes a cut in the compression for the end, but this raises the error again.
            else:
                yield _Job(kind, file.read(MOST_BYTES[kind] + 1))
    except Exception as error:
        if reason := getattr(error, "strerror", None):  # That is the machine's fault, so it must not be cached.
            raise UserError(f"cannot read {path} ({reason}): check the path and its permissions.") from None
        if isinstance(error, UserError | MemoryError):
            raise
        yield _Job(fault=DAMAGED)


def _archived_jobs(file: object, markup: bool) -> Iterator[_Job]:
    """The pages of a WARC file, or the texts of a WET file. Its other records are about those."""
    from warcio.archiveiterator import ArchiveIterator

    for record in ArchiveIterator(file):
        if record.rec_type not in ("response", "resource", "conversion"):
            continue
        url = record.rec_headers.get_header("WARC-Target-URI", "").strip("<>")
        headers = record.http_headers or record.rec_headers
        kind = _KINDS_BY_TYPE.get(headers.get_header("Content-Type", "").partition(";")[0].strip().lower())
        if record.http_headers and record.http_headers.get_statuscode() != "200":
            yield _Job(fault="errors or redirects")
        elif not kind or url.startswith("metadata:") or url.endswith("/robots.txt"):
            yield _Job(fault="neither pages nor PDFs")
        else:
            content = record.content_stream().read(MOST_BYTES[kind] + 1)
            is_cut = record.raw_stream.limit > 0 and not record.raw_stream.read(1)
            yield _Job("text" if markup and kind == "html" else kind, content, url, DAMAGED if is_cut else "")


def _extracted(job: _Job, encoding: str) -> Extracted:
    if job.fault:
        return Extracted(note=job.fault)
    try:
        text, note = text_of_document(job.content, job.kind, "" if job.url else encoding)
    except Unreadable as error:
        return Extracted(note=str(error))
    return Extracted(text, job.url, note)


def read_extract(extract: Path) -> Iterator[Extracted]:
    try:
        with extract.open("rb") as file:
            yield from (Extracted(*loads(line)) for line in file)
    except (ValueError, TypeError, FileNotFoundError):
        raise UserError(f"the cached text in {extract} is damaged: delete that file, and run again.") from None
