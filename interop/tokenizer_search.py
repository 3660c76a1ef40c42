"""Finds the tokenizer that made some token files."""

import filecmp
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import core
from core import UserError
from interop.tokenizer_files import load_tokenizer
from loaders.read.splits import splits_of
from loaders.token_files import dataset_folder
from runtime.console import some_names


def tokenizer_for(files: list[Path], given: str = "") -> core.Tokenizer | None:
    """The one that is given, or else the one beside the files."""
    _refuse_mixed_tokenizers(files)
    if not given:
        return _tokenizer_beside(files) if files else None
    tokenizer = load_tokenizer(given)
    own = _tokenizer_in([*(path.parent for path in files), *_dataset_folders(files)]) if files else None
    if own and not load_tokenizer(str(own)).fits(tokenizer):
        cause = f"--tokenizer={given} has another vocabulary than {own}, which lies beside the token files"
        raise UserError(f"{cause}: leave out --tokenizer, or move that file away if it did not make them.")
    return tokenizer


def _dataset_folders(files: list[Path]) -> list[Path]:
    first = files[0]
    folders = [first.parent, dataset_folder(first)]
    if splits_of([path.parent / "-" for path in files])[first.parent / "-"]:  # It lies deeper, as in train/en/.
        folders.append(dataset_folder(first.parent))
    return folders


def _tokenizer_beside(files: list[Path]) -> core.Tokenizer | None:
    first = files[0]
    if path := _tokenizer_in(_dataset_folders(files)):
        core.say(f"tokenizer {path}")
        return load_tokenizer(str(path))
    if first.with_name("meta.pkl").is_file():
        core.warn(f"{first.with_name('meta.pkl')} is left unread: it is no vocabulary of characters.")
    return None


def _tokenizer_in(folders: Iterable[Path]) -> Path | None:
    beside = (folder / name for folder in folders for name in ("tokenizer.json", "tokenizer.model", "meta.pkl"))
    return next(filter(_is_tokenizer_file, beside), None)


def _is_tokenizer_file(path: Path) -> bool:
    """nanoGPT keeps its characters in meta.pkl, but its forks keep anything there."""
    with suppress(UserError):
        return path.is_file() and (path.suffix != ".pkl" or bool(load_tokenizer(str(path))))
    return False


def _refuse_mixed_tokenizers(files: list[Path]) -> None:
    """Under another tokenizer, the same ids are other words."""
    shared = set.intersection(*({*path.parents} for path in files)) if files else set()
    beside = {}
    for path in files:
        own_folders = [folder for folder in path.parents if folder not in shared]
        beside[path] = _tokenizer_in([path.parent, *own_folders, dataset_folder(path)])
    found = list(dict.fromkeys(filter(None, beside.values())))
    for other in found[1:]:
        if filecmp.cmp(found[0], other, shallow=False):
            continue
        if len({load_tokenizer(str(path)).vocabulary_digest for path in (found[0], other)}) > 1:
            raise UserError(
                f"the token files beside {found[0]} and {other} were made with different tokenizers: "
                f"make them again, all with tools.prepare --tokenizer={found[0]}."
            )
    unknown = [path for path in files if not beside[path]]
    if found and unknown:
        core.warn(f"no tokenizer lies beside {some_names(unknown)}: taken to be made with {found[0]}.")
