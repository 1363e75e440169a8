"""How the dashboard shows each kind of work, and runs a custom task."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from headrace.messages import Load, Member, PoolingConfig
from headrace_gateway.routes.operations import _workers
from rig.scripted import TOKENIZER, ScriptedEngine
from rig.toy import MODEL, toy_text

TURN = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def flows(_site):
    return _site.worker(name="flows", tasks="graph,custom", task_modules="rig.workflows").ready()


def rows(page, panel):
    return page.get_by_role("region", name=panel, exact=True).get_by_role("row")


def test_a_process_has_a_row_for_each_model_and_one_for_its_custom_tasks():
    parts = [("", "graph"), ("", "summarise"), ("a-vectors", "embedding"), ("words", "chat")]
    usual = {"service": "worker", "name": "w", "load": Load(jobs=1), "figures": {"jobs": 1}}
    members = [Member(id=task, model=model, tasks={task: 1}, **usual) for model, task in parts]
    found = _workers([(it, it.lease_seconds) for it in members])
    assert [(it["kind"], [*it["tasks"]], it["figures"]["jobs"]) for it in found] == [
        ("text", ["graph", "chat"], 2),
        ("embedding", ["embedding"], 1),
        ("task", ["summarise"], 1),
    ]


def test_the_list_and_the_drawer_say_what_kind_of_work_a_request_is(site, flows, visit, tmp_path):
    card = replace(ScriptedEngine().card, model="vectors", kind="embedding", pooling=PoolingConfig(dimensions=4))
    with ThreadPoolExecutor() as pool:  # Playwright's event loop has this thread
        pool.submit(site.ask_broker, lambda broker: broker.publish_card(card, TOKENIZER.vocabulary)).result()
    (tmp_path / "notes.go").touch()
    asked = {
        "Chat": ("chat/completions", {"messages": TURN, "max_tokens": 5}),
        "Response": ("responses", {"input": "Hi", "max_output_tokens": 16}),
        "Message": ("messages", {"model": MODEL, "messages": TURN, "max_tokens": 5}),
        "Completion · 2 prompts": ("completions", {"model": MODEL, "prompt": ["a", "b"]}),
        "Embedding · 3 texts": ("requests", {"model": "vectors", "input": ["a", "b", "c"]}),
        "Task versioned": ("completions", {"task": "versioned", "input": str(tmp_path / "notes")}),
    }
    with site.http() as http:
        for number, (path, body) in enumerate(asked.values()):
            http.post(f"/v1/{path}", json=body | {"request_id": f"named-{number}"}, timeout=60).raise_for_status()

    page = visit()
    expect(rows(page, "Requests").locator(".main .sub")).to_have_text([*reversed(asked)])
    expect(rows(page, "Workers").locator(".tag")).to_have_text(["mixed", "solver", "tasks"])
    expect(rows(page, "Workers").last).to_contain_text("0 of 64")

    drawer = page.get_by_role("dialog")
    page.get_by_role("link", name="named-4").click()
    expect(drawer).to_contain_text(re.compile("^Embedding.*Texts3.*Modelvectors.*WaitingEmbedding"))
    expect(drawer).not_to_contain_text(re.compile("first token|prompt", re.IGNORECASE))
    page.keyboard.press("Escape")
    page.get_by_role("link", name="named-5").click()
    told = "^Custom task.*Model calls1Steps1.*Taskversioned.*Model call chat by flows.*Step wait_for_file on flows"
    expect(drawer).to_contain_text(re.compile(told))
    expect(drawer).not_to_contain_text(re.compile("first token", re.IGNORECASE))


def test_a_task_is_run_from_the_playground_with_its_progress_and_output(site, flows, visit, tmp_path):
    page = visit(site.ACME)
    expect(page.get_by_role("region", name="Custom tasks")).to_contain_text("Price an order.")
    page.get_by_role("link", name="Try order").click()
    box, run, answer = (
        page.get_by_label("Input as JSON"),
        page.get_by_role("button", name="Run"),
        page.locator(".answer").last,
    )
    expect(box).to_have_value(json.dumps({"code": "", "count": 0}, indent=2))

    box.fill("{")
    run.click()
    expect(page.get_by_role("alert")).to_contain_text("The input is not JSON.")
    box.fill('{"code": "a"}')
    run.click()
    expect(answer).to_contain_text(re.compile("does not fit the order task.*count"))
    count = 2**60 + 1  # which JavaScript's numbers would round
    box.fill(json.dumps({"code": site.MARKUP, "count": count}))
    box.press("Control+Enter")
    expect(answer).to_have_text(json.dumps({"total": 2 * count, "said": f"{site.MARKUP} None"}, indent=2))

    page.get_by_label("Task", exact=True).select_option("narrate")
    box.fill(json.dumps(str(tmp_path / "notes")))
    run.click()
    said = f"It says: {toy_text('once upon a time')}"
    expect(answer.locator("p")).to_have_text(['progress {"done":1}', said])
    (tmp_path / "notes.go").touch()
    ended = [f"{said}.", json.dumps({"length": 40}, indent=2)]
    expect(answer.locator("p, pre")).to_have_text(ended)
    page.reload()
    expect(answer.locator("p, pre")).to_have_text(ended)
    expect(page.get_by_label("Task", exact=True)).to_have_value("narrate")


def test_a_silent_worker_is_not_counted_among_a_tasks_workers(site, flows, visit):
    def with_silent_twins(route):
        status = route.fetch().json()
        twins = [it | {"id": f"old-{it['id']}", "name": "twin", "silent": True} for it in status["workers"]]
        route.fulfill(json=status | {"workers": status["workers"] + twins})

    page = visit()
    page.route("**/v1/status", with_silent_twins)
    expect(rows(page, "Workers").last).to_contain_text("silent")
    task = page.get_by_role("region", name="Custom tasks").get_by_role("listitem").filter(has_text="Price an order.")
    expect(task).to_contain_text("1 worker")
    page.unroute_all(behavior="ignoreErrors")


def test_a_double_click_runs_a_quick_task_once(site, flows, visit):
    page = visit(site.ACME)
    page.get_by_role("link", name="Try order").click()
    page.get_by_role("button", name="Run").click()
    expect(page.locator(".answer")).to_contain_text("total")
    expect(page.get_by_role("button", name="Run")).to_be_visible()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    assert page.locator(".answer").count() == 1
