"""The completions of one prompt with their rewards, and what the log and the user are told of them."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import core
from inference.engine import Completion
from loaders.questions import EncodedPrompt

_WATCHED_GROUPS = 64  # the latest, by which a run is judged to be learning nothing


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


class GroupLogger(core.MetricsLogger):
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
            sampled = group_statistics(self._groups)
            self.add({f"train/{name}": value for name, value in sampled.items()})
            self.say(f"step {self.state.step}  " + "  ".join(f"{name} {value:.3g}" for name, value in sampled.items()))


def _advice_on(groups: Sequence[Group]) -> Iterator[str]:
    stats = group_statistics(groups)
    if stats["cut"] > 0.5:
        yield "most completions are cut short: unless the reward is to end that, raise --max_new_tokens in a new run."
    if stats["equal_groups"] > 0.97:  # a run that learns well may be at 0.85
        yield (
            "in nearly all groups every reward is the same, which teaches nothing. If the model always fails, run "
            "sft.py on solved examples first, or give a --reward with partial credit; if it always succeeds, give "
            "harder prompts; if its samples are all alike, raise --temperature."
        )
