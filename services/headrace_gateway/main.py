"""The gateway process: its ASGI application, how an exception becomes a reply, and the server that runs it."""

import asyncio
import gc
import ipaddress
import logging
import os
import resource
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.broker import Broker
from headrace.files import StoreError
from headrace.observability.logs import configure_logs
from headrace.observability.otlp import sending_traces
from headrace.protocols.openai.reply import error_body
from headrace.requests.errors import EXPECTED, RETRY_SOON, ApiError, as_api_error, invalid, shown
from headrace.service import CannotStart, run_until_signal, together
from headrace.settings.common import listed
from headrace.settings.gateway import GatewaySettings
from headrace_gateway.gateway import Gateway
from headrace_gateway.metrics import counting_replies
from headrace_gateway.observed import observed
from headrace_gateway.openapi import document
from headrace_gateway.routes import batches, completions, dashboard, files, models, operations, requests
from headrace_gateway.wire import json_response, with_server_send

log = logging.getLogger(__name__)

_BACKLOG = 4096
_IDLE_SECONDS = 75  # longer than clients and proxies keep a connection, so that it is never closed under a request

ROUTERS = [module.router for module in (completions, requests, files, batches, models, operations, dashboard)]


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
        exposed = ["X-Request-Id", "Retry-After"]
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
            error = invalid(param, f"{param} is {shown(first.get('input'))}: {first['msg']}")
        case StoreError():
            log.warning("%s", cause)
            error = ApiError(503, str(cause), code="file_store_failed", headers=RETRY_SOON)
        case ClientDisconnect():
            error = invalid(None, "the connection closed before the body was whole")
        case _:
            error = as_api_error(cause)
    return json_response(error_body(error), error.status, error.headers)


def _without_tracebacks(app: ASGIApp) -> ASGIApp:
    """Wrap an app to log only the type of an exception. The server would log its text, which may quote a prompt."""

    async def quiet(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except Exception as error:
            log.error("%s %r failed with %s", scope.get("method"), scope["path"], type(error).__name__)
            log.debug("the cause of that failure", exc_info=True)

    return quiet


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.closing = asyncio.Event()

    async def main_loop(self) -> None:
        """Only the Date header needs a tick, and uvicorn's ten a second are much of an idle gateway's work."""
        while not self.closing.is_set():
            await self.on_tick(0)
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self.closing.wait()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # a signal cancels `serve`, as in every service


def listen(settings: GatewaySettings) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        guarded = listed(settings.api_keys) or listed(settings.operator_keys) or settings.allow_anonymous
        if not guarded and not ipaddress.ip_address(address[0]).is_loopback:
            raise CannotStart(
                f"--host {settings.host} is beyond loopback, where anyone could use the gateway; "
                "set --api-keys, or --allow-anonymous if something else keeps strangers out"
            )
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        place = f"{settings.host} port {settings.port}"
        raise CannotStart(f"cannot listen on {place}: {reason}; choose another with --host or --port") from error


async def serve(gateway: Gateway, listener: socket.socket) -> None:
    """Until cancelled."""
    config = uvicorn.Config(
        counting_replies(create_app(gateway), gateway.heartbeat.counts),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE_SECONDS,
    )
    server = _Server(config)
    running = asyncio.create_task(together(gateway.run(), server.serve([listener])))
    log.info("listening on %s port %d", *listener.getsockname()[:2])
    try:
        await asyncio.shield(running)
    except asyncio.CancelledError:
        server.closing.set()
        await _drained(server, gateway.settings.drain_seconds)
        gateway.relay.stop()
        await _drained(server, 1)
        raise
    finally:
        running.cancel()
        await asyncio.wait([running])
        await gateway.heartbeat.leave()  # which aborts the unnamed requests that are left


async def _drained(server: uvicorn.Server, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while server.server_state.tasks or any(each.is_serving() for each in getattr(server, "servers", ())):
                await asyncio.sleep(0.02)


def run(settings: GatewaySettings) -> None:
    async def main() -> None:
        gc.freeze()  # what was imported stays, so no collection need walk it while streams wait
        await serve(Gateway(settings, Broker(settings)), listener)

    configure_logs("gateway", settings)
    with suppress(OSError, ValueError):  # each waiting client is an open file, and the usual limit is 1,024
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65_536) if hard < 0 else hard, hard))
    with sending_traces("gateway", settings), listen(settings) as listener:
        run_until_signal(main())
