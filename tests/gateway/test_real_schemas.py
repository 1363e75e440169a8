"""The schemas that programs send are accepted, and a reply that misses its schema says so."""

import json

import pytest

from headrace.families import CALLS
from headrace.protocols.openai.requests import parse
from headrace.protocols.openai.turns import arguments_of
from headrace.requests.constraints.grammar import calling_of, grammar_of
from rig.families import ARGUMENTS, FAMILIES, SpeakingEngine, allows, matcher_of, tokenizer_of
from rig.schemas import REAL_SCHEMAS
from rig.scripted import ScriptedEngine, saying
from rig.stack import until

ASKED = {"messages": [{"role": "user", "content": "Hi"}]}
UNIQUE = {"type": "array", "uniqueItems": True}


def tool(name, schema):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


@pytest.mark.parametrize("name", ["qwen", "qwen-xml", "gemma"])
def test_real_schemas_make_a_grammar_in_each_syntax_of_arguments(name):
    tools, tokenizer = [tool(f"f{at}", it) for at, it in enumerate(REAL_SCHEMAS)], tokenizer_of(FAMILIES[name])
    request = parse(json.dumps(ASKED | {"tools": tools}).encode())
    grammar = grammar_of(request, tokenizer, calling_of(request, tokenizer))
    assert not matcher_of(tokenizer, grammar).is_error()
    assert {"qwen": "arguments", "qwen-xml": "<parameter=value>", "gemma": '"value:"'}[name] in grammar


@pytest.mark.parametrize(("kind", "status"), [(None, 200), (["object", "null"], 200), (["array"], 400), ("x", 400)])
async def test_a_tools_parameters_need_only_allow_an_object(deployment, kind, status):
    client = await deployment.whole(ScriptedEngine(saying(["Hello."])))
    tools = [tool("now", {"type": kind, "properties": {"zone": {"type": "string"}}})]
    assert (await client.post("/v1/chat/completions", json=ASKED | {"tools": tools})).status_code == status


async def test_real_schemas_are_accepted_as_formats(deployment):
    client = await deployment.whole()
    for schema in REAL_SCHEMAS:
        await client.chat(max_tokens=1, response_format={"type": "json_schema", "json_schema": {"schema": schema}})


@pytest.mark.parametrize("name", CALLS)
async def test_a_call_is_checked_in_its_familys_form(deployment, name):
    family, called = FAMILIES[name], "fichiers/été@v1"
    engine = SpeakingEngine(tokenizer_of(family))
    client, engine.reply = await deployment.whole(engine), family.thought + family.calls.replace("weather", called)
    string = {"type": "string"}
    listed = {"city": string, "days": {}, "metric": {"type": "boolean"}, "note": string}
    listed["tags"] = {"type": "array", "items": string}

    async def choice(unwanted):
        schema = {"properties": listed | {"days": {"type": "integer", "not": {"const": unwanted}}}}
        return (await client.chat(tools=[tool(called, schema), tool("now", {})]))["choices"][0]

    fitting, missing = await choice(-1), await choice(ARGUMENTS["days"])
    assert allows(engine.tokenizer, engine.generations[-1].sampling.grammar, engine.reply)
    assert (fitting["finish_reason"], missing["finish_reason"]) == ("tool_calls", "error")
    assert f"in the call of {called}, at $.days" in missing["error"]
    assert missing["message"]["tool_calls"][0]["function"] == fitting["message"]["tool_calls"][0]["function"]


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "schema": UNIQUE}},
        {"response_format": {"type": "json_object", "json_schema": {"schema": UNIQUE}}},
        {"json_schema": UNIQUE},
    ],
)
async def test_a_miss_is_told_alike_whole_and_streamed(deployment, fields):
    client = await deployment.whole(ScriptedEngine(saying(["[1, 2]", "[1, 1]", "[1,", "[1, 2, 3, 4, 5]"])))
    body = ASKED | fields | {"n": 4, "max_tokens": 9, "request_id": "a"}
    streamed = [data["choices"][0] for _, data in await client.events("/v1/chat/completions", **body)]
    whole = (await client.chat(**body))["choices"]
    for choices in (whole, sorted((it for it in streamed if it["finish_reason"]), key=lambda it: it["index"])):
        assert [it["finish_reason"] for it in choices] == ["stop", "error", "error", "length"]
        assert "non-unique" in choices[1]["error"] and "JSON" in choices[2]["error"]
    assert whole[1]["message"]["content"] == "[1, 1]"


async def test_a_miss_is_an_error_in_the_responses_and_messages_apis(deployment):
    client = await deployment.whole(ScriptedEngine(saying(["[1, 1]"])))
    format = {"type": "json_schema", "schema": UNIQUE}
    asked = {"input": "List.", "text": {"format": format | {"name": "list"}}}
    response = (await client.post("/v1/responses", json=asked)).json()
    assert response["status"] == "failed" and "non-unique" in response["error"]["message"]
    stream = await client.post("/v1/responses", json=asked | {"stream": True})
    assert "response.failed" in stream.text and "response.completed" not in stream.text
    asked["text"]["format"]["strict"] = True
    refusal = await client.post("/v1/responses", json=asked)
    assert refusal.status_code == 400 and "uniqueItems" in refusal.text

    asked = {"messages": ASKED["messages"], "max_tokens": 9, "output_config": {"format": format}}
    message = await client.post("/v1/messages", json=asked)
    assert message.is_error and "non-unique" in message.json()["error"]["message"]
    stream = await client.post("/v1/messages", json=asked | {"stream": True})
    assert "non-unique" in stream.text and "message_stop" not in stream.text


async def test_a_request_whose_choices_all_miss_is_still_answered(deployment):
    client = await deployment.whole(ScriptedEngine(saying(["[1, 1]"])))
    reply = await client.ask(model="scripted", prompt=["a", "b"], guided_json=UNIQUE)
    assert [(it["text"], it["finish_reason"]) for it in reply["choices"]] == [("[1, 1]", "error")] * 2


async def test_a_choice_that_an_abort_left_unchecked_has_not_stopped(deployment):
    client = await deployment.whole(engine := ScriptedEngine(saying(["[1,1]", "[1" + " " * 99]), manual=True))
    body = ASKED | {"n": 2, "guided_json": UNIQUE, "request_id": "a", "stream": True}
    async with client.stream("POST", "/v1/chat/completions", json=body) as reply:
        await until(lambda: engine.runs, "the job")
        for _ in range(9):
            engine.step()
        seen = 0
        async for line in reply.aiter_lines():
            if (seen := seen + ('"content":" "' in line)) == 7:
                break
    await client.ask("/abort", request_id="a")
    choices = (await client.get("/v1/requests/a?wait=30")).json()["result"]["choices"]
    assert (choices[0]["message"]["content"], choices[0]["finish_reason"]) == ("[1,1]", "abort")


async def test_half_of_a_surrogate_pair_becomes_a_replacement_character(deployment):
    client = await deployment.whole(engine := SpeakingEngine(tokenizer_of(FAMILIES["qwen"])))
    body = {"model": "scripted", "prompt": "\ud83d \\ud83d \ude00\ud83d\U0001f600\\\udc00"}
    assert (await client.post("/v1/completions", content=json.dumps(body))).status_code == 200
    assert engine.tokenizer.decode(engine.generations[-1].prompt) == "\ufffd \\ud83d \ufffd\ufffd\U0001f600\\\ufffd"
    assert arguments_of(json.dumps({"text": "\\ud83d\ude00"})) == {"text": "\\ud83d\ufffd"}
