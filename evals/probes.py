"""Probes: does the model know a phrase, given the sentence that leads up to it? Scored as Bittensor's SN38 does."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import core
from core import UserError
from evals.scoring import Scored, log_probabilities
from loaders.read.readers import ReadOptions, Record, csv_records


class Probe(NamedTuple):
    year: int
    weight: float
    prompt: str
    phrase: str
    occurs: bool


def prompt_before(sentence: str, phrase: str) -> str | None:
    """The sentence before the phrase's last occurrence, ignoring case. Whole words are preferred to a word's start."""
    spaced = phrase[0].isdigit() or phrase[0].lower() != phrase[0].upper()  # scripts without case may have no spaces
    beginning = r"(?<!\w)" if spaced else ""
    for ending in (r"(?!\w)", ""):
        pattern = f"{beginning}(?={re.escape(phrase)}{ending})"
        if starts := [match.start() for match in re.finditer(pattern, sentence, re.IGNORECASE)]:
            return sentence[: starts[-1]].rstrip()
    return None


def is_probe(columns: Mapping[str, Any]) -> bool:
    return {"year", "sentence", "phrase"} <= columns.keys()


def _probe(record: Record) -> Probe:
    cells = {name: "" if value is None else str(value).strip() for name, value in record.columns.items()}
    if record.fault or not is_probe(cells):
        problem = record.fault or f"probes need the columns year, sentence and phrase, not {list(cells)}"
        raise UserError(f"{record.origin}, {record.place}: {problem}: fix the file.")
    try:
        year = float(cells["year"])
        weight = float(cells.get("weight", "").replace(",", ".") or 1)
    except ValueError:
        year = weight = math.nan
    if not (year.is_integer() and abs(year) < 1e9 and 0 <= weight < math.inf and cells["sentence"] and cells["phrase"]):
        remedy = "give a year, sentence, phrase and a weight of 0 or more"
        raise UserError(f"{record.origin}, {record.place}: {remedy}, not {str(cells)[:200]}.")
    prompt = prompt_before(cells["sentence"], cells["phrase"])
    if prompt is None:
        return Probe(int(year), weight, cells["sentence"], cells["phrase"], occurs=False)
    return Probe(int(year), weight, prompt, cells["phrase"], occurs=True)


def read_probes(path: str) -> list[Probe]:
    if not path:
        return []
    options = ReadOptions()
    probes = probes_of(csv_records(Path(path), options), path)
    options.report.warn(path)
    return probes


def probes_of(records: Iterable[Record], path: str) -> list[Probe]:
    probes = list(map(_probe, records))
    if not any(probe.weight for probe in probes):
        raise UserError(f"{path} holds no probes: it needs a header year,sentence,phrase and rows under it.")
    if absent := [probe.phrase for probe in probes if not probe.occurs]:
        core.warn(
            f"in {len(absent)} probes, such as {absent[0]!r}, the phrase is not in the sentence: it continues it."
        )
    return probes


def probe_scores(model: core.LanguageModel, tokenizer: core.Tokenizer, probes: Sequence[Probe]) -> np.ndarray:
    """The log-probability of each phrase."""
    bos = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    prompts = [bos + ids for ids in tokenizer.encode([probe.prompt for probe in probes])]
    prompts = [ids or tokenizer.encode_prompt("") for ids in prompts]  # the first token needs one before it
    phrases = tokenizer.encode([" " + probe.phrase for probe in probes])
    rows = [Scored((a + b)[-model.context - 1 :], len(b)) for a, b in zip(prompts, phrases, strict=True)]
    return np.array([np.log(np.exp(logs) + 1e-10).sum() for logs in log_probabilities(model, rows)])


def known_shares(probes: Sequence[Probe], scores: np.ndarray, epsilon: float, cutoff: int | None) -> dict[str, float]:
    """The median score, and the weighted share that is known: overall, by year, and around any `cutoff_year`."""
    years = np.array([probe.year for probe in probes])
    weights = np.array([probe.weight for probe in probes])

    def known(chosen: np.ndarray) -> float:
        total = weights[chosen].sum()
        return float(weights[chosen & (scores > epsilon)].sum() / total) if total else math.nan

    shares = {"known": known(np.ones(len(probes), bool)), "median": float(np.sort(scores)[len(scores) // 2])}
    shares |= {f"known/{year}": known(years == year) for year in np.unique(years)}
    if cutoff:
        shares |= {"known_up_to_cutoff": known(years <= cutoff), "known_after_cutoff": known(years > cutoff)}
    return shares
