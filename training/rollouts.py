"""Reinforcement learning's rollouts: a run samples completions from its own weights, and scores them.

Every rank samples a share of the step's prompts. All then have all groups, and each trains on a share of the rows.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

import core
from core import Settings
from evals.candidate import Advance
from evals.rewards import OwnReward, Reward, exact_match_reward
from inference.decoders import cache_values_per_token
from inference.engine import MOST_ROWS_ON_A_GPU, SAMPLING_BYTES_PER_ID, Workspace, complete
from inference.frozen import frozen_bytes
from inference.scheduler import Completion, Decoding
from interop.logits import LOG_PROBS_WORKLOAD, target_log_probs
from runtime.devices import pick_dtype
from runtime.trainable import Workload, count_parameters
from training.base_model import Policy
from training.groups import Group, advice_on_groups, group_statistics, pack_completions
from training.planning import planned_device, planned_estimate, planned_ranks
from training.rl_prompts import EncodedPrompt, Prompts, fingerprint_of
from training.shared_work import share_among_ranks

_LEAST_VAL_PROMPTS = 32
_SAMPLING_COST = 2.5  # A token takes as long to sample as this many take to train on, as decoding waits for memory.
_WATCHED_GROUPS = 64  # By so many of the latest groups, a run is judged to be learning nothing.


def read_reward(name: str, questions: Prompts) -> Reward:
    if not name:
        return exact_match_reward
    reward = OwnReward(name)
    reward.check([question.prompt for question in (*questions.trained, *questions.held_out)])
    return reward


def sampling_workload(model: core.LanguageModel, settings: Settings) -> Workload:
    """A GPU with room to spare holds the sampler's memory throughout. Otherwise it is freed for each update."""
    device = planned_device(settings)
    dtype = pick_dtype(settings.dtype, device)
    passes = _SAMPLING_COST * settings.max_new_tokens / settings.seq_len + (1 / 3 if settings.beta else 0)
    workload = LOG_PROBS_WORKLOAD._replace(
        held_bytes=frozen_bytes(model, device, dtype) if settings.beta else 0,
        flops_per_token=passes * model.flops_per_token(settings.seq_len),
    )
    is_copied = dtype != torch.float32 and not settings.lora_rank
    copy_bytes = dtype.itemsize * count_parameters(model) if is_copied else 0
    cache_bytes = dtype.itemsize * cache_values_per_token(model) * settings.seq_len
    sampler_bytes = copy_bytes + _most_samples(settings) * (cache_bytes + SAMPLING_BYTES_PER_ID * model.vocab_size)
    estimate = planned_estimate(model, settings, workload)
    has_room = sampler_bytes < (estimate.free() - estimate.peak_at(settings.batch_size or 1)) / 2
    if device.type == "cuda" and has_room and not estimate.config.shard:  # Graphs cannot follow gathered weights.
        return workload._replace(held_bytes=workload.held_bytes + sampler_bytes)
    return workload._replace(sampling_bytes=sampler_bytes)


def _most_samples(settings: Settings) -> int:
    """The samples that a rank decodes at once. Validation takes the same slots, so there are never very few."""
    n_prompts = math.ceil(settings.prompts_per_step / planned_ranks(settings))
    return min(max(n_prompts * settings.group_size, _LEAST_VAL_PROMPTS), MOST_ROWS_ON_A_GPU)


class Rollouts:
    """Samples for a run that has started. All ranks make the same calls."""

    def __init__(self, run: core.Run, policy: Policy, prompts: Prompts, reward: Reward, workload: Workload) -> None:
        settings = run.settings
        self._run = run
        self._tokenizer = policy.tokenizer
        self._prompts = prompts
        self._reward = reward
        self._reference = policy.load_reference() if settings.beta else None
        self._workspace = None
        if not workload.sampling_bytes:  # The sampler's memory is held throughout.
            self._workspace = Workspace(run.model, _most_samples(settings), settings.seq_len)
        self._decoding = Decoding(
            sampler=core.Sampler(settings.temperature, top_k=0),
            max_new_tokens=settings.max_new_tokens,
            num_samples=settings.group_size,
            seed=settings.seed,
        )
        self._latest = deque[Group](maxlen=_WATCHED_GROUPS)
        self._warned = set[str]()

    def sample_groups(self) -> list[Group]:
        """The coming step's groups. They follow from the weights, the seed and the position in the data."""
        run = self._run
        if run.is_eval_pending:  # The step is taken already.
            return []
        rows = run.plan.rows_from(run.state.rows)
        size = self._decoding.num_samples
        numbers = range(math.ceil(rows.start / size), math.ceil(rows.stop / size))
        groups = self._sample([self._prompts.at(number) for number in numbers], self._decoding, numbers.start)
        n_tokens = sum(len(completion.ids) for group in groups for completion in group.completions)
        run.describe_step(n_tokens, group_statistics(groups) if groups else {})
        self._warn_if_stuck(groups)
        return groups

    def _warn_if_stuck(self, groups: Sequence[Group]) -> None:
        self._latest.extend(groups)
        if len(self._latest) == _WATCHED_GROUPS:
            for advice in set(advice_on_groups(self._latest)) - self._warned:
                core.warn(advice)
                self._warned.add(advice)

    def validate(self) -> dict[str, float]:
        """Scores greedy answers to the held-out prompts."""
        run = self._run
        prompts = self._prompts.held_out
        if run.config.eval_tokens:
            prompts = prompts[: max(_LEAST_VAL_PROMPTS, run.config.eval_tokens // run.plan.seq_len)]
        code = self._reward.code if isinstance(self._reward, OwnReward) else ""
        run.validated_on(f"{fingerprint_of(prompts)} {self._decoding.max_new_tokens} {code}")
        greedy = replace(self._decoding, sampler=core.Sampler(0), num_samples=1)
        stats = group_statistics(self._sample(prompts, greedy, 0))
        return {f"val_{name}": stats[name] for name in ("reward", "length", "cut")}

    def _sample(self, prompts: Sequence[EncodedPrompt], decoding: Decoding, first_number: int) -> list[Group]:
        size = decoding.num_samples

        def answer(share: range, advance: Advance) -> list[tuple[list[Completion], list[float]]]:
            own = prompts[share.start : share.stop]
            if not own:
                return []
            ids = [encoded.ids for encoded in own]
            first = first_number + share.start
            model = self._run.model
            samples = list(complete(model, self._tokenizer, ids, decoding, first, partial(advance, 0), self._workspace))
            asked = [encoded.prompt for encoded in own for _ in range(size)]
            rewards = self._reward(asked, [completion for group in samples for completion in group])
            return [(group, rewards[n * size : (n + 1) * size]) for n, group in enumerate(samples)]

        with self._run.evaluating():
            answers = share_among_ranks(self._run, len(prompts), answer)
        return [Group(prompt, *scored) for prompt, scored in zip(prompts, answers, strict=True)]

    def micro_batches(self, groups: Sequence[Group], advantages: Sequence[Tensor]) -> list[core.Batch]:
        """This rank's micro-batches.

        Their `extras` have `advantages`, (N,); `count`, which the loss is averaged by; and under a KL term the
        `reference`'s log-probabilities, (N,).
        """
        run = self._run
        reference = self._reference
        batches = pack_completions(groups, advantages, run.plan, keep_all=reference is not None)
        batches = [batch.pinned_for(run.device) for batch in batches]
        if reference is not None:
            with run.evaluating():
                for batch in batches:
                    on_device = reference.to_device(batch, run.device)
                    batch.extras["reference"] = target_log_probs(reference, on_device, run.settings.temperature)
        return batches

    def show_group(self, groups: Sequence[Group]) -> None:
        """Prints the best and the worst completion of the group in which they are the furthest apart."""
        if not groups:
            return
        group = max(groups, key=lambda group: np.ptp(group.rewards))
        ranked = sorted(zip(group.rewards, (completion.text for completion in group.completions), strict=True))
        answers = [f"-> reward {reward:g}: {text.strip()}" for reward, text in dict.fromkeys([ranked[-1], ranked[0]])]
        text = "\n".join([group.question.prompt.messages[-1]["content"], *answers])
        self._run.say(f"sample at step {self._run.step}:\n  | " + text.replace("\n", "\n  | "))
