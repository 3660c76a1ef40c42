"""Finds the options of a multiple-choice question, and the one that a label names."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from loaders.read.values import BadRow, cell_text, decoded, is_blank

LIST_COLUMNS = ("choices", "options", "answer_choices", "endings", "candidates", "multiple_choice_targets")
LABEL_COLUMNS = (
    "answer", "label", "gold", "answerkey", "answer_key", "answer_idx", "answer_index", "correct_answer",
    "correct_answer_num", "correct_option", "correct", "cop",
)  # fmt: skip

# The ways to read a label
FROM_0 = "an index from 0"
FROM_1 = "a number from 1"
TEXT = "a choice's text"
LETTER = "a letter"
OWN_NAME = "the row's own name for a choice"

_OPTION_COLUMN = re.compile(r"(|op|(?:option|choice|sol|ending|answer|mc_answer)[ _]?)([a01])")
_LETTERED = re.compile(r"\(?([A-Za-z]) ?[).:]\s*(.*)", re.S)
_LEAST_ROWS_FROM_1 = 8  # Among fewer, a number past the end of a list is more likely a mistake.


class Options(NamedTuple):
    texts: list[str]
    columns: tuple[str, ...] = ()  # that they were read from
    names: tuple[str, ...] = ()  # if the row names them itself, as ARC does with A to E or 1 to 5
    numbering: str = FROM_0  # if the labels suit both; empty if that cannot be told
    are_numbers: bool = False  # in JSON, so that a label's type does not show it to be an index

    @property
    def letters(self) -> str:
        """Empty if there are too many for the alphabet."""
        return ascii_uppercase[: len(self.texts)] if len(self.texts) <= 26 else ""

    @property
    def lines(self) -> str:
        marks = [f"{letter}." for letter in self.letters] or ["-"] * len(self.texts)
        return "\n".join(f"{mark} {text}" for mark, text in zip(marks, self.texts, strict=True))


def options_in(columns: Mapping[str, Any]) -> Options | None:
    has_label = re.fullmatch(r"[0-9A-Z]", str(columns.get("label")))  # Then ReClor's `answers` are not all right.
    for name in (*LIST_COLUMNS, "answers") if has_label else LIST_COLUMNS:
        if name in columns and (options := _listed(columns[name], name)):
            return options
    names = [*_option_columns(tuple(columns))]
    while names and is_blank(columns[names[-1]]):  # Some rows of a table have fewer.
        names.pop()
    values = ["" if columns[name] is None else columns[name] for name in names]
    if len(names) < 2 or not _are_plain(values):
        return None
    label = next((columns[name] for name in LABEL_COLUMNS if name in columns), None)
    is_letter = re.fullmatch(r"\(?[A-Za-z]\)?", str(label).strip())
    if names[0] == "a" and not is_letter and (len(names) < 4 or _are_numbers(values)):
        return None  # They may be the terms of a sum.
    if names[0].startswith("answer") and len(names) < 3:
        return None  # They may be two models' answers.
    numbering = ""
    if names[0].endswith("0") or names[0] == "sol1":
        numbering = FROM_0
    elif names[0].endswith("1") and not names[0].startswith("choice"):  # COPA labels its choice1 as 0.
        numbering = FROM_1
    texts = [cell_text(value, names[0]) for value in values]
    return Options(texts, tuple(names), numbering=numbering, are_numbers=_are_numbers(values))


@lru_cache(64)
def _option_columns(names: tuple[str, ...]) -> tuple[str, ...]:
    """The longest run such as a to d, opa to opd, or option1 and option2."""
    longest = list[str]()
    for first in filter(None, map(_OPTION_COLUMN.fullmatch, names)):
        prefix, mark = first.groups()
        run = []
        for each in ascii_lowercase if mark == "a" else range(int(mark), 27):
            if f"{prefix}{each}" not in names:
                break
            run.append(f"{prefix}{each}")
        if len(run) > len(longest) and (prefix or mark == "a"):
            longest = run
    return tuple(longest)


def _listed(value: Any, column: str) -> Options | None:
    items = decoded(value)
    names: Any = []
    if isinstance(items, str):
        items = _split_at_letters(items)
    elif isinstance(items, dict) and "text" in items:
        names = items.get("label")
        items = items["text"]
    elif isinstance(items, dict) and all(len(str(name)) == 1 for name in items):
        names = sorted(name for name, text in items.items() if text is not None)
        items = [items[name] for name in names]
    elif isinstance(items, list) and all(isinstance(item, dict) for item in items):
        names = [item.get("label", item.get("key")) for item in items]
        items = [item.get("text", item.get("value")) for item in items]
    if not isinstance(items, list) or len(items) < 2 or not _are_plain(items):
        return None
    texts = [cell_text(item, column) for item in items]
    lettered = [match for text in texts if (match := _LETTERED.fullmatch(text))]
    if len(lettered) == len(texts) and ascii_uppercase.startswith("".join(m[1] for m in lettered).upper()):
        texts = [match[2] for match in lettered]  # AQuA's "A)21"
    has_names = isinstance(names, list) and len(names) == len(texts) and _are_plain(names)
    own_names = tuple(map(str, names)) if has_names else ()
    return Options(texts, (column,), own_names, are_numbers=_are_numbers(items))


def _split_at_letters(text: str) -> list[str]:
    """The options of one text, such as MathQA's "a ) 24 , b ) 120"."""
    starts: list[int] = []
    for match in re.finditer(r"(?<!\S)\(?([A-Za-z]) ?[).:]", text):
        if ord(match[1].upper()) - ord("A") == len(starts):
            starts.append(match.start())
    if not starts or text[: starts[0]].strip():
        return []
    return [text[start:end].rstrip(" ,;|\n") for start, end in zip(starts, [*starts[1:], None], strict=True)]


def _are_plain(values: Sequence[Any]) -> bool:
    return all(isinstance(value, str | int | float) for value in values)


def _are_numbers(values: Sequence[Any]) -> bool:
    return not any(isinstance(value, str) for value in values)


def label_text(label: Any) -> str:
    """Empty for a row of a test set that hides its labels."""
    text = "" if label is None else str(label).strip()
    return "" if text == "-1" else text


def meanings(label: Any, options: Options) -> dict[str, int]:
    """The option that a label names, by each way of reading it."""
    text = "" if label is None else str(label).strip()
    n_options = len(options.texts)
    found = dict[str, int]()
    number = re.fullmatch(r"([0-9]{1,6})(\.0*)?", text)
    if (name := number[1] if number else text) in options.names:
        return {OWN_NAME: options.names.index(name)}
    if number and not any(map(str.isdigit, options.names)):
        found |= {FROM_0: int(number[1]), FROM_1: int(number[1]) - 1}
    texts = [each.strip() for each in options.texts]
    folded = [each.casefold() for each in texts]
    if text and text.casefold() in folded:
        found[TEXT] = texts.index(text) if text in texts else folded.index(text.casefold())
    if letter := _LETTERED.fullmatch(text + "." * (len(text) == 1)):
        index = ord(letter[1].upper()) - ord("A")
        if index < len(options.letters) and letter[2].casefold() in ("", folded[index]):
            found[LETTER] = index
    return {way: index for way, index in found.items() if 0 <= index < n_options}


def likeliest_ways(labelled: Sequence[tuple[Any, Options]]) -> list[str]:
    """The ways that suit most labels of a file. One row seldom shows whether a 2 is a text, an index or a number."""
    counts = Counter(way for label, options in labelled for way in meanings(label, options))
    numbering = labelled[0][1].numbering if labelled else ""
    if numbering == FROM_0 and (counts[FROM_1] <= counts[FROM_0] or len(labelled) < _LEAST_ROWS_FROM_1):
        del counts[FROM_1]
    elif numbering == FROM_1 and counts[FROM_0] <= counts[FROM_1]:
        del counts[FROM_0]
    return [way for way, count in counts.items() if count == max(counts.values())]


def named_option(label: Any, options: Options, ways: Collection[str]) -> tuple[int, str]:
    """Its index, and the way in which the label names it. Labels of several kinds are fine if each has one meaning."""
    found = meanings(label, options)
    suited = {way: index for way, index in found.items() if way in ways}
    if not suited:
        may_be_number = FROM_0 not in ways and FROM_1 not in ways
        kept = (TEXT, LETTER, OWN_NAME, options.numbering if may_be_number else "")
        suited = {way: index for way, index in found.items() if way in kept}
    if not suited:
        first = 1 if FROM_1 in ways else 0
        known = list(options.names) or f"the {len(options.texts)} choices, which count from {first}"
        raise BadRow(f"the label {str(label)[:40]!r} names none of {known}")
    is_index = isinstance(label, int | float) and not options.are_numbers
    if is_index and suited.keys() == {FROM_0, TEXT}:
        del suited[TEXT]
    if len(set(suited.values())) > 1:
        remedy = "write each as '(A)', '(B)' and so on"
        raise BadRow(f"the labels are ambiguous, as {label!r} may be {' or '.join(suited)}: {remedy}")
    way = next(iter(suited))
    return suited[way], way
