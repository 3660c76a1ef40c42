"""Reads the tasks that are scored by their loss: documents, and the responses of pairs and chats."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from core import UserError
from evals.candidate import Candidate, Metrics
from evals.metrics import response_metrics, text_metrics
from loaders.encode.examples import Reading
from loaders.read.readers import Record
from loaders.read.report import Report
from loaders.read.schema import Cells, Example, recognise, text_of
from loaders.read.source import Source
from loaders.read.values import BadRow, EmptyRow

_LONGEST_DOCUMENT = 2**20  # characters of plain text; tokenizing more at once takes much memory
MAX_TASK_CHARS = 2**28  # a dataset is held in memory


def loss_task(
    source: Source, records: Iterable[Record], first: Record, limit: int | None, reading: Reading, report: Report
) -> tuple[str, Callable[[Candidate], Metrics]]:
    as_responses = _has_responses(first, reading.prompt_field, reading.response_field) and not source.template
    reading = replace(reading, conversations_only=as_responses)
    examples = _examples(_first(records, limit), source, reading, report)
    texts = [example for example in examples if isinstance(example, str)]
    conversations = [example for example in examples if not isinstance(example, str)]
    if bool(texts) == bool(conversations):  # both or neither
        held = "both documents and responses" if texts else "only empty rows"
        raise UserError(f"{source.path} holds {held}: give one kind of data at a time.")
    if texts:
        return "text", partial(text_metrics, texts, reading)
    return "responses", partial(response_metrics, conversations, reading)


def _has_responses(record: Record, prompt_field: str, response_field: str) -> bool:
    """Whether it is a pair or a chat. Alpaca's rows count as pairs, although they also have a `text` column."""
    with suppress(EmptyRow):
        try:
            recognise(Cells(record.columns), prompt_field, response_field, prefer_text=False)
        except BadRow:
            return False
    return True


def _first(records: Iterable[Record], limit: int | None) -> Iterator[Record]:
    """The first `limit` rows of a table, or lines of plain text."""
    for record in records:
        if limit and record.is_plain_text:
            lines = re.findall(".+\n?|\n", record.columns["text"])[:limit]
            record = record._replace(columns={"text": "".join(lines)})
            limit -= len(lines)
        elif limit:
            limit -= 1
        yield record
        if limit == 0:
            return


def _examples(records: Iterable[Record], source: Source, reading: Reading, report: Report) -> list[Example]:
    """A file of plain text is one document here: the pieces that were cut for training are joined again."""
    examples: list[Example] = []
    open_file = None
    n_chars = 0
    for record in records:
        try:
            example = reading.example(record, source, report)
        except (BadRow, EmptyRow) as error:
            reading.drop(record, error, report)
            continue
        n_chars += len(text_of(example))
        if n_chars > MAX_TASK_CHARS:
            raise UserError(f"{source.path} has over {MAX_TASK_CHARS:,} characters: score a part of it, with --limit.")
        if record.origin == open_file and len(examples[-1]) < _LONGEST_DOCUMENT:
            example = f"{examples.pop()}{example}"
        examples.append(example)
        open_file = record.origin if record.is_plain_text else None
    return examples
