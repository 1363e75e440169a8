"""Real workers give the same bytes across a move, whatever happens to either side of it."""

import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from rig.deployment import read
from rig.fleet import TOKENS, Fleet, Worker
from rig.stack import HEADRACE, PATIENCE, clean_environment, http_status, wait_for
from rig.staged import STAGES

Pair = tuple[Worker, Worker]
HALFWAY = 21
QUESTION = "Why is the sky blue?\nA. Scattering\nB. Reflection\nC. Ozone\nD. Dust\nAnswer:"


def story(title: str, tokens: int = 90) -> str:
    """A token is a byte. Each title makes a prompt that no cache has seen."""
    return (f"{title}: " + "once upon a time " * 30)[:tokens]


CASES: dict[str, tuple[Any, dict[str, Any]]] = {
    "one token": ("x", {}),
    "whole pages": (story("whole", 64), {}),
    "long": (story("long", 380), {"temperature": 0}),
    "several": (story("several"), {"n": 3}),
    "penalties": (story("penalties"), {"presence_penalty": 1, "repetition_penalty": 1.3}),
    "speculation": (story("speculation"), {"temperature": 0, "extra": {"speculate": True, "logprobs": 1}}),
    "vote": (QUESTION, {"task": "mmlu", "extra": {}}),
    "refinement": ("Describe a mill.", {"task": "infobench", "extra": {}}),
}
FAULTS = [f"{kind} {stage} {victim}" for kind in ("handover", "migration") for stage in STAGES for victim in "SR"]
TITLES = [*FAULTS, *(f"drain {number}" for number in range(6)), "live", "stream", "alone", "counted", "declined"]


@pytest.fixture(scope="module")
def calm(fleet: Fleet) -> dict[str, Any]:
    """The answers of one undisturbed worker, whose cache goes with it."""
    worker = fleet.worker("calm")
    fleet.await_ready(worker)
    requests = {name: fleet.submit(prompt, **options) for name, (prompt, options) in CASES.items()}
    requests |= {title: fleet.submit(story(title)) for title in TITLES}
    answers = {name: fleet.answer(request) for name, request in requests.items()}
    worker.terminate()
    return answers


@pytest.fixture(scope="module")
def _pair(fleet: Fleet, calm: Any) -> Pair:
    return fleet.worker("reader", role="prefill"), fleet.worker("writer", role="decode")


@pytest.fixture
def pair(fleet: Fleet, _pair: Pair) -> Iterator[Pair]:
    """A prefill and a decode worker. On both a job stands still halfway."""
    for worker in _pair:
        worker.script.set(HALFWAY)
    fleet.await_ready(*_pair)
    yield _pair
    for worker in _pair:
        worker.script.set()
        fleet.client.drain(worker.name, False)
    fleet.await_empty(*_pair)


def await_moves(fleet: Fleet, before: tuple[int, int], handovers: int, migrations: int = 0) -> None:
    expected = before[0] + handovers, before[1] + migrations
    wait_for(lambda: fleet.moves() == expected, f"{handovers} handovers and {migrations} migrations")


def drain(*arguments: str, **env: str) -> subprocess.CompletedProcess[str]:
    command = [*HEADRACE, "drain", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, env=clean_environment(**env))


def test_every_kind_of_job_is_the_same_after_a_handover_and_a_migration(fleet: Fleet, pair: Pair, calm: Any) -> None:
    reader, writer = pair
    before = fleet.moves()
    requests = {name: fleet.submit(prompt, **options) for name, (prompt, options) in CASES.items()}
    await_moves(fleet, before, len(CASES))
    fleet.client.drain(writer.name)
    await_moves(fleet, before, len(CASES), len(CASES))
    reader.script.set()
    assert {name: fleet.answer(request) for name, request in requests.items()} == {name: calm[name] for name in CASES}


def test_no_token_is_computed_twice_and_status_follows_the_job(fleet: Fleet, pair: Pair, calm: Any) -> None:
    reader, writer = pair
    before, computed = fleet.moves(), fleet.computed(*pair)
    request = fleet.submit(story("counted"))
    await_moves(fleet, before, 1)
    fleet.deployment.await_journal(request, HALFWAY)
    fleet.await_heartbeats(*pair)
    rows = [(it["name"], it["role"], it["sequences"], it["pages"]) for it in fleet.client.status()["workers"]]
    assert rows == [("reader", "prefill", 0, 0), ("writer", "decode", 1, -(-(90 + HALFWAY) // 16))]
    assert fleet.member(writer).endpoint.key.hex() not in str(fleet.client.status())
    assert "endpoint" not in fleet.client.status()["workers"][0]

    fleet.client.drain(writer.name)
    await_moves(fleet, before, 1, 1)
    reader.script.set()
    assert fleet.answer(request) == calm["counted"]
    cached = fleet.deployment.state(request).answer.usage.cached_tokens
    assert fleet.computed(*pair) - computed == 90 - cached + TOKENS - 1


def test_a_job_decodes_on_while_its_finished_pages_are_copied(fleet: Fleet, pair: Pair, calm: Any) -> None:
    reader, writer = pair
    fleet.client.drain(reader.name)  # so that its cache has none of the prompt
    fleet.await_heartbeats(*pair)
    before, request = fleet.moves(), fleet.submit(story("live"))
    fleet.deployment.await_journal(request, HALFWAY)
    fleet.client.drain(reader.name, False)
    reader.script.set(stage="copying")
    writer.script.set(TOKENS - 8, step_seconds=0.02)
    fleet.client.drain(writer.name)
    wait_for(reader.script.reached, "the first pages")
    writer.script.set(TOKENS - 1)
    fleet.deployment.await_journal(request, TOKENS - 1)
    reader.script.set()
    assert fleet.answer(request) == calm["live"]
    assert fleet.moves() == (before[0], before[1] + 1)


def test_an_open_stream_goes_on_through_a_migration(fleet: Fleet, pair: Pair, calm: Any) -> None:
    reader, writer = pair
    before, request = fleet.moves(), fleet.submit(story("stream"))
    chunks = fleet.client.stream(request)
    await_moves(fleet, before, 1)
    text = read(chunks, 1)
    reader.script.set()
    fleet.client.drain(writer.name)
    assert text + read(chunks) == calm["stream"][0]["text"]
    assert fleet.moves() == (before[0] + 1, before[1] + 1)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_kill_of_either_side_at_each_stage_changes_no_byte(fleet: Fleet, pair: Pair, calm: Any, fault: str) -> None:
    kind, stage, side = fault.split()
    sender, receiver = pair if kind == "handover" else pair[::-1]
    victim, survivor = (sender, receiver) if side == "S" else (receiver, sender)
    receiver.script.set(HALFWAY, stage)
    before, request = fleet.moves(), fleet.submit(story(fault))
    if kind == "migration":
        await_moves(fleet, before, 1)
        fleet.client.drain(sender.name)
    wait_for(receiver.script.reached, f"the move to reach {stage}")

    fleet.kill(victim)
    fleet.client.drain(survivor.name, False)
    survivor.script.set()
    assert fleet.answer(request) == calm[fault]  # with the other pool empty
    fleet.await_empty(survivor)
    victim.start()
    fleet.await_ready(*pair)


@pytest.mark.parametrize("stage", STAGES)
def test_an_abort_at_each_stage_frees_the_pages_of_both_sides(fleet: Fleet, pair: Pair, stage: str) -> None:
    reader, writer = pair
    writer.script.set(HALFWAY, stage)
    request = fleet.submit(story(f"abort {stage}"))
    wait_for(writer.script.reached, f"the move to reach {stage}")
    fleet.await_heartbeats(writer)
    assert fleet.member(writer).load.pages_used
    assert fleet.deployment.abort(request).status == "aborted"
    fleet.await_empty(reader)
    writer.script.set(HALFWAY)
    fleet.await_empty(writer)


def test_drain_moves_every_job_with_no_controller(fleet: Fleet, pair: Pair, calm: Any) -> None:
    reader, writer = pair
    titles, before, computed = [f"drain {number}" for number in range(6)], fleet.moves(), fleet.computed(*pair)
    requests = [fleet.submit(story(title)) for title in titles]
    await_moves(fleet, before, 6)
    done = drain(writer.name, "--url", fleet.gateway.url)
    assert (done.returncode, done.stdout) == (0, "writer has drained, and can be stopped\n")
    assert fleet.moves() == (before[0] + 6, before[1] + 6)
    reader.script.set()
    assert [fleet.answer(request) for request in requests] == [calm[title] for title in titles]
    cached = sum(fleet.deployment.state(request).answer.usage.cached_tokens for request in requests)
    assert fleet.computed(*pair) - computed == 6 * (90 + TOKENS - 1) - cached


def test_a_job_passes_over_a_peer_that_declines_it(fleet: Fleet, pair: Pair, calm: Any) -> None:
    reader, writer = pair
    full = fleet.worker("full", role="decode")  # which a drain prefers to the reader
    try:
        full.script.set(stage="full")
        fleet.await_ready(full, *pair)
        before, request = fleet.moves(), fleet.submit(story("declined"))
        await_moves(fleet, before, 1)
        fleet.client.drain(writer.name)
        await_moves(fleet, before, 1, 1)
        reader.script.set()
        assert fleet.answer(request) == calm["declined"]
    finally:
        full.terminate()


def test_drain_asks_again_of_a_worker_that_has_forgotten_it(fleet: Fleet, pair: Pair) -> None:
    reader, writer = pair
    fleet.client.drain(writer.name)
    fleet.await_heartbeats(*pair)
    fleet.deployment.await_journal(fleet.submit(story("forgotten")), HALFWAY)
    fleet.await_heartbeats(reader)
    with ThreadPoolExecutor(1) as operator:
        done = operator.submit(drain, reader.name, "--url", fleet.gateway.url)
        wait_for(lambda: fleet.member(reader).load.draining, "the drain to begin")
        fleet.client.drain(reader.name, False)  # as after a restart
        fleet.await_heartbeats(reader)
        reader.script.set()
        assert done.result().returncode == 0


def test_a_worker_with_nowhere_to_send_finishes_its_jobs_and_takes_no_more(fleet: Fleet, pair: Pair, calm: Any) -> None:
    reader, writer = pair
    redis = {"HEADRACE_REDIS_URL": fleet.stack.common["redis_url"]}
    fleet.client.drain(writer.name)
    fleet.await_heartbeats(*pair)
    running = fleet.submit(story("alone"))
    fleet.deployment.await_journal(running, HALFWAY)
    late = drain(reader.name, "--timeout", "0.2", **redis)
    assert late.returncode == 1 and "reader still has 1 jobs" in late.stderr
    fleet.await_heartbeats(reader)
    queued = fleet.submit(story("alone"))
    reader.script.set()
    assert fleet.answer(running) == calm["alone"]
    wait_for(lambda: fleet.client.drain(reader.name, None)["drained"], "the drain to end")
    assert fleet.client.get(queued).status == "queued"
    assert http_status(f"{fleet.gateway.url}/ready") == 503
    assert drain(reader.name, "--undo", **redis).returncode == 0
    assert fleet.answer(queued) == calm["alone"]
    assert "no worker is named 'nobody'" in drain("nobody", "--url", fleet.gateway.url).stderr
