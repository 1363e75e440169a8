"""Conversations, tools and formats: what the model is shown, and what its grammar lets it say."""

import json

import llguidance
import pytest
import tokenizers
from msgspec.structs import replace
from tokenizers import decoders, models, pre_tokenizers

from headrace.messages import Vocabulary
from headrace.protocols.openai.bodies import ChatBody
from headrace.protocols.openai.logprobs import Spelling
from headrace.protocols.openai.requests import parse
from headrace.requests.chat_template import render
from headrace.requests.constraints.grammar import calling_of, grammar_of
from headrace.tokenizer import Tokenizer
from rig.scripted import TEMPLATE, TOKENIZER, ScriptedEngine

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]
WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
HISTORY = [
    {"role": "developer", "content": [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}]},
    {"role": "tool", "tool_call_id": "1", "content": "wet"},
    {"role": "user", "content": "So?"},
]
WITH_TOOLS = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}"
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}{% endfor %}"
)
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no system turn') }}{% endif %}" + TEMPLATE
THINKS = TEMPLATE + "{% if enable_thinking is false %}<think></think>{% elif forced %}<think>\n{% endif %}"


def byte_tokenizer(template=TEMPLATE, added=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({piece: id for id, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>"])
    backend.add_tokens(list(added))
    return Tokenizer(Vocabulary(tokenizer_json=backend.to_str(), chat_template=template))


def chat_body(**fields):
    return parse(json.dumps({"messages": HISTORY} | fields).encode(), ChatBody)


AUTO, SCHEMA = {"tools": TOOLS}, {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}
NAMED = {"type": "function", "function": {"name": "now"}}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}
LOOSE = {"name": "now", "strict": False, "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}


@pytest.mark.parametrize("added", [[], MARKERS], ids=["markers as text", "markers as tokens"])
@pytest.mark.parametrize(
    ("fields", "thinking", "allowed", "barred"),
    [
        (
            AUTO,
            "never",
            ["", "a < b é", WEATHER, f"Sure.\n{WEATHER}\n{NOW}"],
            ["<tool_call>x", WEATHER.replace("city", "town"), NOW.replace("{}", '{"a": 1}'), NOW + "after"],
        ),
        (AUTO | {"tool_choice": "required", "parallel_tool_calls": False}, "never", [NOW], ["Hi", f"{NOW}\n{NOW}"]),
        (AUTO | {"tool_choice": "required"}, "never", [NOW], [f"{NOW}\n{NOW}"]),
        (AUTO | {"tool_choice": "required", "parallel_tool_calls": True}, "never", [f"{NOW}\n{NOW}"], ["Hi"]),
        (AUTO, "never", ["\n".join([NOW] * 8)], ["\n".join([NOW] * 9)]),
        (AUTO | {"tool_choice": NAMED}, "never", [NOW], [WEATHER, f"{NOW}\n{NOW}"]),
        (AUTO | {"tool_choice": ALLOWED}, "never", [NOW, "Hi"], [WEATHER]),
        ({"tools": [NAMED | {"function": LOOSE}]}, "never", [NOW], [NOW.replace("{}", '{"a": 1}')]),
        (AUTO | SCHEMA, "never", ['{"city":"a"}', NOW], ["Hi"]),
        (AUTO, "possible", ["Hi", "<think>a</think>\n\nHi", f"<think>a</think>\n\n{NOW}"], ["<tool_call>x"]),
        (SCHEMA, "never", ['{\n    "city": "a"\n}'], ["{}", '{"city":%s"a"}' % (" " * 30), '{\n\n"city":"a"}']),
        (SCHEMA, "possible", ['{"city":"a"}', '<think>\na{\n</think>\n\n{"city":"a"}'], ["<think>a</think>b"]),
        (SCHEMA, "begun", ['a</think>{"city":"a"}'], ['{"city":"a"}']),
        ({"response_format": {"type": "json_object"}}, "never", ['{"a": [1]}'], ["[1]"]),
        ({"guided_regex": r"\d+/\w"}, "never", ["12/a"], ["12/", "٣/a"]),
        ({"structured_outputs": {"choice": ["a.b", "é/\n", "a"]}}, "never", ["a.b", "é/\n", "a"], ["axb", "aa"]),
    ],
)
def test_the_grammar_allows_just_what_was_asked_for(added, fields, thinking, allowed, barred):
    tokenizer, body = byte_tokenizer(added=added), chat_body(**fields)
    grammar = grammar_of(body, tokenizer, calling_of(body, tokenizer), thinking)
    index = llguidance.LLTokenizer(tokenizer.vocabulary.tokenizer_json, eos_token=256, slices=[])

    def takes(text):
        matcher, tokens = llguidance.LLMatcher(index, grammar, log_level=0), tokenizer.encode(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    assert [text for text in allowed + barred if takes(text)] == allowed


def test_a_model_that_knows_the_framing_may_call_at_will():
    tokenizer, body = byte_tokenizer(WITH_TOOLS), chat_body(**AUTO, tool_choice="required")
    assert "call)*" in grammar_of(body, tokenizer, calling_of(body, tokenizer))


def shown(template, **fields):
    return render(byte_tokenizer(template), chat_body(**fields))


def test_the_reply_can_be_left_unopened():
    tokenizer, body = byte_tokenizer("Hi{% if add_generation_prompt %}>{% endif %}"), chat_body(messages=HISTORY[:2])
    assert [render(tokenizer, body, open_reply=it).text for it in (True, False)] == ["Hi>", "Hi"]


def test_a_template_with_a_place_for_tools_gets_them():
    expected = f"{json.dumps(TOOLS)}[system]Be\nbrief.[user]Rain?[assistant]{WEATHER}[tool]wet[user]So?"
    assert shown(WITH_TOOLS, tools=TOOLS).text == expected


@pytest.mark.parametrize(("template", "opening"), [(TEMPLATE, "[system]Be\nbrief."), (NO_SYSTEM, "[user]Be\nbrief.")])
def test_any_other_template_gets_them_as_text(template, opening):
    text = shown(template, tools=TOOLS).text
    assert text.startswith(opening) and json.dumps(TOOLS[0]["function"]) in text
    assert text.endswith(f"Rain?[assistant]{WEATHER}[user]<tool_response>\nwet\n</tool_response>\nSo?[assistant]")


def test_the_prompt_says_whether_thinking_follows():
    assert shown(TEMPLATE).thinking == shown(THINKS, reasoning_effort="none").thinking == "never"
    assert shown(THINKS).thinking == "possible"
    assert shown(THINKS, chat_template_kwargs={"forced": True}).thinking == "begun"


def test_a_tokens_bytes_are_its_own_even_within_a_character():
    tokenizer = byte_tokenizer()
    spelled = [Spelling(tokenizer)(token) for token in tokenizer.encode(" é\n<|end|>")]
    assert [text for text, _ in spelled] == [" ", "bytes:\\xc3", "bytes:\\xa9", "\n", "<|end|>"]
    assert b"".join(raw for _, raw in spelled).decode() == " é\n<|end|>"

    pieces = tokenizers.Tokenizer(models.BPE({"▁a": 0, "<0xC3>": 1}, []))
    spell = Spelling(Tokenizer(Vocabulary(tokenizer_json=pieces.to_str())))
    assert [spell(token)[1] for token in range(3)] == [b" a", b"\xc3", b""]


async def test_a_call_comes_back_alike_whole_and_streamed(deployment):
    engine = ScriptedEngine(lambda *_: f"{WEATHER}\n{NOW}")
    client = await deployment.whole(engine)
    body = {"messages": HISTORY, "tools": TOOLS, "request_id": "a"}
    events = [data for _, data in await client.events("/v1/chat/completions", **body)]
    [choice] = (await client.chat(**body))["choices"]
    deltas = [event["choices"][0]["delta"] for event in events]
    pieces = [call for delta in deltas for call in delta.get("tool_calls", ())]

    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert [call["function"] for call in choice["message"]["tool_calls"]] == [
        {"name": "weather", "arguments": '{"city": "Oslo"}'},
        {"name": "now", "arguments": "{}"},
    ]
    assert [it["id"] for it in pieces if "id" in it] == [call["id"] for call in choice["message"]["tool_calls"]]
    assert "".join(it["function"]["arguments"] for it in pieces) == '{"city": "Oslo"}{}'
    assert ["role" in delta for delta in deltas] == [True] + [False] * (len(deltas) - 1)
    assert {event["id"] for event in events} == {"a"}

    [choice] = (await client.chat(messages=HISTORY, tools=TOOLS, tool_choice="none"))["choices"]
    assert "tool_calls" not in choice["message"]
    assert engine.generations[-1].sampling.grammar is None
    assert "Tells it." not in TOKENIZER.decode(engine.generations[-1].prompt)


async def test_a_models_own_sampling_settings_fill_in_what_a_request_leaves_out(deployment):
    engine = ScriptedEngine(lambda *_: "Hi")
    engine.card = replace(engine.card, sampling_defaults={"temperature": 0.6, "top_p": 0.95, "top_k": 20})
    client, without = await deployment.whole(engine), await deployment.gateway(generation_config=False)

    async def used(client, **body):
        await (client.ask(**body) if "prompt" in body else client.chat(**body))
        sampling = engine.generations[-1].sampling
        return sampling.temperature, sampling.top_p, sampling.top_k

    assert await used(client) == await used(client, model="scripted", prompt="Hi") == (0.6, 0.95, 20)
    assert await used(client, temperature=0, top_p=None) == (0, 0.95, 20)
    assert await used(client, top_p=0) == (0.6, 1, 1)
    assert await used(client, prompt="Hi", task="infobench") == (0.7, 0.95, 20)
    assert await used(client, temperature=1, top_p=1, top_k=-1) == await used(without) == (1, 1, 0)
