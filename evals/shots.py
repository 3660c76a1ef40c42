"""Few-shot prompts: solved examples that come before each question."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from core import UserError
from loaders.read.source import Source
from loaders.read.splits import list_files, splits_of

Solved = TypeVar("Solved")


def shots_source(source: Source, scored: Source) -> Source:
    """The training split, if the dataset has one beside the part that is scored. Otherwise that part itself."""
    if source.needs_datasets:
        has_train = source.is_on_hub or "train" in splits_of(list_files(source.path)).values()
    else:
        has_train = "train" in source.splits.values() and scored.split != "all"
    return replace(scored, split="train") if has_train else scored


def choose_shots(
    name: str, questions: Sequence[Solved], pool: Sequence[Solved], n_shots: int, key: Callable[[Solved], object]
) -> list[list[Solved]]:
    """For each question, the pool's first examples, but never itself. So most prompts share their beginning."""
    shots = [[shot for shot in pool if key(shot) != key(question)][:n_shots] for question in questions]
    if (fewest := min(map(len, shots))) < n_shots:
        raise UserError(f"{name} has only {fewest} other questions with an answer to show: lower --shots.")
    return shots
