"""The gateway's side of metrics: it counts replies, reads the gauges, and writes a scrape in Prometheus's format."""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, product

from prometheus_client import generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.broker.records import Bounds, Survey
from headrace.lanes import adopters_of, workers_for
from headrace.messages import Load, Member, Wanted
from headrace.observability.metrics import catalog
from headrace.observability.metrics.catalog import METRICS, REDIS_UP, VALUES, Metric
from headrace.observability.metrics.counts import Counts, Distribution, Labels, Totals

_FIGURES = {
    "sequences": catalog.SEQUENCES,
    "pages": catalog.PAGES,
    "pages_used": catalog.PAGES_USED,
    "pages_cached": catalog.PAGES_CACHED,
}


class Gauges:
    """The present state of the deployment, summed so that no label names a process or a tenant."""

    def __init__(self) -> None:
        self.values: dict[Metric, dict[Labels, float]] = defaultdict(lambda: defaultdict(float))

    def add_members(self, members: Sequence[Member], wanted: Iterable[Wanted]) -> None:
        # A worker is a member for each of its models, and one more for the tasks that need none.
        processes = {(it.service, it.name if it.service == "worker" else it.id) for it in members}
        for service, number in Counter(service for service, _ in processes).items():
            self.values[catalog.MEMBERS][service,] = number
        self.values[catalog.CLIENTS][()] = sum(member.figures.get("clients", 0) for member in members)
        for worker in (member for member in members if member.service == "worker"):
            load = worker.load or Load()
            state = "loading" if not worker.ready else "draining" if load.draining else "ready"
            self.values[catalog.WORKERS][worker.model, load.role, state] += 1
            if worker.ready:
                self.values[catalog.PLACES][worker.model, load.role] += load.places
            for figure in _FIGURES.keys() & worker.figures.keys():
                self.values[_FIGURES[figure]][worker.model, load.role] += worker.figures[figure]
        for advice in wanted:
            self.values[catalog.WANTED][advice.model, advice.role] = advice.workers

    def add_queues(self, survey: Survey, members: Sequence[Member], bounds: Bounds) -> None:
        for queue in survey.queues:
            labels = queue.lane.task, queue.lane.model, queue.lane.priority
            self.values[catalog.WAITING][labels] += queue.waiting
            self.values[catalog.RUNNING][labels] += queue.running
            served = workers_for(queue.lane, members) or adopters_of(queue.lane, members)
            self.values[catalog.UNSERVED][labels] += 0 if served else queue.waiting
            self.values[catalog.OLDEST][labels] = max(self.values[catalog.OLDEST][labels], queue.oldest_seconds)
        for kind in catalog.VALUES["class"]:
            jobs, size = (survey.load.get(f"{kind}:{unit}", 0) for unit in ("jobs", "bytes"))
            self.values[catalog.QUEUE_FILL][kind,] = max(jobs / bounds.jobs, size / bounds.bytes)

    def add_batches(self, batches: Iterable[tuple[str, int]]) -> None:
        for status, rows_left in batches:
            self.values[catalog.BATCHES][status,] += 1
            self.values[catalog.ROWS_LEFT][()] += rows_left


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
    """Write the scrape for an outage. Totals are left out: zeros would look like a reset, and then like a burst."""
    return generate_latest(_Scrape([_plain(REDIS_UP, {(): 0})]))


@dataclass
class _Scrape(Collector):
    families: list[Family]

    def collect(self) -> Iterable[Family]:
        return self.families


def _expected(metric: Metric, members: Sequence[Member]) -> Iterator[Labels]:
    """Yield the series to show as 0 before they count, since `increase` misses the event that begins a series."""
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


def counting_replies(app: ASGIApp, counts: Counts) -> ASGIApp:
    """Wrap an app to count its replies by status and route template. A path would be the client's own text."""

    async def counting(scope: Scope, receive: Receive, send: Send) -> None:
        def forward(message: Message) -> Awaitable[None]:  # not a coroutine, which every chunk would pay for
            if message["type"] == "http.response.start":
                counts.new[_series(getattr(scope.get("route"), "path", "other"), message["status"])] += 1
            return send(message)

        await app(scope, receive, forward)

    return counting


@cache
def _series(route: str, code: int) -> str:
    return catalog.HTTP_REPLIES.series(route, str(code))
