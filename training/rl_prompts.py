"""The data of reinforcement learning: prompts, held in memory, with some held out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import core
from core import Settings, UserError
from loaders.encode.chat import ChatFormat
from loaders.encode.examples import Reading
from loaders.prompts import Prompt, prompt_of, prompt_records, require_answer
from loaders.read.report import Report
from loaders.read.source import Source
from loaders.read.values import BadRow, EmptyRow
from runtime.batches import shuffled
from runtime.files import digest
from training.planning import cache_dir_of, draft_plan

_MOST_ROW_CHARS = 2**29  # of a source


class EncodedPrompt(NamedTuple):
    prompt: Prompt
    ids: list[int]
    key: str  # a digest of the ids; the lowest are held out


class Prompts:
    """As `core.Rows`, a row is a completion: each prompt stands for `group_size` rows, which it is yet to get."""

    def __init__(
        self, sources: Sequence[Source], tokenizer: core.Tokenizer, settings: Settings, room: int, template_date: str
    ) -> None:
        """A prompt of more than `room` tokens is dropped: a part of it would be another question."""
        if any(source.weight is not None for source in sources):
            raise UserError("all prompts are asked equally often, whatever their source: leave out the weights.")
        self._settings = settings
        self.room = room
        self._tokenizer = tokenizer
        self._chat = ChatFormat(tokenizer, settings.allow_special, template_date)
        self._reading = Reading(
            prompt_field=settings.prompt_field, response_field=settings.response_field,
            skip_bad_rows=settings.skip_bad_rows, allow_special=settings.allow_special,
        )  # fmt: skip
        sources = [replace(source, val_path=settings.val_data) for source in sources]
        for source in sources:
            source.say_files()
        given = [encoded for source in sources for encoded in self._read(source)]
        validating = sources[:1] if settings.val_data else sources
        own = [encoded for source in validating if source.validation for encoded in self._read(source.validation)]

        distinct = {encoded.key: encoded for encoded in own or given}
        n_held = settings.val_docs if own else min(settings.val_docs, max(1, len(distinct) // 10))
        self.held_out = [distinct[key] for key in sorted(distinct)[:n_held]]
        unseen = {encoded.key for encoded in own or self.held_out}
        self.trained = [encoded for encoded in given if encoded.key not in unseen]
        if not self.trained:
            raise UserError("no prompt is left once those for validation are held out: give more, or other --val_data.")
        if own and len(self.trained) < len(given):
            core.warn(f"{len(given) - len(self.trained):,} prompts are not trained on: the validation data has them.")
        core.say(f"prompts   {len(self.trained):,} to train on, and {len(self.held_out):,} held out")
        self.fingerprint = fingerprint_of(self.trained)

    def _read(self, source: Source) -> list[EncodedPrompt]:
        encoded_prompts = []
        report = Report()
        n_chars = 0
        for record in prompt_records(source, self._reading, cache_dir_of(self._settings), report):
            try:
                encoded_prompts.append(self._encode(prompt_of(record, source, self._reading, report)))
            except (BadRow, EmptyRow) as error:
                self._reading.drop(record, error, report)
            if (n_chars := n_chars + len(str(record.columns))) > _MOST_ROW_CHARS:
                raise UserError(f"{source.path} has over {_MOST_ROW_CHARS:,} characters: give a part of it.")
        if self._settings.reward:
            report.names.pop("unread columns", None)  # the function gets them all
        report.warn(source.path)
        if not encoded_prompts:
            raise UserError(f"no prompt in {source.path} is left: check the data.")
        return encoded_prompts

    def _encode(self, prompt: Prompt) -> EncodedPrompt:
        if not self._settings.reward:
            require_answer(prompt, has_own_reward=False)
        messages = prompt.messages
        if self._settings.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._settings.system}, *messages]
        ids = self._chat.prompt_ids(messages, tools=prompt.tools)
        if len(ids) > self.room:
            raise EmptyRow(f"over {self.room:,} tokens, which is --seq_len less --max_new_tokens")
        return EncodedPrompt(prompt, ids, digest(repr(ids)))

    def at(self, number: int) -> EncodedPrompt:
        """Each epoch asks them in a new order."""
        return self.trained[shuffled(number, len(self.trained), self._settings.seed)]

    def __len__(self) -> int:
        return len(self.trained) * self._settings.group_size

    def __getitem__(self, number: int) -> core.Row:
        """The prompt alone. It has positions, as the rows that are trained on will."""
        ids = np.array(self.at(number // self._settings.group_size).ids)
        return core.Row(ids, np.full_like(ids, core.IGNORE), np.arange(len(ids)))

    @property
    def longest(self) -> int:
        return max(len(encoded.ids) for encoded in (*self.trained, *self.held_out))

    def print_plan(self) -> None:
        settings = self._settings
        first = self.trained[0]
        plan = draft_plan(settings, len(self))
        n_prompts = f"{plan.step_rows / settings.group_size:g} prompts x {settings.group_size} completions"
        core.say(f"sampling  {n_prompts} a step, each of at most {settings.max_new_tokens} tokens")
        core.say(f"reward    {settings.reward or 'exact match with the answer'}")
        text = self._tokenizer.backend.decode(first.ids, skip_special_tokens=False)
        if not settings.reward:
            text += f"[[{first.prompt.answer}]]"
        legend = "" if settings.reward else ", with its answer between [[ and ]]"
        core.say(f"example   a prompt{legend}:\n  | " + text[:3000].replace("\n", "\n  | "))


def fingerprint_of(encoded_prompts: Sequence[EncodedPrompt]) -> str:
    return digest(*(f"{encoded.key} {encoded.prompt.answer!a}" for encoded in encoded_prompts))
