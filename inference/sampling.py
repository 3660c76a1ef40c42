"""Chooses every row's next token at once, by noise that belongs to the row and not to the batch."""

import numpy as np
import torch
from torch import Tensor

import core


def noise_keys(seed: int, prompt_number: int, sample_number: int, n_tokens: int) -> np.ndarray:
    """One for each new token of a sample. The first ones do not depend on how many are asked for."""
    sequence = np.random.SeedSequence(seed, spawn_key=(prompt_number, sample_number))
    return sequence.generate_state(n_tokens).view(np.int32)


def choose_tokens(sampler: core.Sampler, logits: Tensor, seen: Tensor, keys: Tensor) -> Tensor:
    """From logits and the tokens that each row has had, both (B, V), and its noise key, (B, 1), to ids, (B, 1)."""
    if (penalty := sampler.repetition_penalty) != 1:
        logits = torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
    if sampler.temperature == 0:
        return logits.argmax(-1, keepdim=True)
    vocab_size = logits.size(1)
    ids = torch.arange(vocab_size, device=logits.device)[None]
    if sampler.top_k or sampler.top_p < 1:
        logits, ids = logits.topk(min(sampler.top_k or vocab_size, vocab_size))
    # The Gumbel-max trick. Unlike one draw along the cumulative sum, it is seldom swayed by the rounding of logits.
    winners = (sampler._probs(logits) / _exponential_noise(keys, ids)).argmax(-1, keepdim=True)
    return ids.expand_as(logits).gather(1, winners)


def _exponential_noise(keys: Tensor, ids: Tensor) -> Tensor:
    """A hash of the key and the token's id: a generator would give a row other numbers in another slot."""
    bits = keys + ids.int() * -1640531527  # int32, which wraps around; then MurmurHash3's finaliser
    for shift, factor in ((16, -2048144789), (13, -1028477387)):
        bits ^= (bits >> shift) & (2 ** (32 - shift) - 1)
        bits *= factor
    uniform = ((bits & 0x7FFFFFFF) + 0.5) / 2**31
    return -torch.log1p(-uniform.clamp(max=1 - 2**-24))
