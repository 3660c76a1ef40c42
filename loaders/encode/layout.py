"""Lays a conversation out as text under a chat template, so that nothing is lost, and each target follows the very
prompt that sampling would give it.

Templates drop parts and rewrite earlier turns, each in its own way. To see how, we render a skeleton: a conversation of
the same shape, with a marker for each part. If a part is lost, the conversation is refused. A response that the
template rewrites once later turns follow gets a row of its own.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any, NamedTuple

from loaders.encode.shields import PLACEHOLDER, SHIELD, has_thought, is_indented, shielded, thought_in_text
from loaders.encode.templates import OTHER_TEMPLATE
from loaders.read.turns import NO_TARGET, THOUGHT, Message
from loaders.read.values import BadRow
from runtime.tokenizer import shared_length

_Tools = list[Any] | None
MARKER = "zq7x"  # ASCII, so that it passes through `tojson` as it is
_TOOL_NAME = "abcdefghi"  # of a skeleton's tool and call. Mistral's template wants ids of nine characters.
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
MARKED_TOOLS = [
    {"type": "function", "function": {"name": _TOOL_NAME, "description": f"{MARKER}tools", "parameters": _PARAMETERS}}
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
        found = {f"call {n}": f"{MARKER}{number}c{n}z" for n in range(self.n_calls)}
        if self.has_text:
            found["text"] = "    " * self.is_indented + f"{MARKER}{number}z"
        if self.thought:
            found["thought"] = f"{MARKER}{number}tz"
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
    rows: list[dict[int, int]]  # where each target starts, for each row of the skeleton
    form: _Form | None


class Layout:
    def __init__(self, render: Callable[..., str], stop_tokens: Sequence[str]) -> None:
        self._template = render
        self._stop = re.compile("|".join(map(re.escape, stop_tokens)) or "(?!)")  # (?!) never matches
        self._rendering_for = lru_cache(4096)(self._rendering)
        user = {"role": "user", "content": "a"}
        reply = {"role": "assistant", "content": "b"}
        self._strips_thought = not self.shows([user, thought_in_text(reply | {THOUGHT: MARKER})])
        self._keeps_keyed_thought = self.shows([user, reply | {THOUGHT: MARKER}])
        after_reply = self.tried([user, reply | {"content": MARKER}]).rpartition(MARKER)[2]
        self._has_stop = bool(self._stop.search(after_reply))
        self.closes_thought = self.tried([user]).rstrip().endswith("</think>")  # in its prompt

    def prompt(self, messages: list[Message], tools: _Tools = None) -> str:
        """The text before the next response."""
        as_context = [_Turn.of(message | {NO_TARGET: True}) for message in messages]
        self._rendering_for((*as_context, _Turn("assistant", is_target=True)), bool(tools))  # It refuses a loss.
        return self._render(messages, tools, prompting=True)

    def rows(self, messages: list[Message], tools: _Tools) -> list[RowText]:
        """Most often one. Each target is in exactly one, and the last row has the last target."""
        rendering = self._rendering_for(tuple(map(_Turn.of, messages)), bool(tools))
        if rendering.form and (row := rendering.form.fill(self._render(self._shield(messages), tools), messages)):
            return [row]
        rows = []
        waiting = list(map(list, rendering.rows))
        while waiting:
            *earlier, last = waiting.pop()
            text, start = self._ending_with(messages[: last + 1], tools)
            starts = {turn: self._start_in(text, messages[: last + 1], tools, turn) for turn in earlier}
            if strays := [turn for turn, place in starts.items() if place is None]:  # for what they say
                waiting.append(strays)
            kept = {turn: place for turn, place in starts.items() if place is not None} | {last: start}
            before_last = [] if self._has_stop else list(kept)[:-1]
            ends = [len(self._render(messages[: turn + 1], tools)) for turn in before_last]
            rows.append(RowText(text, list(kept), list(kept.values()), [*ends, len(text)]))
        return sorted(rows, key=lambda row: row.turns[-1])

    def tried(self, messages: list[Message], tools: _Tools = None) -> str:
        """The text, with a prompt unless a response ends it. It is empty if the template refuses the messages."""
        with suppress(BadRow):
            return self._render(messages, tools, prompting=messages[-1]["role"] != "assistant")
        return ""

    def shows(self, messages: list[Message], tools: _Tools = None) -> bool:
        """Whether the marker that these hold reaches the text."""
        return MARKER in self.tried(messages, tools)

    def keeps_all(self, messages: list[Message], tools: _Tools = None) -> bool:
        """Whether a conversation of this shape loses nothing."""
        with suppress(BadRow):
            return bool(self._rendering_for(tuple(map(_Turn.of, messages)), bool(tools)))
        return False

    def _render(self, messages: list[Message], tools: _Tools, prompting: bool = False) -> str:
        return self._template(messages=messages, tools=tools, add_generation_prompt=prompting).replace(SHIELD, "")

    def _rendering(self, shape: tuple[_Turn, ...], has_tools: bool) -> _Rendering:
        try:
            rows = self._share_rows(shape, MARKED_TOOLS if has_tools else None)
            is_simple = len(rows) == 1 and self._has_stop and not has_tools
            return _Rendering(rows, self._form(shape, rows[0]) if is_simple else None)
        except BadRow as error:
            raise BadRow(f"{error}: {OTHER_TEMPLATE}") from None

    def _form(self, shape: Sequence[_Turn], starts: dict[int, int]) -> _Form | None:
        if any(turn.thought or turn.n_calls or turn.is_indented or not turn.has_text for turn in shape):
            return None
        text, _ = self._ending_with([turn.skeleton(number) for number, turn in enumerate(shape)], None)
        markers = list(re.finditer(rf"{MARKER}(\d+)z", text))
        if [int(marker[1]) for marker in markers] != list(range(len(shape))):
            return None
        leads = {turn: markers[turn].start() - start for turn, start in starts.items()}
        return _Form(re.split(rf"{MARKER}\d+z", text), leads)

    def _share_rows(self, shape: Sequence[_Turn], tools: _Tools) -> list[dict[int, int]]:
        messages = [turn.skeleton(number) for number, turn in enumerate(shape)]
        markers = [turn.markers(number) for number, turn in enumerate(shape)]
        waiting = [number for number, turn in enumerate(shape) if turn.is_target]
        rows = []
        while waiting:
            last = waiting.pop()
            text, start = self._ending_with(messages[: last + 1], tools)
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
                place = self._start_in(text, messages[: last + 1], tools, turn)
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
        others = set(re.findall(rf"{MARKER}\w+?z", response)).difference(map(str.strip, markers))
        return all(marker in response for marker in markers) and not others

    def _start_in(self, text: str, messages: list[Message], tools: _Tools, turn: int) -> int | None:
        """Where a turn begins in the text of these messages. None if it would be prompted otherwise."""
        if turn:
            with suppress(BadRow):
                prompt = self._render(messages[:turn], tools, prompting=True)
                return len(prompt) if text.startswith(prompt) else None
        # Nothing can prompt this turn. It starts where the text changes if it alone is replaced.
        changed = [*messages[:turn], {"role": "assistant", "content": PLACEHOLDER}, *messages[turn + 1 :]]
        return shared_length(text, self._render(changed, tools))

    def _ending_with(self, messages: list[Message], tools: _Tools) -> tuple[str, int]:
        """The prompt of the last turn followed by that turn, and where it begins."""
        text = self._render(self._shield(messages), tools)
        start = self._start_in(text, messages, tools, len(messages) - 1)
        if start is None:
            prompt = self._render(messages[:-1], tools, prompting=True)
            response = self._response_alone(messages, tools)
        else:
            prompt = text[:start]
            response = text[start:]
        return prompt + _after_thought_tags(prompt, response), len(prompt)

    def _shield(self, messages: list[Message]) -> list[Message]:
        last = messages[-1] if self._keeps_keyed_thought else thought_in_text(messages[-1])
        return [*messages[:-1], shielded(last, self._strips_thought)]

    def _response_alone(self, messages: list[Message], tools: _Tools) -> str:
        """For a template that lays out the earlier turns, or the response's opening, otherwise when it prompts."""
        *before, previous, last = messages
        marked = [*before, previous | {"content": previous["content"] + MARKER * 2}]
        prompt = self._render(marked, tools, prompting=True).rpartition(MARKER * 2)[2]
        whole = self._render(self._shield([*marked, last]), tools).rpartition(MARKER * 2)[2]
        blank = self._render([*marked, {"role": "assistant", "content": PLACEHOLDER}], tools)
        header = prompt[: min(shared_length(prompt, other) for other in (whole, blank.rpartition(MARKER * 2)[2]))]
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
            cause = "the chat template prompts for an answer with no thought, but the response has one"
            raise BadRow(f"{cause} (--template_kwargs, or the row's chat_template_kwargs, may turn thinking on)")
    return response
