"""What the broker's calls take and return."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal

from msgspec import Struct

from headrace.lanes import Lane, Waiting
from headrace.messages import Entry, Job, Order, Request, Result, Stage, Status, Work
from headrace.messages.webhooks import Callback

# A gateway that is waiting hears only that a request settled; one that is reading hears its text too.
Watch = Literal["waiting", "reading"]


class Conflict(Exception):
    """The request's id already names a request with another body."""


@dataclass(frozen=True)
class Submission:
    """A prepared request with its jobs, ready to be enqueued."""

    request: Request
    jobs: list[tuple[Lane, Job]]
    digest: str  # of the client's body: the same id with the same digest is the same request
    gateway: str = ""
    watch: Watch | None = None
    abort_on_disconnect: bool = False  # aborted when the gateway dies
    deadline_seconds: float | None = None
    input: bytes = b""  # kept beside the record, so that reading the request's state does not carry it
    callback: Callback | None = None  # queued when the request settles


@dataclass(frozen=True)
class Bounds:
    """Limits on the queue's jobs that have no result yet. Low priority has separate limits of the same size."""

    jobs: int = 100_000
    bytes: int = 1 << 30

    @property
    def callback_bytes(self) -> int:
        """The bound on the callbacks that wait for one receiver."""
        return self.bytes // 16


@dataclass(frozen=True)
class State:
    """A request at one moment. The jobs' parts are there only where they were asked for and it has not settled."""

    request: Request
    status: Status
    answer: Result | None
    cancelled: Literal["aborted", "expired"] | None
    results: dict[int, Result] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)
    journals: dict[int, list[Entry]] = field(default_factory=dict)


@dataclass(frozen=True)
class Listed:
    cursor: str
    tenant: str
    id: str
    status: Status
    created: float
    prompts: int
    work: Work | None


@dataclass(frozen=True)
class Event:
    """A line of a request's timeline."""

    time: float  # Unix seconds, by Redis's clock
    kind: str  # queued, started, first_token, moved, returned, retried, stage, dead, finished, or the final status
    job: int | None = None  # the prompt's index
    worker: str = ""  # its name; after a move, the new one's
    name: str = ""  # where the kind is call, call_failed, step or step_failed: the context's method, or the step


@dataclass(frozen=True)
class Lease:
    """A worker's hold on one job, with what the job's journal had when it was taken."""

    ref: str  # "uid:index"
    token: str
    lane: Lane
    job: Job
    journal: list[Entry]
    alone: bool  # a suspect: Redis took the worker's other jobs back in granting it
    age: float = 0.0  # seconds since the job was put on its lane, by Redis's clock
    fresh: bool = False  # no worker has had it before
    streamed: bool = False  # a client is reading its text


@dataclass(frozen=True)
class LeaseTransfer:
    """A lease that its holder offers to another worker."""

    holder: str
    ref: str
    token: str
    length: int  # of the journal, when the holder stopped


class Write(Struct, frozen=True):
    """What a worker stores for one job in one round trip: new entries of its journal, and perhaps its end."""

    lease: Lease
    start: int  # the journal's length before these entries
    entries: list[Entry]
    end: Result | Stage | str | None = None  # the job's result, its next stage, or why it failed
    served: float = 0.0  # what these entries add to the tenant's counter
    owed: float = 0.0  # the seconds of the tenant's rate limit that they use


class Verdict(IntEnum):
    """What became of a write."""

    REFUSED = 0  # the lease is no longer good
    STORED = 1
    STREAMED = 2  # stored, and a client is reading the job's text


@dataclass(frozen=True)
class HeartbeatReply:
    """The reply to a heartbeat."""

    held: dict[str, str]  # ref and token
    backlog: dict[Lane, Waiting]
    order: Order | None = None
    drain: bool | None = None  # None: as before
    workers: tuple[str, ...] = ()  # the ids of all that are ready


@dataclass(frozen=True)
class Queue:
    lane: Lane
    waiting: int
    running: int
    oldest_seconds: float


@dataclass(frozen=True)
class Survey:
    queues: list[Queue]
    load: dict[str, int]
    dead_count: int
    dead: list[dict[str, Any]]  # newest first: time, tenant, id, index, task, reason


class Wrote(Struct, frozen=True):
    """A job of a request that this gateway reads has a visible entry, or its result."""

    uid: str
    index: int
    record: Entry | Result | None  # None where it is too large to send: fetch it


@dataclass(frozen=True, slots=True)
class Settled:
    uid: str
    status: Status
    answer: Result | None  # None where it is too large to send: fetch it


@dataclass(frozen=True, slots=True)
class Queued:
    lane: Lane
    waiting: Waiting  # its `jobs` are those that have just come


@dataclass(frozen=True, slots=True)
class Revoked:
    ref: str


@dataclass(frozen=True, slots=True)
class Streamed:
    """A client has begun to read a job that this worker holds."""

    ref: str


class CardChanged:
    pass


class Missed:
    """The subscription is new. Read the state again, since notices may have been lost."""


Notice = Wrote | Settled | Queued | Revoked | Streamed | CardChanged | Missed
