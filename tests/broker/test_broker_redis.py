"""What only a real Redis can show: memory limits, restarts, access rules, replicas, and commands that wait."""

import asyncio
from contextlib import aclosing

import pytest

from headrace.broker import Full, Unavailable
from headrace.broker.durability import weaknesses
from headrace.broker.records import Missed
from headrace.service import CannotStart, check_redis
from headrace.settings.common import AggregatorSettings
from headrace_aggregator.main import Aggregator
from rig.queueing import LANE, connect, finish, leftovers, member, outlive, settle, state, submit, take, write
from rig.stack import until

pytestmark = pytest.mark.usefixtures("needs_redis")


@pytest.fixture
async def connected():
    brokers = []
    yield lambda url, **settings: brokers.append(connect(url, **settings)) or brokers[-1]
    for broker in brokers:
        await broker.close()


async def waiting(broker, command):
    """Starts the command, and returns once Redis has it blocked."""

    async def blocked():
        return (await broker.client.redis.info("clients"))["blocked_clients"]

    task = asyncio.create_task(command)
    await until(blocked, "a blocked client")
    return task


async def test_a_full_redis_refuses_new_work_and_nothing_else(stack, connected):
    broker = connected(stack.redis(appendonly="no").url)
    uids = [await submit(broker, "pair", 2), await submit(broker, "lone"), await submit(broker, "aborted")]
    await broker.client.redis.config_set("maxmemory", 1)
    await broker.client.redis.script_flush()
    with pytest.raises(Full, match="maxmemory"):
        await submit(broker, "new")
    assert await submit(broker, "lone") == uids[1]
    await broker.watch(uids[0], "g", "reading")
    assert await broker.abort(uids[2])
    assert await write(broker, "w", *await take(broker, "w"), 0, "x")
    await broker.beat(member("w"))
    await broker.leave("w")
    for lease in await take(broker, "w", 5):
        assert await finish(broker, "w", lease)
    await settle(broker, retention_seconds=0.0001)
    assert [(await state(broker, uid)).status for uid in uids] == ["completed", "completed", "aborted"]
    assert await broker.sweep(10) == 3
    assert await leftovers(broker) == set()


async def test_a_killed_redis_keeps_journals_and_leases_and_tells_listeners(stack, connected):
    server = stack.redis()
    broker = connected(server.url)
    uid = await submit(broker, "a")
    [lease] = await take(broker, "w")
    await write(broker, "w", lease, 0, "x")
    async with aclosing(broker.notices("w", "wake")) as notices:
        await anext(notices)
        server.kill()
        with pytest.raises(Unavailable):
            await broker.beat(member("w"))
        server.restart().ready()
        assert isinstance((await anext(notices))[0], Missed)
    assert await write(broker, "w", lease, 1, "y")
    assert [entry.text for entry in (await state(broker, uid)).journals[0]] == ["x", "y"]
    await finish(broker, "w", lease)
    await settle(broker)
    assert (await state(broker, uid)).status == "completed"


async def test_a_write_that_no_replica_holds_is_not_acknowledged(stack, connected, monkeypatch):
    master = stack.redis(appendonly="no", repl_diskless_sync_delay=0)
    broker = connected(master.url, redis_replicas=1)
    with monkeypatch.context() as patch, pytest.raises(Unavailable, match="0 of 1"):
        patch.setattr("headrace.broker.redis_client._REPLICA_WAIT_MS", 1)
        await submit(broker, "a")
    replica = connected(stack.redis(appendonly="no").url)
    await replica.client.redis.replicaof("127.0.0.1", master.url.rpartition(":")[2])

    async def accepted():
        try:
            return await submit(broker, "a")
        except Unavailable:
            return None

    uid = await until(accepted, "the replica to confirm")
    with pytest.raises(Unavailable):
        await submit(replica, "b")
    await replica.client.redis.replicaof("NO", "ONE")
    assert [lease.ref for lease in await take(replica, "w", 5)] == [f"{uid}:0"]


async def test_each_weak_setting_is_named(stack, connected):
    broker = connected(stack.redis().url)
    assert await weaknesses(broker.client) == []
    await broker.client.redis.config_set("appendfsync", "everysec", "maxmemory-policy", "allkeys-lru")
    assert [found.rpartition("; ")[2] for found in await weaknesses(broker.client)] == [
        "set appendfsync always",
        "set maxmemory-policy noeviction",
    ]


async def test_a_user_without_the_dangerous_commands_is_served_and_a_wrong_password_is_not(stack, connected):
    server = stack.redis(appendonly="no")
    with server.client() as client:
        client.execute_command("ACL SETUSER app on >secret ~* &* +@all -@dangerous")
    broker = connected(server.url.replace("//", "//app:secret@"))
    assert "does not show its settings" in (await weaknesses(broker.client))[0]
    uid = await submit(broker, "a", gateway="g1", watch="waiting")
    assert (await broker.watch(uid, "g2", "waiting")).status == "queued"
    with pytest.raises(CannotStart, match="credentials"):
        await check_redis(connected(server.url.replace("//", "//app:wrong@")))


async def test_a_waiting_worker_and_aggregator_act_as_their_entry_arrives(redis_url, connected):
    broker = connected(redis_url)
    taking = await waiting(broker, broker.take_on_arrival("w", LANE, 4))
    uid = await submit(broker, "a")
    [lease] = await taking
    settling = await waiting(broker, Aggregator(AggregatorSettings(), broker).settle("0", 4))
    await finish(broker, "w", lease)
    await settling
    assert (await state(broker, uid)).status == "completed"


async def test_a_take_that_waited_gives_nothing_to_a_busy_worker_and_no_returned_job(redis_url, connected):
    broker = connected(redis_url)
    await submit(broker, "a", 2)
    await take(broker, "w")
    assert await broker.take_on_arrival("w", LANE, 0) == []
    await outlive(broker, "w")
    assert await broker.take_on_arrival("w", LANE, 0) == []


@pytest.mark.parametrize("doing", ["command", "subscription"])
async def test_no_cancellation_is_lost_at_any_turn_of_the_event_loop(redis_url, connected, doing):
    """A service is told to stop only once."""
    broker = connected(redis_url)

    async def work():
        if doing == "command":
            return await broker.members()
        async with aclosing(broker.notices("w", "wake")) as notices:
            return await anext(notices)

    for turns in range(40):
        await work()
        task = asyncio.create_task(work())
        for _ in range(turns):
            await asyncio.sleep(0)
        if task.cancel():
            with pytest.raises(asyncio.CancelledError):
                await task
