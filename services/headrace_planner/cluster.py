"""Plays arrivals on a cluster of simulated workers, under the real controller's policy."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

from headrace.messages import Role
from headrace_controller.policy import Policy
from headrace_planner.device import Device
from headrace_planner.engine import Job
from headrace_planner.simulation import Arrival, Outcome, Unplannable
from headrace_planner.worker import RANK, Worker, World
from headrace_worker.engine.paged.runner import PAGE
from headrace_worker.engine.paged.state import SequenceState

Layout = Literal["mixed", "migrating", "split"]  # all but the first have a controller
ROLES: dict[Layout, tuple[Role, ...]] = {"mixed": ("mixed",), "migrating": ("mixed",), "split": ("prefill", "decode")}

_HEARTBEAT_SECONDS = 1.0


@dataclass(frozen=True)
class Cluster:
    layout: Layout
    workers: Mapping[Role, int]
    devices: Mapping[Role, Device]

    def total(self, figure: Literal["price", "watts"]) -> float | None:
        each = [(getattr(self.devices[role], figure), count) for role, count in self.workers.items()]
        return None if any(value is None for value, _ in each) else sum(value * count for value, count in each)


def simulate(cluster: Cluster, arrivals: list[Arrival], seed: int = 0) -> Outcome:
    longest = max(it.prompt + it.output for it in arrivals)
    for device in (cluster.devices[role] for role in cluster.workers):
        if longest > device.pages * PAGE:
            raise Unplannable(
                f"a request of {longest} tokens does not fit the {device.pages * PAGE} that {device.name} can cache "
                f"beside {device.model}; choose a larger device or a smaller model"
            )
    return _Run(cluster, arrivals, random.Random(seed)).outcome()


class _Run:
    def __init__(self, cluster: Cluster, arrivals: list[Arrival], chance: random.Random) -> None:
        self._world = world = World(unfinished=len(arrivals))
        self._chance, self._policy = chance, Policy()
        self._roles: dict[str, Role] = {}
        self._orders: dict[str, tuple[Worker, int]] = {}
        for role, count in cluster.workers.items():
            for name in (f"{role}-{number}" for number in range(count)):
                worker = world.workers[name] = Worker(name, role, cluster.devices[role], world)
                world.loads[name] = worker.load()
        for worker in world.workers.values():
            worker.follow(worker.role, world.loads)
            world.clock.at(chance.random() * _HEARTBEAT_SECONDS, partial(self._beat, worker))
        if cluster.layout != "mixed":
            world.clock.at(0, self._direct)
        for number, arrival in enumerate(arrivals):
            world.clock.at(arrival.at, partial(self._arrive, number, arrival))

    def outcome(self) -> Outcome:
        world = self._world
        world.clock.run(lambda: world.unfinished > 0)
        world.outcome.seconds = world.clock.now
        world.outcome.preemptions = sum(worker.engine.scheduler.preemptions for worker in world.workers.values())
        return world.outcome

    def _arrive(self, number: int, arrival: Arrival) -> None:
        """Queue a request, and let the workers with room race for it in random order."""
        queue = self._world.queue
        queue.append(Job(str(number), arrival, SequenceState([number] * arrival.prompt, RANK)))  # no two share a prefix
        rivals = [worker for worker in self._world.workers.values() if worker.has_room]
        while queue and rivals:
            rivals.pop(self._chance.randrange(len(rivals))).take()

    def _beat(self, worker: Worker) -> None:
        world = self._world
        world.loads[worker.name] = worker.load()
        worker.follow(self._roles.get(worker.name, worker.role), world.loads)
        if order := self._orders.pop(worker.name, None):
            worker.migrate(*order)
        world.clock.at(world.clock.now + _HEARTBEAT_SECONDS, partial(self._beat, worker))

    def _direct(self) -> None:
        world = self._world
        decision = self._policy.decide(world.loads, len(world.queue), world.clock.now)
        self._roles = decision.roles
        self._orders |= {move.source: (world.workers[move.target], move.jobs) for move in decision.migrations}
        world.clock.at(world.clock.now + _HEARTBEAT_SECONDS, self._direct)
