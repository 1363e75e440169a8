"""Carries a task's inputs and results through JSON, so that a first run sees the very values that a replay will."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, get_type_hints

if TYPE_CHECKING:
    from pydantic import TypeAdapter, ValidationError

MAX_VALUE_BYTES = 8 << 20  # of one call's arguments or result, as JSON


@lru_cache(maxsize=256)
def adapter_of(kind: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter  # a plain install can import a module of tasks without it

    return TypeAdapter(kind)


def annotation_of(function: Callable[..., object], name: str) -> Any:
    """The type of a function's parameter, or of its "return". Any JSON if it has none."""
    has_hints = hasattr(function, "__annotations__")  # a `partial` has none
    return get_type_hints(function, include_extras=True).get(name, Any) if has_hints else Any


def reply_schema(kind: Any) -> dict[str, Any]:
    """A type's JSON Schema for a model to follow. It forbids the unknown keys that the type would only drop."""
    schema = adapter_of(kind).json_schema()
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


def to_json(value: object, kind: Any = Any) -> str:
    """Check a value against a type, and write it. Raises ValueError if it does not fit, or is not JSON."""
    adapter = adapter_of(kind)
    data = adapter.dump_json(adapter.validate_python(value), by_alias=True)
    if len(data) > MAX_VALUE_BYTES:
        raise ValueError(f"it has {len(data):,} bytes as JSON, and the limit is {MAX_VALUE_BYTES:,}")
    return data.decode()


def from_json(text: str, kind: Any = Any) -> Any:
    return adapter_of(kind).validate_json(text)


def reason_of(error: "ValueError | ValidationError") -> str:
    """Say in one line why a value does not fit its type."""
    if not hasattr(error, "errors"):
        return str(error)
    first = error.errors()[0]
    place = "".join(f"[{it}]" if isinstance(it, int) else f".{it}" for it in first["loc"])
    return f"at ${place}, {first['msg']}"
