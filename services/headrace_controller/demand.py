"""How much work a model has for each role, counted in fully used workers, and how many workers that calls for. Pure."""

import math
from collections import Counter, deque
from collections.abc import Collection, Mapping

from headrace.lanes import Lane, Waiting
from headrace.messages import Load, Role

_QUEUE_STEPS = 64  # a worker whose unread prompts would fill more steps than this is backed up
_PLACES = 32  # assumed while no worker is running
_AHEAD_SECONDS = 15.0  # a tenant so far ahead of its rate limit already gets more than it can go on getting
_SMOOTHING_SECONDS = 10.0
_UTILISATION = 0.8
_SHRINK_SECONDS = 60.0  # a worker is slow to start, so one is let go only after it was spare for so long


def prefill_load(load: Load) -> float:
    """Measure a worker's unread prompts. From 1 on it is backed up."""
    return load.prompt_tokens / (_QUEUE_STEPS * load.step_tokens)


def occupancy(load: Load) -> float:
    """Measure how full a worker is: the larger share of its places or its KV pages."""
    return max(load.jobs / load.places, (load.pages_used + load.pages_awaited) / load.pages if load.pages else 0)


def unserved(backlog: Mapping[Lane, Waiting]) -> Counter[str]:
    """Count by model the jobs that wait for a worker. A lane held back by its tenant's rate limit counts as one."""
    jobs: Counter[str] = Counter()
    for lane, waiting in backlog.items():
        if lane.model:
            jobs[lane.model] += waiting.jobs if waiting.owed < _AHEAD_SECONDS else min(waiting.jobs, 1)
    return jobs


def demand(loads: Collection[Load], waiting: int) -> dict[Role, float]:
    """Measure each role's work at this moment, in fully used workers. `waiting` jobs are still in Redis."""
    queued = waiting / max((load.places for load in loads), default=_PLACES)
    split = [load for load in loads if load.started_as != "mixed"]
    mixed = [load for load in loads if load.started_as == "mixed"]
    found: dict[Role, float] = {}
    if mixed or not split:
        found["mixed"] = sum(max(prefill_load(load), occupancy(load)) for load in mixed)
    if split:
        # Any prompt takes up whole steps, so over time this counts the share of them that prompts need.
        found["prefill"] = sum(max(1.0, prefill_load(load)) for load in split if load.prompt_tokens)
        found["decode"] = sum(occupancy(load) for load in split if not (load.role == "prefill" and load.prompt_tokens))
    found["prefill" if split else "mixed"] += queued
    return found


class Forecast:
    """Follows one role's demand: up within seconds, and down after a minute."""

    def __init__(self) -> None:
        self.level = 0.0
        self._at: float | None = None
        self._peaks: deque[tuple[float, int]] = deque()  # recent (time, workers), the largest first

    def observe(self, demand: float, now: float) -> int:
        """Take in the present demand, and return the number of workers wanted."""
        weight = 1.0 if self._at is None else -math.expm1((self._at - now) / _SMOOTHING_SECONDS)
        self.level, self._at = self.level + weight * (demand - self.level), now
        workers = max(math.ceil(round(self.level / _UTILISATION, 2)), int(demand > 0))
        while self._peaks and self._peaks[-1][1] <= workers:
            self._peaks.pop()
        self._peaks.append((now, workers))
        while now - self._peaks[0][0] > _SHRINK_SECONDS:
            self._peaks.popleft()
        return self._peaks[0][1]
