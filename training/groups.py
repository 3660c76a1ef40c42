"""A prompt's completions with their rewards: their statistics, and the micro-batches that they are packed into."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import core
from inference.scheduler import Completion
from runtime.plan import Plan
from training.rl_prompts import EncodedPrompt
from training.shared_work import own_share


class Group(NamedTuple):
    question: EncodedPrompt
    completions: list[Completion]
    rewards: list[float]

    @property
    def is_equal(self) -> bool:
        return min(self.rewards) == max(self.rewards)


def group_statistics(groups: Sequence[Group]) -> dict[str, float]:
    completions = [completion for group in groups for completion in group.completions]
    values: dict[str, Any] = {
        "reward": [reward for group in groups for reward in group.rewards],
        "reward_std": [np.std(group.rewards) for group in groups],
        "length": [len(completion.ids) for completion in completions],
        "entropy": [-log_prob for completion in completions for log_prob in completion.log_probs],  # an estimate
        "cut": [completion.stop == "length" for completion in completions],
        "equal_groups": [group.is_equal for group in groups],
    }
    return {name: float(np.mean(each)) for name, each in values.items()}


def advice_on_groups(groups: Sequence[Group]) -> Iterator[str]:
    stats = group_statistics(groups)
    if stats["cut"] > 0.5:
        yield "most completions are cut short: unless the reward is to end that, raise --max_new_tokens in a new run."
    if stats["equal_groups"] > 0.97:  # a run that learns well may be at 0.85
        yield (
            "in nearly all groups every reward is the same, which teaches nothing. If the model always fails, run "
            "sft.py on solved examples first, or give a --reward with partial credit; if it always succeeds, give "
            "harder prompts; if its samples are all alike, raise --temperature."
        )


class _Sequence(NamedTuple):
    prompt: list[int]
    completion: list[int]
    advantage: float


def pack_completions(
    groups: Sequence[Group], advantages: Sequence[Tensor], plan: Plan, keep_all: bool
) -> list[core.Batch]:
    """A completion with no advantage has no gradient, so it is left out unless `keep_all`. Its tokens still count."""
    sequences = [
        _Sequence(group.question.ids, completion.ids, advantage)
        for group, own in zip(groups, advantages, strict=True)
        for completion, advantage in zip(group.completions, own.tolist(), strict=True)
    ]
    n_left_out = sum(len(s.completion) for s in sequences if not (s.advantage or keep_all))
    rows = list(_next_fit([s for s in sequences if s.advantage or keep_all], plan.seq_len))
    share = own_share(len(rows))
    batches = []
    for start in share[:: plan.batch_size]:
        chosen = rows[start : min(start + plan.batch_size, share.stop)]
        by_token = torch.tensor([s.advantage for row in chosen for s in row for _ in s.completion])
        count = torch.tensor(len(by_token) + (n_left_out if start == 0 else 0))
        batch = core.Batch.of([_row_of(row, plan.seq_len) for row in chosen])
        batches.append(batch._replace(extras={"advantages": by_token, "count": count}))
    return batches


def _next_fit(sequences: Sequence[_Sequence], seq_len: int) -> Iterator[list[_Sequence]]:
    """In their order, so that those of one prompt meet in a micro-batch and share its computation."""
    row = list[_Sequence]()
    n_tokens = 0
    for sequence in sequences:
        length = len(sequence.prompt) + len(sequence.completion) - 1  # the last token is only a target
        if n_tokens + length > seq_len:
            yield row
            row = []
            n_tokens = 0
        row.append(sequence)
        n_tokens += length
    if row:
        yield row


def _row_of(sequences: Sequence[_Sequence], seq_len: int) -> core.Row:
    inputs = np.zeros(seq_len, np.int64)
    targets = np.full(seq_len, core.IGNORE)
    positions = np.zeros(seq_len, np.int64)
    start = 0
    for prompt, completion, _ in sequences:
        stop = start + len(prompt) + len(completion) - 1
        inputs[start:stop] = (prompt + completion)[:-1]
        positions[start:stop] = np.arange(stop - start)
        targets[stop - len(completion) : stop] = completion
        start = stop
    return core.Row(inputs, targets, positions)
