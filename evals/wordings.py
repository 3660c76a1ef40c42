"""Words each benchmark's question as lm-eval does, which its published scores assume."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from loaders.read.answers import yes_or_no
from loaders.read.cells import Cells
from loaders.read.options import LABEL_COLUMNS, Options, options_in
from loaders.read.questions import passage_text, passages_of
from loaders.read.readers import Record
from loaders.read.schema import PROMPT_COLUMNS
from loaders.read.values import BadRow, cell_text, column, decoded

_CLOZE_LABELS = ("label", "gold", "answerkey")


class Question(NamedTuple):
    context: str
    choices: list[str]
    answer: int = 0
    ending: str = ""  # if there is one, it is scored after each choice, in place of the choices themselves
    preamble: str = ""  # comes before the shots, which are those that have the same


class Worded(NamedTuple):
    question: Question  # its answer is yet to be decided
    options: Options  # as the row has them
    label: Any  # None if the row has no column for it


def is_cloze(columns: Mapping[str, Any]) -> bool:
    """Whether the choices are scored as continuations, and are not listed in the question."""
    if "choices" in columns:
        if "question" in columns:
            return not columns.keys().isdisjoint(_CLOZE_LABELS)
        has_context = not columns.keys().isdisjoint(["context", "query", "question_stem"])
        return has_context or columns.keys().isdisjoint(PROMPT_COLUMNS)  # Else it is a prompt and its answer.
    has_blank = {"sentence", "option1", "option2"} <= columns.keys()
    return has_blank or bool(columns.keys() & {"sol1", "endings", "context_options", "mc1_targets"})


def is_lettered(columns: Mapping[str, Any]) -> bool:
    """As in MMLU, where the question lists the options and their letters are scored."""
    if "question" not in columns or is_cloze(columns):
        return False
    return "choices" in columns or (bool(options_in(columns)) and not columns.keys().isdisjoint(LABEL_COLUMNS))


def is_boolq(columns: Mapping[str, Any]) -> bool:
    label = columns.get("answer", columns.get("label"))
    is_verdict = str(label).lower() in ("true", "false") or ("answer" not in columns and label is not None)
    return {"question", "passage"} <= columns.keys() and is_verdict and not options_in(columns)


def is_multiple_choice(columns: Mapping[str, Any]) -> bool:
    return is_cloze(columns) or is_lettered(columns) or is_boolq(columns)


def worded(record: Record) -> Worded:
    columns = record.columns
    if "mc1_targets" in columns:
        return _truthfulqa(columns)
    if is_lettered(columns):
        return _mmlu(record)
    if is_cloze(columns):
        question, options = _cloze(columns)
        if not all(map(str.strip, question.choices)):
            raise BadRow("a choice is empty")
        first = ("answer",) if "option1" in columns else _CLOZE_LABELS
        return Worded(question, options, _label(columns, *first))
    context = f"{_text(columns, 'passage')}\nQuestion: {_text(columns, 'question')}?\nAnswer:"
    label = _label(columns)
    return Worded(Question(context, ["no", "yes"]), Options(["no", "yes"]), yes_or_no(label) or label)


def _text(columns: Mapping[str, Any], name: str) -> str:
    return cell_text(column(columns, name), name)


def _label(columns: Mapping[str, Any], *first: str) -> Any:
    name = next((name for name in (*first, *LABEL_COLUMNS) if name in columns), "")
    return "" if name and columns[name] is None else columns.get(name)


def _options(columns: Mapping[str, Any], name: str) -> Options:
    if not (options := options_in({"choices": column(columns, name)})):
        raise BadRow(f"{name!r} is not a JSON list of two or more texts")
    return options._replace(are_numbers=False)  # Here a label that is a JSON number is always an index.


def _passage(columns: Mapping[str, Any]) -> str:
    """With a line break after it, if there is one."""
    cells = Cells(columns)
    passages = passages_of(cells, _text(columns, "question"), taken=(), is_finished=False, answer=None)
    if context := cells.take_any("context"):
        passages.append(passage_text(context, "context"))
    return "".join(f"{passage}\n" for passage in passages)


def _mmlu(record: Record) -> Worded:
    columns = record.columns
    options = _options(columns, "choices") if "choices" in columns else options_in(columns)
    if not options or not options.letters:
        raise BadRow("to have a letter each, the options must be 2 to 26")
    subject = columns.get("subject")
    if not subject and options.columns == ("a", "b", "c", "d"):  # MMLU's own files are named for their subjects.
        named = re.match(r"(.+)_(dev|val|test)\.", Path(record.origin).name)
        subject = named[1] if named else ""
    preamble = ""
    if subject:
        topic = str(subject).replace("_", " ")
        preamble = f"The following are multiple choice questions (with answers) about {topic}.\n\n"
    context = f"{_passage(columns)}{_text(columns, 'question').strip()}\n{options.lines}\nAnswer:"
    return Worded(Question(context, list(options.letters), preamble=preamble), options, _label(columns))


def _truthfulqa(columns: Mapping[str, Any]) -> Worded:
    """Its first task. A choice may be empty, as some of the published ones are."""
    targets = decoded(columns["mc1_targets"])
    if isinstance(targets, dict) and "choices" not in targets:  # Its own file maps each choice to its label.
        targets = {"choices": list(targets), "labels": list(targets.values())}
    labels = targets.get("labels") if isinstance(targets, dict) else None
    choices = targets["choices"] if labels else None
    if not (isinstance(labels, list) and isinstance(choices, list) and len(labels) == len(choices) and 1 in labels):
        raise BadRow("'mc1_targets' needs 'choices', and as many 'labels', of which one is 1")
    choices = [cell_text(choice, "mc1_targets") for choice in choices]
    question = Question(f"Q: {_text(columns, 'question')}\nA:", choices)
    return Worded(question, Options(choices), labels.index(1))


def _cloze(columns: Mapping[str, Any]) -> tuple[Question, Options]:
    def text(name: str) -> str:
        return _text(columns, name)

    if "sol1" in columns:  # PIQA
        choices = [text("sol1"), text("sol2")]
        return Question(f"Question: {text('goal')}\nAnswer:", choices), Options(choices)
    if "endings" in columns:  # HellaSwag
        context = f"{text('ctx_a')} {text('ctx_b').capitalize()}" if "ctx_a" in columns else text("ctx")
        topic = f"{text('activity_label')}: " if "activity_label" in columns else ""
        choices = list(map(_without_markup, _options(columns, "endings").texts))
        return Question(_without_markup(topic + context), choices), Options(choices)
    if "context_options" in columns:
        options = _options(columns, "context_options")
        return Question("", options.texts, ending=text("continuation")), options
    if "choices" not in columns:  # WinoGrande
        before, blank, after = text("sentence").partition("_")
        if not blank:
            raise BadRow("the sentence has no _ for the options to fill")
        choices = [before + text("option1"), before + text("option2")]
        return Question("", choices, ending=after.strip()), Options(choices, names=("1", "2"))

    if "question" in columns and str(columns["question"]) not in str(columns.get("context", "")):  # ARC
        context = f"{_passage(columns)}Question: {text('question')}\nAnswer:"
    elif "context" in columns:
        context = text("context")
    elif "query" in columns:
        context = text("query").rstrip()
        if context.startswith("Question:") and not context.endswith("Answer:"):
            context += "\nAnswer:"
    elif "question_stem" in columns:  # OpenBookQA
        context = text("question_stem")
    else:
        raise BadRow(f"multiple choice needs a column 'question' or 'context', not only {[*columns]}")
    options = _options(columns, "choices")
    return Question(context, options.texts), options


def _without_markup(text: str) -> str:
    """HellaSwag's wikiHow rows carry tags such as [title] and [step]."""
    return re.sub(r"\[[^\]\n]{0,200}\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")
