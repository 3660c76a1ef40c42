"""A loss that computes under a quarter of the logits. In a small model, the output matrix is up to half the work.

Shapes: N targets, C n_embd, V vocab_size, S the ids that are scored.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F

import core
from core import IGNORE, Batch, Loss
from runtime.batches import read_rows
from runtime.trainable import cross_entropy

_GROUP = 8


class SampledSoftmax:
    """An objective. The commonest eighth of the ids are always scored, and the others in groups of eight.

    In each step another member stands for its whole group, unless the target is in that group. The choice follows from
    the step alone, so the loss is the same with any micro-batches and ranks.
    """

    __name__ = "cross_entropy"  # It estimates that, so a run may resume with or without it.

    def __init__(self, rows: core.Rows, vocab_size: int, seq_len: int) -> None:
        sample = read_rows(rows, range(math.ceil(32 * vocab_size / seq_len)))
        counts = np.bincount(np.concatenate([row.targets[row.targets != IGNORE] for row in sample]), None, vocab_size)
        by_count = torch.from_numpy(np.argsort(-counts, kind="stable"))
        n_groups = vocab_size * (_GROUP - 1) // _GROUP**2
        n_common = vocab_size - _GROUP * n_groups
        common = by_count[:n_common].expand(_GROUP, -1)
        self._ids = torch.cat([common, by_count[n_common:].view(-1, _GROUP).T], 1)  # (_GROUP, S): for each turn
        places = torch.arange(n_common + n_groups)
        self._places = torch.empty_like(by_count).scatter_(0, self._ids.flatten(), places.repeat(_GROUP))  # (V,)
        self._log_weights = (places >= n_common) * math.log(_GROUP)  # (S,)
        self._turn: int | None = 0

    def follow(self, run: core.Run) -> None:
        """Call it before each step. The run's end has the whole softmax, which removes the estimate's bias."""
        # In a fixed order, a kind of row that comes every 8 steps would never meet most ids, and could favour them.
        order = np.random.default_rng(run.step // _GROUP).permutation(_GROUP)
        self._turn = None if run.is_ending else int(order[run.step % _GROUP])

    def __call__(self, model: core.LanguageModel, batch: Batch) -> Loss:
        if self._turn is None:
            return cross_entropy(model, batch)
        device = batch.inputs.device
        self._ids, self._places, self._log_weights = (
            x.to(device) for x in (self._ids, self._places, self._log_weights)
        )
        hidden = model.hidden_at_targets(batch)  # (N, C)
        targets = batch.target_ids
        logits = F.linear(hidden, F.embedding(self._ids[self._turn], model.head), self._log_weights)  # (N, S)
        at_target = (hidden * F.embedding(targets, model.head)).sum(1, keepdim=True)  # (N, 1)
        places = self._places[targets]
        logits.scatter_(1, places[:, None], at_target.to(logits.dtype))
        return Loss(F.cross_entropy(logits.float(), places, reduction="sum"), len(targets))


def sampled_softmax_for(settings: core.Settings, rows: core.Rows, model: core.LanguageModel) -> SampledSoftmax | None:
    if not settings.sampled_softmax:
        return None
    if settings.teacher or not model.is_native:
        raise core.UserError("--sampled_softmax needs a model of ours and no --teacher: give --sampled_softmax=false.")
    return SampledSoftmax(rows, model.vocab_size, settings.seq_len)
