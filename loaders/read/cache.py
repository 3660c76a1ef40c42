"""The token cache: folders that are built once, appear atomically, and are named by a hash of their inputs."""

import hashlib
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from json import loads
from pathlib import Path

import numpy as np
from filelock import FileLock

from loaders.read.report import Report
from loaders.read.spans import Span
from runtime.console import UserError
from runtime.files import digest, sync_files

_CACHE_VERSION = "1"  # raising it would also forget the commits at which Hub datasets are pinned
_QUICKLY_HASHED_BYTES = 2**28


def files_digest(files: Sequence[Path], cache: Path) -> str:
    """Hashes content and not paths, so that a cache can move with them. Large files are hashed once for each edit."""
    if sum(path.stat().st_size for path in files) <= _QUICKLY_HASHED_BYTES:
        return _hash_files(files)

    def build(folder: Path) -> None:
        (folder / "digest").write_text(_hash_files(files))

    return (build_once(cache, ["digest", edit_marks(files)], build) / "digest").read_text()


def _hash_files(files: Sequence[Path]) -> str:
    content = hashlib.sha256()
    for path in files:
        content.update(f"{path.suffix.lower()} {path.stat().st_size}".encode())
        with path.open("rb") as file:
            while block := file.read(2**20):
                content.update(block)
    return content.hexdigest()


def edit_marks(files: Sequence[Path]) -> str:
    """Changes with any write to the files. A tool may restore the time of modification, but not that of change."""
    statuses = [(str(path.resolve()), path.stat()) for path in files]
    return ascii([(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses])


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


def damaged(folder: Path) -> UserError:
    return UserError(f"the cached tokens in {folder} are damaged: delete that folder, and run again.")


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
            raise damaged(folder)
        self.folder = folder
        self.n_records: int = about["records"]
        self.is_last: bool = about["last"]
        self.n_targets: int = about["targets"]
        self.report = Report(Counter(about["counts"]), about["names"])
        self.reader_lengths: dict[int, int] = dict(about["reader lengths"])
        self.share: float = about["share"]  # of the source, with the parts before, if they are samples
        self.stride: int = about["stride"]  # of its shingles
        self.starts = np.cumsum(self.lengths) - self.lengths
        mask_path = folder / "mask" if about["masked"] else None
        self.span = Span(folder / "ids", about["dtype"], 0, int(self.lengths.sum()), mask_path=mask_path)
        self.digest: str = about["digest"]

    def document(self, index: int) -> Span:
        return self.span.cut(self.starts[index], self.starts[index] + self.lengths[index])

    def spans(self, chosen: np.ndarray) -> list[Span]:
        """One span for each run of adjacent documents that the boolean mask `chosen` selects."""
        starts = self.starts[chosen]
        stops = starts + self.lengths[chosen]
        begins_run = starts != np.concatenate([[-1], stops])[:-1]
        edges = zip(starts[begins_run], stops[np.roll(begins_run, -1)], strict=True)
        return [self.span.cut(start, stop) for start, stop in edges]

    def cut_to(self, spans: Sequence[Span]) -> "Documents":
        """The pieces of its documents that lie in these spans, which are in order."""
        starts, stops = np.array([(span.start, span.stop) for span in spans if len(span)], np.int64).reshape(-1, 2).T
        edges = np.unique(np.concatenate([self.starts, starts, stops]))
        is_inside = np.searchsorted(starts, edges[:-1], "right") > np.searchsorted(stops, edges[:-1], "right")
        pieces = copy(self)
        pieces.starts = edges[:-1][is_inside]
        pieces.lengths = np.diff(edges)[is_inside]
        pieces.hashes = self.hashes[np.searchsorted(self.starts, pieces.starts, "right") - 1]
        pieces.digest = digest(self.digest, edges.tobytes())
        return pieces
