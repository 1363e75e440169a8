"""Searches for the smallest cluster that meets the goals."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from headrace.messages import Role
from headrace_planner.cluster import ROLES, Cluster, Layout, simulate
from headrace_planner.device import Device
from headrace_planner.simulation import Arrival, percentile, rate_of
from headrace_worker.engine.paged.runner import PAGE

_PRECISION = 0.03  # of a pool's size; chance moves the answer by as much


class Latency(NamedTuple):
    """In seconds, at one percentile."""

    first_token: float
    gap: float


@dataclass(frozen=True)
class Goals:
    latency: Latency
    percentile: float


@dataclass(frozen=True)
class Trial:
    cluster: Cluster
    latency: Latency
    met: bool


def attempt(cluster: Cluster, arrivals: list[Arrival], goals: Goals) -> Trial:
    outcome = simulate(cluster, arrivals)
    latency = Latency(percentile(outcome.first, goals.percentile), percentile(outcome.gaps, goals.percentile))
    met = latency.first_token <= goals.latency.first_token and latency.gap <= goals.latency.gap
    return Trial(cluster, latency, met)


def size(layout: Layout, devices: Mapping[Role, Device], arrivals: list[Arrival], goals: Goals, most: int) -> Trial:
    """Find the smallest cluster: grow all pools in proportion, then trim each. If `most` are too few, try that many."""
    trials: dict[tuple[int, ...], Trial] = {}

    def trial(workers: Mapping[Role, int]) -> Trial:
        if (key := tuple(workers.values())) not in trials:
            trials[key] = attempt(Cluster(layout, workers, devices), arrivals, goals)
        return trials[key]

    work = {role: busy_workers(role, devices[role], arrivals) for role in ROLES[layout]}

    def shared(total: int) -> dict[Role, int]:
        if layout != "split":
            return {"mixed": total}
        prefill = min(max(round(total * work["prefill"] / sum(work.values())), 1), total - 1)
        return {"prefill": prefill, "decode": total - prefill}

    # Below this a backlog grows for ever, however well a short run hides it.
    least = max(math.ceil(sum(work.values())), len(work))
    if least > most:
        found = trial(shared(most))
        return Trial(found.cluster, found.latency, met=False)
    low, high, growth = least, least, 0.25
    while not trial(shared(high)).met:
        if high == most:
            return trial(shared(high))
        low, high, growth = high + 1, min(math.ceil(high * (1 + growth)), most), growth * 2
    workers = shared(_fewest(low, high, lambda total: trial(shared(total)).met))

    def trim(role: Role) -> None:
        floor = max(1, least - (sum(workers.values()) - workers[role]))
        workers[role] = _fewest(floor, workers[role], lambda count: trial({**workers, role: count}).met)

    if len(workers) > 1:
        for role in sorted(workers, key=lambda role: -(devices[role].price or 0)):
            trim(role)
    return trial(workers)


def busy_workers(role: Role, device: Device, arrivals: list[Arrival]) -> float:
    """Estimate how many workers of this role the traffic would fill, if every step were as full as can be."""
    costs, chunk = device.costs, device.step_tokens
    prompt, output = fmean(it.prompt for it in arrivals), fmean(it.output - 1 for it in arrivals)
    per_token = costs.of([(0, chunk)]) / chunk - costs.per_pair * chunk / 2
    reading = prompt * per_token + costs.per_pair * fmean(it.prompt**2 / 2 for it in arrivals)
    context = fmean((it.output - 1) * (it.prompt + it.output / 2) for it in arrivals) / output if output else 1
    batch = max(1, min(device.places, chunk, int(device.pages * PAGE / context)))
    writing = output * costs.of([(context, 1)] * batch) / batch
    # In a mixed step, decoding shares the read of the weights that a prompt has already paid for.
    shared = min(prompt / chunk * costs.of([(0, 1)]), writing / 2)
    seconds = {"prefill": reading, "decode": writing, "mixed": reading + writing - shared}
    return seconds[role] * rate_of(arrivals)


def _fewest(low: int, high: int, enough: Callable[[int], bool]) -> int:
    """Bisect for the lowest count that is enough, given that `high` is."""
    while high - low > _PRECISION * high:
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle + 1, high)
    return high
