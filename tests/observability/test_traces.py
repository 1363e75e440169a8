"""A request's way through real services, as a collector and as their logs tell it."""

import json
import secrets
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import httpx
import pytest

from headrace import Client
from rig.batching import Api, graph_row
from rig.collector import Collector
from rig.deployment import LEASE, SHORT_LEASE, Deployment
from rig.stack import PATIENCE, Stack, wait_for
from rig.toy import MODEL, PROMPT, TEXT, TOY

KEY = "k" * 16
CALLER = "00f067aa0ba902b7"
GRAPH = graph_row(0)["body"]["prompt"]
CHAIN = f"{', '.join(f'{at} -> {at + 1}: 1' for at in range(200))}. What is the shortest path from 0 to 200?"
EASILY_TIRED = "import headrace_cli.main as cli, headrace_worker.tasks.paths as it; it.MAX_STEPS = 100; cli.main()"
PROMPTLY = {"OTEL_BSP_SCHEDULE_DELAY": "20"}
ONLY_AT_EXIT = {"OTEL_BSP_SCHEDULE_DELAY": "3600000"}


@dataclass
class Traced:
    deployment: Deployment
    collector: Collector
    http: httpx.Client

    def post(self, path: str = "/v1/completions", flags: str = "01", **body: object) -> tuple[str, httpx.Response]:
        """As part of a new trace of the caller's, whose id is returned."""
        trace = secrets.token_hex(16)
        headers = {"traceparent": f"00-{trace}-{CALLER}-{flags}", "tracestate": "shop=7"}
        return trace, self.http.post(path, json=body, headers=headers)

    def lines(self) -> list[dict[str, str]]:
        """Every line that a service has printed is JSON."""
        outputs = [process.output for process in self.deployment.stack.processes[1:]]
        return [json.loads(line) for output in outputs for line in output.split("\n")[:-1]]

    def story(self, request_id: str, count: int) -> list[dict[str, str]]:
        def told() -> list[dict[str, str]] | None:
            lines = [line for line in self.lines() if line.get("request_id") == request_id]
            return lines if len(lines) >= count else None

        order = ["gateway", "worker", "aggregator"]
        return sorted(wait_for(told, f"{count} lines"), key=lambda line: order.index(line["service"]))


@pytest.fixture(scope="module")
def _traced(needs_redis: None, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Traced]:
    with Collector() as collector, Stack(tmp_path_factory.mktemp("traced"), lease_seconds=LEASE) as stack:
        redis = stack.redis()
        stack.common["otlp_endpoint"] = collector.url
        gateway = stack.gateway(PROMPTLY, model=MODEL, api_keys=f"default:{KEY}", data_dir=stack.directory)
        stack.aggregator(PROMPTLY, data_dir=stack.directory)
        stack.worker(PROMPTLY, [sys.executable, "-c", EASILY_TIRED], tasks="graph").ready()
        headers = {"Authorization": f"Bearer {KEY}"}
        with (
            Client(gateway.ready().url, api_key=KEY) as client,
            httpx.Client(base_url=gateway.url, headers=headers, timeout=PATIENCE, trust_env=False) as http,
        ):
            yield Traced(Deployment(stack, gateway, client, redis), collector, http)


@pytest.fixture
def traced(_traced: Traced) -> Iterator[Traced]:
    yield _traced
    told = b"".join(body for _, _, body in _traced.collector.posts).decode("latin-1") + json.dumps(_traced.lines())
    assert [
        secret for secret in (KEY, PROMPT, TEXT[:12], GRAPH[:16], "the search passed", "private") if secret in told
    ] == []


def test_one_trace_runs_from_the_caller_to_the_model_and_is_sent_on_sigterm(traced: Traced) -> None:
    worker = traced.deployment.worker(env=ONLY_AT_EXIT).ready()
    trace, reply = traced.post(prompt=PROMPT, stream=True, **TOY)
    assert worker.terminate() == 0
    server, queue, run, call, settle = spans = traced.collector.trace(trace, 5)

    assert [(it.name, it.kind, it.resource["service.name"], it.parent) for it in spans] == [
        ("POST /v1/completions", "server", "headrace-gateway", CALLER),
        ("queue completion", "internal", "headrace-worker", server.id),
        ("run completion", "consumer", "headrace-worker", server.id),
        ("text_completion scripted", "internal", "headrace-worker", run.id),
        ("settle", "internal", "headrace-aggregator", server.id),
    ]
    assert run.start <= call.start < call.end <= run.end <= server.end
    assert {it.state for it in spans} == {"shop=7"} and not any(it.failed for it in spans)
    id = reply.headers["X-Request-Id"]
    assert {it.attributes["headrace.request.id"] for it in (server, queue, run, settle)} == {id}
    assert (server.attributes["http.response.status_code"], run.resource["service.instance.id"]) == (200, worker.name)
    assert call.events == ["first token"]
    assert call.attributes["gen_ai.usage.input_tokens"] == traced.deployment.wait(id).usage.prompt_tokens
    assert call.attributes["gen_ai.usage.output_tokens"] == 40

    accepted, completed = traced.story(id, 2)
    assert accepted["message"] == "accepted for default: 1 completion"
    assert completed["message"].startswith("completed after ")
    assert accepted["trace_id"] == completed["trace_id"] == trace


def test_the_trace_and_the_log_go_on_after_a_worker_is_killed(traced: Traced) -> None:
    victim = traced.deployment.worker(hold=15, env=PROMPTLY, lease_seconds=SHORT_LEASE).ready()
    trace, _ = traced.post("/v1/requests", prompt=PROMPT, request_id="orphan", **TOY)
    traced.deployment.await_journal("orphan", 15)
    traced.collector.trace(trace, 2)
    victim.kill()
    heir = traced.deployment.worker(env=PROMPTLY)
    assert traced.deployment.wait("orphan").text == TEXT

    server, queue, run, call, _ = traced.collector.trace(trace, 5)
    heir.terminate()
    assert [it.resource["service.instance.id"] for it in (queue, run)] == [victim.name, heir.name]
    assert (run.parent, run.attributes["headrace.continued"]) == (server.id, True)
    assert (call.attributes["headrace.replayed_tokens"], call.attributes["gen_ai.usage.output_tokens"]) == (15, 25)
    story = traced.story("orphan", 3)
    assert [line["message"].split()[0] for line in story] == ["accepted", "continuing", "completed"]
    assert (story[1]["name"], story[1]["job"], story[1]["trace_id"]) == (
        heir.name,
        run.attributes["headrace.job"],
        trace,
    )


def test_a_prompt_that_fails_is_told_by_its_kind_of_error(traced: Traced) -> None:
    trace, _ = traced.post(prompt=[GRAPH, CHAIN], task="graph", request_id="mixed")
    spans = traced.collector.trace(trace, 6)
    assert [(it.name, it.attributes["error.type"]) for it in spans if it.failed] == [("run graph", "TaskError")]
    assert (spans[-1].name, spans[-1].attributes["headrace.failures"]) == ("settle", 1)
    accepted, failed, completed = (line["message"] for line in traced.story("mixed", 3))
    assert accepted.endswith("2 graph") and failed.endswith(":1 failed with TaskError")
    assert completed.endswith("1 of 2 prompts failed")


def test_an_abort_and_a_deadline_end_the_story(traced: Traced) -> None:
    worker = traced.deployment.worker(hold=3, env=PROMPTLY).ready()
    trace, _ = traced.post("/v1/requests", prompt=PROMPT, request_id="unwanted", **TOY)
    traced.post("/v1/requests", prompt=PROMPT, request_id="late", deadline_seconds=0.01, **TOY)
    traced.deployment.await_journal("unwanted", 3)
    traced.deployment.abort("unwanted")
    spans = {it.name: it for it in traced.collector.trace(trace, 5)}
    worker.terminate()
    assert spans["run completion"].attributes["headrace.interrupted"] and not spans["run completion"].failed
    assert spans["text_completion scripted"].attributes["gen_ai.usage.output_tokens"] == 3
    assert spans["settle"].attributes["headrace.status"] == "aborted"
    assert [traced.story(id, 2)[-1]["message"].split()[0] for id in ("unwanted", "late")] == ["aborted", "expired"]


def test_a_request_sent_again_in_another_trace_is_the_same_request(traced: Traced) -> None:
    (first, answer), (second, again) = (traced.post(prompt=GRAPH, request_id="twice") for _ in range(2))
    assert (again.status_code, again.content) == (200, answer.content)
    assert len(traced.collector.trace(first, 4)) == 4
    assert [it.attributes["headrace.request.id"] for it in traced.collector.trace(second, 1)] == ["twice"]
    assert len(traced.story("twice", 2)) == 2


@pytest.mark.parametrize("header", ["private", f"00-{'0' * 32}-{CALLER}-01", f"ff-{'a' * 32}-{CALLER}-01", ""])
def test_a_header_that_is_not_valid_begins_a_new_trace(traced: Traced, header: str) -> None:
    headers = {"traceparent": header, "tracestate": "private, and no list"}
    id = traced.http.post("/completions", json={"prompt": GRAPH}, headers=headers).headers["X-Request-Id"]
    spans = traced.collector.matching(lambda it: it.attributes.get("headrace.request.id") == id, 4)
    assert (spans[0].parent, len({it.trace for it in spans})) == ("", 1)
    assert spans[0].trace not in header


def test_what_a_caller_did_not_sample_and_probes_leave_no_spans(traced: Traced) -> None:
    unsampled, _ = traced.post(prompt=GRAPH, request_id="unsampled", flags="00")
    traced.http.get("/health")
    traced.http.post("/private")
    traced.collector.trace(traced.post(prompt=GRAPH)[0], 4)  # each service sends its spans in order
    assert not any(it.trace == unsampled or "/health" in it.name for it in traced.collector.spans)
    assert not any("trace_id" in line for line in traced.story("unsampled", 2))


def test_a_batch_is_one_trace_with_a_sample_of_its_rows_and_one_line(traced: Traced) -> None:
    with Api(traced.deployment.gateway.url, KEY) as api:
        file = api.upload(map(graph_row, range(1001)))
        trace, reply = traced.post("/v1/batches", input_file_id=file, endpoint="/v1/completions")
        output, _ = api.results(id := reply.json()["id"])
    assert "trace" not in reply.text + json.dumps(output)
    traced.collector.matching(lambda it: it.trace == trace and it.name == "join parts", 1)
    rows = traced.collector.matching(lambda it: it.trace == trace and it.name == "run graph", 17)
    sampled = {line["response"]["request_id"] for line in (*output[:16], output[999])}
    assert {it.attributes["headrace.request.id"] for it in rows} == sampled
    assert {"POST /v1/batches", "validate batch", "store part"} <= {it.name for it in traced.collector.trace(trace, 1)}
    [line] = traced.story(id, 1)
    assert (line["message"], line["trace_id"]) == (f"{id} is completed: 1001 rows completed, 0 failed", trace)
    assert sum(id.removeprefix("batch_") in json.dumps(line) for line in traced.lines()) == 1
