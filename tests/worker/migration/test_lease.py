"""A lease changes hands at one length of the journal, or not at all."""

from dataclasses import replace

import pytest

from headrace.broker.records import LeaseTransfer
from headrace.messages import Order, Wanted
from rig.queueing import finish, member, outlive, submit, take, write


@pytest.fixture
async def offered(broker):
    uid = await submit(broker, "a")
    [lease] = await take(broker, "sender")
    await write(broker, "sender", lease, 0, "a", "b")
    return uid, lease, LeaseTransfer("sender", lease.ref, lease.token, 2)


async def test_the_receiver_gets_the_journal_and_the_sender_is_refused(broker, offered):
    _, old, transfer = offered
    [new] = await broker.take_over("receiver", transfer, "migration")
    assert (new.job, new.lane, [entry.text for entry in new.journal]) == (old.job, old.lane, ["a", "b"])
    assert not await write(broker, "sender", old, 2, "c")
    assert await broker.take_over("third", transfer, "migration") == []
    assert await finish(broker, "receiver", new)
    overview = await broker.control.overview()
    assert (overview.handovers, overview.migrations) == (0, 1)


async def test_a_sender_that_went_on_keeps_its_job(broker, offered):
    _, lease, transfer = offered
    assert await broker.take_over("receiver", replace(transfer, token="stale"), "handover") == []
    await write(broker, "sender", lease, 2, "c")
    assert await broker.take_over("receiver", transfer, "handover") == []
    assert await finish(broker, "sender", lease)


async def test_an_aborted_job_does_not_move(broker, offered):
    uid, _, transfer = offered
    await broker.abort(uid)
    assert await broker.take_over("receiver", transfer, "handover") == []


async def test_a_moved_job_is_rescued_from_its_new_holder_alone(broker, offered):
    await broker.take_over("receiver", offered[2], "handover")
    await outlive(broker, "sender")
    assert await take(broker, "third") == []
    await outlive(broker, "receiver")
    assert [len(lease.journal) for lease in await take(broker, "third")] == [2]


async def test_orders_and_advice_last_as_long_as_their_controller(broker):
    order, wanted = Order(role="decode"), Wanted(model="m", role="decode", workers=2)
    for controller in ("first", "spare"):
        await broker.beat(member(controller))
    assert await broker.control.lead("first", {"w": order}, [wanted])
    assert not await broker.control.lead("spare", {}, [])
    assert ((await broker.beat(member("w"))).order, (await broker.control.overview()).wanted) == (order, [wanted])
    await outlive(broker, "first")
    assert ((await broker.beat(member("w"))).order, (await broker.control.overview()).wanted) == (None, [])
    assert not await broker.control.lead("first", {"w": order}, [wanted])
    assert await broker.control.lead("spare", {}, [])
