"""Pairs the least free workers with the freest, and says how many jobs are to move. Pure."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from headrace.messages import Load

_HEADROOM = 0.5  # of the pool, on a worker with high-priority jobs; it then carries about half the others' batch
_GAIN = 0.25  # the worse off of a pair must end up this much freer, so no move is ever worth undoing
_LASTING_SECONDS = 2.0  # an imbalance that passes sooner is not worth a copy
_REST_SECONDS = 5.0  # after a move, until both workers' heartbeats show its effect


@dataclass(frozen=True)
class Migration:
    source: str
    target: str
    jobs: int


class Pairing:
    """Chooses the migrations among the workers of one model, which it knows by id."""

    def __init__(self) -> None:
        self._uneven_since: dict[str, float] = {}
        self._resting_until: dict[str, float] = {}

    def migrations(self, loads: Mapping[str, Load], now: float) -> list[Migration]:
        self._resting_until = {worker: until for worker, until in self._resting_until.items() if until > now}
        rested = [worker for worker, load in loads.items() if load.compatibility and worker not in self._resting_until]
        rested.sort(key=lambda worker: freeness(loads[worker]))
        targets: dict[str, list[str]] = {}  # by compatibility, the freest last
        for worker in rested:
            if loads[worker].role != "prefill" and not loads[worker].draining:
                targets.setdefault(loads[worker].compatibility, []).append(worker)

        due, uneven_since = [], {}
        for source in rested:
            load, open_ = loads[source], targets.get(loads[source].compatibility)
            if not open_ or (load.role == "prefill" and not load.draining):  # a prefill worker's jobs leave anyway
                continue
            if freeness(load) >= freeness(loads[open_[-1]]) or not (jobs := worth_moving(load, loads[open_[-1]])):
                continue
            target = open_.pop()
            if source in open_:
                open_.remove(source)
            uneven_since[source] = self._uneven_since.get(source, now)
            if load.draining or now - uneven_since[source] >= _LASTING_SECONDS:
                due.append(Migration(source, target, jobs))
                self._resting_until[source] = self._resting_until[target] = now + _REST_SECONDS
        self._uneven_since = uneven_since
        return due


def worth_moving(source: Load, target: Load) -> int:
    """Return how many jobs to move so that the fuller of the two ends up freest; 0 unless that is a clear gain."""
    before = freeness(source)
    best, most_free = 0, before + _GAIN * abs(before)
    for jobs in range(1, min(source.jobs, target.places - target.jobs) + 1):
        left, joined = _after(source, target, jobs)
        if freeness(joined) < 0:
            break
        if source.draining or (free := min(freeness(left), freeness(joined))) > most_free:
            best, most_free = jobs, most_free if source.draining else free
    return best


def _after(source: Load, target: Load, jobs: int) -> tuple[Load, Load]:
    """Predict both loads after a move. Jobs are taken to be of average size, and those of high priority leave last."""
    pages = source.pages_used * jobs // source.jobs
    high = max(0, jobs - (source.jobs - source.high_jobs))

    def changed(load: Load, sign: int) -> Load:
        return replace(
            load,
            jobs=load.jobs + sign * jobs,
            high_jobs=load.high_jobs + sign * high,
            pages_used=load.pages_used + sign * pages,
        )

    return changed(source, -1), changed(target, +1)


def virtual_pages(load: Load) -> float:
    """Express every reason to move a job in pages: those in use, those awaited, and headroom for high priority."""
    if load.draining:
        return math.inf
    return load.pages_used + load.pages_awaited + (_HEADROOM * load.pages if load.high_jobs else 0)


def freeness(load: Load) -> float:
    """Return the pages that each job, and one more, could still grow by. Below zero, a job has to leave or wait."""
    return (load.pages - virtual_pages(load)) / (load.jobs + 1)
