"""Few-shot prompts: solved examples that come before each question."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from typing import TypeVar

from core import UserError

Solved = TypeVar("Solved")


def choose_shots(
    name: str, questions: Sequence[Solved], pool: Sequence[Solved], n_shots: int, key: Callable[[Solved], object]
) -> list[list[Solved]]:
    """For each question, the pool's first examples, but never itself. So most prompts share their beginning.

    A question with a preamble, which names MMLU's subject, gets only examples with the same.
    """
    by_preamble = defaultdict[str, list[Solved]](list)
    for shot in pool:
        by_preamble[getattr(shot, "preamble", "")].append(shot)
    shots = []
    for question in questions:
        others = (shot for shot in by_preamble[getattr(question, "preamble", "")] if key(shot) != key(question))
        shots.append(list(islice(others, n_shots)))
    if (fewest := min(map(len, shots))) < n_shots:
        raise UserError(f"{name} has only {fewest} other questions with an answer to show: lower --shots.")
    return shots
