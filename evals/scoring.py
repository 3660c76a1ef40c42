"""The log-probabilities of given tokens, from which choices, probes and losses are scored."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import core
from inference.backbone import Backbone, checked_backbone
from inference.prefix_trees import Trees, pack_trees
from runtime.kernels import without_cudnn

_LOGITS_TOKENS = 1024  # whose logits are held at once


class Scored(NamedTuple):
    ids: Sequence[int] | np.ndarray
    n_targets: int  # how many of the last tokens are scored; never the first token, which nothing predicts


class Score(NamedTuple):
    log_probs: np.ndarray  # (n_targets,)
    is_greedy: bool  # every target is the likeliest token


@torch.no_grad()
@without_cudnn()
def score_rows(
    model: core.LanguageModel, rows: Sequence[Scored], on_batch: Callable[[int], object] = lambda n_rows: None
) -> list[Score]:
    """What rows begin with alike is computed once. Float32 weights are run in float32, even under autocast."""
    weight = next(model.parameters())
    inputs = [row.ids[:-1] for row in rows]
    scores = [Score(np.zeros(0), True)] * len(rows)
    with torch.autocast(weight.device.type, enabled=False) if weight.dtype == torch.float32 else nullcontext():
        backbone = checked_backbone(model, max(map(len, inputs), default=0))
        widest, micro_batch_tokens = (backbone.widest_tree, None) if backbone else (0, _LOGITS_TOKENS)
        for trees in pack_trees(inputs, widest, weight.device, micro_batch_tokens):
            places = {n: own[max(0, len(own) - rows[n].n_targets) :] for n, own in trees.places.items()}
            targets = [np.asarray(rows[n].ids[len(rows[n].ids) - len(own) :], np.int64) for n, own in places.items()]
            log_probs, is_likeliest = _score_targets(
                _logits_of(model, backbone, trees), np.concatenate([*places.values()]), np.concatenate(targets)
            )
            start = 0
            for number, own in places.items():
                mine = slice(start, start + len(own))
                start = start + len(own)
                scores[number] = Score(log_probs[mine], bool(is_likeliest[mine].all()))
            on_batch(len(places))
    return scores


def log_probabilities(
    model: core.LanguageModel, rows: Sequence[Scored], on_batch: Callable[[int], object] = lambda n_rows: None
) -> list[np.ndarray]:
    return [score.log_probs for score in score_rows(model, rows, on_batch)]


def _logits_of(model: core.LanguageModel, backbone: Backbone | None, trees: Trees) -> Callable[[np.ndarray], Tensor]:
    """Runs the model. The result gives the logits at places in the flattened rows, (N, V)."""
    if backbone:
        hidden = backbone.hidden(trees.ids, trees.positions, trees.mask).flatten(0, 1)
        return lambda places: backbone.logits(hidden[places])
    logits = model(trees.ids)[0]  # (B, T, V)
    if logits.size(1) < trees.ids.size(1):  # nanoGPT, given no targets, predicts only the last token
        logits = model(trees.ids, trees.ids)[0]
    return lambda places: logits.flatten(0, 1)[places]


def _score_targets(
    logits_at: Callable[[np.ndarray], Tensor], places: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each target's log-probability, and whether it is the likeliest token. Several may have one place."""
    log_probs = np.zeros(len(places))
    is_likeliest = np.zeros(len(places), bool)
    distinct, index = np.unique(places, return_inverse=True)
    for start in range(0, len(distinct), _LOGITS_TOKENS):
        logits = logits_at(distinct[start : start + _LOGITS_TOKENS]).float()  # (chunk, V)
        is_here = (start <= index) & (index < start + _LOGITS_TOKENS)
        own_rows = index[is_here] - start
        chosen = logits[own_rows, targets[is_here]]
        highest = logits.amax(-1, keepdim=True)
        log_sums = highest[:, 0] + logits.sub_(highest).exp_().sum(-1).log()  # in place: the logits are large
        log_probs[is_here] = (chosen - log_sums[own_rows]).cpu().numpy()
        is_likeliest[is_here] = (chosen == highest[own_rows, 0]).cpu().numpy()
    return log_probs, is_likeliest
