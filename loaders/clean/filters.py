"""Gopher's rules for junk and repetition (Rae et al., 2021) and FineWeb's (Penedo et al., 2024), with their limits.

They were made for English. Here a word of Chinese, Japanese or Thai is two characters, a word keeps its vowel signs,
and a sentence may end in any script's mark. Like FineWeb-2, they leave out the rules on stop words and short lines.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]{{1,2}}|[^\\s\u3000-\u303f\uff00-\uff0f\uff1a-\uff1f{_UNSPACED}]+")
_UNSPACED_LETTER = re.compile(f"[{_UNSPACED}\uac00-\ud7af]")  # With Korean, whose words are as short
_LETTER = re.compile(r"[^\W\d_]")
_MOST_IN_COMMONEST = {2: 0.20, 3: 0.18, 4: 0.16}  # Of the characters, for n-grams of so many words
_MOST_IN_REPEATED = {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.10}


def _lines(text: str) -> list[str]:
    return [line for line in map(str.strip, text.split("\n")) if line]


def _share(items: Sequence[str], test: Callable[[str], object]) -> float:
    return sum(bool(test(item)) for item in items) / max(1, len(items))


def _repeats(items: Sequence[str]) -> tuple[float, float]:
    """The share of the items that repeat an earlier one, and their share of the characters."""
    distinct = set(items)
    return 1 - len(distinct) / len(items), 1 - sum(map(len, distinct)) / sum(map(len, items))


def junk(text: str) -> str:
    """Each filter returns the rule that a text breaks, if any."""
    words = _WORD.findall(text)
    lines = _lines(text)
    if len(words) < 50:
        return "under 50 words"
    is_spaced = _share(words, _UNSPACED_LETTER.match) < 0.1
    if is_spaced and not 3 <= sum(map(len, words)) / len(words) <= 10:
        return "very short or long words"
    if max(text.count("#"), text.count("...") + text.count("…")) > 0.1 * len(words):
        return "many hashes or ellipses"
    if _share(lines, lambda line: line[0] in "•-*") > 0.9:
        return "nearly all bullet points"
    if _share(lines, lambda line: line.endswith(("...", "…"))) > 0.3:
        return "lines that trail off"
    if _share(words, _LETTER.search) < 0.8:
        return "many words without a letter"
    return ""


def repetition(text: str) -> str:
    paragraphs = re.split(r"\n\s*\n", text.strip())
    for name, items in (("paragraphs", paragraphs), ("lines", _lines(text))):
        of_items, of_characters = _repeats(items)
        if of_items > 0.3 or of_characters > 0.2:
            return f"repeated {name}"
    return "repeated phrases" if _repeats_phrases(_WORD.findall(text)) else ""


def _repeats_phrases(words: Sequence[str]) -> bool:
    numbers: dict[str, int] = {}
    ids = np.array([numbers.setdefault(word, len(numbers)) for word in words], np.int64)
    lengths = np.array([len(word) + 1 for word in words])
    grams = ids  # A number for the n-gram that begins at each word
    for n in range(2, min(11, len(words))):
        _, firsts, grams, counts = np.unique(grams[:-1] * len(numbers) + ids[n - 1 :], True, True, True)
        if n in _MOST_IN_COMMONEST:
            is_repeat = (grams == counts.argmax()) & (counts.max() > 2)  # In a short text, twice is chance.
        else:
            is_repeat = firsts[grams] < np.arange(len(grams))
        is_covered = np.convolve(is_repeat, np.ones(n)) > 0
        if lengths[is_covered].sum() > (_MOST_IN_COMMONEST | _MOST_IN_REPEATED)[n] * lengths.sum():
            return True
    return False


def fineweb(text: str) -> str:
    lines = _lines(text)
    if _share(lines, _ends_a_sentence) < 0.12:
        return "few lines end in punctuation"
    if _repeats(lines)[1] > 0.1:
        return "repeated lines"
    if len(lines) > 0.3 * len(_WORD.findall(text)):
        return "a list of short items"
    return ""


def _ends_a_sentence(line: str) -> bool:
    return unicodedata.category(line[-1]) in ("Po", "Pf") or line[-1] in "」』"


FILTERS = {"junk": junk, "repetition": repetition, "fineweb": fineweb}
