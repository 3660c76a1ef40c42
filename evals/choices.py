"""Reads multiple-choice questions, worded as the published scores of PIQA, HellaSwag, ARC and WinoGrande assume."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from core import UserError
from loaders.read.data_files import LABELS_ENDING
from loaders.read.readers import Record
from loaders.read.text_files import read_text
from loaders.read.values import BadRow, cell_text, column, decoded


class Question(NamedTuple):
    context: str
    choices: list[str]
    answer: int
    ending: str = ""  # if there is one, it is scored after each choice, in place of the choices themselves


class _Labelled(NamedTuple):
    place: str
    question: Question  # its answer is yet to be decided
    label: Any
    meanings: dict[str, int]  # the choice that the label names, by each way of reading it


def is_multiple_choice(columns: Mapping[str, Any]) -> bool:
    has_blank = {"sentence", "option1", "option2"} <= columns.keys()
    return has_blank or bool(columns.keys() & {"sol1", "endings", "choices", "context_options"})


def read_questions(records: Iterable[Record], keeps: Callable[[Record], bool] = lambda record: True) -> list[Question]:
    """Rows with no column of labels take their labels from a file beside theirs, one per line, as in PIQA."""
    labels_beside = lru_cache(None)(_labels_beside)
    seen: dict[str, int] = {}  # the number of the last row read, for each file with its labels beside it
    rows: list[_Labelled] = []
    for record in records:
        number = seen[record.origin] = seen.get(record.origin, -1) + 1
        try:
            if record.fault:
                raise BadRow(record.fault)
            label_column = _label_column(record.columns)
            label = record.columns.get(label_column)
            if not label_column and number < len(labels := labels_beside(record.origin)):
                label = labels[number]
            if keeps(record):
                question = _question_of(record.columns)
                label = _by_own_names(label, record.columns)
                meanings = _meanings(label, question.choices)
                rows.append(_Labelled(f"{record.origin}, {record.place}", question, label, meanings))
        except BadRow as error:
            raise UserError(f"{record.origin}, {record.place}: {error}: fix the file.") from None
        if label_column:
            del seen[record.origin]
    for origin, last in seen.items():
        if (n_labels := len(labels_beside(origin))) != last + 1:
            raise UserError(f"{origin} has {last + 1} questions and {n_labels} labels: fetch both files again.")
    kind = _kind_of_labels(rows)
    return [row.question._replace(answer=row.meanings.get(kind, min(row.meanings.values()))) for row in rows]


def _label_column(columns: Mapping[str, Any]) -> str:
    names = ("answer", "label") if "option1" in columns else ("label", "gold", "answerkey")
    return next((name for name in names if name in columns), "")


def _by_own_names(label: Any, columns: Mapping[str, Any]) -> Any:
    """The index from 0, where a row names its choices itself: ARC's are A to E or 1 to 5, WinoGrande's 1 and 2."""
    choices = decoded(columns.get("choices"))
    names = ["1", "2"] if "option1" in columns else choices.get("label") if isinstance(choices, dict) else None
    text = "" if label is None else str(label).strip().removesuffix(".0")
    if not isinstance(names, list) or not text:
        return label
    if text not in map(str, names):
        raise BadRow(f"the label {text[:40]!r} is none of {names}")
    return list(map(str, names)).index(text)


def _labels_beside(origin: str) -> list[str]:
    wanted = (Path(origin).name.partition(".")[0] + LABELS_ENDING).lower()
    for path in Path(origin).parent.glob("*"):
        if path.name.lower() == wanted:
            return read_text(path).split()
    return []


def _question_of(columns: Mapping[str, Any]) -> Question:
    def text(name: str) -> str:
        return cell_text(column(columns, name), name)

    def texts(name: str) -> list[str]:
        items = decoded(column(columns, name))
        if isinstance(items, dict):  # ARC on the Hub
            items = items.get("text")
        if not isinstance(items, list) or len(items) < 2:
            raise BadRow(f"{name!r} is not a JSON list of two or more texts")
        return [cell_text(item, name) for item in items]

    context = ending = ""
    if "sol1" in columns:
        context = f"Question: {text('goal')}\nAnswer:"
        choices = [text("sol1"), text("sol2")]
    elif "endings" in columns:
        context = f"{text('ctx_a')} {text('ctx_b').capitalize()}" if "ctx_a" in columns else text("ctx")
        topic = f"{text('activity_label')}: " if "activity_label" in columns else ""
        context = _without_markup(topic + context)
        choices = list(map(_without_markup, texts("endings")))
    elif "context_options" in columns:
        choices = texts("context_options")
        ending = text("continuation")
    elif "choices" not in columns:
        before, blank, after = text("sentence").partition("_")
        if not blank:
            raise BadRow("the sentence has no _ for the options to fill")
        choices = [before + text("option1"), before + text("option2")]
        ending = after.strip()
    elif "context" in columns:
        context = text("context")
        choices = texts("choices")
    elif "query" in columns:
        context = text("query").rstrip()
        choices = texts("choices")
        if context.startswith("Question:") and not context.endswith("Answer:"):
            context += "\nAnswer:"
    elif "question" in columns and _label_column(columns):
        context = f"Question: {text('question')}\nAnswer:"
        choices = texts("choices")
    else:
        raise BadRow(
            f"multiple choice needs context, choices and label (or, as pairs, --response_field), not {[*columns]}"
        )
    if not all(map(str.strip, choices)):
        raise BadRow("a choice is empty")
    return Question(context, choices, 0, ending)


def _without_markup(text: str) -> str:
    """HellaSwag's wikiHow rows carry tags such as [title] and [step]."""
    return re.sub(r"\[[^\[\]]*\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _meanings(label: Any, choices: list[str]) -> dict[str, int]:
    text = "" if label is None else str(label).strip()
    stripped = [choice.strip() for choice in choices]
    meanings = {}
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
                "Give each as a letter from A, or as a JSON number, the index from 0."
            )
    return kinds[0] if kinds else ""
