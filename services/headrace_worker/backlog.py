"""A worker's view of the jobs that wait for it."""

import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from headrace.lanes import Lane, Waiting, could_adopt, orphaned, serves
from headrace.messages import Member
from headrace.registry import TASKS

_Kind = tuple[str, int, str]
_ROUNDS = 64  # a lane is overdue once the lanes of its priority have had so many jobs each, and it has had none


class Backlog:
    """Counts the waiting jobs of each lane. Notices add to the counts, and each take and heartbeat corrects them."""

    def __init__(self, worker: Member, adopt_seconds: float) -> None:
        self.lanes: dict[Lane, Waiting] = {}  # the longest unserved first
        self.foreign: list[Lane] = []  # what it would adopt, should their own workers be gone
        self.overdue: set[Lane] = set()
        self._passed_over: dict[Lane, int] = {}  # by so many jobs
        self._worker = worker
        self._adopt_seconds = adopt_seconds
        self._orphaned_since: dict[_Kind, float] = {}
        self._adopted: set[_Kind] = set()

    def add(self, lane: Lane, waiting: Waiting) -> None:
        if self._takes(lane):
            known = self.lanes.get(lane)
            self.lanes[lane] = replace(waiting, jobs=waiting.jobs + (known.jobs if known else 0))

    def owe(self, tenant: str, seconds: float) -> None:
        """Add an ended job's use of the rate limit to its tenant's lanes, so that the next take counts it."""
        for lane, waiting in self.lanes.items() if seconds else ():
            if lane.tenant == tenant:
                self.lanes[lane] = replace(waiting, owed=waiting.owed + seconds)

    def correct(self, counts: Mapping[Lane, Waiting], taken: Mapping[Lane, int] | None = None) -> None:
        """Replace the counts with Redis's, which were read after this worker had `taken` so many jobs."""
        taken = taken or {}
        for lane in taken:
            self.lanes[lane] = self.lanes.pop(lane, Waiting(0))
        # A lane that is new has not been served at all, so it goes before those that were.
        order = [lane for lane in counts if lane not in self.lanes] + list(self.lanes)
        self.lanes = {lane: counts[lane] for lane in order if lane in counts and self._takes(lane)}
        self.foreign = [lane for lane in counts if could_adopt(self._worker, lane)]

        given = Counter(lane.priority for lane in Counter(taken).elements())
        rivals = Counter(lane.priority for lane in self.lanes)
        self._passed_over = {
            lane: self._passed_over.get(lane, 0) + given[lane.priority] for lane in self.lanes if lane not in taken
        }
        self.overdue = {lane for lane, jobs in self._passed_over.items() if jobs >= _ROUNDS * rivals[lane.priority]}

    def adopt(self, members: Collection[Member]) -> bool:
        """Take on the foreign lanes whose own kind has long been gone. True if there is a new one."""
        now, before = time.monotonic(), self._adopted
        orphans = {_kind(lane) for lane in self.foreign if orphaned(lane, members)}
        self._orphaned_since = {kind: self._orphaned_since.get(kind, now) for kind in orphans}
        self._adopted = {kind for kind, since in self._orphaned_since.items() if now - since >= self._wait(kind)}
        return bool(self._adopted - before)

    def _wait(self, kind: _Kind) -> float:
        """Return the seconds to wait for a lane's own kind of worker before adopting the lane.

        With the same weights and no streamed text, waiting would save nothing.
        """
        task, _, revision = kind
        is_hidden = task in TASKS and not TASKS[task].streams
        return 0 if revision == self._worker.revision and is_hidden else self._adopt_seconds

    def _takes(self, lane: Lane) -> bool:
        return serves(self._worker, lane) or (_kind(lane) in self._adopted and could_adopt(self._worker, lane))


def _kind(lane: Lane) -> _Kind:
    return lane.task, lane.version, lane.revision
