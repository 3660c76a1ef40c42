"""Data sources: how they are parsed from the flags, which files they have, and the order of their records."""

import math
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from json import loads
from pathlib import Path
from typing import Any

import core
from core import UserError
from interop.hub import looks_like_hub_id
from loaders.cache import build_once, files_digest
from loaders.hf_datasets import dataset_shards, hub_commit, is_saved_dataset, open_dataset
from loaders.readers import (
    CODE_SUFFIXES,
    TABLE_SUFFIXES,
    Record,
    document_size,
    find_data_files,
    may_be_data,
    read_records,
)
from loaders.shapes import column, nests_too_deep
from loaders.text_files import COMPRESSED_SUFFIXES, content_suffix, open_text

_HUGE_BYTES = 2**28
_SOURCE_KEYS: dict[str, Any] = {"weight": float, "streaming": bool, "where": dict} | dict.fromkeys(
    ["path", "name", "subset", "split", "val_split", "revision", "template"], str
)


def _is_local(path: str) -> bool:
    is_file_name = content_suffix(Path(path)) in {*TABLE_SUFFIXES, ".txt"}
    return "/" not in path or is_file_name or not looks_like_hub_id(path)


@dataclass(frozen=True)
class Source:
    path: str  # a file, folder, glob or Hub id
    name: str = ""
    weight: float | None = None  # None: by its size
    subset: str = ""
    split: str = ""
    val_split: str = ""
    revision: str = ""
    streaming: bool = False
    template: str = ""
    where: dict[str, Any] = field(default_factory=dict)
    val_path: str = ""  # validation data, whose files are not trained on even if they lie within `path`
    shares_val_path: bool = False  # `val_path` validates a whole mix, and not this source alone
    only_loose_files: bool = False  # only the files directly in `path`, and none of its sub-folders

    @property
    def is_on_hub(self) -> bool:
        return not _is_local(self.path)

    @property
    def needs_datasets(self) -> bool:
        return self.is_on_hub or bool(self.subset) or is_saved_dataset(Path(self.path))

    @cached_property
    def _files_by_split(self) -> dict[str | None, list[Path]]:
        has_held_files = self.val_path and _is_local(self.val_path)
        held = {path.resolve() for path in core.list_files(self.val_path)} if has_held_files else set()
        by_split = defaultdict(list)
        for path in find_data_files(self.path):
            if path.resolve() not in held and (not self.only_loose_files or path.parent == Path(self.path)):
                by_split[None if content_suffix(path) in CODE_SUFFIXES else core.split_of(path)].append(path)
        return by_split

    @cached_property
    def files(self) -> list[Path]:
        """The files of its split. If any is named for training, those named for validation or test are left out."""
        if self.needs_datasets:
            return [] if self.is_on_hub else core.list_files(self.path)
        by_split, wanted = self._files_by_split, core.split_of(Path(self.split or "train"))
        files = sorted(chain(*by_split.values()))
        if wanted != "train":
            files = by_split[wanted] if wanted else [path for path in files if self.split in path.as_posix()]
        elif by_split["train"] and (others := by_split["val"] + by_split["test"]):
            core.say(f"not training on {len(others)} files named for validation or testing, such as {others[0]}")
            files = sorted(by_split["train"] + by_split[None])
        if not files and self.split:
            raise UserError(f"{self.path} has no file named for the split {self.split!r}: check the name.")
        if not files:
            raise UserError(f"all of {self.path} is also validation data: give other data for one of the two.")
        return files

    @cached_property
    def validation(self) -> "Source | None":
        """Its own validation data, if it has any."""
        if self.val_path and not self.shares_val_path:
            return Source(self.val_path, self.name, template=self.template, where=self.where)
        if self.val_split:
            return replace(self, split=self.val_split, val_split="")
        has_files = not self.needs_datasets and all(self._files_by_split[split] for split in ("train", "val"))
        return replace(self, split="val") if has_files and self.split in ("", "train") else None

    @cached_property
    def text_bytes(self) -> float:
        """Roughly how much text it holds; infinite for a stream, whose size is unknown."""
        if self.is_on_hub:
            return math.inf if self.streaming else 0
        return sum(
            p.stat().st_size * (3 if p.suffix.lower() in (*COMPRESSED_SUFFIXES, ".parquet") else 1) for p in self.files
        )

    @property
    def is_huge(self) -> bool:
        """Whether it is read only as far as the budget needs."""
        return self.streaming or self.text_bytes > _HUGE_BYTES

    @cached_property
    def content_key(self) -> str:
        """Identifies its text in cache keys. A Hub dataset is identified by name, so that the cache works offline."""
        content = self.path if self.is_on_hub else files_digest(self.files)
        chosen = (self.subset, self.split, self.revision) if self.needs_datasets else ()
        return repr((content, chosen, self.template, sorted(self.where.items())))

    def records(self, cache: Path, *, interleaved: bool) -> Iterator[Record]:
        """All records, in a fixed order. If `interleaved`, any prefix of them comes from many of its files."""
        if self.needs_datasets:
            revision = self._pinned_revision(cache) if self.is_on_hub else ""
            dataset = open_dataset(self.path, self.subset, self.split or "train", revision, self.streaming)
            readers = dataset_shards(dataset, self.path)
        else:
            size = document_size(self.files)
            readers = [read_records(path, size) for path in self.files]
        return _interleave(readers, 8 if self.is_on_hub else 64) if interleaved else chain(*readers)

    def keeps(self, record: Record) -> bool:
        """Whether the record passes `where`."""
        allowed = {name: value if isinstance(value, list) else [value] for name, value in self.where.items()}
        return all(str(column(record.columns, name)) in map(str, values) for name, values in allowed.items())

    def _pinned_revision(self, cache: Path) -> str:
        def pin(folder: Path) -> None:
            (folder / "commit").write_text(hub_commit(self.path, self.revision))

        return (build_once(cache, ["commit", self.path, self.revision], pin) / "commit").read_text()


def _interleave(readers: list[Iterator[Record]], n_open: int) -> Iterator[Record]:
    waiting = [readers[core.shuffled(place, len(readers), seed=0)] for place in range(len(readers))]
    turns: deque[Iterator[Record]] = deque()
    while turns or waiting:
        reader = waiting.pop() if waiting and len(turns) < n_open else turns.popleft()
        if records := list(islice(reader, 16)):
            yield from records
            turns.append(reader)


def _named(sources: Sequence[Source]) -> list[Source]:
    """Names each source after its path, or its folder where two would clash. Names become columns of log.csv."""

    def short_name(source: Source) -> str:
        path = Path(re.split(r"[*?\[]", source.path)[0]).absolute()
        return source.name.strip() or (path.name.partition(".")[0] if path.is_file() else path.name)

    names = [short_name(source) for source in sources]
    names = [
        f"{source.subset or Path(source.path).parent.name}_{name}"
        if names.count(name) > 1 and not source.name
        else name
        for source, name in zip(sources, names, strict=True)
    ]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"two sources are both named {repeated[0]!r}: rename one.")
    return [replace(source, name=name) for source, name in zip(sources, names, strict=True)]


def listed_sources(data: str, *, streaming: bool = True) -> list[Source]:
    """One source for each name between commas, or those of a JSON list. `streaming` applies to bare Hub ids."""
    if not data:
        raise UserError("there is nothing to train on: give a file, folder, glob or Hub id as --data.")
    if re.match(r"\s*\[\s*\{", data):
        return described_sources(data)
    paths = [data] if Path(data).exists() else [os.path.expanduser(path.strip()) for path in data.split(",")]
    return _named([Source(path, streaming=streaming and not _is_local(path)) for path in paths])


def corpus_sources(data: str) -> list[Source]:
    """One source for each sub-folder, unless those are splits or there are none."""
    root = Path(data)
    if not data or not os.path.isdir(data) or is_saved_dataset(root):
        return listed_sources(data)
    files = [path for path in core.list_files(data) if may_be_data(path)]
    names = sorted({path.relative_to(root).parts[0] for path in files if path.parent != root})
    splits = {name: split for name in names if (split := core.split_of(Path(name, "-")))}
    if not names or "train" in splits.values():
        return listed_sources(data)
    for name in splits:
        core.warn(f"not training on {root / name}, because of its name; to validate on it, give it as --val_data.")
    sources = [Source(str(root / name), name) for name in names if name not in splits]
    if any(path.parent == root for path in files):
        sources.append(Source(data, only_loose_files=True))
    return _named(sources) or listed_sources(data)


def described_sources(described: str | list[dict[str, Any]]) -> list[Source]:
    """From a list of objects, its JSON, or a file with that JSON."""
    entries: Any = described
    if isinstance(described, str):
        origin, text = "the list of sources", described
        if not described.lstrip().startswith(("[", "{")):
            origin = described
            with open_text(Path(described)) as file:
                text = file.read()
        try:
            entries = loads(text)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{origin} is not valid JSON ({error}): mend it.") from None
    entries = entries if isinstance(entries, list) else [entries]
    rows = [{k.strip().lower(): v for k, v in entry.items()} if isinstance(entry, dict) else {} for entry in entries]
    if not rows or not all(row.get("path") for row in rows) or nests_too_deep(rows):
        raise UserError('the sources must be a JSON list of objects that each have a "path".')
    entries = [{key: _source_value(key, value) for key, value in row.items() if value is not None} for row in rows]
    defaults: dict[str, Any] = {"weight": 1.0} if any("weight" in entry for entry in entries) else {}
    return _named([Source(**(defaults | entry)) for entry in entries])


def _source_value(key: str, value: Any) -> Any:
    """Checks a value's type. Converts "weight": "0.5" to a number, and "subset": 2023 to text."""
    if (kind := _SOURCE_KEYS.get(key)) is None:
        raise UserError(f"a source has the unknown key {key!r}: the keys are {', '.join(_SOURCE_KEYS)}.")
    if kind is float or (kind is str and type(value) is int):
        with suppress(TypeError, ValueError, OverflowError):
            return kind(value)
    if not isinstance(value, kind):
        wanted = {float: "a number", bool: "true or false", dict: "an object", str: "text"}[kind]
        raise UserError(f"a source's {key!r} must be {wanted}, not {value!r}.")
    return value


def check_names(names: Sequence[str], sources: Sequence[Source], flag: str) -> None:
    known = [source.name for source in sources]
    if unknown := [name for name in names if name not in known]:
        raise UserError(f"{flag} names {unknown[0]!r}, but the sources are {', '.join(known)}: correct it.")


def weighted(sources: Sequence[Source], mix: str) -> list[Source]:
    """Applies a mix such as `a=0.7,b=0.3`. A source that it leaves out is not used; one at 0 is only evaluated."""
    if mix:
        try:
            weights = {name.strip(): float(weight) for name, weight in (p.rsplit("=", 1) for p in mix.split(","))}
        except ValueError:
            raise UserError(f"--mix must look like news=0.7,web=0.3, not {mix!r}.") from None
        check_names(list(weights), sources, "--mix")
        if unused := [source.name for source in sources if source.name not in weights]:
            core.warn(f"--mix leaves out {', '.join(unused)}.")
        sources = [replace(source, weight=weights[source.name]) for source in sources if source.name in weights]
    given = [source.weight for source in sources if source.weight is not None]
    if given and (not all(0 <= weight < math.inf for weight in given) or not any(given)):
        raise UserError(f"the mix's weights are {given}: none may be negative or infinite, and one must be above 0.")
    return list(sources)
