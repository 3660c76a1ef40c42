"""Reading files that other programs wrote, and writing folders that must appear whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import core
from core import UserError


@contextmanager
def parsing(path: Path | str) -> Iterator[None]:
    """Wraps code that takes apart what another program wrote, where any value can be missing or of the wrong kind."""
    try:
        yield
    except BaseException as error:  # tokenizers raises a plain Exception, or Rust's panic, which is not even that
        if isinstance(error, UserError | OSError | KeyboardInterrupt) or core.is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {core.first_line(error)}"
        raise UserError(f"{path} is malformed ({cause}): mend it, or fetch it again.") from None


def sync_files(folder: Path) -> None:
    """Before a folder is renamed into place. Or a machine that vanishes may keep the name, and not the content."""
    for path in folder.iterdir():
        with path.open("ab") as file:
            os.fsync(file.fileno())
