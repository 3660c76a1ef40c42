"""Puts each document of a pile through the steps of cleaning, on all cores. A chunk that is done stays done."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from loaders.clean.chunks import Document, Pile, read_chunk, write_chunk
from loaders.clean.masks import masked
from loaders.clean.site_lines import PageLines, SiteLines
from loaders.read.processes import map_on_all_cores
from loaders.read.source import Source
from loaders.select.overlap import Held
from loaders.select.selector import Split
from loaders.select.shingles import key_of, stride_for
from loaders.select.sketches import SKETCH, Content, Sketches, sketch
from runtime.files import discard, write_atomically

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Steps:
    """In their order. Copies come late, so that the one that stays is not one that a filter removes."""

    site_lines: bool
    filters: Mapping[str, Callable[[str], str]]  # Each gives the reason to remove a text, or nothing.
    masks: Sequence[str]
    dedup: bool
    excluded: Mapping[str, Sequence[Content]]  # The examples of each benchmark


def cleaned(pile: Pile, steps: Steps, folder: Path) -> Iterator[Document]:
    """All the documents in order, those that are removed with their `step`."""
    stride = stride_for(pile.n_chars)
    if waiting := [number for number in range(pile.n_chunks) if not (folder / f"{number}.filtered").exists()]:
        site_lines = _count_site_lines(pile, folder) if steps.site_lines else None
        for _ in _for_each(partial(_filter_chunk, steps, site_lines, stride, folder), waiting, "filtering"):
            pass
    verdicts = _compare(_gathered_sketches(pile, stride, folder), steps, folder)
    for number in range(pile.n_chunks):
        for document in read_chunk(folder / f"{number}.filtered"):
            if not document.step:
                step, reason = next(verdicts)
                document = document._replace(step=step, reason=reason)
            yield document


def _for_each(work: Callable[[int], _Result], numbers: Sequence[int], label: str) -> Iterator[_Result]:
    from tqdm.auto import tqdm

    yield from tqdm(map_on_all_cores(work, numbers), label, len(numbers), unit=" MB", leave=False, disable=None)


def _count_site_lines(pile: Pile, folder: Path) -> SiteLines:
    def lines_in(number: int) -> list[PageLines]:
        return [PageLines.of(page.site, page.text) for page in read_chunk(folder / f"{number}.read") if page.site]

    scratch = folder / "lines"
    discard(scratch)  # A process that was killed may have left it.
    scratch.mkdir()
    return SiteLines.of(_for_each(lines_in, range(pile.n_chunks), "counting lines"), pile.n_chars // 50, scratch)


def _filter_chunk(steps: Steps, site_lines: SiteLines | None, stride: int, folder: Path, number: int) -> None:
    documents = [_filtered(document, steps, site_lines) for document in read_chunk(folder / f"{number}.read")]
    kept = [Content(document.text, document.prompt, document.opening) for document in documents if not document.step]
    sketches, shingles = sketch(kept, stride)
    sketches["n_documents"] = 1
    sketches["hash"] = [key_of(content.text.encode()) for content in kept]
    for suffix, array in (("sketches", sketches), ("shingles", shingles)):
        with write_atomically(folder / f"{number}.{suffix}") as file:
            file.write(array.tobytes())
    write_chunk(folder / f"{number}.filtered", (_masked(document, steps.masks) for document in documents))


def _filtered(document: Document, steps: Steps, site_lines: SiteLines | None) -> Document:
    """The filters are rules for prose. They would remove most code, and most short answers."""
    if document.is_code or document.row:
        return document
    if site_lines and document.site:
        text, lines_gone = site_lines.without(document.site, document.text)
        document = document._replace(text=text, lines_gone=lines_gone)
    for step, reason_against in steps.filters.items():
        if reason := reason_against(document.text):
            return document._replace(step=step, reason=reason)
    return document


def _masked(document: Document, kinds: Sequence[str]) -> Document:
    """What is removed is masked too, as it is written beside the rest."""
    counts = Counter[str]()
    texts = masked({name: getattr(document, name) for name in ("text", "prompt", "url", "file")}, kinds, counts)
    row, lines_gone = masked([document.row, list(document.lines_gone)], kinds, Counter())
    return document._replace(**texts, row=row, lines_gone=lines_gone, n_masked=counts)


def _gathered_sketches(pile: Pile, stride: int, folder: Path) -> Sketches:
    with write_atomically(folder / "shingles") as file:
        for number in range(pile.n_chunks):
            file.write((folder / f"{number}.shingles").read_bytes())
    sketches = [np.fromfile(folder / f"{number}.sketches", SKETCH) for number in range(pile.n_chunks)]
    return Sketches(np.concatenate(sketches), folder / "shingles", stride)


def _compare(part: Sketches, steps: Steps, folder: Path) -> Iterator[tuple[str, str]]:
    """For each document, the step and the reason that remove it, by the rules that the recipes have."""
    split = Split(Source(""), part, folder, validation=Sketches.of([]))
    verdicts = [("", ""), ("copies", "")]
    numbers = (split.first_copies & steps.dedup).astype(np.int16)
    for name, contents in steps.excluded.items():
        benchmark = Sketches.of(contents)
        held = Held([(benchmark, np.ones(len(benchmark), bool))])
        numbers[held.given_away_by(part, split.groups(part), numbers == 0, ~split.first_copies)] = len(verdicts)
        verdicts.append(("exclude", name))
    return (verdicts[number] for number in numbers)
