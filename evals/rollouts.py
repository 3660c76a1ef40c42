"""A run of reinforcement learning: it samples completions from its own weights, and scores them.

Every rank samples a share of the step's prompts. All then have all groups, and each trains on a share of the rows.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import core
from core import Settings
from evals.candidate import Advance
from evals.groups import Group, GroupLogger, group_statistics
from evals.packed_groups import pack_completions
from evals.ranks import share_among_ranks
from evals.rewards import OwnReward, Reward, exact_match_reward
from inference.decoders import cache_values_per_token
from inference.engine import MOST_ROWS_ON_A_GPU, SAMPLING_BYTES_PER_ID, Completion, Decoding, Workspace, complete
from interop.frozen import frozen_bytes
from interop.logits import LOG_PROBS_WORKLOAD, target_log_probs
from loaders.policy import Base
from loaders.questions import EncodedPrompt, Questions, fingerprint_of

_LEAST_VAL_PROMPTS = 32
_SAMPLING_COST = 2.5  # A token takes as long to sample as this many take to train on, as decoding waits for memory.


def read_reward(name: str, questions: Questions) -> Reward:
    if not name:
        return exact_match_reward
    reward = OwnReward(name)
    reward.check([question.prompt for question in (*questions.trained, *questions.held_out)])
    return reward


def sampling_workload(model: core.LanguageModel, settings: Settings) -> core.Workload:
    """A GPU with room to spare holds the sampler's memory throughout. Otherwise it is freed for each update."""
    config, device = core.planned_config(settings), core.planned_device(settings)
    dtype = getattr(torch, config.dtype)
    passes = _SAMPLING_COST * settings.max_new_tokens / settings.seq_len + (1 / 3 if settings.beta else 0)
    workload = LOG_PROBS_WORKLOAD._replace(
        held_bytes=frozen_bytes(model, device, dtype) if settings.beta else 0,
        flops_per_token=passes * model.flops_per_token(settings.seq_len),
    )
    is_copied = dtype != torch.float32 and not settings.lora_rank
    copy_bytes = dtype.itemsize * core.count_parameters(model) if is_copied else 0
    cache_bytes = dtype.itemsize * cache_values_per_token(model) * settings.seq_len
    sampler_bytes = copy_bytes + _most_samples(settings) * (cache_bytes + SAMPLING_BYTES_PER_ID * model.vocab_size)

    estimate = core.Estimate(model, config, device, workload)
    available = estimate.available
    if isinstance(device, torch.device) and device.type == "cuda":
        available = min(available, core.bytes_free(device))
    has_room = sampler_bytes < (available - estimate.peak_at(config.batch_size or 1)) / 2
    if device.type == "cuda" and has_room and not config.shard:  # Gathered weights move, and graphs cannot follow.
        return workload._replace(held_bytes=workload.held_bytes + sampler_bytes)
    return workload._replace(sampling_bytes=sampler_bytes)


def _most_samples(settings: Settings) -> int:
    """Those that a rank decodes at once. Validation takes the same slots, so there are never very few."""
    n_prompts = math.ceil(settings.prompts_per_step / core.planned_ranks(settings))
    return min(max(n_prompts * settings.group_size, _LEAST_VAL_PROMPTS), MOST_ROWS_ON_A_GPU)


class SamplingRun(core.Run):
    def __init__(self, base: Base, questions: Questions, reward: Reward, settings: Settings, **options: Any) -> None:
        policy = base.policy()
        workload = sampling_workload(policy, settings)
        super().__init__(policy, base.tokenizer, questions, settings, workload=workload, **options)
        is_kept = not workload.sampling_bytes
        self._workspace = Workspace(policy, _most_samples(settings), settings.seq_len) if is_kept else None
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
            tokenizer, between_steps = self._base.tokenizer, partial(advance, 0)
            samples = list(complete(self.model, tokenizer, ids, decoding, first, between_steps, self._workspace))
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
