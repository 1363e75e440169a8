"""A worker dies, freezes, hangs, or is told to stop."""

import subprocess

from headrace.settings.common import CommonSettings
from rig.deployment import ENDLESS_LEASE, LEASE, SHORT_LEASE, Deployment, read
from rig.stack import HEADRACE, clean_environment, http_status, wait_for
from rig.toy import POISON, TEXT, toy_text


def test_default_lease_and_a_heartbeat_fit_in_ten_seconds() -> None:
    assert CommonSettings.model_fields["lease_seconds"].default + 1 <= 10


def test_another_worker_continues_an_open_stream_after_a_kill(deployment: Deployment) -> None:
    victim = deployment.worker(hold=15, lease_seconds=SHORT_LEASE).ready()
    request = deployment.submit()
    stream = deployment.client.stream(request)
    before = read(stream, 15)
    victim.kill()
    heir = deployment.worker()

    assert before + read(stream) == deployment.wait(request).text == TEXT
    assert heir.gate.positions() == list(range(15, 40))
    assert deployment.wait(request).usage.completion_tokens == 40


def test_a_worker_that_wakes_after_its_lease_cannot_write(deployment: Deployment) -> None:
    sleeper = deployment.worker(hold=10, lease_seconds=SHORT_LEASE).ready()
    request = deployment.submit()
    deployment.await_journal(request, 10)
    sleeper.freeze()
    heir = deployment.worker(hold=20)
    deployment.await_journal(request, 20)

    sleeper.gate.open()  # unfenced, it would now run past the heir and finish the job
    sleeper.thaw()
    deployment.await_figure(sleeper, "jobs", 0)
    assert [at for it in deployment.journal(request) for at, _ in enumerate(it.tokens, it.position)] == list(range(20))

    heir.gate.open()
    assert read(deployment.client.stream(request)) == TEXT
    assert heir.gate.positions() == list(range(10, 40))


def test_a_slow_step_keeps_its_lease(deployment: Deployment) -> None:
    slow = deployment.worker(hold=10, hang_seconds=1).ready()
    request = deployment.submit()
    deployment.await_journal(request, 10)
    rival = deployment.worker()
    deployment.await_leases(LEASE + 0.5)
    rival.ready()

    assert http_status(f"{slow.url}/health") == 200
    slow.gate.open()
    assert deployment.wait(request).text == TEXT
    assert rival.gate.passed() == []


def test_a_hung_engine_fails_its_health_check_and_loses_its_lease(deployment: Deployment) -> None:
    hung = deployment.worker(hold=10, hang_seconds=0.5).ready()
    request = deployment.submit()
    deployment.await_journal(request, 10)
    heir = deployment.worker()
    hung.gate.hold(10, hung=True)

    wait_for(lambda: http_status(f"{hung.url}/health") == 503, "the health check to fail")
    assert deployment.wait(request).text == TEXT
    assert heir.gate.positions() == list(range(10, 40))
    assert hung.wait() == 1
    assert "no progress" in hung.output


def test_sigterm_hands_work_back_without_waiting_for_the_lease(deployment: Deployment) -> None:
    leaver = deployment.worker(hold=10, lease_seconds=ENDLESS_LEASE, stream_interval=4).ready()
    request = deployment.submit()
    wait_for(lambda: len(leaver.gate.passed()) == 10, "ten tokens")
    heir = deployment.worker()

    assert leaver.terminate() == 0
    assert deployment.wait(request).text == TEXT
    assert heir.gate.positions() == list(range(10, 40))  # the two that awaited a full chunk were stored too


def test_a_job_that_kills_its_workers_fails_alone(deployment: Deployment) -> None:
    worker = deployment.worker(lease_seconds=ENDLESS_LEASE).ready()
    request = deployment.submit(["first", POISON, "last"])
    deaths = 0

    def finished() -> bool:
        nonlocal deaths
        if not worker.alive:
            deaths += 1
            deployment.end_leases()
            worker.restart()
        return deployment.client.get(request).finished

    wait_for(finished, "the request to finish", seconds=180, every=0.1)
    first, poison, last = deployment.wait(request).choices
    assert (first.text, last.text) == (toy_text("first"), toy_text("last"))
    assert "3 tries" in poison.error
    assert deaths == 5  # two in company, then three alone

    command = [*HEADRACE, "status", "--url", deployment.gateway.url]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, env=clean_environment()).stdout
    assert any(request in line and "3 tries" in line for line in shown.splitlines())


def test_deaths_after_progress_and_handbacks_never_count_as_tries(deployment: Deployment) -> None:
    worker = deployment.worker(hold=1, lease_seconds=ENDLESS_LEASE).ready()
    request = deployment.submit()
    for tokens in range(1, 6):  # as many deaths as end a poison job
        deployment.await_journal(request, tokens)
        worker.kill()
        deployment.end_leases()
        worker.gate.hold(tokens + 1)
        worker.start()
    deployment.await_journal(request, 6)
    for _ in range(5):
        assert worker.terminate() == 0
        worker.start()
        wait_for(lambda: "continuing job" in worker.output, "the job to be taken")

    worker.gate.open()
    assert deployment.wait(request).text == TEXT
