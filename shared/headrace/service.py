"""What every service does: join the deployment, keep a heartbeat, answer probes, and stop on a signal."""

import asyncio
import gc
import logging
import os
import secrets
import signal
import socket
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import suppress
from typing import Any

import uvloop
from msgspec.structs import replace

from headrace.broker import Broker, Refused, Unavailable
from headrace.broker.durability import weaknesses
from headrace.broker.records import HeartbeatReply
from headrace.broker.redis_client import backoff
from headrace.messages import Member
from headrace.observability.metrics.counts import Counts
from headrace.settings.common import BackgroundSettings

log = logging.getLogger(__name__)


class CannotStart(Exception):
    """The service cannot run as it is set up, so a restart would not help. The message says what to change."""


def new_id() -> str:
    return secrets.token_hex(12)


def default_name() -> str:
    return f"{socket.gethostname()}-{os.getpid()}"


def run_until_signal(main: Coroutine[Any, Any, None]) -> None:
    """Run `main` on uvloop. The first SIGTERM or SIGINT cancels it; later ones let it finish cleaning up."""

    async def guarded() -> None:
        task = asyncio.create_task(main)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        with suppress(asyncio.CancelledError):
            await task

    # Each step and each flush makes thousands of short-lived objects. By default they would outlive several
    # collections, and bring on full ones that walk every prompt.
    gc.set_threshold(50_000)
    uvloop.run(guarded())


async def together(*jobs: Coroutine[Any, Any, None]) -> None:
    """Run until all end or one fails, and raise that one's own exception."""
    try:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                group.create_task(job)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__


async def check_redis(broker: Broker) -> None:
    """Wait for Redis, and warn of each setting by which it could lose work."""
    for tries, pause in enumerate(backoff()):
        try:
            await broker.client.command(lambda redis: redis.ping())
            for weakness in await weaknesses(broker.client):
                log.warning("%s", weakness)
            return
        except Refused as error:
            raise CannotStart(str(error)) from error
        except Unavailable as error:
            if tries == 5:
                log.warning("waiting for Redis: %s; start it, or correct --redis-url", str(error).rstrip("."))
            await asyncio.sleep(pause)


class Heartbeat:
    """Renews a service's lease, through outages, and adds what the service has counted to the totals in Redis."""

    def __init__(self, broker: Broker, describe: Callable[[], Member]) -> None:
        self.interval = min(1.0, broker.lease_seconds / 8)
        self.connected = False
        self.counts = Counts()
        self._broker = broker
        self._describe = describe

    async def beat(self) -> HeartbeatReply | None:
        """Send one heartbeat. Returns None during an outage, which is logged once."""
        member, counted = replace(self._describe(), lease_seconds=self._broker.lease_seconds), self.counts.addition()
        try:
            beat_reply = await self._broker.beat(member, counted)
        except Unavailable as error:
            if self.connected:
                log.warning("%s; trying again", error)
            self.connected = False
            return None
        self.counts.confirm(counted)
        if not self.connected:
            log.info("connected to Redis")
        self.connected = True
        return beat_reply

    async def beats(self) -> AsyncGenerator[HeartbeatReply, None]:
        while True:
            if beat_reply := await self.beat():
                yield beat_reply
            await asyncio.sleep(self.interval)

    async def leave(self) -> None:
        """Give up the lease and send the last counts. If Redis is out of reach, the lease runs out instead."""
        member = self._describe().id
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(2):
                for _ in range(2):  # the first addition may be left over from a heartbeat that was cut short
                    await self._broker.leave(member, counted := self.counts.addition())
                    self.counts.confirm(counted)
                    if not self.counts.new:
                        break


async def answer_probes(settings: BackgroundSettings, healthy: Callable[[], bool], ready: Callable[[], bool]) -> None:
    """Serve /health and /ready on --health-port until cancelled, for a service with no HTTP server of its own."""
    if settings.health_port is None:
        return
    checks = {b"/health": healthy, b"/ready": ready}

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, IndexError, asyncio.LimitOverrunError):
            head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 5)
            check = checks.get(head.split()[1])
            status = "404 Not Found" if check is None else "200 OK" if check() else "503 Service Unavailable"
            if not writer.is_closing():  # uvloop would raise RuntimeError
                writer.write(f"HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode())
        writer.close()

    try:
        server = await asyncio.start_server(answer, settings.health_host, settings.health_port)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else "this machine has no such address"
        place = f"{settings.health_host} port {settings.health_port}"
        remedy = "choose another with --health-host or --health-port"
        raise CannotStart(f"cannot listen on {place}: {reason}; {remedy}") from error
    try:
        await asyncio.Future()
    finally:
        server.close()
