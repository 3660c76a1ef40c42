"""Command lines that people bring from another trainer's `--mode cpt` and `--mode sft`."""

from collections.abc import Mapping
from typing import Any

from core import UserError

_OUR_NAMES = {
    "corpus": "data",
    "sft_jsonl": "data",
    "seq": "seq_len",
    "micro_bs": "batch_size",
    "warmup": "warmup_steps",
    "wd": "weight_decay",
    "ckpt": "activation_checkpointing",
    "mode": None,  # only checked
    "resume": "resume_from",
}


def respell(flags: Mapping[str, Any], mode: str) -> dict[str, Any]:
    """The flags under our names."""
    if (given := flags.get("mode", mode)) != mode:
        advice = f"run {given}.py with these flags" if given in ("cpt", "sft") else f"give --mode={mode}, or none"
        raise UserError(f"this is {mode}.py, and --mode is {given}: {advice}.")
    flags = {name: value for name, value in flags.items() if (name, value) != ("resume", True)}  # we always do
    return {ours: value for name, value in flags.items() if (ours := _OUR_NAMES.get(name, name))}
