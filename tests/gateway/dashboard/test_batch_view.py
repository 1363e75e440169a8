"""A batch's own view, in Chromium."""

from collections.abc import Callable
from typing import Any

from playwright.sync_api import Page, expect

from rig.stack import wait_for
from rig.toy import MODEL, SAY, toy_text

SHORT = {"model": MODEL, "prompt": "row", "max_tokens": 2}


def test_a_cancelled_batch_stays_in_sight_and_tells_what_became_of_its_rows(
    site: Any, visit: Callable[..., Page]
) -> None:
    def read(batch: str) -> Any:
        with site.http() as http:
            return http.get(f"/v1/batches/{batch}").json()

    site.mill.gate.hold(3)
    refused = [SHORT | {"temperature": 8}, SHORT | {"task": site.MARKUP}, SHORT | {"temperature": 9}]
    batch = site.batch(11, before=[*[SHORT] * 6, *refused], metadata={"file": site.MARKUP})
    wait_for(lambda: read(batch)["request_counts"]["completed"] == 6, "the short rows")
    newer = [site.batch(0, before=refused[:1]) for _ in range(5)]
    wait_for(lambda: all(read(it)["status"] == "completed" for it in newer), "the newer batches")

    page = visit(site.ACME)
    item, drawer = page.get_by_role("listitem").filter(has_text=batch), page.get_by_role("dialog")
    item.get_by_role("link").click()
    counts = drawer.locator(".strip > div")
    expect(counts).to_have_text(["Answered6", "Failed3", "To go11"])
    drawer.get_by_role("button", name="Cancel").click()
    drawer.get_by_role("button", name="Really cancel?").press("Enter")
    expect(counts).to_have_text(["Answered6", "Failed3", "Cancelled11"])
    failures = drawer.get_by_role("region", name="Failures").get_by_role("listitem")
    expect(failures.locator(".sub")).to_have_text(["2 rows · lines 7, 9", "1 row · line 8"])
    expect(failures).to_contain_text(["Temperature is 8", "<img src=x"])
    answers = drawer.get_by_role("region", name="First answers").get_by_role("listitem")
    expect(answers).to_have_text([f"{row}{toy_text('row', 2)}" for row in range(5)])

    ended = read(batch)
    with site.http() as http:
        for name, kind in (("answers", "output"), ("errors", "error")):
            with page.expect_download() as saved:
                drawer.get_by_role("button", name=f"Download {name}").click()
            assert saved.value.suggested_filename == f"{batch}_{kind}.jsonl"
            assert saved.value.path().read_bytes() == http.get(f"/v1/files/{ended[f'{kind}_file_id']}/content").content
        page.set_viewport_size({"width": 340, "height": 700})
        assert drawer.evaluate("(it) => it.scrollWidth <= it.clientWidth")
        for kind in ("output", "error"):  # as `headrace run` does
            http.delete(f"/v1/files/{ended[f'{kind}_file_id']}").raise_for_status()
    page.reload()
    expect(drawer).to_contain_text("Its files have been collected or deleted. headrace run deletes them")
    expect(counts).to_have_text(["Answered6", "Failed3", "Cancelled11"])
    expect(drawer.get_by_role("button", name="Download")).to_have_count(0)
    page.keyboard.press("Escape")
    expect(item).to_contain_text("6 of 20 rows answered · 3 failed · 11 cancelled")


def test_the_first_answers_show_a_response_and_a_missed_schema(site: Any, visit: Callable[..., Page]) -> None:
    missing = {"model": MODEL, "prompt": SAY + "13", "guided_json": {"type": "integer", "not": {"const": 13}}}
    batches = {
        site.batch(1, missing): "does not fit its schema",
        site.batch(1, {"model": MODEL, "input": SAY + "a weir"}, endpoint="/v1/responses"): "a weir",
    }
    for batch, shown in batches.items():
        expect(visit(site.ACME, f"#batch={batch}").get_by_role("region", name="First answers")).to_contain_text(shown)


def test_by_its_id_an_operator_sees_the_counts_and_another_tenant_nothing(
    site: Any, visit: Callable[..., Page]
) -> None:
    batch = site.batch(2)
    page = visit()
    page.get_by_label("Request or batch id").fill(batch)
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog").locator(".strip > div")).to_have_text(["Answered2", "Failed0"])
    expect(page.get_by_role("dialog")).to_contain_text("its files need a key of acme")

    expect(visit(site.ZENITH, f"#batch={batch}").get_by_role("dialog")).to_contain_text("No such batch")
    with site.http(site.ZENITH) as http:
        assert [http.get(f"/v1/batches/{batch}?tenant={it}").status_code for it in ("*", "acme")] == [403, 403]
