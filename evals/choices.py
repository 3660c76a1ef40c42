"""Reads multiple-choice questions, with the prompts that PIQA's and HellaSwag's published scores use."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from core import UserError
from loaders.cells import BadRow, cell_text, column, decoded
from loaders.data_files import LABELS_ENDING
from loaders.readers import Record
from loaders.text_files import read_text


class Question(NamedTuple):
    context: str
    choices: list[str]
    answer: int


class _Labelled(NamedTuple):
    place: str
    context: str
    choices: list[str]
    label: Any
    meanings: dict[str, int]  # the choice that the label names, by each way of reading it


def is_multiple_choice(columns: Mapping[str, Any]) -> bool:
    return bool(columns.keys() & {"sol1", "endings", "choices"})


def read_questions(records: Iterable[Record], keeps: Callable[[Record], bool] = lambda record: True) -> list[Question]:
    """Rows with no `label` column take their labels from a file beside theirs, one per line, as in PIQA."""
    labels_beside = cache(_labels_beside)
    seen: dict[str, int] = {}  # the number of the last row read, for each file with its labels beside it
    rows: list[_Labelled] = []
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
                rows.append(
                    _Labelled(f"{record.origin}, {record.place}", context, choices, label, _meanings(label, choices))
                )
        except BadRow as error:
            raise UserError(f"{record.origin}, {record.place}: {error}: mend the file.") from None
        if "label" in record.columns:
            del seen[record.origin]
    for origin, last in seen.items():
        if (n_labels := len(labels_beside(origin))) != last + 1:
            raise UserError(f"{origin} has {last + 1} questions and {n_labels} labels: fetch both files again.")
    kind = _kind_of_labels(rows)
    return [Question(row.context, row.choices, row.meanings.get(kind, min(row.meanings.values()))) for row in rows]


def _labels_beside(origin: str) -> list[str]:
    wanted = (Path(origin).name.partition(".")[0] + LABELS_ENDING).lower()
    for path in Path(origin).parent.glob("*"):
        if path.name.lower() == wanted:
            return read_text(path).split()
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


def _meanings(label: Any, choices: list[str]) -> dict[str, int]:
    text = "" if label is None else str(label).strip()
    stripped, meanings = [choice.strip() for choice in choices], {}
    if (number := re.fullmatch(r"([0-9]{1,6})(\.0*)?", text)) and int(number[1]) < len(choices):
        meanings["an index from 0"] = int(number[1])
    if text in stripped:
        meanings["a choice's text"] = stripped.index(text)
    if re.fullmatch("[A-Za-z]", text) and ord(text.upper()) - ord("A") < len(choices):
        meanings["a letter"] = ord(text.upper()) - ord("A")
    if not meanings and text in ("", "-1"):
        raise BadRow(f"no label, in the row or in a file NAME{LABELS_ENDING} (a test set often has none)")
    if not meanings:
        raise BadRow(f"the label {text[:40]!r} names none of the {len(choices)} choices, which count from 0")
    return meanings


def _kind_of_labels(rows: list[_Labelled]) -> str:
    """The way of reading that suits all labels. Labels of several kinds are fine if each has but one meaning."""
    kinds = [kind for kind in (rows[0].meanings if rows else ()) if all(kind in row.meanings for row in rows)]
    if kinds and all(isinstance(row.label, int | float) for row in rows):
        return kinds[0]
    for row in rows:
        meanings = {kind: answer for kind, answer in row.meanings.items() if kind in kinds or not kinds}
        if len(set(meanings.values())) > 1:
            raise UserError(
                f"{row.place}: the labels are ambiguous: {row.label!r} may be {' or '.join(meanings)}. "
                "Give each as a JSON number, the index from 0."
            )
    return kinds[0] if kinds else ""
