"""Recognises what a record holds: a document, a pair or a conversation."""

import re
from collections.abc import Mapping
from contextlib import suppress
from json import dumps, loads
from typing import Any, NamedTuple

from core import UserError

_TEXT_COLUMNS = ("text", "content", "body", "document")
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_PAIR_COLUMNS = (
    ("instruction", "output"), ("instruction", "response"), ("prompt", "response"), ("prompt", "completion"),
    ("question", "answer"), ("question", "response"), ("input", "output"),
)  # fmt: skip
_ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant",
    "function_call": "assistant", "tool_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool", "function_response": "tool", "ipython": "tool",
}  # fmt: skip

MAX_DEPTH = 100
_MAX_TURNS = 2000  # finding the responses renders the conversation once for each

Message = dict[str, Any]


class BadRow(Exception):
    """A record that is wrong. It stops the run, unless `skip_bad_rows` is set."""


class EmptyRow(Exception):
    """A record with nothing to learn from. It is skipped and counted."""


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    is_pair: bool = False


def nests_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return False
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return True


def cell_text(value: Any, name: str) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        value = "".join(part["text"] for part in value)
    if not isinstance(value, str | int | float):
        raise BadRow(f"{name!r} holds {'null' if value is None else f'a {type(value).__name__}'} and not text")
    return str(value).encode(errors="replace").decode()  # JSON can spell half a surrogate pair


def column(columns: Mapping[str, Any], name: str) -> Any:
    if name.strip().lower() not in columns:
        raise BadRow(f"no column {name!r}, only {list(columns)}")
    return columns[name.strip().lower()]


def fill_template(template: str, columns: Mapping[str, Any]) -> str:
    """Replaces each {column}, and nothing else: no attribute, index or format is evaluated."""
    cells = []

    def fill(match: re.Match[str]) -> str:
        if match[1] is None:  # {{ or }} stands for one brace
            return match[0][0]
        if (value := column(columns, match[1])) is None:
            raise BadRow(f"{match[1]!r} holds null and not text; the columns are {list(columns)}")
        cells.append(cell_text(value, match[1]))
        return cells[-1]

    text = re.sub(r"\{\{|\}\}|\{(\w[\w .-]*)\}", fill, template)
    if not cells:
        raise UserError(f"the template {template!r} names no column: write one as {{text}}.")
    if not "".join(cells).strip():
        raise EmptyRow("empty text")
    return text


def recognise(
    columns: Mapping[str, Any], prompt_field: str = "", response_field: str = "", *, prefer_text: bool
) -> str | Conversation:
    text = next((name for name in _TEXT_COLUMNS if name in columns), None)
    chat = next((name for name in _CHAT_COLUMNS if columns.get(name) is not None), None)
    pair = next((pair for pair in _PAIR_COLUMNS if all(name in columns for name in pair)), None)
    if prompt_field or response_field:
        usual = pair or [next((p[side] for p in _PAIR_COLUMNS if p[side] in columns), "prompt") for side in (0, 1)]
        return _pair(columns, prompt_field or usual[0], response_field or usual[1])
    if text and prefer_text:
        if columns[text] is None:
            raise BadRow(f"{text!r} holds null and not text; the columns are {list(columns)}")
        return cell_text(columns[text], text)
    if chat:
        return _conversation(decoded(columns[chat]), columns)
    if {"chosen", "rejected"} <= columns.keys():
        raise UserError("this is a preference dataset: to tune on its better answers, give --response_field=chosen.")
    if pair:
        return _pair(columns, *pair)
    remedy = "name the text column 'text'" if prefer_text else "give --prompt_field and --response_field"
    raise BadRow(f"no known columns, only {list(columns)}: {remedy}")


def decoded(value: Any) -> Any:
    """Tables often keep a nested value as JSON text."""
    with suppress(ValueError, RecursionError):
        if isinstance(value, str) and not nests_too_deep(nested := loads(value)):
            return nested
    return value


def _pair(columns: Mapping[str, Any], prompt_name: str, response_name: str) -> Conversation:
    prompt, response = column(columns, prompt_name), column(columns, response_name)
    if isinstance(response, list) and len(response) > 1 and isinstance(response[0], dict) and "role" in response[0]:
        repeats_prompt = not isinstance(prompt, list) or prompt[:1] == response[:1]  # as preference datasets do
        return _conversation(response if repeats_prompt else prompt + response, columns)
    if not isinstance(prompt, list):
        if prompt is None or not cell_text(prompt, prompt_name).strip():
            raise EmptyRow("empty prompt")
        parts = [columns.get(name) for name in ("input", "context") if name not in (prompt_name, response_name)]
        texts = [cell_text(part, "input or context") for part in (prompt, *parts) if part is not None]
        prompt = "\n\n".join(filter(str.strip, texts))
    asked = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    answered = response if isinstance(response, list) else [{"role": "assistant", "content": response}]
    return _conversation(asked + answered, columns)._replace(is_pair=not isinstance(prompt, list))


def _conversation(turns: Any, columns: Mapping[str, Any]) -> Conversation:
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRow("the conversation is not a list of turns")
    if len(turns) > _MAX_TURNS:
        raise BadRow(f"the conversation has over {_MAX_TURNS:,} turns")
    messages = [_message(turn) for turn in turns]
    while messages and messages[-1]["role"] != "assistant":  # nothing after the last response is learned from
        messages.pop()
    if not messages:
        raise EmptyRow("no assistant turn")
    if any(m["role"] == "assistant" and not m["content"].strip() and "tool_calls" not in m for m in messages):
        raise EmptyRow("empty response")
    system = columns.get("system") or columns.get("system_prompt")
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": cell_text(system, "system")})
    tools = decoded(columns.get("tools"))
    return Conversation(messages, tools if isinstance(tools, list) and tools else None)


def _message(turn: Mapping[str, Any]) -> Message:
    turn = {key.lower(): value for key, value in turn.items() if value is not None}  # Arrow fills gaps with nulls
    speaker = str(turn.pop("role", None) or turn.pop("from", None)).strip().lower()
    if speaker not in _ROLES:
        raise BadRow(f"the role {speaker[:40]!r} is unknown")
    if _ROLES[speaker] == "user" and not turn.keys() & {"content", "value"}:
        raise EmptyRow("a user's turn with no text")
    content = turn.pop("content", None) if "content" in turn else turn.pop("value", "")
    calls = decoded(turn.pop("tool_calls", None) or turn.pop("function_call", None))
    if speaker in ("function_call", "tool_call"):
        content, calls = "", decoded(content)
    if _ROLES[speaker] == "tool" and isinstance(content, dict):
        content = dumps(content, ensure_ascii=False)
    message = turn | {"role": _ROLES[speaker], "content": cell_text(content, "content")}
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _tool_call(call: Any) -> dict[str, Any]:
    """As templates expect it: under "function", and with the arguments as an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("a tool call has no name")
    named = {"name": function["name"], "arguments": decoded(function.get("arguments") or {})}
    if call.get("id"):
        return {"id": call["id"], "type": "function", "function": named}
    return {"type": "function", "function": named}
