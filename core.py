"""A language model and what trains it. Needs only torch and numpy.

The first sections are what training computes: Settings, Model, Loss, Optimizer, Schedule, Rows and Run. The rest
serve those, and each can wait until you need it. In a hurry, read `_Block` and `Run.train_step`.
"""

from __future__ import annotations

import _thread
import ast
import atexit
import csv
import ctypes
import difflib
import errno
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
import zipfile
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, fields, replace
from datetime import timedelta
from decimal import Decimal
from functools import cached_property, lru_cache, partial, reduce
from itertools import accumulate
from json import dumps, loads
from operator import index as whole_number
from pathlib import Path
from types import SimpleNamespace, UnionType
from typing import IO, Annotated, Any, Literal, NamedTuple, Protocol, Union, get_args, get_origin, get_type_hints

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.adamw import adamw
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint as recompute

# What later releases keep working. Other names are shared within the project, and may change.
__all__ = [
    "IGNORE", "KVCache", "Row", "Rows", "Run", "Sampler", "Tokenizer", "UserError",
    "generate", "get_model", "load_checkpoint", "read_settings", "run_script",
]  # fmt: skip


# Settings =============================================================================================================
# A setting's type says what it accepts. A plain int or float is 0 or more; None leaves the choice to the program.
Count = Annotated[int, "a whole number, 1 or more", lambda number: number >= 1]
Positive = Annotated[float, "a number above 0", lambda number: number > 0]
Share = Annotated[float, "a number from 0 to below 1", lambda number: 0 <= number < 1]
Signed = Annotated[float, "a number", lambda _: True]
Settings = SimpleNamespace

# The machine. Every training recipe takes these beside its own.
device: str = "auto"  # cuda, cuda:N, mps or cpu; auto takes the first of them that exists
dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of the arithmetic; trained weights stay float32
compile: bool | None = None  # torch.compile; by default for training on CUDA, or on a CPU if it repays the wait
activation_checkpointing: bool = False  # recompute each layer in the backward pass: slower, in far less memory
shard: bool = False  # split the weights and optimizer state among the GPUs (FSDP2), for a model too large for one
max_vram_gib: Positive | None = None  # the most GPU memory that each process may take
seed: int = 1337  # of the initial weights, the order of the data, dropout and sampling
tracker: Literal["none", "tensorboard", "wandb"] = "none"  # also report the log to tensorboard or wandb


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the remedy; no traceback is shown."""

    exit_code = 1

    def _render_traceback_(self) -> list[str]:  # IPython's hook: a notebook shows only the message too
        return [printable(f"error: {self}")]


# Model ================================================================================================================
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

    def rope_speeds(self, device: torch.device | None = None) -> Tensor:
        """By what angle each pair of a head's channels turns from one position to the next."""
        pairs = torch.arange(0, self.head_dim, 2, device=device, dtype=torch.float32)
        speeds = 1.0 / self.rope_theta ** (pairs / self.head_dim)
        if self.rope_scaling:  # slow pairs are slowed by `factor`, fast ones are kept, and those between are blended
            factor, low, high, original_context = self.rope_scaling
            kept = ((speeds * original_context / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
            speeds = speeds * (kept + (1 - kept) / factor)
        return speeds


class _Block(nn.Module):
    """`mask` keeps packed documents apart, and `memory` is for generation. In plain pretraining both are None."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_layernorm = _RMSNorm(config.n_embd, config.norm_eps)
        self.self_attn = _Attention(config)
        self.post_attention_layernorm = _RMSNorm(config.n_embd, config.norm_eps)
        self.mlp = _SwiGLU(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, rope: tuple[Tensor, Tensor], mask: _Mask, memory: _Memory | None) -> Tensor:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), rope, mask, memory))
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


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

    def forward(self, x: Tensor, rope: tuple[Tensor, Tensor], mask: _Mask, memory: _Memory | None) -> Tensor:
        q, k, v = (proj(x).unflatten(-1, (-1, self.head_dim)) for proj in (self.q_proj, self.k_proj, self.v_proj))
        q, k = _rotate(self.q_norm(q), *rope), _rotate(self.k_norm(k), *rope)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # to [row, head, token, head_dim]
        if memory:
            k, v = memory.keys.index_copy_(2, memory.slots, k), memory.values.index_copy_(2, memory.slots, v)
        mixed = _attend(q, k, v, mask, self.dropout if self.training else 0.0)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class _SwiGLU(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = _Linear(config.n_embd, config.d_ff, bias=False)
        self.up_proj = _Linear(config.n_embd, config.d_ff, bias=False)
        self.down_proj = _Linear(config.d_ff, config.n_embd, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


def _rope_table(config: ModelConfig, positions: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """Cosines and sines. Their angles are always float32: bfloat16 cannot tell position 256 from 257."""
    angles = positions[:, :, None, None] * config.rope_speeds(positions.device)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each pair (i, i + head_dim / 2). `sin` carries the sign: negative in the first half."""
    return torch.addcmul(x * cos.to(x.dtype), x.roll(x.size(-1) // 2, -1), sin.to(x.dtype))


class LanguageModel(nn.Module):
    """What `Run` and `generate` ask of a model. Ours is `Transformer`; any other is wrapped in a thin subclass."""

    architecture: str  # tells a checkpoint's reader how to rebuild the model
    vocab_size: int
    context: int  # the most tokens that it reads at once

    def __init__(self) -> None:
        super().__init__()
        self.criterion = CrossEntropy()
        self._is_sharded = False
        # Under LoRA: each weight's exact value, and its change
        self._frozen: dict[Tensor, tuple[Tensor, _LoRA | None]] = {}

    @property
    def network(self) -> nn.Module:
        """The module whose weights a checkpoint holds."""
        return self

    @property
    def blocks(self) -> Sequence[nn.Module]:
        """The layers: the unit of compiling and of activation checkpointing."""
        lists = [module for module in self.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
        return list(max(lists, key=count_parameters, default=[]))

    @property
    def head(self) -> Tensor | None:
        """The output matrix."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """The checkpoint's `config`: plain values from which the model can be built again."""
        raise NotImplementedError

    def for_training(self, seq_len: int, dropout: float = 0.0, *, packed: bool = False) -> LanguageModel:
        """These weights, ready for rows of `seq_len`, which hold several documents each if `packed`."""
        if seq_len > self.context:
            raise UserError(f"--seq_len={seq_len} is above this model's context of {self.context}: lower it.")
        if dropout:
            raise UserError("--dropout applies only to our own architecture: leave it out, or set it in the model.")
        return self

    def cast(self, precision: torch.dtype) -> LanguageModel:
        """Converts the weights in place. Unlike `to`, it spares buffers: they often hold RoPE's angles."""
        for weight in self.parameters():
            weight.data = weight.data.to(precision)
        return self

    def hidden(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        """What the output matrix reads."""
        raise NotImplementedError

    def to_device(self, batch: Batch, device: torch.device) -> Batch:
        return batch.to(device)

    def loss(self, batch: Batch) -> Tensor:
        """The sum of the losses of the batch's targets. docs/architecture.md shows how to put in another."""
        states = self.hidden(batch.inputs, batch.positions).flatten(0, 1).index_select(0, batch.scored)
        return _ChunkedLoss.apply(states, self.head, batch.scored_ids, self.criterion, torch.is_grad_enabled())

    def next_logits(self, ids: Tensor, positions: Tensor | None, cache: KVCache) -> Tensor:
        """The logits that follow each row. `ids` are whole rows, padded on the left where `positions` are given."""
        if positions is None:
            return self(ids)[0][:, -1]
        rows = [row[None, -1 - last :] for row, last in zip(ids, positions[:, -1].tolist(), strict=True)]
        return torch.cat([self(row)[0][:, -1] for row in rows])

    def _hot_spots(self) -> Sequence[nn.Module]:
        """Compiling a layer at a time takes the wait of one layer, and lets the all-reduce overlap the rest."""
        return self.blocks

    def flops_per_token(self, seq_len: int) -> int:
        """Of training, as MFU counts them: 6 for each weight that is multiplied, not looked up; 4 if it is frozen."""
        tables = {m.weight for m in self.modules() if isinstance(m, nn.Embedding) and m.weight is not self.head}
        return sum((4 + 2 * weight.requires_grad) * weight.numel() for weight in set(self.parameters()) - tables)


class Transformer(LanguageModel):
    """Hugging Face's Qwen3 with `qk_norm` and its Llama without, down to the names of the weights.

    Only the weights are exported. If you change what a layer computes, other runtimes will still compute theirs.
    """

    architecture = "stockpot"

    def __init__(self, config: ModelConfig, weights: Mapping[str, Tensor] | None = None) -> None:
        """Initialises a new model, or adopts `weights` without copying them."""
        super().__init__()
        self.config, self.vocab_size, self.context = config, config.vocab_size, config.seq_len
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(config.vocab_size, config.n_embd), freeze=False)
        self.layers = nn.ModuleList(_Block(config) for _ in range(config.n_layer))
        self.norm = _RMSNorm(config.n_embd, config.norm_eps)
        self.lm_head = None if config.tie_embeddings else _Linear(config.n_embd, config.vocab_size, bias=False)
        self._is_primed = False
        if weights is None:
            self._initialise()
        else:
            load_weights(self, weights, assign=True)

    def _initialise(self) -> None:
        """Every layer starts as the identity and the first prediction is uniform, so no warm-up is needed."""
        for name, module in self.named_modules():  # norms, and any of torch's layers that you add, keep their own start
            if module is self.embed_tokens:
                nn.init.normal_(module.weight, std=0.02 if self.config.tie_embeddings else 0.8)
            elif module is self.lm_head:
                nn.init.normal_(self.head, std=0.001)
            elif isinstance(module, _Linear) and name.endswith(("o_proj", "down_proj")):
                nn.init.zeros_(module.weight)
            elif isinstance(module, _Linear):
                nn.init.normal_(module.weight, std=module.in_features**-0.5)

    @property
    def head(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def describe(self) -> dict[str, Any]:
        return asdict(self.config)

    def for_training(self, seq_len: int, dropout: float = 0.0, *, packed: bool = False) -> Transformer:
        return Transformer(replace(self.config, seq_len=max(seq_len, self.context), dropout=dropout), self.state_dict())

    def flops_per_token(self, seq_len: int) -> int:
        config = self.config  # attention counts in full, though half of it is masked: so do PaLM, nanoGPT and llm.c
        return super().flops_per_token(seq_len) + 12 * config.n_layer * config.n_head * config.head_dim * seq_len

    def hidden(self, ids: Tensor, positions: Tensor | None = None, cache: KVCache | None = None) -> Tensor:
        n_cached = cache.length if cache else 0
        needs_mask = positions is not None or n_cached > 0  # without one, SDPA is faster
        if positions is None:
            positions = torch.arange(n_cached, n_cached + ids.size(1), device=ids.device)[None]
        memories = cache._admit(self, ids) if cache else [None] * len(self.layers)
        return self._run_layers(ids, positions, visible_keys(positions, memories[0]) if needs_mask else None, memories)

    def _run_layers(self, ids: Tensor, positions: Tensor, mask: _Mask, memories: Sequence[_Memory | None]) -> Tensor:
        x, dtype = self.embed_tokens(ids), _matmul_dtype(self.head)
        if _is_all_16_bit(ids.device, dtype):
            x = x.to(dtype)  # the residual stream: half the bytes to move in every layer
        rope = _rope_table(self.config, positions, dtype)
        for layer, memory in zip(self.layers, memories, strict=True):
            x = layer(x, rope, mask, memory)
        return self.norm(x)

    def forward(
        self, idx: Tensor, targets: Tensor | None = None, positions: Tensor | None = None, cache: KVCache | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """All the logits and the mean loss, as in nanoGPT. Training calls `loss`, which needs far less memory."""
        logits = F.linear(self.hidden(idx, positions, cache), self.head)
        return logits, None if targets is None else F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    def next_logits(self, ids: Tensor, positions: Tensor | None, cache: KVCache) -> Tensor:
        ids, positions = ids[:, cache.length :], None if positions is None else positions[:, cache.length :]
        if ids.size(1) == 1:
            return cache._decode(self, ids, torch.full_like(ids, cache.length) if positions is None else positions)
        return _project(self.hidden(ids, positions, cache)[:, -1], self.head)


def get_model(config: Mapping[str, Any]) -> Transformer:
    """A new model from a checkpoint's `config`, or from any mapping with the shape settings in it."""
    return Transformer(ModelConfig.of(config))


def count_parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


# Loss =================================================================================================================
class _ChunkedLoss(torch.autograd.Function):
    """The output matrix and the loss in one, a chunk of tokens at a time, so the logits never exist all at once.
    A chunk's gradients are taken while its logits are at hand, which saves computing them again on the way back.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, criterion: Any, with_grad: bool) -> Tensor:
        states, matrix = hidden.to(_matmul_dtype(weight)), weight.to(_matmul_dtype(weight))
        hidden_grad = torch.empty_like(hidden) if with_grad else None
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if with_grad and weight.requires_grad else None
        total = torch.zeros((), device=hidden.device)
        chunk = 512 if hidden.is_cpu else 1024 * math.ceil(2**17 / len(weight))  # in a CPU's cache; enough for a GPU
        for start in range(0, len(targets), chunk):
            part = slice(start, start + chunk)
            losses, grad = criterion(states[part] @ matrix.T, targets[part], with_grad)
            total += losses.sum()
            if hidden_grad is not None:
                hidden_grad[part] = grad @ matrix
            if weight_grad is not None:
                weight_grad += grad.T @ states[part]
        ctx.save_for_backward(hidden_grad, weight_grad)
        ctx.scaled_by = criterion.grad_scale if states.dtype == torch.float16 else 1
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad = (g if g is None else g * (scale / ctx.scaled_by) for g in ctx.saved_tensors)
        return hidden_grad, weight_grad, None, None, None


class CrossEntropy(nn.Module):
    """Each token's loss and, if asked, its gradient with respect to the logits."""

    def __init__(self) -> None:
        super().__init__()
        self.grad_scale = torch.tensor(1.0)  # keeps small gradients above float16's zero; a float would recompile

    def forward(self, logits: Tensor, targets: Tensor, with_grad: bool) -> tuple[Tensor, Tensor | None]:
        log_probs = logits.float().log_softmax(-1)
        losses = -log_probs.gather(1, targets[:, None])
        if not with_grad:
            return losses, None
        # The gradient is the softmax, less 1 at the target. That entry goes in last, so that compiled code never stores
        # the rest in float32.
        grad, at_target = log_probs.exp_(), torch.expm1(-losses)
        if logits.dtype == torch.float16:
            grad, at_target = grad * self.grad_scale, at_target * self.grad_scale
        return losses, grad.to(logits.dtype).scatter_(1, targets[:, None], at_target.to(logits.dtype))


# Optimizer ============================================================================================================
_NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5
# For small steps, of which those five would take a third. Each is the minimax fit to 1 over what the one before leaves
# (Amsel et al., 2025), with 3% to spare for rounding. Together they take 0.02..1 to 0.89..1.11.
_QUICK_NEWTON_SCHULZ = [(7.5069, -20.3128, 14.0726), (3.1690, -2.2500, 0.4403), (2.2174, -1.5318, 0.3710)]


class OptimizerConfig(NamedTuple):
    """What the optimizer takes beside the settings. A run stores it, and resumes with the one that it began with."""

    lr_multiples: dict[str, float]  # by group of weights; 1 for a group that is left out
    momentum: float = 0.95  # Muon's
    quick_newton_schulz: bool = False
    normuon: bool = False  # give each neuron's updates the same size (Li et al., 2025)


def _default_optimizer(model: LanguageModel, settings: Settings) -> OptimizerConfig:
    """For a recipe that gives none. Runs that stored none go on with these values, so they must never change."""
    if isinstance(model, Transformer) and model._is_primed:
        multiples = {"muon": 4.0, "embedding": 30.0, "head": 2.0, "norms": 10.0}
        return OptimizerConfig(multiples, 0.9, quick_newton_schulz=settings.global_tokens < 2**15)
    is_new = isinstance(model, Transformer) and not settings.base
    return OptimizerConfig({"muon": 3.0, "embedding": 100.0, "head": 4.0, "norms": 5.0} if is_new else {})


class _Optimizer:
    """Muon (Jordan et al., 2024) for the hidden matrices and torch's fused AdamW for the rest, or AdamW for all.

    Not a `torch.optim.Optimizer`: constructing one imports the compiler, which doubles the time to the first step.
    """

    def __init__(self, model: LanguageModel, settings: Settings, dtype: torch.dtype, config: OptimizerConfig) -> None:
        self.settings, self.dtype, self.config = settings, dtype, config
        self.groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self.state: dict[str, dict[str, Tensor]] = {}  # by the weight's name
        for name, weight in _trained_weights(model).items():
            owner = model.get_submodule(name.rpartition(".")[0])
            if weight.ndim < 2:
                group = "norms"
            elif weight is model.head:
                group = "head"
            elif isinstance(owner, nn.Embedding):
                group = "embedding"
            elif settings.optimizer == "muon" and weight.ndim == 2 and name.endswith(".weight"):
                group = "muon"
            else:
                group = "matrices"
            self.groups[group][name] = weight
        self.rates = {group: config.lr_multiples.get(group, 1.0) for group in self.groups}

    @torch.no_grad()
    def step(self, lr: float, skip: Tensor) -> None:
        """Changes nothing if `skip` is true, whatever the gradients hold."""
        if skip.is_mps and skip:  # its fused AdamW cannot be told to
            return
        for group, members in self.groups.items():
            weights = {name: weight for name, weight in members.items() if weight.grad is not None}
            # Weights shrink by `lr` times the decay. By the group's rate, the embedding would soon be wiped out.
            decay = 0.0 if group == "norms" else self.settings.weight_decay / self.rates[group]
            (self._muon if group == "muon" else self._adamw)(weights, lr * self.rates[group], decay, skip)

    def _adamw(self, weights: Mapping[str, Any], rate: float, decay: float, skip: Tensor) -> None:
        for name, weight in weights.items():
            if name not in self.state:
                zeros = partial(torch.zeros_like, weight)
                self.state[name] = {"mean": zeros(), "square": zeros(), "step": _own_part(weight).new_zeros(())}
        own, grads = [_own_part(w) for w in weights.values()], [_own_part(w.grad) for w in weights.values()]
        means, squares, steps = ([_own_part(self.state[n][key]) for n in weights] for key in ("mean", "square", "step"))
        adamw(
            own, grads, means, squares, [], steps,
            lr=rate, beta1=self.settings.beta1, beta2=self.settings.beta2, eps=1e-10, weight_decay=decay,
            fused=True, found_inf=None if skip.is_mps else skip.float(), amsgrad=False, maximize=False,
        )  # fmt: skip

    def _muon(self, weights: Mapping[str, Any], lr: float, decay: float, skip: Tensor) -> None:
        """Matrices of one shape are stacked, so the host launches as many kernels for 100 layers as for one."""
        by_shape, momentum, moves = defaultdict(list), self.config.momentum, (~skip).float()
        for name, weight in weights.items():
            by_shape[weight.shape].append(name)
            if name not in self.state:
                self.state[name] = {"mean": torch.zeros_like(weight)}
                if self.config.normuon:  # it starts at the mean square of an orthogonal matrix
                    start = _own_part(weight).new_full((len(weight), 1), 1 / max(weight.shape))
                    self.state[name]["square"] = _split_like(weight, start)
        kept, shrink, blend = 1 - moves * (1 - momentum), 1 - moves * (lr * decay), moves * 0.05
        stride = moves * (-0.2 * lr)  # 0.2 is the size of AdamW's updates, so both take the same `lr`
        for shape, names in by_shape.items():
            own, means = [_own_part(weights[n]) for n in names], [_own_part(self.state[n]["mean"]) for n in names]
            grads = torch.stack([_own_part(weights[n].grad) for n in names]).masked_fill_(skip, 0)  # [matrix, out, in]
            each_grad = grads.unbind()
            torch._foreach_mul_(means, kept)
            torch._foreach_add_(means, each_grad, alpha=1 - momentum)
            torch._foreach_lerp_(each_grad, means, momentum)  # Nesterov's look ahead
            updates = grads.copy_(self._directions(grads, shape))
            inverse_rms: float | Tensor = max(shape) ** 0.5
            if self.config.normuon:
                squares = [_own_part(self.state[name]["square"]) for name in names]
                mean_square = torch.stack(squares).lerp_(updates.square().mean(2, keepdim=True), blend)
                torch._foreach_copy_(squares, mean_square.unbind())
                inverse_rms = (mean_square + 1e-12).rsqrt()  # [matrix, out, 1]
            updates *= inverse_rms * stride
            torch._foreach_mul_(own, shrink)
            torch._foreach_add_(own, each_grad)  # which are views of `updates`

    def _directions(self, grads: Tensor, shape: torch.Size) -> Tensor:
        """Orthogonalises a stack. Each rank does its share of the matrices, and gets the rest from the others."""
        polynomials = _QUICK_NEWTON_SCHULZ if self.config.quick_newton_schulz else _NEWTON_SCHULZ
        mine = _own_chunk(_all_chunks(grads, 1, shape[0]) if self.settings.shard else grads, 0)
        mine = mine.div_(torch.linalg.vector_norm(mine, dim=(1, 2), keepdim=True) + 1e-20).to(self.dtype)
        directions = _all_chunks(_orthogonalise(mine, polynomials), 0, len(grads))
        return _own_chunk(directions, 1) if self.settings.shard else directions  # a shard is a chunk of the rows

    @property
    def n_bytes(self) -> int:
        """Of its state, once every weight has one."""
        return sum((4 if name == "muon" else 8) * w.numel() for name in self.groups for w in self.groups[name].values())

    def whole_state(self, host: torch.device | None) -> dict[str, dict[str, Tensor]]:
        """Under `shard` it is gathered to the host. Every rank must ask; one that names none only lends its parts."""

        def whole(tensor: Tensor) -> Tensor:
            return _all_parts(tensor).to(host or "meta") if self.settings.shard else tensor

        return {name: {key: whole(tensor) for key, tensor in own.items()} for name, own in self.state.items()}

    def restore(self, stored: Mapping[str, Mapping[str, Tensor]], device: torch.device) -> None:
        """Takes on the state that rank 0 has read."""
        weights = {name: weight for members in self.groups.values() for name, weight in members.items()}
        shapes = {name: {key: tensor.shape for key, tensor in own.items()} for name, own in stored.items()}
        for name, own in _from_each_rank(shapes)[0].items():
            tensors = stored.get(name) or {key: torch.empty(shape) for key, shape in own.items()}
            self.state[name] = {k: _split_like(weights[name], _from_first_rank(t, device)) for k, t in tensors.items()}


def _orthogonalise(x: Tensor, polynomials: Sequence[tuple[float, float, float]]) -> Tensor:
    """Moves the singular values of a stack of matrices, each of norm 1, close to 1 (Newton-Schulz)."""
    is_tall = x.size(1) > x.size(2)
    for a, b, c in polynomials:  # each takes s to a s + b s^3 + c s^5
        gram = torch.bmm(x.mT, x) if is_tall else torch.bmm(x, x.mT)
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if is_tall else torch.baddbmm(x, factor, x, beta=a)
    return x


def _trained_weights(model: nn.Module) -> dict[str, Any]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


# Schedule: the size of a step, the end of the run, and the rate on the way ============================================
_BUDGETS = ("max_steps", "tokens", "epochs", "time_limit_min")
_WSD_DECAY_SHARE = 0.7


@dataclass
class _State:
    """All that resuming needs beside tensors and the log. It is the same on every rank."""

    step: int = 0
    rows: int = 0  # the position in the data
    elapsed_s: float = 0.0
    step_s: float = 0.0  # how long a step takes
    pause_s: float = 0.0  # the longest time spent between two steps, on evaluating, sampling and saving
    best_loss: float = math.inf
    stale_evals: int = 0  # since the best one
    validated_on: str = ""  # a digest of the rows that gave `best_loss`
    loss_scale: float = 1.0
    bad_steps: int = 0  # in a row, with a loss or gradient that is not finite
    ended_epoch: bool = False  # whether the last step did
    is_midway: bool = False  # saved in haste: the step is taken, but not what follows it, such as an evaluation


class _Schedule:
    """Resolves the batch and budget settings, and writes what it derives back into them."""

    def __init__(self, settings: Settings, epoch_rows: int, rows_that_fit: int, state: _State) -> None:
        self.settings, self.state = settings, state
        wanted_rows = max(world_size(), settings.global_tokens // settings.seq_len)
        if settings.batch_size or settings.grad_accum_steps:
            fill_in(settings, batch_size=min(rows_that_fit, wanted_rows // world_size()))
            fill_in(settings, grad_accum_steps=max(1, wanted_rows // (settings.batch_size * world_size())))
            self.step_rows = settings.batch_size * settings.grad_accum_steps * world_size()
        else:  # exactly the step that was asked for, on any number of ranks: a last batch may be short
            self.step_rows, rank_rows = wanted_rows, math.ceil(wanted_rows / world_size())
            settings.grad_accum_steps = math.ceil(rank_rows / rows_that_fit)
            settings.batch_size = math.ceil(rank_rows / settings.grad_accum_steps)
        settings.global_tokens = self.step_rows * settings.seq_len

        # `epochs` cuts the last step short rather than start on the next epoch.
        self.row_limit = math.ceil(round(settings.epochs * epoch_rows, 6)) if settings.epochs else sys.maxsize
        rows = min(self.row_limit, math.ceil(settings.tokens / settings.seq_len) if settings.tokens else sys.maxsize)
        steps = state.step + math.ceil((rows - state.rows) / self.step_rows) if rows < sys.maxsize else math.inf
        self.steps: float = min(steps, settings.max_steps or math.inf)
        self.limit_s = 60 * (settings.time_limit_min or math.inf)

        self.warms_by_clock = settings.warmup_steps is None
        fill_in(settings, warmup_steps=int(min(100, self.steps / 10)))
        fill_in(settings, min_lr=settings.lr / 10 if settings.schedule == "cosine" else 0.0)
        if settings.min_lr > settings.lr:
            raise UserError(f"--min_lr={settings.min_lr:g} is above --lr={settings.lr:g}: lower it.")

    @property
    def time_share(self) -> float:
        """How much of the time for steps is gone. Two pauses are kept back: one may come just before the last step."""
        reserve = 2 * (self.state.pause_s + self.state.step_s)
        return self.state.elapsed_s / max(self.limit_s - reserve, 1e-9)

    def rows_from(self, start: int) -> range:
        return range(start, min(start + self.step_rows, self.row_limit))

    def warm_up_share(self, step: int) -> float:
        """Above 1 once the warm-up is over. One that the user did not set takes at most a tenth of a time limit."""
        by_steps = step / self.settings.warmup_steps if self.settings.warmup_steps else math.inf
        return max(by_steps, 10 * self.time_share) if self.warms_by_clock else by_steps

    def rate(self) -> float:
        """The rate of the coming step."""
        settings, step = self.settings, self.state.step
        step_share = (step - settings.warmup_steps) / max(1, self.steps - settings.warmup_steps)
        done = min(1.0, max(step_share, self.time_share))
        height = {
            "wsd": min(1.0, (1 - done) / _WSD_DECAY_SHARE),
            "cosine": (1 + math.cos(math.pi * done)) / 2,
            "constant": 1.0,
        }[settings.schedule]
        return min(1.0, self.warm_up_share(step + 1)) * (settings.min_lr + height * (settings.lr - settings.min_lr))

    @property
    def is_stale(self) -> bool:
        return 0 < self.settings.patience <= self.state.stale_evals

    def end_reason(self) -> str | None:
        if self.state.step >= self.steps:
            return "the budget is spent"
        if self.time_share >= 1:
            return "the time is up"
        return f"no gain in {self.state.stale_evals} evaluations" if self.is_stale else None


def has_budget(settings: Settings) -> bool:
    """Whether the user gave a budget, which then displaces the recipe's own."""
    return any(getattr(settings, name) is not None for name in _BUDGETS)


def planned_steps(settings: Settings, epoch_rows: int | None) -> tuple[float, int]:
    """The steps that the budget allows, a time limit aside, and the rows in each. Without `epoch_rows`, epochs too."""
    trial = Settings(**vars(settings) | {"epochs": settings.epochs if epoch_rows else None})
    schedule = _Schedule(trial, epoch_rows or 0, 2**16 // settings.seq_len + 1, _State())
    return schedule.steps, schedule.step_rows


def planned_rows(settings: Settings, epoch_rows: int | None, n_parameters: int, machine: str) -> float:
    """The most rows that a run can take, so that no more data is read than that. Infinite if only an epoch tells."""
    steps, step_rows = planned_steps(settings, epoch_rows)
    top_flops = world_size() * {"cuda": 1e15, "mps": 1e13}.get(machine, 2.5e11 * torch.get_num_threads())
    by_clock = 60 * (settings.time_limit_min or math.inf) * top_flops / (6 * n_parameters * settings.seq_len)
    by_epochs = settings.epochs * epoch_rows if settings.epochs and epoch_rows else math.inf
    return min(steps * step_rows, by_clock + step_rows, by_epochs)


def power_of_two_below(number: float) -> int:
    return 2 ** int(math.log2(max(1, number)))


# Rows: the data, as a pure function of (seed, row number) =============================================================
IGNORE = -100  # in place of a target that is not trained on


class Row(NamedTuple):
    """Arrays of `seq_len` integers each."""

    inputs: np.ndarray
    targets: np.ndarray  # the token that follows each input, or IGNORE
    positions: np.ndarray | None = None  # restart at 0 with each document, which then sees only itself


class Rows(Protocol):
    """An endless sequence of rows. The first `len(rows)` are one epoch; later epochs repeat them in new orders.

    Rows that read only part of a source may also have an `origin`: a digest of all of it, which resuming checks.
    Rows that are quicker to read together may have torch's `__getitems__`, from a list of numbers to a list of rows.
    """

    @property
    def fingerprint(self) -> str:
        """Changes with the content, but not with where it is stored."""

    def __len__(self) -> int: ...

    def __getitem__(self, number: int) -> Row: ...


def read_rows(rows: Any, numbers: Sequence[int]) -> list[Row]:
    are_together = len(numbers) > 0 and hasattr(type(rows), "__getitems__")
    return rows.__getitems__(numbers) if are_together else [rows[number] for number in numbers]


class Batch(NamedTuple):
    """Rows stacked for one forward pass."""

    inputs: Tensor
    targets: Tensor
    positions: Tensor | None
    scored: Tensor  # flat indices of the targets, found on the host: on a GPU that search would force a sync

    @classmethod
    def of(cls, rows: Sequence[Row], *, pin: bool = False) -> Batch:
        inputs, targets = np.array([row.inputs for row in rows]), np.array([row.targets for row in rows])
        positions = None
        if any(row.positions is not None for row in rows):
            positions = np.array([np.arange(len(r.inputs)) if r.positions is None else r.positions for r in rows])
        batch = cls._make([inputs, targets, positions, np.flatnonzero(targets != IGNORE)])
        return batch._map(lambda array: torch.from_numpy(array).pin_memory() if pin else torch.from_numpy(array))

    @property
    def scored_ids(self) -> Tensor:
        return self.targets.flatten()[self.scored]

    def _map(self, change: Callable[[Any], Tensor]) -> Batch:
        return Batch._make(None if part is None else change(part) for part in self)

    def to(self, device: torch.device) -> Batch:
        return self._map(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))


def _own_batches(rows: Rows, numbers: range, settings: Settings, device: torch.device) -> Iterator[Batch]:
    """This rank's share of those rows. Rows with no targets fill it up, so that all ranks make the same passes."""
    size, mine = settings.batch_size, numbers[rank() :: world_size()]
    for start in range(0, math.ceil(len(numbers) / world_size()), size):
        chosen = read_rows(rows, mine[start : start + size])
        if len(chosen) < size:
            chosen += [rows[numbers.start]._replace(targets=np.full(settings.seq_len, IGNORE))] * (size - len(chosen))
        yield Batch.of(chosen, pin=device.type == "cuda")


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
        self._seq_len, self._stride, self._vocab_size = seq_len, stride or seq_len, vocab_size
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
        """The ids from each start on, and which are targets: [start, width]. Past the last token there are none."""
        pieces = []
        for row, start in enumerate(starts):
            at, stop = start, min(start + width, self.n_tokens)
            while at < stop:
                index = bisect_right(self._starts, at) - 1
                count = min(stop, self._starts[index + 1]) - at
                pieces.append((self._spans[index], at - self._starts[index], count, row * width + at - start))
                at += count
        ids, mask = read_pieces(pieces, len(starts) * width)
        if ids.min() < 0 or ids.max() >= self._vocab_size:
            worst = ids.argmin() if ids.min() < 0 else ids.argmax()
            path = next(span.path for span, _, count, place in pieces if worst < place + count)
            raise UserError(
                f"{path} holds the id {ids[worst]}, outside the vocabulary of {self._vocab_size}: "
                "give its --tokenizer, a larger --vocab_size or the right --token_dtype."
            )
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


# Run: the one training step, and what happens around it ===============================================================
_MAX_BAD_STEPS = 10


class Run:
    """One training run: accumulation, precision, clipping, schedule, logging, saving, resuming and stopping.

    A recipe's `main` shows its use. Under torchrun every rank must make the same calls. `on_start` is called before a
    new run, but not a resumed one, and `on_save` whenever last.pt is written in good order. `snapshots` is how many
    more copies of the weights the disk should have room for. With `background_saves`, what `record` and the loop write
    is sure to be on the disk only once the loop has ended. `choices` are plain values for last.pt to keep.
    """

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer | None,
        rows: Rows,
        settings: Settings,
        on_save: Callable[[Run], object] | None = None,
        *,
        on_start: Callable[[], object] = lambda: None,
        snapshots: float = 0,
        background_saves: bool = False,
        optimizer_config: OptimizerConfig | None = None,
        choices: Mapping[str, Any] | None = None,
    ) -> None:
        fill_in(settings, weight_decay=0.1, beta1=0.8, beta2=0.95)  # for a recipe that borrows pretrain.py's settings
        self.model, self.tokenizer, self.settings = model, tokenizer, settings
        self._optimizer_config, self._choices = optimizer_config, dict(choices or {})
        self._writer, self._background_saves = _Writer(), background_saves
        self.device = pick_device(settings.device)
        self._rows, self._on_save, self._on_start, self._snapshots = rows, on_save, on_start, snapshots
        self._engine = _Engine(model, settings, self.device)
        self._folder = _RunFolder(settings, _identify_run(model, tokenizer, rows, settings))
        self._log = _Log(self._folder.path / "log.csv")
        self._state = _State(loss_scale=2.0**16 if self._engine.precision == torch.float16 else 1.0)
        self._cleanup = ExitStack()
        self._loader = ThreadPoolExecutor(1, initializer=_set_up_thread, initargs=(self.device,))
        self._host = torch.device("cpu") if rank() == 0 else None  # where whole weights are gathered to be written
        self._validated_on: set[str] = set()
        self._signals, self._agreed_signal = _Signals(self._rescue), 0  # as this rank got it, and as all ranks know it
        self._save_due = self._has_stopped = self._is_evaluating = False
        self._unsaved: _State | None = None  # the state to save in haste, if there is progress and the weights fit it
        self._steady = threading.RLock()  # held while the weights change or last.pt is written
        # By this rank's own clock
        self._started_at = self._step_ended_at = self._saved_at = time.monotonic()
        self._pause_s = self._save_s = 0.0

    # The loop and the step --------------------------------------------------------------------------------------------

    @property
    def step(self) -> int:
        """How many steps are done."""
        return self._state.step

    @property
    def is_over(self) -> bool:
        """Whether no step is left to take."""
        return self._schedule.end_reason() is not None

    @property
    def _is_finished(self) -> bool:
        return self.is_over and not self._state.is_midway

    def __iter__(self) -> Iterator[int]:
        """Yields the number of each step to take, and logs and saves after it."""
        if getattr(self.settings, "tracker", None) in ("tensorboard", "wandb") and rank() == 0:
            self._cleanup.callback(self._log.track(self.settings).close)
        if self._is_finished:
            ways_on = "--patience=0" if self._schedule.is_stale else "A larger budget"
            say(f"This run is finished: {self._schedule.end_reason()}. {ways_on} goes on; --overwrite starts afresh.")
            return
        if threading.current_thread() is threading.main_thread():
            self._cleanup.enter_context(self._signals.caught())
        if not self.is_over:
            self._upcoming = self._loader.submit(self._load_step, self._state.rows)
            self._engine.start(self._upcoming.result()[0])
        while not self._is_finished:
            yield self.step if self._state.is_midway else self.step + 1
            self._after_step()
        took, best = timedelta(seconds=round(self._elapsed_s())), self._folder.path / "best.pt"
        finished = f"Finished at step {self.step} after {took}: {self._schedule.end_reason()}."
        self.say(f"{finished} Best val_loss {self._folder.best_loss:.4f}, in {best}.")

    def train_step(self) -> None:
        """Takes the next rows and updates the weights once."""
        state, started, rate = self._state, time.monotonic(), self._schedule.rate()
        if state.is_midway:  # stopped between a step and its evaluation, so only that is left to do
            state.is_midway = False
            return
        batches, numbers = self._upcoming.result(), self._schedule.rows_from(state.rows)
        self._upcoming = self._loader.submit(self._load_step, numbers.stop)  # a thread reads the next rows meanwhile
        torch.manual_seed(int(digest(f"{self.settings.seed} {state.step} {rank()}")[:15], 16))  # for dropout

        # Forward and backward. Only when the ranks meet is the count of targets known, so the step's size stands in.
        scale, own_targets = state.loss_scale / self.settings.global_tokens, sum(len(b.scored) for b in batches)
        own_loss = self._engine.backward(batches, scale, self._between_passes)
        grads = [_own_part(weight.grad) for weight in self._engine.model.parameters() if weight.grad is not None]
        squares = nn.utils.get_total_norm(grads).square() / (1 if self.settings.shard else world_size())

        # The ranks meet. From their sums come the mean loss, and the factor that makes the gradient that mean's.
        sums = _sum_on_device(self.device, loss=own_loss, n_targets=own_targets, squares=squares, **self._news(started))
        loss, to_mean = sums["loss"] / sums["n_targets"], 1 / (scale * sums["n_targets"])
        grad_norm = sums["squares"].sqrt() * to_mean
        read = _read_later(sums | {"loss": loss, "grad_norm": grad_norm})

        # The update. The device itself clips, or skips, so the host never makes it wait for a decision.
        clipping = ((self.settings.grad_clip or math.inf) / grad_norm).clamp(max=1)
        torch._foreach_mul_(grads, (to_mean * clipping).float())
        with self._steady:
            self._unsaved = None  # half an update must never be saved
            self._optimizer.step(rate, skip=~(loss + grad_norm).isfinite())
            self._engine.model.zero_grad()
            measured = self._take_stock(read())  # the optimizer's work keeps the device busy meanwhile
            self._count_step(numbers, measured | {"lr": rate}, started)

    def _count_step(self, numbers: range, measured: Mapping[str, float], started: float) -> None:
        state = self._state
        state.ended_epoch = numbers.stop // len(self._rows) > state.rows // len(self._rows)
        state.step, state.rows, self._step_ended_at = state.step + 1, numbers.stop, time.monotonic()
        self._report(measured, speed=len(numbers) * self.settings.seq_len / (self._step_ended_at - started))
        self._unsaved = replace(state, is_midway=True)

    def _load_step(self, start: int) -> list[Batch]:
        return list(_own_batches(self._rows, self._schedule.rows_from(start), self.settings, self.device))

    def _news(self, started: float) -> dict[str, float]:
        """What the ranks tell each other in each step: any signal, and rank 0's clock."""
        now, leads = time.monotonic(), rank() == 0
        save_interval = min(max(120, 50 * self._save_s), 1800)  # so that saving takes about 2% of a run
        return {
            "interrupted": self._signals.number == signal.SIGINT,
            "terminated": self._signals.number == signal.SIGTERM,
            "elapsed_s": leads * self._elapsed_s(),
            "step_s": leads * (now - started),
            "pause_s": leads * self._pause_s,
            "save_due": leads and now - self._saved_at > save_interval,
        }

    def _take_stock(self, sums: Mapping[str, float]) -> dict[str, float]:
        """Takes in the news and how the step went. Returns what it measured, unless it was skipped."""
        state = self._state
        state.elapsed_s, state.pause_s = sums["elapsed_s"], max(state.pause_s, sums["pause_s"])
        state.step_s = min(sums["step_s"], 1.5 * state.step_s or math.inf)  # one stall says little of the next step
        self._agreed_signal = signal.SIGINT if sums["interrupted"] else signal.SIGTERM if sums["terminated"] else 0
        self._save_due = bool(sums["save_due"])
        if not math.isfinite(sums["loss"] + sums["grad_norm"]):
            if sums["n_targets"]:
                self._note_bad_step(sums["loss"])
            return {}
        state.bad_steps = 0
        if self._engine.precision == torch.float16 and (state.step + 1) % 1000 == 0:
            state.loss_scale *= 2
        return {"train_loss": sums["loss"], "grad_norm": sums["grad_norm"]}

    def _note_bad_step(self, loss: float) -> None:
        state = self._state
        if self._engine.precision == torch.float16 and math.isfinite(loss) and state.loss_scale > 2:
            state.loss_scale /= 2  # an overflow is how the right scale is found
            return
        state.bad_steps += 1
        if state.bad_steps >= min(_MAX_BAD_STEPS, self._schedule.steps):
            raise UserError(
                f"the loss or gradient was not finite for {state.bad_steps} steps in a row: go on from the last save "
                "with a lower --lr or --dtype=float32; if that fails too, give best.pt as the --base of a new run."
            )
        self.say(f"step {state.step + 1} is skipped: its loss or gradient is not finite")

    def _after_step(self) -> None:
        every, keep_every = self.settings.save_every, self.settings.keep_every
        scheduled = self._save_due if every is None else every > 0 and self.step % every == 0
        self._log.flush()
        if self._writer.latest.done():
            self._writer.latest.result()  # a write that failed stops the run at once
        if keep_every and self.step % keep_every == 0:
            self._write(self._folder.path / f"step_{self.step}.pt", wait=False)
        if self._agreed_signal and not self.is_over:
            with self._steady:
                self._save_last()  # first: the grace period may be short
                self._call_on_save()
                self._writer.latest.result()
                _from_each_rank(None)  # if a rank left sooner, torchrun would stop the one that writes
                raise self._interruption(self._agreed_signal)
        if self.is_over or self._is_timing_step or (scheduled and not self._state.bad_steps):
            self._call_on_save()  # first: if it is cut short, a resumed run comes here again
            self._save_last(wait=self.is_over or self._is_timing_step)
        self._pause_s = max(self._pause_s, time.monotonic() - self._step_ended_at)

    @property
    def _is_timing_step(self) -> bool:
        """Under a time limit the first step is followed by all that follows the last, to learn how long it takes."""
        return self.step == 1 and self._schedule.limit_s < math.inf

    def due(self, every: int) -> bool:
        """True each `every` steps (0: never), after the last step, and at the end of each of a few long epochs."""
        schedule, epoch_steps = self._schedule, len(self._rows) / self._schedule.step_rows
        horizon = self.step if math.isinf(schedule.steps) else schedule.steps
        few_and_long = horizon < 11 * epoch_steps and epoch_steps >= 10
        ends_epoch = self._state.ended_epoch and few_and_long and schedule.steps - self.step > 1
        return ends_epoch or self.is_over or self._is_timing_step or (every > 0 and self.step % every == 0)

    # Evaluating, sampling, reporting ----------------------------------------------------------------------------------

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode, at the run's precision. Under `shard` it gathers the weights, so every rank must enter."""
        if self._is_evaluating:
            yield
            return
        try:
            self._is_evaluating = True
            self.model.eval()
            with self._engine.gathered(self.device), torch.no_grad(), self._engine.autocast(), without_cudnn():
                yield
        finally:
            self._is_evaluating = False
            self.model.train()

    def evaluate(self, rows: Rows) -> dict[str, float]:
        """`val_loss` and, given a tokenizer, bits per byte, on the first `eval_tokens` of the rows."""
        count = min(len(rows), math.ceil(self.settings.eval_tokens / self.settings.seq_len) or len(rows))
        self._validated_on.add(f"{rows.fingerprint} {count}")
        losses, n_targets, n_bytes = [], 0, 0
        with self.evaluating():
            for batch in _own_batches(rows, range(count), self.settings, self.device):
                self._between_passes()
                losses.append(self.model.loss(self.model.to_device(batch, self.device)))
                n_targets += len(batch.scored)
                n_bytes += self.tokenizer.count_bytes(batch.scored_ids) if self.tokenizer else 0
        own = {"loss": sum(map(float, losses)), "n_targets": n_targets, "n_bytes": n_bytes}
        sums = _read_later(_sum_on_device(self.device, **own))()
        if not sums["n_targets"]:
            raise UserError("the validation rows hold no targets: check --val_data, or raise --eval_tokens.")
        per_byte = {"val_bpb": sums["loss"] / math.log(2) / sums["n_bytes"]} if sums["n_bytes"] else {}
        return {"val_loss": sums["loss"] / sums["n_targets"]} | per_byte

    def record(self, metrics: Mapping[str, float]) -> None:
        """Logs the metrics. A `val_loss` among them counts toward patience, and the lowest is kept as best.pt."""
        state, loss = self._state, metrics.get("val_loss")
        self._log.add(state.step, {**metrics, **self._position()})
        self.say(f"step {state.step}  " + "  ".join(f"{name} {value:.4f}" for name, value in metrics.items()))
        if loss is None or state.step == 0:  # best.pt is never the untrained model
            return
        validated_on = digest(*sorted(self._validated_on), getattr(self.settings, "best_on", ""))
        if state.validated_on not in ("", validated_on):
            warn("the validation data or --eval_tokens changed, so losses so far no longer compete for best.pt.")
            state.best_loss = self._folder.best_loss = math.inf
        state.validated_on = validated_on
        if loss < state.best_loss:
            state.best_loss, state.stale_evals = loss, 0
        elif self._schedule.warm_up_share(state.step) > 1:
            state.stale_evals += 1
        if loss < self._folder.best_loss:
            self._write(self._folder.path / "best.pt", wait=False, val_loss=loss)
            self._folder.best_loss = loss

    def show_samples(
        self, prompts: Sequence[str], max_new_tokens: int = 64, encode: Callable[[str], list[int]] | None = None
    ) -> None:
        """Prints a continuation of each prompt or, given a format's `encode`, the response to it."""
        if self.tokenizer is None or not prompts:
            return
        prompt_ids, seed = list(map(encode or self.tokenizer.encode_prompt, prompts)), self.settings.seed
        with self.evaluating():
            if rank() > 0:
                return
            steps = list(generate(self.model, self.tokenizer, prompt_ids, max_new_tokens, Sampler(), seed))
        for prompt, ids in zip(prompts, zip(*steps, strict=True), strict=True):
            text = self.tokenizer.decode([i for i in ids if i is not None], continues=bool(prompt))
            text = f"{prompt}\n-> {text.lstrip()}" if encode else prompt + text
            self.say(f"sample at step {self.step}:\n  | " + text.replace("\n", "\n  | "))

    def history(self, column: str) -> list[float]:
        """A column of log.csv, without its empty cells."""
        return [float(cell) for row in self._log.rows if (cell := row.get(_column_name(column)))]

    def say(self, text: str) -> None:
        """Prints without breaking the progress bar."""
        self._log.erase_bar()
        say(text)

    def _elapsed_s(self) -> float:
        return time.monotonic() - self._started_at

    def _position(self) -> dict[str, float]:
        return {"elapsed_s": round(self._elapsed_s(), 2), "tokens": self._state.rows * self.settings.seq_len}

    def _report(self, measured: Mapping[str, float], speed: float) -> None:
        state, schedule = self._state, self._schedule
        left_s = max(0, min((schedule.steps - state.step) * state.step_s, schedule.limit_s - state.elapsed_s))
        total = f"/{schedule.steps}" if schedule.steps < math.inf else ""
        loss = f"{measured['train_loss']:.4f}" if "train_loss" in measured else "none"
        mfu = speed / self._peak_speed if self._peak_speed else None
        pace = f"{speed:,.0f} tok/s" + (f"  MFU {mfu:.0%}" if mfu else "")
        line = f"step {state.step}{total}  loss {loss}  {pace}  ETA {timedelta(seconds=round(left_s))}"
        self._log.draw_bar(max(state.step / schedule.steps, schedule.time_share), line)
        if state.step == 1 or self.due(self.settings.log_every):
            machine = {"tok_per_s": round(speed), "peak_gib": _peak_gib(self.device), "mfu": mfu}
            self._log.add(state.step, {**measured, **machine, **self._position()})
            if not self._log.live:
                say(f"{line}  lr {measured['lr']:.2e}")

    # Saving and stopping ----------------------------------------------------------------------------------------------

    def save(self, path: str | Path) -> None:
        """Writes the present weights as a checkpoint that samples on its own."""
        self._write(Path(path))

    def write_later(self, write: Callable[[], object]) -> None:
        """Calls `write` in turn with the run's own files: with `background_saves`, while training goes on."""
        self._writer.write(self.step, write, wait=not self._background_saves)

    def _write(self, path: Path, keep_old_as: Path | None = None, *, wait: bool = True, **extras: Any) -> None:
        with self._engine.gathered(self._host):
            if rank() > 0:
                return
            weights = host_weights(self.model)
            if not all(weight.isfinite().all() for weight in self.model.parameters()):
                raise UserError(f"the weights are no longer finite, so {path} is left as it was: try a lower --lr.")
        saved = {
            FORMAT_KEY: _FORMAT_VERSION if "resume" in extras else 1,  # weights alone are stored as they always were
            "architecture": self.model.architecture,
            "config": self.model.describe(),
            "model": weights,
            "step": self.step,
            "tokenizer": self.tokenizer and asdict(self.tokenizer),
            "optimizer": self.settings.optimizer,
            "run": self._folder.identity,
        } | extras
        wait = wait or not self._background_saves
        if not wait:  # the next step changes the tensors. The cache keeps tied weights one.
            on_host = partial(Tensor.to, device="cpu", copy=self.device.type == "cpu")
            saved = tree_map_only(Tensor, lru_cache(None)(on_host), saved)

        def write() -> None:
            with write_atomically(path, keep_old_as=keep_old_as) as file:
                torch.save(saved, file)

        self._writer.write(self.step, write, wait=wait)

    def _call_on_save(self) -> None:
        if self._on_save:
            with self._engine.gathered(self._host):
                self._on_save(self)

    def _save_last(self, state: _State | None = None, *, wait: bool = True) -> None:
        """Until the run is finished, the save before this one stays, as previous.pt, in case last.pt is damaged."""
        with self._steady:
            state = state or self._state
            # Otherwise the last pause is forgiven: counted, it could end the run on resuming, with no last evaluation.
            elapsed_s = self._elapsed_s() if self.is_over and not state.is_midway else state.elapsed_s
            resume = {
                "state": asdict(replace(state, elapsed_s=elapsed_s)),
                "optimizer": self._optimizer.whole_state(self._host),
                "optimizer_config": self._optimizer_config and self._optimizer_config._asdict(),
                "primed": isinstance(self.model, Transformer) and self.model._is_primed,
                "choices": self._choices,
                "dtype": self.settings.dtype,
                "log": dumps(self._log.rows),
                "tracker_id": self._log.tracker_id,
            }
            if self.model._frozen:
                resume["lora"] = {name: weight.detach() for name, weight in _trained_weights(self.model).items()}
            self._write(self._folder.path / "last.pt", self._folder.path / "previous.pt", wait=wait, resume=resume)
            self._unsaved, self._saved_at = None, time.monotonic()
            self._save_s = self._saved_at - self._step_ended_at

    def _save_in_haste(self) -> None:
        """Saves the last whole step, though the next one, or an evaluation, is under way."""
        with self._steady:
            self._writer.latest.result()
            if self._unsaved and not self._unsaved.bad_steps:
                self._save_last(self._unsaved)

    def _rescue(self) -> _Interrupted | None:
        """From another thread, when a signal is overdue. The other ranks stay, as rank 0's device may wait for them."""
        with self._steady:
            if rank() > 0 or self.settings.shard or self._has_stopped:
                return None
            try:
                self._save_in_haste()
            except UserError as error:
                return _Interrupted(f"error: {error}", self._signals.number)
            return self._interruption(self._signals.number)

    def _between_passes(self) -> None:
        """Gives way to a signal that is overdue. A sharded run needs all ranks to save, so they ask each other."""
        with self._steady:  # waits for a rescue: on a GPU, each of its copies would queue behind our passes
            pass
        may_be_slow = self.settings.shard and (self._state.step_s > _GRACE_S or self._is_evaluating)
        if may_be_slow and (number := max(_from_each_rank(self._signals.number * self._signals.is_overdue))):
            self._save_in_haste()
            _from_each_rank(None)
            raise self._interruption(number)

    def _interruption(self, signal_number: int) -> _Interrupted:
        self._has_stopped = True
        saved = " and saved" * (self.step > 0 and self._unsaved is None)
        message = f"Stopped{saved} at step {self.step}. Run the same command to resume."
        return _Interrupted(message + " Leave out --overwrite." * self.settings.overwrite, signal_number)

    # Starting and ending ----------------------------------------------------------------------------------------------

    def __enter__(self) -> Run:
        with ExitStack() as cleanup:
            cleanup.enter_context(_explain_failures())
            cleanup.callback(self._folder.close)
            self._start()
            cleanup.enter_context(self._loader)
            cleanup.enter_context(self._writer)
            cleanup.callback(self._engine.stop)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._log.erase_bar()
        if error[0] is None:
            with self._cleanup:
                if self._unsaved:  # the recipe broke out of its loop
                    self._log.flush()
                    self._save_last()
                self._writer.latest.result()
                if self._is_finished and rank() == 0:
                    discard(self._folder.path / "previous.pt")
                self._engine.gather(torch.device("cpu"))  # the caller gets its model back whole
            if self._signals.number:
                raise _Interrupted("The signal came as the run ended. All is saved.", self._signals.number)
            return
        if not self._has_stopped or self._signals.is_overdue:
            atexit.unregister(_leave_ranks)  # the others may be in a collective, and leaving would wait for them
        self._writer.shutdown()  # while a second Ctrl-C can still cut it short
        self._writer = _Writer()  # even after a write has failed, the steps since are worth saving
        has_failed = isinstance(error[1], Exception) and not self._has_stopped
        if has_failed and self._unsaved and rank() == 0 and not self.settings.shard:
            with suppress(Exception):  # the first error is the one to show
                self._save_in_haste()
            if not self._unsaved:
                warn(f"the run failed, but is saved at step {self.step}: the same command resumes it.")
        self._cleanup.__exit__(*error)

    def _start(self) -> None:
        settings, model, device = self.settings, self.model, self.device
        lora_rank = getattr(settings, "lora_rank", 0)
        settings.device, settings.dtype = str(device), str(self._engine.precision).removeprefix("torch.")
        settings.shard &= _is_distributed()
        if settings.shard and lora_rank:
            raise UserError("under --lora_rank there is next to no optimizer state to split: leave out --shard.")
        _set_up_device(device, settings.max_vram_gib)
        is_restart = any(_from_each_rank(int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))))
        _agree_with_first_rank(self._folder.identity, settings)
        # On a CPU the optimizer adopts the loaded tensors, and a mapped file would stay in memory with them.
        saved = _on_first_rank(partial(self._folder.open, mmap=device.type != "cpu", is_restart=is_restart)) or {}
        model.cast(torch.float32).train()
        self._restore_progress(saved)

        fitting = min(_from_each_rank(_rows_that_fit(model, settings, device)))
        self._schedule = _Schedule(settings, len(self._rows), fitting, self._state)
        fill_in(settings, compile=_from_each_rank(_compiling_pays(model, self._schedule, device))[0])
        memory = _estimate_memory(model, settings, device)
        if lora_rank:
            torch.manual_seed(settings.seed)
            held_in = torch.float32 if device.type == "cpu" else self._engine.precision
            _add_lora(model, lora_rank, settings.lora_alpha, held_in)
        if self.step:
            _restore_weights(model, saved, device)
        self._engine.place()
        config = _from_each_rank(self._optimizer_config)[0] or _default_optimizer(model, settings)  # cards may differ
        self._optimizer = _Optimizer(self._engine.model, settings, self._engine.precision, config)
        self._optimizer.restore(saved["resume"]["optimizer"] if saved else {}, device)

        copies = 3 * 4 * count_parameters(model) + self._optimizer.n_bytes  # best.pt, a snapshot and last.pt
        self._background_saves &= copies < bytes_available(settings, torch.device("cpu")) / 4
        _on_first_rank(self._prepare_folder)
        self._folder.best_loss = _from_each_rank(self._folder.best_loss)[0]
        _print_summary(self, memory)
        self._peak_speed = world_size() * _peak_flops(device) / max(1, model.flops_per_token(settings.seq_len))
        self._saved_at = time.monotonic()
        self._started_at = self._saved_at - self._state.elapsed_s

    def _restore_progress(self, saved: Mapping[str, Any]) -> None:
        progress = {key: value for key, value in saved.get("resume", {}).items() if key not in ("optimizer", "lora")}
        progress = _from_each_rank(progress)[0]
        if not progress:
            self._on_start()
            return
        first_scale, self._state = self._state.loss_scale, _State(**progress["state"])
        self._log.rows, self._log.tracker_id = loads(progress["log"]), progress.get("tracker_id", "")
        if progress["dtype"] != self.settings.dtype:
            self._state.loss_scale = first_scale
        stored = progress.get("optimizer_config")
        self._optimizer_config = stored and OptimizerConfig(**stored)
        if isinstance(self.model, Transformer):
            self.model._is_primed = progress.get("primed", False)
        if hasattr(self.settings, "prime"):
            self.settings.prime = progress.get("primed", False)

    def _prepare_folder(self) -> None:
        settings, steps, weights = self.settings, self._schedule.steps, 4 * count_parameters(self.model)
        if not self.is_over:
            kept = steps // settings.keep_every if settings.keep_every and steps < math.inf else 0
            # Two of last.pt and two of best.pt: the old one stays until the new one is whole.
            self._folder.check_room(4 * weights + 2 * self._optimizer.n_bytes, (kept + self._snapshots) * weights)
        self._folder.prepare()
        _write_settings(self._folder.path / "settings.json", settings, self.device)
        self._log.flush()


# Kernels: the fastest way to each of the model's sums, by device ======================================================
_Mask = Tensor | Callable[[Tensor, Tensor, Tensor], Tensor] | None  # or a kernel that needs none, from q, k and v
# On recent cards SDPA prefers cuDNN, which is the fastest. But it plans each new shape anew, and is reported to give
# NaN under a mask (pytorch 196678) and to corrupt decoding (193893).
without_cudnn = partial(sdpa_kernel, [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def visible_keys(positions: Tensor, memory: _Memory | None = None) -> Tensor:
    """A token at position p sees itself and the p tokens before it: one rule for packing, padding and caching."""
    keys = torch.arange(memory.keys.size(2) if memory else positions.size(1), device=positions.device)
    distance = (memory.slots if memory else keys)[:, None] - keys
    return (distance >= 0) & (distance <= positions[:, None, :, None])


def _is_all_16_bit(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the residual stream and the weights that FSDP gathers take `dtype` too. In float16, sums may overflow."""
    return device.type == "cuda" and dtype == torch.bfloat16


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: _Mask, dropout: float) -> Tensor:
    if callable(mask):
        return mask(q, k, v)
    if q.size(2) == 1:  # decoding: heads that share keys pose as several queries, so that the keys are read once
        stacked = q.reshape(len(q), k.size(1), -1, q.size(3))
        return F.scaled_dot_product_attention(stacked, k, v, mask, dropout).reshape(q.shape)
    if q.is_cpu and q.dtype == torch.bfloat16 and q.size(2) == k.size(2) <= 512:
        return _attend_by_matmul(q, k, v, mask, dropout)
    if q.is_cuda and (mask is not None or q.dtype != torch.bfloat16):
        # Only the flash kernel shares KV heads. Where it cannot run, sharing would select the slowest kernel.
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, enable_gqa=q.size(1) != k.size(1))


def _attend_by_matmul(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    """Attention spelled out: on short rows, 3 times as fast as the CPU's SDPA, which gains nothing from bfloat16."""
    rows, heads, length, size = q.shape
    if mask is None:
        mask = torch.ones(length, length, dtype=torch.bool).tril()
    scores = (q * size**-0.5).reshape(rows, k.size(1), -1, size) @ k.mT  # heads that share keys are stacked
    weights = (scores.view(rows, heads, length, length) + torch.where(mask, 0, -math.inf).to(q.dtype)).softmax(-1)
    return (F.dropout(weights, dropout).view_as(scores) @ v).view(q.shape)


def _project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (x.is_cpu and x.numel() == x.size(-1) and x.dtype == torch.float32):
        return F.linear(x, weight, bias)
    # For a single token the BLAS may use one thread, which cannot fill the memory bus. A batch goes to all of them.
    parts = math.gcd(len(weight), 64)
    y = torch.bmm(x.view(1, -1).expand(parts, 1, -1), weight.view(parts, -1, x.size(-1)).mT).view(*x.shape[:-1], -1)
    return y if bias is None else y + bias.to(y.dtype)


class _Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """The matrix is left to `Transformer._initialise`, or to the weights that are about to be loaded."""
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return _project(x, self.weight, self.bias)


class _RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)
        return normed.to(_matmul_dtype(x))  # once, where autocast would do it for each matrix that reads it


def _matmul_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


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
    embedding = F.pad(torch.cat([scale * before, noise], 1), (1, 0), value=constant)  # (vocab, width), of RMS 1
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


def _add_lora(model: LanguageModel, lora_rank: int, alpha: float, held_in: torch.dtype) -> None:
    """Frozen matrices are rounded to `held_in`. Their exact values stay on the host, for checkpoints."""
    inside = dict.fromkeys(module for block in model.blocks for module in block.modules())
    linears: list[Any] = [m for m in inside if type(m) in (_Linear, nn.Linear) or type(m).__name__ == "Conv1D"]
    if not linears:
        raise UserError("--lora_rank finds no linear layers in this model's blocks: leave it out.")
    for weight in model.parameters():
        model._frozen[weight] = weight.data.cpu(), None
        weight.requires_grad_(False).data = weight.data.to(held_in if weight.ndim > 1 else weight.dtype)
    for linear in linears:
        linear.lora = _LoRA(linear.weight, not isinstance(linear, nn.Linear), lora_rank, alpha)  # GPT-2's are (in, out)
        linear.register_forward_hook(_with_lora)
        model._frozen[linear.weight] = model._frozen[linear.weight][0], linear.lora
    for table in (module for module in model.modules() if isinstance(module, nn.Embedding)):
        table.register_forward_hook(lambda _table, _inputs, output: output.float())  # the residual stream's precision


def _with_lora(linear: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + linear.lora(inputs[0])


# A model of your own ==================================================================================================
class _UserModel(LanguageModel):
    """Adapts a module whose `forward(idx, targets=None)` returns `(logits, mean loss)`."""

    architecture = "model.py"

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

    def loss(self, batch: Batch) -> Tensor:
        # Which value its loss ignores is unknown, so it gets only real ids, and any masking is done here.
        logits, mean = self.module(batch.inputs, batch.targets.clamp(min=0))
        if logits is None and self._is_sharded:  # the second pass below, on one rank alone, would hang the others
            raise UserError("under --shard, your model's forward must return its logits beside the loss.")
        if len(batch.scored) == batch.targets.numel():
            return mean * len(batch.scored)
        if logits is None:  # then there is only torch's default to rely on
            return (self.module(batch.inputs, batch.targets)[1] if len(batch.scored) else mean) * len(batch.scored)
        return F.cross_entropy(logits.flatten(0, -2).float(), batch.targets.flatten(), reduction="sum")

    def forward(self, idx: Tensor, targets: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        return self.module(idx, targets)

    def _hot_spots(self) -> Sequence[nn.Module]:
        return [self.module]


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
    return module if isinstance(module, Transformer) else _UserModel(module, config, code_digest)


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
            marked = bare.backend.encode("a")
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
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_prompt(self, text: str) -> list[int]:
        """The ids that begin a training document with this text. With neither text nor BOS, the EOS before it."""
        ids = self.start_ids + self.encode([text.encode(errors="replace").decode()])[0]
        return ids or self.stop_ids[:1] or self.encode(["\n"])[0]

    def decode(self, ids: Sequence[int], *, continues: bool = False) -> str:
        """The text of ids. If they continue a text, a leading space is kept that SentencePiece would drop."""
        before = self.encode(["a"])[0] if continues else []
        return self.backend.decode([*before, *ids])[len(self.backend.decode(before)) :]


# Generation ===========================================================================================================
@dataclass(frozen=True)
class Sampler:
    """How the next token is chosen."""

    temperature: float = 0.8  # 0 is greedy
    top_k: int = 50  # 0 keeps all
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def _choose(self, logits: Tensor, history: Sequence[Sequence[int]], generator: torch.Generator) -> Tensor:
        if self.repetition_penalty != 1:
            for row, ids in zip(logits, history, strict=True):
                seen = row[list(ids)]
                row[list(ids)] = torch.where(seen > 0, seen / self.repetition_penalty, seen * self.repetition_penalty)
        if self.temperature == 0:
            return logits.argmax(-1)
        logits, likeliest = logits.topk(min(self.top_k or logits.size(1), logits.size(1)))
        probs = ((logits - logits[:, :1]) / max(self.temperature, 1e-30)).softmax(-1)
        probs[probs.cumsum(-1) - probs > self.top_p] = 0
        return likeliest.gather(1, torch.multinomial(probs, 1, generator=generator))[:, 0]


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


class _Memory(NamedTuple):
    """One layer's cached keys and values, and the slots among them that the new tokens take."""

    keys: Tensor
    values: Tensor
    slots: Tensor


class KVCache:
    """What a model has read. Ours decodes from it at fixed shapes, as a graph on CUDA, and fused if `compiled`."""

    def __init__(self, *, compiled: bool = False) -> None:
        self.length = 0
        self._compiled = compiled
        self._stores: list[Tensor] = []  # each layer's keys, then its values: [row, head, slot, head_dim]
        self._step: Callable[[], Tensor] | None = None  # decodes one token into these very stores
        self._inputs: list[Tensor] = []  # what it reads: ids, positions and slots
        self._foreign: Any = None  # where another architecture keeps its own
        self._row: list[int] = []  # the ids that were read, so that a later prompt can reuse those it begins with

    def _admit(self, model: Transformer, ids: Tensor, *, whole: bool = False) -> list[_Memory]:
        """Makes room for `ids`. The memories end with them, or are the `whole` stores, whose shape seldom changes."""
        config, start, stop = model.config, self.length, self.length + ids.size(1)
        if not self._stores or stop > self._stores[0].size(2):  # doubling makes the copies cheap, and new shapes few
            shape = (len(ids), config.n_kv_head, max(256, 2 * power_of_two_below(stop)), config.head_dim)
            grown = [ids.new_zeros(shape, dtype=_matmul_dtype(model.head)) for _ in range(2 * config.n_layer)]
            for old, new in zip(self._stores, grown, strict=False):
                new[:, :, :start] = old[:, :, :start]
            self._stores, self._step = grown, None
        self.length, slots = stop, torch.arange(start, stop, device=ids.device)
        stores = self._stores if whole else [store[:, :, :stop] for store in self._stores]
        return [_Memory(keys, values, slots) for keys, values in zip(stores[::2], stores[1::2], strict=True)]

    def _decode(self, model: Transformer, ids: Tensor, positions: Tensor) -> Tensor:
        memories = self._admit(model, ids, whole=True)
        if self._step:
            torch._foreach_copy_(self._inputs, [ids, positions, memories[0].slots])
            return self._step()
        ids, positions = (x.clone(memory_format=torch.contiguous_format) for x in (ids, positions))
        self._inputs, arguments = [ids, positions, memories[0].slots], (model, ids, positions, memories)
        try:
            step = partial(torch.compile(_decode, fullgraph=True) if self._compiled else _decode, *arguments)
            self._step = _as_cuda_graph(step, ids.device)
            return self._step()
        except RuntimeError as error:  # no compiler, or an edited layer that a graph cannot hold
            warn(f"compiling or capturing failed, so sampling runs without: {first_line(error)}")
            self._step, self._compiled = partial(_decode, *arguments), False
            return self._step()


def _decode(model: Transformer, ids: Tensor, positions: Tensor, memories: Sequence[_Memory]) -> Tensor:
    visible = visible_keys(positions, memories[0])
    mask = torch.where(visible, 0, -math.inf).to(memories[0].keys.dtype)  # once, where SDPA would in each layer
    return _project(model._run_layers(ids, positions, mask, memories)[:, 0], model.head)


def _as_cuda_graph(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Records the step's kernels, which then take one launch, and read and write the same memory each time."""
    if device.type != "cuda" or torch.is_autocast_enabled():  # its copies of the weights would be freed under a graph
        return step
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        step()  # libraries set themselves up in a first call, which cannot be recorded
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # other threads may go on
            output = step()

    def replay() -> Tensor:
        graph.replay()
        return output.clone()

    return replay


# Data on disk: finding files, and reading stretches of tokens =========================================================
_SPLIT_NAMES = {"train": "train", "test": "test"} | dict.fromkeys(["val", "valid", "validation", "dev"], "val")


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
        files: Any = [(span.path, span.header_bytes, by_dtype[span.dtype]), (span.mask_path, 0, mask)]
        try:
            for path, header_bytes, values in files if span.mask_path else files[:1]:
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
    """The files that a path, a folder or a glob names, or several with commas. Hidden files and caches are left out."""
    files = []
    for part in [pattern] if os.path.exists(pattern) else pattern.split(","):
        name = os.path.expanduser(part.strip())
        matches = [name] if os.path.exists(name) else glob.glob(name, recursive=True)
        if not matches:
            raise UserError(f"there is no file or folder {part!r}: check the path.")
        for match in sorted(matches):
            files += [] if os.path.isdir(match) else [Path(match)]
            for folder, folders, names in os.walk(match, followlinks=True):
                kept = [] if "CACHEDIR.TAG" in names else sorted(folders + names)
                kept = [entry for entry in kept if not entry.startswith((".", "~$", "__pycache__", "__MACOSX"))]
                folders[:] = [entry for entry in kept if os.path.isdir(os.path.join(folder, entry))]
                files += [Path(folder, entry) for entry in kept if entry not in folders]
    return list({path.resolve(): path for path in files}.values())


def split_of(path: Path) -> str | None:
    """Whether a file, or else its folder, is named for the "train", "val" or "test" split."""
    words = [*re.findall("[a-z]+", path.name.lower()), path.parent.name.lower()]
    return next((_SPLIT_NAMES[word] for word in words if word in _SPLIT_NAMES), None)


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


# Engine: the forward and backward passes, made fast ===================================================================
class _Engine:
    """Precision, compiling, activation checkpointing, DDP and FSDP. None of them changes what is computed."""

    def __init__(self, model: LanguageModel, settings: Settings, device: torch.device) -> None:
        self.model, self.settings, self.device = model, settings, device
        self.precision = pick_dtype(settings.dtype, device)
        self._objective: Any = _Objective(model)
        self._wrappers = ExitStack()
        self._shards: dict[Tensor, Tensor] = {}  # for each weight of the caller's model, the one that is trained

    def place(self) -> None:
        """Moves the weights to the device. Under `shard` they go to a twin, which becomes `self.model`. The caller's
        model is then hollow, but within `gathered`. So all that evaluates, samples, saves or exports gets a plain
        model, and may use it on one rank alone.
        """
        if not self.settings.shard:
            self.model.to(self.device)
            return
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        plain, mesh = self.model, dist.init_device_mesh(self.device.type, (world_size(),))
        uncopied: dict[int, Any] = {id(w): nn.Parameter(w.data, w.requires_grad) for w in plain.parameters()}
        self.model = deepcopy(plain, uncopied | {id(buffer): buffer for buffer in plain.buffers()})
        self._objective, self.model._is_sharded = _Objective(self.model), True
        gathered_as = self.precision if _is_all_16_bit(self.device, self.precision) else None
        policy = MixedPrecisionPolicy(gathered_as, reduce_dtype=torch.float32, cast_forward_inputs=False)
        try:
            for module in (*self.model.blocks, self._objective):
                fully_shard(module, mesh=mesh, mp_policy=policy)
        except ValueError as error:
            raise UserError(f"this model cannot be sharded ({first_line(error)}): leave out --shard.") from None
        self._shards = dict(zip(plain.parameters(), self.model.parameters(), strict=True))
        for weight in self._shards:
            weight.data = torch.full((), math.nan, device=self.device).expand(weight.shape)

    def gather(self, device: torch.device | None) -> None:
        """Fills a hollow model. Every rank must call it; one that names no device only lends its parts."""
        for weight, shard in self._shards.items():
            whole = _all_parts(shard)
            if device:
                weight.data = whole.to(device)

    @contextmanager
    def gathered(self, device: torch.device | None) -> Iterator[None]:
        before = {weight: weight.data for weight in self._shards}
        try:
            self.gather(device)
            yield
        finally:
            for weight, data in before.items():
                weight.data = data

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.precision, cache_enabled=not self.settings.shard)  # of all weights

    def backward(
        self, batches: Sequence[Batch], scale: float, before_pass: Callable[[], None] = lambda: None
    ) -> Tensor:
        """Returns the summed loss, and leaves `scale` times its gradient, summed over the ranks, in the weights."""
        scale *= world_size()  # DDP and FSDP average
        if self.precision == torch.float16:
            self.model.criterion.grad_scale = torch.full((), scale, device=self.device)
        total = torch.zeros((), device=self.device)
        for batch in batches:
            before_pass()
            syncs = batch is batches[-1] or not isinstance(self._objective, nn.parallel.DistributedDataParallel)
            is_unmasked = isinstance(self.model, Transformer) and batch.positions is None  # others make their own masks
            attention_kernels = nullcontext() if is_unmasked else without_cudnn()
            with nullcontext() if syncs else self._objective.no_sync(), attention_kernels:
                with self.autocast():
                    loss = self._objective(self.model.to_device(batch, self.device))
                (loss * scale).backward()
            total += loss.detach()
        return total

    def start(self, batch: Batch) -> None:
        if self.settings.compile:
            self._compile(batch)
        if not self.settings.compile:
            self._recompute_blocks()
        if _is_distributed() and not self.settings.shard:
            self._objective = nn.parallel.DistributedDataParallel(
                self._objective,
                gradient_as_bucket_view=True,
                find_unused_parameters=not isinstance(self.model, Transformer),
            )
            self._rehearse(batch)  # DDP regroups its buckets after one pass, which would change a resumed run's bits

    def stop(self) -> None:
        """Leaves the model as plain as it came."""
        self._wrappers.close()
        self.model.zero_grad()

    def _compile(self, batch: Batch) -> None:
        try:
            torch.compiler.reset()
            self._wrap(self.model._hot_spots(), torch.compile)
            self._wrap([self.model.criterion], _compiled_for_any_count)
            self._recompute_blocks()
            self._rehearse(batch)  # a missing compiler shows only in the first forward or backward pass
            self._wrappers.enter_context(torch._dynamo.config.patch(suppress_errors=True))  # for shapes yet to come
        except Exception as error:
            if is_out_of_memory(error):
                raise
            warn(f"torch.compile failed, so training runs without it: {first_line(error)}")
            self.settings.compile = False
            self.stop()

    def _recompute_blocks(self) -> None:
        if self.settings.activation_checkpointing:
            self._wrap(self.model.blocks, partial(partial, recompute, use_reentrant=False))

    def _wrap(self, modules: Sequence[Any], wrap: Callable[[Any], Any]) -> None:
        """Wraps each module's forward in place, so weights keep their names. Evaluation and sampling go around it."""

        def forward(module: nn.Module, plain: Any, wrapped: Any, *args: Any, **kwargs: Any) -> Any:
            return (wrapped if module.training else plain)(*args, **kwargs)

        for module in modules:
            self._wrappers.callback(setattr, module, "forward", module.forward)
            module.forward = partial(forward, module, module.forward, wrap(module.forward))

    def _rehearse(self, batch: Batch) -> None:
        self.backward([batch], 1.0)
        self.model.zero_grad()


class _Objective(nn.Module):
    """Makes the loss a forward pass, which is where DDP and FSDP expect every weight to be used."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> Tensor:
        return self.model.loss(batch)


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


def _compiling_pays(model: LanguageModel, schedule: _Schedule, device: torch.device) -> bool:
    """The compiler takes about a minute and saves about a quarter of the time, so five must be left to run."""
    if device.type == "mps" or (device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0)):
        return False
    settings, state = schedule.settings, schedule.state
    flops = (schedule.steps - state.step) * settings.global_tokens * model.flops_per_token(settings.seq_len)
    by_work = flops / expected_flops(device, model.describe().get("n_embd", 1024))
    return min(by_work, schedule.limit_s - state.elapsed_s) > 300


# Machine: device and precision ========================================================================================
_PEAK_TFLOPS = {
    "B200": 2250, "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "GH200": 989,
    "L40S": 362, "A100": 312, "RTX 5090": 210, "RTX 4090": 165, "V100": 125, "L4": 121, "RTX 3090": 71, "T4": 65,
}  # fmt: skip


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
        choices = ", ".join([*present, *["mps"] * has_mps, "cpu"])
        raise UserError(f"this machine has no device {name!r}, only {choices}: change --device or --nproc_per_node.")
    return torch.device(name)


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """The fastest precision that the hardware really has, unless `name` gives one."""
    # Not is_bf16_supported(): it counts emulation, and so says yes on a T4.
    old_card = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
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
        share = min(1.0, (max_vram_gib or math.inf) * 2**30 / _gpu_bytes(device))
        torch.get_device_module(device).set_per_process_memory_fraction(share)
    if _is_distributed() and not dist.is_initialized():
        backend, gpu = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        dist.init_process_group(backend, store=meeting_store(), rank=rank(), world_size=world_size(), device_id=gpu)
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


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads" if device.type == "cpu" else "MPS"


def _peak_flops(device: torch.device) -> float:
    """The maker's figure for dense 16-bit matmuls, which MFU is a share of; 0 if unknown."""
    name = _device_name(device)
    return next((tflops * 1e12 for card, tflops in _PEAK_TFLOPS.items() if re.search(rf"\b{card}\b", name)), 0.0)


def expected_flops(device: torch.device, width: int) -> float:
    """Roughly the FLOP/s of training on all ranks. It is not measured, so that the same command plans the same run."""
    if device.type != "cuda":
        return world_size() * (1.5e12 if device.type == "mps" else 3e10 * torch.get_num_threads())
    peak = _peak_flops(device) or 1e12 * torch.cuda.get_device_properties(device).multi_processor_count
    return world_size() * peak * min(0.4, width / 2000)  # a narrow model waits for memory


# Ranks: what the processes of one run tell each other =================================================================
def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def _is_distributed() -> bool:
    return world_size() > 1


@lru_cache
def meeting_store() -> Any:
    """torchrun keeps its store when it restarts the ranks, which would then dial each other's old addresses.

    So rank 0 makes up a prefix, and gives it to each rank in answer to a word which that rank has just made up.
    """
    store, word = next(dist.rendezvous("env://"))[0], os.urandom(8).hex()
    if rank() > 0:
        store.set(f"asks/{rank()}", word)
        word = store.get(f"answer/{word}").decode()
        store.set(f"{word}/{rank()}", "heard")
    for other in range(1, world_size()) if rank() == 0 else ():
        while not store.check([f"{word}/{other}"]):
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", word)
            time.sleep(0.01)
    return dist.PrefixStore(word, store)


def _leave_ranks() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _sum_on_device(device: torch.device, **values: float | Tensor) -> dict[str, Tensor]:
    """Sums each value over the ranks, without waiting for the device."""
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


def _from_each_rank(value: Any) -> list[Any]:
    """Every rank's value. It waits for them all."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def _from_first_rank(tensor: Tensor, device: torch.device) -> Tensor:
    """Rank 0's tensor, on the device. The other ranks give any of the same shape."""
    tensor = tensor.to(device) if rank() == 0 else torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if world_size() > 1:
        dist.broadcast(tensor := tensor.contiguous(), 0)
    return tensor


def _on_first_rank(work: Callable[[], Any]) -> Any:
    """Only rank 0 does the work, so nodes need share no folder. If it is refused, they all are."""
    result, refusal = None, None
    try:
        result = work() if rank() == 0 else None
    except UserError as error:
        refusal = error
    if message := _from_each_rank(refusal and str(refusal))[0]:
        raise refusal or UserError(message)
    return result


def _own_chunk(whole: Tensor, dim: int) -> Tensor:
    """This rank's, cut as FSDP cuts: the last chunks may be short, or empty."""
    share = math.ceil(whole.size(dim) / world_size())
    start = min(rank() * share, whole.size(dim))
    return whole.narrow(dim, start, min(share, whole.size(dim) - start))


def _all_chunks(own: Tensor, dim: int, size: int) -> Tensor:
    """Joins every rank's `_own_chunk` into a whole of that size."""
    if not _is_distributed():
        return own
    padded = F.pad(own, [0, 0] * (own.ndim - 1 - dim) + [0, math.ceil(size / world_size()) - own.size(dim)])
    dist.all_gather(chunks := [torch.empty_like(padded) for _ in range(world_size())], padded)
    return torch.cat(chunks, dim).narrow(dim, 0, size)


# Under `shard`, weights, gradients and the optimizer's state are DTensors. These three pass a plain tensor through.
def _own_part(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "placements") else tensor


def _all_parts(tensor: Any) -> Tensor:
    """Every rank must ask."""
    return tensor.detach().full_tensor() if hasattr(tensor, "placements") else tensor


def _split_like(weight: Any, whole: Tensor) -> Tensor:
    if not hasattr(weight, "placements") or whole.ndim == 0:
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)


# Memory: an estimate, which chooses the default batch and warns before step 1 =========================================
def _bytes_needed(model: LanguageModel, settings: Settings, device: torch.device) -> tuple[float, float]:
    """What each process holds in any case, and for each row in a pass."""
    n_weights, is_16_bit = count_parameters(model), settings.dtype != "float32"
    widths = [sum(sum(w.shape) for w in block.parameters() if w.ndim == 2) for block in model.blocks] or [1]
    if lora_rank := getattr(settings, "lora_rank", 0):
        held: float = (2 if is_16_bit and device.type != "cpu" else 4) * n_weights + 16 * lora_rank * sum(widths)
    elif settings.shard:  # its part of what follows, and the whole weights while it evaluates
        held = (16 / world_size() + 4) * n_weights
    else:  # weights, gradients and two moments; autocast's copy; DDP's buckets
        held = (16 + 2 * is_16_bit + 4 * (world_size() > 1)) * n_weights
    per_token = 5 * (max(widths) + sum(widths) / 16 if settings.activation_checkpointing else sum(widths))
    if isinstance(model, _UserModel):
        per_token += 12 * model.vocab_size  # it holds all its logits
    overhead = 3 * 2**28 if device.type == "cpu" else 2**31  # torch itself, and the loss's chunk
    return held + overhead, per_token * settings.seq_len


def bytes_available(settings: Settings, device: torch.device) -> float:
    if device.type != "cpu":
        return min(_gpu_bytes(device), (settings.max_vram_gib or math.inf) * 2**30)
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    with suppress(OSError, ValueError):  # a container's limit
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _gpu_bytes(device: torch.device) -> int:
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


def _rows_that_fit(model: LanguageModel, settings: Settings, device: torch.device) -> int:
    """A cautious `batch_size`. A CPU gains nothing from more tokens than its caches hold."""
    if device.type == "cpu":
        return max(1, 2048 // settings.seq_len)
    held, per_row = _bytes_needed(model, settings, device)
    return max(1, int(min((0.8 * bytes_available(settings, device) - held) / per_row, 65536 / settings.seq_len)))


def _estimate_memory(model: LanguageModel, settings: Settings, device: torch.device) -> str:
    """For the summary. If the run will not fit, it warns at once, and names the least change with which it would."""
    available = bytes_available(settings, device)

    def needed(**changes: Any) -> float:
        trial = Settings(**vars(settings) | changes)
        held, per_row = _bytes_needed(model, trial, device)
        return held + trial.batch_size * per_row

    estimate = f"about {needed() / 2**30:.1f} GiB for each process, of {available / 2**30:.1f}"
    if needed() > available:
        smaller = [{"batch_size": settings.batch_size >> n} for n in range(1, settings.batch_size.bit_length())]
        larger_steps: list[dict[str, Any]] = [{}, *[{"shard": True}] * (world_size() > 1)]
        larger_steps += [{"lora_rank": 16}] * (not settings.shard) * hasattr(settings, "lora_rank")
        frugal = [{}, *smaller, {"batch_size": 1, "activation_checkpointing": True}]
        remedies = (step | more for step in larger_steps for more in frugal)
        flags = next((remedy for remedy in remedies if needed(**remedy) <= available), {})
        advice = " ".join(f"--{name}={value}".lower() for name, value in flags.items())
        advice = advice or "--shard over more GPUs, or " * (not getattr(settings, "lora_rank", 0)) + "a smaller model"
        warn(f"this run may not fit in memory: it needs {estimate}. Give {advice}.")
    return estimate


# Checkpoints ==========================================================================================================
FORMAT_KEY, _FORMAT_VERSION = "stockpot_format", 2


class Pretrained(NamedTuple):
    """A model with trained weights, and what is known about it."""

    model: LanguageModel
    tokenizer: Tokenizer | None
    optimizer: str | None = None  # what trained it, if we did
    is_hugging_face: bool = False

    def required_tokenizer(self, name: str) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError(f"{name} carries no tokenizer: give the one that it was trained with as --tokenizer.")
        return self.tokenizer

    def with_tokenizer(self, given: Tokenizer | None) -> Pretrained:
        """Takes a tokenizer if the model has none. One that does not fit is refused."""
        if given and self.tokenizer and given.vocabulary_digest != self.tokenizer.vocabulary_digest:
            raise UserError(
                "the model was trained with another tokenizer, which it carries: "
                "leave out --tokenizer, and make any token files with the model's own."
            )
        tokenizer = self.tokenizer or given
        if tokenizer and tokenizer.size > self.model.vocab_size:
            raise UserError(
                f"the tokenizer has {tokenizer.size} ids and the model only {self.model.vocab_size}: "
                "give the one that it was trained with as --tokenizer."
            )
        if given and not self.tokenizer and given.size < 0.9 * self.model.vocab_size - 64:
            warn(f"the tokenizer has only {given.size} ids and the model {self.model.vocab_size}: is it the right one?")
        return self._replace(tokenizer=tokenizer)


def load_checkpoint(path: str | Path, model_file: str = "") -> Pretrained:
    """The model in one of our checkpoints, or the best one in a run's folder."""
    path = Path(path)
    if path.is_dir():
        path = path / ("best.pt" if (path / "best.pt").exists() else "last.pt")
    return rebuild(read_checkpoint(path), model_file)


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
    return Pretrained(model.eval(), saved["tokenizer"] and Tokenizer(**saved["tokenizer"]), saved["optimizer"])


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], *, assign: bool = False) -> None:
    try:
        module.load_state_dict(weights, assign=assign)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip().replace("from checkpoint", "from the file")[:250]
        raise UserError(f"the saved weights do not fit the model ({cause}): is it the right file?") from None


def host_weights(model: LanguageModel, precision: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """The state dict on the CPU, with any LoRA merged, and with tied weights still one tensor."""

    def on_host(weight: Tensor) -> Tensor:
        exact, lora = model._frozen.get(weight, (weight.detach(), None))
        merged = exact + lora.change() if lora else exact
        return merged.to("cpu", precision if merged.is_floating_point() else merged.dtype)

    weights = model.network.state_dict(keep_vars=True)
    weights = {name: weight for name, weight in weights.items() if not (model._frozen and weight.requires_grad)}
    copies = {weight: on_host(weight) for weight in set(weights.values())}
    return {name: copies[weight] for name, weight in weights.items()}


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
        wanted = re.search(r"GLOBAL (\S+)", str(error))
        raise _ForeignFile(
            f"{path} is not a plain checkpoint: loading it would run code{f' ({wanted[1]})' if wanted else ''}. "
            "If you trust it, save its tensors alone."
        ) from None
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


def discard(path: Path) -> None:
    """Deletes a file, link or folder. A folder first loses its name, so that no half of it passes for the whole."""
    with _writing(path):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path if path.name[0] == "." else path.rename(path.with_name(f".{path.name}.old")))
        else:
            path.unlink(missing_ok=True)


# Resuming: which save a run goes on from, and what it may replace =====================================================
KAGGLE_INPUT = Path("/kaggle/input")
# What `overwrite` gives up, and what a killed run leaves half written
_RUN_FILES = re.compile(r"(best|last|previous|step_\d+|model_round_\d+)\.pt|step-\d{6}|latest")
_TENSORBOARD_FILES = "tensorboard/events.*.stockpot"
_LITTER = re.compile(rf"\.?({_RUN_FILES.pattern}|settings\.json)\.tmp|\.step-\d{{6}}\.old")


def _identify_run(model: LanguageModel, tokenizer: Tokenizer | None, rows: Rows, settings: Settings) -> dict[str, Any]:
    """What must stay the same for a run to go on. Files are known by their content, so they may move."""
    shape = {field.name: model.describe().get(field.name) for field in fields(ModelConfig)}
    glimpses = (weight.detach().flatten()[:256].float().cpu().numpy().tobytes() for weight in model.parameters())
    return shape | {
        "seq_len": settings.seq_len,
        "seed": settings.seed,
        "optimizer": settings.optimizer,
        "model": model.code_digest if isinstance(model, _UserModel) else model.architecture,
        "base": digest(*glimpses) if settings.base else None,
        "tokenizer": tokenizer and tokenizer.vocabulary_digest,
        "stride": getattr(settings, "stride", None),
        "lora_rank": (lora_rank := getattr(settings, "lora_rank", 0)),
        "lora_alpha": settings.lora_alpha if lora_rank else None,
        "data": rows.fingerprint,
        "data files": getattr(rows, "origin", ""),
    }


def _run_differences(was: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """A key that an older checkpoint lacks is taken as equal, but none of those had LoRA."""
    was, opaque = {"lora_rank": 0, **was}, ("model", "base", "tokenizer", "data", "data files")
    changed = [name for name, value in now.items() if was.get(name, value) != value]
    return ", ".join(name if name in opaque else f"{name} (was {was[name]}, now {now[name]})" for name in changed)


def _agree_with_first_rank(identity: Mapping[str, Any], settings: Settings) -> None:
    """Nodes read their own files. Their data must be the same, and the numbers that rank 0 derived hold for all."""
    numbers = {k: v for k, v in vars(settings).items() if type(v) in (int, float) and k != "max_vram_gib"}
    identities, all_numbers = zip(*_from_each_rank((identity, numbers)), strict=True)
    for number, theirs in enumerate(identities):
        if differences := _run_differences(identities[0], theirs):
            raise UserError(f"rank {number} differs from rank 0 in {differences}: give all nodes the same.")
    vars(settings).update(all_numbers[0])


class _RunFolder:
    """Decides where a run goes on from, and keeps it from harming what `out` already holds. Only rank 0 looks there."""

    def __init__(self, settings: Settings, identity: dict[str, Any]) -> None:
        self.settings, self.identity, self.path = settings, identity, Path(settings.out)
        self.resumed_from: Path | None = None
        self.best_loss = math.inf  # of best.pt, which may be newer than last.pt
        self._lock: IO[bytes] | None = None

    def open(self, mmap: bool, is_restart: bool) -> dict[str, Any]:
        """Takes the folder for this run. Returns the checkpoint to resume from, which is empty for a new run."""
        if (self.path / ".lock").exists():
            self._take_lock()
        self._overwrite_once(is_restart)
        saved = self._find_resume(mmap)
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
        """torchrun restarts the same command line, which must not give up what this launch itself has trained."""
        if self.settings.overwrite and (launch := os.environ.get("TORCHELASTIC_RUN_ID")):
            self.settings.overwritten_by = f"torchrun {os.getppid() if launch == 'none' else launch}"
            with suppress(OSError, ValueError):
                earlier = loads((self.path / "settings.json").read_bytes()).get("overwritten_by")
                self.settings.overwrite = not (is_restart and earlier == self.settings.overwritten_by)

    def _foreign(self, path: Path) -> UserError:
        return UserError(
            f"{path} is another program's, and stays: to go on from it, give --base={path} and another --out."
        )

    def _read_own(self, path: Path, mmap: bool = True) -> dict[str, Any]:
        try:
            saved = read_checkpoint(path, mmap=mmap)
        except _ForeignFile:
            raise self._foreign(path) from None
        if differences := _run_differences(saved["run"], self.identity):
            ways_out = "give another --out, or --overwrite" if self._holds(path) else "leave out --resume_from"
            raise UserError(f"{path} belongs to a run that differs in {differences}: {ways_out} to start afresh.")
        return saved

    def _find_resume(self, mmap: bool) -> dict[str, Any]:
        """The latest sound save in `out`, else in `resume_from`, else the furthest of this run's on Kaggle."""
        candidates = named_saves(self.settings) or self._on_kaggle()
        for path in candidates:
            with suppress(_DamagedFile):
                saved, self.resumed_from = self._read_own(path, mmap), path
                if "resume" not in saved:
                    raise UserError(f"{path} holds only weights: resume from a last.pt, or give this as --base.")
                if path.name == "previous.pt" and path != Path(self.settings.resume_from):
                    warn(f"{path.with_name('last.pt')} is damaged or gone: going back to step {saved['step']}.")
                return saved
        if candidates:
            raise UserError(
                f"{candidates[0]} is damaged, and there is no older save: restore it, or start a new run from the "
                "best.pt beside it, with --base and another --out."
            )
        return {}

    def _on_kaggle(self) -> list[Path]:
        steps = {}
        for path in kaggle_saves(self.settings):
            try:
                steps[path] = self._read_own(path)["step"]
            except UserError as error:
                warn(f"not resuming from there: {str(error).rpartition(':')[0]}.")
        return sorted(steps, key=steps.__getitem__, reverse=True)

    def _check(self) -> None:
        """Refuses, before anything is written, a folder in which this run would replace another's work."""
        base = Path(self.settings.base).resolve()
        if self.settings.base and (base == self.path.resolve() or (self._holds(base) and _RUN_FILES.match(base.name))):
            raise UserError(f"--base lies in --out={self.path}, where it could be replaced: give another --out.")
        if not self._holds(self.resumed_from):
            for path in sorted([*self.path.glob("*.pt"), *self.path.glob("step-*/")]):
                if _is_foreign(path):
                    raise self._foreign(path)
                if path.is_file() and not self.settings.overwrite:
                    self._read_own(path)
            if self.settings.overwrite:
                return
        self.best_loss = self._loss_of(self.path / "best.pt")
        if self.best_loss < math.inf and self.resumed_from is None:
            warn(f"{self.path} has no last.pt, so training starts again; best.pt stays until it is beaten.")

    def _loss_of(self, best: Path) -> float:
        try:
            return self._read_own(best)["val_loss"] if best.is_file() else math.inf
        except _DamagedFile:
            warn(f"{best} is damaged: the next evaluation writes a new one.")
            return math.inf

    def check_room(self, essential: float, snapshots: float) -> None:
        """Given the bytes that the run's files will take at most. Those that it has already count as room."""
        tops = [path for path in self.path.iterdir() if _RUN_FILES.fullmatch(path.name) or _LITTER.fullmatch(path.name)]
        files = [file for top in tops if not top.is_symlink() for file in (top, *top.glob("*")) if file.is_file()]
        disk = shutil.disk_usage(self.path)
        room = disk.free if disk.total else math.inf  # some network disks do not tell
        renewed = sum(file.stat().st_size for file in files if file.stem.startswith(("best", "last", "previous")))
        owned = sum(file.stat().st_size for file in files)
        if (missing := essential - room - (owned if self.settings.overwrite else renewed)) > 0:
            raise UserError(
                f"the disk of {self.path} lacks {missing / 2**20:,.0f} MiB for the checkpoints, which take up to "
                f"{essential / 2**20:,.0f}: make room, or give another --out."
            )
        if (missing := essential + snapshots - room - owned) > 0:
            warn(f"the disk of {self.path} lacks {missing / 2**20:,.0f} MiB for snapshots: make room, or keep fewer.")

    def prepare(self) -> None:
        """Clears litter and what `overwrite` gives up, and takes over the files of a run that is kept elsewhere."""
        last, source = self.path / "last.pt", self.resumed_from
        gives_up = self.settings.overwrite and not self._holds(source)
        for path in sorted(self.path.iterdir()):
            is_ours = _RUN_FILES.fullmatch(path.name) and gives_up and (path.is_symlink() or not _is_foreign(path))
            if is_ours or _LITTER.fullmatch(path.name):
                discard(path)
        for path in self.path.glob(_TENSORBOARD_FILES) if gives_up else ():
            discard(path)
        if source and not self._holds(source):
            if (loss := self._loss_of(source.with_name("best.pt"))) < self.best_loss:
                self._copy_in(source.with_name("best.pt"), "best.pt")
                self.best_loss = loss
            self._copy_in(source, last.name)
        elif source and source.name == "previous.pt":
            source.replace(last)  # or the next save would keep the damaged file, and drop this one

    def _holds(self, path: Path | None) -> bool:
        return path is not None and path.resolve().parent == self.path.resolve()

    def _copy_in(self, source: Path, name: str) -> None:
        with source.open("rb") as old, write_atomically(self.path / name) as new:
            shutil.copyfileobj(old, new)


def _saves_in(folder: Path) -> list[Path]:
    return [path for path in (folder / "last.pt", folder / "previous.pt") if path.is_file()]


def named_saves(settings: Settings) -> list[Path]:
    """Those in `out`, or else in `resume_from`, the latest first."""
    named = Path(settings.resume_from)
    given = (_saves_in(named) if named.is_dir() else [named]) if settings.resume_from else []
    if settings.resume_from and not any(path.is_file() for path in given):
        raise UserError(f"--resume_from: there is no last.pt at {named}: give the folder of a run that has saved.")
    return given if settings.overwrite else _saves_in(Path(settings.out)) or given


def kaggle_saves(settings: Settings) -> list[Path]:
    return [] if settings.overwrite else [*KAGGLE_INPUT.rglob("last.pt"), *KAGGLE_INPUT.rglob("previous.pt")]


def _is_foreign(path: Path) -> bool:
    """Whether a checkpoint or an exported folder lacks our mark. A file too damaged to tell is taken as ours."""
    if path.is_dir():
        return not any(b"stockpot" in config.read_bytes() for config in path.glob("config.json"))
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return not any(
            FORMAT_KEY.encode() in archive.read(name) for name in archive.namelist() if name.endswith("data.pkl")
        )
    return False


def _restore_weights(model: LanguageModel, saved: Mapping[str, Any], device: torch.device) -> None:
    """From rank 0's last.pt. Under LoRA the base comes from `base` again, since that file's own weights are merged."""
    if model._frozen:
        for name, weight in _trained_weights(model).items():
            weight.data.copy_(_from_first_rank(saved["resume"]["lora"][name] if saved else weight.data, device))
        return
    if saved:
        load_weights(model.network, saved["model"])
    if _is_distributed():
        for weight in model.network.state_dict().values():
            weight.copy_(_from_first_rank(weight, device))


# Log: log.csv, the screen and a tracker ===============================================================================
_FIRST_COLUMNS = ("iter", "train_loss", "val_loss", "lr", "elapsed_s", "tokens", "tok_per_s", "grad_norm", "peak_gib")
_TRACKER_WAIT_S = 30.0  # at the end of a run, for a tracker to catch up


class _Log:
    """log.csv and the screen. The rows travel in last.pt, so a resumed log has neither gaps nor repeats."""

    def __init__(self, path: Path) -> None:
        self.path, self.rows = path, list[dict[str, str]]()
        self.live = rank() == 0 and (sys.stdout.isatty() or "ipykernel" in sys.modules)
        self._columns = dict.fromkeys(_FIRST_COLUMNS)
        self._written = self._bar_width = 0
        self._drawn_at = -math.inf
        self.tracker_id = ""  # of the run at wandb; it travels with the rows
        self._tracker: _Tracker | None = None

    def add(self, step: int, values: Mapping[str, float | None]) -> None:
        if not self.rows or self.rows[-1]["iter"] != str(step):
            self.rows.append({"iter": str(step)})
        elif self._written == len(self.rows):
            self._written = 0
        cells = {"iter": str(step)}
        for name, value in values.items():
            if value is not None:
                style = "d" if isinstance(value, int) else ".6f" if "loss" in name else ".6g"
                cells[_column_name(name)] = f"{value:{style}}"
        self.rows[-1] |= cells
        if self._tracker:
            self._tracker.send(cells)

    def track(self, settings: Settings) -> _Tracker:
        """A tracker is offered every row from the first, so it may also join a run halfway, or on another machine."""
        if settings.tracker == "wandb":
            self.tracker_id = os.environ.get("WANDB_RUN_ID") or self.tracker_id or os.urandom(6).hex()
        self._tracker = _Tracker(settings, self.tracker_id)
        for row in self.rows:
            self._tracker.send(row)
        return self._tracker

    def flush(self) -> None:
        """Appends the new rows, or writes the file anew if they bring new columns."""
        if rank() > 0 or self._written == len(self.rows):
            return
        names = dict.fromkeys(name for row in self.rows[self._written :] for name in row)
        if names.keys() - self._columns.keys():
            self._columns, self._written = self._columns | names, 0
        with _writing(self.path), self.path.open("a" if self._written else "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns, lineterminator="\n")
            if not self._written:
                writer.writeheader()
            writer.writerows(self.rows[self._written :])
        self._written = len(self.rows)

    def draw_bar(self, share: float, text: str) -> None:
        if self.live and time.monotonic() - self._drawn_at > 0.25:
            line = f"[{'#' * round(12 * min(share, 1)):-<12}] {text}"[: shutil.get_terminal_size().columns - 1]
            print(f"\r{line:<{self._bar_width}}", end="", flush=True)
            self._bar_width, self._drawn_at = len(line), time.monotonic()

    def erase_bar(self) -> None:
        if self._bar_width:
            print("\r" + " " * self._bar_width, end="\r", flush=True)
            self._bar_width = 0


class _Tracker:
    """Reports to TensorBoard or wandb from a thread of its own, so that no error or dead network can stop training."""

    def __init__(self, settings: Settings, run_id: str) -> None:
        self._settings, self._run_id = settings, run_id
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
            warn(f"{self._settings.tracker} does not answer, and may lack the latest steps. log.csv has them all.")

    def _report(self) -> None:
        name = self._settings.tracker
        try:
            with needs(f"--tracker={name}", f"install the {name} extra (pip install {name})"):
                (self._to_wandb if name == "wandb" else self._to_tensorboard)(iter(self._rows.get, None))
        except Exception as error:
            if not self._is_given_up:
                warn(f"training goes on without {name}: {first_line(error)}.")

    def _to_tensorboard(self, rows: Iterable[tuple[int, dict[str, float]]]) -> None:
        """A new file replaces the earlier ones, which may hold steps that a kill undid."""
        from torch.utils.tensorboard import SummaryWriter

        for path in Path(self._settings.out).glob(_TENSORBOARD_FILES):
            path.unlink()
        folder = os.path.join(self._settings.out, "tensorboard")
        with SummaryWriter(folder, purge_step=0, flush_secs=10, filename_suffix=".stockpot") as writer:
            for step, values in rows:
                for name, value in values.items():
                    writer.add_scalar(name, value, step)

    def _to_wandb(self, rows: Iterable[tuple[int, dict[str, float]]]) -> None:
        import wandb

        os.environ.setdefault("WANDB_FINISH_TIMEOUT", str(_TRACKER_WAIT_S))  # or a dead network keeps the process alive
        out, project = self._settings.out, os.environ.get("WANDB_PROJECT", "stockpot")
        with wandb.init(
            project=project, id=self._run_id, resume="allow", name=os.environ.get("WANDB_NAME", out), dir=out,
            config=vars(self._settings), allow_val_change=True, settings={"console": "off"},
        ) as run:  # fmt: skip
            first_new = run.step
            for step, values in rows:
                if step >= first_new:
                    run.log(values, step=step)


def _column_name(name: str) -> str:
    """Names come from data, and a spreadsheet must find in them neither a new line nor a cell that is a formula."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]|(?:^|(?<=[;,]))[ \"]*[=+\-@]", "_", name)


def _write_settings(path: Path, settings: Settings, device: torch.device) -> None:
    libraries = filter(None, map(sys.modules.get, ("torch", "numpy", "tokenizers", "transformers")))
    versions = {"python": sys.version.split()[0]} | {lib.__name__: lib.__version__ for lib in libraries}
    machine = {"device_name": _device_name(device), "world_size": world_size(), "versions": versions}
    with write_atomically(path) as file:
        file.write(dumps(vars(settings) | machine, indent=2).encode())


def _print_summary(run: Run, memory: str) -> None:
    model, settings, schedule, epoch_rows = run.model, run.settings, run._schedule, len(run._rows)
    limits = [f"{settings.time_limit_min:g} min"] if settings.time_limit_min else []
    if schedule.steps < math.inf:
        rows = min(schedule.row_limit, schedule.state.rows + (schedule.steps - run.step) * schedule.step_rows)
        limits.append(f"{schedule.steps:,} steps, {rows * settings.seq_len:,} tokens, {rows / epoch_rows:.2f} epochs")
    config, sizes = model.describe(), ("vocab_size", "n_layer", "n_embd", "n_head", "n_kv_head", "d_ff")
    shape = ", ".join(f"{name} {config[name]}" for name in sizes if name in config)
    n_lora = sum(weight.numel() for weight in _trained_weights(model).values()) if model._frozen else 0
    lora = f"; frozen, with {n_lora:,} more in LoRA" if n_lora else ""
    rates = [f"{group} {settings.lr * rate:.3g}" for group, rate in run._optimizer.rates.items()]
    machine = f"{world_size()} x {_device_name(run.device)}; {settings.dtype}"
    warm_up = "at most " * (schedule.warms_by_clock and schedule.limit_s < math.inf) + str(settings.warmup_steps)
    resuming = f", resuming at step {run.step} from {run._folder.resumed_from}" if run.step else ""
    say(
        f"model     {count_parameters(model) - n_lora:,} parameters: {shape}{lora}\n"
        f"machine   {machine}{', compiled' * settings.compile}{', sharded' * settings.shard}\n"
        f"memory    {memory}\n"
        f"step      {settings.global_tokens:,} tokens in rows of {settings.seq_len}: batch_size "
        f"{settings.batch_size} x grad_accum_steps {settings.grad_accum_steps} x {world_size()} ranks\n"
        f"budget    {' or '.join(limits)}; an epoch is {epoch_rows:,} rows\n"
        f"optimizer {settings.optimizer}, {settings.schedule}, {warm_up} warm-up steps; "
        f"lr {settings.lr:g}: {', '.join(rates)}\n"
        f"out       {settings.out}{resuming}"
    )


# Signals ==============================================================================================================
_GRACE_S = 3.0  # how long a signal waits for the end of a step. Docker kills after 10 s, and torchrun after 30.


class _Interrupted(UserError):
    """No mistake, but shown as one is: a message, and no traceback."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number  # not 0, so that `pretrain && sft` does not go on


class _Signals:
    """Notes Ctrl-C and SIGTERM. If the run has not ended `_GRACE_S` later, `rescue` saves it, and says how to leave.

    A thread keeps the time: Python runs no handler while the main one is in a long kernel or a collective.
    """

    def __init__(self, rescue: Callable[[], _Interrupted | None]) -> None:
        self.number, self.is_overdue = 0, False
        self._rescue, self._left = rescue, threading.Event()
        self._error: BaseException | None = None  # for the main thread to raise
        self._leaving = threading.Lock()  # taken once

    @contextmanager
    def caught(self) -> Iterator[None]:
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        with ExitStack() as undo:
            undo.callback(self._left.set)
            undo.enter_context(writer)
            for number in (signal.SIGINT, signal.SIGTERM):
                undo.callback(signal.signal, number, signal.signal(number, self._note))
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
            threading.Thread(target=self._watch, args=(reader,), daemon=True).start()
            yield

    def _note(self, number: int, _frame: object) -> None:
        self.number = self.number or number
        if error := self._error:
            self._error = None
            raise error

    def _watch(self, reader: socket.socket) -> None:
        with reader:
            numbers = (byte[0] for byte in iter(partial(reader.recv, 1), b""))
            heard = (number for number in numbers if number in (signal.SIGINT, signal.SIGTERM))
            if not (first := next(heard, 0)):
                return
            self.number, first_at = first, time.monotonic()
            threading.Thread(target=self._wait_for_the_step, daemon=True).start()
            # torchrun passes a second Ctrl-C on as SIGTERM. It also passes on the first, so one `pkill` comes twice.
            has_launcher = "TORCHELASTIC_RUN_ID" in os.environ
            for number in heard if first == signal.SIGINT else ():
                if time.monotonic() > first_at + 0.5 if has_launcher else number == signal.SIGINT:
                    self._leave(KeyboardInterrupt())
            self._left.wait()  # with no reader, the next signal would print an error

    def _wait_for_the_step(self) -> None:
        self.is_overdue = not self._left.wait(_GRACE_S)
        if self.is_overdue and (error := self._rescue()):
            self._leave(error)

    def _leave(self, error: BaseException) -> None:
        """Raises the error in the main thread. If that stays busy, it ends the process, unless that is a notebook's."""
        if self._left.is_set() or not self._leaving.acquire(blocking=False):
            return
        self._error = error
        _thread.interrupt_main()
        if not self._left.wait(1) and "ipykernel" not in sys.modules:
            print(error, file=sys.stderr, flush=True)
            os._exit(128 + self.number)


# Messages =============================================================================================================
def say(text: str) -> None:
    """Prints once, however many ranks there are."""
    if rank() == 0:
        print(printable(text), flush=True)


def warn(text: str) -> None:
    if rank() == 0:
        print(printable(f"warning: {text}"), file=sys.stderr, flush=True)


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
            raise UserError(
                f"rank {rank()} cannot reach the others ({' '.join(cause.split())[:600]}): if one of them failed, see "
                "its message; otherwise check the network. The same command resumes."
            ) from None
        raise


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(re.search("out of memory|can't allocate memory", str(error)))


# Command line =========================================================================================================
def read_settings(
    module_name: str,
    overrides: Mapping[str, Any],
    *,
    machine: Sequence[str] | None = None,
    aliases: Mapping[str, str] | None = None,
) -> Settings:
    """The typed lower-case constants of a module, and the `machine` settings above (all by default), overridden."""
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
    return Settings(**{name: _convert_setting(name, values[name], _hint(owners[name], name)) for name in values})


def _setting_names(module: Any) -> list[str]:
    return [name for name in inspect.get_annotations(module) if name.islower() and name[0] != "_"]


def _hint(module: Any, name: str) -> Any:
    """A setting's type, also where annotations are kept as text. The module's other ones need not make sense."""
    alone = SimpleNamespace(__annotations__={name: inspect.get_annotations(module)[name]})
    return get_type_hints(alone, vars(module), include_extras=True)[name]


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
        plain = (hint, f"a {'whole ' * (hint is int)}number, 0 or more", lambda number: number >= 0)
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
            words, flags = _parse_flags(sys.argv[1:])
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


def _parse_flags(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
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
