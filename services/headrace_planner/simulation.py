"""What all parts of a simulation share: its clock, and the record of what its clients saw."""

import heapq
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

Samples = Counter[float]  # seconds, and how often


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
