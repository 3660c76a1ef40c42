"""A model's loss on text, tokens and responses, and its scores on probes."""

import math
from collections.abc import Sequence
from itertools import chain

import numpy as np

import core
from core import UserError
from evals.candidate import Advance, Candidate, Metrics
from evals.options import TaskOptions
from evals.probes import Probe, known_shares, probe_scores
from evals.scoring import Scored, log_probabilities
from loaders.encode.chat import TEXT_CHANGED, ChatFormat, Encoded, special_pattern, text_backend
from loaders.encode.encoders import encode_in_pieces
from loaders.encode.examples import Reading, fitted_ids
from loaders.encode.formats import with_format
from loaders.read.report import Report
from loaders.read.schema import Conversation, TokenIds
from loaders.read.spans import Span
from loaders.read.values import BadRow
from loaders.windows import Windows


def _loss_metrics(total: float, n_tokens: int, n_bytes: int) -> Metrics:
    loss = total / n_tokens
    metrics = {"loss": loss, "perplexity": math.exp(min(loss, 700))}
    if n_bytes:
        metrics["bits_per_byte"] = total / math.log(2) / n_bytes
    return metrics | {"tokens": n_tokens}


def text_metrics(texts: Sequence[str], reading: Reading, candidate: Candidate) -> Metrics:
    """Every token of a document is predicted once, in windows of `seq_len`; the first from BOS, or else from EOS."""
    tokenizer = candidate.tokenizer
    size = candidate.seq_len
    rows = []
    backend = text_backend(tokenizer, reading.allow_special)
    special = special_pattern(tokenizer)
    if not reading.allow_special and (n_spelling := sum(bool(special.search(text)) for text in texts)):
        core.warn(f"{n_spelling:,} texts spell special tokens, which stay text; --allow_special makes them ids.")
    for text in texts:
        with tokenizer.naming_unknown([text]):
            ids = np.fromiter(chain(tokenizer.encode_prompt("")[-1:], *encode_in_pieces(backend, text)), np.int32)
        rows += [Scored(ids[start : start + size + 1], size) for start in range(0, len(ids) - 1, size)]
    logs = np.concatenate([score.log_probs for score in candidate.score(rows)])
    return _loss_metrics(-float(logs.sum()), len(logs), sum(len(text.encode()) for text in texts))


def token_metrics(spans: Sequence[Span], made_with: core.Tokenizer | None, limit: int, candidate: Candidate) -> Metrics:
    """Scores the windows that `pretrain.py` cuts, a few at a time, as a file may hold billions of tokens."""
    model = candidate.loaded.model
    tokenizer = candidate.loaded.tokenizer or made_with
    if made_with and tokenizer and not tokenizer.fits(made_with):
        raise UserError(f"{spans[0].path} was not made with the tokenizer of {candidate.name}: give the text instead.")
    windows = Windows.for_tokenizer(spans, tokenizer, model.vocab_size, seq_len=candidate.seq_len)
    numbers = range(min(len(windows), limit or len(windows)))
    total = 0.0
    n_targets = 0
    n_bytes = 0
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
    encoded = list[Encoded]()
    report = Report()
    try:
        for example in examples:
            if isinstance(example, TokenIds):
                encoded.append(fitted_ids(example, candidate.tokenizer, candidate.seq_len))
            else:
                encoded += chat.encode(example, candidate.seq_len)
                report.name("unread keys of a turn", sorted(chat.unread_keys(example)))
                chat.count_unread_kwargs(example.template_kwargs, report)
    except BadRow as error:
        raise UserError(f"{candidate.name} cannot take the data ({error}): give other data.") from None
    report.warn(candidate.name)
    if n_cut := sum(bool(set(example.cuts) - {TEXT_CHANGED}) for example in encoded):
        core.warn(f"{n_cut:,} of {len(encoded):,} examples are cut to {candidate.seq_len} tokens.")
    if not any(any(example.is_target[1:]) for example in encoded):
        raise UserError(f"no response fits in {candidate.seq_len} tokens: raise --seq_len.")
    scores = candidate.score([Scored(example.ids, len(example.ids)) for example in encoded])
    logs = np.concatenate([s.log_probs[example.is_target[1:]] for s, example in zip(scores, encoded, strict=True)])
    return {"response_loss": -float(logs.mean()), "tokens": len(logs), "examples": len(examples)}


def probe_metrics(probes: Sequence[Probe], options: TaskOptions, candidate: Candidate) -> Metrics:
    def score(share: range, _advance: Advance) -> list[float]:
        return probe_scores(candidate.loaded.model, candidate.tokenizer, [probes[n] for n in share]).tolist()

    scores = np.array(candidate.for_each(len(probes), score))
    return known_shares(probes, scores, options.epsilon, options.cutoff_year) | {"probes": len(probes)}
