"""Counters and histograms: what one service has counted, and the deployment's totals as Redis holds them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, TypedDict, TypeVar
from urllib.parse import unquote

from headrace.observability.metrics.catalog import METRICS, Metric

T = TypeVar("T")
Labels = tuple[str, ...]  # the values, in the metric's order


class Addition(NamedTuple):
    number: int  # Redis takes each number once, so it can be sent again after a lost reply
    amounts: dict[str, float]


class Counts:
    def __init__(self) -> None:
        self.new: defaultdict[str, float] = defaultdict(int)  # by series
        self._unconfirmed: Addition | None = None
        self._additions = 0

    def addition(self) -> Addition | None:
        """Return what to add to the totals in Redis, or None. It is the same addition until `confirm` is called."""
        if self.new and not self._unconfirmed:
            self._additions += 1
            self._unconfirmed = Addition(self._additions, dict(self.new))
            self.new.clear()
        return self._unconfirmed

    def confirm(self, addition: Addition | None) -> None:
        if addition is self._unconfirmed:
            self._unconfirmed = None


class Histogram:
    """Counts observations. A bucket is stored under its bound, so that a release with other bounds can read it."""

    def __init__(self, counts: Counts, metric: Metric, *labels: str) -> None:
        series = metric.series(*labels)
        self._new, self._bounds = counts.new, metric.bounds
        self._buckets = [f"{series} le={bound}" for bound in (*metric.bounds, "inf")]
        self._sum = f"{series} le=sum"

    def observe(self, value: float, times: int = 1) -> None:
        self._new[self._buckets[bisect_left(self._bounds, value)]] += times
        self._new[self._sum] += value * times


class Distribution(TypedDict):
    bounds: list[float]
    counts: list[int]  # for each bucket, not cumulative; the last is for values beyond all bounds
    sum: float


class Totals:
    def __init__(self, time: float, stored: Mapping[str, str]) -> None:
        """Parse the totals in Redis, leaving out the metrics that this release does not know."""
        self.time = time  # by Redis's clock
        self.counters: dict[Metric, dict[Labels, float]] = defaultdict(dict)
        self.histograms: dict[Metric, dict[Labels, Distribution]] = defaultdict(dict)
        for series, amount in stored.items():
            name, *words = series.split(" ")
            given = {label: unquote(value) for label, _, value in (word.partition("=") for word in words)}
            if not (metric := METRICS.get(name)) or ("le" in given) != bool(metric.bounds):
                continue
            labels = tuple(given.get(label, "") for label in metric.labels)
            if not metric.bounds:
                self.counters[metric][labels] = self.counters[metric].get(labels, 0) + float(amount)
                continue
            found = self.histograms[metric].setdefault(labels, _empty(metric))
            if given["le"] == "sum":
                found["sum"] += float(amount)
            else:
                found["counts"][bisect_left(metric.bounds, float(given["le"]))] += round(float(amount))

    def count(self, metric: Metric, **wanted: str | Labels) -> int:
        """Sum the series whose labels have the wanted value, or one of the wanted values."""
        return round(sum(_chosen(metric, self.counters[metric], wanted)))

    def distribution(self, metric: Metric, **wanted: str | Labels) -> Distribution:
        whole = _empty(metric)
        for part in _chosen(metric, self.histograms[metric], wanted):
            whole["counts"] = [ours + its for ours, its in zip(whole["counts"], part["counts"], strict=True)]
            whole["sum"] += part["sum"]
        return whole


def _chosen(metric: Metric, series: Mapping[Labels, T], wanted: Mapping[str, str | Labels]) -> list[T]:
    allowed = {metric.labels.index(label): (it,) if isinstance(it, str) else it for label, it in wanted.items()}
    return [value for labels, value in series.items() if all(labels[at] in values for at, values in allowed.items())]


def _empty(metric: Metric) -> Distribution:
    return {"bounds": list(metric.bounds), "counts": [0] * (len(metric.bounds) + 1), "sum": 0.0}
