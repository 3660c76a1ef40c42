"""The data of reinforcement learning: prompts, held in memory, with some held out."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

import core
from core import Settings, UserError
from evals.exact_match import reference_answer
from evals.rewards import EXACT_MATCH, listed_rewards
from inference.tools import Toolbox, ToolUse
from loaders.encode.chat import ChatFormat
from loaders.encode.examples import KWARGS_STAY_UNREAD, Reading
from loaders.prompts import Prompt, content_as_row, prompt_of, prompt_records, require_answer
from loaders.read.dialogues import count_shapes
from loaders.read.report import Report
from loaders.read.source import Source
from loaders.read.values import BadRow, EmptyRow
from loaders.select.selector import SelectOptions, Selector, Split, nothing_left
from loaders.select.sketches import Sketches
from runtime.batches import shuffled
from runtime.files import digest
from runtime.migrations import continued_data, keys_held_by_grpo
from training.eval_tasks import EvalTasks
from training.planning import cache_dir_of, draft_plan
from training.tuning_data import DataDefaults

_MOST_ROW_CHARS = 2**29  # of a source


class EncodedPrompt(NamedTuple):
    prompt: Prompt
    ids: list[int]
    key: str  # a digest of the ids
    tool_use: ToolUse | None = None


class _SourcePrompts(NamedTuple):
    encoded: list[EncodedPrompt | None]  # None where one could not be encoded
    sketches: Sketches
    has_changes: bool  # Whether any row was dropped, changed or of an unusual shape

    def chosen(self, mask: np.ndarray) -> list[EncodedPrompt]:
        return list(filter(None, compress(self.encoded, mask)))


def reward_names(settings: Settings) -> str:
    """The data's answers are the default reward, unless there is a teacher: they may be any prose."""
    return settings.reward or ("" if settings.teacher else EXACT_MATCH)


class Prompts:
    """As `core.Rows`, a row is a completion: each prompt stands for `group_size` rows, which it is yet to get."""

    def __init__(
        self,
        sources: Sequence[Source],
        tokenizer: core.Tokenizer,
        settings: Settings,
        room: int,
        defaults: DataDefaults,
        tasks: EvalTasks,
    ) -> None:
        """A prompt of more than `room` tokens is dropped: a part of it would be another question."""
        if any(source.weight is not None for source in sources):
            raise UserError("all prompts are asked equally often, whatever their source: leave out the weights.")
        self._settings = settings
        self.room = room
        self.are_of_an_earlier_release = bool(defaults.migration)
        self._reads_template_kwargs = defaults.reads_template_kwargs
        self._tokenizer = tokenizer
        self._chat = ChatFormat(tokenizer, settings.allow_special, defaults.template_date)
        rewards = listed_rewards(reward_names(settings)) if reward_names(settings) else []
        self._needs_answers = EXACT_MATCH in rewards
        self._passes_columns = rewards not in ([], [EXACT_MATCH])
        self.toolbox = Toolbox(settings.tools, settings.max_turns) if settings.tools else None
        self._reading = Reading(
            prompt_field=settings.prompt_field, response_field=settings.response_field,
            skip_bad_rows=settings.skip_bad_rows, allow_special=settings.allow_special,
        )  # fmt: skip
        sources = [replace(source, val_path=settings.val_data) for source in sources]
        for source in sources:
            source.say_files()
        cache = cache_dir_of(settings)
        given = [self._read(source) for source in sources]
        validating = sources[:1] if settings.val_data else sources
        own = [
            self._read(source.validation) if source in validating and source.validation else None for source in sources
        ]
        held = [validation or prompts for prompts, validation in zip(given, own, strict=True)]
        splits = [
            Split(source, prompts.sketches, cache, validation.sketches if validation else None)
            for source, prompts, validation in zip(sources, given, own, strict=True)
        ]
        for split in splits:
            if split.holds_out and any(own):
                split.keep_held_out(split.val, np.zeros(len(split.val), bool))
        if defaults.migration:
            self.held_out = _stored_held_out(splits, held, settings.val_docs, any(own))
        else:
            scored = [e for s, p in zip(splits, held, strict=True) for e in p.chosen(s.scored(settings.val_docs))]
            self.held_out = sorted({e.key: e for e in scored}.values(), key=lambda e: e.key)[: settings.val_docs]

        selector = Selector(splits, replace(SelectOptions.from_settings(settings), tasks=tasks.contents), cache)
        self.trained: list[EncodedPrompt] = []
        for split, prompts in zip(splits, given, strict=True):
            self.trained += prompts.chosen(selector.trained(split, split.first))
            split.report.warn(split.source.path)
        if not self.trained:
            raise nothing_left(splits[0])
        if not self.held_out:
            raise UserError("one distinct prompt is too few to hold any out: give more, or --val_data.")
        n_held = sum(split.val.count(split.is_held) for split in splits)
        scored_part = f", of which {len(self.held_out):,} are scored" if n_held > len(self.held_out) else ""
        core.say(f"prompts   {len(self.trained):,} to train on, and {n_held:,} held out{scored_part}")
        self.fingerprint = fingerprint_of(self.trained)
        self._epoch_prompts = len(self.trained)
        if defaults.migration:  # A stored run's epoch keeps its length, and so its schedule does.
            unseen = {e.key for split, prompts in zip(splits, held, strict=True) for e in prompts.chosen(split.is_held)}
            before = [e for prompts in given for e in prompts.encoded if e and e.key not in unseen]
            is_read_otherwise = any(prompts.has_changes for prompts in given)
            self.fingerprint, _ = continued_data(
                defaults.migration, self.fingerprint, "", fingerprint_of(before), is_read_otherwise
            )
            self._epoch_prompts = max(len(before), len(self.trained))

    def _read(self, source: Source) -> _SourcePrompts:
        encoded_prompts: list[EncodedPrompt | None] = []
        contents = []
        report = Report()
        shapes = Report()
        n_chars = 0
        for record in prompt_records(source, self._reading, cache_dir_of(self._settings), report):
            try:
                prompt = prompt_of(record, source, self._reading, report)
                if prompt.template_kwargs and not self._reads_template_kwargs:  # Its held-out set goes by the ids.
                    report.count(KWARGS_STAY_UNREAD)
                    prompt = prompt._replace(template_kwargs=None)
                as_row = content_as_row(record, self._reading) if source.template else None
                contents.append(as_row or prompt.content)
                encoded_prompts.append(None)  # It counts toward what is held out, even if it is too long here.
                encoded_prompts[-1] = self._encode(prompt)
                count_shapes(prompt.messages, prompt.tools, shapes)
                self._chat.count_unread_kwargs(prompt.template_kwargs, report)
            except (BadRow, EmptyRow) as error:
                self._reading.drop(record, error, report)
            if (n_chars := n_chars + len(str(record.columns))) > _MOST_ROW_CHARS:
                raise UserError(f"{source.path} has over {_MOST_ROW_CHARS:,} characters: give a part of it.")
        if self._passes_columns:
            report.names.pop("unread columns", None)  # the function gets them all
        report.warn(source.path)
        if not any(encoded_prompts):
            raise UserError(f"no prompt in {source.path} is left: check the data.")
        sketches = Sketches.of(contents)
        sketches.n_documents[:] = [encoded is not None for encoded in encoded_prompts]
        return _SourcePrompts(encoded_prompts, sketches, bool(report.counts or shapes.counts))

    def _encode(self, prompt: Prompt) -> EncodedPrompt:
        if self._needs_answers:
            require_answer(prompt, has_own_reward=False)
        if self.toolbox:
            prompt = self.toolbox.offered_in(prompt)
        messages = prompt.messages
        if self._settings.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._settings.system}, *messages]
        ids = self._chat.prompt_ids(messages, tools=prompt.tools, template_kwargs=prompt.template_kwargs)
        if len(ids) > self.room:
            raise EmptyRow(f"over {self.room:,} tokens, which is --seq_len less --max_new_tokens")
        tool_use = self.toolbox.use_after(prompt, self._chat, self._settings.system) if self.toolbox else None
        return EncodedPrompt(prompt, ids, digest(repr(ids)), tool_use)

    def at(self, number: int) -> EncodedPrompt:
        """Each epoch asks them in a new order."""
        return self.trained[shuffled(number, len(self.trained), self._settings.seed)]

    def __len__(self) -> int:
        return self._epoch_prompts * self._settings.group_size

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
        if self.toolbox:
            core.say(f"tools     {self.toolbox}")
        text = self._tokenizer.backend.decode(first.ids, skip_special_tokens=False)
        if len(text) > 3000:
            text = f"{text[:2000]} ... {text[-1000:]}"
        legend = ""
        if self._needs_answers:
            text += " or ".join(f"[[{reference_answer(answer)[:200]}]]" for answer in first.prompt.accepted[:8])
            legend = ", with the value that its answer must have between [[ and ]]"
        core.say(f"example   a prompt{legend}:\n  | " + text.replace("\n", "\n  | "))


def _stored_held_out(
    splits: Sequence[Split], held: Sequence[_SourcePrompts], val_docs: int, has_own_validation: bool
) -> list[EncodedPrompt]:
    """A run from an earlier release goes on with the prompts that it held out."""
    by_key = {
        encoded.key: encoded
        for split, prompts in zip(splits, held, strict=True)
        for encoded in prompts.chosen(split.is_held | (not has_own_validation))
    }
    keys = keys_held_by_grpo(list(by_key), val_docs, has_own_validation)
    if not has_own_validation:
        for split, prompts in zip(splits, held, strict=True):
            own_keys = [encoded.key if encoded else "" for encoded in prompts.encoded]
            split.keep_held_out(split.val, np.isin(own_keys, keys))
    return [by_key[key] for key in keys]


def fingerprint_of(encoded_prompts: Sequence[EncodedPrompt]) -> str:
    return digest(*(f"{encoded.key} {encoded.prompt.answer!a}" for encoded in encoded_prompts))
