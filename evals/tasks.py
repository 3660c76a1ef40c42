"""Reads an evaluation task and detects its kind: text, tokens, pairs and chats, multiple choice or probes."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import core
from core import Settings, UserError
from evals.choices import is_multiple_choice, read_questions
from evals.metrics import (
    Candidate,
    Metrics,
    accuracy_metrics,
    probe_metrics,
    response_metrics,
    text_metrics,
    token_metrics,
)
from evals.probes import Probe, is_probe, probes_of
from loaders.account import Account
from loaders.cells import BadRow, EmptyRow
from loaders.examples import Reading
from loaders.readers import Record
from loaders.shapes import Cells, Example, recognise, text_of
from loaders.source import Source

_LONGEST_DOCUMENT = 2**20  # characters of plain text; tokenizing more at once takes much memory
_MAX_CHARS = 2**28  # a dataset is held in memory


class Task(NamedTuple):
    name: str
    kind: str
    metrics: Callable[[Candidate], Metrics]


def read_task(source: Source, settings: Settings, cache: Path) -> Task:
    """Reads a whole source, so that bad data is reported before any model is loaded. The first row decides its kind."""
    source = _held_out_part(source)
    source.say_files("scored")
    fields, account = (settings.prompt_field, settings.response_field), Account()
    task = _task_of(
        source,
        source.records(cache, Reading(False, *fields).options(source, account), interleaved=False),
        settings,
        account,
    )
    account.warn(source.path)
    return task


def _task_of(source: Source, records: Iterator[Record], settings: Settings, account: Account) -> Task:
    first = next(records, None)
    if first is None:
        raise UserError(f"{source.path} is empty: check the data.")
    records, limit = chain([first], records), settings.limit or None
    if is_multiple_choice(first.columns) and not (source.template or settings.response_field):
        if not (questions := read_questions(records, source.keeps)[:limit]):
            raise UserError(f"no question in {source.path} passes `where`: correct it.")
        return Task(source.name, "choices", partial(accuracy_metrics, questions))
    if is_probe(first.columns):
        if source.where:
            raise UserError(f"`where` does not apply to probes: leave it out for {source.path}.")
        return probe_task(source.name, probes_of(islice(records, limit), source.path), settings)
    fields = settings.prompt_field, settings.response_field
    as_responses = _has_responses(first, *fields) and not source.template
    reading = Reading(as_responses, *fields, skip_bad_rows=settings.skip_bad_rows, allow_special=settings.allow_special)
    examples = _examples(_first(records, limit), source, reading, account)
    texts = [example for example in examples if isinstance(example, str)]
    conversations = [example for example in examples if not isinstance(example, str)]
    if bool(texts) == bool(conversations):  # both or neither
        held = "both documents and responses" if texts else "only empty rows"
        raise UserError(f"{source.path} holds {held}: give one kind of data at a time.")
    if texts:
        return Task(source.name, "text", partial(text_metrics, texts, reading))
    return Task(source.name, "responses", partial(response_metrics, conversations, reading))


def _held_out_part(source: Source) -> Source:
    """The split that the user named; else the validation or test split, if the dataset has splits."""
    if split := source.val_split or source.split:
        return replace(source, split=split, val_split="")
    if source.is_on_hub:
        return replace(source, split="validation")
    if not source.needs_datasets:
        return replace(source, split=_held_out_split(source.splits))
    splits = core.splits_of(core.list_files(source.path))
    if (split := _held_out_split(splits)) == "all":
        return source
    return replace(source, split=core.files_of_split(splits, split)[0].parent.name)


def _held_out_split(splits: Mapping[Path, str | None]) -> str:
    found = set(splits.values())
    return next((split for split in ("val", "test") if split in found and len(found) > 1), "all")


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


def _examples(records: Iterable[Record], source: Source, reading: Reading, account: Account) -> list[Example]:
    """A file of plain text is one document here: the pieces that were cut for training are joined again."""
    examples: list[Example] = []
    open_file, n_chars = None, 0
    for record in records:
        try:
            example = reading.example(record, source, account)
        except (BadRow, EmptyRow) as error:
            reading.drop(record, error, account)
            continue
        n_chars += len(text_of(example))
        if n_chars > _MAX_CHARS:
            raise UserError(f"{source.path} has over {_MAX_CHARS:,} characters: score a part of it, with --limit.")
        if record.origin == open_file and len(examples[-1]) < _LONGEST_DOCUMENT:
            example = f"{examples.pop()}{example}"
        examples.append(example)
        open_file = record.origin if record.is_plain_text else None
    return examples


def scored_token_files(source: Source, files: Sequence[Path]) -> list[Path]:
    splits = core.splits_of(files)
    split = source.val_split or source.split or _held_out_split(splits)
    if not (scored := core.files_of_split(splits, split)):
        raise UserError(f"{source.path} has no file named for the split {split!r}: check the name.")
    core.say_splits({"scored": scored}, [path for path in files if path not in scored])
    return scored


def token_task(source: Source, spans: Sequence[core.Span], made_with: core.Tokenizer | None, limit: int) -> Task:
    if not made_with:
        core.warn(f"no tokenizer lies beside {spans[0].path}: the metrics are valid only if these are the model's ids.")
    return Task(source.name, "tokens", partial(token_metrics, spans, made_with, limit))


def probe_task(name: str, probes: Sequence[Probe], settings: Settings) -> Task:
    return Task(name, "probes", partial(probe_metrics, probes, settings))
