"""What an objective needs from any model's logits: differentiable, and without holding them all at once."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recompute

import core
from interop.adapter import Adapter


def map_logits(model: core.LanguageModel, batch: core.Batch, function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`function(logits, target ids)` at each target: (N,). It gets float32 logits, (chunk, V), and ids, (chunk,)."""
    if (logits := _own_logits(model, batch)) is not None:
        return function(logits.flatten(0, -2)[batch.target_index].float(), batch.target_ids)

    def of_chunk(hidden: Tensor, head: Tensor, ids: Tensor) -> Tensor:
        logits = F.linear(hidden, head).float()
        return function(model.capped(logits) if isinstance(model, Adapter) else logits, ids)

    size = core.loss_chunk_size(model.head)
    chunks = zip(model.hidden_at_targets(batch).split(size), batch.target_ids.split(size), strict=True)
    # The backward pass computes each chunk's logits again.
    return torch.cat([recompute(of_chunk, hidden, model.head, ids, use_reentrant=False) for hidden, ids in chunks])


def log_probs(model: core.LanguageModel, batch: core.Batch) -> Tensor:
    """The log-probability of each target, and 0 where there is none: (B, T)."""
    losses = map_logits(model, batch, partial(F.cross_entropy, reduction="none"))
    return losses.new_zeros(batch.targets.numel()).index_copy(0, batch.target_index, -losses).view_as(batch.targets)


def _own_logits(model: core.LanguageModel, batch: core.Batch) -> Tensor | None:
    """All of them, (B, T, V), if they are more than the output matrix times the hidden states. Otherwise None."""
    if isinstance(model, core.Transformer):
        return None
    if isinstance(model, Adapter):
        return None if model.is_chunked else model(batch.inputs, positions=batch.positions)[0]
    logits = model(batch.inputs, batch.targets.clamp(min=0))[0]  # given no targets, nanoGPT predicts only the last
    if logits is None:
        raise core.UserError("for this objective, your model's forward must return its logits beside the loss.")
    return logits
