"""Shows an example as the model gets it: decoded from its ids, with the targets marked."""

import re
from itertools import groupby

import core

_MOST_TOKENS = 4096


def print_example(name: str, span: core.Span, tokenizer: core.Tokenizer) -> None:
    span = span.cut(0, _MOST_TOKENS)
    ids, is_target = core.read_pieces([(span, 0, len(span), 0)], len(span))
    is_target[0] = False
    spelling = re.compile("|".join(map(re.escape, tokenizer.special_tokens.values())) or "(?!)")  # (?!) never matches
    text, seen, has_spelling = "", list[int](), False
    for marked, group in groupby(zip(ids.tolist(), is_target, strict=True), key=lambda pair: pair[1]):
        piece = ""
        for is_special, run in groupby((number for number, _ in group), key=tokenizer.special_tokens.__contains__):
            before = len(tokenizer.backend.decode(seen, skip_special_tokens=False))
            seen += run
            said = tokenizer.backend.decode(seen, skip_special_tokens=False)[before:]
            seen = seen[-8:]  # enough for a decoder that treats the start of a text specially
            has_spelling |= not is_special and bool(spelling.search(said))
            piece += said if is_special else spelling.sub(lambda token: "·".join(token[0]), said)
        piece = piece if len(piece) < 500 else f"{piece[:300]} ... {piece[-150:]}"
        text += f"[[{piece}]]" if marked else piece
    legend = "; a special token with d·o·t·s is only spelled, and not its id" if has_spelling else ""
    lines = text[:3000].replace("\n", "\n  | ")
    core.say(f"example   from {name}, with its targets between [[ and ]]{legend}:\n  | {lines}")
