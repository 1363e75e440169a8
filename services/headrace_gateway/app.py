"""The gateway's ASGI application, and how an exception becomes a reply."""

import logging
from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.files import StoreError
from headrace.protocols.anthropic import reply as anthropic
from headrace.protocols.openai import reply as openai
from headrace.protocols.parsing import REQUEST_ID_RULE
from headrace.requests.errors import EXPECTED, RETRY_SOON, ApiError, as_api_error, invalid, shown
from headrace.settings.common import listed
from headrace_gateway.gateway import Gateway
from headrace_gateway.observed import observed
from headrace_gateway.openapi import document
from headrace_gateway.routes import (
    batches,
    completions,
    dashboard,
    files,
    messages,
    models,
    operations,
    requests,
    responses,
)
from headrace_gateway.wire import json_response, with_server_send

log = logging.getLogger(__name__)
ROUTERS = [
    module.router
    for module in (completions, responses, messages, requests, files, batches, models, operations, dashboard)
]
# In words, what the patterns of the routes' parameters allow.
_FORMS = {
    "tenant": "a tenant's name has 1 to 64 letters, digits and _.-",
    "after": "it must be the `next` of an earlier page",
    "idempotency-key": f"a key has {REQUEST_ID_RULE}",
}


def create_app(gateway: Gateway) -> ASGIApp:
    # FastAPI's documentation pages load scripts from another site.
    app = FastAPI(title="Headrace", version=version("headrace"), docs_url=None, redoc_url=None, redirect_slashes=False)
    app.state.gateway = gateway
    app.openapi = cache(partial(document, app))  # type: ignore[method-assign]
    for router in ROUTERS:
        app.include_router(router)
    for kind in (*EXPECTED, StoreError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_reply)

    served = _without_tracebacks(app)
    if origins := listed(gateway.settings.cors_origins):
        exposed = ["X-Request-Id", "Request-Id", "Retry-After"]
        served = CORSMiddleware(served, origins, ["GET", "POST", "DELETE"], ["*"], expose_headers=exposed)
    return with_server_send(observed(served))


async def _error_reply(request: Request, cause: Exception) -> Response:
    match cause:
        case HTTPException():
            message = f"{request.method} {shown(request.scope['path'])}: {cause.detail.lower()}; see /openapi.json"
            error = ApiError(cause.status_code, message, headers=cause.headers)
        case RequestValidationError():
            first = cause.errors()[0]
            param = str(first["loc"][-1])
            is_pattern = first["type"] == "string_pattern_mismatch"  # its message would quote the regex
            reason = _FORMS.get(param, "see /openapi.json for its form") if is_pattern else first["msg"]
            error = invalid(param, f"{param} is {shown(first.get('input'))}: {reason}")
        case StoreError():
            log.warning("%s", cause)
            error = ApiError(503, str(cause), code="file_store_failed", headers=RETRY_SOON)
        case ClientDisconnect():
            error = invalid(None, "the connection closed before the body was whole")
        case _:
            error = as_api_error(cause)
    protocol = anthropic if request.scope["path"].startswith(messages.router.prefix) else openai
    return json_response(protocol.error_body(error), error.status, error.headers)


def _without_tracebacks(app: ASGIApp) -> ASGIApp:
    """Wrap an app to log only the type of an exception. The server would log its text, which may quote a prompt."""

    async def quiet(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except Exception as error:
            log.error("%s %r failed with %s", scope.get("method"), scope["path"], type(error).__name__)
            log.debug("the cause of that failure", exc_info=True)

    return quiet
