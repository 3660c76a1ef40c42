"""What an objective needs from any model's logits: differentiable, and without holding them all at once."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recompute

import core
from interop.hf_model import HFModel
from runtime.kernels import aligned, loss_chunk_size
from runtime.trainable import Workload


def map_logits(
    model: core.LanguageModel,
    batch: core.Batch,
    function: Callable[[Tensor, Tensor], Tensor],
    by_target: Tensor | None = None,
) -> Tensor:
    """`function(logits, target ids)` at each target: (N,). It gets float32 logits, (chunk, V), and ids, (chunk,).

    Given `by_target`, (N,), it gets those values in place of the ids.
    """
    if by_target is None:
        by_target = batch.target_ids
    if (logits := own_logits(model, batch)) is not None:
        return function(logits.float(), by_target)

    def of_chunk(hidden: Tensor, head: Tensor, ids: Tensor) -> Tensor:
        return function(capped(model, F.linear(hidden, head)[:, :n_ids].float()), ids)

    n_ids = len(model.head)
    head = aligned(model.head)
    size = loss_chunk_size(len(head), head.device.type)
    chunks = zip(model.hidden_at_targets(batch).split(size), by_target.split(size), strict=True)
    # The backward pass computes each chunk's logits again.
    return torch.cat([recompute(of_chunk, hidden, head, ids, use_reentrant=False) for hidden, ids in chunks])


def target_log_probs(model: core.LanguageModel, batch: core.Batch, temperature: float = 1.0) -> Tensor:
    """The log-probability of each target: (N,)."""

    def of_chunk(logits: Tensor, ids: Tensor) -> Tensor:
        return -F.cross_entropy(logits if temperature == 1 else logits / temperature, ids, reduction="none")

    return map_logits(model, batch, of_chunk)


def log_probs(model: core.LanguageModel, batch: core.Batch) -> Tensor:
    """The log-probability of each target, and 0 where there is none: (B, T)."""
    values = target_log_probs(model, batch)
    return values.new_zeros(batch.targets.numel()).index_copy(0, batch.target_index, values).view_as(batch.targets)


def _summed_log_probs(model: core.LanguageModel, batch: core.Batch) -> core.Loss:
    return core.Loss(-target_log_probs(model, batch).sum(), count=len(batch.target_index))


# Of an objective that is built on `target_log_probs`. Autograd holds a chunk's logits and their gradient in float32.
LOG_PROBS_WORKLOAD = Workload(logit_bytes=14, trial_objective=_summed_log_probs)


def capped(model: core.LanguageModel, logits: Tensor) -> Tensor:
    """From what the output matrix gives to the model's logits. They differ under a soft cap, as in Gemma 2."""
    return model.capped(logits) if isinstance(model, HFModel) else logits


def own_logits(model: core.LanguageModel, batch: core.Batch) -> Tensor | None:
    """At each target, (N, V), if they are more than the output matrix times the hidden states. Otherwise None."""
    if isinstance(model, core.Transformer) or (isinstance(model, HFModel) and model.is_chunked):
        return None
    if isinstance(model, HFModel):
        logits = model(batch.inputs, positions=batch.positions)[0]
    else:
        logits = model(batch.inputs, batch.targets.clamp(min=0))[0]  # given no targets, nanoGPT predicts only the last
    if logits is None:
        raise core.UserError("for this objective, your model's forward must return its logits beside the loss.")
    return logits.flatten(0, -2)[batch.target_index]
