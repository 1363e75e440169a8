"""A worker's intake, between a real broker and a scripted engine."""

import asyncio
from collections import Counter
from dataclasses import replace
from unittest.mock import AsyncMock

import pytest

from headrace.broker import Unavailable
from headrace.event_loop import PriorityGate
from headrace.lanes import Lane
from headrace.messages import Job, Member
from headrace.settings.worker import WorkerSettings
from headrace_worker.engine.interface import Hung
from headrace_worker.intake import Intake
from rig.queueing import LANE, member, outlive, settle, state, submit, take, write
from rig.scripted import ScriptedEngine, answered, job
from rig.stack import redis_program, until

HOUR_MS = 3_600_000  # a window that never ends by itself
GRAPHS = Lane("graph", 1, "", "", "normal", "acme")
GRAPH = Job(first_choice=0, text="A -> B: 3. What is the shortest path from A to B?")


@pytest.fixture
def url(request):
    return request.getfixturevalue("redis_url" if redis_program() else "fake_redis_url")


@pytest.fixture
async def start(broker):
    """Starts an intake, and returns its task. Its heartbeats are an hour apart unless `beat` says otherwise."""
    tasks = []

    async def start(engine, id="w", beat=3600, **settings):
        kind = {"model": "scripted", "revision": engine.card.revision} if engine else {}
        worker = Member(id=id, service="worker", name=id, tasks={"completion" if engine else "graph": 1}, **kind)
        intake = Intake(
            broker, WorkerSettings(**{"batch_window_ms": 0, "hang_seconds": 1e9} | settings), worker, engine
        )
        intake.heartbeat.interval = beat
        intake.heartbeat.beat = beats = AsyncMock(wraps=intake.heartbeat.beat)
        tasks.append(asyncio.create_task(intake.run()))
        await until(lambda: beats.await_count >= 2 and not intake._asking.locked(), "it to start and to subscribe")
        return tasks[-1]

    yield start
    for task in tasks:
        task.cancel()
    for ending in await asyncio.gather(*tasks, return_exceptions=True):
        assert isinstance(ending, asyncio.CancelledError | Hung), ending


async def ask(broker, id, prompts=1, lane=LANE):
    return await submit(broker, id, [(lane, job(first_choice=index, seed=index)) for index in range(prompts)])


async def answer(broker, uid):
    async def settled():
        await settle(broker)
        return (await state(broker, uid)).answer

    return await until(settled, "the answer")


async def holds(broker, jobs):
    async def held():
        return sum(queue.running for queue in (await broker.survey()).queues) == jobs

    await until(held, f"{jobs} jobs to be held")


async def journals(broker, uid, entries):
    async def stored():
        return len((await state(broker, uid)).journals.get(0, [])) == entries

    await until(stored, f"{entries} journal entries")


async def calm_text():
    return (await answered(job(), "completion", ScriptedEngine())).end.choices[0].text


async def test_a_window_gathers_jobs_until_the_batch_is_full(broker, start):
    await start(engine := ScriptedEngine(), batch_window_ms=HOUR_MS, batch_max_size=3)
    for number in (1, 2):
        await ask(broker, str(number))
        await holds(broker, number)
    assert engine.generations == []
    await answer(broker, await ask(broker, "3"))
    assert engine.batches == [3] * 8


async def test_a_lone_job_starts_when_its_window_ends(broker, start):
    await start(ScriptedEngine(), batch_window_ms=10)
    assert (await answer(broker, await ask(broker, "a"))).choices[0].text == await calm_text()


async def test_graph_jobs_skip_the_window_and_are_each_answered_in_their_place(broker, start):
    await start(None, batch_window_ms=HOUR_MS)
    for id, size in enumerate([1, 1, 200, 1]):  # from the second on, the worker is waiting at the lane
        jobs = [(GRAPHS, Job(first_choice=n, text=GRAPH.text.replace("3", str(n + 1)))) for n in range(size)]
        choices = (await answer(broker, await submit(broker, str(id), jobs))).choices
        assert [choice.text.split()[-1] for choice in choices] == [f"{n + 1}." for n in range(size)]


async def test_a_batch_size_of_one_switches_batching_and_the_window_off(broker, start):
    await start(engine := ScriptedEngine(), batch_window_ms=HOUR_MS, batch_max_size=1)
    await answer(broker, await ask(broker, "a", 3))
    assert engine.batches == [1] * 24


async def test_a_busy_engine_takes_a_newcomer_without_a_window(broker, start):
    await start(engine := ScriptedEngine(manual=True), batch_window_ms=HOUR_MS, batch_max_size=3)
    await ask(broker, "a")
    mates = await ask(broker, "mates", 2)
    await until(lambda: len(engine.runs) == 3, "a full batch")
    await broker.abort(mates)
    await until(lambda: len(engine.runs) == 1, "the mates to leave")
    await ask(broker, "newcomer")
    await until(lambda: len(engine.runs) == 2, "the newcomer to join")


async def test_abort_frees_a_place_on_a_full_worker_and_a_queued_job_never_runs(broker, start):
    await start(engine := ScriptedEngine(manual=True), batch_max_size=1)
    running, queued = await ask(broker, "running"), await ask(broker, "queued")
    await submit(broker, "next", [(LANE, job("next"))])
    await until(lambda: engine.runs, "the first job")
    engine.step()
    await journals(broker, running, 1)
    assert await broker.abort(queued) and await broker.abort(running)
    await until(lambda: len(engine.generations) == 2, "the next job")
    assert [bytes(run.generation.prompt) for run in engine.runs.values()] == [b"next"]
    [choice] = (await answer(broker, running)).choices
    assert (choice.text, choice.finish) == ((await calm_text())[0], "abort")


async def test_a_crowded_engine_leaves_the_backlog_in_redis(broker, start):
    await start(engine := ScriptedEngine(manual=True))
    first = await ask(broker, "a")
    await until(lambda: engine.runs, "the first job")
    engine.is_full = True
    await ask(broker, "b")
    for entries in (1, 2, 3):
        engine.step()
        await journals(broker, first, entries)
    assert len(engine.generations) == 1
    engine.is_full = False
    engine.step()
    await until(lambda: len(engine.runs) == 2, "the second job")


async def test_a_worker_that_stops_stores_its_last_tokens_and_another_goes_on_from_them(broker, start):
    first = await start(engine := ScriptedEngine(manual=True), stream_interval=2)
    uid = await ask(broker, "a")
    await until(lambda: engine.runs, "the job")
    for _ in range(3):
        engine.step()
    await journals(broker, uid, 1)
    first.cancel()
    await start(successor := ScriptedEngine(), id="w2")
    assert (await answer(broker, uid)).choices[0].text == await calm_text()
    assert (successor.generated[0], engine.runs) == ((0, 0, 3), {})


async def test_a_worker_whose_lease_has_gone_stops_at_its_next_write(broker, start):
    await start(engine := ScriptedEngine(manual=True))
    uid = await ask(broker, "a")
    await until(lambda: engine.runs, "the job")
    await broker.client.redis.hset(f"{broker.client.prefix}held:w", f"{uid}:0", "another 0 0")
    [stale] = engine.runs
    engine.step()
    await until(lambda: stale not in engine.runs, "the generation to be closed")
    assert (await state(broker, uid)).journals == {}


@pytest.mark.parametrize("call", ["take", "write"])
async def test_lost_replies_change_nothing(broker, start, monkeypatch, call):
    send, losses = getattr(broker, call), [True, False, True]

    async def lossy(*arguments):
        reply = await send(*arguments)
        if losses and losses.pop():
            raise Unavailable
        return reply

    monkeypatch.setattr(broker, call, lossy)
    await start(engine := ScriptedEngine(), beat=0.02)
    assert (await answer(broker, await ask(broker, "a"))).choices[0].text == await calm_text()
    assert len(engine.generated) == 8


async def test_a_suspect_runs_alone_until_it_has_journalled_a_token(broker, start):
    await ask(broker, "suspect")
    for _ in range(2):
        await take(broker, "dying")
        await outlive(broker, "dying")
    await ask(broker, "others", 2)
    await start(engine := ScriptedEngine(manual=True), batch_max_size=3, batch_window_ms=HOUR_MS)
    await until(lambda: engine.runs, "the suspect")
    await holds(broker, 1)
    engine.step()
    await until(lambda: len(engine.runs) == 3, "the others to join")
    assert engine.batches == [1]


async def test_a_hung_engine_keeps_no_heartbeat_and_hands_nothing_back(broker, start):
    await ask(broker, "a")
    with pytest.raises(Hung):
        await (await start(ScriptedEngine(manual=True), beat=0.01, hang_seconds=0.05))
    assert len((await broker.beat(member("w"))).held) == 1


async def test_an_orphaned_lane_is_adopted_but_its_visible_text_is_not_continued(broker, start):
    old = replace(LANE, revision="r0")
    uid = await ask(broker, "a", 2, old)
    await write(broker, "old", *await take(broker, "old", 1, old), 0, "seen")
    await broker.leave("old")
    await start(ScriptedEngine(), beat=0.02, adopt_seconds=0)
    begun, fresh = (await answer(broker, uid)).choices
    assert (begun.text, begun.finish, fresh.finish) == ("seen", "error", "length")
    assert (await broker.cards())["scripted"].revision == "r1"


async def test_a_full_worker_takes_higher_work_at_once_and_tells_the_engine_its_priority(broker, start):
    await start(engine := ScriptedEngine(manual=True), batch_max_size=2)
    await ask(broker, "batch", 5, replace(LANE, priority="low"))
    await until(lambda: len(engine.runs) == 2, "a full batch")
    await ask(broker, "chat")
    await until(lambda: len(engine.runs) == 3, "the chat to join")
    assert [generation.priority for generation in engine.generations] == [2, 2, 1]


async def test_tenants_share_two_workers_by_tokens_and_weights(broker, start):
    for tenant, jobs, tokens in [("acme", 200, 40), ("other", 400, 5)]:
        lane = replace(LANE, tenant=tenant)
        await submit(broker, tenant, [(lane, job("x" * 10 * tokens, n, max_tokens=tokens)) for n in range(jobs)])
    engines = [ScriptedEngine(manual=True), ScriptedEngine(manual=True)]
    for number, engine in enumerate(engines):
        await start(engine, id=f"w{number}", batch_max_size=2, tenant_weights="acme:2")
    while sum(len(engine.generations) for engine in engines) < 100:
        await until(lambda: all(len(engine.runs) >= 2 for engine in engines), "both to be full")
        while all(len(engine.runs) >= 2 for engine in engines):
            for engine in engines:
                engine.step()
    tokens = Counter()
    for generation in engines[0].generations + engines[1].generations:
        tokens[generation.salt] += len(generation.prompt) + 2 * generation.sampling.max_tokens
    assert tokens["acme"] / tokens["other"] == pytest.approx(2, rel=0.2)


@pytest.mark.parametrize("lane", [LANE, GRAPHS], ids=["model", "graph"])
async def test_a_tenant_beyond_its_rate_waits_and_others_do_not(broker, start, lane):
    await start(ScriptedEngine() if lane.model else None, tenant_rates="acme:0.1")
    prompt = job() if lane.model else GRAPH
    await submit(broker, "limited", [(lane, prompt)] * 3)
    await until(lambda: broker.client.redis.exists(f"{broker.client.prefix}paid"), "its first job to be counted")
    await holds(broker, 0)
    await answer(broker, await submit(broker, "free", [(replace(lane, tenant="other"), prompt)]))
    assert [(queue.lane, queue.waiting) for queue in (await broker.survey()).queues] == [(lane, 2)]


async def test_the_gate_lets_higher_work_overtake_but_not_for_ever():
    gate, order = PriorityGate(), []

    async def enter(name, priority):
        await gate.enter(priority)
        order.append(name)

    tasks = [asyncio.create_task(enter(*job)) for job in [("gone", 0), ("low", 2), *[("normal", 1)] * 300]]
    await asyncio.sleep(0)
    tasks[0].cancel()
    await asyncio.gather(*tasks[1:])
    assert order.index("low") == 255
