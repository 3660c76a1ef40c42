"""Shows an example as the model gets it: decoded from its ids, with the targets marked."""

from collections.abc import Sequence
from itertools import groupby

from loaders.encode.chat import special_pattern
from loaders.read.schema import Conversation
from loaders.read.spans import Span, read_pieces
from runtime.console import say
from runtime.tokenizer import Tokenizer

_MOST_TOKENS = 4096


def short_questions(conversations: Sequence[Conversation]) -> list[str]:
    """Two of their first prompts, to sample answers to."""
    asked = [next((m["content"] for m in example.messages if m["role"] == "user"), "") for example in conversations]
    return [text for text in dict.fromkeys(asked) if 0 < len(text) < 500][:2]


def print_example(name: str, span: Span, tokenizer: Tokenizer) -> None:
    span = span.cut(0, _MOST_TOKENS)
    ids, is_target = read_pieces([(span, 0, len(span), 0)], len(span))
    is_target[0] = False
    text = ""
    marks = list[bool]()  # One for each character, as in `is_id`
    is_id = list[bool]()
    seen = list[int]()
    tokens = zip(ids.tolist(), is_target.tolist(), strict=True)
    for (marked, is_special), run in groupby(tokens, key=lambda pair: (pair[1], pair[0] in tokenizer.special_tokens)):
        before = len(tokenizer.backend.decode(seen, skip_special_tokens=False))
        seen += [number for number, _ in run]
        piece = tokenizer.backend.decode(seen, skip_special_tokens=False)[before:]
        text = text + piece
        marks = marks + [marked] * len(piece)
        is_id = is_id + [is_special] * len(piece)

    chars = list(text)
    spellings = [match for match in special_pattern(tokenizer).finditer(text) if not is_id[match.start()]]
    for match in spellings:
        chars[match.start() : match.end() - 1] = [f"{char}·" for char in match[0][:-1]]
    shown = ""
    for marked, group in groupby(zip(chars, marks, strict=True), key=lambda pair: pair[1]):
        piece = "".join(char for char, _ in group)
        piece = piece if len(piece) < 500 else f"{piece[:300]} ... {piece[-150:]}"
        shown += f"[[{piece}]]" if marked else piece
    legend = "; a special token with d·o·t·s is only spelled, and is not its id" if spellings else ""
    lines = shown[:3000].replace("\n", "\n  | ")
    say(f"example   from {name}, with its targets between [[ and ]]{legend}:\n  | {lines}")
