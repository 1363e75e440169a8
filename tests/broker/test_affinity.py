"""A conversation's turn prefers the worker that ran the one before it, and never waits long for it."""

from dataclasses import replace

import pytest

from headrace.broker.affinity import prefix_names
from headrace.messages import Job, Load, Member
from rig.queueing import LANE, finish, leftovers, outlive, settle, submit, take

PATIENCE_MS = 600_000  # so that no wait ends by itself
FIRST = list(range(100))


async def join(broker, id, **fields):
    await broker.beat(Member(id=id, service="worker", name=id, model=LANE.model, tasks={LANE.task: 1}, **fields))


async def ask(broker, id, tokens, lane=LANE):
    return await submit(broker, id, [(lane, Job(first_choice=0, text=id, tokens=tokens))])


async def taken(broker, worker, places=1, patience_ms=PATIENCE_MS, starved=False, lane=LANE):
    leases, _ = await broker.take(worker, [(lane, places)], (), patience_ms, starved)
    return [lease.job.text for lease in leases]


@pytest.fixture
async def broker(broker):
    """Two workers, of which `holder` has run the prompt FIRST."""
    await join(broker, "holder")
    await join(broker, "other")
    await ask(broker, "first", FIRST)
    await finish(broker, "holder", *await take(broker, "holder"))
    return broker


@pytest.mark.parametrize("length", [16, 100, 5000, 128_000])
def test_a_longer_prompt_finds_a_prompts_last_name_though_its_end_was_rewritten(length):
    names = prefix_names("lane", tokens := list(range(length)))
    assert len(names) < 200
    assert names[-1] in prefix_names("lane", tokens[:-8] + [7] * 3000)
    assert names[-1] not in prefix_names("lane", [7, *tokens[1:]])


async def test_others_take_the_jobs_behind_a_turn_and_leave_it_for_the_holder(broker):
    await ask(broker, "second", FIRST * 9)
    await ask(broker, "same start", FIRST * 2)  # the turn before draws only one
    await ask(broker, "stranger", FIRST[::-1])
    assert await taken(broker, "other", 3) == ["same start", "stranger"]
    assert await taken(broker, "other", starved=True) == []
    [lease], left = await broker.take("holder", [(LANE, 1)], (), PATIENCE_MS)
    assert (lease.job.text, lease.fresh, left) == ("second", True, {})

    await outlive(broker, "holder")
    assert await taken(broker, "other") == ["second"]


async def test_a_worker_that_has_other_work_takes_it_after_ten_waits(broker):
    uid = await ask(broker, "second", FIRST * 2)
    assert await taken(broker, "other") == []
    await broker.client.redis.hincrby(f"{broker.client.prefix}jobs:{uid}", "passed:0", -9 * PATIENCE_MS)
    assert await taken(broker, "other") == []
    await broker.client.redis.hincrby(f"{broker.client.prefix}jobs:{uid}", "passed:0", -PATIENCE_MS)
    assert await taken(broker, "other") == ["second"]


@pytest.mark.parametrize("why", ["dead", "draining", "overloaded", "another tenant", "switched off"])
async def test_a_turn_does_not_wait_where_that_is_of_no_use(broker, why):
    lane = replace(LANE, tenant="rival") if why == "another tenant" else LANE
    if why == "dead":
        await join(broker, "third")
        await outlive(broker, "holder")
    elif why == "draining":
        await join(broker, "holder", load=Load(draining=True))
    elif why == "overloaded":
        await submit(broker, "many", 9)
        await take(broker, "holder", 9)
    await ask(broker, "second", FIRST * 2, lane)
    assert await taken(broker, "other", patience_ms=PATIENCE_MS * (why != "switched off"), lane=lane) == ["second"]


async def test_a_longer_prefix_on_a_worker_that_is_gone_hides_no_shorter_one(broker):
    await join(broker, "gone")
    for id, tokens, worker in ("long", FIRST * 3, "gone"), ("short", FIRST, "holder"):
        await ask(broker, id, tokens)
        await finish(broker, worker, *await take(broker, worker))
    await outlive(broker, "gone")
    await ask(broker, "second", FIRST * 4)
    assert await taken(broker, "other") == []


async def test_a_turn_that_was_left_can_be_aborted(broker):
    uid = await ask(broker, "second", FIRST * 2)
    assert await taken(broker, "other") == []
    await broker.abort(uid)
    assert await taken(broker, "holder") == []
    await settle(broker)
    assert not [key for key in await leftovers(broker) if key.startswith(("returned", "lane", "backlog", "jobs"))]
