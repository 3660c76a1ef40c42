"""The token cache: each source is tokenized once, into a folder named for all that decides its content."""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm.auto import tqdm

import core

_CACHE_VERSION = "1"  # raise it whenever the same input would be cached differently
_HASHED_BYTES = 2**31


def files_digest(files: Sequence[Path]) -> str:
    """Knows files by their content, so that a cache can move with them. Past 2 GiB it samples blocks."""
    content, block = hashlib.sha256(), 2**16
    sizes = [path.stat().st_size for path in files]
    stride = block * (1 + sum(sizes) // _HASHED_BYTES)
    for path, size in zip(files, sizes, strict=True):
        content.update(f"{path.suffixes} {size}".encode())
        with path.open("rb") as file:
            for start in range(0, size, stride):
                file.seek(start)
                content.update(file.read(block))
    return content.hexdigest()


def build_once(cache: Path, key: Sequence[str], build: Callable[[Path], object]) -> Path:
    """The folder that `build` fills. Of the processes that ask together, one builds it and the others wait."""
    folder = cache / core.digest(_CACHE_VERSION, *key)
    if folder.is_dir():
        return folder
    unfinished = folder.with_suffix(".tmp")
    try:
        cache.mkdir(parents=True, exist_ok=True)
        (cache / "CACHEDIR.TAG").write_text("Signature: 8a477f597d28d172789f06886806bc55\n")  # never read as data
        with FileLock(cache / "lock"):
            if not folder.is_dir():
                try:
                    shutil.rmtree(unfinished, ignore_errors=True)  # left by a process that was killed
                    unfinished.mkdir()
                    build(unfinished)
                    unfinished.rename(folder)
                finally:
                    shutil.rmtree(unfinished, ignore_errors=True)
    except OSError as error:
        raise core.UserError(
            f"cannot build the cache in {cache} ({error}): make room, or change --cache_dir."
        ) from None
    return folder


def token_dtype_for(tokenizer: core.Tokenizer) -> str:
    return "<u2" if tokenizer.size <= 2**16 else "<u4"


def _in_batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, n_chars = [], 0
    for text in texts:
        batch.append(text)
        n_chars += len(text)
        if n_chars > 2**21:
            yield batch
            batch, n_chars = [], 0
    yield batch


def write_documents(folder: Path, texts: Iterable[str], tokenizer: core.Tokenizer) -> None:
    """Tokenizes on all cores, in flat memory."""
    bos, eos = tokenizer.start_ids, [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    with ExitStack() as stack:
        ids, lengths, hashes = (
            stack.enter_context((folder / name).open("wb")) for name in ("ids", "lengths", "hashes")
        )
        bar = stack.enter_context(tqdm(desc="tokenizing", unit=" tokens", unit_scale=True, leave=False, disable=None))
        for batch in _in_batches(texts):
            documents = [bos + document + eos for document in tokenizer.encode(batch)]
            ids.write(np.fromiter(chain.from_iterable(documents), token_dtype_for(tokenizer)).tobytes())
            lengths.write(np.array([len(document) for document in documents], "<u4").tobytes())
            hashes.write(b"".join(hashlib.sha256(text.encode()).digest()[:8] for text in batch))
            bar.update(sum(map(len, documents)))


class Documents:
    """A cached source."""

    def __init__(self, folder: Path, tokenizer: core.Tokenizer) -> None:
        self.lengths = np.fromfile(folder / "lengths", "<u4").astype(np.int64)
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.hashes = np.fromfile(folder / "hashes", "<u8")  # of the text: equal for exact copies
        self.span = core.Span(folder / "ids", token_dtype_for(tokenizer), 0, int(self.lengths.sum()))

    def spans(self, chosen: np.ndarray) -> list[core.Span]:
        """The documents that a boolean array chooses, with neighbours joined."""
        edges = np.append(self.starts, len(self.span))[np.flatnonzero(np.diff(chosen, prepend=False, append=False))]
        return [self.span.cut(start, stop) for start, stop in edges.reshape(-1, 2)]
