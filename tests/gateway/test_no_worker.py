"""A request for which no worker is running says so."""

import asyncio
import threading
from contextlib import suppress

import pytest

from headrace.broker.records import Bounds, Queue, Survey, Write
from headrace.lanes import Lane, missing_worker
from headrace.messages import Load, Member
from headrace.observability.metrics.catalog import UNSERVED
from headrace_gateway.metrics import Gauges
from headrace_worker.jobs import task_named
from rig.scripted import ScriptedEngine
from rig.stack import until

QUICK = {"lease_seconds": 1, "no_worker_seconds": 0.01, "keep_alive_seconds": 0.05}
LANE = Lane("chat", 2, "m", "r", "high", "default")


def worker(**fields):
    return Member(**{"id": "1", "service": "worker", "name": "w", "model": "m", "revision": "r"} | fields)


NEWER = worker(tasks={"chat": 2}, revision="newer")


@pytest.mark.parametrize(
    ("members", "words", "temporary"),
    [
        ([], "no worker is running for the chat task of the model m", False),
        ([worker(tasks={"mmlu": 2})], "no worker is running", False),
        ([worker(tasks={"chat": 1})], "no worker is running", False),
        ([worker(tasks={"chat": 2}, model="other")], "no worker is running", False),
        ([worker(tasks={"mmlu": 2}, ready=False, revision="")], "no worker is running", False),
        ([worker(tasks={"chat": 2}, load=Load(draining=True))], "is draining", False),
        ([worker(tasks={"chat": 2}, ready=False, revision="")], "still loading", True),
        ([NEWER], "another will take it on", True),
        ([NEWER, worker(tasks={"mmlu": 2}, ready=False, revision="")], "another will take it on", True),
        ([NEWER, worker(tasks={"chat": 2}, load=Load(draining=True))], "is draining", False),
    ],
)
def test_why_a_lane_has_no_worker(members, words, temporary):
    found = missing_worker(LANE, members)
    assert words in found.message
    assert found.temporary is temporary
    assert missing_worker(LANE, [*members, worker(tasks={"chat": 2})]) is None


def test_jobs_that_are_adopted_raise_no_alarm():
    def unserved(*members):
        gauges = Gauges()
        gauges.add_queues(Survey([Queue(LANE, 7, 1, 600.0)], {}, 0, []), members, Bounds())
        return sum(gauges.values[UNSERVED].values())

    assert (unserved(), unserved(NEWER), unserved(worker(tasks={"chat": 2}, ready=False, revision=""))) == (7, 0, 7)


async def stopped(task):
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


async def test_a_receipt_warns_until_a_worker_comes(deployment, graph):
    deployment.aggregator()
    client = await deployment.gateway()
    for _ in range(2):  # new, and then known
        receipt = await client.ask("/v1/requests", 202, prompt=graph, request_id="a")
        assert "no worker is running for the graph task" in receipt["warning"]
    await deployment.worker(ScriptedEngine())
    assert (await client.get("/v1/requests/a?wait=60")).json()["status"] == "completed"
    assert "warning" not in await client.ask("/v1/requests", 202, prompt=graph)


async def test_a_waiting_client_is_told_and_only_a_named_request_stays(deployment, graph):
    deployment.aggregator()
    client = await deployment.gateway(**QUICK)
    for name in (None, "kept"):
        error = (await client.ask(expect=503, prompt=graph, request_id=name))["error"]
        assert error["code"] == "no_worker"
        assert "the graph task" in error["message"]
    streamed = await client.post("/v1/completions", json={"prompt": graph, "stream": True})
    assert '"code":"no_worker"' in streamed.text

    async def settled():
        statuses = [it["status"] for it in (await client.get("/v1/requests")).json()["data"]]
        return statuses == ["aborted", "queued", "aborted"]

    await until(settled, "the unnamed requests to be aborted")
    await deployment.worker(ScriptedEngine())
    assert "9" in (await client.ask(prompt=graph, request_id="kept"))["choices"][0]["text"]


async def test_a_client_whose_answer_was_begun_waits_for_the_next_worker(deployment):
    deployment.aggregator()
    first = await deployment.worker(engine := ScriptedEngine(manual=True))
    client = await deployment.gateway(**QUICK)
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "stream": True}
    async with client.stream("POST", "/v1/chat/completions", json=body) as reply:
        lines = reply.aiter_lines()
        await until(lambda: engine.generations, "the job to start")
        await stopped(first)
        while "no worker is running for the chat task" not in await anext(lines):
            pass
        assert (await client.chat(503))["error"]["code"] == "no_worker"  # so the patience has run out
        await deployment.worker(ScriptedEngine())
        rest = [line async for line in lines if line.startswith("data:")]
    assert rest[-1] == "data: [DONE]"
    assert not any("error" in line for line in rest)


@pytest.mark.parametrize("prompts", ["of one task", "of two tasks"])
async def test_a_list_that_is_part_done_is_not_thrown_away(deployment, graph, prompts):
    """Whole, for the work that the missing worker had done on it; streamed, for the text that its client has."""
    deployment.aggregator()
    broker, first = deployment.broker, await deployment.worker(ScriptedEngine())
    idlers = [it for it in await broker.members() if it.service == "worker"]
    await stopped(first)
    for it in idlers:  # they take nothing but what the test takes for them
        await broker.beat(it)
    client = await deployment.gateway(**QUICK)
    streamed = prompts == "of two tasks"
    body = {"prompt": [graph, "Why?"], "stream": True} if streamed else {"prompt": [graph, graph]}
    asking = asyncio.create_task(client.post("/v1/completions", json=body))

    async def graph_lane():
        return next((it for it in await broker.readings.waiting_lanes() if it.task == "graph"), None)

    (lease,), _ = await broker.take(idlers[0].id, [(await until(graph_lane, "the request"), 1)])
    await broker.write(idlers[0].id, [Write(lease, 0, [], await task_named("graph")(lease.job))])
    for it in idlers:
        await broker.leave(it.id)
    for _ in range(2):
        assert (await client.ask(expect=503, prompt=body["prompt"][1:]))["error"]["code"] == "no_worker"
    await deployment.worker(ScriptedEngine())
    reply = await asking
    assert reply.status_code == 200 and "error" not in reply.text


async def test_a_whole_list_is_told_of_a_task_that_nobody_has_begun(deployment, graph):
    deployment.aggregator()
    await stopped(await deployment.worker(ScriptedEngine()))
    deployment.loading_worker(None, tasks="graph")
    client = await deployment.gateway(**QUICK)
    await client.ask("/v1/requests", 202, prompt=graph, request_id="a")
    await client.get("/v1/requests/a?wait=60")
    assert "the infobench task" in (await client.ask(expect=503, prompt=[graph, "Why?"]))["error"]["message"]


async def test_a_worker_that_is_loading_is_waited_for(deployment):
    deployment.aggregator()
    engine, loaded = ScriptedEngine(), threading.Event()
    await stopped(await deployment.worker(engine))
    deployment.loading_worker(lambda _: loaded.wait(60) and engine, model=engine.card.model)

    async def loading():
        return any(not it.ready for it in await deployment.broker.members())

    await until(loading, "the worker to begin loading")
    client = await deployment.gateway(**QUICK)
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "stream": True}
    async with client.stream("POST", "/v1/chat/completions", json=body) as reply:
        lines, remarks = reply.aiter_lines(), 0
        while remarks < 10:
            remarks += "is still loading" in await anext(lines)
        loaded.set()
        assert [line async for line in lines if line.startswith("data:")][-1] == "data: [DONE]"
