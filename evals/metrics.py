"""Computes a model's metrics on each kind of task."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from tqdm.auto import tqdm

import core
from core import Settings, UserError
from evals.choices import Question
from evals.probes import Probe, known_shares, probe_scores
from evals.scoring import Scored, log_probabilities
from loaders.account import Account
from loaders.cells import BadRow
from loaders.chat import TEXT_CHANGED, ChatFormat, Encoded, special_pattern, text_backend
from loaders.encoders import encode_in_pieces
from loaders.examples import Reading, fitted_ids
from loaders.formats import with_format
from loaders.shapes import Conversation, TokenIds

Metrics = dict[str, float]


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


def _loss_metrics(total: float, n_tokens: int, n_bytes: int) -> Metrics:
    loss = total / n_tokens
    metrics = {"loss": loss, "perplexity": math.exp(min(loss, 700))}
    if n_bytes:
        metrics["bits_per_byte"] = total / math.log(2) / n_bytes
    return metrics | {"tokens": n_tokens}


def text_metrics(texts: Sequence[str], reading: Reading, candidate: Candidate) -> Metrics:
    """Every token of a document is predicted once, in windows of `seq_len`; the first from BOS, or else from EOS."""
    tokenizer, size, rows = candidate.tokenizer, candidate.seq_len, []
    backend, special = text_backend(tokenizer, reading.allow_special), special_pattern(tokenizer)
    if not reading.allow_special and (n_spelling := sum(bool(special.search(text)) for text in texts)):
        core.warn(f"{n_spelling:,} texts spell special tokens, which stay text; --allow_special makes them ids.")
    for text in texts:
        with tokenizer.naming_unknown([text]):
            ids = np.fromiter(chain(tokenizer.encode_prompt("")[-1:], *encode_in_pieces(backend, text)), np.int32)
        rows += [Scored(ids[start : start + size + 1], size) for start in range(0, len(ids) - 1, size)]
    logs = np.concatenate(candidate.score(rows))
    return _loss_metrics(-float(logs.sum()), len(logs), sum(len(text.encode()) for text in texts))


def token_metrics(
    spans: Sequence[core.Span], made_with: core.Tokenizer | None, limit: int, candidate: Candidate
) -> Metrics:
    """Scores the windows that `pretrain.py` cuts, a few at a time, as a file may hold billions of tokens."""
    model, tokenizer = candidate.loaded.model, candidate.loaded.tokenizer or made_with
    if made_with and tokenizer and not tokenizer.fits(made_with):
        raise UserError(f"{spans[0].path} was not made with the tokenizer of {candidate.name}: give the text instead.")
    windows = core.Windows.for_model(spans, model, tokenizer, seq_len=candidate.seq_len)
    numbers = range(min(len(windows), limit or len(windows)))
    total, n_targets, n_bytes = 0.0, 0, 0
    with candidate.progress(len(numbers)) as bar:
        for start in numbers[::64]:
            rows = [windows[number] for number in numbers[start : start + 64]]
            scored = [Scored(_ids_of(row), candidate.seq_len) for row in rows]
            for row, logs in zip(rows, log_probabilities(model, scored, bar.update), strict=True):
                is_target = row.targets != core.IGNORE
                total -= float(logs[is_target].sum())
                n_targets += int(is_target.sum())
                if tokenizer:
                    n_bytes += tokenizer.count_bytes(row.targets[is_target])
    if not n_targets:
        raise UserError(f"{spans[0].path} has no targets: it is too short, all padding, or its mask is all 0.")
    return _loss_metrics(total, n_targets, n_bytes)


def _ids_of(row: core.Row) -> np.ndarray:
    """The row's inputs followed by its last target: (T + 1,)."""
    ids = np.append(row.inputs, 0)
    ids[1:] = np.where(row.targets == core.IGNORE, ids[1:], row.targets)
    return ids


def response_metrics(examples: Sequence[Conversation | TokenIds], reading: Reading, candidate: Candidate) -> Metrics:
    """The loss on the ids and targets that `sft.py` would train on, in the model's own format."""
    form = "chat" if candidate.tokenizer.chat_template else "plain"
    chat = ChatFormat(with_format(candidate.tokenizer, form), reading.allow_special)
    encoded, account = list[Encoded](), Account()
    try:
        for example in examples:
            if isinstance(example, TokenIds):
                encoded.append(fitted_ids(example, candidate.tokenizer, candidate.seq_len))
            else:
                encoded += chat.encode(example, candidate.seq_len)
                account.name("unread keys of a turn", sorted(chat.unread_keys(example)))
    except BadRow as error:
        raise UserError(f"{candidate.name} cannot take the data ({error}): give other data.") from None
    account.warn(candidate.name)
    if n_cut := sum(bool(set(example.cuts) - {TEXT_CHANGED}) for example in encoded):
        core.warn(f"{n_cut:,} of {len(encoded):,} examples are cut to {candidate.seq_len} tokens.")
    if not any(any(example.is_target[1:]) for example in encoded):
        raise UserError(f"no response fits in {candidate.seq_len} tokens: raise --seq_len.")
    scores = candidate.score([Scored(example.ids, len(example.ids)) for example in encoded])
    logs = np.concatenate([row[example.is_target[1:]] for row, example in zip(scores, encoded, strict=True)])
    return {"response_loss": -float(logs.mean()), "tokens": len(logs), "examples": len(examples)}


def _continuation(context: str, choice: str, candidate: Candidate) -> Scored:
    """Tokenizes context and choice as one text, with a space between them unless either has one there."""
    needs_space = context and not context[-1].isspace() and not choice[0].isspace()
    text = f"{context} {choice}" if needs_space else context + choice
    before, whole = candidate.tokenizer.encode([context.rstrip(), text])
    n_given = core.shared_length(before, whole)
    start = candidate.tokenizer.start_ids if n_given else candidate.tokenizer.encode_prompt("")
    return Scored(start + whole, len(whole) - n_given)


def accuracy_metrics(questions: Sequence[Question], candidate: Candidate) -> Metrics:
    """`accuracy` picks the choice with the highest log-probability, and `accuracy_norm` the highest per character."""
    rows = [_continuation(q.context, choice, candidate) for q in questions for choice in q.choices]
    max_len = candidate.seq_len + 1
    if n_cut := sum(len(row.ids) > max_len for row in rows):
        core.warn(f"{n_cut:,} of {len(rows):,} choices, with their contexts, are cut to the last {max_len} tokens.")
    scores = iter(candidate.score([row._replace(ids=row.ids[-max_len:]) for row in rows]))
    right: dict[str, int] = {"accuracy": 0, "accuracy_norm": 0}
    for question in questions:
        totals = np.array([next(scores).sum() for _ in question.choices])
        right["accuracy"] += int(totals.argmax() == question.answer)
        right["accuracy_norm"] += int((totals / [len(c) for c in question.choices]).argmax() == question.answer)
    metrics: Metrics = {}
    for name, count in right.items():
        metrics[name] = share = count / len(questions)
        metrics[f"{name}_stderr"] = math.sqrt(share * (1 - share) / max(1, len(questions) - 1))
    return metrics | {"questions": len(questions)}


def probe_metrics(probes: Sequence[Probe], settings: Settings, candidate: Candidate) -> Metrics:
    scores = probe_scores(candidate.loaded.model, candidate.tokenizer, probes)
    return known_shares(probes, scores, settings) | {"probes": len(probes)}
