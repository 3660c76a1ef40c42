"""Tells each multiple-choice row how its file labels the right option, so that the row can be read alone."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from typing import Any

from loaders.read.answers import ANSWER_COLUMNS, listed_answers
from loaders.read.options import LABEL_COLUMNS, Options, label_text, likeliest_ways, options_in
from loaders.read.readers import Record
from loaders.read.values import Columns, find_column

_DECIDING_ROWS = 1000


def with_label_ways(
    records: Iterable[Record], from_start: Callable[[], Iterable[Record]], named: Collection[str]
) -> Iterator[Record]:
    """The file's first rows decide, whichever of its records are read. `named` are the user's columns."""
    ways = None
    for record in records:
        if isinstance(record.columns, Columns) and options_in(record.columns):
            if ways is None:
                ways = _ways_by_column(from_start(), {*LABEL_COLUMNS, *ANSWER_COLUMNS, *named})
            record.columns.label_ways = ways
        yield record


def _ways_by_column(records: Iterable[Record], names: Collection[str]) -> dict[str, list[str]]:
    labelled = defaultdict[str, list[tuple[Any, Options]]](list)
    for record in islice(records, _DECIDING_ROWS):
        if options := options_in(record.columns):
            for name in names:
                labels = listed_answers(find_column(record.columns, name)) or []
                labelled[name] += [(label, options) for label in labels if label_text(label)]
    return {name: likeliest_ways(rows) for name, rows in labelled.items() if rows}
