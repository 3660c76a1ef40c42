"""What a model can be evaluated on: text, pairs and chats, multiple choice and probes, and the figures for each."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm.auto import tqdm

import core
from core import Settings, UserError
from loaders.chat import ChatFormat, with_format
from loaders.choices import Question, is_multiple_choice, read_questions
from loaders.probes import Probe, is_probe, known_rates, probe_scores, probes_of
from loaders.readers import Record
from loaders.scoring import Scored, log_probabilities
from loaders.shapes import BadRow, Conversation, EmptyRow, recognise
from loaders.sources import Source
from loaders.tokenizing import Reading, text_of

_LONGEST_DOCUMENT = 2**20  # characters of plain text; tokenizing more at once takes much memory
_MOST_CHARS = 2**28  # a dataset is held in memory
Figures = dict[str, float]


@dataclass(frozen=True)
class Candidate:
    """A model that is being evaluated."""

    name: str
    loaded: core.Pretrained
    seq_len: int

    @property
    def tokenizer(self) -> core.Tokenizer:
        return self.loaded.required_tokenizer(self.name)

    def progress(self, n_rows: int) -> tqdm:
        return tqdm(total=n_rows, desc=core.printable(self.name), unit=" rows", leave=False, disable=None)

    def score(self, rows: Sequence[Scored]) -> list[np.ndarray]:
        with self.progress(len(rows)) as bar:
            return log_probabilities(self.loaded.model, rows, bar.update)


class Exam(NamedTuple):
    name: str
    kind: str
    figures: Callable[[Candidate], Figures]


def read_exam(source: Source, settings: Settings, cache: Path) -> Exam:
    """Reads a whole source, so that a fault shows before any model is loaded. Its first row tells its kind."""
    source = _held_out_part(source)
    records = source.records(cache, interleaved=False)
    first = next(records, None)
    if first is None:
        raise UserError(f"{source.path} is empty: check the data.")
    records, limit = chain([first], records), settings.limit or None
    if is_multiple_choice(first.columns) and not (source.template or settings.response_field):
        return Exam(
            source.name, "choices", partial(_accuracy, list(islice(read_questions(records, source.keeps), limit)))
        )
    if is_probe(first.columns):
        if source.where:
            raise UserError(f"`where` does not apply to probes: leave it out for {source.path}.")
        return probe_exam(source.name, probes_of(islice(records, limit), source.path), settings)
    fields = settings.prompt_field, settings.response_field
    as_responses = _has_responses(first, *fields) and not source.template
    reading = Reading(as_responses, *fields, skip_bad_rows=settings.skip_bad_rows)
    examples = _examples(_first(records, limit), source, reading)
    texts = [example for example in examples if isinstance(example, str)]
    conversations = [example for example in examples if not isinstance(example, str)]
    if bool(texts) == bool(conversations):
        held = "both documents and responses" if texts else "only empty rows"
        raise UserError(f"{source.path} holds {held}: give one kind of data at a time.")
    if texts:
        return Exam(source.name, "text", partial(_text_loss, texts))
    return Exam(source.name, "responses", partial(_response_loss, conversations))


def _held_out_part(source: Source) -> Source:
    """Of a dataset that has splits, and unless one is named: validation, or else test."""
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
    """Alpaca's rows hold a text too, but are meant as pairs."""
    with suppress(EmptyRow):
        try:
            recognise(record.columns, prompt_field, response_field, prefer_text=False)
        except BadRow:
            return False
    return True


def _first(records: Iterable[Record], limit: int | None) -> Iterator[Record]:
    """So many rows of a table, or lines of plain text."""
    for record in records:
        if limit and record.is_plain_text:
            lines = re.findall(".+\n?|\n", record.columns["text"])[:limit]
            record, limit = record._replace(columns={"text": "".join(lines)}), limit - len(lines)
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
        if (n_chars := n_chars + len(text_of(example))) > _MOST_CHARS:
            raise UserError(f"{source.path} has over {_MOST_CHARS:,} characters: score a part of it, with --limit.")
        if record.origin == open_file and len(examples[-1]) < _LONGEST_DOCUMENT:
            example = f"{examples.pop()}{example}"
        examples.append(example)
        open_file = record.origin if record.is_plain_text else None
    if n_skipped:
        core.warn(f"{source.path}: {n_skipped:,} rows are empty, broken or filtered out, and are left out.")
    return examples


def _loss_figures(total: float, n_tokens: int, n_bytes: int) -> Figures:
    loss = total / n_tokens
    per_byte = {"bits_per_byte": total / math.log(2) / n_bytes} if n_bytes else {}
    return {"loss": loss, "perplexity": math.exp(min(loss, 700))} | per_byte | {"tokens": n_tokens}


def _text_loss(texts: Sequence[str], candidate: Candidate) -> Figures:
    """Every token of a document is predicted once, in windows of `seq_len`; the first from BOS, or else from EOS."""
    tokenizer, size, rows = candidate.tokenizer, candidate.seq_len, []
    for text in texts:
        ids = np.array(tokenizer.encode_prompt("")[-1:] + tokenizer.encode([text])[0], np.int32)
        rows += [Scored(ids[start : start + size + 1], size) for start in range(0, len(ids) - 1, size)]
    logs = np.concatenate(candidate.score(rows))
    return _loss_figures(-float(logs.sum()), len(logs), sum(len(text.encode()) for text in texts))


def token_exam(source: Source, spans: Sequence[core.Span], made_with: core.Tokenizer | None, limit: int) -> Exam:
    files = [span.path for span in spans]
    split = core.split_of(Path(source.split)) if source.split else _held_out_split(files, source.path)
    if source.split or split:
        spans = [span for span in spans if split and core.split_of(span.path) == split]
    if not spans:
        raise UserError(f"{source.path} has no file named for the split {source.split!r}: check the name.")
    if not made_with:
        core.warn(f"no tokenizer lies beside {files[0]}: the figures hold only for a model whose own made these ids.")
    return Exam(source.name, "tokens", partial(_token_loss, spans, made_with, limit))


def _token_loss(
    spans: Sequence[core.Span], made_with: core.Tokenizer | None, limit: int, candidate: Candidate
) -> Figures:
    """In the windows that `pretrain.py` cuts, a few at a time, as a file may hold billions of tokens."""
    model, tokenizer = candidate.loaded.model, candidate.loaded.tokenizer or made_with
    if made_with and tokenizer and made_with.vocabulary_digest != tokenizer.vocabulary_digest:
        raise UserError(f"{spans[0].path} was not made with the tokenizer of {candidate.name}: give the text instead.")
    windows = core.Windows.for_model(spans, model, tokenizer, seq_len=candidate.seq_len)
    numbers, total, n_targets, n_bytes = range(min(len(windows), limit or len(windows))), 0.0, 0, 0
    with candidate.progress(len(numbers)) as bar:
        for start in numbers[::64]:
            rows = [windows[number] for number in numbers[start : start + 64]]
            scored = [Scored(_ids_of(row), candidate.seq_len) for row in rows]
            for row, logs in zip(rows, log_probabilities(model, scored, bar.update), strict=True):
                is_target = row.targets != core.IGNORE
                total, n_targets = total - float(logs[is_target].sum()), n_targets + int(is_target.sum())
                n_bytes += tokenizer.count_bytes(row.targets[is_target]) if tokenizer else 0
    if not n_targets:
        raise UserError(f"{spans[0].path} has no targets: it is too short, all padding, or its mask is all 0.")
    return _loss_figures(total, n_targets, n_bytes)


def _ids_of(row: core.Row) -> np.ndarray:
    """Its inputs, and its last target, which is none of them."""
    ids = np.append(row.inputs, 0)
    ids[1:] = np.where(row.targets == core.IGNORE, ids[1:], row.targets)
    return ids


def _response_loss(conversations: Sequence[Conversation], candidate: Candidate) -> Figures:
    """On the ids and targets that `sft.py` would train on, in the model's own format."""
    form = "chat" if candidate.tokenizer.chat_template else "plain"
    chat = ChatFormat(with_format(candidate.tokenizer, form))
    try:
        encoded = [chat.encode(conversation, candidate.seq_len) for conversation in conversations]
    except BadRow as error:
        raise UserError(f"this model's chat template cannot take the data ({error}): give other data.") from None
    if n_cut := sum(bool(example.cuts) for example in encoded):
        core.warn(f"{n_cut:,} of {len(encoded):,} examples are cut to {candidate.seq_len} tokens.")
    if not any(any(example.is_target[1:]) for example in encoded):
        raise UserError(f"no response fits in {candidate.seq_len} tokens: raise --seq_len.")
    scores = candidate.score([Scored(example.ids, len(example.ids)) for example in encoded])
    logs = np.concatenate([row[example.is_target[1:]] for row, example in zip(scores, encoded, strict=True)])
    return {"response_loss": -float(logs.mean()), "tokens": len(logs), "examples": len(encoded)}


def _continuation(context: str, choice: str, candidate: Candidate) -> Scored:
    """The two are tokenized together, as running text is, with a space between them unless one brings its own."""
    joint = " " * bool(context and not context[-1].isspace() and not choice[0].isspace())
    before, whole = candidate.tokenizer.encode([context.rstrip(), context + joint + choice])
    n_given = core.shared_length(before, whole)
    start = candidate.tokenizer.start_ids if n_given else candidate.tokenizer.encode_prompt("")
    return Scored(start + whole, len(whole) - n_given)


def _accuracy(questions: Sequence[Question], candidate: Candidate) -> Figures:
    """The model's answer is the likeliest choice or, normalised, the likeliest for each of its characters."""
    rows, most = [_continuation(q.context, c, candidate) for q in questions for c in q.choices], candidate.seq_len + 1
    if n_cut := sum(len(row.ids) > most for row in rows):
        core.warn(f"{n_cut:,} of {len(rows):,} choices, with their contexts, are cut to the last {most} tokens.")
    scores = iter(candidate.score([row._replace(ids=row.ids[-most:]) for row in rows]))
    right: dict[str, int] = {"accuracy": 0, "accuracy_norm": 0}
    for question in questions:
        totals = np.array([next(scores).sum() for _ in question.choices])
        right["accuracy"] += int(totals.argmax() == question.answer)
        right["accuracy_norm"] += int((totals / [len(c) for c in question.choices]).argmax() == question.answer)
    figures: Figures = {}
    for name, count in right.items():
        figures[name] = share = count / len(questions)
        figures[f"{name}_stderr"] = math.sqrt(share * (1 - share) / max(1, len(questions) - 1))
    return figures | {"questions": len(questions)}


def probe_exam(name: str, probes: Sequence[Probe], settings: Settings) -> Exam:
    def figures(candidate: Candidate) -> Figures:
        scores = probe_scores(candidate.loaded.model, candidate.tokenizer, probes)
        return known_rates(probes, scores, settings) | {"probes": len(probes)}

    return Exam(name, "probes", figures)
