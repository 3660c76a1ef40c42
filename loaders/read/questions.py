"""Gathers the whole question of a row: its passage, its prompt and its options."""

import re
from collections.abc import Collection
from typing import Any

from loaders.read.answers import is_marked
from loaders.read.cells import Cells
from loaders.read.dialogues import transcript_in
from loaders.read.options import LIST_COLUMNS, Options, options_in
from loaders.read.turns import THOUGHT, TRANSCRIPT, Message, as_turns, messages_of
from loaders.read.values import BadRow, cell_text, decoded, is_blank

PASSAGE_COLUMNS = (
    "passage", "passages", "flores_passage", "paragraph", "paragraphs", "article", "story", "body", "background",
    "situation", "premise", "contexts", "table",
)  # fmt: skip
_LOOSE_COLUMNS = ("text", "document", "content")  # These may also be the whole row, written out with its answer.
_FINISHED_COLUMNS = ("prompt", "instruction", "input", "text")  # As a rule, these need nothing more.
_PASSAGE_KEYS = ("text", "contexts", "sentences", "passage_text", "paragraph_text", "content")
_BULLET = re.compile(r"^(\(?\w[).:]|[-*•]) *")
_QUOTED_CHARS = 200  # A prompt may have cut a long passage short.
_SHORTEST_INPUT = 32  # A shorter one may be in its instruction by chance, or as one of several to choose from.


def user_turns(cells: Cells, prompt: str, prompt_name: str, answer_name: str) -> list[Message]:
    """The passage, the prompt, Alpaca's `input` or a `context`, and the options; and any `history` before them."""
    taken = {prompt_name, answer_name}
    after = []
    for name in ("input", "context"):
        if name not in taken and cells.first_filled(name):
            value = cells.take(name)
            text = cell_text(value, name) if name == "input" else passage_text(value, name)
            if _has_text(prompt, text) and (name == "context" or len(text) >= _SHORTEST_INPUT):
                cells.report.count(f"have their {name!r} in the prompt already")
            else:
                after.append(text)
    content = "\n\n".join(filter(str.strip, [prompt, *after]))

    is_finished = prompt_name in _FINISHED_COLUMNS
    # With no answer in the row, a finished prompt's other columns are for a reward, and may well be what is asked for.
    if is_finished and not answer_name:
        name_left_out(cells, content, answer_name)
    else:
        passages = passages_of(cells, content, taken, is_finished, cells.peek(answer_name))
        content = "\n\n".join([*passages, _with_options(cells, content, taken, is_finished)])
    asked: Message = {"role": "user", "content": content}
    if turns := transcript_in(content):
        asked[TRANSCRIPT] = turns
    return [*_history(cells), asked]


def name_left_out(cells: Cells, prompt: str, answer_name: str) -> None:
    """For a prompt to which nothing is added: turns, a template's text, or one that is taken to be finished."""
    lacking = []
    for name in PASSAGE_COLUMNS:
        if isinstance(text := cells.columns.get(name), str) and not _has_text(prompt, text[:_QUOTED_CHARS]):
            lacking.append(name)
    options = options_in(cells.columns)
    if options and not all(_has_text(prompt, text) for text in options.texts):
        lacking += options.columns
    lacking = [name for name in lacking if name != answer_name and name not in cells.taken]
    cells.report.name("NOT put into the prompt, which is taken to be finished", lacking)
    cells.taken.update(lacking)


def own_options(cells: Cells, *fields: str) -> Options | None:
    """Unless the user has named one of their columns as the prompt or the response."""
    options = options_in(cells.columns)
    named = {field.partition(".")[0] for field in fields}
    return options if options and named.isdisjoint(options.columns) else None


def passage_text(value: Any, name: str) -> str:
    """Also of a list of paragraphs, or of an object that holds them."""
    if isinstance(value, dict) and (key := next((key for key in _PASSAGE_KEYS if key in value), None)):
        titles = value.get("title")
        if isinstance(titles, list) and isinstance(value[key], list):  # HotpotQA
            return passage_text([list(pair) for pair in zip(titles, value[key], strict=False)], name)
        return passage_text([titles, value[key]], name)
    if isinstance(value, list) and not all(isinstance(part, dict) and "type" in part for part in value):
        return "\n".join(passage_text(part, name) for part in value if not is_blank(part))
    return cell_text(value, name)


def passages_of(cells: Cells, prompt: str, taken: Collection[str], is_finished: bool, answer: Any) -> list[str]:
    """Those that the prompt lacks, and that do not give the answer away."""
    passages: list[str] = []
    for name in PASSAGE_COLUMNS if is_finished else PASSAGE_COLUMNS + _LOOSE_COLUMNS:
        value = cells.columns.get(name)
        if name in taken or is_blank(value) or isinstance(value, int | float):  # A number is a paragraph's, say.
            continue
        try:
            text = passage_text(value, name).strip()
        except BadRow:
            if is_finished or name in _LOOSE_COLUMNS:
                continue
            raise
        is_whole_row = name in _LOOSE_COLUMNS and _has_text(text, prompt.partition("\n\n")[0])
        is_response = text == str(answer).strip() or (name == "content" and THOUGHT in cells.columns)
        if is_whole_row or is_response:
            continue
        cells.take(name)
        is_quoted = _has_text(prompt, text[:_QUOTED_CHARS])
        if not is_quoted and not any(_has_text(other, text) for other in passages):
            cells.report.count(f"have their {name!r} put before the question")
            passages.append(text)
    return passages


def _with_options(cells: Cells, prompt: str, taken: Collection[str], is_finished: bool) -> str:
    options = own_options(cells, *taken)
    if not options:
        name = cells.first_filled(*(name for name in LIST_COLUMNS if name not in taken))
        text = decoded(cells.columns.get(name))
        if isinstance(text, str) and not is_finished and not _has_text(prompt, text):
            raise BadRow(f"""{name!r} cannot be split into options: write it as a JSON list, such as ["a", "b"]""")
        return prompt
    cells.taken.update(options.columns)
    if _lists_options(prompt, options, is_finished):
        return prompt
    names = options.columns[0] if len(options.columns) == 1 else f"{options.columns[0]} to {options.columns[-1]}"
    cells.report.count(f"have their options ({names}) put after the question")
    return f"{prompt.rstrip()}\n{options.lines}"


def _lists_options(prompt: str, options: Options, is_finished: bool) -> bool:
    """A bare question may name them all, as in "Is 3 or 5 larger?", and still lack their letters."""
    if not all(_has_text(prompt, text) for text in options.texts):
        return False
    marked = zip(options.letters, options.texts, strict=False)
    if all(is_marked(prompt, letter, text) for letter, text in marked):
        return True
    if is_finished:
        words = set(re.findall(r"\w+", prompt))
        return all(words.issuperset(re.findall(r"\w+", text)) for text in options.texts)  # 1 is not in 15.
    lines = {_BULLET.sub("", line.strip()) for line in prompt.splitlines()}
    return lines.issuperset(text.strip() for text in options.texts)


def _has_text(whole: str, part: str) -> bool:
    return part in whole or "".join(part.split()) in "".join(whole.split())


def _history(cells: Cells) -> list[Message]:
    """Alpaca's earlier exchanges. A column of that name that holds other things is left unread."""
    history = decoded(cells.columns.get("history"))
    if isinstance(history, list) and all(isinstance(item, list) and len(item) == 2 for item in history):
        history = [{"role": r, "content": c} for item in history for r, c in zip(("user", "gpt"), item, strict=True)]
    if (turns := as_turns(history)) is None:
        return []
    cells.take("history")
    return messages_of(turns, cells.report)
