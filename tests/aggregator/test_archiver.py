"""Finished requests move to the file store and read the same, expire on time, and leave nothing behind."""

import asyncio
from dataclasses import replace

import pytest

from headrace.broker.archive import STORE_ID
from headrace.broker.records import Conflict
from headrace.files import Missing, StoreError
from headrace.messages import Damaged, Member
from headrace.service import together
from headrace.settings.common import AggregatorSettings
from headrace_aggregator.archiver import Archiver
from headrace_aggregator.background import BackgroundJobs
from headrace_aggregator.main import batch_jobs
from rig.queueing import LANE, finish, leftovers, settle, submit, take
from rig.stack import until

DAY = 86_400


@pytest.fixture
def settings(tmp_path):
    return lambda **fields: AggregatorSettings(**{"data_dir": tmp_path, "finished_max_bytes": 0} | fields)


@pytest.fixture(autouse=True)
async def archiver(broker, settings, tmp_path):
    """With a gateway that shares its store."""
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / STORE_ID).write_bytes(b"\xab")
    await broker.beat(Member(id="gateway", service="gateway", name="gateway", store="ab"))
    archiver = Archiver(settings(), broker)
    broker.archive.read_file = archiver._read
    return archiver


@pytest.fixture
def packs(tmp_path):
    return lambda: sorted(tmp_path.glob("files/content/*"))


async def answered(broker, *ids, text="", retention=DAY):
    uids = []
    for id in ids:
        uids.append(await submit(broker, id))
        await finish(broker, "w", *await take(broker, "w"), text or id)
        await settle(broker, retention)
        await asyncio.sleep(0.002)  # their order is by the millisecond
    return uids


async def whole_in_redis(broker):
    redis = broker.client.redis
    return sorted([(await redis.hget(key, "id")).decode() for key in await redis.keys("*:request:*")])


async def listed(broker):
    return [it.id for it in await broker.requests(["acme"], None, 1000)]


async def running_until(broker, settings, condition):
    background = BackgroundJobs(broker, batch_jobs(settings, broker))
    running = asyncio.create_task(together(Archiver(settings, broker).run(), background.run()))
    try:
        await until(condition, "the aggregator")
    finally:
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running


async def nothing_is_left(broker, settings, packs):
    async def clean():
        await broker.sweep(9, settings.retention_seconds)
        return not (await leftovers(broker) or packs())

    await running_until(broker, settings, clean)


async def as_an_earlier_release_left_them(broker):
    redis, prefix = broker.client.redis, broker.client.prefix
    await redis.delete(prefix + "kept", prefix + "kept-bytes")
    for key in await redis.keys("*:request:*"):
        await redis.hdel(key, "size")


async def test_every_read_of_a_moved_request_is_the_same(broker, archiver, packs):
    uids = [*await answered(broker, "done"), await submit(broker, "aborted", 3)]
    await broker.abort(uids[1])
    await settle(broker, DAY)
    await broker.keep_trail(uids[0], "t", b"trail")
    await submit(broker, "open")

    async def read():
        return [
            [await broker.find("acme", id, "body") for id in ("done", "aborted")],
            [(await broker.watch(uid, "g", "reading"), await broker.timeline(uid)) for uid in uids],
            [await broker.requests(["acme"], status, 9) for status in (None, "aborted")],
            (await broker.trail(uids[0], "t"), await submit(broker, "done"), await broker.abort(uids[0])),
        ]

    before = await read()
    assert await archiver.move_oldest() and not await archiver.move_oldest()
    assert (await whole_in_redis(broker), len(packs())) == (["open"], 1)
    assert await read() == before
    with pytest.raises(Conflict):
        await submit(broker, "done", digest="another")
    assert await submit(broker, "done", lane=replace(LANE, tenant="other")) not in uids


async def test_the_oldest_go_first_and_only_beyond_the_budget(broker, settings):
    archiver = Archiver(settings(finished_max_bytes=7_000_000), broker)
    await answered(broker, "d", "c", text="x" * 3_000_000)
    assert not await archiver.move_oldest()
    await answered(broker, "b", "a", text="x" * 3_000_000)
    while await archiver.move_oldest():
        pass
    assert await whole_in_redis(broker) == ["a", "b"]


@pytest.mark.parametrize("url", ["redis_url"], indirect=True)
async def test_a_redis_near_its_maxmemory_is_relieved_whatever_the_budget(broker, settings):
    archiver, redis = Archiver(settings(finished_max_bytes=1 << 40), broker), broker.client.redis
    await answered(broker, "a")
    assert not await archiver.move_oldest()
    await redis.config_set("maxmemory", 1)
    try:
        assert await archiver.move_oldest()
        assert (await broker.find("acme", "a")).answer.choices[0].text == "a"
        assert await broker.archive.delete("acme", "a") == "deleted"
    finally:
        await redis.config_set("maxmemory", 0)


@pytest.mark.parametrize("store", ["", "another"])
async def test_nothing_moves_while_a_gateway_could_not_find_it(broker, archiver, store):
    await answered(broker, "a")
    await broker.beat(Member(id="old", service="gateway", name="old", store=store))
    assert not await archiver.move_oldest()
    await broker.leave("old")
    assert await archiver.move_oldest()


async def test_a_deleted_request_is_erased_from_its_pack_and_its_name_is_free(broker, archiver, settings, packs):
    uid, _ = await answered(broker, "a", "b")
    await archiver.move_oldest()
    [first], kept = packs(), await broker.find("acme", "b")
    size = first.stat().st_size
    assert [await broker.archive.delete(tenant, "a") for tenant in ("other", "acme", "acme")] == [
        *("unknown", "deleted", "unknown")
    ]
    await running_until(broker, settings(), lambda: not first.exists())
    [second] = packs()
    assert second.stat().st_size < 0.6 * size and await broker.find("acme", "b") == kept
    assert await listed(broker) == ["b"] and await answered(broker, "a") != [uid]
    for id in "ab":
        assert await broker.archive.delete("acme", id) == "deleted"
    await nothing_is_left(broker, settings(), packs)


async def test_a_read_follows_its_request_to_the_pack_that_replaces_its_own(broker, archiver, packs):
    await answered(broker, "a", "b")
    await archiver.move_oldest()
    await broker.archive.delete("acme", "a")
    [first], read = packs(), broker.archive.read_file

    async def overtaken(*place):
        broker.archive.read_file = read
        await archiver.rewrite()
        first.unlink()
        return await read(*place)

    broker.archive.read_file = overtaken
    assert (await broker.find("acme", "b")).answer.choices[0].text == "b"


async def test_what_changes_while_a_pack_is_written_is_left_out_of_it(broker, archiver, settings, packs):
    uids = await answered(broker, "deleted", "trailed", "same")
    contents = await broker.archive.oldest(DAY)
    await broker.archive.delete("acme", "deleted")
    await broker.keep_trail(uids[1], "t", b"trail")
    for _ in range(2):  # as by two aggregators
        await archiver._write(contents)
    assert (await whole_in_redis(broker), await listed(broker)) == (["trailed"], ["same", "trailed"])
    assert await archiver.rewrite() and not await archiver.rewrite()
    await nothing_is_left(broker, settings(retention_seconds=0.001), packs)


async def test_a_crash_before_a_pack_counts_loses_nothing_and_its_file_goes(
    broker, archiver, settings, packs, monkeypatch
):
    await answered(broker, "a")
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr("headrace.broker.archive.Archive.move")
        await archiver.move_oldest()
    assert (await whole_in_redis(broker), len(packs())) == (["a"], 1)
    queue = broker.batch_store.background_queue
    await broker.client.redis.zadd(queue, dict.fromkeys(await broker.client.redis.zrange(queue, 0, -1), 1))  # a day on
    await running_until(broker, settings(finished_max_bytes=1 << 30), lambda: not packs())
    assert (await broker.find("acme", "a")).answer


async def test_a_pack_outlasts_the_day_that_it_was_reserved_for(broker, archiver):
    await answered(broker, "a")
    await archiver.move_oldest()
    queue, redis = broker.batch_store.background_queue, broker.client.redis
    [job] = await redis.zrange(queue, 0, -1)
    assert not await broker.batch_store.discard_file(job.decode().partition(":")[2])


async def test_a_store_that_fails_leaves_requests_in_redis(broker, archiver, tmp_path):
    await answered(broker, "a")
    (tmp_path / "files/content").write_text("not a folder")
    with pytest.raises(StoreError):
        await archiver.move_oldest()
    assert await whole_in_redis(broker) == ["a"]


async def test_a_lost_or_damaged_pack_is_an_error_and_its_requests_can_be_deleted(broker, archiver, packs):
    await answered(broker, "a")
    await archiver.move_oldest()
    [pack] = packs()
    pack.write_bytes(bytes(pack.stat().st_size))
    with pytest.raises(Damaged):
        await broker.find("acme", "a")
    pack.unlink()
    with pytest.raises(Missing):
        await broker.find("acme", "a")
    assert await broker.archive.delete("acme", "a") == "deleted"


@pytest.mark.parametrize("stored", ["in Redis", "moved", "by an earlier release"])
async def test_a_lower_retention_applies_to_what_is_stored(broker, archiver, settings, packs, stored):
    await answered(broker, "a", "b")
    if stored == "moved":
        await archiver.move_oldest()
    elif stored != "in Redis":
        await as_an_earlier_release_left_them(broker)
    assert await broker.sweep(9, 3600) == 0
    await nothing_is_left(broker, settings(retention_seconds=0.001, finished_max_bytes=1 << 30), packs)


async def test_requests_of_an_earlier_release_keep_the_time_at_which_they_settled(broker):
    [uid] = await answered(broker, "a")
    await as_an_earlier_release_left_them(broker)
    await broker.archive.reconcile()
    redis, prefix = broker.client.redis, broker.client.prefix
    [(_, settled)] = await redis.zrange(prefix + "kept", 0, -1, withscores=True)
    assert settled / 1000 == (await broker.timeline(uid))[-1].time
    await redis.delete(f"{prefix}request:{uid}", prefix + "expiry")  # as its sweep does
    await broker.archive.reconcile()
    assert not {"kept", "kept-bytes"} & await leftovers(broker)


async def test_a_pack_holds_only_requests_that_expire_together_and_goes_with_them(broker, archiver, packs):
    await answered(broker, "brief", retention=0.001)
    await answered(broker, "lasting")
    while await archiver.move_oldest():
        pass
    assert (len(packs()), await broker.sweep(9), await listed(broker)) == (2, 1, ["lasting"])
