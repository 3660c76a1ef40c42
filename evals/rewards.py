"""Scores completions: by exact match, by users' functions as TRL calls them, or by a weighted sum of several."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from json import loads
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

import core
from core import UserError
from evals.exact_match import is_exact_match, reference_answer
from evals.reward_calls import Function, Returned, call, find_functions
from inference.completion import Completion
from loaders.prompts import Prompt
from runtime.user_code import Reference
from runtime.worker import Worker

EXACT_MATCH = "exact_match"
_MOST_WORDS = 8  # in an answer that a model could be expected to match
_EXACT_MATCH_VERSION = "2"  # A resumed run scores best.pt again if the rule has changed.


class Scores(NamedTuple):
    """Of one completion."""

    reward: float  # NaN if every function returned None
    parts: dict[str, float]  # each function's own reward, if there are several
    logged: dict[str, float]  # what the functions gave `log_metric`, in the call that scored it


UNSCORED = Scores(math.nan, {}, {})


def trainer_state(step: int = 1, max_steps: int = 1, epoch: float = 1.0) -> SimpleNamespace:
    """What reward functions read of transformers' TrainerState. By default, training is over."""
    is_first = core.rank() == 0
    return SimpleNamespace(global_step=step, max_steps=max_steps, epoch=epoch, is_world_process_zero=is_first)


class Reward:
    def __init__(self, names: str, weights: str, prompts: Sequence[Prompt]) -> None:
        """Takes the settings `reward` and `reward_weights`, and checks the functions against the prompts' columns."""
        self._columns = list(dict.fromkeys(name for prompt in prompts for name in prompt.record.by_own_names))
        listed = listed_rewards(names)
        self._worker = Worker(f"--reward={names}") if set(listed) - {EXACT_MATCH} else None
        self._functions: list[Function | None] = []  # None is exact match.
        codes = []
        for text in listed:
            if self._worker is None or text == EXACT_MATCH:
                self._functions.append(None)
                codes.append(_EXACT_MATCH_VERSION)
                continue
            reference = Reference.of(text)
            if not reference.is_python_file:
                raise UserError(f"--reward={text} is not a Python file: give one with reward(completions, ...).")
            self._functions += self._worker.result(self._worker.submit(find_functions, reference, self._columns))
            codes.append(reference.code())
        columns = _numbered([function.name if function else EXACT_MATCH for function in self._functions])
        self._weights = dict(zip(columns, _read_weights(weights, columns), strict=True))
        self.fingerprint = "".join(codes) + (repr(self._weights) if weights else "")
        self._warn_once = cache(core.warn)
        if self.has_exact_match:
            _warn_of_prose(prompts)

    @property
    def has_exact_match(self) -> bool:
        return None in self._functions

    @property
    def has_own_functions(self) -> bool:
        return self._worker is not None

    def __str__(self) -> str:
        names = [str(function or "exact match with the answer") for function in self._functions]
        terms = zip(self._weights.values(), names, strict=True)
        return " + ".join(name if weight == 1 else f"{weight:g} x {name}" for weight, name in terms)

    def __call__(
        self,
        prompts: Sequence[Prompt],
        completions: Sequence[Completion],
        state: SimpleNamespace,
        while_waiting: Callable[[], object] = lambda: None,
    ) -> list[Scores]:
        """Takes one prompt for each completion."""
        results = self._results(prompts, completions, state, while_waiting)
        logged = {name: value for result in results for name, value in result.logged.items()}
        scores = []
        for rewards in zip(*(result.rewards for result in results), strict=True):
            parts = {name: reward for name, reward in zip(self._weights, rewards, strict=True) if reward is not None}
            total = sum(self._weights[name] * reward for name, reward in parts.items()) if parts else math.nan
            scores.append(Scores(total, parts if len(results) > 1 else {}, logged))
        if any(math.isnan(each.reward) for each in scores):
            self._warn_once("some completions got only None as a reward: they are left out, and counted as unscored.")
        if any(result.has_extras for result in results):
            self._warn_once("what the reward gives log_extra is not kept: for numbers, call log_metric.")
        return scores

    def _results(
        self,
        prompts: Sequence[Prompt],
        completions: Sequence[Completion],
        state: SimpleNamespace,
        while_waiting: Callable[[], object],
    ) -> list[Returned]:
        """All functions are called before any is waited for, so that asynchronous ones run together."""
        worker = self._worker
        if worker is None:
            return [_exact_matches(prompts, completions) for _ in self._functions]
        columns = self._columns_of(prompts, completions)
        futures = [function and worker.submit(call, function, columns, state) for function in self._functions]
        return [worker.result(f, while_waiting) if f else _exact_matches(prompts, completions) for f in futures]

    def _columns_of(self, prompts: Sequence[Prompt], completions: Sequence[Completion]) -> dict[str, Any]:
        """Prompts and completions are text if the data's prompts are and no tools are run. Else they are turns."""
        rows = [prompt.record.by_own_names for prompt in prompts]
        columns = {name: [row.get(name) for row in rows] for name in self._columns}
        columns |= {"prompts": [], "completions": [], "completion_ids": [each.ids for each in completions]}
        for prompt, completion in zip(prompts, completions, strict=True):
            if prompt.is_text and not completion.turns:
                columns["prompts"].append(prompt.messages[-1]["content"])
                columns["completions"].append(completion.text)
            else:
                columns["prompts"].append(prompt.shown)
                columns["completions"].append(completion.history)
        return columns


def listed_rewards(names: str) -> list[str]:
    """They have commas between them, or are a JSON list."""
    if Reference.of(names).is_python_file:  # Any comma is part of its path.
        return [names]
    try:
        return [str(name) for name in loads(names)] if re.match(r'\s*\[\s*"', names) else _split(names)
    except ValueError:
        raise UserError(f"--reward={names} is not valid JSON: write the names with commas between them.") from None


def _split(text: str) -> list[str]:
    return [piece.strip() for piece in text.split(",") if piece.strip()] or [EXACT_MATCH]


def _numbered(names: list[str]) -> list[str]:
    """Each becomes the name of a column."""
    return [name if names.count(name) == 1 else f"{name}_{n}" for n, name in enumerate(names, 1)]


def _read_weights(given: str, names: list[str]) -> list[float]:
    if not given:
        return [1.0] * len(names)
    try:
        weights = [float(piece) for piece in given.strip(" []()").split(",") if piece.strip()]
    except ValueError:
        weights = []
    if len(weights) != len(names) or not all(map(math.isfinite, weights)):
        raise UserError(f"--reward_weights={given} must give a number for each of {', '.join(names)}, with commas.")
    return weights


def _warn_of_prose(prompts: Sequence[Prompt]) -> None:
    """No model will repeat a worked answer word for word."""
    looked_at = prompts[:: len(prompts) // 200 + 1]
    n_long = sum(len(re.findall(r"[^\W\d]{2,}", reference_answer(each.answer))) > _MOST_WORDS for each in looked_at)
    if n_long > len(looked_at) / 2:
        core.warn(
            "most of the data's answers are long and mark no final answer, so only their whole text is right: "
            "end each with `#### ANSWER`, or give another --response_field or a --reward."
        )


def answer_text(completion: Completion) -> str:
    """The text in which the answer is looked for. A thought that the prompt has opened is still a thought."""
    return "<think>" + completion.text if completion.begins_in_thought else completion.text


def _exact_matches(prompts: Sequence[Prompt], completions: Sequence[Completion]) -> Returned:
    pairs = zip(prompts, completions, strict=True)
    return Returned([float(is_exact_match(answer_text(c), p.accepted, is_cut=c.is_cut)) for p, c in pairs], {})


def means(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Under each name, of the rows that have it."""
    values: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            values.setdefault(name, []).append(value)
    return {name: fmean(each) for name, each in values.items()}
