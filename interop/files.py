"""Reading files that other programs wrote, and writing folders that must appear whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import core
from core import UserError


@contextmanager
def parsing(path: Path | str) -> Iterator[None]:
    """Reports any error in parsing another program's file as a UserError: any value may be missing or mistyped."""
    try:
        yield
    except BaseException as error:  # tokenizers raises a plain Exception, and a Rust panic is a BaseException
        if isinstance(error, UserError | OSError | KeyboardInterrupt) or core.is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {core.first_line(error)}"
        raise UserError(f"{path} is malformed ({cause}): mend it, or fetch it again.") from None


def sync_files(folder: Path) -> None:
    """Call before renaming a folder into place, or a power loss may leave the new name with incomplete files."""
    for path in folder.iterdir():
        with path.open("ab") as file:
            os.fsync(file.fileno())
