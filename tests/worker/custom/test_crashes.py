"""A custom task through the deaths of its worker and of the model's, and through changes to its code."""

import json
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from rig.archive import archive
from rig.deployment import ENDLESS_LEASE, PYTHONPATH
from rig.stack import PATIENCE, wait_for
from rig.toy import TEXT

EXAMPLE = Path(__file__).parents[3] / "examples/summarise/summarise.py"
DOCUMENT = {"text": " ".join(f"Sentence {number} is about the mill." for number in range(10)), "part_characters": 100}


@pytest.fixture
def start(site):
    """Starts a worker of custom tasks, which ends with the test."""
    workers = []

    def start(**env):
        settings = {"tasks": "custom", "task_modules": "rig.workflows", "adopt_seconds": 0}
        workers.append(site.worker(env=env, **settings).ready())
        return workers[-1]

    yield start
    for worker in workers:
        worker.terminate()


def kill(site, worker):
    worker.kill()
    site.end_leases()


def waiting_pid(notes: Path) -> int:
    return int(wait_for(lambda: notes.exists() and notes.read_text().split()[1:], "the step to begin")[0])


def test_the_example_killed_after_each_journal_entry(site):
    with archive() as (url, keys):
        settings = {"tasks": "custom", "task_modules": EXAMPLE, "lease_seconds": ENDLESS_LEASE}
        worker = site.worker(env={"ARCHIVE_URL": url}, **settings).ready()
        calm = site.client.ask(DOCUMENT, task="summarise", seed=1, max_tokens=9)
        tokens = site.model.gate.passed()
        worker.terminate()

        request = site.client.submit(DOCUMENT, task="summarise", seed=1, max_tokens=9)
        env, launcher = {"ARCHIVE_URL": url, "PYTHONPATH": PYTHONPATH}, [sys.executable, "-m", "rig.dying"]
        worker = site.stack.worker(env, launcher, **settings | {"lease_seconds": 1})
        for entries in range(1, 7):  # the progress, three parts, the tone and the step
            worker.wait()
            assert len(site.journal(request)) == entries
            worker.start()
        answer = site.wait(request)
        worker.terminate()
    assert (answer.raw["choices"], answer.usage) == (calm.raw["choices"], calm.usage)
    assert len(calm.output["points"]) == 3
    assert sorted(site.model.gate.passed()[len(tokens) :]) == sorted(tokens)
    assert len(keys) == len(set(keys)) == 2


def events_of(site, request, last_id, count=None):
    """The id and the choice of each event that follows one, up to so many."""
    events, headers = [], {"Last-Event-ID": last_id} if last_id else {}
    url = f"{site.gateway.url}/v1/requests/{request}/events"
    with httpx.stream("GET", url, headers=headers, timeout=PATIENCE, trust_env=False) as reply:
        for line in reply.iter_lines():
            if line.startswith("id: "):
                last_id = line[4:]
            elif line.startswith("data: {"):
                events.append((last_id, json.loads(line[6:])["choices"][0]))
            if len(events) == count:
                break
    return events


def test_a_stream_has_each_piece_once_through_both_workers_deaths(site, start, tmp_path):
    worker, before = start(), len(site.model.gate.passed())
    site.model.gate.hold(12)
    request = site.client.submit(str(notes := tmp_path / "notes"), task="narrate")
    events = []
    while "".join(it["text"] for _, it in events) != "It says: " + TEXT[:12]:  # a new connection for each event
        events += events_of(site, request, events and events[-1][0], 1)
    site.model.kill()
    kill(site, worker)
    site.model.gate.open()
    site.model.start()
    worker = start()
    pid = waiting_pid(notes)
    kill(site, worker)
    wait_for(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie", "the step to die too")
    start()
    Path(f"{notes}.go").touch()
    site.wait(request)
    events += events_of(site, request, events[-1][0])

    assert "".join(it["text"] for _, it in events) == site.wait(request).text == f"It says: {TEXT}."
    assert [it["progress"] for _, it in events if "progress" in it] == [{"done": 0}, {"done": 1}]
    assert events[-1][1]["output"] == {"length": 40}
    assert site.model.gate.positions()[before:] == list(range(40))
    assert len({line.split()[-1] for line in notes.read_text().splitlines()}) == 1  # one key for both tries


@pytest.mark.parametrize("version", ["1", "2"])
def test_changed_code_never_gets_the_old_codes_results(site, start, tmp_path, version):
    worker = start()
    request = site.client.submit(str(notes := tmp_path / "notes"), task="versioned")
    waiting_pid(notes)
    kill(site, worker)
    Path(f"{notes}.go").touch()
    start(WORD="new", TASK_VERSION=version)
    [choice] = site.wait(request).choices
    if version == "2":
        assert choice.output == "new"
    else:
        assert "its call 0 is now context.chat, but the journal holds one with other arguments" in choice.error
