"""Continues prompts: `complete` takes many at once, and a `Streamer` one at a time, as someone types them.

Both decode by continuous batching: a row that has finished gives its slot to the next that waits.
"""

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
from inference.decoders import BatchDecoder, RowDecoder, batched_backbone, streaming_decoder
from inference.sampling import noise_keys
from inference.slots import Admission, Slots, StreamingSlots
from inference.stops import Stops
from interop.adapter import Adapter
from interop.frozen import CastCopy

_UNBATCHED = WeakSet[core.LanguageModel]()  # These are warned of once, though a run generates often.
MOST_ROWS_ON_A_GPU = 512  # More would gain little speed.
SAMPLING_BYTES_PER_ID = 32  # for each row: its logits, and what sampling makes of them
_WAVE_BATCHES = 16  # Prompts are taken in waves of so many batches, which bounds the host's memory.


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


@dataclass(eq=False)
class _Sample:
    prompt: Sequence[int]
    prompt_number: int
    number: int
    ids: list[int] = field(default_factory=list)  # those that have been read back from the device
    log_probs: list[float] = field(default_factory=list)
    start: int = 0  # the position in its slot of the first token that has not
    position: int = 0  # that of its latest token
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
    if decoding.batch_size:
        return decoding.batch_size
    return MOST_ROWS_ON_A_GPU if next(model.parameters()).is_cuda else 64


class Streamer:
    """Continues one prompt after another, with the samples that `complete` would give them.

    It keeps its KV cache, CUDA graphs and compiled step. So with one sample for each prompt, as in a chat, the
    model reads only what a prompt does not share with the text before it. The weights must not change meanwhile.
    """

    def __init__(self, model: core.LanguageModel, tokenizer: core.Tokenizer, decoding: Decoding) -> None:
        self._tokenizer = Stops(tokenizer, decoding.stop, decoding.continues).tokenizer
        self._decoding = decoding
        self._context = model.context
        self._n_prompts = 0
        device = next(model.parameters()).device
        # Inference mode makes a tiny model faster. A CUDA graph has no such overhead to save.
        self._no_autograd = torch.no_grad if device.type == "cuda" else torch.inference_mode
        with self._no_autograd(), core.without_cudnn():
            self._slots = StreamingSlots(
                streaming_decoder(model, decoding.num_samples),
                self._tokenizer,
                decoding.sampler,
                n_slots=decoding.num_samples,
                capacity=model.context,
                device=device,
                compiled=decoding.compiled,
            )

    def complete(
        self, prompt: Sequence[int], show: Callable[[str], object] | None = None, *, is_empty: bool = False
    ) -> list[Completion]:
        """Returns the prompt's samples, and gives `show` the first one's text, piece by piece as it is written.

        A prompt that `is_empty` has no text to continue, so its samples keep no leading space.
        """
        decoding = self._decoding
        if not decoding.max_new_tokens:
            return [Completion([], [], "", "length")] * decoding.num_samples
        group = [_Sample(prompt, self._n_prompts, n) for n in range(decoding.num_samples)]
        self._n_prompts += 1
        stops = Stops(self._tokenizer, decoding.stop, decoding.continues and not is_empty)
        scheduler = _Scheduler(self._slots, stops, decoding, self._context)
        n_shown = 0
        with self._no_autograd(), core.without_cudnn():
            for _ in scheduler.stream(group, self._slots.start):
                if show and (piece := scheduler.text_so_far(group[0])[n_shown:]):
                    show(piece)
                    n_shown += len(piece)
        return [sample.result for sample in group if sample.result]


class Workspace:
    """Holds the weights in autocast's dtype, and the slots with their KV cache and CUDA graphs.

    A run that samples in every step passes the same one to each `complete`, with the same model and tokenizer. It then
    captures its graphs once, if it says how many samples and tokens to make room for.
    """

    def __init__(self, model: core.LanguageModel, n_samples: int = 0, longest: int = 0) -> None:
        self._model = model
        self._n_samples = n_samples
        self._longest = longest
        self._copy: CastCopy | None = None
        self._backbone: Backbone | None = None
        self._slots: Slots | None = None

    def refresh(self) -> None:
        """Takes the model's present weights."""
        if self._copy:
            self._copy.refresh()
        elif isinstance(self._model, core.Transformer | Adapter):
            head = self._model.head
            if head is not None and torch.is_autocast_enabled(head.device.type):
                self._copy = CastCopy(self._model, core._matmul_dtype(head))
        if self._backbone:
            self._backbone.refresh()

    def slots_for(self, tokenizer: core.Tokenizer, decoding: Decoding, n_samples: int, longest: int) -> Slots:
        capacity = min(64 * math.ceil(max(longest, self._longest) / 64), self._model.context)
        if self._slots is None or not capacity <= self._slots.capacity <= 2 * capacity:
            self._slots = None  # This frees their memory first.
            self._slots = self._new_slots(tokenizer, decoding, self._n_samples or n_samples, capacity)
        self._slots.sampler = decoding.sampler
        return self._slots

    @core.without_cudnn()
    def _new_slots(self, tokenizer: core.Tokenizer, decoding: Decoding, n_samples: int, capacity: int) -> Slots:
        model = self._copy.model if self._copy else self._model
        device = next(model.parameters()).device
        self._backbone, token_bytes = batched_backbone(model, capacity)
        if self._backbone is None:
            if n_samples > 1 and self._model not in _UNBATCHED:
                core.warn("this model cannot decode in a batch, so prompts take turns, which is slower.")
                _UNBATCHED.add(self._model)
            return Slots(RowDecoder(model), tokenizer, decoding.sampler, 1, capacity, device)
        n_slots = min(n_samples, _most_rows(model, decoding))
        if not decoding.batch_size:
            row_bytes = capacity * token_bytes + SAMPLING_BYTES_PER_ID * model.vocab_size
            room = _free_bytes(model, device) / 2  # The other half is for the prefill.
            n_slots = max(1, int(min(n_slots, room / row_bytes)))
        decoder = BatchDecoder(self._backbone, n_slots, capacity)
        return Slots(decoder, tokenizer, decoding.sampler, n_slots, capacity, device, compiled=decoding.compiled)


def _free_bytes(model: core.LanguageModel, device: torch.device) -> float:
    if device.type == "cuda":
        return core.bytes_free(device) - torch.cuda.memory_allocated(device)
    # A weight that is being trained also has a gradient and the optimizer's state.
    held = sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in model.parameters())
    return core.bytes_available(device) - held


class _Scheduler:
    """Keeps the host's side of one wave: which samples wait, and which are in the slots."""

    def __init__(self, slots: Slots, stops: Stops, decoding: Decoding, context: int) -> None:
        self._slots = slots
        self._stops = stops
        self._decoding = decoding
        self._context = context
        self._waiting = deque[list[_Sample]]()  # One prompt's samples go in together, to share its prefill.
        self._running: list[_Sample] = []  # by slot

    def run(self, groups: Sequence[list[_Sample]], between_steps: Callable[[], object]) -> Iterator[list[Completion]]:
        """Yields the completions of each group, in order."""
        n_slots = self._slots.n_slots
        for group in groups:
            self._waiting.extend(group[i : i + n_slots] for i in range(0, len(group), n_slots))
        for group in groups:
            while not all(sample.result for sample in group):
                with core.without_cudnn():
                    self.advance()
                between_steps()
            yield [sample.result for sample in group if sample.result]

    def stream(self, group: list[_Sample], start: Callable[[list[Admission]], None]) -> Iterator[None]:
        """Completes one group, which `start` puts into the slots, and yields after each token."""
        start([self._admission(sample) for sample in group])
        self._running = list(group)
        self._collect_finished()
        yield
        while self._running or self._waiting:
            self.advance()
            yield

    def text_so_far(self, sample: _Sample) -> str:
        """Returns as much of a sample's text as no later token can change."""
        if sample.result:
            return sample.result.text
        ids = sample.ids
        if sample in self._running:
            ids = ids + self._unread_ids(self._running.index(sample))
        return self._stops.settled(ids)

    def advance(self) -> None:
        """Fills free slots, takes a few steps, and collects what has finished."""
        self._admit()
        self._slots.run(self._furthest())
        self._collect_finished()

    def _furthest(self) -> int:
        return max(sample.position for sample in self._running)

    def _admit(self) -> None:
        n_free = self._slots.n_slots - len(self._running)
        if n_free < self._slots.n_slots // 8:  # A prefill of one prompt costs nearly as much as one of several.
            return
        admitted: list[_Sample] = []
        while self._waiting and len(admitted) + len(self._waiting[0]) <= n_free:
            admitted += self._waiting.popleft()
        if admitted:
            self._slots.admit([self._admission(sample) for sample in admitted])
            self._running += admitted

    def _admission(self, sample: _Sample) -> Admission:
        history = [*sample.prompt, *sample.ids]
        n_done = len(sample.ids)
        width = max(1, self._context * 3 // 4) if n_done else self._context
        window = history[-width:]
        sample.start = len(window)
        sample.position = len(window) - 1
        n_tokens = min(self._decoding.max_new_tokens, n_done + self._context - len(window) + 1)
        keys = noise_keys(self._decoding.seed, sample.prompt_number, sample.number, n_tokens)
        return Admission(window, history, keys[n_done:])

    def _collect_finished(self) -> None:
        positions, are_running = self._slots.progress()
        for sample, position in zip(self._running, positions, strict=True):
            sample.position = position
        finished = {slot for slot, is_running in enumerate(are_running) if not is_running}
        if self._stops.strings:
            finished |= set(self._at_stop_strings())
        if not finished:
            return
        for slot in finished:
            self._collect(slot)
        for source, target in self._slots.release(sorted(finished), self._furthest()):
            self._running[target] = self._running[source]
        del self._running[self._slots.n_rows :]

    def _unread_ids(self, slot: int) -> list[int]:
        sample = self._running[slot]
        return self._slots.ids(slot, sample.start, sample.position + 1)

    def _at_stop_strings(self) -> Iterator[int]:
        """Yields the slots whose text has a stop string. One in a row's tail may be the prompt's."""
        tails = self._slots.tails(self._stops.most_tokens + self._slots.steps_per_read)
        for slot, (sample, tail) in enumerate(zip(self._running, tails, strict=True)):
            if self._stops.may_be_in(tail) and self._stops.cut(sample.ids + self._unread_ids(slot)):
                yield slot

    def _collect(self, slot: int) -> None:
        sample = self._running[slot]
        sample.ids += self._unread_ids(slot)
        sample.log_probs += self._slots.log_probs(slot, sample.start, sample.position + 1)
        ids = sample.ids
        if cut := self._stops.cut(ids):
            n_tokens, text = cut
            sample.result = Completion(ids[:n_tokens], sample.log_probs[:n_tokens], text, "string")
        elif ids[-1] in self._stops.tokenizer.stop_ids:
            sample.result = Completion(ids, sample.log_probs, self._stops.text_of(ids), "eos")
        elif len(ids) == self._decoding.max_new_tokens:
            sample.result = Completion(ids, sample.log_probs, self._stops.text_of(ids), "length")
        else:  # It has filled the context.
            self._waiting.appendleft([sample])
