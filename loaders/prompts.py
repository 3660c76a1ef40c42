"""Reads prompts to generate from: the lines of a text file, or the rows of any other source."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from json import loads
from pathlib import Path
from typing import Any, NamedTuple

from loaders.encode.examples import Reading
from loaders.read.answers import ANSWER_COLUMNS, accepted_answers, answer_column
from loaders.read.cells import Cells
from loaders.read.data_files import CSV_SUFFIXES
from loaders.read.questions import name_left_out, own_options, user_turns
from loaders.read.readers import Record
from loaders.read.report import Report
from loaders.read.schema import (
    CHAT_COLUMNS,
    PREFERENCE_COLUMNS,
    PROMPT_COLUMNS,
    asked_text,
    messages_or_text,
    turns_in,
    turns_of_tree,
    with_system_and_tools,
)
from loaders.read.source import Source
from loaders.read.text_files import content_suffix, read_text
from loaders.read.turns import Message, as_turns, functions_of, tools_of
from loaders.read.values import BadRow, EmptyRow, decoded, fill_template, nested_names, template_columns
from loaders.select.sketches import Content
from runtime.console import UserError, first_line

_PROMPT_COLUMNS = (*PROMPT_COLUMNS, "text")
_ASKING_COLUMNS = frozenset([*PROMPT_COLUMNS, *CHAT_COLUMNS])
_NO_TEMPLATE = Source("")


class Prompt(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    is_text: bool  # the data gave it as text, and not as turns
    answer: str  # the data's own, which the model is not shown; empty if there is none
    record: Record
    template_kwargs: dict[str, Any] | None = None  # the row's own variables for the chat template
    other_answers: tuple[str, ...] = ()  # that are as right as `answer`
    answer_fault: str = ""  # why the answer could not be read, which matters only where one is needed

    @property
    def accepted(self) -> tuple[str, ...]:
        return (self.answer, *self.other_answers) if self.answer else ()

    @property
    def text(self) -> str | None:
        """If it is no more than that."""
        return self.messages[0]["content"] if self.is_text and len(self.messages) == 1 and not self.tools else None

    @property
    def content(self) -> Content:
        return Content.of_turns(self.messages, self.answer)

    @property
    def shown(self) -> str | list[Message]:
        """As text if it is one, or else as turns."""
        if self.text is not None:
            return self.text
        return [{key: value for key, value in turn.items() if not key.startswith("_")} for turn in self.messages]


def prompt_records(source: Source, reading: Reading, cache: Path, report: Report) -> Iterator[Record]:
    options = reading.options(source, report)
    named = {*options.named_columns, *_PROMPT_COLUMNS}
    return source.records(cache, replace(options, named_columns=named, by_lines=True), interleaved=False)


def read_prompts(source: Source, reading: Reading, cache: Path, report: Report) -> Iterator[Prompt]:
    """One row at a time, so that memory stays flat."""
    for record in prompt_records(source, reading, cache, report):
        try:
            yield prompt_of(record, source, reading, report)
        except (BadRow, EmptyRow) as error:
            reading.drop(record, error, report)


def prompt_of(record: Record, source: Source, reading: Reading, report: Report) -> Prompt:
    if record.fault:
        raise BadRow(record.fault)
    if not source.keeps(record):
        raise EmptyRow("filtered out by `where`")
    cells = Cells(record.columns, report)
    cells.taken.update([*(name.strip().lower() for name in source.where), *template_columns(source.template)])
    name = reading.prompt_field.strip().lower() or cells.first_filled(*CHAT_COLUMNS)
    name = name or next((name for name in _PROMPT_COLUMNS if name in record.columns), "")
    asked: list[Message] | str
    if source.template:
        asked = fill_template(source.template, record.columns)
    elif (thread := turns_of_tree(cells)) is not None:
        asked = thread
        name = ""
    elif not name:
        names = [*record.columns, *nested_names(record.columns)]
        raise BadRow(f"no known column for the prompt, only {names}: give --prompt_field")
    elif name in CHAT_COLUMNS:
        asked = turns_in(cells, name)
    else:
        asked = messages_or_text(cells, name, is_surely_chat=name != "text")

    answer_name = reading.response_field.strip().lower() or answer_column(cells)
    if answer_name:
        cells.take(answer_name)
    last_turn = ""
    if isinstance(asked, list):
        messages = asked
        is_begun = name in PROMPT_COLUMNS and len(asked) > 1 and _can_be_continued(asked[-1])
        while messages and messages[-1]["role"] == "assistant" and not is_begun:
            last_turn = last_turn or messages[-1]["content"]
            messages = messages[:-1]
        if len(messages) < len(asked):
            report.count("end with the assistant's turn, which the model writes anew")
    elif source.template:
        messages = [{"role": "user", "content": asked}]
    elif not asked.strip():
        messages = []
    else:
        messages = user_turns(cells, asked, name, answer_name or cells.first_filled(*PREFERENCE_COLUMNS))
    if not messages:
        raise EmptyRow("empty prompt")
    if isinstance(asked, list) or source.template:
        name_left_out(cells, asked_text(messages), answer_name)
    conversation = with_system_and_tools(messages, cells)
    cells.name_unread()
    is_text = isinstance(asked, str)
    prompt = Prompt(conversation.messages, conversation.tools, is_text, "", record, conversation.template_kwargs)
    try:
        answers = _answers_in(cells, answer_name, name, prompt) or (last_turn,)
    except BadRow as error:  # A reward function may know what to make of it.
        report.count(f"have no answer that can be read in {answer_name!r}")
        return prompt._replace(answer=last_turn, answer_fault=str(error))
    return prompt._replace(answer=answers[0], other_answers=answers[1:])


def _can_be_continued(turn: Message) -> bool:
    """A column of prompts may end with the first words of the response, as in TRL."""
    return turn["role"] == "assistant" and bool(turn["content"].strip()) and "tool_calls" not in turn


def content_as_row(record: Record, reading: Reading) -> Content | None:
    """That of a record with a prompt and an answer, even if a template or a `text` column makes a document of it."""
    if record.columns.keys().isdisjoint(_ASKING_COLUMNS) and not reading.prompt_field:
        return None
    with suppress(BadRow, EmptyRow, UserError):
        prompt = prompt_of(record, _NO_TEMPLATE, reading, Report())
        if prompt.answer or not record.columns.keys().isdisjoint(PREFERENCE_COLUMNS):
            return prompt.content
    return None


def require_answer(prompt: Prompt, has_own_reward: bool) -> None:
    if prompt.answer.strip():
        return
    columns = prompt.record.columns
    names = [*columns, *nested_names(columns)]
    fault = prompt.answer_fault or f"no answer as text in {names}: give --response_field"
    if not prompt.answer_fault and not columns.keys().isdisjoint(ANSWER_COLUMNS):
        fault = f"no answer as text in {names}: fill it in, or give --response_field"
    own_reward = ", or give a --reward of your own" if prompt.answer_fault else ", or a --reward of your own"
    raise BadRow(fault if has_own_reward else fault + own_reward)


def _answers_in(cells: Cells, name: str, prompt_name: str, prompt: Prompt) -> tuple[str, ...]:
    if not name:
        return ()
    value = cells.peek(name)
    if not isinstance(value, str) and as_turns(value):
        return (turns_in(cells, name)[-1]["content"],)
    if name == "answer" and _is_nested_in_csv(value, prompt.record):
        cells = Cells({**cells.columns, name: decoded(value)}, cells.report)
    return accepted_answers(cells, name, asked_text(prompt.messages), own_options(cells, prompt_name, name))


def _is_nested_in_csv(value: Any, record: Record) -> bool:
    """A CSV has no other way to hold a list of texts. Elsewhere, a text that spells one is the answer itself."""
    nested = decoded(value)
    if isinstance(nested, dict):
        nested = nested.get("aliases", nested.get("text"))
    is_texts = isinstance(nested, list) and bool(nested) and all(isinstance(item, str) for item in nested)
    return is_texts and content_suffix(Path(record.origin)) in CSV_SUFFIXES


def read_tools(given: str) -> list[Any]:
    """The functions that a model may call, from JSON or a file of it, in any form that training takes."""
    if not given:
        return []
    is_json = given.lstrip().startswith(("[", "{"))
    try:
        value = loads(given if is_json else read_text(Path(given)))
    except (ValueError, RecursionError) as error:
        raise UserError(f"--tools is not valid JSON ({first_line(error)}): fix it.") from None
    if isinstance(value, dict):
        value = value.get("tools") or value.get("functions") or value
    tools = tools_of(value)
    if not tools or not functions_of([tool.get("function", tool) if isinstance(tool, dict) else 0 for tool in tools]):
        raise UserError('--tools must be a JSON list of functions, each with a "name": fix it.')
    return tools
