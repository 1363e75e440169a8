"""The Responses API: what the model is shown, what a client is told, and what is kept."""

import asyncio
import base64
import json

import openai
from msgspec.structs import replace
from openai.types.responses import Response, ResponseItem, ResponseStreamEvent
from pydantic import TypeAdapter

from headrace.messages import VisionConfig
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.interface import EngineError
from rig.pictures import plain
from rig.scripted import TOKENIZER, ScriptedEngine
from rig.stack import until

PATH = "/v1/responses"
NOW = {"type": "function", "name": "now"}
TOOLS = [NOW, {"type": "web_search"}, {"type": "namespace", "name": "sky", "tools": [NOW | {"name": "rain"}]}]
CALL = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
BUSY = (
    "<think>\nIt  may be wet.\n</think>\n\nI will look.\n"
    + CALL % ("sky.rain", '{"in": "Oslo"}')
    + CALL % ("now", "{}")
)
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content or () %}{{ p.text or '@' }}{% endfor %}{% endif %}{% for c in m.tool_calls %}"
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}{% endfor %}"
    "{{ tools | tojson if tools }}{% if enable_thinking is false %}<think></think>{% endif %}"
)
KEYS = {"acme": "a" * 16, "zenith": "z" * 16}
event_of, item_of = TypeAdapter(ResponseStreamEvent).validate_python, TypeAdapter(ResponseItem).validate_python


def thinker(text, **options):
    engine = ScriptedEngine(lambda *_: text, **options)
    engine.tokenizer = Tokenizer(replace(TOKENIZER.vocabulary, chat_template=TEMPLATE))
    vision = VisionConfig(placeholder="@", whole="(###)", token=ord("#"), tokens=3, side=0)
    engine.card = replace(engine.card, tokenizer=engine.tokenizer.digest, vision=vision)
    return engine


def events_in(reply):
    assert reply.status_code == 200, reply.text
    blocks = [dict(line.split(": ", 1) for line in it.split("\n")) for it in reply.text.split("\n\n")[:-1]]
    events = [json.loads(block["data"]) for block in blocks]
    for block, event in zip(blocks, events, strict=True):
        assert (block["id"], block["event"]) == (str(event["sequence_number"]), event_of(event).type)
    return events


def prompt_of(engine):
    return TOKENIZER.decode(engine.generations[-1].prompt)


async def test_a_stream_is_the_same_live_and_from_any_number_and_ends_with_the_whole_response(deployment):
    client = await deployment.whole(thinker(BUSY, shuffle=1))
    events = events_in(await client.post(PATH, json={"input": "Rain?", "tools": TOOLS, "stream": True}))
    response = events[-1]["response"]
    path = f"{PATH}/{response['id']}"
    assert (await client.get(path)).json() == response
    for after in [*range(-1, len(events), 4), len(events) - 1]:
        assert events_in(await client.get(f"{path}?stream=true&starting_after={after}")) == events[after + 1 :]
    assert events_in(await client.get(f"{path}?stream=true", headers={"Last-Event-ID": "6"})) == events[7:]
    assert (await client.get(f"{path}?stream=true", headers={"Last-Event-ID": "0_0"})).status_code == 400

    thought, message, rain, now = Response.model_validate(response).output
    texts = [thought.content[0].text, message.content[0].text, rain.arguments, now.arguments]
    assert texts == ["It  may be wet.", "I will look.", '{"in": "Oslo"}', "{}"]
    assert [(it.namespace, it.name) for it in (rain, now)] == [("sky", "rain"), (None, "now")]
    assert [tool["name"] for tool in response["tools"]] == ["now", "sky"]
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": len(texts[0])}
    for index, text in enumerate(texts):
        added, *between, done = [it for it in events if it.get("output_index") == index]
        assert (added["item"]["status"], done["item"]) == ("in_progress", response["output"][index])
        assert "".join(it.get("delta", "") for it in between) == text


async def test_a_turn_is_the_same_by_id_by_reference_and_in_full(deployment, tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_DATA_DIR", str(tmp_path))
    engine = thinker(BUSY)
    client = await deployment.whole(engine)
    picture = {"type": "input_image", "image_url": "data:image/png;base64," + base64.b64encode(plain("red")).decode()}
    asked = [{"role": "developer", "content": "Be kind."}, {"id": "twice", "role": "user", "content": [picture]}]
    first = await client.ask(PATH, input=asked, instructions="Not inherited.", tools=TOOLS)
    results = [
        {"id": "twice", "type": "function_call_output", "call_id": it["call_id"], "output": it["name"] + "!"}
        for it in first["output"][2:]
    ]
    references = [{"type": "item_reference", "id": it["id"]} for it in first["output"]]
    expected = (
        "[system]Be brief.\nBe kind.[user](###)[assistant]It  may be wet.I will look."
        + CALL % ("sky.rain", '{"in": "Oslo"}')
        + CALL % ("now", "{}")
        + "[tool]rain![tool]now!"
    )
    for body in (
        {"input": asked + first["output"] + results},
        {"input": asked + references + results},
        {"input": results, "previous_response_id": first["id"]},
    ):
        second = await client.ask(PATH, instructions="Be brief.", **body)
        assert prompt_of(engine) == expected
        counted = await client.ask(f"{PATH}/input_tokens", instructions="Be brief.", **body)
        assert counted["input_tokens"] == second["usage"]["input_tokens"]

    assert (await client.delete(f"{PATH}/{first['id']}")).json()["deleted"]
    items, page = [], {"has_more": True, "last_id": ""}
    while page["has_more"]:
        page = (await client.get(f"{PATH}/{second['id']}/input_items?limit=3&after={page['last_id']}")).json()
        items += map(item_of, page["data"])
    kinds = ["message", "message", "reasoning", "message", *["function_call"] * 2, *["function_call_output"] * 2]
    assert [it.type for it in reversed(items)] == kinds


async def test_only_its_tenant_finds_a_response_and_only_while_it_is_stored(deployment):
    client = await deployment.whole(api_keys=",".join(map(":".join, KEYS.items())), max_new_tokens=4)
    client.headers["Authorization"] = f"Bearer {KEYS['acme']}"
    own, deleted = [await client.ask(PATH, input="Hi") for _ in range(2)]
    unstored, chat = await client.ask(PATH, input="Hi", store=False), await client.chat()
    await client.delete(f"{PATH}/{deleted['id']}")
    assert await deployment.broker.stored_input(unstored["id"].removeprefix("resp_")) is None

    for tenant, it in (("zenith", own), ("acme", deleted), ("acme", unstored), ("acme", chat)):
        client.headers["Authorization"] = f"Bearer {KEYS[tenant]}"
        for method, rest in (("GET", ""), ("GET", "/input_items"), ("POST", "/cancel"), ("DELETE", "")):
            assert (await client.request(method, f"{PATH}/{it['id']}{rest}")).status_code == 404
        refusal = await client.ask(PATH, 400, input="And?", previous_response_id=it["id"])
        assert refusal["error"]["code"] == "previous_response_not_found"
        assert (await client.ask(PATH, 400, input=[{"id": f"msg_{it['id']}_0"}]))["error"]["code"] == "item_not_found"
    assert (await client.get(f"{PATH}/{own['id']}")).json() == own


async def test_a_background_response_is_polled_and_cancelled(deployment):
    engine = ScriptedEngine(lambda *_: "One two", manual=True)
    client = await deployment.whole(engine)
    body = {"input": "Count.", "background": True, "request_id": "count"}
    assert (await client.ask(PATH, **body))["status"] == "queued"
    await until(lambda: engine.runs, "the job")
    assert (await client.ask(PATH, **body))["status"] == "in_progress"
    await client.ask(PATH, 400, input="And?", previous_response_id="count")
    assert (await client.delete(f"{PATH}/count")).status_code == 409

    async with client.stream("GET", f"{PATH}/count?stream=true") as reply:
        for _ in "One t":
            engine.step()
        async for line in reply.aiter_lines():
            if '"delta":"One"' in line:
                break
    cancelled = await client.ask(f"{PATH}/count/cancel")
    [message] = cancelled["output"]
    assert (cancelled["status"], message["status"]) == ("cancelled", "incomplete")
    assert message["content"][0]["text"].startswith("One ")
    assert events_in(await client.get(f"{PATH}/count?stream=true"))[-1]["response"] == cancelled
    assert await client.ask(f"{PATH}/count/cancel") == cancelled
    assert len(engine.generations) == 1


async def test_openais_client_reads_past_the_keep_alives_between_events(deployment):
    client = await deployment.whole(ScriptedEngine(lambda *_: "Hi", pause=0.1), keep_alive_seconds=0.02)
    async with openai.AsyncOpenAI(base_url=f"{client.base_url}/v1", api_key="none") as sdk:
        response, chat = await asyncio.gather(
            sdk.responses.create(input="Hi", stream=True),
            sdk.chat.completions.create(model="auto", messages=[{"role": "user", "content": "Hi"}], stream=True),
        )
        assert [it.text async for it in response if it.type == "response.output_text.done"] == ["Hi"]
        assert "".join([it.choices[0].delta.content or "" async for it in chat]) == "Hi"


async def test_an_agents_defaults_are_fitted_to_the_model_and_each_end_is_told(deployment):
    def script(generation, _):
        if "fail" in (prompt := TOKENIZER.decode(generation.prompt)):
            raise EngineError("it broke")
        return "" if "hush" in prompt else "word " * 100

    client = await deployment.whole(ScriptedEngine(script, context=64))
    defaults = {"model": "gpt-5", "max_output_tokens": 32_000, "reasoning": {"effort": "low"}, "truncation": "auto"}
    cut = await client.ask(PATH, input="Hi", top_logprobs=1, **defaults)
    assert (cut["model"], cut["reasoning"]["effort"], cut["truncation"]) == ("scripted", None, "disabled")
    assert (cut["status"], cut["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    [part] = cut["output"][0]["content"]
    assert cut["usage"]["total_tokens"] == 64
    assert "".join(it["token"] for it in part["logprobs"]) == part["text"]

    assert (await client.ask(PATH, input="hush"))["output"][0]["content"][0]["text"] == ""
    await client.ask(PATH, 500, input="fail")
    failed = events_in(await client.post(PATH, json={"input": "fail", "stream": True}))[-1]
    assert (failed["type"], failed["response"]["error"]["message"]) == ("response.failed", "it broke")
    assert (await client.ask(PATH, 400, input="x" * 99))["error"]["code"] == "context_length_exceeded"
    assert (await client.ask(f"{PATH}/input_tokens", input="x" * 99))["input_tokens"] > 99


async def test_stored_input_counts_against_the_limits(deployment):
    client = await deployment.whole(ScriptedEngine(lambda *_: "Hi"), max_body_bytes=2048)
    padded = [{"role": "user", "content": "Hi", "id": "x" * 1500}]
    first = await client.ask(PATH, input=padded)
    await client.ask(PATH, 413, input=padded, previous_response_id=first["id"])
    assert (await deployment.broker.survey()).load == {}
    small = await deployment.gateway(queue_max_bytes=1500)
    await small.ask(PATH, 429, input=padded)
    await small.ask(PATH, input=padded, store=False)
    repeated = {"tools": [NOW | {"description": "x" * 1500}], "tool_choice": "none"}  # in the reply, and in no job
    await small.ask(PATH, 429, input="Hi", store=False, **repeated)


async def test_what_cannot_be_honoured_is_refused_by_name(deployment):
    client = await deployment.whole()
    for fields, param in (
        ({"input": []}, "input"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]"),
        ({"input": [{"type": "function_call_output", "call_id": "1", "output": ""}]}, "input[0].call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "1"}]}]}, "input[0].content[0]"),
        ({"tools": [NOW | {"name": 'a"b'}]}, "tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, "text.format"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"n": 2}, "n"),
        ({"confidence": True}, "confidence"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"metadata": {"k" * 65: ""}}, "metadata"),
    ):
        assert (await client.ask(PATH, 400, **{"input": "Hi"} | fields))["error"]["param"] == param
