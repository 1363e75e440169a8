"""A family's markers, switches and sampling defaults, when another server runs the model."""

import json

import pytest

from headrace_worker.engine.interface import EngineConfig
from headrace_worker.engine.remote.discovery import discover
from headrace_worker.engine.remote.engine import RemoteEngine
from rig.families import FAMILIES, tokenizer_of
from rig.stack import free_port
from rig.upstream import MODEL, Upstream

CHAT = {"model": MODEL, "messages": [{"role": "user", "content": "Rain?"}]}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture
def front(deployment, tmp_path):
    """`server, chat = await front(kind, name)`: a mock server with a model of that family, and a way to ask it."""
    servers = []

    async def start(kind, name, template=None):
        servers.append(server := Upstream(kind, free_port()))
        server.shows_tools = True
        (tmp_path / "tokenizer.json").write_text(tokenizer_of(FAMILIES[name]).vocabulary.tokenizer_json)
        (tmp_path / "chat_template.jinja").write_text(template or FAMILIES[name].template)
        config = EngineConfig(MODEL, upstream_url=server.url, upstream_tokenizer=str(tmp_path))
        client = await deployment.whole(RemoteEngine(config, await discover(config)))

        async def chat(**fields):
            reply = await client.post("/v1/chat/completions", json=CHAT | fields)
            assert reply.status_code == 200, reply.text
            return reply.json()["choices"][0]["message"]

        return server, chat

    yield start
    for server in servers:
        server.stop()


@pytest.mark.parametrize("name", ["qwen", "mistral", "gemma", "gpt-oss"])
@pytest.mark.parametrize("kind", ["vllm", "llamacpp"])
async def test_the_server_is_asked_to_keep_the_markers_of_reasoning(front, kind, name):
    family, (server, chat) = FAMILIES[name], await front(kind, name)
    server.text, server.special = family.thought + family.header + "Yes.", family.markers.split()
    message = await chat()
    assert (message.get("reasoning_content"), message["content"]) == ("Hm.", "Yes.")
    assert "prompt" in server.requests[-1]


async def test_a_server_that_would_drop_the_markers_gets_messages(front):
    server, chat = await front("other", "gpt-oss")
    server.text, server.thought = "Yes.", "Hm."
    message = await chat()
    assert (message.get("reasoning_content"), message["content"]) == ("Hm.", "Yes.")
    await chat(reasoning_effort="none")
    assert "prompt" in server.requests[-1]


@pytest.mark.parametrize(
    ("name", "template", "effort", "variable", "value"),
    [
        ("gpt-oss", None, "none", "reasoning_effort", "low"),
        (
            "deepseek-v3.1",
            "{{ '<think>' if thinking is defined and thinking else '</think>' }}",
            "high",
            "thinking",
            True,
        ),
    ],
)
async def test_messages_go_with_the_familys_own_switch(front, name, template, effort, variable, value):
    server, chat = await front("vllm", name, template)
    await chat(tools=TOOLS, reasoning_effort=effort)
    assert server.requests[-1]["chat_template_kwargs"][variable] == value


@pytest.mark.parametrize(("kind", "top_k"), [("vllm", 20), ("other", None)])
async def test_the_checkpoints_defaults_are_sent_where_the_server_honours_them(front, tmp_path, kind, top_k):
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_p": 0.9, "top_k": 20}))
    server, chat = await front(kind, "llama")
    await chat(top_p=0.5)
    assert [server.requests[-1].get(it) for it in ("temperature", "top_p", "top_k")] == [0.6, 0.5, top_k]
