"""Reads the values in a row: as text, or as the lists and objects that a table has stored as text."""

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from json import loads
from typing import Any

from runtime.console import UserError

MAX_DEPTH = 100
_MAX_REPR_CHARS = 2**22  # Python's parser takes some hundred times that in memory
_MISSING = object()
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


class BadRow(Exception):
    """A record that is wrong. It stops the run, unless `skip_bad_rows` is set."""


class EmptyRow(Exception):
    """A record with nothing to learn from. It is skipped and counted."""


class Columns(dict[str, Any]):
    """A row by lower-case names, with what its reader knows about it."""

    wrapper = ""  # the key that they were lifted out of
    label_ways: Mapping[str, Sequence[str]] = {}  # by column, how the file's labels name an option


def nests_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if isinstance(item, (dict, list))]
        if not level:
            return False
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return True


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, (str, list, dict)) and not value)


def is_false(value: Any) -> bool:
    """As JSON, Python or a spreadsheet spells it."""
    return str(value).strip().lower() in ("false", "0", "0.0")


def cell_text(value: Any, name: str) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        value = "".join(part["text"] for part in value)
    if not isinstance(value, (str, int, float)):
        raise BadRow(f"{name!r} holds {'null' if value is None else f'a {type(value).__name__}'} and not text")
    text = str(value)
    return text if text.isascii() else text.encode(errors="replace").decode()  # JSON can spell half a surrogate pair


def column(columns: Mapping[str, Any], name: str) -> Any:
    """A name with dots leads into a nested value, even one that is stored as text."""
    if (value := find_column(columns, name, _MISSING)) is _MISSING:
        raise BadRow(f"no column {name!r}, only {[*columns, *nested_names(columns)]}")
    return value


def find_column(columns: Mapping[str, Any], name: str, default: Any = None) -> Any:
    name = name.strip().lower()
    if name in columns or "." not in name:
        return columns.get(name, default)
    if isinstance(columns, Columns) and columns.wrapper and name.startswith(f"{columns.wrapper}."):
        return find_column(dict(columns), name.removeprefix(f"{columns.wrapper}."), default)
    top = top_column(columns, name)
    value = columns.get(top, _MISSING)
    for key in name.removeprefix(f"{top}.").split("."):
        value = _inside(decoded(value), key)
    return default if value is _MISSING else value


def top_column(columns: Mapping[str, Any], name: str) -> str:
    """The column that holds what a dotted name leads to."""
    if name in columns or "." not in name:
        return name
    if isinstance(columns, Columns) and columns.wrapper:
        name = name.removeprefix(f"{columns.wrapper}.")
    return next((top for top in columns if name.startswith(f"{top}.")), name)


def _inside(value: Any, key: str) -> Any:
    """Of a list, a number takes one item, and any other key that of each item."""
    if isinstance(value, dict):
        return next((item for name, item in value.items() if str(name).strip().lower() == key), _MISSING)
    if isinstance(value, list) and re.fullmatch("[0-9]{1,9}", key):
        return value[int(key)] if int(key) < len(value) else _MISSING
    if isinstance(value, list):
        items = [_inside(item, key) for item in value]
        return _MISSING if _MISSING in items else items
    return None if value is None else _MISSING


def nested_names(columns: Mapping[str, Any]) -> list[str]:
    """The dotted names of what is in the columns' objects, for a message."""
    names = []
    for name, cell in columns.items():
        if isinstance(value := decoded(cell), dict):
            for key, item in list(value.items())[:12]:
                names += nested_names({f"{name}.{key}": item}) or [f"{name}.{key}"]
    return names[:24]


def decoded(value: Any) -> Any:
    """The list or object that a text spells as JSON, or as Python prints it. Any other value is left as it is."""
    if not isinstance(value, str) or not re.match(r"\s*[\[{]", value):
        return value
    for parse in (_from_json, _from_repr):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if isinstance(nested := parse(value), (list, dict)) and not nests_too_deep(nested):
                return nested
    return value


def _from_json(text: str) -> Any:
    return loads(text, strict=False)


def _from_repr(text: str) -> Any:
    """Evaluates nothing. pandas prints a column from Arrow as numpy does, with line breaks for commas."""

    def plain(node: ast.expr | None) -> Any:
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "array" and node.args:
            return plain(node.args[0])
        if isinstance(node, ast.List | ast.Tuple):
            return list(map(plain, node.elts))
        if isinstance(node, ast.Dict):
            return {str(plain(key)): plain(item) for key, item in zip(node.keys, node.values, strict=True)}
        if node is None or not isinstance(value := ast.literal_eval(node), str | int | float | None):
            raise ValueError
        return value

    if len(text) > _MAX_REPR_CHARS:
        raise ValueError
    if re.fullmatch(rf"\[(?:{_QUOTED})(?:\s+(?:{_QUOTED}))+\]", text.strip()):  # Python would join these texts.
        return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
    with_commas = re.sub(r"(?<=[})])\n +(?=\{|array\()", ", ", text.strip())
    return plain(ast.parse(with_commas, mode="eval").body)


_FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")


def template_columns(template: str) -> list[str]:
    return [name.strip().lower() for name in _FIELD.findall(template) if name]


def fill_template(template: str, columns: Mapping[str, Any]) -> str:
    """Replaces each {column}, and nothing else: no attribute, index or format is evaluated."""
    cells = []

    def fill(match: re.Match[str]) -> str:
        if match[1] is None:  # {{ or }} stands for one brace
            return match[0][0]
        if (value := column(columns, match[1])) is None:
            raise BadRow(f"{match[1]!r} holds null and not text; the columns are {list(columns)}")
        cells.append(cell_text(value, match[1]))
        return cells[-1]

    text = _FIELD.sub(fill, template)
    if not cells:
        raise UserError(f"the template {template!r} names no column: write one as {{text}}.")
    if not "".join(cells).strip():
        raise EmptyRow("empty text")
    return text
