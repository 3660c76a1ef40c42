"""Parses the sources that the flags name, with their weights."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from json import loads
from pathlib import Path
from typing import Any

from loaders.read.data_files import Formats, warn_of_unread
from loaders.read.hf_datasets import is_saved_dataset
from loaders.read.readers import document_size
from loaders.read.source import Source, is_local
from loaders.read.splits import files_of_split, list_files, splits_of
from loaders.read.text_files import read_text
from loaders.read.values import nests_too_deep
from runtime.console import UserError, warn
from runtime.flags import Options

VAL_DATA = "val_data"  # The name of the source that validates a whole mix
_BY_CONTENT = Formats()
_SOURCE_KEYS: dict[str, Any] = {"weight": float, "streaming": bool, "where": dict} | dict.fromkeys(
    ["path", "name", "subset", "split", "val_split", "revision", "template", "encoding"], str
)


@dataclass(frozen=True, kw_only=True)
class SourceFlags(Options):
    encoding: str = ""
    subset: str = ""
    split: str = ""
    val_split: str = ""
    val_data: str = ""
    allow_overlap: bool = False
    markup: bool = False


def with_flags(sources: Sequence[Source], given: SourceFlags) -> list[Source]:
    """Applies the flags that a source does not set for itself."""
    flags: dict[str, Any] = asdict(given)
    val_data = flags.pop("val_data")
    allow_overlap = flags.pop("allow_overlap")
    markup = flags.pop("markup")
    hub_ids = [source.path for source in sources if source.is_on_hub]
    val_split = flags.pop("val_split") if val_data else ""
    val_subset = ""
    if val_data and not is_local(val_data) and (val_data in hub_ids or not hub_ids):
        val_subset = flags["subset"] if hub_ids else flags.pop("subset")
    changed = []
    for source in sources:
        names = list(flags) if source.is_on_hub or not hub_ids else ["encoding"]  # the rest are meant for the Hub's
        source = replace(source, **{name: getattr(source, name) or flags[name] for name in names})
        if re.search(r"[\[+]", source.split + source.val_split):  # a stream cannot be sliced
            source = replace(source, streaming=False)
        source = replace(source, formats=replace(source.formats, markup=markup))
        changed.append(replace(source, val_path_part=(val_subset, val_split), allow_overlap=allow_overlap))
    return changed


def with_formats(sources: Sequence[Source], **changes: bool) -> list[Source]:
    return [replace(source, formats=replace(source.formats, **changes)) for source in sources]


def name_of(pattern: str) -> str:
    path = Path(re.split(r"[*?\[]", pattern)[0]).absolute()
    return path.name.partition(".")[0] if os.path.isfile(path) else path.name


def is_json_list(data: str) -> bool:
    return bool(re.match(r"\s*\[\s*\{", data))


def _named(sources: Sequence[Source]) -> list[Source]:
    """Names each source after its path, or its folder where two would clash. Names become columns of log.csv."""
    names = [source.name.strip() or name_of(source.path) for source in sources]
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
    """One source for each name between commas, or those of a JSON list. `streaming` applies to Hub ids."""
    if not data:
        raise UserError("there is nothing to train on: give a file, folder, glob or Hub id as --data.")
    if is_json_list(data):
        return described_sources(data, streaming=streaming)
    paths = [data] if Path(data).exists() else [os.path.expanduser(path.strip()) for path in data.split(",")]
    return _named([Source(path, streaming=streaming and not is_local(path)) for path in paths])


def corpus_sources(
    data: str, formats: Formats = _BY_CONTENT, split: str = "", is_also_data: Callable[[Path], bool] | None = None
) -> list[Source]:
    """One source for each sub-folder, unless those are splits or there are none."""
    root = Path(data)
    if not data or not os.path.isdir(data) or is_saved_dataset(root):
        return listed_sources(data)
    everything = list_files(data)
    files = [path for path in everything if formats.may_be_data(path) or (is_also_data and is_also_data(path))]
    files = sorted({*files} - formats.assets_among(files))
    names = sorted({path.relative_to(root).parts[0] for path in files if path.parent != root})
    by_folder = splits_of([root / name / "-" for name in (*names, "-")])
    splits = {path.parent.name: own for path, own in by_folder.items() if own and split != "all"}
    loose = splits_of([path for path in files if path.parent == root])
    if not names or "train" in splits.values() or ("train" in loose.values() and len(splits) == len(names)):
        return listed_sources(data)
    sources = [Source(str(root / name), name, corpus=data) for name in names if name not in splits]
    if loose:
        sources.append(Source(data, only_loose_files=True, corpus=data))
    if not sources:
        return listed_sources(data)
    for name in splits:
        warn(f"not training on {root / name}, because of its name: that is for validation or testing.")
    strays = [path for path in everything if path.relative_to(root).parts[0] not in names]
    warn_of_unread([path for path in strays if path.parent != root or not loose], files)
    return _named(sources)


def cut_as_one_corpus(sources: Sequence[Source]) -> list[Source]:
    """Sub-folders' plain text is cut as that of their whole folder is, so that the same documents are held out."""
    first = sources[0]
    if not first.corpus:
        return list(sources)
    whole = Source(first.corpus, split=first.split, formats=first.formats)
    size = document_size(whole.plain_texts, first.encoding)
    return [replace(source, document_size=size) if source.corpus else source for source in sources]


def described_sources(described: str | list[dict[str, Any]], *, streaming: bool = False) -> list[Source]:
    """From a list of objects, its JSON, or a file with that JSON. `streaming` is for Hub ids that do not say."""
    entries: Any = described
    if isinstance(described, str):
        origin = "the list of sources"
        text = described
        if not described.lstrip().startswith(("[", "{")):
            origin = described
            text = read_text(Path(described))
        try:
            entries = loads(text)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{origin} is not valid JSON ({error}): fix it.") from None
    entries = entries if isinstance(entries, list) else [entries]
    rows = [{k.strip().lower(): v for k, v in entry.items()} if isinstance(entry, dict) else {} for entry in entries]
    if not rows or not all(row.get("path") for row in rows) or nests_too_deep(rows):
        raise UserError('the sources must be a JSON list of objects that each have a "path".')
    entries = [{key: _source_value(key, value) for key, value in row.items() if value is not None} for row in rows]
    defaults: dict[str, Any] = {"weight": 1.0} if any("weight" in entry for entry in entries) else {}
    for entry in entries:
        if streaming and not is_local(entry["path"]):
            entry.setdefault("streaming", None)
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


def val_data_source(first: Source, val_data: str) -> Source:
    """A source that is only evaluated. It is read as the mix's first is, but without what picks that one's records."""
    held = replace(first, template="", where={}, val_split="").held_out_by(val_data)
    return replace(held, name=VAL_DATA, weight=0.0)


def check_sizes_are_known(sources: Sequence[Source]) -> None:
    if len(sources) > 1 and any(source.weight is None and source.is_on_hub and source.streaming for source in sources):
        raise UserError("the size of a stream is unknown, so shares cannot follow size: give --mix.")


def held_out_part(source: Source) -> Source:
    """The split that the user named; else the validation or test split, if the dataset has splits."""
    if split := source.val_split or source.split:
        return replace(source, split=split, val_split="")
    if source.is_on_hub:
        has_only_test = source.split_names & {"validation", "test"} == {"test"}
        return replace(source, split="test" if has_only_test else "validation")
    if not source.needs_datasets:
        return replace(source, split=held_out_split(source.splits))
    splits = splits_of(list_files(source.path))
    if (split := held_out_split(splits)) == "all":
        return source
    return replace(source, split=files_of_split(splits, split)[0].parent.name)


def held_out_split(splits: Mapping[Path, str | None]) -> str:
    found = set(splits.values())
    return next((split for split in ("val", "test") if split in found and len(found) > 1), "all")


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
        if len(weights) < len(mix.split(",")):
            raise UserError(f"--mix={mix} names a source twice: give each once.")
        check_names(list(weights), sources, "--mix")
        if unused := [source.name for source in sources if source.name not in weights]:
            warn(f"--mix leaves out {', '.join(unused)}.")
        sources = [replace(source, weight=weights[source.name]) for source in sources if source.name in weights]
    given = [source.weight for source in sources if source.weight is not None]
    if given and (not all(0 <= weight < math.inf for weight in given) or not any(given)):
        raise UserError(f"the mix's weights are {given}: none may be negative or infinite, and one must be above 0.")
    return list(sources)
