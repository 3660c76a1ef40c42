"""Reads records through the `datasets` library: Hub datasets, streamed or not, and folders in its own layouts."""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, TypeVar

from loaders.read.readers import Record
from runtime.console import UserError, first_line, needs, warn
from runtime.distributed import pause_at_exit

_RETRY_WAITS_S = (1, 4, 15, 60, 120)
_DROPPED_CONNECTION = (
    "RemoteProtocolError",
    "ReadError",
    "ReadTimeout",
    "ChunkedEncodingError",
    "ConnectionResetError",
)
_Result = TypeVar("_Result")


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def _causes(error: BaseException | None) -> Iterator[Any]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _may_pass(error: Exception) -> bool:
    """A rate limit, a server's error or a dropped connection; not a wrong name, or having no network at all."""
    for cause in _causes(error):
        status = getattr(getattr(cause, "response", None), "status_code", 0)
        if status == 429 or status >= 500 or type(cause).__name__ in _DROPPED_CONNECTION:
            return True
    return False


def _back_off(name: str, error: Exception, wait_s: float | None) -> None:
    if wait_s is None:
        raise UserError(
            f"reading {name} keeps failing ({first_line(error)}): check the network, or wait, then run the same "
            "command; the parts that were finished are kept."
        ) from None
    for cause in _causes(error):
        asked = getattr(getattr(cause, "response", None), "headers", {}).get("Retry-After", "")
        if asked.isdigit():
            wait_s = max(wait_s, min(int(asked), 600))
    warn(f"reading {name} failed ({first_line(error)}); trying again in {wait_s} s.")
    time.sleep(wait_s)


def _with_retries(name: str, request: Callable[[], _Result]) -> _Result:
    waits = iter(_RETRY_WAITS_S)
    while True:
        try:
            return request()
        except Exception as error:
            if not _may_pass(error):
                raise
            _back_off(name, error, next(waits, None))


def hub_commit(name: str, revision: str) -> str:
    """Resolves a revision to a commit, so that parts that are read later come from the same data."""
    with needs("a Hub dataset", "pip install datasets"):
        from huggingface_hub import HfApi, errors
    try:
        info = _with_retries(name, partial(HfApi().dataset_info, name, revision=revision or None, timeout=30))
        return info.sha or revision
    except UserError:
        raise
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        cause = "is neither a path here nor a dataset on the Hub: check it and its revision, or set HF_TOKEN"
    except Exception as error:  # whatever this version's HTTP library raises
        cause = f"is not a path here, and the Hub cannot be reached ({first_line(error)}): check both"
    raise UserError(f"{name!r} {cause}.")


def _load(path: str, subset: str, split: str | None, revision: str, streaming: bool) -> Any:
    """One split, or with None a dict of them all."""
    with needs(f"the dataset {path}", "pip install datasets"):
        import datasets
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or even reading a local folder would contact the Hub
    pause_at_exit()  # Arrow's threads free a Parquet file that was left half read
    try:
        if not is_saved_dataset(Path(path)):
            which = {"name": subset or None, "split": split, "revision": revision or None}
            return _with_retries(path, partial(datasets.load_dataset, path, **which, streaming=streaming))
        saved = datasets.load_from_disk(path)
        splits = saved if isinstance(saved, dict) else {"train": saved}
        if split and split not in splits:
            raise ValueError(f"it has no split {split!r}, only {list(splits)}")
        return splits[split] if split else splits
    except UserError:
        raise
    except Exception as error:  # it has no common class for its failures
        cause = " ".join(str(error.__cause__ or error).splitlines()[:2])[:400]  # the second lists the subsets
        raise UserError(
            f"cannot open the dataset {path} ({cause}): check --subset, --split, --val_split and the network."
        ) from None


def dataset_splits(path: str, subset: str, revision: str, streaming: bool) -> set[str]:
    return set(map(str, _load(path, subset, None, revision, streaming)))


class OpenDataset:
    """One split. Its shards are the files of a stream, or a few slices of a dataset on disk."""

    def __init__(self, path: str, subset: str, split: str, revision: str, streaming: bool) -> None:
        with needs(f"the dataset {path}", "pip install datasets"):
            import datasets
        self._name = path
        self._split = split
        self._streaming = streaming
        which = {"path": path, "name": subset or None, "revision": revision or None}
        self._load_builder = partial(datasets.load_dataset_builder, **which)
        self._rows = _load(path, subset, split, revision, streaming)
        self.n_shards: int = getattr(self._rows, "num_shards", None) or max(1, min(64, len(self._rows) // 10_000))

    @property
    def n_bytes(self) -> int:
        """Of one that is not streamed."""
        return int(self._rows.data.nbytes * len(self._rows) / max(1, self._rows.data.num_rows))

    def records(self, shard: int, takes: Callable[[int], bool], first: int) -> Iterator[Record]:
        """From row `first` on. When `datasets` gives up on a connection its iterator is dead, so this makes another."""
        if not self._streaming:
            rows = self._rows.shard(self.n_shards, shard)
            taken = [index for index in range(first, len(rows)) if takes(index + 1)]
            for index, row in zip(taken, rows.select(taken), strict=True):
                yield Record.of_arrow(self._name, f"shard {shard}, row {index + 1}", row)
            return
        done = first
        waits = iter(_RETRY_WAITS_S)
        while True:
            try:
                for row in self._rows_from(shard, done):
                    done = done + 1
                    waits = iter(_RETRY_WAITS_S)
                    if takes(done):
                        yield Record.of_arrow(self._name, f"shard {shard}, row {done}", row)
                return
            except Exception as error:
                _back_off(self._name, error, next(waits, None))

    def _rows_from(self, shard: int, first: int) -> Iterator[dict[str, Any]]:
        if first and self._parquet_files:
            return _parquet_rows(self._parquet_files[shard], first)
        return islice(self._rows.shard(self.n_shards, shard), first, None)

    @cached_property
    def _parquet_files(self) -> list[str]:
        """Those of the shards, if the dataset is just these."""
        config = self._load_builder().config
        files = list((config.data_files or {}).get(self._split, ()))
        is_plain = type(config).__name__ == "ParquetConfig" and not (config.columns or config.filters is not None)
        return files if is_plain and len(files) == self.n_shards else []


def _parquet_rows(url: str, first: int) -> Iterator[dict[str, Any]]:
    """Fetches only the row groups from row `first` on. `datasets` would fetch the earlier ones too, to skip them."""
    import fsspec
    import pyarrow.parquet

    with fsspec.open(url) as file:
        table = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
        starts = [0, *accumulate(table.metadata.row_group(n).num_rows for n in range(table.num_row_groups))]
        for group in range(bisect_right(starts, first) - 1, table.num_row_groups):
            rows = table.read_row_group(group, use_threads=False).slice(max(0, first - starts[group]))
            for batch in rows.to_batches(1024):
                yield from batch.to_pylist()
