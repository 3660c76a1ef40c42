"""The log-probabilities of given tokens, from which probes and all other tasks are scored."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch

import core

_MICRO_BATCH_TOKENS = 1024  # their logits are all held at once


class Scored(NamedTuple):
    ids: Sequence[int] | np.ndarray
    n_targets: int  # how many of the last tokens are scored; never the first token, which nothing predicts


@torch.no_grad()
@core.without_cudnn()
def log_probabilities(
    model: core.LanguageModel, rows: Sequence[Scored], on_batch: Callable[[int], object] = lambda n_rows: None
) -> list[np.ndarray]:
    """For each row, those of its targets. Float32 weights are run in float32, even under autocast."""
    weight = next(model.parameters())
    results = [np.zeros(0)] * len(rows)
    waiting = sorted(range(len(rows)), key=lambda index: len(rows[index].ids))
    while waiting:  # longest first, with rows of similar length together
        width = len(rows[waiting[-1]].ids)
        batch = [waiting.pop() for _ in range(min(len(waiting), max(1, _MICRO_BATCH_TOKENS // width)))]
        padded = np.stack([np.pad(rows[index].ids, (0, width - len(rows[index].ids))) for index in batch])
        ids = torch.tensor(padded, dtype=torch.int64, device=weight.device)  # (B, T + 1)
        inputs, targets = ids[:, :-1].contiguous(), ids[:, 1:].contiguous()  # each (B, T)
        with torch.autocast(weight.device.type, enabled=False) if weight.dtype == torch.float32 else nullcontext():
            logits = model(inputs)[0]  # (B, T, vocab_size)
            if logits.size(1) < width - 1:  # nanoGPT, given no targets, predicts only the last token
                logits = model(inputs, targets)[0]
        for index, row_targets, row_logits in zip(batch, targets, logits, strict=True):
            end = len(rows[index].ids) - 1
            scored = slice(max(0, end - rows[index].n_targets), end)
            chosen = row_logits[scored].float().log_softmax(-1).gather(1, row_targets[scored, None])  # (n_targets, 1)
            results[index] = chosen[:, 0].cpu().double().numpy()
        on_batch(len(batch))
    return results
