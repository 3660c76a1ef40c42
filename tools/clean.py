"""Cleans a pile of pages, PDFs, books and text into JSONL, and reports what it removed. The same command resumes.

python -m tools.clean --data=pile/ --out=clean/ --language=en --exclude=gsm8k/
"""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from json import dumps
from pathlib import Path
from typing import Any

import core
from core import Settings, UserError
from evals.options import TaskOptions, listed_tasks
from evals.tasks import read_task
from loaders.clean.chunks import Document, read_pile
from loaders.clean.filters import FILTERS
from loaders.clean.languages import LanguageFilter
from loaders.clean.masks import MASKS, masked
from loaders.clean.steps import Steps, cleaned
from loaders.clean.summary import SITE_LINES, Summary
from loaders.encode.examples import Reading
from loaders.read.cache import cache_lock
from loaders.read.data_files import Formats, warn_of_unread
from loaders.read.extraction import EXTRACTS
from loaders.read.readers import DOCUMENT_CHARS
from loaders.read.source import Source
from loaders.read.source_flags import SourceFlags, corpus_sources, with_flags
from loaders.read.splits import CLEANING_REPORT, REMOVED_DOCUMENTS, say_splits
from loaders.select.sketches import Content
from runtime.console import printable
from runtime.files import digest, discard, write_atomically, writing

# Common
data: str = ""  # files, folders, globs or Hub ids, with commas; or JSON. A folder's sub-folders stay apart
out: str = "clean"  # the folder to write into
overwrite: bool = False  # replace what an earlier cleaning wrote into `out`

# Steps
language: str = ""  # keep only documents in these languages, as in en,de
filters: str = ""  # any of site_lines, junk, repetition and fineweb, with commas
dedup: bool = True  # keep one of the copies of a document, exact or near
exclude: str = ""  # remove what gives away these benchmarks: tasks of tools.evaluate, with commas, or JSON
mask: str = ""  # replace emails, keys or both, with a comma

# Reading the data
subset: str = ""  # of a Hub dataset, as in sample-10BT
split: str = ""  # the split to clean, by default train; for files, text that their paths contain, or all
encoding: str = ""  # of text files; by default guessed for each file
markup: bool = False  # take HTML and .txt files as they are, with their tags and separators, as for a model of code
skip_bad_rows: bool = False  # skip and count broken rows instead of stopping at the first
cache_dir: str = ""  # where extracted text and unfinished work are kept; by default in `out`

_KEPT = "documents.jsonl"
_REPORT_FOLDER = "report"


def main(**overrides: Any) -> None:
    """Cleans with the settings above. Keyword arguments override them for this call."""
    settings = core.read_settings(__name__, overrides, machine=())
    if not settings.data:
        raise UserError("there is nothing to clean: give a file, folder or glob as --data.")
    filter_names = _chosen(settings.filters, [SITE_LINES, *FILTERS], "--filters")
    masks = _chosen(settings.mask, MASKS, "--mask")
    filters: dict[str, Callable[[str], str]] = {}
    if languages := _names(settings.language):
        filters["language"] = LanguageFilter(languages)
    filters |= {name: FILTERS[name] for name in filter_names if name != SITE_LINES}

    sources = corpus_sources(settings.data, Formats(markup=settings.markup), settings.split)
    sources = with_flags(sources, SourceFlags.from_settings(settings))
    sources = [replace(source, document_size=DOCUMENT_CHARS) for source in sources]
    folder = Path(settings.out)
    cache = Path(settings.cache_dir or folder / "cache")
    _check_folders(sources, folder, cache, settings.overwrite)
    _say_files([source for source in sources if not source.needs_datasets])

    with cache_lock(cache):
        excluded = _read_benchmarks(settings, cache)
        steps = Steps(SITE_LINES in filter_names, filters, masks, settings.dedup, excluded)
        work = _work_folder(settings, sources, cache)
        pile = read_pile(sources, Reading(skip_bad_rows=settings.skip_bad_rows), cache, work)
        if not pile.n_chunks:
            raise UserError(f"{settings.data} holds no text ({', '.join(pile.notes) or 'it is empty'}): check it.")

        are_on = {SITE_LINES: steps.site_lines, **filters, "copies": settings.dedup, "exclude": excluded}
        summary = Summary([name for name, is_on in are_on.items() if is_on])
        staged = folder / ".staged"  # Old files stay until all the new ones are whole.
        discard(staged)
        _write_documents(cleaned(pile, steps, work), staged, len(sources) > 1, summary)
        report = printable("\n".join([*masked(pile.notes, masks, Counter()), *summary.table(), *summary.examples()]))
        with write_atomically(staged / _REPORT_FOLDER / CLEANING_REPORT) as file:
            file.write(f"{report}\n".encode(errors="replace"))
        _move_in(staged, folder)
        discard(work)
        if masks and not settings.cache_dir:  # That text is not masked, and `out` may be shared.
            discard(cache / EXTRACTS)
    core.say(f"{report}\n\nThis report and all that was removed are in {folder / _REPORT_FOLDER}.")
    if not summary.n_documents["kept"]:
        raise UserError("no document is left: check --language, --filters and --exclude, then give --overwrite.")
    core.say(f"To train on the rest, give --data={folder}")


def _names(listed: str) -> list[str]:
    return [name.strip().lower() for name in listed.split(",") if name.strip()]


def _chosen(listed: str, known: Sequence[str], flag: str) -> list[str]:
    if unknown := [name for name in _names(listed) if name not in known]:
        raise UserError(f"{flag} has no {unknown[0]!r}: give any of {','.join(known)}.")
    return [name for name in known if name in _names(listed)]


def _check_folders(sources: Sequence[Source], folder: Path, cache: Path, overwrite: bool) -> None:
    """Nothing is written among the input, where it could replace some, or be read the next time."""
    roots = {Path(source.corpus or source.path).resolve() for source in sources}
    roots |= {path.resolve() for source in sources for path in source.files}
    for flag, own in (("--out", folder.resolve()), ("--cache_dir", cache.resolve())):
        if any(own.is_relative_to(root) or root.is_relative_to(own) for root in roots):
            raise UserError(f"{flag}={own} lies within the data, or the data within it: give a folder beside it.")
    if len(sources) > 1 and (name := next((s.name for s in sources if s.name in (_REPORT_FOLDER, "cache")), None)):
        raise UserError(f"a source is named {name!r}, as a folder of the output is: rename it, or clean it by itself.")
    is_ours = (folder / _REPORT_FOLDER / REMOVED_DOCUMENTS).exists() or (folder / ".staged").exists()
    if others := [path for path in folder.glob("[!.]*") if path != cache and not is_ours]:
        raise UserError(f"--out holds {others[0]}, which would be read along with the result: give an empty folder.")
    if (folder / _REPORT_FOLDER / CLEANING_REPORT).exists() and not overwrite:
        raise UserError(f"{folder} is cleaned already: give another --out, or --overwrite to replace it.")


def _say_files(sources: Sequence[Source]) -> None:
    """In one list, as a pile may have many sub-folders."""
    files = [path for source in sources for path in source.files]
    readable = [path for source in sources for path in source.splits]
    if files:
        say_splits({"to clean": files}, sorted({*readable} - {*files}))
        warn_of_unread([path for source in sources for path in source.unreadable_files()], readable)


def _read_benchmarks(settings: Settings, cache: Path) -> dict[str, Sequence[Content]]:
    if not settings.exclude:
        return {}
    options = TaskOptions(generate=None, skip_bad_rows=settings.skip_bad_rows)
    tasks = listed_tasks(settings.exclude, options, SourceFlags(encoding=settings.encoding, markup=settings.markup))
    return {source.name: read_task(source, own, cache).contents for source, own in tasks}


def _work_folder(settings: Settings, sources: Sequence[Source], cache: Path) -> Path:
    """It is named by all that its files depend on. Those of another command are deleted."""
    inputs = [(source, source.files, source.content_key(cache)) for source in sources]
    how = (settings.language, settings.filters, settings.mask, settings.skip_bad_rows)
    work = cache / f"cleaning {digest(ascii((inputs, how)))}"
    if work.exists():
        core.say(f"resuming  from {work}")
    for other in set(cache.glob("cleaning *")) - {work}:
        discard(other)
    work.mkdir(exist_ok=True)
    return work


def _write_documents(documents: Iterable[Document], folder: Path, in_sub_folders: bool, summary: Summary) -> None:
    with write_atomically(folder / _REPORT_FOLDER / REMOVED_DOCUMENTS) as removed:
        for name, own in groupby(documents, key=lambda document: document.source):
            path = folder / name / _KEPT if in_sub_folders else folder / _KEPT
            with write_atomically(path) as kept:
                for document in own:
                    summary.add(document)
                    file = removed if document.step else kept
                    file.write(dumps(document.as_row(), ensure_ascii=False).encode() + b"\n")
            if not path.stat().st_size:
                path.unlink()


def _move_in(staged: Path, folder: Path) -> None:
    """The report goes first and comes last, as it marks a finished folder."""
    with writing(folder):
        discard(folder / _REPORT_FOLDER)
        for path in [*folder.glob(_KEPT), *folder.glob(f"[!.]*/{_KEPT}")]:
            path.unlink()
        for path in staged.rglob(_KEPT):
            target = folder / path.relative_to(staged)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
        (staged / _REPORT_FOLDER).replace(folder / _REPORT_FOLDER)
        shutil.rmtree(staged)


if __name__ == "__main__":
    core.run_script(main)
