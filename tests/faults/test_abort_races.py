"""Abort wins cleanly, whenever it comes."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace import ApiError
from rig.aof import times_answered
from rig.deployment import SHORT_LEASE, Deployment, read
from rig.stack import wait_for
from rig.toy import TEXT


def test_a_job_aborted_before_pickup_never_runs(deployment: Deployment) -> None:
    worker = deployment.worker(hold=1, batch_max_size=1).ready()
    ahead = deployment.submit()
    deployment.await_journal(ahead, 1)
    aborted, behind = deployment.submit(), deployment.submit()

    answer = deployment.abort(aborted)
    assert (answer.status, answer.text, answer.choices[0].finish_reason) == ("aborted", "", "abort")
    worker.gate.open()
    assert deployment.wait(ahead).text == deployment.wait(behind).text == TEXT
    assert len(worker.gate.passed()) == 2 * 40


def test_abort_during_a_takeover(deployment: Deployment) -> None:
    sleeper = deployment.worker(hold=10, lease_seconds=SHORT_LEASE).ready()
    requests = [deployment.submit() for _ in range(3)]
    for request in requests:
        deployment.await_journal(request, 10)
    sleeper.freeze()

    still_leased = deployment.abort(requests[0])
    wait_for(lambda: deployment.member(sleeper) is None, "the lease to end")
    between_workers = deployment.abort(requests[1])
    heir = deployment.worker(hold=20)
    deployment.await_journal(requests[2], 20)
    taken_over = deployment.abort(requests[2])

    for worker in (sleeper, heir):
        deployment.await_figure(heir, "jobs", 0)
        worker.gate.open()
    sleeper.thaw()
    deployment.await_figure(sleeper, "jobs", 0)
    answers = [still_leased, between_workers, taken_over]
    assert [(answer.status, answer.text) for answer in answers] == [("aborted", TEXT[:n]) for n in (10, 10, 20)]
    assert [deployment.client.get(request) for request in requests] == answers
    assert heir.gate.positions() == list(range(10, 20))
    assert deployment.keys("journal:*") == []


def test_abort_twice_at_once_and_after_completion(deployment: Deployment) -> None:
    worker = deployment.worker(hold=10).ready()
    completed, aborted = deployment.submit(max_tokens=5), deployment.submit()
    stream = deployment.client.stream(aborted)
    assert read(stream, 10) == TEXT[:10]

    with ThreadPoolExecutor() as pool:
        answers = set(pool.map(deployment.abort, [aborted] * 4))
    assert answers == {deployment.abort(aborted)}
    assert [(chunk.text, chunk.finish_reason) for chunk in stream] == [("", "abort")]

    answer = deployment.wait(completed)
    assert deployment.abort(completed) == answer
    assert answer.status == "completed"

    worker.gate.open()
    for tokens in range(1, 40, 2):  # each abort races its job's end, and either may win
        request = deployment.submit(max_tokens=tokens)
        answer = deployment.abort(request)
        assert answer.text == TEXT[: tokens if answer.status == "completed" else len(answer.text)]
        assert read(deployment.client.stream(request)) == answer.text
    assert set(times_answered(deployment.redis).values()) == {1}


def test_the_cancellation_key_lives_as_long_as_its_request(deploy: Callable[..., Deployment]) -> None:
    deployment = deploy(aggregators=0)
    graph = "Edges: A -> B: 1. What is the shortest path from A to B?"
    aborted, unfinished = (deployment.client.submit(graph) for _ in range(2))
    with pytest.raises(ApiError) as refusal:
        deployment.abort("never-submitted")
    assert refusal.value.status == 404
    assert deployment.keys("cancel:*") == []

    uid = deployment.state(aborted).request.uid
    assert deployment.client.abort(aborted) == "aborted"
    assert deployment.keys("cancel:*") == [f"cancel:{uid}"]
    deployment.stack.aggregator(retention_seconds=0.5)

    def expired() -> bool:
        keys = deployment.keys(f"*:{uid}")
        assert (f"cancel:{uid}" in keys) == (f"request:{uid}" in keys)
        return not keys

    wait_for(expired, "the request to expire")
    assert [(request.id, request.status) for request in deployment.client.requests()] == [(unfinished, "queued")]
