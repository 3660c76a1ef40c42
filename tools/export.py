"""Writes a model as a Hugging Face folder, for transformers 4 and 5, or as GGUF, for llama.cpp and Ollama.

python -m tools.export --ckpt=out/best.pt --out=my-model
python -m tools.export --ckpt=out/sft/best.pt --out=model.gguf --dtype=q8_0
python -m tools.export --ckpt=out/best.pt --out=my-model --push_to_hub=user/my-model
"""

from pathlib import Path
from typing import Any, Literal

import torch

import core
from core import Settings, UserError
from interop.export import write_hf_folder
from interop.gguf_file import write_gguf
from interop.load import load_model
from interop.model_card import card_facts, card_for, is_replaceable_card, usage_snippet
from interop.publish import check_push, push_export
from interop.tokenizer_files import pad_stand_in
from loaders.templates import named_templates

_TORCH_NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_Dtype = Literal["auto", "f32", "f16", "bf16", "q8_0", "float32", "float16", "bfloat16"]

ckpt: str = "out/best.pt"  # a checkpoint, a run's folder, a Hugging Face folder or a Hub id
out: str = ""  # the folder, or the file NAME.gguf, to write; an earlier export there is replaced
dtype: _Dtype = "auto"  # of the weights: f32, f16, bf16 or (GGUF only) q8_0; by default bf16, or f16 in GGUF
push_to_hub: str = ""  # also upload the export to this repository, as in user/name; a new one is private
tokenizer: str = ""  # needed only if the checkpoint carries none
import_module: str = ""  # a package to import first, which registers the model's architecture with transformers
trust_remote_code: bool = False  # allow the Python files that come with the model to run


def main(**overrides: Any) -> None:
    """Exports with the settings above. Keyword arguments override them for this call."""
    settings = core.read_settings(__name__, overrides, machine=())
    if not settings.out:
        raise UserError("give the folder, or the .gguf file, to write as --out.")
    out, dtype = Path(settings.out), settings.dtype.replace("float", "f")
    is_gguf = out.suffix.lower() == ".gguf"
    if dtype == "auto":
        dtype = "f16" if is_gguf else "bf16"
    if dtype == "q8_0" and not is_gguf:
        raise UserError("--dtype=q8_0 is for GGUF: give an --out that ends in .gguf.")
    if settings.push_to_hub:
        check_push(settings.push_to_hub)
    loaded = load_model(settings.ckpt, settings)
    tokenizer = loaded.required_tokenizer(settings.ckpt)
    if is_gguf:
        write_gguf(loaded.model, tokenizer, named_templates(tokenizer.chat_template), out, dtype)
    else:
        _export_folder(loaded, out, getattr(torch, _TORCH_NAMES[dtype]), settings)
    core.say(f"Wrote {out} in {dtype}.")
    if settings.push_to_hub:
        push_export(out, settings.push_to_hub)


def _export_folder(loaded: core.Pretrained, out: Path, dtype: torch.dtype, settings: Settings) -> None:
    tokenizer, name = loaded.required_tokenizer(settings.ckpt), settings.push_to_hub or out.resolve().name
    usage = usage_snippet(name, loaded, settings.import_module)
    card = card_for(out, name, card_facts(settings.ckpt, loaded), usage)
    write_hf_folder(loaded.model, tokenizer, out, dtype, card=card)
    if not is_replaceable_card(card):
        core.say(f"Kept {out / 'README.md'}, which is yours: for a new model card, delete it and export again.")
    if tokenizer.pad_id is None and not pad_stand_in(tokenizer):
        core.warn("the tokenizer has no special token to pad with: in transformers, batch prompts of one length.")


if __name__ == "__main__":
    core.run_script(main)
