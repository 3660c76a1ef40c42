"""Writes a model as a Hugging Face folder that transformers 4 and 5 load with no custom code."""

import shutil
from collections.abc import Callable, Mapping
from functools import partial
from json import dumps
from pathlib import Path
from typing import Any

import torch

import core
from core import UserError
from interop.base_files import names_from_base, write_base_files
from interop.export.hf_architecture import HFExport, plan_hf_export
from interop.hf_model import HFModel
from interop.llama_family import stock_weights, to_hf_config
from interop.tokenizer_files import standalone_definition, tokenizer_config
from runtime.console import needs
from runtime.files import read_json, sync_files

_EXPORTED = ("config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
EXPORT_MARK = {"exported_by": "stockpot"}


def write_hf_folder(
    model: core.LanguageModel,
    tokenizer: core.Tokenizer,
    folder: Path,
    dtype: torch.dtype = torch.bfloat16,
    generation: Mapping[str, Any] | None = None,
    run_write: Callable[[Callable[[], None]], object] = lambda write: write(),
    card: str = "",
) -> None:
    """Writes the folder atomically, and replaces only an earlier export. The model is not modified.

    `run_write` may defer the write. That is safe only if the cast to `dtype` copies the weights.
    """
    if not isinstance(model, core.Transformer | HFModel):
        raise UserError("a model of your own has no architecture in transformers, so it cannot be exported.")
    folder = folder.resolve()
    from_base = [*model.code, *names_from_base(model.base_files)] if isinstance(model, HFModel) else []
    refuse_other_files(folder, [*_EXPORTED, *from_base, *(["README.md"] if card else [])])
    if isinstance(model, HFModel):
        hf_export = plan_hf_export(model, dtype)
        weights = hf_export.weights
    else:
        hf_export = None
        weights = stock_weights(model, tokenizer.size, dtype)
    fill = partial(_write_files, model, hf_export, weights, tokenizer, dtype, generation or {}, card)
    run_write(partial(replace_folder, folder, fill))


def replace_folder(folder: Path, fill: Callable[[Path], None]) -> None:
    unfinished, replaced = (folder.with_name(f".{folder.name}.{state}") for state in ("tmp", "old"))
    try:
        for leftover in (unfinished, replaced):
            shutil.rmtree(leftover, ignore_errors=True)
        unfinished.mkdir(parents=True)
        fill(unfinished)
        for path in unfinished.iterdir():
            path.chmod(unfinished.stat().st_mode & 0o666)  # safetensors leaves its file readable to the owner alone
        sync_files(unfinished)
        if folder.exists():
            folder.rename(replaced)
        unfinished.rename(folder)
        shutil.rmtree(replaced, ignore_errors=True)
    except Exception as error:
        if not isinstance(error, OSError) and "I/O error" not in str(error):  # how safetensors reports a full disk
            raise
        raise UserError(
            f"cannot write {folder} ({error}): make room, check its permissions, or choose another place."
        ) from None
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def is_export(folder: Path, marked: str = "config.json") -> bool:
    return EXPORT_MARK.items() <= read_json(folder / marked).items()


def refuse_other_files(folder: Path, ours: list[str], marked: str = "config.json") -> None:
    if folder.is_file():
        raise UserError(f"{folder} is a file: give a folder as --out.")
    names = sorted(path.name for path in folder.glob("*") if path.name != ".DS_Store")
    exported = is_export(folder, marked)
    if others := [name for name in names if not exported or name not in ours]:
        raise UserError(f"{folder} holds other files, such as {others[0]}, and stays as it is: give another --out.")


def generation_defaults(tokenizer: core.Tokenizer) -> dict[str, Any]:
    return {
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": tokenizer.stop_ids if len(tokenizer.stop_ids) > 1 else tokenizer.eos_id,
        "pad_token_id": tokenizer.eos_id if tokenizer.pad_id is None else tokenizer.pad_id,
    }


def _write_files(
    model: Any,
    hf_export: HFExport | None,
    weights: dict[str, torch.Tensor],
    tokenizer: core.Tokenizer,
    dtype: torch.dtype,
    generation: Mapping[str, Any],
    card: str,
    folder: Path,
) -> None:
    if any(weight.isinf().any() for weight in weights.values()):
        raise UserError(f"some weights are too large for {dtype}: export with another --dtype.")
    defaults = generation_defaults(tokenizer)
    ids = defaults | {"pad_token_id": tokenizer.pad_id}  # in config.json, that row would get no gradient
    if hf_export:
        hf_export.module.save_pretrained(folder, state_dict=weights, max_shard_size=2**60)
        config = dict(hf_export.config)
        write_texts({Path(name).name: text for name, text in model.code.items()}, folder)
        if model.vocab_size > tokenizer.size:
            defaults["suppress_tokens"] = list(range(tokenizer.size, model.vocab_size))
    else:
        write_safetensors(weights, folder / "model.safetensors")
        config = to_hf_config(model.config) | ids | {"vocab_size": tokenizer.size}
    config.pop("dtype", None)
    documents = {
        "config.json": config | {"torch_dtype": str(dtype).removeprefix("torch.")} | EXPORT_MARK,
        "generation_config.json": defaults | dict(generation),
    }
    write_texts(export_texts(documents, tokenizer, model.context, card), folder)
    if hf_export:
        write_base_files(hf_export.base_files, tokenizer, folder)


def export_texts(documents: Mapping[str, Any], tokenizer: core.Tokenizer, context: int, card: str) -> dict[str, str]:
    """By name: those JSON documents, the tokenizer's files, and any model card."""
    documents = {**documents, "tokenizer_config.json": tokenizer_config(tokenizer, context)}
    files = {name: dumps(content, indent=2) + "\n" for name, content in documents.items()}
    files["tokenizer.json"] = standalone_definition(tokenizer)
    if card:
        files["README.md"] = card
    return files


def write_texts(files: Mapping[str, str], folder: Path) -> None:
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")


def write_safetensors(weights: dict[str, torch.Tensor], path: Path) -> None:
    with needs("exporting", "pip install safetensors"):
        from safetensors.torch import save_file
    save_file(weights, path, metadata={"format": "pt"})
