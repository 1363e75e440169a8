"""`headrace status`, `requests` and `abort`, against a real gateway with keys."""

import json
import socket
import subprocess
from collections.abc import Callable, Iterator

import pytest

from headrace import Client
from headrace_cli.failure import Exit
from rig.stack import HEADRACE, Stack, clean_environment, wait_for

KEY, OPERATOR = "k" * 16, "o" * 16
GRAPH = "Edges: A -> B: 1. What is the shortest path from A to B?"
QUEUED = 105  # more than a page


@pytest.fixture(scope="module")
def url(tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """No worker runs, so its requests stay queued."""
    with Stack(tmp_path_factory.mktemp("operate")) as stack:
        stack.fake_redis()
        stack.aggregator()
        gateway = stack.gateway(api_keys=f"acme:{KEY}", operator_keys=f"ops:{OPERATOR}").ready()
        with Client(gateway.url, api_key=KEY) as client:
            for number in range(QUEUED):
                client.submit(GRAPH, request_id=f"job-{number}")
        yield gateway.url


def test_requests_lists_newest_first_across_pages(headrace: Callable, url: str) -> None:
    outcome = headrace("requests", "--limit", "2", HEADRACE_URL=url, HEADRACE_API_KEY=KEY)
    head, first, second, more = outcome.out.splitlines()
    assert head.split() == ["ID", "STATUS", "PROMPTS", "AGE"]
    assert (first.split()[:3], second.split()[0]) == (["job-104", "queued", "1"], "job-103")
    assert "--limit" in more

    everything = json.loads(headrace("requests", "--url", url, "--api-key", KEY, "--limit", "500", "--json").out)
    assert [request["id"] for request in everything] == [f"job-{number}" for number in reversed(range(QUEUED))]
    assert headrace("requests", "--url", url, "--api-key", OPERATOR).out == "No requests.\n"


def test_abort_goes_on_past_an_unknown_id(headrace: Callable, url: str) -> None:
    access = ("--url", url, "--api-key", KEY)
    outcome = headrace("abort", "job-0", "nobody", "job-1", *access)
    assert (outcome.code, outcome.out) == (Exit.FAILED, "job-0 aborted\njob-1 aborted\n")
    assert "'nobody'" in outcome.err

    def listed() -> list[str]:
        return [
            request["id"] for request in json.loads(headrace("requests", "--status=aborted", "--json", *access).out)
        ]

    wait_for(lambda: listed() == ["job-1", "job-0"], "the aborts to settle")


def test_status_shows_the_queue_to_an_operator_alone(headrace: Callable, url: str) -> None:
    access = ("--url", url, "--api-key", OPERATOR)
    [queue] = json.loads(headrace("status", "--json", *access).out)["queues"]
    shown = headrace("status", *access).out
    assert ["graph", "-", "-", "normal", "acme", str(queue["waiting"]), "0"] in [
        line.split()[:-2] for line in shown.splitlines()
    ]
    assert "Workers: none" in shown and "Batches: none" in shown
    assert "Warning: no worker takes graph" in shown

    for key in (KEY, ""):
        refused = headrace("status", "--url", url, HEADRACE_API_KEY=key)
        assert (refused.code, refused.out) == (Exit.FAILED, "")
        assert "--api-key" in refused.err


def test_a_reader_that_stops_early_is_no_error(url: str) -> None:
    command, env = [*HEADRACE, "requests"], clean_environment(HEADRACE_URL=url, HEADRACE_API_KEY=KEY)
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_no_gateway_is_one_line_with_a_remedy(headrace: Callable) -> None:
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        outcome = headrace("status", "--url", f"http://127.0.0.1:{deaf.getsockname()[1]}")
    [line] = outcome.err.splitlines()
    assert outcome.code == Exit.FAILED
    assert "cannot reach" in line and "headrace serve" in line
