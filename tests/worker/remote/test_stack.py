"""The whole stack in front of a mock server."""

import httpx
import pytest
from pydantic import ValidationError

from headrace.settings.worker import WorkerSettings
from rig.deployment import ENDLESS_LEASE
from rig.stack import PATIENCE, wait_for
from rig.upstream import MODEL, PROMPT_TOKENS, TEXT, Fault, write_tokenizer

KEY = "sk-very-secret"
QUESTION = "Which is a fruit?\nA. Iron\nB. Pear\nC. Salt"
CHAT = {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": 'Say "ü"\n'}]}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def worker_for(deployment, server, tokenizer="none", **settings):
    server.key = KEY
    deployment.gateway.ready()
    return deployment.stack.worker(
        {"HEADRACE_UPSTREAM_KEY": KEY},
        model=MODEL,
        engine="remote",
        upstream_url=server.url,
        upstream_tokenizer=tokenizer,
        log_level="debug",
        **settings,
    )


def post(deployment, route, **body):
    return httpx.post(deployment.gateway.url + route, json={"model": MODEL} | body, timeout=PATIENCE, verify=False)


def refused(deployment, route, **body):
    response = post(deployment, route, **body)
    assert response.status_code == 400, response.text
    return response.json()["error"]["param"]


def test_every_task_works_with_no_tokenizer_and_no_token_ids(deploy, serve):
    deployment, server = deploy(), serve("other")
    worker = worker_for(deployment, server).ready()

    chat = post(deployment, "/v1/chat/completions", **CHAT).json()
    assert chat["choices"][0]["message"]["content"] == TEXT
    assert server.requests[-1]["messages"] == CHAT["messages"]
    assert (chat["usage"]["prompt_tokens"], chat["usage"]["completion_tokens"]) == (PROMPT_TOKENS, len(TEXT))
    completion = post(deployment, "/v1/completions", prompt="Count: one", max_tokens=4, n=2).json()
    assert [(it["text"], it["finish_reason"]) for it in completion["choices"]] == [(" two", "length")] * 2
    [vote] = post(deployment, "/v1/completions", prompt=QUESTION, task="mmlu").json()["choices"]
    assert vote["text"] == "The answer is (B)"
    [essay] = post(deployment, "/v1/completions", prompt="Write.", task="infobench").json()["choices"]
    assert essay["text"] == TEXT and TEXT in server.requests[-1]["messages"][0]["content"]

    sent = len(server.requests)
    for name, value in {
        "top_k": 3,
        "min_p": 0.1,
        "repetition_penalty": 1.1,
        "ignore_eos": True,
        "min_tokens": 1,
        "logit_bias": {"5000": 1},
        "logprobs": True,
        "response_format": {"type": "json_object"},
        "tools": TOOLS,
        "reasoning_effort": "low",
        "chat_template_kwargs": {"a": 1},
    }.items():
        assert refused(deployment, "/v1/chat/completions", **CHAT, **{name: value}) == name
    assert refused(deployment, "/v1/completions", prompt=[1, 2]) == "prompt"
    assert refused(deployment, "/v1/completions", prompt="long " * 1000) == "prompt"
    assert refused(deployment, "/v1/completions", prompt=QUESTION, task="mmlu", method="score") == "method"
    assert refused(deployment, "/v1/chat/completions", **CHAT, guided_choice=["a"], confidence=True) == "confidence"
    assert refused(deployment, "/tokenize", prompt="Hi") == "model"
    assert len(server.requests) == sent

    status = httpx.get(f"{deployment.gateway.url}/v1/status", verify=False).text
    assert "upstream_retries" in status and KEY not in status + worker.output


def test_a_killed_workers_answer_is_continued_and_an_abort_hangs_up(deploy, serve, tmp_path):
    deployment, server = deploy(), serve("vllm")
    settings = {"tokenizer": write_tokenizer(tmp_path), "lease_seconds": ENDLESS_LEASE, "tasks": "chat,completion"}
    first = worker_for(deployment, server, **settings).ready()
    server.faults.append(Fault(after=10, stall=True))
    request = deployment.client.submit("Count:", model=MODEL, max_tokens=50, stop=["three!"], logprobs=0)
    deployment.await_journal(request, 8)  # the next two may begin the stop string
    first.kill()
    deployment.end_leases()
    worker_for(deployment, server, **settings)
    deployment.wait(request)
    [choice] = httpx.get(f"{deployment.gateway.url}/v1/requests/{request}", verify=False).json()["result"]["choices"]
    assert choice["text"] == "".join(choice["logprobs"]["tokens"]) == TEXT
    assert len(server.requests[1]["prompt"]) == len(server.requests[0]["prompt"]) + 8

    server.faults.append(Fault(after=3, stall=True))
    request = deployment.client.submit("Count:", model=MODEL)
    deployment.await_journal(request, 3)
    assert deployment.abort(request).status == "aborted"
    wait_for(lambda: server.requests[-1] in server.hung_up, "the worker to hang up")

    schema = {"type": "array"}
    post(deployment, "/v1/chat/completions", **CHAT, guided_json=schema).raise_for_status()
    assert server.requests[-1]["response_format"]["json_schema"]["schema"] == schema
    assert refused(deployment, "/v1/chat/completions", **CHAT, guided_json=schema, tools=TOOLS) == "tools"


@pytest.mark.parametrize(
    ("kind", "regex", "choices"),
    [
        ("vllm", {"structured_outputs": {"regex": "a+"}}, {"structured_outputs": {"choice": ["a b.", "c"]}}),
        ("sglang", {"regex": "a+"}, {"regex": r"(a b\.|c)"}),
        ("llamacpp", {"grammar": 'root ::= ("a"){1,}'}, {"grammar": r'root ::= "a\x20b\x2e" | "c"'}),
    ],
)
def test_regexes_and_choices_go_in_the_servers_dialect(deploy, serve, tmp_path, kind, regex, choices):
    deployment, server = deploy(), serve(kind)
    worker_for(deployment, server, write_tokenizer(tmp_path)).ready()
    server.text = "a b."
    post(deployment, "/v1/completions", prompt="Hi", guided_regex="a+").raise_for_status()
    assert regex.items() <= server.requests[-1].items()
    reply = post(deployment, "/v1/chat/completions", **CHAT, guided_choice=["a b.", "c"]).json()
    assert reply["choices"][0]["message"]["content"] == "a b." and choices.items() <= server.requests[-1].items()
    if kind == "vllm":
        assert "ignored the choices" in post(deployment, "/v1/chat/completions", **CHAT, guided_choice=["x", "y"]).text
    if kind == "llamacpp":
        assert refused(deployment, "/v1/chat/completions", **CHAT, guided_regex=r"\p{L}") == "guided_regex"


def test_tools_are_passed_on_and_a_broken_reply_starts_again(deploy, serve):
    deployment, server = deploy(), serve("other")
    server.shows_tools = True
    worker_for(deployment, server).ready()
    server.text, server.thought, server.calls = "No <tool_call> yet.", "Hm.", [("f", '{"a":"}ü"}'), ("f", "")]
    server.faults.append(Fault(after=4))
    [choice] = post(deployment, "/v1/chat/completions", **CHAT, tools=TOOLS).json()["choices"]
    message, sent = choice["message"], server.requests[-1]
    assert server.requests == [sent] * 2 and (sent["messages"], sent["tools"]) == (CHAT["messages"], TOOLS)
    assert (message["content"].replace("\u200b", ""), message["reasoning_content"]) == (server.text, "Hm.")
    assert [it["function"]["arguments"] for it in message["tool_calls"]] == ['{"a": "}ü"}', "{}"]
    assert choice["finish_reason"] == "tool_calls"

    results = [{"role": "tool", "tool_call_id": it["id"], "content": "7"} for it in message["tool_calls"]]
    tools, named = [*TOOLS, {"type": "function", "function": {"name": "g"}}], TOOLS[0]
    again = {"messages": [*CHAT["messages"], message, *results], "tools": tools, "tool_choice": named}
    post(deployment, "/v1/chat/completions", **again).raise_for_status()
    sent = server.requests[-1]
    assert (sent["tools"], sent["tool_choice"], sent["messages"][3:]) == (TOOLS, "required", results)
    assert sent["messages"][2]["tool_calls"] == message["tool_calls"]
    for server.calls, words in ([], "called no tool"), ([("g", "")], "not among"), ([("f", "{")], "no JSON object"):
        assert words in post(deployment, "/v1/chat/completions", **again).text


def test_a_tokenizer_with_no_template_sends_chats_as_messages_and_completions_as_tokens(deploy, serve, tmp_path):
    deployment, server = deploy(), serve("vllm")
    worker_for(deployment, server, write_tokenizer(tmp_path, has_template=False), served_model_name="ours").ready()
    server.faults.append(Fault(after=4))
    chat = post(deployment, "/v1/chat/completions", **CHAT, model="ours", reasoning_effort="none").json()
    assert (chat["model"], chat["choices"][0]["message"]["content"]) == ("ours", TEXT)
    first, second = server.requests
    assert (first["model"], first["messages"]) == (MODEL, CHAT["messages"])
    assert first["chat_template_kwargs"]["enable_thinking"] is False
    assert second["continue_final_message"] and second["messages"][-1]["content"] == TEXT[:4]
    routed = post(deployment, "/v1/completions", model="ours", prompt="Hi", task="chat").json()
    assert routed["choices"][0]["text"] == TEXT and server.requests[-1]["messages"][0]["content"] == "Hi"
    post(deployment, "/v1/completions", model="ours", prompt=[1, 2], logprobs=1).raise_for_status()
    assert server.requests[-1]["prompt"] == [1, 2]
    assert refused(deployment, "/v1/chat/completions", **CHAT, model="ours", logprobs=True) == "logprobs"


def test_a_server_goes_on_from_a_last_assistant_message_also_after_a_fault(deploy, serve):
    deployment, server = deploy(), serve("vllm")
    worker_for(deployment, server).ready()
    server.faults.append(Fault(after=2))
    messages = [*CHAT["messages"], {"role": "assistant", "content": TEXT[:4]}]
    reply = post(deployment, "/v1/messages", messages=messages, max_tokens=99).json()
    assert reply["content"] == [{"type": "text", "text": TEXT[4:]}]
    assert [it["messages"][2:] for it in server.requests[-2:]] == [
        [{"role": "assistant", "content": TEXT[:length]}] for length in (4, 6)
    ]
    assert all(it["continue_final_message"] and not it["add_generation_prompt"] for it in server.requests[-2:])


def test_a_worker_without_pages_has_no_role_and_drains_by_finishing_its_jobs(deploy, serve):
    deployment, server = deploy(), serve("vllm")
    worker_for(
        deployment, server, name="front", role="prefill", lease_seconds=ENDLESS_LEASE
    ).ready()  # with a graph part
    server.faults.append(Fault(after=3, stall=True))
    running = deployment.client.submit("Count:", model=MODEL, task="completion")
    deployment.await_journal(running, 1)
    deployment.client.drain("front")

    def rows():
        return [(it["role"], it["draining"]) for it in deployment.client.status()["workers"] if it["name"] == "front"]

    wait_for(lambda: rows() == [("mixed", True)], "the drain to begin")
    assert deployment.client.drain("front", None) == {"name": "front", "jobs": 1, "drained": False}
    queued = deployment.client.submit("Count:", model=MODEL, task="completion")
    deployment.abort(running)
    wait_for(lambda: deployment.client.drain("front", None)["drained"], "the drain to end")
    assert deployment.client.get(queued).status == "queued"
    assert not deployment.client.drain("front", False)["drained"]
    assert deployment.wait(queued).status == "completed"


@pytest.mark.parametrize(
    "settings",
    [
        {"upstream_url": f"http://me:{KEY}@127.0.0.1/v1"},
        {"upstream_url": f"http://127.0.0.1/v1?key={KEY}"},
        {"upstream_url": "http://127.0.0.1/v1", "upstream_key": f"{KEY}\n"},
        {"upstream_key": KEY},
    ],
)
def test_bad_settings_are_refused_without_the_key(settings):
    with pytest.raises(ValidationError) as refusal:
        WorkerSettings(engine="remote", **settings)
    assert KEY not in str(refusal.value)


def test_a_file_fronts_two_servers(needs_redis, stack, serve, tmp_path):
    servers = {"a": serve("vllm"), "b": serve("sglang")}
    lines = ['engine = "remote"', 'upstream-tokenizer = "none"']
    for name, server in servers.items():
        server.text = f"{name} speaks"
        lines += ["[[models]]", f'model = "{MODEL}"', f'served-model-name = "{name}"', f'upstream-url = "{server.url}"']
    (file := tmp_path / "h.toml").write_text("\n".join(lines))
    url = stack.serve(config=file, model="").ready().url
    for name in servers:
        reply = httpx.post(f"{url}/v1/chat/completions", json=CHAT | {"model": name}, timeout=PATIENCE, verify=False)
        assert reply.json()["choices"][0]["message"]["content"] == f"{name} speaks"
