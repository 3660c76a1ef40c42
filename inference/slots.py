"""The rows that are being decoded. All their state is on the device, so a step needs nothing from the host.

Rows fill the first slots without gaps, and a step computes only those. Shapes: B rows, S positions, V vocab_size.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import core
from inference.decoders import BatchDecoder, RowDecoder
from inference.sampling import choose_tokens
from runtime.console import first_line, is_out_of_memory
from runtime.cuda_graphs import GraphPool, as_cuda_graph
from runtime.tokenizer import shared_length


class Admission(NamedTuple):
    window: Sequence[int]  # the tokens that the model reads
    history: Sequence[int]  # those that the repetition penalty counts: also any that have left the context
    noise_keys: np.ndarray  # one for each token that the row may add


class Slots:
    """Holds up to `n_slots` rows of `capacity` tokens, which come and go."""

    _compiles_any_shape: bool | None = True  # This is `torch.compile`'s `dynamic`.

    def __init__(
        self,
        decoder: BatchDecoder | RowDecoder,
        tokenizer: core.Tokenizer,
        sampler: core.Sampler,
        n_slots: int,
        capacity: int,
        device: torch.device,
        *,
        compiled: bool = False,
    ) -> None:
        self.n_slots = n_slots
        self.capacity = capacity
        self.n_rows = 0
        self.sampler = sampler
        self._decoder = decoder
        self._device = device

        zeros = partial(torch.zeros, device=device)
        width = capacity + 2  # A row that has stopped writes past its end.
        self._ids = zeros(n_slots, width, dtype=torch.int64)
        self._log_probs = zeros(n_slots, width)
        self._noise_keys = zeros(n_slots, width, dtype=torch.int32)
        self._positions = zeros(n_slots, 1, dtype=torch.int64)  # of the token that the next step reads
        self._last_positions = zeros(n_slots, 1, dtype=torch.int64)
        self._is_running = zeros(n_slots, 1, dtype=torch.bool)
        self._seen = zeros(n_slots, tokenizer.size, dtype=torch.bool)
        is_stop_token = np.zeros(tokenizer.size, bool)
        is_stop_token[[number for number in tokenizer.stop_ids if number < tokenizer.size]] = True
        self._is_stop_token = torch.from_numpy(is_stop_token).to(device)

        is_batched = isinstance(decoder, BatchDecoder)
        self._uses_graphs = is_batched and _has_graphs(device)
        self._is_compiled = is_batched and compiled
        self._graphs: dict[tuple[core.Sampler, int, int], Callable[[], Tensor]] = {}  # by sampler, B and S
        self._pool: GraphPool | None = None
        self.steps_per_read = self._steps_per_read()

    def _steps_per_read(self) -> int:
        """Reading makes the host wait for the device. Until then, a row that has finished idles."""
        if self._uses_graphs:
            return 8
        return 2 if isinstance(self._decoder, BatchDecoder) else 1

    @cached_property
    def _compiled_next_logits(self) -> Callable[[Tensor, Tensor], Tensor]:
        """The compiler takes seconds to import, which a stream's first token should not wait for."""
        return torch.compile(self._decoder.next_logits, dynamic=self._compiles_any_shape)

    def _step(self, n_rows: int, width: int) -> Tensor:
        """Adds a token to each row that is running. Of the other rows, it changes nothing that is read."""
        positions = self._positions[:n_rows].clamp(max=width - 1)
        next_logits = self._compiled_next_logits if self._is_compiled else self._decoder.next_logits
        return self._append(next_logits(self._ids[:n_rows, :width], positions))

    def _append(self, logits: Tensor) -> Tensor:
        """Chooses the first rows' next tokens by their logits, (B, V). Returns which rows still run."""
        n_rows = len(logits)
        seen = self._seen[:n_rows]
        positions = self._positions[:n_rows]  # (B, 1)
        is_running = self._is_running[:n_rows]  # (B, 1)
        logits = logits.float()
        with_text = logits[:, : seen.size(1)]  # The model may have more rows than the tokenizer has ids.
        keys = self._noise_keys.gather(1, positions)
        chosen = choose_tokens(self.sampler, with_text, seen, keys)  # (B, 1)
        following = positions + 1
        self._ids.scatter_(1, following, chosen)
        self._log_probs.scatter_(1, following, logits.log_softmax(-1).gather(1, chosen))
        if self.sampler.repetition_penalty != 1:
            seen.scatter_(1, chosen, seen.gather(1, chosen) | is_running)
        positions += is_running
        is_running &= ~self._is_stop_token[chosen] & (positions < self._last_positions[:n_rows])
        return is_running

    def run(self, furthest: int) -> None:
        """Takes a few steps without waiting for the device. No row is past the position `furthest` yet."""
        shape = self._shape(min(furthest + self.steps_per_read, self.capacity))
        try:
            step = self._graph(*shape) if self._uses_graphs else partial(self._step, *shape)
            for _ in range(self.steps_per_read):
                step()
        except RuntimeError as error:  # There is no compiler, or a graph cannot hold some layer.
            if is_out_of_memory(error) or not (self._uses_graphs or self._is_compiled):
                raise
            core.warn(f"compiling or capturing failed, so sampling runs without: {first_line(error)}")
            self._uses_graphs = False
            self._is_compiled = False

    def _shape(self, width: int) -> tuple[int, int]:
        """Returns B and S for steps that read up to `width` positions."""
        return self.n_rows, width

    def _rounded_width(self, width: int) -> int:
        return min(_power_of_two(width, 256), self.capacity)

    def _graph(self, n_rows: int, width: int) -> Callable[[], Tensor]:
        """Returns the step as a CUDA graph. Its shape is rounded up, so that a few graphs serve."""
        shape = min(_power_of_two(n_rows, 16), self.n_slots), self._rounded_width(width)
        key = (self.sampler, *shape)
        if key not in self._graphs:
            self._pool = self._pool or GraphPool(self._device)
            was_running = self._is_running.clone()
            self._is_running.fill_(False)  # Capturing takes a step to warm up.
            try:
                with _without_autocast_cache(self._device):
                    step = partial(self._step, *shape)
                    self._graphs[key] = as_cuda_graph(step, self._device, self._pool)
            finally:
                self._is_running.copy_(was_running)
        return self._graphs[key]

    def admit(self, rows: Sequence[Admission]) -> None:
        """Prefills the rows into the next free slots."""
        self._decoder.prefill(self.n_rows, [row.window for row in rows])
        self._place(rows)

    def _place(self, rows: Sequence[Admission]) -> None:
        """Writes all of the rows' state but their keys and values into the next free slots."""
        width = max(len(row.window) + len(row.noise_keys) for row in rows)
        ids = np.zeros((len(rows), width), np.int64)
        keys = np.zeros((len(rows), width), np.int32)
        seen = np.zeros((len(rows), self._seen.size(1)), bool)
        for number, (window, history, noise_keys) in enumerate(rows):
            ids[number, : len(window)] = window
            keys[number, len(window) - 1 :][: len(noise_keys)] = noise_keys
            seen[number, history] = True
        positions = np.array([[len(row.window) - 1] for row in rows])
        last_positions = positions + [[len(row.noise_keys)] for row in rows]

        new = slice(self.n_rows, self.n_rows + len(rows))
        self._ids[new, :width] = torch.from_numpy(ids)
        self._noise_keys[new, :width] = torch.from_numpy(keys)
        self._seen[new] = torch.from_numpy(seen)
        self._positions[new] = torch.from_numpy(positions)
        self._last_positions[new] = torch.from_numpy(last_positions)
        self._is_running[new] = True
        self.n_rows = new.stop

    def progress(self) -> tuple[list[int], list[bool]]:
        """Returns each row's position, and whether it is running. Here the host waits for the device."""
        positions = [position for (position,) in self._positions.tolist()]
        are_running = [is_running for (is_running,) in self._is_running.tolist()]
        return positions[: self.n_rows], are_running[: self.n_rows]

    def tails(self, n_tokens: int) -> list[list[int]]:
        """Returns each row's latest tokens."""
        places = self._positions[: self.n_rows] + torch.arange(1 - n_tokens, 1, device=self._device)
        return self._ids.gather(1, places.clamp(min=0)).tolist()

    def ids(self, slot: int, start: int, stop: int) -> list[int]:
        return self._ids[slot, start:stop].tolist()

    def log_probs(self, slot: int, start: int, stop: int) -> list[float]:
        return self._log_probs[slot, start:stop].tolist()

    def release(self, finished: Sequence[int], furthest: int) -> list[tuple[int, int]]:
        """Frees those slots, and fills the gaps with the last rows. Returns the moves, as (from, to)."""
        n_left = self.n_rows - len(finished)
        stragglers = sorted(set(range(n_left, self.n_rows)) - set(finished))
        gaps = [slot for slot in finished if slot < n_left]
        moves = list(zip(stragglers, gaps, strict=True))
        if moves:
            sources, targets = torch.tensor(moves, device=self._device).T
            self._decoder.move(sources, targets, furthest)
            by_token = self._ids, self._log_probs, self._noise_keys
            for state in (*by_token, self._positions, self._last_positions, self._seen):
                state[targets] = state[sources]
        self._is_running[:n_left] = True
        self._is_running[n_left:] = False
        self.n_rows = n_left
        return moves


class StreamingSlots(Slots):
    """Holds the samples of one prompt at a time, and is read after every step.

    Nobody knows how long a chat will be, so the KV cache starts small and doubles. A CUDA graph or a compiled
    step spans all of it, and so serves until it doubles again.
    """

    _compiles_any_shape = None  # Code for one shape is faster, and most texts never need a second.

    def _steps_per_read(self) -> int:
        return 1

    def start(self, rows: Sequence[Admission]) -> None:
        """Replaces all rows by these, which have one prompt, and gives each its first token."""
        window = rows[0].window
        n_cached = 0
        if self.n_slots == 1:  # The slot's cache still holds all but the last token of the text before.
            cached = self.ids(0, 0, int(self._positions))
            n_cached = shared_length(cached, window[:-1])
        self._reserve(len(window))
        logits = self._decoder.read_prompt(torch.tensor([window], device=self._device), n_cached)
        self.n_rows = 0
        self._place(rows)
        self._append(logits.expand(len(rows), -1))

    def admit(self, rows: Sequence[Admission]) -> None:
        self._reserve(max(len(row.window) for row in rows))  # A tool's result may have made one longer.
        super().admit(rows)

    def _shape(self, width: int) -> tuple[int, int]:
        self._reserve(width)
        if isinstance(self._decoder, BatchDecoder) and (self._uses_graphs or self._is_compiled):
            return self.n_slots, self._decoder.capacity
        return self.n_rows, width

    def _reserve(self, width: int) -> None:
        if isinstance(self._decoder, BatchDecoder) and width > self._decoder.capacity:
            self._graphs.clear()  # They read the old cache, and their pool ends with them.
            self._pool = None
            self._decoder.grow(self._rounded_width(width))


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _power_of_two(number: int, least: int) -> int:
    return max(least, 2 ** math.ceil(math.log2(number)))


def _without_autocast_cache(device: torch.device) -> torch.autocast:
    """A graph must not read the cache's copies of the weights, which may be freed under it."""
    dtype = torch.get_autocast_dtype(device.type)
    is_enabled = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, dtype, is_enabled, cache_enabled=False)
