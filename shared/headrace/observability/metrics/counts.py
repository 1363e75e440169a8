"""What one service has counted, and how much of that Redis has."""

from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

from headrace.observability.metrics.catalog import Metric


class Addition(NamedTuple):
    number: int  # Redis takes each number once, so it can be sent again after a lost reply
    amounts: dict[str, float]


class Counts:
    def __init__(self) -> None:
        self.new: defaultdict[str, float] = defaultdict(int)  # by series
        self._unconfirmed: Addition | None = None
        self._additions = 0

    def addition(self) -> Addition | None:
        """The same one until it is confirmed. None if there is nothing to add."""
        if self.new and not self._unconfirmed:
            self._additions += 1
            self._unconfirmed = Addition(self._additions, dict(self.new))
            self.new.clear()
        return self._unconfirmed

    def confirm(self, addition: Addition | None) -> None:
        if addition is self._unconfirmed:
            self._unconfirmed = None


class Histogram:
    """A bucket is stored under its bound, so that a release with other bounds can still read it."""

    def __init__(self, counts: Counts, metric: Metric, *labels: str) -> None:
        series = metric.series(*labels)
        self._new, self._bounds = counts.new, metric.bounds
        self._buckets = [f"{series} le={bound}" for bound in (*metric.bounds, "inf")]
        self._sum = f"{series} le=sum"

    def observe(self, value: float, times: int = 1) -> None:
        self._new[self._buckets[bisect_left(self._bounds, value)]] += times
        self._new[self._sum] += value * times
