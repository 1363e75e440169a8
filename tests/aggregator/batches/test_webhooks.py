import openai
import pytest

from headrace.settings.common import host_list, refusal_reason
from rig.batching import graph_row, ids_of
from rig.receiver import SECRET, Receiver


def test_a_webhook_is_signed_follows_no_redirect_and_is_sent_until_it_is_taken(shared, api):
    with Receiver(307, port=shared.webhook_port) as receiver:
        hooked = graph_row(1)
        hooked["body"] |= receiver.hook
        id = api.start([graph_row(0), hooked], metadata={"job": "nightly"}, extra_body=receiver.hook)
        batch = api.when(id, lambda it: it.webhook["status"] != "pending", "the webhook")

    assert batch.webhook == {"url": receiver.url, "status": "delivered", "attempts": 2, "error": None}
    assert [path for path, _, _ in receiver.received] == ["/hook?job=1"] * 2
    first, second = receiver.events()
    assert (first, first["type"]) == (second, "batch.completed")
    assert first["data"] == {"id": id, "status": "completed", "metadata": {"job": "nightly"}}
    assert shared.deployment.keys("webhook*") == []

    output, [refused] = api.results(id)  # a row's own webhook is refused, and not dropped
    assert ids_of(output) == ["graph-0"]
    assert (refused["error"]["code"], refused["error"]["param"]) == ("unsupported_parameter", "webhook_url")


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
