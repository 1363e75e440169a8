"""What is refused before it is queued, and how."""

import json

import pytest
from msgspec.structs import replace

from headrace.messages import CONSTRAINT_FAILED
from headrace_worker.engine.interface import EngineError
from rig.scripted import ScriptedEngine

PLAIN = {"model": "scripted", "prompt": "a"}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
TOOL = {"type": "function", "function": {"name": "f"}}
UNIQUE = {"properties": {"a": {"uniqueItems": True}}}
STRICT = {"name": "f", "strict": True, "schema": UNIQUE, "parameters": UNIQUE}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}

# Each body, the field that is blamed, and words of the message.
REFUSED = [
    ({"model": "scripted"}, "prompt", "needs"),
    (PLAIN | {"prompt": ""}, "prompt", "no tokens"),
    (PLAIN | {"prompt": "é"}, "prompt", "prompt 0 has no tokens"),  # which this tokenizer drops
    (PLAIN | {"prompt": []}, "prompt", "length >= 1"),
    (PLAIN | {"prompt": [[1], []]}, "prompt", "prompt 1"),
    (PLAIN | {"prompt": [[1], [128]]}, "prompt", "prompt 1 has the token 128"),
    (PLAIN | {"prompt": [-1]}, "prompt", "-1"),
    (PLAIN | {"prompt": [1, "a"]}, "prompt", "mixes"),
    (PLAIN | {"prompt": ["a"] * 17, "n": 128}, "prompt", "2176 choices, and the limit is 2048"),
    (PLAIN | {"temperature": 2.5}, "temperature", "2.5"),
    (PLAIN | {"n": 0}, "n", ">= 1"),
    (PLAIN | {"max_tokens": True}, "max_tokens", "bool"),
    (PLAIN | {"stop": ["a"] * 65}, "stop", "64"),
    (PLAIN | {"stop": ["a", "b" * 257]}, "stop[1]", "256"),
    (PLAIN | {"logit_bias": {"x": 1}}, "logit_bias", "'x'"),
    (PLAIN | {"logit_bias": {"128": 1}}, "logit_bias", "128"),
    (PLAIN | {"logit_bias": {"1": 101}}, "logit_bias", "100"),
    (PLAIN | {"stop_token_ids": [128]}, "stop_token_ids", "128"),
    (PLAIN | {"guided_regex": "a", "min_tokens": 1}, "min_tokens", "guided_regex"),
    (PLAIN | {"suffix": "b"}, "suffix", "not supported"),
    (PLAIN | {"best_of": 2}, "best_of", "not supported"),
    (PLAIN | {"tools": [TOOL]}, "tools", "on this route"),
    (PLAIN | {"request_id": "a/b"}, "request_id", "letters, digits"),
    (PLAIN | {"request_id": "a\n"}, "request_id", "letters, digits"),
    (PLAIN | {"guided_regex": "("}, "guided_regex", "unclosed group"),
    (PLAIN | {"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "both"),
    (PLAIN | {"guided_regex": "a", "ignore_eos": True}, "ignore_eos", "guided_regex"),
    (PLAIN | {"guided_json": {"type": "str"}}, "guided_json", "'str' is none of null, boolean"),
    (PLAIN | {"guided_json": {"pattern": "("}}, "guided_json", "at /pattern, it is not a valid regular expression"),
    (PLAIN | {"response_format": {"type": "json_schema", "json_schema": STRICT}}, "response_format", "uniqueItems"),
    (PLAIN | {"response_format": {"type": "text", "schema": {}}}, "response_format", "must be json_schema"),
    (PLAIN | {"response_format": {"type": "xml"}}, "response_format.type", "one of json_object, json_schema, text"),
    (PLAIN | {"grammar": 'root ::= "a"'}, "grammar", "not supported"),
    (CHAT | {"tools": [TOOL | {"function": STRICT}]}, "tools", "the tool f cannot be enforced exactly, for its uniq"),
    (CHAT | {"tool_choice": "any"}, "tool_choice", "one of auto, none, required"),
    (PLAIN | {"structured_outputs": {"grammar": "x"}}, "structured_outputs", "grammar"),
    ({"prompt": "Write.", "logprobs": 0}, "logprobs", "routed"),
    ({"prompt": "Write.", "response_format": {"type": "json_object"}}, "response_format", "routed"),
    ({"prompt": ["Write."], "task": "graph"}, "prompt", "prompt 0: task 'graph' cannot"),
    ({"prompt": [1], "task": "mmlu"}, "prompt", "takes text"),
    (CHAT | {"task": "mmlu"}, "task", "never routed"),
    (CHAT | {"task": ""}, "task", "choose among graph"),
    (PLAIN | {"task": "speech"}, "task", "choose among graph"),
    (CHAT | {"top_logprobs": 2}, "top_logprobs", "logprobs: true"),
    (CHAT | {"reasoning_effort": "high"}, "reasoning_effort", "not supported"),
    (CHAT | {"modalities": ["audio"]}, "modalities", "--voice-model"),
    (CHAT | {"response_format": {"type": "json_schema"}}, "response_format", "json_schema.schema"),
    (CHAT | {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "messages"),
    (CHAT | {"tool_choice": "required"}, "tool_choice", "no tools"),
    (CHAT | {"tools": [TOOL, TOOL]}, "tools", "same name"),
    (CHAT | {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice", "g"),
    (CHAT | {"tools": [TOOL | {"function": {"name": 'f"'}}]}, "tools[0].function.name", "no space"),
    (CHAT | {"tools": [TOOL | {"function": {"name": "f", "parameters": {"$ref": "#/x"}}}]}, "tools", "the tool f"),
    ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role", "'king', but must be one of assistant"),
    ({"messages": [{"role": "user"}]}, "messages[0].content", "needs content"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]", "image_url"),
]


async def test_a_refusal_names_its_field_and_queues_nothing(deployment):
    client = await deployment.whole()
    for body, param, words in REFUSED:
        error = (await client.ask("/v1/requests", 400, **body))["error"]
        assert (error["param"], error["type"]) == (param, "invalid_request_error"), body
        assert words in error["message"], body
    assert (await client.get("/v1/requests")).json()["data"] == []


async def test_model_limits_apply_after_routing_and_never_to_graphs(deployment, graph):
    engine = ScriptedEngine(context=64)
    client = await deployment.whole(engine, max_new_tokens=50)

    async def message(**body):
        return (await client.ask(expect=400, **body))["error"]["message"]

    assert len(graph) > 64
    await client.ask(prompt=graph, max_tokens=10**6)
    assert "max_tokens is 51 for prompt 1, and the limit is 50" in await message(prompt=[graph, "Hi"], max_tokens=51)
    too_long = await message(prompt=[graph, "x" * 60])
    assert "maximum context length is 64" in too_long and "prompt 1 has 77" in too_long
    overflow = await message(model="scripted", prompt=["a", "x" * 30], max_tokens=35)
    assert "maximum context length is 64" in overflow and "prompt 1 has 30 and max_tokens is 35" in overflow
    assert "has more than" in await message(model="scripted", prompt="x" * 300_000)

    await client.ask(model="scripted", prompt="x" * 30, max_tokens=34)
    await client.ask(model="scripted", prompt="x" * 64, max_tokens=0, echo=True, logprobs=0)
    await client.chat()
    await client.chat(messages=[{"role": "user", "content": ""}], max_tokens=1)
    assert engine.generations[2].sampling.max_tokens == 64 - len("[user]Hi[assistant]")


async def test_the_gateways_own_limits(deployment):
    engine = ScriptedEngine()
    client = await deployment.whole(engine, max_prompt_tokens=20, max_new_tokens=5)
    error = (await client.ask(expect=400, model="scripted", prompt="x" * 21))["error"]
    assert "maximum context length for a prompt is 20" in error["message"] and "has 21" in error["message"]
    assert (await client.chat())["usage"]["completion_tokens"] == 5


async def test_with_no_ceiling_only_the_context_limits_an_answer(deployment):
    engine = ScriptedEngine(lambda *_: "Hi", context=40_000)
    client = await deployment.whole(engine)
    await client.chat()
    await client.chat(max_tokens=30_000)
    assert [it.sampling.max_tokens for it in engine.generations] == [40_000 - len("[user]Hi[assistant]"), 30_000]
    assert (await client.chat(400, max_tokens=40_001))["error"]["code"] == "max_tokens_exceeded"


async def test_what_the_engine_lacks_is_refused_by_the_clients_name_for_it(deployment):
    engine = ScriptedEngine()
    engine.card = replace(engine.card, unsupported=("logprobs", "grammar", "repetition_penalty"))
    client = await deployment.whole(engine)
    await client.chat(max_tokens=1, repetition_penalty=1)
    for fields in ({"logprobs": True}, {"tools": [TOOL]}, {"guided_regex": "a"}, {"repetition_penalty": 1.1}):
        error = (await client.chat(400, **fields))["error"]
        assert ([error["param"]], error["code"]) == (list(fields), "unsupported_parameter")


async def test_bodies_that_are_not_ones(deployment):
    client = await deployment.gateway(max_body_bytes=200_000)

    async def in_pieces():
        for _ in range(3):
            yield b" " * 100_000

    for content, status, code in [
        (b"", 400, "invalid_json"),
        (b"[]", 400, "invalid_json"),
        (b'{"prompt": "\xff"}', 400, "invalid_json"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "invalid_json"),
        (b'{"x": %b}' % (b"[" * 64 + b"]" * 64), 400, "body_too_deep"),
        (b'{"x": %b}' % (b"[" * 63 + b"]" * 63), 400, "missing_required_parameter"),
        (b"[" * 100_000, 400, "body_too_deep"),
        (b" " * 200_001, 413, "body_too_large"),
        (in_pieces(), 413, "body_too_large"),
    ]:
        reply = await client.post("/completions", content=content)
        assert (reply.status_code, reply.json()["error"]["code"]) == (status, code)


async def test_a_small_body_cannot_make_vast_jobs(deployment):
    client = await deployment.whole(max_body_bytes=2048)
    await client.ask(expect=413, prompt="Write. " * 200, n=128)


async def test_a_schema_that_would_crash_the_compiler_harms_nobody(deployment):
    client = await deployment.whole()
    chain = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(3000)}
    schema = {"$ref": "#/$defs/d0", "$defs": chain | {"d3000": {"type": "null"}}}
    assert len(json.dumps(schema)) < 250_000
    assert "too deeply nested" in (await client.chat(400, guided_json=schema))["error"]["message"]
    await client.chat(max_tokens=1, guided_regex="checked afresh")


@pytest.mark.parametrize(("path", "status"), [("/nowhere", 404), ("/completions", 405), ("/v1/requests?limit=0", 400)])
async def test_the_frameworks_errors_have_openais_shape(deployment, path, status):
    reply = await (await deployment.gateway()).get(path)
    assert (reply.status_code, reply.json()["error"].keys()) == (status, {"message", "type", "param", "code"})


async def test_streaming_and_abort_can_be_switched_off(deployment, graph):
    client = await deployment.gateway(streaming=False, abort=False)
    assert (await client.ask(expect=400, prompt=graph, stream=True))["error"]["param"] == "stream"
    await client.ask("/v1/requests", 202, prompt=graph, request_id="a")
    assert (await client.get("/v1/requests/a/events")).status_code == 403
    await client.ask("/abort", 403, request_id="a")
    await client.ask("/v1/requests/a/abort", 403)


async def test_a_full_queue_says_when_to_try_again(deployment, graph):
    client = await deployment.gateway(queue_max_jobs=2)
    await client.ask("/v1/requests", 202, prompt=[graph, graph], request_id="a")
    reply = await client.post("/v1/completions", json={"prompt": graph, "stream": True})
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
    await client.ask("/v1/requests", 202, prompt=[graph, graph], request_id="a")
    await client.ask("/v1/requests", 413, prompt=[graph] * 3)  # which no wait would let in


async def test_a_constraint_that_fails_only_on_the_worker_is_still_the_clients_error(deployment):
    def script(generation, choice):
        raise EngineError(f"{CONSTRAINT_FAILED}: too many items")

    client = await deployment.whole(ScriptedEngine(script))
    assert "too many items" in (await client.chat(400, guided_regex="a"))["error"]["message"]
