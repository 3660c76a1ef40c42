"""Scores completions: by exact match, or by the user's own function, which is called as TRL calls a reward function."""

import ast
import asyncio
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from core import UserError
from evals.exact_match import is_exact_match
from inference.scheduler import Completion
from loaders.prompts import Prompt
from runtime.console import first_line, some_names
from runtime.files import digest

Reward = Callable[[Sequence[Prompt], Sequence[Completion]], list[float]]  # given one prompt for each completion


def exact_match_reward(prompts: Sequence[Prompt], completions: Sequence[Completion]) -> list[float]:
    return [float(is_exact_match(c.text, prompt.answer)) for prompt, c in zip(prompts, completions, strict=True)]


class OwnReward:
    """Runs the user's Python file. `name` is its path, and after a colon the function, if that is not `reward`."""

    def __init__(self, name: str) -> None:
        path, _, function = name.rpartition(":") if ".py:" in name else (name, "", "reward")
        if not (path.endswith(".py") and Path(path).is_file()):
            raise UserError(f"--reward={name} is not a Python file: give one that defines reward(completions, ...).")
        self._name = f"{function} in {path}"
        self._path = Path(path).resolve()
        sys.path.append(str(self._path.parent))  # it may import its neighbours
        try:
            self.code = ast.unparse(ast.parse(Path(path).read_bytes(), path))  # without comments and layout
            spec: Any = importlib.util.spec_from_file_location(f"user_reward_{digest(self.code)}", path)
            sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)  # where multiprocessing looks
            with redirect_stdout(sys.stderr):
                spec.loader.exec_module(module)
            self._function = getattr(module, function, None)
        except (Exception, SystemExit) as error:
            raise self._failure(path, error) from None
        if not callable(self._function):
            raise UserError(f"{path} has no function {function!r}: add one, or name yours as {path}:NAME.")
        self._parameters = inspect.signature(self._function).parameters.values()
        self._columns: dict[str, None] = {}  # all that were seen: a few rows may lack one

    def check(self, prompts: Sequence[Prompt]) -> None:
        """That the data has what the function asks for."""
        self._arguments(prompts, [])

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[Completion]) -> list[float]:
        function: Any = self._function
        arguments = self._arguments(prompts, completions)
        try:
            with redirect_stdout(sys.stderr):  # stdout may be JSON
                returned = function(**arguments)
                returned = asyncio.run(returned) if inspect.iscoroutine(returned) else returned
                returned = list(returned) if isinstance(returned, Iterator) else returned  # a generator runs only now
        except (Exception, SystemExit) as error:  # code that the model wrote may call exit()
            raise self._failure(self._name, error) from None
        try:
            rewards = [float(reward) for reward in returned]
        except (TypeError, ValueError, OverflowError):
            rewards = [math.nan]
        if not all(map(math.isfinite, rewards)):
            raise UserError(f"{self._name} returned {returned!r:.80}: return a finite number for each completion.")
        if len(rewards) != len(completions):
            cause = f"{self._name} returned {len(rewards)} rewards for {len(completions)} completions"
            raise UserError(f"{cause}: return one for each.")
        return rewards

    def _arguments(self, prompts: Sequence[Prompt], completions: Sequence[Completion]) -> dict[str, Any]:
        """Prompts and completions are text if the data's prompts are, and else lists of turns."""
        self._columns |= dict.fromkeys(name for prompt in prompts for name in prompt.record.columns)
        offered: dict[str, Any] = {name: [p.record.columns.get(name) for p in prompts] for name in self._columns}
        offered |= {
            "prompts": [p.messages[-1]["content"] if p.is_text else p.shown for p in prompts],
            "completions": [
                c.text if p.is_text else [{"role": "assistant", "content": c.text}]
                for p, c in zip(prompts, completions, strict=False)
            ],
            "completion_ids": [c.ids for c in completions],
        }
        columns = some_names(offered, 20)
        offered |= {"trainer_state": None, "log_extra": lambda *_: None, "log_metric": lambda *_: None}
        arguments: dict[str, Any] = {}
        for parameter in self._parameters:
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments |= offered
            elif parameter.name.lower() in offered:  # columns are read in lower case
                arguments[parameter.name] = offered.pop(parameter.name.lower())
            elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
                raise UserError(f"{self._name} asks for {parameter.name!r}, but there are only {columns}: rename it.")
        return arguments

    def _failure(self, what: str, error: BaseException) -> UserError:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename).resolve() == self._path]
        place = f" at line {lines[-1]}" if lines else ""
        return UserError(f"{what} raised {type(error).__name__}{place} ({first_line(error)}): fix it.")
