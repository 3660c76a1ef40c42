"""Tells whether a model's code has been edited since a checkpoint was trained."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from runtime.console import UserError

_TINY_SHAPE = {
    "vocab_size": 16, "seq_len": 600, "n_layer": 2, "n_head": 2, "n_kv_head": 1, "n_embd": 16, "d_ff": 32,
    "head_dim": 8, "qkv_bias": False, "tie_embeddings": False, "rope_theta": 1e4, "rope_scaling": None, "yarn": None,
    "norm_eps": 1e-6, "dropout": 0.0,
}  # fmt: skip


@torch.no_grad()
def fingerprint_of_code(build: Callable[[dict[str, Any]], Any], config: Mapping[str, Any]) -> list[float]:
    """The logits of a tiny model with fixed weights on fixed tokens. Checkpoints store them, so never change either."""
    with torch.random.fork_rng([]), torch.device("cpu"), torch.autocast("cpu", enabled=False), ExitStack() as undo:
        undo.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]  # It may round float32 to fewer bits.
        try:
            model = build({**config, **_TINY_SHAPE}).eval()
            for name, weight in model.named_parameters():
                offset = zlib.crc32(name.encode()) % 2**16
                noise = torch.arange(weight.numel()).double().add(offset).square().sin()  # A generator may change.
                weight.copy_(noise.view_as(weight) / 3 + (weight.ndim == 1))
            ids = torch.arange(600)[None] ** 2 % 599 % 16
            return model(ids)[0][0, -1, :12].tolist()
        except Exception:  # An edited layer need not run at this size, or on a CPU.
            return []


def same_fingerprint(one: Sequence[float], other: Sequence[float]) -> bool:
    return len(one) == len(other) and np.allclose(one, other, rtol=0, atol=0.01, equal_nan=True)


def is_edited(trained_with: Sequence[float] | None, present: Sequence[float]) -> bool:
    return trained_with is not None and not same_fingerprint(trained_with, present)


def edited_code_error(checkpoint: object) -> UserError:
    cause = f"the code of the model's layers is not that which trained {checkpoint}, so its results would be false"
    return UserError(f"{cause}: restore that code or its --model, or tune it as the --base of a new run.")
