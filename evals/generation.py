"""Tasks in which the model writes its answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

import core
from evals.candidate import Advance, Candidate, Metrics, mean_with_error
from evals.exact_match import final_answer, reference_answer
from evals.options import TaskOptions
from evals.rewards import Reward, Scores, answer_text, means, trainer_state
from inference.completion import Completion
from inference.engine import complete
from inference.scheduler import Decoding
from inference.tools import Toolbox, ToolUse
from loaders.encode.chat import ChatFormat, text_backend
from loaders.encode.formats import with_format
from loaders.prompts import Prompt
from loaders.read.report import Report


@dataclass(frozen=True)
class GenerationTask:
    prompts: Sequence[Prompt]
    shots: Sequence[Sequence[Prompt]]  # for each prompt
    reward: Reward
    toolbox: Toolbox | None
    options: TaskOptions
    is_templated: bool  # the source's own template has worded the prompts

    def __call__(self, candidate: Candidate) -> Metrics:
        """`accuracy` is the mean reward. For pass@k, a sample passes if its reward is 1 or more."""
        options = self.options
        wording = _Wording(self, candidate)
        prompt_ids = wording.encode_all()
        temperature = options.temperature
        if temperature is None:
            temperature = 0.0 if options.num_samples == 1 else 0.8
        decoding = Decoding(
            sampler=core.Sampler(temperature, top_k=0), max_new_tokens=options.max_new_tokens, seed=candidate.seed,
            num_samples=options.num_samples, stop=wording.stop, batch_size=candidate.batch_size,
        )  # fmt: skip

        def answer(share: range, advance: Advance) -> list[tuple[Completion, Scores]]:
            completions: list[Completion] = []
            model = candidate.loaded.model
            own_ids = (prompt_ids[number] for number in share)
            uses = (wording.tool_use(self.prompts[number]) for number in share)
            between_steps = partial(advance, 0)
            groups = complete(model, wording.tokenizer, own_ids, decoding, share.start, between_steps, None, uses)
            for samples in groups:
                completions += samples
                advance(1)
            asked = [self.prompts[number] for number in share for _ in range(options.num_samples)]
            scores = self.reward(asked, completions, trainer_state(), between_steps) if asked else []
            return list(zip(completions, scores, strict=True))

        results = candidate.for_each(len(self.prompts), answer)
        for index, (completion, scores) in enumerate(results):
            candidate.keep_answer(self._described(index // options.num_samples, completion, scores))
        return self._metrics([completion for completion, _ in results], [scores for _, scores in results])

    def _metrics(self, completions: Sequence[Completion], scores: Sequence[Scores]) -> Metrics:
        """An unscored sample is left out of the mean, and does not pass."""
        rewards = np.array([each.reward for each in scores]).reshape(-1, self.options.num_samples)
        is_unscored = np.isnan(rewards)
        if is_unscored.all():
            raise core.UserError("the reward gave None for every answer: let it score some, or give other data.")
        rewards = rewards[~is_unscored.all(1)]
        metrics = mean_with_error("accuracy", np.nanmean(rewards, 1))
        for k in values_of_k(self.options.num_samples):
            metrics |= mean_with_error(f"pass@{k}", [pass_at_k(len(row), int((row >= 1).sum()), k) for row in rewards])
        metrics |= {f"reward/{name}": value for name, value in means(each.parts for each in scores).items()}
        metrics |= {f"logged/{name}": value for name, value in means(each.logged for each in scores).items()}
        metrics |= {"questions": len(self.prompts), "cut_short": sum(each.is_cut for each in completions)}
        if is_unscored.any():
            metrics["unscored"] = int(is_unscored.sum())
        if self.toolbox:
            metrics["tool_calls"] = sum(each.n_calls for each in completions)
            metrics["tool_errors"] = sum(each.n_failures for each in completions)
        return metrics

    def _described(self, number: int, completion: Completion, scores: Scores) -> dict[str, object]:
        prompt = self.prompts[number]
        described: dict[str, object] = {"question": number, "prompt": prompt.shown}
        if completion.turns:
            described["turns"] = completion.turns
        described |= {"text": completion.text, "stop": completion.stop}
        if self.reward.has_exact_match:
            given = final_answer(answer_text(completion), prompt.accepted, is_cut=completion.is_cut)
            described |= {"answer": given, "expected": reference_answer(prompt.answer)}
        return described | {"score": None if math.isnan(scores.reward) else scores.reward}


def pass_at_k(n_samples: int, n_passed: int, k: int) -> float:
    """The chance that some of k samples pass, without bias (Chen et al., 2021)."""
    return 1 - math.comb(n_samples - n_passed, k) / math.comb(n_samples, k)


def values_of_k(n_samples: int) -> list[int]:
    return sorted({*(2**power for power in range(n_samples.bit_length())), n_samples}) if n_samples > 1 else []


class _Wording:
    """A chat model gets the shots as earlier turns. Any other gets one text, worded as lm-eval words GSM8K."""

    def __init__(self, task: GenerationTask, candidate: Candidate) -> None:
        self._task = task
        self._candidate = candidate
        options = task.options
        self.tokenizer = candidate.tokenizer
        self._is_chat = bool(candidate.tokenizer.chat_template) and not options.raw
        self._backend = text_backend(self.tokenizer, options.allow_special)
        if self._is_chat:
            self.tokenizer = with_format(self.tokenizer, "chat")
        self._chat = ChatFormat(self.tokenizer, options.allow_special)
        self._frame = "Question: {}\nAnswer:" if (options.shots or options.raw) and not task.is_templated else "{}"
        self.stop = list(options.stop)
        if not self._is_chat and self._frame != "{}":  # a base model would go on to ask itself
            self.stop.append("Question:")
        elif not self._is_chat and options.shots and not options.stop:
            self.stop.append("\n\n")

    def tool_use(self, prompt: Prompt) -> ToolUse | None:
        toolbox = self._task.toolbox
        return toolbox.use_after(prompt, self._chat, self._task.options.system) if toolbox else None

    def encode_all(self) -> list[list[int]]:
        """Shots that leave no room for the answer are dropped, the first ones first."""
        context = self._candidate.loaded.model.context
        room = context - min(self._task.options.max_new_tokens, context // 2)
        encoded = []
        n_with_fewer = 0
        report = Report()
        for prompt, shots in zip(self._task.prompts, self._task.shots, strict=True):
            n_dropped = 0
            while len(ids := self._encode(prompt, shots[n_dropped:])) > room and n_dropped < len(shots):
                n_dropped += 1
            encoded.append(ids)
            n_with_fewer += n_dropped > 0
            self._chat.count_unread_kwargs(prompt.template_kwargs, report)
        report.warn("prompts")
        if n_with_fewer:
            core.warn(f"{n_with_fewer:,} of {len(encoded):,} prompts get fewer shots, to fit in {room} tokens.")
        if n_cut := sum(len(ids) > context for ids in encoded):
            core.warn(f"{n_cut:,} of {len(encoded):,} prompts are cut to the last {context} tokens.")
        return encoded

    def _encode(self, prompt: Prompt, shots: Sequence[Prompt]) -> list[int]:
        system = self._task.options.system
        if not self._is_chat and all(each.text is not None for each in (*shots, prompt)):
            solved = (f"{self._frame.format(shot.text)} {shot.answer}" for shot in shots)
            text = "\n\n".join(filter(None, [system, *solved, self._frame.format(prompt.text)]))
            with self.tokenizer.naming_unknown([text]):
                return self.tokenizer.start_ids + self._backend.encode(text, add_special_tokens=False).ids
        messages = [turn for turn in prompt.messages[:1] if turn["role"] == "system"]
        own_turns = prompt.messages[len(messages) :]
        if system and not messages:
            messages.append({"role": "system", "content": system})
        for shot in shots:
            messages += [turn for turn in shot.messages if turn["role"] != "system"]
            messages.append({"role": "assistant", "content": shot.answer})
        return self._chat.prompt_ids(messages + own_turns, tools=prompt.tools, template_kwargs=prompt.template_kwargs)
