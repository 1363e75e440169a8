"""All that the controller decides about one model. Pure: it is told the loads and the time, about once a second."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from statistics import fmean

from msgspec.structs import replace

from headrace.messages import Load, Role
from headrace_controller.demand import Forecast, demand, occupancy, prefill_load
from headrace_controller.migration import Migration, Pairing

_BACKED_UP, _CALM = 0.95, 0.5  # how full a pool is
_LEND_SECONDS, _RETURN_SECONDS, _RESIZE_SECONDS = 3.0, 10.0, 30.0  # how long each change's reason must hold
_SPARE = 0.75  # workers that a pool must have beyond its share; above a half, so that none goes to and fro
_SIDES: tuple[tuple[Role, Role], ...] = (("prefill", "decode"), ("decode", "prefill"))


@dataclass(frozen=True)
class Decision:
    roles: dict[str, Role]  # of every worker
    migrations: list[Migration]  # to begin now
    wanted: dict[Role, int]


class Policy:
    def __init__(self) -> None:
        self._forecasts: dict[Role, Forecast] = defaultdict(Forecast)
        self._pools = Pools()
        self._pairing = Pairing()

    def decide(self, loads: Mapping[str, Load], waiting: int, now: float) -> Decision:
        """Decide roles, migrations and scale. `loads` has the ready workers by id; `waiting` jobs are in Redis."""
        needs = demand(loads.values(), waiting)
        wanted = {role: self._forecasts[role].observe(need, now) for role, need in needs.items()}
        given = self._pools.roles(loads, waiting, {role: self._forecasts[role].level for role in needs}, now)
        roles = {worker: given.get(worker, load.role) for worker, load in loads.items()}
        assigned = {worker: replace(load, role=roles[worker]) for worker, load in loads.items()}
        return Decision(roles, self._pairing.migrations(assigned, now), wanted)


class Pools:
    """Sizes a model's prefill and decode pools, and lends their workers to the mixed pool, whose own stay mixed."""

    def __init__(self) -> None:
        self._homes: dict[str, Role] = {}
        self._lent: set[str] = set()
        self._since: dict[Hashable, float] = {}

    def roles(
        self, loads: Mapping[str, Load], waiting: int, demand: Mapping[Role, float], now: float
    ) -> dict[str, Role]:
        """Return the role of each prefill or decode worker. `demand` is smoothed; `waiting` jobs are still in Redis."""
        split = {worker: load for worker, load in loads.items() if load.started_as != "mixed" and not load.draining}
        self._homes = {worker: self._homes.get(worker) or _home_of(load) for worker, load in split.items()}
        self._lent &= split.keys()
        for side, other in _SIDES:
            self._lend(split, waiting, side, other, now)
            self._resize(split, demand, side, other, now)
        return {worker: "mixed" if worker in self._lent else home for worker, home in self._homes.items()}

    def _lend(self, loads: Mapping[str, Load], waiting: int, side: Role, other: Role, now: float) -> None:
        """Make a worker of the `other` pool mixed while `side` is backed up, and give it back once that is calm."""
        lent = [worker for worker in self._pool(other) if worker in self._lent]
        spare = [worker for worker in self._pool(other) if worker not in self._lent]
        own = [loads[worker] for worker in self._pool(side)]
        if side == "decode":
            full = fmean(map(occupancy, own)) if own else 0.0
        else:
            full = fmean(map(prefill_load, own)) + waiting / sum(load.places for load in own) if own else 0.0
        if self._lasted(("lend", side), bool(spare) and full >= _BACKED_UP, _LEND_SECONDS, now):
            self._lent.add(_idlest(spare, loads))
        if self._lasted(("return", side), bool(lent) and full < _CALM, _RETURN_SECONDS, now):
            self._lent.remove(_idlest(lent, loads))

    def _resize(
        self, loads: Mapping[str, Load], demand: Mapping[Role, float], side: Role, other: Role, now: float
    ) -> None:
        """Move a worker to `side` for good if its share of the demand calls for one. Each pool keeps at least one."""
        pool, donors = self._pool(side), self._pool(other)
        ours, theirs = demand.get(side, 0.0), demand.get(other, 0.0)
        pressed = ours > _CALM * len(pool) and len(loads) * ours / (ours + theirs) >= len(pool) + _SPARE
        if self._lasted(("resize", side), len(donors) > 1 and (pressed or not pool), _RESIZE_SECONDS, now):
            worker = _idlest([worker for worker in donors if worker in self._lent] or donors, loads)
            self._homes[worker] = side
            self._lent.discard(worker)

    def _pool(self, home: Role) -> list[str]:
        return [worker for worker, its in self._homes.items() if its == home]

    def _lasted(self, reason: Hashable, holds: bool, seconds: float, now: float) -> bool:
        """Whether the reason has now held for `seconds` without a break. Each time it has, the count starts again."""
        if holds and now - self._since.setdefault(reason, now) < seconds:
            return False
        self._since.pop(reason, None)
        return holds


def _home_of(load: Load) -> Role:
    """Return the pool that a worker belongs to, so that a controller that takes over keeps the pools as they are."""
    return load.started_as if load.role == "mixed" else load.role


def _idlest(workers: list[str], loads: Mapping[str, Load]) -> str:
    return min(workers, key=lambda worker: prefill_load(loads[worker]) + occupancy(loads[worker]))
