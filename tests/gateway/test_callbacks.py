"""What a producer sends with a request and gets back: its name, its metadata and its callback."""

import asyncio
import json

import pytest

from headrace import AsyncClient
from rig.receiver import SECRET, Receiver
from rig.scripted import ScriptedEngine
from rig.stack import until

PLAIN = {"model": "scripted", "prompt": "a"}
CHAT = {"model": "scripted", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}
METADATA = {"order": 7, "tags": ["é", None], "by": {"name": '"\n<b>'}}


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server


async def test_every_route_calls_back_with_the_metadata(deployment, receiver):
    deployment.aggregator(webhook_hosts=receiver.host)
    await deployment.worker(ScriptedEngine())
    client = await deployment.gateway(webhook_hosts=receiver.host)
    bodies = {"/v1/requests": PLAIN, "/v1/completions": PLAIN, "/v1/chat/completions": CHAT, "/v1/messages": CHAT}
    bodies["/v1/responses"] = {"model": "scripted", "input": "Hi", "background": True}
    expected = {}
    for path, body in bodies.items():
        reply = await client.post(path, json=body | receiver.hook | {"metadata": {"path": path}})
        expected[reply.json()["id"]] = {"id": reply.json()["id"], "status": "completed", "metadata": {"path": path}}
    await until(lambda: len(receiver.received) == len(bodies), "the callbacks")
    assert {it["data"]["id"]: it["data"] for it in receiver.events()} == expected

    async def delivered():
        found = [(await client.get(f"/v1/requests/{id}")).json() for id in expected]
        return all(it["webhook"]["status"] == "delivered" for it in found) and found

    for found in await until(delivered, "the deliveries to be recorded"):
        assert found["webhook"] == {"url": receiver.url, "status": "delivered", "attempts": 1, "error": None}
        assert found["metadata"] == expected[found["id"]]["metadata"]
        assert SECRET not in json.dumps(found)


async def test_metadata_is_any_object_and_part_of_the_body_that_a_name_stands_for(deployment, receiver):
    await deployment.worker(ScriptedEngine())
    client = await deployment.gateway(webhook_hosts=receiver.host)
    body = PLAIN | receiver.hook | {"request_id": "one", "metadata": METADATA}
    for _ in range(2):
        assert (await client.ask("/v1/requests", 202, **body))["metadata"] == METADATA
    await client.ask("/v1/requests", 409, **body | {"metadata": {}})
    assert (await client.get("/v1/requests/one")).json()["webhook"]["status"] == "pending"
    async with AsyncClient(str(client.base_url)) as python:
        assert (await python.get("one")).metadata == METADATA
        assert (await python.get(await python.submit("a", model="scripted"))).metadata == {}


async def test_a_bad_webhook_or_metadata_is_refused_and_nothing_is_queued(deployment, receiver, graph):
    client = await deployment.gateway(webhook_hosts=receiver.host)
    with Receiver() as unlisted:
        for fields, param, words in [
            (unlisted.hook, "webhook_url", f"has not allowed {unlisted.host}"),
            ({"webhook_url": "", "webhook_secret": SECRET}, "webhook_url", "http or https URL"),
            ({"webhook_url": receiver.url + "x" * 2048}, "webhook_url", "2048"),
            ({"webhook_url": receiver.url}, "webhook_secret", "needs a webhook_secret"),
            ({"webhook_secret": SECRET}, "webhook_url", "needs a webhook_url"),
            ({"metadata": ["a"]}, "metadata", "expected object"),
            ({"metadata": {"a": "é" * 32_765}}, "metadata", "65,538 bytes as JSON, and the limit is 65,536"),
        ]:
            error = (await client.ask("/v1/requests", 400, prompt=graph, **fields))["error"]
            assert (error["param"], words in error["message"]) == (param, True), error
    form = await client.post("/v1/requests", files={"file": b"a"}, data={"metadata": "{"})
    assert (form.status_code, form.json()["error"]["param"]) == (400, "metadata")
    assert (await client.get("/v1/requests")).json()["data"] == []


async def test_names_with_colons_stay_apart_on_every_route(deployment):
    client = await deployment.whole(api_keys=f"a:{'a' * 16},a.b:{'b' * 16}")
    names = ["b:c", "b", "c", "b:c:0", ":b:c", "b:c:", "a:b:c", ":"]
    owners = [(letter * 16, name) for letter in "ab" for name in names]

    async def use(key, name):
        async with AsyncClient(str(client.base_url), api_key=key) as python:
            answer = await python.ask(**PLAIN, max_tokens=5, request_id=name, metadata={"of": [key, name]})
            assert (answer.id, answer.status, answer.metadata) == (name, "completed", {"of": [key, name]})
            assert "".join([it.text async for it in python.stream(name)]) == answer.text
            assert (await python.timeline(name))[-1].kind == await python.abort(name) == "completed"

    await asyncio.gather(*(use(*owner) for owner in owners))
    first, second = ({"Authorization": f"Bearer {letter * 16}"} for letter in "ab")
    assert (await client.delete("/v1/requests/b:c", headers=first)).status_code == 200
    for key, left in ((first, names[1:]), (second, names)):
        listed = (await client.get("/v1/requests", headers=key)).json()["data"]
        assert sorted(it["id"] for it in listed) == sorted(left)

    client.headers.update(first)
    made = await client.post(
        "/v1/responses", json={"input": "Hi", "max_output_tokens": 5}, headers={"Idempotency-Key": "turn:1"}
    )
    item = {"type": "item_reference", "id": made.json()["output"][0]["id"]}
    await client.ask(
        "/v1/responses",
        previous_response_id="turn:1",
        max_output_tokens=5,
        input=[item, {"role": "user", "content": "So?"}],
    )


async def test_no_tenant_has_a_colon_so_none_can_reach_the_names_of_another(deployment):
    client = await deployment.gateway(api_keys=f"a:{'a' * 16}", operator_keys="r" * 16)
    reply = await client.get("/v1/requests/c/timeline?tenant=a:b", headers={"Authorization": f"Bearer {'r' * 16}"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tenant")
    with pytest.raises(ValueError, match="must be KEY or TENANT:KEY"):
        await deployment.gateway(api_keys=f"a:b:{'k' * 16}")
