"""What a route takes from its HTTP request: the gateway, the caller's tenant, and the body."""

from typing import Annotated, TypeVar

from fastapi import Query, Request

from headrace.event_loop import SMALL, computed
from headrace.protocols.parsing import fields_of, typed
from headrace.requests.errors import ApiError
from headrace.settings.common import NAME
from headrace_gateway.gateway import Gateway

T = TypeVar("T")

Tenant = Annotated[
    str | None, Query(pattern=f"^{NAME}$", description="Whose it is. Another's needs an operator's key.")
]
Tenants = Annotated[
    str | None, Query(pattern=rf"^({NAME}|\*)$", description="Whose to list, or `*` for all. For operators.")
]


def gateway_of(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


def admit(request: Request) -> tuple[Gateway, str]:
    """Check the caller's key, and return the gateway and the tenant. Call it before reading the body."""
    gateway = gateway_of(request)
    return gateway, gateway.access.caller(request.headers).tenant


def oversee(request: Request, tenant: str | None) -> tuple[Gateway, list[str]]:
    """Like `admit`, but an operator may name other tenants. Never use it on a route that returns answers or files."""
    gateway = gateway_of(request)
    return gateway, gateway.access.overseen(request.headers, tenant)


def switched_off(what: str, flag: str) -> ApiError:
    return ApiError(403, f"{what} is switched off on this gateway (--no-{flag})", code=f"{flag}_disabled")


async def read(request: Request, limit: int) -> bytes:
    """Read the body, and refuse it as soon as it is known to have more than `limit` bytes."""
    size, parts = int(request.headers.get("content-length", 0)), []
    if size <= limit:
        size = 0
        async for part in request.stream():
            parts.append(part)
            if (size := size + len(part)) > limit:
                break
    if size > limit:
        message = f"the body has at least {size} bytes, and the limit is {limit}; send fewer or shorter prompts"
        raise ApiError(413, message, code="body_too_large")
    return b"".join(parts)


async def read_as(request: Request, limit: int, kind: type[T]) -> T:
    data = await read(request, limit)
    return await computed(lambda: typed(fields_of(data), kind), long=len(data) > SMALL)
