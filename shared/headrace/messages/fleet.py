"""The records by which services describe themselves, and by which the controller directs the workers."""

from typing import Any, Literal

from msgspec import Struct, field

from headrace.messages.codec import FORMAT

Role = Literal["prefill", "decode", "mixed"]
Move = Literal["handover", "migration"]  # a handover follows a job's first token; any other move is a migration


class Load(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """What decides a worker's role, and where jobs move."""

    role: Role = "mixed"
    started_as: Role = "mixed"
    draining: bool = False
    # Equal among workers that can reach one another and use one another's pages. Empty where jobs cannot move.
    compatibility: str = field(default="", name="kin")
    places: int = 1  # for jobs
    jobs: int = 0
    high_jobs: int = 0  # of high priority
    sequences: int = 0
    step_tokens: int = 1
    prompt_tokens: int = 0  # that it has yet to compute
    pages: int = 0
    pages_used: int = 0
    pages_awaited: int = 0  # by the first sequence that has no room


class Endpoint(Struct, frozen=True):
    """Where a worker takes pages in."""

    host: str
    port: int
    key: bytes  # drawn at each start; whoever may read Redis may send


class Member(Struct, frozen=True, kw_only=True):
    """A running service, as it describes itself with each heartbeat."""

    id: str  # fresh for each start
    service: Literal["gateway", "worker", "aggregator", "controller"]
    name: str
    ready: bool = True  # false while a worker loads its model
    model: str = ""
    revision: str = ""
    fingerprint: str = ""
    tasks: dict[str, int] = {}  # name and version
    figures: dict[str, Any] = {}  # running jobs, pages and the like
    load: Load | None = None  # of a worker that is ready
    endpoint: Endpoint | None = None
    store: str = ""  # of a gateway that reads moved requests: the id that it finds in its file store
    lease_seconds: float = 0  # for which each heartbeat renews its lease; 0 from an earlier release
    format: int = FORMAT


class Order(Struct, frozen=True, kw_only=True):
    """The controller's instruction to one worker. It stands until the next, or until no controller is left."""

    role: Role
    migration: str = ""  # fresh for each one, so that the worker begins it once
    target: str = ""  # the id of the worker to move jobs to
    jobs: int = 0  # how many to move
    format: int = FORMAT


class Wanted(Struct, frozen=True, kw_only=True):
    """How many workers the load calls for. Whatever starts them applies its own minimum and maximum."""

    model: str
    role: Role
    workers: int
    format: int = FORMAT
