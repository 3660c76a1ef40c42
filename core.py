"""A language model and what trains it. Needs only torch and numpy.

Part one is what is computed, and can be read alone. In a hurry, read `_Block` and `Run.train_step`.
    Batches, Layers, Attention, Model, Loss, Optimizer, Schedule, Step, Run
Part two is machinery. Each section can wait until you need it.
    the run     Configuration, Loading, Parallelism, Preflight, Checkpoints, Resuming, Preemption, Metrics
    models      Priming, LoRA, Other models, Checkpoint files, Tokenizer, Generation
    the rest    Files, Devices, Ranks, Estimates, Messages, Command line

Shapes: B rows, T tokens, S keys, N targets, C n_embd, V vocab_size, H heads, KV key/value heads, D head_dim.
"""

from __future__ import annotations

import _thread
import ast
import atexit
import csv
import ctypes
import difflib
import errno
import gc
import glob
import hashlib
import importlib.util
import inspect
import math
import os
import pickle
import queue
import re
import shutil
import signal
import socket
import sys
import threading
import time
import typing
import weakref
import zipfile
import zlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import MISSING, asdict, dataclass, fields, replace
from datetime import timedelta
from decimal import Decimal
from functools import cached_property, lru_cache, partial, reduce
from itertools import accumulate, cycle
from json import dumps, loads
from operator import index as whole_number
from pathlib import Path
from types import SimpleNamespace, UnionType
from typing import IO, Annotated, Any, Literal, NamedTuple, Protocol, TypeVar, Union, cast, get_args, get_origin

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.adamw import adamw
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint as recompute

# What later releases keep working. Other names are shared within the project, and may change.
__all__ = [
    "IGNORE", "Batch", "KVCache", "Loss", "Row", "Rows", "Run", "Sampler", "Tokenizer", "UserError",
    "generate", "get_model", "load_checkpoint", "read_settings", "run_script",
]  # fmt: skip

# A setting's type says what it accepts. A plain int or float is 0 or more; None leaves the choice to the program.
Count = Annotated[int, "a whole number, 1 or more", lambda number: number >= 1]
Positive = Annotated[float, "a number above 0", lambda number: number > 0]
Share = Annotated[float, "a number from 0 to below 1", lambda number: 0 <= number < 1]
UpToOne = Annotated[float, "a number above 0, at most 1", lambda number: 0 < number <= 1]
Signed = Annotated[float, "a number", lambda _: True]
Settings = SimpleNamespace

# The machine. Every training recipe takes these beside its own.
device: str = "auto"  # cuda, cuda:N, mps or cpu; auto takes the first of them that exists
dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of the arithmetic; trained weights stay float32
compile: bool | None = None  # torch.compile; by default on if the run is long enough to repay the wait
activation_checkpointing: bool = False  # recompute each layer in the backward pass: slower, in far less memory
shard: bool = False  # split the weights and optimizer state among the GPUs (FSDP2), for a model too large for one
max_vram_gib: Positive | None = None  # the most GPU memory that each process may take
timeout_min: Positive = 120.0  # how long ranks wait for each other, while one tokenizes or saves
seed: int = 1337  # of the initial weights, the order of the data, dropout and sampling
tracker: Literal["none", "tensorboard", "wandb"] = "none"  # also report the log to tensorboard or wandb


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the remedy; no traceback is shown."""

    exit_code = 1

    def _render_traceback_(self) -> list[str]:  # IPython's hook: a notebook shows only the message too
        return [printable(f"error: {self}")]


# PART ONE: WHAT IS COMPUTED ###########################################################################################
# The fast path is the compiler, cuDNN's and the variable-length attention, and the loss's shortcuts. If it fails the
# check before step 1, it is off for the whole run, and for a teacher or a reference too: the card is at fault.
FAST_PATH = SimpleNamespace(is_on=True)


# Batches ==============================================================================================================
IGNORE = -100  # in place of a target that is not trained on


class Row(NamedTuple):
    """A named tuple with more fields may stand in for it: those numbers or arrays arrive in `Batch.extras`."""

    inputs: np.ndarray  # (T,)
    targets: np.ndarray  # (T,) the token that follows each input, or IGNORE
    positions: np.ndarray | None = None  # (T,) restart at 0 with each document, which then sees only itself


class Rows(Protocol):
    """A dataset in which any number from 0 up gives a row. `len` is one epoch; later ones repeat it in new orders.

    Rows that read only part of a source may also have an `origin`: a digest of all of it, which resuming checks.
    Rows that are quicker to read together may have torch's `__getitems__`, from a list of numbers to a list of rows.
    """

    @property
    def fingerprint(self) -> str:
        """Changes with the content, but not with where it is stored."""

    def __len__(self) -> int: ...

    def __getitem__(self, number: int) -> Row: ...


class Batch(NamedTuple):
    """A micro-batch: rows stacked for one forward pass."""

    inputs: Tensor  # (B, T)
    targets: Tensor  # (B, T)
    positions: Tensor | None  # (B, T)
    target_index: Tensor  # (N,) into the flattened targets. Found on the host: on a GPU the search would force a sync.
    extras: dict[str, Tensor]  # each (B, ...)
    is_filler: bool = False  # counts for nothing: it only lets a rank with no rows left join in the collectives

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Batch:
        inputs, targets = _stack([row.inputs for row in rows]), _stack([row.targets for row in rows])
        positions = None
        if any(row.positions is not None for row in rows):
            positions = _stack([np.arange(len(row.inputs)) if row.positions is None else row.positions for row in rows])
        extras = {name: _stack([getattr(row, name) for row in rows]) for name in rows[0]._fields[len(Row._fields) :]}
        return cls(inputs, targets, positions, torch.from_numpy(np.flatnonzero(targets.numpy() != IGNORE)), extras)

    @property
    def target_ids(self) -> Tensor:
        return self.targets.flatten()[self.target_index]  # (N,)

    def pinned_for(self, device: torch.device) -> Batch:
        return tree_map_only(Tensor, Tensor.pin_memory, self) if device.type == "cuda" else self

    def to(self, device: torch.device) -> Batch:
        return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"), self)


def _stack(values: Sequence[Any]) -> Tensor:
    stacked = torch.from_numpy(np.array(values))
    return stacked.float() if stacked.dtype == torch.float64 else stacked


# Layers ===============================================================================================================
@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    seq_len: int
    n_layer: int
    n_head: int
    n_kv_head: int
    n_embd: int
    d_ff: int
    head_dim: int
    qk_norm: bool = True
    qkv_bias: bool = False
    tie_embeddings: bool = False
    rope_theta: float = 10000.0
    rope_scaling: tuple[float, float, float, int] | None = None  # Llama 3's: factor, low, high, original context
    yarn: tuple[float, int] | None = None  # YaRN's (Peng et al., 2023): factor, original context
    norm_eps: float = 1e-6
    dropout: float = 0.0

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> ModelConfig:
        """Takes the keys that it knows, and derives KV heads, `d_ff` and the head size where they are missing."""
        known = {field.name: values[field.name] for field in fields(cls) if values.get(field.name) is not None}
        for name in ("vocab_size", "seq_len", "n_layer", "n_head", "n_kv_head", "n_embd", "d_ff", "head_dim"):
            if not 1 <= whole_number(known.get(name, 1)) <= (4096 if name == "n_layer" else 2**31):
                raise UserError(f"{name} cannot be {known[name]}: check the model's shape.")
        known |= {name: float(known[name]) for name in ("rope_theta", "norm_eps") if name in known}
        width, heads = known["n_embd"], known["n_head"]
        if "head_dim" not in known and width % (2 * heads):
            raise UserError(f"--n_head={heads} must divide --n_embd={width} into heads of even size: change one.")
        config = cls(**{"n_kv_head": heads, "d_ff": 3 * width, "head_dim": width // heads} | known)
        if heads % config.n_kv_head:
            raise UserError(f"--n_kv_head={config.n_kv_head} must divide --n_head={heads}: change one.")
        return config

    def inv_freq(self, device: torch.device | None = None) -> Tensor:
        """RoPE's angle per position for each pair of a head's channels: (D / 2,)."""
        pairs = torch.arange(0, self.head_dim, 2, device=device, dtype=torch.float32)
        inv_freq = 1.0 / self.rope_theta ** (pairs / self.head_dim)
        if self.rope_scaling:  # low frequencies are divided by `factor`, high ones are kept, and the rest are blended
            factor, low, high, original_context = self.rope_scaling
            kept = ((inv_freq * original_context / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
            inv_freq = inv_freq * (kept + (1 - kept) / factor)
        if self.yarn:  # likewise, from the pair that turns 32 times in the original context to the one that turns once
            factor, original_context = self.yarn
            fast, slow = (math.log(original_context / (2 * math.pi * turns), self.rope_theta) for turns in (32, 1))
            first = max(math.floor(fast * self.head_dim / 2), 0)
            last = min(math.ceil(slow * self.head_dim / 2), self.head_dim - 1)
            divided = ((pairs / 2 - first) / (last - first or 1e-3)).clamp(0, 1)
            inv_freq = inv_freq * (1 - divided + divided / factor)
        return inv_freq


class _Block(nn.Module):
    """`mask` keeps packed documents apart, and `cache` is for generation. In plain pretraining both are None."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_layernorm = _RMSNorm(config.n_embd, config.norm_eps)
        self.self_attn = _Attention(config)
        self.post_attention_layernorm = _RMSNorm(config.n_embd, config.norm_eps)
        self.mlp = _SwiGLU(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, rope: tuple[Tensor, Tensor], mask: _Mask, cache: LayerCache | None) -> Tensor:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), rope, mask, cache))  # (B, T, C)
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


class _SwiGLU(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = _Linear(config.n_embd, config.d_ff, bias=False)
        self.up_proj = _Linear(config.n_embd, config.d_ff, bias=False)
        self.down_proj = _Linear(config.d_ff, config.n_embd, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class _RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # From torch 2.13 on, CUDA's autocast would copy x to float32. The kernel sums in float32 without that.
        with torch.autocast("cuda", enabled=False) if x.is_cuda else nullcontext():
            normed = F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)
        return normed.to(_matmul_dtype(x))  # once, where autocast would do it for each matrix that reads it


class _Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """The matrix is left to `Transformer._initialise`, or to the weights that are about to be loaded."""
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.weight, self.bias)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. In decoding, a CPU's BLAS is faster with the matrix on the left, and cut up for its threads."""
    if not (x.is_cpu and x.numel() == len(x) * x.size(-1) and len(x) <= 64 and x.dtype == torch.float32):
        return F.linear(x, weight, bias)
    parts = weight.view(math.gcd(len(weight), 16), -1, x.size(-1))  # (parts, out / parts, in)
    y = (parts @ x.reshape(1, len(x), -1).mT).view(-1, len(x)).T.contiguous().view(*x.shape[:-1], -1)
    return y if bias is None else y + bias.to(y.dtype)


def _matmul_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def _is_all_16_bit(device: Device, dtype: torch.dtype) -> bool:
    """Whether the residual stream and the weights that FSDP gathers take `dtype` too. In float16, sums may overflow."""
    return device.type == "cuda" and dtype == torch.bfloat16


# Attention ============================================================================================================
_Mask = Tensor | Callable[[Tensor, Tensor, Tensor], Tensor] | None  # or a function of q, k and v, for packed rows
# On recent cards SDPA prefers cuDNN, which is the fastest. But it plans each new shape anew, and is reported to give
# NaN under a mask (pytorch 196678) and to corrupt decoding (193893).
without_cudnn = partial(sdpa_kernel, [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


class _Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim, self.dropout = config.head_dim, config.dropout
        self.q_proj = _Linear(config.n_embd, config.n_head * config.head_dim, bias=config.qkv_bias)
        self.k_proj = _Linear(config.n_embd, config.n_kv_head * config.head_dim, bias=config.qkv_bias)
        self.v_proj = _Linear(config.n_embd, config.n_kv_head * config.head_dim, bias=config.qkv_bias)
        self.o_proj = _Linear(config.n_head * config.head_dim, config.n_embd, bias=False)
        self.q_norm = _RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = _RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, rope: tuple[Tensor, Tensor], mask: _Mask, cache: LayerCache | None) -> Tensor:
        q = self.q_proj(x).unflatten(-1, (-1, self.head_dim))  # (B, T, H, D)
        k = self.k_proj(x).unflatten(-1, (-1, self.head_dim))  # (B, T, KV, D)
        v = self.v_proj(x).unflatten(-1, (-1, self.head_dim))
        q, k = apply_rotary_emb(self.q_norm(q), *rope), apply_rotary_emb(self.k_norm(k), *rope)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            k, v = cache.update(k, v)
        y = _attend(q, k, v, mask, self.dropout if self.training else 0.0)  # (B, H, T, D)
        return self.o_proj(y.transpose(1, 2).flatten(2))


class LayerCache(NamedTuple):
    keys: Tensor  # (B, KV, S, D)
    values: Tensor
    input_pos: Tensor  # (T,) where in the cache the new tokens go

    def update(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self.input_pos, k), self.values.index_copy_(2, self.input_pos, v)


def _rope_table(config: ModelConfig, positions: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """Cosines and sines, (B or 1, T, 1, D). The angles are float32: bfloat16 cannot tell position 256 from 257."""
    angles = positions[:, :, None, None] * config.inv_freq(positions.device)
    cos, sin = angles.cos(), angles.sin()
    if config.yarn:  # sharpens attention, which more keys would flatten
        cos, sin = (x * (1 + 0.1 * math.log(config.yarn[0])) for x in (cos, sin))
    return torch.cat([cos, cos], -1).to(dtype), torch.cat([-sin, sin], -1).to(dtype)


def apply_rotary_emb(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates channels i and i + D / 2 of (B, T, H, D). `sin` carries the sign, so a roll serves as `rotate_half`."""
    return torch.addcmul(x * cos.to(x.dtype), x.roll(x.size(-1) // 2, -1), sin.to(x.dtype))


def attention_mask(positions: Tensor, cache: LayerCache | None = None) -> Tensor:
    """A token at position p sees itself and the p tokens before it: one rule for packing, padding and caching."""
    key_pos = torch.arange(positions.size(1) if cache is None else cache.keys.size(2), device=positions.device)
    query_pos = key_pos if cache is None else cache.input_pos
    distance = query_pos[:, None] - key_pos  # (T, S)
    return (distance >= 0) & (distance <= positions[:, None, :, None])  # (B, 1, T, S)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: _Mask, dropout: float) -> Tensor:
    """Causal grouped-query attention, by the fastest kernel. q is (B, H, T, D); k and v are (B, KV, S, D)."""
    if callable(mask):
        return mask(q, k, v)
    if q.size(2) == 1:  # decoding: heads that share keys become several queries, so that the keys are read once
        grouped = q.reshape(len(q), k.size(1), -1, q.size(3))  # (B, KV, H / KV, D)
        return F.scaled_dot_product_attention(grouped, k, v, mask, dropout).reshape(q.shape)
    if q.is_cpu and q.dtype == torch.bfloat16 and q.size(2) == k.size(2) <= 512:
        return _attend_by_matmul(q, k, v, mask, dropout)
    k, v = keys_for_fused_attention(q, k, v, mask)
    is_causal, enable_gqa = mask is None, q.size(1) != k.size(1)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=is_causal, enable_gqa=enable_gqa)


def keys_for_fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Only the flash kernel shares KV heads. Where it cannot run, sharing would select the slowest kernel."""
    group_size = q.size(1) // k.size(1)
    if group_size > 1 and q.is_cuda and (mask is not None or _matmul_dtype(q) != torch.bfloat16):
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


# Model ================================================================================================================
class LanguageModel(nn.Module):
    """What `Run`, objectives and `generate` ask of a model. Ours is `Transformer`; any other gets a thin subclass."""

    architecture: str  # tells a checkpoint's reader how to rebuild the model
    vocab_size: int
    context: int  # the most tokens that it reads at once
    lora_base: dict[str, Any] | None = None  # where frozen weights are found again, so that saves can leave them out
    holds_all_logits = False  # whether its loss is computed on a whole micro-batch's, and not in chunks

    def __init__(self) -> None:
        super().__init__()
        self.criterion = CrossEntropy()
        self._is_sharded = self._is_primed = False
        self._frozen: dict[Tensor, tuple[Tensor, _LoRA | None]] = {}  # under LoRA: a weight's exact value, its adapter

    @property
    def network(self) -> nn.Module:
        """The module whose weights a checkpoint holds."""
        return self

    @property
    def blocks(self) -> Sequence[nn.Module]:
        """The layers: the unit of compiling, sharding and activation checkpointing."""
        lists = [module for module in self.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
        return list(max(lists, key=count_parameters, default=[]))

    @property
    def head(self) -> Any:
        """The output matrix, (V, C), or None if the model has none."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """The checkpoint's `config`: plain values from which the model can be built again."""
        raise NotImplementedError

    def fingerprint(self) -> list[float]:
        """Numbers that change when its code is edited, whatever the weights. Checkpoints store them."""
        return []

    def hidden(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        """The last hidden states, which the output matrix reads: (B, T) to (B, T, C)."""
        raise NotImplementedError

    def loss(self, batch: Batch) -> Tensor:
        """The cross-entropy, summed over the targets. To train on anything else, give `Run` an objective."""
        hidden = self.hidden_at_targets(batch)
        return _FusedLoss.apply(hidden, self.head, batch.target_ids, self.criterion, torch.is_grad_enabled())

    def hidden_at_targets(self, batch: Batch) -> Tensor:
        hidden = self.hidden(batch.inputs, batch.positions).flatten(0, 1)  # (B * T, C)
        if len(batch.target_index) == len(hidden):
            return hidden
        return hidden.index_select(0, batch.target_index)  # (N, C)

    def next_logits(self, ids: Tensor, positions: Tensor | None, cache: KVCache) -> Tensor:
        """What follows each row: (B, V). `ids` are whole rows, padded on the left where `positions` are given."""
        if positions is None:
            return self(ids)[0][:, -1]
        lengths = (positions[:, -1] + 1).tolist()
        return torch.cat([self(row[None, -length:])[0][:, -1] for row, length in zip(ids, lengths, strict=True)])

    def for_training(self, seq_len: int, dropout: float = 0.0, *, packed: bool = False) -> LanguageModel:
        """These weights, ready for rows of `seq_len`, which hold several documents each if `packed`."""
        if seq_len > self.context:
            raise UserError(f"--seq_len={seq_len} is above this model's context of {self.context}: lower it.")
        if dropout:
            raise UserError("--dropout applies only to our own architecture: leave it out, or set it in the model.")
        return self

    def cast(self, dtype: torch.dtype) -> LanguageModel:
        """Converts the weights in place. Unlike `to`, it spares buffers: they often hold RoPE's angles."""
        for weight in self.parameters():
            weight.data = weight.data.to(dtype)
        return self

    def to_device(self, batch: Batch, device: torch.device) -> Batch:
        return batch.to(device)

    def flops_per_token(self, seq_len: int) -> int:
        """Of training, as MFU counts them: 6 for each weight that is multiplied, not looked up; 4 if it is frozen."""
        tables = {m.weight for m in self.modules() if isinstance(m, nn.Embedding) and m.weight is not self.head}
        return sum((6 if weight.requires_grad else 4) * weight.numel() for weight in set(self.parameters()) - tables)

    def activation_bytes(self, config: TrainConfig, device: Device) -> float:
        """What all the layers keep of each token for the backward pass. Of unknown layers, this is a cautious guess."""
        return 5 * matrix_widths(self)


class Transformer(LanguageModel):
    """Hugging Face's Qwen3 with `qk_norm` and its Llama without, down to the names of the weights.

    Other runtimes compute only the stock layers. So if you change what one computes, the model cannot be exported.
    """

    architecture = "stockpot"

    def __init__(self, config: ModelConfig, weights: Mapping[str, Tensor] | None = None) -> None:
        """Initialises a new model, or adopts `weights` without copying them."""
        super().__init__()
        self.config, self.vocab_size, self.context = config, config.vocab_size, config.seq_len
        self._build: Callable[[dict[str, Any]], Any] = get_model  # or that of the user's model.py
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(config.vocab_size, config.n_embd), freeze=False)
        self.layers = nn.ModuleList(_Block(config) for _ in range(config.n_layer))
        self.norm = _RMSNorm(config.n_embd, config.norm_eps)
        self.lm_head = None if config.tie_embeddings else _Linear(config.n_embd, config.vocab_size, bias=False)
        if weights is None:
            self._initialise()
        else:
            load_weights(self, weights, assign=True)

    def _initialise(self) -> None:
        """Every layer starts as the identity and the first prediction is uniform, so no warm-up is needed."""
        for name, module in self.named_modules():  # norms, and any of torch's layers that you add, keep their own init
            if module is self.embed_tokens:
                nn.init.normal_(module.weight, std=0.02 if self.config.tie_embeddings else 0.8)
            elif module is self.lm_head:
                nn.init.normal_(self.head, std=0.001)
            elif isinstance(module, _Linear) and name.endswith(("o_proj", "down_proj")):
                nn.init.zeros_(module.weight)
            elif isinstance(module, _Linear):
                nn.init.normal_(module.weight, std=module.in_features**-0.5)

    def forward(
        self, idx: Tensor, targets: Tensor | None = None, positions: Tensor | None = None, cache: KVCache | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """All the logits and the mean loss, as in nanoGPT. Training calls `loss`, which needs far less memory."""
        logits = F.linear(self.hidden(idx, positions, cache), self.head)  # (B, T, V)
        return logits, None if targets is None else F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    def hidden(self, ids: Tensor, positions: Tensor | None = None, cache: KVCache | None = None) -> Tensor:
        n_cached = cache.length if cache else 0
        needs_mask = positions is not None or n_cached > 0  # without one, SDPA is faster
        if positions is None:
            positions = torch.arange(n_cached, n_cached + ids.size(1), device=ids.device)[None]  # (1, T)
        caches = cache._extend(self, ids) if cache else [None] * len(self.layers)
        return self._run_layers(ids, positions, attention_mask(positions, caches[0]) if needs_mask else None, caches)

    def _run_layers(self, ids: Tensor, positions: Tensor, mask: _Mask, caches: Sequence[LayerCache | None]) -> Tensor:
        x, dtype = self.embed_tokens(ids), _matmul_dtype(self.head)  # (B, T, C)
        if _is_all_16_bit(ids.device, dtype):
            x = x.to(dtype)  # the residual stream: half the bytes to move in every layer
        rope = _rope_table(self.config, positions, dtype)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, rope, mask, cache)
        return self.norm(x)

    def next_logits(self, ids: Tensor, positions: Tensor | None, cache: KVCache) -> Tensor:
        ids = ids[:, cache.length :]  # what the cache has not seen
        positions = None if positions is None else positions[:, cache.length :]
        if ids.size(1) == 1:
            return cache._decode(self, ids, torch.full_like(ids, cache.length) if positions is None else positions)
        return _linear(self.hidden(ids, positions, cache)[:, -1], self.head)

    @property
    def head(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def describe(self) -> dict[str, Any]:
        return asdict(self.config)

    def fingerprint(self) -> list[float]:
        return _tiny_twins_logits(self._build, self.describe())

    def for_training(self, seq_len: int, dropout: float = 0.0, *, packed: bool = False) -> Transformer:
        return Transformer(replace(self.config, seq_len=max(seq_len, self.context), dropout=dropout), self.state_dict())

    def flops_per_token(self, seq_len: int) -> int:
        config = self.config  # attention counts in full, though half of it is masked: so do PaLM, nanoGPT and llm.c
        return super().flops_per_token(seq_len) + 12 * config.n_layer * config.n_head * config.head_dim * seq_len

    def activation_bytes(self, config: TrainConfig, device: Device) -> float:
        shape, dtype = self.config, getattr(torch, config.dtype)
        stream_itemsize = 2 if _is_all_16_bit(device, dtype) else 4
        norm_inputs = 2 * shape.n_embd * stream_itemsize
        norm_outputs = 2 * shape.n_embd
        attention = 4 * shape.n_head * shape.head_dim  # q, k, v and the output; a kernel may need k and v repeated
        if shape.qk_norm:
            attention += (shape.n_head + shape.n_kv_head) * shape.head_dim
        mlp = (3 if config.compile else 4) * shape.d_ff  # The compiler computes the SiLU again.
        return shape.n_layer * (norm_inputs + dtype.itemsize * (norm_outputs + attention + mlp))


def get_model(config: Mapping[str, Any]) -> Transformer:
    """A new model from a checkpoint's `config`, or from any mapping with the shape settings in it."""
    return Transformer(ModelConfig.of(config))


def count_parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


@contextmanager
def zeros_randomised(model: nn.Module, std: float) -> Iterator[None]:
    """Weights that are all zero, as a new model's gates are, would hide from a check what training will do."""
    with torch.no_grad():
        zeros = [weight for weight in map(to_local, model.parameters()) if not weight.any()]
        try:
            for seed, weight in enumerate(zeros):
                weight.normal_(std=std, generator=torch.Generator(weight.device).manual_seed(seed))
            yield
        finally:
            for weight in zeros:
                weight.zero_()


# Loss =================================================================================================================
class Loss(NamedTuple):
    """What an objective gives for a micro-batch. The step divides by the count over all micro-batches and ranks."""

    total: Tensor  # a sum, not a mean
    count: int | Tensor  # type: ignore[assignment]  # of what the loss averages over: tokens, pairs or rows
    metrics: Mapping[str, float | Tensor] = {}  # sums too, under the same names every time; logged as train/NAME

    def sums(self) -> dict[str, Any]:
        named = {"loss_sum": self.total, "count": self.count} | {f"train/{k}": v for k, v in self.metrics.items()}
        return tree_map_only(Tensor, lambda tensor: tensor.detach().float(), named)


Objective = Callable[[LanguageModel, Batch], Loss]


def cross_entropy(model: LanguageModel, batch: Batch) -> Loss:
    """The default objective."""
    return Loss(total=model.loss(batch), count=len(batch.target_index))


class Workload(NamedTuple):
    """What a recipe adds to plain training, for the estimates of memory and time and for the trial before step 1."""

    held_bytes: float = 0  # on the device throughout the run: a teacher, say
    sampling_bytes: float = 0  # taken between steps, as far as they are free
    logit_bytes: float = 0  # for each logit of a chunk, if the objective takes more than the cross-entropy does
    flops_per_token: float = 0  # beside those of training
    # An objective that takes any rows, and as much memory as the run's own. None if the run's own takes any rows.
    trial_objective: Objective | None = cross_entropy


class _FusedLoss(torch.autograd.Function):
    """The output matrix and the cross-entropy in one, a chunk of tokens at a time, so the logits are never whole.
    A chunk's gradients are taken while its logits are at hand, which saves computing them again in the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, criterion: Any, with_grad: bool) -> Tensor:
        x = hidden.to(_matmul_dtype(head))  # (N, C)
        weight = aligned(head.to(x.dtype))  # (V + padding, C)
        n_padding = len(weight) - len(head)
        hidden_grad = torch.empty_like(x) if with_grad else None
        head_grad = torch.zeros_like(weight, dtype=torch.float32) if with_grad and head.requires_grad else None
        total, size = torch.zeros((), device=hidden.device), loss_chunk_size(head)
        for start in range(0, len(targets), size):
            chunk = slice(start, start + size)
            logits = (x[chunk] @ weight.T)[:, : len(head)].detach()  # (chunk, V)
            losses, logits_grad = criterion(logits, targets[chunk], with_grad)  # (chunk, 1), (chunk, V)
            del logits
            total += losses.sum()
            if with_grad and n_padding:
                logits_grad = F.pad(logits_grad, (0, n_padding))
            if hidden_grad is not None:
                torch.mm(logits_grad, weight, out=hidden_grad[chunk])
            if head_grad is not None:
                _add_product(head_grad, logits_grad.T, x[chunk])
            del logits_grad  # or it would stay beside the next chunk's
        ctx.save_for_backward(
            None if hidden_grad is None else hidden_grad.to(hidden.dtype),
            None if head_grad is None else head_grad[: len(head)],
        )
        ctx.scaled_by = criterion.grad_scale if x.dtype == torch.float16 else 1  # which `backward` undoes
        return total

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad = (g if g is None else g * (grad_output / ctx.scaled_by) for g in ctx.saved_tensors)
        return hidden_grad, head_grad, None, None, None


def loss_chunk_size(head: Tensor) -> int:
    return _chunk_size(len(head), head.device.type)


def _chunk_size(vocab_size: int, device_type: str) -> int:
    return 512 if device_type == "cpu" else 1024 * math.ceil(2**17 / vocab_size)  # fits a CPU's cache; keeps a GPU busy


def aligned(head: Tensor) -> Tensor:
    """Adds rows of zeros to an output matrix such as GPT-2's: a GPU's fast matmuls need sizes that 8 divides."""
    return F.pad(head, (0, 0, 0, -len(head) % 64)) if head.is_cuda and len(head) % 8 else head


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, for a float32 total. cuBLAS can add as it multiplies, which saves a pass over the total."""
    if total.is_cuda and FAST_PATH.is_on:
        torch.addmm(total, a, b, torch.float32, out=total)
    else:
        total += a @ b


class CrossEntropy(nn.Module):
    """Each token's loss and, if asked, its gradient with respect to the logits."""

    def __init__(self) -> None:
        super().__init__()
        self.grad_scale = torch.tensor(1.0)  # keeps small gradients above float16's zero; a float would recompile

    def forward(self, logits: Tensor, targets: Tensor, with_grad: bool) -> tuple[Tensor, Tensor | None]:
        if not torch.compiler.is_compiling() and with_grad and logits.is_cuda and FAST_PATH.is_on:
            return self._in_few_passes(logits, targets[:, None])
        log_probs = logits.log_softmax(-1, dtype=torch.float32)  # (chunk, V)
        losses = -log_probs.gather(1, targets[:, None])  # (chunk, 1)
        if not with_grad:
            return losses, None
        # The gradient is the softmax, less 1 at the target. That entry goes in last, so that compiled code never stores
        # the rest in float32.
        grad, at_target = log_probs.exp_(), torch.expm1(-losses)
        if logits.dtype == torch.float16:
            grad, at_target = grad * self.grad_scale, at_target * self.grad_scale
        return losses, grad.to(logits.dtype).scatter_(1, targets[:, None], at_target.to(logits.dtype))

    def _in_few_passes(self, logits: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """Without the compiler, each operation on the logits is a pass over a GPU's memory. This may overwrite them."""
        is_float16 = logits.dtype == torch.float16  # whose range is too small for probabilities
        probs = logits.softmax(-1, dtype=torch.float32 if is_float16 else logits.dtype)  # (chunk, V)
        at_target = probs.gather(1, index).float().clamp(min=torch.finfo(torch.float32).tiny)  # (chunk, 1)
        # In 16 bits, 1 - at_target would round to 0 for a token that is well learned. The sum of the others does not.
        others = probs.scatter_(1, index, 0).sum(-1, keepdim=True, dtype=torch.float32)
        grad = probs.scatter_(1, index, -others.to(probs.dtype))
        if is_float16:
            grad = torch.mul(grad, self.grad_scale, out=logits)
        return torch.log1p(others / at_target), grad


# Optimizer ============================================================================================================
_NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5
# With few tokens a step, five iterations would take a third of its time. These three take 0.02..1 to 0.89..1.11. Each
# is the minimax fit to 1 over what the one before leaves (Amsel et al., 2025), with 3% to spare for rounding.
_QUICK_NEWTON_SCHULZ = [(7.5069, -20.3128, 14.0726), (3.1690, -2.2500, 0.4403), (2.2174, -1.5318, 0.3710)]
_EXP_AVG, _EXP_AVG_SQ = "mean", "square"  # their names in last.pt


class OptimizerConfig(NamedTuple):
    """What `MuonAdamW` takes beside the settings. A run stores it, and resumes with the one that it began with."""

    lr_multiples: dict[str, float]  # by parameter group; 1 for a group that is left out
    momentum: float = 0.95  # Muon's
    quick_newton_schulz: bool = False
    normuon: bool = False  # give each neuron's updates the same size (Li et al., 2025)


class MuonAdamW:
    """Muon (Jordan et al., 2024) for the hidden matrices and torch's fused AdamW for the rest, or AdamW for all.

    Not a `torch.optim.Optimizer`: constructing one imports the compiler, which doubles the time to the first step.
    """

    logged_multiple = 1.0  # the log shows the learning rate of which each group's is a multiple

    def __init__(self, model: LanguageModel, config: TrainConfig, tuning: OptimizerConfig, dtype: torch.dtype) -> None:
        self.config, self.tuning, self.dtype = config, tuning, dtype
        self.name, self.weights, self.n_bytes = config.optimizer, _trained_weights(model), 0
        self.groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self.state: dict[str, dict[str, Tensor]] = {}  # by the weight's name
        for name, weight in self.weights.items():
            if weight.ndim < 2:
                group = "norms"
            elif weight is model.head:
                group = "head"
            elif isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding):
                group = "embedding"
            elif config.optimizer == "muon" and weight.ndim == 2 and name.endswith(".weight"):
                group = "muon"
            else:
                group = "matrices"
            self.groups[group][name] = weight
            self.n_bytes += (4 if group == "muon" else 8) * weight.numel()  # of the state
        self.lr_multiples = {group: tuning.lr_multiples.get(group, 1.0) for group in self.groups}

    @torch.no_grad()
    def step(self, lr: float, skip: Tensor) -> None:
        """Changes nothing if `skip` is true, whatever the gradients hold. The host need not wait to know."""
        if skip.is_mps and skip:  # there, fused AdamW cannot be told to skip
            return
        for group, multiple in self.lr_multiples.items():
            weights = {name: weight for name, weight in self.groups[group].items() if weight.grad is not None}
            # Divided, so that every group shrinks by lr * weight_decay. Otherwise the embedding would be wiped out.
            decay = 0.0 if group == "norms" else self.config.weight_decay / multiple
            update = self._muon if group == "muon" else self._adamw
            update(weights, lr * multiple, decay, skip)

    def _adamw(self, weights: Mapping[str, Any], lr: float, decay: float, skip: Tensor) -> None:
        for name, weight in weights.items():
            if name not in self.state:
                self.state[name] = {_EXP_AVG: torch.zeros_like(weight), _EXP_AVG_SQ: torch.zeros_like(weight)}
                self.state[name]["step"] = to_local(weight).new_zeros(())
        params, grads = [to_local(w) for w in weights.values()], [to_local(w.grad) for w in weights.values()]
        exp_avgs, exp_avg_sqs, steps = (self._local_state(weights, key) for key in (_EXP_AVG, _EXP_AVG_SQ, "step"))
        adamw(
            params, grads, exp_avgs, exp_avg_sqs, [], steps,
            lr=lr, beta1=self.config.beta1, beta2=self.config.beta2, eps=1e-10, weight_decay=decay,
            fused=True, found_inf=None if skip.is_mps else skip.float(), amsgrad=False, maximize=False,
        )  # fmt: skip

    def _muon(self, weights: Mapping[str, Any], lr: float, decay: float, skip: Tensor) -> None:
        """m = beta m + (1 - beta) g;  u = orthogonalise(lerp(g, m, beta));  w = (1 - lr decay) w - 0.2 lr u / rms(u).

        Matrices of one shape are stacked, so the host launches as many kernels for 100 layers as for one.
        """
        by_shape, momentum = defaultdict(list), self.tuning.momentum
        for name, weight in weights.items():
            by_shape[weight.shape].append(name)
            if name not in self.state:
                self.state[name] = {_EXP_AVG: torch.zeros_like(weight)}
                if self.tuning.normuon:  # it starts at the mean square of an orthogonal matrix
                    start = to_local(weight).new_full((len(weight), 1), 1 / max(weight.shape))
                    self.state[name][_EXP_AVG_SQ] = _shard_like(weight, start)
        active = (~skip).float()  # 0 on a skipped step: then the factors below change nothing
        beta, shrink = 1 - active * (1 - momentum), 1 - active * (lr * decay)
        sq_blend = active * 0.05  # NorMuon's 1 - beta2
        step_size = active * (-0.2 * lr)  # 0.2 is the RMS of AdamW's updates, so both take the same `lr`
        for shape, names in by_shape.items():
            params, exp_avgs = [to_local(weights[name]) for name in names], self._local_state(names, _EXP_AVG)
            stack = torch.stack([to_local(weights[name].grad) for name in names]).masked_fill_(skip, 0)  # (n, out, in)
            matrices = stack.unbind()  # views of the stack: first gradients, in the end updates
            torch._foreach_mul_(exp_avgs, beta)
            torch._foreach_add_(exp_avgs, matrices, alpha=1 - momentum)
            torch._foreach_lerp_(matrices, exp_avgs, momentum)  # Nesterov momentum
            stack.copy_(self._orthogonalise(stack, shape))
            inverse_rms: float | Tensor = max(shape) ** 0.5
            if self.tuning.normuon:
                exp_avg_sqs = self._local_state(names, _EXP_AVG_SQ)
                exp_avg_sq = torch.stack(exp_avg_sqs).lerp_(stack.square().mean(2, keepdim=True), sq_blend)
                torch._foreach_copy_(exp_avg_sqs, exp_avg_sq.unbind())
                inverse_rms = (exp_avg_sq + 1e-12).rsqrt()  # (n, out, 1)
            stack *= inverse_rms * step_size
            torch._foreach_mul_(params, shrink)
            torch._foreach_add_(params, matrices)

    def _orthogonalise(self, stack: Tensor, shape: torch.Size) -> Tensor:
        """Each rank does its part of the n matrices, and gets the rest from the others."""
        polynomials = _QUICK_NEWTON_SCHULZ if self.tuning.quick_newton_schulz else _NEWTON_SCHULZ
        if self.config.shard:
            stack = _gather_chunks(stack, dim=1, size=shape[0])  # from (n, out / ranks, in) to (n, out, in)
        mine = _local_chunk(stack, dim=0)  # (n / ranks, out, in)
        mine = mine.div_(torch.linalg.vector_norm(mine, dim=(1, 2), keepdim=True) + 1e-20).to(self.dtype)
        updates = _gather_chunks(_newton_schulz(mine, polynomials), dim=0, size=len(stack))
        return _local_chunk(updates, dim=1) if self.config.shard else updates

    def _local_state(self, names: Iterable[str], key: str) -> list[Tensor]:
        return [to_local(self.state[name][key]) for name in names]

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, stored: Mapping[str, Any], device: torch.device) -> None:
        self.state = _broadcast_state(stored, self.weights, device)


def _newton_schulz(x: Tensor, polynomials: Sequence[tuple[float, float, float]]) -> Tensor:
    """Moves the singular values of a stack of matrices, (n, out, in) and each of norm 1, close to 1."""
    is_tall = x.size(1) > x.size(2)
    for a, b, c in polynomials:  # each takes s to a s + b s^3 + c s^5
        gram = torch.bmm(x.mT, x) if is_tall else torch.bmm(x, x.mT)
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if is_tall else torch.baddbmm(x, factor, x, beta=a)
    return x


def _trained_weights(model: nn.Module) -> dict[str, Any]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


# Schedule: the size of a step, the end of the run, and the learning rate on the way ===================================
@dataclass
class TrainState:
    """All that resuming needs beside tensors and the log. It is the same on every rank."""

    step: int = 0
    rows: int = 0  # the position in the data
    lr: float = 0.0  # of the last step
    elapsed_s: float = 0.0
    step_s: float = 0.0  # how long a step takes
    pause_s: float = 0.0  # how long it takes to evaluate, sample and save, as the run must at its end
    overtime_end: int = 0  # the step until which the run goes on past its time limit, to decay after a stall
    best_loss: float = math.inf
    stale_evals: int = 0  # since the best one
    validated_on: str = ""  # a digest of the rows that gave `best_loss`
    validated_since: int = 0  # the step from which the log's validation losses are of those rows
    loss_scale: float = 1.0
    bad_steps: int = 0  # in a row, with a loss or gradient that is not finite
    ended_epoch: bool = False  # whether the last step did
    is_midway: bool = False  # an emergency save: the step is taken, but not what follows it, such as an evaluation
    has_ended: bool = False  # the step was taken as the last, and so was evaluated


class Plan(NamedTuple):
    seq_len: int
    batch_size: int  # rows in a micro-batch
    grad_accum_steps: int
    step_rows: int  # over all ranks
    rows_per_group: int
    epoch_rows: int
    row_limit: int  # `epochs` cuts the last step short rather than start on the next epoch
    steps: float  # infinite if only the clock ends the run
    limit_s: float

    @property
    def global_tokens(self) -> int:
        return self.step_rows * self.seq_len

    def rows_from(self, start: int) -> range:
        return range(start, min(start + self.step_rows, self.row_limit))

    def halved(self, n_ranks: int) -> Plan:
        """The same step, in micro-batches of half the size."""
        groups_per_rank = math.ceil(self.step_rows / self.rows_per_group / n_ranks)
        n_groups = math.ceil(self.batch_size / self.rows_per_group / 2)
        grad_accum_steps = math.ceil(groups_per_rank / n_groups)
        return self._replace(batch_size=n_groups * self.rows_per_group, grad_accum_steps=grad_accum_steps)


def plan_batches(config: BudgetConfig, epoch_rows: int, n_ranks: int, rows_that_fit: int, state: TrainState) -> Plan:
    """Derives the batch and the budget. A resumed run, whose step may have had another size, counts on from `state`."""
    seq_len, group = config.seq_len, config.rows_per_group
    if (config.batch_size or 0) % group or epoch_rows % group:
        raise UserError(f"rows come in groups of {group}: make --batch_size and the number of rows multiples of that.")
    groups_per_step = max(n_ranks, config.global_tokens // (seq_len * group))  # a group is usually one row
    groups_that_fit = max(1, rows_that_fit // group)
    if config.batch_size or config.grad_accum_steps:
        batch_size = config.batch_size or group * min(groups_that_fit, groups_per_step // n_ranks)
        grad_accum_steps = config.grad_accum_steps or max(1, group * groups_per_step // (batch_size * n_ranks))
        step_rows = batch_size * grad_accum_steps * n_ranks
    else:  # exactly the step that was asked for, on any number of ranks: a last micro-batch may be short
        step_rows, groups_per_rank = group * groups_per_step, math.ceil(groups_per_step / n_ranks)
        grad_accum_steps = math.ceil(groups_per_rank / groups_that_fit)
        batch_size = group * math.ceil(groups_per_rank / grad_accum_steps)

    row_limit, steps, limit_s = sys.maxsize, config.max_steps or math.inf, 60 * (config.time_limit_min or math.inf)
    if config.epochs:
        row_limit = group * math.ceil(round(config.epochs * epoch_rows / group, 6))
        steps = min(steps, state.step + math.ceil((row_limit - state.rows) / step_rows))
    if config.tokens:
        steps = min(steps, state.step + math.ceil((math.ceil(config.tokens / seq_len) - state.rows) / step_rows))
    return Plan(seq_len, batch_size, grad_accum_steps, step_rows, group, epoch_rows, row_limit, steps, limit_s)


class Schedule:
    """The learning rate, what is due after a step, and when the run ends: all by the plan and the state alone."""

    def __init__(self, config: TrainConfig, plan: Plan, state: TrainState) -> None:
        self.config, self.plan, self.state = config, plan, state
        self.warmup_steps = int(min(100, plan.steps / 10)) if config.warmup_steps is None else config.warmup_steps
        usual_min_lr = config.lr / 10 if config.schedule == "cosine" else 0.0
        self.min_lr = usual_min_lr if config.min_lr is None else config.min_lr

    def lr(self) -> float:
        """Of the coming step."""
        if self.config.cooldown_steps or self.state.overtime_end:  # from where it stands to the floor, in equal parts
            steps_left = min(self.plan.steps, self.state.overtime_end or math.inf) - self.state.step
            return self.state.lr - max(0.0, self.state.lr - self.min_lr) / (steps_left + 1)
        step_progress = (self.state.step - self.warmup_steps) / max(1, self.plan.steps - self.warmup_steps)
        progress = min(1.0, max(step_progress, self.time_progress))
        if self.config.schedule == "wsd":
            factor = min(1.0, (1 - progress) / self.config.decay_fraction)
        elif self.config.schedule == "cosine":
            factor = (1 + math.cos(math.pi * progress)) / 2
        else:
            factor = 1.0
        warmup = min(1.0, self._warmup_progress(self.state.step + 1))
        return warmup * (self.min_lr + factor * (self.config.lr - self.min_lr))

    def _warmup_progress(self, step: int) -> float:
        """Above 1 once the warm-up is over. One that the user did not set takes at most a tenth of a time limit."""
        by_steps = step / self.warmup_steps if self.warmup_steps else math.inf
        return max(by_steps, 10 * self.time_progress) if self.config.warmup_steps is None else by_steps

    @property
    def time_progress(self) -> float:
        """The fraction of the time that is gone. Two steps and two pauses are reserved for ending the run."""
        reserve = 2 * (self.state.pause_s + self.state.step_s)
        if self.state.step <= 2:  # measured only once, so either may have been a stall
            reserve = self.state.step_s + min(self.state.pause_s, self.plan.limit_s / 4)
        return self.state.elapsed_s / max(self.plan.limit_s - reserve, 1e-9)

    def note_step(self, lr: float) -> None:
        """If a stall has taken the time that was meant for the decay, the run cools down in a little overtime."""
        state, decay_steps = self.state, self.config.decay_fraction * self.state.step
        usual_end = min(max(0.1, 4 / decay_steps), 0.5)  # a short run ends a few coarse steps above the floor
        state.lr, is_undecayed = lr, lr - self.min_lr > usual_end * (self.config.lr - self.min_lr)
        if self.time_progress >= 1 and is_undecayed and self.config.schedule != "constant" and not state.overtime_end:
            in_a_tenth = self.plan.limit_s / 10 / max(state.step_s, 1e-9)  # of the limit
            state.overtime_end = state.step + int(min(max(10, state.step // 20), 100, in_a_tenth))

    def note_val_loss(self, val_loss: float) -> None:
        if val_loss < self.state.best_loss:
            self.state.best_loss, self.state.stale_evals = val_loss, 0
        elif self._warmup_progress(self.state.step) > 1:
            self.state.stale_evals += 1

    @property
    def is_out_of_patience(self) -> bool:
        return 0 < self.config.patience <= self.state.stale_evals

    def end_reason(self) -> str | None:
        if self.state.step >= self.plan.steps:
            return "the budget is spent"
        if self.time_progress >= 1 and self.state.step >= self.state.overtime_end:
            return "the time is up"
        return f"no gain in {self.state.stale_evals} evaluations" if self.is_out_of_patience else None

    @property
    def times_the_ending(self) -> bool:
        """Under a time limit a run evaluates and saves after its first step, and after its second if that was slow."""
        is_slow = self.state.pause_s > self.plan.limit_s / 12
        return self.plan.limit_s < math.inf and (self.state.step == 1 or (self.state.step == 2 and is_slow))

    @property
    def must_evaluate_and_save(self) -> bool:
        return self.end_reason() is not None or self.times_the_ending

    def is_due(self, every: int) -> bool:
        step, steps, epoch_steps = self.state.step, self.plan.steps, self.plan.epoch_rows / self.plan.step_rows
        n_epochs = (step if math.isinf(steps) else steps) / epoch_steps
        has_few_long_epochs = n_epochs < 11 and epoch_steps >= 10  # then each epoch's end deserves an evaluation
        ends_long_epoch = self.state.ended_epoch and has_few_long_epochs and steps - step > 1
        return ends_long_epoch or self.must_evaluate_and_save or (every > 0 and step % every == 0)


# Step =================================================================================================================
_MAX_BAD_STEPS = 10


class Engine:
    """From micro-batches to a gradient that is fit for the optimizer: accumulation, loss scaling and clipping.

    The loss's true count is known only after the all-reduce. So the backward pass takes the summed loss times
    `loss_scale / global_tokens`, and `normalize_and_clip` then swaps that factor for 1 / count.
    """

    def __init__(self, parallel: ParallelModel, plan: Plan, state: TrainState) -> None:
        self.parallel, self.config, self.plan, self.state = parallel, parallel.config, plan, state
        self._names: list[str] = []  # of the sums that the ranks exchange

    def forward_backward(self, batches: Sequence[Batch], before_each: Callable = lambda: None) -> dict[str, Any]:
        """Accumulates the gradient over the micro-batches and ranks. Returns this rank's sums."""
        step_seed = int(digest(f"{self.config.seed} {self.state.step} {rank()}")[:15], 16)
        torch.manual_seed(step_seed)  # so that a resumed run has the same dropout
        scale = self.state.loss_scale / self.plan.global_tokens * world_size()  # DDP and FSDP divide by the ranks
        sums: dict[str, Any] = {"loss_sum": 0.0, "count": 0}
        for number, batch in enumerate(batches, 1):
            before_each()
            loss = self.parallel.forward_backward(batch, scale, is_last=number == len(batches))
            for name, value in loss.sums().items():
                sums[name] = sums.get(name, 0) + (0 if batch.is_filler else value)
        if batches:
            self._names = self._names or _from_rank_0(sorted(sums))
            if sorted(sums) != self._names:  # or the all-reduce would add up different things, or hang
                raise UserError("the objective's metrics must have the same names in every call: give 0 for none.")
        n_copies = 1 if self.config.shard else world_size()  # under DDP every rank holds the whole gradient
        return sums | {"grad_norm_sq": nn.utils.get_total_norm(self._grads()).square() / n_copies}

    def normalize_and_clip(self, sums: dict[str, Tensor]) -> dict[str, Tensor]:
        """Given the sums over all ranks, makes the gradient that of the mean loss, and clips it."""
        unscale = 1 / (self.state.loss_scale / self.plan.global_tokens * sums["count"])
        loss, grad_norm = sums["loss_sum"] / sums["count"], sums["grad_norm_sq"].sqrt() * unscale
        clip_factor = (self.config.grad_clip / grad_norm).clamp(max=1) if self.config.grad_clip else 1
        if grads := self._grads():
            torch._foreach_mul_(grads, (unscale * clip_factor).float())
        return sums | {"loss": loss, "grad_norm": grad_norm, "skipped": ~(loss.isfinite() & grad_norm.isfinite())}

    def _grads(self) -> list[Tensor]:
        return [to_local(weight.grad) for weight in self.parallel.model.parameters() if weight.grad is not None]

    def update_state(self, stats: Mapping[str, float]) -> None:
        """Moves float16's loss scale, and stops a diverged run. A count of 0 skips a step, but is no divergence."""
        state, is_float16 = self.state, self.parallel.dtype == torch.float16
        if not stats["skipped"]:
            state.bad_steps = 0
            if is_float16 and (state.step + 1) % 1000 == 0:
                state.loss_scale *= 2
        elif is_float16 and math.isfinite(stats["loss"]) and state.loss_scale > 2:
            state.loss_scale /= 2  # an overflow is how the right scale is found
        elif stats["count"]:
            state.bad_steps += 1
            if state.bad_steps >= min(_MAX_BAD_STEPS, self.plan.steps):
                cause = f"the loss or gradient was not finite for {state.bad_steps} steps in a row"
                remedy = "go on from the last save with a lower --lr or --dtype=float32"
                raise UserError(f"{cause}: {remedy}; if that fails too, give best.pt as the --base of a new run.")


# Run ==================================================================================================================
class Run:
    """Conducts one training run. A recipe's `main` shows its use. Under torchrun, all ranks make the same calls."""

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer | None,
        rows: Rows,
        settings: Settings,
        on_save: Callable[[Run], object] | None = None,  # called with each save of last.pt, except in an emergency
        *,
        objective: Objective = cross_entropy,
        optimizer: _OwnOptimizer | None = None,  # one of torch's, or a function from the model to one, in place of ours
        optimizer_config: OptimizerConfig | None = None,  # for ours
        workload: Workload | None = None,  # what the recipe adds to the memory and the time of plain training
        on_start: Callable[[], object] = lambda: None,  # called before a new run, but not a resumed one
        snapshots: float = 0,  # how many copies of the weights the recipe will write, for the check of the disk
        background_saves: bool = False,  # then files are sure to be on the disk only once the loop has ended
        choices: Mapping[str, Any] | None = None,  # what the recipe derived, and will read from last.pt to resume
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.model, self.tokenizer, self.rows, self.settings = model, tokenizer, rows, settings
        self._own_optimizer, self._on_start, self._on_save = optimizer, on_start, on_save
        self._workload = workload or Workload()
        self._best_by, self._best_sign = "val_loss", 1  # times its sign, the metric that picks best.pt is a loss
        with _explain_failures():
            self.config, identity = _configure(self, objective, has_own_optimizer=optimizer is not None)
        self.device = torch.device(self.config.device)
        self.state = TrainState(loss_scale=2.0**16 if self.config.dtype == "float16" else 1.0)
        self.timer = Timer(self.state, clock)
        self.parallel = ParallelModel(model, objective, self.config)
        self.metrics = MetricsLogger(self.config, self.timer)
        folder = RunFolder(self.config, identity, snapshots)
        choices = {**getattr(rows, "choices", {}), **(choices or {})}
        kept = {"optimizer_config": optimizer_config and optimizer_config._asdict(), "choices": choices}
        self.checkpointer = Checkpointer(folder, self.parallel, tokenizer, self.metrics, kept, background_saves)
        self.preemption = Preemption(self.checkpointer, clock)

    def train_step(self, batches: Sequence[Batch] | None = None) -> None:
        """Updates the weights once: on the next rows, or on micro-batches that this rank has made in their place."""
        if self.state.is_midway:  # resumed between a step and its evaluation, so only that is left to do
            self.state.is_midway = False
            return
        lr, batches = self.schedule.lr(), self._micro_batches(batches)
        local_sums = self.engine.forward_backward(batches, before_each=self.preemption.give_way)
        sums = all_reduce(local_sums | self._control_flags(), self.device)
        stats = self.engine.normalize_and_clip(sums)
        read_stats = _read_later(stats)  # the host waits for them while the device is busy with the update
        with self.checkpointer.deferred():  # half an update must never be saved
            self.optimizer.step(lr, skip=stats["skipped"])
            self.parallel.model.zero_grad()
            self._update_state(read_stats(), lr)

    def _micro_batches(self, made: Sequence[Batch] | None) -> Sequence[Batch]:
        batches = self.loader.load(self.state.rows) if made is None else _even_out(made)
        if batches and not self.parallel.is_wrapped:
            started = self.timer.clock()
            self.parallel.wrap(batches[0])
            self.timer.step_started_at += self.timer.clock() - started  # compiling is no part of a step's time
        return batches

    def _control_flags(self) -> dict[str, float]:
        """What one rank knows and all must act on in the same step: a signal, and rank 0's clock."""
        return self.preemption.control_flags() | self.timer.control_flags() | self.checkpointer.control_flags()

    def _update_state(self, stats: Mapping[str, float], lr: float) -> None:
        for part in (self.preemption, self.timer, self.checkpointer, self.engine):
            part.update_state(stats)
        state, rows = self.state, self.plan.rows_from(self.state.rows)
        state.ended_epoch = rows.stop // self.plan.epoch_rows > rows.start // self.plan.epoch_rows
        state.step, state.rows = state.step + 1, rows.stop
        self.schedule.note_step(lr)
        speed, logged_lr = len(rows) * self.plan.seq_len / self.timer.end_step(), lr * self.optimizer.logged_multiple
        self.metrics.log_step(stats, logged_lr, speed, self.schedule, is_due=self.due(self.config.log_every))

    def __iter__(self) -> Iterator[int]:
        """Yields the number of each step to take, and saves after it."""
        if self.config.tracker in ("tensorboard", "wandb") and rank() == 0:
            self._cleanup.callback(self.metrics.track(self.config.tracker, vars(self.settings)).close)
        if self._is_finished:
            ways_on = "--patience=0" if self.schedule.is_out_of_patience else "A larger budget"
            say(f"This run is finished: {self.schedule.end_reason()}. {ways_on} goes on; --overwrite starts afresh.")
            return
        self._cleanup.enter_context(self.preemption.signals_caught())
        while not self._is_finished:
            self.timer.step_started_at = self.timer.clock()
            step = self.step if self.state.is_midway else self.step + 1  # resumed midway, it repeats the number
            yield step
            if self.step < step and self.parallel.objective is not cross_entropy:
                raise UserError("the loop skipped train_step, and would never end: to skip a step, give it [].")
            self._after_step()
        took, folder = timedelta(seconds=round(self.timer.elapsed_s)), self.checkpointer.folder
        finished = f"Finished at step {self.step} after {took}: {self.schedule.end_reason()}."
        best = f" Best {self._best_by} {self._best_sign * folder.best_loss:.4f}, in {folder.path / 'best.pt'}."
        self.say(finished + best if folder.best_loss < math.inf else finished)

    def _after_step(self) -> None:
        _notice_changes(self.settings, self._published)
        self.metrics.flush()
        self.checkpointer.save_snapshot_if_due()
        if self.preemption.agreed_signal and not self.is_over:
            with self.checkpointer.lock:
                self.checkpointer.save_last()  # before `on_save`, as the grace period may be short
                self._call_on_save()
                self.preemption.stop(self.preemption.agreed_signal)
        if self.schedule.must_evaluate_and_save or self.checkpointer.is_due:
            self._call_on_save()  # before last.pt, so that a run that is killed in it calls it again
            # This pause counts only at the end. Otherwise a resumed run could be over before its last evaluation.
            state = replace(self.state, elapsed_s=self.timer.elapsed_s, has_ended=True) if self.is_over else self.state
            self.checkpointer.save_last(state, wait=self.schedule.must_evaluate_and_save)
        self.timer.end_pause(self.schedule.times_the_ending)

    def _call_on_save(self) -> None:
        if self._on_save:
            with self.parallel.gathered(self.checkpointer.host):
                self._on_save(self)

    @property
    def step(self) -> int:
        """How many steps are done."""
        return self.state.step

    @property
    def row_numbers(self) -> list[int]:
        """This rank's rows in the coming step: the prompts, say, for a recipe that makes its own micro-batches."""
        return _local_rows(self.plan.rows_from(self.state.rows), self.plan.rows_per_group, rank())

    @property
    def is_over(self) -> bool:
        """Whether no step is left to take."""
        return self.schedule.end_reason() is not None

    @property
    def _is_finished(self) -> bool:
        return self.is_over and not self.state.is_midway

    def due(self, every: int) -> bool:
        """True each `every` steps (0: never), after the last step, and at the end of each of a few long epochs."""
        return self.schedule.is_due(every)

    def evaluating(self) -> AbstractContextManager[None]:
        """Evaluation mode, in the run's dtype. Under `shard` it gathers the weights, so every rank must enter."""
        return self.parallel.evaluating()

    def evaluate(self, rows: Rows) -> dict[str, float]:
        """The cross-entropy, whatever the objective, on the first `eval_tokens` of the rows; also in bits per byte."""
        n_rows = min(len(rows), math.ceil(self.config.eval_tokens / self.plan.seq_len) or len(rows))
        self.checkpointer.validation_sets.add(f"{rows.fingerprint} {n_rows}")
        with self.evaluating():
            return _validate(self, micro_batches(rows, range(n_rows), self.plan, self.device))

    def record(self, metrics: Mapping[str, float], best_by: str = "val_loss") -> None:
        """Logs the metrics. `best_by` decides patience and best.pt: a "...loss" by its lowest, others by highest."""
        self.metrics.add(metrics)
        self.say(f"step {self.step}  " + "  ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
        if best_by in metrics:
            self._best_by, self._best_sign = best_by, 1 if best_by.endswith("loss") else -1
            self.checkpointer.note_validation_sets()
        if best_by in metrics and self.step > 0:  # best.pt is never the untrained model
            self.checkpointer.save_if_best(self._best_sign * metrics[best_by], metrics.get("val_loss", math.nan))
            self.schedule.note_val_loss(self._best_sign * metrics[best_by])

    def show_samples(
        self, prompts: Sequence[str], max_new_tokens: int = 64, encode: Callable[[str], list[int]] | None = None
    ) -> None:
        """Prints a continuation of each prompt or, given a format's `encode`, the response to it."""
        if self.tokenizer and prompts:
            with self.evaluating():
                _show_samples(self, self.tokenizer, prompts, max_new_tokens, encode)

    def history(self, column: str) -> list[float]:
        """A column of log.csv, without its empty cells."""
        return self.metrics.history(column)

    def say(self, text: str) -> None:
        """Prints without breaking the progress bar."""
        self.metrics.say(text)

    def save(self, path: str | Path) -> None:
        """Writes the present weights as a checkpoint that samples on its own."""
        self.checkpointer.save(Path(path), whole=True)

    def __enter__(self) -> Run:
        with ExitStack() as cleanup:
            cleanup.enter_context(_explain_failures())
            cleanup.callback(self.checkpointer.close)
            cleanup.callback(setattr, FAST_PATH, "is_on", True)
            cleanup.callback(self.parallel.unwrap)
            self._start()
            cleanup.callback(self.loader.close)
            self._cleanup = cleanup.pop_all()
        return self

    def _start(self) -> None:
        model, device, state = self.model, self.device, self.state
        saved = self.checkpointer.open()  # restores the state and the log
        model.cast(torch.float32).train()
        if state.step == 0:
            self._on_start()
        allocated = _bytes_held_beside(model, device)  # a teacher, or any model of the user's own
        workload = self._workload._replace(held_bytes=max(self._workload.held_bytes, allocated))
        self.plan, config = plan_run(model, self.config, device, workload, len(self.rows), state, all_gather_object)
        self.schedule = Schedule(self.config, self.plan, state)
        if self.schedule.time_progress < 1:  # the limit may have been raised
            state.overtime_end = 0
        state.is_midway |= self.is_over and not state.has_ended  # the budget was lowered: only the ending is left
        state.has_ended = False

        self.parallel.prepare(bool(config.compile))
        if state.step:
            self.checkpointer.load_weights(saved)
        self.parallel.place()
        self.optimizer = _build_optimizer(self, self._own_optimizer)
        preflight_s = self._preflight(workload, allocated) if device.type == "cuda" and not self.is_over else 0.0
        self.loader = Loader(self.rows, self.plan, device, pad=self.parallel.objective is cross_entropy)
        self.engine = Engine(self.parallel, self.plan, state)
        self.checkpointer.start(self.optimizer, saved, self.schedule)
        self._published = _publish_settings(self)
        self.estimate = Estimate(model, self.parallel.config_in_effect, device, workload)
        if device.type == "cuda":
            self.estimate.available = bytes_free(device)
        if device.type != "cuda" or self.config.shard:  # Otherwise the trial has shown that it fits.
            self.estimate.warn_if_too_large(self.plan)
        _print_summary(self)
        if changes := _changed_settings(self.checkpointer.folder.earlier_settings, self.settings):
            say(f"changed   {changes}")
        self.metrics.peak_speed = world_size() * peak_flops(device) / max(1, model.flops_per_token(self.plan.seq_len))
        self.timer.start(preflight_s)

    def _preflight(self, workload: Workload, allocated: float) -> float:
        """It may make the micro-batch smaller. Returns its seconds, which count toward a time limit."""
        started = self.timer.clock()
        preflight = Preflight(self.parallel, self.optimizer, self.rows, workload, allocated)
        self.plan = self.schedule.plan = preflight.run(self.plan)
        torch.cuda.reset_peak_memory_stats(self.device)
        return self.timer.clock() - started

    def __exit__(self, *error: Any) -> None:
        self.metrics.erase_bar()
        if error[0] is not None:
            self.preemption.save_after(error[1])
            self._cleanup.__exit__(*error)
            return
        with self._cleanup:
            self.checkpointer.finish(self._is_finished)
            self.parallel.gather(torch.device("cpu"))  # the caller gets its model back whole
        if self.preemption.signal:
            raise _Interrupted("The signal came as the run ended. All is saved.", self.preemption.signal)


# PART TWO: MACHINERY ##################################################################################################
# Configuration: the settings that `Run` reads. The comments at the top of a recipe say what each means. ===============
_Config = TypeVar("_Config", bound="BudgetConfig")


@dataclass(frozen=True, kw_only=True)
class BudgetConfig:
    seq_len: int
    global_tokens: int
    batch_size: int | None
    grad_accum_steps: int | None
    max_steps: int | None
    tokens: int | None
    epochs: float | None
    time_limit_min: float | None
    rows_per_group: int = 1  # so many consecutive rows stay in one micro-batch, as the two of a preference pair must

    @classmethod
    def from_settings(cls: type[_Config], settings: Settings) -> _Config:
        """A field's default serves where the setting is absent or None. Any other that has no value is named."""
        optional = {field.name for field in fields(cls) if str(field.type).endswith("| None")}
        values = {field.name: vars(settings)[field.name] for field in fields(cls) if field.name in vars(settings)}
        values = {name: value for name, value in values.items() if value is not None or name in optional}
        if missing := ", ".join(f.name for f in fields(cls) if f.name not in values and f.default is MISSING):
            raise UserError(f"these settings have no value: {missing}. Give them one, in the recipe or as flags.")
        return cls(**values)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(BudgetConfig):
    device: str
    dtype: str
    compile: bool | None
    activation_checkpointing: bool
    shard: bool
    max_vram_gib: float | None
    seed: int
    optimizer: str | None
    lr: float
    min_lr: float | None
    schedule: str
    warmup_steps: int | None
    grad_clip: float | None
    patience: int
    out: str
    base: str
    resume_from: str
    overwrite: bool
    log_every: int
    save_every: int | None
    keep_every: int | None
    keep_optimizer: bool = False
    decay_fraction: float = 0.7
    cooldown_steps: int | None = None
    weight_decay: float = 0.1
    beta1: float = 0.8
    beta2: float = 0.95
    eval_tokens: int = 2**21
    best_on: str = ""
    tracker: str = "none"
    demo: bool = False
    stride: int | None = None
    lora_rank: int | None = None  # None if the recipe offers no LoRA
    lora_alpha: float = 32.0

    def __post_init__(self) -> None:
        if self.min_lr and self.min_lr > self.lr:
            raise UserError(f"--min_lr={self.min_lr:g} is above --lr={self.lr:g}: lower it.")


def _configure(run: Run, objective: Objective, has_own_optimizer: bool) -> tuple[TrainConfig, dict[str, Any]]:
    """Joins the other ranks. Nodes read their own files: their data must be the same, and rank 0's numbers hold."""
    settings, config = run.settings, TrainConfig.from_settings(run.settings)
    if getattr(settings, "dry_run", False):
        raise UserError("this recipe would train, as it has no dry run: leave out --dry_run and --plan_for.")
    device = pick_device(config.device)
    _set_up_device(device, config.max_vram_gib)
    identities = all_gather_object(_identify_run(run, config, objective, has_own_optimizer))
    for number, theirs in enumerate(identities):
        if differences := _run_differences(identities[0], theirs):
            raise UserError(f"rank {number} differs from rank 0 in {differences}: give all nodes the same.")
    numbers = {k: v for k, v in vars(settings).items() if type(v) in (int, float) and k != "max_vram_gib"}
    vars(settings).update(_from_rank_0(numbers))
    return replace(planned_config(settings), device=str(device)), identities[0]


def _publish_settings(run: Run) -> dict[str, Any]:
    """Writes what the run derived back into the settings, for the recipe to read, and those to settings.json."""
    plan, folder = run.plan, run.checkpointer.folder
    derived = asdict(run.config) | {"compile": run.parallel.is_compiled, "overwrite": folder.config.overwrite}
    derived |= {name: getattr(plan, name) for name in ("batch_size", "global_tokens")}
    derived |= {"warmup_steps": run.schedule.warmup_steps, "min_lr": run.schedule.min_lr}
    derived["grad_accum_steps"] = run.config.grad_accum_steps or plan.grad_accum_steps  # a given one sizes the step
    derived |= {"prime": run.model._is_primed} if run.step else {}
    published = {name: value for name, value in derived.items() if name in vars(run.settings)}
    vars(run.settings).update(published)
    if not (run._is_finished and _from_rank_0((folder.path / "settings.json").exists())):  # that is the run's record
        _on_rank_0(partial(folder.write_settings, vars(run.settings), run.device))
    run.checkpointer.kept["settings"] = dumps(vars(run.settings))
    return published


def _changed_settings(was: Mapping[str, Any], settings: Settings) -> str:
    of_the_launch = ("out", "resume_from", "overwrite", "config", "left_open")
    now = {name: value for name, value in loads(dumps(vars(settings))).items() if name not in of_the_launch}
    changed = [name for name in now if was.get(name, now[name]) != now[name]]
    return ", ".join(f"{name} (was {was[name]!r}, now {now[name]!r})" for name in changed)


def _notice_changes(settings: Settings, published: dict[str, Any]) -> None:
    for name in [name for name, value in published.items() if vars(settings)[name] != value]:
        warn(f"a run reads its settings once, so changing {name} has no effect on it.")
        del published[name]


def has_budget(settings: Settings) -> bool:
    """Whether the user gave a budget, which then displaces the recipe's own."""
    return any(x is not None for x in (settings.max_steps, settings.tokens, settings.epochs, settings.time_limit_min))


def trial_plan(settings: Settings, epoch_rows: int | None) -> Plan:
    """A run's plan, roughly, before there is a run. Without `epoch_rows`, `epochs` sets no limit."""
    config = BudgetConfig.from_settings(settings)
    config = config if epoch_rows else replace(config, epochs=None)
    return plan_batches(config, epoch_rows or 0, planned_ranks(settings), 2**16 // config.seq_len + 1, TrainState())


def plan_run(
    model: LanguageModel, config: TrainConfig, device: Device, workload: Workload, epoch_rows: int, state: TrainState,
    gather: Callable[[Any], list[Any]],  # gives every rank's value
) -> tuple[Plan, TrainConfig]:  # fmt: skip
    """The plan, and the config with `compile` decided. Compiled layers keep less, so more rows may then fit."""

    def plan_with(config: TrainConfig) -> Plan:
        fitting = min(gather(Estimate(model, config, device, workload).rows_that_fit()))
        return plan_batches(config, epoch_rows, count_ranks(device), fitting, state)

    pays = gather(compiling_pays(model, plan_with(config), state, device))[0]  # on all ranks, whatever their flag
    config = replace(config, compile=pays if config.compile is None else config.compile)
    return plan_with(config), config


def planned_config(settings: Settings) -> TrainConfig:
    """As a run on the planned device will have it."""
    config, device = TrainConfig.from_settings(settings), planned_device(settings)
    dtype = str(pick_dtype(config.dtype, device)).removeprefix("torch.")
    shard = config.shard and count_ranks(device) > 1
    if shard and config.lora_rank:
        raise UserError("under --lora_rank there is next to no optimizer state to split: leave out --shard.")
    return replace(config, dtype=dtype, shard=shard)


def print_dry_run(model: LanguageModel, settings: Settings, epoch_rows: int, workload: Workload | None = None) -> None:
    """The size, steps, memory and time of the run. The model's weights may be on the meta device."""
    device, workload, state = planned_device(settings), workload or Workload(), TrainState()
    plan, config = plan_run(model, planned_config(settings), device, workload, epoch_rows, state, lambda own: [own])
    estimate = Estimate(model, config, device, workload)
    if device.type == "cuda" and not config.batch_size and not estimate.fits(plan):  # The trial would do so.
        estimate = estimate.changed(activation_checkpointing=True)
    estimate.warn_if_too_large(plan)
    say(estimate.summary(plan, state))
    if saves := named_saves(settings):
        say(f"          {saves[0].parent} holds a run: this plan counts from step 0, and resuming takes only the rest")


def planned_rows(settings: Settings, epoch_rows: int | None, n_parameters: int, machine: str) -> float:
    """The most rows that a run can take, so that no more data is read than that. Infinite if only an epoch tells."""
    plan = trial_plan(settings, epoch_rows)
    top_flops = planned_ranks(settings) * {"cuda": 1e15, "mps": 1e13}.get(machine, 2.5e11 * torch.get_num_threads())
    by_clock = plan.limit_s * top_flops / (6 * n_parameters * plan.seq_len)
    by_epochs = settings.epochs * epoch_rows if settings.epochs and epoch_rows else math.inf
    return min(plan.steps * plan.step_rows, by_clock + plan.step_rows, by_epochs)


def power_of_two_below(number: float) -> int:
    return 2 ** int(math.log2(max(1, number)))


def _build_optimizer(run: Run, own: _OwnOptimizer | None) -> MuonAdamW | TorchOptimizer:
    model, config = run.parallel.model, run.config
    if own is not None:
        return TorchOptimizer(own, model, config.lr)
    if chosen := _from_rank_0(run.checkpointer.kept["optimizer_config"]):  # it follows from the card, and cards differ
        tuning = OptimizerConfig(**chosen)
    elif model._is_primed:  # runs that stored none go on with the values below, so those must never change
        multiples = {"muon": 4.0, "embedding": 30.0, "head": 2.0, "norms": 10.0}
        tuning = OptimizerConfig(multiples, 0.9, quick_newton_schulz=run.plan.global_tokens < 2**15)
    else:
        is_new = isinstance(model, Transformer) and not config.base
        tuning = OptimizerConfig({"muon": 3.0, "embedding": 100.0, "head": 4.0, "norms": 5.0} if is_new else {})
    return MuonAdamW(model, config, tuning, run.parallel.dtype)


_OwnOptimizer = torch.optim.Optimizer | Callable[[LanguageModel], torch.optim.Optimizer]


class TorchOptimizer:
    """Any of torch's optimizers in the place of `MuonAdamW`. Each group's `lr` is its peak under the schedule."""

    def __init__(self, own: _OwnOptimizer, model: LanguageModel, peak_lr: float) -> None:
        self.optimizer = own if isinstance(own, torch.optim.Optimizer) else own(model)
        groups, names = self.optimizer.param_groups, {weight: name for name, weight in model.named_parameters()}
        self.weights = dict(enumerate(weight for group in groups for weight in group["params"]))
        self._names = [[names.get(weight) for weight in group["params"]] for group in groups]
        held, trained = {names.get(weight) for weight in self.weights.values()}, _trained_weights(model)
        if lacking := [name for name in trained if name not in held]:
            remedy = "freeze it, or give `Run` a function from the model to the optimizer, as LoRA and shard need"
            raise UserError(f"the optimizer lacks the weight {lacking[0]}: {remedy}.")
        if None in held:
            raise UserError("the optimizer has a weight that would be neither reduced nor saved: add it to the model.")
        peaks = [float(group.setdefault("initial_lr", group["lr"])) for group in groups]
        self.lr_multiples = {f"group {number}": peak / peak_lr for number, peak in enumerate(peaks)}
        self.name, self.logged_multiple, self._is_checked = type(self.optimizer).__name__, peaks[0] / peak_lr, False
        self.n_bytes = 8 * sum(weight.numel() for weight in trained.values())  # as if it kept two moments

    def step(self, lr: float, skip: Tensor) -> None:
        if skip:  # the host waits for the device here: not every optimizer can be told to skip
            return
        for group, multiple in zip(self.optimizer.param_groups, self.lr_multiples.values(), strict=True):
            group["lr"] = lr * multiple
        self.optimizer.step()
        if not self._is_checked:  # now, rather than at the first save
            self._is_checked = bool(self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        state = self.optimizer.state_dict() | {"name": self.name, "weights": self._names}
        for leaf in tree_leaves(state, is_leaf=lambda node: type(node) not in (dict, list, tuple, torch.Size)):
            if not isinstance(leaf, Tensor | torch.dtype) and type(leaf) not in (int, float, bool, str, type(None)):
                raise UserError(f"last.pt cannot hold the optimizer's {type(leaf)}: use tensors and plain values.")
        return state

    def load_state_dict(self, stored: Mapping[str, Any], device: torch.device) -> None:
        rest = _from_rank_0({key: value for key, value in stored.items() if key != "state"})
        if (name := rest.pop("name"), rest.pop("weights")) != (self.name, self._names):
            raise UserError(f"this run began with {name}, and its groups must stay too: restore it, or --overwrite.")
        state = _broadcast_state(stored.get("state", {}), self.weights, device)
        state = tree_map_only(Tensor, lambda x: x if x.ndim else x.cpu(), state)  # torch reads `step` on the host
        self.optimizer.load_state_dict(rest | {"state": state})


# Loading: a row is a pure function of (seed, its number), so the position in the data is one integer ==================
class Loader:
    """Reads the next step's micro-batches on a thread, while the device works on this step's."""

    def __init__(self, rows: Rows, plan: Plan, device: torch.device, *, pad: bool) -> None:
        self._read = lambda start: list(micro_batches(rows, plan.rows_from(start), plan, device, pad=pad))
        self._plan, self._ahead = plan, dict[int, Future[list[Batch]]]()
        self._thread = ThreadPoolExecutor(1, initializer=_set_up_thread, initargs=(device,))

    def load(self, start: int) -> list[Batch]:
        """This rank's micro-batches for the step that begins at that row."""
        batches = (self._ahead.get(start) or self._thread.submit(self._read, start)).result()
        stop = self._plan.rows_from(start).stop
        self._ahead = {stop: self._thread.submit(self._read, stop)}
        return batches

    def close(self) -> None:
        self._thread.shutdown()


def micro_batches(rows: Rows, numbers: range, plan: Plan, device: torch.device, *, pad: bool = True) -> Iterator[Batch]:
    """This rank's share of those rows, in as many micro-batches on every rank.

    With `pad`, rows without targets keep the shape fixed. That suits only a loss that counts targets.
    """
    mine = _local_rows(numbers, plan.rows_per_group, rank())
    for start in range(0, len(_local_rows(numbers, plan.rows_per_group, 0)), plan.batch_size):  # rank 0 has the most
        chosen = read_rows(rows, mine[start : start + plan.batch_size])
        if pad and len(chosen) < plan.batch_size:
            padding = rows[numbers.start]._replace(targets=np.full(plan.seq_len, IGNORE))
            chosen += [padding] * (plan.batch_size - len(chosen))
        batch = Batch.of(chosen or read_rows(rows, numbers[: plan.rows_per_group]))
        yield batch._replace(is_filler=not chosen).pinned_for(device)


def _local_rows(numbers: range, rows_per_group: int, of_rank: int) -> list[int]:
    """Whole groups are dealt to the ranks in turn."""
    starts = range(0, len(numbers), rows_per_group)[of_rank :: world_size()]
    return [number for start in starts for number in numbers[start : start + rows_per_group]]


def _even_out(batches: Sequence[Batch]) -> list[Batch]:
    """Adds fillers until every rank has as many micro-batches, as FSDP needs. A rank with none borrows one."""
    counts = all_gather_object(len(batches))
    if min(counts) == max(counts):
        return list(batches)
    example = all_gather_object(batches[0].to(torch.device("cpu")) if batches else None)[counts.index(max(counts))]
    return [*batches, *[example._replace(is_filler=True)] * (max(counts) - len(batches))]


def read_rows(rows: Any, numbers: Sequence[int]) -> list[Row]:
    are_together = len(numbers) > 0 and hasattr(type(rows), "__getitems__")
    return rows.__getitems__(numbers) if are_together else [rows[number] for number in numbers]


class Windows:
    """Rows cut from spans of tokens laid end to end. Without a `stride`, each token is a target once an epoch."""

    def __init__(
        self,
        spans: Sequence[Span],
        seq_len: int,
        vocab_size: int,
        *,
        seed: int = 0,
        stride: int | None = None,
        pad_id: int | None = None,
        origin: str = "",
    ) -> None:
        self.origin = origin
        self._spans = [span for span in spans if len(span)]
        self._starts = [0, *accumulate(map(len, self._spans))]
        self._seq_len, self._stride, self._n_ids = seq_len, stride or seq_len, vocab_size
        self._seed, self._pad_id = seed, -1 if pad_id is None else pad_id
        self.n_tokens = self._starts[-1]
        # Checks and hashes 64M tokens before step 1: all of a small corpus, and blocks from all over a large one.
        content, block, self.has_targets = hashlib.sha256(), 2**18, False
        for start in range(0, self.n_tokens, max(block, self.n_tokens // 256)):
            (ids,), (mask,) = self._read([start], min(block, self.n_tokens - start))
            content.update(ids.astype("<u4").tobytes() + np.packbits(mask).tobytes())
            self.has_targets |= bool(mask[1:].any())
        self.fingerprint = digest(content.digest(), f"{self.n_tokens} {self._stride}")

    @classmethod
    def for_model(
        cls, spans: Sequence[Span], model: LanguageModel, tokenizer: Tokenizer | None, **options: Any
    ) -> Windows:
        """Ids that the tokenizer lacks are refused, and padding is no target, unless it is also a stop token."""
        pad_id = tokenizer.pad_id if tokenizer and tokenizer.pad_id not in tokenizer.stop_ids else None
        return cls(spans, vocab_size=tokenizer.size if tokenizer else model.vocab_size, pad_id=pad_id, **options)

    def _read(self, starts: Sequence[int], width: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids from each start on, and which are targets: (starts, width). Past the last token there are none."""
        pieces = []
        for row, start in enumerate(starts):
            at, stop = start, min(start + width, self.n_tokens)
            while at < stop:
                index = bisect_right(self._starts, at) - 1
                count = min(stop, self._starts[index + 1]) - at
                pieces.append((self._spans[index], at - self._starts[index], count, row * width + at - start))
                at += count
        ids, mask = read_pieces(pieces, len(starts) * width)
        if ids.min() < 0 or ids.max() >= self._n_ids:
            worst = ids.argmin() if ids.min() < 0 else ids.argmax()
            path = next(span.path for span, _, count, place in pieces if worst < place + count)
            remedy = "give its --tokenizer, a larger --vocab_size or the right --token_dtype"
            raise UserError(f"{path} holds the id {ids[worst]}, outside the vocabulary of {self._n_ids}: {remedy}.")
        return ids.reshape(-1, width), (mask & (ids != self._pad_id)).reshape(-1, width)

    def __len__(self) -> int:
        n_more = math.ceil((self.n_tokens - 1 - self._seq_len) / self._stride)
        return 1 + max(0, n_more) if self.n_tokens >= 2 else 0

    def __getitem__(self, number: int) -> Row:
        return self.__getitems__([number])[0]

    def __getitems__(self, numbers: Sequence[int]) -> list[Row]:
        starts = [shuffled(number, len(self), self._seed) * self._stride for number in numbers]
        ids, mask = self._read(starts, self._seq_len + 1)
        targets = np.where(mask[:, 1:], ids[:, 1:], IGNORE)
        for row in np.flatnonzero(~mask[:, -1]):  # the last window may be short, and its last token is no input
            ids[row, self.n_tokens - 1 - starts[row] :] = 0
        return list(map(Row, ids[:, :-1], targets))


def shuffled(number: int, count: int, seed: int) -> int:
    """Which of `count` items comes at place `number`, each epoch in a new order: a Feistel network permutes them."""
    epoch, index = divmod(number, count)
    bits = (count.bit_length() + 1) // 2
    rounds = _feistel_rounds(seed, epoch, bits)
    while True:
        left, right = divmod(index, 1 << bits)
        for noise in rounds:
            left, right = right, left ^ noise[right]
        index = left << bits | right
        if index < count:  # otherwise permute again, which must come back into range
            return index


@lru_cache(4096)  # each has some root of `count` entries; a packed source has 256 bands with a seed each
def _feistel_rounds(seed: int, epoch: int, bits: int) -> list[list[int]]:
    def noise(turn: int, right: int) -> int:
        hashed = hashlib.blake2b(f"{seed} {epoch} {turn} {right}".encode(), digest_size=8)
        return int.from_bytes(hashed.digest(), "little") % (1 << bits)

    return [[noise(turn, right) for right in range(1 << bits)] for turn in range(4)]


# Parallelism: autocast, compiling, activation checkpointing, DDP and FSDP. None changes what is computed. =============
class ParallelModel:
    """The model and the objective, as this machine runs them."""

    def __init__(self, model: LanguageModel, objective: Objective, config: TrainConfig) -> None:
        self.plain = self.model = model  # the caller's, and the one that is trained; they differ under `shard`
        self.objective, self.config, self.is_compiled = objective, config, False
        self.device, self.dtype = torch.device(config.device), getattr(torch, config.dtype)
        self.module: Any = _ObjectiveModule(model, objective)
        self.recomputes = config.activation_checkpointing
        self.is_wrapped = self._are_layers_wrapped = self._is_evaluating = False
        self._wrappers = ExitStack()
        self._shards: dict[Tensor, Tensor] = {}  # for each weight of the plain model, the one that is trained

    @property
    def config_in_effect(self) -> TrainConfig:
        return replace(self.config, compile=self.is_compiled, activation_checkpointing=self.recomputes)

    def prepare(self, is_compiled: bool) -> None:
        """Adds LoRA."""
        self.is_compiled = is_compiled
        if self.config.lora_rank:
            torch.manual_seed(self.config.seed)
            frozen_dtype = torch.float32 if self.device.type == "cpu" else self.dtype
            add_lora(self.model, self.config.lora_rank, self.config.lora_alpha, frozen_dtype)

    def place(self) -> None:
        """Moves the weights to the device. Under `shard` they go to a copy of the model, and the plain one has weights
        only within `gathered`. So all that evaluates, samples or saves gets a plain model, and may run on one rank.
        """
        if not self.config.shard:
            self.model.to(self.device)
            return
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        plain, mesh = self.plain, dist.init_device_mesh(self.device.type, (world_size(),))
        uncopied: dict[int, Any] = {id(w): nn.Parameter(w.data, w.requires_grad) for w in plain.parameters()}
        self.model = deepcopy(plain, uncopied | {id(buffer): buffer for buffer in plain.buffers()})
        self.module, self.model._is_sharded = _ObjectiveModule(self.model, self.objective), True
        param_dtype = self.dtype if _is_all_16_bit(self.device, self.dtype) else None
        policy = MixedPrecisionPolicy(param_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        try:
            for module in (*self.model.blocks, self.module):
                fully_shard(module, mesh=mesh, mp_policy=policy)
        except ValueError as error:
            raise UserError(f"this model cannot be sharded ({first_line(error)}): leave out --shard.") from None
        self._shards = dict(zip(plain.parameters(), self.model.parameters(), strict=True))
        for weight in self._shards:
            weight.data = torch.full((), math.nan, device=self.device).expand(weight.shape)  # takes no memory

    def gather(self, device: torch.device | None) -> None:
        """Gives the plain model its weights. Every rank must call it; one that names no device only sends its own."""
        for weight, shard in self._shards.items():
            whole = full_tensor(shard)
            if device:
                weight.data = whole.to(device)

    @contextmanager
    def gathered(self, device: torch.device | None) -> Iterator[None]:
        with ExitStack() as undo:
            for weight in self._shards:
                undo.callback(setattr, weight, "data", weight.data)
            self.gather(device)
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if self._is_evaluating:
            yield
            return
        try:
            self._is_evaluating = True
            self.plain.eval()
            with self.gathered(self.device), torch.no_grad(), self._autocast(), without_cudnn():
                yield
        finally:
            self._is_evaluating = False
            self.plain.train()

    def _autocast(self) -> AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype, cache_enabled=not self.config.shard)  # of all weights

    def forward_backward(self, batch: Batch, scale: float, *, is_last: bool) -> Loss:
        """Adds `scale` times the gradient of a micro-batch, or nothing for a filler. DDP reduces in the last only."""
        if self.dtype == torch.float16:
            self.model.criterion.grad_scale = torch.full((), scale, device=self.device)
        syncs = is_last or not isinstance(self.module, nn.parallel.DistributedDataParallel)
        is_unmasked = isinstance(self.model, Transformer) and batch.positions is None  # others make their own masks
        allows_cudnn = is_unmasked and FAST_PATH.is_on
        with nullcontext() if syncs else self.module.no_sync(), nullcontext() if allows_cudnn else without_cudnn():
            with self._autocast():
                loss = self.module(self.model.to_device(batch, self.device))
            (loss.total * (0.0 if batch.is_filler else scale)).backward()
        return loss

    def wrap(self, batch: Batch) -> None:
        """Before the first step, and with a micro-batch to try the wrappers on."""
        self.is_wrapped = True
        if not self._are_layers_wrapped:
            self.wrap_layers(batch)
        if _is_distributed() and not self.config.shard:
            ddp = partial(nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True)
            self.module = ddp(self.module, find_unused_parameters=not isinstance(self.model, Transformer))
            self._warmup_pass(batch)  # DDP regroups its buckets after one pass, which would change a resumed run's bits

    def wrap_layers(self, batch: Batch) -> None:
        """In the compiler and in activation checkpointing, in place of any earlier wrappers."""
        self.unwrap()
        if self.is_compiled:
            self._compile(batch)
        if not self.is_compiled:  # also if it has just failed
            self._recompute_blocks()
        self._are_layers_wrapped = True

    def _warmup_pass(self, batch: Batch) -> None:
        self.forward_backward(batch, 1.0, is_last=True)
        self.model.zero_grad()

    def unwrap(self) -> None:
        self._wrappers.close()
        self.model.zero_grad()

    def _compile(self, batch: Batch) -> None:
        """A layer at a time: that takes the wait of one layer, and lets the all-reduce overlap the backward pass."""
        try:
            torch.compiler.reset()
            layers = [self.model.module] if isinstance(self.model, _UserModel) else self.model.blocks
            self._wrap(layers, partial(torch.compile, options=self._inductor_options(batch)))
            self._wrap([self.model.criterion], _compiled_for_any_count)
            self._recompute_blocks()
            self._warmup_pass(batch)  # a missing compiler shows only in the first forward or backward pass
            self._wrappers.enter_context(torch._dynamo.config.patch(suppress_errors=True))  # for shapes yet to come
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, UserError):
                raise
            warn(f"torch.compile failed, so training runs without it: {first_line(error)}")
            self.is_compiled = False
            self.unwrap()

    def _inductor_options(self, batch: Batch) -> dict[str, Any] | None:
        """With these, the backward pass of each of our norms is one kernel. `python -m bench.roofline` shows it."""
        if self.device.type != "cuda" or not isinstance(self.model, Transformer):
            return None
        itemsize = 2 if _is_all_16_bit(self.device, self.dtype) else 4
        stream_bytes = batch.inputs.numel() * self.model.config.n_embd * itemsize
        options = {
            # By default RoPE's gradient is stored in float32, and read again by the norm before it.
            "realize_reads_threshold": 16,
            # By default the gradients of two norms' weights share a kernel, as both read the residual stream. That
            # keeps each out of its own norm's kernel, which reads far more of the same.
            "score_fusion_memory_threshold": stream_bytes * 3 // 2,
        }
        return {name: value for name, value in options.items() if name in torch._inductor.list_options()}

    def _recompute_blocks(self) -> None:
        if self.recomputes:
            self._wrap(self.model.blocks, lambda forward: partial(recompute, forward, use_reentrant=False))

    def _wrap(self, modules: Sequence[Any], wrap: Callable[[Any], Any]) -> None:
        """Wraps each module's forward in place, so weights keep their names. Evaluation and sampling go around it."""

        def forward(module: nn.Module, plain: Any, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
            return (wrapped if module.training else plain)(*args, **kwargs)

        for module in modules:
            self._wrappers.callback(setattr, module, "forward", module.forward)
            module.forward = partial(forward, module, module.forward, wrap(module.forward))


class _ObjectiveModule(nn.Module):
    """Makes the objective a forward pass, which is where DDP and FSDP expect every weight to be used."""

    def __init__(self, model: LanguageModel, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, partial(objective, model)  # a module as objective is no part of this one

    def forward(self, batch: Batch) -> Loss:
        if not isinstance(loss := self.objective(batch), Loss):
            raise UserError(f"the objective gave a {type(loss).__name__}: return core.Loss(total, count).")
        return loss


def _compiled_for_any_count(criterion: Any) -> Any:
    """Each batch has its own number of targets. Told so at once, the compiler does not start again when it changes."""
    compiled = torch.compile(criterion)

    def call(logits: Tensor, targets: Tensor, with_grad: bool) -> Any:
        if len(targets) == 1:  # which the compiler treats as a case of its own
            return criterion(logits, targets, with_grad)
        targets = targets.clone()  # of a slice, it would watch the whole tensor's size too
        for tensor in (logits, targets):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(logits, targets, with_grad)

    return call


def compiling_pays(model: LanguageModel, plan: Plan, state: TrainState, device: Device) -> bool:
    """The compiler takes about a minute and saves about a quarter of the time, so five must be left to run."""
    if device.type == "mps" or (device.type == "cuda" and _capability(device) < (7, 0)):
        return False
    flops = (plan.steps - state.step) * plan.global_tokens * model.flops_per_token(plan.seq_len)
    by_work = flops / expected_flops(device, model.describe().get("n_embd", 1024))
    return min(by_work, plan.limit_s - state.elapsed_s) > 300


# Preflight: before step 1 on a GPU, a trial of the largest micro-batch, and a check of the fast path ==================
_OUT_OF_MEMORY = "out of memory"
# The paths may differ by this share, and by three times what rounding does. That is 1% in a new model's gradient, but
# can pass 10% in a trained one's, so it is measured.
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 0.01, 0.1


class Preflight:
    """Changes no weight. Until the ranks compare their outcomes, none needs another, except under `shard`."""

    def __init__(
        self, parallel: ParallelModel, optimizer: MuonAdamW | TorchOptimizer, rows: Rows, workload: Workload,
        allocated: float,  # of the bytes that the workload holds
    ) -> None:  # fmt: skip
        self.parallel, self.config, self.workload = parallel, parallel.config, workload
        self.yet_to_allocate = optimizer.n_bytes + workload.held_bytes - allocated
        self.update_bytes = self._estimate().muon_bytes() if isinstance(optimizer, MuonAdamW) else 0
        self.examples = read_rows(rows, range(16))

    def run(self, plan: Plan) -> Plan:
        """Returns the plan that fits, and leaves the layers wrapped for it."""
        parallel, options = self.parallel, self._options(plan)
        say(f"trial     of batch_size {plan.batch_size}" + (", after compiling" if parallel.is_compiled else ""))
        while True:
            plan, parallel.recomputes = options[0]
            free = min(all_gather_object(bytes_free(parallel.device)))  # on the fullest card
            problems = set(all_gather_object(self._problem_with(plan, free, is_last=len(options) == 1))) - {""}
            if not problems:
                torch.cuda.empty_cache()  # The trial's blocks are of other sizes than the optimizer's state.
                return plan
            gc.collect()  # The failed pass may still hold its tensors.
            if _OUT_OF_MEMORY not in problems:
                warn(f"the fast path failed its check on this card, so the run takes the plain one: {min(problems)}.")
                FAST_PATH.is_on = parallel.is_compiled = False
                continue
            del options[0]
            if not options:
                raise self._refusal(plan, free)
            smaller, recomputes = options[0]
            following = f"{smaller.batch_size} and activation checkpointing" if recomputes else smaller.batch_size
            say(f"          {plan.batch_size} does not fit in the {free / 2**30:.1f} GiB at hand: trying {following}")

    def _options(self, plan: Plan) -> list[tuple[Plan, bool]]:
        """Plans of the same step, each with whether to recompute activations, the fastest first."""
        if self.config.batch_size:
            return [(plan, self.config.activation_checkpointing)]
        plans = [plan]
        while plans[-1].batch_size > plan.rows_per_group:
            plans.append(plans[-1].halved(world_size()))
        return [(plan, recomputes) for recomputes in sorted({self.parallel.recomputes, True}) for plan in plans]

    def _refusal(self, plan: Plan, free: float) -> UserError:
        estimate, total = self._estimate(), gpu_bytes(self.parallel.device)
        surely_less = 0.9 * estimate.peak(plan)  # The estimate may have said that this would fit.
        message = f"out of memory in a trial of batch_size {plan.batch_size}, with {free / 2**30:.1f} GiB at hand."
        message += f" Give {estimate.remedy(plan, most_bytes=min(free, surely_less))}."
        if estimate.available < total:
            message += " Or raise --max_vram_gib."
        elif free < 0.9 * total:
            message += f" Other processes hold {(total - free) / 2**30:.1f} GiB: ending them would also help."
        return UserError(message)

    def _estimate(self) -> Estimate:
        return Estimate(self.parallel.plain, self.parallel.config_in_effect, self.parallel.device, self.workload)

    def _problem_with(self, plan: Plan, free: float, is_last: bool) -> str:
        """Empty if there is none."""
        # A trial that is likely to fail is not worth compiling for. Under `shard`, a failure would hang the others.
        trusts_estimate = not is_last and (self.config.shard or plan.batch_size > plan.rows_per_group)
        if trusts_estimate and self._estimate().peak(plan) > free:
            return _OUT_OF_MEMORY
        own_objective = self.parallel.module.objective
        if self.workload.trial_objective:
            self.parallel.module.objective = partial(self.workload.trial_objective, self.parallel.model)
        try:
            rows = _full_rows(self.examples, plan)
            self._try_memory(plan, rows, is_last)
            return self._check_fast_path(rows) if FAST_PATH.is_on else ""
        except Exception as error:
            if is_out_of_memory(error) and not self.config.shard:
                return _OUT_OF_MEMORY
            if is_out_of_memory(error) or isinstance(error, UserError) or not FAST_PATH.is_on:
                raise
            return first_line(error)
        finally:
            self.parallel.module.objective = own_objective
            self.parallel.model.zero_grad()

    def _try_memory(self, plan: Plan, rows: Sequence[Row], is_last: bool) -> None:
        """A pass, room for the update, and an evaluation, beside all that a later step will hold."""
        parallel, model, rng = self.parallel, self.parallel.model, np.random.default_rng(0)
        # In the worst case no two documents begin alike, so each row is shuffled.
        batch = Batch.of([Row(rng.permutation(row.inputs), row.inputs, row.positions) for row in rows])
        parallel.wrap_layers(batch)
        if self.config.shard:
            return

        def ballast(n_bytes: float) -> Tensor:
            return torch.empty(int(n_bytes), dtype=torch.uint8, device=parallel.device)

        trained = _trained_weights(model).values()
        buckets = sum(weight.nbytes for weight in trained) if _is_distributed() else 0
        fragments = 0 if is_last else 0.03 * bytes_free(parallel.device)
        _held = ballast(self.yet_to_allocate + buckets + fragments)
        if plan.grad_accum_steps > 1:
            for weight in trained:
                weight.grad = torch.zeros_like(weight)
        parallel.forward_backward(batch, 1.0, is_last=True)
        ballast(self.update_bytes)
        model.zero_grad()
        with parallel.evaluating():
            model.loss(model.to_device(batch, parallel.device))

    def _check_fast_path(self, rows: Sequence[Row]) -> str:
        model, device = self.parallel.model, self.parallel.device
        with zeros_randomised(model, std=0.02), torch.enable_grad(), ExitStack() as undo:
            for module, name, rate in disable_dropout(model):
                undo.callback(setattr, module, name, rate)
            random_state = torch.cuda.get_rng_state(device)
            fast = self._loss_and_gradients([rows])
            if not torch.equal(random_state, torch.cuda.get_rng_state(device)):
                return _unchecked("this model draws random numbers")
            try:
                plain, rounded_otherwise = self._twice_by_the_plain_path(rows)
            except torch.OutOfMemoryError:  # A long row's dense mask is large.
                if self.config.shard:
                    raise
                return _unchecked("the plain one needs more memory than there is")
        if not all(values.isfinite().all() for values in plain.values()):
            return _unchecked("the plain one's gradient is not finite")
        return _disagreement(_relative_errors(fast, plain), _relative_errors(rounded_otherwise, plain))

    def _twice_by_the_plain_path(self, rows: Sequence[Row]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The second time with other rounding."""
        parallel, size = self.parallel, math.ceil(len(rows) / 4)
        quarters = [rows[start : start + size] for start in range(0, len(rows), size)]  # It keeps more of each row.
        with ExitStack() as undo:
            if parallel.is_compiled:
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.callback(setattr, FAST_PATH, "is_on", True)
            FAST_PATH.is_on = False
            first = self._loss_and_gradients(quarters)
            for table in (module for module in parallel.model.modules() if isinstance(module, nn.Embedding)):
                undo.enter_context(table.register_forward_hook(partial(_round_otherwise, parallel.dtype)))
            return first, self._loss_and_gradients(quarters)

    def _loss_and_gradients(self, micro_batches: Sequence[Sequence[Row]]) -> dict[str, Tensor]:
        """The mean "loss", and for each kind of weight a projection of its gradients, which takes little memory."""
        model, batches = self.parallel.model, list(map(Batch.of, micro_batches))
        n_targets = max(1, sum(len(batch.target_index) for batch in batches))
        model.zero_grad()
        scale = 2**10 / n_targets  # This suits float16.
        losses = [self.parallel.forward_backward(batch, scale, is_last=True).total.detach() for batch in batches]
        by_kind = defaultdict(list, loss=[torch.stack(losses).sum(0, keepdim=True) / n_targets])
        for name, weight in model.named_parameters():
            if weight.grad is not None and not name.endswith("bias"):  # That of the keys has no gradient but rounding.
                grad = to_local(weight.grad)
                if grad.ndim > 1:
                    grad = grad @ _noise(8 * grad.size(-1), grad).view(-1, 8)
                by_kind[re.sub(r"\.\d+\.", ".*.", name)].append(grad.flatten())
        return {kind: torch.cat(values) for kind, values in by_kind.items()}


def _unchecked(reason: str) -> str:
    warn(f"the fast path goes unchecked, as {reason}.")
    return ""


def _full_rows(examples: Sequence[Row], plan: Plan) -> list[Row]:
    """A micro-batch of their documents, with no padding. Each token is the target of the one before."""
    documents = []
    for row in examples:
        starts = np.zeros(0, int) if row.positions is None else np.flatnonzero(row.positions == 0)
        documents += [ids for ids in np.split(np.asarray(row.inputs, np.int64), starts) if len(ids) > 1]
    supply = cycle(documents or [np.asarray(examples[0].inputs, np.int64)])
    is_packed = any(row.positions is not None for row in examples)
    rows = []
    for _ in range(plan.batch_size):
        chosen = [next(supply)]
        while sum(map(len, chosen)) < plan.seq_len:
            chosen.append(next(supply))
        ids = np.concatenate(chosen)[: plan.seq_len]
        positions = np.concatenate([np.arange(len(document)) for document in chosen])[: plan.seq_len]
        rows.append(Row(ids, np.roll(ids, -1), positions if is_packed else None))
    return rows


def _noise(size: int, like: Tensor) -> Tensor:
    """The same numbers between -1 and 1 in every call."""
    return torch.arange(size, device=like.device).double().square().sin().to(like.dtype)


def _round_otherwise(dtype: torch.dtype, _table: nn.Module, _inputs: Any, embeddings: Tensor) -> Tensor:
    """Moves them by one rounding, after which all that follows rounds otherwise too, as in another kernel."""
    return embeddings * (1 + torch.finfo(dtype).eps * _noise(embeddings.size(-1), embeddings))


def _relative_errors(got: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    norms = {kind: values.norm().item() for kind, values in expected.items()}
    least = 1e-3 * max((norm for kind, norm in norms.items() if kind != "loss"), default=0)  # Less is mostly rounding.
    errors = {}
    for kind, values in expected.items():
        difference = (got.get(kind, 0) - values).norm().nan_to_num(math.inf, math.inf).item()
        errors[kind] = difference / max(norms[kind], 1.0 if kind == "loss" else least, 1e-30)
    return errors


def _disagreement(errors: Mapping[str, float], by_rounding: Mapping[str, float]) -> str:
    """The worst of the errors that rounding does not explain, in words. Empty if there is none."""
    if errors["loss"] > _LOSS_TOLERANCE + 3 * by_rounding["loss"]:
        return f"its loss is off by {errors['loss']:.1%}"
    excess = {kind: error - _GRADIENT_TOLERANCE - 3 * by_rounding[kind] for kind, error in errors.items()}
    worst = max(excess, key=excess.__getitem__)
    return f"its gradient of {worst} is off by {errors[worst]:.0%}" if excess[worst] > 0 else ""


def disable_dropout(model: nn.Module) -> list[tuple[nn.Module, str, float]]:
    """Sets every rate that it can find to 0, and returns what they were."""
    rates = []
    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = "drop" in name or (name == "p" and isinstance(module, nn.Dropout))
            if is_rate and isinstance(value, float) and value:
                rates.append((module, name, value))
    for module, name, _ in rates:
        setattr(module, name, 0.0)
    return rates


# Checkpoints: when a run saves, and what ==============================================================================
class Checkpointer:
    """Saves a run and resumes it. Every rank calls it; rank 0 alone reads and writes."""

    def __init__(
        self, folder: RunFolder, parallel: ParallelModel, tokenizer: Tokenizer | None, metrics: MetricsLogger,
        kept: dict[str, Any], in_background: bool,
    ) -> None:  # fmt: skip
        self.folder, self.parallel, self.tokenizer, self.metrics = folder, parallel, tokenizer, metrics
        self.config, self.model, self.timer, self.state = folder.config, parallel.plain, metrics.timer, metrics.state
        self.kept, self.in_background = kept, in_background  # `kept` are plain values for last.pt
        self.validation_sets: set[str] = set()
        self.unsaved: TrainState | None = None  # for an emergency save: set if there is progress and the weights fit it
        self.lock = threading.RLock()  # held while the weights change or last.pt is written
        self.host = torch.device("cpu") if rank() == 0 else None  # where whole weights are gathered to be written
        self.writer, self._save_s, self._is_time = _Writer(), 0.0, False
        self._fingerprint = self.model.fingerprint()

    def open(self) -> dict[str, Any]:
        """Takes the folder. If the run has been saved, restores its state and log, and gives rank 0 the checkpoint."""
        restarts = sum(int(os.environ.get(f"{launcher}_RESTART_COUNT", 0)) for launcher in ("TORCHELASTIC", "SLURM"))
        is_restart = any(all_gather_object(restarts))
        mmap = self.parallel.device.type != "cpu"  # a CPU's optimizer adopts the tensors, which would pin the file
        saved = _on_rank_0(partial(self.folder.open, mmap, is_restart)) or {}
        _warn_if_edited(saved, self._fingerprint)
        progress = _from_rank_0({k: v for k, v in saved.get("resume", {}).items() if k not in ("optimizer", "lora")})
        if progress:
            if progress["dtype"] != self.config.dtype:
                del progress["state"]["loss_scale"]
            self.metrics.rows, self.metrics.tracker_id = loads(progress["log"]), progress.get("tracker_id", "")
            self.state.lr = (self.metrics.history("lr") or [0.0])[-1]  # these two are missing before format 3
            self.state.has_ended = self.metrics.history("val_loss", since=progress["state"]["step"]) != []
            vars(self.state).update(progress["state"])
            self.model._is_primed = progress.get("primed", False)
            self.kept["optimizer_config"] = progress.get("optimizer_config")
        return saved

    def load_weights(self, saved: Mapping[str, Any]) -> None:
        """Under LoRA the base comes from `base` again, since the checkpoint's own weights are merged or absent."""
        if self.model._frozen:
            stored = saved and (saved["lora"]["weights"] if "lora" in saved else saved["resume"]["lora"])
            for name, weight in _trained_weights(self.model).items():
                weight.data.copy_(_broadcast(stored[name] if stored else weight, self.parallel.device))
            return
        if saved:
            load_weights(self.model.network, saved["model"])
        if _is_distributed():
            for weight in self.model.network.state_dict().values():
                weight.copy_(_broadcast(weight, self.parallel.device))

    def start(self, optimizer: MuonAdamW | TorchOptimizer, saved: Mapping[str, Any], schedule: Schedule) -> None:
        """Restores the optimizer, checks that the disk has room, and only then changes the folder."""
        self.optimizer, whole_bytes = optimizer, 4 * count_parameters(self.model)
        weight_bytes = optimizer.n_bytes // 2 if self.model.lora_base else whole_bytes  # of a periodic save
        if self.state.step:
            optimizer.load_state_dict(saved["resume"]["optimizer"] if saved else {}, self.parallel.device)
        copies = 3 * weight_bytes + optimizer.n_bytes  # best.pt, a snapshot and last.pt may wait in the host's memory
        self.in_background &= copies < bytes_available(torch.device("cpu")) / 4
        if schedule.end_reason() is None:
            sizes = (whole_bytes, weight_bytes, optimizer.n_bytes)
            _on_rank_0(partial(self.folder.check_room, *sizes, schedule.plan.steps))
        _on_rank_0(self.folder.prepare)
        self.metrics.flush()
        self.folder.best_loss, self._saved_at = _from_rank_0(self.folder.best_loss), self.timer.clock()

    def control_flags(self) -> dict[str, float]:
        interval = min(max(120, 50 * self._save_s), 1800)  # so that saving takes about 2% of a run
        return {"is_time_to_save": rank() == 0 and self.timer.clock() - self._saved_at > interval}

    def update_state(self, stats: Mapping[str, float]) -> None:
        self._is_time = bool(stats["is_time_to_save"])

    @property
    def is_due(self) -> bool:
        every = self.config.save_every
        is_scheduled = self._is_time if every is None else every > 0 and self.state.step % every == 0
        return is_scheduled and not self.state.bad_steps

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Holds off saves while the weights and the state change."""
        with self.lock:
            self.unsaved = None
            yield
            self.unsaved = replace(self.state, is_midway=True)

    def save(
        self, path: Path, keep_old_as: Path | None = None, *, wait: bool = True, whole: bool = False, **extras: Any
    ) -> None:
        """A model with a `lora_base` stores only its adapters, unless the file must be `whole`."""
        with self.parallel.gathered(self.host):
            if rank() > 0:
                return
            weights = host_weights(self.model) if whole or not self.model.lora_base else {}
            if not all(weight.isfinite().all() for weight in self.model.parameters()):
                raise UserError(f"the weights are no longer finite, so {path} is left as it was: try a lower --lr.")
        if self.model._frozen:
            adapters = {name: weight.detach() for name, weight in _trained_weights(self.model).items()}
            extras["lora"] = {"weights": adapters, **(self.model.lora_base or {})}
        is_new_kind = "resume" in extras or not weights or self.model.describe().get("yarn")
        saved = {
            FORMAT_KEY: _FORMAT_VERSION if is_new_kind else 1,  # an older release may read what it cannot misread
            "architecture": self.model.architecture,
            "config": self.model.describe(),
            "fingerprint": self._fingerprint,
            "model": weights,
            "step": self.state.step,
            "tokenizer": self.tokenizer and asdict(self.tokenizer),
            "optimizer": self.optimizer.name if isinstance(self.optimizer, MuonAdamW) else None,
            "run": self.folder.identity,
        } | extras
        wait = wait or not self.in_background
        if not wait:  # the next step changes the tensors. The cache keeps tied weights one.
            on_host = partial(Tensor.to, device="cpu", copy=self.parallel.device.type == "cpu")
            saved = tree_map_only(Tensor, lru_cache(None)(on_host), saved)

        def write() -> None:
            with write_atomically(path, keep_old_as=keep_old_as) as file:
                _save_for_any_machine(saved, file)

        self.writer.write(self.state.step, write, wait=wait)

    def save_snapshot_if_due(self) -> None:
        if self.writer.latest.done():
            self.wait()  # a write that failed stops the run at once
        if self.config.keep_every and self.state.step % self.config.keep_every == 0:
            extras: Any = {"resume": self._resume_state(self.state)} if self.config.keep_optimizer else {}
            self.save(self.folder.path / f"step_{self.state.step}.pt", wait=False, **extras)

    def note_validation_sets(self) -> None:
        validated_on = digest(*sorted(self.validation_sets), self.config.best_on)
        if self.state.validated_on not in ("", validated_on):
            warn("the validation data, --eval_tokens, --best_on or its task changed: best.pt is chosen afresh.")
            self.state.best_loss = self.folder.best_loss = math.inf
            self.state.validated_since = self.state.step
        self.state.validated_on = validated_on

    def save_if_best(self, deciding_loss: float, val_loss: float) -> None:
        if deciding_loss < self.folder.best_loss:
            self.save(self.folder.path / "best.pt", wait=False, val_loss=val_loss, deciding_loss=deciding_loss)
            self.folder.best_loss = deciding_loss

    def save_last(self, state: TrainState | None = None, *, wait: bool = True) -> None:
        """Until the run is finished, the save before this one stays, as previous.pt, in case last.pt is damaged."""
        with self.lock:
            resume = self._resume_state(state or self.state)
            self.save(self.folder.path / "last.pt", self.folder.path / "previous.pt", wait=wait, resume=resume)
            self.unsaved, self._saved_at = None, self.timer.clock()
            self._save_s = self._saved_at - self.timer.step_ended_at

    def _resume_state(self, state: TrainState) -> dict[str, Any]:
        optimizer = self.optimizer.state_dict()
        if self.config.shard:  # the other ranks send their shards, and keep nothing
            optimizer = tree_map_only(Tensor, lambda tensor: full_tensor(tensor).to(self.host or "meta"), optimizer)
        return self.kept | {
            "state": asdict(state),
            "optimizer": optimizer,
            "primed": self.model._is_primed,
            "dtype": self.config.dtype,
            "log": dumps(self.metrics.rows),
            "tracker_id": self.metrics.tracker_id,
        }

    def emergency_save(self) -> None:
        """Saves the last whole step, though the next one, or an evaluation, is under way."""
        with self.lock:
            self.wait()
            if self.unsaved and not self.unsaved.bad_steps:
                self.save_last(self.unsaved)

    def wait(self) -> None:
        """Until the disk has all that was written in the background. Raises the error of a write that failed."""
        self.writer.latest.result()

    def drain(self) -> None:
        """Likewise, but forgets a write that failed: the steps since then are still worth saving."""
        self.writer.shutdown()
        self.writer = _Writer()

    def finish(self, is_finished: bool) -> None:
        if self.unsaved:  # the recipe broke out of its loop
            self.metrics.flush()
            self.save_last()
        self.wait()
        if is_finished and rank() == 0:
            discard(self.folder.path / "previous.pt")

    def close(self) -> None:
        self.writer.shutdown()
        self.folder.close()


class _Writer(ThreadPoolExecutor):
    """Writes files in turn, and none after one has failed: a run that resumed from a later last.pt would lack it."""

    def __init__(self) -> None:
        super().__init__(max_workers=1)
        self._step, self.latest = 0, self.submit(lambda: None)

    def write(self, step: int, write: Callable[[], object], *, wait: bool) -> None:
        def in_turn(before: Future[None] = self.latest) -> None:
            before.result()  # raises its error
            write()

        if wait or step != self._step:  # or a slow disk would fill the host with copies
            self.latest.result()
        if wait:
            write()
        else:
            self._step, self.latest = step, self.submit(in_turn)


# Resuming: which save a run goes on from, and what it may replace =====================================================
KAGGLE_INPUT = Path("/kaggle/input")
# What `overwrite` gives up, and what a killed run leaves half written
_RUN_FILES = re.compile(r"(best|last|previous|step_\d+|model_round_\d+)\.pt|step-\d{6}|latest")
_TENSORBOARD_FILES = "tensorboard/events.*.stockpot"
_LITTER = re.compile(rf"\.?({_RUN_FILES.pattern}|settings\.json)\.tmp|\.step-\d{{6}}\.old")
_IF_READ_OTHERWISE = (
    "\nIf the files and flags are the same, an older stockpot misread them (docs/data.md, Upgrading). "
    "To go on from its weights, give --base={} and another --out."
)
_UNLESS_STATED = {"lora_rank": 0, "yarn": None, "objective": "cross_entropy", "rows_per_group": 1}  # in an identity


def _identify_run(run: Run, config: TrainConfig, objective: Objective, has_own_optimizer: bool) -> dict[str, Any]:
    """What must stay the same for a run to go on. Files are known by their content, so they may move."""
    model, tokenizer, rows = run.model, run.tokenizer, run.rows
    shape = {field.name: model.describe().get(field.name) for field in fields(ModelConfig)}
    first_values = (weight.detach().flatten()[:256].float().cpu().numpy().tobytes() for weight in model.parameters())
    seam = {"objective": getattr(objective, "__name__", "unnamed"), "rows_per_group": config.rows_per_group}
    return shape | {
        "seq_len": config.seq_len,
        "seed": config.seed,
        "optimizer": "the recipe's own" if has_own_optimizer else config.optimizer,
        "model": model.code_digest if isinstance(model, _UserModel) else model.architecture,
        "base": digest(*first_values) if config.base else None,
        "tokenizer": tokenizer and tokenizer.vocabulary_digest,
        "stride": config.stride,
        "lora_rank": config.lora_rank or 0,
        "lora_alpha": config.lora_alpha if config.lora_rank else None,
        "data": rows.fingerprint,
        "data files": getattr(rows, "origin", ""),
        **{name: value for name, value in seam.items() if value != _UNLESS_STATED[name]},
    }


def _run_differences(was: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Any other key that an older checkpoint lacks is taken as equal."""
    was, now = {**_UNLESS_STATED, **was}, {**_UNLESS_STATED, **now}
    opaque = ("model", "base", "tokenizer", "data", "data files")
    changed = [name for name, value in now.items() if was.get(name, value) != value]
    return ", ".join(name if name in opaque else f"{name} (was {was[name]}, now {now[name]})" for name in changed)


class RunFolder:
    """Decides where a run goes on from, and keeps it from harming what `out` already holds. Only rank 0 looks there."""

    def __init__(self, config: TrainConfig, identity: dict[str, Any], snapshots: float = 0) -> None:
        self.config, self.identity, self.path, self._snapshots = config, identity, Path(config.out), snapshots
        self._mark: dict[str, str] = {}  # of the job that overwrote the folder, for settings.json
        self.resumed_from: Path | None = None
        self.earlier_settings: dict[str, Any] = {}  # of that save
        self.best_loss = math.inf  # of best.pt, which may be newer than last.pt
        self._lock: IO[bytes] | None = None

    def open(self, mmap: bool, is_restart: bool) -> dict[str, Any]:
        """Takes the folder for this run. Returns the checkpoint to resume from, which is empty for a new run."""
        if (self.path / ".lock").exists():
            self._take_lock()
        self._overwrite_once(is_restart)
        saved = self._find_resume(mmap)
        if self.resumed_from:
            with suppress(OSError, ValueError):  # format 1 kept them only in the file
                beside = self.resumed_from.with_name("settings.json")
                self.earlier_settings = loads(saved["resume"].get("settings") or beside.read_bytes())
            cooldown, last_step = self.config.cooldown_steps, self.config.max_steps
            if cooldown and saved["step"] + cooldown != last_step and not self.earlier_settings.get("cooldown_steps"):
                raise UserError(f"{self.resumed_from} has just been saved again: retry, or branch from a snapshot.")
        self._check()
        self._take_lock()  # not sooner: a run that is refused leaves nothing behind
        return saved

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    def _take_lock(self) -> None:
        """The kernel's lock, which dies with its holder. filelock may fall back to a file, which would outlive it."""
        if self._lock:
            return
        with _writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / ".lock").open("ab")
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(self._lock.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(f"another run is using --out={self.path}: stop it, or give another --out.") from None
        except OSError:
            warn(f"the disk of {self.path} has no locks: take care that no other run uses this folder.")

    def _overwrite_once(self, is_restart: bool) -> None:
        """torchrun and SLURM restart the same command line, which must not give up what it has itself trained."""
        launch = os.environ.get("SLURM_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID")
        if self.config.overwrite and launch:
            self._mark = {"overwritten_by": f"job {os.getppid() if launch == 'none' else launch}"}
            with suppress(OSError, ValueError):
                earlier = loads((self.path / "settings.json").read_bytes()).get("overwritten_by")
                if is_restart and earlier == self._mark["overwritten_by"]:
                    self.config = replace(self.config, overwrite=False)

    def write_settings(self, settings: Mapping[str, Any], device: torch.device) -> None:
        libraries = filter(None, map(sys.modules.get, ("torch", "numpy", "tokenizers", "transformers")))
        versions = {"python": sys.version.split()[0]} | {lib.__name__: lib.__version__ for lib in libraries}
        machine = {"device_name": device_name(device), "world_size": world_size(), "versions": versions}
        chosen = {name: settings[name] for name in settings.get("left_open", ())}  # tells a later edit from a default
        with write_atomically(self.path / "settings.json") as file:
            file.write(dumps({**settings, **self._mark, **machine, "left_open": chosen}, indent=2).encode())

    def _foreign(self, path: Path) -> UserError:
        remedy = f"to go on from it, give --base={path} and another --out"
        return UserError(f"{path} is another program's, and stays: {remedy}.")

    def _read_own(self, path: Path, mmap: bool = True) -> dict[str, Any]:
        try:
            saved = read_checkpoint(path, mmap=mmap)
        except _ForeignFile:
            raise self._foreign(path) from None
        if differences := _run_differences(saved["run"], self.identity):
            ways_out = "give another --out, or --overwrite" if self._holds(path) else "leave out --resume_from"
            also = _IF_READ_OTHERWISE.format(path) if "data" in differences else ""
            raise UserError(f"{path} belongs to a run that differs in {differences}: {ways_out} to start afresh.{also}")
        return saved

    def _find_resume(self, mmap: bool) -> dict[str, Any]:
        """The latest sound save in `out`, else in `resume_from`, else the furthest of this run's on Kaggle."""
        candidates = named_saves(self.config) or self._on_kaggle()
        for path in candidates:
            with suppress(_DamagedFile):
                saved, self.resumed_from = self._read_own(path, mmap), path
                if "resume" not in saved:
                    remedy = "give it as --base, or resume from a last.pt or a snapshot made with --keep_optimizer"
                    raise UserError(f"{path} holds only weights: {remedy}.")
                if path.name == "previous.pt" and path != Path(self.config.resume_from):
                    warn(f"{path.with_name('last.pt')} is damaged or gone: going back to step {saved['step']}.")
                return saved
        if candidates:
            remedy = "restore it, or start a new run from the best.pt beside it, with --base and another --out"
            raise UserError(f"{candidates[0]} is damaged, and there is no older save: {remedy}.")
        return {}

    def _on_kaggle(self) -> list[Path]:
        steps = {}
        for path in kaggle_saves(self.config):
            try:
                steps[path] = self._read_own(path)["step"]
            except UserError as error:
                warn(f"not resuming from there: {str(error).rpartition(':')[0]}.")
        return sorted(steps, key=steps.__getitem__, reverse=True)

    def _check(self) -> None:
        """Refuses, before anything is written, a folder in which this run would replace another's work."""
        base = Path(self.config.base).resolve()
        if self.config.base and (base == self.path.resolve() or (self._holds(base) and _RUN_FILES.match(base.name))):
            raise UserError(f"--base lies in --out={self.path}, where it could be replaced: give another --out.")
        if _displaces_demo(self.config):
            return
        if not self._holds(self.resumed_from):
            for path in sorted([*self.path.glob("*.pt"), *self.path.glob("step-*/")]):
                if _is_foreign(path):
                    raise self._foreign(path)
                if path.is_file() and not self.config.overwrite:
                    self._read_own(path)
            if self.config.overwrite:
                return
        self.best_loss = self._loss_of(self.path / "best.pt")
        if self.best_loss < math.inf and self.resumed_from is None:
            warn(f"{self.path} has no last.pt, so training starts again; best.pt stays until it is beaten.")

    def _loss_of(self, best: Path) -> float:
        try:
            saved = self._read_own(best) if best.is_file() else {"val_loss": math.inf}
            return saved.get("deciding_loss", saved["val_loss"])
        except _DamagedFile:
            warn(f"{best} is damaged: the next evaluation writes a new one.")
            return math.inf

    def check_room(self, whole_bytes: int, weight_bytes: int, optimizer_bytes: int, steps: float) -> None:
        """For two of last.pt and of best.pt, as the old stays until the new is whole. The run's files count as room."""
        n_kept = steps // self.config.keep_every if self.config.keep_every and steps < math.inf else 0
        essential = whole_bytes + 3 * weight_bytes + 2 * optimizer_bytes
        snapshot_bytes = weight_bytes + optimizer_bytes if self.config.keep_optimizer else weight_bytes
        snapshots = n_kept * snapshot_bytes + self._snapshots * whole_bytes
        tops = [path for path in self.path.iterdir() if _RUN_FILES.fullmatch(path.name) or _LITTER.fullmatch(path.name)]
        files = [file for top in tops if not top.is_symlink() for file in (top, *top.glob("*")) if file.is_file()]
        disk = shutil.disk_usage(self.path)
        room = disk.free if disk.total else math.inf  # some network disks do not tell
        renewed = sum(file.stat().st_size for file in files if file.stem.startswith(("best", "last", "previous")))
        owned = sum(file.stat().st_size for file in files)
        if (missing := essential - room - (owned if self.config.overwrite else renewed)) > 0:
            lack = f"{missing / 2**20:,.0f} MiB for the checkpoints, which take up to {essential / 2**20:,.0f}"
            raise UserError(f"the disk of {self.path} lacks {lack}: make room, or give another --out.")
        if (missing := essential + snapshots - room - owned) > 0:
            warn(f"the disk of {self.path} lacks {missing / 2**20:,.0f} MiB for snapshots: make room, or keep fewer.")

    def prepare(self) -> None:
        """Clears litter and what `overwrite` gives up, and takes over the files of a run that is kept elsewhere."""
        last, source = self.path / "last.pt", self.resumed_from
        if _displaces_demo(self.config):
            self._move_demo_aside()
        gives_up = self.config.overwrite and not self._holds(source)
        for path in sorted(self.path.iterdir()):
            is_ours = _RUN_FILES.fullmatch(path.name) and gives_up and (path.is_symlink() or not _is_foreign(path))
            if is_ours or _LITTER.fullmatch(path.name):
                discard(path)
        if gives_up:
            for path in self.path.glob(_TENSORBOARD_FILES):
                discard(path)
        if source and not self._holds(source):
            is_snapshot = source.name.startswith("step_")  # the best.pt beside it may be of a later step
            if not is_snapshot and (loss := self._loss_of(source.with_name("best.pt"))) < self.best_loss:
                self._copy_in(source.with_name("best.pt"), "best.pt")
                self.best_loss = loss
            self._copy_in(source, last.name)
        elif source and source.name == "previous.pt":
            source.replace(last)  # or the next save would keep the damaged file, and drop this one

    def _move_demo_aside(self) -> None:
        """settings.json goes last, so a move that is cut short leaves a folder that is still known as a demo's."""
        aside, number = self.path / "demo", 1
        while aside.exists():
            number += 1
            aside = self.path / f"demo-{number}"
        files = [path for path in self.path.iterdir() if _RUN_OUTPUT.fullmatch(path.name)]
        with _writing(aside):
            aside.mkdir()
            for path in sorted(files, key=lambda path: path.name == "settings.json"):
                path.rename(aside / path.name)
        say(f"demo      the one that was in {self.path} is now in {aside}")

    def _holds(self, path: Path | None) -> bool:
        return path is not None and path.resolve().parent == self.path.resolve()

    def _copy_in(self, source: Path, name: str) -> None:
        with source.open("rb") as old, write_atomically(self.path / name) as new:
            shutil.copyfileobj(old, new)


def saves_in(folder: Path) -> list[Path]:
    return [path for path in (folder / "last.pt", folder / "previous.pt") if path.is_file()]


def named_saves(config: TrainConfig | Settings) -> list[Path]:
    """Those in `out`, or else in `resume_from`, the latest first."""
    named = Path(config.resume_from)
    given = (saves_in(named) if named.is_dir() else [named]) if config.resume_from else []
    if config.resume_from and not any(path.is_file() for path in given):
        raise UserError(f"--resume_from: there is no last.pt at {named}: give the folder of a run that has saved.")
    return given if config.overwrite or _displaces_demo(config) else saves_in(Path(config.out)) or given


def holds_demo(folder: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        return loads((folder / "settings.json").read_bytes()).get("demo") is True
    return False


def _displaces_demo(config: TrainConfig | Settings) -> bool:
    """A demo never stands in the way of a run on real data."""
    return not getattr(config, "demo", False) and holds_demo(Path(config.out))


def kaggle_saves(config: TrainConfig | Settings) -> list[Path]:
    return [] if config.overwrite else [*KAGGLE_INPUT.rglob("last.pt"), *KAGGLE_INPUT.rglob("previous.pt")]


def _is_foreign(path: Path) -> bool:
    """Whether a checkpoint or an exported folder lacks our mark. A file too damaged to tell is taken as ours."""
    if path.is_dir():
        return not any(b"stockpot" in config.read_bytes() for config in path.glob("config.json"))
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        pickles = (archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))
        return not any(FORMAT_KEY.encode() in content for content in pickles)
    return False


# Preemption ===========================================================================================================
GRACE_S = 3.0  # how long a signal waits for the end of a step. Docker kills after 10 s, and torchrun after 30.
# SIGHUP is a dropped ssh session, and SIGUSR1 is SLURM's warning. Windows has neither.
_STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")]


class _Interrupted(UserError):
    """No mistake, but shown as one is: a message, and no traceback."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number  # not 0, so that `pretrain && sft` does not go on


class Preemption:
    """Turns a stop signal into a save: after the step or, if that takes over `GRACE_S`, of the step before.

    A thread keeps the time: Python runs no handler while the main one is in a long kernel or a collective.
    """

    def __init__(self, checkpointer: Checkpointer, clock: Callable[[], float]) -> None:
        self._checkpointer, self._state, self._clock = checkpointer, checkpointer.state, clock
        self._saves_alone = rank() == 0 and not checkpointer.config.shard
        self.signal = self.agreed_signal = 0  # as this rank got it, and as all ranks know it
        self._is_overdue = self._has_stopped = False
        self._left, self._leaving = threading.Event(), threading.Lock()  # the lock is taken once
        self._error: BaseException | None = None  # for the main thread to raise

    def control_flags(self) -> dict[str, float]:
        return {number.name: self.signal == number for number in _STOP_SIGNALS}

    def update_state(self, stats: Mapping[str, float]) -> None:
        self.agreed_signal = next((number for number in _STOP_SIGNALS if stats[number.name]), self.agreed_signal)

    def give_way(self, is_slow: bool = False) -> None:
        """Between micro-batches, to a signal that is overdue. A sharded run needs all ranks to save, so they confer."""
        with self._checkpointer.lock:  # waits for a rescue: on a GPU, each of its copies would queue behind our work
            pass
        must_confer = self._checkpointer.config.shard and (is_slow or self._state.step_s > GRACE_S)
        if must_confer and (number := max(all_gather_object(self.signal if self._is_overdue else 0))):
            self._checkpointer.emergency_save()
            self.stop(number)

    def stop(self, signal_number: int) -> None:
        """On all ranks, once they have saved."""
        self._checkpointer.wait()
        all_gather_object(None)  # if a rank left sooner, torchrun would stop the one that writes
        raise self._interruption(signal_number)

    def save_after(self, error: BaseException) -> None:
        """As an error ends the run, saves its last whole step if it can."""
        if not self._has_stopped or self._is_overdue:
            atexit.unregister(_leave_ranks)  # the others may be in a collective, and leaving would wait for them
        self._checkpointer.drain()  # while a second Ctrl-C can still cut it short
        if isinstance(error, Exception) and not self._has_stopped and self._saves_alone and self._checkpointer.unsaved:
            with suppress(Exception):  # the first error is the one to show
                self._checkpointer.emergency_save()
            if not self._checkpointer.unsaved:
                warn(f"the run failed, but is saved at step {self._state.step}: the same command resumes it.")

    def _interruption(self, signal_number: int) -> _Interrupted:
        self._has_stopped = True
        outcome = "Stopped and saved" if self._state.step > 0 and not self._checkpointer.unsaved else "Stopped"
        message = f"{outcome} at step {self._state.step}. Run the same command to resume."
        if self._checkpointer.folder.config.overwrite:
            message += " Leave out --overwrite."
        return _Interrupted(message, signal_number)

    @contextmanager
    def signals_caught(self) -> Iterator[None]:
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():  # no other may set handlers
                reader, writer = socket.socketpair()
                writer.setblocking(False)
                watcher = threading.Thread(target=self._watch, args=(reader,), daemon=True)
                watcher.start()
                undo.callback(watcher.join, 1)  # if it freed the model as Python exits, the process would abort
                undo.callback(self._left.set)
                undo.enter_context(writer)
                for number in _STOP_SIGNALS:
                    if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
                        undo.callback(signal.signal, number, signal.signal(number, self._handle))
                undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
            yield

    def _handle(self, number: int, _frame: object) -> None:
        self.signal = self.signal or number
        if error := self._error:
            self._error = None
            raise error

    def _watch(self, reader: socket.socket) -> None:
        """Python writes each signal's number to this socket at once, whatever the main thread is doing."""
        with reader:
            numbers = (byte[0] for byte in iter(partial(reader.recv, 1), b""))
            heard = (number for number in numbers if number in _STOP_SIGNALS)
            if not (first := next(heard, 0)):
                return
            self.signal, first_at = first, self._clock()
            rescuer = threading.Thread(target=self._rescue, daemon=True)
            rescuer.start()
            # torchrun passes a second Ctrl-C on as SIGTERM. It also passes on the first, so one `pkill` comes twice.
            has_launcher = "TORCHELASTIC_RUN_ID" in os.environ
            for number in heard:
                is_repeated = self._clock() > first_at + 0.5 if has_launcher else number == signal.SIGINT
                if first == signal.SIGINT and is_repeated:
                    self._leave(KeyboardInterrupt())
            rescuer.join()

    def _rescue(self) -> None:
        """Saves if the run has not ended in time. The other ranks stay, as rank 0's device may wait for them."""
        self._is_overdue = not self._left.wait(GRACE_S)
        with self._checkpointer.lock:
            if not self._is_overdue or not self._saves_alone or self._has_stopped:
                return
            try:
                self._checkpointer.emergency_save()
                interruption = self._interruption(self.signal)
            except UserError as error:
                interruption = _Interrupted(f"error: {error}", self.signal)
        self._leave(interruption)

    def _leave(self, error: BaseException) -> None:
        """Raises the error in the main thread. If that stays busy, it ends the process, unless that is a notebook's."""
        if self._left.is_set() or not self._leaving.acquire(blocking=False):
            return
        self._error = error
        _thread.interrupt_main()
        if not self._left.wait(1) and "ipykernel" not in sys.modules:
            _print_if_open(f"{error}\n", sys.stderr)
            os._exit(128 + self.signal)


# Metrics: the clock, log.csv, the screen and a tracker ================================================================
_FIRST_COLUMNS = ("iter", "train_loss", "val_loss", "lr", "elapsed_s", "tokens", "tok_per_s", "grad_norm", "peak_gib")
_TRACKER_WAIT_S = 30.0  # at the end of a run, for a tracker to catch up


class Timer:
    """Times the run by this rank's clock. The state takes rank 0's times, so that all ranks follow one schedule."""

    def __init__(self, state: TrainState, clock: Callable[[], float]) -> None:
        self.state, self.clock, self._pause_s = state, clock, 0.0
        self._started_at = self.step_started_at = self.step_ended_at = clock()

    def start(self, seconds_ago: float = 0.0) -> None:
        self._started_at = self.clock() - self.state.elapsed_s - seconds_ago
        self._pause_s = self.state.pause_s

    @property
    def elapsed_s(self) -> float:
        return self.clock() - self._started_at

    def end_step(self) -> float:
        """Returns the step's seconds."""
        self.step_ended_at = self.clock()
        return self.step_ended_at - self.step_started_at

    def end_pause(self, was_like_the_ending: bool) -> None:
        """A longer pause counts only in part: one stall says little of the next pause."""
        seconds = self.clock() - self.step_ended_at
        if was_like_the_ending:
            self._pause_s = min(seconds, self._pause_s or math.inf)
        else:
            self._pause_s = max(self._pause_s, min(seconds, max(1.5 * self._pause_s, self.elapsed_s / 50)))

    def control_flags(self) -> dict[str, float]:
        times = {"elapsed_s": self.elapsed_s, "step_s": self.clock() - self.step_started_at, "pause_s": self._pause_s}
        return times if rank() == 0 else dict.fromkeys(times, 0.0)  # they are summed over the ranks

    def update_state(self, stats: Mapping[str, float]) -> None:
        state = self.state
        state.elapsed_s, state.pause_s = stats["elapsed_s"], stats["pause_s"]
        most = 1.5 * state.step_s if state.step_s else math.inf  # one stall says little of the next step
        state.step_s = min(stats["step_s"], most)


class MetricsLogger:
    """log.csv and the screen. The rows travel in last.pt, so a resumed log has neither gaps nor repeats."""

    def __init__(self, config: TrainConfig, timer: Timer) -> None:
        self.config, self.timer, self.state, self.path = config, timer, timer.state, Path(config.out, "log.csv")
        self.rows: list[dict[str, str]] = []
        self.peak_speed = 0.0  # the tokens a second that would be an MFU of 100%; 0 if unknown
        self.tracker_id = ""  # of the run at wandb; it travels with the rows
        self._tracker: _Tracker | None = None
        self._has_bar = rank() == 0 and (sys.stdout.isatty() or "ipykernel" in sys.modules)
        self._device, self._columns = torch.device(config.device), dict.fromkeys(_FIRST_COLUMNS)
        self._n_written, self._bar_width, self._drawn_at = 0, 0, -math.inf

    def log_step(self, stats: Mapping[str, float], lr: float, speed: float, schedule: Schedule, is_due: bool) -> None:
        state, plan, measured = self.state, schedule.plan, {}
        if not stats["skipped"]:
            measured = {"train_loss": stats["loss"], "grad_norm": stats["grad_norm"]}
            measured |= {name: total / stats["count"] for name, total in stats.items() if name.startswith("train/")}
        elif state.bad_steps and stats["count"]:
            self.say(f"step {state.step} is skipped: its loss or gradient is not finite")
        left_s = max(0, min((plan.steps - state.step) * state.step_s, plan.limit_s - state.elapsed_s))
        step = f"{state.step}/{plan.steps}" if plan.steps < math.inf else state.step
        loss = "none" if stats["skipped"] else f"{stats['loss']:.4f}"
        mfu = speed / self.peak_speed if self.peak_speed else None
        pace = f"{speed:,.0f} tok/s  MFU {mfu:.0%}" if mfu else f"{speed:,.0f} tok/s"
        line = f"step {step}  loss {loss}  {pace}  ETA {timedelta(seconds=round(left_s))}"
        self._draw_bar(max(state.step / plan.steps, schedule.time_progress), line)
        if is_due or state.step == 1:
            self.add(measured | {"lr": lr, "tok_per_s": round(speed), "peak_gib": _peak_gib(self._device), "mfu": mfu})
            if not self._has_bar:
                self.say(f"{line}  lr {lr:.2e}" + "".join(f"  {k} {v:.4g}" for k, v in measured.items() if "/" in k))

    def add(self, values: Mapping[str, float | None]) -> None:
        """To the row of the present step."""
        cells = {"iter": str(self.state.step)}
        if not self.rows or self.rows[-1]["iter"] != cells["iter"]:
            self.rows.append({})
        elif self._n_written == len(self.rows):
            self._n_written = 0  # the file has an older form of this row
        position = {"elapsed_s": round(self.timer.elapsed_s, 2), "tokens": self.state.rows * self.config.seq_len}
        for name, value in {**values, **position}.items():
            if value is not None:
                style = ".6f" if "loss" in name else ".6g"
                cells[_column_name(name)] = f"{value:d}" if isinstance(value, int) else f"{value:{style}}"
        self.rows[-1] |= cells
        if self._tracker:
            self._tracker.send(cells)

    def history(self, column: str, since: int = 0) -> list[float]:
        rows = (row for row in self.rows if int(row["iter"]) >= since)
        return [float(cell) for row in rows if (cell := row.get(_column_name(column)))]

    def flush(self) -> None:
        """Appends the new rows, or writes the file anew if they bring new columns."""
        if rank() > 0 or self._n_written == len(self.rows):
            return
        names = dict.fromkeys(name for row in self.rows[self._n_written :] for name in row)
        if names.keys() - self._columns.keys():
            self._columns, self._n_written = self._columns | names, 0
        with _writing(self.path), self.path.open("a" if self._n_written else "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns, lineterminator="\n")
            if not self._n_written:
                writer.writeheader()
            writer.writerows(self.rows[self._n_written :])
        self._n_written = len(self.rows)

    def track(self, name: str, settings: Mapping[str, Any]) -> _Tracker:
        """A tracker is offered every row from the first, so it may also join a run halfway, or on another machine."""
        if name == "wandb":
            self.tracker_id = os.environ.get("WANDB_RUN_ID") or self.tracker_id or os.urandom(6).hex()
        self._tracker = _Tracker(name, self.path.parent, self.tracker_id, settings)
        for row in self.rows:
            self._tracker.send(row)
        return self._tracker

    def say(self, text: str) -> None:
        self.erase_bar()
        if rank() == 0:
            _print_if_open(f"{printable(text)}\n")

    def _draw_bar(self, share: float, text: str) -> None:
        if self._has_bar and self.timer.clock() - self._drawn_at > 0.25:
            line = f"[{'#' * round(12 * min(share, 1)):-<12}] {text}"[: shutil.get_terminal_size().columns - 1]
            _print_if_open(f"\r{line:<{self._bar_width}}")
            self._bar_width, self._drawn_at = len(line), self.timer.clock()

    def erase_bar(self) -> None:
        if self._bar_width:
            _print_if_open("\r" + " " * self._bar_width + "\r")
            self._bar_width = 0


class _Tracker:
    """Reports to TensorBoard or wandb from a thread of its own, so that no error or dead network can stop training."""

    def __init__(self, name: str, out: Path, run_id: str, settings: Mapping[str, Any]) -> None:
        self._name, self._out, self._run_id, self._settings = name, out, run_id, dict(settings)
        self._rows = queue.SimpleQueue[tuple[int, dict[str, float]] | None]()
        self._thread, self._is_given_up = threading.Thread(target=self._report, daemon=True), False
        self._thread.start()

    def send(self, row: Mapping[str, str]) -> None:
        if self._thread.is_alive():
            self._rows.put((int(row["iter"]), {name: float(cell) for name, cell in row.items() if name != "iter"}))

    def close(self) -> None:
        self._rows.put(None)
        self._thread.join(_TRACKER_WAIT_S)
        self._is_given_up = self._thread.is_alive()
        if self._is_given_up:
            warn(f"{self._name} does not answer, and may lack the latest steps. log.csv has them all.")

    def _report(self) -> None:
        name = self._name
        try:
            with needs(f"--tracker={name}", f"install the {name} extra (pip install {name})"):
                (self._to_wandb if name == "wandb" else self._to_tensorboard)(iter(self._rows.get, None))
        except Exception as error:
            if not self._is_given_up:
                warn(f"training goes on without {name}: {first_line(error)}.")

    def _to_tensorboard(self, rows: Iterable[tuple[int, dict[str, float]]]) -> None:
        """A new file replaces the earlier ones, which may hold steps that a kill undid."""
        from torch.utils.tensorboard import SummaryWriter

        for path in self._out.glob(_TENSORBOARD_FILES):
            path.unlink()
        folder = self._out / "tensorboard"
        with SummaryWriter(folder, purge_step=0, flush_secs=10, filename_suffix=".stockpot") as writer:
            for step, values in rows:
                for name, value in values.items():
                    writer.add_scalar(name, value, step)

    def _to_wandb(self, rows: Iterable[tuple[int, dict[str, float]]]) -> None:
        import wandb

        os.environ.setdefault("WANDB_FINISH_TIMEOUT", str(_TRACKER_WAIT_S))  # or a dead network keeps the process alive
        out, project = str(self._out), os.environ.get("WANDB_PROJECT", "stockpot")
        with wandb.init(
            project=project, id=self._run_id, resume="allow", name=os.environ.get("WANDB_NAME", out), dir=out,
            config=self._settings, allow_val_change=True, settings={"console": "off"},
        ) as run:  # fmt: skip
            first_new = run.step
            for step, values in rows:
                if step >= first_new:
                    run.log(values, step=step)


def _column_name(name: str) -> str:
    """Names come from data, and a spreadsheet must find in them neither a new line nor a cell that is a formula."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]|(?:^|(?<=[;,]))[ \"]*[=+\-@]", "_", name)


def _validate(run: Run, batches: Iterable[Batch]) -> dict[str, float]:
    losses, n_targets, n_bytes = [], 0, 0
    for batch in batches:
        run.preemption.give_way(is_slow=True)
        losses.append(run.model.loss(run.model.to_device(batch, run.device)))  # read later: the device stays busy
        n_targets += len(batch.target_index)
        n_bytes += run.tokenizer.count_bytes(batch.target_ids) if run.tokenizer else 0
    local = {"loss": sum(map(float, losses)), "n_targets": n_targets, "n_bytes": n_bytes}
    sums = {name: total.item() for name, total in all_reduce(local, run.device).items()}
    if not sums["n_targets"]:
        raise UserError("the validation rows hold no targets: check --val_data, or raise --eval_tokens.")
    per_byte = {"val_bpb": sums["loss"] / math.log(2) / sums["n_bytes"]} if sums["n_bytes"] else {}
    return {"val_loss": sums["loss"] / sums["n_targets"]} | per_byte


def _show_samples(run: Run, tokenizer: Tokenizer, prompts: Sequence[str], max_new_tokens: int, encode: Any) -> None:
    if rank() > 0:
        return
    prompt_ids = list(map(encode or tokenizer.encode_prompt, prompts))
    steps = generate(run.model, tokenizer, prompt_ids, max_new_tokens, Sampler(), run.config.seed)
    for prompt, ids in zip(prompts, zip(*steps, strict=True), strict=True):
        text = tokenizer.decode([i for i in ids if i is not None], continues=bool(prompt))
        text = f"{prompt}\n-> {text.lstrip()}" if encode else prompt + text
        run.say(f"sample at step {run.step}:\n  | " + text.replace("\n", "\n  | "))


def _print_summary(run: Run) -> None:
    plan, config = run.plan, run.config
    at_most = "at most " if config.warmup_steps is None and plan.limit_s < math.inf else ""
    group_lrs = [f"{group} {config.lr * multiple:.3g}" for group, multiple in run.optimizer.lr_multiples.items()]
    schedule = f"{config.schedule}, {at_most}{run.schedule.warmup_steps} warm-up steps"
    if config.cooldown_steps:
        schedule = f"cooling down from {run.state.lr:.3g} to {min(run.state.lr, run.schedule.min_lr):.3g}"
    resuming = f", resuming at step {run.step} from {run.checkpointer.folder.resumed_from}" if run.step else ""
    say(
        f"{run.estimate.summary(plan, run.state)}\n"
        f"optimizer {run.optimizer.name}, {schedule}; lr {config.lr:g}: {', '.join(group_lrs)}\n"
        f"out       {run.config.out}{resuming}"
    )


# Priming: a new model starts from the data's counts of token pairs ====================================================
@torch.no_grad()
def prime_weights(model: Transformer, rows: Sequence[Row], embedding_rms: float = 3.0) -> None:
    """Gives a new, untied model what its first hundreds of steps would learn: which token follows which, and that
    near tokens matter most. Channel 0 of the embedding is a constant, which serves as the bias that it lacks.
    """
    width = model.config.n_embd
    log_prior, before, after = _factor_bigrams(rows, model.vocab_size, max(1, min(256, width * 15 // 16 - 1)))
    constant, room = width**0.5 / 4, width * 15 / 16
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
    model._is_primed = True


def _factor_bigrams(rows: Sequence[Row], vocab_size: int, n_factors: int) -> tuple[Tensor, Tensor, Tensor]:
    """Counts pairs of tokens. The logits that follow token i are then about `log_prior + after @ before[i]`."""
    codes = np.concatenate([(row.inputs * vocab_size + row.targets)[row.targets != IGNORE] for row in rows])
    pairs, counts = map(torch.from_numpy, np.unique(codes, return_counts=True))
    first, second = pairs // vocab_size, pairs % vocab_size
    prior = F.normalize(torch.bincount(second, counts, vocab_size).float() + 1, p=1, dim=0)
    lift = torch.log1p(counts / (100 * prior[second]))  # over the prior, which weighs as much as 100 pairs
    root = prior.sqrt()  # the fit should be best for common tokens
    places, values = torch.stack([first, second]), lift * root[first] * root[second]
    with torch.sparse.check_sparse_tensor_invariants(False):  # unless it is told, torch 2.11 warns
        weighted = torch.sparse_coo_tensor(places, values, (vocab_size, vocab_size))
    left, strengths, right = torch.svd_lowrank(weighted, min(n_factors, vocab_size), niter=1)
    sizes = strengths.sqrt().copysign(left.pow(3).sum(0))  # the solver's signs change with the number of threads
    return prior.log()[:, None], left * sizes / root[:, None], right * sizes / root[:, None]


# LoRA (Hu et al., 2021): the base is frozen, and each matrix in its layers learns a low-rank change ===================
class _LoRA(nn.Module):
    def __init__(self, weight: Tensor, is_transposed: bool, lora_rank: int, alpha: float) -> None:
        super().__init__()
        n_out, n_in = weight.T.shape if is_transposed else weight.shape
        self.is_transposed, self.scale = is_transposed, alpha / lora_rank
        self.down, self.up = _Linear(n_in, lora_rank, bias=False), _Linear(lora_rank, n_out, bias=False)
        nn.init.uniform_(self.down.weight, -(n_in**-0.5), n_in**-0.5)
        nn.init.zeros_(self.up.weight)  # so the model starts as the base

    def forward(self, x: Tensor) -> Tensor:
        return self.up(self.down(x) * self.scale)

    def change(self) -> Tensor:
        """What merging adds to the matrix, on the CPU."""
        change = self.scale * self.up.weight.detach().cpu() @ self.down.weight.detach().cpu()
        return change.T if self.is_transposed else change


def is_linear(module: nn.Module) -> bool:
    """Conv1D is GPT-2's linear layer. A subclass that we do not know may compute anything."""
    return type(module) in (_Linear, nn.Linear) or type(module).__name__ == "Conv1D"


def add_lora(model: LanguageModel, lora_rank: int, alpha: float, frozen_dtype: torch.dtype) -> None:
    """Frozen matrices are rounded to `frozen_dtype`. Their exact values stay on the host, for checkpoints."""
    inside = dict.fromkeys(module for block in model.blocks for module in block.modules())
    linears: list[Any] = list(filter(is_linear, inside))
    if not linears:
        raise UserError("--lora_rank finds no linear layers in this model's blocks: leave it out.")
    for weight in model.parameters():
        model._frozen[weight] = weight.data.cpu(), None
        weight.requires_grad_(False).data = weight.data.to(frozen_dtype if weight.ndim > 1 else weight.dtype)
    for linear in linears:
        linear.lora = _LoRA(linear.weight, not isinstance(linear, nn.Linear), lora_rank, alpha)  # GPT-2's are (in, out)
        linear.register_forward_hook(lambda layer, inputs, output: output + layer.lora(inputs[0]))
        model._frozen[linear.weight] = model._frozen[linear.weight][0], linear.lora
    for table in (module for module in model.modules() if isinstance(module, nn.Embedding)):
        table.register_forward_hook(lambda _table, _inputs, output: output.float())  # the residual stream's dtype


# Other models: one of your own ========================================================================================
class _UserModel(LanguageModel):
    """Adapts a module whose `forward(idx, targets=None)` returns `(logits, mean loss)`."""

    architecture = "model.py"
    holds_all_logits = True

    def __init__(self, module: nn.Module, config: Mapping[str, Any], code_digest: str) -> None:
        super().__init__()
        self.module, self._config, self.code_digest = module, dict(config), code_digest
        self.vocab_size, self.context = config["vocab_size"], config["seq_len"]

    @property
    def network(self) -> nn.Module:
        return self.module

    @property
    def head(self) -> Tensor | None:
        wide = [m.weight for m in self.modules() if isinstance(m, nn.Linear) and m.out_features >= self.vocab_size]
        return wide[-1] if wide else None

    def describe(self) -> dict[str, Any]:
        return self._config

    def fingerprint(self) -> list[float]:
        return list(bytes.fromhex(self.code_digest))

    def loss(self, batch: Batch) -> Tensor:
        # Which value its loss ignores is unknown, so it gets only real ids, and any masking is done here.
        logits, mean = self.module(batch.inputs, batch.targets.clamp(min=0))
        if logits is None and self._is_sharded:  # the second pass below, on one rank alone, would hang the others
            raise UserError("under --shard, your model's forward must return its logits beside the loss.")
        if (n_targets := len(batch.target_index)) == batch.targets.numel():
            return mean * n_targets
        if logits is None:  # then there is only torch's default to rely on
            return (self.module(batch.inputs, batch.targets)[1] if n_targets else mean) * n_targets
        return F.cross_entropy(logits.flatten(0, -2).float(), batch.targets.flatten(), reduction="sum")

    def forward(self, idx: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        return self.module(idx, targets)


def load_user_model(path: str, config: Mapping[str, Any], weights: Mapping[str, Tensor] | None = None) -> LanguageModel:
    """Runs the user's own Python file, and calls its `get_model(config)`."""
    spec = importlib.util.spec_from_file_location("user_model", path)
    if spec is None or spec.loader is None or not Path(path).is_file():
        raise UserError(f"--model={path} is not a Python file: give the path of one that defines get_model(config).")
    sys.modules[spec.name] = source = importlib.util.module_from_spec(spec)
    sys.path.append(str(Path(path).resolve().parent))  # it may import its neighbours
    sys.modules["core"] = sys.modules[__name__]  # its `import core` means this code, also in a bundle or the package
    spec.loader.exec_module(source)
    if not hasattr(source, "get_model"):
        raise UserError(f"{path} has no get_model(config): add one that returns your nn.Module.")
    module = source.get_model(dict(config))
    if weights is not None:
        load_weights(module, weights)
    code_digest = digest(ast.unparse(ast.parse(Path(path).read_bytes())))  # comments and layout may change
    if isinstance(module, Transformer):
        module._build = lambda tiny: source.get_model({**config, **tiny})
        return module
    return _UserModel(module, config, code_digest)


# Checkpoint files =====================================================================================================
FORMAT_KEY, _FORMAT_VERSION = "stockpot_format", 3
_TINY_TWIN = {
    "vocab_size": 16, "seq_len": 600, "n_layer": 2, "n_head": 2, "n_kv_head": 1, "n_embd": 16, "d_ff": 32,
    "head_dim": 8, "qkv_bias": False, "tie_embeddings": False, "rope_theta": 1e4, "rope_scaling": None, "yarn": None,
    "norm_eps": 1e-6, "dropout": 0.0,
}  # fmt: skip


@torch.no_grad()
def _tiny_twins_logits(build: Callable[[dict[str, Any]], Any], config: Mapping[str, Any]) -> list[float]:
    """What this code makes of fixed weights and tokens, in a model that takes moments. Never change either."""
    with torch.random.fork_rng([]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        try:
            twin = build({**config, **_TINY_TWIN}).eval()
            for name, weight in twin.named_parameters():
                noise = torch.arange(weight.numel()).double().add(zlib.crc32(name.encode()) % 2**16).square().sin()
                weight.copy_(noise.view_as(weight) / 3 + (weight.ndim == 1))  # no generator's stream is promised
            return twin(torch.arange(600)[None] ** 2 % 599 % 16)[0][0, -1, :12].tolist()
        except Exception:  # an edited layer need not run at this size, or on a CPU
            return []


def same_fingerprint(one: Sequence[float], other: Sequence[float]) -> bool:
    return len(one) == len(other) and np.allclose(one, other, rtol=0, atol=0.01, equal_nan=True)


def _warn_if_edited(saved: Mapping[str, Any], fingerprint: Sequence[float]) -> None:
    if not same_fingerprint(saved.get("fingerprint", fingerprint), fingerprint):
        cause = "the model's code HAS CHANGED since this checkpoint was trained"
        warn(f"{cause}, so these are not the trained model's outputs: restore the code, or train anew.")


class Pretrained(NamedTuple):
    """A model with trained weights, and what is known about it."""

    model: LanguageModel
    tokenizer: Tokenizer | None
    optimizer: str | None = None  # what trained it, if we did
    is_hugging_face: bool = False
    fingerprint: Sequence[float] | None = None  # of the code that trained it, if a checkpoint tells

    def required_tokenizer(self, name: str) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError(f"{name} carries no tokenizer: give the one that it was trained with as --tokenizer.")
        return self.tokenizer

    def with_tokenizer(self, given: Tokenizer | None) -> Pretrained:
        """Takes a tokenizer if the model has none. One that does not fit is refused."""
        if given and self.tokenizer and not self.tokenizer.fits(given):
            remedy = "leave out --tokenizer, and make any token files with the model's own"
            raise UserError(f"the model was trained with another tokenizer, which it carries: {remedy}.")
        tokenizer = self.tokenizer or given
        if tokenizer and tokenizer.size > self.model.vocab_size:
            cause = f"the tokenizer has {tokenizer.size} ids and the model only {self.model.vocab_size}"
            raise UserError(f"{cause}: give the one that it was trained with as --tokenizer.")
        if given and not self.tokenizer and given.size < 0.9 * self.model.vocab_size - 64:
            warn(f"the tokenizer has only {given.size} ids and the model {self.model.vocab_size}: is it the right one?")
        return self._replace(tokenizer=tokenizer)


def load_checkpoint(path: str | Path, model_file: str = "") -> Pretrained:
    """The model in one of our checkpoints, or the best one in a run's folder."""
    path = Path(path)
    if path.is_dir():
        path = path / ("best.pt" if (path / "best.pt").exists() else "last.pt")
    saved = read_checkpoint(path)
    if saved["model"]:
        return rebuild(saved, model_file)
    with needs("a checkpoint of LoRA's weights alone", "run this in the repository"):
        from interop.load import load_model  # the one import from above: it takes interop/ to open the base
    return load_model(str(path), Settings(tokenizer="", import_module="", trust_remote_code=False, model=model_file))


def rebuild(saved: Mapping[str, Any], model_file: str = "", model: LanguageModel | None = None) -> Pretrained:
    """From a checkpoint's content. A transformers `model` must come ready, as only interop/ can build one."""
    if model_file:
        model = load_user_model(model_file, saved["config"], saved["model"])
    elif saved["architecture"] == Transformer.architecture:
        model = Transformer(ModelConfig.of(saved["config"]), saved["model"])
    elif saved["architecture"] == _UserModel.architecture:
        raise UserError("the checkpoint holds a model of your own: name the file that defines it, as --model=model.py.")
    elif model is None:
        raise UserError("the checkpoint holds a transformers model, which needs interop/: run this in the repository.")
    _warn_if_edited(saved, model.fingerprint())
    tokenizer = saved["tokenizer"] and Tokenizer(**saved["tokenizer"])
    return Pretrained(model.eval(), tokenizer, saved["optimizer"], fingerprint=saved.get("fingerprint"))


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], *, assign: bool = False) -> None:
    try:
        module.load_state_dict(weights, assign=assign)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip().replace("from checkpoint", "from the file")[:250]
        raise UserError(f"the saved weights do not fit the model ({cause}): is it the right file?") from None


def host_weights(model: LanguageModel, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """The state dict on the CPU, with any LoRA merged, and with tied weights still one tensor."""

    def on_host(weight: Tensor) -> Tensor:
        exact, lora = model._frozen.get(weight, (weight.detach(), None))
        merged = exact + lora.change() if lora else exact
        return merged.to("cpu", dtype if merged.is_floating_point() else merged.dtype)

    weights = model.network.state_dict(keep_vars=True)
    weights = {name: weight for name, weight in weights.items() if not (model._frozen and weight.requires_grad)}
    copies = {weight: on_host(weight) for weight in set(weights.values())}
    return {name: copies[weight] for name, weight in weights.items()}


def _save_for_any_machine(saved: Mapping[str, Any], file: IO[bytes]) -> None:
    """As `torch.save`, but all tensors load on the CPU. To move them there first, the host would have to hold all."""
    _saving.location = "cpu"
    try:
        torch.save(saved, file)
    finally:
        _saving.location = None


# torch asks these functions in turn where a storage lives, the lowest number first. No two may have the same number.
_saving = threading.local()
torch.serialization.register_package(-id(_saving), lambda _: getattr(_saving, "location", None), lambda *_: None)


class _ForeignFile(UserError):
    """A sound torch file that stockpot did not write."""


class _DamagedFile(UserError):
    """One that is cut short, or fails its checksums."""


def read_torch_file(path: Path, *, mmap: bool = True) -> Any:
    """The file's tensors, on the CPU, and plain values. Nothing in it is executed."""
    if not path.is_file():
        raise UserError(f"there is no checkpoint at {path}: check the path.")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load ignores the checksums
                raise zipfile.BadZipFile
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        code = f"code ({wanted[1]})" if (wanted := re.search(r"GLOBAL (\S+)", str(error))) else "code"
        remedy = "If you trust it, save its tensors alone."
        raise _ForeignFile(f"{path} is not a plain checkpoint: loading it would run {code}. {remedy}") from None
    except Exception as error:  # a wrong bit in an archive's index can raise anything
        if is_out_of_memory(error) or getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise  # the machine's fault, and not the file's
        raise _DamagedFile(f"{path} is damaged, or is not a checkpoint: restore it, or name another file.") from None


def check_format(saved: Any, path: Path) -> dict[str, Any]:
    if not isinstance(saved, dict) or FORMAT_KEY not in saved:
        raise _ForeignFile(f"{path} is not a stockpot checkpoint: name a best.pt or last.pt that a recipe wrote.")
    if saved[FORMAT_KEY] > _FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer stockpot: update this one.")
    return saved


def read_checkpoint(path: Path, *, mmap: bool = True) -> dict[str, Any]:
    return check_format(read_torch_file(path, mmap=mmap), path)


# Tokenizer ============================================================================================================
_EOS_NAMES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|eos|>", "[eos]", "<|end|>", "[sep]")
_BOS_NAMES = ("<|begin_of_text|>", "<s>", "<bos>", "<|bos|>", "[bos]")
_PAD_NAMES = ("<pad>", "<|pad|>", "[pad]", "<|padding|>")


def tokenizers_library() -> Any:
    with needs("a tokenizer", 'pip install "tokenizers<1"'):
        import tokenizers
    if not tokenizers.__version__.startswith("0."):  # 1.0 has another interface, and cannot train
        raise UserError(f'stockpot does not work with tokenizers {tokenizers.__version__}: pip install "tokenizers<1".')
    return tokenizers


@dataclass(frozen=True)
class Tokenizer:
    """A `tokenizer.json` and the conventions that the file leaves out. Every checkpoint carries one, if known."""

    definition: str  # the text of tokenizer.json
    bos_id: int | None = None
    adds_bos: bool = False  # whether documents and prompts start with it: many tokenizers name one and never add it
    eos_id: int | None = None  # ends every document
    pad_id: int | None = None
    extra_stop_ids: tuple[int, ...] = ()  # end generation as EOS does: the end of a chat turn, say
    chat_template: str | None = None

    @classmethod
    def from_file(cls, path: Path) -> Tokenizer:
        """Reads a tokenizer.json. Its special tokens are told by what it adds to a text, and by their usual names."""
        try:
            bare = cls(path.read_text(encoding="utf-8-sig"))
            marked = bare.backend.encode(bare.letter)
        except UserError:
            raise
        except Exception as error:  # tokenizers raises plain Exception
            raise UserError(f"cannot read {path} as a tokenizer.json ({error}): check --tokenizer.") from None
        ids = {token.lower(): number for number, token in bare.special_tokens.items()}
        added = [number if mark else None for number, mark in zip(marked.ids, marked.special_tokens_mask, strict=True)]
        before, after = (added[0], added[-1]) if added else (None, None)

        def named(names: Sequence[str], otherwise: int | None = None) -> int | None:
            return next((ids[name] for name in names if name in ids), otherwise)

        bos_id = named(_BOS_NAMES) if before is None else before
        return cls(bare.definition, bos_id, before is not None, named(_EOS_NAMES, after), named(_PAD_NAMES))

    @cached_property
    def backend(self) -> Any:
        backend = tokenizers_library().Tokenizer.from_str(self.definition)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True  # text that spells a special token stays text
        return backend

    @cached_property
    def size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        return {number: t.content for number, t in self.backend.get_added_tokens_decoder().items() if t.special}

    @cached_property
    def vocabulary_digest(self) -> str:
        return digest(repr(sorted(self.backend.get_vocab().items())))

    def fits(self, other: Tokenizer) -> bool:
        """Whether text gets the same ids. `other` may still have a token that the model has no row for, as Gemma's."""
        kept = {t: n for t, n in other.backend.get_vocab().items() if n < self.size or n not in other.special_tokens}
        return kept == self.backend.get_vocab()

    @property
    def letter(self) -> str:
        """A text to try it on. A vocabulary of characters may lack "a"."""
        return self.backend.id_to_token(0) if self.backend.token_to_id("a") is None else "a"

    @property
    def role_tokens(self) -> dict[str, str | None]:
        """BOS, EOS and pad as text, under the names that chat templates and tokenizer_config.json use."""
        roles = {"bos_token": self.bos_id, "eos_token": self.eos_id, "pad_token": self.pad_id}
        return {role: None if number is None else self.backend.id_to_token(number) for role, number in roles.items()}

    @property
    def start_ids(self) -> list[int]:
        return [self.bos_id] if self.adds_bos and self.bos_id is not None else []

    @property
    def stop_ids(self) -> list[int]:
        return [number for number in (self.eos_id, *self.extra_stop_ids) if number is not None]

    @cached_property
    def _byte_lengths(self) -> np.ndarray:
        """How many bytes of text each id stands for."""
        byte_level = "ByteLevel" in dumps(loads(self.definition)["decoder"])
        lengths = np.zeros(self.size, np.int64)
        for token, number in self.backend.get_vocab().items():
            lengths[number] = len(token if byte_level else re.sub("▁|^<0x..>$", " ", token).encode())
        lengths[list(self.special_tokens)] = 0
        return lengths

    def count_bytes(self, ids: Tensor | np.ndarray | Sequence[int]) -> int:
        """Of the text that these ids stand for."""
        return int(self._byte_lengths[np.asarray(ids, np.int64)].sum())

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, with no special tokens."""
        with self.naming_unknown(texts):
            return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    @contextmanager
    def naming_unknown(self, texts: Sequence[str]) -> Iterator[None]:
        """Wraps the encoding of these texts, which a vocabulary of characters may not cover."""
        try:
            yield
        except Exception as error:  # tokenizers raises plain Exception
            if not str(error).startswith("Unk token"):
                raise
            unknown = some_names(map(repr, sorted(set().union(*texts) - self.backend.get_vocab().keys())))
            lacked = unknown or "some that the chat format adds"
            raise UserError(f"the model knows only the characters of its training text: take out {lacked}.") from None

    def encode_prompt(self, text: str) -> list[int]:
        """The ids that begin a training document with this text. With neither text nor BOS, the EOS before it."""
        ids = self.start_ids + self.encode([text.encode(errors="replace").decode()])[0]
        return ids or self.stop_ids[:1] or self.encode(["\n"])[0]

    def decode(self, ids: Sequence[int], *, continues: bool = False) -> str:
        """The text of ids. If they continue a text, a leading space is kept that SentencePiece would drop."""
        before = self.encode([self.letter])[0] if continues else []
        return self.backend.decode([*before, *ids])[len(self.backend.decode(before)) :]


# Generation ===========================================================================================================
@dataclass(frozen=True)
class Sampler:
    """How the next token is chosen."""

    temperature: float = 0.8  # 0 is greedy
    top_k: int = 50  # 0 keeps all
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    min_p: float = 0.0  # keeps the tokens that are at least this share as likely as the likeliest

    def _probs(self, logits: Tensor) -> Tensor:
        """Not normalised. For `top_p`, the logits must come sorted, the highest first."""
        if self.temperature != 1:
            logits = (logits - logits.amax(-1, keepdim=True)) / max(self.temperature, 1e-30)
        probs = logits.softmax(-1)
        if self.top_p < 1:
            probs = probs * (probs.cumsum(-1) - probs <= self.top_p)
        if self.min_p:
            probs = probs * (probs >= self.min_p * probs.amax(-1, keepdim=True))
        return probs

    def _choose(self, logits: Tensor, history: Sequence[Sequence[int]], generator: torch.Generator) -> Tensor:
        if self.repetition_penalty != 1:
            for row, ids in zip(logits, history, strict=True):
                seen = row[list(ids)]
                row[list(ids)] = torch.where(seen > 0, seen / self.repetition_penalty, seen * self.repetition_penalty)
        if self.temperature == 0:
            return logits.argmax(-1)
        logits, likeliest = logits.topk(min(self.top_k or logits.size(1), logits.size(1)))
        return likeliest.gather(1, torch.multinomial(self._probs(logits), 1, generator=generator))[:, 0]


@torch.no_grad()
def generate(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampler: Sampler,
    seed: int = 0,
    cache: KVCache | None = None,
) -> Iterator[list[int | None]]:
    """Continues a batch of prompts. Yields one id for each, or None for those that have given a stop token.

    A `cache` that is passed again, for one prompt at a time, saves reading what the new prompt shares with the last.
    """
    device, cache = next(model.parameters()).device, cache or KVCache()
    generator = torch.Generator(device).manual_seed(seed)  # its own, so that sampling leaves training as it was
    history, running = [list(prompt) for prompt in prompts], [True] * len(prompts)
    width = min(max(map(len, history)), model.context)
    cache.length = shared_length(cache._row, history[0][-width:-1])
    for _ in range(max_new_tokens):
        if width > model.context:  # read the last three quarters anew: cached keys cannot be moved
            width, cache.length = max(1, model.context * 3 // 4), 0
        ids = torch.tensor([[0] * (width - len(row)) + row[-width:] for row in history], device=device)
        positions = None
        if min(map(len, history)) < width:
            padding = torch.tensor([max(0, width - len(row)) for row in history], device=device)
            positions = (torch.arange(width, device=device) - padding[:, None]).clamp(min=0)
        with without_cudnn():
            logits = model.next_logits(ids, positions, cache)[:, : tokenizer.size]  # rows past these have no text
        cache._row = history[0][-width:]
        chosen = sampler._choose(logits.float(), history, generator).tolist()
        yield [token if alive else None for token, alive in zip(chosen, running, strict=True)]
        for index, token in enumerate(chosen):
            history[index].append(token)
            running[index] &= token not in tokenizer.stop_ids
        width += 1
        if not any(running):
            return


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """How many items two sequences have in common at their start."""
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


class KVCache:
    """The keys and values of what a model has read. Ours decodes at fixed shapes: on CUDA, as one graph."""

    def __init__(self, *, compiled: bool = False) -> None:
        self.length = 0
        self._compiled = compiled
        self._stores: list[Tensor] = []  # each layer's keys, then its values: (B, KV, S, D)
        self._step: Callable[[], Tensor] | None = None  # decodes one token into these very stores
        self._inputs: list[Tensor] = []  # what it reads: ids, positions and input_pos
        self._foreign: Any = None  # where another architecture keeps its own
        self._row: list[int] = []  # the ids that were read, so that a later prompt can reuse those it begins with

    def _extend(self, model: Transformer, ids: Tensor, *, whole: bool = False) -> list[LayerCache]:
        """Makes room for `ids`. Each layer's cache ends with them, or is `whole`, so that its shape seldom changes."""
        config, start, stop = model.config, self.length, self.length + ids.size(1)
        if not self._stores or stop > self._stores[0].size(2):  # doubling makes the copies cheap, and new shapes few
            shape = (len(ids), config.n_kv_head, max(256, 2 * power_of_two_below(stop)), config.head_dim)
            grown = [ids.new_zeros(shape, dtype=_matmul_dtype(model.head)) for _ in range(2 * config.n_layer)]
            for old, new in zip(self._stores, grown, strict=False):
                new[:, :, :start] = old[:, :, :start]
            self._stores, self._step = grown, None
        self.length, input_pos = stop, torch.arange(start, stop, device=ids.device)
        stores = self._stores if whole else [store[:, :, :stop] for store in self._stores]
        return [LayerCache(keys, values, input_pos) for keys, values in zip(stores[::2], stores[1::2], strict=True)]

    def _decode(self, model: Transformer, ids: Tensor, positions: Tensor) -> Tensor:
        caches = self._extend(model, ids, whole=True)
        if self._step:
            torch._foreach_copy_(self._inputs, [ids, positions, caches[0].input_pos])
            return self._step()
        ids, positions = (x.clone(memory_format=torch.contiguous_format) for x in (ids, positions))
        self._inputs, arguments = [ids, positions, caches[0].input_pos], (model, ids, positions, caches)
        try:
            step = partial(torch.compile(_decode, fullgraph=True) if self._compiled else _decode, *arguments)
            self._step = _as_cuda_graph(step, ids.device)
            return self._step()
        except RuntimeError as error:  # no compiler, or an edited layer that a graph cannot hold
            warn(f"compiling or capturing failed, so sampling runs without: {first_line(error)}")
            self._step, self._compiled = partial(_decode, *arguments), False
            return self._step()


def _decode(model: Transformer, ids: Tensor, positions: Tensor, caches: Sequence[LayerCache]) -> Tensor:
    """From one token of each row, (B, 1), to its logits, (B, V)."""
    mask = torch.where(attention_mask(positions, caches[0]), 0, -math.inf)  # made additive once, not in each layer
    return _linear(model._run_layers(ids, positions, mask.to(caches[0].keys.dtype), caches)[:, 0], model.head)


class GraphPool:
    """The memory and the stream of CUDA graphs that never run side by side, and that are freed together.

    No two pools have one stream: freeing a graph frees cuBLAS's workspace on its stream, under any other graph that
    was captured there (pytorch 193402). A stream is used again afterwards, since the allocator keeps a cache for each.
    """

    def __init__(self, device: torch.device) -> None:
        idle = _IDLE_STREAMS[device]
        self.stream = idle.pop() if idle else torch.cuda.Stream(device)
        self.handle = torch.cuda.graph_pool_handle()
        weakref.finalize(self, idle.append, self.stream)


_IDLE_STREAMS: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def _as_cuda_graph(
    step: Callable[[], Tensor], device: torch.device, pool: GraphPool | None = None
) -> Callable[[], Tensor]:
    """Records the step's kernels, which then take one launch, and read and write the same memory each time."""
    if device.type != "cuda" or (torch.is_autocast_enabled() and torch.is_autocast_cache_enabled()):
        return step  # autocast's cached copies of the weights would be freed under a graph
    graph, pool = torch.cuda.CUDAGraph(), pool or GraphPool(device)
    pool.stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(pool.stream):
        step()  # libraries set themselves up in a first call, which cannot be recorded
        with torch.cuda.graph(graph, pool.handle, pool.stream, capture_error_mode="thread_local"):  # others may go on
            output = step()

    def replay(_held: GraphPool) -> Tensor:
        graph.replay()
        return output.clone()

    return partial(replay, pool)


# Files: finding them, reading stretches of tokens, and writing safely =================================================
_SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLIT_NAMES |= dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "val")
_SPLIT_NAMES |= {f"{name}set": split for name, split in _SPLIT_NAMES.items()}
_RUN_OUTPUT = re.compile(rf"{_RUN_FILES.pattern}|settings\.json|log\.csv|tensorboard|wandb")


@dataclass(frozen=True)
class Span:
    """Tokens `start` to `stop` of a file. Each read opens it anew: a lasting memory map keeps what it touched."""

    path: Path
    dtype: str
    start: int
    stop: int
    header_bytes: int = 0
    mask_path: Path | None = None  # one byte for each token: 1 if it is a target
    stamps: tuple[tuple[Path, int, int], ...] = ()  # of files that must not change while they are read

    def __len__(self) -> int:
        return self.stop - self.start

    def cut(self, start: int, stop: int) -> Span:
        """The part between two offsets into this span, which may lie outside it."""
        start, stop = (self.start + min(max(int(offset), 0), len(self)) for offset in (start, stop))
        return replace(self, start=start, stop=max(start, stop))

    def ids(self) -> np.ndarray:
        return read_pieces([(self, 0, len(self), 0)], len(self))[0].astype(self.dtype)


def read_pieces(pieces: Sequence[tuple[Span, int, int, int]], size: int) -> tuple[np.ndarray, np.ndarray]:
    """`size` ids, and which of them are targets. A piece is (span, offset in it, count, place in the result)."""
    by_file: dict[Path, tuple[Span, list[tuple[int, int, int]]]] = {}
    by_dtype, mask = {kind: np.zeros(size, kind) for kind in {piece[0].dtype for piece in pieces}}, np.zeros(size, "u1")
    for span, offset, count, place in pieces:
        by_file.setdefault(span.path, (span, []))[1].append((span.start + offset, count, place))
        if not span.mask_path:
            mask[place : place + count] = 1
    for span, stretches in by_file.values():
        files: list[tuple[Path, int, Any]] = [(span.path, span.header_bytes, by_dtype[span.dtype])]
        if span.mask_path:
            files.append((span.mask_path, 0, mask))
        try:
            for path, header_bytes, values in files:
                with open(path, "rb", buffering=0) as file:
                    for start, count, place in stretches:
                        file.seek(header_bytes + start * values.itemsize)
                        if file.readinto(values[place : place + count]) < count * values.itemsize:
                            raise EOFError
        except (FileNotFoundError, EOFError):
            raise UserError(f"{path} is cut short or gone: if it is cached, delete its folder and run again.") from None
        finally:
            check_stamps(span.stamps)
    return reduce(np.add, (ids.astype(np.int64) for ids in by_dtype.values())), mask != 0


def file_stamps(paths: Iterable[Path | None]) -> tuple[tuple[Path, int, int], ...]:
    """Changes when one of the files is written to or replaced."""
    return tuple((path, (status := path.stat()).st_size, status.st_mtime_ns) for path in paths if path)


def check_stamps(stamps: Iterable[tuple[Path, int, int]]) -> None:
    for stamp in stamps:
        if not stamp[0].exists() or file_stamps(stamp[:1]) != (stamp,):
            raise UserError(f"{stamp[0]} has changed since the run began: restore it, then run the same command.")


def list_files(pattern: str) -> list[Path]:
    """The files that a path, folder or glob names, or several with commas; none hidden, cached or a run's own."""
    files = []
    for part in [pattern] if os.path.exists(pattern) else pattern.split(","):
        name = os.path.expanduser(part.strip())
        matches = [name] if os.path.exists(name) else glob.glob(name, recursive=True)
        if not matches:
            raise UserError(f"there is no file or folder {part!r}: check the path.")
        root = Path(name if os.path.exists(name) else re.split(r"[^/\\]*[*?\[]", name)[0])
        for match in map(Path, sorted(matches)):
            if any(map(_holds_output, {match, *match.parents} - {root, *root.parents})):
                continue
            if not match.is_dir():
                files.append(match)
            for folder, folders, names in os.walk(match, followlinks=True):
                kept = [e for e in sorted(folders + names) if not e.startswith((".", "~$", "__pycache__", "__MACOSX"))]
                if _holds_output(Path(folder)):  # data that was put into `out` is still data
                    kept = [e for e in kept if Path(folder) == root and not _RUN_OUTPUT.fullmatch(e)]
                folders[:] = [entry for entry in kept if os.path.isdir(os.path.join(folder, entry))]
                files += [Path(folder, entry) for entry in kept if entry not in folders]
    return list({path.resolve(): path for path in files}.values())


def _holds_output(folder: Path) -> bool:
    is_run = (folder / "settings.json").exists() and any((folder / n).exists() for n in (".lock", "log.csv", "last.pt"))
    return is_run or (folder / "CACHEDIR.TAG").exists()


def split_of(path: Path) -> str | None:
    """Whether a file, or else its folder, may be named for a split. `splits_of` decides."""
    words = [*re.findall("[a-z]+", path.name.lower()), path.parent.name.lower()]
    return next((_SPLIT_NAMES[word] for word in words if word in _SPLIT_NAMES), None)


def splits_of(files: Sequence[Path]) -> dict[Path, str | None]:
    """The split of each file, "train", "val" or "test", by the outermost name below their root that says so.

    A name says so if it has no other word (val_00/), if another differs only in the split (en.txt, en_dev.txt), or if
    the names around it show that the set is split. So blood_test.txt is, as a rule, no split.
    """

    def parse(name: str) -> tuple[str | None, str]:
        words = re.findall(r"[^\W\d_]+", re.sub(r"(\.[a-z]+)?(\.(gz|bz2|xz|zst|zip))?$", "", name.lower(), count=1))
        rest = [word for word in words if word not in (*_SPLIT_NAMES, "of", "data", "set", "split", "part")]
        return next((_SPLIT_NAMES[word] for word in words if word in _SPLIT_NAMES), None), "_".join(rest)

    root = _common_folder(files)
    names = {path: [*map(parse, Path(os.path.relpath(path, root)).parts)] for path in files}
    seen = {name for parts in names.values() for name in parts}
    n_kinds, in_folders = Counter(rest for _, rest in seen), {s for parts in names.values() for s, _ in parts[:-1]}
    has_word = any(re.search("(?<![a-z])(train|val|valid)(?![a-z])", path.name.lower()) for path in files)
    files_count = (has_word and parse(root.name) != ("train", "")) or {"train", "val", "test"} <= {s for s, _ in seen}
    splits = {}
    for path, parts in names.items():
        sure = [split for split, rest in parts if not rest or n_kinds[rest] > 1]
        by_folder = [split for split, _ in parts[:-1] if "train" in in_folders and in_folders & {"val", "test"}]
        splits[path] = next(filter(None, [*sure, *by_folder, parts[-1][0] if files_count else None]), None)
    return splits


def _common_folder(files: Iterable[Path]) -> Path:
    return Path(os.path.commonpath([os.path.abspath(path.parent) for path in files] or ["."]))


def files_of_split(splits: Mapping[Path, str | None], name: str) -> list[Path]:
    """A file that is named for no split is for training. Any other `name` is looked for in the paths below the root."""
    if name.lower() in _SPLIT_NAMES:
        return [path for path, split in splits.items() if (split or "train") == _SPLIT_NAMES[name.lower()]]
    root = _common_folder(splits)
    return [path for path in splits if name == "all" or name in Path(os.path.relpath(path, root)).as_posix()]


def say_splits(used: Mapping[str, Sequence[Path]], unused: Sequence[Path]) -> None:
    lines = [f"{use}: {some_names(files)}" for use, files in used.items() if files]
    if unused:
        lines.append(f"unread, by their names (--split=all takes every file): {some_names(unused, 20)}")
    say("files     " + "\n          ".join(lines))


def some_names(names: Iterable[object], most: int = 8) -> str:
    listed = list(map(str, names))
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


def guess_encoding(sample: bytes) -> str:
    try:
        from chardet import EncodingEra, detect
    except ImportError:  # core.py and a recipe must run with torch alone
        warn("text is read as UTF-8: for other encodings, pip install -U chardet, or give --encoding.")
        return "utf-8-sig"
    eras = EncodingEra.MODERN_WEB | EncodingEra.LEGACY_ISO
    twins = ["iso8859-1", "iso8859-9", "iso8859-15"]  # Windows-1252 and -1254 read these, and also curly quotes
    guess = detect(sample, encoding_era=eras, exclude_encodings=twins)["encoding"]  # None for many control characters
    return "utf-8-sig" if guess in (None, "ascii", "utf-8", "UTF-8-SIG") else str(guess)


def validation_tokens(n_tokens: int) -> int:
    """How many tokens to hold out where there is no validation file."""
    return min(n_tokens // 20, 2**22)


def hold_out(spans: Sequence[Span]) -> tuple[list[Span], list[Span]]:
    """Splits spans into training and validation, which takes blocks from all over: a book ends in its licence."""
    total = sum(map(len, spans))
    n_blocks = min(256, max(2, validation_tokens(total) // 2048))
    size = max(2, validation_tokens(total) // n_blocks)
    starts = [(2 * block + 1) * total // (2 * n_blocks) for block in range(n_blocks)]
    edges = np.array([0, *(edge for start in starts for edge in (start, start + size)), total])
    sides: tuple[list[Span], list[Span]] = ([], [])
    for span in spans:
        for piece in np.flatnonzero((edges[:-1] < len(span)) & (edges[1:] > 0)):
            sides[piece % 2].append(span.cut(edges[piece], edges[piece + 1]))
        edges -= len(span)
    return sides


def digest(*parts: str | bytes) -> str:
    return hashlib.sha256(b"\0".join(p.encode() if isinstance(p, str) else p for p in parts)).hexdigest()[:24]


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Explains a write that fails."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save wraps the OSError of a full disk
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        remedy = "check its permissions" if isinstance(cause, PermissionError) else "make room"
        reason = cause.strerror or cause  # numpy gives no errno
        raise UserError(f"cannot write {path} ({reason}): {remedy}, or choose another place.") from None


@contextmanager
def write_atomically(path: Path, *, keep_old_as: Path | None = None) -> Iterator[IO[bytes]]:
    """Whatever happens, `path` holds either its old content or all of the new."""
    unfinished = path.with_name(path.name + ".tmp")
    try:
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if keep_old_as:
                keep_old_as.unlink(missing_ok=True)  # first, so that the disk never holds three
            with unfinished.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if keep_old_as and path.exists():
                try:
                    os.link(path, keep_old_as)
                except OSError:  # Google Drive and FAT have no links, so there `path` is gone for a moment
                    path.replace(keep_old_as)
            unfinished.replace(path)
    finally:
        with suppress(OSError):
            unfinished.unlink()


def discard(path: Path) -> None:
    """Deletes a file, link or folder. A folder first loses its name, so that no half of it passes for the whole."""
    with _writing(path):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path if path.name[0] == "." else path.rename(path.with_name(f".{path.name}.old")))
        else:
            path.unlink(missing_ok=True)


# Devices ==============================================================================================================
class _Card(NamedTuple):
    tflops: int  # the maker's figure for dense 16-bit matmuls
    gib: float
    capability: tuple[int, int]


# A device is taken for the first of these that its name holds.
_CARDS = {
    "B200": _Card(2250, 178.0, (10, 0)),
    "H100 PCIe": _Card(756, 79.2, (9, 0)),
    "H100 NVL": _Card(835, 93.0, (9, 0)),
    "H200 NVL": _Card(835, 139.0, (9, 0)),
    "H100": _Card(989, 79.2, (9, 0)),
    "H200": _Card(989, 139.0, (9, 0)),
    "GH200": _Card(989, 94.0, (9, 0)),
    "L40S": _Card(362, 44.0, (8, 9)),
    "A100": _Card(312, 79.2, (8, 0)),
    "A100 40GB": _Card(312, 39.0, (8, 0)),
    "RTX 5090": _Card(210, 31.0, (12, 0)),
    "RTX 4090": _Card(165, 23.5, (8, 9)),
    "V100": _Card(125, 15.7, (7, 0)),
    "L4": _Card(121, 22.0, (8, 9)),
    "RTX 3090": _Card(71, 23.5, (8, 6)),
    "T4": _Card(65, 14.7, (7, 5)),
}


@dataclass(frozen=True)
class CardsElsewhere:
    """Stands for the device in a dry run that plans for another machine."""

    name: str
    count: int
    type = "cuda"

    @classmethod
    def named(cls, text: str) -> CardsElsewhere:
        """As in 8xH100, or T4 for one."""

        def bare(name: str) -> str:
            return re.sub(r"[\W_]|nvidia|rtx|sxm|80gb", "", name.lower())

        count, name = re.findall(r"(?:\s*(\d{1,5})\s*[xX×])?(.*)", text)[0]
        known = [card for card in _CARDS if bare(card) == bare(name)]
        if not known or int(count or 1) == 0:
            cards = ", ".join(sorted(card.replace(" ", "-") for card in _CARDS))
            raise UserError(f"--plan_for={text} is not a number of known cards, as in 8xH100. The cards are {cards}.")
        return cls(known[0], int(count or 1))


Device = torch.device | CardsElsewhere


def planned_device(settings: Settings) -> Device:
    """The run's own, unless a dry run plans for cards that are elsewhere."""
    if getattr(settings, "plan_for", ""):
        return CardsElsewhere.named(settings.plan_for)
    if getattr(settings, "dry_run", False) and settings.device.startswith("cuda") and not torch.cuda.is_available():
        return CardsElsewhere("H100", world_size())
    return pick_device(settings.device)


def planned_ranks(settings: Settings) -> int:
    return count_ranks(planned_device(settings)) if getattr(settings, "plan_for", "") else world_size()


def count_ranks(device: Device) -> int:
    return device.count if isinstance(device, CardsElsewhere) else world_size()


def _capability(device: Device) -> tuple[int, int]:
    if isinstance(device, CardsElsewhere):
        return _CARDS[device.name].capability
    return torch.cuda.get_device_capability(device)


def pick_device(name: str = "auto") -> torch.device:
    """The device that `name` means for this process."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"  # less memory lost to fragments
    has_mps = torch.backends.mps.is_available() and world_size() == 1  # MPS has no collectives
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    if name.startswith("cuda:") and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise UserError(f"--device={name} would put every rank on one GPU: give --device=cuda.")
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    present = ["cpu"] if name == "cpu" else [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in present and not (name == "mps" and has_mps):
        choices = ", ".join([*present, "mps", "cpu"] if has_mps else [*present, "cpu"])
        raise UserError(f"this machine has no device {name!r}, only {choices}: change --device or --nproc_per_node.")
    return torch.device(name)


def pick_dtype(name: str, device: Device) -> torch.dtype:
    """The fastest dtype that the hardware really has, unless `name` gives one."""
    # Not is_bf16_supported(): it counts emulation, and so says yes on a T4.
    old_card = device.type == "cuda" and _capability(device) < (8, 0)
    if name == "bfloat16" and old_card:
        raise UserError("this GPU has no bfloat16: leave out --dtype, or give --dtype=float16.")
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.float16 if old_card else torch.bfloat16
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32


def _set_up_device(device: torch.device, max_vram_gib: float | None) -> None:
    _set_up_thread(device)
    _keep_freed_memory()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        torch.set_float32_matmul_precision("high")  # TF32
    if device.type == "cuda" or (max_vram_gib and device.type == "mps"):  # also lifts the cap of a notebook's last run
        share = min(1.0, (max_vram_gib or math.inf) * 2**30 / gpu_bytes(device))
        torch.get_device_module(device).set_per_process_memory_fraction(share)
    if _is_distributed() and not dist.is_initialized():
        backend, gpu = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        dist.init_process_group(backend, None, _timeout, world_size(), rank(), meeting_store(), device_id=gpu)
        pause_at_exit()  # torch's caches and default arguments keep a destroyed group alive, and gloo's threads with it
        atexit.register(_leave_ranks)  # not sooner: a later run in this process could not meet them again


@lru_cache
def pause_at_exit() -> None:
    """For C++ threads that cannot be joined: one that needs the GIL while Python shuts down aborts the process."""
    atexit.register(time.sleep, 0.25)


def _set_up_thread(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)  # or pinning memory would open a context on GPU 0 from every rank


def _keep_freed_memory() -> None:
    """glibc returns freed arrays to the kernel, and faulting them in again takes a fifth of the host's time."""
    with suppress(OSError, AttributeError):  # another C library
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(-3, 2**28)  # M_MMAP_THRESHOLD
        mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


def device_name(device: Device) -> str:
    if isinstance(device, CardsElsewhere):
        return device.name
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads" if device.type == "cpu" else "MPS"


def peak_flops(device: Device) -> float:
    """The maker's figure for dense 16-bit matmuls, which MFU is a share of; 0 if unknown."""
    name = device_name(device)
    return next((card.tflops * 1e12 for known, card in _CARDS.items() if re.search(rf"\b{known}\b", name)), 0.0)


def expected_flops(device: Device, width: int) -> float:
    """Roughly the FLOP/s of training on all ranks. It is not measured, so that the same command plans the same run."""
    if device.type != "cuda":
        return world_size() * (1.5e12 if device.type == "mps" else 3e10 * torch.get_num_threads())
    peak = (
        peak_flops(device) or 1e12 * torch.cuda.get_device_properties(cast(torch.device, device)).multi_processor_count
    )
    return count_ranks(device) * peak * min(0.4, width / 2000)  # a narrow model waits for memory


# Ranks: what the processes of one run tell each other =================================================================
_timeout = timedelta(hours=2)  # `read_settings` sets it to `timeout_min`


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def _is_distributed() -> bool:
    return world_size() > 1


@lru_cache
def meeting_store() -> Any:
    """torchrun keeps its store when it restarts the ranks, which would then dial each other's old addresses.

    So rank 0 draws a new prefix for the keys. Each rank asks for it with a fresh nonce, which no old answer matches.
    """
    store, nonce = next(dist.rendezvous("env://", timeout=_timeout))[0], os.urandom(8).hex()
    if rank() > 0:
        store.set(f"asks/{rank()}", nonce)
        nonce = store.get(f"answer/{nonce}").decode()
        store.set(f"{nonce}/{rank()}", "heard")
        return dist.PrefixStore(nonce, store)
    for other in range(1, world_size()):
        while not store.check([f"{nonce}/{other}"]):
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", nonce)
            time.sleep(0.01)
    return dist.PrefixStore(nonce, store)


def _leave_ranks() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def all_reduce(values: Mapping[str, float | Tensor], device: torch.device) -> dict[str, Tensor]:
    """Sums each value over the ranks, without waiting for the device."""
    values = dict(sorted(values.items()))
    totals = torch.zeros(len(values), dtype=torch.float32 if device.type == "mps" else torch.float64, device=device)
    for total, value in zip(totals, values.values(), strict=True):
        total.add_(value)  # unlike a copy from the host, this does not wait
    if _is_distributed():
        dist.all_reduce(totals)
    return dict(zip(values, totals, strict=True))


def _read_later(values: Mapping[str, Tensor]) -> Callable[[], dict[str, float]]:
    """Sends for the values. Reading them waits only for the work that was queued until now."""
    stacked = torch.stack(list(values.values()))
    copy = stacked.to("cpu", non_blocking=stacked.is_cuda)
    arrival = torch.cuda.current_stream().record_event() if stacked.is_cuda else None

    def read() -> dict[str, float]:
        if arrival is not None:
            arrival.synchronize()
        return dict(zip(values, copy.tolist(), strict=True))

    return read


def all_gather_object(value: Any) -> list[Any]:
    """Every rank's value. It waits for them all."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def text_of_rank_0(text: str) -> str:
    """Nodes need share no folder. This forms no process group, and so needs no device."""
    if world_size() == 1:
        return text
    store = meeting_store()
    key = f"text/{store.add(f'asked/{rank()}', 1)}"  # a process may train more than once
    if rank() == 0:
        store.set(key, text)
    store.set_timeout(_timeout)
    return store.get(key).decode()


def _from_rank_0(value: Any) -> Any:
    return all_gather_object(value)[0]


def _broadcast_state(state: Mapping[Any, Any], weights: Mapping[Any, Tensor], device: torch.device) -> dict[Any, Any]:
    """Rank 0's optimizer state on every rank, one tensor at a time, and sharded as its weight is."""

    def receive(key: Any, tensor: Tensor) -> Tensor:
        return _shard_like(weights.get(key), _broadcast(tensor, device))

    shapes = _from_rank_0(tree_map_only(Tensor, lambda tensor: tensor.to("meta"), state))
    return {key: tree_map_only(Tensor, partial(receive, key), state.get(key, shapes[key])) for key in shapes}


def _broadcast(tensor: Tensor, device: torch.device) -> Tensor:
    """Rank 0's tensor, on the device. The other ranks give any of the same shape."""
    tensor = tensor.to(device) if rank() == 0 else torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if world_size() > 1:
        dist.broadcast(tensor := tensor.contiguous(), 0)
    return tensor


def _on_rank_0(work: Callable[[], Any]) -> Any:
    """Only rank 0 does the work, so nodes need share no folder. If it is refused, they all are."""
    result, refusal = None, None
    try:
        result = work() if rank() == 0 else None
    except UserError as error:
        refusal = error
    if message := _from_rank_0(refusal and str(refusal)):
        raise refusal or UserError(message)
    return result


def _local_chunk(whole: Tensor, dim: int) -> Tensor:
    """This rank's, cut as FSDP cuts: the last chunks may be short, or empty."""
    share = math.ceil(whole.size(dim) / world_size())
    start = min(rank() * share, whole.size(dim))
    return whole.narrow(dim, start, min(share, whole.size(dim) - start))


def _gather_chunks(own: Tensor, dim: int, size: int) -> Tensor:
    """Joins every rank's `_local_chunk` into a whole of that size."""
    if not _is_distributed():
        return own
    padded = F.pad(own, [0, 0] * (own.ndim - 1 - dim) + [0, math.ceil(size / world_size()) - own.size(dim)])
    dist.all_gather(chunks := [torch.empty_like(padded) for _ in range(world_size())], padded)
    return torch.cat(chunks, dim).narrow(dim, 0, size)


# Under `shard`, weights, gradients and the optimizer's state are DTensors. These three pass a plain tensor through.
def to_local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "placements") else tensor


def full_tensor(tensor: Any) -> Tensor:
    """Every rank must ask."""
    return tensor.detach().full_tensor() if hasattr(tensor, "placements") else tensor


def _shard_like(weight: Any, whole: Tensor) -> Tensor:
    if not hasattr(weight, "placements") or whole.ndim == 0:
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)


# Estimates: memory and time from the shapes alone. `python -m bench.roofline` compares the memory with a trace. =======
def matrix_widths(model: LanguageModel) -> int:
    """The inputs and outputs of all the matrices in the layers, LoRA's aside, added up."""
    return sum(sum(weight.shape) for weight in _layer_matrices(model))


def _layer_matrices(model: LanguageModel) -> list[Tensor]:
    named = (pair for block in model.blocks for pair in block.named_parameters())
    return [weight for name, weight in named if weight.ndim == 2 and ".lora." not in name]


class Estimate:
    """It is the same before and after LoRA is added to the model."""

    def __init__(self, model: LanguageModel, config: TrainConfig, device: Device, workload: Workload) -> None:
        self.model, self.config, self.device, self.workload = model, config, device, workload
        self.n_weights = sum(weight.numel() for weight in model._frozen or model.parameters())
        self.n_lora = (config.lora_rank or 0) * matrix_widths(model)
        self.available = bytes_available(device, config.max_vram_gib)
        self._n_trained = self.n_lora or self.n_weights
        self._share = 1 / count_ranks(device) if config.shard else 1  # of the weights and their state, on each rank
        self._matrices = _layer_matrices(model)

    def changed(self, **changes: Any) -> Estimate:
        return Estimate(self.model, replace(self.config, **changes), self.device, self.workload)

    def peak(self, plan: Plan) -> float:
        """The most bytes that each process holds."""
        return self.peak_at(plan.batch_size, accumulates=plan.grad_accum_steps > 1)

    def fits(self, plan: Plan) -> bool:
        return self.peak(plan) <= self.available

    def peak_at(self, batch_size: int, accumulates: bool = True) -> float:
        n_tokens, held = batch_size * self.config.seq_len, self._held()
        grads = 4 * self._n_trained * self._share
        phases = [
            self._in_a_pass(n_tokens) + (grads if accumulates else 0),
            self._in_the_update() + grads,
            self._in_evaluation(n_tokens),
            min(self.workload.sampling_bytes, (self.available - held) / 2),
        ]
        torch_itself = 3 * 2**28 if self.device.type == "cpu" else 0
        return 1.03 * (held + max(phases)) + torch_itself

    def rows_that_fit(self) -> int:
        """A tenth of a GPU is left for its driver, NCCL and fragments. A CPU gains nothing past its caches."""
        if self.device.type == "cpu":
            return max(1, 2048 // self.config.seq_len)
        sizes = range(1, 2**16 // self.config.seq_len + 1)
        return max(1, bisect_right(sizes, 0.9 * self.available, key=self.peak_at))

    def _held(self) -> float:
        """The weights, the optimizer's state, DDP's buckets, and what the recipe keeps."""
        n_by_muon = 0
        if self.config.optimizer == "muon":  # It has one moment, and AdamW two.
            n_by_muon = self.n_lora or sum(weight.numel() for weight in self._matrices)
        trained = (12 * self._n_trained - 4 * n_by_muon) * self._share
        is_frozen_16_bit = self.config.dtype != "float32" and self.device.type != "cpu"
        frozen = (2 if is_frozen_16_bit else 4) * self.n_weights if self.n_lora else 0
        buckets = 4 * self._n_trained if count_ranks(self.device) > 1 and not self.config.shard else 0
        return trained + frozen + buckets + self.workload.held_bytes

    def _in_a_pass(self, n_tokens: int) -> float:
        n_layers = max(1, len(self.model.blocks))
        layer = self.model.activation_bytes(self.config, self.device) / n_layers  # of one token
        if self.config.activation_checkpointing:
            is_16_bit = _is_all_16_bit(self.device, getattr(torch, self.config.dtype))
            stream_itemsize = 2 if is_16_bit and isinstance(self.model, Transformer) else 4
            activations = stream_itemsize * self._width * n_layers + 1.25 * layer
        else:
            activations = (n_layers + 0.5) * layer  # The backward pass needs room to begin.
        logit_bytes = {"bfloat16": 4, "float16": 6, "float32": 8}[self.config.dtype] + (2 if self._is_padded else 0)
        logits = self._logits(n_tokens, max(logit_bytes, self.workload.logit_bytes))
        head_grad = 0 if self.n_lora else 4 * self._width * self.model.vocab_size
        return n_tokens * activations + self._weight_copies() + head_grad + max(logits, head_grad)

    def _in_the_update(self) -> float:
        """Or just before it, when a tied embedding has two more gradients."""
        return max(self.muon_bytes(), 0 if self.n_lora else 8 * self._width * self.model.vocab_size)

    def muon_bytes(self) -> float:
        """It works on copies of the largest stack of matrices of one shape."""
        sizes = Counter[torch.Size]()
        for weight in self._matrices if self.config.optimizer == "muon" and not self.n_lora else ():
            sizes[weight.shape] += weight.numel()
        return 12 * max(sizes.values(), default=0)

    def _in_evaluation(self, n_tokens: int) -> float:
        gathered = 4 * self.n_weights if self.config.shard else 0
        return gathered + self._weight_copies() + self._logits(n_tokens, 10) + 32 * self._width * n_tokens

    def _weight_copies(self) -> float:
        """Autocast's. FSDP gathers the embeddings and two layers instead, and reduces their gradients."""
        n_in_layers = sum(weight.numel() for weight in self._matrices)
        if self.config.shard:
            return 8 * (self.n_weights - n_in_layers + 2 * n_in_layers / max(1, len(self.model.blocks)))
        if self.config.dtype == "float32":
            return 0
        return 2 * (self.n_lora or n_in_layers + self._width * self.model.vocab_size)

    def _logits(self, n_tokens: int, bytes_each: float) -> float:
        vocab_size = self.model.vocab_size
        if self.model.holds_all_logits:
            return n_tokens * vocab_size * max(12, bytes_each)
        return min(n_tokens, _chunk_size(vocab_size, self.device.type)) * vocab_size * bytes_each

    @property
    def _is_padded(self) -> bool:
        return self.model.vocab_size % 8 > 0

    @cached_property
    def _width(self) -> int:
        return 1024 if self.model.head is None else self.model.head.size(1)

    def remedy(self, plan: Plan, most_bytes: float) -> str:
        """The mildest flags with which the run takes no more than that."""
        for flags in _memory_savers(self.config, plan, count_ranks(self.device)):
            if self.changed(**flags).peak_at(flags.get("batch_size", plan.batch_size)) <= most_bytes:
                return " ".join(f"--{name}={value}".lower() for name, value in flags.items())
        return "a smaller model" if self.n_lora else "--shard over more GPUs, or a smaller model"

    def warn_if_too_large(self, plan: Plan) -> None:
        if not self.fits(plan):
            remedy = self.remedy(plan, self.available)
            warn(f"this run may not fit in memory: it needs {self._memory(plan)}. Give {remedy}.")

    def summary(self, plan: Plan, state: TrainState) -> str:
        config, n_ranks = self.config, count_ranks(self.device)
        described, sizes = self.model.describe(), ("vocab_size", "n_layer", "n_embd", "n_head", "n_kv_head", "d_ff")
        shape = ", ".join(f"{name} {described[name]}" for name in sizes if name in described)
        lora = f"; frozen, with {self.n_lora:,} more in LoRA" if self.n_lora else ""
        machine = f"{n_ranks} x {device_name(self.device)}"
        if isinstance(self.device, CardsElsewhere):
            machine += " elsewhere (--plan_for names the cards)"
        modes = {"compiled": config.compile, "sharded": config.shard}
        modes["activation checkpointing"] = config.activation_checkpointing
        limits = [f"{plan.limit_s / 60:g} min"] if plan.limit_s < math.inf else []
        if plan.steps < math.inf:
            rows = min(plan.row_limit, state.rows + (plan.steps - state.step) * plan.step_rows)
            limits.append(f"{plan.steps:,} steps, {rows * plan.seq_len:,} tokens, {rows / plan.epoch_rows:.2f} epochs")
        return (
            f"model     {self.n_weights:,} parameters: {shape}{lora}\n"
            f"machine   {machine}; {', '.join([config.dtype, *filter(modes.get, modes)])}\n"
            f"memory    {self._memory(plan)}\n"
            f"step      {plan.global_tokens:,} tokens in rows of {plan.seq_len}: batch_size "
            f"{plan.batch_size} x grad_accum_steps {plan.grad_accum_steps} x {n_ranks} ranks\n"
            f"budget    {' or '.join(limits)}; an epoch is {plan.epoch_rows:,} rows\n"
            f"time      {self._time(plan, state)}"
        )

    def _memory(self, plan: Plan) -> str:
        return f"about {self.peak(plan) / 2**30:.1f} GiB for each process, of {self.available / 2**30:.1f}"

    def _time(self, plan: Plan, state: TrainState) -> str:
        flops = self.model.flops_per_token(plan.seq_len)
        if self.n_lora and not self.model._frozen:
            flops -= 2 * self.n_weights  # Frozen weights need no gradient.
        flops_per_step = plan.global_tokens * (flops + self.workload.flops_per_token)
        step_s = max(flops_per_step / expected_flops(self.device, self._width), 1e-9)
        seconds = max(0, min((plan.steps - state.step) * step_s, plan.limit_s - state.elapsed_s))
        unit_s, unit = (3600, "hours") if seconds > 7200 else (60, "min") if seconds > 60 else (1, "s")
        duration = f"{seconds / unit_s:,.1f} {unit}"
        if self.device.type == "cuda" and count_ranks(self.device) > 1:
            duration += f" ({count_ranks(self.device) * seconds / 3600:,.1f} GPU-hours)"
        return f"about {duration} for {seconds / step_s:,.0f} steps: an estimate, from the kind of device alone"


def bytes_available(device: Device, max_vram_gib: float | None = None) -> float:
    if device.type != "cpu":
        return min(gpu_bytes(device), (max_vram_gib or math.inf) * 2**30)
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    with suppress(OSError, ValueError):  # a container's limit
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def bytes_free(device: torch.device) -> float:
    """What this process may hold on a CUDA card, given what others hold and `max_vram_gib`."""
    free, total = torch.cuda.mem_get_info(device)
    return min(free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))


def _bytes_held_beside(model: LanguageModel, device: torch.device) -> float:
    if device.type != "cuda" or not torch.cuda.memory_allocated(device):
        return 0
    gc.collect()  # A notebook's last run may be waiting for it.
    return torch.cuda.memory_allocated(device) - sum(weight.nbytes for weight in model.parameters() if weight.is_cuda)


def gpu_bytes(device: Device) -> float:
    if isinstance(device, CardsElsewhere):
        return _CARDS[device.name].gib * 2**30
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return torch.cuda.get_device_properties(device).total_memory


def _peak_gib(device: torch.device) -> float | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 2**30
    if device.type == "mps":
        return torch.mps.driver_allocated_memory() / 2**30
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def _memory_savers(config: TrainConfig, plan: Plan, n_ranks: int) -> list[dict[str, Any]]:
    """Sets of flags, from the mildest: halved micro-batches, activation checkpointing, then each with shard or LoRA."""
    n_groups, smallest = plan.batch_size // plan.rows_per_group, plan.rows_per_group
    mild = [{}, *({"batch_size": smallest * (n_groups // 2**n)} for n in range(1, n_groups.bit_length()))]
    mild.append({"batch_size": smallest, "activation_checkpointing": True})
    savers = mild[1:]
    if n_ranks > 1:
        savers += [{"shard": True} | flags for flags in mild]
    if config.lora_rank == 0 and not config.shard:
        savers += [{"lora_rank": 16} | flags for flags in mild]
    return savers


# Messages =============================================================================================================
def say(text: str) -> None:
    """Prints once, however many ranks there are."""
    if rank() == 0:
        print(printable(text), flush=True)


def warn(text: str) -> None:
    if rank() == 0:
        _print_if_open(printable(f"warning: {text}\n"), sys.stderr)


def _print_if_open(text: str, stream: IO[str] | None = None) -> None:
    with suppress(OSError):  # a terminal that has hung up must not keep a run from saving
        print(text, end="", file=stream, flush=True)


def printable(text: str) -> str:
    """Data and models produce any character; none may steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text.replace("\r\n", "\n"))


def first_line(error: BaseException) -> str:
    """Of another library's error, to quote in a message of ours."""
    return (str(error).strip() or type(error).__name__).partition("\n")[0][:200].rstrip(".")


@contextmanager
def needs(purpose: str, remedy: str) -> Iterator[None]:
    """Wraps the import of something optional."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(f"{purpose} needs '{error.name}', which is missing: {remedy}.") from None


@contextmanager
def _explain_failures() -> Iterator[None]:
    """Those of the machine, for which a traceback would only hide the cause."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise UserError(
                "out of memory: lower --batch_size (accumulation keeps the run the same), or add "
                "--activation_checkpointing, --shard on several GPUs, or --lora_rank in tuning; failing that, lower "
                "--seq_len or the model's size, or raise --max_vram_gib if you set it."
            ) from None
        if world_size() > 1 and (isinstance(error, dist.DistError) or "gloo/transport" in str(error)):
            cause = re.sub(r"\[/.*?\] |\. This is typically.*", "", str(error).partition("\nException raised")[0])
            remedy = "see if one failed, check the network, or raise --timeout_min. The same command resumes."
            cause = " ".join(cause.split())[:600]
            raise UserError(f"rank {rank()} cannot reach the others ({cause}): {remedy}") from None
        raise


def is_out_of_memory(error: BaseException) -> bool:
    phrases = "out of memory|can't allocate memory|STATUS_ALLOC_FAILED"  # The last is cuBLAS's and cuDNN's.
    return isinstance(error, MemoryError) or bool(re.search(phrases, str(error)))


# Command line =========================================================================================================
def read_settings(
    module_name: str,
    overrides: Mapping[str, Any],
    *,
    machine: Sequence[str] | None = None,
    aliases: Mapping[str, str] | None = None,
) -> Settings:
    """The typed lower-case constants of a module, and the `machine` settings above (all by default), overridden."""
    global _timeout
    module, this = sys.modules[module_name], sys.modules[__name__]
    owners = dict.fromkeys(_setting_names(module), module)
    shared = [name for name in _setting_names(this) if machine is None or name in machine]
    owners |= {name: this for name in shared if name not in owners}
    if "help" in overrides:
        print(_help_text(owners, module))
        raise SystemExit(0)
    values = {name: getattr(owner, name) for name, owner in owners.items()}
    for key, value in overrides.items():
        name = (aliases or {}).get(key, key)
        if name not in values:
            nearest = difflib.get_close_matches(name.lower(), values, n=1, cutoff=0.5)
            advice = f"did you mean --{nearest[0]}?" if nearest else "see --help."
            raise UserError(f"there is no setting --{key}: {advice}")
        values[name] = value
    settings = Settings(**{name: _convert_setting(name, values[name], _hint(owners[name], name)) for name in values})
    if getattr(settings, "plan_for", ""):
        CardsElsewhere.named(settings.plan_for)  # A mistake shows before any data is read.
        settings.dry_run = True
    if owners.get("timeout_min") is this:
        _timeout = timedelta(minutes=min(settings.timeout_min, 1e6))
    return settings


def _setting_names(module: Any) -> list[str]:
    return [name for name in inspect.get_annotations(module) if name.islower() and name[0] != "_"]


def _hint(module: Any, name: str) -> Any:
    """A setting's type, also where annotations are kept as text. The module's other ones need not make sense."""
    alone = SimpleNamespace(__annotations__={name: inspect.get_annotations(module)[name]})
    return typing.get_type_hints(alone, vars(module), include_extras=True)[name]


def _convert_setting(name: str, value: Any, hint: Any) -> Any:
    """Checks a flag's text, or a Python value, against the setting's type."""
    text = str(value)
    if get_origin(hint) in (Union, UnionType):
        if text.lower() in ("none", "auto"):
            return None
        hint = get_args(hint)[0]
    if hint is bool:
        wanted = "true or false"
        if text.lower() in ("true", "1", "yes", "false", "0", "no"):
            return text.lower() in ("true", "1", "yes")
    elif value is True:
        raise UserError(f"--{name} needs a value, as in --{name}=VALUE.")
    elif hint is str:
        if isinstance(value, list | None):  # from Python: a list of sources, or nothing
            return dumps(value) if value else ""
        is_prose = name in ("prompt", "system")
        return os.path.expanduser(text) if text.startswith("~") and not is_prose else text  # bash does not, after a =
    elif hint == list[str]:
        return [str(item) for item in value] if isinstance(value, list | tuple) else text.split("|")
    elif get_origin(hint) is Literal:
        wanted = "one of " + ", ".join(get_args(hint))
        if text.lower() in get_args(hint):
            return text.lower()
    else:
        plain = (hint, f"a {'whole number' if hint is int else 'number'}, 0 or more", lambda number: number >= 0)
        kind, wanted, allowed = get_args(hint) or plain
        with suppress(ArithmeticError):
            number = Decimal(text)  # unlike float, exact for both 3e9 and a 19-digit seed
            if abs(number) < 2**63 and allowed(number) and (kind is float or number == int(number)):
                return kind(number)
    raise UserError(f"--{name} must be {wanted}, not {text!r}.")


def _help_text(owners: Mapping[str, Any], module: Any) -> str:
    lines = [inspect.getdoc(module) or "", "", "Settings, with their defaults (auto: chosen to fit):"]
    for name, owner in owners.items():
        comment = re.search(rf"^{name}: .*?  # (.*)$", inspect.getsource(owner), re.MULTILINE)
        default = getattr(owner, name)
        flag = f"--{name}={'auto' if default is None else '|'.join(default) if isinstance(default, list) else default}"
        lines.append(f"  {flag:<34} {comment[1] if comment else ''}")
    return "\n".join(lines)


def fill_in(settings: Settings, **defaults: Any) -> None:
    """Resolves those of the named settings that are still None."""
    vars(settings).update({name: value for name, value in defaults.items() if getattr(settings, name) is None})


def run_script(main: Callable[..., object]) -> None:
    """Calls `main` with the command line, and reports a user's mistake without a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # a cp1252 console must not end a run
    try:
        with _explain_failures():
            words, flags = parse_flags(sys.argv[1:])
            if words and not inspect.getfullargspec(main).varargs:
                raise UserError(f"{words[0]!r} belongs to no flag: write --name=value, and quote a value with spaces.")
            main(*words, **flags)
    except BrokenPipeError:  # piped into `head`
        os._exit(141)
    except (UserError, OSError) as error:
        print(printable(str(error) if isinstance(error, _Interrupted) else f"error: {error}"), file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))
    except KeyboardInterrupt:
        sys.exit(130)


def parse_flags(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The words that belong to no flag, and the flags."""
    words, flags = [], dict[str, Any]()
    waiting = None  # a flag with no "=": the next word is its value, unless that is a flag too
    for argument in arguments:
        if argument.startswith("--"):
            key, equals, value = argument[2:].partition("=")
            key = key.replace("-", "_")
            flags[key], waiting = (value, None) if equals else (True, key)
        elif argument == "-h":
            flags["help"] = True
        elif waiting:
            flags[waiting], waiting = argument, None
        else:
            words.append(argument)
    return words, flags
