"""A request's life: names, waiting, aborts, hang-ups, and what goes wrong around it."""

import asyncio
import json
from collections import Counter, defaultdict

import pytest

from headrace.broker import Broker, Unavailable
from headrace.broker.records import State, Wrote
from headrace_gateway import relay
from headrace_worker import intake, journal
from rig.queueing import entry, submit
from rig.scripted import ScriptedEngine
from rig.stack import until

BODY = {"model": "scripted", "prompt": "a", "max_tokens": 40, "seed": 1}


async def outcome(client, id):
    return (await client.get(f"/v1/requests/{id}", params={"wait": 30})).json()


async def listed(client, **query):
    return (await client.get("/v1/requests", params=query)).json()["data"]


async def text_of(lines):
    """Reads one event's text."""
    async for line in lines:
        if line.startswith("data: "):
            return json.loads(line[6:])["choices"][0]["text"]


async def test_a_name_attaches_and_another_body_conflicts(deployment):
    engine = ScriptedEngine()
    client = await deployment.whole(engine)
    body = {"model": "scripted", "prompt": "a"}
    replies = await asyncio.gather(*(client.ask(**body, request_id="job-1") for _ in range(4)))
    by_header = await client.post(
        "/completions", json=dict(reversed(body.items())), headers={"Idempotency-Key": "job-1"}
    )
    streamed = await client.events(**body, request_id="job-1")
    assert len(engine.generations) == 1
    assert [*replies, by_header.json()] == [replies[0]] * 5
    assert await outcome(client, "job-1") == {"id": "job-1", "status": "completed", "result": replies[0]}
    assert "".join(data["choices"][0]["text"] for _, data in streamed) == replies[0]["choices"][0]["text"]

    conflict = await client.post("/completions", json=body | {"request_id": "job-1", "n": 2})
    assert (conflict.status_code, conflict.headers["x-should-retry"]) == (409, "false")


async def test_an_abort_keeps_the_text_so_far(deployment):
    engine = ScriptedEngine(lambda *_: "abcdef", manual=True)
    client = await deployment.whole(engine)
    async with client.stream("POST", "/v1/completions", json=BODY | {"stream": True}) as reply:
        id, lines = reply.headers["x-request-id"], reply.aiter_lines()
        await until(lambda: engine.runs, "the job")
        engine.step()
        assert await text_of(lines) == "a"
        assert (await client.get(f"/v1/requests/{id}?wait=0.01")).json() == {
            "id": id,
            "status": "running",
            "result": None,
        }
        assert await client.ask("/abort", request_id=id) == {"id": id, "status": "aborted"}
        assert '"finish_reason":"abort"' in "".join([line async for line in lines])
    assert (await client.ask(f"/v1/requests/{id}/abort"))["status"] == "aborted"
    [choice] = (await outcome(client, id))["result"]["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("a", "abort")
    await client.ask("/abort", 404, request_id="never:was")


async def test_a_deadline_ends_the_wait(deployment):
    client = await deployment.whole(ScriptedEngine(manual=True))
    answer = await client.ask(**BODY, deadline_seconds=0.01)
    assert answer["choices"][0]["finish_reason"] == "abort"
    assert (await outcome(client, answer["id"]))["status"] == "expired"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_hang_up_aborts_only_an_unnamed_request(deployment, stream):
    engine = ScriptedEngine(manual=True)
    client = await deployment.whole(engine)
    calls = [asyncio.create_task(client.ask(**BODY, stream=stream, request_id=name)) for name in (None, "kept")]
    await until(lambda: len(engine.runs) == 2, "both jobs")
    for call in calls:
        call.cancel()
    await until(lambda: listed(client, status="aborted"), "the abort")
    await until(lambda: len(engine.runs) == 1 and not client.gateway.relay.clients, "the work to be freed")
    assert [it["id"] for it in await listed(client, status="running")] == ["kept"]


async def test_an_unnamed_request_whose_reply_was_lost_is_aborted(deployment, graph, monkeypatch):
    deployment.aggregator()
    client = await deployment.gateway()
    submit = client.gateway.broker.submit

    async def stored_but_unanswered(*arguments):
        await submit(*arguments)
        raise Unavailable("Redis at secret-host is out of reach")

    monkeypatch.setattr(client.gateway.broker, "submit", stored_but_unanswered)
    await client.ask(expect=503, prompt=graph, request_id="kept")
    assert "secret" not in (await client.ask(expect=503, prompt=graph))["error"]["message"]
    await until(lambda: listed(client, status="aborted"), "the abort")
    assert [it["id"] for it in await listed(client, status="queued")] == ["kept"]


async def test_a_stopping_gateway_says_so_and_aborts_what_was_tethered(deployment):
    engine = ScriptedEngine(manual=True)
    client, other = await deployment.whole(engine), await deployment.gateway()
    whole = asyncio.create_task(client.ask(expect=503, **BODY, request_id="kept"))
    streamed = asyncio.create_task(client.post("/completions", json=BODY | {"stream": True}))
    await until(lambda: len(engine.runs) == 2, "both jobs")
    client.serving.cancel()
    assert (await whole)["error"]["code"] == "gateway_stopping"
    assert json.loads((await streamed).text.removeprefix("data: "))["error"]["code"] == "gateway_stopping"
    await until(lambda: listed(other, status="aborted"), "the abort")
    assert [it["id"] for it in await listed(other, status="running")] == ["kept"]


async def test_a_queued_stream_is_kept_alive(deployment, graph):
    client = await deployment.gateway(keep_alive_seconds=0.01)
    async with client.stream("POST", "/completions", json={"prompt": graph, "stream": True}) as reply:
        lines = reply.aiter_lines()
        assert [await anext(lines) for _ in range(4)] == [": keep-alive", ""] * 2


@pytest.mark.parametrize("loss", ["some", "all", "overflow"])
async def test_a_stream_is_whole_whatever_notices_it_misses(deployment, monkeypatch, loss):
    client = await deployment.whole(ScriptedEngine(pause=0.002), keep_alive_seconds=0.03 if loss == "all" else 60)
    expected = (await client.ask(**BODY))["choices"][0]["text"]
    hear = relay.Follower.hear

    def deaf(follower, notice, message):
        if loss == "some" and getattr(getattr(notice, "record", None), "position", 1) % 5:
            hear(follower, notice, message)

    if loss == "overflow":
        monkeypatch.setattr(relay, "BACKLOG", 0)
    else:
        monkeypatch.setattr(relay.Follower, "hear", deaf)
    assert "".join(data["choices"][0]["text"] for _, data in await client.events(**BODY)) == expected


async def test_a_reader_that_stops_reading_holds_only_a_bounded_backlog(deployment):
    uid, kept = await submit(deployment.broker, "a"), []
    with relay.Relay(deployment.broker, "gateway", quiet_seconds=600).follow(uid, "reading") as follower:
        for position in range(3 * relay.BACKLOG):
            follower.hear(Wrote(uid, 0, entry("x", position)), position)
            kept.append(len(follower._news))
        assert (max(kept), kept[-1]) == (relay.BACKLOG, 0)
        assert [type(news) for news in await follower.news()] == [State]


async def test_a_running_stream_resumes_on_another_gateway(deployment):
    engine = ScriptedEngine(lambda *_: "abcdef", manual=True)
    client, other = await deployment.whole(engine), await deployment.gateway()
    body = BODY | {"request_id": "a", "stream": True}
    async with client.stream("POST", "/completions", json=body) as reply:
        await until(lambda: engine.runs, "the job")
        engine.step()
        last = (await anext(reply.aiter_lines())).removeprefix("id: ")
    engine.step()
    async with other.stream("GET", "/v1/requests/a/events", headers={"Last-Event-ID": last}) as reply:
        lines = reply.aiter_lines()
        assert await text_of(lines) == "b"
        engine.step()
        assert await text_of(lines) == "c"
    while engine.runs:
        engine.step()
    assert "".join(data["choices"][0]["text"] for _, data in await other.events(last=last, **body)) == "bcdef"
    for wrong in ("x", "2", "0_1.0.0"):
        assert (await other.get("/v1/requests/a/events", headers={"Last-Event-ID": wrong})).status_code == 400


async def test_an_answer_too_large_for_a_notice_arrives(deployment):
    client = await deployment.whole(ScriptedEngine(context=30_000))
    body = BODY | {"prompt": "x" * 25_000, "echo": True, "logprobs": 0, "max_tokens": 1}
    assert len((await client.ask(**body))["choices"][0]["logprobs"]["tokens"]) == 25_001
    assert (await client.events(**body))[-1][1]["choices"][0]["finish_reason"] == "length"


async def test_a_timeline_says_what_happened_and_nothing_that_was_written(deployment, graph):
    client = await deployment.gateway()
    await client.ask("/v1/requests", 202, prompt=graph, request_id="traced")
    for path in ("traced", "traced/timeline"):
        assert "no worker" in (await client.get(f"/v1/requests/{path}")).json()["warning"]

    deployment.aggregator()
    await deployment.worker(ScriptedEngine())
    assert "warning" not in (await client.get("/v1/requests/traced?wait=60")).json()
    reply = await client.get("/v1/requests/traced/timeline")
    timeline = reply.json()
    assert (timeline["status"], timeline["tasks"], timeline["warning"]) == ("completed", {"graph": 1}, None)
    steps = [(it["kind"], it["job"]) for it in timeline["events"]]
    assert steps == [("queued", None), ("started", 0), ("finished", 0), ("completed", None)]
    assert "path" not in reply.text
    assert (await client.get("/v1/requests/nobody/timeline")).status_code == 404


async def test_requests_come_in_pages_and_queues_in_the_status(deployment, graph):
    client = await deployment.gateway()
    for name in "abcde":
        await client.ask("/v1/requests", 202, prompt=graph, request_id=name, priority="low")
    pages, query = [], {"limit": 2, "after": ""}
    while query["after"] is not None:
        page = (await client.get("/v1/requests", params=query)).json()
        pages.append("".join(it["id"] for it in page["data"]))
        query["after"] = page["next"]
    assert pages == ["ed", "cb", "a"]
    [queue] = (await client.get("/v1/status")).json()["queues"]
    assert (queue["task"], queue["priority"], queue["waiting"]) == ("graph", "low", 5)


async def test_waiting_clients_share_connections_and_outlast_an_outage(on_real_redis, graph):
    deployment, redis = on_real_redis
    client, crowd = await deployment.gateway(), 300
    body = json.dumps({"prompt": graph})
    request = f"POST /completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    connections = [await asyncio.open_connection("127.0.0.1", client.base_url.port) for _ in range(crowd)]
    for _, writer in connections:
        writer.write(request)

    async def all_queued():
        return len(await listed(client, limit=1000)) == crowd

    await until(all_queued, "the crowd")
    with redis.client() as admin:
        assert len(admin.client_list()) < 20

    redis.kill()
    refused = await client.post("/completions", json={"prompt": graph})
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert [(await client.get(path)).status_code for path in ("/health", "/ready")] == [200, 503]
    redis.restart()
    deployment.aggregator()
    deployment.loading_worker(None, tasks="graph")
    for reader, writer in connections:
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
        writer.close()


async def test_a_reader_of_many_choices_gets_an_event_a_token_and_never_reads_the_journals_again(
    deployment, monkeypatch
):
    client, resyncs = await deployment.whole(ScriptedEngine(lambda *_: "abc", shuffle=1)), []
    monkeypatch.setattr(relay.Follower, "resync", lambda follower: resyncs.append(follower))
    events = await client.events(**BODY | {"prompt": ["a"] * 8, "n": 128, "max_tokens": 3})
    texts = Counter(data["choices"][0]["text"] for _, data in events)
    assert (texts, resyncs) == (dict.fromkeys(["a", "b", "c", ""], 1024), [])


@pytest.mark.parametrize("room", [True, False], ids=["short ids", "no room for trails"])
async def test_a_stream_of_many_choices_resumes_from_any_id_on_another_gateway(deployment, monkeypatch, room):
    async def refuse(*_):
        return False

    if not room:
        monkeypatch.setattr(Broker, "keep_trail", refuse)
    client, other = await deployment.whole(ScriptedEngine(shuffle=1)), await deployment.gateway()
    body = BODY | {"request_id": "wide", "n": 64, "max_tokens": 30}
    events = await client.events(**body)

    def texts(events):
        found = defaultdict(str)
        for _, data in events:
            [choice] = data["choices"]
            found[choice["index"]] += choice["text"] + "$" * bool(choice["finish_reason"])
        return found

    assert (max(len(id) for id, _ in events) <= 96) == room
    for at in range(0, len(events), 97):
        assert texts(events[: at + 1] + await other.events(last=events[at][0], **body)) == texts(events)
    short = next((id for id, _ in events if "-" in id), "t0123456789ab-9")
    for wrong in (f"{short}000", "t0123456789ab-9"):
        assert (await other.get("/v1/requests/wide/events", headers={"Last-Event-ID": wrong})).status_code == 400


@pytest.mark.parametrize("notice", [True, False], ids=["told at once", "told by its next write"])
async def test_tokens_that_nobody_reads_are_stored_seldom_until_a_reader_comes(deployment, monkeypatch, notice):
    monkeypatch.setattr(journal, "UNREAD_SECONDS", 3600 if notice else 1)
    if not notice:
        monkeypatch.setattr(intake, "Streamed", type(None))
    engine = ScriptedEngine(lambda *_: "abcdefgh", manual=True)
    client = await deployment.whole(engine)
    await client.post("/v1/requests", json=BODY | {"request_id": "a"})
    uid = (await deployment.broker.find("default", "a")).request.uid

    async def entries():
        return [entry.text for entry in (await deployment.broker.collect([uid]))[uid].journals.get(0, ())]

    await until(lambda: engine.runs, "the job")
    engine.step()
    await until(entries, "the first token")
    for _ in range(4):
        engine.step()
    async with client.stream("GET", "/v1/requests/a/events") as reply:
        lines = reply.aiter_lines()
        assert [await text_of(lines) for _ in range(5)] == list("abcde")
        monkeypatch.setattr(journal, "UNREAD_SECONDS", 3600)
        for letter in "fg":
            engine.step()
            assert await text_of(lines) == letter
    assert await entries() == ["a", "bcde", "f", "g"]
