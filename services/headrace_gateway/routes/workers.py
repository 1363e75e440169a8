"""Draining a worker."""

from fastapi import APIRouter, Request, Response

from headrace.requests.errors import ApiError, shown
from headrace_gateway.answer.formats import Json
from headrace_gateway.openapi import described
from headrace_gateway.routes import doctor
from headrace_gateway.routes.context import gateway_of
from headrace_gateway.wire import json_response

router = APIRouter(tags=["operations"])
router.include_router(doctor.router)
_PATH = "/v1/workers/{name:path}/drain"


@router.post(_PATH, **described(Json))
async def drain(name: str, request: Request) -> Response:
    """The worker takes no more jobs, and moves or finishes those that it has."""
    return await _drain(name, request, True)


@router.get(_PATH, **described(Json))
async def drain_progress(name: str, request: Request) -> Response:
    """The jobs that the worker still has, and whether it has drained."""
    return await _drain(name, request, None)


@router.delete(_PATH, **described(Json))
async def undo_drain(name: str, request: Request) -> Response:
    """The worker takes jobs again."""
    return await _drain(name, request, False)


async def _drain(name: str, request: Request, on: bool | None) -> Response:
    gateway = gateway_of(request)
    gateway.access.operator(request.headers)
    if (progress := await gateway.broker.control.drain(name, on)) is None:
        raise ApiError(404, f"no worker is named {shown(name)}; /v1/status lists them", code="worker_not_found")
    return json_response(progress)
