"""Speak to the broker as a gateway or a worker would, with no process in between."""

import secrets
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

from headrace.broker import Broker
from headrace.broker.records import Bounds, Lease, Missed, Notice, State, Submission, Write
from headrace.lanes import Lane
from headrace.messages import FORMAT, Choice, Entry, Job, Member, Outline, Request, Result, Usage, Work
from headrace.settings.common import AggregatorSettings
from headrace_aggregator.main import Aggregator

LANE = Lane("completion", 1, "scripted", "r1", "normal", "acme")
LEASE_SECONDS = 600  # so that only `outlive` ends a lease


def connect(url: str, **settings: Any) -> Broker:
    return Broker(AggregatorSettings(**{"redis_url": url, "lease_seconds": LEASE_SECONDS} | settings))


@asynccontextmanager
async def hearing(broker: Broker, member: str, topic: Any = "cards") -> AsyncIterator[list[Notice]]:
    """Once the block ends, the list holds every notice that was sent during it."""
    heard: list[Notice] = []
    async with aclosing(broker.notices(member, topic)) as notices:
        assert [type(notice) for notice in await anext(notices)] == [Missed]
        yield heard
        await broker.client.redis.publish(f"{broker.client.prefix}inbox:{member}", "end of the block")
        while some := await anext(notices):
            heard += some


def submission(id: str, jobs: int | list[tuple[Lane, Job]] = 1, lane: Lane = LANE, **more: Any) -> Submission:
    if isinstance(jobs, int):
        jobs = [(lane, Job(first_choice=index, text=f"{id} {index}")) for index in range(jobs)]
    outlines = [
        Outline(lane.task, job.first_choice, 1 if lane.task == "mmlu" else job.sampling.n, len(job.tokens))
        for lane, job in jobs
    ]
    tenant, work = jobs[0][0].tenant, Work("completion", len(jobs))
    request = Request(uid=secrets.token_hex(12), id=id, tenant=tenant, created=0, outlines=outlines, work=work)
    return Submission(request, jobs, **{"digest": "body"} | more)


async def submit(broker: Broker, id: str, *what: Any, **more: Any) -> str:
    return await broker.submit(submission(id, *what, **more), Bounds())


async def take(broker: Broker, worker: str, jobs: int = 1, lane: Lane = LANE) -> list[Lease]:
    return (await broker.take(worker, [(lane, jobs)]))[0]


def entry(text: str, position: int = 0, visible: bool = True) -> Entry:
    return Entry(format=FORMAT, position=position, tokens=[position], texts=[text], visible=visible)


def result(lease: Lease, text: str = "done") -> Result:
    return Result([Choice(index=lease.job.first_choice, task=lease.lane.task, text=text, finish="stop")], Usage(1, 2))


async def write(broker: Broker, worker: str, lease: Lease, start: int, *texts: str, end: Any = None) -> bool:
    entries = [entry(text, position) for position, text in enumerate(texts, start)]
    return (await broker.write(worker, [Write(lease, start, entries, end)]))[0]


async def finish(broker: Broker, worker: str, lease: Lease, text: str = "done") -> bool:
    return await write(broker, worker, lease, 0, end=result(lease, text))


async def settle(broker: Broker, retention_seconds: float = 600) -> None:
    """One aggregator's pass over all that has finished."""
    aggregator, after = Aggregator(AggregatorSettings(retention_seconds=retention_seconds), broker), "0"
    while left := await broker.client.redis.xlen(broker.client.prefix + "results"):
        after = await aggregator.settle(after, wait_seconds=0)
        if after == "0" and left == await broker.client.redis.xlen(broker.client.prefix + "results"):
            return


async def state(broker: Broker, uid: str) -> State:
    found = (await broker.collect([uid]))[uid]
    assert found
    return found


def member(id: str) -> Member:
    return Member(id=id, service="worker", name=id)


async def outlive(broker: Broker, *members: str) -> None:
    """End these members' leases, and let another service notice."""
    await broker.client.redis.zadd(broker.client.prefix + "members", dict.fromkeys(members, -1), xx=True)
    await broker.beat(member("witness"))
    await broker.leave("witness")


async def come_due(broker: Broker, key: str, *uids: str) -> None:
    """Move requests' "deadlines" or "expiry" into the past, and sweep."""
    await broker.client.redis.zadd(broker.client.prefix + key, dict.fromkeys(uids, 0), xx=True)
    await broker.sweep(100)


async def leftovers(broker: Broker) -> set[str]:
    """The keys beyond those of a deployment with no requests. The results stream stays, and must be empty."""
    redis, prefix = broker.client.redis, broker.client.prefix
    keys = {key.decode().removeprefix(prefix) for key in await redis.keys()}
    lasting = {"clock", "members", "about", "names", "kinds", "cards", "vocabularies", "dead", "deaths", "totals"}
    lasting |= {key for key in keys if key.startswith(("counted:", "prefixes"))}  # they expire
    return keys - lasting - (set() if await redis.xlen(prefix + "results") else {"results"})
