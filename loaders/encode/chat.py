"""The one place where a conversation becomes ids and targets, for training, evaluation and sampling alike."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from json import dumps, loads
from typing import Any, NamedTuple

from loaders.encode.encoders import SEAM, WordCache
from loaders.encode.layout import Layout, RowText
from loaders.encode.prelude import all_in_text, completed_template, own_template
from loaders.encode.shields import PLACEHOLDER, SHIELD, has_thought, is_indented, without_empty_thought
from loaders.encode.template_kwargs import settable_variables, split_defaults
from loaders.encode.templates import compile_template
from loaders.read.dialogues import joined, with_transcripts_as_turns
from loaders.read.report import Report
from loaders.read.schema import Conversation
from loaders.read.turns import GIVEN, IN_PROMPT, NO_TARGET, THOUGHT, TRANSCRIPT, Message
from loaders.read.values import BadRow
from runtime.console import UserError
from runtime.tokenizer import Tokenizer, tokenizers_library

END_CUT = "lost their end, which does not fit (raise --seq_len)"
TOO_LONG = "too long to keep both prompt and response (raise --seq_len)"
LAST_TURNS_CUT = "lost their last turns, which do not fit (raise --seq_len)"
TEXT_CHANGED = "have text that the chat template changes"

# A Unicode noncharacter: those are reserved for a program's internal use.
_ESCAPE = "\ufdd0"  # inserted where a message contains a special token's text, so that it is encoded as plain text
_RESERVED_CHARS = re.compile(f"[{_ESCAPE}{SEAM}{SHIELD}\ud800-\udfff]")
_READ_KEYS = {"role", "content", "tool_calls", THOUGHT, NO_TARGET, GIVEN, TRANSCRIPT}
_LINE_OF_CODE = re.compile(
    r"\s*(import |from \S+ import |#include|//|@\w|\}|\w+ = |[a-z_][\w. ]*[(\[]|[a-z_].*[:;{]$)", re.M
)


class Encoded(NamedTuple):
    ids: list[int]
    is_target: list[bool]
    cuts: tuple[str, ...] = ()  # how it was truncated to fit, or otherwise changed


def text_backend(tokenizer: Tokenizer, allow_special: bool) -> Any:
    """Under `allow_special`, text that spells a special token becomes its id."""
    if not allow_special:
        return tokenizer.backend
    backend = replace(tokenizer).backend
    backend.encode_special_tokens = False
    return backend


def special_pattern(tokenizer: Tokenizer) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, tokenizer.special_tokens.values())) or "(?!)")  # (?!) never matches


def _template_backend(tokenizer: Tokenizer) -> Any:
    """A tokenizer for rendered templates. It matches special tokens first; its normalizer then drops the escapes."""
    definition = loads(tokenizer.definition) | {"post_processor": None, "truncation": None, "padding": None}
    for token in definition["added_tokens"]:
        if token["special"]:
            token["normalized"] = False
    unescape = {"type": "Replace", "pattern": {"String": _ESCAPE}, "content": ""}
    steps = [unescape, definition["normalizer"]] if definition["normalizer"] else [unescape]
    backend = tokenizers_library().Tokenizer.from_str(
        dumps(definition | {"normalizer": {"type": "Sequence", "normalizers": steps}})
    )
    backend.add_special_tokens([SEAM])
    return backend


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, allow_special: bool = False, date: str = "") -> None:
        """`date` is the day that a template is told; by default today."""
        self.tokenizer = tokenizer
        self._special = re.compile("(?!)") if allow_special else special_pattern(tokenizer)
        letter = tokenizer.letter
        self._adds_space = tokenizer.decode(tokenizer.encode([letter])[0], continues=True) != letter  # SentencePiece
        self._render = None
        self._defaults = dict[str, Any]()
        self._settable = frozenset[str]()
        self._layout_under = lru_cache(64)(self._new_layout)
        backend = text_backend(tokenizer, allow_special)
        if (template := completed_template(tokenizer)) is not None:
            template, self._defaults = split_defaults(template)
            self._render = compile_template(template, date, **tokenizer.role_tokens)
            self._settable = settable_variables(own_template(template))
            backend = _template_backend(tokenizer)
        self._words = WordCache(backend, tokenizer)

    def prompt_ids(
        self,
        messages: Sequence[Message],
        limit: int | None = None,
        tools: list[Any] | None = None,
        template_kwargs: dict[str, Any] | None = None,
    ) -> list[int]:
        """The ids that precede the next response, without the oldest turns if they would exceed `limit`.

        If the last turn is the assistant's, the response continues it. `template_kwargs` are a row's own.
        """
        layout = self._layout(template_kwargs)

        def ids_of(kept: list[Message]) -> list[int]:
            turns = kept if layout is None else with_transcripts_as_turns(kept)
            if turns and turns[-1]["role"] == "assistant":
                return self._begun_ids(turns, tools, template_kwargs)
            if layout is None:
                return self._plain(turns, tools).ids
            escaped = list(map(self._escaped_turn, turns))
            return self._words.encode(layout.prompt(escaped, self._escaped(tools or None)))

        try:
            return ids_of(_latest_turns(messages, lambda kept: limit is None or len(ids_of(kept)) <= limit))
        except BadRow as error:
            raise UserError(f"cannot format the prompt: {error}. Change --system, or give --raw.") from None

    def _layout(self, template_kwargs: dict[str, Any] | None) -> Layout | None:
        """Variables can change what a template drops or rewrites, so each set of them has its own layout."""
        read = {name: value for name, value in (template_kwargs or {}).items() if name in self._settable}
        return self._layout_under(dumps(read, default=str))

    def _new_layout(self, row_kwargs: str) -> Layout | None:
        if self._render is None:
            return None
        variables = self._escaped(self._defaults | loads(row_kwargs))
        return Layout(partial(self._render, **variables), self.tokenizer.stop_tokens)

    def _begun_ids(
        self, turns: list[Message], tools: list[Any] | None, template_kwargs: dict[str, Any] | None
    ) -> list[int]:
        """What would precede the targets in training, whatever the rest of the response."""
        begun = turns[-1]["content"]
        layout = self._layout(template_kwargs)
        if layout and "<think>" in begun and "</think>" not in begun:  # A template would close or double it.
            prompt = layout.prompt(list(map(self._escaped_turn, turns[:-1])), self._escaped(tools or None))
            if prompt.rstrip().endswith("<think>"):
                begun = re.sub(r"<think>\n?", "", begun, count=1)
            return self._words.encode(prompt + "<think>".join(map(self._escaped, begun.split("<think>"))))
        context = [turn | {NO_TARGET: IN_PROMPT} if turn["role"] == "assistant" else turn for turn in turns]
        whole = joined(context, [{"role": "assistant", "content": f" {self.tokenizer.letter}"}])
        (row,) = self.encode(Conversation(whole, tools or None, template_kwargs=template_kwargs))
        return row.ids[: row.is_target.index(True)]

    def question_ids(self, text: str) -> list[int]:
        return self.prompt_ids([{"role": "user", "content": text}])

    def unread_keys(self, conversation: Conversation) -> set[str]:
        keys = set().union(*conversation.messages) - _READ_KEYS
        template = own_template(self.tokenizer.chat_template or "")
        return {key for key in keys if not re.search(rf"""(?<!call|tool|tion)[.'"]{re.escape(key)}\b""", template)}

    def count_unread_kwargs(self, template_kwargs: dict[str, Any] | None, report: Report) -> None:
        """Those of a row that the template never reads, or that only stockpot may set."""
        for name in template_kwargs or {}:
            if name not in self._settable:
                report.count(f"have `{name}` in chat_template_kwargs, which has no effect in this model's format")

    def encode(self, conversation: Conversation, limit: int | None = None) -> list[Encoded]:
        """One row, or several if the template rewrites earlier responses. The targets are each response and its stop
        token."""
        layout = self._layout(conversation.template_kwargs)
        if layout is None:
            rows = [self._plain(conversation.messages, conversation.tools)]
        else:
            messages = list(map(self._escaped_turn, with_transcripts_as_turns(conversation.messages)))
            if layout.closes_thought and (self._defaults or conversation.template_kwargs):
                messages = list(map(without_empty_thought, messages))  # Data for this mode may repeat the prompt's.
            rows = []
            for row in layout.rows(messages, self._escaped(conversation.tools)):
                cuts = () if _has_all_text(row.text, messages[: row.turns[-1] + 1]) else (TEXT_CHANGED,)
                rows.append(self._templated(_past_given_text(row, messages))._replace(cuts=cuts))
        rows = [fitted(row, self.tokenizer.stop_ids, limit) for row in rows]
        if kept := [row for row in rows if TOO_LONG not in row.cuts]:
            return [row._replace(cuts=(*row.cuts, LAST_TURNS_CUT)) for row in kept] if len(kept) < len(rows) else kept
        return rows[:1]

    def _plain(self, messages: list[Message], tools: list[Any] | None) -> Encoded:
        """Prompt and response are encoded separately, so no token can span the two."""
        messages = all_in_text(messages, tools)
        ids = self.tokenizer.start_ids
        waiting = []
        is_target = [False] * len(ids)
        for message in messages:
            if message["role"] != "assistant":
                waiting.append(message["content"])
                continue
            prompt = "\n\n".join(waiting)
            prompt_ids = self._words.encode(prompt)
            if given := message.get(GIVEN):
                thought, _, rest = message["content"].partition(given)
                prompt_ids += self._plain_response(prompt, thought + given)
                response_ids = self._continuation(rest)
            else:
                response_ids = self._plain_response(prompt, message["content"])
            response_ids += self.tokenizer.stop_ids[:1]
            ids = ids + prompt_ids + response_ids
            waiting = []
            is_target += [False] * len(prompt_ids) + [NO_TARGET not in message] * len(response_ids)
        unanswered = self._words.encode("\n\n".join(waiting)) if waiting else []
        return Encoded(ids + unanswered, is_target + [False] * len(unanswered))

    def _plain_response(self, prompt: str, response: str) -> list[int]:
        """Prose follows its prompt after one space. Code is joined to it as it is."""
        begins_line = prompt.rstrip(" \t").endswith("\n")
        is_indented_by_prompt = begins_line and prompt.endswith(("  ", "\t"))
        is_code = is_indented(response) or is_indented_by_prompt or (begins_line and _LINE_OF_CODE.match(response))
        if not is_code:
            return self._words.encode(response.lstrip() if self._adds_space else " " + response.lstrip())
        return self._continuation(response)

    def _continuation(self, text: str) -> list[int]:
        if self._adds_space:  # but only at the start of a text
            return self._words.encode(PLACEHOLDER + text)[len(self._words.encode(PLACEHOLDER)) :]
        return self._words.encode(text)

    def _escaped_turn(self, message: Message) -> Message:
        escaped = {key: self._escaped(value) for key, value in message.items()}
        if message["role"] == "assistant" and has_thought(message["content"]):  # these tags are meant as tokens
            escaped["content"] = re.sub(f"<{_ESCAPE}(?=/?think>)", "<", escaped["content"])
        return escaped

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            text = value if value.isascii() else _RESERVED_CHARS.sub("\ufffd", value)
            return self._special.sub(lambda token: token[0][0] + _ESCAPE + token[0][1:], text)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return [self._escaped(item) for item in value] if isinstance(value, list) else value

    def _templated(self, row: RowText) -> Encoded:
        stop_ids = self.tokenizer.stop_ids
        if row.starts != sorted(set(row.starts)) or row.starts[-1] >= len(row.text):
            raise BadRow("the chat template leaves out a response")
        ids, index_of = self._words.encode_with_places(row.text, row.starts, row.ends[:-1])
        is_target = [False] * len(ids)
        firsts = [index_of[start] for start in row.starts]
        for turn, (first, bound) in enumerate(zip(firsts, [*firsts[1:], len(ids)], strict=True)):
            response = ids[first:bound]
            stop = min((first + response.index(number) + 1 for number in stop_ids if number in response), default=None)
            if stop is None and turn == len(firsts) - 1:  # the template ends a turn with plain text
                ids = ids + stop_ids[:1]
                stop = len(ids)
            elif stop is None:
                stop = min(bound, index_of.get(row.ends[min(turn, len(row.ends) - 1)], bound))
            is_target[first:stop] = [True] * (stop - first)
        return Encoded(ids, is_target)


def fitted(row: Encoded, stop_ids: Sequence[int], limit: int | None) -> Encoded:
    """Ends a long row after the last response that fits with its stop token. If none does, it keeps no targets.

    Nothing before a target is ever cut, since any earlier turn may hold the instruction that it follows.
    """
    ids, is_target, cuts = row
    if limit is None or not any(is_target[limit:]):
        return Encoded(ids[:limit], is_target[:limit], cuts)
    end = next((n for n in range(limit, 1, -1) if is_target[n - 1] and ids[n - 1] in stop_ids), None)
    if end is None:
        return Encoded(ids[:limit], [False] * limit, (TOO_LONG,))
    return Encoded(ids[:end], is_target[:end], (*cuts, LAST_TURNS_CUT))


def _past_given_text(row: RowText, messages: list[Message]) -> RowText:
    """Where the prompt has begun a response, its targets start later."""
    starts = []
    for turn, start in zip(row.turns, row.starts, strict=True):
        given = messages[turn].get(GIVEN, "").lstrip()
        place = row.text.find(given, start)
        starts.append(start if place < 0 else place + len(given))
    return row._replace(starts=starts)


def _has_all_text(text: str, messages: Sequence[Message]) -> bool:
    for message in messages:
        said = message["content"].rpartition("</think>")[2].strip()
        if said not in text and dumps(said, ensure_ascii=False)[1:-1] not in text:
            return False
    return True


def _latest_turns(messages: Sequence[Message], fits: Callable[[list[Message]], bool]) -> list[Message]:
    """The system prompt and as many of the latest exchanges as fit: the last one, if none does."""
    system = [message for message in messages[:1] if message["role"] == "system"]
    cuts = [len(system), *(i for i, message in enumerate(messages) if message["role"] == "user" and i > len(system))]
    first_fit = bisect_left(cuts[:-1], True, key=lambda cut: fits([*system, *messages[cut:]]))
    return [*system, *messages[cuts[first_fit] :]]
