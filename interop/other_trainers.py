"""Reads three .pt formats of other trainers: fused_qkv, model_args and gqa_tied. docs/models.md describes them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import core
from core import UserError
from runtime.checkpoint import read_torch_file
from runtime.files import read_json


class _Format(NamedTuple):
    marker_key: str  # a tensor that only this format has
    feed_forward: tuple[str, str, str]  # gate, up, down
    adjacent_rope: bool  # rotates pairs (2i, 2i + 1), where ours are (i, i + head_dim / 2)
    norm_eps: float
    tokenizer_pattern: str
    documents_have_bos: bool = False


_FORMATS = (
    _Format("blocks.0.attn.qkv.weight", ("w1", "w2", "w3"), True, 1e-6, "tokenizer*/tokenizer.json", True),
    _Format("layers.0.attn.wq.weight", ("w1", "w3", "w2"), True, 1e-5, "tokenizer.model"),
    _Format("blocks.0.attn.wq.weight", ("w_gate", "w_up", "w_down"), False, 1e-5, "tokenizer.json"),
)
_OUR_WORDS = {
    "tok_emb": "embed_tokens", "out": "lm_head", "ln_f": "norm", "blocks": "layers", "attn": "self_attn",
    "wq": "q_proj", "wk": "k_proj", "wv": "v_proj", "wo": "o_proj", "proj": "o_proj", "ff": "mlp", "ffn": "mlp",
    "ln1": "input_layernorm", "attn_norm": "input_layernorm",
    "ln2": "post_attention_layernorm", "ffn_norm": "post_attention_layernorm",
}  # fmt: skip


class _ModelArgs:
    """Stands in for the one class that model_args files pickle. It takes their attributes and runs nothing."""


class ConvertedCheckpoint(NamedTuple):
    model: core.Transformer
    tokenizer_path: Path | None
    documents_have_bos: bool


def read_any_checkpoint(path: Path) -> Any:
    with torch.serialization.safe_globals([(_ModelArgs, "__main__.ModelArgs")]):
        return read_torch_file(path)


def saved_tensors(saved: Any) -> dict[str, Tensor]:
    """The state dict, without the prefixes that DDP and torch.compile add."""
    saved = saved if isinstance(saved, dict) else {}
    tensors = saved.get("model") or saved.get("model_state_dict") or saved
    tensors = tensors if isinstance(tensors, dict) else {}
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(name)): tensor for name, tensor in tensors.items()}


def convert_other_trainers(saved: Any, path: Path) -> ConvertedCheckpoint:
    tensors = saved_tensors(saved)
    form = next((form for form in _FORMATS if form.marker_key in tensors), None)
    if form is None:
        raise UserError(f"{path} is not a checkpoint in a format that stockpot knows: see docs/models.md.")
    words = _OUR_WORDS | dict(zip(form.feed_forward, ("gate_proj", "up_proj", "down_proj"), strict=True))
    weights = {".".join(words.get(word, word) for word in name.split(".")): value for name, value in tensors.items()}
    for name in [name for name in weights if ".qkv." in name]:
        for letter, rows in zip("qkv", weights.pop(name).chunk(3), strict=True):
            weights[name.replace("qkv", f"{letter}_proj")] = rows.clone()

    places = [path.parent, path.absolute().parent.parent, Path()]
    stored = vars(saved["model_args"]) if isinstance(saved.get("model_args"), _ModelArgs) else saved.get("config")
    if not stored:
        configs = (read_json(place / "config.json") for place in places)
        stored = next((config for config in configs if "n_heads" in config), {})
    try:
        config = _converted_config(stored, weights, form, path)
    except KeyError as error:
        raise UserError(f"{path} lacks the tensor that we call {error}: it is incomplete.") from None
    if config.tie_embeddings:
        weights.pop("lm_head.weight", None)
    for name in weights:
        if form.adjacent_rope and name.endswith(("q_proj.weight", "k_proj.weight")):
            # (heads, head_dim / 2, 2, C) -> (heads, 2, head_dim / 2, C)
            weights[name] = weights[name].unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
    found = (file for place in places for file in sorted(place.glob(form.tokenizer_pattern)))
    return ConvertedCheckpoint(core.Transformer(config, weights), next(found, None), form.documents_have_bos)


def _converted_config(
    stored: Mapping[str, Any], weights: Mapping[str, Tensor], form: _Format, path: Path
) -> core.ModelConfig:
    """Takes what it can from the tensors' shapes, which are more reliable than the stored config."""
    embedding = weights["embed_tokens.weight"]
    vocab_size, width = embedding.shape
    if "n_heads" not in stored:
        remedy = 'put a config.json beside it with {"n_heads": N, "max_seq_len": N}'
        if width != 768:
            raise UserError(f"{path} does not say how many heads it has: {remedy}.")
        core.warn(f"{path} has no configuration, so the usual 12 heads are assumed; if that is wrong, {remedy}.")
    n_head = stored.get("n_heads", 12)
    shape = {
        "vocab_size": vocab_size,
        "n_embd": width,
        "n_head": n_head,
        "n_kv_head": max(1, len(weights["layers.0.self_attn.k_proj.weight"]) * n_head // width),
        "n_layer": stored.get("n_layers", sum(name.endswith("q_proj.weight") for name in weights)),
        "d_ff": len(weights["layers.0.mlp.gate_proj.weight"]),
        "seq_len": stored.get("block_size") or stored.get("max_seq_len", 1024),
        "tie_embeddings": torch.equal(embedding, weights["lm_head.weight"]),
        "rope_theta": stored.get("rope_theta"),
        "norm_eps": stored.get("norm_eps", form.norm_eps),
    }
    return core.ModelConfig.of(shape | {"qk_norm": False})
