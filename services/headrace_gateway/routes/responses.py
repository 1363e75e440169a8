"""The routes of OpenAI's Responses API. A response is a request, and its id is that request's."""

import asyncio
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from typing import Annotated, Literal, NotRequired, TypedDict

from fastapi import APIRouter, Header, Query, Request, Response

from headrace.broker.records import State
from headrace.messages import Request as Record
from headrace.protocols.openai.responses.bodies import ResponseBody
from headrace.protocols.openai.responses.items import listed
from headrace.protocols.openai.responses.reply import ResponseReply
from headrace.protocols.openai.responses.requests import parse_response
from headrace.requests.counting import count_tokens
from headrace.requests.errors import ApiError, invalid, shown
from headrace.requests.request import ChatRequest
from headrace_gateway.delivery import deliver_stream
from headrace_gateway.gateway import Gateway
from headrace_gateway.openapi import Json, described
from headrace_gateway.responses import StoredResponses
from headrace_gateway.routes.completions import Delivery, accept, check_streaming, exchange, known_request
from headrace_gateway.routes.context import admit, read, switched_off
from headrace_gateway.routes.requests import delete_request
from headrace_gateway.wire import Exchange, Wire, json_response

router = APIRouter(tags=["responses"])

_SETTLING_SECONDS = 5  # that a cancellation waits for the answer's text; without an aggregator it never comes


class ModelResponse(TypedDict):
    """It also repeats the settings that stood, such as `tools` and `text`."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["queued", "in_progress", "completed", "incomplete", "cancelled", "failed"]
    error: Json | None
    incomplete_details: Json | None
    output: list[Json]
    usage: NotRequired[Json]
    warning: NotRequired[str]  # where no worker would take it


class DeletedResponse(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool


class InputItems(TypedDict):
    object: Literal["list"]
    data: list[Json]
    has_more: bool
    first_id: str
    last_id: str


class InputTokens(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


@router.post("/v1/responses", **described(ModelResponse, ResponseBody, streams=True))
async def create_response(request: Request) -> Response:
    """Answer a conversation. With `background`, the response goes on whatever becomes of this connection."""
    gateway, tenant = admit(request)

    async def queue(wire: Wire, room: AsyncExitStack, following: ExitStack) -> Delivery:
        parsed = await _parsed(request, gateway, tenant, room)
        if not parsed.shape.response["background"]:
            return await accept(request, parsed, ResponseReply.of, tenant, wire, following)
        check_streaming(gateway, parsed)
        state = await known_request(gateway, tenant, parsed)
        last_event = request.headers.get("last-event-id") if state else None
        state = state or await _submit(gateway, tenant, parsed)
        if parsed.stream:
            return partial(_stream, gateway, state.request, last_event, wire)
        return partial(wire.reply, await _snapshot(gateway, state))

    return exchange(tenant, queue)


@router.post("/v1/responses/input_tokens", **described(InputTokens, ResponseBody))
async def count_input_tokens(request: Request) -> Response:
    """How many tokens the model would be given for this body."""
    gateway, tenant = admit(request)
    async with AsyncExitStack() as room:
        count = await count_tokens(await _parsed(request, gateway, tenant, room), gateway.settings, gateway.models)
    return json_response({"object": "response.input_tokens", "input_tokens": count})


@router.get("/v1/responses/{id}", **described(ModelResponse, streams=True))
async def get_response(
    request: Request,
    id: str,
    stream: bool = False,
    starting_after: Annotated[int | None, Query(ge=-1, lt=2**53, description="A sequence_number.")] = None,
    last_event_id: Annotated[str | None, Header()] = None,
) -> Response:
    """A stored response as it stands, or its events. To hang up does not cancel it."""
    gateway, tenant = admit(request)
    state = await StoredResponses(gateway, tenant).get(id)
    if not stream:
        return await _snapshot(gateway, state)
    if not gateway.settings.streaming:
        raise switched_off("streaming", "streaming")
    # A browser reconnects to the same URL, so its header is the later of the two.
    last_event = last_event_id or (None if starting_after in (None, -1) else str(starting_after))
    return Exchange(partial(_stream, gateway, state.request, last_event))


@router.post("/v1/responses/{id}/cancel", **described(ModelResponse))
async def cancel_response(request: Request, id: str) -> Response:
    """Stop a response, which keeps the output that it has. One that has finished stays as it is."""
    gateway, tenant = admit(request)
    if not gateway.settings.abort:
        raise switched_off("cancelling", "abort")
    stored = StoredResponses(gateway, tenant)
    uid = (await stored.get(id)).request.uid
    await gateway.broker.abort(uid)
    with suppress(TimeoutError), gateway.relay.follow(uid, "waiting") as follower:
        follower.resync()
        await asyncio.wait_for(follower.settled(), _SETTLING_SECONDS)
    return await _snapshot(gateway, await stored.get(id))


@router.delete("/v1/responses/{id}", **described(DeletedResponse))
async def delete_response(request: Request, id: str) -> Response:
    """Delete a finished response, with its input. An unfinished one has to be cancelled first."""
    await StoredResponses(*admit(request)).get(id)
    await delete_request(request, id)
    return json_response({"id": id, "object": "response", "deleted": True})


@router.get("/v1/responses/{id}/input_items", **described(InputItems))
async def list_input_items(
    request: Request,
    id: str,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
    after: Annotated[str | None, Query(description="A page's `last_id`.")] = None,
) -> Response:
    """The items that the model was given, with those of the turns before."""
    stored = StoredResponses(*admit(request))
    items = await stored.input(await stored.get(id))
    if items is None:
        message = f"the response {shown(id)} has store: false, so its input was not kept"
        raise ApiError(404, message, param="response_id", code="response_not_found")
    items = items[::-1] if order == "desc" else items
    if after:
        ids = [item.id for item in items]
        if after not in ids:
            raise invalid("after", f"after is {shown(after)}, which is no input item of this response")
        items = items[ids.index(after) + 1 :]
    data = [*map(listed, items[:limit])]
    first, last = (data[0]["id"], data[-1]["id"]) if data else ("", "")
    page = {"object": "list", "data": data, "has_more": len(items) > limit, "first_id": first, "last_id": last}
    return json_response(page)


async def _parsed(request: Request, gateway: Gateway, tenant: str, room: AsyncExitStack) -> ChatRequest:
    limit, key = gateway.settings.max_body_bytes, request.headers.get("idempotency-key")
    data = await read(request, limit, room)
    return await parse_response(data, gateway.models, StoredResponses(gateway, tenant), limit, key)


async def _submit(gateway: Gateway, tenant: str, parsed: ChatRequest) -> State:
    submission = await gateway.prepare(parsed, tenant)
    if await gateway.submit(submission, named=parsed.name is not None) == submission.request.uid:
        return State(submission.request, "queued", None, None)
    return await StoredResponses(gateway, tenant).get(submission.request.id)  # it came twice at once


async def _snapshot(gateway: Gateway, state: State) -> Response:
    reply, headers = await ResponseReply.of(state.request, gateway.models), {"X-Request-Id": state.request.id}
    if state.answer:
        return json_response(await reply.whole(state.answer), headers=headers)
    status = "cancelled" if state.cancelled else "queued" if state.status == "queued" else "in_progress"
    warning = await gateway.no_worker.of([state.request.uid])
    return json_response(reply.unfinished(status) | ({"warning": warning} if warning else {}), headers=headers)


async def _stream(gateway: Gateway, record: Record, last_event: str | None, wire: Wire) -> None:
    reply = await ResponseReply.of(record, gateway.models)
    with gateway.relay.follow(record.uid, "reading") as follower:
        follower.resync()
        await deliver_stream(gateway, wire, follower, reply, False, last_event, reconnects=True)
