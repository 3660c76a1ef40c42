"""Loads any supported model, and detects its format from the content."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

import core
from core import Pretrained, Settings, UserError
from interop.adapter import Adapter, adapt_config, adapt_folder
from interop.files import parsing
from interop.hub import SMALL_FILES, locate, looks_like_hub_id, read_json, refuse_lfs_pointer, weight_files
from interop.llama_family import from_hf_config, load_llama
from interop.long_context import stretch_rope
from interop.lora_saves import IF_BASE_IS_GONE, base_of, merge_into_base
from interop.nanogpt import convert_nanogpt, is_nanogpt
from interop.older_formats import convert_older, read_any_checkpoint
from interop.peft_import import (
    PEFT_CONFIG,
    PEFT_WEIGHTS,
    merge_peft,
    peft_tokenizer,
    read_peft_config,
    read_peft_weights,
)
from interop.stock import is_stock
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
    moved_base: str = "",  # of an adapter, in place of the one that it names
    adapted: bool = False,  # take a Hugging Face model through transformers, even if ours could hold it
    precision: torch.dtype | None = None,  # the name for `dtype` in copies of the released sample.py
) -> Pretrained:
    """Opens a checkpoint, a run's folder, a Hugging Face or PEFT folder or a Hub id, with its tokenizer.

    `settings` gives `tokenizer`, `import_module`, `trust_remote_code` and optionally `model`. Without `weights`, a
    Hugging Face model is built on the meta device, and its weights are neither fetched nor read.
    """
    given = load_tokenizer(settings.tokenizer) if settings.tokenizer else None
    loaded = _open_model(name, settings, _Request(given, training, precision or dtype, weights, moved_base, adapted))
    if loaded.fingerprint is None and not is_stock(loaded.model):  # `core.rebuild` compares one that is stored
        core.warn(f"the model's code IS EDITED: if {name} was trained as a stock model, these are not its outputs.")
    if training:
        stretch_rope(loaded.model, settings)
    return attach_tokenizer(loaded, given)


class _Request(NamedTuple):
    given: core.Tokenizer | None = None
    training: bool = False
    dtype: torch.dtype = torch.float32
    weights: bool = True
    moved_base: str = ""
    adapted: bool = False
    adapters: tuple[Path, ...] = ()  # those for which this model is wanted as a base


def _open_model(name: str, settings: Settings, request: _Request) -> Pretrained:
    path = locate(name, (*SMALL_FILES, "*.py") if settings.trust_remote_code else SMALL_FILES)
    if path.name in (PEFT_CONFIG, PEFT_WEIGHTS, "adapter_model.bin"):
        name, path = str(path.parent), path.parent
    if path.suffix == ".safetensors" or path.name in ("config.json", "pytorch_model.bin"):
        if path.name != "config.json" and path not in weight_files(str(path.parent)):
            raise UserError(f"{path} is not what its folder loads: put it in a copy, named model.safetensors.")
        name, path = str(path.parent), path.parent
    if (path / PEFT_CONFIG).is_file():
        return _from_peft_folder(name, path, settings, request)
    if path.is_dir() and "model_type" in read_json(path / "config.json"):
        return _from_hf_folder(name, path, settings, request)
    path = checkpoint_in(path)
    if path.is_dir():
        raise UserError(f"{name} holds neither a best.pt nor a model's config.json: name the checkpoint itself.")
    if path.suffix.lower() == ".gguf":
        raise UserError(f"stockpot writes GGUF, and does not read it: name the model that {path} was made from.")
    refuse_lfs_pointer(path)
    saved = read_any_checkpoint(path)
    if not isinstance(saved, dict) or core.FORMAT_KEY not in saved:
        return _from_older(saved, path, request.given, settings, request.training)
    adapted = core.check_format(saved, path)["architecture"] == Adapter.architecture
    if saved["architecture"] == core._UserModel.architecture and not hasattr(settings, "model"):
        uses = "only pretrain.py's --base, sample.py and tools.evaluate take such a model"
        raise UserError(f"{path} was built by a model.py, and {uses}: name another.")
    if not saved["model"]:
        saved = _with_base_weights(saved, path, settings, request._replace(weights=True, adapted=adapted))
    adapter = adapt_config(saved["config"], saved["model"], settings) if adapted else None
    return core.rebuild(saved, getattr(settings, "model", ""), adapter)


def _with_base_weights(saved: dict[str, Any], path: Path, settings: Settings, request: _Request) -> dict[str, Any]:
    """A checkpoint that holds LoRA's weights alone, made whole."""
    name = request.moved_base or base_of(saved, path)
    base = _open_base(name, path, settings, request, IF_BASE_IS_GONE)
    merge_into_base(base.model, saved, name)
    return saved | {"model": base.model.network.state_dict()}


def _open_base(name: str, adapter: Path, settings: Settings, request: _Request, remedy: str) -> Pretrained:
    """In float32, since a small change would be lost in a sum of 16 bits."""
    if adapter.resolve() in request.adapters:
        raise UserError(f"{adapter} is its own base: {remedy}.")
    if not (Path(name).exists() or looks_like_hub_id(name)):
        raise UserError(f"{adapter} holds only an adapter, and its base {name!r} is not here: {remedy}.")
    adapters = (*request.adapters, adapter.resolve())
    return _open_model(name, settings, request._replace(dtype=torch.float32, moved_base="", adapters=adapters))


def _from_peft_folder(name: str, folder: Path, settings: Settings, request: _Request) -> Pretrained:
    """Its base is the model in the same folder, as transformers has it, or else the one that it names."""
    config, layers = read_peft_config(folder), read_peft_weights(name)
    if _has_own_weights(name, folder):
        core.warn(f"{name} holds a model and an adapter, so the adapter is applied: for the model alone, move it away.")
        base = _from_hf_folder(name, folder, settings, request._replace(dtype=torch.float32))
    else:
        base_name = request.moved_base or str(config.get("base_model_name_or_path") or "?")
        places = (place / base_name for place in (Path(), folder, folder.parent))
        base_name = str(next((place for place in places if place.exists()), base_name))
        remedy = f"name it as base_model_name_or_path in {PEFT_CONFIG}"
        base = _open_base(base_name, folder, settings, request, remedy)
    with parsing(folder / PEFT_CONFIG):
        merge_peft(base.model, config, layers)
    return base._replace(tokenizer=peft_tokenizer(folder, base.tokenizer), optimizer=None)


def _has_own_weights(name: str, folder: Path) -> bool:
    if "model_type" not in read_json(folder / "config.json"):
        return False
    patterns = ["model*.safetensors", "pytorch_model*.bin"]
    return any(any(locate(name, patterns).glob(pattern)) for pattern in patterns)


def checkpoint_in(path: Path) -> Path:
    """The checkpoint that a folder stands for, or else the path itself."""
    return next((path / file for file in _CHECKPOINT_NAMES if (path / file).is_file()), path)


def load_base(settings: Settings) -> tuple[Pretrained, core.Tokenizer]:
    """The model that a tuning recipe starts from, and its tokenizer."""
    start = load_model(settings.base, settings, training=True, weights=not settings.dry_run)
    return start, start.required_tokenizer(settings.base)


def is_sn38(model: core.LanguageModel) -> bool:
    return isinstance(model, Adapter) and model.hf_config["model_type"].startswith("sn38-")


def check_size(model: core.LanguageModel, max_params: int | None) -> None:
    """Refuses a model above `max_params`, which for an SN38 architecture is by default that subnet's limit."""
    if max_params is None and is_sn38(model):
        max_params = _SN38_MAX_PARAMS
    if max_params and (count := core.count_parameters(model)) > max_params:
        raise UserError(f"the model has {count:,} parameters, above --max_params={max_params}: take a smaller base.")


def _from_hf_folder(name: str, folder: Path, settings: Settings, request: _Request) -> Pretrained:
    model = _hf_model(name, folder, settings, request)
    return Pretrained(model.eval(), find_tokenizer(folder), is_hugging_face=True)


def _hf_model(name: str, folder: Path, settings: Settings, request: _Request) -> core.LanguageModel:
    hf_config = read_json(folder / "config.json")
    if hf_config.get("quantization_config") or hf_config.get("quantization"):
        raise UserError(f"{name} is quantised: use the original 16- or 32-bit model.")
    with parsing(folder / "config.json"):
        brings_code = "AutoModelForCausalLM" in hf_config.get("auto_map", {})
        config = None if brings_code and settings.trust_remote_code else from_hf_config(hf_config)
    if brings_code and config:
        core.warn(f"{name} brings code of its own, which is not run without --trust_remote_code: it loads as stock.")
    if request.adapted or (config and config.yarn and request.training and _began_adapted(settings)):
        config = None
    if not request.weights:
        code = {path.name: path.read_text("utf-8") for path in folder.glob("*.py")}
        with torch.device("meta"):
            if config:
                return core.Transformer(config)
            return adapt_config({"hf_config": hf_config, "code": code}, None, settings)
    files = weight_files(name)
    if config:
        return load_llama(config, files, request.dtype)
    for path in files:
        if path.suffix == ".bin":
            core.read_torch_file(path)  # refuses a pickle that would run code, with our own message
    return adapt_folder(folder, hf_config, settings, request.dtype)


def _began_adapted(settings: Settings) -> bool:
    """A run in format 1 took a base with YaRN through transformers, and must go on so."""
    architecture = ""
    with suppress(UserError):  # `core.Run` says what is wrong with a save
        for path in (core.named_saves(settings) or core.kaggle_saves(settings))[:1] if core.rank() == 0 else []:
            architecture = core.read_checkpoint(path)["architecture"]
    return core.text_of_rank_0(architecture) == Adapter.architecture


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
