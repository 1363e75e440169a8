"""The gateway process: the server that runs the application."""

import asyncio
import gc
import ipaddress
import logging
import os
import resource
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn

from headrace.broker import Broker
from headrace.observability.logs import configure_logs
from headrace.observability.otlp import sending_traces
from headrace.service import CannotStart, run_until_signal, together
from headrace.settings.common import listed
from headrace.settings.gateway import GatewaySettings
from headrace_gateway.app import create_app
from headrace_gateway.gateway import Gateway
from headrace_gateway.metrics import counting_replies

log = logging.getLogger(__name__)

_BACKLOG = 65_535  # the system lowers it to its own limit
_CLIENTS = 10_000  # that a gateway should be able to hold
_IDLE_SECONDS = 75  # longer than clients and proxies keep a connection, so that it is never closed under a request


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.closing = asyncio.Event()

    async def main_loop(self) -> None:
        """Tick once a second, for the Date header. uvicorn's ten ticks are much of an idle gateway's work."""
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
    """Run the gateway and its HTTP server until cancelled."""
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):  # Linux then drops a client that has stopped reading
        listener.setsockopt(socket.IPPROTO_TCP, option, round(gateway.settings.stall_seconds * 1000))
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


def _raise_file_limit() -> None:
    """Allow more open files: each waiting client is one, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (10_240, 65_536, hard):  # macOS refuses the higher ones
        if wanted > soft:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    if 0 < (files := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) <= _CLIENTS:
        log.warning("the limit of %d open files also limits the waiting clients; raise it with ulimit -n", files)


def run(settings: GatewaySettings) -> None:
    async def main() -> None:
        gc.freeze()  # what was imported stays, so no collection need walk it while streams wait
        await serve(Gateway(settings, Broker(settings)), listener)

    configure_logs("gateway", settings)
    _raise_file_limit()
    sys.setswitchinterval(0.0005)  # how long the event loop waits for the GIL, many times a request, beside a thread
    with sending_traces("gateway", settings), listen(settings) as listener:
        run_until_signal(main())
