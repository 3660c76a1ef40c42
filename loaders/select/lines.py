"""Keeps the lines of a validation list, such as one of names or requests, out of plain training text.

Each line of a list is an example, but is too short to have shingles, and hundreds of them make one document.
"""

from loaders.read.source import Source
from loaders.read.text_files import open_text
from loaders.select.shingles import letters_of

LINES_LEFT_OUT = "lines are left out, as the validation data has them too"
_MOST_CHARS = 2**24  # Of a list


def validation_lines(source: Source) -> frozenset[bytes]:
    """The letters of the lines of its validation lists: text with few blank or indented lines, unlike prose or code."""
    if source.allow_overlap or source.weight == 0:
        return frozenset()
    validations = [source.validation] if source.validation else []
    if source.val_path and source.shares_val_path:
        validations.append(source.held_out_by(source.val_path))
    found = set[bytes]()
    for path in (path for own in validations for path in own.plain_texts):
        with open_text(path, source.encoding) as file:
            lines = file.read(_MOST_CHARS).strip().split("\n")
        n_blank_or_indented = sum(not line[:1].strip() for line in lines)
        if n_blank_or_indented <= len(lines) / 50:
            found.update(map(letters_of, lines))
    return frozenset(found - {b""})


def without_lines(text: str, unwanted: frozenset[bytes]) -> tuple[str, int]:
    """The rest of the text, and how many lines are gone."""
    lines = text.splitlines(keepends=True)
    kept = [line for line in lines if letters_of(line) not in unwanted]
    return "".join(kept), len(lines) - len(kept)
