"""Continues many prompts by continuous batching: a row that has finished gives its slot to the next prompt."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple
from weakref import WeakSet

import torch

import core
from inference.backbone import Backbone
from inference.decoders import BatchDecoder, RowDecoder, batched_backbone
from inference.sampling import noise_keys
from inference.slots import Admission, Slots
from inference.stops import Stops
from interop.adapter import Adapter
from interop.frozen import CastCopy

_UNBATCHED = WeakSet[core.LanguageModel]()  # warned of once, though a run generates again and again
MOST_ROWS_ON_A_GPU = 512  # More would gain little speed.
SAMPLING_BYTES_PER_ID = 32  # for each row: its logits, and what sampling makes of them
_WAVE_BATCHES = 16  # prompts are taken in waves of so many batches, which bounds the host's memory


@dataclass(frozen=True, kw_only=True)
class Decoding:
    sampler: core.Sampler
    max_new_tokens: int
    num_samples: int = 1  # of each prompt
    stop: Sequence[str] = ()
    seed: int = 0
    batch_size: int | None = None  # the most rows that are decoded at once; by default what fits
    continues: bool = False  # the text follows its prompt directly, and so keeps a leading space
    compiled: bool = False


class Completion(NamedTuple):
    ids: list[int]  # up to and with the stop token, or the token that completes a stop string
    log_probs: list[float]  # of each id, by the model itself: before the temperature, the penalty and any filter
    text: str  # without the stop token or string
    stop: str  # "eos", "string" or "length"


@dataclass
class _Sample:
    prompt: Sequence[int]
    prompt_number: int
    number: int
    ids: list[int] = field(default_factory=list)  # those that have been read back from the device
    log_probs: list[float] = field(default_factory=list)
    start: int = 0  # the position in its slot of the first token that has not
    result: Completion | None = None


@torch.no_grad()
def complete(
    model: core.LanguageModel,
    tokenizer: core.Tokenizer,
    prompts: Iterable[Sequence[int]],
    decoding: Decoding,
    first_number: int = 0,
    between_steps: Callable[[], object] = lambda: None,
    workspace: "Workspace | None" = None,
) -> Iterator[list[Completion]]:
    """Yields the samples of each prompt, in the order given. The model must be in evaluation mode.

    A sample depends on the seed, its own number and its prompt's, and on its neighbours only through rounding. The
    prompts count from `first_number`, for a caller with a share of them. Past the context, the model reads as
    in `core.generate`: a prompt's last tokens, and then the last three quarters anew.
    """
    stops = Stops(tokenizer, decoding.stop, decoding.continues)
    if not decoding.max_new_tokens:
        yield from ([Completion([], [], "", "length")] * decoding.num_samples for _ in prompts)
        return
    workspace = workspace or Workspace(model)
    workspace.refresh()
    numbered = enumerate(prompts, first_number)
    wave_size = max(1, _WAVE_BATCHES * max(_most_rows(model, decoding), 16) // decoding.num_samples)
    while wave := list(islice(numbered, wave_size)):
        longest = max(len(ids) for _, ids in wave) + decoding.max_new_tokens
        slots = workspace.slots_for(stops.tokenizer, decoding, len(wave) * decoding.num_samples, longest)
        groups = [[_Sample(ids, number, n) for n in range(decoding.num_samples)] for number, ids in wave]
        yield from _Scheduler(slots, stops, decoding, model.context).run(groups, between_steps)
        del slots  # The next wave may need its memory for larger ones.


def _most_rows(model: core.LanguageModel, decoding: Decoding) -> int:
    return decoding.batch_size or (MOST_ROWS_ON_A_GPU if next(model.parameters()).is_cuda else 64)


class Workspace:
    """The weights in autocast's dtype, and the slots with their KV cache and CUDA graphs.

    A run that samples in every step passes the same one to each `complete`, with the same model and tokenizer. It then
    captures its graphs once, if it says how many samples and tokens to make room for.
    """

    def __init__(self, model: core.LanguageModel, n_samples: int = 0, longest: int = 0) -> None:
        self._model, self._n_samples, self._longest = model, n_samples, longest
        self._copy: CastCopy | None = None
        self._backbone: Backbone | None = None
        self._slots: Slots | None = None

    def refresh(self) -> None:
        """Takes the model's present weights."""
        if self._copy:
            self._copy.refresh()
        elif isinstance(self._model, core.Transformer | Adapter) and (head := self._model.head) is not None:
            is_autocast = torch.is_autocast_enabled(head.device.type)
            self._copy = CastCopy(self._model, core._matmul_dtype(head)) if is_autocast else None
        if self._backbone:
            self._backbone.refresh()

    def slots_for(self, tokenizer: core.Tokenizer, decoding: Decoding, n_samples: int, longest: int) -> Slots:
        capacity = min(64 * math.ceil(max(longest, self._longest) / 64), self._model.context)
        if self._slots is None or not capacity <= self._slots.capacity <= 2 * capacity:
            self._slots = None  # frees their memory first
            self._slots = self._new_slots(tokenizer, decoding, self._n_samples or n_samples, capacity)
        self._slots.sampler = decoding.sampler
        return self._slots

    @core.without_cudnn()
    def _new_slots(self, tokenizer: core.Tokenizer, decoding: Decoding, n_samples: int, capacity: int) -> Slots:
        model = self._copy.model if self._copy else self._model
        device = next(model.parameters()).device
        self._backbone, token_bytes = batched_backbone(model, capacity)
        if self._backbone is None:
            if self._model not in _UNBATCHED:
                core.warn("this model cannot decode in a batch, so prompts take turns, which is slower.")
                _UNBATCHED.add(self._model)
            return Slots(RowDecoder(model), tokenizer, decoding.sampler, 1, capacity, device)
        n_slots = min(n_samples, _most_rows(model, decoding))
        if not decoding.batch_size:
            row_bytes = capacity * token_bytes + SAMPLING_BYTES_PER_ID * model.vocab_size
            n_slots = max(1, int(min(n_slots, _free_bytes(model, device) / 2 / row_bytes)))  # half is for the prefill
        decoder = BatchDecoder(self._backbone, n_slots, capacity)
        return Slots(decoder, tokenizer, decoding.sampler, n_slots, capacity, device, compiled=decoding.compiled)


def _free_bytes(model: core.LanguageModel, device: torch.device) -> float:
    if device.type == "cuda":
        return core.bytes_free(device) - torch.cuda.memory_allocated(device)
    held = sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in model.parameters())  # if in training
    return core.bytes_available(device) - held


class _Scheduler:
    """The host's side of one wave: which samples wait, and which are in the slots."""

    def __init__(self, slots: Slots, stops: Stops, decoding: Decoding, context: int) -> None:
        self._slots, self._stops, self._decoding, self._context = slots, stops, decoding, context
        self._waiting = deque[list[_Sample]]()  # those of one prompt go in together, to share its prefill
        self._running: list[_Sample] = []  # by slot
        self._furthest = 0  # of their positions

    def run(self, groups: Sequence[list[_Sample]], between_steps: Callable[[], object]) -> Iterator[list[Completion]]:
        n_slots = self._slots.n_slots
        self._waiting.extend(group[i : i + n_slots] for group in groups for i in range(0, len(group), n_slots))
        for group in groups:
            while not all(sample.result for sample in group):
                self.advance()
                between_steps()
            yield [sample.result for sample in group if sample.result]

    @core.without_cudnn()
    def advance(self) -> None:
        """Fills free slots, takes a few steps, and collects what has finished."""
        self._admit()
        self._slots.run(self._furthest)
        positions, are_running = self._slots.progress()
        self._furthest = max(positions)
        finished = {slot for slot, is_running in enumerate(are_running) if not is_running}
        if self._stops.strings:
            finished |= set(self._at_stop_strings(positions))
        for slot in finished:
            self._collect(self._running[slot], slot, positions[slot])
        if finished:
            for source, target in self._slots.release(sorted(finished), self._furthest):
                self._running[target] = self._running[source]
            del self._running[self._slots.n_rows :]
            self._furthest = max((p for slot, p in enumerate(positions) if slot not in finished), default=0)

    def _admit(self) -> None:
        n_slots, admitted = self._slots.n_slots, list[_Sample]()
        n_free = n_slots - len(self._running)
        if n_free < n_slots // 8:  # a prefill of one prompt costs nearly as much as one of several
            return
        while self._waiting and len(admitted) + len(self._waiting[0]) <= n_free:
            admitted += self._waiting.popleft()
        if admitted:
            self._slots.admit(list(map(self._admission, admitted)))
            self._running += admitted
            self._furthest = max(self._furthest, *(sample.start - 1 for sample in admitted))

    def _admission(self, sample: _Sample) -> Admission:
        context, history, n_done = self._context, [*sample.prompt, *sample.ids], len(sample.ids)
        window = history[-max(1, context * 3 // 4) :] if n_done else history[-context:]
        sample.start = len(window)
        n_tokens = min(self._decoding.max_new_tokens, n_done + context - len(window) + 1)
        keys = noise_keys(self._decoding.seed, sample.prompt_number, sample.number, n_tokens)
        return Admission(window, history, keys[n_done:])

    def _at_stop_strings(self, positions: Sequence[int]) -> Iterator[int]:
        tails = self._slots.tails(self._stops.most_tokens + self._slots.steps_per_read)
        for slot, (sample, position, tail) in enumerate(zip(self._running, positions, tails, strict=True)):
            if self._stops.may_be_in(tail):  # or that may be the prompt's
                ids, _ = self._slots.read(slot, sample.start, position + 1)
                if self._stops.cut(sample.ids + ids):
                    yield slot

    def _collect(self, sample: _Sample, slot: int, position: int) -> None:
        new_ids, new_log_probs = self._slots.read(slot, sample.start, position + 1)
        sample.ids += new_ids
        sample.log_probs += new_log_probs
        ids, log_probs = sample.ids, sample.log_probs
        if cut := self._stops.cut(ids):
            n_tokens, text = cut
            sample.result = Completion(ids[:n_tokens], log_probs[:n_tokens], text, "string")
        elif ids[-1] in self._stops.tokenizer.stop_ids:
            sample.result = Completion(ids, log_probs, self._stops.text_of(ids), "eos")
        elif len(ids) == self._decoding.max_new_tokens:
            sample.result = Completion(ids, log_probs, self._stops.text_of(ids), "length")
        else:  # it has filled the context
            self._waiting.appendleft([sample])
