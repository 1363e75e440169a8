import asyncio

import pytest
from msgspec.structs import replace

from headrace.broker.records import State
from headrace.messages import Choice, Damaged, Outline, Request, Result, Usage
from headrace.requests.errors import as_api_error
from headrace.settings.common import AggregatorSettings
from headrace_aggregator.main import Aggregator, assemble
from rig.queueing import come_due, entry, finish, leftovers, outlive, settle, state, submit, take, write
from rig.stack import until

OUTLINES = [Outline("chat", 0, 2, 10), Outline("graph", 2, 1, 0)]
REQUEST = Request(uid="u", id="a", tenant="acme", created=0, outlines=OUTLINES)
SOLVED = Result([Choice(index=2, task="graph", text="solved", finish="stop")], Usage(1, 2, 3))
JOURNAL = [entry("a"), replace(entry("z"), choice=1, finish="stop"), entry("hidden", visible=False), entry("b", 1)]


@pytest.mark.parametrize(
    ("cancelled", "failures", "status", "cut"),
    [
        ("aborted", {}, "aborted", "abort"),
        ("expired", {}, "expired", "abort"),
        (None, {0: "why"}, "completed", "error"),
    ],
)
def test_a_job_that_was_cut_short_keeps_its_visible_text_and_its_place(cancelled, failures, status, cut):
    found, answer = assemble(State(REQUEST, "running", None, cancelled, {1: SOLVED}, failures, {0: JOURNAL}))
    assert (found, answer.usage) == (status, Usage(11, 6, 3))
    assert [(it.index, it.text, it.finish, it.error) for it in answer.choices] == [
        (0, "ab", cut, failures.get(0)),
        (1, "z", "stop", None),
        (2, "solved", "stop", None),
    ]


def test_a_request_fails_only_when_all_its_prompts_do():
    assert assemble(State(REQUEST, "running", None, None, failures={0: "why", 1: "why"}))[0] == "failed"


def test_a_lone_result_is_the_whole_answer_as_the_broker_assumes():
    request = replace(REQUEST, outlines=OUTLINES[1:])
    assert assemble(State(request, "running", None, None, {0: SOLVED})) == ("completed", SOLVED)


async def test_it_settles_ends_what_is_overdue_and_then_deletes_it(broker):
    await submit(broker, "done", 2)
    for lease in await take(broker, "w", 2):
        await finish(broker, "w", lease)
    await submit(broker, "late", deadline_seconds=0.001)
    running = asyncio.create_task(Aggregator(AggregatorSettings(retention_seconds=0.001), broker).run())

    async def clean():
        return not await leftovers(broker)

    await until(clean, "Redis to return to its baseline")
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert await broker.members() == []


async def test_it_gets_past_records_that_it_cannot_read_and_keeps_no_position_after(broker):
    results = broker.client.prefix + "results"
    for _ in range(70):
        await broker.client.redis.xadd(results, {"format": 2, "uid": "newer"})
    newer, sound = await submit(broker, "newer"), await submit(broker, "sound")
    await broker.client.redis.hset(f"{broker.client.prefix}request:{newer}", "record", '{"format":2}')
    assert await broker.abort(newer) and await broker.abort(sound)
    aggregator = Aggregator(AggregatorSettings(), broker)
    assert await aggregator.settle(await aggregator.settle("0", 0), 0) == "0"
    assert ((await state(broker, sound)).status, await broker.client.redis.xlen(results)) == ("aborted", 71)


DAMAGE = pytest.mark.parametrize("damage", ['{"format":1,"outlines":0,"choices":0,"texts":0}', '{"form'])


@DAMAGE
async def test_a_damaged_journal_or_result_fails_its_prompt_alone(broker, damage):
    uid, redis, prefix = await submit(broker, "a", 3), broker.client.redis, broker.client.prefix
    first, *others = await take(broker, "w", 3)
    await write(broker, "w", first, 0, "kept", "late_failures", "behind")
    for lease in others:
        await finish(broker, "w", lease)
    await redis.lset(f"{prefix}journal:{first.ref}", 1, damage)
    await redis.hset(f"{prefix}jobs:{uid}", "result:1", damage)
    await outlive(broker, "w")
    assert await take(broker, "next") == []
    await settle(broker)
    choices = (await state(broker, uid)).answer.choices
    assert [(it.text, it.finish) for it in choices] == [("kept", "error"), ("", "error"), ("done", "stop")]
    assert "Entry record cannot be read" in choices[0].error and "Result record cannot be read" in choices[1].error


@DAMAGE
async def test_a_damaged_request_fails_and_expires(broker, damage):
    uid = await submit(broker, "a", 2)
    await broker.client.redis.hset(f"{broker.client.prefix}request:{uid}", "record", damage)
    for lease in await take(broker, "w", 2):
        await finish(broker, "w", lease)
    await settle(broker)
    assert [it.id for it in await broker.requests(["acme"], "failed", 10)] == ["a"]
    with pytest.raises(Damaged) as caught:
        await broker.find("acme", "a")
    assert as_api_error(caught.value).status == 500  # a 503 would have clients try for ever
    await come_due(broker, "expiry", uid)
    assert not await leftovers(broker)
