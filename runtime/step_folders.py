"""Deletes what a run wrote into a step folder, and nothing that was added or edited since."""

import re
from pathlib import Path

from runtime.console import say
from runtime.files import discard, file_sha256, read_json, writing

RECORD = ".stockpot.json"  # An export lists its files there, each with its SHA-256.
# What an export wrote before it kept a record
_UNRECORDED = re.compile(
    r"model\.safetensors|tokenizer\.(json|model)|chat_template\.jinja|(modeling|configuration)_\w+\.py"
    r"|(generation_|tokenizer_|processor_|(video_)?preprocessor_)?config\.json"
)


def prune(folder: Path) -> None:
    """The folder itself goes too, unless it holds files of the user's."""
    theirs = _users_files(folder)
    if not theirs:
        discard(folder)
        return
    ours = [path for path in _entries(folder) if path not in theirs]
    with writing(folder):
        if not (folder / RECORD).exists():  # By this, a later run knows that it may write there.
            (folder / RECORD).write_text("{}\n")
        for path in sorted(ours, key=lambda path: path.suffix != ".safetensors"):  # No half of a model may load.
            path.unlink()
    if ours:
        say(f"The model in {folder} is deleted. Your files there stay, such as {theirs[0].name}.")


def is_half_deleted(path: Path) -> bool:
    """An export that was killed as it replaced a folder leaves the same name, with the record and the user's files."""
    if not re.fullmatch(r"\.step-\d{6}\.old", path.name):
        return False
    return not ((path / RECORD).is_file() and _users_files(path))


def _users_files(folder: Path) -> list[Path]:
    if not (folder / RECORD).is_file():
        return [path for path in _entries(folder) if not _UNRECORDED.fullmatch(path.name)]
    record = read_json(folder / RECORD)
    return [path for path in _entries(folder) if not _is_as_written(path, record.get(path.name))]


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name not in (RECORD, ".DS_Store"))


def _is_as_written(path: Path, sha256: str | None) -> bool:
    if not sha256 or not path.is_file():
        return False
    if path.suffix == ".safetensors" and path.stat().st_mtime <= path.with_name(RECORD).stat().st_mtime:
        return True  # The weights are too large to read at each save.
    return file_sha256(path) == sha256
