"""The simulator against a real run of two workers, and what that run asks of Redis.

It times each worker's steps with `headrace measure`, both at once as they will run, and then plays the start of a trace
on real processes and on simulated ones. Exits 1 unless every figure is predicted within 20%. It starts its own Redis
and services, on loopback, and needs redis-server on PATH and an otherwise idle machine.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

import msgspec

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from driver import chunk_times, open_url

from headrace_cli.plan.inputs import read_trace
from headrace_planner.cluster import ROLES, Cluster, simulate
from headrace_planner.device import Device
from headrace_planner.simulation import Arrival, Outcome, percentile
from rig.stack import HEADRACE, MODEL, RedisServer, Stack, clean_environment, flags, free_port, wait_for

WORKER = {"model": MODEL, "threads": 1, "kv_cache_mb": 512, "batch_max_size": 8}
SEEDS = 9  # which worker wins a job is chance, so the prediction is the median of several runs
TOLERANCE = 0.2


def measured() -> list[Device]:
    command, env = [*HEADRACE, "measure", *flags(WORKER)], clean_environment()
    with ThreadPoolExecutor(2) as both:
        outputs = both.map(lambda _: subprocess.check_output(command, env=env), range(2))
        return [msgspec.json.decode(output, type=Device) for output in outputs]


def play(url: str, arrivals: list[Arrival]) -> Outcome:
    chance, start = random.Random(0), time.perf_counter()
    prompts = [chance.choices(range(1000, 20_000), k=it.prompt) for it in arrivals]

    def send(arrival: Arrival, prompt: Any) -> list[float]:
        time.sleep(max(0, start + arrival.at - time.perf_counter()))
        return chunk_times(url, MODEL, prompt, arrival.output)

    with ThreadPoolExecutor(len(arrivals)) as clients:
        streams = [times for times in clients.map(send, arrivals, prompts) if len(times) > 1]
    return Outcome(
        first=Counter(times[1] - times[0] for times in streams),
        gaps=Counter(after - before for times in streams for before, after in pairwise(times[1:])),
        whole=Counter(times[-1] - times[0] for times in streams),
        tokens=sum(it.output for it in arrivals),
        seconds=time.perf_counter() - start,
    )


def figures(outcome: Outcome) -> dict[str, float]:
    return {
        "tokens_per_s": outcome.tokens / outcome.seconds,
        "request_mean": fmean(outcome.whole.elements()),
        "request_p99": percentile(outcome.whole, 99),
        "first_mean": fmean(outcome.first.elements()),
        "first_p99": percentile(outcome.first, 99),
        "gap_mean": fmean(outcome.gaps.elements()),
        "gap_p99": percentile(outcome.gaps, 99),
    }


def status(url: str) -> dict[str, Any]:
    with open_url(f"{url}/v1/status") as reply:
        return json.load(reply)


def counters(redis: RedisServer, url: str) -> Counter[str]:
    time.sleep(1.2)  # for a heartbeat that has the latest steps
    steps = sum(worker["figures"].get("steps", 0) for worker in status(url)["workers"])
    with redis.client() as client:
        info = client.info("all")
    return Counter(
        steps=steps,
        seconds=time.monotonic(),
        scripts=info["cmdstat_evalsha"]["calls"],
        script_microseconds=info["cmdstat_evalsha"]["usec"],
        cpu_microseconds=1e6 * (info["used_cpu_sys"] + info["used_cpu_user"]),
        file_bytes=info["aof_current_size"],
    )


def compare(stack: Stack, layout: Any, arrivals: list[Arrival]) -> dict[str, Any]:
    roles = (ROLES[layout] * 2)[:2]
    redis, gateway = stack.redis(), stack.gateway()
    services = [gateway, stack.aggregator()]
    services += [stack.worker(role=role, tasks="completion", stream_hold_ms=0, **WORKER) for role in roles]
    if layout != "mixed":
        port = free_port()
        settings = flags({"redis_url": redis.url, "health_port": port})
        services.append(stack.run("controller", [*HEADRACE, "controller", *settings], f"http://127.0.0.1:{port}"))
    for service in services:
        service.ready()
    wait_for(lambda: sum(it["ready"] for it in status(gateway.url)["workers"]) == 2, "both workers")
    chunk_times(gateway.url, MODEL, "Hello.", 4)

    before, devices = counters(redis, gateway.url), measured()
    idle = counters(redis, gateway.url)
    real = figures(play(gateway.url, arrivals))
    busy = counters(redis, gateway.url) - idle
    idle -= before

    clusters = [Cluster(layout, Counter(roles), dict.fromkeys(roles, device)) for device in devices]
    runs = [figures(simulate(cluster, arrivals, seed)) for cluster in clusters for seed in range(SEEDS)]
    predicted = {name: median(run[name] for run in runs) for name in real}
    load = {name: it for name, it in busy.items() if name not in ("steps", "seconds")}
    return {
        "figures": {
            name: {"real": round(it, 3), "simulated": round(predicted[name], 3), "error": predicted[name] / it - 1}
            for name, it in real.items()
        },
        "steps": busy["steps"],
        "redis_a_step": {name: round(it / busy["steps"], 2) for name, it in load.items()},
        "redis_an_idle_second": {name: round(idle[name] / idle["seconds"], 2) for name in load},
        "devices": msgspec.to_builtins(devices),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--layout", choices=list(ROLES), default="mixed")
    parser.add_argument("--requests", type=int, default=40)
    parser.add_argument("--rate", type=float, default=3, help="requests a second")
    parser.add_argument("--shrink", type=int, default=2, help="divides the trace's lengths, to suit a CPU")
    options = parser.parse_args()
    trace = read_trace(options.trace, None, None, print)[: options.requests]
    pace, shrink = (len(trace) - 1) / trace[-1].at / options.rate, options.shrink
    arrivals = [Arrival(it.at * pace, max(it.prompt // shrink, 1), max(it.output // shrink, 2)) for it in trace]
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        report = compare(stack, options.layout, arrivals)
    print(json.dumps(report))
    raise SystemExit(any(abs(it["error"]) > TOLERANCE for it in report["figures"].values()))


if __name__ == "__main__":
    main()
