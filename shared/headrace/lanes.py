"""Lanes, and which workers are eligible for each. A lane is one Redis stream of jobs that the same workers can take."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, cast
from urllib.parse import quote, unquote

from headrace.messages import FORMAT, PRIORITIES, Member, Priority


@dataclass(frozen=True)
class Lane:
    task: str
    version: int
    model: str  # empty, like the revision, for a task that needs none
    revision: str
    priority: Priority
    tenant: str

    @property
    def rank(self) -> int:
        """The priority as a number, as engines take it: lower goes first."""
        return PRIORITIES.index(self.priority)

    @cached_property
    def name(self) -> str:
        parts = (FORMAT, self.priority, self.task, self.version, self.model, self.revision, self.tenant)
        return ":".join(quote(str(part)) for part in parts)


@dataclass(frozen=True, slots=True)
class Waiting:
    """How many of a lane's jobs no worker holds, and how much its tenant has used."""

    jobs: int
    served: float = 0.0  # the tenant's weighted tokens so far, at this model and priority
    owed: float = 0.0  # seconds until the tenant's rate limit has paid for all that it has used


@lru_cache(maxsize=4096)
def lane_named(name: str) -> Lane | None:
    """Parse a lane's name. Returns None for a lane of another format, which this release leaves alone."""
    if not name.startswith(f"{FORMAT}:"):
        return None
    _, priority, task, version, model, revision, tenant = map(unquote, name.split(":"))
    return Lane(task, int(version), model, revision, cast(Priority, priority), tenant)


def serves(worker: Member, lane: Lane) -> bool:
    """Whether the worker has the very model, revision and task version that the lane's jobs were accepted for."""
    return (worker.model, worker.revision, worker.tasks.get(lane.task)) == (lane.model, lane.revision, lane.version)


def could_adopt(worker: Member, lane: Lane) -> bool:
    """Whether the lane is for an earlier task version, or another revision, of what this worker runs."""
    return worker.model == lane.model and worker.tasks.get(lane.task, 0) >= lane.version and not serves(worker, lane)


def orphaned(lane: Lane, members: Collection[Member]) -> bool:
    """Whether no worker serves the lane, and none is still loading that might turn out to."""
    return not any(serves(member, lane) or (member.model == lane.model and not member.ready) for member in members)


def workers_for(lane: Lane, members: Iterable[Member]) -> list[Member]:
    """List the workers that would take the lane's jobs now."""
    return [it for it in members if it.ready and serves(it, lane) and not (it.load and it.load.draining)]


def adopters_of(lane: Lane, members: Collection[Member]) -> list[Member]:
    """List the workers that will adopt the lane, or already have, because none that serves it is left."""
    if any(serves(it, lane) for it in members):
        return []
    return [it for it in members if it.ready and could_adopt(it, lane) and not (it.load and it.load.draining)]


class MissingWorker(NamedTuple):
    message: str
    temporary: bool  # it will end without the operator doing anything


def missing_worker(lane: Lane, members: Collection[Member]) -> MissingWorker | None:
    """Explain why no worker takes the lane's jobs. Returns None if one does."""
    if workers_for(lane, members):
        return None
    what = f"the {lane.task} task" + f" of the model {lane.model}" * bool(lane.model)
    if any(not it.ready and it.model == lane.model and lane.task in it.tasks for it in members):
        return MissingWorker(f"the worker for {what} is still loading", True)
    if adopters_of(lane, members):
        return MissingWorker(f"no worker is running for this version of {what}; another will take it on", True)
    if any(serves(it, lane) for it in members):
        return MissingWorker(f"every worker for {what} is draining; start another", False)
    return MissingWorker(f"no worker is running for {what}; `headrace doctor` says how to start one", False)
