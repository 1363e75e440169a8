"""What the scripts record of a request, on Redis and on fakeredis."""

import time
from collections import Counter
from dataclasses import replace

import pytest

from headrace.broker import Broker
from headrace.broker.records import LeaseTransfer
from headrace.messages import Job, Member, Stage
from headrace.observability.metrics.catalog import DEAD_LETTERS, JOBS, MOVES, REQUESTS, TAKEOVERS
from rig.queueing import LANE, come_due, finish, outlive, settle, submit, take, write


async def join(broker: Broker, *workers: str) -> None:
    for worker in workers:
        await broker.beat(Member(id=worker, service="worker", name=worker.upper()))


async def story(broker: Broker, uid: str) -> list[tuple[str, int | None, str]]:
    return [(event.kind, event.job, event.worker) for event in await broker.timeline(uid)]


async def test_each_turn_of_a_job_is_told_once_and_names_workers_that_are_gone(broker):
    await join(broker, "a", "b", "c", "d")
    began, uid = time.time(), await submit(broker, "r")
    (lease,) = await take(broker, "a")
    for _ in range(2):  # as after a lost reply
        assert await write(broker, "a", lease, 0, "x")
    assert await write(broker, "a", lease, 1, "y")
    for _ in range(2):
        await broker.client.run("hand_over", "b", "token", 600_000, "migration", "a", lease.ref, lease.token, 2)
    await outlive(broker, "b")
    await take(broker, "c")
    await broker.leave("c")
    (lease,) = await take(broker, "d")
    assert await write(broker, "d", lease, 2, "z")
    assert [await finish(broker, "d", lease) for _ in range(2)] == [True, False]
    await settle(broker)
    assert await story(broker, uid) == [
        ("queued", None, ""),
        ("started", 0, "A"),
        ("first_token", 0, "A"),
        ("moved", 0, "B"),
        ("retried", 0, "B"),
        ("started", 0, "C"),
        ("returned", 0, "C"),
        ("started", 0, "D"),
        ("finished", 0, "D"),
        ("completed", None, ""),
    ]
    times = [began - 0.001, *(event.time for event in await broker.timeline(uid)), time.time()]
    assert times == sorted(times)
    totals = await broker.readings.totals()
    assert [totals.count(metric) for metric in (REQUESTS, JOBS, TAKEOVERS, MOVES)] == [1, 1, 1, 1]
    await come_due(broker, "expiry", uid)
    assert await broker.timeline(uid) == []


async def test_each_stage_has_a_first_token(broker):
    uid, later = await submit(broker, "r"), replace(LANE, task="chat")
    (lease,) = await take(broker, "w")
    assert await write(broker, "w", lease, 0, "x", "y", end=Stage(later.name, Job(first_choice=0, journalled=2)))
    (lease,) = await take(broker, "w", lane=later)
    assert await write(broker, "w", lease, 2, "z")
    kinds = [event.kind for event in await broker.timeline(uid)]
    assert kinds == ["queued", "started", "first_token", "stage", "started", "first_token"]
    assert (await broker.readings.totals()).counters[JOBS] == {("completion", "scripted", "normal", "onward"): 1}


@pytest.mark.parametrize("ending", ["aborted", "expired"])
async def test_a_request_that_is_ended_says_so(broker, ending):
    uid = await submit(broker, "r", 3, deadline_seconds=600)
    await (broker.abort(uid) if ending == "aborted" else come_due(broker, "deadlines", uid))
    await settle(broker)
    assert await story(broker, uid) == [("queued", None, ""), (ending, None, "")]
    totals = await broker.readings.totals()
    assert (totals.count(REQUESTS, status=ending), totals.count(JOBS, outcome=ending)) == (1, 3)


async def test_a_dead_letter_is_told_and_counted(broker):
    uid = await submit(broker, "r")
    while await take(broker, "w"):
        await join(broker, "w")
        await outlive(broker, "w")
    await settle(broker)
    assert (await story(broker, uid))[-2:] == [("dead", 0, "W"), ("failed", None, "")]
    totals = await broker.readings.totals()
    assert (totals.count(TAKEOVERS), totals.count(DEAD_LETTERS), totals.count(JOBS, outcome="failed")) == (4, 1, 1)


async def test_a_long_list_stays_short_and_still_shows_a_late_retry(broker):
    await join(broker, "a", "b", "c")
    uid = await submit(broker, "r", 60)
    for lease in await take(broker, "a", 59):
        (lease,) = await broker.take_over("b", LeaseTransfer("a", lease.ref, lease.token, 0), "handover")
        assert await finish(broker, "b", lease)
    await take(broker, "a")
    await outlive(broker, "a")
    assert await finish(broker, "c", *await take(broker, "c"))
    await settle(broker)
    told = await story(broker, uid)
    assert told[-4:] == [("retried", 59, "A"), ("started", 59, "C"), ("finished", 59, "C"), ("completed", None, "")]
    assert Counter(kind for kind, *_ in told[1:-4]) == {"started": 8, "moved": 16, "finished": 16}


async def test_any_name_comes_back_as_it_was_and_cannot_forge_a_line(broker):
    name = "böse 9 %20\n1 dead 0 x"
    await broker.beat(Member(id="w", service="worker", name=name))
    uid = await submit(broker, "r")
    await take(broker, "w")
    assert await story(broker, uid) == [("queued", None, ""), ("started", 0, name)]
