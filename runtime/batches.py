"""Rows and micro-batches. A row is a pure function of the seed and its number, so a position is one integer.

Shapes: B rows, T tokens, N targets.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from runtime.devices import set_up_thread
from runtime.distributed import all_gather_object
from runtime.env import rank, world_size
from runtime.plan import Plan

IGNORE = -100  # in place of a target that is not trained on


class Row(NamedTuple):
    """A named tuple with more fields may stand in for it: those numbers or arrays arrive in `Batch.extras`."""

    inputs: np.ndarray  # (T,)
    targets: np.ndarray  # (T,) the token that follows each input, or IGNORE
    positions: np.ndarray | None = None  # (T,) restart at 0 with each document, which then sees only itself


class Rows(Protocol):
    """A dataset in which any number from 0 up gives a row. `len` is one epoch; later ones repeat it in new orders.

    Rows that read only part of a source may also have an `origin`: a digest of all of it, which resuming checks.
    Rows that are quicker to read together may have torch's `__getitems__`, from a list of numbers to a list of rows.
    Rows with a `piece_len` promise that any `positions` restart every so many tokens.
    """

    @property
    def fingerprint(self) -> str:
        """Changes with the content, but not with where it is stored."""

    def __len__(self) -> int: ...

    def __getitem__(self, number: int) -> Row: ...


class Batch(NamedTuple):
    """A micro-batch: rows stacked for one forward pass."""

    inputs: Tensor  # (B, T)
    targets: Tensor  # (B, T)
    positions: Tensor | None  # (B, T)
    target_index: Tensor  # (N,) into the flattened targets. On a GPU, the search for them would force a sync.
    extras: dict[str, Tensor]  # Each is (B, ...).
    is_filler: bool = False  # A filler counts for nothing. It lets a rank with no rows left join in the collectives.

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Batch:
        inputs = _stack([row.inputs for row in rows])
        targets = _stack([row.targets for row in rows])
        positions = None
        if any(row.positions is not None for row in rows):
            positions = _stack([np.arange(len(row.inputs)) if row.positions is None else row.positions for row in rows])
        target_index = torch.from_numpy(np.flatnonzero(targets.numpy() != IGNORE))
        extra_names = rows[0]._fields[len(Row._fields) :]
        extras = {name: _stack([getattr(row, name) for row in rows]) for name in extra_names}
        return cls(inputs, targets, positions, target_index, extras)

    @property
    def target_ids(self) -> Tensor:
        return self.targets.flatten()[self.target_index]  # (N,)

    def cut_into(self, piece_len: int) -> Batch:
        """Makes each packed piece a row. That needs no mask, and attention costs less."""
        inputs = self.inputs.view(-1, piece_len)
        return self._replace(inputs=inputs, targets=self.targets.view_as(inputs), positions=None)

    def pinned_for(self, device: torch.device) -> Batch:
        return tree_map_only(Tensor, Tensor.pin_memory, self) if device.type == "cuda" else self

    def to(self, device: torch.device) -> Batch:
        return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"), self)


def _stack(values: Sequence[Any]) -> Tensor:
    stacked = torch.from_numpy(np.array(values))
    return stacked.float() if stacked.dtype == torch.float64 else stacked


class Loader:
    """Reads the next step's micro-batches on a thread, while the device works on this step's."""

    def __init__(self, plan: Plan, device: torch.device, *, pad: bool) -> None:
        self._read = lambda rows, start: list(micro_batches(rows, plan.rows_from(start), plan, device, pad=pad))
        self._plan = plan
        self._ahead = dict[tuple[int, int], Future[list[Batch]]]()
        self._thread = ThreadPoolExecutor(1, initializer=set_up_thread, initargs=(device,))

    def load(self, rows: Rows, start: int) -> list[Batch]:
        """This rank's micro-batches for the step that begins at that row."""
        batches = (self._ahead.get((id(rows), start)) or self._thread.submit(self._read, rows, start)).result()
        stop = self._plan.rows_from(start).stop
        self._ahead = {(id(rows), stop): self._thread.submit(self._read, rows, stop)}
        return batches

    def close(self) -> None:
        self._thread.shutdown()


def micro_batches(rows: Rows, numbers: range, plan: Plan, device: torch.device, *, pad: bool = True) -> Iterator[Batch]:
    """This rank's share of those rows, in as many micro-batches on every rank.

    With `pad`, rows without targets keep the shape fixed. That suits only a loss that counts targets.
    """
    mine = local_rows(numbers, plan.rows_per_group, rank())
    for start in range(0, len(local_rows(numbers, plan.rows_per_group, 0)), plan.batch_size):  # rank 0 has the most
        chosen = read_rows(rows, mine[start : start + plan.batch_size])
        if pad and len(chosen) < plan.batch_size:
            padding = rows[numbers.start]._replace(targets=np.full(plan.seq_len, IGNORE))
            chosen += [padding] * (plan.batch_size - len(chosen))
        batch = Batch.of(chosen or read_rows(rows, numbers[: plan.rows_per_group]))
        if hasattr(rows, "piece_len") and chosen and all(row.positions is not None for row in chosen):
            batch = batch.cut_into(rows.piece_len)
        yield batch._replace(is_filler=not chosen).pinned_for(device)


def local_rows(numbers: range, rows_per_group: int, of_rank: int) -> list[int]:
    """Whole groups are dealt to the ranks in turn."""
    starts = range(0, len(numbers), rows_per_group)[of_rank :: world_size()]
    return [number for start in starts for number in numbers[start : start + rows_per_group]]


def even_out(batches: Sequence[Batch]) -> list[Batch]:
    """Adds fillers until every rank has as many micro-batches, as FSDP needs. A rank with none borrows one."""
    counts = all_gather_object(len(batches))
    if min(counts) == max(counts):
        return list(batches)
    example = all_gather_object(batches[0].to(torch.device("cpu")) if batches else None)[counts.index(max(counts))]
    return [*batches, *[example._replace(is_filler=True)] * (max(counts) - len(batches))]


def read_rows(rows: Any, numbers: Sequence[int]) -> list[Row]:
    are_together = len(numbers) > 0 and hasattr(type(rows), "__getitems__")
    return rows.__getitems__(numbers) if are_together else [rows[number] for number in numbers]


def shuffled(number: int, count: int, seed: int) -> int:
    """Which of `count` items comes at place `number`, each epoch in a new order: a Feistel network permutes them."""
    epoch, index = divmod(number, count)
    bits = (count.bit_length() + 1) // 2
    rounds = _feistel_rounds(seed, epoch, bits)
    while True:
        left, right = divmod(index, 1 << bits)
        for noise in rounds:
            left, right = right, left ^ noise[right]
        index = left << bits | right
        if index < count:  # otherwise permute again, which must come back into range
            return index


@lru_cache(4096)  # each has some root of `count` entries; a packed source has 256 bands with a seed each
def _feistel_rounds(seed: int, epoch: int, bits: int) -> list[list[int]]:
    def noise(turn: int, right: int) -> int:
        hashed = hashlib.blake2b(f"{seed} {epoch} {turn} {right}".encode(), digest_size=8)
        return int.from_bytes(hashed.digest(), "little") % (1 << bits)

    return [[noise(turn, right) for right in range(1 << bits)] for turn in range(4)]
