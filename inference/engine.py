"""Continues many prompts by continuous batching: a row that has finished gives its slot to the next prompt."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import torch

import core
from inference.decoders import BatchDecoder, RowDecoder, batched_backbone
from inference.sampling import noise_keys
from inference.slots import Admission, Slots
from inference.stops import Stops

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
) -> Iterator[list[Completion]]:
    """Yields the samples of each prompt, in the order given. The model must be in evaluation mode.

    A sample depends on the seed, its own number and its prompt's, and on its neighbours only through rounding. The
    prompts count from `first_number`, for a caller with a share of them. Past the context, the model reads as
    in `core.generate`: a prompt's last tokens, and then the last three quarters anew.
    """
    scheduler = _Scheduler(model, tokenizer, decoding)
    numbered = enumerate(prompts, first_number)
    wave_size = max(1, _WAVE_BATCHES * max(scheduler.most_rows, 16) // decoding.num_samples)
    while wave := list(islice(numbered, wave_size)):
        groups = deque([_Sample(ids, number, n) for n in range(decoding.num_samples)] for number, ids in wave)
        scheduler.begin(groups)
        while groups:
            while not all(sample.result for sample in groups[0]):
                with core.without_cudnn():
                    scheduler.advance()
                between_steps()
            yield [sample.result for sample in groups.popleft() if sample.result]


class _Scheduler:
    """The host's side: which samples wait, and which are in the slots."""

    def __init__(self, model: core.LanguageModel, tokenizer: core.Tokenizer, decoding: Decoding) -> None:
        self._stops = Stops(tokenizer, decoding.stop, decoding.continues)
        self._model, self._tokenizer, self._decoding = model, self._stops.tokenizer, decoding
        self._device = next(model.parameters()).device
        self._room = _free_bytes(model, self._device) / 2  # the rest is for the prefill
        self.most_rows = decoding.batch_size or (512 if self._device.type == "cuda" else 64)  # more gain no speed
        self._waiting = deque[list[_Sample]]()  # those of one prompt go in together, to share its prefill
        self._running: list[_Sample] = []  # by slot
        self._furthest = 0  # of their positions
        self._slots: Slots
        self._is_batched = True

    def begin(self, groups: Sequence[list[_Sample]]) -> None:
        """Queues a wave of samples, and sizes the KV cache for it."""
        if not self._decoding.max_new_tokens:
            for sample in (sample for group in groups for sample in group):
                sample.result = Completion([], [], "", "length")
            return
        longest = max(len(group[0].prompt) for group in groups) + self._decoding.max_new_tokens
        self._allocate(sum(map(len, groups)), min(longest + -longest % 64, self._model.context))
        n_slots = self._slots.shape[0]
        self._waiting.extend(group[i : i + n_slots] for group in groups for i in range(0, len(group), n_slots))

    @property
    def _steps_per_read(self) -> int:
        """Reading makes the host wait for the device. Until then, a row that has finished idles."""
        if not self._is_batched:
            return 1
        return 2 if self._device.type == "cpu" else 8

    def _allocate(self, n_samples: int, capacity: int) -> None:
        if hasattr(self, "_slots"):
            if capacity <= self._slots.shape[1] <= 2 * capacity:  # its graphs serve again
                return
            del self._slots
        with core.without_cudnn():
            backbone, token_bytes = batched_backbone(self._model, capacity)
        if self._is_batched and not backbone:
            core.warn("this model cannot decode in a batch, so prompts take turns, which is slower.")
        self._is_batched = backbone is not None
        row_bytes = capacity * token_bytes + 32 * self._model.vocab_size  # its KV cache, and its logits in sampling
        n_slots = min(n_samples, self._decoding.batch_size or max(1, min(self.most_rows, int(self._room / row_bytes))))
        decoder = BatchDecoder(backbone, n_slots, capacity) if backbone else RowDecoder(self._model)
        shape = (n_slots if backbone else 1, capacity)
        sampler, compiled = self._decoding.sampler, self._decoding.compiled
        self._slots = Slots(decoder, self._tokenizer, sampler, shape, self._device, compiled)

    def advance(self) -> None:
        """Fills free slots, takes a few steps, and collects what has finished."""
        self._admit()
        self._slots.run(self._steps_per_read, self._furthest)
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
        n_slots, admitted = self._slots.shape[0], list[_Sample]()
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
        context, history, n_done = self._model.context, [*sample.prompt, *sample.ids], len(sample.ids)
        window = history[-max(1, context * 3 // 4) :] if n_done else history[-context:]
        sample.start = len(window)
        n_tokens = min(self._decoding.max_new_tokens, n_done + context - len(window) + 1)
        keys = noise_keys(self._decoding.seed, sample.prompt_number, sample.number, n_tokens)
        return Admission(window, history, keys[n_done:])

    def _at_stop_strings(self, positions: Sequence[int]) -> Iterator[int]:
        tails = self._slots.tails(self._stops.most_tokens + self._steps_per_read)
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
        elif ids[-1] in self._tokenizer.stop_ids:
            sample.result = Completion(ids, log_probs, self._stops.text_of(ids), "eos")
        elif len(ids) == self._decoding.max_new_tokens:
            sample.result = Completion(ids, log_probs, self._stops.text_of(ids), "length")
        else:  # it has filled the context
            self._waiting.appendleft([sample])


def _free_bytes(model: core.LanguageModel, device: torch.device) -> float:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device)  # max_vram_gib
        return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    held = sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in model.parameters())  # if in training
    return core.bytes_available(device) - held
