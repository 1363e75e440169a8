"""The routes for batches. An aggregator does all their work."""

import hashlib
import re
import secrets
import time
from contextlib import suppress
from typing import Annotated, Literal, NoReturn, get_args

import msgspec
from fastapi import APIRouter, Header, Query, Request, Response
from msgspec import UNSET, Meta, Struct, UnsetType

from headrace.broker.batch_store import BatchState
from headrace.messages.batches import BATCH_ID, Batch, BatchStatus, Ending, Endpoint, in_full, ordered_id
from headrace.messages.webhooks import WebhookState
from headrace.observability import tracing
from headrace.protocols.openai.bodies import WebhookSecret, WebhookUrl
from headrace.protocols.parsing import REQUEST_ID
from headrace.requests.errors import NO_RETRY, ApiError, invalid, shown
from headrace.settings.gateway import FOR_ROWS
from headrace_gateway.gateway import Gateway
from headrace_gateway.openapi import Json, described
from headrace_gateway.routes.context import Tenants, admit, oversee, read_as
from headrace_gateway.routes.files import Identified, Listing, found_file, listing, no_file
from headrace_gateway.webhooks import checked_webhook
from headrace_gateway.wire import json_response

router = APIRouter(tags=["batches"])

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_LONGEST_DAYS = 365

Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]


class ExpiresAfter(Struct):
    seconds: Annotated[int, Meta(ge=1)]
    anchor: Literal["created_at"] = "created_at"


class BatchBody(Struct):
    input_file_id: str
    endpoint: Annotated[str, Meta(extra_json_schema={"enum": [*get_args(Endpoint)]})]
    completion_window: str = "24h"
    metadata: Annotated[Metadata, Meta(max_length=16)] | None = None
    output_expires_after: ExpiresAfter | None = None

    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    webhook_url: WebhookUrl | None = None
    webhook_secret: WebhookSecret | None = None


class RequestCounts(Struct):
    total: int
    completed: int
    failed: int


class Pace(Struct):
    rows_per_second: float
    seconds_left: float


class BatchObject(Identified, kw_only=True):
    object: Literal["batch"] = "batch"
    endpoint: Endpoint
    input_file_id: str
    completion_window: str
    status: BatchStatus
    errors: Json | None
    output_file_id: str | None
    error_file_id: str | None
    request_counts: RequestCounts
    usage: Json
    metadata: dict[str, str] | None
    webhook: WebhookState | None
    created_at: int
    expires_at: int
    in_progress_at: int | None
    finalizing_at: int | None
    completed_at: int | None
    failed_at: int | None
    expired_at: int | None
    cancelling_at: int | None
    cancelled_at: int | None
    warning: str | UnsetType = UNSET  # where no worker would take its rows
    pace: Pace | UnsetType = UNSET  # in the list, once earlier calls of it have seen the batch advance
    stopped_rows: int | UnsetType = UNSET  # once it has its files: the failed rows that were cancelled or expired
    tenant: str | UnsetType = UNSET  # where it was asked for by tenant


@router.post("/v1/batches", **described(BatchObject, BatchBody))
async def create_batch(
    request: Request, idempotency_key: Annotated[str | None, Header(pattern=f"^{REQUEST_ID}$")] = None
) -> Response:
    """Answer every row of a file, at low priority."""
    gateway, tenant = admit(request)
    body = await read_as(request, gateway.settings.max_body_bytes, BatchBody)
    batch_store, name = gateway.broker.batch_store, idempotency_key or ""
    digest = hashlib.sha256(msgspec.json.encode(body, order="sorted")).hexdigest()
    state = await batch_store.named(tenant, name, digest) if name else None  # its input may be gone by now
    state = state or await batch_store.create(await _batch(gateway, tenant, body), name, digest)
    if state is None:
        raise no_file(body.input_file_id, "input_file_id")
    return json_response(_batch_object(state))


@router.get("/v1/batches", **described(Listing[BatchObject]))
async def list_batches(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    after: Annotated[str, Query(max_length=64, description="A page's `last_id`.")] = "",
    tenant: Tenants = None,
) -> Response:
    """The tenant's batches, newest first. With `tenant`, each also names its own, and has no `webhook`."""
    gateway, tenants = oversee(request, tenant)
    found = await gateway.broker.batch_store.batches(tenants, after, limit + 1)
    batches = [_batch_object(state, overseen=bool(tenant)) for state in found]
    for batch in batches:
        batch.pace = _pace_of(gateway, batch)
    return json_response(listing(batches, limit))


@router.get("/v1/batches/{id}", **described(BatchObject))
async def get_batch(request: Request, id: str, tenant: Tenants = None) -> Response:
    """A batch's status, its counts and, once it has ended, its files. `tenant` is as in the list."""
    gateway, tenants = oversee(request, tenant)
    found = _batch_object(await _batch_among(gateway, tenants, id) or _unknown(id), overseen=bool(tenant))
    if found.status == "in_progress" and (warning := await gateway.no_worker.of(batch=id)):
        found.warning = warning
    return json_response(found)


@router.post("/v1/batches/{id}/cancel", **described(BatchObject))
async def cancel_batch(request: Request, id: str) -> Response:
    """Stop a batch. The rows that are done stay in its output."""
    gateway, tenant = admit(request)
    state = (await own_batch(gateway, tenant, id) and await gateway.broker.batch_store.cancel(id)) or _unknown(id)
    if state.progress.stop != "cancelled":
        message = f"the batch has {outcome_of(state)}, so nothing is left to cancel"
        raise ApiError(409, message, code="batch_not_cancellable", headers=NO_RETRY)
    return json_response(_batch_object(state))


async def own_batch(gateway: Gateway, tenant: str, id: str) -> BatchState | None:
    """Find the tenant's batch. Another tenant's is as unknown as one that never was."""
    return await _batch_among(gateway, [tenant], id)


async def _batch_among(gateway: Gateway, tenants: list[str], id: str) -> BatchState | None:
    state = await gateway.broker.batch_store.batch(id) if re.fullmatch(rf"{BATCH_ID}[0-9a-f]{{1,64}}", id) else None
    return state if state and state.batch.tenant in tenants else None


def outcome_of(state: BatchState) -> Ending:
    """Return how a batch will end, given that it has been stopped or has no row left."""
    return "failed" if state.progress.status == "failed" else state.progress.stop or "completed"


def _batch_object(state: BatchState, overseen: bool = False) -> BatchObject:
    batch, progress, problem = state.batch, state.progress, state.problem
    times = {name: getattr(progress, name) for name in progress.__struct_fields__ if name.endswith("_at")}
    webhook = errors = None
    if batch.webhook and not overseen:  # a webhook's URL often holds its tenant's token
        attempts, error = progress.webhook_attempts, progress.webhook_error or None
        webhook = WebhookState(batch.webhook.url, progress.webhook, attempts, error)
    if problem:
        detail = {"code": problem.code, "message": problem.message, "param": None, "line": None}
        errors = {"object": "list", "data": [detail]}
    return BatchObject(
        id=batch.id,
        endpoint=batch.endpoint,
        input_file_id=batch.input.id,
        completion_window=batch.completion_window,
        status=progress.status,
        errors=errors,
        output_file_id=progress.output or None,
        error_file_id=progress.errors or None,
        request_counts=RequestCounts(progress.total or 0, progress.completed, progress.failed),
        usage={
            "input_tokens": progress.prompt_tokens,
            "input_tokens_details": {"cached_tokens": progress.cached_tokens},
            "output_tokens": progress.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": progress.prompt_tokens + progress.completion_tokens,
        },
        metadata=batch.metadata,
        webhook=webhook,
        stopped_rows=UNSET if progress.stopped is None else progress.stopped,
        tenant=batch.tenant if overseen else UNSET,
        created_at=int(batch.created),
        expires_at=int(batch.expires),
        **{name: time and time // 1000 for name, time in times.items()},
    )


def _pace_of(gateway: Gateway, batch: BatchObject) -> Pace | UnsetType:
    counts = batch.request_counts
    done = counts.completed + counts.failed
    rate = batch.status == "in_progress" and gateway.paces.add(batch.id, time.monotonic(), done)
    return Pace(rate, (counts.total - done) / rate) if rate else UNSET


def _unknown(id: str) -> NoReturn:
    message = f"there is no batch {shown(id)}; one that has ended is kept only as long as its files"
    raise ApiError(404, message, param="id", code="batch_not_found")


def _endpoint(given: str) -> Endpoint:
    known: tuple[Endpoint, ...] = get_args(Endpoint)
    if found := next((it for it in known if it == in_full(given)), None):
        return found
    raise invalid("endpoint", f"endpoint is {shown(given)}, but must be one of {', '.join(known)}")


async def _batch(gateway: Gateway, tenant: str, body: BatchBody) -> Batch:
    endpoint, longest, now = _endpoint(body.endpoint), gateway.settings.file_retention_seconds, time.time()
    retention = body.output_expires_after.seconds if body.output_expires_after else longest
    if retention > longest:
        message = f"output_expires_after.seconds is {retention}, and the limit is {longest}"
        raise invalid("output_expires_after.seconds", message)
    file = await found_file(gateway, tenant, body.input_file_id, "input_file_id")
    if file.purpose != "batch":
        raise invalid("input_file_id", f"the file's purpose is {file.purpose}; upload it with the purpose batch")
    settings = gateway.settings.model_dump(include=set(FOR_ROWS))
    settings["max_new_tokens"] = settings["max_new_tokens"] or 2**31  # an aggregator of an older release needs a number
    with suppress(ApiError):  # while none has loaded, rows wait for the default model
        settings["model"] = (await gateway.models.card(None)).model
    return Batch(
        id=ordered_id(BATCH_ID),
        tenant=tenant,
        endpoint=endpoint,
        input=file,
        seed=secrets.randbits(63) if body.seed is None else body.seed,
        settings=settings,
        created=now,
        expires=now + _seconds(body.completion_window),
        completion_window=body.completion_window,
        retention_seconds=retention,
        metadata=body.metadata,
        webhook=checked_webhook(body.webhook_url, body.webhook_secret, gateway.settings),
        trace=tracing.current(),
    )


def _seconds(window: str) -> int:
    match = re.fullmatch(r"([1-9][0-9]{0,8})([smhd])", window)
    if match and (seconds := int(match[1]) * _UNITS[match[2]]) <= _LONGEST_DAYS * _UNITS["d"]:
        return seconds
    message = f"completion_window is {shown(window)}, but must be like 90m, 24h or 7d, up to {_LONGEST_DAYS}d"
    raise invalid("completion_window", message)
