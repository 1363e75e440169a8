"""What large bodies, long replies and slow clients may take of a gateway, and that no other tenant waits for them."""

import asyncio
import json
import socket
import threading
import tracemalloc
from collections import Counter
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from headrace.broker.records import Write
from headrace.event_loop import LARGE, Quota, computed, work_for
from headrace.messages import Choice, Result
from headrace.protocols.parsing import MAX_STRUCTURE, check_structure
from headrace.requests.errors import ApiError
from headrace_aggregator.batches.input import _row
from headrace_gateway import outbox, relay
from headrace_gateway.routes.models import MAX_DETOKENIZED
from rig.queueing import connect
from rig.scripted import ScriptedEngine
from rig.stack import until

KEYS = f"acme:{'a' * 16},zenith:{'z' * 16}"
ACME, ZENITH = ({"Authorization": f"Bearer {letter * 16}"} for letter in "az")
LONG = 13_000_000  # more than the system's buffers take


async def opened(url, head, body=b""):
    """A connection that has sent this as acme, and reads only when the test does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(str(url)).port)
    writer.write(f"{head}\r\nHost: localhost\r\nAuthorization: {ACME['Authorization']}\r\n\r\n".encode() + body)
    return reader, writer


async def answer_at_length(broker):
    """Answer the one queued job, as a worker would."""
    [queue] = await until(lambda: _queues(broker), "the job")
    [lease], _ = await broker.take("worker", [(queue.lane, 1)])
    choice = Choice(index=0, task="graph", text="x" * LONG, finish="stop")
    await broker.write("worker", [Write(lease, 0, [], Result([choice]))])


async def _queues(broker):
    return [queue for queue in (await broker.survey()).queues if queue.waiting]


def peak_megabytes(process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) >> 10


@pytest.mark.skipif(not psutil.LINUX, reason="reads the peak memory from /proc")
async def test_a_real_gateway_stays_small_under_vast_bodies_and_unread_replies(needs_redis, stack, graph):
    broker, engine = connect(stack.redis(appendonly="no").url), ScriptedEngine()
    await broker.publish_card(engine.card, engine.tokenizer.vocabulary)
    gateway, _ = stack.gateway(model="scripted", api_keys=KEYS).ready(), stack.aggregator()
    idle = peak_megabytes(gateway)
    async with httpx.AsyncClient(base_url=gateway.url, headers=ACME, timeout=120, trust_env=False) as client:
        digits = {"prompt": "0123456789" * 200_000}
        for reply in await asyncio.gather(*(client.post("/tokenize", json=digits) for _ in range(3))):
            assert reply.json()["tokens"] == list(digits["prompt"].encode()) and reply.json()["count"] == 2_000_000
        hidden = {"model": "scripted", "prompt": "é" * 600_000 + "1" * 4_000_000}  # its beginning has no tokens
        assert "has more than" in (await client.post("/v1/completions", json=hidden)).text
        lists = b'{"prompt": [%b[]]}' % (b"[]," * 2_700_000)
        for reply in await asyncio.gather(*(client.post("/v1/completions", content=lists) for _ in range(3))):
            assert reply.status_code == 413

        await client.post("/v1/requests", json={"prompt": graph, "request_id": "long"})
        await answer_at_length(broker)
        assert "x" * LONG in (await client.get("/v1/requests/long?wait=60")).text
        again = json.dumps({"prompt": graph, "request_id": "long"}).encode()
        asks = [
            ("GET /v1/requests/long HTTP/1.0",),
            ("GET /v1/requests/long/events HTTP/1.0",),
            (f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(again)}", again),
        ]
        readers = [await opened(gateway.url, *ask) for _ in range(12) for ask in asks]
        for reader, _ in readers:
            await reader.readuntil(b"xxxx")
        assert peak_megabytes(gateway) - idle < 400  # one copy for each of these clients would be 468
        for reader, writer in readers:
            assert (await reader.read()).count(b"x") >= LONG - 4
            writer.close()
    await broker.close()


@pytest.mark.parametrize("disk", ["roomy", "full"])
async def test_unread_replies_have_a_limit_for_each_tenant_and_are_given_back(on_real_redis, graph, monkeypatch, disk):
    monkeypatch.setattr(outbox, "_DISK_RESERVE", 0 if disk == "roomy" else 1 << 60)
    deployment, _ = on_real_redis
    deployment.aggregator()
    client = await deployment.gateway(api_keys=KEYS, max_unread_bytes=LONG + 1000, keep_alive_seconds=0.01)
    for tenant in (ACME, ZENITH):
        await client.post("/v1/requests", json={"prompt": graph, "request_id": "long"}, headers=tenant)
        await answer_at_length(deployment.broker)
        assert len((await client.get("/v1/requests/long?wait=60", headers=tenant)).content) > LONG

    reader, writer = await opened(client.base_url, "GET /v1/requests/long/events HTTP/1.0")
    await reader.readuntil(b"xxxx")
    refused = await client.get("/v1/requests/long", headers=ACME)
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "unread_replies")
    assert (await client.get("/v1/requests/long", headers=ZENITH)).status_code == 200
    writer.close()
    await until(lambda: not client.gateway.unread.held["acme"], "the reply to be given back")
    events = await client.get("/v1/requests/long/events", headers=ACME)
    assert "x" * LONG in events.text  # with no keep-alive in its midst
    assert not +client.gateway.relay.turns.held


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux drops such a client")
async def test_a_client_that_stops_reading_or_sending_is_dropped(on_real_redis, graph):
    deployment, _ = on_real_redis
    client = await deployment.whole(stall_seconds=1)
    body = json.dumps({"prompt": "z" * 2_000_000}).encode()
    _, writer = await opened(client.base_url, f"POST /tokenize HTTP/1.1\r\nContent-Length: {len(body)}", body)
    await until(lambda: client.gateway.unread.held["default"], "the reply")
    await until(lambda: not client.gateway.unread.held["default"], "the reader to be dropped")
    writer.close()

    reader, writer = await opened(client.base_url, f"POST /tokenize HTTP/1.1\r\nContent-Length: {len(body)}", b"{")
    assert b"body_stalled" in await reader.read() and not +client.gateway.bodies.held
    writer.close()


@pytest.mark.parametrize("framing", [f"Content-Length: {2 * LARGE}", "Transfer-Encoding: chunked"])
async def test_a_tenants_large_bodies_wait_for_one_another_and_for_nothing_else(deployment, framing):
    client, large = await deployment.whole(api_keys=KEYS, max_body_bytes=2 * LARGE), {"prompt": "a" * LARGE}
    part = b"%x\r\n%b\r\n" % (LARGE + 1, b" " * (LARGE + 1))
    stalled = [await opened(client.base_url, f"POST /v1/completions HTTP/1.1\r\n{framing}", part) for _ in range(4)]
    await until(lambda: client.gateway.bodies.held["acme"] == 8 * LARGE, "the bodies")
    fifth = asyncio.create_task(client.post("/tokenize", json=large, headers=ACME))
    assert (await client.post("/tokenize", json=large, headers=ZENITH)).status_code == 200
    assert (await client.post("/tokenize", json={"prompt": "a"}, headers=ACME)).status_code == 200
    assert not fifth.done()
    for _, writer in stalled:
        writer.close()
    assert (await fifth).status_code == 200


async def test_a_waiting_client_keeps_nothing_of_its_body(deployment, graph):
    client = await deployment.gateway()
    body = json.dumps({"prompt": graph, "stream": True, "logit_bias": {"1" * 4_000_000: 1}}).encode()
    tracemalloc.start()
    reader, writer = await opened(client.base_url, f"POST /completions HTTP/1.1\r\nContent-Length: {len(body)}", body)
    assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < len(body) < peak and not +client.gateway.bodies.held
    writer.close()


@pytest.mark.parametrize("size", [0, LARGE + 1], ids=["small inputs", "large inputs"])
async def test_a_tenant_that_fills_its_threads_holds_up_no_other(size):
    go_on = threading.Event()

    async def compute(tenant, size, work):
        work_for(tenant, size)
        return await computed(work, long=True)

    blocked = [asyncio.create_task(compute("acme", size, go_on.wait)) for _ in range(300)]
    try:
        for other in [("zenith", 0), ("zenith", LARGE + 1), ("acme", 0 if size else LARGE + 1)]:
            assert await asyncio.wait_for(compute(*other, lambda: "done"), 30) == "done"
    finally:
        go_on.set()
    await asyncio.gather(*blocked)


async def test_a_quota_is_granted_in_order_and_survives_cancellations():
    quota = Quota(10)
    await quota.acquire("acme", 6)
    large, small, last = (asyncio.create_task(quota.acquire("acme", amount)) for amount in (6, 1, 20))
    await asyncio.sleep(0)
    assert quota.held["acme"] == 6
    large.cancel()
    await small
    quota.release("acme", 7)
    assert quota.held["acme"] == 20
    last.cancel()  # after it was granted
    await asyncio.wait([last])
    assert quota.held == Counter()


def test_only_brackets_and_colons_outside_strings_count_as_structure():
    quoted = json.dumps(['\\"[{:' * MAX_STRUCTURE + "\\"] * 2).encode()
    check_structure([quoted, b"[" * (MAX_STRUCTURE - 1)])
    with pytest.raises(ApiError, match=str(MAX_STRUCTURE)):
        check_structure([quoted, b"[" * MAX_STRUCTURE])


async def test_wide_json_is_refused_wherever_it_is(deployment):
    client, wide = await deployment.whole(), [[]] * MAX_STRUCTURE
    call = {"function": {"name": "f", "arguments": json.dumps({"a": wide[:100_000]})}}
    for fields in (
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": {"enum": wide}}}]},
        {"unknown": dict.fromkeys(range(MAX_STRUCTURE))},
        {"messages": [{"role": "assistant", "tool_calls": [call] * 3}]},
    ):
        assert "arrays, objects and keys" in (await client.chat(413, **fields))["error"]["message"]
    await client.ask("/abort", 413, request_id=wide)
    await client.ask("/detokenize", 413, tokens=[97] * (MAX_DETOKENIZED + 1))
    assert await client.ask("/detokenize", tokens=[97] * MAX_DETOKENIZED) == {"prompt": "a" * MAX_DETOKENIZED}


def test_a_batchs_wide_row_is_refused_before_it_is_decoded():
    row = _row(None, 1, json.dumps({"custom_id": "wide", "url": [[]] * MAX_STRUCTURE}).encode(), 0)
    assert (row.custom_id, row.content.code) == ("wide", "body_too_large")


async def test_quiet_requests_are_checked_at_a_bounded_rate(deployment):
    quiet = relay.Relay(deployment.broker, "gateway", quiet_seconds=10)
    assert quiet.pause() < 15
    quiet.followers = {str(uid): set() for uid in range(10_000)}
    assert 10_000 / quiet.pause() < 150
