"""Checks a text against a whole schema, including the keywords that no grammar enforces."""

import json
from functools import lru_cache
from typing import Any

import jsonschema_rs
import msgspec

from headrace.schemas.dialects import InvalidSchema, Json, normalized, with_subschemas
from headrace.schemas.sandbox import SECONDS, LimitExceeded, sandboxed

_PATTERNS = jsonschema_rs.FancyRegexOptions(syntax="engine")  # as `respelled` writes them
_TYPES = "null, boolean, integer, number, string, array and object"


def mismatch(schema: Json, text: str) -> str | None:
    """Say why a text is not JSON that fits a schema of any draft, or return None if it is.

    This blocks, for a few seconds at most. A text that cannot be checked within the sandbox's limits is a mismatch.
    """
    try:
        return str(sandboxed(_mismatch, json.dumps(schema), text)) or None
    except LimitExceeded:
        return f"it could not be checked within the limits of {SECONDS} seconds and of memory"


def validator_of(schema: Json) -> jsonschema_rs.Draft202012Validator:
    """Compile a normalized schema, or raise InvalidSchema. This belongs in the sandbox."""
    asserted = _asserted(schema) | {"$defs": {name: _asserted(it) for name, it in schema.get("$defs", {}).items()}}
    try:
        return jsonschema_rs.Draft202012Validator(
            asserted, validate_formats=True, pattern_options=_PATTERNS, offline=True
        )
    except jsonschema_rs.ValidationError as error:
        path = [str(it) for it in error.instance_path]
        if path[-1:] == ["type"] and error.kind.name == "anyOf":
            reason = f"{error.instance!r:.80} is none of {_TYPES}"
        else:
            reason = "it is not a valid regular expression" if error.kind.name == "format" else error.message[:200]
        raise InvalidSchema(f"at /{'/'.join(path):.200}, {reason}") from None
    except ValueError as error:
        raise InvalidSchema(str(error)[:200]) from None


def _asserted(schema: Any) -> Any:
    """Drop a format that stands beside a pattern. zod defines each by its pattern, and not always as the RFCs do."""
    if not isinstance(schema, dict):
        return schema
    kept = {keyword: it for keyword, it in schema.items() if keyword != "format" or "pattern" not in schema}
    return with_subschemas(kept, _asserted)


@lru_cache(maxsize=32)
def _validator(schema: str) -> jsonschema_rs.Draft202012Validator:
    return validator_of(normalized(json.loads(schema)))


def _mismatch(schema: str, text: str) -> str:
    try:
        validator = _validator(schema)
    except InvalidSchema as error:
        return f"the schema is not valid: {error}"
    try:
        validator.validate(msgspec.json.decode(text))
    except jsonschema_rs.ValidationError as error:
        place = "".join(f"[{it}]" if isinstance(it, int) else f".{it}" for it in error.instance_path)
        if error.kind.name in ("pattern", "propertyNames") or len(error.message) > 200:
            return f"at ${place:.200}, {json.dumps(error.instance):.80} does not meet the schema's {error.kind.name}"
        return f"at ${place:.200}, {error.message}"
    except (msgspec.DecodeError, ValueError) as error:
        return f"it cannot be read as JSON ({error})"
    return ""
