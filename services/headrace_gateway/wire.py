"""Replies that take a while: they notice a client that hangs up or reads slowly, and keep proxies from timing out."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.event_loop import LARGE
from headrace.messages import encode
from headrace.requests.errors import ApiError
from headrace_gateway.outbox import Outbox

T = TypeVar("T")
Remark = Callable[[], str | None]  # what a silent stream says, if there is more to say than that it is alive

_SERVER_SEND = "headrace.send"
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return _Json(content if isinstance(content, bytes) else encode(content), status, headers, "application/json")


class _Json(Response):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Wire(scope, receive, send).reply(self)


def with_server_send(app: ASGIApp) -> ASGIApp:
    """Keep the server's own `send` in the scope, so that a stream's chunks can bypass all middleware.

    It has to be the outermost wrapper.
    """

    async def outermost(scope: Scope, receive: Receive, send: Send) -> None:
        scope[_SERVER_SEND] = send
        await app(scope, receive, send)

    return outermost


class HungUp(Exception):
    pass


class Wire:
    """The connection to one client, whose request has been read."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._send_chunk: Send = scope.get(_SERVER_SEND, send)
        self._loop = asyncio.get_running_loop()
        self._written_at = self._loop.time()
        self._flushing = self._sent_id = False

    def outbox(self) -> Outbox:
        return Outbox(self._scope["app"].state.gateway.unread)

    async def reply(self, response: Response) -> None:
        """Send a whole response. A long body is taken out of it, and out of memory, before anything is awaited."""
        if len(response.body) <= LARGE:
            return await Response.__call__(response, self._scope, self._receive, self._send)
        with self.outbox() as outbox:
            try:
                outbox.add(bytes(response.body))
            except ApiError as error:
                if id := response.headers.get("x-request-id"):  # by which the client can still fetch its answer
                    error.headers["X-Request-Id"] = id
                raise
            response.body = b""
            await self.reply_from(outbox, response)

    async def reply_from(self, outbox: Outbox, response: Response) -> None:
        """Send the outbox as the body of this response."""
        response.headers["Content-Length"] = str(outbox.size)
        await self._send(
            {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
        )
        await self.flush(outbox)
        await self._send({"type": "http.response.body", "body": b""})

    async def flush(self, outbox: Outbox) -> None:
        """Send the outbox as fast as the client reads, and empty it."""
        self._flushing = True
        try:
            for number, piece in enumerate(outbox.pieces()):
                if number:
                    await asyncio.sleep(0)  # a quick reader must not hold up other clients
                await self.write(piece)
        finally:
            self._flushing = False
            outbox.clear()

    async def wait(
        self, work: Coroutine[Any, Any, T], keep_alive_seconds: float | None = None, remark: Remark = lambda: None
    ) -> T:
        """The result of `work`. If the client leaves first, cancels it and raises HungUp."""
        task, hang_up = asyncio.create_task(work), asyncio.create_task(self._hang_up())
        try:
            while True:
                pause = keep_alive_seconds and self._written_at + keep_alive_seconds - self._loop.time()
                if keep_alive_seconds and pause is not None and pause <= 0.001:
                    self._written_at = self._loop.time()
                    if not self._flushing:  # or it could land inside an event
                        await self._comment(remark() or "keep-alive")
                    continue
                await asyncio.wait((task, hang_up), timeout=pause, return_when=asyncio.FIRST_COMPLETED)
                if task.done():
                    return task.result()
                if hang_up.done():
                    raise HungUp
        finally:
            task.cancel()
            hang_up.cancel()

    async def stream(
        self,
        pump: Callable[[], Coroutine[Any, Any, T]],
        headers: Mapping[str, str],
        keep_alive_seconds: float,
        remark: Remark,
    ) -> T:
        """Server-sent events. `pump` writes whole ones, and is held back while the client does not read."""
        head = [(name.lower().encode(), value.encode()) for name, value in {**_STREAM_HEADERS, **headers}.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": head})
        outcome = await self.wait(pump(), keep_alive_seconds, remark)
        await self._send({"type": "http.response.body", "body": b""})
        return outcome

    def write(self, data: bytes) -> Awaitable[None]:
        self._written_at, self._sent_id = self._loop.time(), self._sent_id or data.startswith(b"id:")
        return self._send_chunk({"type": "http.response.body", "body": data, "more_body": True})

    def _comment(self, text: str) -> Awaitable[None]:
        # Once they have seen an id, OpenAI's clients take a lone blank line for an event, and fail to decode it.
        return self.write(b": %b\n%b" % (" ".join(text.split()).encode(), b"" if self._sent_id else b"\n"))

    async def _hang_up(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass


class Exchange(Response):
    """A response that `conduct` gives in its own time. Until it begins, an error is answered as any other is."""

    def __init__(self, conduct: Callable[[Wire], Awaitable[None]]) -> None:
        super().__init__()
        self._conduct = conduct

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(HungUp):
            await self._conduct(Wire(scope, receive, send))
