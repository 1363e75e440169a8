"""Services are replaced under load, by their own kind or by another."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from headrace import Client
from rig.aof import times_answered
from rig.deployment import PREFIX, Deployment, read
from rig.stack import wait_for
from rig.toy import MODEL, TEXT, TOY, toy_text


def test_every_service_is_replaced_under_load(deploy: Callable[..., Deployment]) -> None:
    deployment = deploy(aggregators=0)
    stack = deployment.stack
    old = [deployment.gateway, stack.aggregator(), deployment.worker()]
    spare = stack.gateway(model=MODEL)
    numbers, done, enough = itertools.count(), [], threading.Event()

    def produce(client: Client) -> None:
        while not enough.is_set() and (number := next(numbers)) < 5000:
            request = client.submit(f"prompt {number}", **TOY)
            assert read(client.stream(request)) == toy_text(f"prompt {number}")
            done.append(request)

    def await_more() -> None:
        goal = len(done) + 8
        wait_for(lambda: len(done) >= goal or any(producer.done() for producer in producers), "more answers")

    with Client([deployment.gateway.ready().url, spare.url]) as client, ThreadPoolExecutor() as pool:
        producers = [pool.submit(produce, client) for _ in range(3)]
        try:
            for process, start in zip(old, (lambda: spare, stack.aggregator, deployment.worker), strict=True):
                start().ready()
                await_more()
                assert process.terminate() == 0
            await_more()
        finally:
            enough.set()
        for producer in producers:
            producer.result()
    assert times_answered(deployment.redis) == dict.fromkeys(done, 1)


@pytest.mark.parametrize("other", [{"revision": "second"}, {"env": {"COMPLETION_VERSION": "2"}}], ids=["model", "task"])
def test_a_journal_waits_for_a_worker_of_its_own_kind(deployment: Deployment, other: dict[str, Any]) -> None:
    first = deployment.worker(hold=10).ready()
    request = deployment.submit()
    deployment.await_journal(request, 10)
    stranger = deployment.worker(**other)
    first.terminate()
    stranger.ready()
    deployment.await_leases(1)  # two of its heartbeats, each of which shows it the backlog

    heir = deployment.worker()
    assert deployment.wait(request).text == TEXT
    assert stranger.gate.passed() == []
    assert heir.gate.positions() == list(range(10, 40))


def test_with_its_own_kind_gone_a_begun_answer_fails_and_a_queued_one_is_adopted(deployment: Deployment) -> None:
    first = deployment.worker(hold=10, batch_max_size=1).ready()
    begun = deployment.submit()
    deployment.await_journal(begun, 10)
    queued = deployment.submit()
    first.terminate()
    stranger = deployment.worker(revision="second", adopt_seconds=0)

    assert deployment.wait(queued).text == TEXT
    answer = deployment.wait(begun)
    assert (answer.status, answer.text) == ("failed", TEXT[:10])
    assert "revision first" in answer.choices[0].error
    assert stranger.gate.positions() == list(range(40))


def test_records_of_an_unknown_format_are_left_alone(deploy: Callable[..., Deployment]) -> None:
    deployment = deploy()
    lane, record = "2:normal:completion:1:scripted:first:default", '{"format": 2, "shape": "unheard of"}'
    with deployment.redis.client() as redis:
        redis.hset(f"{PREFIX}request:later", mapping={"format": 2, "status": "queued", "record": record})
        redis.xadd(f"{PREFIX}lane:{lane}", {"ref": "later:0", "job": record})
        redis.xadd(f"{PREFIX}results", {"format": 2, "uid": "later"})
        redis.hset(f"{PREFIX}held:later", "later:0", "token 0 0")
        shared = [("backlog", lane, "1"), ("cards", "later", record), ("about", "later", record)]
        for key, name, value in shared:
            redis.hset(PREFIX + key, name, value)
        for key in ("expiry", "deadlines", "members"):
            redis.zadd(PREFIX + key, {"later": 0})

        def snapshot() -> list[Any]:
            return [
                *(redis.hgetall(PREFIX + key) for key in ("request:later", "held:later")),
                *(redis.xrange(PREFIX + key) for key in (f"lane:{lane}", "results")),
                *(redis.hget(PREFIX + key, name) for key, name, _ in shared),
                *(redis.zscore(PREFIX + key, "later") for key in ("expiry", "deadlines", "members")),
            ]

        before = snapshot()
        deployment.worker(adopt_seconds=0).ready()
        assert deployment.wait(deployment.submit()).text == TEXT
        deployment.await_leases(1)
        assert len(deployment.client.status()["workers"]) == 1
        assert snapshot() == before
    assert all(process.alive for process in deployment.stack.processes)
