"""Writes any model that stockpot opens as a Hugging Face folder, for transformers 4 and 5.

python -m tools.export --ckpt=out/best.pt --out=my-model
"""

from pathlib import Path
from typing import Any, Literal

import torch

import core
from core import UserError
from interop.export import write_hf_folder
from interop.load import load_model

ckpt: str = "out/best.pt"  # a checkpoint, a run's folder, a Hugging Face folder or a Hub id
out: str = ""  # the folder to write; an earlier export there is replaced
dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"  # of the weights: bfloat16, float16 or float32
tokenizer: str = ""  # needed only if the checkpoint carries none
import_module: str = ""  # a package to import first, which registers the model's architecture with transformers
trust_remote_code: bool = False  # allow the Python files that come with the model to run


def main(**overrides: Any) -> None:
    """Exports with the settings above. Keyword arguments override them for this call."""
    settings = core.read_settings(__name__, overrides, machine=())
    if not settings.out:
        raise UserError("give the folder to write as --out.")
    loaded = load_model(settings.ckpt, settings)
    tokenizer = loaded.required_tokenizer(settings.ckpt)
    write_hf_folder(loaded.model, tokenizer, Path(settings.out), getattr(torch, settings.dtype))
    core.say(f"Wrote {settings.out} in {settings.dtype}.")


if __name__ == "__main__":
    core.run_script(main)
