"""A prompt's completions with their rewards: their statistics, and the micro-batches that they are packed into."""

import math
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import core
from inference.completion import Completion
from runtime.plan import Plan
from training.rl_prompts import EncodedPrompt
from training.shared_work import own_share


class Group(NamedTuple):
    question: EncodedPrompt
    completions: list[Completion]
    rewards: list[float]  # NaN for a completion that is unscored

    @property
    def scored(self) -> list[float]:
        return [reward for reward in self.rewards if not math.isnan(reward)]

    @property
    def is_equal(self) -> bool:
        return len(set(self.scored)) < 2


def group_statistics(groups: Sequence[Group]) -> dict[str, float]:
    """Those that have nothing to average are left out."""
    completions = [completion for group in groups for completion in group.completions]
    log_probs = [list(compress(completion.log_probs, completion.is_sampled)) for completion in completions]
    with_tools = [completion for completion in completions if completion.turns]
    values: dict[str, Any] = {
        "reward": [reward for group in groups for reward in group.scored],
        "reward_std": [np.std(group.scored) for group in groups if group.scored],
        "length": [len(each) for each in log_probs],
        "entropy": [-log_prob for each in log_probs for log_prob in each],  # an estimate
        "cut": [completion.is_cut for completion in completions],
        "equal_groups": [group.is_equal for group in groups if group.scored],
        "tool_calls": [completion.n_calls for completion in with_tools],
        "tool_errors": [completion.n_failures for completion in with_tools],
    }
    return {name: float(np.mean(each)) for name, each in values.items() if each}


def best_and_worst(groups: Sequence[Group]) -> str:
    """The prompt and those two completions, of the group in which they are the furthest apart."""
    group = max(groups, key=lambda group: np.ptp(group.scored) if group.scored else -1)
    texts = [(completion.before + completion.text).strip() for completion in group.completions]
    answers = [f"-> {texts[0]}"]
    if ranked := sorted(pair for pair in zip(group.rewards, texts, strict=True) if not math.isnan(pair[0])):
        answers = [f"-> reward {reward:g}: {text}" for reward, text in dict.fromkeys([ranked[-1], ranked[0]])]
    return "\n".join([group.question.prompt.messages[-1]["content"], *answers])


def advice_on_groups(groups: Sequence[Group], has_teacher: bool) -> Iterator[str]:
    completions = [completion for group in groups for completion in group.completions]
    too_long = [completion for completion in completions if completion.stop == "length"]
    if len(too_long) > len(completions) / 2:
        remedy = "unless the reward is to end that, raise --max_new_tokens in a new run"
        if all(completion.begins_in_thought or "<think>" in completion.text for completion in too_long):
            remedy += """, or turn thinking off: for Qwen3, by --template_kwargs='{"enable_thinking": false}'"""
        yield f"most completions are cut short: {remedy}."
    if np.mean([group.is_equal for group in groups]) > 0.97 and not has_teacher:  # A good run may be at 0.85.
        yield (
            "in nearly all groups every reward is the same, which teaches nothing. If the model always fails, run "
            "sft.py on solved examples first, or give a --reward with partial credit; if it always succeeds, give "
            "harder prompts; if its samples are all alike, raise --temperature."
        )


class _Sequence(NamedTuple):
    prompt: list[int]
    completion: list[int]
    is_target: list[bool]  # for each id of the completion; a tool's result is none
    advantage: float


def pack_completions(
    groups: Sequence[Group], advantages: Sequence[Tensor], plan: Plan, keep_all: bool
) -> list[core.Batch]:
    """A completion with no advantage has no gradient, so it is left out unless `keep_all`. Its tokens still count."""
    sequences = [
        _Sequence(group.question.ids, completion.ids, completion.is_sampled, advantage)
        for group, own in zip(groups, advantages, strict=True)
        for completion, advantage in zip(group.completions, own.tolist(), strict=True)
    ]
    n_left_out = sum(sum(s.is_target) for s in sequences if not (s.advantage or keep_all))
    rows = list(_next_fit([s for s in sequences if s.advantage or keep_all], plan.seq_len))
    share = own_share(len(rows))
    batches = []
    for start in share[:: plan.batch_size]:
        chosen = rows[start : min(start + plan.batch_size, share.stop)]
        by_token = torch.tensor([s.advantage for row in chosen for s in row for _ in range(sum(s.is_target))])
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
    for prompt, completion, is_target, _ in sequences:
        stop = start + len(prompt) + len(completion) - 1
        inputs[start:stop] = (prompt + completion)[:-1]
        positions[start:stop] = np.arange(stop - start)
        targets[stop - len(completion) : stop] = np.where(is_target, completion, core.IGNORE)
        start = stop
    return core.Row(inputs, targets, positions)
