"""What a route needs to know of its request."""

from typing import Annotated

from fastapi import Query, Request

from headrace.requests.errors import ApiError
from headrace.settings.common import NAME
from headrace_gateway.gateway import Gateway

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
    """The gateway and the caller's tenant. Call it first, so that a stranger's body is never read."""
    gateway = gateway_of(request)
    return gateway, gateway.access.caller(request.headers).tenant


def oversee(request: Request, tenant: str | None) -> tuple[Gateway, list[str]]:
    """Like `admit`, but an operator may name other tenants. Never for a route that gives out answers or files."""
    gateway = gateway_of(request)
    return gateway, gateway.access.overseen(request.headers, tenant)


def switched_off(what: str, flag: str) -> ApiError:
    return ApiError(403, f"{what} is switched off on this gateway (--no-{flag})", code=f"{flag}_disabled")
