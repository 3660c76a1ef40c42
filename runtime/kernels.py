"""The fastest way to run a matmul or attention on each device. None of them changes what is computed."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from runtime.devices import Device

# The fast path is the compiler, cuDNN's and the variable-length attention, and the loss's shortcuts. If it fails the
# check before step 1, it is off for the whole run, and for a teacher or a reference too: the card is at fault.
FAST_PATH = SimpleNamespace(is_on=True)

Mask = Tensor | Callable[[Tensor, Tensor, Tensor], Tensor] | None  # For packed rows, it may be a function of q, k, v.
# On recent cards SDPA prefers cuDNN, which is the fastest. But it plans each new shape anew, and is reported to give
# NaN under a mask (pytorch 196678) and to corrupt decoding (193893).
without_cudnn = partial(sdpa_kernel, [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def matmul_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def is_all_16_bit(device: Device, dtype: torch.dtype) -> bool:
    """Whether the residual stream and the weights that FSDP gathers take `dtype` too. In float16, sums may overflow."""
    return device.type == "cuda" and dtype == torch.bfloat16


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. In decoding, a CPU's BLAS is faster with the matrix on the left, and cut up for its threads."""
    is_decoding = x.is_cpu and x.numel() == len(x) * x.size(-1) and len(x) <= 64
    if not is_decoding or x.dtype != torch.float32:
        return F.linear(x, weight, bias)
    parts = weight.view(math.gcd(len(weight), 16), -1, x.size(-1))  # (parts, out / parts, in)
    y = (parts @ x.reshape(1, len(x), -1).mT).view(-1, len(x))  # (out, B)
    y = y.T.contiguous().view(*x.shape[:-1], -1)
    return y if bias is None else y + bias.to(y.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, dropout: float) -> Tensor:
    """Causal grouped-query attention, by the fastest kernel. q is (B, H, T, D); k and v are (B, KV, S, D)."""
    if callable(mask):
        return mask(q, k, v)
    if q.size(2) == 1:  # decoding: heads that share keys become several queries, so that the keys are read once
        grouped = q.reshape(len(q), k.size(1), -1, q.size(3))  # (B, KV, H / KV, D)
        return F.scaled_dot_product_attention(grouped, k, v, mask, dropout).reshape(q.shape)
    if q.is_cpu and q.dtype == torch.bfloat16 and q.size(2) == k.size(2) <= 512:
        return _attend_by_matmul(q, k, v, mask, dropout)
    k, v = keys_for_fused_attention(q, k, v, mask)
    enable_gqa = q.size(1) != k.size(1)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None, enable_gqa=enable_gqa)


def keys_for_fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Only the flash kernel shares KV heads. Where it cannot run, sharing would select the slowest kernel."""
    group_size = q.size(1) // k.size(1)
    if group_size > 1 and q.is_cuda and (mask is not None or matmul_dtype(q) != torch.bfloat16):
        return k.repeat_interleave(group_size, dim=1), v.repeat_interleave(group_size, dim=1)
    return k, v


def _attend_by_matmul(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    """Attention spelled out: on short rows, 3 times as fast as the CPU's SDPA, which gains nothing from bfloat16."""
    B, H, T, D = q.shape
    if mask is None:
        mask = torch.ones(T, T, dtype=torch.bool).tril()
    scores = (q * D**-0.5).reshape(B, k.size(1), -1, D) @ k.mT  # (B, KV, H / KV * T, T)
    probs = (scores.view(B, H, T, T) + torch.where(mask, 0, -math.inf).to(q.dtype)).softmax(-1)
    return (F.dropout(probs, dropout).view_as(scores) @ v).view(q.shape)


def loss_chunk_size(vocab_size: int, device_type: str) -> int:
    """The number of tokens whose logits are held at once. They fit a CPU's cache, or keep a GPU busy."""
    return 512 if device_type == "cpu" else 1024 * math.ceil(2**17 / vocab_size)


def aligned(head: Tensor) -> Tensor:
    """Adds rows of zeros to an output matrix such as GPT-2's: a GPU's fast matmuls need sizes that 8 divides."""
    return F.pad(head, (0, 0, 0, -len(head) % 64)) if head.is_cuda and len(head) % 8 else head


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, for a float32 total. cuBLAS can add as it multiplies, which saves a pass over the total."""
    if total.is_cuda and FAST_PATH.is_on:
        torch.addmm(total, a, b, torch.float32, out=total)
    else:
        total += a @ b


def cross_entropy_in_few_passes(logits: Tensor, index: Tensor, grad_scale: Tensor) -> tuple[Tensor, Tensor]:
    """The losses, (chunk, 1), and their gradient, which may overwrite the logits.

    Without the compiler, each operation on the logits is a pass over a GPU's memory.
    """
    is_float16 = logits.dtype == torch.float16  # Its range is too small for probabilities.
    probs = logits.softmax(-1, dtype=torch.float32 if is_float16 else logits.dtype)  # (chunk, V)
    at_target = probs.gather(1, index).float().clamp(min=torch.finfo(torch.float32).tiny)  # (chunk, 1)
    # In 16 bits, 1 - at_target would round to 0 for a token that is well learned. The sum of the others does not.
    others = probs.scatter_(1, index, 0).sum(-1, keepdim=True, dtype=torch.float32)
    grad = probs.scatter_(1, index, -others.to(probs.dtype))
    if is_float16:
        grad = torch.mul(grad, grad_scale, out=logits)
    return torch.log1p(others / at_target), grad
