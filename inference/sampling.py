"""Chooses every row's next token at once, by noise that belongs to the row and not to the batch."""

import numpy as np
import torch
from torch import Tensor

import core

_BLOCK = 512  # about the root of a large vocabulary


def noise_keys(seed: int, prompt_number: int, sample_number: int, n_tokens: int) -> np.ndarray:
    """Returns a key for each new token of a sample. The first ones do not depend on how many are asked for."""
    sequence = np.random.SeedSequence(seed, spawn_key=(prompt_number, sample_number))
    return sequence.generate_state(n_tokens).view(np.int32)


def choose_tokens(sampler: core.Sampler, logits: Tensor, seen: Tensor, keys: Tensor) -> Tensor:
    """Returns ids, (B, 1), for the logits and the tokens that each row has had, both (B, V), and its key, (B, 1)."""
    if (penalty := sampler.repetition_penalty) != 1:
        logits = torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
    if sampler.temperature == 0:
        return logits.argmax(-1, keepdim=True)
    vocab_size = logits.size(1)
    if sampler.top_k or sampler.top_p < 1:
        logits, ids = logits.topk(min(sampler.top_k or vocab_size, vocab_size))
        return _draw(sampler.probs(logits), ids, keys)
    # Noise for every token would cost half as much as the model. So a block of ids is drawn, and then one id in it.
    probs = sampler.probs(logits)
    n_whole = vocab_size // _BLOCK
    in_blocks, rest = probs.split([n_whole * _BLOCK, vocab_size % _BLOCK], 1)
    block_probs = torch.cat([in_blocks.unflatten(1, (n_whole, _BLOCK)).sum(-1), rest.sum(-1, keepdim=True)], 1)
    blocks = torch.arange(n_whole + 1, device=logits.device)[None]
    block = ~_draw(block_probs, ~blocks, keys)  # A block's noise is that of a negative id, and so no token's.
    ids = block * _BLOCK + torch.arange(min(_BLOCK, vocab_size), device=logits.device)  # (B, _BLOCK)
    return _draw(probs.gather(1, ids.clamp(max=vocab_size - 1)) * (ids < vocab_size), ids, keys)


def _draw(probs: Tensor, ids: Tensor, keys: Tensor) -> Tensor:
    """Draws by the Gumbel-max trick, which rounding sways less often than one draw along the cumulative sum."""
    winners = (probs / _exponential_noise(keys, ids)).argmax(-1, keepdim=True)
    return ids.expand_as(probs).gather(1, winners)


def _exponential_noise(keys: Tensor, ids: Tensor) -> Tensor:
    """Hashes the key and the token's id: a generator would give a row other numbers in another slot."""
    bits = keys + ids.int() * -1640531527  # int32, which wraps around; then MurmurHash3's finaliser
    for shift, factor in ((16, -2048144789), (13, -1028477387)):
        bits ^= (bits >> shift) & (2 ** (32 - shift) - 1)
        bits *= factor
    uniform = ((bits & 0x7FFFFFFF) + 0.5) / 2**31
    return -torch.log1p(-uniform.clamp(max=1 - 2**-24))
