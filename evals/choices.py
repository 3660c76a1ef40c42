"""Reads multiple-choice questions, with the prompts that PIQA's and HellaSwag's published scores use."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from core import UserError
from loaders.readers import LABELS_ENDING, Record
from loaders.shapes import BadRow, cell_text, column, decoded
from loaders.text_files import open_text


class Question(NamedTuple):
    context: str
    choices: list[str]
    answer: int


def is_multiple_choice(columns: Mapping[str, Any]) -> bool:
    return bool(columns.keys() & {"sol1", "endings", "choices"})


def read_questions(
    records: Iterable[Record], keeps: Callable[[Record], bool] = lambda record: True
) -> Iterator[Question]:
    """Rows with no `label` column take their labels from a file beside theirs, one per line, as in PIQA."""
    labels_beside = cache(_labels_beside)
    seen: dict[str, int] = {}  # the number of the last row read, for each file with its labels beside it
    for record in records:
        number = seen[record.origin] = seen.get(record.origin, -1) + 1
        try:
            if record.fault:
                raise BadRow(record.fault)
            label = record.columns.get("label")
            if "label" not in record.columns and number < len(labels := labels_beside(record.origin)):
                label = labels[number]
            if keeps(record):
                context, choices = _context_and_choices(record.columns)
                yield Question(context, choices, _answer(label, choices))
        except BadRow as error:
            raise UserError(f"{record.origin}, {record.place}: {error}: mend the file.") from None
        if "label" in record.columns:
            del seen[record.origin]
    for origin, last in seen.items():
        if (n_labels := len(labels_beside(origin))) != last + 1:
            raise UserError(f"{origin} has {last + 1} questions and {n_labels} labels: fetch both files again.")


def _labels_beside(origin: str) -> list[str]:
    wanted = (Path(origin).name.partition(".")[0] + LABELS_ENDING).lower()
    for path in Path(origin).parent.glob("*"):
        if path.name.lower() == wanted:
            with open_text(path) as file:
                return file.read().split()
    return []


def _context_and_choices(columns: Mapping[str, Any]) -> tuple[str, list[str]]:
    def text(name: str) -> str:
        return cell_text(column(columns, name), name)

    def texts(name: str) -> list[str]:
        if not isinstance(items := decoded(column(columns, name)), list) or len(items) < 2:
            raise BadRow(f"{name!r} is not a JSON list of two or more texts")
        return [cell_text(item, name) for item in items]

    if "sol1" in columns:
        context, choices = f"Question: {text('goal')}\nAnswer:", [text("sol1"), text("sol2")]
    elif "endings" in columns:
        context = f"{text('ctx_a')} {text('ctx_b').capitalize()}" if "ctx_a" in columns else text("ctx")
        topic = f"{text('activity_label')}: " if "activity_label" in columns else ""
        context, choices = _without_markup(topic + context), list(map(_without_markup, texts("endings")))
    elif "context" in columns:
        context, choices = text("context"), texts("choices")
    else:
        raise BadRow(
            f"multiple choice needs context, choices and label (or, as pairs, --response_field), not {[*columns]}"
        )
    if not all(map(str.strip, choices)):
        raise BadRow("a choice is empty")
    return context, choices


def _without_markup(text: str) -> str:
    """HellaSwag's wikiHow rows carry tags such as [title] and [step]."""
    return re.sub(r"\[[^\[\]]*\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _answer(label: Any, choices: list[str]) -> int:
    """A label is an index from 0, else a choice's own text, else a letter."""
    text = "" if label is None else str(label).strip()
    if text in ("", "-1"):
        raise BadRow(f"no label, in the row or in a file NAME{LABELS_ENDING} (a test set often has none)")
    if place := re.fullmatch(r"([0-9]{1,6})(\.0*)?", text):
        answer = int(place[1])
    elif text in (stripped := [choice.strip() for choice in choices]):
        answer = stripped.index(text)
    else:
        answer = ord(text.upper()) - ord("A") if re.fullmatch("[A-Za-z]", text) else len(choices)
    if answer >= len(choices):
        raise BadRow(f"the label {text[:40]!r} names none of the {len(choices)} choices, which count from 0")
    return answer
