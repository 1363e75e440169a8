"""/health and /ready for the services that have no HTTP server of their own."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress

from headrace.service import CannotStart
from headrace.settings.common import BackgroundSettings


async def answer_probes(settings: BackgroundSettings, healthy: Callable[[], bool], ready: Callable[[], bool]) -> None:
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
        raise CannotStart(
            f"cannot listen on {place}: {reason}; choose another with --health-host or --health-port"
        ) from error
    try:
        await asyncio.Future()
    finally:
        server.close()
