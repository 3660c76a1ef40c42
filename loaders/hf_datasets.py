"""Reads records through the `datasets` library: Hub datasets, streamed or not, and folders in its own layouts."""

import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import core
from core import UserError
from loaders.readers import Record

_RETRY_WAITS_S = (1, 10, 60)


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def hub_commit(name: str, revision: str) -> str:
    """Resolves a revision to a commit, so that parts that are read later come from the same data."""
    with core.needs("a Hub dataset", "pip install datasets"):
        from huggingface_hub import HfApi, errors
    try:
        return HfApi().dataset_info(name, revision=revision or None, timeout=30).sha or revision
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        cause = "is neither a path here nor a dataset on the Hub: check it and its revision, or set HF_TOKEN"
    except Exception as error:  # whatever this version's HTTP library raises
        cause = f"is not a path here, and the Hub cannot be reached ({core.first_line(error)}): check both"
    raise UserError(f"{name!r} {cause}.")


def open_dataset(path: str, subset: str, split: str, revision: str, streaming: bool) -> Any:
    with core.needs(f"the dataset {path}", "pip install datasets"):
        import datasets
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or even reading a local folder would contact the Hub
    core.pause_at_exit()  # Arrow's threads free a Parquet file that was left half read
    try:
        if not is_saved_dataset(Path(path)):
            return datasets.load_dataset(
                path, subset or None, split=split, revision=revision or None, streaming=streaming
            )
        saved = datasets.load_from_disk(path)
        splits = saved if isinstance(saved, dict) else {"train": saved}
        if split not in splits:
            raise ValueError(f"it has no split {split!r}, only {list(splits)}")
        return splits[split]
    except Exception as error:  # it has no common class for its failures
        cause = core.first_line(error.__cause__ or error)
        raise UserError(
            f"cannot open the dataset {path} ({cause}): check its subset and split, and the network."
        ) from None


def dataset_shards(dataset: Any, name: str) -> list[Iterator[Record]]:
    """A reader for each file of a stream, or for each of a few slices of a dataset on disk."""
    count = getattr(dataset, "num_shards", None) or max(1, min(64, len(dataset) // 10_000))
    return [_shard_records(dataset, count, index, name) for index in range(count)]


def _shard_records(dataset: Any, count: int, index: int, name: str) -> Iterator[Record]:
    """When `datasets` gives up on a connection its iterator is dead, so this makes a new one and skips ahead."""
    done, waits = 0, iter(_RETRY_WAITS_S)
    while True:
        try:
            for row in islice(dataset.shard(count, index), done, None):
                done, waits = done + 1, iter(_RETRY_WAITS_S)
                yield Record.of(name, f"shard {index}, row {done}", row)
            return
        except Exception as error:
            if (wait := next(waits, None)) is None:
                raise UserError(
                    f"reading {name} keeps failing ({core.first_line(error)}): check the network, then run the same "
                    "command; the parts that were finished are kept."
                ) from None
            core.warn(f"reading {name} failed ({core.first_line(error)}); trying again in {wait} s.")
            time.sleep(wait)
