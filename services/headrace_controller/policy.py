"""All that the controller decides about one model. Pure: it is told the loads and the time, about once a second."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from headrace.messages import Load, Role
from headrace_controller.demand import Forecast, demand
from headrace_controller.migration import Migration, Pairing
from headrace_controller.pools import Pools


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
