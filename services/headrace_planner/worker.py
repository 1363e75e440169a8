"""A simulated worker: it takes jobs and moves them by the real policies, knowing its peers only by their heartbeats."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from headrace.lanes import Lane, Waiting
from headrace.messages import Load, Move, Role
from headrace_planner.device import Device
from headrace_planner.engine import Engine, Job
from headrace_planner.simulation import Clock, Outcome
from headrace_worker.engine.paged.runner import PAGE
from headrace_worker.engine.paged.state import SequenceState
from headrace_worker.migration.peers import Candidate, destination, migrants
from headrace_worker.policy import Quotas, plan

_LANE, _QUOTAS = Lane("completion", 1, "model", "revision", "normal", "tenant"), Quotas()
RANK = _LANE.rank
_WINDOW_SECONDS = 0.01  # the default of --batch-window-ms
_PAUSE_SECONDS = 0.005  # for a moving job's last page, and its lease


@dataclass
class World:
    """What the workers share, as real ones share Redis."""

    clock: Clock = field(default_factory=Clock)
    outcome: Outcome = field(default_factory=Outcome)
    queue: deque[Job] = field(default_factory=deque)
    loads: dict[str, Load] = field(default_factory=dict)  # as of each worker's latest heartbeat
    workers: dict[str, "Worker"] = field(default_factory=dict)
    unfinished: int = 0


@dataclass(frozen=True)
class _Copy:
    kind: Move
    target: "Worker"
    pages: list[int]  # reserved there
    done_at: float


class Worker:
    def __init__(self, name: str, role: Role, device: Device, world: World) -> None:
        self.name, self.role, self._started_as, self._device, self._world = name, role, role, device, world
        self.engine = Engine(device, world.clock, world.outcome, self._between_steps)
        self.engine.on_plan = self._see_off
        self._peers: dict[str, Load] = {}
        self._defers = False  # to the prefill workers
        self._leaving: set[SequenceState] = set()  # they are offered to a peer once they are in a step
        self._copies: dict[Job, _Copy] = {}
        self._expected = 0  # jobs on their way here
        self._link_free_at = 0.0

    @property
    def has_room(self) -> bool:
        return len(self.engine.jobs) < self._device.places and not self._defers

    def take(self) -> None:
        queue, engine = self._world.queue, self.engine
        if not (queue and self.has_room):
            return
        kv_cache_full = [_LANE.priority] if engine.scheduler.kv_cache_full(RANK) else []
        backlog, running = {_LANE: Waiting(len(queue))}, {_LANE: len(engine.jobs)}
        for _, jobs in plan(backlog, running, self._device.places, _QUOTAS, kv_cache_full):
            for _ in range(jobs):
                engine.add(job := queue.popleft(), _WINDOW_SECONDS)
                if self.role == "prefill" and job.arrival.output > 1:
                    self._leaving.add(job.sequence)

    def load(self) -> Load:
        load, places = self.engine.scheduler.load(), self._device.places
        return replace(
            load, role=self.role, started_as=self._started_as, compatibility="all", places=places, jobs=load.sequences
        )

    def follow(self, role: Role, peers: Mapping[str, Load]) -> None:
        """Take a heartbeat's role and peers, and try again the handovers that were declined."""
        self.role = role
        self._peers = {name: load for name, load in peers.items() if name != self.name} if role == "prefill" else {}
        self._defers = role == "decode" and any(load.role == "prefill" for load in peers.values())
        staying = [job for job in self.engine.jobs.values() if job not in self._copies and job.arrival.output > 1]
        self._leaving = {job.sequence for job in staying} if role == "prefill" else set()
        if self._leaving:
            self.engine.wake()
        self.take()

    def migrate(self, target: "Worker", count: int) -> None:
        jobs = {job.ref: job for job in self.engine.jobs.values()}
        candidates = [Candidate(ref, RANK, len(job.sequence.tokens), job.moved_at) for ref, job in jobs.items()]
        for ref in migrants(candidates, count, self._world.clock.now):
            if jobs[ref] not in self._copies:
                self._copy(jobs[ref], target, "migration")
        self.engine.wake()

    def _see_off(self, planned: Mapping[SequenceState, int]) -> None:
        for sequence in [it for it in planned if it in self._leaving] if self._leaving else ():
            self._leaving.remove(sequence)
            if name := destination(self._peers, draining=False):
                load = self._peers[name]
                self._peers[name] = replace(load, jobs=load.jobs + 1, sequences=load.sequences + 1)
                self._copy(self.engine.jobs[sequence], self._world.workers[name], "handover")

    def _copy(self, job: Job, target: "Worker", kind: Move) -> None:
        """Start copying a job's pages to `target`. The job runs on here until the copy has caught up with it."""
        pages = target._reserve(-(-len(job.sequence.tokens) // PAGE))
        if pages is not None:
            bits = len(job.sequence.pages) * self._device.page_bytes * 8
            seconds = bits / (min(self._device.link, target._device.link) * 1e9)
            self._link_free_at = max(self._link_free_at, self._world.clock.now) + seconds
            self._copies[job] = _Copy(kind, target, pages, self._link_free_at)
            self.engine.watched = True

    def _between_steps(self, finished: list[Job]) -> None:
        world = self._world
        world.unfinished -= len(finished)
        for job, copy in list(self._copies.items()):
            sequence = job.sequence
            streaming = job.made and sequence.computed + 1 == len(sequence.tokens)
            if job in finished:
                copy.target._unreserve(self._copies.pop(job).pages)
            elif world.clock.now >= copy.done_at and (streaming or (copy.kind == "migration" and not sequence.pages)):
                arriving = SequenceState(sequence.tokens, RANK)
                arriving.computed = sequence.computed
                self.engine.remove(job)
                job.sequence = arriving
                world.clock.at(world.clock.now + _PAUSE_SECONDS, partial(copy.target._welcome, job, copy))
                del self._copies[job]
        self.engine.watched = bool(self._copies)
        self.take()

    def _reserve(self, pages: int) -> list[int] | None:
        scheduler = self.engine.scheduler
        full = len(self.engine.jobs) + self._expected >= self._device.places
        if full or not scheduler.can_spare(pages):
            return None
        self._expected += 1
        return [scheduler.pool.allocate() for _ in range(pages)]

    def _unreserve(self, pages: list[int]) -> None:
        self._expected -= 1
        self.engine.scheduler.pool.release(pages)
        self.engine.wake()

    def _welcome(self, job: Job, copy: _Copy) -> None:
        sequence, outcome = job.sequence, self._world.outcome
        if sequence.computed:
            sequence.pages = copy.pages  # the scheduler adds those that it has grown by since
        self._unreserve([] if sequence.computed else copy.pages)
        job.moved_at = self._world.clock.now
        self.engine.add(job)
        outcome.handovers += copy.kind == "handover"
        outcome.migrations += copy.kind == "migration"
