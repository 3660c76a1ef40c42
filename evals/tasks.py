"""Reads an evaluation task and detects its kind: text, tokens, pairs and chats, multiple choice or probes."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from loaders.readers import Record
from loaders.shapes import BadRow, Conversation, EmptyRow, recognise
from loaders.sources import Source
from loaders.tokenizing import Reading, text_of

_LONGEST_DOCUMENT = 2**20  # characters of plain text; tokenizing more at once takes much memory
_MAX_CHARS = 2**28  # a dataset is held in memory


class Task(NamedTuple):
    name: str
    kind: str
    metrics: Callable[[Candidate], Metrics]


def read_task(source: Source, settings: Settings, cache: Path) -> Task:
    """Reads a whole source, so that bad data is reported before any model is loaded. The first row decides its kind."""
    source = _held_out_part(source)
    records = source.records(cache, interleaved=False)
    first = next(records, None)
    if first is None:
        raise UserError(f"{source.path} is empty: check the data.")
    records, limit = chain([first], records), settings.limit or None
    if is_multiple_choice(first.columns) and not (source.template or settings.response_field):
        if not (questions := list(islice(read_questions(records, source.keeps), limit))):
            raise UserError(f"no question in {source.path} passes `where`: correct it.")
        return Task(source.name, "choices", partial(accuracy_metrics, questions))
    if is_probe(first.columns):
        if source.where:
            raise UserError(f"`where` does not apply to probes: leave it out for {source.path}.")
        return probe_task(source.name, probes_of(islice(records, limit), source.path), settings)
    fields = settings.prompt_field, settings.response_field
    as_responses = _has_responses(first, *fields) and not source.template
    reading = Reading(as_responses, *fields, skip_bad_rows=settings.skip_bad_rows)
    examples = _examples(_first(records, limit), source, reading)
    texts = [example for example in examples if isinstance(example, str)]
    conversations = [example for example in examples if not isinstance(example, str)]
    if bool(texts) == bool(conversations):  # both or neither
        held = "both documents and responses" if texts else "only empty rows"
        raise UserError(f"{source.path} holds {held}: give one kind of data at a time.")
    if texts:
        return Task(source.name, "text", partial(text_metrics, texts))
    return Task(source.name, "responses", partial(response_metrics, conversations))


def _held_out_part(source: Source) -> Source:
    """The split that the user named; else the validation or test split, if the dataset has splits."""
    if source.split:
        return source
    if source.is_on_hub:
        return replace(source, split="validation")
    files = core.list_files(source.path)
    if not (split := _held_out_split(files, source.path)):
        return source
    folder = next(path.parent for path in files if core.split_of(path) == split)
    return replace(source, split=folder.name if source.needs_datasets else split)


def _held_out_split(files: Sequence[Path], name: str) -> str | None:
    if len(found := set(map(core.split_of, files)) - {None}) < 2:
        return None
    split = "val" if "val" in found else "test"
    core.say(f"evaluating on the {split} split of {name}")
    return split


def _has_responses(record: Record, prompt_field: str, response_field: str) -> bool:
    """Whether it is a pair or a chat. Alpaca's rows count as pairs, although they also have a `text` column."""
    with suppress(EmptyRow):
        try:
            recognise(record.columns, prompt_field, response_field, prefer_text=False)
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


def _examples(records: Iterable[Record], source: Source, reading: Reading) -> list[str | Conversation]:
    """A file of plain text is one document here: the pieces that were cut for training are joined again."""
    examples: list[str | Conversation] = []
    open_file, n_skipped, n_chars = None, 0, 0
    for record in records:
        try:
            example = reading.example(record, source)
        except (BadRow, EmptyRow) as error:
            if isinstance(error, BadRow) and not reading.skip_bad_rows:
                raise record.refusal(error) from None
            n_skipped += 1
            continue
        n_chars += len(text_of(example))
        if n_chars > _MAX_CHARS:
            raise UserError(f"{source.path} has over {_MAX_CHARS:,} characters: score a part of it, with --limit.")
        if record.origin == open_file and len(examples[-1]) < _LONGEST_DOCUMENT:
            example = f"{examples.pop()}{example}"
        examples.append(example)
        open_file = record.origin if record.is_plain_text else None
    if n_skipped:
        core.warn(f"{source.path}: {n_skipped:,} rows are empty, broken or filtered out, and are left out.")
    return examples


def token_task(source: Source, spans: Sequence[core.Span], made_with: core.Tokenizer | None, limit: int) -> Task:
    files = [span.path for span in spans]
    split = core.split_of(Path(source.split)) if source.split else _held_out_split(files, source.path)
    if source.split or split:
        spans = [span for span in spans if split and core.split_of(span.path) == split]
    if not spans:
        raise UserError(f"{source.path} has no file named for the split {source.split!r}: check the name.")
    if not made_with:
        core.warn(f"no tokenizer lies beside {files[0]}: the metrics are valid only if these are the model's ids.")
    return Task(source.name, "tokens", partial(token_metrics, spans, made_with, limit))


def probe_task(name: str, probes: Sequence[Probe], settings: Settings) -> Task:
    return Task(name, "probes", partial(probe_metrics, probes, settings))
