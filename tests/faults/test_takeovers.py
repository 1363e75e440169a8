"""Who takes a dead worker's jobs over, how soon, and whose name the answer then has."""

import json

import httpx
import pytest

from rig.deployment import ENDLESS_LEASE, read
from rig.stack import wait_for
from rig.toy import PROMPT, TEXT, TOY


def fingerprints_of(deployment, request):
    """The whole answer's, and those of the stream's chunks."""
    url = f"{deployment.gateway.url}/v1/requests/{request}"
    chunks = [json.loads(line[6:]) for line in httpx.get(f"{url}/events").iter_lines() if line.startswith("data: {")]
    return httpx.get(url).json()["result"].get("system_fingerprint"), {it.get("system_fingerprint") for it in chunks}


def test_a_killed_workers_jobs_do_not_wait_for_its_lease(deployment):
    victim = deployment.worker(hold=10, lease_seconds=ENDLESS_LEASE).ready()
    request = deployment.submit()
    deployment.await_journal(request, 10)
    heir = deployment.worker().ready()
    deployment.await_leases(1)  # in which the heir sees that the victim is listening
    victim.kill()
    assert deployment.wait(request).text == TEXT
    assert heir.gate.positions() == list(range(10, 40))


def test_a_redis_restart_ends_no_lease_even_of_a_worker_that_is_slow_to_come_back(deploy):
    deployment = deploy()
    slow = deployment.worker(hold=10, lease_seconds=ENDLESS_LEASE).ready()
    request = deployment.submit()
    deployment.await_journal(request, 10)
    rival = deployment.worker().ready()
    deployment.await_leases(1)
    slow.freeze()
    deployment.redis.restart()
    deployment.await_leases(2)
    slow.thaw()
    slow.gate.open()
    assert deployment.wait(request).text == TEXT
    assert rival.gate.passed() == [] and "continuing job" not in slow.output


def test_an_engine_that_cannot_recover_gives_its_jobs_up_at_once(deployment):
    doomed = deployment.worker(hold=10, lease_seconds=ENDLESS_LEASE, hang_seconds=3600).ready()
    request = deployment.submit()
    deployment.await_journal(request, 10)
    doomed.gate.kill_engine()
    assert doomed.wait() == 1 and "could not recover" in doomed.output
    heir = deployment.worker()
    assert deployment.wait(request).text == TEXT
    assert heir.gate.positions() == list(range(10, 40))


def test_a_begun_job_waits_for_its_own_fingerprint_while_one_lives(deployment):
    first = deployment.worker(hold=10, batch_max_size=1, env={"FINGERPRINT": "a"}).ready()
    begun = deployment.submit()
    deployment.await_journal(begun, 10)
    kin = deployment.worker(hold=5, batch_max_size=1, env={"FINGERPRINT": "a"}).ready()
    blocking = deployment.submit()
    deployment.await_journal(blocking, 5)
    stranger = deployment.worker(batch_max_size=1, env={"FINGERPRINT": "b"}).ready()
    first.terminate()

    later = deployment.submit()  # it is behind the begun job, in the same lane
    assert deployment.wait(later).text == TEXT
    assert stranger.gate.positions() == list(range(40))
    kin.gate.open()
    assert deployment.wait(begun).text == deployment.wait(blocking).text == TEXT
    assert fingerprints_of(deployment, begun) == ("a", {"a"})  # though the model's card has the stranger's by now
    assert fingerprints_of(deployment, later) == ("b", {"b"})


@pytest.mark.parametrize("other", ["b", ""])
def test_with_its_kind_gone_another_finishes_it_and_the_reply_names_nobody(deployment, other):
    first = deployment.worker(hold=10, env={"FINGERPRINT": "a"}).ready()
    body = TOY | {"prompt": PROMPT, "stream": True, "request_id": f"mixed{other}"}
    with httpx.stream("POST", f"{deployment.gateway.url}/v1/completions", json=body, timeout=60) as reply:
        chunks = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))
        assert {next(chunks)["system_fingerprint"] for _ in range(10)} == {"a"}
        deployment.worker(env={"FINGERPRINT": other}).ready()
        first.terminate()
        assert {chunk.get("system_fingerprint") for chunk in chunks} == {None}
    assert read(deployment.client.stream(body["request_id"])) == TEXT
    assert fingerprints_of(deployment, body["request_id"]) == (None, {None})


def test_a_job_of_many_choices_takes_half_of_a_workers_places(deployment):
    worker = deployment.worker(hold=5).ready()
    first = deployment.submit(n=128)
    deployment.await_journal(first, 5)
    assert deployment.wait(deployment.submit(max_tokens=4)).status == "completed"
    for _ in range(3):
        deployment.submit(n=128)
    wait_for(lambda: deployment.client.status()["queues"][0]["running"] > 1, "a second to be taken")
    deployment.await_leases(1)
    assert deployment.member(worker).figures["jobs"] == 2
