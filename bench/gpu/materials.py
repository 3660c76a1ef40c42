"""The data and the model that the jobs share, made once from this machine's Python sources."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import core
from bench.gpu.stage import Stage
from bench.harness import preset_shape, python_sources, token_files, write_jsonl
from interop.export.hf_folder import write_hf_folder

_TINY = {"n_layer": 2, "n_embd": 32, "n_head": 2, "n_kv_head": 1, "d_ff": 64, "seq_len": 32, "vocab_size": 320}
_GPT2 = {"n_kv_head": 12, "vocab_size": 50304, "tie_embeddings": True}
_QWEN3_06B = {
    "n_layer": 28, "n_embd": 1024, "n_head": 16, "n_kv_head": 8, "head_dim": 128, "d_ff": 3072, "seq_len": 4096,
    "vocab_size": 151936, "tie_embeddings": True, "rope_theta": 1e6,
}  # fmt: skip


def shape(stage: Stage, size: str) -> dict[str, Any]:
    """A preset's, or GPT-2 small's size: 12 x 768, with 124M parameters."""
    if stage.quick:
        return dict(_TINY)
    return preset_shape("100m") | _GPT2 if size == "gpt2" else preset_shape(size)


def tokens(stage: Stage, size: str = "30m") -> Path:
    """Token files. Larger models read those of `30m`: their speed does not depend on which ids they get."""
    vocab_size = shape(stage, "5m" if size == "5m" else "30m")["vocab_size"]
    folder = stage.shared / f"tokens-{vocab_size}"
    if not folder.exists():
        with token_files("", vocab_size, n_bytes=2e5 if stage.quick else 8e7 if size == "5m" else 2e8) as made:
            shutil.copytree(made, folder.with_suffix(".tmp"), dirs_exist_ok=True).rename(folder)
    return folder


def pairs(stage: Stage) -> Path:
    """GSM8K's 7,473 questions of about 60 tokens and answers of about 100, or as many pieces of source."""
    if stage.gsm8k:
        return Path(stage.gsm8k).resolve()
    text, rng = "".join(python_sources(1e5 if stage.quick else 1e7)), np.random.default_rng(0)

    def pieces() -> Iterator[dict[str, str]]:
        for start in rng.integers(len(text) - 2000, size=60 if stage.quick else 7473):
            asked, told = (rng.lognormal(np.log([190, 310]), 0.35) / (20 if stage.quick else 1)).astype(int)
            yield {"question": f"Q{text[start : start + asked]}", "answer": f"A{text[start + asked :][:told]}"}

    return write_jsonl(stage.shared / "pairs.jsonl", pieces())


def qwen(stage: Stage) -> Path:
    """A Hugging Face folder with Qwen3-0.6B's shape and random weights."""
    folder = stage.shared / "qwen"
    if not folder.exists():
        torch.manual_seed(0)
        model = core.get_model(_TINY | {"seq_len": 128} if stage.quick else _QWEN3_06B)
        for weight in model.layers.parameters():
            if weight.ndim == 2:  # zeros would draw less power, and so run at a higher clock
                torch.nn.init.normal_(weight, std=0.02)
        tokenizer = core.Tokenizer.from_file(tokens(stage) / "tokenizer.json")
        vars(tokenizer)["size"] = model.vocab_size  # or the export would drop the rows that it has no text for
        write_hf_folder(model, tokenizer, folder)
    return folder
