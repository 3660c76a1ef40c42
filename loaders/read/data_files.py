"""Tells which of the files that a path names are data."""

import re
from collections.abc import Sequence
from pathlib import Path

from loaders.read.splits import list_files
from loaders.read.text_files import content_suffix
from runtime.console import UserError, some_names, warn

CODE_SUFFIXES = frozenset(
    ".py .pyi .c .h .cc .cpp .hpp .cu .cs .go .rs .java .kt .scala .swift .js .jsx "
    ".ts .tsx .rb .php .pl .lua .r .jl .hs .ml .ex .sh .sql .html .css".split()
)
_TEXT_SUFFIXES = CODE_SUFFIXES | {".txt", ".text", ".md", ".markdown", ".rst", ".tex"}
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
CSV_SUFFIXES = {".csv", ".tsv"}
ARROW_SUFFIXES = {".parquet", ".arrow"}
TABLE_SUFFIXES = JSON_SUFFIXES | CSV_SUFFIXES | ARROW_SUFFIXES
LABELS_ENDING = "-labels.lst"  # of the file with the answers to a file of questions
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|manifest|dataset_infos?|meta|metadata|stats)\.(md|txt|json)|tokenizer(_config)?\.json", re.I
)
TO_HAVE_READ = "to have a file read, end its name in .txt, .jsonl, .csv or .parquet"


def may_be_data(path: Path) -> bool:
    return content_suffix(path) in _TEXT_SUFFIXES | TABLE_SUFFIXES and not _ABOUT_THE_DATA.fullmatch(path.name)


def find_data_files(pattern: str) -> list[Path]:
    """The readable files that a pattern names. A file named on its own is taken whatever its suffix."""
    files = list_files(pattern)
    if len(files) == 1 and Path(pattern).is_file():
        return files
    texts = [path for path in files if content_suffix(path) in _TEXT_SUFFIXES]
    tables = [path for path in files if content_suffix(path) in TABLE_SUFFIXES and may_be_data(path)]
    if sum(path.stat().st_size for path in texts) > sum(path.stat().st_size for path in tables):
        tables = [path for path in tables if path.suffix.lower() not in (".json", ".csv", ".tsv")]  # likely config
    else:
        texts = list(filter(may_be_data, texts))
    kept = {*texts, *tables}
    if not kept:
        raise UserError(f"{pattern} holds no data that can be read: check the path; {TO_HAVE_READ}.")
    return [path for path in files if path in kept]


def warn_of_unread(unread: Sequence[Path], read: Sequence[Path]) -> None:
    """Names the files, and first each folder that gave nothing at all."""
    unread = [path for path in unread if not path.name.lower().endswith(LABELS_ENDING)]
    used = {folder for path in read for folder in path.parents}
    outermost = (next((f for f in reversed(path.parents) if f not in used), None) for path in unread)
    if folders := dict.fromkeys(filter(None, outermost)):
        warn(f"NOTHING is read from {some_names(folders, 40)}: {TO_HAVE_READ}, and give it as a source.")
    if unread:
        warn(f"unread, since they do not look like data beside the rest: {some_names(unread, 20)}")
