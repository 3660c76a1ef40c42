"""Completes a chat template with a prelude, which writes into the text whatever the template has no place for.

Training and sampling render the completed template, and exports carry it. So all give a conversation the same ids.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from itertools import product
from json import loads
from typing import Any

from loaders.encode import rewrites
from loaders.encode.layout import MARKED_TOOLS, MARKER, Layout
from loaders.encode.shields import shielded, thought_in_text
from loaders.encode.template_kwargs import split_defaults
from loaders.encode.templates import compile_template
from loaders.read.turns import THOUGHT, THOUGHT_KEYS, Message
from runtime.console import UserError
from runtime.tokenizer import Tokenizer

_SYSTEM = {"role": "system", "content": MARKER}
_USER = {"role": "user", "content": "a"}
_REPLY = {"role": "assistant", "content": "b"}
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [{}]}  # Only the shape of these is read.
_BARE_RESULT = {"role": "tool", "content": "c"}
_RESULT = _BARE_RESULT | {"name": "", "tool_call_id": ""}
_USUAL_USE: list[Message] = [_USER, _CALLING, _RESULT, _REPLY]
# Some templates can take the usual use of a tool, but not one of these. Its key is the Jinja that tells it.
_RARE_USES: dict[str, list[Message]] = {
    "prelude.calling | selectattr('content') | list": [_USER, _CALLING | {"content": "b"}, _RESULT, _REPLY],
    "prelude.calling | selectattr(thought_key) | list": [_USER, _CALLING | {THOUGHT: ""}, _RESULT, _REPLY],
    "prelude.has_several_calls": [_USER, _CALLING | {"tool_calls": [{}, {}]}, _RESULT, _RESULT, _REPLY],
    "prelude.has_user_after_result": [_USER, _CALLING, _RESULT, _USER, _REPLY],
    "messages[0].role == 'system'": [_SYSTEM, *_USUAL_USE],
    "prelude.results | rejectattr('name') | list": [_USER, _CALLING, _BARE_RESULT | {"tool_call_id": ""}, _REPLY],
    "prelude.results | rejectattr('tool_call_id') | list": [_USER, _CALLING, _BARE_RESULT, _REPLY],
    "not prelude.calling": [_USER, _REPLY, _BARE_RESULT, _REPLY],
}
# Each rewrite of tool use, with the condition under which it has anything to do
_TOOL_REWRITES = {
    rewrites.ARGUMENTS_AS_TEXT: rewrites.HAS_CALLS,
    rewrites.CALLS_IN_TEXT: rewrites.HAS_CALLS,
    rewrites.RESULTS_IN_USER_TURNS: rewrites.HAS_RESULTS,
}
# Those that can go together, from the least change to the most
_WAYS = [
    list(filter(None, way))
    for way in product(["", rewrites.ARGUMENTS_AS_TEXT, rewrites.CALLS_IN_TEXT], ["", rewrites.RESULTS_IN_USER_TURNS])
]
_THOUGHTS_IN_TEXT = rewrites.for_each_turn(rewrites.THOUGHTS_IN_TEXT, rewrites.HAS_THOUGHTS)


def completed_template(tokenizer: Tokenizer) -> str | None:
    """The tokenizer's template after its prelude. One that cannot lay out a plain question is left as it is."""
    template = tokenizer.chat_template
    if template and not template.startswith(rewrites.START):
        bare, _ = split_defaults(template)  # One prelude serves whatever variables a row or a caller gives.
        with suppress(UserError):  # Whoever renders a broken template is told.
            return _prelude(bare, tuple(tokenizer.role_tokens.items()), tuple(tokenizer.stop_tokens)) + template
    return template


def own_template(template: str) -> str:
    """Without any prelude."""
    return template.partition(rewrites.END)[2] if template.startswith(rewrites.START) else template


def without_added_prelude(tokenizer: Tokenizer) -> Tokenizer:
    """An export's tokenizer as it was in the checkpoint. A prelude that someone has edited stays."""
    if not (tokenizer.chat_template or "").startswith(rewrites.START):
        return tokenizer
    bare = replace(tokenizer, chat_template=own_template(tokenizer.chat_template or ""))
    return bare if completed_template(bare) == tokenizer.chat_template else tokenizer


@lru_cache(64)
def _prelude(template: str, role_tokens: tuple[tuple[str, str | None], ...], stop_tokens: tuple[str, ...]) -> str:
    @cache
    def layout_after(steps: str) -> Layout:
        source = rewrites.START + steps + rewrites.END + template
        return Layout(compile_template(source, "", **dict(role_tokens)), stop_tokens)

    own = layout_after("")
    takes_tools = own.shows([_USER], MARKED_TOOLS)
    if not (takes_tools or own.shows([_USER | {"content": MARKER}])):
        return ""
    undescribed = [{"type": "function", "function": {"name": MARKER, "parameters": {}}}]
    first = rewrites.tools_in_one_form(needs_description=takes_tools and not own.shows([_USER], undescribed))
    last = ""
    if (thoughts_under_key := _thoughts_under_key(layout_after)) is None:
        first += _THOUGHTS_IN_TEXT
    else:
        last += thoughts_under_key
    if not takes_tools:
        last += rewrites.TOOLS_IN_SYSTEM
    if not own.shows([_SYSTEM, _USER]):
        last += rewrites.SYSTEM_IN_USER_TURN
    tool_steps = _tool_steps(lambda steps: layout_after(first + steps + last))
    return rewrites.START + first + tool_steps + last + rewrites.END


def _thoughts_under_key(layout_after: Callable[[str], Layout]) -> str | None:
    """Whatever step puts thoughts under the template's own key. None if it has no key that loses nothing."""
    own = layout_after("")
    key = next((key for key in THOUGHT_KEYS if own.shows([_USER, _REPLY | {key: MARKER}])), "")
    if not key:
        return None
    inline = thought_in_text(_REPLY | {THOUGHT: MARKER})
    doubles = own.tried([_USER, shielded(inline, not own.shows([_USER, inline]))]).count("</think>") > 1
    step = ""
    if key != THOUGHT or doubles:
        step = rewrites.for_each_turn(rewrites.thoughts_under(key, takes_them_out_of_text=doubles), "messages")
    return step if layout_after(step).keeps_all([_USER, _REPLY | {THOUGHT: ""}]) else None


def _tool_steps(layout_after: Callable[[str], Layout]) -> str:
    """The least rewriting under which each use of tools loses nothing."""

    def first_way(use: list[Message], ways: list[list[str]]) -> list[str]:
        return next((way for way in ways if layout_after(_always(way)).keeps_all(use, MARKED_TOOLS)), ways[0])

    usual = first_way(_USUAL_USE, _WAYS)
    rare = {condition: first_way(use, [usual, *_WAYS]) for condition, use in _RARE_USES.items()}
    steps = "" if all(way == usual for way in rare.values()) else rewrites.TOOL_USE
    for body, has_work in _TOOL_REWRITES.items():
        if body in usual:
            steps += _always([body])
        elif conditions := [condition for condition, way in rare.items() if body in way]:
            steps += rewrites.for_each_turn(body, f"{has_work} and ({' or '.join(conditions)})")
    return steps


def _always(way: list[str]) -> str:
    return "".join(rewrites.for_each_turn(body, _TOOL_REWRITES[body]) for body in way)


def all_in_text(messages: list[Message], tools: list[Any] | None) -> list[Message]:
    """For the plain format, which has a place for nothing but text."""
    if not tools and not any(THOUGHT in message or "tool_calls" in message for message in messages):
        return messages
    written = loads(_plain_prelude()(messages=messages, tools=tools))
    n_added = len(written) - len(messages)  # The tools may have got a system prompt of their own.
    return written[:n_added] + [old | new for old, new in zip(messages, written[n_added:], strict=True)]


@cache
def _plain_prelude() -> Callable[..., str]:
    steps = rewrites.tools_in_one_form(needs_description=False) + _THOUGHTS_IN_TEXT
    steps += _always([rewrites.CALLS_IN_TEXT]) + rewrites.TOOLS_IN_SYSTEM
    return compile_template(rewrites.START + steps + "{{ messages | tojson }}")
