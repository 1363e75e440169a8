"""The routes for requests that have been accepted: list, read, stream, trace, abort and delete."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Literal, NotRequired, TypedDict

import msgspec
from fastapi import APIRouter, Header, Query, Request, Response

from headrace.broker.records import Event, State
from headrace.messages import Request as Record
from headrace.messages import Result, Status, Work
from headrace.messages.webhooks import WebhookState
from headrace.protocols.openai.bodies import AbortBody
from headrace.protocols.openai.reply import CompletionReply, usage
from headrace.protocols.parsing import is_request_id
from headrace.requests.errors import NO_RETRY, ApiError, shown, unsupported
from headrace.requests.request import shape_of
from headrace_gateway.delivery import deliver_stream
from headrace_gateway.gateway import Gateway
from headrace_gateway.openapi import Json, Outcome, Page, Receipt, WorkFields, described
from headrace_gateway.routes.batches import outcome_of, own_batch
from headrace_gateway.routes.context import Tenant, Tenants, admit, oversee, read_as, switched_off
from headrace_gateway.wire import Exchange, Wire, json_response

router = APIRouter(tags=["requests"])

_SETTLING_PAUSES = (0.01, 0.05, 0.2, 0.5, 1, 1)  # so that a deletion can follow an abort at once


class Moment(TypedDict):
    """One event of a timeline. Later releases may add kinds."""

    time: float
    kind: str
    job: int | None
    worker: str | None
    name: NotRequired[str]  # of a custom task's step, or of the context's method that made a model call


class Timeline(WorkFields):
    object: Literal["timeline"]
    id: str
    tenant: str
    status: Status
    created: float
    model: str
    tasks: dict[str, int]
    usage: Json | None
    warning: str | None
    events: list[Moment]


class DeletedRequest(TypedDict):
    id: str
    object: Literal["request"]
    deleted: bool


def timeline_of(state: State, events: Sequence[Event], warning: str | None) -> Timeline:
    """Say what happened to a request, and when. It has no prompt or answer, so an operator may read any tenant's."""
    request = state.request
    return {
        "object": "timeline",
        "id": request.id,
        "tenant": request.tenant,
        "status": state.status,
        "created": request.created,
        **_work_fields(request.work),
        "model": shape_of(request).model,
        "tasks": dict(Counter(outline.task for outline in request.outlines)),
        "usage": usage(state.answer.usage) if state.answer else None,
        "warning": warning,
        "events": [*map(_moment, events)],
    }


def _work_fields(work: Work | None) -> WorkFields:
    if work is None:
        return {"kind": None, "inputs": None, "task": None}
    return {"kind": work.kind, "inputs": work.inputs, "task": work.task or None}


def _moment(event: Event) -> Moment:
    moment = Moment(time=event.time, kind=event.kind, job=event.job, worker=event.worker or None)
    return moment | {"name": event.name} if event.name else moment


@router.get("/v1/requests", **described(Page))
async def list_requests(
    request: Request,
    status: Status | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[str, Query(pattern=r"^([0-9]{1,20}:[A-Za-z0-9_-]{1,64})?$", description="A page's `next`.")] = "",
    tenant: Tenants = None,
) -> Response:
    """The tenant's requests, newest first. With `tenant`, each also names its own."""
    gateway, tenants = oversee(request, tenant)
    rows = await gateway.broker.requests(tenants, status, limit + 1, after)
    data = [
        {"id": it.id, "status": it.status, "created": it.created, "prompts": it.prompts, **_work_fields(it.work)}
        | ({"tenant": it.tenant} if tenant else {})
        for it in rows[:limit]
    ]
    cursor = rows[limit - 1].cursor if len(rows) > limit else None
    return json_response({"object": "list", "data": data, "has_more": cursor is not None, "next": cursor})


@router.get("/v1/requests/{id}", **described(Outcome))
async def get_request(
    request: Request,
    id: str,
    wait: Annotated[float, Query(ge=0, le=300, description="Seconds to wait for the request to finish.")] = 0,
) -> Response:
    """A request's status and, once it has finished, its result."""
    gateway, tenant = admit(request)

    async def outcome(record: Record, status: Status, answer: Result | None) -> Response:
        result = answer and msgspec.Raw(await (await CompletionReply.of(record, gateway.models)).whole(answer))
        fields = {"id": id, "status": status, "result": result} | await _own_fields(gateway, record, bool(answer))
        warning = None if answer else await gateway.no_worker.of([record.uid])
        return json_response(fields | {"warning": warning} if warning else fields)

    async def read(wire: Wire, wait: float) -> Response:
        """Make the response. It returns before that is sent, so a slow client does not keep the state in memory."""
        async with gateway.relay.turns.holding():
            state = await _found(gateway, tenant, id)
            if state.answer or not wait:
                return await outcome(state.request, state.status, state.answer)
        with suppress(TimeoutError), gateway.relay.follow(state.request.uid, "waiting") as follower:
            follower.resync()
            settled = await wire.wait(asyncio.wait_for(follower.settled(), wait))
            return await outcome(state.request, settled.status, settled.answer)
        return await read(wire, 0)

    async def conduct(wire: Wire) -> None:
        await wire.reply(await read(wire, wait))

    return Exchange(conduct)


@router.delete("/v1/requests/{id}", **described(DeletedRequest))
async def delete_request(request: Request, id: str) -> Response:
    """Delete a finished request and its answer, which frees its name. An unfinished one has to be aborted first."""
    gateway, tenant = admit(request)
    outcome = await gateway.broker.archive.delete(tenant, id) if is_request_id(id) else "unknown"
    for pause in _SETTLING_PAUSES:
        if outcome == "settling":
            await asyncio.sleep(pause)
            outcome = await gateway.broker.archive.delete(tenant, id)
    if outcome == "unknown":
        raise _not_found(id)
    if outcome != "deleted":
        remedy = "abort it or wait for it" if outcome == "open" else "it is waiting for an aggregator"
        message = f"the request {shown(id)} has not finished, so it cannot be deleted yet; {remedy}"
        raise ApiError(409, message, param="request_id", code="request_not_finished", headers=NO_RETRY)
    return json_response({"id": id, "object": "request", "deleted": True})


@router.get("/v1/requests/{id}/events", **described(streams=True))
async def stream_request(request: Request, id: str, last_event_id: Annotated[str | None, Header()] = None) -> Response:
    """A request's stream, from its start or from Last-Event-ID. To hang up does not abort it."""
    gateway, tenant = admit(request)
    if not gateway.settings.streaming:
        raise switched_off("streaming", "streaming")
    async with gateway.relay.turns.holding():
        reply = await CompletionReply.of((await _found(gateway, tenant, id)).request, gateway.models)
    if reply.shape.is_pooled:
        raise unsupported("stream", f"for vectors or a ranking; wait with /v1/requests/{id}?wait=60")

    async def conduct(wire: Wire) -> None:
        with gateway.relay.follow(reply.request.uid, "reading") as follower:
            follower.resync()
            await deliver_stream(gateway, wire, follower, reply, reply.shape.usage, last_event_id, reconnects=True)

    return Exchange(conduct)


@router.get("/v1/requests/{id}/timeline", **described(Timeline))
async def get_timeline(request: Request, id: str, tenant: Tenant = None) -> Response:
    """When a request was queued, began, gave its first token, moved, was retried and ended, oldest first."""
    gateway, (owner,) = oversee(request, tenant)
    state = await _found(gateway, owner, id)
    warning = None if state.answer else await gateway.no_worker.of([state.request.uid])
    return json_response(timeline_of(state, await gateway.broker.timeline(state.request.uid), warning))


@router.post("/v1/requests/{id}/abort", **described(Receipt))
async def abort_request(request: Request, id: str, tenant: Tenant = None) -> Response:
    """Stop what is left of a request. Its choices keep the text that they have. A batch's id cancels it."""
    gateway, (owner,) = oversee(request, tenant)
    return await _abort(gateway, owner, id)


@router.post("/abort", **described(Receipt, AbortBody))
async def abort(request: Request) -> Response:
    """The same, with the id in the body."""
    gateway, tenant = admit(request)
    body = await read_as(request, gateway.settings.max_body_bytes, AbortBody)
    return await _abort(gateway, tenant, body.request_id)


async def _own_fields(gateway: Gateway, record: Record, settled: bool) -> Json:
    """Give the request's `metadata` and the state of its `webhook`, for those that it has."""
    shape = shape_of(record)
    fields: Json = {} if shape.metadata is None else {"metadata": shape.metadata}
    if url := shape.webhook_url:
        waiting = WebhookState(url, "pending", 0, None)
        fields["webhook"] = await gateway.broker.callbacks.state(record.uid, url) if settled else waiting
    return fields


async def _abort(gateway: Gateway, tenant: str, id: str) -> Response:
    if not gateway.settings.abort:
        raise switched_off("aborting", "abort")
    if await own_batch(gateway, tenant, id) and (batch := await gateway.broker.batch_store.cancel(id)):
        outcome = outcome_of(batch)
        return json_response({"id": id, "status": "aborted" if outcome == "cancelled" else outcome})
    state = await _found(gateway, tenant, id)
    if await gateway.broker.abort(state.request.uid):
        return json_response({"id": id, "status": "aborted"})
    state = await _found(gateway, tenant, id)
    return json_response({"id": id, "status": state.cancelled or state.status})


async def _found(gateway: Gateway, tenant: str, id: str) -> State:
    """Find the tenant's request, or raise a 404. Another tenant's is as unknown as one that never was."""
    state = await gateway.broker.find(tenant, id) if is_request_id(id) else None
    if state is None:
        raise _not_found(id)
    return state


def _not_found(id: str) -> ApiError:
    message = f"there is no request {shown(id)}; a finished one is kept only for a while"
    return ApiError(404, message, param="request_id", code="request_not_found")
