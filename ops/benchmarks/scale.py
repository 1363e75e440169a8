"""Many waiting clients on one gateway, and the cost of queue operations behind a long backlog.

Exits 1 unless the clients need fewer than 20 Redis connections, and ten times the backlog costs at most 1.5 times as
much. It starts its own Redis and services, on loopback, and needs redis-server on PATH.
"""

import argparse
import asyncio
import json
import random
import resource
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable
from pathlib import Path
from typing import Any, TypeVar

import httpx
import psutil
import uvloop

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from headrace.broker.records import Bounds
from rig.queueing import connect, finish, submission, take
from rig.stack import RedisServer, Stack, until

T = TypeVar("T")

ROOMY = Bounds(jobs=1 << 30)


async def wait_as_client(port: int, number: int) -> bool:
    """Half of them stream. A bare socket, since thousands of httpx's cost more than the gateway does."""
    prompt = f"Edges: A -> B: {number + 1}. What is the shortest path from A to B?"
    body = json.dumps({"prompt": prompt, "stream": number % 2 == 1})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"Host: 127.0.0.1\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    reply = await reader.read()
    writer.close()
    return f"total weight of {number + 1}.".encode() in reply


async def waiting_clients(stack: Stack, clients: int, seconds: float) -> dict[str, Any]:
    """The clients wait because no worker runs yet, so every connection to Redis is the gateway's."""
    redis, gateway = stack.redis(), stack.gateway(no_worker_seconds=0).ready()
    process, broker, port = psutil.Process(gateway.pid), connect(redis.url), int(gateway.url.split(":")[2])
    idle, connections, start = process.memory_info().rss, 0, time.monotonic()

    async def all_queued() -> bool:
        nonlocal connections
        connections = max(
            connections, (await broker.client.redis.info("clients"))["connected_clients"] - 1
        )  # less ours
        return sum(queue.waiting for queue in (await broker.survey()).queues) == clients

    await all_queued()  # connect now, since the clients will keep this loop busy
    answers = asyncio.gather(*(wait_as_client(port, number) for number in range(clients)))
    await until(all_queued, "every client to be waiting", 300)
    each, queued_in = (process.memory_info().rss - idle) / clients / 1024, time.monotonic() - start

    # Long enough for the gateway's periodic work: keep-alives, checks of quiet requests, and the search for workers.
    busy, slowest, start = sum(process.cpu_times()[:2]), 0.0, time.monotonic()
    async with httpx.AsyncClient(base_url=gateway.url, trust_env=False) as probe:
        while time.monotonic() < start + seconds:
            slowest = max(slowest, (await probe.get("/health")).elapsed.total_seconds())
            await asyncio.sleep(0.05)
    busy = (sum(process.cpu_times()[:2]) - busy) / (time.monotonic() - start)
    if not await all_queued():
        raise SystemExit("some requests left the queue while their clients waited")
    await broker.close()
    stack.worker(tasks="graph"), stack.aggregator()
    return {
        "clients": clients,
        "answered": sum(await asyncio.wait_for(answers, 300)),
        "seconds_to_queue": round(queued_in, 1),
        "redis_connections": connections,
        "gateway_kb_each": round(each),
        "gateway_cores_while_waiting": round(busy, 2),
        "slowest_health_ms": round(slowest * 1000),
    }


class Backlog:
    """A Redis with so many requests of one job each, all in one lane, which stays that long while it is measured."""

    def __init__(self, server: RedisServer) -> None:
        self.broker = connect(server.url)
        self.uids: list[str] = []
        self.costs: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._chance = random.Random(1)

    async def fill(self, jobs: int) -> None:
        while left := jobs - len(self.uids):
            self.uids += await asyncio.gather(*(self._enqueue() for _ in range(min(left, 200))))

    async def measure(self, taken_at_most: int) -> None:
        self.uids += [await self._timed("enqueue", self._enqueue()), await self._enqueue()]
        [lease] = await self._timed("take", take(self.broker, "worker"))
        await finish(self.broker, "worker", lease)
        anywhere = self.uids.pop(self._chance.randrange(taken_at_most, len(self.uids)))
        if not await self._timed("abort", self.broker.abort(anywhere)):
            raise SystemExit("an abort found nothing to abort")

    async def _enqueue(self) -> str:
        return await self.broker.submit(submission(f"{self._chance.getrandbits(64):x}"), ROOMY)

    async def _timed(self, name: str, operation: Awaitable[T]) -> T:
        """The round trip could hide a script that grows, so Redis's own time for it counts too."""
        await self.broker.client.redis.config_resetstat()
        start = time.perf_counter()
        result = await operation
        self.costs[name, "round_trip"].append((time.perf_counter() - start) * 1e6)
        scripts = (await self.broker.client.redis.info("commandstats"))["cmdstat_evalsha"]
        self.costs[name, "in_redis"].append(scripts["usec"])
        return result


async def queue_costs(stack: Stack, jobs: int, rounds: int) -> dict[str, Any]:
    """Without the append-only file, whose constant cost would flatter the ratios. The two queues take turns."""
    short, long = (Backlog(stack.redis(appendonly="no")) for _ in range(2))
    await short.fill(jobs // 10)
    await long.fill(jobs)
    memory = (await long.broker.client.redis.info("memory"))["used_memory"]
    for _ in range(rounds):
        for backlog in (short, long):
            await backlog.measure(rounds)
    costs = {}
    for key in short.costs:
        few, many = (statistics.median(backlog.costs[key]) for backlog in (short, long))
        costs[" ".join(key)] = {"short": round(few), "long": round(many), "ratio": round(many / few, 2)}
    for backlog in (short, long):
        await backlog.broker.close()
    return {"backlogs": [jobs // 10, jobs], "redis_bytes_a_job": memory // jobs, "median_microseconds": costs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=30, help="how long the clients wait")
    parser.add_argument("--jobs", type=int, default=100_000, help="the long backlog; the short one is a tenth of it")
    parser.add_argument("--rounds", type=int, default=500)
    options = parser.parse_args()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, options.clients + 256), hard))

    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        waiting = uvloop.run(waiting_clients(stack, options.clients, options.seconds))
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        costs = asyncio.run(queue_costs(stack, options.jobs, options.rounds))
    print(json.dumps({"waiting": waiting, "queue": costs}, indent=2))
    flat = all(cost["ratio"] <= 1.5 for cost in costs["median_microseconds"].values())
    raise SystemExit(not (flat and waiting["answered"] == options.clients and waiting["redis_connections"] < 20))


if __name__ == "__main__":
    main()
