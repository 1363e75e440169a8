"""Each operation of the broker, on Redis and on fakeredis."""

import asyncio
from dataclasses import replace

import pytest

from headrace.broker import Broker, Full
from headrace.broker.records import Bounds, CardChanged, Conflict, Queued, Revoked, Settled, Wrote
from headrace.lanes import Waiting
from headrace.messages import Choice, Result, Usage
from rig.queueing import (
    LANE,
    come_due,
    entry,
    finish,
    hearing,
    leftovers,
    member,
    outlive,
    result,
    settle,
    state,
    submission,
    submit,
    take,
    write,
)
from rig.scripted import TOKENIZER, ScriptedEngine


async def outcome(broker: Broker, uid: str) -> tuple[str, list[tuple[str, str]]]:
    await settle(broker)
    found = await state(broker, uid)
    return found.status, [(choice.text, choice.finish) for choice in found.answer.choices]


async def test_a_request_passes_from_queued_to_answered_and_leaves_nothing(broker):
    uid = await submit(broker, "a", 2)
    assert (await state(broker, uid)).status == "queued"
    first, second = await take(broker, "w", 5)
    assert (first.job.text, second.job.text, (await state(broker, uid)).status) == ("a 0", "a 1", "running")
    assert await finish(broker, "w", second, "two")
    await settle(broker)
    assert (await state(broker, uid)).answer is None
    assert await finish(broker, "w", first, "one")
    assert await outcome(broker, uid) == ("completed", [("one", "stop"), ("two", "stop")])
    assert (await broker.find("acme", "a")).answer.usage == Usage(2, 4)
    await come_due(broker, "expiry", uid)
    assert await broker.find("acme", "a") is None
    assert await leftovers(broker) == set()


async def test_a_name_belongs_to_one_body_within_one_tenant(broker):
    uid = await submit(broker, "a")
    assert await submit(broker, "a") == uid
    with pytest.raises(Conflict):
        await submit(broker, "a", digest="another body")
    assert await broker.find("other", "a") is None
    assert await submit(broker, "a", lane=replace(LANE, tenant="other")) != uid
    assert len(await take(broker, "w", 5)) == 1


async def test_bounds_refuse_a_whole_request_and_spare_other_classes_and_repeats(broker):
    uid = await broker.submit(submission("a", 2), Bounds(jobs=3))
    with pytest.raises(Full, match="holds 2 of at most 3 jobs, and this adds 2"):
        await broker.submit(submission("b", 2), Bounds(jobs=3))
    with pytest.raises(Full, match="bytes"):
        await broker.submit(submission("b"), Bounds(bytes=300))
    assert await broker.find("acme", "b") is None
    assert await broker.submit(submission("a", 2), Bounds(jobs=3)) == uid
    await broker.submit(submission("bulk", 3, replace(LANE, priority="low")), Bounds(jobs=3))


async def test_a_successor_gets_the_journal_first_and_the_old_holder_is_fenced(broker):
    await submit(broker, "a", 2)
    [old] = await take(broker, "w")
    assert await write(broker, "w", old, 0, "x", "y")
    await outlive(broker, "w")
    [new] = await take(broker, "w")  # the same worker, so only the token tells the two apart
    assert (new.ref, new.journal) == (old.ref, [entry("x"), entry("y", 1)])
    assert not await write(broker, "w", old, 2, "stale")
    assert not await finish(broker, "w", old)
    await broker.hand_back("w", {old.ref: old.token})
    assert await write(broker, "w", new, 2, "z")


async def test_a_repeated_write_adds_only_what_is_new_and_a_gap_is_refused(broker):
    uid = await submit(broker, "a", gateway="g", watch="reading")
    [lease] = await take(broker, "w")
    async with hearing(broker, "g") as heard:
        assert await write(broker, "w", lease, 0, "x")
        assert await write(broker, "w", lease, 0, "x", "y")
        assert not await write(broker, "w", lease, 3, "after entries that a failover lost")
    assert (await state(broker, uid)).journals == {0: [entry("x"), entry("y", 1)]}
    assert heard == [Wrote(uid, 0, entry("x")), Wrote(uid, 0, entry("y", 1))]


@pytest.mark.parametrize(
    ("end", "error"),
    [
        ("", "gave no reason"),
        ("half a character: \ud83d", "half a character"),
        (Result([Choice(index=0, task="t", text="\ud83d", finish="stop")]), "cannot be stored"),
        (Result([Choice(index=0, task="t", text="", finish="stop", details={"it": object()})]), "cannot be stored"),
    ],
    ids=["empty", "surrogate", "surrogate-answer", "object"],
)
async def test_an_ending_that_cannot_be_stored_still_ends_its_job(broker, end, error):
    uid = await submit(broker, "a")
    assert await write(broker, "w", *await take(broker, "w"), 0, end=end)
    assert await outcome(broker, uid) == ("failed", [("", "error")])
    assert error in (await state(broker, uid)).answer.choices[0].error


async def test_an_outage_of_any_length_ends_no_lease_but_silence_among_others_does(broker):
    await submit(broker, "a")
    await broker.beat(member("w"))
    await take(broker, "w")
    holders = []
    for _ in range(4):
        await broker.client.redis.hset(broker.client.prefix + "clock", "wall", 0)  # decades since the last heartbeat
        holders.append(not (await broker.beat(member("other"))).backlog)
    assert holders == [True, True, True, False]


async def test_a_job_that_kills_workers_runs_alone_three_times_and_its_mates_succeed(broker):
    uid = await submit(broker, "a", 3)
    deaths = []
    while leases := await take(broker, "w", 5):
        if leases[0].job.first_choice == 0:
            deaths.append([lease.alone for lease in leases])
            await outlive(broker, "w")
        else:
            assert await finish(broker, "w", *leases)
    assert deaths == [[False] * 3] * 2 + [[True]] * 3
    assert await outcome(broker, uid) == ("completed", [("", "error"), ("done", "stop"), ("done", "stop")])
    survey = await broker.survey()
    assert (survey.dead_count, survey.dead[0]["id"], survey.dead[0]["index"]) == (1, "a", 0)
    assert survey.dead[0]["reason"] == (await state(broker, uid)).answer.choices[0].error


@pytest.mark.parametrize("how", ["progress", "hand_back", "leave"])
async def test_progress_and_handbacks_are_never_held_against_a_job(broker, how):
    await submit(broker, "a")
    for round in range(6):
        [lease] = await take(broker, "w")
        assert not lease.alone
        if how == "progress":
            await write(broker, "w", lease, round, "x")
            await outlive(broker, "w")
        else:
            await (broker.leave("w") if how == "leave" else broker.hand_back("w", {lease.ref: lease.token}))


@pytest.mark.parametrize(
    ("steps", "text"),
    [("", ""), ("take", ""), ("take write", "x"), ("take write die", "x"), ("take write die retake", "x")],
)
async def test_abort_wins_at_every_stage_and_keeps_what_was_visible(broker, steps, text):
    uid, leases = await submit(broker, "a"), []
    for step in steps.split():
        if step.endswith("take"):
            leases += await take(broker, "w")
        else:
            await (write(broker, "w", leases[0], 0, "x") if step == "write" else outlive(broker, "w"))
    async with hearing(broker, "w", "wake") as heard:
        assert [await broker.abort(uid), await broker.abort(uid)] == [True, False]
    assert heard == ([Revoked(f"{uid}:0")] if steps and not steps.endswith("die") else [])
    assert not any([await finish(broker, "w", lease) for lease in leases])
    await outlive(broker, "w")
    assert await take(broker, "w") == []
    assert await outcome(broker, uid) == ("aborted", [(text, "abort")])
    assert f"cancel:{uid}" in await leftovers(broker)
    await come_due(broker, "expiry", uid)
    assert not await broker.abort(uid)
    assert await leftovers(broker) == set()


async def test_abort_changes_nothing_once_the_last_result_is_in(broker):
    uid = await submit(broker, "a")
    await finish(broker, "w", *await take(broker, "w"))
    assert not await broker.abort(uid)
    assert await outcome(broker, uid) == ("completed", [("done", "stop")])
    assert not await broker.abort(uid)
    assert f"cancel:{uid}" not in await leftovers(broker)


async def test_a_deadline_ends_a_request_and_retention_never_ends_an_unfinished_one(broker):
    late, patient = await submit(broker, "late", deadline_seconds=600), await submit(broker, "patient")
    assert await broker.sweep(10) == 0
    await come_due(broker, "deadlines", late, patient)
    await come_due(broker, "expiry", late, patient)
    assert await outcome(broker, late) == ("expired", [("", "abort")])
    assert (await state(broker, patient)).status == "queued"


async def test_only_tethered_requests_end_with_their_gateway(broker):
    tethered, named = (
        await submit(broker, "a", gateway="g", abort_on_disconnect=True),
        await submit(broker, "b", gateway="g"),
    )
    await outlive(broker, "g")
    assert [(await state(broker, uid)).cancelled for uid in (tethered, named)] == ["aborted", None]


async def test_watchers_hear_what_they_asked_for_once_and_need_no_lease(broker):
    async with hearing(broker, "g1") as reader, hearing(broker, "g2") as waiter, hearing(broker, "w", "wake") as worker:
        uid = await submit(broker, "a", gateway="g1", watch="waiting")
        for gateway, watch in [("g1", "reading"), ("g1", "reading"), ("g2", "waiting"), ("g3", "reading")]:
            await broker.watch(uid, gateway, watch)
        [lease] = await take(broker, "w")
        await write(broker, "w", lease, 0, "a b\nc", end=result(lease))
        await settle(broker)
    settled = Settled(uid, "completed", result(lease))
    assert reader == [Wrote(uid, 0, entry("a b\nc")), Wrote(uid, 0, result(lease)), settled]
    assert (waiter, worker) == ([settled], [Queued(LANE, Waiting(1))])


async def test_a_large_answer_is_announced_without_its_text(broker):
    uid = await submit(broker, "a", gateway="g", watch="waiting")
    await finish(broker, "w", *await take(broker, "w"), "x" * 300_000)
    async with hearing(broker, "g") as heard:
        assert await outcome(broker, uid) == ("completed", [("x" * 300_000, "stop")])
    assert heard == [Settled(uid, "completed", None)]


async def test_requests_are_listed_newest_first_in_pages(broker):
    for id in "abcde":
        await submit(broker, id)
    await take(broker, "w", 2)
    page = await broker.requests(["acme"], None, 3)
    assert [row.id for row in page + await broker.requests(["acme"], None, 3, page[-1].cursor)] == list("edcba")
    assert [row.id for row in await broker.requests(["acme"], "running", 9)] == ["b", "a"]
    assert await broker.requests(["other"], None, 9) == []


async def test_a_card_outlives_its_worker(broker):
    card = ScriptedEngine().card
    async with hearing(broker, "g") as heard:
        await broker.publish_card(card, TOKENIZER.vocabulary)
    assert [type(notice) for notice in heard] == [CardChanged]
    assert (await broker.cards(), await broker.vocabulary(card.tokenizer)) == ({"scripted": card}, TOKENIZER.vocabulary)


async def test_a_request_of_another_format_is_left_alone(broker):
    redis, prefix = broker.client.redis, broker.client.prefix
    uid = await submit(broker, "a", gateway="g", abort_on_disconnect=True, deadline_seconds=600)
    await take(broker, "w")
    await redis.hset(f"{prefix}request:{uid}", mapping={"format": 2, "record": '{"format":2}'})
    await redis.hset(f"{prefix}backlog", "2:whatever", 1)
    await redis.hset(f"{prefix}about", "newer", '{"format":2,"id":[]}')
    await redis.xadd(f"{prefix}results", {"other": "fields"})
    before = await leftovers(broker)
    await outlive(broker, "w", "g")
    await come_due(broker, "deadlines", uid)
    await settle(broker)
    assert not await broker.abort(uid)
    assert await leftovers(broker) == before
    assert (await broker.collect([uid]), await broker.members(), (await broker.beat(member("w"))).backlog) == (
        {},
        [],
        {},
    )


@pytest.mark.parametrize(("stored", "ends"), [('{"format":2}', False), ("not JSON", True), ('{"format":1}', True)])
async def test_a_job_that_cannot_be_read_stops_no_worker(broker, monkeypatch, stored, ends):
    with monkeypatch.context() as patch:
        patch.setattr("headrace.broker.broker.encode", lambda record: stored.encode())
        uid = await submit(broker, "a")
    await submit(broker, "b")
    assert [lease.job.text for lease in await take(broker, "w", 2)] == ["b 0"]
    assert (f"{uid}:0" not in (await broker.beat(member("w"))).held) == ends


async def test_workers_and_aggregators_that_race_share_no_job_and_settle_once(broker):
    uids = [await submit(broker, id, 3, gateway="g", watch="waiting") for id in "abcd"]
    shares = await asyncio.gather(*(take(broker, f"w{number}", 4) for number in range(4)))
    assert sorted(lease.ref for share in shares for lease in share) == sorted(
        f"{u}:{i}" for u in uids for i in range(3)
    )
    for number, share in enumerate(shares):
        assert all([await finish(broker, f"w{number}", lease) for lease in share])
    async with hearing(broker, "g") as heard:
        await asyncio.gather(settle(broker), settle(broker), settle(broker))
    assert sorted(notice.uid for notice in heard) == sorted(uids)
