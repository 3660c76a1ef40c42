"""Lays a conversation out as text under a chat template, so that nothing is lost, and each target follows the very
prompt that sampling would give it.

Templates drop parts and rewrite earlier turns, each in its own way. To see how, we render a skeleton: a conversation of
the same shape, with a marker for each part. What the template has no place for is written into the text. A response
that it rewrites once later turns follow gets a row of its own.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, chain, product
from typing import Any, NamedTuple

from loaders.encode.fallbacks import (
    CALL_FALLBACKS,
    PLACEHOLDER,
    SHIELD,
    has_thought,
    is_indented,
    results_in_user_turns,
    shielded,
    system_in_user_turn,
    thought_in_text,
    thoughts_in_text,
    thoughts_out_of_text,
    thoughts_under,
    tools_in_system,
)
from loaders.encode.templates import OTHER_TEMPLATE
from loaders.read.turns import NO_TARGET, THOUGHT, THOUGHT_KEYS, Message
from loaders.read.values import BadRow
from runtime.tokenizer import shared_length

_Tools = list[Any] | None
_Fallback = Callable[[list[Message]], list[Message]]
_MARKER = "zq7x"  # ASCII, so that it passes through `tojson` as it is
_TOOL_NAME = "abcdefghi"  # of a skeleton's tool and call. Mistral's template wants ids of nine characters.
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
_TOOLS = [
    {"type": "function", "function": {"name": _TOOL_NAME, "description": f"{_MARKER}tools", "parameters": _PARAMETERS}}
]


class RowText(NamedTuple):
    text: str
    turns: list[int]  # those that are targets in this row
    starts: list[int]  # where each of them begins
    ends: list[int]  # where each ends, if the template has no stop token to tell by; else only the text's end


class _Turn(NamedTuple):
    """All that a skeleton keeps of a turn."""

    role: str
    is_target: bool = False
    has_text: bool = True
    is_indented: bool = False
    thought: str = ""  # "key", "inline" or none
    n_calls: int = 0
    keys: tuple[str, ...] = ()

    @classmethod
    def of(cls, message: Message) -> "_Turn":
        content = message["content"]
        is_response = message["role"] == "assistant"
        is_target = is_response and NO_TARGET not in message
        thought = "key" if THOUGHT in message else "inline" if is_response and "</think>" in content else ""
        keys = tuple(key for key in ("name", "tool_call_id") if key in message)
        keeps_indentation = is_target and is_indented(content)
        return cls(
            message["role"],
            is_target,
            bool(content),
            keeps_indentation,
            thought,
            len(message.get("tool_calls", ())),
            keys,
        )

    def markers(self, number: int) -> dict[str, str]:
        """By the part that each stands for."""
        found = {f"call {n}": f"{_MARKER}{number}c{n}z" for n in range(self.n_calls)}
        if self.has_text:
            found["text"] = "    " * self.is_indented + f"{_MARKER}{number}z"
        if self.thought:
            found["thought"] = f"{_MARKER}{number}tz"
        return found

    def skeleton(self, number: int) -> Message:
        markers = self.markers(number)
        message: Message = {
            "role": self.role,
            "content": markers.get("text", ""),
            **dict.fromkeys(self.keys, _TOOL_NAME),
        }
        if self.thought:
            message[THOUGHT] = markers["thought"]
        if self.n_calls:
            functions = ({"name": _TOOL_NAME, "arguments": {"a": markers[f"call {n}"]}} for n in range(self.n_calls))
            message["tool_calls"] = [{"id": _TOOL_NAME, "type": "function", "function": f} for f in functions]
        return thought_in_text(message) if self.thought == "inline" else message


class _Form(NamedTuple):
    """A skeleton's row with its markers taken out. Most conversations come out as this with their texts filled in."""

    frames: list[str]  # before each turn's text, and after the last
    leads: dict[int, int]  # by how many characters each target begins before its text

    def fill(self, text: str, messages: list[Message]) -> RowText | None:
        """The row, if the template has laid it out so. That spares rendering a prompt for each response."""
        for said in ([m["content"] for m in messages], [m["content"].strip() for m in messages]):
            pieces = [*chain.from_iterable(zip(self.frames, said, strict=False)), self.frames[-1]]
            if "".join(pieces) == text:
                ends = list(accumulate(map(len, pieces)))
                return RowText(text, list(self.leads), [ends[2 * t] - n for t, n in self.leads.items()], [len(text)])
        return None


class _Rendering(NamedTuple):
    fallbacks: tuple[_Fallback, ...]
    rows: list[dict[int, int]]  # where each target starts, for each row of the skeleton
    form: _Form | None


class Layout:
    def __init__(self, render: Callable[..., str], stop_tokens: Sequence[str]) -> None:
        self._template = render
        self._stop = re.compile("|".join(map(re.escape, stop_tokens)) or "(?!)")  # (?!) never matches
        self._rendering_for = lru_cache(4096)(self._rendering)
        user = {"role": "user", "content": "a"}
        reply = {"role": "assistant", "content": "b"}
        self._takes_system = _MARKER in self._try([{"role": "system", "content": _MARKER}, user], None, prompting=True)
        self._takes_tools = _MARKER in self._try([user], _TOOLS, prompting=True)
        self._thought_key = next((k for k in THOUGHT_KEYS if _MARKER in self._try([user, reply | {k: _MARKER}])), "")
        inline = thought_in_text(reply | {THOUGHT: _MARKER})
        self._strips_thought = _MARKER not in self._try([user, inline])
        shown = self._try([user, shielded(inline, self._strips_thought)]).replace(SHIELD, "")
        self._doubles_thought = shown.count("</think>") > 1
        self._has_stop = bool(self._stop.search(self._try([user, reply | {"content": _MARKER}]).rpartition(_MARKER)[2]))

    def prompt(self, messages: list[Message], tools: _Tools = None) -> str:
        """The text before the next response."""
        as_context = [_Turn.of(message | {NO_TARGET: True}) for message in messages]
        rendering = self._rendering_for((*as_context, _Turn("assistant", is_target=True)), bool(tools))
        return self._render(messages, tools, rendering.fallbacks, prompting=True)

    def rows(self, messages: list[Message], tools: _Tools) -> list[RowText]:
        """Most often one. Each target is in exactly one, and the last row has the last target."""
        rendering = self._rendering_for(tuple(map(_Turn.of, messages)), bool(tools))
        if rendering.form and (
            row := rendering.form.fill(self._render(messages, tools, [*rendering.fallbacks, self._shield]), messages)
        ):
            return [row]
        rows = []
        waiting = list(map(list, rendering.rows))
        while waiting:
            *earlier, last = waiting.pop()
            text, start = self._ending_with(messages[: last + 1], tools, rendering.fallbacks)
            starts = {
                turn: self._start_in(text, messages[: last + 1], tools, rendering.fallbacks, turn) for turn in earlier
            }
            if strays := [turn for turn, place in starts.items() if place is None]:  # for what they say
                waiting.append(strays)
            kept = {turn: place for turn, place in starts.items() if place is not None} | {last: start}
            before_last = [] if self._has_stop else list(kept)[:-1]
            ends = [len(self._render(messages[: turn + 1], tools, rendering.fallbacks)) for turn in before_last]
            rows.append(RowText(text, list(kept), list(kept.values()), [*ends, len(text)]))
        return sorted(rows, key=lambda row: row.turns[-1])

    def _try(self, messages: list[Message], tools: _Tools = None, prompting: bool = False) -> str:
        with suppress(BadRow):
            return self._template(messages=messages, tools=tools, add_generation_prompt=prompting)
        return ""

    def _render(
        self, messages: list[Message], tools: _Tools, fallbacks: Sequence[_Fallback], prompting: bool = False
    ) -> str:
        for fallback in fallbacks:
            messages = fallback(messages)
        if tools and not self._takes_tools:
            messages = tools_in_system(messages, tools)
            tools = None
        if not self._takes_system:
            messages = system_in_user_turn(messages)
        text = self._template(messages=messages, tools=tools, add_generation_prompt=prompting)
        return text.replace(SHIELD, "")

    def _rendering(self, shape: tuple[_Turn, ...], has_tools: bool) -> _Rendering:
        """Takes the first fallbacks under which every part of the skeleton survives."""
        errors = []
        for fallbacks in self._fallbacks_to_try(shape):
            try:
                rows = self._share_rows(shape, _TOOLS if has_tools else None, fallbacks)
                is_simple = len(rows) == 1 and self._has_stop and not has_tools
                return _Rendering(fallbacks, rows, self._form(shape, rows[0], fallbacks) if is_simple else None)
            except BadRow as error:
                errors.append(error)
        raise BadRow(f"{errors[-1]}: {OTHER_TEMPLATE}")

    def _form(self, shape: Sequence[_Turn], starts: dict[int, int], fallbacks: Sequence[_Fallback]) -> _Form | None:
        if any(turn.thought or turn.n_calls or turn.is_indented or not turn.has_text for turn in shape):
            return None
        text, _ = self._ending_with([turn.skeleton(number) for number, turn in enumerate(shape)], None, fallbacks)
        markers = list(re.finditer(rf"{_MARKER}(\d+)z", text))
        if [int(marker[1]) for marker in markers] != list(range(len(shape))):
            return None
        leads = {turn: markers[turn].start() - start for turn, start in starts.items()}
        return _Form(re.split(rf"{_MARKER}\d+z", text), leads)

    def _fallbacks_to_try(self, shape: Sequence[_Turn]) -> Iterator[tuple[_Fallback, ...]]:
        thoughts: list[_Fallback | None] = [None]
        if any(turn.thought for turn in shape):
            thoughts = [thoughts_under(self._thought_key)] if self._thought_key else []
            thoughts.append(thoughts_in_text)
        inline = thoughts_out_of_text if self._thought_key and self._doubles_thought else None
        calls = [None, *CALL_FALLBACKS] if any(turn.n_calls for turn in shape) else [None]
        results = [None, results_in_user_turns] if any(turn.role == "tool" for turn in shape) else [None]
        return (tuple(filter(None, fallbacks)) for fallbacks in product([inline], thoughts, calls, results))

    def _share_rows(
        self, shape: Sequence[_Turn], tools: _Tools, fallbacks: Sequence[_Fallback]
    ) -> list[dict[int, int]]:
        messages = [turn.skeleton(number) for number, turn in enumerate(shape)]
        markers = [turn.markers(number) for number, turn in enumerate(shape)]
        waiting = [number for number, turn in enumerate(shape) if turn.is_target]
        rows = []
        while waiting:
            last = waiting.pop()
            text, start = self._ending_with(messages[: last + 1], tools, fallbacks)
            for number in range(last + 1):
                for part, marker in markers[number].items():
                    is_there = marker in text[start:] if number == last else marker.strip() in text[:start]
                    if not is_there and (number == last or part != "thought"):  # sampling forgets thoughts too
                        raise BadRow(
                            f"the chat template leaves out the {part} of turn {number + 1} ({shape[number].role})"
                        )
            if not self._is_intact(text[start:], list(markers[last].values())):
                raise BadRow(f"the chat template stops turn {last + 1} before its end")
            row = {}
            for turn in waiting:
                place = self._start_in(text, messages[: last + 1], tools, fallbacks, turn)
                if place is not None and self._is_intact(text[place:], list(markers[turn].values())):
                    row[turn] = place
            waiting = [turn for turn in waiting if turn not in row]
            rows.append(row | {last: start})
        return rows

    def _is_intact(self, text: str, markers: Sequence[str]) -> bool:
        """Whether a response that begins the text has all its parts, and stops before any other turn's."""
        if not self._has_stop:
            return all(marker in text for marker in markers)
        response = self._stop.split(text, 1)[0]
        others = set(re.findall(rf"{_MARKER}\w+?z", response)).difference(map(str.strip, markers))
        return all(marker in response for marker in markers) and not others

    def _start_in(
        self, text: str, messages: list[Message], tools: _Tools, fallbacks: Sequence[_Fallback], turn: int
    ) -> int | None:
        """Where a turn begins in the text of these messages. None if it would be prompted otherwise."""
        if turn:
            with suppress(BadRow):
                prompt = self._render(messages[:turn], tools, fallbacks, prompting=True)
                return len(prompt) if text.startswith(prompt) else None
        # Nothing can prompt this turn. It starts where the text changes if it alone is replaced.
        changed = [*messages[:turn], {"role": "assistant", "content": PLACEHOLDER}, *messages[turn + 1 :]]
        return shared_length(text, self._render(changed, tools, fallbacks))

    def _ending_with(self, messages: list[Message], tools: _Tools, fallbacks: Sequence[_Fallback]) -> tuple[str, int]:
        """The prompt of the last turn followed by that turn, and where it begins."""
        text = self._render(messages, tools, (*fallbacks, self._shield))
        start = self._start_in(text, messages, tools, fallbacks, len(messages) - 1)
        if start is None:
            prompt = self._render(messages[:-1], tools, fallbacks, prompting=True)
            response = self._response_alone(messages, tools, fallbacks)
        else:
            prompt = text[:start]
            response = text[start:]
        return prompt + _after_thought_tags(prompt, response), len(prompt)

    def _shield(self, messages: list[Message]) -> list[Message]:
        return [*messages[:-1], shielded(messages[-1], self._strips_thought)]

    def _response_alone(self, messages: list[Message], tools: _Tools, fallbacks: Sequence[_Fallback]) -> str:
        """For a template that lays out the earlier turns, or the response's opening, otherwise when it prompts."""
        *before, previous, last = messages
        marked = [*before, previous | {"content": previous["content"] + _MARKER * 2}]
        prompt = self._render(marked, tools, fallbacks, prompting=True).rpartition(_MARKER * 2)[2]
        whole = self._render([*marked, last], tools, (*fallbacks, self._shield)).rpartition(_MARKER * 2)[2]
        blank = self._render([*marked, {"role": "assistant", "content": PLACEHOLDER}], tools, fallbacks)
        header = prompt[: min(shared_length(prompt, other) for other in (whole, blank.rpartition(_MARKER * 2)[2]))]
        if header != prompt:
            header = re.sub(r"<[^<>]*\Z", "", header)  # two tags begin alike
        return whole[len(header) :]


def _after_thought_tags(prompt: str, response: str) -> str:
    """A prompt may end by opening the thought, or by closing it. The response must continue from there."""
    ending = prompt[-20:].rstrip()
    if ending.endswith("<think>"):
        response = re.sub(r"\A\s*<think>\n?", "", response)
        return response if "</think>" in response else f"\n</think>\n\n{response}"
    if ending.endswith("</think>"):
        response = re.sub(r"\A\s*(<think>)?\s*</think>\n*", "", response)
        if has_thought(response):
            raise BadRow("the chat template prompts for an answer with no thought, but the response has one")
    return response
