"""One Chromium and one deployment with keys. Every page is checked for errors and for calls to other sites."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import httpx
import pytest
from playwright.sync_api import Browser, ConsoleMessage, Page, expect, sync_playwright

from headrace import Client
from rig.deployment import ENDLESS_LEASE, Deployment, Worker
from rig.stack import PATIENCE, Stack
from rig.toy import MODEL

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
QUIET += ["--disable-background-networking", "--disable-component-update"]


class Site(Deployment):
    """Its `client` is the tenant acme's."""

    ACME, ZENITH, OPERATOR = ("a" * 16, "z" * 16, "o" * 16)
    MARKUP = '<img src=x onerror=alert(1)><b id="planted">&amp;\'</b>'

    mill: Worker

    def http(self, key: str = ACME) -> httpx.Client:
        return httpx.Client(base_url=self.gateway.url, headers={"Authorization": f"Bearer {key}"}, trust_env=False)

    def batch(self, rows: int, body: Any = None, before: Sequence[Any] = (), **fields: Any) -> str:
        """Start a batch of the bodies `before`, and then so many `rows` of one body."""
        bodies = [*before, *[body or {"model": MODEL, "prompt": "row", "max_tokens": 5}] * rows]
        lines = "".join(json.dumps({"custom_id": str(row), "body": it}) + "\n" for row, it in enumerate(bodies))
        with self.http() as http:
            file = http.post("/v1/files", files={"file": lines.encode()}, data={"purpose": "batch"}).json()["id"]
            order = {"input_file_id": file, "endpoint": "/v1/completions"} | fields
            return http.post("/v1/batches", json=order).json()["id"]

    def replace_worker(self) -> None:
        """As if it had crashed, and its lease had run out."""
        self.mill.kill()
        self.end_leases()
        self.mill.start()


@pytest.fixture(scope="module")  # not the session's: Playwright's event loop would be in the way of async tests
def browser() -> Iterator[Browser]:
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        if os.environ.get("CI") == "true":
            pytest.fail("chromium is not on PATH, and CI must not skip the tests that need it")
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture(scope="module")
def _site(needs_redis: None, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Site]:
    with Stack(tmp_path_factory.mktemp("dashboard"), lease_seconds=ENDLESS_LEASE) as stack:
        redis = stack.redis(appendonly="no")
        stack.aggregator(data_dir=stack.directory)
        keys = {"api_keys": f"acme:{Site.ACME},zenith:{Site.ZENITH}", "operator_keys": f"ops:{Site.OPERATOR}"}
        gateway = stack.gateway(model=MODEL, data_dir=stack.directory, **keys)
        with Client(gateway.url, api_key=Site.ACME, retry_seconds=PATIENCE) as client:
            site = Site(stack, gateway, client, redis)
            site.mill = site.worker(name=Site.MARKUP, batch_max_size=4).ready()
            gateway.ready()
            yield site


@pytest.fixture
def site(_site: Site) -> Iterator[Site]:
    yield _site
    _site.mill.gate.open()


@pytest.fixture
def visit(browser: Browser, site: Site) -> Iterator[Callable[..., Page]]:
    """Opens the page with a key. Its clock is Playwright's, so `page.clock.run_for` brings the next poll on."""
    complaints: list[str] = []

    def complain(message: ConsoleMessage) -> None:
        # Chromium also logs each call that is refused or cut off, which some tests bring about.
        if not (message.text.startswith("Failed to load resource") and "/v1/" in message.location["url"]):
            complaints.append(message.text)

    def open_page(key: str | None = Site.OPERATOR, address: str = "", url: str = "", **options: Any) -> Page:
        url = url or f"{site.gateway.url}/"
        page = browser.new_context(**options).new_page()
        page.set_default_timeout(1000 * PATIENCE)
        page.clock.install()
        page.on("console", complain)
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("dialog", lambda dialog: complaints.append(f"a dialog: {dialog.message}"))
        page.on("request", lambda call: None if call.url.startswith(url) else complaints.append(call.url))
        page.goto(url + address)
        if key:
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            page.get_by_text("Sign out").wait_for()
        return page

    yield open_page
    for context in browser.contexts:
        assert not any(page.locator("#planted").count() for page in context.pages)
        context.close()
    assert complaints == []
