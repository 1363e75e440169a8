"""The routes that take prompts."""

import io
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from functools import partial
from typing import get_args

from fastapi import APIRouter, Request, Response

from headrace.broker import Unavailable
from headrace.broker.records import State, Watch
from headrace.event_loop import SMALL_JSON, computed, work_for
from headrace.files import Writer
from headrace.messages import Request as Record
from headrace.protocols import Reply
from headrace.protocols.openai.bodies import (
    AnyBody,
    ChatBody,
    CompletionBody,
    EmbeddingBody,
    RerankBody,
    SpeechBody,
    TranscriptionBody,
)
from headrace.protocols.openai.reply import CompletionReply
from headrace.protocols.openai.requests import parse, parse_form
from headrace.requests.errors import ApiError, unsupported
from headrace.requests.models import Models
from headrace.requests.request import AnyRequest
from headrace_gateway.delivery import deliver_stream, deliver_whole
from headrace_gateway.gateway import Gateway
from headrace_gateway.openapi import Accepted, Completion, Embeddings, Json, Ranking, Transcript, described
from headrace_gateway.relay import Follower
from headrace_gateway.routes.context import admit, gateway_of, make_room, read, with_stall_limit
from headrace_gateway.upload import boundary_of, read_form
from headrace_gateway.wire import Exchange, Wire, json_response

router = APIRouter(tags=["completions"])

Delivery = Callable[[], Awaitable[None]]
ReplyOf = Callable[[Record, Models], Awaitable[Reply]]


@router.post("/v1/completions", **described(Completion, CompletionBody, streams=True))
@router.post("/completions", **described(Completion, CompletionBody, streams=True))
async def complete(request: Request) -> Response:
    """Answer one or more prompts. With no model named, each is routed to its task."""
    return await _exchange(request, CompletionBody)


@router.post("/v1/chat/completions", **described(Completion, ChatBody, streams=True))
async def chat(request: Request) -> Response:
    """Answer a conversation."""
    return await _exchange(request, ChatBody)


@router.post("/v1/audio/transcriptions", **described(Transcript, TranscriptionBody))
async def transcribe(request: Request) -> Response:
    """Transcribe a recording. The same fields may come as a multipart form, with the file uploaded."""
    return await _exchange(request, TranscriptionBody)


@router.post("/v1/audio/speech", **described(None, SpeechBody))
async def speak(request: Request) -> Response:
    """Speak a text. The reply is the audio file."""
    return await _exchange(request, SpeechBody)


@router.post("/v1/embeddings", **described(Embeddings, EmbeddingBody))
async def embed(request: Request) -> Response:
    """Make a vector of each text."""
    return await _exchange(request, EmbeddingBody)


@router.post("/v1/rerank", **described(Ranking, RerankBody))
@router.post("/v2/rerank", **described(Ranking, RerankBody))
@router.post("/rerank", **described(Ranking, RerankBody))
async def rerank(request: Request) -> Response:
    """Order documents by how well each answers a query."""
    return await _exchange(request, RerankBody)


@router.post("/v1/requests", **described(Accepted, *get_args(AnyBody), status=202))
async def submit(request: Request) -> Response:
    """Queue any kind of body, and answer as soon as it is stored."""
    gateway, tenant = admit(request)
    async with AsyncExitStack() as room:
        parsed = await _parsed(request, gateway, None, room)
        if known := await known_request(gateway, tenant, parsed):
            id, status = known.request.id, known.status
            warning = None if known.answer else await gateway.no_worker.of([known.request.uid])
        else:
            submission = await gateway.prepare(parsed, tenant)
            warning = await gateway.no_worker.on(lane for lane, _ in submission.jobs)
            await gateway.submit(submission, named=parsed.name is not None)
            id, status = submission.request.id, "queued"
    receipt: Json = {"id": id, "status": status} | ({"warning": warning} if warning else {})
    if parsed.shape.metadata is not None:
        receipt["metadata"] = parsed.shape.metadata
    return json_response(receipt, 202, {"X-Request-Id": id, "Location": f"/v1/requests/{id}"})


async def _exchange(request: Request, kind: type[AnyBody]) -> Response:
    gateway, tenant = admit(request)

    async def queue(wire: Wire, room: AsyncExitStack, following: ExitStack) -> Delivery:
        parsed = await _parsed(request, gateway, kind, room)
        return await accept(request, parsed, CompletionReply.of, tenant, wire, following)

    return exchange(tenant, queue)


def exchange(tenant: str, queue: Callable[[Wire, AsyncExitStack, ExitStack], Awaitable[Delivery]]) -> Response:
    """Make the response that queues a request and then delivers its answer.

    `queue` is given the client's connection and two stacks. `room` holds the body's share of memory, and closes once
    the request is queued. `following` holds the subscription to the request, and closes once it has been answered.
    """

    async def conduct(wire: Wire) -> None:
        with ExitStack() as following:
            async with AsyncExitStack() as room:
                deliver = await queue(wire, room, following)
            work_for(tenant)
            await deliver()

    return Exchange(conduct)


async def accept(
    request: Request, parsed: AnyRequest, reply_of: ReplyOf, tenant: str, wire: Wire, following: ExitStack
) -> Delivery:
    """Queue the request, or find the named one that is already known, and follow it.

    Returns what delivers the answer. That keeps nothing of the body, since a client may wait for long.
    """
    gateway = gateway_of(request)
    check_streaming(gateway, parsed)
    named = parsed.name is not None
    watch: Watch = "reading" if parsed.stream else "waiting"

    def delivery(follower: Follower, form: Reply, last_event: str | None) -> Delivery:
        if not parsed.stream:
            return partial(deliver_whole, wire, follower, form)
        return partial(deliver_stream, gateway, wire, follower, form, parsed.shape.usage, last_event)

    known = await known_request(gateway, tenant, parsed)
    if known is None:
        submission = await gateway.prepare(parsed, tenant)
        submission = replace(submission, gateway=gateway.id, watch=watch, abort_on_disconnect=not named)
        uid, form = submission.request.uid, await reply_of(submission.request, gateway.models)
        follower = following.enter_context(gateway.relay.follow(uid, watch, submission.request.outlines))
        if await gateway.submit(submission, named) == uid:
            if not named:
                following.callback(_abandon_unless_over, gateway, uid, follower)
            return delivery(follower, form, None)
        following.close()
        known = await known_request(gateway, tenant, parsed)  # it came twice at once, and the other was first
        if known is None:
            raise Unavailable("a request was lost as it was stored")
    follower = following.enter_context(gateway.relay.follow(known.request.uid, watch, known.request.outlines))
    follower.resync()
    form = await reply_of(known.request, gateway.models)
    return delivery(follower, form, request.headers.get("last-event-id"))


def check_streaming(gateway: Gateway, parsed: AnyRequest) -> None:
    if parsed.stream and not gateway.settings.streaming:
        raise unsupported("stream", "on this gateway, which was started with --no-streaming")


def _abandon_unless_over(gateway: Gateway, uid: str, follower: Follower) -> None:
    if not follower.over:
        gateway.abandon(uid)


async def _parsed(request: Request, gateway: Gateway, kind: type[AnyBody] | None, room: AsyncExitStack) -> AnyRequest:
    key = request.headers.get("idempotency-key")
    if kind in (None, TranscriptionBody) and request.headers.get("content-type", "").lower().startswith("multipart/"):
        limit = gateway.settings.max_media_bytes
        await make_room(request, min(int(request.headers.get("content-length", limit)), limit), room)
        return await computed(partial(parse_form, *await _upload(request, limit), key), long=True)
    data = await read(request, gateway.settings.max_body_bytes, room)
    embedders = await gateway.models.embedders() if kind is None and b'"input"' in data else ()
    return await computed(lambda: parse(data, kind, key, embedders), long=len(data) > SMALL_JSON)


async def _upload(request: Request, limit: int) -> tuple[dict[str, str], bytes]:
    """Read a multipart form's fields, and the recording in it."""
    writer = Writer(file := io.BytesIO())
    try:
        form = await read_form(with_stall_limit(request), boundary_of(request, limit), writer, limit)
    except ApiError as error:
        if error.code != "file_too_large":
            raise
        raise ApiError(413, f"{error} (--max-media-bytes)", param="file", code="media_too_large") from None
    await writer.flush()
    return {name: form.text(name) or "" for name in form.fields}, file.getvalue()


async def known_request(gateway: Gateway, tenant: str, parsed: AnyRequest) -> State | None:
    """Find an earlier request of this name. This precedes `prepare`, so a retry survives a change of limits."""
    if not parsed.name:
        return None
    async with gateway.relay.turns.holding():
        return await gateway.broker.find(tenant, parsed.name, parsed.digest)
