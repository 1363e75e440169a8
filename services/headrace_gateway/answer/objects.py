"""Files and batches as OpenAI's objects."""

from collections.abc import Sequence
from typing import Any, Generic, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType

from headrace.batches import BatchStatus, Endpoint, File
from headrace.broker.batch_store import Standing

Json = dict[str, Any]


class FileObject(Struct, kw_only=True):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: Literal["processed"] = "processed"


class Deleted(Struct):
    id: str
    object: Literal["file"] = "file"
    deleted: bool = True


class RequestCounts(Struct):
    total: int
    completed: int
    failed: int


class WebhookState(Struct):
    url: str
    status: Literal["pending", "delivered", "failed"]
    attempts: int
    error: str | None


class BatchObject(Struct, kw_only=True):
    id: str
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
    tenant: str | UnsetType = UNSET  # in a list that was asked for by tenant


T = TypeVar("T", FileObject, BatchObject)


class Listing(Struct, Generic[T]):
    data: list[T]
    first_id: str | None
    last_id: str | None
    has_more: bool
    object: Literal["list"] = "list"


def listing(found: Sequence[T], limit: int) -> Listing[T]:
    """`found` has one more than the limit where there is another page."""
    data = list(found[:limit])
    return Listing(data, data[0].id if data else None, data[-1].id if data else None, len(found) > limit)


def file_object(file: File) -> FileObject:
    created, expires = int(file.created), int(file.expires)
    return FileObject(
        id=file.id, bytes=file.size, created_at=created, expires_at=expires, filename=file.name, purpose=file.purpose
    )


def batch_object(standing: Standing) -> BatchObject:
    batch, progress, problem = standing.batch, standing.progress, standing.problem
    times = {name: getattr(progress, name) for name in progress.__struct_fields__ if name.endswith("_at")}
    webhook = errors = None
    if batch.webhook:
        attempts, error = progress.webhook_attempts, progress.webhook_error or None
        webhook = WebhookState(batch.webhook.url, progress.webhook, attempts, error)
    if problem:
        errors = {
            "object": "list",
            "data": [{"code": problem.code, "message": problem.message, "param": None, "line": None}],
        }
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
        created_at=int(batch.created),
        expires_at=int(batch.expires),
        **{name: time and time // 1000 for name, time in times.items()},
    )
