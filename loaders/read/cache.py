"""The token cache: folders that are built once, appear atomically, and are named by a hash of their inputs."""

import hashlib
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from json import loads
from pathlib import Path

import numpy as np
from filelock import FileLock

from loaders.read.report import Report
from loaders.read.spans import Span
from runtime.console import UserError
from runtime.files import digest, sync_files

_CACHE_VERSION = "1"  # raising it would also forget the commits at which Hub datasets are pinned
_HASHED_BYTES = 2**31


def files_digest(files: Sequence[Path]) -> str:
    """Hashes content and not paths, so that a cache can move with them. Past 2 GiB it samples blocks."""
    content = hashlib.sha256()
    block = 2**16
    sizes = [path.stat().st_size for path in files]
    stride = block * (1 + sum(sizes) // _HASHED_BYTES)
    for path, size in zip(files, sizes, strict=True):
        content.update(f"{path.suffix.lower()} {size}".encode())
        with path.open("rb") as file:
            for start in range(0, size, stride):
                file.seek(start)
                content.update(file.read(block))
    return content.hexdigest()


def cache_folder(cache: Path, key: Sequence[str]) -> Path:
    return cache / digest(_CACHE_VERSION, *key)


@contextmanager
def cache_lock(cache: Path) -> Iterator[None]:
    """A file lock, unlike a barrier, also covers separate runs and has no timeout. It is freed if its holder dies."""
    try:
        cache.mkdir(parents=True, exist_ok=True)
        (cache / "CACHEDIR.TAG").write_text("Signature: 8a477f597d28d172789f06886806bc55\n")  # never read as data
        with FileLock(cache.resolve() / "lock", is_singleton=True):
            yield
    except OSError as error:
        raise UserError(
            f"cannot build the cache in {cache} ({error.strerror or error}): make room, or change --cache_dir."
        ) from None


def build_once(cache: Path, key: Sequence[str], build: Callable[[Path], object]) -> Path:
    """Returns the folder for `key`. If it is missing, one process fills it with `build` while the others wait."""
    folder = cache_folder(cache, key)
    if folder.is_dir():
        return folder
    unfinished = folder.with_suffix(".tmp")
    with cache_lock(cache):
        if not folder.is_dir():
            try:
                shutil.rmtree(unfinished, ignore_errors=True)  # left by a process that was killed
                unfinished.mkdir()
                build(unfinished)
                sync_files(unfinished)
                unfinished.rename(folder)
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
    return folder


class Documents:
    """One cached part of a source: the tokens of its documents end to end, and what was left out."""

    def __init__(self, folder: Path) -> None:
        try:
            about = loads((folder / "about.json").read_text())
            self.lengths = np.fromfile(folder / "lengths", "<u4").astype(np.int64)
            self.hashes = np.fromfile(folder / "hashes", "<u8")  # of the text: equal for exact copies
            n_bytes = self.lengths.sum() * np.dtype(about["dtype"]).itemsize
            is_whole = len(self.hashes) == len(self.lengths) and (folder / "ids").stat().st_size == n_bytes
        except (FileNotFoundError, ValueError):
            is_whole = False
        if not is_whole:
            raise UserError(f"the cached tokens in {folder} are damaged: delete that folder, and run again.")
        self.n_records: int = about["records"]
        self.is_last: bool = about["last"]
        self.n_targets: int = about["targets"]
        self.report = Report(Counter(about["counts"]), about["names"])
        self.reader_lengths: dict[int, int] = dict(about["reader lengths"])
        self.text_files: list[tuple[str, int, int]] = about["text files"]  # name, first document, last document + 1
        self.starts = np.cumsum(self.lengths) - self.lengths
        mask_path = folder / "mask" if about["masked"] else None
        self.span = Span(folder / "ids", about["dtype"], 0, int(self.lengths.sum()), mask_path=mask_path)
        self.digest: str = about["digest"]

    def document(self, index: int) -> Span:
        return self.span.cut(self.starts[index], self.starts[index] + self.lengths[index])

    def spans(self, chosen: np.ndarray) -> list[Span]:
        """One span for each run of consecutive documents that the boolean mask `chosen` selects."""
        changes = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
        edges = np.append(self.starts, len(self.span))[changes].reshape(-1, 2)  # (n_runs, 2)
        return [self.span.cut(start, stop) for start, stop in edges]
