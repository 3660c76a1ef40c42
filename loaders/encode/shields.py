"""Keeps a template from trimming a response, or from taking out its thought, while it is a target."""

import re

from loaders.read.turns import THOUGHT, Message

SHIELD = "\ufdd3"  # a noncharacter that keeps a template from matching or trimming text, and is then taken out
PLACEHOLDER = "\ufdd2"  # another, which stands in for a turn, to see where a template puts it
_INDENTATION = re.compile(r"(\n*)(?=\t| {4}|  .*\n)")
_EMPTY_THOUGHT = re.compile(r"\A\s*<think>\s*</think>\n*")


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
    answer_start = content.index("</think>") + len("</think>") if has_thought(content) else 0
    if start := _INDENTATION.match(content) or _INDENTATION.match(content, answer_start):
        content = content[: start.end()] + SHIELD + content[start.end() :]
    if strips_thought or not has_thought(content):
        content = content.replace("think>", f"{SHIELD}think>")
    return message | {"content": content}


def without_empty_thought(message: Message) -> Message:
    if message["role"] != "assistant":
        return message
    kept = {key: value for key, value in message.items() if key != THOUGHT or str(value).strip()}
    return kept | {"content": _EMPTY_THOUGHT.sub("", message["content"])}


def thought_in_text(message: Message) -> Message:
    if THOUGHT not in message:
        return message
    thought = str(message[THOUGHT]).strip("\n")
    rest = {key: value for key, value in message.items() if key != THOUGHT}
    return rest | {"content": f"<think>\n{thought}\n</think>\n\n{message['content']}"}
