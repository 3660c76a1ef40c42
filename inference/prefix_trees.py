"""Packs token sequences into rows, so that what they begin with alike is computed once and next to nothing is padding.

The sequences A B C and A B D become the row A B C D at the positions 0 1 2 2, in which D does not see C. That serves
the choices of a question, the samples of a prompt, and a system prompt or few-shot examples that many prompts share.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Ids = Sequence[int] | np.ndarray

_USUAL_TREE_TOKENS = 256  # Attention within a row is dense, so rows are short unless they share much.


class Trees(NamedTuple):
    """A micro-batch with one prefix tree in each row."""

    ids: Tensor  # (B, T)
    positions: Tensor  # (B, T)
    mask: Tensor | None  # (B, 1, T, T); None if no tree branches, so that attention is plainly causal
    places: dict[int, np.ndarray]  # for each sequence in it, by its number: where its tokens are in the flattened rows


@dataclass
class _Tree:
    n_shared: dict[int, int] = field(default_factory=dict)  # by sequence: the tokens it shares with the one before
    size: int = 0
    branches: bool = False


def pack_trees(
    sequences: Sequence[Ids], widest: float, device: torch.device, micro_batch_tokens: int | None = None
) -> Iterator[Trees]:
    """Every sequence is in one micro-batch. No tree that branches has over `widest` tokens."""
    micro_batch_tokens = micro_batch_tokens or (1024 if device.type == "cpu" else 8192)
    waiting = sorted(_grow_trees(sequences, widest), key=lambda tree: tree.size)
    while waiting:
        trees = [waiting.pop()]  # the largest first, so that a lack of memory shows at once
        width = trees[0].size
        while waiting and (len(trees) + 1) * width <= micro_batch_tokens:
            if device.type == "cpu" and waiting[-1].size < 0.9 * width:  # There, padding costs more than a call.
                break
            if waiting[-1].branches and width > widest:
                break
            trees.append(waiting.pop())
        yield _lay_out(trees, sequences, device)


def _grow_trees(sequences: Sequence[Ids], widest: float) -> list[_Tree]:
    """In sorted order, a sequence shares the most with its neighbour, and a token's descendants follow it."""
    trees = [_Tree()]
    previous = np.zeros(0)
    sort_keys = [np.asarray(ids, ">u4").tobytes() for ids in sequences]
    for number in sorted(range(len(sequences)), key=sort_keys.__getitem__):
        ids = np.asarray(sequences[number])
        tree = trees[-1]
        overlap = min(len(ids), len(previous))
        n_shared = int(np.cumprod(ids[:overlap] == previous[:overlap]).sum())
        branches = tree.branches or n_shared < len(previous)
        room = min(widest, max(_USUAL_TREE_TOKENS, len(ids) + n_shared))
        if branches and n_shared < len(ids) and tree.size + len(ids) - n_shared > room:
            tree = _Tree()
            trees.append(tree)
            n_shared = 0
            branches = False
        tree.n_shared[number] = n_shared
        tree.branches = branches
        tree.size += len(ids) - n_shared
        previous = ids
    return [tree for tree in trees if tree.size]


def _lay_out(trees: Sequence[_Tree], sequences: Sequence[Ids], device: torch.device) -> Trees:
    width = trees[0].size
    ids = np.zeros((len(trees), width), np.int64)
    positions = np.tile(np.arange(width), (len(trees), 1))
    last_descendants = positions.copy()  # (B, T); padding sees only itself
    places = {}
    for row, tree in enumerate(trees):
        path = np.zeros(0, np.int64)  # where the latest sequence's tokens are in the row
        size = 0
        for number, n_shared in tree.n_shared.items():
            length = len(sequences[number])
            path = np.concatenate([path[:n_shared], np.arange(size, size + length - n_shared)])
            size += length - n_shared
            ids[row, path] = sequences[number]
            positions[row, path] = np.arange(length)
            last_descendants[row, path] = size - 1
            places[number] = row * width + path
        positions[row, size:] = 0
    mask = None
    if any(tree.branches for tree in trees):
        queries = torch.arange(width, device=device)[:, None]
        last_queries = torch.from_numpy(last_descendants).to(device)[:, None, None]  # (B, 1, 1, T)
        mask = (queries >= queries.T) & (queries <= last_queries)
    return Trees(torch.from_numpy(ids).to(device), torch.from_numpy(positions).to(device), mask, places)
