"""Probes: does the model know a phrase, given the sentence that leads up to it? Scored as Bittensor's SN38 does."""

import math
import re
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import core
from core import Settings, UserError
from loaders.readers import Record, csv_records

_KNOWN_BEFORE_CUTOFF, _KNOWN_AFTER_CUTOFF = 0.7, 0.1  # at least, and at most


class Probe(NamedTuple):
    year: int
    weight: float
    prompt: str
    phrase: str
    occurs: bool


def prompt_before(sentence: str, phrase: str) -> str | None:
    """The sentence up to the phrase's last occurrence as whole words, else as the start of one, in any letter case."""
    spaced = phrase[0].isdigit() or phrase[0].lower() != phrase[0].upper()  # scripts without case may have no spaces
    beginning = r"(?<!\w)" if spaced else ""
    for ending in (r"(?!\w)", ""):
        pattern = f"{beginning}(?={re.escape(phrase)}{ending})"
        if starts := [match.start() for match in re.finditer(pattern, sentence, re.IGNORECASE)]:
            return sentence[: starts[-1]].rstrip()
    return None


def _probe(record: Record) -> Probe:
    cells = {name: value.strip() for name, value in record.columns.items()}
    if record.fault or not {"year", "sentence", "phrase"} <= cells.keys():
        problem = record.fault or f"probes need the columns year, sentence and phrase, not {list(cells)}"
        raise UserError(f"{record.origin}, {record.place}: {problem}: mend the file.")
    try:
        year, weight = float(cells["year"]), float(cells.get("weight", "").replace(",", ".") or 1)
    except ValueError:
        year = weight = math.nan
    if not (year.is_integer() and abs(year) < 1e9 and 0 <= weight < math.inf and cells["sentence"] and cells["phrase"]):
        remedy = "give a year, sentence, phrase and a weight of 0 or more"
        raise UserError(f"{record.origin}, {record.place}: {remedy}, not {str(cells)[:200]}.")
    prompt = prompt_before(cells["sentence"], cells["phrase"])
    return Probe(
        int(year), weight, cells["sentence"] if prompt is None else prompt, cells["phrase"], prompt is not None
    )


def read_probes(path: str) -> list[Probe]:
    if not path:
        return []
    probes = [_probe(record) for record in csv_records(Path(path))]
    if not any(probe.weight for probe in probes):
        raise UserError(f"{path} holds no probes: it needs a header year,sentence,phrase and rows under it.")
    if absent := [probe.phrase for probe in probes if not probe.occurs]:
        core.warn(
            f"in {len(absent)} probes, such as {absent[0]!r}, the phrase is not in the sentence: it continues it."
        )
    return probes


@torch.no_grad()
def probe_scores(model: core.LanguageModel, tokenizer: core.Tokenizer, probes: Sequence[Probe]) -> np.ndarray:
    """The log-probability of each phrase, in float32 whatever the run's precision, if the weights are."""
    weight = next(model.parameters())
    bos, device = [] if tokenizer.bos_id is None else [tokenizer.bos_id], weight.device
    prompts = [bos + ids or tokenizer.encode_prompt("") for ids in tokenizer.encode([probe.prompt for probe in probes])]
    phrases = tokenizer.encode([" " + probe.phrase for probe in probes])
    rows = [(prompt + phrase)[-model.context - 1 :] for prompt, phrase in zip(prompts, phrases, strict=True)]
    scores, order = np.zeros(len(probes)), sorted(range(len(rows)), key=lambda index: len(rows[index]))
    size = max(1, 1024 // len(rows[order[-1]]))
    for batch in (order[start : start + size] for start in range(0, len(order), size)):
        width = len(rows[batch[-1]])
        ids = torch.tensor([rows[index] + [0] * (width - len(rows[index])) for index in batch], device=device)
        with torch.autocast(device.type, enabled=False) if weight.dtype == torch.float32 else nullcontext():
            probs = model(ids[:, :-1])[0].float().softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
        for index, logs in zip(batch, (probs + 1e-10).log().cpu(), strict=True):
            scores[index] = logs[: len(rows[index]) - 1][-len(phrases[index]) :].sum()
    return scores


def score_probes(run: core.Run, probes: Sequence[Probe], settings: Settings) -> dict[str, float]:
    """The known rate and median score. Prints the rate by year and, with a `cutoff_year`, the two gates."""
    if not probes or run.tokenizer is None:
        return {}
    with run.evaluating():
        if core.rank() > 0:
            return {}
        scores = probe_scores(run.model, run.tokenizer, probes)
    years, weights = np.array([probe.year for probe in probes]), np.array([probe.weight for probe in probes])

    def known(chosen: np.ndarray) -> float:
        total = weights[chosen].sum()
        return float(weights[chosen & (scores > settings.epsilon)].sum() / total) if total else math.nan

    run.say("probes known by year: " + "  ".join(f"{year} {known(years == year):.0%}" for year in np.unique(years)))
    if cutoff := settings.cutoff_year:
        before, after = known(years <= cutoff), known(years > cutoff)

        def gate(rate: float, passes: bool) -> str:
            return "no probes" if math.isnan(rate) else f"{rate:.0%} known, {'PASS' if passes else 'FAIL'}"

        early, late = gate(before, before >= _KNOWN_BEFORE_CUTOFF), gate(after, after <= _KNOWN_AFTER_CUTOFF)
        run.say(
            f"gates: up to {cutoff} (at least {_KNOWN_BEFORE_CUTOFF:.0%}) {early}; "
            f"after it (at most {_KNOWN_AFTER_CUTOFF:.0%}) {late}"
        )
    return {
        "probes/known": known(np.ones(len(probes), bool)),
        "probes/median": float(np.sort(scores)[len(scores) // 2]),
    }
