"""Starts a new model from the data's counts of token pairs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import core
from core import IGNORE, Row, Settings, UserError
from loaders.corpus import Corpus
from loaders.windows import Windows
from runtime.batches import read_rows
from runtime.optim import OptimizerConfig


def should_prime(settings: Settings, model: core.LanguageModel) -> bool:
    can_prime = isinstance(model, core.Transformer) and not settings.base and not model.config.tie_embeddings
    if settings.prime and not can_prime:
        raise UserError("--prime needs a new model of ours with no --tie_embeddings: leave it out.")
    if settings.prime is None:
        return can_prime and not settings.model
    return settings.prime


def plan_priming(
    model: Any, corpus: Corpus, seed: int, step_tokens: int, scaled: OptimizerConfig | None
) -> tuple[Callable[[], None], OptimizerConfig]:
    """Returns the function that primes the model, and the optimizer to suit it: the scaling rule's, if that applies."""

    def prime() -> None:
        """Counts up to 4M tokens, from the part that any budget reads. Long rows are quick to read."""
        rows = []
        for source, share in zip(corpus.trained, corpus.shares, strict=True):
            own = Windows.for_tokenizer(source.read(0)[0], corpus.tokenizer, model.vocab_size, seq_len=2**13, seed=seed)
            n_rows = math.ceil(share * min(2**9, corpus.n_tokens / 2**13))
            rows += read_rows(own, range(min(len(own), n_rows)))
        embedding_rms = 1.0 if scaled else 3.0  # It suits the embedding's learning rate.
        prime_weights(model, rows, embedding_rms)

    multiples = {"muon": 4.0, "embedding": 30.0, "head": 2.0, "norms": 10.0}
    return prime, scaled or OptimizerConfig(multiples, momentum=0.9, quick_newton_schulz=step_tokens < 2**15)


@torch.no_grad()
def prime_weights(model: core.Transformer, rows: Sequence[Row], embedding_rms: float = 3.0) -> None:
    """Gives a new, untied model what its first hundreds of steps would learn: which token follows which, and that
    near tokens matter most. Channel 0 of the embedding is a constant, which serves as the bias that it lacks.
    """
    width = model.config.n_embd
    log_prior, before, after = _factor_bigrams(rows, model.vocab_size, max(1, min(256, width * 15 // 16 - 1)))
    constant = width**0.5 / 4
    room = width * 15 / 16
    scale = room**0.5 / before.norm(dim=1).max().clamp(min=1e-6)
    # Noise tells rare tokens apart, and makes all rows equally long, so that the final norm changes none.
    noise = F.normalize(torch.randn(model.vocab_size, width - 1 - before.size(1)))
    noise *= (room - (scale * before).square().sum(1, keepdim=True)).clamp(min=0).sqrt()
    embedding = F.pad(torch.cat([scale * before, noise], 1), (1, 0), value=constant)  # (V, C), of RMS 1
    model.embed_tokens.weight.copy_(embedding_rms * embedding)
    model.head.copy_(torch.cat([(log_prior - log_prior.mean()) / constant, after / scale, 0 * noise], 1))
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight[:, 0] = 2 / constant  # what all queries and keys share, RoPE turns into a score for nearness
            weight.div_(5**0.5)  # back to outputs of size 1
    model.is_primed = True


def _factor_bigrams(rows: Sequence[Row], vocab_size: int, n_factors: int) -> tuple[Tensor, Tensor, Tensor]:
    """Counts pairs of tokens. The logits that follow token i are then about `log_prior + after @ before[i]`."""
    codes = np.concatenate([(row.inputs * vocab_size + row.targets)[row.targets != IGNORE] for row in rows])
    pairs, counts = map(torch.from_numpy, np.unique(codes, return_counts=True))
    first = pairs // vocab_size
    second = pairs % vocab_size
    prior = F.normalize(torch.bincount(second, counts, vocab_size).float() + 1, p=1, dim=0)
    lift = torch.log1p(counts / (100 * prior[second]))  # over the prior, which weighs as much as 100 pairs
    root = prior.sqrt()  # the fit should be best for common tokens
    places = torch.stack([first, second])
    values = lift * root[first] * root[second]
    with torch.sparse.check_sparse_tensor_invariants(False):  # unless it is told, torch 2.11 warns
        weighted = torch.sparse_coo_tensor(places, values, (vocab_size, vocab_size))
    left, strengths, right = torch.svd_lowrank(weighted, min(n_factors, vocab_size), niter=1)
    sizes = strengths.sqrt().copysign(left.pow(3).sum(0))  # the solver's signs change with the number of threads
    return prior.log()[:, None], left * sizes / root[:, None], right * sizes / root[:, None]
