"""A gateway or an aggregator dies."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from headrace import AsyncClient, Client
from rig.aof import times_answered
from rig.deployment import Deployment, read
from rig.stack import PATIENCE, wait_for
from rig.toy import MODEL, PROMPT, TEXT, TOY, toy_text


def test_a_stream_resumes_on_another_gateway(deployment: Deployment) -> None:
    doomed, worker = deployment.stack.gateway(model=MODEL), deployment.worker(hold=10)
    with Client([doomed.ready().url, deployment.gateway.url]) as client:
        request = client.submit(PROMPT, **TOY)
        stream = client.stream(request)
        before = read(stream, 10)
        doomed.kill()
        worker.gate.hold(25)
        deployment.await_journal(request, 25)  # some text is made while nobody reads

        during = read(stream, 15)
        worker.gate.open()
        assert before + during + read(stream) == TEXT


async def test_the_async_client_waits_out_a_restart(deployment: Deployment) -> None:
    gateway, worker = deployment.stack.gateway(model=MODEL), deployment.worker(hold=10)
    async with AsyncClient(gateway.ready().url, retry_seconds=PATIENCE) as client:
        request = await client.submit(PROMPT, **TOY)
        waiting, text = asyncio.create_task(client.wait(request, PATIENCE)), ""
        async for chunk in client.stream(request):
            text += chunk.text
            if chunk.text and len(text) == 10:
                gateway.restart()
                worker.gate.open()

        assert text == (await waiting).text == TEXT
    assert worker.gate.positions() == list(range(40))


def test_a_submission_whose_reply_is_lost_is_not_made_twice(deployment: Deployment) -> None:
    doomed, worker = deployment.stack.gateway(model=MODEL), deployment.worker()
    known = len(list(deployment.client.requests()))

    def die_on_accepting(response: httpx.Response) -> None:
        if response.status_code == 202 and doomed.alive:
            doomed.kill()
            raise httpx.ReadError("the reply never came")

    doomed.ready(), worker.ready()
    with httpx.Client(event_hooks={"response": [die_on_accepting]}, timeout=PATIENCE) as http:
        assert Client([doomed.url, deployment.gateway.url], http=http).ask(PROMPT, **TOY).text == TEXT
    assert not doomed.alive
    assert len(list(deployment.client.requests())) == known + 1
    assert worker.gate.positions() == list(range(40))


def test_a_named_request_outlives_its_gateway_and_an_unnamed_one_does_not(deployment: Deployment) -> None:
    doomed, worker = deployment.stack.gateway(model=MODEL), deployment.worker(hold=10)
    doomed.ready(), worker.ready()
    unnamed = TOY | {"prompt": PROMPT}
    named = unnamed | {"request_id": "outlives"}

    def post(url: str, body: dict) -> httpx.Response:
        return httpx.post(f"{url}/v1/completions", json=body, timeout=PATIENCE)

    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(post, doomed.url, body) for body in (named, unnamed)]
        deployment.await_figure(worker, "held", 2)
        [orphan] = {request.id for request in deployment.client.requests("running")} - {"outlives"}
        doomed.kill()
        for call in calls:
            with pytest.raises(httpx.TransportError):
                call.result()

    assert deployment.wait(orphan).status == "aborted"
    worker.gate.open()
    assert post(deployment.gateway.url, named).json()["choices"][0]["text"] == TEXT
    assert len(worker.gate.passed()) == 10 + 40


def test_each_request_settles_once_as_aggregators_die_and_multiply(deploy: Callable[..., Deployment]) -> None:
    deployment = deploy(aggregators=0)
    aggregators = [deployment.stack.aggregator() for _ in range(3)]
    worker = deployment.worker().ready()
    requests = {}

    def submit(count: int) -> None:
        for _ in range(count):
            prompt = f"prompt {len(requests)}"
            prompts = [prompt, prompt][: 1 + len(requests) % 2]  # two need assembling, which takes a second step
            requests[deployment.submit(prompts, max_tokens=3)] = toy_text(prompt, 3)

    for aggregator in aggregators:
        aggregator.ready()
    for aggregator in aggregators:  # three race, then two, then one
        submit(20)
        aggregator.kill()
    submit(20)
    wait_for(lambda: len(worker.gate.passed()) == 3 * 120, "the worker to finish")
    assert not deployment.client.get(list(requests)[-1]).finished

    for aggregator in aggregators[:2]:
        aggregator.start()
    assert {request: deployment.wait(request).text for request in requests} == requests
    assert times_answered(deployment.redis) == dict.fromkeys(requests, 1)
