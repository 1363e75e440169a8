"""What becomes of a request's schemas: the nearest that a grammar can enforce, and the check of the finished reply."""

import json
from collections.abc import Sequence
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from headrace.messages import Check
from headrace.requests.errors import invalid
from headrace.requests.request import ChatRequest, Json, OutputFormat, TextRequest, Tool
from headrace.schemas.nearest import Nearest, nearest_of_each
from headrace.schemas.sandbox import LimitExceeded, sandboxed

MAX_GRAMMAR_CHARACTERS = 256 << 10
TOO_LARGE = "it is too large or too deeply nested to compile"


def enforced_schema(format: OutputFormat) -> Json:
    """The nearest schema to a format's that can be enforced. This blocks, unless it has been asked lately."""
    assert format.schema is not None
    [found] = _nearest_of_each([format.schema], format.param)
    return _accepted(found, format.strict, format.param, f"the schema of {format.param}")


def enforced_tools(tools: Sequence[Tool], param: str) -> list[Tool]:
    """The same tools, with the nearest parameters that can be enforced. This blocks too."""
    nearest = _nearest_of_each([_parameters(tool, param) for tool in tools], param)
    schemas = [
        _accepted(found, tool.strict, param, f"the schema of the tool {tool.name}")
        for tool, found in zip(tools, nearest, strict=True)
    ]
    return [replace(it, parameters=it.parameters and schema) for it, schema in zip(tools, schemas, strict=True)]


def check_of(request: TextRequest) -> Check | None:
    """What a worker checks a finished reply against, once `request.shape` says how the reply is read."""
    shape, schema = request.shape, request.format.schema if request.format else None
    tools = request.tools if isinstance(request, ChatRequest) and shape.calls != "never" else []
    if schema is None and not tools:
        return None
    schemas = {tool.name: tool.schema for tool in tools}
    reader = {"thinking": shape.thinking, "calls": shape.calls, "forms": msgspec.to_builtins(shape.forms)}
    return Check(schema, schemas, reader)


def _parameters(tool: Tool, param: str) -> Json:
    stated = (tool.parameters or {}).get("type") or "object"
    if "object" not in (stated if isinstance(stated, list) else [stated]):
        raise invalid(param, f"the parameters of the tool {tool.name} must be a schema of type object")
    return tool.schema


def _accepted(found: Nearest | str, strict: bool | None, param: str, what: str) -> Json:
    if isinstance(found, str):
        raise invalid(param, f"{what} is not valid: {found}")
    if strict and found.unenforced:
        remedy = 'without "strict": true it is followed as nearly as it can be, and the finished reply is checked'
        raise invalid(param, f"{what} cannot be enforced exactly, for its {', '.join(found.unenforced)}; {remedy}")
    return found.schema


def _nearest_of_each(schemas: list[Json], param: str) -> list[Nearest | str]:
    if len(text := json.dumps(schemas)) > MAX_GRAMMAR_CHARACTERS:
        raise invalid(param, f"{param} has {len(text)} characters of schemas; at most {MAX_GRAMMAR_CHARACTERS}")
    if (found := _searched(text)) is None:
        raise invalid(param, f"{param} cannot be enforced: {TOO_LARGE}")
    return found


@lru_cache(maxsize=64)
def _searched(schemas: str) -> list[Nearest | str] | None:
    """Find the nearest enforceable schema to each, or None if the sandbox gave up.

    All of a request's tools share one call, and so one limit of time.
    """
    try:
        return [it if isinstance(it, str) else Nearest(*it) for it in sandboxed(nearest_of_each, json.loads(schemas))]
    except LimitExceeded:
        return None
