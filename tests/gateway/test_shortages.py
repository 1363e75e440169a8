"""A request for which no worker is running says so."""

import asyncio
import threading
from contextlib import suppress

import pytest

from headrace.lanes import Lane
from headrace.messages import Load, Member
from headrace.staffing import shortage
from scripted import ScriptedEngine
from stack import until

QUICK = {"lease_seconds": 1, "no_worker_seconds": 0.01, "keep_alive_seconds": 0.05}
LANE = Lane("chat", 2, "m", "r", "high", "default")


def worker(**fields):
    return Member(**{"id": "1", "service": "worker", "name": "w", "model": "m", "revision": "r"} | fields)


@pytest.mark.parametrize(
    ("members", "words", "passing"),
    [
        ([], "no worker is running for the chat task of the model m", False),
        ([worker(tasks={"mmlu": 2})], "no worker is running", False),
        ([worker(tasks={"chat": 1})], "no worker is running", False),
        ([worker(tasks={"chat": 2}, model="other")], "no worker is running", False),
        ([worker(tasks={"mmlu": 2}, ready=False, revision="")], "no worker is running", False),
        ([worker(tasks={"chat": 2}, load=Load(draining=True))], "is draining", False),
        ([worker(tasks={"chat": 2}, ready=False, revision="")], "still loading", True),
        ([worker(tasks={"chat": 2}, revision="newer")], "another will take it on", True),
    ],
)
def test_why_a_lane_has_no_worker(members, words, passing):
    found = shortage(LANE, members)
    assert words in found.message
    assert found.passing is passing
    assert shortage(LANE, [*members, worker(tasks={"chat": 2})]) is None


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
