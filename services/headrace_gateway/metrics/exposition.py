"""Writes a scrape in Prometheus's text format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, product

from prometheus_client import generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from headrace.messages import Member
from headrace.observability.metrics.catalog import METRICS, REDIS_UP, VALUES, Metric
from headrace.observability.metrics.counts import Distribution, Labels, Totals
from headrace_gateway.metrics.gauges import Gauges


def exposition(totals: Totals, gauges: Gauges, members: Sequence[Member]) -> bytes:
    families = []
    for metric in METRICS.values():
        if metric.kind == "histogram":
            families.append(_histogram(metric, totals.histograms[metric]))
        else:
            values = {(): 1.0} if metric is REDIS_UP else totals.counters[metric] | gauges.values[metric]
            families.append(_plain(metric, dict.fromkeys(_expected(metric, members), 0.0) | values))
    return generate_latest(_Scrape(families))


def outage() -> bytes:
    """The totals are left out: zeros would look like a reset, and then like a burst of all that was ever counted."""
    return generate_latest(_Scrape([_plain(REDIS_UP, {(): 0})]))


@dataclass
class _Scrape(Collector):
    families: list[Family]

    def collect(self) -> Iterable[Family]:
        return self.families


def _expected(metric: Metric, members: Sequence[Member]) -> Iterator[Labels]:
    """The series that stand at 0 until they count, since `increase` misses the event with which a series begins."""
    if "role" in metric.labels:
        return
    served = [{"task": task, "model": member.model} for member in members for task in member.tasks]
    for known in [{}, *(it for it in served if it["model"] or "task" in metric.labels)]:
        yield from product(*([known[label]] if label in known else VALUES.get(label, ()) for label in metric.labels))


def _plain(metric: Metric, values: Mapping[Labels, float]) -> Family:
    kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
    family = kind(metric.exposed, metric.meaning, labels=metric.labels)
    for labels, value in sorted(values.items()):
        family.add_metric(labels, value)
    return family


def _histogram(metric: Metric, values: Mapping[Labels, Distribution]) -> Family:
    family = HistogramMetricFamily(metric.exposed, metric.meaning, labels=metric.labels)
    bounds = [*map(floatToGoString, metric.bounds), "+Inf"]
    for labels, found in sorted(values.items()):
        family.add_metric(labels, list(zip(bounds, accumulate(found["counts"]), strict=True)), found["sum"])
    return family
