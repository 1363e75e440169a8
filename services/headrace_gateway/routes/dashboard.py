"""The dashboard's files. They are public and hold no data: the page asks the API for that, with its user's key."""

import hashlib
from functools import cache
from importlib.resources import files
from pathlib import PurePath
from typing import TypedDict

from fastapi import APIRouter, HTTPException, Request, Response

from headrace_gateway.openapi import described
from headrace_gateway.routes.context import gateway_of
from headrace_gateway.wire import json_response

router = APIRouter(tags=["operations"])

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    *("default-src 'none'", "script-src 'self'", "style-src 'self'", "img-src 'self'", "connect-src 'self'"),
    *("base-uri 'none'", "form-action 'none'", "frame-ancestors 'none'"),
    *("require-trusted-types-for 'script'", "trusted-types 'none'"),  # no string can become markup
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


class Rights(TypedDict):
    tenant: str
    operator: bool
    tenants: list[str]
    keys: bool
    streaming: bool
    abort: bool


@router.get("/v1/caller", **described(Rights))
async def caller(request: Request) -> Response:
    """Whose key this is, the tenants that it can list, and what this gateway offers."""
    gateway = gateway_of(request)
    access, settings = gateway.access, gateway.settings
    found = access.caller(request.headers)
    rights: Rights = {
        "tenant": found.tenant,
        "operator": found.operator,
        "tenants": access.tenants if found.operator else [found.tenant],
        "keys": access.has_keys,
        "streaming": settings.streaming,
        "abort": settings.abort,
    }
    return json_response(rights)


@router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
async def page(request: Request) -> Response:
    return await part(request, "index.html")


@router.get("/dashboard/{name}", include_in_schema=False)
async def part(request: Request, name: str) -> Response:
    if name not in _parts():
        raise HTTPException(404)
    content, tag = _parts()[name]
    headers = _HEADERS | {"ETag": tag}
    if tag in request.headers.get("if-none-match", ""):
        return Response(None, 304, headers)
    return Response(content, 200, headers, _TYPES[PurePath(name).suffix])


@cache
def _parts() -> dict[str, tuple[bytes, str]]:
    """Read all the files, with ETags, at once. So an upgrade cannot mix two releases, and no URL becomes a path."""
    folder = files("headrace_gateway") / "dashboard"
    contents = {it.name: it.read_bytes() for it in folder.iterdir() if PurePath(it.name).suffix in _TYPES}
    return {name: (content, f'"{hashlib.sha256(content).hexdigest()[:16]}"') for name, content in contents.items()}
