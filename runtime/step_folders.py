"""Tells whether a step folder may be deleted."""

import hashlib
import re
from pathlib import Path

from runtime.files import read_json

_RECORD = ".stockpot.json"  # An export lists its files there, each with its SHA-256.
# What an export wrote before it kept a record
_UNRECORDED = re.compile(
    r"model\.safetensors|tokenizer\.(json|model)|chat_template\.jinja|(modeling|configuration)_\w+\.py"
    r"|(generation_|tokenizer_|processor_|(video_)?preprocessor_)?config\.json"
)


def holds_users_files(folder: Path) -> bool:
    """Whether anything was added or edited since the run wrote it. The weights are too large to check at each save."""
    record = read_json(folder / _RECORD)

    def is_ours(path: Path) -> bool:
        if not record:
            return bool(_UNRECORDED.fullmatch(path.name))
        if path.name not in record or not path.is_file():
            return False
        return path.suffix == ".safetensors" or hashlib.sha256(path.read_bytes()).hexdigest() == record[path.name]

    return not all(is_ours(path) for path in folder.iterdir() if path.name not in (_RECORD, ".DS_Store"))
