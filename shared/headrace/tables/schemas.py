"""Finds the type of column that holds a JSON Schema's values, and converts a value to it."""

import math
from collections.abc import Iterator, Mapping
from datetime import UTC, date, datetime
from typing import Any, TypeAlias
from urllib.parse import unquote

from headrace.tables.cells import as_json, as_text

# A scalar's class, `[item]` for a list, `{name: type}` for a record, or `object` for any JSON.
ColumnType: TypeAlias = "type | list[ColumnType] | dict[str, ColumnType]"
Schema = Mapping[str, Any]

_CLASSES = {"integer": int, "number": float, "boolean": bool, "array": list, "object": dict, "null": type(None)}
_FORMATS: dict[str, type] = {"date": date, "date-time": datetime}


def properties(schema: Schema) -> dict[str, ColumnType]:
    """The type of each top-level property. A schema of something other than objects has none."""
    found = _type_of([schema], schema, ())
    return found if isinstance(found, dict) else {}


def _type_of(schemas: list[Any], root: Schema, within: tuple[int, ...]) -> ColumnType:
    """Find the one type that holds the values of all these schemas. `within` has the ids of those around them."""
    options = [it for schema in schemas for it in _alternatives(schema, root, set())]
    if any(id(it) in within for it in options):  # a schema that contains itself has no fixed type
        return object
    within, kinds = (
        (*within, *map(id, options)),
        {kind for it in schemas for kind in _kinds(it, root, ())} - {type(None)},
    )
    if kinds == {dict}:
        fields: dict[str, list[Any]] = {}
        for option in options:
            for name, schema in (option.get("properties") or {}).items():
                fields.setdefault(name, []).append(schema)
        return {name: _type_of(its, root, within) for name, its in fields.items()} or object
    if kinds == {list}:
        items = [item for it in options for item in (*(it.get("prefixItems") or ()), it.get("items")) if item]
        return object if (item := _type_of(items, root, within)) is object else [item]
    if len(kinds) == 1:
        return kinds.pop()
    return float if kinds == {int, float} else str if kinds and kinds <= {str, date, datetime} else object


def _alternatives(schema: Any, root: Schema, seen: set[int]) -> Iterator[Schema]:
    """Yield a schema and all those that it refers to or combines."""
    if not isinstance(schema, Mapping) or id(schema) in seen:
        return
    seen.add(id(schema))
    yield schema
    others = [it for keyword in ("anyOf", "oneOf", "allOf") for it in schema.get(keyword) or ()]
    for other in [*others, _target(schema.get("$ref") or "", root)]:
        yield from _alternatives(other, root, seen)


def _target(reference: str, root: Schema) -> Any:
    document, *steps = unquote(reference).split("/")
    found: Any = root if document == "#" else None
    for step in steps:
        children = {str(at): it for at, it in enumerate(found)} if isinstance(found, list) else found
        found = children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, Mapping) else None
    return found


def _kinds(schema: Any, root: Schema, within: tuple[int, ...]) -> set[type]:
    """The classes of the values that a schema allows, with `object` for any."""
    if not isinstance(schema, Mapping) or id(schema) in within:
        return {object}
    if schema.get("enum") or schema.get("const") is not None:
        return set(map(type, schema.get("enum") or [schema["const"]]))
    if names := schema.get("type") or ("object" if schema.get("properties") else None):
        classes = _CLASSES | {"string": _FORMATS.get(schema.get("format", ""), str)}
        return {classes[name] for name in ([names] if isinstance(names, str) else names)}
    within = (*within, id(schema))
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return {kind for option in options for kind in _kinds(option, root, within)}
    parts = (_kinds(it, root, within) for it in (_target(schema.get("$ref") or "", root), *(schema.get("allOf") or ())))
    return next((kinds for kinds in parts if object not in kinds), {object})


def converted(value: Any, kind: ColumnType) -> Any:
    """Give a JSON value its column's type. Raises ValueError or OverflowError if the column cannot hold it."""
    if value is None or kind is object:
        return value
    if isinstance(kind, dict) and isinstance(value, dict):
        return {name: converted(value.get(name), its) for name, its in kind.items()}
    if isinstance(kind, list) and isinstance(value, list):
        return [converted(each, kind[0]) for each in value]
    if kind is str and isinstance(value, str):
        return as_text(value)
    if kind is date and isinstance(value, str):
        return date.fromisoformat(value)
    if kind is datetime and isinstance(value, str):
        moment = datetime.fromisoformat(value.upper())
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    if kind is bool and isinstance(value, bool):
        return value
    if kind is float and isinstance(value, int | float) and math.isfinite(value):
        return float(value)
    if kind is int and isinstance(value, int | float) and abs(value) < 2**63 and value == int(value):
        return int(value)
    raise ValueError(f"its column cannot hold {as_json(value)[:100]}")


def columnar(value: Any, kind: ColumnType) -> Any:
    """Prepare a converted value for Arrow or Polars, where what has no fixed type is text, or JSON as text."""
    if value is None:
        return None
    if isinstance(kind, dict):
        return {name: columnar(value[name], its) for name, its in kind.items()}
    if isinstance(kind, list):
        return [columnar(each, kind[0]) for each in value]
    return as_text(value) if kind is object else value
