"""Which workers a lane has. Pure: no I/O and no clock."""

from collections.abc import Collection, Iterable

from headrace.lanes import Lane
from headrace.messages import Member


def serves(worker: Member, lane: Lane) -> bool:
    """Whether the lane's jobs were accepted for this very kind of worker."""
    return (worker.model, worker.revision, worker.tasks.get(lane.task)) == (lane.model, lane.revision, lane.version)


def could_adopt(worker: Member, lane: Lane) -> bool:
    """Whether the lane is for an earlier task version, or another revision, of what this worker runs."""
    return worker.model == lane.model and worker.tasks.get(lane.task, 0) >= lane.version and not serves(worker, lane)


def orphaned(lane: Lane, members: Collection[Member]) -> bool:
    """A worker that is still loading may turn out to be of the lane's kind."""
    return not any(serves(member, lane) or (member.model == lane.model and not member.ready) for member in members)


def workers_for(lane: Lane, members: Iterable[Member]) -> list[Member]:
    """Those that would take the lane's jobs now."""
    return [it for it in members if it.ready and serves(it, lane) and not (it.load and it.load.draining)]
