"""Which lanes a worker takes from and in what order, by the tenants' quotas. Pure: no I/O and no clock."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

from headrace.lanes import Lane, Waiting
from headrace.messages import PRIORITIES, Priority

OTHERS = "*"
_OUTPUT_COST = 2  # in input tokens, which are computed many to a step


@dataclass(frozen=True)
class Quotas:
    """What each tenant is entitled to, and what its tokens count for."""

    weights: Mapping[str, float] = field(default_factory=dict)
    rates: Mapping[str, float] = field(default_factory=dict)  # tokens a minute

    def weight(self, tenant: str) -> float:
        return self.weights.get(tenant) or self.weights.get(OTHERS, 1.0)

    def rate(self, tenant: str) -> float | None:
        return self.rates.get(tenant) or self.rates.get(OTHERS)

    def served(self, tenant: str, read: int, made: int) -> float:
        """What so many tokens of input and of output add to the tenant's counter."""
        return (read + _OUTPUT_COST * made) / self.weight(tenant)

    def owed(self, tenant: str, tokens: int) -> float:
        """The seconds that the tenant's rate takes to pay for them."""
        rate = self.rate(tenant)
        return 60 * tokens / rate if rate else 0.0


_SHARES = 16  # of a worker's places; each lower priority keeps one
_JOB_TOKENS = 256  # what a running job is expected to use yet, since tokens are counted only once they are stored
_BURST_SECONDS: dict[Priority, float] = {"high": 60, "normal": 60, "low": 30}  # a tenant's batch leaves its chat half


def plan(
    backlog: Mapping[Lane, Waiting],
    running: Mapping[Lane, int],
    places: int,
    quotas: Quotas,
    cache_full: Container[Priority] = (),
    overdue: Container[Lane] = (),
) -> list[tuple[Lane, int]]:
    """Decide how many places to fill from each lane.

    `running` counts places, and `backlog` has the lane that has gone longest unserved first.

    A priority has all the places that no higher one holds, so a worker that is full of lower work takes it at once.
    Under higher work it keeps a share. Apart from that share, a `cache_full` priority gets no place.
    A tenant does not wait for another that holds more than its share, so a priority may hold up to twice `places`.
    """
    held = Counter(running)
    wanted: Counter[Lane] = Counter()
    above = 0
    for priority in PRIORITIES:
        own = sum(jobs for lane, jobs in running.items() if lane.priority == priority)
        share = max(1, places // _SHARES) if above else 0
        room = max(0, share - own, 0 if priority in cache_full else places - above - own)
        lanes = {lane: waiting for lane, waiting in backlog.items() if lane.priority == priority}
        turns = _turns(lanes, held, quotas, overdue) if lanes else iter(())
        chosen = list(islice(turns, room))
        if lanes and own and places - above > 1:
            here = Counter(dict.fromkeys((lane.tenant for lane in lanes), 0))
            for lane, number in (held + Counter(chosen)).items():
                here.update({lane.tenant: number} if lane.priority == priority else {})
            owed = _within_share(turns, here, places - above, quotas, priority in cache_full)
            chosen += islice(owed, max(0, 2 * places - own - len(chosen)))
        wanted.update(chosen)
        held.update(chosen)
        above += own + len(chosen)
    return list(wanted.items())


def _within_share(
    turns: Iterator[Lane], here: Counter[str], places: int, quotas: Quotas, cache_full: bool
) -> Iterator[Lane]:
    """Yield the next turns, for as long as they go to tenants that others keep from their share of the places.

    `here` has each tenant that holds places or waits for one. With the cache full, a share is one place.
    """
    if len(here) < 2:
        return
    weights = sum(map(quotas.weight, here))
    shares = {tenant: 1 if cache_full else max(1, int(places * quotas.weight(tenant) / weights)) for tenant in here}
    if cache_full or any(here[tenant] > shares[tenant] for tenant in here):
        for lane in turns:
            if here[lane.tenant] >= shares[lane.tenant]:
                return
            here[lane.tenant] += 1
            yield lane


def _turns(
    backlog: Mapping[Lane, Waiting], held: Counter[Lane], quotas: Quotas, overdue: Container[Lane]
) -> Iterator[Lane]:
    """Yield the lanes of one priority in the order in which to take from them, once for each job.

    The next is that of the tenant that has been served the fewest tokens (the Virtual Token Counter), and among that
    tenant's lanes the one with the fewest jobs here. An overdue lane has one turn before all that.
    """
    priority = next(iter(backlog)).priority
    here, left = held.copy(), {lane: waiting.jobs for lane, waiting in backlog.items()}
    jobs: Counter[str] = Counter()
    for lane, number in held.items():
        jobs[lane.tenant] += number if lane.priority == priority else 0
    lanes: dict[str, list[Lane]] = defaultdict(list)
    for lane in backlog:
        if left[lane] > 0:
            lanes[lane.tenant].append(lane)
    late = {lane for lane in backlog if lane in overdue}

    def claim(tenant: str, order: int) -> tuple[bool, float, int, str]:
        served = max(backlog[lane].served for lane in lanes[tenant])
        expected = served + jobs[tenant] * _JOB_TOKENS / quotas.weight(tenant)
        return late.isdisjoint(lanes[tenant]), expected, order, tenant

    claims = sorted(claim(tenant, order) for order, tenant in enumerate(lanes))
    while claims:
        *_, order, tenant = heapq.heappop(claims)
        own = lanes[tenant]
        if jobs[tenant] >= _affordable(quotas.rate(tenant), max(backlog[lane].owed for lane in own), priority):
            continue
        lane = min(own, key=lambda lane: (lane not in late, here[lane]))
        yield lane
        late.discard(lane)
        here[lane] += 1
        jobs[tenant] += 1
        left[lane] -= 1
        if not left[lane]:
            own.remove(lane)
        if own:
            heapq.heappush(claims, claim(tenant, order))


def _affordable(rate: float | None, owed: float, priority: Priority) -> float:
    """How many jobs at once the rest of a tenant's burst pays for."""
    return math.inf if rate is None else (_BURST_SECONDS[priority] - owed) * rate / 60 / _JOB_TOKENS
