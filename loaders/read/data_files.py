"""Tells which of the files that a path names are data, and of what kind each is."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from loaders.read.splits import list_files
from loaders.read.text_files import content_suffix, open_bytes
from runtime.console import UserError, say, some_names, warn
from runtime.files import file_stamps

CODE_SUFFIXES = frozenset(
    ".py .pyi .c .h .cc .cpp .hpp .cu .cs .go .rs .java .kt .scala .swift .js .jsx "
    ".ts .tsx .rb .php .pl .lua .r .jl .hs .ml .ex .sh .sql .html .css".split()
)
_WRITTEN_SUFFIXES = CODE_SUFFIXES | {".md", ".markdown", ".rst", ".tex"}  # These may quote any format.
_TEXT_SUFFIXES = _WRITTEN_SUFFIXES | {".txt", ".text"}
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
CSV_SUFFIXES = {".csv", ".tsv"}
TABLE_SUFFIXES = JSON_SUFFIXES | CSV_SUFFIXES | {".parquet", ".arrow"}
_TABLE_KINDS = dict.fromkeys(TABLE_SUFFIXES, "arrow")
_TABLE_KINDS |= dict.fromkeys(JSON_SUFFIXES, "json") | dict.fromkeys(CSV_SUFFIXES, "csv")
DOCUMENT_SUFFIXES = {".html": "html", ".htm": "html", ".xhtml": "html", ".warc": "warc", ".wet": "warc"}
DOCUMENT_SUFFIXES |= {".pdf": "pdf", ".docx": "docx", ".epub": "epub"}
EXTRACTED_KINDS = frozenset(DOCUMENT_SUFFIXES.values())
_ASSET_SUFFIXES = ".js .css .png .jpg .jpeg .gif .svg .webp .ico .woff .woff2 .ttf".split()
_SAVED_FOLDER_ENDINGS = "_files .files -Dateien _fichiers _archivos _arquivos _file _bestanden _pliki".split()
# How a file of each kind begins, whatever its name
_OPENINGS = {
    "pdf": rb"%PDF-\d",
    "warc": rb"WARC/\d\.\d+\s",
    "html": rb"(?i)(<\?xml[^>]*>\s*)?(<!--[^>]*>\s*)*<(!doctype html|html)\b(?!(?s:.*)<\?(php|=))",
    "json": rb'\[\s*\{\s*"|\{\s*"[^"\n]*"\s*:[^\n]*(\}\s*\n\s*\{|\}\s*\Z|\Z)',
    "wiki": rb'<doc id="',
    "dump": rb"<mediawiki\b",
}
# Prose that mentions the token has a space before it, or quotes around it.
_BETWEEN_STORIES = re.compile(
    rb"(?m)<\|endoftext\|>(\r|$|(?<=^.{13})|(?<=[.!?] .{13}) |(?<=[^\s'\"`(=].{13})|(?<=['\"].{13})[^'\"])"
)
_OPENING_BYTES = 2**18
LABELS_ENDING = "-labels.lst"  # of the file with the answers to a file of questions
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|manifest|dataset_infos?|meta|metadata|stats)\.(md|txt|json)|tokenizer(_config)?\.json", re.I
)
_TO_HAVE_READ = "convert it to text, JSONL, CSV, Parquet, HTML, PDF, DOCX, EPUB or WARC, with that format's suffix"


@dataclass(frozen=True)
class Formats:
    """How files are told apart. A kind is "text", "json", "csv", "arrow", "wiki", "stories" or an extracted one."""

    markup: bool = False  # Pages and .txt files are text, whatever they hold.
    prefers_tables: bool = False  # Beside a table, a PDF or a page is about the data, as its paper is.
    by_suffix: bool = False  # All but tables are text, as they were when a stored run began.

    def kind_of(self, path: Path) -> str:
        suffix = content_suffix(path)
        if suffix in TABLE_SUFFIXES or self.by_suffix:
            return _TABLE_KINDS.get(suffix, "text")
        kind = DOCUMENT_SUFFIXES.get(suffix)
        if not kind and suffix not in (_TEXT_SUFFIXES if self.markup else _WRITTEN_SUFFIXES - {".php"}):
            kind = _kind_by_content(path, file_stamps([path]))
        return "text" if not kind or (kind == "html" and self.markup) else kind

    def is_readable(self, path: Path) -> bool:
        """A name such as wiki_00, data.jsonl.1 or index.php?id=3 leaves it to the content."""
        suffix = content_suffix(path)
        if not path.exists():  # It is a link to nothing.
            return False
        if suffix in _TEXT_SUFFIXES | TABLE_SUFFIXES:
            return True
        if self.by_suffix:
            return False
        if suffix[1:].isalpha():
            return suffix in DOCUMENT_SUFFIXES
        return _kind_by_content(path, file_stamps([path])) is not None

    def may_be_data(self, path: Path) -> bool:
        return self.is_readable(path) and not _ABOUT_THE_DATA.fullmatch(path.name)

    def assets_among(self, files: Sequence[Path]) -> set[Path]:
        """What a browser saves beside a page. Of a site that is mostly pages, also its scripts, styles and sources."""
        pages = [path for path in files if self.kind_of(path) == "html"]
        folders = {f"{path.with_suffix('')}{ending}" for path in pages for ending in _SAVED_FOLDER_ENDINGS}
        saved = {path for path in files if str(path.parent) in folders}
        scripts = {path for path in files if content_suffix(path) in (".js", ".css")} - saved
        if len(pages) <= len(scripts):
            return saved
        return saved | scripts | {path for path in files if "_sources" in path.parts and path.suffix == ".txt"}

    def find(self, pattern: str) -> list[Path]:
        """The readable files that a pattern names. A file named on its own is taken whatever its suffix."""
        files = list_files(pattern)
        if len(files) == 1 and Path(pattern).is_file():
            return files
        kinds = {path: self.kind_of(path) for path in files if self.is_readable(path)}
        assets = self.assets_among(list(kinds))
        tables = [path for path, kind in kinds.items() if kind in _TABLE_KINDS.values() and self.may_be_data(path)]
        texts = [path for path, kind in kinds.items() if kind not in _TABLE_KINDS.values() and path not in assets]
        if tables and self.prefers_tables:
            texts = [path for path in texts if kinds[path] not in EXTRACTED_KINDS]
        if sum(path.stat().st_size for path in texts) > sum(path.stat().st_size for path in tables):
            tables = [path for path in tables if path.suffix.lower() not in (".json", ".csv", ".tsv")]  # likely config
        else:
            texts = list(filter(self.may_be_data, texts))
        kept = {*texts, *tables}
        if not kept:
            raise UserError(f"{pattern} holds no data that can be read: check the path, or {_TO_HAVE_READ}.")
        return [path for path in files if path in kept]


@lru_cache(2**16)
def _kind_by_content(path: Path, _stamp: object) -> str | None:
    if not path.is_file():  # A pipe cannot be read twice.
        return None
    opening = b""
    with suppress(Exception), open_bytes(path) as file:  # Whatever is wrong with the file, its reader explains.
        opening = file.read(_OPENING_BYTES)
    opening = opening.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n")  # So UTF-16 looks like ASCII.
    kind = next((kind for kind, pattern in _OPENINGS.items() if re.match(pattern, opening)), None)
    return kind or ("stories" if _BETWEEN_STORIES.search(opening) else None)


def warn_of_unread(unread: Sequence[Path], read: Sequence[Path]) -> None:
    """Names the files, and first each folder that gave nothing at all. A site's many assets are only counted."""
    unread = [path for path in unread if not path.name.lower().endswith(LABELS_ENDING)]
    assets = Counter(suffix for path in unread if (suffix := path.suffix.lower()) in _ASSET_SUFFIXES)
    if assets.total() > 20:
        unread = [path for path in unread if path.suffix.lower() not in assets]
        counts = (f"{count:,} {suffix}" for suffix, count in assets.most_common())
        say(f"unread    pictures, scripts and styles: {', '.join(counts)}")
    used = {folder for path in read for folder in path.parents}
    outermost = (next((f for f in reversed(path.parents) if f not in used), None) for path in unread)
    if folders := dict.fromkeys(filter(None, outermost)):
        warn(f"NOTHING is read from {some_names(folders, 40)}: if it is data, give it by itself, or {_TO_HAVE_READ}.")
    if unread:
        warn(f"unread, since they do not look like data beside the rest: {some_names(unread, 20)}")
