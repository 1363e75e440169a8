"""The simulator, on devices whose numbers are round enough to work out by hand."""

import random
from collections.abc import Sequence
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import pytest
from msgspec.structs import replace

from headrace_planner import cluster, engine
from headrace_planner.cluster import Cluster, Layout, simulate
from headrace_planner.device import SHAPES, Costs, Device, derive, measure_costs
from headrace_planner.simulation import Arrival, busiest, percentile, rate_of
from headrace_planner.sizing import Goals, Latency, attempt, size
from headrace_planner.worker import World
from headrace_worker.engine.paged.runner import Span

# A step takes 10 ms, and 1 ms for each token.
COSTS = Costs(by_tokens=[(1, 0.011), (100, 0.11)])
TOY = Device(name="toy", model="m", costs=COSTS, pages=2000, page_bytes=1000, step_tokens=100, places=8, price=1)


def of(layout: Layout, device: Device = TOY, **workers: int) -> Cluster:
    return Cluster(layout, workers, dict.fromkeys(workers, device))


def traffic(requests: int, rate: float, output: int = 80) -> list[Arrival]:
    chance = random.Random(0)
    times = sorted(chance.uniform(0, requests / rate) for _ in range(requests))
    return [Arrival(at, chance.randint(1, 400), chance.randint(1, output)) for at in times]


def test_a_lone_request_waits_out_the_window_and_its_chunks() -> None:
    outcome = simulate(of("mixed", mixed=1), [Arrival(5, 250, 41)])
    first = 0.01 + 0.11 + 0.11 + 0.06
    assert list(outcome.first) == pytest.approx([first])
    assert list(outcome.gaps.elements()) == pytest.approx([0.011] * 40)
    assert outcome.seconds == pytest.approx(5 + first + 40 * 0.011)


def test_strides_change_nothing(monkeypatch: pytest.MonkeyPatch) -> None:
    quick = simulate(of("mixed", mixed=2), traffic(60, 4))
    monkeypatch.setattr(engine, "LONGEST_STRIDE", 1)
    slow = simulate(of("mixed", mixed=2), traffic(60, 4))
    for name in ("first", "gaps", "whole"):
        assert sorted(getattr(quick, name).elements()) == pytest.approx(sorted(getattr(slow, name).elements()))


@pytest.mark.parametrize(
    ("layout", "workers", "moves"),
    [("migrating", {"mixed": 4}, "migrations"), ("split", {"prefill": 2, "decode": 2}, "handovers")],
)
def test_short_of_pages_every_token_is_made_once_and_no_page_leaks(
    layout: Layout, workers: dict[str, int], moves: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    worlds: list[World] = []
    monkeypatch.setattr(cluster, "World", lambda **given: worlds.append(World(**given)) or worlds[0])
    arrivals = traffic(150, 1.5, output=900)
    outcome = simulate(of(layout, replace(TOY, pages=120, link=0.01), **workers), arrivals)
    assert outcome.preemptions and getattr(outcome, moves)
    assert outcome.first.total() == outcome.whole.total() == len(arrivals)
    assert outcome.gaps.total() == sum(it.output - 1 for it in arrivals)
    assert [worker.engine.scheduler.pool.used for worker in worlds[0].workers.values()] == [0] * 4


def test_splitting_steadies_streams_and_computes_nothing_twice() -> None:
    arrivals = traffic(80, 1.5)
    mixed, split = simulate(of("mixed", mixed=2), arrivals), simulate(of("split", prefill=1, decode=1), arrivals)
    assert percentile(split.gaps, 99) < percentile(mixed.gaps, 99) / 2
    assert split.computed == mixed.computed == sum(it.prompt + it.output - 1 for it in arrivals)


def test_a_slow_link_keeps_streams_beside_the_prompts() -> None:
    quick, slow = (
        simulate(of("split", replace(TOY, link=link), prefill=1, decode=1), traffic(80, 1.5)) for link in (10, 1e-4)
    )
    assert slow.handovers < quick.handovers
    assert fmean(slow.gaps.elements()) > fmean(quick.gaps.elements())


@pytest.mark.parametrize(("layout", "gap"), [("mixed", 0.2), ("split", 0.05)])
def test_the_size_found_meets_the_goals_and_has_no_worker_to_spare(layout: Layout, gap: float) -> None:
    arrivals, goals = traffic(120, 12), Goals(Latency(0.8, gap), 95)
    devices = dict.fromkeys(cluster.ROLES[layout], TOY)
    found = size(layout, devices, arrivals, goals, most=64)
    assert found.met and found.cluster.total("price") == sum(found.cluster.workers.values())
    for role, count in found.cluster.workers.items():
        assert not attempt(Cluster(layout, {**found.cluster.workers, role: count - 1}, devices), arrivals, goals).met


def test_a_short_run_does_not_hide_a_backlog_that_would_grow_for_ever() -> None:
    arrivals, lax = [Arrival(at / 10, 500, 1) for at in range(20)], Goals(Latency(100, 100), 99)
    assert size("mixed", {"mixed": TOY}, arrivals, lax, most=64).cluster.workers == {"mixed": 6}  # 10 x 0.55 s
    assert not size("mixed", {"mixed": TOY}, arrivals, lax, most=5).met


def test_the_busiest_stretch_is_played_and_a_short_trace_repeats() -> None:
    times = [*range(1000), *(1000 + at / 10 for at in range(500)), *range(1051, 2000)]
    trace = [Arrival(at, number + 1, 1) for number, at in enumerate(times)]
    played = busiest(trace, 2 * rate_of(trace), 60)
    assert (len(played), played[0].prompt, rate_of(played)) == (500, 1001, pytest.approx(20))
    assert [it.at for it in busiest(trace[:3], 2, 4)] == [at / 2 for at in range(8)]


def test_derived_costs_follow_the_roofline() -> None:
    device = derive("h100", "Qwen/Qwen3-8B", SHAPES["Qwen/Qwen3-8B"])  # 6.95 billion weights, and 0.62 for the logits
    assert device.page_bytes == 16 * 36 * 2 * 8 * 128 * 2
    assert device.costs.of([(0, 1)]) == pytest.approx(2 * 7.57e9 / (3.35e12 * 0.75) + 0.001, rel=0.01)
    arithmetic = 2048 * 2 * 6.95e9 + 4 * 36 * 4096 * 2048**2 / 2
    assert device.costs.of([(0, 2048)]) == pytest.approx(arithmetic / (989e12 * 0.6) + 0.001, rel=0.01)


def test_measuring_recovers_a_known_cost_despite_a_stall() -> None:
    truth = Costs(by_tokens=[(1, 0.02), (4, 0.02), (128, 0.4)], per_sequence=1e-3, per_cached=2e-6, per_pair=5e-7)
    elapsed = [0.0]

    def step(spans: Sequence[Span]) -> Any:
        elapsed.append(truth.of([(it.start, len(it.tokens)) for it in spans]) + (len(elapsed) == 5))
        return SimpleNamespace(logits=lambda index: None)

    model = SimpleNamespace(pages=1000, launch=step, copy_page=lambda source, target: None)
    found = measure_costs(model, 128, rounds=3, clock=lambda: sum(elapsed))
    for spans in ([(900, 1)] * 20, [(2000, 100), (30, 1)], [(0, 3)]):
        assert found.of(spans) == pytest.approx(truth.of(spans), rel=0.01)
