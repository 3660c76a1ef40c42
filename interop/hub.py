"""Finds a Hugging Face model folder, here or on the Hub, and reads its files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from core import UserError
from runtime.checkpoint import read_torch_file
from runtime.console import first_line, needs
from runtime.files import looks_like_hub_id, parsing, read_json

SMALL_FILES = ("*config.json", "tokenizer.*", "special_tokens_map.json", "vocab.json", "merges.txt", "*.jinja")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def is_cached_hub_id(name: str, kind: str) -> bool:
    """Whether that "model" or "dataset" was fetched here. By its looks alone, data/books too would be on the Hub."""
    if not looks_like_hub_id(name):
        return False
    from huggingface_hub import constants  # tokenizers depends on it

    return Path(constants.HF_HUB_CACHE, f"{kind}s--{name.replace('/', '--')}").is_dir()


def locate(name: str, patterns: Sequence[str] = SMALL_FILES) -> Path:
    """The path itself, or a folder with those files of a Hub model. A cached copy serves when there is no network."""
    if (path := Path(name)).exists():
        return path
    if not looks_like_hub_id(name):
        raise UserError(f"there is no file or folder {name!r}: check the path.")
    with needs("a Hub id", "pip install huggingface_hub"):
        from huggingface_hub import errors, snapshot_download
    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
    except errors.GatedRepoError:
        cause = "is gated: accept its terms on huggingface.co, then set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "is neither a path here nor a model on the Hub: check the spelling, or set HF_TOKEN if it is private"
    except Exception as error:  # whatever this version's HTTP library raises
        reason = first_line(error.__cause__ or error)
        cause = f"is not a path here, is not cached and cannot be fetched ({reason}): check the name and the network"
    raise UserError(f"{name!r} {cause}.")


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise UserError(f"{path} is only a git-LFS pointer: run `git lfs pull` in its repository.")


def weight_files(name: str) -> list[Path]:
    """The model's shards, fetched if need be, and checked to be there and whole."""
    for single in _WEIGHT_FILES:
        stem, suffix = single.split(".")
        folder = locate(name, [f"{stem}*.{suffix}", f"{single}.index.json"])
        index = folder / f"{single}.index.json"
        with parsing(index):
            shards = [folder / shard for shard in sorted(set(read_json(index).get("weight_map", {}).values()))]
        files = [folder / single] if (folder / single).is_file() else shards
        for path in files:
            if not path.is_file():
                raise UserError(f"the shard {path} is missing: download the model again.")
            refuse_lfs_pointer(path)
            if suffix == "safetensors":
                _open_safetensors(path)
        if files:
            return files
    raise UserError(f"{name} has no model.safetensors, and no index of shards: download the weights too.")


def _open_safetensors(path: Path) -> Any:
    with needs("a Hugging Face model", "pip install safetensors"):
        from safetensors import SafetensorError, safe_open
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise UserError(f"{path} is truncated or damaged ({error}): download it again.") from None


def read_tensors(path: Path, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Opens the file anew for each tensor: a lasting memory map would hold the weights a second time."""
    pickled = read_torch_file(path) if path.suffix == ".bin" else None
    for name in pickled or _open_safetensors(path).keys():
        tensor = pickled[name] if pickled else _open_safetensors(path).get_tensor(name)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise UserError(f"{path} is quantised ({name} is {tensor.dtype}): use the original 16- or 32-bit model.")
        yield name, tensor.to(dtype, copy=True)
