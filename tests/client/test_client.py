"""Both clients against a scripted gateway. tests/faults has them against real ones."""

import asyncio
import inspect
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import httpx
import pytest

from headrace import ApiError, AsyncClient, Client, Event, StillRunning, Unreachable

ONE, TWO = "http://127.0.0.1:1", "http://127.0.0.1:2"  # never dialled: the transport is a script
ACCEPTED = {"id": "r", "status": "queued"}
CHOICE = {"index": 0, "task": "chat", "message": {"content": "Hi"}, "finish_reason": "stop"}
DONE = {"id": "r", "status": "completed", "result": {"choices": [CHOICE], "usage": {"completion_tokens": 2}}}


class Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    """Arrives a byte at a time, and then breaks if told to."""

    def __init__(self, data: bytes, breaks: bool) -> None:
        self.data, self.breaks = data, breaks

    def __iter__(self) -> Iterator[bytes]:
        yield from (self.data[at : at + 1] for at in range(len(self.data)))
        if self.breaks:
            raise httpx.ReadError("reset")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for byte in self:
            yield byte


def sse(data: bytes, breaks: bool = False) -> httpx.Response:
    return httpx.Response(200, headers={"content-type": "text/event-stream"}, stream=Body(data, breaks))


def event(position: int, text: str) -> bytes:
    data = json.dumps({"choices": [{"index": 0, "text": text}]}, ensure_ascii=False)
    return f"data: {data}\nid: {position}\n\n".encode()


def refusal(status: int, **headers: str) -> httpx.Response:
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return httpx.Response(status, headers=headers, json={"error": {"message": "no room", "code": "full"}})


class Script:
    """Calls either client as if it were the blocking one. Time passes only in its pauses."""

    def __init__(self, kind: type) -> None:
        self.kind, self.sent, self.now = kind, [], 0.0

    def __call__(self, replies: Any, url: Any = ONE, **settings: Any) -> Callable[..., Any]:
        def respond(request: httpx.Request) -> httpx.Response:
            self.sent.append(request)
            reply = replies(request) if callable(replies) else replies.pop(0)
            if isinstance(reply, Exception):
                raise reply
            return httpx.Response(200, json=reply) if isinstance(reply, dict) else reply

        http = (httpx.Client if self.kind is Client else httpx.AsyncClient)(transport=httpx.MockTransport(respond))
        client = self.kind(url, http=http, **settings)

        async def call(method: str, *arguments: Any, **options: Any) -> Any:
            result = getattr(client, method)(*arguments, **options)
            if inspect.isasyncgen(result):
                return [item async for item in result]
            return list(result) if inspect.isgenerator(result) else await result if self.kind is AsyncClient else result

        return lambda *arguments, **options: asyncio.run(call(*arguments, **options))


@pytest.fixture(params=[Client, AsyncClient])
def script(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Script:
    script = Script(request.param)

    def sleep(seconds: float) -> None:
        script.now += seconds

    async def sleep_async(seconds: float) -> None:
        sleep(seconds)

    monkeypatch.setattr(time, "monotonic", lambda: script.now)
    monkeypatch.setattr(time, "sleep", sleep)
    monkeypatch.setattr(asyncio, "sleep", sleep_async)
    for name in ("HEADRACE_URL", "HEADRACE_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    return script


def test_every_try_at_a_submission_has_the_same_name_and_the_next_has_another(script: Script) -> None:
    call = script([httpx.ReadError("lost"), httpx.Response(502, text="<html>"), refusal(503), ACCEPTED, ACCEPTED])
    call("submit", "hello", max_tokens=3, extra={"user": "me"})
    call("submit", "hello")

    *tries, other = (json.loads(request.content) for request in script.sent)
    assert tries == [{"prompt": "hello", "max_tokens": 3, "user": "me", "request_id": tries[0]["request_id"]}] * 4
    assert other["request_id"] != tries[0]["request_id"]


def test_messages_are_a_chat_and_the_environment_gives_the_defaults(script: Script, monkeypatch: Any) -> None:
    monkeypatch.setenv("HEADRACE_URL", f"{TWO}/v1/")
    monkeypatch.setenv("HEADRACE_API_KEY", "key\n")
    answer = script([ACCEPTED, DONE], url=None)("ask", [{"role": "user", "content": "Hello"}], request_id="r")

    assert (answer.text, answer.choices[0].task, answer.usage.completion_tokens) == ("Hi", "chat", 2)
    assert (script.sent[0].url, script.sent[0].headers["authorization"]) == (f"{TWO}/v1/requests", "Bearer key")
    assert json.loads(script.sent[0].content).keys() == {"messages", "request_id"}


def test_why_a_request_waits_is_logged_once_until_it_has_long_passed(script: Script, caplog: Any) -> None:
    absent, loading = "no worker is running", "the worker is still loading"
    comments = f": keep-alive\n\n: {loading}\n\n: {loading}\n\n".encode()
    stuck = ACCEPTED | {"warning": absent}
    call = script([stuck, stuck, stuck, DONE, sse(comments + event(1, "Hi") + b"data: [DONE]\n\n"), stuck])
    call("submit", "one")
    assert call("ask", "two").text == call("stream", "r")[0].text == "Hi"
    script.now += 3600
    call("get", "r")
    assert caplog.messages == [f"Headrace is waiting: {it}" for it in (absent, loading, absent)]


def test_it_waits_as_long_as_a_full_queue_asks(script: Script) -> None:
    script([refusal(429, retry_after="7"), ACCEPTED])("submit", "hello")
    assert 7 <= script.now < 8


@pytest.mark.parametrize(("status", "headers"), [(400, {}), (409, {}), (429, {"x_should_retry": "false"})])
def test_a_lasting_refusal_is_raised_at_once(script: Script, status: int, headers: dict) -> None:
    with pytest.raises(ApiError, match="no room") as raised:
        script([refusal(status, **headers)])("submit", "hello", request_id="mine")
    assert (raised.value.status, raised.value.code, raised.value.request_id) == (status, "full", "mine")


def test_giving_up_tells_the_name_to_send_again_and_no_password(script: Script) -> None:
    with pytest.raises(Unreachable, match="refused") as raised:
        script(lambda _: httpx.ConnectError("refused"), ONE.replace("//", "//me:s3cret@"), retry_seconds=30)(
            "submit", "hello"
        )
    assert script.now == pytest.approx(30)
    assert raised.value.request_id == json.loads(script.sent[0].content)["request_id"]
    assert "s3cret" not in str(raised.value)


def test_it_moves_to_the_next_gateway_and_stays_there(script: Script) -> None:
    call = script([httpx.ConnectError("refused"), DONE, DONE], [ONE, TWO], retry_seconds=0)
    call("get", "r"), call("get", "a/b?c")
    assert [str(it.url) for it in script.sent] == [
        f"{ONE}/v1/requests/r",
        f"{TWO}/v1/requests/r",
        f"{TWO}/v1/requests/a%2Fb%3Fc",
    ]


def test_a_stream_broken_at_any_byte_gives_each_piece_once(script: Script) -> None:
    texts = ["plain", "line\u2028separator\x85", "日本", "data: [DONE]\n\n"]
    events = [event(position, text) for position, text in enumerate(texts, 1)]

    def rest(request: httpx.Request) -> httpx.Response:
        return sse(b"".join(events[int(request.headers.get("last-event-id", 0)) :]) + b"data: [DONE]\n\n")

    whole = b": keep-alive\r\n\r\n" + b"".join(events)
    for cut in range(len(whole) + 1):
        first = [sse(whole[:cut], breaks=cut % 2 == 0), refusal(503)]
        call = script(lambda request, first=first: first.pop(0) if first else rest(request))
        assert [chunk.text for chunk in call("stream", "r")] == texts


def test_a_stream_that_makes_progress_outlasts_any_number_of_breaks(script: Script) -> None:
    pieces = [sse(event(position, "x"), breaks=True) for position in range(50)]
    assert len(script([*pieces, sse(b"data: [DONE]\n\n")], retry_seconds=0.2)("stream", "r")) == 50


def test_a_timeline_batches_and_an_abort_can_name_a_tenant(script: Script) -> None:
    event = {"time": 1.5, "kind": "a later release's", "job": 0, "worker": "mill", "more": 1}
    call = script([{"events": [event]}, {"events": []}, {"data": [{"id": "b"}]}, ACCEPTED])
    assert call("timeline", "r") == [Event(1.5, "a later release's", 0, "mill")]
    assert call("timeline", "r", tenant="acme") == []
    assert call("batches", 5, tenant="*") == [{"id": "b"}]
    call("abort", "r", tenant="acme")
    assert [(request.url.path, dict(request.url.params)) for request in script.sent] == [
        ("/v1/requests/r/timeline", {}),
        ("/v1/requests/r/timeline", {"tenant": "acme"}),
        ("/v1/batches", {"limit": "5", "tenant": "*"}),
        ("/v1/requests/r/abort", {"tenant": "acme"}),
    ]


def test_an_error_in_a_stream_is_raised(script: Script) -> None:
    with pytest.raises(ApiError, match="gone"):
        script([sse(b'data: {"error": {"message": "gone"}}\n\n')])("stream", "r")


@pytest.mark.parametrize("method", ["get", "stream"])
def test_another_kind_of_server_is_named_as_such(script: Script, method: str) -> None:
    with pytest.raises(ApiError, match="check the URL"):
        script([httpx.Response(200, html="<p>Welcome</p>")])(method, "r")


def test_a_wait_ends_at_its_timeout_also_in_an_outage(script: Script) -> None:
    def hold(request: httpx.Request) -> dict:
        script.now += float(request.url.params["wait"])
        return ACCEPTED

    with pytest.raises(StillRunning, match="still queued after 50 s"):
        script(hold)("wait", "r", 50)
    assert (script.now, len(script.sent)) == (50, 3)
    with pytest.raises(Unreachable):
        script(lambda _: httpx.ConnectError("refused"))("wait", "r", 5)
    assert script.now == pytest.approx(55)
