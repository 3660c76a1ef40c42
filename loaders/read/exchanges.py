"""Tells where a prompt ends and its response begins, in data that repeats the prompt or leaves it implied."""

import re
from typing import Any

from loaders.read.report import Report
from loaders.read.turns import Message, messages_of, role_of
from runtime.tokenizer import shared_length


def is_answer_to(turns: list[dict[str, Any]], prompt: list[Message] | str) -> bool:
    """Whether these are one response, or a conversation about this prompt."""
    if len(turns) == 1:
        return role_of(turns[0]) == "assistant"
    return any(prompt in turn.values() for turn in turns)


def count_repeated(prompt: list[Message], response: list[Message]) -> int:
    """How many of the prompt's last turns the response begins with."""
    counts = range(min(len(prompt), len(response) - 1), 0, -1)
    return next((n for n in counts if count_shared(prompt[-n:], response) == n), 0)


def count_shared(one: list[Message], other: list[Message]) -> int:
    return shared_length(*([(m["role"], m["content"], m.get("tool_calls")) for m in side] for side in (one, other)))


def implied_prompt(chosen: str, rejected: str) -> tuple[list[Message] | str, str]:
    """The prompt that two texts begin with, and the rest of the first."""
    shared = chosen[: shared_length(chosen, rejected)]
    if re.match(r"\s*Human: ", shared) and "\n\nAssistant:" in shared:  # as in Anthropic's hh-rlhf
        asked = shared.rpartition("\n\nAssistant:")[0]
        _, *pieces = re.split(r"(?:^\s*|\n\n)(Human|Assistant): ?", asked)
        turns = [{"from": who, "value": text} for who, text in zip(pieces[::2], pieces[1::2], strict=True)]
        return messages_of(turns, Report()), chosen[len(asked) :].removeprefix("\n\nAssistant:").lstrip(" ")
    words = shared[: max(shared.rfind(" "), shared.rfind("\n") + 1, 0)] or shared.strip()
    return words, chosen[len(words) :]
