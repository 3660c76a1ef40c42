"""Continues prompts: `complete` takes many at once, and a `Streamer` one at a time, as someone types them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count, islice, repeat
from weakref import WeakSet

import torch

import core
from inference.backbone import Backbone
from inference.completion import Completion
from inference.decoders import BatchDecoder, RowDecoder, batched_backbone, streaming_decoder
from inference.frozen import CastCopy
from inference.scheduler import Decoding, Sample, Scheduler
from inference.slots import Slots, StreamingSlots
from inference.stops import Stops
from inference.tools import Episode, ToolUse
from interop.hf_model import HFModel
from runtime.devices import bytes_available, bytes_free
from runtime.kernels import matmul_dtype, without_cudnn

_UNBATCHED = WeakSet[core.LanguageModel]()  # These are warned of once, though a run generates often.
MOST_ROWS_ON_A_GPU = 512  # More would gain little speed.
SAMPLING_BYTES_PER_ID = 32  # for each row: its logits, and what sampling makes of them
_WAVE_BATCHES = 16  # Prompts are taken in waves of so many batches, which bounds the host's memory.


@torch.no_grad()
def complete(
    model: core.LanguageModel,
    tokenizer: core.Tokenizer,
    prompts: Iterable[Sequence[int]],
    decoding: Decoding,
    first_number: int = 0,
    between_steps: Callable[[], object] = lambda: None,
    workspace: "Workspace | None" = None,
    tool_uses: Iterable[ToolUse | None] = (),
) -> Iterator[list[Completion]]:
    """Yields the samples of each prompt, in the order given. The model must be in evaluation mode.

    A sample depends on the seed, its own number and its prompt's, and on its neighbours only through rounding. The
    prompts count from `first_number`, for a caller with a share of them. Past the context, the model reads as
    in `core.generate`: a prompt's last tokens, and then the last three quarters anew. With `tool_uses`, one for
    each prompt, the samples' calls are run.
    """
    stops = Stops(tokenizer, decoding.stop, decoding.continues)
    if not decoding.max_new_tokens:
        yield from ([Completion([], [], "", "length")] * decoding.num_samples for _ in prompts)
        return
    workspace = workspace or Workspace(model)
    workspace.refresh()
    numbered = zip(count(first_number), prompts, chain(tool_uses, repeat(None)))
    wave_size = max(1, _WAVE_BATCHES * max(_most_rows(model, decoding), 16) // decoding.num_samples)
    while wave := list(islice(numbered, wave_size)):
        longest = max(len(ids) for _, ids, _ in wave) + decoding.max_new_tokens
        slots = workspace.slots_for(stops.tokenizer, decoding, len(wave) * decoding.num_samples, longest)
        groups = [_samples(ids, number, use, decoding) for number, ids, use in wave]
        yield from Scheduler(slots, stops, decoding, model.context).run(groups, between_steps)
        del slots  # The next wave may need its memory for larger ones.


def _samples(prompt: Sequence[int], number: int, tool_use: ToolUse | None, decoding: Decoding) -> list[Sample]:
    samples = [Sample(prompt, number, n) for n in range(decoding.num_samples)]
    if tool_use:
        for sample in samples:
            sample.episode = Episode(tool_use, decoding.max_new_tokens)
    return samples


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
        with self._no_autograd(), without_cudnn():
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
        self,
        prompt: Sequence[int],
        show: Callable[[str], object] | None = None,
        *,
        is_empty: bool = False,
        tool_use: ToolUse | None = None,
    ) -> list[Completion]:
        """Returns the prompt's samples, and gives `show` the first one's text, piece by piece as it is written.

        A prompt that `is_empty` has no text to continue, so its samples keep no leading space.
        """
        decoding = self._decoding
        if not decoding.max_new_tokens:
            return [Completion([], [], "", "length")] * decoding.num_samples
        group = _samples(prompt, self._n_prompts, tool_use, decoding)
        self._n_prompts += 1
        stops = Stops(self._tokenizer, decoding.stop, decoding.continues and not is_empty)
        scheduler = Scheduler(self._slots, stops, decoding, self._context)
        n_shown = 0
        with self._no_autograd(), without_cudnn():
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
        elif isinstance(self._model, core.Transformer | HFModel):
            head = self._model.head
            if head is not None and torch.is_autocast_enabled(head.device.type):
                self._copy = CastCopy(self._model, matmul_dtype(head))
        if self._backbone:
            self._backbone.refresh()

    def slots_for(self, tokenizer: core.Tokenizer, decoding: Decoding, n_samples: int, longest: int) -> Slots:
        capacity = min(64 * math.ceil(max(longest, self._longest) / 64), self._model.context)
        if self._slots is None or not capacity <= self._slots.capacity <= 2 * capacity:
            self._slots = None  # This frees their memory first.
            self._slots = self._new_slots(tokenizer, decoding, self._n_samples or n_samples, capacity)
        self._slots.sampler = decoding.sampler
        return self._slots

    @without_cudnn()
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
        return bytes_free(device) - torch.cuda.memory_allocated(device)
    # A weight that is being trained also has a gradient and the optimizer's state.
    held = sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in model.parameters())
    return bytes_available(device) - held
