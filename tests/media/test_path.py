"""The way of a file from a request to the engine, and out of the file store again."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from msgspec.structs import replace

from gateway.conftest import Deployment
from headrace import image, recording, user, video
from headrace.broker import batch_store
from headrace.messages import AudioConfig, Media, VisionConfig
from headrace.tokenizer import Tokenizer
from rig.pictures import film, plain
from rig.scripted import TOKENIZER, ScriptedEngine
from rig.sounds import sound_file, tone
from rig.stack import until

RED, BLUE = plain("red"), plain("blue")
KEYS = {"acme": "a" * 16, "zenith": "z" * 16}
TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '@' }}{% endfor %}"
    "{% endif %}{% endfor %}"
)


def seeing(**options):
    engine = ScriptedEngine(**options)
    engine.tokenizer = Tokenizer(replace(TOKENIZER.vocabulary, chat_template=TEMPLATE))
    vision = VisionConfig(placeholder="@", whole="(###)", token=ord("#"), tokens=3, side=0)
    engine.card = replace(engine.card, tokenizer=engine.tokenizer.digest, vision=vision)
    return engine


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_DATA_DIR", str(tmp_path))
    return lambda: sorted(tmp_path.glob("files/media/*/*"))


@pytest.fixture
async def services(stored, redis_url):
    made = Deployment(redis_url)
    yield made
    await made.close()


@pytest.fixture
def hosts():
    """Two servers. Each has /red, and /to/URL which redirects."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            target = "/loop" if self.path == "/loop" else self.path.partition("/to/")[2]
            self.send_response(302 if target else 200 if self.path in ("/red", "/long") else 404)
            self.send_header("Location", target)
            self.end_headers()
            self.wfile.write(RED * (50 if self.path == "/long" else 1))

        def log_message(self, *_):
            pass

    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for server in servers:
        server.asked, server.name = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


async def test_each_file_reaches_the_engine_with_its_place_in_the_prompt(services, stored):
    client = await services.whole(engine := seeing())
    messages = [user("A", image(RED), "B", image(BLUE)), {"role": "assistant", "content": "C"}, user(image(RED))]
    reply = await client.chat(messages=messages, max_tokens=1)
    [generation] = engine.generations
    assert TOKENIZER.decode(generation.prompt) == "A(###)B(###)C(###)"
    found = [(it.data, it.media.spans) for it in generation.attachments]
    assert found == [(RED, [(2, 3)]), (BLUE, [(8, 3)]), (RED, [(14, 3)])]
    assert len(stored()) == 2
    counted = await client.ask("/tokenize", messages=messages)
    assert reply["usage"]["prompt_tokens"] == counted["count"] == 18

    await client.chat(messages=[user(video(film(range(30))), "?")], max_tokens=1)
    assert TOKENIZER.decode(engine.generations[-1].prompt) == "(###)" * 3 + "?"


async def test_pictures_in_anthropics_blocks_and_tool_results_reach_the_engine(services):
    client = await services.whole(engine := seeing())
    red, blue = (
        {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(it).decode()},
        }
        for it in (RED, BLUE)
    )
    messages = [
        {"role": "user", "content": [red]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [blue]}]},
    ]
    reply = await client.ask("/v1/messages", messages=messages, max_tokens=1)
    assert [it.data for it in engine.generations[0].attachments] == [RED, BLUE]
    counted = await client.ask("/v1/messages/count_tokens", messages=messages)
    assert counted["input_tokens"] == reply["usage"]["input_tokens"]


async def test_a_model_that_hears_gets_stretches_of_sound_beside_its_pictures(services):
    engine = seeing()
    audio = AudioConfig(placeholder="@", opening="[", mark="~", closing="]", token=ord("~"), tokens=(1, 2))
    engine.card = replace(engine.card, audio=audio)
    client = await services.whole(engine, max_audio_seconds=4)
    said = recording(sound_file(tone(2.5, 8_000), 8_000))
    reply = await client.chat(messages=[user(said, image(RED), "?")], max_tokens=1)
    generation = engine.generations[-1]
    assert TOKENIZER.decode(generation.prompt) == "[~~][~](###)?"
    found = [(it.media.kind, len(it.data), it.media.spans) for it in generation.attachments]
    assert found == [("audio", 64_000, [(1, 2)]), ("audio", 32_000, [(5, 1)]), ("image", len(RED), [(8, 3)])]
    assert "transcribed" not in reply["choices"][0]
    error = (await client.chat(400, messages=[user(said, said)]))["error"]
    assert (error["param"], error["code"]) == ("messages[0].content[1]", "media_too_large")


async def test_urls_are_fetched_from_allowed_hosts_alone(services, hosts):
    allowed, other = hosts
    client = await services.whole(engine := seeing(), media_hosts=allowed.name, max_media_bytes=1000)
    await client.chat(messages=[user(image(f"http://{allowed.name}/to//red"))], max_tokens=1)
    assert engine.generations[0].attachments[0].data == RED
    for url, cause in [
        (f"http://{other.name}/red", f"has not allowed {other.name} (--media-hosts)"),
        (f"http://{allowed.name}/to/http://{other.name}/red", "redirects to a URL that is refused"),
        (f"http://{allowed.name}@{other.name}/red", "no user name"),
        (f"http://{allowed.name}/loop", "redirects more than 5 times"),
        (f"http://{allowed.name}/gone", "answered 404"),
        (f"http://{allowed.name}/long", "--max-media-bytes"),
    ]:
        assert cause in (await client.chat(400, messages=[user(image(url))]))["error"]["message"]
    assert other.asked == []


async def test_a_refusal_names_the_part_and_stores_nothing(services, stored, tmp_path):
    client = await services.whole(seeing(context=64), max_media_bytes=2000, max_media_parts=3)
    (path := tmp_path / "red.png").write_bytes(RED)
    for url, cause in [
        (str(path), "reads no local path"),
        (path.as_uri(), "reads no local path"),
        ("data:image/png;base64,!!!!", "not valid base64"),
        ("data:image/png,red", "must look like"),
        (image(RED[:80])["image_url"]["url"], "damaged"),
        (image(RED * 20)["image_url"]["url"], "--max-media-bytes"),
    ]:
        error = (await client.chat(400, messages=[user(image(BLUE), {"type": "image_url", "image_url": url})]))["error"]
        assert (error["param"], cause in error["message"]) == ("messages[0].content[1]", True), error
    for content, cause in [
        ([image(RED)] * 4, "--max-media-parts"),
        ([image(RED), "#"], "stands for media"),
        ([image(RED), "x" * 64], "maximum context length"),
        ([{"type": "image_url"}], "needs the field image_url"),
    ]:
        assert cause in (await client.chat(400, messages=[user(*content)]))["error"]["message"]
    assert stored() == []

    wrapped = "data:image/jpeg;base64," + base64.encodebytes(RED).decode().replace("=", "")
    await client.chat(messages=[user(image(wrapped))], max_tokens=1)


async def test_a_file_goes_with_the_last_request_of_its_tenant(services, stored, monkeypatch):
    monkeypatch.setenv("HEADRACE_RETENTION_SECONDS", "0.01")
    monkeypatch.setenv("HEADRACE_LEASE_SECONDS", "2")  # sweeps come with heartbeats
    client = await services.whole(seeing(manual=True), api_keys=",".join(map(":".join, KEYS.items())))

    async def call(tenant, method, path, **body):
        return await client.request(
            method, path, json=body or None, headers={"Authorization": f"Bearer {KEYS[tenant]}"}
        )

    async def end(tenant, name):
        await call(tenant, "POST", f"/v1/requests/{name}/abort")

        async def gone():
            return (await call(tenant, "GET", f"/v1/requests/{name}")).status_code == 404

        await until(gone, "the request to expire")

    for tenant, name in (("acme", "first"), ("acme", "second"), ("zenith", "third")):
        await call(tenant, "POST", "/v1/requests", messages=[user(image(RED))], request_id=name)
    ours, theirs = stored()
    assert (ours.parent.name, theirs.parent.name) == ("tenant=acme", "tenant=zenith")
    await end("acme", "first")
    await end("zenith", "third")
    await until(lambda: stored() == [ours], "the other tenant's copy to go")
    await end("acme", "second")
    await until(lambda: not stored(), "the last copy to go")
    assert [key for key in await services.broker.client.redis.keys() if b"claim" in key or b"shared" in key] == []


async def test_a_file_whose_request_never_came_is_removed_and_a_waiting_one_stays(services, stored, monkeypatch):
    await services.worker(seeing(manual=True))
    client = await services.gateway()
    monkeypatch.setattr(batch_store, "_CLAIM_MS", 0)
    await client.ask("/v1/requests", 202, messages=[user(image(RED))])
    kept = stored()
    await client.gateway.media.keep(Media(kind="image", digest="0"), BLUE, "default", "its-gateway-died")
    assert len(stored()) == 2
    services.aggregator()
    await until(lambda: stored() == kept, "the orphan to go")


async def test_a_job_whose_file_was_damaged_fails_and_a_lost_file_is_stored_again(services, stored):
    client = await services.whole(seeing())
    await client.chat(messages=[user(image(RED))], max_tokens=1)
    [file] = stored()
    file.write_bytes(RED[::-1])
    reply = await client.post("/v1/chat/completions", json={"messages": [user(image(RED))], "max_tokens": 1})
    assert "damaged in the file store" in reply.json()["error"]["message"]
    file.unlink()
    await client.chat(messages=[user(image(RED))], max_tokens=1)


async def test_a_batch_runs_rows_with_media_and_leaves_none_behind(services, stored):
    client = await services.whole(engine := seeing())
    bodies = [{"messages": [user(image(data))], "max_tokens": 1} for data in (RED, RED[:80], BLUE)]
    rows = "\n".join(json.dumps({"custom_id": str(at), "body": body}) for at, body in enumerate(bodies))
    file = (await client.post("/v1/files", data={"purpose": "batch"}, files={"file": ("rows.jsonl", rows)})).json()
    fields = {"input_file_id": file["id"], "endpoint": "/v1/chat/completions", "completion_window": "24h"}
    id = (await client.ask("/v1/batches", **fields))["id"]

    async def ended():
        batch = (await client.get(f"/v1/batches/{id}")).json()
        return batch["status"] == "completed" and batch

    assert (await until(ended, "the batch"))["request_counts"] == {"total": 3, "completed": 2, "failed": 1}
    assert {generation.attachments[0].data for generation in engine.generations} == {RED, BLUE}
    await until(lambda: not stored(), "the rows' files to go")
