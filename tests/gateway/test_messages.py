"""Anthropic's Messages API, through its own client, and going on from a last assistant message on both routes."""

import asyncio
import json

import anthropic
import pytest

from headrace.protocols.openai.requests import parse
from headrace.requests.chat_template import render
from headrace.requests.errors import ApiError
from headrace_worker.engine.interface import EngineError
from rig.families import ARGUMENTS, FAMILIES, SpeakingEngine, allows, tokenizer_of
from rig.scripted import TEMPLATE, TOKENIZER, ScriptedEngine, saying
from rig.stack import until

PATH = "/v1/messages"
ASKED = [{"role": "user", "content": "Rain?"}]
BODY = {"model": "claude-any", "max_tokens": 32_000, "messages": ASKED}
STRING = {"type": "string"}
PROPERTIES = {
    "city": STRING,
    "days": {"type": "integer"},
    "metric": {"type": "boolean"},
    "note": STRING,
    "tags": {"type": "array", "items": STRING},
}
TOOLS = [
    {"name": "weather", "description": "Tells it.", "input_schema": {"type": "object", "properties": PROPERTIES}},
    {"name": "now", "input_schema": {"type": "object", "properties": {}}},
]
USE = {"type": "tool_use", "id": "t1", "name": "now", "input": {}}


def api_of(client, **auth):
    return anthropic.AsyncAnthropic(
        base_url=str(client.base_url), max_retries=0, timeout=60, **auth or {"api_key": "-"}
    )


def text(words):
    return {"type": "text", "text": words}


def prompt_of(engine):
    return engine.tokenizer.decode(engine.generations[-1].prompt, keep_special=True)


async def answer(client, **body):
    """The blocks and the stop reason that the client gets, which must be alike in a stream."""
    async with api_of(client) as api:
        whole = await api.messages.create(**BODY | body)
        async with api.messages.stream(**BODY | body) as stream:
            streamed = await stream.get_final_message()
    anthropic.types.Message.model_validate(whole.to_dict())
    assert whole._request_id == whole.id and whole.usage == streamed.usage
    fields = {"text", "thinking", "signature", "name", "input"}
    found = [([it.model_dump(include=fields) for it in each.content], each.stop_reason) for each in (whole, streamed)]
    assert found[0] == found[1]
    return found[0]


@pytest.mark.parametrize("name", ["qwen", "gemma", "gpt-oss"])
async def test_thinking_text_and_calls_are_blocks_that_can_be_sent_back(deployment, name):
    family = FAMILIES[name]
    engine = SpeakingEngine(tokenizer_of(family))
    client, thinking = await deployment.whole(engine), {"thinking": {"type": "adaptive"}, "tools": TOOLS}
    thought = {"thinking": "Hm.", "signature": "unsigned"}
    calls = [{"name": "weather", "input": ARGUMENTS}, {"name": "now", "input": {}}][: 1 + family.parallel]

    engine.reply = family.thought + family.header + "Wet."
    assert await answer(client, **thinking) == ([thought, {"text": "Wet."}], "end_turn")
    engine.reply = family.thought + family.calls
    assert await answer(client, **thinking) == ([thought, *calls], "tool_use")

    said = (await client.ask(PATH, **BODY, **thinking))["content"]
    results = [{"type": "tool_result", "tool_use_id": it["id"], "content": f"Of {it['name']}"} for it in said[1:]]
    turns = [*ASKED, {"role": "assistant", "content": said}, {"role": "user", "content": results}]
    await client.ask(PATH, **BODY | thinking | {"messages": turns})
    assert all(it in prompt_of(engine) for it in ["Hm.", *(f"(tool)Of {call['name']}" for call in calls)])


async def test_a_model_thinks_only_if_asked_and_as_much(deployment):
    template = "{# </think> #}{{ enable_thinking }} {{ reasoning_effort }}"
    engine = SpeakingEngine(tokenizer_of(FAMILIES["qwen"], template=template))
    client = await deployment.whole(engine)
    for fields, expected in [
        ({}, "False none"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "True low"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "True high"),
    ]:
        assert await answer(client, **fields) == ([], "end_turn")
        assert prompt_of(engine) == expected


async def test_an_agents_body_makes_the_prompt_of_the_same_chat_and_is_counted(deployment):
    engine = ScriptedEngine(saying("Yes."))
    client = await deployment.whole(engine)
    cached = text("Be brief.") | {"cache_control": {"type": "ephemeral"}}
    failed = {"type": "tool_result", "tool_use_id": "t1", "content": [text("No clock.")], "is_error": True}
    page = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Dry."}}
    body = BODY | {
        "system": [text("x-anthropic-billing-header: cch=1a2b3;"), cached],
        "messages": [
            *ASKED,
            {"role": "user", "content": [page]},
            {"role": "system", "content": "It is May."},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, text("Wait."), USE]},
            {"role": "user", "content": [failed, text("So?")]},
        ],
        "tools": [TOOLS[1], {"type": "web_search_20250305", "name": "web_search"}],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": []},
        "metadata": {"user_id": "u"},
    }
    reply = await client.ask(f"{PATH}?beta=true", **body)
    assert (reply["model"], reply["content"], reply["skipped_tools"]) == ("scripted", [text("Yes.")], ["web_search"])
    size = len(prompt := prompt_of(engine))
    assert engine.generations[-1].sampling.max_tokens == engine.card.context - size
    assert (reply["usage"]["input_tokens"], reply["usage"]["output_tokens"]) == (size, len("Yes.") + 1)
    assert await client.ask(f"{PATH}/count_tokens", **body | {"max_tokens": None}) == {"input_tokens": size}

    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain?\nNotes\nDry."},
        {"role": "system", "content": "It is May."},
        {"role": "assistant", "content": "Wait.", "tool_calls": [{"id": "t1", "function": {"name": "now"}}]},
        {"role": "tool", "tool_call_id": "t1", "content": "Error: No clock."},
        {"role": "user", "content": "So?"},
    ]
    now = {"name": "now", "parameters": TOOLS[1]["input_schema"]}
    await client.chat(messages=chat, tools=[{"type": "function", "function": now}])
    assert prompt_of(engine) == prompt


async def test_the_tool_choice_and_the_format_hold_the_reply(deployment):
    engine = SpeakingEngine(tokenizer_of(family := FAMILIES["qwen"]))
    client, now = await deployment.whole(engine), family.calls[family.calls.rindex("<tool_call>") :]
    one = {"type": "any", "disable_parallel_tool_use": True}
    for fields, allowed, barred in [
        ({"tool_choice": {"type": "any"}}, family.calls, "Wet."),
        ({"tool_choice": one}, now, family.calls),
        ({"tool_choice": {"type": "tool", "name": "now"}}, now, family.calls.removesuffix(f"\n{now}")),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "array"}}}}, "[]", "Wet."),
    ]:
        engine.reply = allowed
        await client.ask(PATH, **BODY, tools=TOOLS, **fields)
        grammar = engine.generations[-1].sampling.grammar
        assert allows(engine.tokenizer, grammar, allowed) and not allows(engine.tokenizer, grammar, barred)


async def test_a_call_that_is_cut_short_says_so(deployment):
    client = await deployment.whole(ScriptedEngine(saying(FAMILIES["qwen"].calls)))
    reply = await client.ask(PATH, **BODY | {"max_tokens": 50}, tools=TOOLS)
    assert (reply["stop_reason"], reply["content"][0]["input"]) == ("max_tokens", {})


def block(**fields):
    return {"messages": [{"role": "user", "content": [fields]}]}


async def test_errors_have_anthropics_form_and_name_their_cause(deployment):
    client = await deployment.whole(api_keys="acme:secret-key-0123456789")
    client.headers["x-api-key"], first = "secret-key-0123456789", "messages[0].content[0]"
    for fields, status, kind, words in [
        ({"max_tokens": None}, 400, "invalid_request_error", "max_tokens"),
        ({"model": "other"}, 404, "not_found_error", "'other'"),
        ({"mcp_servers": [{}]}, 400, "invalid_request_error", "mcp_servers"),
        (
            {"tools": [{"type": "bash"}, {"name": "a b", "input_schema": {}}]},
            400,
            "invalid_request_error",
            "tools[1].name",
        ),
        ({"response_format": {"type": "json_object"}}, 400, "invalid_request_error", "response_format"),
        ({"tools": [{"name": "a"}]}, 400, "invalid_request_error", "input_schema"),
        ({"tool_choice": {"type": "tool", "name": "lost"}}, 400, "invalid_request_error", "lost"),
        ({"messages": [{"role": "assistant", "content": [USE]}]}, 400, "invalid_request_error", "their results"),
        (block(type="tool_result", tool_use_id="t9"), 400, "invalid_request_error", "'t9'"),
        (block(type="image"), 400, "invalid_request_error", f"{first} needs the field source"),
        (block(type="document", source={"type": "base64"}), 400, "invalid_request_error", f"{first}.source"),
        (block(**USE), 400, "invalid_request_error", "'tool_use'"),
        (block(**text("x" * 9000)), 400, "invalid_request_error", "prompt is too long"),
    ]:
        reply = await client.ask(PATH, status, **BODY | fields)
        assert (reply["type"], reply["error"]["type"]) == ("error", kind) and words in reply["error"]["message"]
    assert (await client.ask(f"{PATH}/count_tokens", **block(**text("x" * 9000))))["input_tokens"] > 9000

    async with api_of(client, api_key="wrong") as wrong, api_of(client, auth_token="secret-key-0123456789") as right:
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            await wrong.messages.count_tokens(model="auto", messages=ASKED)
        assert (await right.messages.count_tokens(model="auto", messages=ASKED)).input_tokens


@pytest.mark.parametrize("stream", [False, True])
async def test_a_failure_or_an_abort_is_an_error_and_never_a_finished_message(deployment, stream):
    def script(generation, choice):
        raise EngineError("out of luck")

    engine = ScriptedEngine(script, manual=True)
    client = await deployment.whole(engine)

    async def ask(name):
        async with api_of(client) as api:
            reply = await api.messages.create(**BODY, stream=stream, extra_body={"request_id": name})
            return [it async for it in reply] if stream else reply

    for name, words in ("fails", "out of luck.*api_error"), ("ends", "was aborted"):
        asking = asyncio.create_task(ask(name))
        await until(lambda: engine.runs, "the job")
        engine.step() if name == "fails" else await client.ask("/abort", request_id=name)
        with pytest.raises(anthropic.APIStatusError, match=words):
            await asking


async def test_both_routes_go_on_from_a_last_assistant_message(deployment):
    engine = ScriptedEngine(saying(" three"))
    client, begun = await deployment.whole(engine), [*ASKED, {"role": "assistant", "content": "One, two,"}]
    assert await answer(client, messages=begun) == ([{"text": " three"}], "end_turn")
    chat = await client.chat(messages=begun, continue_final_message=True, add_generation_prompt=False)
    assert chat["choices"][0]["message"]["content"] == " three"
    tokens = (await client.ask("/tokenize", messages=begun, continue_final_message=True))["tokens"]
    prompts = {TOKENIZER.decode(it) for it in (tokens, *(each.prompt for each in engine.generations))}
    assert prompts == {"[user]Rain?[assistant]One, two,"}

    for fields, param in [
        ({"continue_final_message": True}, "messages"),
        ({"messages": begun, "add_generation_prompt": False}, "add_generation_prompt"),
        ({"messages": begun, "continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt"),
    ]:
        assert (await client.chat(400, **fields))["error"]["param"] == param


def rendered(template, *turns, **fields):
    messages = [{"role": role, "content": content} for role, content in turns]
    tokenizer = tokenizer_of(FAMILIES["qwen"], template=template)
    text, thinking = render(tokenizer, parse(json.dumps({"messages": messages} | fields).encode()))
    return tokenizer.encode_chat(text), tokenizer, thinking


def test_the_text_to_go_on_from_stays_whole_and_stays_text():
    template = "{# </think> #}{% for m in messages %}{{ m.content | trim }}<|eos|>{% endfor %}"
    said = [("user", "a"), ("assistant", "a <|eos|> ")]
    tokens, tokenizer, thinking = rendered(template, *said, continue_final_message=True)
    assert (tokenizer.decode(tokens), thinking) == ("aa <|eos|> ", "never")  # which drops the template's own marker
    assert rendered(template, said[0], ("assistant", ""), continue_final_message=True)[2] == "possible"
    with pytest.raises(ApiError, match="leaves that message out"):
        rendered("{{ messages[0].content }}", *said, continue_final_message=True)


_TURN = "[{{ m.role }}]{{ m.content }}{% endfor %}"
_OTHERS = "{% for m in messages if m.role != 'system' %}" + _TURN


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, "[system]s[user]a[system]b[assistant]c[system]d[user]e[assistant]"),
        ("{% for m in messages if m.role == 'system' %}" + _TURN + _OTHERS, None),
        ("[system]{{ messages[0].content }}" + _OTHERS, None),
        ("{% for m in messages %}{{ raise_exception('late') if m.role == 'system' and not loop.first }}" + _TURN, None),
    ],
    ids=["shown", "moved to the front", "dropped", "refused"],
)
def test_a_system_message_stays_where_it_is_in_any_template(template, expected):
    roles = ["system", "user", "system", "assistant", "system", "user"]
    tokens, tokenizer, _ = rendered(template, *zip(roles, "sabcde", strict=True))
    assert tokenizer.decode(tokens) == (expected or "[system]s[user]a\n\nb[assistant]c[user]d\n\ne")
