"""Reads the answers that a row accepts, in a form that the model can give."""

import re
from typing import Any

from loaders.read.cells import Cells
from loaders.read.options import (
    FROM_0,
    FROM_1,
    LABEL_COLUMNS,
    LETTER,
    TEXT,
    Options,
    label_text,
    likeliest_ways,
    meanings,
    named_option,
    options_in,
)
from loaders.read.values import BadRow, Columns, cell_text, decoded, is_blank, nested_names

VERL_ANSWER = "reward_model.ground_truth"
LIST_COLUMNS = ("answers", "golden_answers")  # Even a text in these may spell a list.
ANSWER_COLUMNS = (
    "answer", "response", "completion", "output", "solution", "target", "ground_truth", VERL_ANSWER, *LIST_COLUMNS,
)  # fmt: skip
_ANSWER_KEYS = ("value", "text", "aliases", "target")  # TriviaQA's, SQuAD's and Search-R1's
_YES_OR_NO = {"0": "no", "false": "no", "1": "yes", "true": "yes", "no": "no", "yes": "yes"}


def label_column(cells: Cells) -> str:
    """That of the right option, or of the yes or no in SuperGLUE's BoolQ."""
    if options_in(cells.columns):
        return cells.first_filled(*LABEL_COLUMNS)
    return "label" if _has_boolq_label(cells) else ""


def answer_column(cells: Cells) -> str:
    untaken = (name for name in ANSWER_COLUMNS if name not in cells.taken)
    return label_column(cells) or cells.first_filled(*untaken)


def yes_or_no(value: Any) -> str:
    """Empty if it is neither."""
    return _YES_OR_NO.get(str(value).strip().lower().removesuffix(".0"), "")


def _has_boolq_label(cells: Cells) -> bool:
    has_columns = {"question", "passage", "label"} <= cells.columns.keys()
    return has_columns and bool(yes_or_no(cells.columns["label"])) and not cells.first_filled(*ANSWER_COLUMNS)


def listed_answers(value: Any) -> list[Any] | None:
    """The texts and numbers that a cell offers as answers; None if it holds something else."""
    if is_blank(value):
        return []
    if isinstance(value, str | int | float):
        return [value]
    if isinstance(value, dict):
        parts = [value[key] for key in _ANSWER_KEYS if key in value]
    elif isinstance(value, list) and not any(isinstance(item, list) for item in value):
        is_sequence = all(isinstance(item, int | float) for item in value) and len(set(value)) > 1
        parts = [] if is_sequence else value  # [3, 1, 2] is one answer, and a part of it must not pass.
    else:
        parts = []
    answers = list(map(listed_answers, parts))
    if not answers or None in answers:
        return None
    return [answer for own in answers for answer in own or ()]


def accepted_answers(cells: Cells, name: str, prompt: str, options: Options | None) -> tuple[str, ...]:
    """The one to show or train on comes first. `prompt` is all that the model is asked."""
    value = cells.take(name)
    if name == "label" and not options and _has_boolq_label(cells):
        cells.report.count("have a label of 0 or 1, which is read as no or yes")
        return (yes_or_no(value),)
    if name.rpartition(".")[2] in LIST_COLUMNS:
        value = decoded(value)
    if (answers := listed_answers(value)) is None:
        remedy = "store it as text"
        if inner := nested_names({name: value}):
            remedy = f"give one of {inner} as --response_field"
        raise BadRow(f"{name!r} holds a {type(value).__name__} and not text: {remedy}")
    texts = tuple(dict.fromkeys(filter(str.strip, (cell_text(answer, name) for answer in answers))))
    if options and len(texts) > 1 and all(meanings(text, options).keys() - {TEXT} for text in texts):
        raise BadRow(f"{name!r} names several options: join them in one text, such as 'A, C'")
    is_unusual = name in (VERL_ANSWER, *LIST_COLUMNS) or (options and name != "answer")
    if texts and (is_unusual or isinstance(value, list | dict)):
        cells.report.count(f"have their answer taken from {name!r}")
    if options and len(texts) == 1:
        return _as_option(cells, name, answers[0], prompt, options)
    if len(texts) > 1:
        cells.report.count("have several accepted answers, of which the first is shown or trained on")
    return texts


def _as_option(cells: Cells, name: str, label: Any, prompt: str, options: Options) -> tuple[str, ...]:
    """An index becomes the option's letter, or its text if the prompt shows no letters."""
    given = cell_text(label, name)
    if not meanings(label, options):
        if not label_text(label):
            return ()
        if not re.fullmatch(r"[A-Za-z]|[0-9]+(\.0*)?", given.strip()):  # It is a response in words.
            return (given,)
    ways = cells.columns.label_ways.get(name) if isinstance(cells.columns, Columns) else None
    index, way = named_option(label, options, ways or likeliest_ways([(label, options)]))
    text = options.texts[index].strip()
    letter = options.letters[index : index + 1]
    has_letter = bool(letter) and is_marked(prompt, letter, text)
    if way != TEXT and not has_letter and any(is_marked(prompt, given.strip(), each) for each in options.texts):
        return (given,)  # The prompt has numbered or ordered the options itself.

    is_distinct = [each.strip().casefold() for each in options.texts].count(text.casefold()) == 1
    is_telling = is_distinct and meanings(text, options).get(LETTER, index) == index
    accepted = [letter, text] if is_telling else [letter]
    if not has_letter:
        accepted = [text]
    elif (way == LETTER and len(given.strip()) > 1) or (way == TEXT and is_telling):
        accepted.insert(0, given)
    if accepted[0] != given:
        read_as = f", {way}," if way in (FROM_0, FROM_1) else ""
        shown = "letter" if has_letter else "text"
        cells.report.count(f"have their {name!r}{read_as} turned into the option's {shown}")
    return tuple(dict.fromkeys(filter(None, accepted)))


def is_marked(prompt: str, mark: str, text: str) -> bool:
    """Whether the prompt has this letter or number just before the text, as in "(B) text"."""
    before = prompt.split(text.strip())[:-1] if text.strip() else []
    return any(mark.casefold() in re.findall(r"\w+", piece[-12:].casefold())[-2:] for piece in before)
