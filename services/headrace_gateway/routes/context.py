"""What a route takes from its HTTP request: the gateway, the caller's tenant, and the body."""

import asyncio
from contextlib import AsyncExitStack, suppress
from typing import Annotated, TypeVar

from fastapi import Query, Request
from starlette.types import Message

from headrace.event_loop import LARGE, SMALL, computed, current_tenant, work_for
from headrace.protocols.parsing import fields_of, typed
from headrace.requests.errors import ApiError
from headrace.settings.common import NAME
from headrace_gateway.gateway import Gateway

T = TypeVar("T")

Tenant = Annotated[
    str | None, Query(pattern=f"^{NAME}$", description="Whose it is. Another's needs an operator's key.")
]
Tenants = Annotated[
    str | None, Query(pattern=rf"^({NAME}|\*)$", description="Whose to look at, or `*` for all. For operators.")
]


def gateway_of(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


def admit(request: Request) -> tuple[Gateway, str]:
    """Check the caller's key, and return the gateway and the tenant. Call it before reading the body."""
    gateway = gateway_of(request)
    work_for(tenant := gateway.access.caller(request.headers).tenant)
    return gateway, tenant


def oversee(request: Request, tenant: str | None) -> tuple[Gateway, list[str]]:
    """Like `admit`, but an operator may name other tenants. Never use it on a route that returns answers or files."""
    gateway = gateway_of(request)
    work_for(gateway.access.caller(request.headers).tenant)
    return gateway, gateway.access.overseen(request.headers, tenant)


def switched_off(what: str, flag: str) -> ApiError:
    return ApiError(403, f"{what} is switched off on this gateway (--no-{flag})", code=f"{flag}_disabled")


async def make_room(request: Request, size: int, room: AsyncExitStack) -> None:
    """Wait until the tenant may have a body of this size in memory. Its share is held until `room` closes."""
    if size > LARGE:
        await room.enter_async_context(gateway_of(request).bodies.holding(size))
    work_for(current_tenant(), size)


async def read(request: Request, limit: int, room: AsyncExitStack) -> bytes:
    """Read the body, and refuse it as soon as it is known to have more than `limit` bytes."""
    size, data = int(request.headers.get("content-length", 0)), bytearray()
    if size <= limit:
        await make_room(request, declared := size, room)
        async for part in with_stall_limit(request).stream():
            if (size := len(data) + len(part)) > limit:
                break
            if not declared and len(data) <= LARGE < size:
                await make_room(request, limit, room)
            data += part
    if size > limit:
        message = f"the body has at least {size} bytes, and the limit is {limit}; send fewer or shorter prompts"
        raise ApiError(413, message, code="body_too_large")
    return bytes(data)


def with_stall_limit(request: Request) -> Request:
    """The same request, but reading its body fails if the client stops sending, which would keep its room for ever."""
    seconds = gateway_of(request).settings.stall_seconds

    async def receive() -> Message:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await request.receive()
        message = f"no more of the body came for {seconds:g} s (--stall-seconds); send it again"
        raise ApiError(408, message, code="body_stalled", headers={"Connection": "close"})

    return Request(request.scope, receive)


async def read_as(request: Request, limit: int, kind: type[T], room: AsyncExitStack | None = None) -> T:
    """Read a JSON body. Give a `room` if what it holds stays in memory for longer than a moment."""
    async with AsyncExitStack() as own:
        data = await read(request, limit, room or own)
        return await computed(lambda: typed(fields_of(data), kind), long=len(data) > SMALL)
