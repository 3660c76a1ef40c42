"""The data of reinforcement learning: prompts, held in memory, with some held out."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import core
from core import Settings, UserError
from loaders.account import Account
from loaders.cache import cache_dir_of
from loaders.cells import BadRow, EmptyRow
from loaders.chat import ChatFormat
from loaders.choices import data_choices
from loaders.examples import Reading
from loaders.plan import machine_of
from loaders.prompts import Prompt, prompt_of, prompt_records, require_answer
from loaders.source import Source

_MOST_ROW_CHARS = 2**29  # of a source


class EncodedPrompt(NamedTuple):
    prompt: Prompt
    ids: list[int]
    key: str  # a digest of the ids; the lowest are held out


class Questions:
    """As `core.Rows`, a row is a completion: each question stands for `group_size` rows, which it is yet to get."""

    def __init__(self, sources: Sequence[Source], tokenizer: core.Tokenizer, settings: Settings, room: int) -> None:
        """A prompt of more than `room` tokens is dropped: a part of it would be another question."""
        if any(source.weight is not None for source in sources):
            raise UserError("all prompts are asked equally often, whatever their source: leave out the weights.")
        self.choices = data_choices(settings, tokenizer)  # `core.Run` keeps them
        self._settings, self.room, self._tokenizer = settings, room, tokenizer
        self._chat = ChatFormat(tokenizer, settings.allow_special, self.choices["template_date"])
        self._reading = Reading(
            prompt_field=settings.prompt_field, response_field=settings.response_field,
            skip_bad_rows=settings.skip_bad_rows, allow_special=settings.allow_special,
        )  # fmt: skip
        sources = [replace(source, val_path=settings.val_data) for source in sources]
        for source in sources:
            source.say_files()
        given = [question for source in sources for question in self._read(source)]
        validating = sources[:1] if settings.val_data else sources
        own = [question for source in validating if source.validation for question in self._read(source.validation)]

        distinct = {question.key: question for question in own or given}
        n_held = settings.val_docs if own else min(settings.val_docs, max(1, len(distinct) // 10))
        self.held_out = [distinct[key] for key in sorted(distinct)[:n_held]]
        unseen = {question.key for question in own or self.held_out}
        self.trained = [question for question in given if question.key not in unseen]
        if not self.trained:
            raise UserError("no prompt is left once those for validation are held out: give more, or other --val_data.")
        if own and len(self.trained) < len(given):
            core.warn(f"{len(given) - len(self.trained):,} prompts are not trained on: the validation data has them.")
        core.say(f"prompts   {len(self.trained):,} to train on, and {len(self.held_out):,} held out")
        self.fingerprint = fingerprint_of(self.trained)

    def _read(self, source: Source) -> list[EncodedPrompt]:
        questions, account, n_chars = [], Account(), 0
        for record in prompt_records(source, self._reading, cache_dir_of(self._settings), account):
            try:
                questions.append(self._question(prompt_of(record, source, self._reading, account)))
            except (BadRow, EmptyRow) as error:
                self._reading.drop(record, error, account)
            if (n_chars := n_chars + len(str(record.columns))) > _MOST_ROW_CHARS:
                raise UserError(f"{source.path} has over {_MOST_ROW_CHARS:,} characters: give a part of it.")
        if self._settings.reward:
            account.names.pop("unread columns", None)  # the function gets them all
        account.warn(source.path)
        if not questions:
            raise UserError(f"no prompt in {source.path} is left: check the data.")
        return questions

    def _question(self, prompt: Prompt) -> EncodedPrompt:
        if not self._settings.reward:
            require_answer(prompt, has_own_reward=False)
        messages = prompt.messages
        if self._settings.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._settings.system}, *messages]
        ids = self._chat.prompt_ids(messages, tools=prompt.tools)
        if len(ids) > self.room:
            raise EmptyRow(f"over {self.room:,} tokens, which is --seq_len less --max_new_tokens")
        return EncodedPrompt(prompt, ids, core.digest(repr(ids)))

    def at(self, number: int) -> EncodedPrompt:
        """Each epoch asks them in a new order."""
        return self.trained[core.shuffled(number, len(self.trained), self._settings.seed)]

    def __len__(self) -> int:
        return len(self.trained) * self._settings.group_size

    def __getitem__(self, number: int) -> core.Row:
        """The prompt alone. It has positions, as the rows that are trained on will."""
        ids = np.array(self.at(number // self._settings.group_size).ids)
        return core.Row(ids, np.full_like(ids, core.IGNORE), np.arange(len(ids)))

    @property
    def longest(self) -> int:
        return max(len(question.ids) for question in (*self.trained, *self.held_out))

    def print_plan(self) -> None:
        settings, first = self._settings, self.trained[0]
        plan = core.trial_plan(settings, len(self))
        n_prompts = f"{plan.step_rows / settings.group_size:g} prompts x {settings.group_size} completions"
        core.say(f"sampling  {n_prompts} a step, each of at most {settings.max_new_tokens} tokens")
        core.say(f"reward    {settings.reward or 'exact match with the answer'}")
        text = self._tokenizer.backend.decode(first.ids, skip_special_tokens=False)
        if not settings.reward:
            text += f"[[{first.prompt.answer}]]"
        legend = "" if settings.reward else ", with its answer between [[ and ]]"
        core.say(f"example   a prompt{legend}:\n  | " + text[:3000].replace("\n", "\n  | "))


def fit_step(settings: Settings) -> None:
    """Turns `prompts_per_step` into the settings by which `core.Run` sizes a step."""
    group_tokens = settings.group_size * settings.seq_len
    if settings.global_tokens:
        core.fill_in(settings, prompts_per_step=max(1, settings.global_tokens // group_tokens))
    core.fill_in(settings, prompts_per_step=32 if machine_of(settings) == "cuda" else 8)
    settings.global_tokens = settings.prompts_per_step * group_tokens
    if settings.batch_size and not settings.grad_accum_steps:  # one that left a remainder would change the step
        own_rows = math.ceil(settings.prompts_per_step * settings.group_size / core.planned_ranks(settings))
        settings.batch_size = max(n for n in range(1, min(settings.batch_size, own_rows) + 1) if own_rows % n == 0)
    if (step_rows := core.trial_plan(settings, None).step_rows) < settings.group_size and settings.grad_accum_steps:
        raise UserError(f"a step of {step_rows} completions holds no whole group: leave out --grad_accum_steps.")


def fingerprint_of(questions: Sequence[EncodedPrompt]) -> str:
    return core.digest(*(f"{question.key} {question.prompt.answer!a}" for question in questions))
