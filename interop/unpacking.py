"""Runs packed rows with each document in a row of its own, for models that carry state from one into the next.

No mask stops a convolution or linear attention. Padding on the right needs no mask, because the model is causal.
"""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

import core


def run_unpacked(forward: Callable[[Tensor], Tensor], ids: Tensor, positions: Tensor, *, is_sharded: bool) -> Tensor:
    """What `forward` gives for each document alone, in the packed rows' layout: (B, T) to (B, T, C)."""
    batches, source = _unpack_documents(ids.cpu().numpy(), positions.cpu().numpy())
    if is_sharded:  # every call gathers the weights from all ranks, so all must make as many
        n_calls = max(core.all_gather_object(len(batches)))
        batches += [np.zeros((1, 1), np.int64)] * (n_calls - len(batches))
    # Unread outputs stay in the graph, so the backward pass too visits every call.
    outputs = torch.cat([forward(torch.from_numpy(batch).to(ids.device)).flatten(0, 1) for batch in batches])  # (N, C)
    return outputs.index_select(0, torch.from_numpy(source).to(ids.device)).unflatten(0, ids.shape)


def keep_from_compiler(blocks: Iterable[nn.Module]) -> None:
    """Each call has a new shape, and the compiler would start again for one after another, for minutes each."""
    eagerly = torch.compiler.disable(lambda forward, *args, **kwargs: forward(*args, **kwargs))
    for block in blocks:
        block.forward = partial(eagerly, block.forward)  # unlike a closure, this follows the block into a deep copy


def _unpack_documents(ids: np.ndarray, positions: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Right-padded batches of documents, and the place of each packed token in them, all flattened and joined."""
    is_first = positions == 0
    is_first[:, 0] = True
    ids = ids.ravel()
    starts = np.flatnonzero(is_first)
    lengths = np.diff(starts, append=ids.size)
    # Each token of padding looks like a document of one token. Equal ones have equal outputs, so only one is run.
    lone = starts[lengths == 1]
    _, first, copy_of = np.unique(ids[lone], return_index=True, return_inverse=True)
    is_run = (lengths > 1) | np.isin(starts, lone[first])
    starts = starts[is_run]
    lengths = lengths[is_run]

    batches = []
    source = np.empty(ids.size, np.int64)
    n_done = 0
    for group in _group_by_length(lengths):
        columns = np.arange(lengths[group].max())
        places = starts[group, None] + columns  # (documents, longest)
        is_real = columns < lengths[group, None]
        batches.append(ids[np.where(is_real, places, starts[group, None])])  # any token will do as padding
        source[places[is_real]] = n_done + np.flatnonzero(is_real)
        n_done += places.size
    source[lone] = source[lone[first]][copy_of]
    return batches, source


def _group_by_length(lengths: np.ndarray) -> list[np.ndarray]:
    """The indices of the documents in each batch: the split with the least cost in tokens, padding and calls."""
    # A call costs as much as some tokens. As a share of all, that keeps both the calls and the padding few at any size.
    call_cost = max(64, lengths.sum() // 40)
    order = np.argsort(lengths, kind="stable")
    cost = np.zeros(len(order) + 1, np.int64)  # of the n shortest documents, at best
    last_start = np.zeros_like(cost)  # where their last batch then starts
    for n, longest in enumerate(lengths[order], 1):
        by_start = cost[:n] + (n - np.arange(n)) * longest + call_cost
        cost[n] = by_start.min()
        last_start[n] = by_start.argmin()
    groups = []
    stop = len(order)
    while stop:
        groups.append(order[last_start[stop] : stop])
        stop = last_start[stop]
    return groups
