"""How a task is put to a model. Flags set that for all tasks, and a JSON list for each."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from json import dumps, loads
from typing import Any, get_type_hints

from core import Count, Signed, UserError
from inference.stops import stop_strings
from loaders.read.source import Source
from loaders.read.source_flags import SourceFlags, listed_sources, with_flags, with_formats
from runtime.flags import convert_setting


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    """The settings of `tools.evaluate` say what each means."""

    limit: int = 0
    shots: int = 0
    generate: bool | None = False  # None: unless the task is multiple choice
    reward: str = ""
    reward_weights: str = ""
    tools: str = ""
    max_turns: Count = 4
    template_kwargs: str = ""
    num_samples: Count = 1
    max_new_tokens: Count = 256
    temperature: float | None = None
    stop: tuple[str, ...] = ()
    system: str = ""
    raw: bool = False
    prompt_field: str = ""
    response_field: str = ""
    skip_bad_rows: bool = False
    allow_special: bool = False
    epsilon: Signed = -11.51
    cutoff_year: Count | None = None

    def overridden(self, values: Mapping[str, Any]) -> "TaskOptions":
        """By those of the values that are its own."""
        hints = get_type_hints(TaskOptions, include_extras=True)
        own = {name: value for name, value in values.items() if name in hints and name != "stop"}
        own = {name: convert_setting(name, value, hints[name]) for name, value in own.items()}
        if "stop" in values:
            own["stop"] = tuple(stop_strings(values["stop"]))
        if own.get("tools") and self.generate is not None:
            own["generate"] = True
        return replace(self, **own)


def listed_tasks(data: str, options: TaskOptions, flags: SourceFlags) -> list[tuple[Source, TaskOptions]]:
    """As `listed_sources`, but an object in a JSON list may also have any of the options."""
    entries = _entries_in(data)
    names = {field.name for field in fields(TaskOptions)}
    if entries:
        data = dumps([{key: value for key, value in entry.items() if key not in names} for entry in entries])
    try:
        sources = with_flags(with_formats(listed_sources(data), prefers_tables=True), flags)
    except UserError as error:
        also = f" A task also takes {', '.join(sorted(names))}." if "unknown key" in str(error) else ""
        raise UserError(f"{error}{also}") from None
    return [(source, options.overridden(entries[n] if entries else {})) for n, source in enumerate(sources)]


def _entries_in(data: str) -> list[dict[str, Any]]:
    """None unless it is JSON of objects or paths. If that is unsound, `listed_sources` says how."""
    with suppress(ValueError, RecursionError, AttributeError):
        if re.match(r'\s*(\{\s*"|\[\s*["{])', data):
            entries = loads(data if data.lstrip().startswith("[") else f"[{data}]")
            entries = [{"path": entry} if isinstance(entry, str) else entry for entry in entries]
            return [{key.strip().lower(): value for key, value in entry.items()} for entry in entries]
    return []
