"""`headrace serve` as a supervisor. Graph prompts need no model, so most of these start none."""

import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from headrace import Client
from headrace_cli.failure import Exit
from rig.stack import PATIENCE, Process, Stack, wait_for

GRAPH = "Edges: A -> B: 1, B -> C: 2, A -> C: 9. What is the shortest path from A to C?"
PATH = "A -> B -> C"


def descendants(serve: Process) -> list[psutil.Process]:
    return psutil.Process(serve.pid).children(recursive=True)


def child(serve: Process, word: str) -> psutil.Process:
    """The one whose command ends with the word, or begins with it."""
    return next(it for it in descendants(serve) if it.cmdline()[-1] == word or it.name().endswith(word))


def await_end(processes: list[psutil.Process]) -> None:
    def lives(process: psutil.Process) -> bool:
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    wait_for(lambda: not any(map(lives, processes)), "every process to end")


@pytest.mark.usefixtures("needs_redis")
def test_it_restarts_each_dead_child_and_stops_cleanly(stack: Stack) -> None:
    serve = stack.serve(tasks="graph", lease_seconds=2).ready()
    with Client(serve.url) as client:
        first = client.ask(GRAPH)
        for victim in [child(serve, word) for word in ("gateway", "worker", "aggregator", "-server")]:
            victim.kill()
        assert PATH in client.wait(client.submit(GRAPH), PATIENCE).text
        assert client.get(first.id) == first
    assert serve.output.count("died of signal 9") == 4

    family = descendants(serve)
    serve.send(signal.SIGINT)
    await_end([psutil.Process(serve.pid), *family])
    assert serve.wait() == 0
    assert "Traceback" not in serve.output


@pytest.mark.usefixtures("needs_redis")
def test_killed_it_leaves_no_process_and_next_time_finishes_what_was_queued(stack: Stack, tmp_path: Path) -> None:
    serve = stack.serve(tasks="graph", lease_seconds=2, data_dir=tmp_path / "kept").ready()
    rival = stack.serve(tasks="graph", data_dir=tmp_path / "kept")
    with Client(serve.url) as client:
        child(serve, "worker").suspend()
        requests = [client.submit(GRAPH) for _ in range(5)]
        assert rival.wait() == Exit.CANNOT_START
        assert "another `headrace serve`" in rival.output

        family = descendants(serve)
        serve.send(signal.SIGKILL)  # to it alone, not to its group
        await_end(family)
        serve.restart()
        assert all(PATH in client.wait(request, PATIENCE).text for request in requests)


def test_without_redis_it_says_so_once_and_serves(stack: Stack, tmp_path: Path) -> None:
    serve = stack.serve({"PATH": str(tmp_path)}, tasks="graph").ready()
    with Client(serve.url) as client:
        assert PATH in client.wait(client.submit(GRAPH), PATIENCE).text
    [warning] = [line for line in serve.output.splitlines() if "WARNING" in line]
    assert "will not survive a restart; install redis-server" in warning

    family = descendants(serve)
    serve.send(signal.SIGTERM)
    await_end(family)
    assert serve.wait() == 0


def test_a_model_that_cannot_load_ends_it_with_the_cause(stack: Stack, tmp_path: Path) -> None:
    (folder := tmp_path / "no-weights").mkdir()
    serve = stack.serve({"HF_HUB_OFFLINE": "1"}, model=folder, tasks="chat")
    wait_for(lambda: "loading" in serve.output or not serve.alive, "the worker to start")
    family = descendants(serve) if serve.alive else []

    assert serve.wait() == Exit.CANNOT_START
    [line] = [line for line in serve.output.splitlines() if line.startswith("headrace")]
    assert line.startswith("headrace serve: worker") and f"{folder} has no config.json" in line
    assert "Traceback" not in serve.output
    await_end(family)
