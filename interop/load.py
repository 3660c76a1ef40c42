"""Loads any supported model, and detects its format from the content."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import core
from core import Pretrained, Settings, UserError
from interop.adapter import Adapter, adapt_config, adapt_folder
from interop.files import parsing
from interop.hub import SMALL_FILES, locate, read_json, refuse_lfs_pointer, weight_files
from interop.llama_family import from_hf_config, load_llama
from interop.nanogpt import convert_nanogpt, is_nanogpt
from interop.older_formats import convert_older, read_any_checkpoint
from interop.tokenizer_files import attach_tokenizer, find_tokenizer, load_tokenizer

_SN38_MAX_PARAMS = 2_200_000_000
_CHECKPOINT_NAMES = ("best.pt", "last.pt", "model_best.pt", "final_model.pt", "model.pt", "ckpt.pt")


def load_model(
    name: str,
    settings: Settings,
    *,
    training: bool = False,
    dtype: torch.dtype = torch.float32,
    weights: bool = True,
    precision: torch.dtype | None = None,  # the name for `dtype` in copies of the released sample.py
) -> Pretrained:
    """Opens a checkpoint, a run's folder, a Hugging Face folder or a Hub id, with its tokenizer.

    `settings` gives `tokenizer`, `import_module`, `trust_remote_code` and optionally `model`. Without `weights`, a
    Hugging Face model is built on the meta device, and its weights are neither fetched nor read.
    """
    patterns = (*SMALL_FILES, "*.py") if settings.trust_remote_code else SMALL_FILES
    path = locate(name, patterns)
    given = load_tokenizer(settings.tokenizer) if settings.tokenizer else None
    if path.suffix == ".safetensors" or path.name in ("config.json", "pytorch_model.bin"):
        if path.name != "config.json" and path not in weight_files(str(path.parent)):
            raise UserError(f"{path} is not what its folder loads: put it in a copy, named model.safetensors.")
        name, path = str(path.parent), path.parent
    if path.is_dir() and "model_type" in read_json(path / "config.json"):
        model = _from_hf_folder(name, path, settings, precision or dtype, weights)
        return attach_tokenizer(Pretrained(model.eval(), find_tokenizer(path), is_hugging_face=True), given)
    path = checkpoint_in(path)
    if path.is_dir():
        raise UserError(f"{name} holds neither a best.pt nor a model's config.json: name the checkpoint itself.")
    if path.suffix.lower() == ".gguf":
        raise UserError(f"stockpot writes GGUF, and does not read it: name the model that {path} was made from.")
    refuse_lfs_pointer(path)
    saved = read_any_checkpoint(path)
    if not isinstance(saved, dict) or core.FORMAT_KEY not in saved:
        return _from_older(saved, path, given, settings, training)
    adapted = core.check_format(saved, path)["architecture"] == Adapter.architecture
    adapter = adapt_config(saved["config"], saved["model"], settings) if adapted else None
    return attach_tokenizer(core.rebuild(saved, getattr(settings, "model", ""), adapter), given)


def checkpoint_in(path: Path) -> Path:
    """The checkpoint that a folder stands for, or else the path itself."""
    return next((path / file for file in _CHECKPOINT_NAMES if (path / file).is_file()), path)


def load_base(settings: Settings) -> tuple[Pretrained, core.Tokenizer]:
    """The model that a tuning recipe starts from, and its tokenizer."""
    start = load_model(settings.base, settings, training=True, weights=not settings.dry_run)
    return start, start.required_tokenizer(settings.base)


def check_size(model: core.LanguageModel, max_params: int | None) -> None:
    """Refuses a model above `max_params`, which for an SN38 architecture is by default that subnet's limit."""
    if max_params is None and isinstance(model, Adapter) and model.hf_config["model_type"].startswith("sn38-"):
        max_params = _SN38_MAX_PARAMS
    if max_params and (count := core.count_parameters(model)) > max_params:
        raise UserError(f"the model has {count:,} parameters, above --max_params={max_params}: take a smaller base.")


def _from_hf_folder(
    name: str, folder: Path, settings: Settings, dtype: torch.dtype, weights: bool
) -> core.LanguageModel:
    hf_config = read_json(folder / "config.json")
    if hf_config.get("quantization_config") or hf_config.get("quantization"):
        raise UserError(f"{name} is quantised: use the original 16- or 32-bit model.")
    with parsing(folder / "config.json"):
        brings_code = "AutoModelForCausalLM" in hf_config.get("auto_map", {})
        config = None if brings_code and settings.trust_remote_code else from_hf_config(hf_config)
    if brings_code and config:
        core.warn(f"{name} brings code of its own, which is not run without --trust_remote_code: it loads as stock.")
    if not weights:
        code = {path.name: path.read_text("utf-8") for path in folder.glob("*.py")}
        with torch.device("meta"):
            if config:
                return core.Transformer(config)
            return adapt_config({"hf_config": hf_config, "code": code}, None, settings)
    files = weight_files(name)
    if config:
        return load_llama(config, files, dtype)
    for path in files:
        if path.suffix == ".bin":
            core.read_torch_file(path)  # refuses a pickle that would run code, with our own message
    return adapt_folder(folder, hf_config, settings, dtype)


def _from_older(saved: Any, path: Path, given: core.Tokenizer | None, settings: Settings, training: bool) -> Pretrained:
    with parsing(path):
        if is_nanogpt(saved):
            adapter, tokenizer = convert_nanogpt(saved, path, given, settings)
            return attach_tokenizer(Pretrained(adapter.eval(), None), tokenizer)
        model, tokenizer_path, documents_have_bos = convert_older(saved, path)
    tokenizer = given or (load_tokenizer(str(tokenizer_path)) if tokenizer_path else None)
    if tokenizer and tokenizer.size <= model.vocab_size - 128:  # more than padding explains
        raise UserError(
            f"the tokenizer has only {tokenizer.size} ids and {path} has {model.vocab_size}: "
            "give the one that it was trained with as --tokenizer."
        )
    if tokenizer and training and documents_have_bos:
        tokenizer = replace(tokenizer, adds_bos=True)
    return attach_tokenizer(Pretrained(model.eval(), None), tokenizer)
