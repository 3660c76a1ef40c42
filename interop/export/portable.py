"""Takes out of a base's configuration what held only where it lay: local paths, and names of code that stays behind."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from runtime.files import looks_like_hub_id

_LOCAL_KEYS = ("_name_or_path", "name_or_path", "transformers_weights", "custom_pipelines")
_KERNEL_KEYS = ("attn_implementation", "experts_implementation")
_LOCAL_PATH = re.compile(r"(/[^/\s]+/|~/|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\\w+\\).*")


def last_part(path: str) -> str:
    """Of a path of any system, or of a URL. The rest may name a person, or be a password or a key."""
    path = re.sub(r"^[\w+]+://(?:[^/]*@)?([^?#]*).*", r"\1", path, flags=re.DOTALL)
    separators = r"[/\\]" if re.match(r"[A-Za-z]:|\.{0,2}\\", path) else "/"
    return next((part for part in reversed(re.split(separators, path)) if part), "")


def portable(value: Any, code: Collection[str] = (), runs_hub_code: bool = False) -> Any:
    """Of a JSON value. `code` names the Python files that the export holds."""
    if isinstance(value, str):
        return last_part(value) if _LOCAL_PATH.fullmatch(value) else value
    if isinstance(value, list):
        return [portable(item, code, runs_hub_code) for item in value]
    if not isinstance(value, dict):
        return value
    kept: dict[str, Any] = {}
    for key, item in value.items():
        if key == "auto_map":
            classes = _usable_classes(item, code, runs_hub_code) if isinstance(item, dict) else {}
            kept |= {key: classes} if classes else {}
        elif key not in _LOCAL_KEYS and (key not in _KERNEL_KEYS or item in ("eager", "sdpa")):
            kept[key] = portable(item, code, runs_hub_code)
    return kept


def _usable_classes(auto_map: Mapping[str, Any], code: Collection[str], runs_hub_code: bool) -> dict[str, str]:
    """An entry is "module.Class", or "repository--module.Class". The tokenizer is always our own tokenizer.json."""
    usable = {}
    for auto_class, reference in auto_map.items():
        if auto_class == "AutoTokenizer" or not isinstance(reference, str):
            continue
        repository, _, name = reference.rpartition("--")
        if runs_hub_code and looks_like_hub_id(repository):
            usable[auto_class] = reference
        elif name.partition(".")[0] + ".py" in code:
            usable[auto_class] = name
    return usable
