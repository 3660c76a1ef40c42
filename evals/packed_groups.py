"""Packs a step's completions into micro-batches, with an advantage for each token."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import core
from evals.groups import Group
from evals.ranks import own_share


class _Sequence(NamedTuple):
    prompt: list[int]
    completion: list[int]
    advantage: float


def pack_completions(
    groups: Sequence[Group], advantages: Sequence[Tensor], plan: core.Plan, keep_all: bool
) -> list[core.Batch]:
    """A completion with no advantage has no gradient, so it is left out unless `keep_all`. Its tokens still count."""
    sequences = [
        _Sequence(group.question.ids, completion.ids, advantage)
        for group, own in zip(groups, advantages, strict=True)
        for completion, advantage in zip(group.completions, own.tolist(), strict=True)
    ]
    n_left_out = sum(len(s.completion) for s in sequences if not (s.advantage or keep_all))
    rows = list(_next_fit([s for s in sequences if s.advantage or keep_all], plan.seq_len))
    share, batches = own_share(len(rows)), []
    for start in share[:: plan.batch_size]:
        chosen = rows[start : min(start + plan.batch_size, share.stop)]
        by_token = torch.tensor([s.advantage for row in chosen for s in row for _ in s.completion])
        count = torch.tensor(len(by_token) + (n_left_out if start == 0 else 0))
        batch = core.Batch.of([_row_of(row, plan.seq_len) for row in chosen])
        batches.append(batch._replace(extras={"advantages": by_token, "count": count}))
    return batches


def _next_fit(sequences: Sequence[_Sequence], seq_len: int) -> Iterator[list[_Sequence]]:
    """In their order, so that those of one prompt meet in a micro-batch and share its computation."""
    row, n_tokens = list[_Sequence](), 0
    for sequence in sequences:
        length = len(sequence.prompt) + len(sequence.completion) - 1  # the last token is only a target
        if n_tokens + length > seq_len:
            yield row
            row, n_tokens = [], 0
        row.append(sequence)
        n_tokens += length
    if row:
        yield row


def _row_of(sequences: Sequence[_Sequence], seq_len: int) -> core.Row:
    inputs, targets, positions = np.zeros(seq_len, np.int64), np.full(seq_len, core.IGNORE), np.zeros(seq_len, np.int64)
    start = 0
    for prompt, completion, _ in sequences:
        stop = start + len(prompt) + len(completion) - 1
        inputs[start:stop], positions[start:stop] = (prompt + completion)[:-1], np.arange(stop - start)
        targets[stop - len(completion) : stop] = completion
        start = stop
    return core.Row(inputs, targets, positions)
