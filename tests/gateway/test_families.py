"""Reasoning and tool calls in each family's own form: in prompts, in grammars, and in replies."""

import json
import random

import jsonschema
import openai
import pytest
from msgspec.structs import replace

from headrace.families import CALLS, thought_in
from headrace.protocols.openai.requests import parse
from headrace.requests.chat_template import render
from headrace.requests.constraints.grammar import calling_of, grammar_of, texts_of
from headrace.requests.events import ChoiceReader, End, Reasoning, Text, ToolCall
from headrace.requests.request import Forms
from headrace.requests.tool_turns import tool_use_of
from rig.families import ARGUMENTS, END, FAMILIES, SpeakingEngine, allows, matcher_of, tokenizer_of

STRING = {"type": "string"}
PROPERTIES = {
    "city": STRING,
    "days": {"type": "integer"},
    "metric": {"type": "boolean"},
    "note": {"anyOf": [STRING, {"type": "null"}]},
    "tags": {"type": "array", "items": STRING},
}
WEATHER = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]
ASKED = [{"role": "user", "content": "Rain?"}]
NAMED = {"type": "function", "function": {"name": "now"}}

each_family = pytest.mark.parametrize("name", CALLS)


def request_of(**fields):
    return parse(json.dumps({"messages": ASKED} | fields).encode())


def prepared(tokenizer, **fields):
    """A request's grammar, and a function that reads the pieces of a reply to it."""
    request = request_of(**fields)
    calling, thinking = calling_of(request, tokenizer), render(tokenizer, request).thinking
    forms = Forms(thought=thought_in(tokenizer.vocabulary.chat_template) or "think", hidden=tokenizer.reply_markers)
    if calling:
        forms = replace(forms, call=calling.form, texts=texts_of(calling))

    def read(*pieces):
        calls = "never" if not calling else "instead" if request.format else "anywhere"
        reader, called = ChoiceReader(thinking, calls, forms=forms), []
        events = [it for piece in pieces for it in reader.read(piece)] + reader.read("", end=End("stop"))
        for call in (it for it in events if isinstance(it, ToolCall)):
            called += [[call.name, ""]] if call.name else []
            called[call.index][1] += call.arguments
        texts = ("".join(it.text for it in events if isinstance(it, kind)) for kind in (Reasoning, Text))
        return *texts, called, events[-1].cause

    return grammar_of(request, tokenizer, calling, thinking), read


async def answer(client, **body):
    """The reasoning, content, calls and finish reason that OpenAI's client gets, which must be alike in a stream."""
    body = {"model": "scripted", "messages": ASKED} | body
    async with openai.AsyncOpenAI(base_url=f"{client.base_url}/v1", api_key="none", max_retries=0) as api:
        whole = await api.chat.completions.create(**body)
        async with api.chat.completions.stream(**body | {"tools": openai.omit}, extra_body=body) as stream:
            await stream.until_done()
    found = [
        (
            getattr(choice.message, "reasoning_content", ""),
            choice.message.content or "",
            [(it.function.name, json.loads(it.function.arguments)) for it in choice.message.tool_calls or ()],
            choice.finish_reason,
        )
        for [choice] in (whole.choices, stream.current_completion_snapshot.choices)
    ]
    assert found[0] == found[1]
    return found[0]


@each_family
async def test_a_reply_in_its_familys_form_reaches_the_client_in_its_parts(deployment, name):
    family = FAMILIES[name]
    engine = SpeakingEngine(tokenizer_of(family))
    client, thought = await deployment.whole(engine), "Hm." if family.thought else ""
    calls = [("weather", ARGUMENTS), ("now", {})][: 1 + family.parallel]

    async def check(reply, expected, **body):
        engine.reply = family.thought + reply
        assert await answer(client, **body) == (thought, *expected)
        grammar = engine.generations[-1].sampling.grammar
        assert allows(engine.tokenizer, grammar, engine.reply) if body else grammar is None

    await check(family.header + "It is 4 < [5].", ("It is 4 < [5].", [], "stop"))
    await check(family.header + "4<|stray|>2" + family.markers.split()[-1], ("42", [], "stop"))
    await check(family.header + '{"name": "Bo"}', ('{"name": "Bo"}', [], "stop"), tools=TOOLS)
    await check(family.calls, ("", calls, "tool_calls"), tools=TOOLS)
    await check(family.calls, ("", calls, "tool_calls"), tools=TOOLS, tool_choice="required")
    if name != "llama":
        preface = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant" if family.header else "Wait.\n"
        await check(preface + family.calls, ("Wait.", calls, "tool_calls"), tools=TOOLS)
    both, said = {"tools": TOOLS, "response_format": {"type": "json_object"}}, '{"name": "now", "parameters": {}}'
    await check(family.header + said, (said, [], "stop"), **both)
    await check("<|python_tag|>" * (name == "llama") + family.calls, ("", calls, "tool_calls"), **both)


@each_family
@pytest.mark.parametrize("markers", ["special", "added", "text"])
def test_a_grammar_allows_the_familys_form_and_holds_it_to_the_request(name, markers):
    family = FAMILIES[name]
    tokenizer, text = tokenizer_of(family, markers), family.header + "yes"
    if markers == "text" and (name == "llama" or not family.tools):  # the template alone does not show its training
        assert tool_use_of(tokenizer) is None
        return
    assert tool_use_of(tokenizer).form == name
    wrong = [family.calls.replace(*it) for it in [("weather", "other"), ("city", "town"), ("2", "x")]]
    cases = [
        ({"tools": TOOLS}, [text, family.calls], wrong),
        ({"tools": TOOLS, "tool_choice": "required"}, [family.calls], [text, *wrong]),
        ({"tools": TOOLS, "tool_choice": NAMED}, [], [text, family.calls]),
        ({"tools": TOOLS, "parallel_tool_calls": False}, [text], [family.calls] * family.parallel),
        ({"guided_choice": ["yes", "no"]}, [text], [text + "!", family.calls]),
    ]
    for fields, allowed, barred in cases:
        grammar, _ = prepared(tokenizer, **fields)
        for thought in {"", family.thought}:
            assert [it for it in allowed + barred if allows(tokenizer, grammar, thought + it)] == allowed


@each_family
def test_a_reply_is_read_alike_however_it_is_cut_and_wherever_it_ends(name):
    family, chance = FAMILIES[name], random.Random(0)
    _, read = prepared(tokenizer_of(family), tools=TOOLS)
    parts = [*family.markers.split(), family.thought, family.calls, family.header, *'\n <[{}":,\\a']
    texts = [(family.thought + family.calls)[:end] for end in range(len(family.thought + family.calls) + 1)]
    for text in texts + ["".join(chance.choices(parts, k=8)) for _ in range(300)]:
        cut = chance.randint(0, len(text))
        assert read(text) == read(*text) == read(text[:cut], text[cut:])
    assert read(family.calls[: family.calls.index("days")])[-1] == "stop"


NODE = {"type": "object", "properties": {"id": {"type": "number"}, "next": {"$ref": "#/$defs/node"}}}
SCHEMAS = [
    WEATHER,
    {
        "$defs": {"node": NODE, "unit": {"enum": ["c", "cm", "1"], "type": "string"}},
        "properties": {
            "Unit": {"$ref": "#/$defs/unit"},
            "day": {"type": "string", "pattern": "^[0-9]{2}$"},
            "either": {"type": ["integer", "string"]},
            "list": {"$ref": "#/$defs/node"},
            "mode": {"anyOf": [{"const": "on"}, {"type": "null"}]},
            "few": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
        },
        "required": ["day", "mode"],
    },
    {"anyOf": [{"properties": {key: {"const": 1}}, "required": [key], "additionalProperties": False} for key in "ab"]},
    {"properties": {"a key>": {"type": "boolean"}, "again": {"$ref": "#"}}, "required": ["a key>"]},
]


@each_family
@pytest.mark.parametrize("schema", SCHEMAS)
def test_whatever_a_grammar_allows_is_read_as_calls_that_fit_their_schema(name, schema):
    tokenizer, chance = tokenizer_of(FAMILIES[name]), random.Random(0)
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    grammar, read = prepared(tokenizer, tools=[tool], tool_choice="required")
    first, ends = matcher_of(tokenizer, grammar), [tokenizer.encode(it) for it in ('"', "\n</parameter>", "}", "]")]
    for _ in range(20):
        matcher, tokens = first.deep_copy(), []
        while END not in tokens[-1:]:
            allowed = [token for token, is_open in enumerate(matcher.compute_logit_bias()) if is_open]
            assert not matcher.is_error() and len(tokens) < 20_000
            more = [chance.choice([it for it in allowed if it >= END and chance.random() < 0.3] or allowed)]
            if (
                len(allowed) > 99
                and chance.random() < 0.3
                and matcher.validate_tokens(end := chance.choice(ends)) == len(end)
            ):
                more = end  # or free text would go on for ever
            assert more == [END] or matcher.consume_tokens(more)
            tokens += more
        _, text, calls, cause = read(tokenizer.decode_reply(tokens))
        assert (text, cause) == ("", "tool_calls")
        for _, arguments in calls:
            jsonschema.validate(json.loads(arguments), schema)


def earlier(text="wet"):
    calls = [
        {"id": f"call_{it}", "function": {"name": it, "arguments": json.dumps({"key": text})}} for it in ("f1", "f2")
    ]
    turn = {"role": "assistant", "content": "", "reasoning_content": f"Think {text}.", "tool_calls": calls}
    return [*ASKED, turn, *({"role": "tool", "tool_call_id": it["id"], "content": f"Got {text}."} for it in calls)]


@each_family
def test_earlier_turns_reach_the_template_as_it_needs_them(name):
    family = FAMILIES[name]
    tokenizer = tokenizer_of(family)
    prompt = render(tokenizer, request_of(messages=earlier(), tools=TOOLS)).text
    assert "Tells it." in prompt and "<tool_response>" not in prompt
    assert prompt.count("Got wet.") == 2 and ("Think wet." in prompt) == bool(family.thought)
    assert prompt.index("f1") < prompt.index("f2")
    assert (prompt.index("f2") < prompt.index("Got")) == family.parallel

    def markers(text):
        tokens = tokenizer.encode_chat(render(tokenizer, request_of(messages=earlier(text), tools=TOOLS)).text)
        return [it for it in tokens if it >= END]

    assert markers(family.markers) == markers("wet")


@pytest.mark.parametrize(
    ("name", "template", "ending"),
    [
        (
            "gpt-oss",
            None,
            "low(user)Rain?(assistant)<|channel|>analysis<|message|><|end|><|start|>assistant<|channel|>final<|message|>",
        ),
        ("mistral", None, "(assistant)[THINK][/THINK]"),
        ("deepseek-v3", "{# </think> #}<think>\n", "<think>\n\n</think>\n\n"),
        ("deepseek-v3.1", "{{ '</think>' if thinking is defined and not thinking else '<think>' }}", "</think>"),
        ("llama", None, "Rain?(assistant)"),
    ],
)
def test_thinking_can_be_turned_off_with_any_template(name, template, ending):
    tokenizer = tokenizer_of(FAMILIES[name], template=template)
    text, thinking = render(tokenizer, request_of(reasoning_effort="none"))
    assert text.endswith(ending) and thinking == "never"
    assert tokenizer.encode_instruction("Rain?") == tokenizer.encode_chat(text)


def test_a_channel_that_is_not_known_shows_no_header():
    _, read = prepared(tokenizer_of(FAMILIES["gpt-oss"]))
    assert read("<|channel|>commentary to=python code<|message|>1 + 1") == ("", "1 + 1", [], "stop")


@each_family
def test_long_arguments_are_read_whole(name):
    family = FAMILIES[name]
    _, read = prepared(tokenizer_of(family), tools=TOOLS)
    [_, arguments], *_ = read(family.calls.replace("123", "a, {b}: " * 9000, 1))[2]
    assert json.loads(arguments) == ARGUMENTS | {"city": "a, {b}: " * 9000}


def test_text_beside_calls_is_left_out_where_a_template_would_put_it_after_their_results():
    family = FAMILIES["gemma"]
    late = "{% for m in messages if m.tool_calls and m.content %}{{ m.content }}{% endfor %}"
    template = family.template.replace("m.content is string", "not m.tool_calls") + late
    messages = earlier()
    messages[1]["content"] = "Wait."
    prompt = render(tokenizer_of(family, template=template), request_of(messages=messages, tools=TOOLS)).text
    assert "call:f2" in prompt and prompt.endswith("(assistant)")
