"""Reads multiple-choice questions, and decides which choice each label names."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from core import UserError
from evals.wordings import Question, Worded, worded
from loaders.read.data_files import LABELS_ENDING
from loaders.read.options import label_text, likeliest_ways, meanings, named_option
from loaders.read.readers import Record
from loaders.read.text_files import read_text
from loaders.read.values import BadRow


def read_questions(records: Iterable[Record], keeps: Callable[[Record], bool] = lambda record: True) -> list[Question]:
    """Rows with no column of labels take their labels from a file beside theirs, one per line, as in PIQA."""
    labels_beside = lru_cache(None)(_labels_beside)
    n_rows: dict[str, int] = {}  # so far, of each file
    with_labels_beside = set[str]()
    rows: list[tuple[str, Worded]] = []
    for record in records:
        place = f"{record.origin}, {record.place}"
        number = n_rows.get(record.origin, 0)
        n_rows[record.origin] = number + 1
        with _refusing(place):
            if record.fault:
                raise BadRow(record.fault)
            if not keeps(record):
                continue
            row = worded(record)
            if row.label is None and number < len(labels := labels_beside(record.origin)):
                row = row._replace(label=labels[number])
                with_labels_beside.add(record.origin)
            if not label_text(row.label) and not meanings(row.label, row.options):
                raise BadRow(f"no label, in the row or in a file NAME{LABELS_ENDING} (a test set often has none)")
            rows.append((place, row))
    for origin in with_labels_beside:
        if (n_labels := len(labels_beside(origin))) != n_rows[origin]:
            raise UserError(f"{origin} has {n_rows[origin]} questions and {n_labels} labels: fetch both files again.")

    ways = likeliest_ways([(row.label, row.options) for _, row in rows])
    questions = []
    for place, row in rows:
        with _refusing(place):
            answer, _ = named_option(row.label, row.options, ways)
        questions.append(row.question._replace(answer=answer))
    return questions


@contextmanager
def _refusing(place: str) -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        raise UserError(f"{place}: {error}. Fix the file, or if it is no quiz, give --response_field.") from None


def _labels_beside(origin: str) -> list[str]:
    wanted = (Path(origin).name.partition(".")[0] + LABELS_ENDING).lower()
    for path in Path(origin).parent.glob("*"):
        if path.name.lower() == wanted:
            return read_text(path).split()
    return []
