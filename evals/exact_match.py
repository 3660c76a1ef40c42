"""The default reward: whether a completion's final answer is the reference's.

`is_exact_match` is for your own rewards too. Any thread or process may call it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from evals.answers import given_answer, marked_answer, outside_thoughts
from evals.equality import is_same_answer
from evals.notation import plain, trimmed

Reference = str | float | bool
References = Reference | Iterable[Reference]


def is_exact_match(text: str | Sequence[Mapping[str, Any]], reference: References, *, is_cut: bool = False) -> bool:
    """Of turns, the last is read. Any of a list of references is right. `is_cut` says that the token limit ended it."""
    if not isinstance(text, str):
        text = str(text[-1].get("content") or "")
    _, is_right = _judge(text, reference, is_cut)
    return is_right


def final_answer(text: str, reference: References, *, is_cut: bool = False) -> str | None:
    """What is taken from the text. The reference tells what kind of answer to look for."""
    given, _ = _judge(text, reference, is_cut)
    return given


def reference_answer(reference: Reference) -> str:
    """The value that is compared: the answer that the reference marks, or else all of it."""
    text = plain(outside_thoughts(str(reference)))
    return marked_answer(text) or trimmed(text)


def _judge(text: str, reference: References, is_cut: bool) -> tuple[str | None, bool]:
    if isinstance(reference, str) or not isinstance(reference, Iterable):
        reference = [reference]
    text = plain(outside_thoughts(text))
    first_found = None
    for expected in (reference_answer(each) for each in reference if each is not None):
        given = given_answer(text, expected, is_cut)
        if given and is_same_answer(given, expected):
            return given, True
        first_found = first_found or given
    return first_found, False
