"""The dashboard in Chromium, against real services and the toy engine."""

import re
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import httpx
import pytest
from playwright.sync_api import Locator, Page, expect

from rig.deployment import PREFIX, read
from rig.stack import wait_for
from rig.toy import MODEL, TEXT, toy_text

GRAPH = "Edges: A -> B: 1. What is the shortest path from A to B?"
Visit = Callable[..., Page]


def panel(page: Page, title: str) -> Locator:
    return page.get_by_role("region", name=title, exact=True)


def button(within: Page | Locator, name: str) -> Locator:
    return within.get_by_role("button", name=name, exact=True)


def test_a_key_is_asked_for_and_a_tenant_sees_only_its_own(site: Any, visit: Visit) -> None:
    site.wait(site.submit(request_id="of:acme"))
    page = visit(None)
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("not-the-key-at-all\n")
    expect(page.get_by_role("alert")).to_have_text("The gateway did not accept that key.")

    page.get_by_label("API key").fill(site.ACME)
    button(page, "Sign in").click()
    expect(panel(page, "Requests")).to_contain_text("of:acme")
    expect(panel(page, "Workers")).to_have_count(0)
    kept = "[Object.values(sessionStorage), localStorage.length, document.cookie, location.search + location.hash]"
    assert page.evaluate(kept) == [[site.ACME], 0, "", ""]

    button(page, "Sign out").click()
    page.get_by_label("API key").fill(site.ZENITH)
    assert page.evaluate("sessionStorage.length") == 0
    page.keyboard.press("Enter")
    expect(panel(page, "Requests")).to_contain_text("No requests yet")
    page.goto(f"{site.gateway.url}/#request=of:acme&tenant=acme")
    expect(page.get_by_role("dialog")).to_contain_text("needs a key from --operator-keys")


def test_an_operator_watches_and_cancels_a_batch_and_aborts_a_request_that_has_no_worker(
    site: Any, visit: Visit
) -> None:
    site.mill.gate.hold(2)
    batch = site.batch(10, metadata={"<i>": site.MARKUP})
    stranded = site.client.submit(GRAPH)
    page = visit()
    expect(panel(page, "Workers").get_by_role("row").last).to_contain_text(site.MARKUP)
    expect(panel(page, "Workers")).to_contain_text("4 of 4")
    lane = panel(page, "Queues").get_by_role("row").filter(has_text="completion").filter(has_text="low")
    expect(lane.locator(".number")).to_have_text(["6", "4", re.compile(r"\d+ s"), "1"])
    expect(page.get_by_text("No worker takes graph.")).to_be_visible()

    item = panel(page, "Batches").get_by_role("listitem").filter(has_text=batch)
    expect(item).to_contain_text("0 of 10 rows")
    expect(item).to_contain_text(f"acme · <i>: {site.MARKUP}")
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    button(item, "Cancel").click()
    assert site.client.batches()[0]["status"] == "in_progress"
    button(item, "Really cancel?").press("Enter")
    expect(item).to_contain_text(re.compile("cancell(ing|ed)"))

    page.get_by_label("Request or batch id").fill(stranded)
    page.keyboard.press("Enter")
    drawer = page.get_by_role("dialog")
    expect(drawer).to_contain_text("No worker is running for the graph task")
    button(drawer, "Abort").click()
    expect(drawer.get_by_role("listitem")).to_have_text([re.compile("Queued"), re.compile("Aborted")])
    assert site.wait(stranded).status == "aborted"
    expect(button(drawer, "Abort")).to_have_count(0)
    expect(page.get_by_text("No worker takes graph.")).to_have_count(0)


def test_a_batch_that_advances_shows_its_pace(site: Any, visit: Visit) -> None:
    site.mill.gate.hold(0)
    batch = site.batch(4, before=[{"model": MODEL, "prompt": "row", "max_tokens": 1}] * 4)
    item = panel(visit(), "Batches").get_by_role("listitem").filter(has_text=batch)
    expect(item).to_contain_text("0 of 8 rows")
    site.mill.gate.hold(2)
    expect(item).to_contain_text(re.compile(r"[1-4] of 8 rows answered · [\d.]+ rows/s · about \d+ s left"))
    site.client.abort(batch)


def test_a_tenant_hears_that_there_is_no_worker_and_leaves_nothing_running(site: Any, visit: Visit) -> None:
    batch, warning = site.batch(1, {"prompt": GRAPH}), "No worker is running for the graph task"
    page = visit(site.ACME)
    expect(panel(page, "Batches").get_by_role("listitem").filter(has_text=batch)).to_contain_text(warning)
    site.client.abort(batch)

    page.get_by_role("link", name="Playground", exact=True).click()
    button(page, "Routed prompt").click()
    with page.expect_response("**/v1/requests") as receipt:
        page.get_by_role("button", name="A shortest path").click()
    expect(page.locator(".answer")).to_contain_text(warning)
    request = receipt.value.json()["id"]
    button(page, "Sign out").click()
    assert site.wait(request).status == "aborted"


def test_of_a_thousand_lanes_the_most_pressing_are_drawn(site: Any, visit: Visit) -> None:
    lane = {"task": "chat", "model": MODEL, "priority": "normal", "waiting": 1, "running": 0}
    lanes = [lane | {"tenant": f"t{n:03}", "oldest_seconds": n, "workers": min(n, 1)} for n in range(1000)]
    page = visit()
    page.route("**/v1/status", lambda route: route.fulfill(json=route.fetch().json() | {"queues": lanes}))
    expect(panel(page, "Queues").locator("td.tenant")).to_have_text([f"t{n:03}" for n in (0, *range(901, 1000))])
    page.unroute_all(behavior="ignoreErrors")


def test_a_dead_letter_leads_to_a_timeline_that_shows_a_retry(site: Any, visit: Visit) -> None:
    site.mill.gate.hold(10)
    request = site.submit()
    read(site.client.stream(request), 10)
    site.replace_worker()
    with site.redis.client() as redis:  # a real one takes several more deaths, and has a fixed reason
        [lane] = site.keys("lane:*:normal:completion:*")
        letter = {"tenant": "acme", "id": request, "index": 0, "lane": lane.removeprefix("lane:")}
        redis.xadd(f"{PREFIX}dead", {"format": 1, "reason": site.MARKUP} | letter)

    page = visit()
    expect(panel(page, "Dead letters")).to_contain_text(site.MARKUP)
    link = panel(page, "Dead letters").get_by_role("link", name=request)
    link.press("Enter")
    steps = page.get_by_role("dialog").get_by_role("listitem").locator("p")
    expect(steps.nth(3)).to_have_text(f"Retried after losing {site.MARKUP}")
    site.mill.gate.open()
    names = ["Queued", "Started", "First token", "Retried", "Started", "Finished", "Completed"]
    expect(steps.locator(".strong")).to_have_text(names)
    assert site.wait(request).text == TEXT
    page.keyboard.press("Escape")
    expect(link).to_be_focused()
    expect(page).not_to_have_url(re.compile("request="))


def test_the_playground_routes_streams_and_stops(site: Any, visit: Visit) -> None:
    page = visit(site.ACME, "#view=playground")
    button(page, "Routed prompt").click()
    page.get_by_label("Max tokens").fill("30")
    page.get_by_role("button", name="Multiple choice").click()
    expect(page.locator(".about")).to_contain_text(re.compile("mmlu.*votes"))

    button(page, "Chat").click()
    site.mill.gate.hold(12)
    page.get_by_label("Prompt").fill(site.MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator(".asked")).to_have_text(site.MARKUP)
    text = toy_text(f"[user]{site.MARKUP}[assistant]", 30)
    expect(page.locator(".answer")).to_have_text(text[:12])
    site.gateway.kill()
    expect(page.locator(".answer")).to_contain_text("will go on when the gateway is back")
    site.mill.gate.hold(20)
    site.gateway.start()
    expect(page.locator(".answer")).to_have_text(text[:20])
    button(page, "Stop").click()
    expect(page.locator(".about")).to_contain_text(re.compile(r"chat.*first token \d.*tokens/s.*20 tokens.*stopped"))
    page.get_by_role("link", name="Timeline").click()
    expect(page.get_by_role("dialog").get_by_role("status")).to_have_text("aborted")
    page.go_back()

    page.get_by_label("Max tokens").fill("999999")
    page.get_by_label("Prompt").fill("more")
    with page.expect_request("**/v1/requests") as sent:
        button(page, "Send").click()
    assert [turn["content"] for turn in sent.value.post_data_json["messages"]] == [site.MARKUP, text[:20], "more"]
    expect(page.locator(".answer").last).to_contain_text(re.compile("No answer. max_tokens .*999,?999"))
    expect(page.get_by_label("Prompt")).to_have_value("more")

    # The toy engine writes only letters.
    events = httpx.Response(200, json={"choices": [{"delta": {"content": site.MARKUP}, "finish_reason": "stop"}]}).text
    page.route("**/v1/requests", lambda route: route.fulfill(json={}))
    page.route("**/events", lambda route: route.fulfill(body=f"data: {events}\n\ndata: [DONE]\n\n"))
    button(page, "Send").click()
    expect(page.locator(".answer").last).to_have_text(site.MARKUP)


def test_the_playground_shows_a_draft_until_the_answer_comes(site: Any, visit: Visit) -> None:
    page = visit(site.ACME, "#view=playground")
    button(page, "Routed prompt").click()
    site.mill.gate.hold(6)
    page.get_by_label("Prompt").fill("say: The wheel turns.")
    page.keyboard.press("Enter")
    expect(page.locator(".answer")).to_have_text("draft The wh")
    site.mill.gate.open()
    expect(page.locator(".answer .text")).to_contain_text("The wheel turns.")
    expect(page.locator(".draft")).to_have_count(0)


def test_a_refresh_draws_the_charts_and_keeps_focus_selection_and_scroll(site: Any, visit: Visit) -> None:
    site.wait(site.submit(request_id="selected"))
    page = visit(viewport={"width": 1200, "height": 400})
    link = page.get_by_role("link", name="selected")
    link.focus()
    link.select_text()
    where = "[document.activeElement.textContent, String(getSelection()).trim(), scrollY > 0]"
    assert page.evaluate(where) == ["selected", "selected", True]
    expect(panel(page, "Requests")).to_contain_text("Paused")

    expect(panel(page, "Workers")).to_contain_text(MODEL)
    site.wait(site.submit(request_id="newer"))
    expect(panel(page, "Throughput").locator(".value")).to_have_text(re.compile("[1-9]"))
    expect(panel(page, "Time to first token").locator(".value")).to_have_text(re.compile(r"\d m?s"))
    assert page.evaluate(where) == ["selected", "selected", True]
    expect(page.get_by_role("link", name="newer")).to_have_count(0)

    for _ in range(10):  # a page of them
        site.submit()
    page.clock.fast_forward(20_000)
    expect(panel(page, "Requests").get_by_role("link").nth(10)).to_have_text("selected")
    assert page.evaluate(where) == ["selected", "selected", True]


def test_a_hidden_tab_asks_nothing_and_an_outage_passes(site: Any, visit: Visit) -> None:
    page = visit()
    expect(panel(page, "Workers")).to_contain_text(MODEL)
    hide = """(hidden) => {
        Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
        const real = window.real ??= fetch;
        window.calls = 0;
        window.fetch = (...all) => (window.calls++, real(...all));
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(hide, True)
    page.clock.run_for(60_000)
    assert page.evaluate("calls") == 0

    site.gateway.kill()
    page.evaluate(hide, False)
    expect(page.get_by_text("The gateway does not answer.")).to_be_visible()
    expect(panel(page, "Workers")).to_contain_text(MODEL)
    site.gateway.start()
    site.gateway.ready()
    wait_for(lambda: page.clock.run_for(3000) or page.get_by_text("Live", exact=True).count(), "the page to recover")


def test_the_theme_follows_the_system_until_it_is_switched(visit: Visit) -> None:
    def is_dark(page: Page) -> bool:
        ground, ink = page.evaluate("['backgroundColor', 'color'].map((it) => getComputedStyle(document.body)[it])")
        ground, ink = (sum(map(int, re.findall(r"\d+", colour))) for colour in (ground, ink))
        assert abs(ground - ink) > 500
        return ground < ink

    page = visit(None, color_scheme="dark")
    assert is_dark(page)
    page.emulate_media(color_scheme="light")
    assert not is_dark(page)
    button(page, "Switch between light and dark").click()
    page.reload()
    assert is_dark(page)


def test_it_works_under_a_proxys_path(site: Any, visit: Visit) -> None:
    """`visit` fails on any call that leaves the path."""

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            reply = http.get(site.gateway.url + self.path.removeprefix("/llm"), headers=dict(self.headers))
            self.send_response_only(reply.status_code)
            for name, value in reply.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.content)

    with httpx.Client(trust_env=False) as http, ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,)).start()
        try:
            page = visit(url=f"http://127.0.0.1:{proxy.server_port}/llm/")
            expect(panel(page, "Workers")).to_contain_text(MODEL)
            page.close()
        finally:
            proxy.shutdown()


def test_a_request_that_is_aborted_from_a_filtered_list_does_not_stay_running(site: Any, visit: Visit) -> None:
    site.mill.gate.hold(2)
    request, page = site.submit(), visit()
    page.get_by_label("Status").select_option("running")
    row = panel(page, "Requests").get_by_role("row").filter(has_text=request)
    expect(panel(page, "Requests").locator(".state")).to_have_text(["running"])
    row.get_by_role("link").press("Enter")
    button(page.get_by_role("dialog"), "Abort").click()
    expect(row).to_contain_text("aborted")


def test_the_playground_says_stopped_only_when_it_is_and_survives_a_reload(site: Any, visit: Visit) -> None:
    page, said = visit(site.ACME, "#view=playground"), toy_text("[user]Hi[assistant]")[:5]
    site.mill.gate.hold(5)
    aborts = []
    page.route("**/abort", lambda route: aborts.append(1) or route.abort())
    page.get_by_label("Prompt").fill("Hi")
    button(page, "Send").dblclick()
    expect(page.locator(".answer")).to_have_text(said)
    assert not aborts

    button(page, "Stop").click()
    expect(page.locator(".answer")).to_contain_text("It has not stopped yet.")
    expect(page.locator(".about")).not_to_contain_text("stopped")
    page.unroute("**/abort")
    expect(page.locator(".about")).to_contain_text("stopped")

    page.get_by_label("Prompt").fill("More")
    button(page, "Send").click()
    expect(page.locator(".answer .text")).to_have_text([said, re.compile("^.{5}$")])
    shown = page.locator(".asked, .answer").all_text_contents()
    page.reload()
    expect(page.locator(".about")).to_contain_text(["stopped", "stopped"])
    expect(page.locator(".asked, .answer")).to_have_text(shown)
    button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


@pytest.mark.parametrize("mishap", ["reload", "503", "no reply"])
def test_a_request_without_a_receipt_is_aborted_even_if_it_is_stored_late(site: Any, visit: Visit, mishap: str) -> None:
    page, submits = visit(site.ACME, "#view=playground"), []
    site.mill.gate.hold(5)
    page.route("**/v1/requests", lambda route: submits.append(route))
    page.get_by_label("Prompt").fill("Hi")
    button(page, "Send").click()
    [submit] = wait_for(lambda: page.wait_for_timeout(20) or submits, "the page to submit")
    body = submit.request.post_data_json
    with page.expect_response(lambda it: it.url.endswith("/abort") and it.status == 404):
        {"reload": page.reload, "503": lambda: submit.fulfill(status=503), "no reply": submit.abort}[mishap]()
    expect(page.locator(".answer")).to_contain_text("No answer.")
    expect(page.get_by_role("link", name="Timeline")).to_have_count(0)
    with site.http(site.ACME) as http, page.expect_response(lambda it: it.url.endswith("/abort") and it.ok):
        http.post("/v1/requests", json=body).raise_for_status()
    assert site.wait(body["request_id"]).status == "aborted"


def test_a_hung_worker_is_silent_then_dead_and_never_listed_beside_its_successor(site: Any, visit: Visit) -> None:
    page, doomed = visit(), site.worker(name="doomed", tasks="chat").ready()
    rows = panel(page, "Workers").get_by_role("row").filter(has_text="doomed")
    expect(rows.locator(".state")).to_have_text("ready")
    with site.http(site.OPERATOR) as http:
        [member] = (it["id"] for it in http.get("/v1/status").json()["workers"] if it["name"] == "doomed")
    doomed.freeze()  # a worker beside it would notice a kill at once
    expect(rows.locator(".state")).to_have_text("silent")
    successor = site.worker(name="doomed", tasks="chat").ready()
    expect(rows.locator(".state")).to_have_text(["ready"])
    successor.terminate()
    expect(rows.locator(".state")).to_have_text(["silent"])
    expect(panel(page, "Workers")).not_to_contain_text("doomed died")  # one that leaves has not died
    doomed.kill()
    with site.redis.client() as redis:  # as if its lease had run out
        redis.zadd(f"{PREFIX}members", {member: 0}, xx=True)
        redis.zadd(f"{PREFIX}deaths", {"earlier": 1000 * (time.time() - 600)})
    expect(panel(page, "Workers")).to_contain_text("doomed died")
    expect(panel(page, "Workers")).not_to_contain_text("earlier died")
    expect(rows).to_have_count(0)


def test_an_id_is_looked_for_in_every_tenant_whatever_the_filter(site: Any, visit: Visit) -> None:
    def find(id: str) -> Locator:
        page.keyboard.press("Escape")
        expect(page).not_to_have_url(re.compile("request="))
        page.get_by_label("Request or batch id").fill(id)
        page.keyboard.press("Enter")
        return page.get_by_role("dialog")

    for key, id in ((site.ACME, "twice"), (site.OPERATOR, "twice"), (site.ACME, "once")):
        with site.http(key) as http:
            http.post("/v1/completions", json={"model": MODEL, "prompt": "Hi", "request_id": id}).raise_for_status()
    page = visit()
    page.get_by_label("Tenant").select_option("zenith")
    expect(find("once")).to_contain_text("Tenantacme")
    expect(find("a/b")).to_contain_text("That is no request")
    expect(find("twice").get_by_role("link")).to_have_text(["ops", "acme"])
    page.get_by_role("link", name="acme").click()
    expect(page.get_by_role("dialog")).to_contain_text("Tenantacme")


def test_on_a_phone_links_can_be_tapped_and_a_batchs_id_can_be_read(site: Any, visit: Visit) -> None:
    site.mill.gate.hold(2)
    batch, request = site.batch(1), site.submit()
    page = visit(viewport={"width": 340, "height": 700}, has_touch=True, is_mobile=True)
    expect(page.get_by_role("link", name=request)).to_be_visible()
    assert page.get_by_role("link", name=batch).evaluate("(it) => it.scrollWidth <= it.clientWidth")
    small = """(all) => all.filter((it) => it.offsetHeight < 44 || it.offsetWidth < 44).map((it) => it.outerHTML)"""
    assert page.locator("a, button, select").evaluate_all(small) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 340

    page.get_by_label("Tenant").select_option("zenith")
    expect(panel(page, "Requests").get_by_role("link")).to_have_text(["playground"])
    assert page.locator("a").evaluate_all(small) == []
