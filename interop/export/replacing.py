"""Replaces an earlier export, and nothing else. A record in the folder tells our files from the user's."""

import os
import re
import shutil
from collections.abc import Callable, Mapping
from json import dumps
from pathlib import Path

import core
from core import UserError
from interop.export import unrecorded
from runtime.files import digest, file_sha256, read_json, sync_files
from runtime.step_folders import RECORD

CARD = "README.md"
GENERATION_CONFIG = "generation_config.json"
EDITABLE = (CARD, GENERATION_CONFIG)
# What transformers, peft, vLLM or llama.cpp's converter would read as a part of the model beside it
MODEL_FILES = re.compile(
    r"""
    (model|pytorch_model|tf_model|flax_model|adapter_model|consolidated)
        (\.\w+)?(-\d+-of-\d+)?\.(safetensors|bin|pth|h5|msgpack)(\.index(\.\w+)?\.json)?
    | (adapter_|generation_|tokenizer_|processor_|(video_)?preprocessor_|quantize_|quant_|hf_quant_)?config\.json
    | (tokenizer|special_tokens_map|added_tokens|vocab|tekken)\.json | (merges|vocab)\.txt
    | (tokenizer|spiece|sentencepiece\.bpe|tiktoken)\.model(\.v\w+)?
    | chat_template\.(jinja|json) | additional_chat_templates(/.+)?
    """,
    re.VERBOSE,
)
READ_BY_VLLM = re.compile(r"[^/]+\.safetensors")  # It takes each as weights, whatever its name.
_FINDER_FILE = ".DS_Store"  # macOS writes it into any folder that is looked at.


class InTheWay(UserError):
    """An export would replace a file of the user's, or be changed by one."""


def content_digest(path: Path) -> str:
    """Of a file's bytes, of all that a folder holds, or of where a link points."""
    if path.is_symlink():
        return digest("link", os.fsencode(path.readlink()))
    if path.is_dir():
        return digest(*(os.fsencode(entry.name) + content_digest(entry).encode() for entry in _entries(path)))
    return file_sha256(path)


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.name not in (RECORD, _FINDER_FILE))


def _is_as_recorded(path: Path, record: Mapping[str, str]) -> bool:
    return path.name in record and record[path.name] == content_digest(path)


def edit_still_fits(name: str, old_record: Mapping[str, str], new_record: Mapping[str, str]) -> bool:
    """Whether the user's version of a file may stand for ours. Edited settings may not, once our stop tokens change."""
    return name == CARD or (name in EDITABLE and old_record.get(name) == new_record.get(name))


def refuse_other_folder(folder: Path) -> None:
    if folder.is_file():
        raise InTheWay(f"{folder} is a file: give a folder as --out.")
    if folder.name in read_json(folder.parent / RECORD):
        raise UserError(f"{folder} is the base of the adapter around it, and stays as it is: give another --out.")
    if (entries := _entries(folder)) and not (folder / RECORD).is_file() and not unrecorded.has_export_mark(folder):
        cause = f"holds other files, such as {entries[0].name}"
        raise InTheWay(f"{folder} {cause}, and stays as it is: give another --out.")


def replace_folder(folder: Path, fill: Callable[[Path], None], add_base: Callable[[Path], None] | None = None) -> None:
    """Whatever happens, the folder holds the old export or all of the new. The user's files in it stay."""
    unfinished, replaced = (folder.with_name(f".{folder.name}.{state}") for state in ("tmp", "old"))
    try:
        _finish_swap(replaced, folder)  # of an export that was killed
        refuse_other_folder(folder)
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        if folder.exists():
            shutil.copymode(folder, unfinished)
        fill(unfinished)
        for path in unfinished.iterdir():
            path.chmod(unfinished.stat().st_mode & 0o666)  # safetensors leaves its file readable to the owner alone
        sync_files(unfinished)
        if add_base:
            add_base(unfinished)
        record = {path.name: content_digest(path) for path in _entries(unfinished)}
        _write_record(record, unfinished)
        old_record = read_json(folder / RECORD) or _inferred_record(folder, unfinished)
        _check_users_files(folder, old_record, record)
        try:
            if folder.exists():
                if not (folder / RECORD).exists():
                    _write_record(old_record, folder)
                folder.rename(replaced)
            unfinished.rename(folder)
        finally:
            _finish_swap(replaced, folder)
    except Exception as error:
        if not isinstance(error, OSError) and "I/O error" not in str(error):  # how safetensors reports a full disk
            raise
        raise UserError(
            f"cannot write {folder} ({error}): make room, check its permissions, or choose another place."
        ) from None
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _write_record(record: Mapping[str, str], folder: Path) -> None:
    with (folder / RECORD).open("w", encoding="utf-8") as file:
        file.write(dumps(record, indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())


def _inferred_record(folder: Path, new_folder: Path) -> dict[str, str]:
    """For an export that kept none. Its files are ours as far as they agree with the new ones."""
    record: dict[str, str] = {}
    for old in _entries(folder):
        new = new_folder / old.name
        if old.name == CARD:
            record |= {CARD: content_digest(old)} if unrecorded.is_untouched_card(old) else {}
        elif unrecorded.is_same_but_for_weights(old, new):
            record[old.name] = content_digest(old)
        elif old.name == GENERATION_CONFIG and unrecorded.only_adds_settings(old, new):
            record[old.name] = content_digest(new)  # So it counts as an edit of the new one.
        elif new.exists() or MODEL_FILES.fullmatch(old.name):
            cause = "differs from the new one, and no record tells whether it was edited. Nothing is replaced"
            raise InTheWay(f"{old} {cause}: delete the folder, or give another --out.")
    return record


def _check_users_files(folder: Path, old_record: Mapping[str, str], record: Mapping[str, str]) -> None:
    """Refuses one that would have to be replaced, or that would change the new model."""
    names = [path.name for path in _entries(folder) if not _is_as_recorded(path, old_record)]
    for name in names:
        is_model_file = MODEL_FILES.fullmatch(name) or READ_BY_VLLM.fullmatch(name)
        is_in_the_way = name in old_record or name in record or is_model_file
        if is_in_the_way and not edit_still_fits(name, old_record, record):
            cause = "has been edited" if name in old_record else "was not written by an export"
            remedy = "move it away, or give another --out"
            raise InTheWay(f"{folder / name} {cause}, and may not fit this model. Nothing is replaced: {remedy}.")
    for name in sorted(record.keys() & names):
        core.say(f"Kept {folder / name}, which is yours: for a new one, delete it and export again.")


def _finish_swap(replaced: Path, folder: Path) -> None:
    """Puts the old export back if the new one never took its place, and otherwise moves the user's files over."""
    if (replaced / RECORD).is_file():
        record = read_json(replaced / RECORD)
        if not folder.exists():
            replaced.rename(folder)
        for path in _entries(replaced):
            if path.name not in record or (path.name in EDITABLE and not _is_as_recorded(path, record)):
                path.replace(folder / path.name)
    shutil.rmtree(replaced, ignore_errors=True)
