"""Reads numbers and formulas with their units, alone or within a sentence."""

import re
from dataclasses import dataclass
from fractions import Fraction

_MAX_CHARACTERS = 1000  # A longer answer is only text.

FUNCTION = r"sqrt|pi|log|ln|exp|sin|cos|tan"
_DECIMAL = r"(?:\d{1,3}(?:,\d{3}){1,20}(?!\d)|\d{1,60})(?:\.\d{1,60})?|(?<!\.)\.\d{1,60}"
_CURRENCY = "[$€£¥₹]"
_NUMBER = re.compile(
    r"(?P<sign>[-+]?) ?"
    r"(?:(?P<whole>\d{1,60}) (?=\d+/))?"  # the 2 of 2 1/2
    rf"(?P<top>{_DECIMAL}|\d{{1,3}}(?: \d{{3}}){{1,20}})"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3})| ?/ ?(?P<bottom>\d{1,60}))?"
)

# These words change the number before them, so they are no units.
_OPERATION = r"squared|cubed|factorial|pi|and a half|halves|(?:third|fourth|fifth|tenth)s"
_POWERS_OF_TEN = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9}
_POWERS_OF_TEN |= {"trillion": 12, "mn": 6, "bn": 9, "百": 2, "千": 3, "万": 4, "亿": 8}
_SCALE = rf"(?i:{'|'.join(_POWERS_OF_TEN)})s?(?![a-z克米瓦])"  # 千克 is a kilogram.

# Commas part the measures, and spaces the names of one.
_MEASURE_NAMES = """
    % percent pct, $ dollar usd, € euro eur, £ pound gbp lb, ¥ yuan yen 元, ₹ rupee inr rs, cent ¢,
    ° degree deg 度, c celsius, f fahrenheit, k kelvin, rad radian, am, pm, square sq, cubic,
    ms millisecond, s sec second 秒, min minute 分钟, h hr hour 小时, day 天, week, month, yr year 年,
    mm millimeter millimetre, cm centimeter centimetre 厘米, m meter metre 米,
    km kilometer kilometre 千米 公里, inch inches, ft foot feet, yd yard, mi mile,
    mg milligram, g gram 克, kg kilogram 千克 公斤, oz ounce,
    ml milliliter millilitre, l liter litre, gal gallon, n newton, j joule, w watt, v volt, hz hertz
"""
_SYNONYMS = [group.split() for group in _MEASURE_NAMES.split(",")]
_MEASURES = {name: names[0] for names in _SYNONYMS for name in names}
_MONTH = "january|february|march|april|may|june|july|august|september|october|november|december"
_NO_UNIT = rf"(?:{_OPERATION}|{FUNCTION}|{_MONTH}|or|not|maybe|perhaps)\b"
_POWER = r"(?:\^(?:[23]|\{[23]\}))?"
# A capitalised word is no unit: 3 March is not 3. Nor is any letter: 2x is not 2.
_UNIT_PARTS = [
    rf" ?(?:[%¢]|°(?: ?[CF]\b)?|{_CURRENCY}(?!\d)|(?![或和])[\u4e00-\u9fff]{{1,4}})",
    rf"(?: a)? (?!{_NO_UNIT})(?:[^\W\d_A-Zπ]{{2,20}}|[A-Z]{{3}}|Celsius|Fahrenheit)\b{_POWER}",
    r" (?:[kmM]?(?:Hz|Pa|Wh?|[JLNVΩ])|K)\b",
    rf"(?: |(?<=\d))(?:[kcm]?m\b{_POWER}|(?:[km]?g|m?L|ml|[hs]|min|hrs?|ft|lbs?|oz|st|nd|rd|th)\b)",
    rf"/(?:[a-z]{{2,20}}|[hsL])\b{_POWER}",
]
_SCALE_AND_UNIT = rf"(?P<scale>(?: ?{_SCALE}){{0,3}})(?P<unit>(?:{'|'.join(_UNIT_PARTS)}){{0,4}})"
_END_OF_UNIT = r"\b(?:in|to|for|of|at|on|and|is|are|as|left|total|altogether|now|remaining)\b"

_ATOMS = [
    rf"(?:{_DECIMAL})(?:e[-+]?\d{{1,3}}|:\d\d(?!\d))?",
    rf"{_CURRENCY}(?=[\d.])|[√π^(){{}}]|(?<=\))!|(?<=[({{^])-|(?<=\\sqrt)\[\d\]",
    r"\\(?!approx|boxed|times|cdot|div|[rR]ightarrow|implies|neq?\b|end)"
    r"[a-z]{2,12}(?:_\w)?(?: (?=\d))?",
    # The g of "5g of salt" is no variable.
    rf"(?<![A-Za-z'])(?!(?<=\d)[ghms] [a-z]{{2}})(?:{FUNCTION}|[a-z])(?![A-Za-z])",
]
_ATOM = f"(?:{'|'.join(_ATOMS)})"
# A hyphen between digits joins nothing, as in a range or a score.
_JOINT = r" ?(?:[+*/]|\\times|\\cdot|\\div) ?-?| - |(?<!\d)-|-(?!\d)| x (?=\d)| (?=[\\√π^]|\d+/\d)"
_EXPRESSION = re.compile(
    r"(?<![A-Za-z\d\\])(?<!\d\.)"
    r"(?P<amount>(?:(?<![A-Za-z\d)\]])-)?"
    rf"{_ATOM}(?:(?:{_JOINT})?{_ATOM}){{0,200}}(?: (?:{_OPERATION})\b)?)"
    rf"{_SCALE_AND_UNIT}"
)


@dataclass(frozen=True)
class Unit:
    measures: frozenset[str]  # those that we know, each by one name
    words: frozenset[str]  # the others, such as "red apples"
    per: frozenset[str]


@dataclass(frozen=True)
class Quantity:
    amount: str  # a number or a formula
    number: Fraction | None  # if the amount is a plain number
    unit: Unit


def expressions_in(text: str) -> list[tuple[int, str, int]]:
    """Returns the start, the text and the end of each number, with its formula and its unit."""
    found = []
    for match in _EXPRESSION.finditer(text):
        amount = match["amount"]
        if not re.search(r"(?<![a-z\d])\d|\\[a-z]+\d", amount):
            continue
        # Brackets that the formula does not need belong to the sentence.
        if re.fullmatch(r"[({]*[^(){}]*[(){}]*", amount):
            amount = amount.strip("(){}")
        elif amount.count("(") < amount.count(")"):
            amount = amount.removesuffix(")")
        found.append((match.start(), amount + match["scale"] + match["unit"], match.end()))
    return found


def is_measure_or_scale(word: str) -> bool:
    return any(name in _MEASURES or name in _POWERS_OF_TEN for name in (word, word.removesuffix("s")))


def as_quantity(text: str) -> Quantity | None:
    """Parts a number or a formula from its unit. Returns None if the text is anything more."""
    if len(text) > _MAX_CHARACTERS:
        return None
    text = re.sub(r"(?<=[\d}]) ?\(([^\W\d]{2}[^\d()]*)\)$", r" \1", text)  # 9 (apples)
    currency = ""
    if priced := re.match(rf"(?:[a-zA-Z] ?= ?)?(-?)({_CURRENCY}|Rs\.?) ?(?=[-\d.\\])", text):
        currency = priced[2].rstrip(".")
        text = priced[1] + text[priced.end() :]
    parts = re.fullmatch(rf"(?P<amount>.+?){_SCALE_AND_UNIT}", text)
    if not parts:
        return None
    amount = parts["amount"]
    number = _as_number(amount)
    unit = parts["unit"]
    ends_in_variables = re.match("[a-zA-Z]", unit) or re.search("[-+*/=]$", amount)  # x + 2m
    if number is None and ends_in_variables:
        amount = text
        unit = ""
    if number is None and not _is_formula(amount):
        return None
    for scale in re.findall("|".join(_POWERS_OF_TEN), parts["scale"].lower()):
        amount = rf"({amount}) \times 10^{{{_POWERS_OF_TEN[scale]}}}"
        if number is not None:
            number *= 10 ** _POWERS_OF_TEN[scale]
    return Quantity(amount, number, _as_unit(f"{currency} {unit}"))


def _as_number(text: str) -> Fraction | None:
    text = re.sub(r"^[a-zA-Z] ?= ?", "", text)
    text = re.sub(r" ?\\frac\{(\d+)\}\{(\d+)\}$", r" \1/\2", text)
    match = _NUMBER.fullmatch(text)
    if not match or not int(match["bottom"] or 1):
        return None
    number = Fraction(re.sub("[, ]", "", match["top"])) / int(match["bottom"] or 1)
    number *= Fraction(10) ** int(match["exponent"] or 0)
    number += int(match["whole"] or 0)
    return -number if match["sign"] == "-" else number


def _is_formula(text: str) -> bool:
    """Words are none: as products of their letters, "listen" and "silent" would be equal."""
    has_sign = re.search(r"[\d\\^+=<>√π∞]|^-?[a-z]$|\b[a-z] ?[-*/] ?[a-z]\b|\bpi\b", text)
    names = rf"\\(?:begin|end)\{{\w+\}}|\\[a-zA-Z]+|(?<![a-z])(?:{FUNCTION}|and|or)(?![a-z])|π"
    word = r"[^\W\d_]{4}|[A-Z][a-z]{2}|(?![\0-\x7f])[^\W\d]|(?<!\S)(?<![-+*/=] )[a-zA-Z]{2,}(?:$| \w)"
    return bool(has_sign) and not re.search(word, re.sub(names, "+", text))


def _as_unit(text: str) -> Unit:
    text = re.split(_END_OF_UNIT, text.lower())[0]
    text = re.sub(r"\^\{?2\}?", " square", text)
    text = re.sub(r"\^\{?3\}?", " cubic", text)
    text = text.replace("mph", "mi/h").replace("kph", "km/h").replace("per cent", "%")
    head, *per = re.split(r"/|\b(?:per|an?|each|every)\b", text)
    names = _unit_names(head)
    measures = names.intersection(_MEASURES)
    return Unit(measures, names - measures, _unit_names(" ".join(per)))


def _unit_names(text: str) -> frozenset[str]:
    """Returns one name for a word's singular and plural, and for a measure's abbreviations."""
    names = set()
    for word in re.findall(r"[a-z]+|分钟|小时|[厘千]米|公[里斤]|千克|\S", text):
        measure = _MEASURES.get(word) or _MEASURES.get(word.removesuffix("s"))
        names.add(measure or re.sub("(?:ie|e|y)?s?$", "", word) + "-")
    return frozenset(names)
