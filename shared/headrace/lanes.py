"""A lane is one Redis stream of jobs that any of the same workers can take."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import cast
from urllib.parse import quote, unquote

from headrace.messages import FORMAT, PRIORITIES, Priority


@dataclass(frozen=True)
class Lane:
    task: str
    version: int
    model: str  # empty, like the revision, for a task that needs none
    revision: str
    priority: Priority
    tenant: str

    @property
    def rank(self) -> int:
        """Its priority as engines take it: lower goes first."""
        return PRIORITIES.index(self.priority)

    @cached_property
    def name(self) -> str:
        parts = (FORMAT, self.priority, self.task, self.version, self.model, self.revision, self.tenant)
        return ":".join(quote(str(part)) for part in parts)


@dataclass(frozen=True, slots=True)
class Waiting:
    """A lane's jobs that nobody holds, and how its tenant stands."""

    jobs: int
    served: float = 0.0  # the tenant's counter for this model and priority
    owed: float = 0.0  # seconds until the tenant's rate limit has paid for all that it has used


@lru_cache(maxsize=4096)
def lane_named(name: str) -> Lane | None:
    """None for a lane of another format, which this release leaves alone."""
    if not name.startswith(f"{FORMAT}:"):
        return None
    _, priority, task, version, model, revision, tenant = map(unquote, name.split(":"))
    return Lane(task, int(version), model, revision, cast(Priority, priority), tenant)
