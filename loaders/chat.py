"""The one place where a conversation becomes ids and targets, for training, evaluation and sampling alike.

A tokenizer with a chat template gives the `chat` format, and one without gives `plain`. So a checkpoint, which carries
its tokenizer, carries its format.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from json import dumps, loads
from typing import Any, NamedTuple

import core
from interop.tokenizer_files import role_tokens
from loaders.shapes import BadRow, Conversation, Message
from loaders.templates import CHATML, compile_template

RESPONSE_CUT = "lost the end of their response"

# Unicode noncharacters, which are reserved for a program's internal use.
_ESCAPE = "\ufdd0"  # inserted where a message contains a special token's text, so that it is encoded as plain text
_SEAM = "\ufdd1"  # forces a boundary between tokens
_PLACEHOLDER = "\ufdd2"  # stands in for a turn, to see where the template puts it


class Encoded(NamedTuple):
    ids: list[int]
    is_target: list[bool]
    cuts: tuple[str, ...] = ()  # how it was truncated to fit


def with_format(tokenizer: core.Tokenizer, form: str) -> core.Tokenizer:
    """The tokenizer that a model tuned in the `plain` or `chat` format carries."""
    if form == "plain":
        if tokenizer.eos_id is None:
            raise core.UserError("the tokenizer has no EOS, so a plain response could not stop: give --format=chat.")
        return replace(tokenizer, chat_template=None, adds_bos=tokenizer.bos_id is not None)
    if tokenizer.chat_template is None:
        backend = replace(tokenizer).backend  # of a copy, because it is modified below
        backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
        template = "{{ bos_token }}" + CHATML if tokenizer.adds_bos else CHATML
        tokenizer = replace(tokenizer, definition=backend.to_str(), chat_template=template)
    # Whatever special token the template puts after a response is the one that ends a turn.
    with suppress(BadRow):
        text = ChatFormat(tokenizer)._text([{"role": role, "content": _PLACEHOLDER} for role in ("user", "assistant")])
        after = text.rpartition(_PLACEHOLDER)[2].lstrip()
        for number, token in tokenizer.special_tokens.items():
            if after.startswith(token) and number not in tokenizer.stop_ids:
                return replace(tokenizer, extra_stop_ids=(*tokenizer.extra_stop_ids, number))
    return tokenizer


def _template_backend(tokenizer: core.Tokenizer) -> Any:
    """A tokenizer for rendered templates. It matches special tokens first; its normalizer then drops the escapes."""
    definition = loads(tokenizer.definition) | {"post_processor": None, "truncation": None, "padding": None}
    for token in definition["added_tokens"]:
        if token["special"]:
            token["normalized"] = False
    unescape = {"type": "Replace", "pattern": {"String": _ESCAPE}, "content": ""}
    steps = [unescape, definition["normalizer"]] if definition["normalizer"] else [unescape]
    backend = core.tokenizers_library().Tokenizer.from_str(
        dumps(definition | {"normalizer": {"type": "Sequence", "normalizers": steps}})
    )
    backend.add_special_tokens([_SEAM])
    return backend


class ChatFormat:
    def __init__(self, tokenizer: core.Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._adds_space = tokenizer.decode(tokenizer.encode(["a"])[0], continues=True) != "a"  # as SentencePiece does
        if tokenizer.chat_template is None:
            return
        self._backend = _template_backend(tokenizer)
        any_special = "|".join(map(re.escape, tokenizer.special_tokens.values()))
        self._special = re.compile(any_special or "(?!)")  # (?!) never matches
        self._render = compile_template(tokenizer.chat_template, **role_tokens(tokenizer))

    def prompt_ids(self, messages: Sequence[Message], limit: int | None = None) -> list[int]:
        """The ids that precede the next response, without the oldest turns if they would exceed `limit`."""

        def ids_of(kept: list[Message]) -> list[int]:
            if self.tokenizer.chat_template is None:
                return self._plain(kept).ids
            return self._backend.encode(self._text(self._escaped(kept), prompting=True)).ids

        try:
            return ids_of(_latest_turns(messages, lambda kept: limit is None or len(ids_of(kept)) <= limit))
        except BadRow as error:
            raise core.UserError(f"cannot format the prompt: {error}. Change --system, or give --raw.") from None

    def question_ids(self, text: str) -> list[int]:
        return self.prompt_ids([{"role": "user", "content": text}])

    def encode(self, conversation: Conversation, limit: int | None = None) -> Encoded:
        """The targets are each response and its stop token. To fit `limit`, the oldest turns go first, then the
        start of the prompt, and only then the end of the response, which then has no stop token."""
        messages, tools = self._with_tools_spelled_out(conversation)
        cuts = []
        ids, is_target, _ = self._whole(messages, tools)
        if limit is None or len(ids) <= limit:
            return Encoded(ids, is_target)
        kept = _latest_turns(messages, lambda shorter: len(self._whole(shorter, tools).ids) <= limit)
        if len(kept) < len(messages):
            ids, is_target, _ = self._whole(kept, tools)
            cuts.append("lost their oldest turns")
        n_prompt = is_target.index(True)
        excess = min(len(ids) - limit, n_prompt - limit // 4)  # the prompt keeps a quarter of the row
        if excess > 0:
            blank = self._whole([m | {"content": _PLACEHOLDER} if m["role"] == "user" else m for m in kept], tools).ids
            n_header = core.shared_length(ids, blank)
            start = min(n_header, (n_prompt - excess) * 3 // 4)  # keep the template's header, but leave room for text
            del ids[start : start + excess], is_target[start : start + excess]
            cuts.append("lost the start of their prompt")
        if any(is_target[limit:]):
            cuts.append(RESPONSE_CUT)
        return Encoded(ids[:limit], is_target[:limit], tuple(cuts))

    def _with_tools_spelled_out(self, conversation: Conversation) -> tuple[list[Message], list[Any] | None]:
        """Writes tools and calls into the text if the template ignores them: a call would become an empty response."""
        messages, tools, template = conversation.messages, conversation.tools, self.tokenizer.chat_template or ""

        def tagged(tag: str, value: object) -> str:
            return f"<{tag}>\n{dumps(value, ensure_ascii=False)}\n</{tag}>"

        def spelled(message: Message) -> Message:
            calls = [tagged("tool_call", call["function"]) for call in message.get("tool_calls", ())]
            return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}

        if "tool_calls" not in template:
            messages = list(map(spelled, messages))
        if tools and "tools" not in template:
            own = [message["content"] for message in messages[:1] if message["role"] == "system"]
            messages = [
                {"role": "system", "content": "\n\n".join([*own, tagged("tools", tools)])},
                *messages[len(own) :],
            ]
        return messages, tools

    def _whole(self, messages: list[Message], tools: list[Any] | None) -> Encoded:
        if self.tokenizer.chat_template is None:
            return self._plain(messages)
        return self._templated(self._escaped(messages), self._escaped(tools))

    def _plain(self, messages: Sequence[Message]) -> Encoded:
        """Prompt and response are encoded separately, so no token can span the two."""
        ids, waiting = self.tokenizer.start_ids, []
        is_target = [False] * len(ids)
        for message in messages:
            if message["role"] != "assistant":
                waiting.append(message["content"])
                continue
            response = message["content"].lstrip()
            if not self._adds_space:
                response = " " + response
            prompt_ids, response_ids = self.tokenizer.encode(["\n\n".join(waiting), response])
            response_ids += self.tokenizer.stop_ids[:1]
            ids, waiting = ids + prompt_ids + response_ids, []
            is_target += [False] * len(prompt_ids) + [True] * len(response_ids)
        unanswered = self.tokenizer.encode(["\n\n".join(waiting)])[0] if waiting else []
        return Encoded(ids + unanswered, is_target + [False] * len(unanswered))

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            text = re.sub(f"[{_ESCAPE}{_SEAM}\ud800-\udfff]", "\ufffd", value)
            return self._special.sub(lambda token: token[0][0] + _ESCAPE + token[0][1:], text)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return [self._escaped(item) for item in value] if isinstance(value, list) else value

    def _text(self, messages: list[Message], tools: list[Any] | None = None, prompting: bool = False) -> str:
        return self._render(messages=messages, tools=tools, add_generation_prompt=prompting)

    def _response_start(self, text: str, messages: list[Message], tools: list[Any] | None, turn: int) -> int:
        with suppress(BadRow):
            prompt = self._text(messages[:turn], tools, prompting=True)
            if turn and text.startswith(prompt):
                return len(prompt)
        # The template rewrites earlier turns. The response starts where the text changes if it alone is replaced.
        changed = [*messages[:turn], {"role": "assistant", "content": _PLACEHOLDER}, *messages[turn + 1 :]]
        return core.shared_length(text, self._text(changed, tools))

    def _templated(self, messages: list[Message], tools: list[Any] | None) -> Encoded:
        text, stop_ids = self._text(messages, tools), self.tokenizer.stop_ids
        turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        starts = [self._response_start(text, messages, tools, turn) for turn in turns]
        if starts != sorted(set(starts)) or starts[-1] >= len(text):
            raise BadRow("the chat template leaves out a response")
        ids, begins, ends = self._tokens(text, starts)
        is_target = [False] * len(ids)
        firsts = [bisect_right(ends, start) for start in starts]
        for turn, first, bound in zip(turns, firsts, [*firsts[1:], len(ids)], strict=True):
            stop = next((index + 1 for index in range(first, bound) if ids[index] in stop_ids), None)
            if stop is None:  # the template ends a turn with plain text, and no stop token
                stop = min(bound, bisect_left(begins, len(self._text(messages[: turn + 1], tools))))
                if turn == turns[-1]:
                    ids, stop = ids[:stop] + stop_ids[:1], stop + len(stop_ids[:1])
            is_target[first:stop] = [True] * (stop - first)
        return Encoded(ids, is_target[: len(ids)])

    def _tokens(self, text: str, starts: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
        """Ids and their character offsets. A response begins at each of `starts`, so no token may span one."""
        encoding = self._backend.encode(text)
        ids, spans = encoding.ids, encoding.offsets
        ends = [end for _, end in spans]
        seams = [s for s in starts if (index := bisect_right(ends, s)) < len(spans) and spans[index][0] < s]
        if seams:
            pieces = [text[start:stop] for start, stop in zip([0, *seams], [*seams, len(text)], strict=True)]
            encoding, seam_id = self._backend.encode(_SEAM.join(pieces)), self._backend.token_to_id(_SEAM)
            ids, spans, shift = [], [], 0
            for number, (begin, end) in zip(encoding.ids, encoding.offsets, strict=True):
                if number == seam_id:
                    shift += 1
                else:
                    ids.append(number)
                    spans.append((begin - shift, end - shift))
        return ids, [begin for begin, _ in spans], [end for _, end in spans]


def _latest_turns(messages: Sequence[Message], fits: Callable[[list[Message]], bool]) -> list[Message]:
    """The system prompt and as many of the latest exchanges as fit: the last one, if none does."""
    system = [message for message in messages[:1] if message["role"] == "system"]
    cuts = [len(system), *(i for i, message in enumerate(messages) if message["role"] == "user" and i > len(system))]
    first_fit = bisect_left(cuts[:-1], True, key=lambda cut: fits([*system, *messages[cut:]]))
    return [*system, *messages[cuts[first_fit] :]]
