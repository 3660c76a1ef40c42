"""A run of reinforcement learning: it samples completions from its own weights, scores them, and packs them.

Every rank samples a share of the step's prompts. All then have all groups, and each trains on a share of the rows.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import core
from core import Settings
from evals.candidate import Advance
from evals.ranks import own_share, share_among_ranks
from evals.rewards import OwnReward, Reward, exact_match_reward
from inference.engine import Completion, Decoding, complete
from interop.logits import target_log_probs
from loaders.policy import Base
from loaders.questions import EncodedPrompt, Questions, fingerprint_of

_LEAST_VAL_PROMPTS = 32
_WATCHED_GROUPS = 64  # the latest, by which a run is judged to be learning nothing


class Group(NamedTuple):
    question: EncodedPrompt
    completions: list[Completion]
    rewards: list[float]

    @property
    def is_equal(self) -> bool:
        return min(self.rewards) == max(self.rewards)


def read_reward(name: str, questions: Questions) -> Reward:
    if not name:
        return exact_match_reward
    reward = OwnReward(name)
    reward.check([question.prompt for question in (*questions.trained, *questions.held_out)])
    return reward


class SamplingRun(core.Run):
    def __init__(self, base: Base, questions: Questions, reward: Reward, settings: Settings, **options: Any) -> None:
        super().__init__(base.policy(), base.tokenizer, questions, settings, **options)
        self.checkpointer.folder.identity["group_size"] = settings.group_size  # the position in the data counts in it
        self._log = self.metrics = self.checkpointer.metrics = _GroupLogger(self.config, self.timer)
        self._base, self._questions, self._reward = base, questions, reward
        self._reference = base.reference() if settings.beta else None
        self._decoding = Decoding(
            sampler=core.Sampler(settings.temperature, top_k=0), max_new_tokens=settings.max_new_tokens,
            num_samples=settings.group_size, seed=settings.seed,
        )  # fmt: skip

    def __enter__(self) -> "SamplingRun":
        super().__enter__()
        return self

    def sample_groups(self) -> list[Group]:
        """For the coming step. They follow from the weights, the seed and the position in the data."""
        if self.state.is_midway:  # the step is taken already
            return []
        rows, size = self.plan.rows_from(self.state.rows), self.settings.group_size
        numbers = range(math.ceil(rows.start / size), math.ceil(rows.stop / size))
        groups = self._sample([self._questions.at(number) for number in numbers], self._decoding, numbers.start)
        self._log.note(groups)
        return groups

    def validate(self) -> dict[str, float]:
        """Of greedy answers to the held-out prompts."""
        n_prompts = max(_LEAST_VAL_PROMPTS, self.config.eval_tokens // self.plan.seq_len)
        questions = self._questions.held_out[: n_prompts if self.config.eval_tokens else None]
        code = self._reward.code if isinstance(self._reward, OwnReward) else ""
        self.checkpointer.validation_sets.add(f"{fingerprint_of(questions)} {self._decoding.max_new_tokens} {code}")
        stats = _statistics(self._sample(questions, replace(self._decoding, sampler=core.Sampler(0), num_samples=1), 0))
        return {f"val_{name}": stats[name] for name in ("reward", "length", "cut")}

    def _sample(self, questions: Sequence[EncodedPrompt], decoding: Decoding, first_number: int) -> list[Group]:
        def answer(share: range, advance: Advance) -> list[tuple[list[Completion], list[float]]]:
            own, size = questions[share.start : share.stop], decoding.num_samples
            if not own:
                return []
            ids, first = [question.ids for question in own], first_number + share.start
            samples = list(complete(self.model, self._base.tokenizer, ids, decoding, first, lambda: advance(0)))
            prompts = [question.prompt for question in own for _ in range(size)]
            rewards = self._reward(prompts, [completion for group in samples for completion in group])
            return [(group, rewards[n * size : (n + 1) * size]) for n, group in enumerate(samples)]

        with self.evaluating():
            answers = share_among_ranks(self, len(questions), answer)
        return [Group(question, *scored) for question, scored in zip(questions, answers, strict=True)]

    def micro_batches(self, groups: Sequence[Group], advantages: Sequence[Tensor]) -> list[core.Batch]:
        """This rank's. `extras` has `advantages`, (N,); `count`, which the loss is averaged by; and under a KL term
        the `reference`'s log-probabilities, (N,)."""
        batches = pack_completions(groups, advantages, self.plan, keep_all=self._reference is not None)
        batches = [batch.pinned_for(self.device) for batch in batches]
        if (reference := self._reference) is None:
            return batches
        with self.evaluating():
            on_device = (reference.to_device(batch, self.device) for batch in batches)
            scores = [target_log_probs(reference, batch, self.settings.temperature) for batch in on_device]
        return [b._replace(extras=b.extras | {"reference": own}) for b, own in zip(batches, scores, strict=True)]

    def show_group(self, groups: Sequence[Group]) -> None:
        """Prints the best and the worst completion of the group in which they are the furthest apart."""
        if not groups:
            return
        group = max(groups, key=lambda group: np.ptp(group.rewards))
        ranked = sorted(zip(group.rewards, (completion.text for completion in group.completions), strict=True))
        answers = [f"-> reward {reward:g}: {text.strip()}" for reward, text in dict.fromkeys([ranked[-1], ranked[0]])]
        text = "\n".join([group.question.prompt.messages[-1]["content"], *answers])
        self.say(f"sample at step {self.step}:\n  | " + text.replace("\n", "\n  | "))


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


def _statistics(groups: Sequence[Group]) -> dict[str, float]:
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


class _GroupLogger(core.MetricsLogger):
    """Logs what was sampled within the step, so that a save has both or neither, and also if nothing was trained on."""

    def __init__(self, config: core.TrainConfig, timer: core.Timer) -> None:
        super().__init__(config, timer)
        self._groups: Sequence[Group] = []
        self._latest, self._warned = deque[Group](maxlen=_WATCHED_GROUPS), set[str]()

    def note(self, groups: Sequence[Group]) -> None:
        self._groups = groups
        self._latest.extend(groups)
        if len(self._latest) == _WATCHED_GROUPS:
            for advice in set(_advice_on(self._latest)) - self._warned:
                self.erase_bar()
                core.warn(advice)
                self._warned.add(advice)

    def log_step(self, stats: Mapping[str, float], lr: float, _: float, schedule: core.Schedule, is_due: bool) -> None:
        n_tokens = sum(len(completion.ids) for group in self._groups for completion in group.completions)
        speed = n_tokens / (self.timer.step_ended_at - self.timer.step_started_at)  # sampled, and then trained on
        super().log_step(stats, lr, speed, schedule, is_due)
        if self._groups and (is_due or self.state.step == 1):
            sampled = _statistics(self._groups)
            self.add({f"train/{name}": value for name, value in sampled.items()})
            self.say(f"step {self.state.step}  " + "  ".join(f"{name} {value:.3g}" for name, value in sampled.items()))


def _advice_on(groups: Sequence[Group]) -> Iterator[str]:
    stats = _statistics(groups)
    if stats["cut"] > 0.5:
        yield "most completions are cut short: unless the reward is to end that, raise --max_new_tokens in a new run."
    if stats["equal_groups"] > 0.97:  # a run that learns well may be at 0.85
        yield (
            "in nearly all groups every reward is the same, which teaches nothing. If the model always fails, run "
            "sft.py on solved examples first, or give a --reward with partial credit; if it always succeeds, give "
            "harder prompts; if its samples are all alike, raise --temperature."
        )
