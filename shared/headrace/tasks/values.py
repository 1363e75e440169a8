"""Carries a task's inputs and results through JSON, so that a first run sees the very values that a replay will."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, get_args, get_origin, get_type_hints

if TYPE_CHECKING:
    from pydantic import TypeAdapter, ValidationError

MAX_VALUE_BYTES = 8 << 20  # of one call's arguments or result, as JSON


@lru_cache(maxsize=256)
def adapter_of(kind: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter  # a plain install can import a module of tasks without it

    return TypeAdapter(kind)


def annotation_of(function: Callable[..., object], name: str) -> Any:
    """The type of a function's parameter, or of its "return" once awaited. Any JSON if it has none."""
    function = inspect.unwrap(inner_of(function))
    function = function if inspect.isroutine(function) else type(function).__call__
    # The other annotations stay unread, since they may name what is imported only for a type checker.
    only = SimpleNamespace(__annotations__={name: getattr(function, "__annotations__", {}).get(name, Any)})
    kind = get_type_hints(only, getattr(function, "__globals__", {}), include_extras=True)[name]
    return (get_args(kind) or [Any])[-1] if get_origin(kind) in (Awaitable, Coroutine) else kind


def inner_of(function: Callable[..., object]) -> Callable[..., object]:
    """The function behind a `partial`."""
    return inner_of(function.func) if isinstance(function, partial) else function


def reply_schema(kind: Any) -> dict[str, Any]:
    """A type's JSON Schema for a model to follow. It forbids the unknown keys that the type would only drop."""
    schema = adapter_of(kind).json_schema()
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


def to_json(value: object, kind: Any = Any) -> str:
    """Check a value against a type, and write it. Raises ValueError if it does not fit, or is not JSON."""
    return checked_to_json(adapter_of(kind).validate_python(value), kind)


def checked_to_json(value: object, kind: Any) -> str:
    return _bounded(adapter_of(kind).dump_json(value, by_alias=True))


def to_stored(value: object, kind: Any) -> str:
    """Like `to_json`, for `from_stored` to read. Fields go by name, as their aliases can differ each way."""
    adapter = adapter_of(kind)
    text = _bounded(adapter.dump_json(adapter.validate_python(value), by_alias=False, round_trip=True))
    from_stored(text, kind)  # what cannot be read back, such as a NaN, must not reach the journal
    return text


def from_stored(text: str, kind: Any) -> Any:
    return adapter_of(kind).validate_json(text, by_alias=False, by_name=True)


def _bounded(data: bytes) -> str:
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
