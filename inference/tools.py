"""Runs a model's calls of the user's functions, and keeps a sample's turns between them."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache
from typing import Any, NamedTuple

import core
from core import UserError
from inference.completion import Completion
from inference.tool_functions import Outcome, call, describe
from loaders.encode.chat import ChatFormat
from loaders.encode.tool_calls import Call, CallFormat
from loaders.prompts import Prompt
from loaders.read.turns import Message
from runtime.user_code import Reference
from runtime.worker import Worker

CALL_LIMIT_S = 60.0  # A model will sooner or later ask a calculator for 9**9**9.


def names_python(tools: str) -> bool:
    return Reference.of(tools).file.endswith(".py") and not tools.lstrip().startswith(("[", "{"))


class Toolbox:
    """The functions in a Python file."""

    def __init__(self, name: str, max_turns: int) -> None:
        self.reference = Reference.of(name)
        if not self.reference.is_python_file:
            raise UserError(f"--tools={name} is not a Python file: give one that defines the functions to call.")
        self.max_turns = max_turns
        self._worker = Worker("a tool")
        self.schemas: list[Any] = self._worker.result(self._worker.submit(describe, self.reference))
        self.fingerprint = f"{self.reference.code()} {max_turns}"
        self._formats: dict[ChatFormat, CallFormat] = {}  # The latest is kept.
        self._warn_once = cache(core.warn)
        self._has_failed = False

    def __str__(self) -> str:
        names = ", ".join(schema["function"]["name"] for schema in self.schemas)
        return f"{names} in {self.reference.file}, called in up to {self.max_turns} turns"

    def offered_in(self, prompt: Prompt) -> Prompt:
        if prompt.tools:
            self._warn_once(f"the data's own tools cannot be run, so those of {self.reference.file} replace them.")
        return prompt._replace(tools=self.schemas)

    def use_after(self, prompt: Prompt, chat: ChatFormat, system: str) -> "ToolUse":
        """`system` is the system prompt, if the prompt has none of its own."""
        if chat not in self._formats:
            self._formats = {chat: CallFormat(chat, self.schemas)}
        has_system = bool(system) or prompt.messages[0]["role"] == "system"
        return ToolUse(self, self._formats[chat], has_system, prompt.template_kwargs)

    def start(self, asked: Call) -> Future[Outcome]:
        if self._worker.has_ended:
            self._worker = Worker("a tool")
        return self._worker.submit(call, self.reference, asked.name, asked.arguments)

    def outcome_of(self, future: Future[Outcome]) -> Outcome:
        if not future.done():  # A thread cannot be stopped, so all calls that are running end with it.
            self._worker.kill()
            self._warn_once(f"a tool took over {CALL_LIMIT_S:g} s, so the calls that were running got an error.")
        elif error := future.exception():
            self._warn_once(f"the calls that were running got an error, since {error}")
        else:
            outcome = future.result()
            if outcome.has_failed and not self._has_failed:  # The fault may be the tool's, and not the model's.
                core.warn(f"a call has failed, and the model gets that as its result: {outcome.text[:300]}")
                self._has_failed = True
            return outcome
        return Outcome.of_error("The tool gave no result.")


class ToolUse(NamedTuple):
    """All that it takes to answer the calls that follow a prompt."""

    toolbox: Toolbox
    format: CallFormat
    has_system: bool
    template_kwargs: dict[str, Any] | None


class Episode:
    """A sample's turns so far. Its ids are those that were sampled, with the results' between them."""

    def __init__(self, use: ToolUse, max_new_tokens: int) -> None:
        self._use = use
        self._max_new_tokens = max_new_tokens  # Results count too, so that a row has room for all.
        self.ids: list[int] = []
        self.transcript = ""  # for a person to read
        self.running: list[Future[Outcome]] = []
        self._log_probs: list[float] = []
        self._results: list[range] = []
        self._turns: list[Message] = []
        self._n_failures = 0
        self._calls: list[Call] = []
        self._started_at = 0.0

    def end_turn(self, turn: Completion) -> Completion | None:
        """Returns the whole completion, or else starts the turn's calls."""
        self._turn = turn
        self._calls = []
        message: Message = {"role": "assistant", "content": turn.text}
        if turn.stop == "eos":
            text, self._calls = self._use.format.calls_in(turn.ids[:-1], turn.begins_in_thought)
            if readable := [each.as_in_a_turn() for each in self._calls if each.name]:
                message |= {"content": text, "tool_calls": readable}
        self._turns.append(message)
        if not self._calls:
            return self._ended(turn.stop)
        if len(self._results) == self._use.toolbox.max_turns:
            return self._ended("turns")
        self.running = [self._use.toolbox.start(each) for each in self._calls]
        self._started_at = time.monotonic()
        return None

    @property
    def is_waiting(self) -> bool:
        is_overdue = time.monotonic() > self._started_at + CALL_LIMIT_S
        return not (is_overdue or all(future.done() for future in self.running))

    def add_results(self) -> Completion | None:
        """Returns the whole completion if they leave no room for another turn."""
        use = self._use
        outcomes = [use.toolbox.outcome_of(future) for future in self.running]
        texts = [outcome.text for outcome in outcomes]
        ids = use.format.result_ids(self._calls, texts, use.has_system, use.template_kwargs)
        start = len(self.ids) + len(self._turn.ids)
        if start + len(ids) >= self._max_new_tokens:
            return self._ended("length")
        self.ids += self._turn.ids + ids
        self._log_probs += self._turn.log_probs + [0.0] * len(ids)
        self._results.append(range(start, len(self.ids)))
        self._turns += _result_turns(self._calls, texts)
        self._n_failures += sum(outcome.has_failed for outcome in outcomes)
        self.transcript += self._turn.text + "".join(f"\n<- {text}" for text in texts) + "\n"
        return None

    def _ended(self, stop: str) -> Completion:
        last = self._turn
        return last._replace(
            ids=self.ids + last.ids,
            log_probs=self._log_probs + last.log_probs,
            stop=stop,
            results=tuple(self._results),
            turns=tuple(self._turns),
            before=self.transcript,
            n_failures=self._n_failures,
        )


def _result_turns(calls: Sequence[Call], texts: Sequence[str]) -> list[Message]:
    return [{"role": "tool", "name": each.name, "content": text} for each, text in zip(calls, texts, strict=True)]
