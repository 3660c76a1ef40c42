"""CUDA's fused attention kernels, spelled out, and the choice among them. They ignore dropout.

Shapes: B rows, H heads, KV key/value heads, T queries, S keys, D the size of a head.
"""

import torch
from torch.nn.attention import SDPBackend

from tests.emulated_cuda.card import card, map_tensors, on_meta, shim

_FORWARD = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]
KERNELS = [*_FORWARD, *(f"{name}_backward" for name in _FORWARD)]
KERNELS += ["_flash_attention_forward", "_flash_attention_backward"]  # These take rows of variable length.


def install():
    shim.set_attention_chooser(_choose)
    torch.backends.cuda.is_flash_attention_available = lambda: True


def _choose(q, k, v, mask, is_causal):
    backend = _best_backend(q, k, v, mask, is_causal)
    card.counts[backend] += 1
    return backend.value


def _best_backend(q, k, v, mask, is_causal):
    """Our reading of torch's aten/src/ATen/native/transformers/cuda/sdp_utils.cpp."""
    if not all(x.ndim == 4 and x.stride(-1) == 1 for x in (q, k, v)):
        return SDPBackend.MATH
    allowed = torch.backends.cuda
    major = card.spec.capability[0]
    head_dim = q.size(-1)
    is_16_bit = q.dtype != torch.float32
    if is_16_bit and head_dim <= 256:
        if allowed.cudnn_sdp_enabled() and major == 9 and head_dim % 8 == 0 and k.size(2) > 1:
            return SDPBackend.CUDNN_ATTENTION
        if allowed.flash_sdp_enabled() and major >= 8 and mask is None and (not is_causal or q.size(2) == k.size(2)):
            return SDPBackend.FLASH_ATTENTION
    alignment = 8 if is_16_bit else 4 if major >= 8 else 1
    is_aligned = head_dim % alignment == 0 and (mask is None or mask.stride(-1) == 1)
    if allowed.mem_efficient_sdp_enabled() and is_aligned and q.size(1) == k.size(1):
        return SDPBackend.EFFICIENT_ATTENTION
    return SDPBackend.MATH


def _named(op, args, kwargs):
    return dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs


def attend(op, *args, **kwargs):
    """Any of the kernels, forward or backward."""
    given = _named(op, args, kwargs)
    results = map_tensors(lambda x: torch.zeros_like(x, device="cpu"), on_meta(op, *args, **kwargs))
    tensors = [given["query"], given["key"], given["value"]]
    if "backward" in op._opname:
        compute = _backward
        tensors += [given.get("grad_out", given.get("grad_out_")), *results[:3]]
    else:
        compute = _forward
        tensors.append(results[0])
    pieces = _documents(given, tensors) if op._opname.startswith("_flash") else [tensors]
    for piece in pieces:
        compute(given, *piece)
    return results


def _documents(given, tensors):
    """From (tokens, H, D) to a (1, H, T, D) for each document."""
    lengths = given["cum_seq_q"].diff().tolist()
    assert card.spec.capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer"
    assert given["query"].itemsize == 2, "FlashAttention only supports fp16 and bf16"
    assert given["cum_seq_q"].dtype == torch.int32
    assert max(lengths) <= given["max_q"] and sum(lengths) == len(given["query"])
    return zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in tensors), strict=True)


def _for_each_head(x, n_heads):
    return x.repeat_interleave(n_heads // x.size(1), 1).float()  # (B, H, S, D)


def _scale(given):
    return given.get("scale") or given["query"].size(-1) ** -0.5


def _probs(given, q, k):
    scores = q.float() @ _for_each_head(k, q.size(1)).mT * _scale(given)  # (B, H, T, S)
    if given.get("attn_bias") is not None:
        scores += given["attn_bias"]
    if given.get("is_causal"):
        scores.masked_fill_(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -torch.inf)
    return scores.softmax(-1).masked_fill_(scores.isneginf(), 0)  # A query that sees no key gives 0.


def _forward(given, q, k, v, out):
    out.copy_(_probs(given, q, k) @ _for_each_head(v, q.size(1)))


def _backward(given, q, k, v, out_grad, q_grad, k_grad, v_grad):
    probs = _probs(given, q, k)
    probs_grad = out_grad.float() @ _for_each_head(v, q.size(1)).mT
    scores_grad = probs * (probs_grad - (probs * probs_grad).sum(-1, keepdim=True)) * _scale(given)
    q_grad.copy_(scores_grad @ _for_each_head(k, q.size(1)))
    for grad, by_head in ((k_grad, scores_grad.mT @ q.float()), (v_grad, probs.mT @ out_grad.float())):
        grad.copy_(by_head.unflatten(1, (grad.size(1), -1)).sum(2))  # (B, KV, S, D)


def flops(op, args, kwargs):
    """A causal kernel skips half of the pairs. The backward pass has five matmuls to the forward's two."""
    given = _named(op, args, kwargs)
    q, k = given["query"], given["key"]
    if op._opname.startswith("_flash"):
        n_pairs = shim.on_host(given["cum_seq_q"]).diff().double().square().sum().item() * q.size(1)
    else:
        n_pairs = q.size(0) * q.size(1) * q.size(2) * k.size(2)
    n_matmuls = 5 if "backward" in op._opname else 2
    return n_matmuls * n_pairs * q.size(-1) * (1 if given.get("is_causal") else 2)
