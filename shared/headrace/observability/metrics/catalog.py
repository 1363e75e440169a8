"""Every metric. A label takes one of the values listed here, or names a task, a model or a route that exists."""

from dataclasses import dataclass
from typing import Literal, get_args
from urllib.parse import quote

from headrace.messages import PRIORITIES, Move, Role

VALUES: dict[str, tuple[str, ...]] = {
    "priority": PRIORITIES,
    "origin": ("direct", "batch", "task"),
    "status": ("completed", "failed", "aborted", "expired"),
    "outcome": ("completed", "failed", "aborted", "expired", "onward"),
    "kind": get_args(Move),
    "source": ("lookup", "draft"),
    "role": get_args(Role),
    "state": ("loading", "ready", "draining"),
    "service": ("gateway", "worker", "aggregator", "controller"),
    "class": ("interactive", "bulk"),
    "phase": ("validating", "in_progress", "finalizing", "cancelling"),
}

_LANE = ("task", "model", "priority")
_POOL = ("model", "role")
_WAITS = (
    *(0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 1, 2, 3.5, 5, 10),
    *(15, 20, 30, 45, 60, 90, 120, 180, 300, 600, 1200, 1800, 3600),  # where a batch's rows wait
)
_GAPS = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)
_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 128, 256)


@dataclass(frozen=True, eq=False)
class Metric:
    kind: Literal["counter", "gauge", "histogram"]
    name: str  # as Redis has it; Prometheus sees `exposed`
    labels: tuple[str, ...]
    meaning: str
    bounds: tuple[float, ...] = ()  # of a histogram's buckets

    @property
    def exposed(self) -> str:
        return f"headrace_{self.name}{'_total' if self.kind == 'counter' else ''}"

    def series(self, *values: str) -> str:
        """Return the field of the totals in Redis that holds this metric, for these values of its labels."""
        return " ".join([self.name, *(f"{label}={quote(it)}" for label, it in zip(self.labels, values, strict=True))])


# Counted by the scripts, in the write that makes them true.
REQUESTS = Metric(
    "counter", "requests", ("origin", "status"), "Requests, batch rows and tasks' calls that have settled."
)
JOBS = Metric("counter", "jobs", (*_LANE, "outcome"), "Jobs that have ended, or gone on to their next stage.")
TAKEOVERS = Metric("counter", "takeovers", _LANE, "Jobs taken back from a worker that died or hung.")
DEAD_LETTERS = Metric("counter", "dead_letters", _LANE, "Jobs given up because they kept killing workers.")
MOVES = Metric("counter", "moves", ("kind",), "Running jobs that went to another worker with their pages.")

# Counted by the services.
HTTP_REPLIES = Metric("counter", "http_replies", ("route", "code"), "Replies that the gateways have begun.")
QUEUE_WAIT = Metric("histogram", "queue_wait_seconds", _LANE, "From queued to first taken by a worker.", _WAITS)
FIRST_TOKEN = Metric("histogram", "first_token_seconds", _LANE, "From queued to the job's first token.", _WAITS)
TOKEN_GAP = Metric("histogram", "token_gap_seconds", _LANE, "From one stored token of a choice to the next.", _GAPS)
JOB_TIME = Metric("histogram", "job_seconds", _LANE, "From queued to the job's stored result.", _WAITS)
PROMPT_TOKENS = Metric("counter", "prompt_tokens", _LANE, "Prompt tokens of the jobs that have a result.")
CACHED_TOKENS = Metric("counter", "cached_tokens", _LANE, "Those of them that the prefix cache had.")
COMPLETION_TOKENS = Metric("counter", "completion_tokens", _LANE, "Tokens generated, as they are stored.")
BATCH_SIZE = Metric("histogram", "batch_size", ("model",), "Sequences in each step of an engine.", _SIZES)
BUSY = Metric("counter", "busy_seconds", ("model",), "Time that engines have spent in steps.")
COMPUTED_TOKENS = Metric(
    "counter", "computed_tokens", ("model",), "Tokens run through the model, without draft tokens."
)
DRAFT_TOKENS = Metric("counter", "speculated_tokens", ("model", "source"), "Draft tokens that were proposed.")
ACCEPTED_DRAFT_TOKENS = Metric("counter", "accepted_tokens", ("model", "source"), "Those of them that were right.")
PREEMPTIONS = Metric("counter", "preemptions", ("model",), "Sequences that had to give up their pages.")
FAILED_STEPS = Metric("counter", "failed_steps", ("model",), "Steps that raised an error.")
OUT_OF_MEMORY = Metric("counter", "out_of_memory", ("model",), "Those of them that ran out of memory.")
FAILED_MOVES = Metric("counter", "failed_moves", ("model",), "Moves that broke off, so that the job stayed.")
UPSTREAM_RETRIES = Metric("counter", "upstream_retries", ("model",), "Requests to a remote server that were repeated.")

# Read at each scrape.
REDIS_UP = Metric("gauge", "redis_up", (), "1 if this gateway could read Redis. At 0 it is the only metric.")
MEMBERS = Metric("gauge", "members", ("service",), "Running processes.")
CLIENTS = Metric("gauge", "clients", (), "Clients that are waiting for an answer or reading a stream.")
WORKERS = Metric("gauge", "workers", (*_POOL, "state"), "Workers of each model.")
WANTED = Metric("gauge", "wanted_workers", _POOL, "Workers that the load calls for, while a controller runs.")
PLACES = Metric("gauge", "places", _POOL, "Jobs that the workers may hold at once.")
SEQUENCES = Metric("gauge", "sequences", _POOL, "Sequences in the engines.")
PAGES = Metric("gauge", "kv_pages", _POOL, "Pages of the KV caches.")
PAGES_USED = Metric("gauge", "kv_pages_used", _POOL, "Those that sequences hold.")
PAGES_CACHED = Metric("gauge", "kv_pages_cached", _POOL, "Those that only the prefix cache holds.")
WAITING = Metric("gauge", "waiting_jobs", _LANE, "Jobs that no worker holds.")
RUNNING = Metric("gauge", "running_jobs", _LANE, "Jobs that a worker holds.")
UNSERVED = Metric("gauge", "unserved_jobs", _LANE, "Waiting jobs that no ready worker would take or adopt.")
OLDEST = Metric("gauge", "oldest_job_seconds", _LANE, "The age of the oldest job, waiting or running.")
QUEUE_FILL = Metric("gauge", "queue_fill_ratio", ("class",), "Open jobs or their bytes, as a share of the bound.")
BATCHES = Metric("gauge", "batches", ("phase",), "Batches that have not ended.")
ROWS_LEFT = Metric("gauge", "batch_rows_left", (), "Their rows that have not finished.")

METRICS = {it.name: it for it in list(globals().values()) if isinstance(it, Metric)}
