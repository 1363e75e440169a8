"""The present state of the deployment, summed so that no label names a process or a tenant."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from headrace.broker.records import Bounds, Survey
from headrace.fleet import Wanted
from headrace.lanes import heirs_to, workers_for
from headrace.messages import Load, Member
from headrace.observability.metrics import catalog
from headrace.observability.metrics.catalog import Metric
from headrace.observability.metrics.counts import Labels

_FIGURES = {
    "sequences": catalog.SEQUENCES,
    "pages": catalog.PAGES,
    "pages_used": catalog.PAGES_USED,
    "pages_cached": catalog.PAGES_CACHED,
}


class Gauges:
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
            served = workers_for(queue.lane, members) or heirs_to(queue.lane, members)
            self.values[catalog.UNSERVED][labels] += 0 if served else queue.waiting
            self.values[catalog.OLDEST][labels] = max(self.values[catalog.OLDEST][labels], queue.oldest_seconds)
        for kind in catalog.VALUES["class"]:
            jobs, size = (survey.load.get(f"{kind}:{unit}", 0) for unit in ("jobs", "bytes"))
            self.values[catalog.QUEUE_FILL][kind,] = max(jobs / bounds.jobs, size / bounds.bytes)

    def add_batches(self, batches: Iterable[tuple[str, int]]) -> None:
        for status, rows_left in batches:
            self.values[catalog.BATCHES][status,] += 1
            self.values[catalog.ROWS_LEFT][()] += rows_left
