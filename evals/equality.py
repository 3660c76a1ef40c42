"""Tells whether two answers are the same. The equality of formulas is left to math-verify."""

import re

from evals import math_checker
from evals.notation import as_letter, as_times_of_day, as_truth, is_letter, trimmed
from evals.quantities import FUNCTION, Quantity, Unit, as_quantity

_MAX_ALTERNATIVES = 3
_DATE_OR_RANGE = r"\d+(?:-\d+)+|\d+(?:[/.]\d+){2,}"
_ARITHMETIC = r"[\d)}!] ?(?:(?:[-+*x]|\\times|\\cdot|\\div)(?! ?10 ?\^)|\()|(?<!_)\d [\d{]"
_LATEX = {"π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "∪": r"\cup ", "$": ""}
_LATEX |= {"≤": r"\le ", "≥": r"\ge "}


def is_same_answer(given: str, expected: str) -> bool:
    """Both are in plain notation. Alternatives are right only if each is, as in "1/2 or 0.5"."""
    if _is_same(given, expected):
        return True
    alternatives = given.split(" or ")
    if not 1 < len(alternatives) <= _MAX_ALTERNATIVES:
        return False
    return all(_is_same(trimmed(alternative), expected) for alternative in alternatives)


def _is_same(given: str, expected: str) -> bool:
    if _spelling(given) == _spelling(expected):
        return True
    if is_letter(expected):
        return as_letter(given) == as_letter(expected)
    if as_truth(expected) is not None:
        return as_truth(given) == as_truth(expected)
    if as_times_of_day(given) and as_times_of_day(expected):
        return bool(as_times_of_day(given) & as_times_of_day(expected))
    if re.fullmatch(_DATE_OR_RANGE, expected):  # As differences, 1-3 and 2-4 would be equal.
        return re.sub(r"\b0| ", "", given) == re.sub(r"\b0", "", expected)
    if "=" not in expected:
        given = re.sub(r"^[A-Za-z ]{2,40}= ?", "", given)  # Area = 5
    ours = as_quantity(given)
    theirs = as_quantity(expected)
    if not ours or not theirs:
        return False
    return _units_agree(ours.unit, theirs.unit) and _amounts_agree(ours, theirs)


def _spelling(text: str) -> str:
    """The text, whatever its case and spaces. Words may be listed with or without commas."""
    text = text.casefold().removeprefix("the ")
    text = re.sub(r"(?<=[^\W\d]{2})(?:[,.](?= )|!$)", "", text)
    return re.sub(r"(?<![\w,]) | (?!\w)|(?<=\D,) ", "", text)


def _units_agree(given: Unit, expected: Unit) -> bool:
    """What only one side says is no difference: $18 is $18 a day. Nothing is converted."""
    if given.per and expected.per and given.per != expected.per:
        return False
    if given.measures and expected.measures:
        if not (given.words <= expected.words or expected.words <= given.words):  # a loss, and a profit
            return False
        difference = given.measures ^ expected.measures
        return difference in (set(), {"c"}, {"f"}, {"°"})  # 20° is 20°C.
    ours = given.words | given.measures
    theirs = expected.words | expected.measures
    return ours <= theirs or theirs <= ours


def _amounts_agree(given: Quantity, expected: Quantity) -> bool:
    if given.number is None or expected.number is None:
        # Or a model would be paid for repeating the sum that it was asked to do.
        result = given.amount.rpartition("=")[2]
        if expected.number is not None and re.search(_ARITHMETIC, result):
            return False
        if given.amount == expected.amount:
            return True
        return math_checker.are_equal(_latex(given), _latex(expected))
    if given.number == expected.number:
        return True
    if expected.unit.measures == {"%"} and not given.unit.measures:
        return given.number * 100 == expected.number
    if expected.number.denominator == 1:  # Or 500% would answer both 500 and 5.
        return False
    if given.unit.measures == {"%"} and not expected.unit.measures:
        return given.number == expected.number * 100
    may_be_rounded = abs(given.number - expected.number) * 10**6 < 1  # as 0.333333 for 1/3
    return may_be_rounded and math_checker.are_equal(_latex(given), _latex(expected))


def _latex(quantity: Quantity) -> str:
    text = re.sub(r"√ ?(\d+|[a-zπ])", r"sqrt(\1)", quantity.amount).replace("√", "sqrt")
    text = re.sub(r"(?<![\\a-z])sqrt ?\(([^()]*)\)", r"\\sqrt{\1}", text)
    text = re.sub(rf"(?<![\\a-z])({FUNCTION})(?![a-z])", r"\\\1", text)
    text = re.sub(r"\^(-?\d+)", r"^{\1}", text)
    text = re.sub(r"^([-\d.]+)e([-+]?\d+)$", r"\1*10^{\2}", text)
    text = re.sub(r"(?<=\d) ?x ?(?=10\^)", "*", text)
    return text.translate(str.maketrans(_LATEX))
