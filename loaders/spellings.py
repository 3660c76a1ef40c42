"""Accepts command lines written for another trainer's `--mode cpt` and `--mode sft`."""

from collections.abc import Mapping, Sequence
from typing import Any

import core
from core import Settings, UserError
from loaders.mixing import Mix
from loaders.sources import Source

_USUAL_REPLAY = ("fineweb_edu_replay", "fnspid_news_1999_2023")
_OUR_NAMES = {
    "corpus": "data",
    "sft_jsonl": "data",
    "seq": "seq_len",
    "micro_bs": "batch_size",
    "warmup": "warmup_steps",
    "wd": "weight_decay",
    "ckpt": "activation_checkpointing",
    "mode": None,  # checked, then dropped
    "resume": "resume_from",
}


def respell(flags: Mapping[str, Any], mode: str) -> dict[str, Any]:
    """The flags under our names."""
    if (given := flags.get("mode", mode)) != mode:
        advice = f"run {given}.py with these flags" if given in ("cpt", "sft") else f"give --mode={mode}, or none"
        raise UserError(f"this is {mode}.py, and --mode is {given}: {advice}.")
    # A bare --resume is dropped: runs always resume.
    flags = {name: value for name, value in flags.items() if (name, value) != ("resume", True)}
    return {ours: value for name, value in flags.items() if (ours := _OUR_NAMES.get(name, name))}


def keep_cpt_meanings(settings: Settings, sources: Sequence[Source]) -> None:
    usual = ",".join(source.name for source in sources if source.name in _USUAL_REPLAY)
    settings.replay_sources = settings.replay_sources or usual
    core.fill_in(settings, mix_by="documents")
    if hasattr(settings, "left_open"):  # settings.json has no `mode`, so it must take these as given
        settings.left_open = [name for name in settings.left_open if name not in ("replay_sources", "mix_by")]


def unpad_budget(settings: Settings, mix: Mix, padded_len: int) -> None:
    """`--mode sft` lines were sized for one padded row per example. This keeps their numbers of examples."""
    example_tokens = settings.seq_len / sum(float(s.share * s.per_row("documents")) for s in mix.sources)
    for name in ("tokens", "global_tokens"):
        if padded := getattr(settings, name):
            setattr(settings, name, max(1, round(padded / padded_len * example_tokens)))
            core.say(f"{name} {padded:,} counts as {padded // padded_len:,} examples")
    if settings.global_tokens and not settings.grad_accum_steps:
        settings.batch_size = None  # a micro-batch of that many packed rows could exceed the whole step
        getattr(settings, "left_open", []).append("batch_size")
