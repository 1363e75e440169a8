"""An answer has a bounded size, and a write that Redis will never take fails its own request and no other."""

import dataclasses

import pytest
from msgspec.structs import replace

from headrace.broker import TooLarge, Unavailable
from headrace.broker.records import Revoked, Verdict, Write, Wrote
from headrace.messages import Job, Logprob, Sampling
from rig.queueing import (
    LANE,
    come_due,
    connect,
    entry,
    finish,
    hearing,
    leftovers,
    result,
    settle,
    state,
    submit,
    take,
    write,
)

BOUND, MIB = 10_000, 1 << 20
OTHER = dataclasses.replace(LANE, tenant="other")


@pytest.fixture
async def bounded(url):
    broker = connect(url, max_answer_bytes=BOUND)
    yield broker
    await broker.close()


@pytest.fixture(params=["proto-max-bulk-len", "client-query-buffer-limit"])
async def narrow(request, needs_redis, stack):
    """A broker whose Redis takes 1 MiB at most, and does not tell."""
    server = stack.redis(appendonly="no", **{request.param: MIB})
    with server.client() as client:
        client.execute_command("ACL SETUSER app on >secret ~* &* +@all -config")
    broker = connect(server.url.replace("//", "//app:secret@"))
    yield broker
    await broker.close()


async def ending(broker, uid):
    """The request's status, all its text, and its choices' one error."""
    await settle(broker)
    found = await state(broker, uid)
    [error] = {choice.error for choice in found.answer.choices}
    return found.status, "".join(choice.text for choice in found.answer.choices), error or ""


async def test_the_result_that_passes_the_bound_fails_the_request_and_ends_its_other_jobs(bounded):
    uid, other = await submit(bounded, "large", 6), await submit(bounded, "other", lane=OTHER)
    first, second, third, running = await take(bounded, "w", 4)
    assert await finish(bounded, "w", first, "x" * 4000) and await finish(bounded, "w", second, "x" * 4000)
    async with hearing(bounded, "w", "wake") as heard:
        assert not await finish(bounded, "w", third, "x" * 4000)
    assert Revoked(running.ref) in heard
    assert (await take(bounded, "w", 9), (await state(bounded, uid)).results) == ([], {})
    assert await finish(bounded, "w", *await take(bounded, "w", 1, OTHER), "x" * 9000)
    status, text, error = await ending(bounded, uid)
    assert (status, text) == ("failed", "") and "10,000 bytes (--max-answer-bytes)" in error
    assert await ending(bounded, other) == ("completed", "x" * 9000, "")
    await come_due(bounded, "expiry", uid, other)
    assert not await leftovers(bounded)


@pytest.mark.parametrize("grown", [{"texts": ["x" * 900]}, {"logprobs": [Logprob(1, -0.5, [(1, -0.5)] * 100)]}])
async def test_journals_are_stopped_as_they_grow_and_a_repeat_or_hidden_text_does_not_count(bounded, grown):
    uid = await submit(bounded, "a", 2)
    leases, verdicts = await take(bounded, "w", 2), []
    for start in range(0, 12, 2):
        entries = [replace(entry("", start), **grown), entry("h" * 5000, visible=False)]
        writes = [Write(lease, start, entries) for lease in leases]
        await bounded.write("w", writes)
        verdicts.append(all(await bounded.write("w", writes)))
    assert verdicts == [True] * 5 + [False]
    assert (await state(bounded, uid)).journals == {}
    assert (await ending(bounded, uid))[:2] == ("failed", "")


async def test_text_counts_once_though_both_its_journal_and_its_result_have_it(bounded):
    uid = await submit(bounded, "a")
    [lease] = await take(bounded, "w")
    assert await write(bounded, "w", lease, 0, *["x" * 30] * 300)
    assert await write(bounded, "w", lease, 300, end=result(lease, "x" * 9000))
    assert await ending(bounded, uid) == ("completed", "x" * 9000, "")


async def test_a_result_over_the_bound_is_never_sent(redis_url):
    broker = connect(redis_url, max_answer_bytes=BOUND)
    uid, redis = await submit(broker, "a"), broker.client.redis
    before = (await redis.info("stats"))["total_net_input_bytes"]
    await finish(broker, "w", *await take(broker, "w"), "x" * 5 * MIB)
    assert (await redis.info("stats"))["total_net_input_bytes"] - before < MIB
    assert (await ending(broker, uid))[0] == "failed"
    await broker.close()


async def test_an_aborted_request_whose_parts_together_pass_the_bound_gives_the_reason(bounded):
    uid = await submit(bounded, "a", 2)
    done, running = await take(bounded, "w", 2)
    assert await finish(bounded, "w", done, "x" * 8000) and await write(bounded, "w", running, 0, "y" * 8000)
    assert await bounded.abort(uid)
    status, text, error = await ending(bounded, uid)
    assert (status, text) == ("aborted", "") and "--max-answer-bytes" in error


@pytest.mark.parametrize("jobs", [1, 3])
async def test_what_a_worker_with_no_such_bound_wrote_fails_before_an_aggregator_reads_it(broker, bounded, jobs):
    uid = await submit(broker, "a", jobs)
    for lease in await take(broker, "w", jobs):
        assert await finish(broker, "w", lease, "x" * (12_000 // jobs))
    await bounded.finished("0", 0, 600)
    assert (await state(broker, uid)).results == {}
    assert (await ending(bounded, uid))[:2] == ("failed", "")


async def test_an_aggregator_reads_only_a_few_large_answers_at_a_time(broker):
    for id in "abc":
        await submit(broker, id, 2)
    for lease in await take(broker, "w", 6):
        await finish(broker, "w", lease, "x" * 3 * MIB)
    assert len((await broker.finished("0", 0, 600))[1]) == 1


async def test_large_entries_and_results_are_announced_without_their_text(broker):
    uid = await submit(broker, "a", 2, gateway="g", watch="reading")
    first, second = await take(broker, "w", 2)
    async with hearing(broker, "g") as heard:
        await write(broker, "w", first, 0, "small", "x" * 300_000)
        await finish(broker, "w", second, "x" * 300_000)
    assert heard == [Wrote(uid, 0, entry("small")), Wrote(uid, 0, None), Wrote(uid, 1, None)]
    async with hearing(broker, "g") as heard:
        await write(broker, "w", first, 2, *["x" * 200_000] * 50)
    assert len(heard) == 50 and sum(it.record is not None for it in heard) == 10


async def test_a_prompt_that_redis_will_never_take_is_refused_with_the_cause(narrow):
    with pytest.raises(TooLarge, match="proto-max-bulk-len and client-query-buffer-limit"):
        await submit(narrow, "a", [(LANE, Job(first_choice=0, text="x" * 3 * MIB))])
    assert await submit(narrow, "a", [(LANE, Job(first_choice=index, text="x" * 500_000)) for index in range(6)])


@pytest.mark.parametrize("large", ["result", "entry", "failure"])
async def test_a_write_that_redis_will_never_take_fails_its_request_alone(narrow, large):
    uids, text = [await submit(narrow, id) for id in "abc"], "x" * 3 * MIB
    before, lease, after = await take(narrow, "w", 3)
    ends = {"result": result(lease, text), "failure": text}
    heavy = Write(lease, 0, [entry(text)] * (large == "entry"), ends.get(large))
    verdicts = await narrow.write("w", [Write(before, 0, [], result(before)), heavy, Write(after, 0, [entry("y")])])
    assert verdicts == [Verdict.STORED, Verdict.REFUSED, Verdict.STORED]
    assert await narrow.abort(uids[2])
    endings = [await ending(narrow, uid) for uid in uids]
    assert [it[:2] for it in endings] == [("completed", "done"), ("failed", ""), ("aborted", "y")]
    assert "proto-max-bulk-len" in endings[1][2]


@pytest.mark.parametrize(("n", "error"), [(1, "proto-max-bulk-len"), (2000, "too large")])
async def test_an_answer_that_redis_will_never_take_fails_alone_as_it_settles(narrow, n, error):
    jobs = [(LANE, Job(first_choice=index * n, sampling=Sampling(max_tokens=1, n=n))) for index in range(4)]
    uids = [await submit(narrow, "before", 2), await submit(narrow, "large", jobs), await submit(narrow, "after", 2)]
    for lease in await take(narrow, "w", 9999):
        assert await finish(narrow, "w", lease, "x" * 700_000 if lease.ref.startswith(uids[1]) else "y")
    endings = [await ending(narrow, uid) for uid in uids]
    assert [it[:2] for it in endings] == [("completed", "yy"), ("failed", ""), ("completed", "yy")]
    assert error in endings[1][2]


async def test_an_outage_during_a_large_write_fails_nothing(needs_redis, stack):
    server = stack.redis()
    broker = connect(server.url)
    uid = await submit(broker, "a")
    [lease] = await take(broker, "w")
    server.kill()
    with pytest.raises(Unavailable):
        await finish(broker, "w", lease, "x" * 3 * MIB)
    server.restart().ready()
    assert await broker.client._takes([bytes(3 * MIB)])  # as asked after an outage that is already over
    assert await finish(broker, "w", lease, "x" * 3 * MIB)
    assert (await ending(broker, uid))[0] == "completed"
    await broker.close()
