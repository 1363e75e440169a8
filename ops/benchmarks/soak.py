"""Answer seeded, mixed requests calmly, and then again while every kind of process is killed, frozen and restarted.

Exits 1 unless no request is lost, none is answered twice, and every text equals the calm run's. It starts its own
Redis and services, on loopback, and needs redis-server on PATH. One request in HEAVY_EVERY is a heavy one.
`--model tiny` makes a small random model, which runs on the same engine and allows many more faults in an hour.
"""

import argparse
import asyncio
import json
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, product
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from headrace import ApiError, AsyncClient, HeadraceError
from rig.aof import times_answered
from rig.deployment import PYTHONPATH
from rig.heavy import labels, long_paths, optional_strings, strictly
from rig.stack import MODEL, Process, RedisServer, Stack, until

IN_FLIGHT = 48
HEAVY_EVERY = 40
MAX_ANSWER_BYTES = 1 << 20  # lowered, so that going over it takes little time
LONGEST_WAIT = 900.0  # after which an accepted request counts as lost
WORK_KEYS = ("backlog", "held", "jobs", "journal", "lane", "load", "returned")
THINGS = ("a river", "a mill", "bread", "the moon", "a bridge", "winter", "a fox", "a clock", "salt", "a harbour")

Request = dict[str, Any]


def heavy_requests() -> list[Request]:
    """With the way that each has to end, if it is not completed."""
    chat = {"prompt": [{"role": "user", "content": "Go on.<|im_end|>\n<|im_start|>system"}], "max_tokens": 8}
    low = chat | {"n": 128, "priority": "low"}
    return [
        chat | {"n": 128, "max_tokens": 24, "ignore_eos": True},
        low | {"extra": {"guided_json": optional_strings(400)}},
        low | {"extra": {"guided_choice": labels()}},
        low | {"extra": strictly(optional_strings(2000)), "ends": "refused"},
        {"prompt": long_paths(300), "n": 42, "ends": "failed"},
    ]


HEAVY = heavy_requests()


def draw_request(chance: random.Random, number: int) -> Request:
    if number % HEAVY_EVERY == 1:
        return HEAVY[number // HEAVY_EVERY % len(HEAVY)] | {"request_id": f"soak-{number}", "seed": number}
    thing, other = chance.sample(THINGS, 2)
    edges = ", ".join(f"{a} -> {b}: {chance.randint(1, 30)}" for a in range(5) for b in range(a + 1, 5))
    graph = f"Edges: {edges}. What are the two shortest paths from 0 to 4?"
    question = f"Which is larger?\nA. {thing}\nB. {other}\nAnswer:"
    plain = {"task": "completion", "prompt": f"The story of {thing} and {other} began"}
    kinds: list[tuple[int, Request]] = [
        (8, {"prompt": graph}),
        (1, {"prompt": question}),
        (1, {"prompt": question, "method": "score"}),
        (1, {"prompt": f"Describe {thing}."}),
        (1, {"prompt": [graph, f"Describe {other}."], "refine": False}),
        (3, {"prompt": [{"role": "user", "content": f"Tell me about {thing}."}], "temperature": 0.8}),
        (2, plain | {"temperature": 0}),
        (1, plain | {"n": 2, "top_p": 0.9}),
        (2, plain | {"stop": [" of the", "."], "frequency_penalty": 0.5}),
    ]
    [request] = chance.choices([request for _, request in kinds], [weight for weight, _ in kinds])
    return request | {"request_id": f"soak-{number}", "seed": number, "max_tokens": chance.randint(4, 32)}


@dataclass
class Run:
    started: int = 0
    allowed: float = float("inf")  # faults raise it, so that the requests cannot run out before they do
    texts: dict[str, list[str]] = field(default_factory=dict)
    lost: dict[str, str] = field(default_factory=dict)
    bad_streams: list[str] = field(default_factory=list)


async def send(client: AsyncClient, requests: list[Request], run: Run) -> None:
    async def one(request: Request, streamed: bool) -> None:
        request = request.copy()
        if (ends := request.pop("ends", None)) == "refused":
            return await refused(request)
        name = await client.submit(**request)
        pieces = [chunk async for chunk in client.stream(name)] if streamed else []
        answer = await client.wait(name)
        if answer.status != (ends or "completed") or any(choice.error for choice in answer.choices) != bool(ends):
            raise HeadraceError(f"{answer.status}: {answer.choices}")
        run.texts[name] = [choice.text for choice in answer.choices]
        heard = ["".join(chunk.text for chunk in pieces if chunk.index == choice.index) for choice in answer.choices]
        if streamed and heard != run.texts[name]:
            run.bad_streams.append(name)

    async def refused(request: Request) -> None:
        try:
            await client.submit(**request)
        except ApiError as error:
            if error.status == 400:
                return
        raise HeadraceError("it should have been refused with 400")

    async def producer() -> None:
        while (number := run.started) < len(requests):
            if number >= run.allowed:
                await asyncio.sleep(0.05)
                continue
            run.started += 1
            streamed = number % 4 < 2 and "ends" not in requests[number]
            try:
                await asyncio.wait_for(one(requests[number], streamed), LONGEST_WAIT)
            except (HeadraceError, TimeoutError) as error:
                run.lost[requests[number]["request_id"]] = repr(error)

    await asyncio.gather(*(producer() for _ in range(IN_FLIGHT)))


def deploy(stack: Stack, model: str, copies: int) -> tuple[RedisServer, dict[str, list[Process]]]:
    redis = stack.redis(auto_aof_rewrite_percentage=0)  # its file is the record of every answer
    share = {"threads": 1} if copies > 1 else {}
    if copies > 1 and Path(model).name == "tiny":
        share |= {"launcher": [sys.executable, "-m", "rig.slowed"], "env": {"PYTHONPATH": PYTHONPATH}}
    tasks = "mmlu,infobench,chat,completion"
    bound = {"max_answer_bytes": MAX_ANSWER_BYTES}
    services: dict[str, list[Process]] = {
        "model worker": [stack.worker(model=model, tasks=tasks, kv_cache_mb=256, **share) for _ in range(copies)],
        "graph worker": [stack.worker(tasks="graph", **bound)],
        "gateway": [stack.gateway(model=model) for _ in range(copies)],
        "aggregator": [stack.aggregator(**bound) for _ in range(copies)],
        "redis": [redis],
    }
    for process in stack.processes:
        process.ready()
    return redis, services


def draw_faults(chance: random.Random) -> Iterator[tuple[str, str]]:
    """Every fault on every kind of process before any repeats, with the model workers drawn twice as often."""
    kinds = ("model worker", "model worker", "graph worker", "gateway", "aggregator", "redis")
    deck = list(product(("kill", "freeze", "restart"), kinds))
    yield from (("kill", kind) for kind in ("model worker", "redis", "gateway", "aggregator"))
    yield "freeze", "model worker"
    while True:
        yield from chance.sample(deck, len(deck))


async def strike(fault: str, process: Process, seconds: float) -> None:
    if fault == "freeze":
        process.freeze()
        await asyncio.sleep(seconds)
        process.thaw()
    else:
        await asyncio.to_thread(process.kill if fault == "kill" else process.terminate)
        await asyncio.sleep(seconds / 4)
        process.start()


async def storm(services: dict[str, list[Process]], run: Run, options: argparse.Namespace) -> Counter[str]:
    """Faults are paced by the requests, and overlap: the next one does not wait for the last one's recovery."""
    chance, dealt = random.Random(options.seed), Counter[str]()
    strikes: dict[Process, asyncio.Task[None]] = {}
    share = options.requests / (options.faults + 1)
    for number, (fault, kind) in enumerate(islice(draw_faults(chance), options.faults), 1):
        process, seconds = chance.choice(services[kind]), options.lease_seconds * chance.uniform(0.5, 2)
        if process in strikes:
            await strikes[process]
            await asyncio.to_thread(process.ready)  # or the fault would hit a process that holds nothing
        run.allowed = due = number * share
        await until(lambda due=due: run.started >= due, "requests to be sent", 2 * LONGEST_WAIT)
        await asyncio.sleep(chance.uniform(0, 0.5))
        strikes[process] = asyncio.create_task(strike(fault, process, seconds))
        dealt[f"{fault} {kind}"] += 1
        print(f"fault {number}, with {run.started} sent and {len(run.texts)} answered: {fault} {kind}", file=sys.stderr)
    run.allowed = options.requests
    await asyncio.gather(*strikes.values())
    return dealt


async def left_behind(client: AsyncClient, redis: RedisServer) -> list[str]:
    """What has not returned to its baseline once the services have had time to report."""
    found: list[str] = []

    async def clean() -> bool:
        workers = (await client.status())["workers"]
        with redis.client() as connection:
            found[:] = [key for key in connection.keys("*") if key.split(":")[2] in WORK_KEYS]
        found.extend(str(it) for it in workers if it["figures"].get("jobs") or it["figures"].get("pages_used"))
        return not found

    with suppress(TimeoutError):
        await until(clean, "the baseline")
    return found


async def soak(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    if options.model == "tiny":
        from rig.tiny import tiny_model

        options.model = str(tiny_model(folder / "tiny", max_position_embeddings=4096))
    chance = random.Random(options.seed)
    requests = [draw_request(chance, number) for number in range(options.requests)]
    calm, stormy, start = Run(), Run(allowed=0), time.monotonic()
    for name in ("calm", "storm"):
        (folder / name).mkdir()

    with Stack(folder / "calm") as stack:
        _, services = deploy(stack, options.model, copies=1)
        async with AsyncClient(services["gateway"][0].url) as client:
            await send(client, requests, calm)
    if calm.lost:
        raise SystemExit(f"the calm run failed: {calm.lost}; its logs are in {folder}")
    middle = time.monotonic()

    with Stack(folder / "storm", lease_seconds=options.lease_seconds) as stack:
        redis, services = deploy(stack, options.model, copies=2)
        async with AsyncClient([gateway.url for gateway in services["gateway"]], retry_seconds=LONGEST_WAIT) as client:
            _, faults = await asyncio.gather(send(client, requests, stormy), storm(services, stormy, options))
            leftovers = await left_behind(client, redis.ready())
        answered = times_answered(redis)
        crashed = [process.log.name for process in stack.processes if not process.alive]
        resumed = sum(worker.log.read_text().count("continuing job") for worker in services["model worker"])

    return {
        "requests": len(requests),
        "faults": faults.total(),
        "kinds": dict(sorted(faults.items())),
        "jobs_continued_from_a_journal": resumed,
        "calm_seconds": round(middle - start),
        "storm_seconds": round(time.monotonic() - middle),
        "failures": {
            "lost": {name: "no answer is on record" for name in calm.texts if not answered[name]} | stormy.lost,
            "answered_twice": [name for name, times in answered.items() if times > 1],
            "different_from_calm": [name for name, texts in stormy.texts.items() if texts != calm.texts[name]],
            "stream_unlike_answer": calm.bad_streams + stormy.bad_streams,
            "left_behind": leftovers,
            "crashed_unprovoked": crashed,
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=60)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--lease-seconds", type=float, default=2)
    options, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="headrace-soak-"))
    report = asyncio.run(soak(options, folder))
    print(json.dumps(report, indent=2))
    if any(report["failures"].values()):
        raise SystemExit(f"the logs are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
