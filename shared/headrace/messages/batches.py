"""The records of files and batches."""

import secrets
import time
from typing import Any, Literal

from msgspec import Struct

from headrace.messages.codec import FORMAT
from headrace.messages.jobs import Trace
from headrace.messages.webhooks import Webhook, WebhookStatus

Endpoint = Literal[
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/audio/transcriptions",
    "/v1/audio/speech",
    "/v1/embeddings",
    "/v1/rerank",
]
Ending = Literal["completed", "failed", "expired", "cancelled"]
BatchStatus = Literal["validating", "in_progress", "finalizing", "cancelling"] | Ending

MAX_ROWS = 1_000_000
FILE_ID, BATCH_ID = "file-", "batch_"


def in_full(endpoint: str) -> str:
    """Return an endpoint with its /v1, which a client whose base URL ends with that leaves out."""
    return (
        endpoint if endpoint.startswith(("/v1/", "/v2/")) else f"/v1/{endpoint.removeprefix('/').removeprefix('v1/')}"
    )


def ordered_id(prefix: str) -> str:
    """Make an id that sorts by age, so that it can serve as the cursor of a list."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(6)}"


def content_of(file_id: str) -> str:
    """Return a file's name in the file store."""
    return f"content/{file_id}"


class File(Struct, frozen=True, kw_only=True):
    id: str
    tenant: str
    name: str
    purpose: str
    size: int
    created: float
    expires: float
    format: int = FORMAT


class Batch(Struct, frozen=True, kw_only=True):
    """All that decides a batch's output, frozen when it is created."""

    id: str
    tenant: str
    endpoint: Endpoint
    input: File
    seed: int  # with a row's line number, gives the seed of a row that has none
    settings: dict[str, Any]  # those of the gateway that shape a job
    created: float
    expires: float
    completion_window: str
    retention_seconds: float  # of the batch and its files, once it has ended
    metadata: dict[str, str] | None = None
    webhook: Webhook | None = None
    trace: Trace | None = None
    format: int = FORMAT


class Slice(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Consecutive lines of an input file."""

    format: int
    start: int  # in bytes, like the end
    end: int
    line: int  # the number of its first line, from 1
    row: int  # how many rows come before it; a blank line is no row
    rows: int
    repeats: list[int] = []  # the lines whose custom_id an earlier line has
    oversize: int = 0  # the length of a line that is too long to read; the slice is then just its beginning


class Problem(Struct, frozen=True):
    """Why a batch failed, or what it is waiting for."""

    code: str
    message: str
    format: int = FORMAT


class Progress(Struct, frozen=True, kw_only=True):
    """The part of a batch that scripts change. Times are in milliseconds."""

    status: BatchStatus
    stop: Literal["cancelled", "expired"] | None = None
    ended: bool = False
    total: int | None = None  # counts rows, as the next four do; None until the input has been validated
    fed: int = 0
    completed: int = 0
    failed: int = 0
    stored: int = 0
    stopped: int | None = None  # the failed rows that `stop` cut off; counted when the files are written
    slice: int = 0  # the index of the next slice to feed from
    open: int = 0  # the jobs of its rows in the queue
    window: int = 0  # it is fed while it has fewer open jobs than this
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    output: str = ""  # file ids
    errors: str = ""
    webhook: WebhookStatus = "pending"
    webhook_attempts: int = 0
    webhook_error: str = ""
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    cancelling_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelled_at: int | None = None

    @property
    def unstored(self) -> int:
        return self.completed + self.failed - self.stored
