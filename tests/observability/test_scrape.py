"""Real processes and real scrapes; and the dashboard, the alerts and the manual against them."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from headrace import Client
from rig.batching import Api, toy_row
from rig.deployment import ENDLESS_LEASE, Deployment
from rig.fleet import TOKENS, Fleet
from rig.stack import HEADRACE, PATIENCE, Process, Stack, flags, wait_for
from rig.toy import PROMPT, TEXT

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "ops" / "monitoring"
MANUAL = (ROOT / "docs" / "monitoring.md").read_text()
RULES = [rule for group in yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((MONITORING / "grafana" / "dashboards" / "headrace.json").read_text())
QUERIES = [
    *(rule["expr"] + " ".join(rule["annotations"].values()) for rule in RULES),
    *(it["expr"] + it["legendFormat"] for panel in DASHBOARD["panels"] for it in panel.get("targets", ())),
    *(it["query"] for it in DASHBOARD["templating"]["list"] if it["type"] == "query"),
]
TARGET_LABELS = {"job", "instance", "pod"}  # Prometheus adds them
STORY = "once upon a time " * 6


def get(url: str, key: str = "") -> httpx.Response:
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.get(url, headers=headers, verify=False, trust_env=False, timeout=PATIENCE)


class Scrape:
    def __init__(self, gateway: Process, key: str = "") -> None:
        self.text = get(f"{gateway.url}/metrics", key).raise_for_status().text
        self.families = list(text_string_to_metric_families(self.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name: str, **labels: str) -> float:
        """The sum of the series that match. With none it is NaN, which passes no comparison."""
        found = [
            it.value for it in self.samples if it.name == f"headrace_{name}" and labels.items() <= it.labels.items()
        ]
        return sum(found) if found else float("nan")


def scrape_when(gateway: Process, condition: Callable[[Scrape], bool], key: str = "") -> Scrape:
    return wait_for(lambda: condition(found := Scrape(gateway, key)) and found, "the metrics to arrive", every=0.1)


def test_a_toy_deployment_is_counted_exactly_through_a_crash_and_an_outage(deploy: Callable[..., Deployment]):
    deployment = deploy()
    user, operator = "u" * 16, "o" * 16
    guarded = deployment.stack.gateway(api_keys=f"acme:{user}", operator_keys=f"ops:{operator}")
    doomed = deployment.worker(hold=10, lease_seconds=ENDLESS_LEASE).ready()
    gateway = deployment.gateway.ready()
    assert Scrape(gateway)("takeovers_total", task="completion", priority="normal") == 0  # so `increase` sees the first

    request = deployment.submit(request_id="secret-name")
    before = scrape_when(gateway, lambda it: it("completion_tokens_total") == 10)
    assert (before("running_jobs"), before("waiting_jobs"), before("workers", state="ready")) == (1, 0, 1)
    doomed.kill()
    deployment.end_leases()
    orphaned = scrape_when(gateway, lambda it: it("takeovers_total") == 1 and it("members", service="worker") == 0)
    assert orphaned("unserved_jobs", task="completion") == 1
    assert orphaned("oldest_job_seconds") > 0 and orphaned("queue_fill_ratio", **{"class": "interactive"}) == 1e-5
    assert [queue["workers"] for queue in deployment.client.status()["queues"]] == [0]

    with Api(gateway.url) as api:
        api.start([*(toy_row(number) for number in range(3)), toy_row(3, max_tokens=-1)])
    assert scrape_when(gateway, lambda it: it("batch_rows_left") == 3)("batches", phase="in_progress") == 1
    heir = deployment.worker(lease_seconds=ENDLESS_LEASE)
    assert deployment.wait(request).text == TEXT
    scrape_when(gateway, lambda it: it("requests_total") == 5 and it("batches") == 0)
    assert [worker["places"] for worker in deployment.client.status()["workers"]] == [before("places")]
    heir.terminate()  # its last counts go with its farewell

    for path in ("/v1/requests/secret-unknown", "/secret-path"):
        assert get(gateway.url + path).status_code == 404
    assert [get(f"{guarded.ready().url}/metrics", key).status_code for key in ("", user)] == [401, 403]
    found = scrape_when(guarded, lambda it: it("http_replies_total", route="other", code="404") == 1, operator)
    assert found("http_replies_total", route="/v1/requests/{id}", code="404") == 1
    assert not re.search(f"secret|acme|{doomed.name}|{PROMPT}", found.text)
    expected = {
        "jobs_total": 1,
        "completion_tokens_total": 40,
        "prompt_tokens_total": len(PROMPT),
        "queue_wait_seconds_count": 1,
        "first_token_seconds_count": 1,
        "job_seconds_count": 1,
        "token_gap_seconds_count": 38,  # neither worker saw the gap between them
    }
    assert {name: found(name, task="completion", model="scripted", priority="normal") for name in expected} == expected
    assert [found("requests_total", origin="batch", status=it) for it in ("completed", "failed")] == [3, 1]
    assert found("completion_tokens_total", priority="low") == 120
    totals = deployment.client.status()["totals"]
    assert (totals["jobs"], totals["takeovers"], totals["completion_tokens"]) == (4, 1, 160)
    assert [sum(totals[f"{kind}first_token_seconds"]["counts"]) for kind in ("", "interactive_")] == [4, 1]
    assert totals["first_token_seconds"]["sum"] == pytest.approx(found("first_token_seconds_sum"))

    deployment.redis.kill()
    assert [(it.name, it.value) for it in Scrape(gateway).samples] == [("headrace_redis_up", 0)]
    deployment.redis.restart().ready()
    assert scrape_when(gateway, lambda it: it("redis_up") == 1)("completion_tokens_total") == 160


@pytest.fixture(scope="module")
def real(needs_redis: None, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Scrape]:
    """After a prefill and a decode worker, on the paged engine, have answered the same prompt twice."""
    from rig.tiny import tiny_model

    model = str(tiny_model(tmp_path_factory.mktemp("model")))
    with Stack(tmp_path_factory.mktemp("monitored"), lease_seconds=ENDLESS_LEASE) as stack:
        redis = stack.redis(appendonly="no")
        stack.aggregator()
        stack.run("controller", [*HEADRACE, "controller", *flags(stack.common)])
        gateway = stack.gateway(model=model)
        with Client(gateway.url, retry_seconds=PATIENCE) as client:
            fleet = Fleet(stack, gateway, client, redis, model)
            workers = [fleet.worker(role, role=role, speculation="on") for role in ("prefill", "decode")]
            workers[0].script.set(TOKENS // 2)  # so that no job ends before it has moved
            fleet.await_ready(*workers)
            for _ in range(2):
                fleet.answer(fleet.submit(STORY, temperature=0))
            fleet.await_empty(*workers)
            scrape_when(gateway, lambda it: it("wanted_workers") >= 0 and it("http_replies_total") > 0)
            yield scrape_when(gateway, lambda it: it("job_seconds_count") == 2)


def test_the_paged_engine_is_counted_exactly_across_a_handover(real: Scrape):
    assert real("moves_total", kind="handover") == real("first_token_seconds_count") == 2
    assert (real("prompt_tokens_total"), real("completion_tokens_total")) == (2 * len(STORY), 2 * TOKENS)
    assert 0 < real("cached_tokens_total") < len(STORY)
    assert real("computed_tokens_total") > real("prompt_tokens_total") - real("cached_tokens_total")
    assert real("batch_size_count") == real("batch_size_bucket", le="1.0") == real("batch_size_sum") > 0
    assert real("busy_seconds_total") > 0 == real("failed_moves_total") == real("out_of_memory_total")
    assert real("accepted_tokens_total") <= real("speculated_tokens_total")
    assert real("kv_pages") > real("kv_pages_cached") > real("kv_pages_used") == real("sequences") == 0
    assert real("members") == 5


def test_each_query_names_metrics_labels_and_values_that_a_real_scrape_has(real: Scrape):
    for query in QUERIES:
        names = set(re.findall(r"\bheadrace_\w+", query))
        samples = [it for it in real.samples if it.name in names]
        assert names == {it.name for it in samples} and (names or query.startswith("up{")), query
        for name, matchers in re.findall(r"(headrace_\w+)\{(.*?)\}", query):
            for label, operator, value in re.findall(r'(\w+)(=~|!~|!=|=)"(.*?)"', matchers):
                values = {it.labels.get(label) for it in samples if it.name == name}
                assert label in TARGET_LABELS or (value in values if operator == "=" else None not in values), query
        shown = re.findall(r"\{\{ ?(?:\$labels\.)?(\w+) ?\}\}", query)
        grouped = re.findall(r"\w+", " ".join(re.findall(r"\b(?:by|without) \((.*?)\)", query)))
        for name in names:
            labels = {label for it in samples if it.name == name for label in it.labels}
            assert {*shown, *grouped} <= labels | TARGET_LABELS, query
        assert not grouped or set(shown) <= set(grouped), query


def test_no_sum_counts_a_deployment_once_for_each_gateway():
    sums = [rest for query in QUERIES for rest in re.findall(r"\bsum ?(?:by \(.*?\) )?\((?=(.*))", query)]
    assert sums and all(rest.startswith("max without (instance, pod)") for rest in sums)


def test_the_manual_lists_exactly_the_metrics_and_alerts_that_exist(real: Scrape):
    rows = re.findall(r"^\| `(headrace_\w+)` \| (\w+) \|(.*?)\|", MANUAL, re.MULTILINE)
    listed = {name: (kind, set(re.findall(r"\w+", labels))) for name, kind, labels in rows}
    assert listed == {
        it.name + "_total" * (it.type == "counter"): (it.type, it.samples[0].labels.keys() - {"le"})
        for it in real.families
    }
    assert re.findall(r"^\| `(Headrace\w+)`", MANUAL, re.MULTILINE) == [rule["alert"] for rule in RULES]
