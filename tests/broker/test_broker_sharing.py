"""The counters that all workers share tenants by."""

from dataclasses import replace

import msgspec
import pytest

from headrace.broker.records import Write
from rig.queueing import LANE, entry, leftovers, member, submit, take
from rig.stack import redis_program

OTHER, LATE = replace(LANE, tenant="other"), replace(LANE, tenant="late")


@pytest.fixture
def url(request):
    return request.getfixturevalue("redis_url" if redis_program() else "fake_redis_url")


async def serve(broker, lane, served, worker="w", owed=0.0):
    [lease] = await take(broker, worker, 1, lane)
    await broker.write(worker, [write := Write(lease, 0, [entry("a")], None, served, owed)])
    return write


async def standing(broker, figure="served"):
    return {lane: getattr(waiting, figure) for lane, waiting in (await broker.beat(member("w"))).backlog.items()}


async def test_a_counter_spans_workers_and_tasks_but_not_priorities_or_models(broker):
    chat, low, small = replace(LANE, task="chat"), replace(LANE, priority="low"), replace(LANE, model="a:b c")
    for number, lane in enumerate([LANE, chat, low, small, OTHER]):
        await submit(broker, str(number), 2, lane)
    await serve(broker, LANE, 10, "w1")
    await serve(broker, chat, 0.5, "w2")
    await serve(broker, small, 3)
    assert await standing(broker) == {LANE: 10.5, chat: 10.5, low: 0, small: 3, OTHER: 0}


async def test_a_repeated_or_refused_write_is_not_counted(broker):
    await submit(broker, "a", 2)
    write = await serve(broker, LANE, 10)
    assert await broker.write("w", [write]) == [True]
    assert await broker.write("stale", [msgspec.structs.replace(write, start=1)]) == [False]
    assert await standing(broker) == {LANE: 10}


async def test_a_tenant_that_comes_back_starts_level_but_keeps_its_debt_and_one_that_waited_keeps_its_claim(broker):
    heavy = replace(LANE, tenant="heavy")
    for lane, jobs in [(LANE, 3), (OTHER, 1), (heavy, 1)]:
        await submit(broker, "first", jobs, lane)
    await serve(broker, heavy, 900)
    await serve(broker, LANE, 100)
    await take(broker, "w")
    for lane in (LATE, OTHER, heavy):
        await submit(broker, "again", 1, lane)
    assert await standing(broker) == {LANE: 100, LATE: 100, heavy: 900, OTHER: 0}


async def test_a_job_taken_out_of_turn_does_not_set_newcomers_back(broker):
    await submit(broker, "a", 2)
    await serve(broker, LANE, 100)
    await broker.take("w", [(LANE, 1)], out_of_turn={LANE})
    await submit(broker, "b", 1, LATE)
    assert await standing(broker) == {LATE: 0}


async def test_a_rate_limit_spans_all_of_a_tenants_lanes(broker):
    low = replace(LANE, priority="low", model="another")
    for number, lane in enumerate([LANE, low, OTHER]):
        await submit(broker, str(number), 2, lane)
    await serve(broker, LANE, 0, owed=10_000)
    await serve(broker, low, 0, owed=5_000)
    assert await standing(broker, "owed") == pytest.approx({LANE: 15_000, low: 15_000, OTHER: 0}, rel=0.1)


async def test_the_counters_go_with_the_last_job(broker):
    await submit(broker, "a")
    lease = (await serve(broker, LANE, 10)).lease
    assert "served" in await leftovers(broker)
    await broker.write("w", [Write(lease, 1, [], "it failed", 5)])
    assert "served" not in await leftovers(broker)
