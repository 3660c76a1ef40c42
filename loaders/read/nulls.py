"""Arrow gives every object the keys of all the others in its column, and fills them with nulls. Some were meant."""

from typing import Any

from loaders.read.report import Report

LOST_NULLS = "calls or results lost a null, which Arrow cannot tell from a missing key: store them as JSON text"


class Settled(dict[str, Any]):
    """An object that has no filler left in it."""

    all_keys: tuple[str, ...] = ()  # with those whose null was taken out, if any was


def without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(without_nulls, value))
    if not isinstance(value, dict) or isinstance(value, Settled):
        return value
    kept = {key: without_nulls(item) for key, item in value.items() if item is not None}
    if len(kept) == len(value):
        return kept
    settled = Settled(kept)
    settled.all_keys = tuple(value)
    return settled


def has_filler_nulls(tools: Any) -> bool:
    """No schema describes a parameter as null."""
    if isinstance(tools, dict):
        properties = tools.get("properties")
        return (isinstance(properties, dict) and None in properties.values()) or has_filler_nulls([*tools.values()])
    return isinstance(tools, list) and any(map(has_filler_nulls, tools))


def with_meant_nulls(value: Any, schema: Any, report: Report) -> Any:
    """Puts back the nulls that a JSON schema requires. One that it neither requires nor rules out is counted."""
    doubtful = []

    def restored(value: Any, schema: Any) -> Any:
        if isinstance(value, list):
            return [restored(item, _part(schema, "items", dict)) for item in value]
        if not isinstance(value, dict):
            return value
        properties = _part(schema, "properties", dict)
        kept = {}
        for key in getattr(value, "all_keys", ()) or value:
            if key in value or key in _part(schema, "required", list):
                kept[key] = restored(value.get(key), properties.get(key))
            elif not properties or (key in properties and _may_be_null(properties[key])):
                doubtful.append(key)
        return kept

    value = restored(value, schema)
    if doubtful:
        report.count(LOST_NULLS)
    return value


def _part(schema: Any, key: str, kind: type) -> Any:
    return schema[key] if isinstance(schema, dict) and isinstance(schema.get(key), kind) else kind()


def _may_be_null(schema: Any) -> bool:
    return not _part(schema, "type", str) or "null" in str(schema)  # as a type, or as OpenAPI's `nullable`
