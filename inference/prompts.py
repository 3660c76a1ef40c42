"""Reads the prompts that `sample.py` is given, and encodes them as the model met them in training."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import core
from core import UserError
from inference.tools import Toolbox, ToolUse
from loaders.encode.chat import ChatFormat
from loaders.encode.examples import Reading
from loaders.prompts import Prompt, read_prompts
from loaders.read.data_files import EXTRACTED_KINDS, Formats
from loaders.read.readers import ReadOptions, Record
from loaders.read.report import Report
from loaders.read.source import Source
from loaders.read.source_flags import held_out_part
from loaders.read.turns import Message
from runtime.files import guess_encoding


def open_prompts(sources: Sequence[Source], reading: Reading) -> Iterator[Prompt]:
    """Streams the sources' prompts. This call reads local files through, so that a bad row is found at once."""

    def read(source: Source, warns: bool) -> Iterator[Prompt]:
        report = Report()
        with tempfile.TemporaryDirectory() as cache:
            yield from read_prompts(source, reading, Path(cache), report)
        if warns:
            report.warn(source.path)

    parts = [held_out_part(source) for source in sources]
    for part in parts:
        part.say_files("prompts")
        if not part.is_on_hub and not sum(1 for _ in read(part, warns=True)):
            raise UserError(f"{part.path} holds no prompts: give one on each line, or in a column 'prompt'.")
    return (prompt for part in parts for prompt in read(part, warns=part.is_on_hub))


def read_prompt_file(path: str, encoding: str, markup: bool = False) -> str:
    """Returns the file's whole text, or a page's main text. Without an `encoding`, it guesses one."""
    if Formats(markup=markup).kind_of(Path(path)) in EXTRACTED_KINDS:
        return _document_text(Source(path, encoding=encoding, formats=Formats(markup=markup)))
    content = Path(path).read_bytes()
    chosen = encoding or guess_encoding(content)
    try:
        text = content.decode(chosen).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        name = chosen.removesuffix("-sig")
        raise UserError(f"{path}, line {line}: a byte that is not {name}: fix it, or give its --encoding.") from None
    except (UnicodeError, LookupError):
        raise UserError(f"cannot read {path} as {chosen}: give its --encoding.") from None
    if not encoding and chosen != "utf-8-sig":
        core.warn(f"{path} is read as {chosen}, a guess: if it is wrong, give --encoding.")
    return re.sub("\r\n?", "\n", text).removesuffix("\n")  # An editor adds that newline.


def _document_text(source: Source) -> str:
    report = Report()
    with tempfile.TemporaryDirectory() as cache:
        records = list(source.records(Path(cache), ReadOptions(report=report), interleaved=False))
    if not records:
        raise UserError(f"{source.path} gives no prompt ({', '.join(report.lines())}): give another file.")
    report.warn("--prompt_file")
    documents = groupby(records, key=lambda record: record.place)  # A long one comes in pieces.
    return "\n\n".join("".join(record.columns["text"] for record in pieces) for _, pieces in documents)


def text_prompt(text: str) -> Prompt:
    return Prompt([{"role": "user", "content": text}], None, True, "", Record("--prompt", "", {}))


def chat_prompt(turns: list[Message]) -> Prompt:
    return Prompt(turns, None, False, "", Record("--chat", "", {}))


@dataclass(kw_only=True)
class PromptEncoder:
    """Encodes a prompt as a text to continue, or in the model's chat format."""

    tokenizer: core.Tokenizer
    context: int
    max_new_tokens: int
    system: str  # for a prompt that has none of its own, as are `tools`
    tools: list[Any]
    toolbox: Toolbox | None = None  # runs those tools, which then replace a prompt's own
    raw: bool  # no prompt is put into the chat format
    allow_special: bool
    report: Report = field(default_factory=Report)  # counts the prompts that were cut

    @property
    def formats_text(self) -> bool:
        """Says whether even a plain text is put into the chat format, as a user's turn."""
        return bool(self.tokenizer.chat_template or self.system or self.tools) and not self.raw

    def text_to_continue(self, prompt: Prompt) -> str | None:
        """Returns None for a prompt that is answered in the chat format."""
        return None if self.formats_text else prompt.text

    def encode(self, prompt: Prompt) -> list[int]:
        text = self.text_to_continue(prompt)
        ids = self._formatted(prompt) if text is None else self.tokenizer.encode_prompt(text)
        if len(ids) > self.context:
            self.report.count(f"have over {self.context} tokens, of which the model reads only the last so many")
        return ids

    @cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self.allow_special)

    def tool_use(self, prompt: Prompt) -> ToolUse | None:
        return self.toolbox.use_after(prompt, self._chat, self.system) if self.toolbox else None

    def _formatted(self, prompt: Prompt) -> list[int]:
        """Encodes the turns, and drops the oldest if they leave no room for the response."""
        if self.raw:
            raise UserError(f"{prompt.record.origin}, {prompt.record.place} is more than a text: leave out --raw.")
        messages = prompt.messages
        if self.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        tools = self.toolbox.offered_in(prompt).tools if self.toolbox else prompt.tools or self.tools
        self._chat.count_unread_kwargs(prompt.template_kwargs, self.report)
        room = self.context - min(self.max_new_tokens, self.context // 2)
        whole = self._chat.prompt_ids(messages, None, tools, prompt.template_kwargs)
        if len(whole) <= room:
            return whole
        ids = self._chat.prompt_ids(messages, room, tools, prompt.template_kwargs)
        if ids != whole:
            self.report.count("lost their oldest turns, to leave room for the response")
        return ids
