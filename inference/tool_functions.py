"""Describes and calls the functions that a model is offered. It runs in a `Worker`."""

import inspect
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

from runtime.user_code import Mistake, Reference, load, name_of, named_functions, on_event_loop

_MOST_CALLS = 512  # that run at once
_MOST_RESULT_CHARS = 2**20  # No context holds more.


class Outcome(NamedTuple):
    text: str
    has_failed: bool = False

    @classmethod
    def of_error(cls, message: str) -> "Outcome":
        """In TRL's words."""
        return cls(str({"error": message[:_MOST_RESULT_CHARS]}), has_failed=True)


@cache
def _functions(reference: Reference) -> dict[str, Callable[..., Any]]:
    """The one or the list that is named; else the file's list `tools`; else the public functions that it defines."""
    module = load(reference)
    if reference.name or isinstance(getattr(module, "tools", None), list | tuple):
        return {name_of(function): function for function in named_functions(reference, reference.name or "tools")}
    return {
        name: value
        for name, value in vars(module).items()
        if inspect.isfunction(inspect.unwrap(value) if callable(value) else None)
        and value.__module__ == module.__name__
        and not name.startswith("_")
    }


def describe(reference: Reference) -> list[dict[str, Any]]:
    functions = _functions(reference)
    if not functions:
        raise Mistake(f"{reference.file} defines no function to offer: add one, or list them in it as `tools`.")
    try:
        from transformers.utils import get_json_schema
    except ModuleNotFoundError as error:
        raise Mistake(f"--tools needs '{error.name}', which is missing: pip install transformers.") from None
    schemas = []
    for name, function in functions.items():
        try:
            schemas.append(get_json_schema(function))
        except Exception as error:  # It has several kinds of its own.
            remedy = "give it type hints, and a docstring with each argument under `Args:`, or begin its name with _"
            raise Mistake(f"{name} in {reference.file} cannot be described ({error}): {remedy}.") from None
        schemas[-1]["function"]["name"] = name
    return schemas


def call(reference: Reference, name: str, arguments: dict[str, Any]) -> Future[Outcome]:
    """Each call has a thread, so that a slow one holds up no other."""
    return _threads().submit(_outcome, _functions(reference), name, arguments)


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_CALLS)


def _outcome(functions: dict[str, Callable[..., Any]], name: str, arguments: dict[str, Any]) -> Outcome:
    if name not in functions:
        return Outcome.of_error(f"Tool {name} not found." if name else "The call cannot be read.")
    try:
        result = functions[name](**arguments)
        if inspect.iscoroutine(result):
            result = on_event_loop(result).result()
        return Outcome(str(result)[:_MOST_RESULT_CHARS])
    except BaseException as error:  # A call of exit() is a result too.
        return Outcome.of_error(str(error) or type(error).__name__)
