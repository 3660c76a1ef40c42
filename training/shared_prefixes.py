"""Our model on packed rows whose documents begin alike, as the two sides of a pair and the samples of a prompt do.

A token's hidden state depends only on the tokens up to it. So each distinct prefix goes through the layers once, and
padding not at all. Only attention sees the rows as they were packed. Shapes: M distinct prefixes.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

import core
from runtime.kernels import attend
from runtime.tokenizer import shared_length
from training.packed_attention import PackedTransformer, mask_of, plain_positions


def for_shared_prefixes(model: core.LanguageModel, seq_len: int) -> core.LanguageModel:
    """Calls `for_training` for packed rows, and lets our own model compute each prefix once."""
    model = model.for_training(seq_len, packed=True)
    if isinstance(model, core.Transformer):
        return SharingTransformer(model.config, model.state_dict())
    return model


class SharingTransformer(PackedTransformer):
    def to_device(self, batch: core.Batch, device: torch.device) -> core.Batch:
        if batch.positions is not None:
            first_places, prefix_at = _distinct_prefixes(batch)
            batch = batch._replace(extras=batch.extras | {"first_places": first_places, "prefix_at": prefix_at})
        return super().to_device(batch, device)

    def hidden_at_targets(self, batch: core.Batch) -> Tensor:
        if "prefix_at" not in batch.extras:
            return super().hidden_at_targets(batch)
        first_places = batch.extras["first_places"]
        prefix_at = batch.extras["prefix_at"]
        ids, positions = (x.flatten()[first_places][None] for x in (batch.inputs, plain_positions(batch)))  # (1, M)
        attend_in_rows = partial(attend, mask=mask_of(batch.positions), dropout=0.0)
        attend_once = partial(_attend_as_packed, attend_in_rows, first_places, prefix_at)
        hidden = self.run_layers(ids, positions, attend_once)[0]  # (M, C)
        return hidden.index_select(0, prefix_at.flatten()[batch.target_index])


def _attend_as_packed(
    attend_in_rows: Callable[..., Tensor], first_places: Tensor, prefix_at: Tensor, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """q, k, v and the result are (1, heads, M, D)."""

    def as_packed(x: Tensor) -> Tensor:
        tokens = x[0].transpose(0, 1).index_select(0, prefix_at.flatten())  # (B * T, heads, D)
        return tokens.unflatten(0, prefix_at.shape).transpose(1, 2)

    y = attend_in_rows(as_packed(q), as_packed(k), as_packed(v))  # (B, H, T, D)
    return y.transpose(1, 2).flatten(0, 1).index_select(0, first_places).transpose(0, 1)[None]


def _distinct_prefixes(batch: core.Batch) -> tuple[Tensor, Tensor]:
    """Where in the flattened rows each one first ends, (M,), and which one ends at each place, (B, T).

    No loss reads a token after its document's last target, so any prefix may stand in for it.
    """
    ids = batch.inputs.flatten().numpy()
    targets = batch.target_index.numpy()
    starts = targets - plain_positions(batch).flatten().numpy()[targets]  # of each target's document
    stops = dict(zip(starts.tolist(), (targets + 1).tolist(), strict=True))  # a document's last target stays
    prefix_at = np.zeros(len(ids), np.int64)
    first_places = [0]
    previous = slice(0, 0)
    # In sorted order, a document shares the most with the one before it.
    for document in sorted(map(slice, stops, stops.values()), key=lambda document: ids[document].tobytes()):
        n_shared = shared_length(ids[document].tolist(), ids[previous].tolist())
        new = range(document.start + n_shared, document.stop)
        prefix_at[document.start : new.start] = prefix_at[previous][:n_shared]
        prefix_at[new.start : new.stop] = len(first_places) + np.arange(len(new))
        first_places += new
        previous = document
    first_places += [0] * (-len(first_places) % 64)  # kernels are planned for each shape, so few should occur
    return torch.tensor(first_places), torch.from_numpy(prefix_at).view_as(batch.inputs)
