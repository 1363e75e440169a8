"""Custom tasks on real services: how they are called, and what becomes of code that is wrong."""

import csv
import json
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest

from headrace import ApiError
from rig import workflows
from rig.deployment import PYTHONPATH
from rig.stack import HEADRACE, PATIENCE, clean_environment, wait_for
from rig.toy import toy_text


@pytest.fixture(scope="module", autouse=True)
def worker(site):
    return site.worker(tasks="custom", task_modules="rig.workflows", hang_seconds=3).ready()


def lines_in(path: Path) -> list[list[str]]:
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def has_ended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_typed_task_answers_and_its_calls_leave_nothing_behind(site):
    answer = site.client.ask(workflows.Order(code="007", count=4, day="2027-01-02"), task="order")
    assert answer.output == json.loads(answer.text) == {"total": 8, "said": "007 2027-01-02"}
    assert (answer.choices[0].task, answer.usage.completion_tokens) == ("order", 15)
    events = [(it.kind, it.name) for it in site.client.timeline(answer.id)]
    assert events == [("queued", None), ("started", None), ("call", "chat"), ("finished", None), ("completed", None)]
    assert [it.id for it in site.client.requests()] == [answer.id]
    assert len(site.keys("request:*")) == 1
    assert site.keys("calls:*") == site.keys("journal:*") == site.keys("jobs:*") == site.keys("load") == []


def test_the_gateway_knows_the_cards_and_refuses_a_bad_input(site):
    [card] = [it for it in site.client.tasks() if it["name"] == "order"]
    assert (card["version"], card["description"]) == (1, "Price an order.")
    assert card["output_schema"]["required"] == ["total", "said"]
    for body, message in [
        ({"input": {"code": "a", "count": "many"}}, 'input does not fit the order task: at $.count, "many" is not'),
        ({"prompt": "text"}, "prompt 0 does not fit the order task"),
        ({"prompt": "text", "input": {}}, "both prompt and input"),
        ({}, "needs the field prompt or input"),
        ({"input": {}, "task": "orders"}, "choose among graph, mmlu, infobench, chat, completion, call, die_once"),
        ({"input": {}, "task": "mmlu"}, "the task mmlu takes a prompt, and no input"),
        ({"input": "a", "task": "echo", "logprobs": 1}, "by the task echo"),
    ]:
        reply = httpx.post(f"{site.gateway.url}/v1/requests", json={"task": "order"} | body, trust_env=False)
        assert (reply.status_code, message in reply.json()["error"]["message"]) == (400, True), reply.text
    with pytest.raises(ApiError, match="there is no model"):
        site.client.submit("a", task="echo", model="other")
    failed = site.client.ask({"code": "void", "count": 1}, task="order").choices[0]
    assert failed.error == "the input does not fit the order task: at $.code, Value error, that code is void"


def test_the_gateway_takes_what_the_inputs_type_takes(site):
    visit = {"guest": "Zoë", "start": "2027-01-02T10:00:00", "length": "-PT1.5S", "link": "https://a.example/?q=a|b"}
    assert site.client.ask(None, task="visits", input=[visit]).output == [visit]
    for field in visit:
        with pytest.raises(ApiError, match=rf"at \$\[0\]\.{field}, "):
            site.client.submit(None, task="visits", input=[visit | {field: "not so"}])


def test_prompts_are_inputs_and_the_requests_settings_are_its_calls_defaults(site):
    answer = site.client.ask(["weir", "mill"], task="echo", max_tokens=5)
    assert [it.output for it in answer.choices] == [toy_text("weir", 5), toy_text("mill", 5)]


def test_calls_have_seeds_that_follow_from_the_requests(site):
    def seed_of(**options):
        site.client.ask("weir", task="echo", **options)
        return site.model.gate.passed()[-1].seed

    assert seed_of(seed=1) == seed_of(seed=1) != seed_of(seed=2) != seed_of()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "other"}, "context.ask failed: there is no model 'other'; the models are: scripted"),
        ({"max_tokens": 10**6, "task": "chat"}, "context.ask failed: max_tokens is 1000000"),
        ({"webhook_url": "http://127.0.0.1/"}, "a call cannot have a webhook_url"),
        ({"task": "echo"}, "a call can name only a built-in task"),
    ],
)
def test_a_refused_call_fails_the_job_with_its_cause(site, options, message):
    answer = site.client.ask({"prompt": "hello"} | options, task="call")
    assert message in answer.choices[0].error.replace('"', "'")
    assert site.client.timeline(answer.id)[2].kind == "call_failed"


def test_a_batch_a_table_and_a_file(site, tmp_path):
    batch = site.client.create_batch(
        [{"task": "order", "input": {"code": "a", "count": 1}}], endpoint="/v1/completions"
    )
    [line] = site.client.batch_results(batch)
    assert line["response"]["body"]["choices"][0]["output"] == {"total": 2, "said": "a None"}

    rows = [{"code": 7, "count": 2.0, "tags": ["x"]}, {"code": "b", "count": None, "tags": []}]
    good, bad = site.client.map(rows, task="order", checkpoint=tmp_path, progress=False)
    assert (good["total"], good["said"], good["error"]) == (4, "7 None x", None)
    assert '"count" is a required property' in bad["error"]
    [row] = site.client.map([{"word": "weir"}], "say: {word}", task="echo", checkpoint=tmp_path, progress=False)
    assert row["answer"] == "weir"
    with pytest.raises(ValueError, match="the task order needs a column count"):
        site.client.map([{"code": "a"}], task="order")

    (tmp_path / "in.csv").write_text('Code,count,day,tags\n007,3,2027-01-02,"[""a"",""b""]"\ntrue,1,,\n')
    command = [*HEADRACE, "run", "in.csv", "-o", "out.csv", "--task", "order", "--url", site.gateway.url]
    subprocess.run(command, cwd=tmp_path, env=clean_environment(PYTHONPATH=PYTHONPATH), check=True, timeout=PATIENCE)
    with (tmp_path / "out.csv").open() as file:
        rows = [(it["total"], it["said"]) for it in csv.DictReader(file)]
    assert rows == [("6", "007 2027-01-02 a+b"), ("2", "true None")]


def test_rows_that_are_alike_each_run_their_steps(site, tmp_path):
    (tmp_path / "notes.died").touch()
    rows = [{"prompt": str(tmp_path / "notes")}] * 2
    site.client.map(rows, task="die_once", seed=1, checkpoint=tmp_path, progress=False)
    assert len({key for _, key in lines_in(tmp_path / "notes")}) == 2


def test_wrong_code_fails_only_its_own_job(site, worker):
    member, hang = site.member(worker), "the misbehave task blocked its event loop for 3 s (--hang-seconds)"
    crash = "the process of the misbehave task crashed or exited on each of 3 tries"
    errors = {
        **{"sleep": hang, "regex": hang, "segfault": crash, "fail": "nothing to do"},
        "exit": crash,
        "raise": "the misbehave task failed with KeyError: 'lost \\ud83d'",
        "cancel": "the misbehave task failed with CancelledError",
        "text": "the output of the misbehave task does not fit its type",
    }
    request = site.client.submit([*errors, "12"], task="misbehave")
    assert site.client.ask("say: fine", task="echo").output == "fine"
    *failed, good = site.wait(request).choices
    assert [it.error[: len(error)] for it, error in zip(failed, errors.values(), strict=True)] == [*errors.values()]
    assert good.output == 12
    assert site.member(worker).id == member.id
    assert "retried" not in {it.kind for it in site.client.timeline(request)}
    assert "in misbehave" in worker.output
    [host] = psutil.Process(worker.pid).children()
    wait_for(lambda: not host.children(), "the blocked processes to be killed")


def test_a_process_that_is_killed_goes_on_from_the_journal(site, tmp_path):
    assert site.client.ask(str(tmp_path / "notes"), task="die_once").output == "survived"
    assert len(lines_in(tmp_path / "notes")) == 1


@pytest.mark.parametrize("step", ["async", "sleep", "program"])
def test_abort_reaches_a_running_step_and_a_running_call(site, tmp_path, step):
    site.model.gate.hold(3)
    request = site.client.submit(str(notes := tmp_path / step), task="wait")
    pid = int(wait_for(lambda: lines_in(notes)[1:], "the step to begin")[0][1])
    site.await_figure(site.model, "held", 1)
    assert site.abort(request).status == "aborted"
    wait_for(lambda: has_ended(pid), "the step to end")
    site.await_figure(site.model, "held", 0)
    site.model.gate.open()
    assert [line[0] for line in lines_in(notes)] == ["began", "waiting", *["cancelled"] * (step == "async")]
    assert site.keys("calls:*") == site.keys("jobs:*") == []
    assert ("step", "note") in [(it.kind, it.name) for it in site.client.timeline(request)]


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("import missing_library", {}, "cannot import {path}: ModuleNotFoundError: No module named 'missing_library'"),
        ("", {}, "{path} has no task"),
        ("from rig.workflows import echo", {"tasks": "ehco"}, "there is no task 'ehco'; choose among graph,"),
        (
            "import headrace, socket\n@headrace.task('bad')\nasync def bad(it: socket.socket, context): pass",
            {},
            "the input and output of the task bad must be pydantic or JSON",
        ),
    ],
)
def test_a_worker_says_why_it_cannot_load_a_module(site, tmp_path, source, flags, message):
    (path := tmp_path / "mine.py").write_text(source)
    worker = site.worker(**{"tasks": "custom", "task_modules": path} | flags)
    assert worker.wait() != 0
    assert message.format(path=path) in worker.output
