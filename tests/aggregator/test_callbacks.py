"""A request's callback is queued as it settles, outlives the request, and waits for no other receiver."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from headrace.broker import Full
from headrace.broker.archive import STORE_ID
from headrace.broker.callbacks import Attempt
from headrace.broker.records import Bounds
from headrace.messages import Member
from headrace.messages.webhooks import Callback, Webhook, WebhookState
from headrace.settings.common import AggregatorSettings
from headrace_aggregator import webhooks
from headrace_aggregator.archiver import Archiver
from rig.queueing import come_due, finish, leftovers, settle, submission, submit, take, write
from rig.receiver import SECRET, Receiver
from rig.stack import until


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


def callback(receiver, id, tenant="acme"):
    return Callback(webhook=Webhook(receiver.url, SECRET), event_id=f"evt_{id}", tenant=tenant, kind="request", id=id)


async def aborted(broker, receiver, *ids, tenant="acme"):
    uids = [await submit(broker, id, callback=callback(receiver, id, tenant)) for id in ids]
    for uid in uids:
        await broker.abort(uid)
    await settle(broker)
    return uids


@asynccontextmanager
async def sending(broker, *receivers):
    task = asyncio.create_task(webhooks.WebhookSender(broker, [it.host for it in receivers]).run())
    try:
        yield
    finally:
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task


async def nothing_owed(broker):
    async def done():
        return not await broker.client.redis.keys("*:receivers:*")

    await until(done, "every callback to end")


async def test_every_ending_is_reported_once_and_nothing_stays_behind(broker, receiver):
    ids = ["completed", "failed", "aborted", "expired"]
    uids = [await submit(broker, id, callback=callback(receiver, id), deadline_seconds=600) for id in ids]
    first, second = await take(broker, "w", 2)
    await finish(broker, "w", first)
    await write(broker, "w", second, 0, end="it broke")
    await broker.abort(uids[2])
    await come_due(broker, "deadlines", uids[3])
    await settle(broker)
    async with sending(broker, receiver):
        await nothing_owed(broker)

    told = sorted((it["id"], it["type"], it["data"]["id"], it["data"]["status"]) for it in receiver.events())
    assert told == sorted((f"evt_{id}", f"request.{id}", id, id) for id in ids)
    assert await broker.callbacks.state(uids[0], "url") == WebhookState("url", "delivered", 1, None)
    await come_due(broker, "expiry", *uids)
    assert await leftovers(broker) == set()


async def test_it_outlives_a_deletion_and_a_move_to_a_pack_which_holds_no_secret(broker, receiver, tmp_path):
    _, moved = await aborted(broker, receiver, "deleted", "job:moved")
    assert await broker.archive.delete("acme", "deleted") == "deleted"
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / STORE_ID).write_bytes(b"\xab")
    await broker.beat(Member(id="gateway", service="gateway", name="gateway", store="ab"))
    archiver = Archiver(AggregatorSettings(data_dir=tmp_path, finished_max_bytes=0), broker)
    broker.archive.read_file = archiver._read
    assert await archiver.move_oldest()
    fields = await broker.archive.fields(moved)
    assert fields[b"id"] == b"job:moved"
    assert SECRET not in str(fields)

    async with sending(broker, receiver):
        await nothing_owed(broker)
    assert sorted(it["data"]["id"] for it in receiver.events()) == ["deleted", "job:moved"]
    assert (await broker.callbacks.state(moved, "url")).status == "delivered"
    assert [it.id for it in await broker.requests(["acme"], None, 9)] == ["job:moved"]
    assert await broker.archive.delete("acme", "job:moved") == "deleted"
    assert not [key for key in await leftovers(broker) if "webhook" in key]


async def test_receivers_that_hang_hold_up_no_other_even_once_they_have_every_place(broker, receiver, monkeypatch):
    monkeypatch.setattr(webhooks, "AT_ONCE_EACH", 2)
    monkeypatch.setattr(webhooks, "AT_ONCE", 4)
    monkeypatch.setattr(webhooks, "_ATTEMPT_SECONDS", 600)
    with Receiver() as stuck:
        stuck.answering.clear()
        await aborted(broker, stuck, "a1", "a2", "a3")
        await aborted(broker, stuck, "b1", "b2", "b3", tenant="other")
        async with sending(broker, stuck, receiver):
            await until(lambda: len(stuck.received) == 4, "the places to fill")
            await aborted(broker, receiver, "c1", "c2", "c3")
            await until(lambda: len(receiver.received) == 3, "the other receiver's callbacks")
            assert sorted(it["data"]["id"][0] for it in stuck.events()) == ["a", "a", "b", "b"]
            stuck.answering.set()
            await nothing_owed(broker)
        assert len(stuck.received) == 6


async def test_it_is_given_up_after_the_last_attempt_or_once_its_host_is_not_allowed(broker, receiver):
    with Receiver(500) as failing:
        [last], [barred] = await aborted(broker, failing, "last"), await aborted(broker, receiver, "barred")
        earlier = Attempt(last, "pending", webhooks.ATTEMPTS - 1, "no answer")
        await broker.callbacks.exchange([earlier], [], 0, 0, 0)
        async with sending(broker, failing):
            await nothing_owed(broker)
    assert await broker.callbacks.state(last, "") == WebhookState("", "failed", 17, "the receiver answered 500")
    assert "has not allowed" in (await broker.callbacks.state(barred, "")).error
    assert receiver.received == []


async def test_a_lease_keeps_other_aggregators_off_and_a_repeated_report_changes_nothing(broker, receiver):
    [uid] = await aborted(broker, receiver, "one")
    [due] = await broker.callbacks.exchange([], [], 0, 9, 9)  # a lease that runs out at once
    assert await broker.callbacks.exchange([], [due], 600, 9, 9) == []  # and is renewed
    assert await broker.callbacks.exchange([], [], 600, 9, 9) == []

    failure = Attempt(uid, "pending", 1, "no answer")
    assert [it.attempts for it in await broker.callbacks.exchange([failure], [], 600, 9, 9)] == [1]
    assert await broker.callbacks.exchange([failure], [], 600, 9, 9) == []
    await broker.callbacks.exchange([Attempt(uid, "delivered", 2), Attempt(uid, "pending", 3, "late")], [], 600, 9, 9)
    assert await broker.callbacks.state(uid, "") == WebhookState("", "delivered", 2, None)


async def test_a_receiver_that_is_far_behind_gets_no_more_and_others_do(broker, receiver):
    await aborted(broker, receiver, "a", "b")
    bounds = Bounds(bytes=16_000)
    with pytest.raises(Full, match="yet to take 2 callbacks"):
        await broker.submit(submission("c", callback=callback(receiver, "c")), bounds)
    await broker.submit(submission("d", callback=callback(receiver, "d", "other")), bounds)
    async with sending(broker, receiver):
        await nothing_owed(broker)
    await broker.submit(submission("c", callback=callback(receiver, "c")), bounds)
