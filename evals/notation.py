"""How answers are written: markup, times of day, the letters of options, and yes or no."""

import re
import unicodedata

# In order. Each is linear in the length of the text.
_SPELLINGS = [
    (r"\r\n?", "\n"),
    (r"(?<=\d)\*\*(?=\d)", "^"),
    (r"(?<!\d)(\d{1,60})!(?=\$|\\\))", r"(\1)!"),  # Outside a formula, 5! is an exclamation.
    # The dollars around a formula go, but not those of "$5 or $6".
    (r"(?<!\\)\$(?![\s$])((?:\\\$|[^$\n]){1,300}?)(?<![\s\\])\$(?!\d)", r"\1"),
    (r"\^\{?\\circ\}?|\\degree\b", "°"),
    (r"\\(?:text(?:bf|it|rm)?|math(?:rm|bf)|mbox) ?\{([^{}]{0,300})\}", r" \1"),
    (r"\\(?:left|right|displaystyle)(?![a-z])|(?<!\\)\\[!()\[\]]|\$\$|\*\*|`|\\(?=[$%])", ""),
    (r"(?<=\d)\\,(?=\d{3})|\{,\}", ","),
    (r"(?<!\\)\\(?:[,;: ]|q?quad\b)", " "),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\fbox ?\{|\\boxed \{", r"\\boxed{"),
    (r"(?i)(?<=\d) {0,3}a\.?m\b", " am"),
    (r"(?i)(?<=\d) {0,3}p\.?m\b", " pm"),
    (r"[^\S\n]+", " "),
]
_SIGNS = str.maketrans("−–⁄٫٬×·⋅÷“”’", '--/.,***/""\'')

_LETTER = re.compile(
    r"(?i:option |choice |选项)?"
    r"(?:[(\[]? ?([A-Za-z]) ?[)\]]"
    r"|([A-Za-z])$"
    r"|([A-Z])(?=[:,!。]|\.(?![A-Z]\.)| [-(]| is\b))"  # not the A of "A cat", or the D of D.C.
)
_OTHER_LETTER = re.compile(
    r"\(([A-Z])\)"
    r"|(?<!\S)([A-Z])(?:\)|[.:] )"
    r"|(?:^\W*(?:and |和)?|\b[Oo]r (?:[a-z]{1,9} )?|或)([A-Z])(?![\w']| (?!or |and )[a-z])"
)


def plain(text: str) -> str:
    """Removes the markup that changes no meaning, and spells digits and signs in ASCII."""
    if not text.isascii():
        text = re.sub("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+", r"^{\g<0>}", text)
        text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
        text = unicodedata.normalize("NFKC", text).translate(_SIGNS)
        text = re.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), text)
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text


def trimmed(text: str) -> str:
    """Removes the quotes, emphasis and punctuation around an answer."""
    text = " ".join(text.split())
    bare = text.lstrip('"*_:“「 ').rstrip('"*_.,;:。」 ')
    if len(bare) > 2 and bare[0] == bare[-1] and bare[0] in "'$":
        bare = bare[1:-1].strip()
    return bare or text


def as_times_of_day(text: str) -> set[int]:
    """Returns the minutes after midnight that the text may mean: 4:30 may be am or pm."""
    match = re.fullmatch(r"([01]?\d|2[0-3])(?::([0-5]\d)|(?= ))(?: ([ap])m| o'clock)?", text)
    if not match:
        return set()
    hour = int(match[1])
    hours = [hour]
    if 1 <= hour <= 12:
        morning = hour % 12
        hours = {"a": [morning], "p": [morning + 12]}.get(match[3], [morning, morning + 12])
    return {60 * each + int(match[2] or 0) for each in hours}


def is_letter(text: str) -> bool:
    """Tells whether the text is the letter of an option, and no more."""
    return bool(re.fullmatch(r"[A-Za-d]|[(\[]?[A-Za-z][)\]]", text))


def as_letter(text: str) -> str | None:
    """Returns the one option that the text names, as in B, (B) 15 or B. 15."""
    match = _LETTER.match(text)
    if not match:
        return None
    letter = "".join(match.groups("")).upper()
    rest = text[match.end() :]
    others = {"".join(groups) for groups in _OTHER_LETTER.findall(rest)} - {letter}
    is_rejected = re.match(r"\W*is (?:not|wrong|incorrect)", rest)
    return None if others or is_rejected else letter


def as_truth(text: str) -> bool | None:
    word = text.casefold().rstrip("!")
    if word in ("yes", "true", "是", "是的", "对", "正确"):
        return True
    return False if word in ("no", "false", "否", "不是", "错", "错误") else None
