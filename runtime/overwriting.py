"""Puts a new run in place of an old one, such that a kill at any moment leaves one of the two, and never a mix.

The new run's first save and its settings are written under hidden names. Once both are there, the folder is the new
run's: what is left to do is only deleting and renaming, which the next launch finishes if it must.
"""

import re
from pathlib import Path

from runtime.checkpoint import is_foreign
from runtime.files import discard, writing
from runtime.step_folders import prune

INCOMING_SAVE = ".incoming.pt"
INCOMING_SETTINGS = ".incoming.json"  # It is written second.
# What `overwrite` discards
RUN_FILES = re.compile(r"(best|last|previous|(earlier_best|step|model_round)_\d+)\.pt|step-\d{6}|latest")


def settings_file(folder: Path) -> Path:
    incoming = folder / INCOMING_SETTINGS
    return incoming if incoming.is_file() else folder / "settings.json"


def saves_in(folder: Path) -> list[Path]:
    """Those that a run can resume from, the latest first."""
    is_incoming = (folder / INCOMING_SETTINGS).is_file() and (folder / INCOMING_SAVE).is_file()
    names = [INCOMING_SAVE] if is_incoming else ["last.pt", "previous.pt"]
    return [folder / name for name in names if (folder / name).is_file()]


def run_files(folder: Path) -> list[Path]:
    """The models that a run has written there, and the link to the latest."""
    named = [path for path in sorted(folder.iterdir()) if RUN_FILES.fullmatch(path.name)]
    return [path for path in named if path.is_symlink() or (path.name != "latest" and not is_foreign(path))]


def finish_overwriting(folder: Path) -> None:
    """Call it with the folder's lock held. It does nothing unless the new run's save and settings are both whole."""
    if not (folder / INCOMING_SETTINGS).is_file():
        return
    with writing(folder):
        if (folder / INCOMING_SAVE).is_file():
            for path in [*run_files(folder), folder / "log.csv", folder / "settings.json"]:
                if path.is_dir() and not path.is_symlink():
                    prune(path)
                elif path.name != "last.pt":  # So the folder never lacks a model.
                    discard(path)
            (folder / INCOMING_SAVE).replace(folder / "last.pt")
        (folder / INCOMING_SETTINGS).replace(folder / "settings.json")
