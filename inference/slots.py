"""The rows that are being decoded. All their state is on the device, so a step needs nothing from the host.

Rows fill the first slots without gaps, and a step computes only those. Shapes: B rows, S positions, V vocab_size.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import core
from inference.decoders import BatchDecoder, RowDecoder
from inference.sampling import choose_tokens


class Admission(NamedTuple):
    window: Sequence[int]  # the tokens that the model reads
    history: Sequence[int]  # those that the repetition penalty counts: also any that have left the context
    noise_keys: np.ndarray  # one for each token that the row may add


class Slots:
    def __init__(
        self, decoder: BatchDecoder | RowDecoder, tokenizer: core.Tokenizer, sampler: core.Sampler,
        n_slots: int, capacity: int, device: torch.device, *, compiled: bool = False,
    ) -> None:  # fmt: skip
        self.n_slots, self.capacity, self.n_rows = n_slots, capacity, 0
        self._decoder, self.sampler, self._device = decoder, sampler, device
        zeros = partial(torch.zeros, device=device)
        self._ids = zeros(n_slots, capacity + 2, dtype=torch.int64)  # a row that has stopped writes past its end
        self._log_probs = zeros(n_slots, capacity + 2)
        self._noise_keys = zeros(n_slots, capacity + 2, dtype=torch.int32)
        self._positions = zeros(n_slots, 1, dtype=torch.int64)  # of the latest token, which the next step reads
        self._last_positions = zeros(n_slots, 1, dtype=torch.int64)
        self._is_running = zeros(n_slots, 1, dtype=torch.bool)
        self._seen = zeros(n_slots, tokenizer.size, dtype=torch.bool)
        self._is_stop_token = torch.from_numpy(np.isin(np.arange(tokenizer.size), tokenizer.stop_ids)).to(device)

        is_batched = isinstance(decoder, BatchDecoder)
        self._is_static, self._is_compiled = is_batched and _has_graphs(device), compiled
        # Reading makes the host wait for the device. Until then, a row that has finished idles.
        self.steps_per_read = 8 if self._is_static else 2 if is_batched else 1
        self._graphs: dict[tuple[core.Sampler, int, int], Callable[[], Tensor]] = {}  # by sampler, B and S
        self._pool = core.GraphPool(device) if self._is_static else None
        self._next_logits: Callable[[Tensor, Tensor], Tensor] = decoder.next_logits
        if self._is_compiled:
            self._next_logits = torch.compile(decoder.next_logits, dynamic=True)

    def _step(self, n_rows: int, width: int) -> Tensor:
        """One more token for each row that is running. Of the others, it changes nothing that is read."""
        ids, seen = self._ids[:n_rows], self._seen[:n_rows]
        positions, is_running = self._positions[:n_rows], self._is_running[:n_rows]  # each (B, 1)
        logits = self._next_logits(ids[:, :width], positions.clamp(max=width - 1)).float()  # (B, V)
        with_text = logits[:, : seen.size(1)]  # the model may have more rows than the tokenizer has ids
        chosen = choose_tokens(self.sampler, with_text, seen, self._noise_keys[:n_rows].gather(1, positions))
        ids.scatter_(1, positions + 1, chosen)
        self._log_probs[:n_rows].scatter_(1, positions + 1, logits.log_softmax(-1).gather(1, chosen))
        seen.scatter_(1, chosen, seen.gather(1, chosen) | is_running)
        positions += is_running
        is_running &= ~self._is_stop_token[chosen] & (positions < self._last_positions[:n_rows])
        return is_running

    def run(self, furthest: int) -> None:
        """Takes a few steps without waiting for the device. No row is past the position `furthest` yet."""
        n_rows, width = self.n_rows, min(furthest + self.steps_per_read, self.capacity)
        try:
            step = self._graph(n_rows, width) if self._is_static else partial(self._step, n_rows, width)
            for _ in range(self.steps_per_read):
                step()
        except RuntimeError as error:  # no compiler, or a layer that a graph cannot hold
            if core.is_out_of_memory(error) or not (self._is_static or self._is_compiled):
                raise
            core.warn(f"compiling or capturing failed, so sampling runs without: {core.first_line(error)}")
            self._is_static = self._is_compiled = False
            self._next_logits = self._decoder.next_logits

    def _graph(self, n_rows: int, width: int) -> Callable[[], Tensor]:
        """The step as a CUDA graph. Its shape is rounded up to powers of two, so that a few graphs serve."""
        shape = min(_power_of_two(n_rows, 16), self.n_slots), min(_power_of_two(width, 256), self.capacity)
        key = (self.sampler, *shape)
        if key not in self._graphs:
            was_running = self._is_running.clone()
            self._is_running.fill_(False)  # capturing takes a step to warm up
            try:
                with _without_autocast_cache(self._device):
                    self._graphs[key] = core._as_cuda_graph(partial(self._step, *shape), self._device, self._pool)
            finally:
                self._is_running.copy_(was_running)
        return self._graphs[key]

    def admit(self, rows: Sequence[Admission]) -> None:
        """Prefills them into the next free slots."""
        ids = np.zeros((len(rows), self._ids.size(1)), np.int64)
        keys, seen = np.zeros_like(ids, np.int32), np.zeros((len(rows), self._seen.size(1)), bool)
        positions = np.array([[len(row.window) - 1] for row in rows])
        for number, (window, history, noise_keys) in enumerate(rows):
            ids[number, : len(window)] = window
            keys[number, len(window) - 1 :][: len(noise_keys)] = noise_keys
            seen[number, history] = True
        last_positions = positions + [[len(row.noise_keys)] for row in rows]
        self._decoder.prefill(self.n_rows, [row.window for row in rows])
        new = slice(self.n_rows, self.n_rows + len(rows))
        self._ids[new], self._noise_keys[new], self._seen[new] = map(torch.from_numpy, (ids, keys, seen))
        self._positions[new], self._last_positions[new] = map(torch.from_numpy, (positions, last_positions))
        self._is_running[new], self.n_rows = True, new.stop

    def progress(self) -> tuple[list[int], list[bool]]:
        """Each row's position, and whether it is running. This is where the host waits for the device."""
        return self._positions[: self.n_rows, 0].tolist(), self._is_running[: self.n_rows, 0].tolist()

    def tails(self, n_tokens: int) -> list[list[int]]:
        """Each row's latest tokens."""
        places = self._positions[: self.n_rows] + torch.arange(1 - n_tokens, 1, device=self._device)
        return self._ids.gather(1, places.clamp(min=0)).tolist()

    def read(self, slot: int, start: int, stop: int) -> tuple[list[int], list[float]]:
        """The ids at those positions, and their log-probabilities."""
        return self._ids[slot, start:stop].tolist(), self._log_probs[slot, start:stop].tolist()

    def release(self, finished: Sequence[int], furthest: int) -> list[tuple[int, int]]:
        """Frees those slots, and fills the gaps with the last rows. Returns the moves, as (from, to)."""
        n_left = self.n_rows - len(finished)
        stragglers = sorted(set(range(n_left, self.n_rows)) - set(finished))
        moves = list(zip(stragglers, (slot for slot in finished if slot < n_left), strict=True))
        if moves and isinstance(self._decoder, BatchDecoder):  # the other has one slot
            sources, targets = torch.tensor(moves, device=self._device).T
            self._decoder.move(sources, targets, furthest)
            for state in (
                self._ids,
                self._log_probs,
                self._noise_keys,
                self._positions,
                self._last_positions,
                self._seen,
            ):
                state[targets] = state[sources]
        self._is_running[:n_left], self._is_running[n_left:], self.n_rows = True, False, n_left
        return moves


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _power_of_two(number: int, least: int) -> int:
    return max(least, 2 ** math.ceil(math.log2(number)))


def _without_autocast_cache(device: torch.device) -> torch.autocast:
    """A graph must not read the cache's copies of the weights, which may be freed under it."""
    dtype, is_enabled = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, dtype, is_enabled, cache_enabled=False)
