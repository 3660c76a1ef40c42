"""Reads nanoGPT's ckpt.pt as a GPT-2 of transformers, and finds the tokenizer that nanoGPT would sample with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import core
from core import UserError
from interop.character_vocabulary import is_character_vocabulary
from interop.hf_loading import LoadOptions, hf_model_from_config
from interop.hf_model import HFModel
from interop.other_trainers import saved_tensors
from interop.tokenizer_files import load_tokenizer
from runtime.console import some_names

_GPT2_HUB_ID = "openai-community/gpt2"
_GPT2_VOCAB_SIZES = range(50257, 50304 + 1)  # as it is, and as nanoGPT pads it
_NANOGPT_ARGS = {"n_layer", "n_head", "n_embd", "block_size", "bias", "vocab_size", "dropout"}
_CONV1D_WEIGHTS = ("c_attn.weight", "c_proj.weight", "c_fc.weight")


def is_nanogpt(saved: Any) -> bool:
    return "transformer.h.0.attn.c_attn.weight" in saved_tensors(saved)


def convert_nanogpt(
    saved: Mapping[str, Any], path: Path, given: core.Tokenizer | None, options: LoadOptions
) -> tuple[HFModel, core.Tokenizer | None]:
    model_args = saved.get("model_args")
    if not isinstance(model_args, dict) or "n_head" not in model_args:
        raise UserError(f"{path} has GPT-2's weights but no model_args: name a ckpt.pt that nanoGPT's train.py wrote.")
    if unknown := sorted(model_args.keys() - _NANOGPT_ARGS):
        raise UserError(
            f"{path} is from a fork of nanoGPT, whose {some_names(unknown)} would be ignored: "
            "if that changes nothing that the model computes, save a copy without it in model_args."
        )
    weights = _gpt2_weights(saved_tensors(saved), path)
    embedding = weights["transformer.wte.weight"]
    vocab_size, width = embedding.shape
    is_padded = vocab_size % 64 == 0  # nanoGPT's default, if it finds no meta.pkl
    if given and is_character_vocabulary(given) and given.size < vocab_size and not is_padded:
        cause = f"--tokenizer has {given.size} characters and {path} has {vocab_size} ids"
        raise UserError(f"{cause}: give the meta.pkl that it was trained with.")
    tokenizer = given or _nanogpt_tokenizer(saved, path, vocab_size)
    hf_config = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": vocab_size,
        "n_positions": len(weights["transformer.wpe.weight"]),
        "n_embd": width,
        "n_layer": model_args["n_layer"],
        "n_head": model_args["n_head"],
        "activation_function": "gelu",  # the exact one, where GPT-2's default is the tanh approximation
        "tie_word_embeddings": torch.equal(embedding, weights["lm_head.weight"]),
        "attn_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "resid_pdrop": 0.0,
        "bos_token_id": tokenizer and tokenizer.bos_id,
        "eos_token_id": tokenizer and tokenizer.eos_id,
    }
    return hf_model_from_config({"hf_config": hf_config, "code": {}, "base_files": {}}, weights, options), tokenizer


def _gpt2_weights(tensors: Mapping[str, Tensor], path: Path) -> dict[str, Tensor]:
    """The names are already those of transformers."""
    for name in ("transformer.wte.weight", "transformer.wpe.weight", "lm_head.weight"):
        if name not in tensors:
            raise UserError(f"{path} lacks {name}: only the architecture of nanoGPT itself loads, not a fork's.")
    # `attn.bias` is no bias but the causal mask, which nanoGPT saves where torch has no flash attention.
    weights = {name: tensor.float() for name, tensor in tensors.items() if not name.endswith(".attn.bias")}
    has_biases = any(name.endswith(".bias") for name in weights)
    for name, weight in list(weights.items()):
        is_linear = name.endswith(_CONV1D_WEIGHTS)
        if is_linear:
            weights[name] = weight.T.contiguous()  # Linear's (out, in) -> Conv1D's (in, out)
        if not has_biases and (is_linear or ".ln_" in name):  # GPT-2 cannot do without, and zeros change nothing
            weights[name.removesuffix("weight") + "bias"] = weight.new_zeros(len(weight))
    return weights


def _nanogpt_tokenizer(saved: Mapping[str, Any], path: Path, vocab_size: int) -> core.Tokenizer | None:
    """nanoGPT looks in data/ of the current folder. The checkpoint's own folders come first: they are surer."""
    in_data = Path("data", str(saved.get("config", {}).get("dataset", "DATASET")), "meta.pkl")
    places = [path.with_name("meta.pkl"), *(folder / in_data for folder in path.resolve().parents), in_data]
    if meta := next((place for place in places if place.is_file()), None):
        tokenizer = load_tokenizer(str(meta))
        if tokenizer.size != vocab_size:  # prepare.py has been run on another text since
            raise UserError(
                f"{meta} has {tokenizer.size} characters and {path} has {vocab_size} ids: "
                "give the meta.pkl or tokenizer that it was trained with as --tokenizer."
            )
        core.warn(f"{path} carries no tokenizer, so the {tokenizer.size} characters in {meta} are taken.")
        return tokenizer
    missing = f"there is no meta.pkl beside {path}, and no {in_data} here or above it"
    if vocab_size not in _GPT2_VOCAB_SIZES:
        core.warn(f"{missing}, and its {vocab_size} ids are not GPT-2's.")
        return None
    core.warn(f"{missing}, so GPT-2's tokenizer ({_GPT2_HUB_ID}) is taken; --tokenizer gives another.")
    return load_tokenizer(_GPT2_HUB_ID)
