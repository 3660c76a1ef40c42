"""Finds the lines that recur across a site's pages: menus, footers and notices that extraction has left in."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loaders.select.copies import sorted_buckets
from loaders.select.shingles import key_of

_LEAST_PAGES = 5
_LEAST_SHARE = 0.25  # Of the site's pages
_LEAST_INNER_CHARS = 40  # Within a page, a shorter run is likely a heading, such as "Example".
_MAY_BE_CODE = re.compile(r"^[\sa-z#$%@/*<.]|^--|[;{}:\\]$|^[\W\d_]*$|[=_]|\w\(")


class PageLines(NamedTuple):
    site: str
    key: int  # Equal for exact copies
    line_keys: np.ndarray

    @classmethod
    def of(cls, site: str, text: str) -> "PageLines":
        lines = [line for line in set(text.split("\n")) if line.strip() and not _may_be_code(line)]
        return cls(site, _key(site, text), np.array([_key(site, line) for line in lines], np.uint64))


class SiteLines(NamedTuple):
    n_pages: Counter[str]  # Of each site
    recurring: dict[int, int]  # For each line's key, the pages that have it

    @classmethod
    def of(cls, chunks: Iterable[list[PageLines]], n_lines: int, scratch: Path) -> "SiteLines":
        """The lines are sorted on disk, in `scratch`. `n_lines` need only be about right."""
        found = cls(Counter(), {})
        seen = set[int]()

        def blocks() -> Iterator[np.ndarray]:
            for pages in chunks:
                new = {page.key: page for page in pages if page.key not in seen}
                seen.update(new)
                found.n_pages.update(page.site for page in new.values())
                yield np.concatenate([np.empty(0, np.uint64), *(page.line_keys for page in new.values())])

        for entries in sorted_buckets(blocks(), n_lines, scratch):
            keys, counts = np.unique(entries, return_counts=True)
            is_recurring = counts >= _LEAST_PAGES
            found.recurring.update(zip(keys[is_recurring].tolist(), counts[is_recurring].tolist(), strict=True))
        return found

    def without(self, site: str, text: str) -> tuple[str, list[str]]:
        """What is left of a page, and the lines that are gone."""
        least = _LEAST_SHARE * self.n_pages[site]
        lines = text.split("\n")
        by_recurrence = groupby(lines, key=lambda line: self.recurring.get(_key(site, line), -1) >= least)
        runs = [(recurs, list(run)) for recurs, run in by_recurrence]
        kept: list[str] = []
        gone: list[str] = []
        for number, (recurs, run) in enumerate(runs):
            is_at_an_edge = number in (0, len(runs) - 1)
            around = [] if is_at_an_edge else [runs[number - 1][1][-1], runs[number + 1][1][0]]
            is_a_notice = sum(map(len, run)) >= _LEAST_INNER_CHARS and not any(map(_may_be_code, around))
            if recurs and (is_at_an_edge or is_a_notice):
                gone += run
            else:
                kept += run
        rest = "\n".join(kept).strip("\n")
        is_near_copy = len(rest.strip()) < min(200, len(text) / 10)  # One of those stays, and it must be whole.
        return (rest, gone) if gone and not is_near_copy else (text, [])


def _may_be_code(line: str) -> bool:
    return bool(line.strip() and _MAY_BE_CODE.search(line))


def _key(site: str, text: str) -> int:
    return key_of(f"{site}\n{text}".encode(errors="replace"))
