"""Reads the calls in a response that a model has sampled, and encodes their results as its chat format has them."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import compress
from json import JSONDecoder, loads
from typing import Any, NamedTuple

from loaders.encode.chat import ChatFormat
from loaders.encode.layout import MARKER
from loaders.read.schema import Conversation
from loaders.read.turns import Message
from loaders.read.values import BadRow
from runtime.console import UserError

_USER = {"role": "user", "content": "a"}
_SYSTEM = {"role": "system", "content": "a"}
_CALL_ID = "abcdefghi"  # Mistral's template wants nine characters.
_PRELUDE_OPENER = "<tool_call>"  # A call is trained in this form where the template has no place for it.
_JSON_START = re.compile(r'\{\s*"')
_TAGGED_CALL = re.compile(r"<function=([^<>\n]+)>((?:(?!<function=).)*?)</function>", re.S)
_TAGGED_ARGUMENT = re.compile(r"<parameter=([^<>\n]+)>\n?((?:(?!<parameter=).)*?)\n?</parameter>", re.S)


class Call(NamedTuple):
    name: str  # empty if the call cannot be read
    arguments: dict[str, Any]

    def as_in_a_turn(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class CallFormat:
    """It reads calls that are JSON objects, as most templates write them, or in the tags of Qwen3-Coder and later."""

    def __init__(self, chat: ChatFormat, tools: list[Any]) -> None:
        self.tokenizer = chat.tokenizer
        self._chat = chat
        self._tools = tools
        self._opener = ""  # What a call begins with, such as <tool_call> or [TOOL_CALLS]. Llama 3 has nothing.
        if not self._learn_from_a_call():
            remedy = "tune it by sft.py with --chat_template=chatml"
            raise UserError(f"calls cannot be read in this model's chat format: {remedy}.")

    def _learn_from_a_call(self) -> bool:
        """Returns whether one that the template has written is read back, and ends its turn before the result."""
        marked = Call(MARKER, {"a": MARKER})
        try:
            (row,) = self._chat.encode(Conversation([_USER, _exchange([marked], [""])[0]]))
        except BadRow:
            return False
        response = self._text(list(compress(row.ids, row.is_target))[:-1]).rpartition("</think>")[2].strip()
        if opener := re.match(r"<[^<>]+>|\[[A-Z_]+\]", response):
            self._opener = opener[0]
        result = self._text(self.result_ids([marked], [MARKER * 2], False, None))
        return self.read(response)[1] == [marked] and MARKER * 2 in result

    def _text(self, ids: Sequence[int]) -> str:
        return self.tokenizer.backend.decode(list(ids), skip_special_tokens=False)

    def calls_in(self, ids: Sequence[int], begins_in_thought: bool) -> tuple[str, list[Call]]:
        """Takes a response's ids without its stop token."""
        return self.read("<think>" * begins_in_thought + self._text(ids))

    def read(self, response: str) -> tuple[str, list[Call]]:
        """Returns the text before the calls, and the calls. One that is only thought of is none."""
        thought, closing, said = response.rpartition("</think>")
        if "<think>" in said:
            return response, []
        opener = _PRELUDE_OPENER if _PRELUDE_OPENER in said else self._opener
        if not opener:
            is_call = re.match(r"\s*(<\|python_tag\|>)?\s*[\[{]", said)
            calls = list(_json_calls(said, is_sure=False)) if is_call else []
            return (thought + closing if calls else response), calls
        before, *pieces = said.split(opener)
        calls = []
        for piece in pieces:
            calls += [*self._tagged_calls(piece)] or [*_json_calls(piece, is_sure=True)] or [Call("", {})]
        return (thought + closing + before).strip(), calls

    def _tagged_calls(self, text: str) -> Iterator[Call]:
        """Only a parameter's type tells the text 5 from the number."""
        for name, body in _TAGGED_CALL.findall(text):
            functions = (tool["function"] for tool in self._tools if tool["function"]["name"] == name)
            types: dict[str, Any] = next((function["parameters"]["properties"] for function in functions), {})
            arguments = dict(_TAGGED_ARGUMENT.findall(body))
            for key, value in arguments.items():
                if types.get(key, {}).get("type", "string") != "string":
                    with suppress(ValueError, RecursionError):
                        arguments[key] = loads(value.lower() if value in ("True", "False") else value)
            yield Call(name, arguments)

    def result_ids(
        self, calls: Sequence[Call], results: Sequence[str], has_system: bool, template_kwargs: dict[str, Any] | None
    ) -> list[int]:
        """All between the stop token of the calls' turn and the next response.

        They are cut from a stand-in conversation, since a template may rewrite the real one.
        """
        marked = [Call(call.name or MARKER, {"a": MARKER}) for call in calls]
        messages = [_SYSTEM] * has_system + [_USER, *_exchange(marked, results)]
        ids = self._chat.prompt_ids(messages, template_kwargs=template_kwargs)
        within_turn = bisect_left(range(len(ids)), True, key=lambda n_ids: MARKER in self._text(ids[:n_ids]))
        stops = (place for place in range(within_turn, len(ids)) if ids[place] in self.tokenizer.stop_ids)
        return ids[next(stops, len(ids)) + 1 :]


def _exchange(calls: Sequence[Call], results: Sequence[str]) -> list[Message]:
    tool_calls = [{"id": _CALL_ID} | call.as_in_a_turn() for call in calls]
    turns: list[Message] = [{"role": "assistant", "content": "", "tool_calls": tool_calls}]
    for call, result in zip(calls, results, strict=True):
        turns.append({"role": "tool", "content": result, "name": call.name, "tool_call_id": _CALL_ID})
    return turns


def _json_calls(text: str, is_sure: bool) -> Iterator[Call]:
    """Reads objects until one is no call. Unless a tag makes that sure, a name alone is none: it may be an answer."""
    end = 0
    with suppress(ValueError, RecursionError):
        while start := _JSON_START.search(text, end):
            value, end = JSONDecoder(strict=False).raw_decode(text, start.start())
            arguments = value.get("arguments", value.get("parameters", {} if is_sure else None))
            if isinstance(arguments, str):  # OpenAI's API has them as text.
                arguments = loads(arguments)
            if not (isinstance(value.get("name"), str) and isinstance(arguments, dict)):
                return
            yield Call(value["name"], arguments)
