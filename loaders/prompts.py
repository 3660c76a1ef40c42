"""Reads prompts to generate from: the lines of a text file, or the rows of any other source."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from json import loads
from pathlib import Path
from typing import Any, NamedTuple

from loaders.encode.examples import Reading
from loaders.read.readers import Record
from loaders.read.report import Report
from loaders.read.schema import (
    CHAT_COLUMNS,
    PREFERENCE_COLUMNS,
    PROMPT_COLUMNS,
    Cells,
    messages_or_text,
    turns_in,
    turns_of_tree,
    user_turns,
    with_system_and_tools,
)
from loaders.read.source import Source
from loaders.read.text_files import read_text
from loaders.read.turns import Message, as_turns, functions_of, tools_of
from loaders.read.values import BadRow, EmptyRow, cell_text, fill_template, is_blank, template_columns
from loaders.select.sketches import Content
from runtime.console import UserError, first_line

_PROMPT_COLUMNS = (*PROMPT_COLUMNS, "text")
_ASKING_COLUMNS = frozenset([*PROMPT_COLUMNS, *CHAT_COLUMNS])
_NO_TEMPLATE = Source("")
_ANSWER_COLUMNS = ("answer", "response", "completion", "output", "solution", "target", "ground_truth")


class Prompt(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    is_text: bool  # the data gave it as text, and not as turns
    answer: str  # the data's own, which the model is not shown; empty if there is none
    record: Record
    template_kwargs: dict[str, Any] | None = None  # the row's own variables for the chat template
    other_answers: tuple[str, ...] = ()  # that are as right as `answer`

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
        raise BadRow(f"no known column for the prompt, only {list(record.columns)}: give --prompt_field")
    elif name in CHAT_COLUMNS:
        asked = turns_in(cells, name)
    else:
        asked = messages_or_text(cells, name, is_surely_chat=name != "text")

    answer, answer_name = _answer_in(cells, reading.response_field)
    if isinstance(asked, list):
        messages = asked
        is_begun = name in PROMPT_COLUMNS and len(asked) > 1 and _can_be_continued(asked[-1])
        while messages and messages[-1]["role"] == "assistant" and not is_begun:
            answer = answer or messages[-1]["content"]
            messages = messages[:-1]
        if len(messages) < len(asked):
            report.count("end with the assistant's turn, which the model writes anew")
    elif source.template:
        messages = [{"role": "user", "content": asked}]
    else:
        messages = user_turns(cells, asked, taken=(name, answer_name)) if asked.strip() else []
    if not messages:
        raise EmptyRow("empty prompt")
    conversation = with_system_and_tools(messages, cells)
    cells.name_unread()
    is_text = isinstance(asked, str)
    return Prompt(conversation.messages, conversation.tools, is_text, answer, record, conversation.template_kwargs)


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
    if not prompt.answer.strip():
        remedy = "give --response_field" + ("" if has_own_reward else ", or a --reward of your own")
        raise BadRow(f"no answer as text in {list(prompt.record.columns)}: {remedy}")


def _answer_in(cells: Cells, response_field: str) -> tuple[str, str]:
    """The answer, and its column. One that is no text is left for a reward function to read."""
    untaken = (name for name in _ANSWER_COLUMNS if name not in cells.taken)
    name = response_field.strip().lower() or cells.first_filled(*untaken)
    if not name or is_blank(value := cells.take(name)):
        return "", name
    if isinstance(value, str | int | float):
        return cell_text(value, name), name
    return (turns_in(cells, name)[-1]["content"] if as_turns(value) else ""), name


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
