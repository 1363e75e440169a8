import socket

import pytest

from headrace.service import CannotStart
from headrace.settings.gateway import GatewaySettings
from headrace_gateway.main import listen
from rig.scripted import ScriptedEngine

ANN, BOB, ROOT = ({"Authorization": f"Bearer {letter * 16}"} for letter in "abr")
KEYS = {"api_keys": f"ann:{'a' * 16},bob:{'b' * 16}", "operator_keys": "r" * 16}


async def test_every_route_but_the_probes_needs_a_key(deployment):
    client = await deployment.gateway(**KEYS)
    paths, open_to_all = (await client.get("/openapi.json")).json()["paths"], set()
    assert len(paths) > 10
    for path, methods in paths.items():
        for method in methods:
            for headers in ({}, {"Authorization": "Bearer " + "x" * 16}):
                if (await client.request(method, path, headers=headers)).status_code != 401:
                    open_to_all.add(path)
    assert open_to_all == {"/health", "/ready"}
    assert [(await client.get("/v1/status", headers=key)).status_code for key in (ANN, ROOT)] == [403, 200]


async def test_tenants_are_kept_apart(deployment):
    engine = ScriptedEngine()
    client = await deployment.whole(engine, **KEYS)
    body = {"model": "scripted", "prompt": "a", "request_id": "same"}
    assert (await client.post("/completions", json=body, headers=ANN)).status_code == 200
    for method, path in [("GET", "same"), ("GET", "same/events"), ("POST", "same/abort"), ("GET", "ann:same")]:
        assert (await client.request(method, f"/v1/requests/{path}", headers=BOB)).status_code == 404
    assert (await client.get("/v1/requests", headers=BOB)).json()["data"] == []
    assert (await client.post("/completions", json=body | {"n": 2}, headers=BOB)).status_code == 200
    assert [generation.salt for generation in engine.generations] == ["ann", "bob"]


async def test_an_operator_lists_traces_and_aborts_for_any_tenant_but_reads_no_answer(deployment, graph):
    client = await deployment.gateway(**KEYS)
    for number, key in enumerate([ANN, BOB, BOB, ROOT, ANN]):
        await client.post("/v1/requests", json={"prompt": graph, "request_id": f"r{number}"}, headers=key)

    async def listed(**query):
        page = (await client.get("/v1/requests", params={"limit": 2} | query, headers=ROOT)).json()
        rows = [(row.get("tenant"), row["id"]) for row in page["data"]]
        return rows + (await listed(**query | {"after": page["next"]}) if page["has_more"] else [])

    assert await listed(tenant="*") == [("ann", "r4"), ("default", "r3"), ("bob", "r2"), ("bob", "r1"), ("ann", "r0")]
    assert await listed(tenant="bob") == [("bob", "r2"), ("bob", "r1")]
    assert await listed() == [(None, "r3")]

    async def status(method, path, key, tenant="ann"):
        return (await client.request(method, f"/v1/{path}", params={"tenant": tenant}, headers=key)).status_code

    for call in [
        ("GET", "requests"),
        ("GET", "batches"),
        ("GET", "requests/r0/timeline"),
        ("POST", "requests/r0/abort"),
    ]:
        assert [await status(*call, key) for key in (BOB, ROOT, ANN)] == [403, 200, 200]
        assert await status(*call, ROOT, "ann:r0") == 400
    assert await status("GET", "requests", BOB, "*") == 403
    assert await status("POST", "requests/r4/abort", ROOT, "*") == 400
    assert [await status("GET", path, ROOT) for path in ("requests/r0", "requests/r0/events")] == [404, 404]

    rights = [(await client.get("/v1/caller", headers=key)).json() for key in (BOB, ROOT)]
    assert [(it["operator"], it["tenants"]) for it in rights] == [(False, ["bob"]), (True, ["ann", "bob", "default"])]


async def test_an_operator_sees_every_batch_but_not_its_webhook_or_files(deployment, tmp_path):
    client = await deployment.gateway(**KEYS, data_dir=tmp_path, webhook_hosts="127.0.0.1:1")  # no aggregator sends it
    for key in (ANN, BOB):
        upload = await client.post("/v1/files", files={"file": b"{}"}, data={"purpose": "batch"}, headers=key)
        hook = {"webhook_url": "http://127.0.0.1:1/token", "webhook_secret": "s" * 16}
        order = {"input_file_id": upload.json()["id"], "endpoint": "/v1/completions"} | hook
        assert (await client.post("/v1/batches", json=order, headers=key)).json()["webhook"]
    batches = (await client.get("/v1/batches?tenant=*", headers=ROOT)).json()["data"]
    assert [(it["tenant"], it["webhook"]) for it in batches] == [("bob", None), ("ann", None)]
    file, batch = f"/v1/files/{batches[0]['input_file_id']}/content", f"/v1/batches/{batches[0]['id']}"
    assert (await client.get(f"{batch}?tenant=bob", headers=ROOT)).json() == batches[0]
    assert (await client.get(f"{batch}?tenant=bob", headers=ANN)).status_code == 403
    for path in (f"{file}?tenant=bob", batch):
        assert (await client.get(path, headers=ROOT)).status_code == 404


async def test_the_dashboards_files_are_public_and_under_a_strict_policy(deployment):
    client = await deployment.gateway(**KEYS)
    page = await client.get("/")
    assert page.headers["content-type"] == "text/html; charset=utf-8"
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert (await client.get("/", headers={"If-None-Match": page.headers["etag"]})).status_code == 304
    for name in ("nothing.js", "..%2Faccess.py", "%00"):
        assert (await client.get(f"/dashboard/{name}")).status_code == 404


async def test_web_pages_get_in_only_from_the_listed_origins(deployment):
    closed, opened = await deployment.gateway(), await deployment.gateway(cors_origins="https://app.example")

    async def seen(client, **headers):
        reply = await client.get("/v1/models", headers=headers)
        return reply.status_code, reply.headers.get("access-control-allow-origin")

    assert await seen(closed, Origin="https://app.example") == (403, None)
    assert await seen(closed, Origin=str(closed.base_url).rstrip("/")) == (200, None)
    assert await seen(closed, Host="rebound.example:8000") == (403, None)
    assert await seen(opened, Origin="https://app.example") == (200, "https://app.example")
    assert await seen(opened, Origin="https://other.example") == (403, None)


async def test_an_unexpected_failure_logs_no_prompt(deployment, monkeypatch, caplog):
    def broken(prompt, task):
        raise RuntimeError(prompt)

    monkeypatch.setattr("headrace.requests.prompts.route", broken)
    error = await (await deployment.gateway()).ask(expect=500, prompt="my secret")
    assert "RuntimeError" in caplog.text
    assert "my secret" not in caplog.text + str(error)


def test_it_does_not_listen_beyond_loopback_without_keys(monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda address, **_: address)
    with pytest.raises(CannotStart, match="--api-keys"):
        listen(GatewaySettings(host="0.0.0.0"))
    for consent in ({"api_keys": "k" * 16}, {"allow_anonymous": True}):
        assert listen(GatewaySettings(host="0.0.0.0", **consent)) == ("0.0.0.0", 8000)


def test_a_busy_port_cannot_start():
    with listen(GatewaySettings(port=0)) as taken, pytest.raises(CannotStart, match="already in use"):
        listen(GatewaySettings(port=taken.getsockname()[1]))
