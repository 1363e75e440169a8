import base64
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import pytest

from headrace.settings.common import host_list, refusal_reason
from rig.batching import graph_row

SECRET = "whsec_" + base64.b64encode(b"twenty-four random bytes").decode()


def test_a_webhook_is_signed_follows_no_redirect_and_is_sent_until_it_is_taken(shared, api):
    received = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.path, self.rfile.read(int(self.headers["Content-Length"])), dict(self.headers)))
            self.send_response(307 if len(received) == 1 else 204)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with HTTPServer(("127.0.0.1", shared.webhook_port), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        url = f"http://127.0.0.1:{shared.webhook_port}/hook?job=1"
        id = api.start([graph_row(0)], extra_body={"webhook_url": url, "webhook_secret": SECRET})
        batch = api.when(id, lambda it: it.webhook["status"] != "pending", "the webhook")
        server.shutdown()

    assert batch.webhook == {"url": url, "status": "delivered", "attempts": 2, "error": None}
    assert [path for path, _, _ in received] == ["/hook?job=1"] * 2
    first, second = (api.webhooks.unwrap(body, headers, secret=SECRET) for _, body, headers in received)
    assert (first, first.type, first.data.id) == (second, "batch.completed", id)


@pytest.mark.parametrize(
    ("path", "secret", "words"),
    [(".evil/", SECRET, "webhook_url cannot be used"), ("/", None, "needs a webhook_secret"), ("/", "short", "16 to")],
)
def test_a_webhook_needs_an_allowed_host_and_a_secret(shared, api, path, secret, words):
    body = {"webhook_url": f"http://127.0.0.1:{shared.webhook_port}{path}", "webhook_secret": secret}
    with pytest.raises(openai.BadRequestError, match=words):
        api.start([graph_row(0)], extra_body=body)


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://Hooks.example/a?b=@c", True),
        ("https://hooks.example:443", True),
        ("http://[::1]:9000/", True),
        ("https://hooks.example:6379/", False),
        ("http://[::1]/", False),
        ("https://hooks.example.other.example/", False),
        ("https://hooks.example@other.example/", False),
        ("https://hooks.example\\@other.example/", False),
        ("https://hooks.example/\r\nHost: other.example", False),
        ("ftp://hooks.example/", False),
    ],
)
def test_only_the_very_host_and_port_are_allowed(url, allowed):
    assert (refusal_reason(url, ["hooks.example", "[::1]:9000"]) is None) == allowed
    assert refusal_reason(url, [])


@pytest.mark.parametrize("entry", ["https://hooks.example", "*.example", "hooks.example:70000"])
def test_an_entry_that_could_never_match_is_refused(entry):
    with pytest.raises(ValueError, match="HOST or HOST:PORT"):
        host_list(entry)
