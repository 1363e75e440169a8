"""What logs and traces cost: the services' CPU time for a graph prompt, which is the cheapest request there is.

It starts its own services and collector, and needs redis-server on PATH.
"""

import argparse
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from driver import complete

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from rig.collector import Collector
from rig.stack import Process, Stack

PROMPT = "Edges: A -> B: 1, B -> C: 2, A -> C: 9. What is the shortest path from A to C?"


def start(stack: Stack, **settings: Any) -> list[Process]:
    services = [stack.gateway(**settings), stack.worker(tasks="graph", **settings), stack.aggregator(**settings)]
    return [service.ready() for service in services]


def cost(services: list[Process], requests: int) -> float:
    """Microseconds of CPU time a request."""

    def spent() -> float:
        return sum(sum(psutil.Process(service.pid).cpu_times()[:2]) for service in services)

    before = spent()
    with ThreadPoolExecutor(4) as clients:
        list(clients.map(lambda _: complete(services[0].url, prompt=PROMPT), range(requests)))
    return (spent() - before) / requests * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=1500)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Collector() as collector, Stack(Path(folder)) as stack:
        stack.redis(appendonly="no")
        stacks = {
            "--log-level warning": start(stack, namespace="quiet", log_level="warning"),
            "the defaults": start(stack, namespace="logged"),
            "--otlp-endpoint": start(stack, namespace="traced", otlp_endpoint=collector.url),
        }
        rounds = [{name: cost(it, options.requests) for name, it in stacks.items()} for _ in range(options.rounds)]
    for name in stacks:
        print(f"{name}: {statistics.median(each[name] for each in rounds):.0f} µs a request")


if __name__ == "__main__":
    main()
