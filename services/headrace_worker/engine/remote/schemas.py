"""Loosens a job's schemas to what a server takes. The finished reply is still checked against the client's own."""

import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from headrace.messages import Sampling
from headrace.requests.constraints.gbnf import MAX_RULES, gbnf_of_regex
from headrace.schemas.dialects import Json, with_subschemas

Loosen = Callable[[Json], Json]  # of one schema's own keywords

_STRUCTURE = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "anyOf",
    "enum",
    "const",
    "$ref",
    "$defs",
}
_LONGEST_PATTERN = 2000  # that is translated, which takes the event loop's time
_IN_A_STRING = r"[^\x22\x5c\x01-\x1f]"  # llama.cpp holds JSON's own text to a pattern, and so would allow a bare quote


def has_schemas(sampling: Sampling) -> bool:
    return sampling.json_schema is not None or "tools" in (sampling.conversation or ())


def loosened(sampling: Sampling, loosen: Loosen) -> Sampling:
    """Apply `loosen` throughout the format's schema and those of the tools."""

    def throughout(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        schema = with_subschemas(loosen(schema), throughout)
        if "$defs" in schema:
            schema["$defs"] = {name: throughout(it) for name, it in schema["$defs"].items()}
        return schema

    def tool(function: Json) -> Json:
        own = {"parameters": throughout(function["parameters"])} if "parameters" in function else {}
        return {"type": "function", "function": function | own}

    conversation = sampling.conversation
    if conversation and "tools" in conversation:
        conversation = conversation | {"tools": [tool(it["function"]) for it in conversation["tools"]]}
    return replace(sampling, json_schema=throughout(sampling.json_schema), conversation=conversation)


def structure_only(schema: Json) -> Json:
    """Keep the keywords that every server takes, and the descriptions."""
    kept = {keyword: it for keyword, it in _plain(schema).items() if keyword in _STRUCTURE or keyword == "description"}
    return kept | {"items": {}} if "prefixItems" in schema else kept


def for_llama_cpp(schema: Json) -> Json:
    """Drop what llama.cpp refuses or misreads. Where it cannot parse its own grammar, it enforces nothing at all."""
    schema = _plain(schema)
    for count in ("minLength", "maxLength", "minItems", "maxItems"):
        if schema.get(count, 0) > MAX_RULES // 8:  # it multiplies a count by the rules of what is repeated
            del schema[count]
    if "prefixItems" in schema:
        schema.pop("items", None)
    if schema.get("type") not in (None, "object"):
        schema.pop("allOf", None)
    if "pattern" in schema and (pattern := _llama_cpp_pattern(schema.pop("pattern"))):
        schema["pattern"] = pattern
    return schema


def _plain(schema: Json) -> Json:
    """Rewrite a schema's own `patternProperties` and `oneOf`, and the booleans that stand for schemas."""
    schema = {"anyOf" if keyword == "oneOf" else keyword: it for keyword, it in schema.items()}
    if by_pattern := schema.pop("patternProperties", None):
        schema["additionalProperties"] = next(iter(by_pattern.values())) if len(by_pattern) == 1 else True
    if "properties" in schema:
        schema["properties"] = {name: it for name, it in schema["properties"].items() if it is not False}
    if "anyOf" in schema:
        schema["anyOf"] = [it for it in schema["anyOf"] if it is not False] or [{}]
    if schema.get("items") is False and "prefixItems" not in schema:
        schema["maxItems"] = 0
    closed = {"additionalProperties": False} if schema.get("additionalProperties") is False else {}
    return with_subschemas(schema, lambda it: {} if isinstance(it, bool) else it) | closed


def _llama_cpp_pattern(pattern: str) -> str | None:
    """Respell a pattern in the few constructs that llama.cpp reads, which are those of its grammars."""
    anchored = ".*" * (not pattern.startswith("^")) + pattern + ".*" * (not pattern.endswith("$"))
    try:
        gbnf = gbnf_of_regex(anchored) if len(pattern) <= _LONGEST_PATTERN else None
    except ValueError:
        return None
    return gbnf and "^(" + re.sub(r'^root ::=|[" ]', "", gbnf).replace(r"[^\n]", _IN_A_STRING) + ")$"
