"""The routes for those who run the deployment: probes, status, metrics, diagnosis and drains."""

import asyncio
from dataclasses import asdict, dataclass

from fastapi import APIRouter, Request, Response
from msgspec.structs import fields

from headrace.broker import Unavailable
from headrace.broker.records import Bounds
from headrace.lanes import workers_for
from headrace.messages import Card, Load, Member, Wanted
from headrace.observability.diagnosis.findings import Finding
from headrace.observability.diagnosis.gathering import diagnose
from headrace.observability.diagnosis.machine import check_disks
from headrace.observability.metrics import catalog
from headrace.observability.metrics.counts import Totals
from headrace.registry import MODEL_SETTINGS, TASKS, text_tasks
from headrace.requests.errors import RETRY_SOON, ApiError, shown
from headrace_gateway import openapi
from headrace_gateway.gateway import Gateway
from headrace_gateway.metrics import Gauges, exposition, outage
from headrace_gateway.openapi import Json, Overview, described
from headrace_gateway.routes.context import gateway_of
from headrace_gateway.wire import json_response

router = APIRouter(tags=["operations"])

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_SCRAPE_SECONDS = 4  # for Redis; well within the 10 s that Prometheus gives a scrape
_SILENT_SECONDS = 3  # three heartbeats
_RECENT_DEATH_SECONDS = 300
_DRAIN = "/v1/workers/{name:path}/drain"


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]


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
    # Judge by the workers with a text model, if any: a graph or audio worker that is ready cannot stand in for them.
    modelled = [worker for worker in workers if worker.model]
    modelled = [worker for worker in modelled if worker.tasks.keys() & text_tasks()] or modelled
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
    """Services, queues, dead letters, models, totals and recent rates. Where there are keys, it needs an operator's."""
    gateway = _admit_operator(request)
    leases, survey = await gateway.broker.readings.leases(), await gateway.broker.survey()
    members = [member for member, _ in leases]
    cards, control = await gateway.models.cards(fresh=True), await gateway.broker.control.overview()

    def running(service: str) -> list[Json]:
        found = [member for member in members if member.service == service]
        return [_record(member) for member in sorted(found, key=lambda member: (member.name, member.model))]

    deaths, totals = await gateway.broker.readings.deaths(), _summary(await gateway.broker.readings.totals())
    overview: Overview = {
        "workers": _workers([(member, left) for member, left in leases if member.service == "worker"]),
        "deaths": [
            {"name": name, "time": time}
            for name, time in deaths.items()
            if totals["time"] - time < _RECENT_DEATH_SECONDS
        ],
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
        "totals": totals,
        "recent": gateway.recent.add(totals),
    }
    return json_response(overview)


@router.get("/metrics", **described())
async def metrics(request: Request) -> Response:
    """The whole deployment, in Prometheus's text format. Where there are keys, it needs an operator's."""
    gateway = _admit_operator(request)
    broker, settings = gateway.broker, gateway.settings
    try:
        async with asyncio.timeout(_SCRAPE_SECONDS):
            members, survey = await broker.members(), await broker.survey(dead_letters=1)
            control, batches = await broker.control.overview(), await broker.readings.batches()
            totals = await broker.readings.totals()
    except (Unavailable, TimeoutError):
        return Response(outage(), media_type=_TEXT_FORMAT)
    gauges = Gauges()
    gauges.add_members(members, control.wanted)
    gauges.add_queues(survey, members, Bounds(settings.queue_max_jobs, settings.queue_max_bytes))
    gauges.add_batches(batches.values())
    return Response(exposition(totals, gauges, members), media_type=_TEXT_FORMAT)


@router.get("/v1/doctor", **described(Diagnosis))
async def doctor(request: Request) -> Response:
    """What is right and wrong with Redis, the services and the workers, and what to do. It needs an operator's key."""
    gateway = _admit_operator(request)
    settings = gateway.settings
    disks = check_disks([settings.data_dir.expanduser(), gateway.files.folder], settings.disk_reserve_mb)
    return json_response(Diagnosis(disks + await diagnose(gateway.broker, settings, settings.model)))


@router.post(_DRAIN, **described(Json))
async def drain(name: str, request: Request) -> Response:
    """The worker takes no more jobs, and moves or finishes those that it has."""
    return await _drain(name, request, True)


@router.get(_DRAIN, **described(Json))
async def drain_progress(name: str, request: Request) -> Response:
    """The jobs that the worker still has, and whether it has drained."""
    return await _drain(name, request, None)


@router.delete(_DRAIN, **described(Json))
async def undo_drain(name: str, request: Request) -> Response:
    """The worker takes jobs again."""
    return await _drain(name, request, False)


async def _drain(name: str, request: Request, on: bool | None) -> Response:
    gateway = _admit_operator(request)
    if (progress := await gateway.broker.control.drain(name, on)) is None:
        raise ApiError(404, f"no worker is named {shown(name)}; /v1/status lists them", code="worker_not_found")
    return json_response(progress)


def _admit_operator(request: Request) -> Gateway:
    """Return the gateway, or refuse a caller who is no operator."""
    gateway = gateway_of(request)
    gateway.access.operator(request.headers)
    return gateway


def _workers(leases: list[tuple[Member, float]]) -> list[Json]:
    """Make a row for each model of each worker process, and one for its custom tasks.

    Its built-in tasks that need no model are a member apart, which is folded into its first row that has a model.
    One that has missed its heartbeats is marked `silent`, or left out if another has taken its name.
    """
    silent = {it.id for it, left in leases if it.lease_seconds - left > min(_SILENT_SECONDS, it.lease_seconds / 2)}
    # A worker that is started again after a crash may be back before its old lease has ended.
    heard = {(it.name, it.model, _kind(it)) for it, _ in leases if it.id not in silent}
    members = [it for it, _ in leases if it.id not in silent or (it.name, it.model, _kind(it)) not in heard]
    rows: list[Json] = []
    first_with_model: dict[str, Json] = {}
    for member in sorted(members, key=lambda it: (it.name, not it.model, _kind(it) != "text", _kind(it) or "")):
        load, kind = member.load or Load(), _kind(member)
        if kind is None and (row := first_with_model.get(member.name)):
            row["tasks"] = member.tasks | row["tasks"]
            row["figures"] = row["figures"] | {"jobs": row["figures"].get("jobs", 0) + load.jobs}
            continue
        doing = {"kind": kind, "role": load.role, "draining": load.draining, "sequences": load.sequences}
        room = {"pages": load.pages_used, "places": load.places if member.load else 0}
        rows.append(_record(member) | doing | room | {"silent": member.id in silent})
        if member.model:
            first_with_model.setdefault(member.name, rows[-1])
    return rows


def _kind(worker: Member) -> str | None:
    """Name the kind of its model. With no model it is "task" for custom tasks, and None for built-in ones."""
    if worker.model:
        return next((task for task in worker.tasks if task in MODEL_SETTINGS), "text")
    return "task" if worker.tasks.keys() - TASKS.keys() else None


def _record(record: Member | Card | Wanted) -> Json:
    """Return a record's public fields, under the names that they are stored with."""
    public = (it for it in fields(record) if it.name not in ("format", "service", "load", "endpoint"))
    return {it.encode_name: getattr(record, it.name) for it in public}


def _summary(totals: Totals) -> openapi.Totals:
    """Pick the totals that /v1/status shows."""
    return {
        "time": totals.time,
        "prompt_tokens": totals.count(catalog.PROMPT_TOKENS),
        "completion_tokens": totals.count(catalog.COMPLETION_TOKENS),
        "cached_tokens": totals.count(catalog.CACHED_TOKENS),
        "jobs": totals.count(catalog.JOBS, outcome=("completed", "failed")),
        "takeovers": totals.count(catalog.TAKEOVERS),
        "first_token_seconds": totals.distribution(catalog.FIRST_TOKEN),
        "interactive_first_token_seconds": totals.distribution(catalog.FIRST_TOKEN, priority=("high", "normal")),
        "token_gap_seconds": totals.distribution(catalog.TOKEN_GAP),
        "queue_wait_seconds": totals.distribution(catalog.QUEUE_WAIT),
    }
