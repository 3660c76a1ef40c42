"""Conversations that are not stored as a list of turns: transcripts, and the trees of ChatGPT and OpenAssistant."""

import re
from collections.abc import Iterator
from typing import Any

from loaders.read.report import Report
from loaders.read.turns import GIVEN, IN_PROMPT, NO_TARGET, THOUGHT, TRANSCRIPT, Message, messages_of
from loaders.read.values import BadRow

HAVE_THOUGHTS = "have thoughts"
CALL_UNLISTED_TOOLS = "use tools that they do not list"
_SPEAKER = re.compile(
    r"(?:\A\s*|\n\n?| ?(?=### )| (?=USER:|ASSISTANT:))(?:### )?"
    r"(System|Human|User|Assistant|SYSTEM|HUMAN|USER|ASSISTANT):[ \n]?"
)
_UNSEEN_KINDS = ("thoughts", "reasoning_recap", "model_editable_context")  # ChatGPT only summarises its thoughts.


def transcript_in(prompt: str) -> list[Message]:
    """The turns of a prompt such as "Human: ... Assistant:". One that only quotes a dialogue has none."""
    awaits_answer = prompt.rstrip().endswith(("Assistant:", "ASSISTANT:"))
    if not (awaits_answer or prompt.startswith("\n\nHuman: ")):  # as hh-rlhf begins
        return []
    preamble, *pieces = _SPEAKER.split(prompt)
    if len(pieces) < 4 or (awaits_answer and pieces[-1].strip()):
        return []
    if preamble.strip():  # Vicuna's system prompt has no label.
        if pieces[0].lower() not in ("user", "human"):
            return []
        pieces = ["system", preamble, *pieces]
    turns = [{"from": who, "value": text} for who, text in zip(pieces[::2], pieces[1::2], strict=True)]
    messages = messages_of(turns[:-1] if awaits_answer else turns, Report())
    return [m | {NO_TARGET: IN_PROMPT} if m["role"] == "assistant" else m for m in messages]


def count_shapes(messages: list[Message], tools: list[Any] | None, report: Report) -> None:
    """For the plan, which says how rows were understood."""
    if tools:
        report.count("have tools")
    elif any("tool_calls" in message or message["role"] == "tool" for message in messages):
        report.count(CALL_UNLISTED_TOOLS)
    if any(THOUGHT in message for message in messages):
        report.count(HAVE_THOUGHTS)
    if any(TRANSCRIPT in message for message in messages):
        report.count("have a transcript as their prompt, which a chat template takes as turns")
    if any(GIVEN in message for message in messages):
        report.count("continue a turn that their prompt began")


def with_transcripts_as_turns(messages: list[Message]) -> list[Message]:
    """For a chat template, which has its own way to say who speaks. The plain format keeps a transcript's labels."""
    for number, message in enumerate(messages):
        if TRANSCRIPT in message:
            asked = messages[:number] + message[TRANSCRIPT]
            answered = messages[number + 1 :]
            if answered and asked[-1]["role"] != "assistant":  # The label's space is not the response's.
                answered[0] = answered[0] | {"content": answered[0]["content"].lstrip(" ")}
            return joined(asked, answered)
    return messages


def joined(asked: list[Message], answered: list[Message]) -> list[Message]:
    """If the prompt ends within the assistant's turn, the response continues that turn, as in TRL."""
    if not (asked and answered and asked[-1]["role"] == answered[0]["role"] == "assistant"):
        return asked + answered
    begun = asked[-1]
    rest = answered[0]
    if "tool_calls" in begun or THOUGHT in rest or not rest["content"].strip():
        return asked + answered
    kept = {key: value for key, value in begun.items() if key != NO_TARGET}
    whole = kept | rest | {"content": begun["content"] + rest["content"], GIVEN: begun["content"]}
    return [*asked[:-1], whole, *answered[1:]]


def chatgpt_turns(nodes: dict[str, Any], last: Any, report: Report) -> list[Message]:
    """The branch that the user last saw, up to the first image or use of a tool, which an export has only in part."""
    try:
        turns = list(_chatgpt_texts(_branch(nodes, last), report))
    except (AttributeError, KeyError, TypeError):
        raise BadRow("'mapping' and 'current_node' are not as ChatGPT exports them") from None
    return messages_of(turns, report)


def _branch(nodes: dict[str, Any], last: Any) -> list[Any]:
    branch = {}
    while last and last not in branch:
        branch[last] = nodes[last].get("message")
        last = nodes[last].get("parent")
    return list(filter(None, reversed(branch.values())))


def _chatgpt_texts(messages: list[Any], report: Report) -> Iterator[Message]:
    for message in messages:
        content = message["content"]
        kind = content["content_type"]
        role = message["author"]["role"]
        parts = content.get("parts", [None])
        if kind == "user_editable_context":  # custom instructions
            texts = (content.get("user_profile"), content.get("user_instructions"))
            yield {"role": "system", "content": "\n\n".join(filter(None, texts))}
        elif kind in _UNSEEN_KINDS:
            report.name("unread kinds of turn", [kind])
        elif role == "tool" or message.get("recipient", "all") != "all" or not all(isinstance(p, str) for p in parts):
            report.count("lost the turns from an image or a tool's use on")
            return
        elif text := "\n".join(parts):
            yield {"role": role, "content": text}


def best_thread(root: dict[str, Any], report: Report) -> list[Message]:
    """Follows the reply that OpenAssistant's voters ranked first, at each level of a tree."""
    turns = []
    replies = [root]
    while replies:
        best = min(replies, key=lambda reply: reply["rank"] if isinstance(reply.get("rank"), int) else len(replies))
        turns.append({"role": best.get("role"), "content": best.get("text")})
        below = best.get("replies") if isinstance(best.get("replies"), list) else []
        replies = [reply for reply in below or [] if isinstance(reply, dict) and not reply.get("deleted")]
    report.name("read along its best-ranked replies", ["prompt"])
    return messages_of(turns, report)
