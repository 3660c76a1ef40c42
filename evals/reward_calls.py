"""Calls users' reward functions as TRL does. It runs in a `Worker`, and so must not import torch."""

import inspect
import math
from collections.abc import Awaitable, Iterator, Mapping, Set
from concurrent.futures import Future
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

from runtime.user_code import Mistake, Reference, blamed_on, name_of, named_functions, on_event_loop


class Function(NamedTuple):
    reference: Reference
    number: int  # in the list that the reference may name
    name: str

    def __str__(self) -> str:
        return f"{self.name} in {self.reference.file}"

    def loaded(self) -> Any:
        return _functions(self.reference)[self.number]


class Returned(NamedTuple):
    rewards: list[float | None]  # None leaves a completion to the other functions.
    logged: dict[str, float]  # the mean of what it gave `log_metric` under each name
    has_extras: bool = False  # whether it called `log_extra`


def _functions(reference: Reference) -> list[Any]:
    return named_functions(reference, reference.name or "reward")


def find_functions(reference: Reference, columns: list[str]) -> list[Function]:
    """Also checks that the data has what they ask for."""
    found = [Function(reference, n, name_of(function)) for n, function in enumerate(_functions(reference))]
    for function in found:
        _arguments(function, dict.fromkeys([*columns, "prompts", "completions", "completion_ids"]), {})
    return found


def call(function: Function, columns: dict[str, Any], state: SimpleNamespace) -> Returned | Future[Returned]:
    """Each column has an item for each completion."""
    logged: dict[str, list[float]] = {}
    extras = []
    services = {
        "trainer_state": state,
        "log_metric": lambda name, value: logged.setdefault(str(name), []).append(float(value)),
        "log_extra": lambda column, values: extras.append(column),
    }
    arguments = _arguments(function, columns, services)
    n_completions = len(columns["completions"])

    def checked(returned: Any) -> Returned:
        means = {name: fmean(values) for name, values in logged.items()}
        return Returned(_rewards_in(returned, function, n_completions), means, bool(extras))

    async def awaited(returned: Awaitable[Any]) -> Returned:
        with blamed_on(str(function), function.reference.path):
            rewards = await returned
        return checked(rewards)

    with blamed_on(str(function), function.reference.path):
        returned = function.loaded()(**arguments)
        if isinstance(returned, Iterator):  # A generator runs only now.
            returned = list(returned)
    return on_event_loop(awaited(returned)) if inspect.isawaitable(returned) else checked(returned)


def _arguments(function: Function, columns: dict[str, Any], services: dict[str, Any]) -> dict[str, Any]:
    offered = columns | dict.fromkeys(["trainer_state", "log_metric", "log_extra"]) | services
    arguments: dict[str, Any] = {}
    for parameter in inspect.signature(function.loaded()).parameters.values():
        name = parameter.name if parameter.name in offered else parameter.name.lower()
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments |= offered
        elif parameter.kind is parameter.VAR_POSITIONAL:
            continue
        elif name in offered:
            arguments[parameter.name] = offered[name]
        elif parameter.default is parameter.empty:
            listed = ", ".join(list(columns)[-24:])
            raise Mistake(f"{function} asks for {parameter.name!r}, but there are only {listed}: rename it.")
    return arguments


def _rewards_in(returned: Any, function: Function, n_completions: int) -> list[float | None]:
    try:
        rewards = [None if reward is None else float(reward) for reward in returned]
    except (TypeError, ValueError, OverflowError, RuntimeError):
        rewards = [math.nan]
    is_in_order = not isinstance(returned, Mapping | Set | str | bytes)
    if not (is_in_order and all(reward is None or math.isfinite(reward) for reward in rewards)):
        remedy = "return a list with a finite number for each completion, or None for one that it cannot score"
        raise Mistake(f"{function} returned {returned!r:.80}: {remedy}.")
    if len(rewards) != n_completions:
        cause = f"{function} returned {len(rewards)} rewards for {n_completions} completions"
        raise Mistake(f"{cause}: return one for each.")
    return rewards
