"""Finds the final answer in a text, and tells whether it is the reference's."""

import re
from collections.abc import Sequence
from fractions import Fraction

Answer = Fraction | str

_DECIMAL = r"(?:\d{1,3}(?:,\d{3}){1,20}(?!\d)|\d{1,60})(?:\.\d{1,60})?|(?<!\.)\.\d{1,60}"
_SIGN = r"(?P<sign>(?<![)\]])-)?"  # not that of (1 + 2)-3
_NUMBER = rf"(?<!\w)(?<!\d\.){_SIGN}[$€£¥₹]?(?P<top>{_DECIMAL})(?:/(?P<bottom>\d{{1,60}}))?(?!\d)"
# A sign, a word or a letter of measure. Not a capitalised word or a time of day: 3 March is not 3 July.
_UNITS = r"(?:\s*[%°$€£¥₹]|\s+(?![ap]m\b)(?:[a-z]{2,}(?:/[a-z]+)?|[A-Z]{3})\b|\s?(?:[kcm]?[gm]|[hsL])\b){0,3}"
_LEAST_WORDS_OF_PROSE = 3


def is_exact_match(text: str, reference: str | Sequence[str], *, is_cut: bool = False) -> bool:
    if is_cut and not _marked_answers(text):
        return False
    return any(_given(text, like=expected) == expected for expected in _accepted(reference))


def reference_answer(reference: str) -> str:
    return _shown(_expected(reference)) or ""


def final_answer(text: str, reference: str | Sequence[str], *, is_cut: bool = False) -> str | None:
    if is_cut and not _marked_answers(text):
        return None
    return _shown(_given(text, like=_accepted(reference)[0]))


def _accepted(reference: str | Sequence[str]) -> list[Answer]:
    return [_expected(each) for each in ([reference] if isinstance(reference, str) else reference)]


def _expected(reference: str) -> Answer:
    """What is marked, else the last number of a worked answer, else all of it: x^2+1 is not the number 1."""
    marked = _marked_answers(reference)
    if marked:
        return marked[0]
    is_prose = len(re.findall(r"(?<!\S)[^\W\d_]{2,}", reference)) >= _LEAST_WORDS_OF_PROSE
    last = _last_number(reference) if is_prose else None
    return _value(reference) if last is None else last


def _given(text: str, like: Answer) -> Answer | None:
    """After `####`, else in `\\boxed{}`, else the last number; or all of the text, if the reference is no number."""
    marked = _marked_answers(text, wants_number=isinstance(like, Fraction))
    if marked:
        return marked[0]
    return _last_number(text) if isinstance(like, Fraction) else _value(text)


def _marked_answers(text: str, wants_number: bool = False) -> list[Answer]:
    """The likeliest first. Markdown's headings have four hashes too, so words count only on the last line."""
    hashed = [_value(line) for line in re.findall(r"####(?!#)(.*)", text)]
    numbers: list[Answer] = [answer for answer in hashed if isinstance(answer, Fraction)]
    last_line = hashed[-1:] if "####" in text.rstrip().rpartition("\n")[2] and not wants_number else []
    return [answer for answer in (*numbers, *map(_value, _last_box(text)), *last_line) if answer != ""]


def _last_box(text: str) -> list[str]:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"[{}]", rest if found else ""):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return [rest[: brace.start()]]
    return []


def _without_latex(text: str) -> str:
    text = re.sub(r"\\(?:text|mathrm|mathbf|textbf|mbox)\{([^{}]*)\}", r" \1", text.replace("\u2212", "-"))
    text = re.sub(r"(?<!\d)(\d{0,9})\\[dt]?frac\{(-?\d{1,60})\}\{(\d{1,60})\}", _as_plain_fraction, text)
    text = re.sub(r"\b([kcm]?m|ft|in)\^\{?[23]\}?", r"\1", text)  # square metres
    text = re.sub(r"\\[dt]frac", r"\\frac", text).replace("{,}", ",")
    return re.sub(r"\\left|\\right|\\[,;!()\[\]]|\^\{?\\circ\}?|\*\*|\\(?=[$%])", "", text)


def _as_plain_fraction(match: re.Match[str]) -> str:
    whole, top, bottom = (int(digits or 0) for digits in match.groups())
    return f"{whole * bottom + top}/{bottom}"


def _value(text: str) -> Answer:
    """The number that the text is, commas and units aside. Else the text, whatever its case and spaces."""
    text = " ".join(_without_latex(text).split()).strip("$: ").removesuffix(".").rstrip("$ ")
    match = re.fullmatch(rf"(?:[a-zA-Z] ?= ?)?{_NUMBER}{_UNITS}", text)
    return _fraction(match) if match else text.replace(" ", "").casefold()


def _last_number(text: str) -> Answer | None:
    matches = list(re.finditer(_NUMBER, _without_latex(text)))
    return _fraction(matches[-1]) if matches else None


def _fraction(match: re.Match[str]) -> Answer:
    bottom = int(match["bottom"] or 1)
    if not bottom:
        return match[0]
    return Fraction(match["top"].replace(",", "")) / bottom * (-1 if match["sign"] else 1)


def _shown(answer: Answer | None) -> str | None:
    """For a person to read."""
    if isinstance(answer, Fraction) and answer.denominator > 1:
        return str(float(answer))
    return None if answer is None else str(answer)
