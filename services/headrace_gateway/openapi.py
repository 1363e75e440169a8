"""Describes routes for /openapi.json. FastAPI cannot infer their bodies, because msgspec reads them."""

from typing import Any

import msgspec
from fastapi import FastAPI, Response
from fastapi.openapi.utils import get_openapi

from headrace.registry import text_tasks
from headrace_gateway.answer.formats import Error, Json

_REFERENCE = "#/components/schemas/{name}"
_components: dict[str, Json] = {}


def described(
    reply: Any = None, *bodies: Any, status: int = 200, streams: bool = False, public: bool = False
) -> dict[str, Any]:
    """The arguments for a route's decorator that describe its reply, its possible bodies and its need of a key."""
    content: Json = {"application/json": {"schema": _schema(reply)}} if reply else {}
    if streams:
        content["text/event-stream"] = {}
    error = {"description": "An error", "content": {"application/json": {"schema": _schema(Error)}}}
    extra: Json = {"security": [] if public else [{"key": []}, {}]}
    if bodies:
        schema = _schema(bodies[0]) if len(bodies) == 1 else {"anyOf": [_schema(body) for body in bodies]}
        extra["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
    return {
        "status_code": status,
        "response_class": Response,
        "response_model": None,
        "responses": {status: {"description": "Success", "content": content}, "4XX": error, "5XX": error},
        "openapi_extra": extra,
    }


def document(app: FastAPI) -> Json:
    found = get_openapi(title=app.title, version=app.version, routes=app.routes)
    components = found.setdefault("components", {})
    components.setdefault("schemas", {}).update(_components)
    for body in ("CompletionBody", "ChatBody"):  # only the registry knows the tasks' names
        _components[body]["properties"]["task"]["anyOf"][0] = {"enum": sorted(text_tasks())}
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return found


def _schema(kind: Any) -> Json:
    (schema,), components = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
    _components.update(components)
    return schema
