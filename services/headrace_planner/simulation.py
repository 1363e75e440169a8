"""What all parts of a simulation share: the arrivals that it plays, its clock, and what its clients saw."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

Samples = Counter[float]  # seconds, and how often

_FEWEST = 500  # requests; a 99th percentile of fewer is mostly chance


class Unplannable(Exception):
    """The inputs do not go together. The message says why."""


class Arrival(NamedTuple):
    at: float  # seconds
    prompt: int  # tokens
    output: int


def rate_of(trace: Sequence[Arrival]) -> float:
    """Return a trace's requests a second."""
    if trace[-1].at == trace[0].at:
        raise Unplannable("all the trace's requests arrive at one moment, so it has no rate to plan for")
    return (len(trace) - 1) / (trace[-1].at - trace[0].at)


def busiest(trace: Sequence[Arrival], rate: float, seconds: float) -> list[Arrival]:
    """Scale the trace's clock to this mean rate, and return its densest stretch of about so many seconds."""
    own = rate_of(trace)
    count = max(math.ceil(rate * seconds), min(_FEWEST, len(trace)))
    period, rounds = len(trace) / own, -(-count // len(trace))
    played = [it._replace(at=it.at + turn * period) for turn in range(rounds) for it in trace]
    first = min(range(len(played) - count + 1), key=lambda at: played[at + count - 1].at - played[at].at)
    return [it._replace(at=(it.at - played[first].at) * own / rate) for it in played[first : first + count]]


@dataclass
class Outcome:
    first: Samples = field(default_factory=Counter)  # from a request's arrival to its first token
    gaps: Samples = field(default_factory=Counter)  # between its tokens
    whole: Samples = field(default_factory=Counter)  # from its arrival to its last token
    tokens: int = 0  # generated
    computed: int = 0  # prompts' tokens too, and those computed again
    seconds: float = 0.0
    handovers: int = 0
    migrations: int = 0
    preemptions: int = 0


def percentile(samples: Samples, percent: float) -> float:
    """Return a percentile by nearest rank, or 0 if there are no samples."""
    left = samples.total() * percent / 100
    for value in sorted(samples):
        if (left := left - samples[value]) <= 0:
            return value
    return 0.0


class Clock:
    """Simulated time, which jumps from one event to the next."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()

    def at(self, time: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._order), event))

    def run(self, going: Callable[[], bool]) -> None:
        while going():
            self.now, _, event = heapq.heappop(self._events)
            event()
