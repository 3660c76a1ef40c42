"""Finds the final answer in a text. A hedge is kept whole, so that "3 or 4" is neither."""

import re
from collections import deque
from itertools import pairwise

from evals.notation import as_letter, as_times_of_day, as_truth, is_letter, trimmed
from evals.quantities import as_quantity, expressions_in, is_measure_or_scale

_MAX_MARKS = 32  # of each kind, which bounds the time that a text of nothing but marks takes
_MAX_LINE = 2000

_THOUGHT_TAG = re.compile(
    r"[<\[◁]\|?(?:(?P<closes>/|end_(?:of_)?)|begin_of_|start_)?(?:seed:)?"
    r"(?P<name>think|thinking|thoughts?|reasoning|scratchpad)\|?[>\]▷]",
    re.IGNORECASE,
)
# Gemma 4 and gpt-oss think in a channel.
_OPENS_CHANNEL = r"<\|channel\|?>(?:thought|analysis)"
_CLOSES_CHANNEL = r"<channel\|>|<\|channel\|>final(?:<\|message\|>)?"
_STATEMENT = re.compile(
    r"(?<!wrong )(?<!incorrect )(?<!if the )(?<!whether the )(?<!t think the )"
    r"\b(?:answers?(?: to (?:the|this|your) \w{1,20})?|(?:correct|right|best) (?:option|choice))"
    r"(?:(?P<verb> (?:is|are|(?:would|should|must|will) be)\b) ?:?|[*_\"]? ?[:=])"
    r"|(?:^|# |final )answer\n"
    r"|(?P<chinese>答案(?:应该)?(?:[是为為选] ?:?|:)|故选:?)"
    # Markdown's headings have four hashes too, but do not end a text.
    r"|####(?!#)(?=[^\n#]{0,300}\s{0,99}\Z)",
    re.IGNORECASE | re.MULTILINE,
)
_END_OF_CLAUSE = re.compile(
    r"(?<!\b[A-Z])(?<!\b[SMD][tr])\.(?= )"  # not that of B. 15 or St. Louis
    r"|(?<!\))!(?= |$)|。|\"\}|, \"\w+\":|; (?=[a-z]{2})| \((?=[^\W\d]{2})| - (?=[A-Za-z]{3})"
    r"|,? (?:because|since|as|which)\b|, (?:so|not|the|i\.e)\b|,(?=因为|所以)"
)
_DOUBT = r"\b(?:or|maybe|perhaps|possibly|alternatively|(?:but )?it (?:could|might|may))\b|或"
_NEGATION = r"(?:\bnot|n't|\bcannot|\bnever)(?: be| equal(?: to)?)? |不是|不等于|(?:≠|!=|\\neq?) ?"
_OTHER_VALUE = r"(?:either|\w+ than|at least|at most|over|under|up to|anything but|twice|half of|minus) "
_QUALIFIER = r"(?:about|approximately|exactly|therefore|thus|just|simply),? |(?:[≈~]|\\approx) ?"
_BETWEEN_LISTED = r"(?:\W|\b(?:or|and|the|final|maybe|[a-z] ?=)|[或和])*"
_LETTER_IN_PROSE = r"(?<![\w'])(?!I [a-z]|A (?!is |or |and )[a-z])[A-Z](?![\w'])"
_REJECTION = r"(?i)\b(?:not|cannot|never|wrong|incorrect|except|out)\b|n't|\?"
_LIST_ITEM = r"\(?(?:\d|[A-Z])[.)] [^\n]*"
# The 160 of "30 + 160 or 190" is an operand, and no alternative to 190.
_NO_OPERAND = r"(?<![-+*/] )(?<![-+*/\d.,$])"
_FIRST_OF_TWO = _NO_OPERAND + r"\$?\d[\d.,]*( [a-z]+)?,? ?\(?(?:or (?:[a-z]+ )?|或者?)$"

Span = tuple[int, str, int]  # a start, the content, and an end


def outside_thoughts(text: str) -> str:
    """A thought that is not closed runs to the end. One that was not opened began with the text."""
    text = re.sub(_OPENS_CHANNEL, "<think>", text)
    text = re.sub(_CLOSES_CHANNEL, "</think>", text)
    kept: list[str] = []
    start = 0
    open_name = None
    for tag in _THOUGHT_TAG.finditer(text):
        name = tag["name"].lower()
        if tag["closes"] and open_name in (name, None):
            if open_name is None:
                kept.clear()
            open_name = None
            start = tag.end()
        elif open_name is None:
            kept.append(text[start : tag.start()])
            open_name = name
    if open_name is None:
        kept.append(text[start:])
    return "\n".join(kept)


def given_answer(text: str, expected: str, is_cut: bool) -> str | None:
    """The marked answer. Failing that, a text that is not cut gives one of the expected kind."""
    marked = marked_answer(text, expected, is_cut)
    if marked or is_cut:
        return marked
    whole = trimmed(text)
    if whole.casefold() == expected.casefold():
        return whole or None
    lines = [line for line in map(str.strip, text.split("\n")) if line]
    if not lines:
        return None
    if is_letter(expected):
        return _unmarked_letter(lines)
    if _is_numeric(expected) or as_quantity(expected):
        is_one_value = len(lines) == 1 and as_quantity(whole) and not _is_numeric(expected)
        return whole if is_one_value else _last_expression(text)
    if as_truth(expected) is not None and (truth := _opening_truth(whole)):
        return truth
    follows_prose = len(lines) > 1 and lines[-2].count(" ") > lines[-1].count(" ") + 2
    return trimmed(lines[-1]) if follows_prose else whole


def marked_answer(text: str, expected: str = "", is_cut: bool = False) -> str | None:
    """The first value after ####, else the last answer in tags, in a box or in a statement."""
    marked = _hashed(text, expected) or _tagged(text, expected, is_cut) or _boxed(text)
    return marked or _stated(text, expected)


def _hashed(text: str, expected: str) -> str | None:
    for line in re.findall(r"####(?!#)(.*)", text)[:_MAX_MARKS]:
        value = trimmed(line)
        if "\\boxed" in value or re.match(r"\d+\. ", value):  # "1. add up" is a heading.
            continue
        if is_letter(value) and _is_numeric(expected):  # So is the (a) of a question's first part.
            continue
        if as_quantity(value) or is_letter(value):
            return value
    return None


def _tagged(text: str, expected: str, is_cut: bool) -> str | None:
    tags = deque(re.finditer(r"(?i)<(/?)(?:final_)?answer>", text), _MAX_MARKS)
    marks = []
    for opening, closing in pairwise(tags):
        if closing[1] and not opening[1]:
            inside = text[opening.end() : closing.start()]
            marks.append((opening.start(), inside.strip(), closing.end()))
    if tags and not tags[-1][1] and not is_cut:  # A stop string may have taken the closing tag.
        marks.append((tags[-1].start(), text[tags[-1].end() :].strip(), len(text)))
    content = _last_listed(marks, text)
    if not content:
        return None
    value = trimmed(content)
    if not expected or as_quantity(value):
        return _boxed(content) or value
    return given_answer(content, expected, is_cut=False) or value


def _boxed(text: str) -> str | None:
    marks = []
    for box in deque(re.finditer(r"\\boxed\{", text), _MAX_MARKS):
        rest = text[box.end() : box.end() + _MAX_LINE]
        depth = 1
        for brace in re.finditer(r"[{}]", rest):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                marks.append((box.start(), trimmed(rest[: brace.start()]), box.end() + brace.end()))
                break
    return _last_listed(marks, text)


def _last_listed(marks: list[Span], text: str) -> str | None:
    """Returns the last mark's content, with that of the marks that are listed right before it."""
    marks = [mark for mark in marks if mark[1]]
    if not marks:
        return None
    start, content, end = marks.pop()
    listed = _with_what_follows(content, text[end : end + 100])
    for earlier_start, content, end in reversed(marks):
        between = text[end:start]
        is_listed = re.fullmatch(_BETWEEN_LISTED, between[:100]) and between.strip() != "="
        if end > start or not is_listed:
            break
        listed.insert(0, content)
        start = earlier_start
    if hedge := re.search(rf"{_NO_OPERAND}(-?\d[\d.]*) or \Z", text[max(0, start - 40) : start]):
        listed.insert(0, hedge[1])
    return _negation_before(text, start) + " or ".join(dict.fromkeys(listed))


def _with_what_follows(content: str, rest: str) -> list[str]:
    """A measure or a scale may stand outside the mark, as in \\boxed{5} million, and so may a hedge."""
    if hedge := re.match(r",? or (?:maybe )?(-?\d+(?:[./]\d+)?%?)(?![\w^])", rest):
        return [content, hedge[1]]
    word = re.match(r" [a-z]{2,}\b", rest)
    if word and is_measure_or_scale(word[0].strip()) and as_quantity(content + word[0]):
        return [content + word[0]]
    return [content]


def _negation_before(text: str, start: int) -> str:
    negation = re.search(rf"(?:{_NEGATION})\Z", text[max(0, start - 20) : start])
    return negation[0] if negation else ""


def _stated(text: str, expected: str) -> str | None:
    """Returns the last stated answer of the expected kind: "the answer is correct" is no number."""
    statements = deque(_STATEMENT.finditer(text), _MAX_MARKS)
    while statements:
        statement = statements.pop()
        rest = text[statement.end() : statement.end() + _MAX_LINE].lstrip("*_ \n")
        line = rest.partition("\n")[0]
        is_sentence = bool(statement["verb"] or statement["chinese"])
        if re.match(rf"{_LIST_ITEM}\n\s*{_LIST_ITEM}", rest):  # steps, or all the options
            continue
        # After "Answer:", a model that continues a text begins to work the question out.
        is_working = not is_sentence and "=" in rest[len(line) :]
        if is_working and ("=" in line or not as_quantity(trimmed(line))) and _is_numeric(expected):
            continue
        answer = _answer_in(line, expected, is_sentence)
        if not answer or "\\boxed" in answer:
            continue
        between = text[statements[-1].end() : statement.start()] if statements else ""
        earlier = re.fullmatch(rf"(?i) ?(\(?[\w.]*\w\)?)(?!\w){_BETWEEN_LISTED}", between[:100])
        if earlier and earlier[1].lower() not in ("the", "final", answer.lower()):
            return f"{earlier[1]} or {answer}"
        return answer
    return None


def _answer_in(line: str, expected: str, is_sentence: bool) -> str | None:
    """Cuts a statement's line down to its answer, which has as many clauses as the expected one."""
    ends = list(_END_OF_CLAUSE.finditer(line))[len(_END_OF_CLAUSE.findall(expected)) :]
    end = ends[0].start() if ends else len(line)
    if re.match(rf"(?i)\W*(?:{_DOUBT})", line[end:]):
        return trimmed(line)
    clause = trimmed(line[:end])
    if re.match(rf"{_NEGATION}|{_OTHER_VALUE}", clause):
        return clause
    if is_letter(expected):
        has_letter = as_letter(clause) or re.match(r"\(?[A-Z]\b(?! [a-z]{4})", clause)
        return clause if has_letter else None
    if as_truth(expected) is not None:
        return _opening_truth(clause) or clause
    if _is_numeric(expected):
        return _number_in(re.sub(rf"^(?:{_QUALIFIER})", "", clause), is_sentence)
    return clause


def _number_in(clause: str, is_sentence: bool) -> str | None:
    """Returns the 18 of "18 dollars for 2 days" and of "9 * 2 = 18", but all of "18 or 19"."""
    if not re.search(_DOUBT, clause):
        clause = re.sub(r"(?<=[\da-z]) \(\d+ ?[^\d(),.][^\d()]*\d[^()]*\)$", "", clause)  # 12 (3 x 4)
    found = expressions_in(clause)
    for (_, first, end), (start, _, _) in pairwise(found):
        between = clause[end:start]
        is_context = re.search(r" (?:for|in|on|at|after|with|per|every)$", first)
        is_listed = between.strip(", ") in ("", "and", "和") and not is_context
        if is_listed or re.search(_DOUBT, between):
            return clause
    if re.match(r"(?:between )?[\d.]+ (?:to|and) \d", clause):
        return clause
    if "=" in re.sub(r"^[a-zA-Z] ?=", "", clause):
        return _last_expression(clause) if is_sentence else None
    if as_quantity(clause):
        return clause
    begins_with_number = found and found[0][0] == 0
    return found[0][1] if begins_with_number and is_sentence else None


def _is_numeric(expected: str) -> bool:
    quantity = as_quantity(expected)
    return bool(quantity and quantity.number is not None) or bool(as_times_of_day(expected))


def _last_expression(text: str) -> str | None:
    """Returns the last number with its formula, and with any words before it that take it back."""
    last_number = re.match(r"(?s).*(?<![A-Za-z\d])\d", text)
    place = last_number.end() if last_number else 0
    text = text[max(0, place - _MAX_LINE) : place + _MAX_LINE]
    found = expressions_in(text)
    if not found:
        return None
    start, answer, _ = found[-1]
    before = text[max(0, start - 40) : start]
    if operation := re.search(r"\b(?:root of|log of|power of|negative) \Z", before):
        return operation[0] + answer
    hedge = re.search(_FIRST_OF_TWO, before)
    if hedge and "%" not in answer and (hedge[1] or "") in answer:  # not 120 minutes or 2 hours
        return hedge[0] + answer
    return _negation_before(text, start) + answer


def _opening_truth(text: str) -> str | None:
    """Returns the Yes of "Yes, it is", unless the opposite stands alone later."""
    words = [word.strip() for word in re.split(r"[,.;:!。]| - ", text[:_MAX_LINE])]
    alternatives = [re.sub(r"(?i)^(?:or|and|but) (?:maybe )?", "", word) for word in words]
    truths = set(map(as_truth, alternatives)) - {None}
    return words[0] if as_truth(words[0]) is not None and len(truths) == 1 else None


def _unmarked_letter(lines: list[str]) -> str | None:
    """A letter alone at the end, else the only one to begin a line or be in the last sentence."""
    listed = [trimmed(line) for line in lines if as_letter(trimmed(line))]
    alone = {as_letter(line) for line in listed if is_letter(line)}
    if len(alone) == 1 and is_letter(trimmed(lines[-1])):
        return listed[-1]
    if len(set(map(as_letter, listed))) == 1:
        return listed[0]
    if trimmed(lines[-1]) in listed:
        return None
    sentence = re.split(r"(?<=[a-z]{2})[.!?] ", lines[-1][-_MAX_LINE:])[-1]
    letters = set(re.findall(_LETTER_IN_PROSE, sentence))
    if len(letters) != 1 or re.search(_REJECTION, sentence):
        return None
    return letters.pop()
