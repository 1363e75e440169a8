"""What `headrace doctor` asks a gateway."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from headrace.observability.diagnosis.findings import Finding
from headrace.observability.diagnosis.gathering import diagnose
from headrace_gateway.openapi import described
from headrace_gateway.routes.context import gateway_of
from headrace_gateway.wire import json_response

router = APIRouter()


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]


@router.get("/v1/doctor", **described(Diagnosis))
async def doctor(request: Request) -> Response:
    """What is right and wrong with Redis, the services and the workers, and what to do. It needs an operator's key."""
    gateway = gateway_of(request)
    gateway.access.operator(request.headers)
    return json_response(Diagnosis(await diagnose(gateway.broker, gateway.settings, gateway.settings.model)))
