"""Tasks that are decided by the likelihood of given texts: multiple choice, and LAMBADA's last word."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import core
from evals.candidate import Candidate, Metrics, mean_with_error
from evals.scoring import Score, Scored
from evals.wordings import Question
from loaders.read.schema import KNOWN_COLUMNS
from loaders.read.values import EmptyRow, cell_text, column
from runtime.tokenizer import shared_length


class Passage(NamedTuple):
    context: str
    word: str


def is_passage(columns: Mapping[str, Any]) -> bool:
    return {"context", "continuation"} <= columns.keys() and KNOWN_COLUMNS.isdisjoint(columns)


def passage_of(columns: Mapping[str, Any]) -> Passage:
    """From `context` and `continuation`, or from the Hub's `text`."""
    if "text" in columns:
        context, _, word = cell_text(columns["text"], "text").rstrip().rpartition(" ")
    else:
        context, word = (cell_text(column(columns, name), name) for name in ("context", "continuation"))
    if not word.strip():
        raise EmptyRow("no last word")
    return Passage(context, word)


def _joined(context: str, rest: str) -> str:
    """With a space between them, unless either has one there."""
    needs_space = context and not context[-1].isspace() and not rest[:1].isspace()
    return f"{context} {rest}" if needs_space else context + rest


def _score_continuations(pairs: Sequence[tuple[str, str]], candidate: Candidate, noun: str) -> list[Score]:
    """Each context is tokenized with its continuation, as one text."""
    tokenizer = candidate.tokenizer
    rows = []
    max_len = candidate.seq_len + 1
    for context, rest in pairs:
        before, whole = tokenizer.encode([context.rstrip(), context + rest])
        n_given = shared_length(before, whole)
        start = tokenizer.start_ids if n_given else tokenizer.encode_prompt("")
        rows.append(Scored(start + whole, len(whole) - n_given))
    if n_cut := sum(len(row.ids) > max_len for row in rows):
        core.warn(f"{n_cut:,} of {len(rows):,} {noun}, with their contexts, are cut to the last {max_len} tokens.")
    return candidate.score([row._replace(ids=row.ids[-max_len:]) for row in rows])


def _alternatives(question: Question) -> list[tuple[str, str]]:
    """For each choice, what is given and what is scored. As in lm-eval, a space comes even before another."""
    if question.ending:
        return [(_joined(question.context, choice), f" {question.ending}") for choice in question.choices]
    return [(question.context, f" {choice}") for choice in question.choices]


def _shots_text(solved: Sequence[tuple[str, str]]) -> str:
    return "".join(f"{context}{rest}\n\n" for context, rest in solved)


def accuracy_metrics(
    questions: Sequence[Question], shots: Sequence[Sequence[Question]], candidate: Candidate
) -> Metrics:
    """`accuracy` picks the choice with the highest log-probability, and `accuracy_norm` the highest per character."""
    pairs = []
    for question, own_shots in zip(questions, shots, strict=True):
        lead = question.preamble + _shots_text([_alternatives(shot)[shot.answer] for shot in own_shots])
        pairs += [(lead + context, rest) for context, rest in _alternatives(question)]
    scores = iter(_score_continuations(pairs, candidate, "choices"))
    right = []
    right_by_length = []
    for number, question in enumerate(questions):
        totals = np.array([next(scores).log_probs.sum() for _ in question.choices])
        right.append(totals.argmax() == question.answer)
        lengths = [max(1, len(rest) - 1) for _, rest in _alternatives(question)]  # without that space
        right_by_length.append((totals / lengths).argmax() == question.answer)
        asked = {"question": number, "prompt": question.preamble + question.context, "choices": question.choices}
        given = {"log_probs": totals.tolist(), "answer": int(totals.argmax()), "expected": question.answer}
        candidate.keep_answer(asked | given | {"score": float(right[-1])})
    metrics = mean_with_error("accuracy", right) | mean_with_error("accuracy_norm", right_by_length)
    return metrics | {"questions": len(questions)}


def _with_space(passage: Passage) -> tuple[str, str]:
    return passage.context, _joined(*passage).removeprefix(passage.context)


def last_word_metrics(passages: Sequence[Passage], shots: Sequence[Sequence[Passage]], candidate: Candidate) -> Metrics:
    """A word is right if greedy decoding would write it: if each of its tokens is the likeliest."""
    pairs = []
    for passage, own_shots in zip(passages, shots, strict=True):
        lead = _shots_text([_with_space(shot) for shot in own_shots])
        context, word = _with_space(passage)
        pairs.append((lead + context, word))
    scores = _score_continuations(pairs, candidate, "words")
    totals = [float(score.log_probs.sum()) for score in scores]
    for number, (passage, score, total) in enumerate(zip(passages, scores, totals, strict=True)):
        asked = {"question": number, "prompt": passage.context, "expected": passage.word}
        candidate.keep_answer(asked | {"log_prob": total, "score": float(score.is_greedy)})
    metrics = mean_with_error("accuracy", [score.is_greedy for score in scores])
    return metrics | {
        "last_word_perplexity": math.exp(min(-sum(totals) / len(totals), 700)),
        "questions": len(passages),
    }
