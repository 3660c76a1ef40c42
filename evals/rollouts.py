"""A run of reinforcement learning: it samples completions from its own weights, and scores them.

Every rank samples a share of the step's prompts. All then have all groups, and each trains on a share of the rows.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

import core
from core import Settings
from evals.candidate import Advance
from evals.groups import Group, GroupLogger, group_statistics
from evals.packed_groups import pack_completions
from evals.ranks import share_among_ranks
from evals.rewards import OwnReward, Reward, exact_match_reward
from inference.engine import Completion, Decoding, complete
from interop.logits import target_log_probs
from loaders.policy import Base
from loaders.questions import EncodedPrompt, Questions, fingerprint_of

_LEAST_VAL_PROMPTS = 32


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
        self._log = self.metrics = self.checkpointer.metrics = GroupLogger(self.config, self.timer)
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
        stats = group_statistics(
            self._sample(questions, replace(self._decoding, sampler=core.Sampler(0), num_samples=1), 0)
        )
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
