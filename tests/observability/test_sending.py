"""When traces are sent, where to, and what a bad collector can do to a service."""

import logging
import os
import subprocess
import sys
from collections.abc import Iterator

import pytest
from pydantic import ValidationError

from headrace import Client
from headrace.observability import tracing
from headrace.observability.otlp import sending_traces
from headrace.service import CannotStart
from headrace.settings.common import CommonSettings
from headrace_cli.failure import Exit
from rig.batching import graph_row
from rig.collector import Collector
from rig.stack import PATIENCE, Stack, clean_environment, free_port, wait_for

ENDPOINT, TRACES_ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
WITHOUT_THE_EXTRA = "import sys; sys.modules['opentelemetry.sdk'] = None"


@pytest.fixture
def collector(monkeypatch: pytest.MonkeyPatch) -> Iterator[Collector]:
    for name in os.environ.keys() - clean_environment().keys():
        monkeypatch.delenv(name)
    with Collector() as collector:
        yield collector


def send_one(monkeypatch: pytest.MonkeyPatch, url: str, variables: dict[str, str]) -> None:
    for name, value in variables.items():
        monkeypatch.setenv(name, value.replace("URL", url))
    with sending_traces("gateway", CommonSettings()), tracing.server_span("one", None):
        pass


@pytest.mark.parametrize(
    ("variables", "path"),
    [
        ({"HEADRACE_OTLP_ENDPOINT": "URL/"}, "/v1/traces"),
        ({"HEADRACE_OTLP_ENDPOINT": "URL/otlp/v1/traces", TRACES_ENDPOINT: "URL/other"}, "/otlp/v1/traces"),
        ({ENDPOINT: "URL/otlp"}, "/otlp/v1/traces"),
        ({ENDPOINT: "URL/other", TRACES_ENDPOINT: "URL/whole"}, "/whole"),
        ({}, None),
        ({"HEADRACE_OTLP_ENDPOINT": "URL", "OTEL_SDK_DISABLED": "True"}, None),
        ({ENDPOINT: "URL", "OTEL_TRACES_EXPORTER": "none"}, None),
        ({ENDPOINT: "URL", "OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"}, None),
    ],
)
def test_the_setting_and_the_standard_variables_say_where_to_send(collector, monkeypatch, variables, path) -> None:
    send_one(monkeypatch, collector.url, variables)
    assert [post[0] for post in collector.posts] == ([path] if path else [])
    assert not tracing.is_on()


def test_the_standard_variables_give_headers_and_names(collector, monkeypatch, caplog) -> None:
    headers = {"OTEL_EXPORTER_OTLP_HEADERS": "x-key=private,private and no header"}
    send_one(monkeypatch, collector.url, {ENDPOINT: "URL", "OTEL_SERVICE_NAME": "front", **headers})
    assert (collector.posts[0][1]["x-key"], collector.spans[0].resource["service.name"]) == ("private", "front")
    assert "check the OTEL_ variables" in caplog.text and "private" not in caplog.text


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [({ENDPOINT: "URL", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "HTTP port"), ({ENDPOINT: "host:4318"}, "http://HOST")],
)
def test_standard_variables_that_cannot_be_followed_are_one_warning(collector, monkeypatch, caplog, variables, remedy):
    send_one(monkeypatch, collector.url, variables)
    assert (collector.posts, len(caplog.records), remedy in caplog.text) == ([], 1, True)


@pytest.mark.parametrize("endpoint", ["host:4318", "grpc://host", "http://", "http://host:port", "http://host?a=b"])
def test_a_bad_endpoint_is_refused(endpoint: str) -> None:
    with pytest.raises(ValidationError, match="must look like http://HOST:4318"):
        CommonSettings(otlp_endpoint=endpoint)


def test_a_bad_standard_variable_is_one_line(collector, monkeypatch) -> None:
    with pytest.raises(CannotStart, match="OTEL_"):
        send_one(monkeypatch, collector.url, {ENDPOINT: "URL", "OTEL_BSP_MAX_QUEUE_SIZE": "-1"})


def test_a_collector_that_refuses_is_reported_once_and_so_is_its_return(collector, monkeypatch, caplog) -> None:
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    with sending_traces("worker", CommonSettings(otlp_endpoint=collector.url.replace("//", "//me:private@"))):
        for sent, collector.status in enumerate([401, 401, 401, 200]):
            tracing.server_span("one", None).end()
            wait_for(lambda: len(collector.posts) > sent, "a try")  # noqa: B023
    lost, back = caplog.messages
    assert "answers 401" in lost and "again" in back and "private" not in caplog.text


def test_collectors_that_hang_or_are_down_hold_up_neither_requests_nor_a_stop(collector, needs_redis, stack: Stack):
    collector.answering.clear()
    stack.redis()
    patient = {"OTEL_BSP_SCHEDULE_DELAY": "1", "OTEL_EXPORTER_OTLP_TIMEOUT": "3600", "OTEL_BSP_MAX_QUEUE_SIZE": "512"}
    hasty = {"OTEL_BSP_SCHEDULE_DELAY": "1", "OTEL_EXPORTER_OTLP_TIMEOUT": "0.1"}
    gateway = stack.gateway(hasty, otlp_endpoint=f"http://127.0.0.1:{free_port()}")
    aggregator, worker = stack.aggregator(), stack.worker(patient, tasks="graph", otlp_endpoint=collector.url)
    with Client(gateway.ready().url, retry_seconds=PATIENCE) as client:
        for _ in range(8):  # more spans than the worker keeps
            assert client.ask([graph_row(number)["body"]["prompt"] for number in range(80)]).status == "completed"
    wait_for(lambda: collector.posts and "traces are being lost" in gateway.output, "both to have tried")
    assert worker.terminate() == 0  # or it would wait for an hour
    assert (gateway.output.count("WARNING"), worker.output.count("WARNING")) == (1, 0)
    wait_for(lambda: '"trace_id"' in aggregator.output, "a service that sends no traces to log their ids")


def run(code: str, **variables: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, env=clean_environment(**variables), timeout=PATIENCE)


@pytest.mark.parametrize("command", ["worker", "serve"])
def test_the_setting_without_the_extra_is_one_line(command: str, tmp_path) -> None:
    nowhere = f"127.0.0.1:{free_port()}"
    variables = {"HEADRACE_REDIS_URL": f"redis://{nowhere}", "HEADRACE_OTLP_ENDPOINT": f"http://{nowhere}"}
    ran = run(f"{WITHOUT_THE_EXTRA}; import headrace_cli.main as cli; cli.main(['{command}'])", **variables)
    [line] = ran.stderr.splitlines()
    assert ran.returncode == Exit.CANNOT_START
    assert line.startswith(f"headrace {command}: --otlp-endpoint") and "'headrace[traces]'" in line


def test_nothing_is_imported_while_traces_are_off_and_a_platforms_variable_needs_no_extra() -> None:
    code = f"""
import os, sys, headrace_worker.main as worker
with worker.sending_traces("worker", worker.WorkerSettings()):
    assert not any(name.startswith(("opentelemetry", "google")) for name in sys.modules)
{WITHOUT_THE_EXTRA}
os.environ["{ENDPOINT}"] = "http://127.0.0.1:{free_port()}"
with worker.sending_traces("worker", worker.WorkerSettings()):
    pass
"""
    ran = run(code)
    assert (ran.returncode, len(ran.stderr.splitlines()), "'headrace[traces]'" in ran.stderr) == (0, 1, True), (
        ran.stderr
    )
