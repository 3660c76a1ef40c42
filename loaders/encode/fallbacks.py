"""Ways to write into a conversation's text the parts that a format has no place for."""

import re
from collections.abc import Callable
from json import dumps
from typing import Any

from loaders.read.turns import THOUGHT, Message

SHIELD = "\ufdd3"  # a noncharacter that keeps a template from matching or trimming text, and is then taken out
PLACEHOLDER = "\ufdd2"  # another, which stands in for a turn, to see where a template puts it
_INDENTATION = re.compile(r"(\n*)(?=\t| {4}|  .*\n)")


def is_indented(text: str) -> bool:
    """Whether its first line is, as that of code may be."""
    return bool(_INDENTATION.match(text))


def has_thought(text: str) -> bool:
    """Whether it begins with one thought, and does not just mention the tags. The first may have been the prompt's."""
    if text.count("</think>") != 1 or "<think>" in text.lstrip().removeprefix("<think>"):
        return False
    return text.lstrip().startswith("<think>") or "\n</think>" in text or "</think>\n" in text


def shielded(message: Message, strips_thought: bool) -> Message:
    """A response whose indentation and thought pass through a template."""
    content = message["content"]
    if not content:
        return message
    if start := _INDENTATION.match(content):
        content = start[1] + SHIELD + content[start.end() :]
    if strips_thought or not has_thought(content):
        content = content.replace("think>", f"{SHIELD}think>")
    return message | {"content": content}


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _as_json(value: Any) -> str:
    return dumps(value, ensure_ascii=False, default=str)


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


def thought_in_text(message: Message) -> Message:
    if THOUGHT not in message or message["role"] != "assistant":
        return message
    thought = _tagged("think", str(message[THOUGHT]).strip("\n"))
    return _without(message, THOUGHT) | {"content": f"{thought}\n\n{message['content']}"}


def thoughts_in_text(messages: list[Message]) -> list[Message]:
    return list(map(thought_in_text, messages))


def thoughts_out_of_text(messages: list[Message]) -> list[Message]:
    """For a template that would put an empty thought of its own before them."""

    def apart(message: Message) -> Message:
        thought, _, answer = message["content"].partition("</think>")
        return message | {THOUGHT: thought.lstrip().removeprefix("<think>").strip("\n"), "content": answer.lstrip("\n")}

    return [apart(m) if m["role"] == "assistant" and has_thought(m["content"]) else m for m in messages]


def thoughts_under(key: str) -> Callable[[list[Message]], list[Message]]:
    return lambda messages: [m | {key: m[THOUGHT]} if THOUGHT in m else m for m in messages]


def arguments_as_text(messages: list[Message]) -> list[Message]:
    """DeepSeek's templates take them so."""

    def changed(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else _as_json(arguments)
        return call | {"function": call["function"] | {"arguments": text}}

    return [m | {"tool_calls": list(map(changed, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def calls_in_text(messages: list[Message]) -> list[Message]:
    def spelled(message: Message) -> Message:
        calls = [_tagged("tool_call", _as_json(call["function"])) for call in message["tool_calls"]]
        return _without(message, "tool_calls") | {"content": "\n".join(filter(None, [message["content"], *calls]))}

    return [spelled(message) if "tool_calls" in message else message for message in messages]


CALL_FALLBACKS = (arguments_as_text, calls_in_text)


def results_in_user_turns(messages: list[Message]) -> list[Message]:
    """Neighbours are joined, since many templates want the user and the assistant to alternate."""
    joined: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": _tagged("tool_response", message["content"])}
        if follows_result and message["role"] == "user":
            message = message | {"content": f"{joined.pop()['content']}\n{message['content']}"}
        joined.append(message)
        follows_result = is_result
    return joined


def tools_in_system(messages: list[Message], tools: list[Any]) -> list[Message]:
    own = [message["content"] for message in messages[:1] if message["role"] == "system"]
    return [
        {"role": "system", "content": "\n\n".join([*own, _tagged("tools", _as_json(tools))])},
        *messages[len(own) :],
    ]


def system_in_user_turn(messages: list[Message]) -> list[Message]:
    if not messages or messages[0]["role"] != "system":
        return messages
    system, *rest = messages
    if rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": "\n\n".join(filter(None, [system["content"], rest[0]["content"]]))}, *rest[1:]]
    return [system | {"role": "user"}, *rest]
