"""The routes for those who run the deployment."""

from dataclasses import asdict

from fastapi import APIRouter, Request, Response
from msgspec.structs import fields

from headrace.fleet import Wanted
from headrace.lanes import workers_for
from headrace.messages import Card, Load, Member
from headrace.registry import text_tasks
from headrace.requests.errors import RETRY_SOON, ApiError
from headrace_gateway.answer.formats import Json, Overview
from headrace_gateway.openapi import described
from headrace_gateway.routes import metrics
from headrace_gateway.routes.context import gateway_of
from headrace_gateway.wire import json_response

router = APIRouter(tags=["operations"])
router.include_router(metrics.router)


@router.get("/health", **described(Json, public=True))
async def health() -> Response:
    """The gateway is alive."""
    return json_response({"status": "ok"})


@router.get("/ready", **described(Json, public=True))
async def ready(request: Request) -> Response:
    """A prompt sent now would be answered: there are Redis, an aggregator and a ready worker."""
    gateway = gateway_of(request)
    members = await gateway.broker.members()
    workers = [member for member in members if member.service == "worker"]
    # A graph worker is up at once, and does not make up for the model of a deployment that has one.
    modelled = [worker for worker in workers if worker.model]
    modelled = [worker for worker in modelled if worker.tasks.keys() & text_tasks()] or modelled  # nor one for audio
    if not any(member.service == "aggregator" for member in members):
        reason = "no aggregator is running"
    elif not any(worker.ready for worker in modelled or workers):
        reason = "the model is still loading" if workers else "no worker is running"
    elif all(worker.load and worker.load.draining for worker in modelled or workers if worker.ready):
        reason = "every worker is draining"
    else:
        return json_response({"status": "ready"})
    raise ApiError(503, reason, code="not_ready", headers=RETRY_SOON)


@router.get("/v1/status", **described(Overview))
async def status(request: Request) -> Response:
    """Services, queues, dead letters, models and totals. Where there are keys, it needs an operator's."""
    gateway = gateway_of(request)
    gateway.access.operator(request.headers)
    members, survey = await gateway.broker.members(), await gateway.broker.survey()
    cards, control = await gateway.models.cards(fresh=True), await gateway.broker.control.overview()

    def running(service: str) -> list[Json]:
        found = [member for member in members if member.service == service]
        return [_record(member) for member in sorted(found, key=lambda member: (member.name, member.model))]

    overview: Overview = {
        "workers": _workers([member for member in members if member.service == "worker"]),
        "aggregators": running("aggregator"),
        "gateways": running("gateway"),
        "controllers": [it | {"in_charge": it["id"] == control.controller} for it in running("controller")],
        "wanted": [_record(wanted) for wanted in control.wanted],
        "handovers": control.handovers,
        "migrations": control.migrations,
        "queues": [
            asdict(it.lane)
            | {"waiting": it.waiting, "running": it.running, "oldest_seconds": it.oldest_seconds}
            | {"workers": len(workers_for(it.lane, members))}
            for it in sorted(survey.queues, key=lambda queue: queue.lane.name)
        ],
        "load": survey.load,
        "dead_letters": survey.dead,
        "dead_letter_count": survey.dead_count,
        "models": [_record(card) for _, card in sorted(cards.items())],
        "totals": metrics.summary(await gateway.broker.readings.totals()),
    }
    return json_response(overview)


def _workers(members: list[Member]) -> list[Json]:
    """One for each process. The part of it that needs no model is a member of its own, and is folded in."""
    rows: list[Json] = []
    for member in sorted(members, key=lambda member: (member.name, not member.model)):
        load = member.load or Load()
        if not member.model and rows and rows[-1]["name"] == member.name and rows[-1]["model"]:
            row = rows[-1]
            row["tasks"] = member.tasks | row["tasks"]
            row["figures"] = row["figures"] | {"jobs": row["figures"].get("jobs", 0) + load.jobs}
        else:
            doing = {"role": load.role, "draining": load.draining, "sequences": load.sequences}
            rows.append(
                _record(member) | doing | {"pages": load.pages_used, "places": load.places if member.load else 0}
            )
    return rows


def _record(record: Member | Card | Wanted) -> Json:
    """Its public fields, under the names that they are stored with."""
    public = (it for it in fields(record) if it.name not in ("format", "service", "load", "endpoint"))
    return {it.encode_name: getattr(record, it.name) for it in public}
