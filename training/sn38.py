"""Bittensor's SN38: the command lines of its trainer's `--mode cpt` and `--mode sft`, its limit and its probes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import core
from core import Settings, UserError
from evals.probes import Probe, known_shares, probe_scores
from interop.hf_model import HFModel
from loaders.mixing import Mix
from loaders.read.source import Source
from runtime.files import digest
from runtime.settings import fill_in
from runtime.trainable import count_parameters

_MAX_PARAMS = 2_200_000_000
_KNOWN_BEFORE_CUTOFF = 0.7  # Its first gate asks for at least this share of the probes.
_KNOWN_AFTER_CUTOFF = 0.1  # Its second gate allows at most this share.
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


def translate_flags(flags: Mapping[str, Any], mode: str) -> dict[str, Any]:
    """Returns the flags under our names."""
    given = flags.get("mode", mode)
    if given != mode:
        advice = f"run {given}.py with these flags" if given in ("cpt", "sft") else f"give --mode={mode}, or none"
        raise UserError(f"this is {mode}.py, and --mode is {given}: {advice}.")
    # A bare --resume is dropped: runs always resume.
    flags = {name: value for name, value in flags.items() if (name, value) != ("resume", True)}
    return {ours: value for name, value in flags.items() if (ours := _OUR_NAMES.get(name, name))}


def keep_cpt_meanings(settings: Settings, sources: Sequence[Source]) -> None:
    usual = ",".join(source.name for source in sources if source.name in _USUAL_REPLAY)
    settings.replay_sources = settings.replay_sources or usual
    fill_in(settings, mix_by="documents")
    # settings.json has no `mode`, so it must take these as given.
    settings.unset = [name for name in settings.unset if name not in ("replay_sources", "mix_by")]


def unpad_budget(settings: Settings, mix: Mix, padded_len: int) -> None:
    """`--mode sft` lines were sized for one padded row per example. This keeps their numbers of examples."""
    example_tokens = settings.seq_len / sum(float(s.share * s.per_row("documents")) for s in mix.sources)
    for name in ("tokens", "global_tokens"):
        if padded := getattr(settings, name):
            setattr(settings, name, max(1, round(padded / padded_len * example_tokens)))
            core.say(f"{name} {padded:,} counts as {padded // padded_len:,} examples")
    if settings.global_tokens and not settings.grad_accum_steps:
        settings.batch_size = None  # a micro-batch of that many packed rows could exceed the whole step
        settings.unset.append("batch_size")


def is_sn38(model: core.LanguageModel) -> bool:
    return isinstance(model, HFModel) and model.hf_config["model_type"].startswith("sn38-")


def check_size(model: core.LanguageModel, max_params: int | None) -> None:
    """Refuses a model above `max_params`, which for an SN38 architecture is by default that subnet's limit."""
    if max_params is None and is_sn38(model):
        max_params = _MAX_PARAMS
    count = count_parameters(model)
    if max_params and count > max_params:
        raise UserError(f"the model has {count:,} parameters, above --max_params={max_params}: take a smaller base.")


def score_probes(run: core.Run, probes: Sequence[Probe], settings: Settings) -> dict[str, float]:
    """Returns the known share and median score. Prints the share by year and, with a `cutoff_year`, both gates."""
    if not probes or run.tokenizer is None:
        return {}
    with run.evaluating():
        if core.rank() > 0:
            return {}
        shares = known_shares(
            probes, probe_scores(run.model, run.tokenizer, probes), settings.epsilon, settings.cutoff_year
        )
    asked = digest(repr((probes, settings.epsilon)))
    run.log({"probes/digest": int(asked[:6], 16)})  # so that scores on other probes are never compared
    by_year = (f"{name.removeprefix('known/')} {share:.0%}" for name, share in shares.items() if "/" in name)
    run.say("probes known by year: " + "  ".join(by_year))
    if settings.cutoff_year:
        before = shares["known_up_to_cutoff"]
        after = shares["known_after_cutoff"]
        early = _gate(before, before >= _KNOWN_BEFORE_CUTOFF)
        late = _gate(after, after <= _KNOWN_AFTER_CUTOFF)
        run.say(
            f"gates: up to {settings.cutoff_year} (at least {_KNOWN_BEFORE_CUTOFF:.0%}) {early}; "
            f"after it (at most {_KNOWN_AFTER_CUTOFF:.0%}) {late}"
        )
    return {"probes/known": shares["known"], "probes/median": shares["median"]}


def _gate(share: float, passes: bool) -> str:
    return "no probes" if math.isnan(share) else f"{share:.0%} known, {'PASS' if passes else 'FAIL'}"
