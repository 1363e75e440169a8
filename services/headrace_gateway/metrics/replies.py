"""Counts the gateway's replies."""

from collections.abc import Awaitable
from functools import cache

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.observability.metrics.catalog import HTTP_REPLIES
from headrace.observability.metrics.counts import Counts


def counting_replies(app: ASGIApp, counts: Counts) -> ASGIApp:
    """By the route's template, since a path is the client's own text."""

    async def counting(scope: Scope, receive: Receive, send: Send) -> None:
        def forward(message: Message) -> Awaitable[None]:  # not a coroutine, which every chunk would pay for
            if message["type"] == "http.response.start":
                counts.new[_series(getattr(scope.get("route"), "path", "other"), message["status"])] += 1
            return send(message)

        await app(scope, receive, forward)

    return counting


@cache
def _series(route: str, code: int) -> str:
    return HTTP_REPLIES.series(route, str(code))
