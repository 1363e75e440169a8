"""Logs and traces HTTP requests."""

import logging
from collections import Counter

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.broker.records import Submission
from headrace.messages import Trace
from headrace.observability import tracing
from headrace.observability.logs import about, now_about
from headrace.protocols.parsing import is_request_id

log = logging.getLogger(__name__)

_CHANGING = ("POST", "DELETE")  # the rest are mostly probes and polls, and are traced only as part of a caller's trace
_METHODS = (*_CHANGING, "GET", "HEAD", "OPTIONS", "PUT", "PATCH")
_LONGEST_STATE = 512  # W3C's limit on what has to be passed on; each job stores a copy


def observed(app: ASGIApp) -> ASGIApp:
    """Wrap an app so that each request has its own log context and span.

    Put it inside `with_server_send`, so that a stream's chunks bypass it.
    """

    async def observe(scope: Scope, receive: Receive, send: Send) -> None:
        with about(""):  # a request can inherit the context of the one before it on its connection
            await (_traced(app, scope, receive, send) if tracing.is_on() else app(scope, receive, send))

    return observe


def accepted(submission: Submission) -> None:
    """Log one line for an accepted request, however many prompts it has."""
    now_about(submission.request.id)
    if log.isEnabledFor(logging.INFO):
        tasks = Counter(outline.task for outline in submission.request.outlines)
        prompts = ", ".join(f"{count} {task}" for task, count in tasks.items())
        log.info("accepted for %s: %s", submission.request.tenant, prompts)


async def _traced(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    method, caller = scope["method"] if scope["method"] in _METHODS else "_OTHER", _caller(Headers(scope=scope))
    span = tracing.server_span(method, caller) if caller or method in _CHANGING else tracing.Span()

    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            span.note({"http.response.status_code": message["status"]})
            if message["status"] >= 500:
                span.fail(str(message["status"]))
            if id := Headers(raw=message.get("headers", [])).get("x-request-id"):
                span.note({tracing.REQUEST_ID: id})
        await send(message)

    with span:
        try:
            await app(scope, receive, sending if span.recording else send)
        finally:
            span.note({"http.request.method": method, "url.scheme": scope["scheme"]})
            if route := getattr(scope.get("route"), "path", None):  # never the path, which is the client's text
                span.rename(f"{method} {route}")
                span.note({"http.route": route})
                if route.startswith("/v1/requests/") and is_request_id(id := scope["path_params"].get("id", "")):
                    span.note({tracing.REQUEST_ID: id})


def _caller(headers: Headers) -> Trace | None:
    """Read the caller's trace headers. The SDK validates them, and begins a new trace if they are invalid."""
    parents, state = headers.getlist("traceparent"), ",".join(headers.getlist("tracestate"))
    return Trace(parents[0], state if len(state) <= _LONGEST_STATE else "") if len(parents) == 1 else None
