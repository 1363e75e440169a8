"""The remote engine against llama.cpp's own server, which is $LLAMA_SERVER or else llama-server on PATH."""

import asyncio
import json
import os
import re
import subprocess

import openai
import pytest

from headrace.messages import Sampling
from headrace.requests.constraints.gbnf import gbnf_of_choices, gbnf_of_regex
from headrace.schemas.nearest import nearest_of_each
from headrace_worker.engine.interface import EngineConfig, Generation
from headrace_worker.engine.loading.locate import locate
from headrace_worker.engine.remote.discovery import discover
from headrace_worker.engine.remote.engine import RemoteEngine
from rig.gguf import run_llama_cpp, write_gguf
from rig.schemas import REAL_SCHEMAS
from rig.stack import HEADRACE, MODEL, PATIENCE, Gateway, Stack, clean_environment, flags, free_port, needed, until
from rig.tokens import Tokens

KEY = "sk-very-secret"
# The model's own template has no place for tools, so llama.cpp drops them. With this one it shows them.
TOOL_TEMPLATE = """\
{% if tools %}<|im_start|>system
Call one of these between <tool_call> tags if it helps: {{ tools | tojson }}<|im_end|>
{% endif %}
{% for it in messages %}<|im_start|>{{ "user" if it.role == "tool" else it.role }}
{{ it.content or "" }}{% for call in it.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
CITY = {"$defs": {"City": {"enum": ["Paris", "Rome"]}}, "properties": {"city": {"$ref": "#/$defs/City"}}}
WEATHER = {"name": "weather", "parameters": {"type": "object", "required": ["city"], **CITY}}


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    write_gguf(locate(MODEL, None, folder).folder, whole := folder / "whole.gguf")
    run_llama_cpp("llama-quantize", whole, file := folder / "model.gguf", "Q8_0", 1)  # for faster prompt reading
    whole.unlink()
    yield file
    file.unlink()


def start_llama(stack, gguf, **own):
    program, port = os.environ.get("LLAMA_SERVER") or needed("llama-server"), free_port()
    settings = {"model": gguf, "alias": MODEL, "host": "127.0.0.1", "port": port, "api_key": KEY}
    settings |= {"threads": 1, "ctx_size": 1024, "parallel": 1, "warmup": False}
    return stack.run("llama", [program, *flags(settings | own)], f"http://127.0.0.1:{port}", Gateway).ready()


@pytest.fixture(scope="module")
def llama(tmp_path_factory, gguf):
    with Stack(tmp_path_factory.mktemp("llama")) as stack:
        yield start_llama(stack, gguf)


def front(llama, **settings):
    return {"engine": "remote", "upstream_url": f"{llama.url}/v1", "upstream_key": KEY, "tasks": "chat"} | settings


async def load(llama, tokenizer):
    config = EngineConfig(MODEL, upstream_url=f"{llama.url}/v1", upstream_key=KEY, upstream_tokenizer=tokenizer)
    return RemoteEngine(config, await discover(config))


async def drain(deltas):
    return [delta async for delta in deltas]


def text_of(deltas):
    return "".join(delta.text for delta in deltas)


async def test_with_the_tokenizer_through_a_restart_and_an_abort(llama):
    engine = await load(llama, "auto")
    assert (engine.card.stand_in, engine.card.context) == (False, 1024)
    prompt = engine.tokenizer.encode("1, 2, 3, 4, 5,")

    deltas = Tokens(engine, Generation(prompt, Sampling(max_tokens=900, temperature=0, logprobs=2, stop=(" 11",))))
    begun = [await anext(deltas)]  # the loop stands still from here to the kill, which so comes in mid-reply
    llama.restart()
    tokens = begun + await drain(deltas)
    assert (text_of(tokens), tokens[-1].finish) == (" 6, 7, 8, 9, 10,", "stop")
    assert engine.tokenizer.decode([it.logprob.top[0][0] for it in tokens]) == " 6, 7, 8, 9, 10, 11"

    deltas = Tokens(engine, Generation(prompt, Sampling(max_tokens=900, ignore_eos=True)))
    await anext(deltas)
    cancelled = llama.output.count("cancel task")
    deltas.close()
    await until(lambda: llama.output.count("cancel task") > cancelled, "the server to drop the request")

    schema = {"enum": ["wheel", "sluice"]}
    reply = await drain(Tokens(engine, Generation(prompt, Sampling(max_tokens=20, json_schema=schema))))
    assert json.loads(text_of(reply)) in schema["enum"]
    engine.close()
    await asyncio.sleep(0)


async def test_without_the_tokenizer_a_chat_is_continued(llama):
    engine = await load(llama, "none")
    chat = engine.tokenizer.render([{"role": "user", "content": "What is the capital of France?"}])
    prompt = engine.tokenizer.encode(chat, add_special=False)
    sampling = Sampling(max_tokens=7, temperature=0)
    whole = await drain(Tokens(engine, Generation(prompt, sampling)))
    begun = whole[:3]
    resumed = Generation(prompt, sampling, so_far={0: [it.token for it in begun]}, said={0: text_of(begun)})
    rest = await drain(Tokens(engine, resumed))
    assert text_of(whole) == text_of(begun + rest) == "The capital of France is Paris."
    assert rest[-1].usage.prompt_tokens == whole[-1].usage.prompt_tokens
    engine.close()
    await asyncio.sleep(0)


async def test_translated_regexes_hold_the_reply(llama):
    engine = await load(llama, "auto")
    regexes = [
        r"^\d{3}-[A-F\d]{2,4}$",
        r'(é|世界)"\\[^\W\da-y]\.?\n',
        r"(x|)(ab?){2}c{0}[]^-]\S.",
        r"(a|bc){9}d{0,1999}",
    ]
    grammars = {it: gbnf_of_regex(it) for it in regexes} | {r'a"b|c\\ü': gbnf_of_choices(['a"b', "c\\ü"])}
    for regex, gbnf in grammars.items():
        sampling = Sampling(max_tokens=24, temperature=0, gbnf=gbnf)
        reply = await drain(Tokens(engine, Generation(engine.tokenizer.encode("Once upon a"), sampling)))
        assert re.fullmatch(regex, text_of(reply), re.ASCII), gbnf
    engine.close()
    await asyncio.sleep(0)


async def test_it_follows_real_schemas(llama):
    engine = await load(llama, "auto")
    for nearest in nearest_of_each(REAL_SCHEMAS):
        sampling = Sampling(max_tokens=1, temperature=0, json_schema=nearest.schema)
        reply = await drain(Tokens(engine, Generation(engine.tokenizer.encode("Once upon a"), sampling)))
        assert text_of(reply).startswith("{"), nearest.schema  # it ignores a schema whose grammar it cannot parse
    engine.close()
    await asyncio.sleep(0)


@pytest.mark.parametrize(("tools", "tokenizer"), [("passed on", "none"), ("described", "auto")])
def test_a_tool_loop(llama, gguf, needs_redis, stack, tmp_path, tools, tokenizer):
    if tools == "passed on":
        (template := tmp_path / "tools.jinja").write_text(TOOL_TEMPLATE)
        llama = start_llama(stack, gguf, chat_template_file=template)
    serve = stack.serve(**front(llama, upstream_tokenizer=tokenizer)).ready()
    assert f"tools are {tools}" in serve.output

    # llama.cpp lets text precede even a required call, and a model this small only makes one after an example.
    example = {"id": "0", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
    messages = [
        {"role": "user", "content": "What is the weather in Rome?"},
        {"role": "assistant", "tool_calls": [example]},
        {"role": "tool", "tool_call_id": "0", "content": "It is 31 degrees in Rome."},
        {"role": "assistant", "content": "Rome has 31 degrees."},
        {"role": "user", "content": "What is the weather in Paris?"},
    ]
    asked = {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 120}
    asked["tools"] = [{"type": "function", "function": WEATHER}]
    with openai.OpenAI(base_url=f"{serve.url}/v1", api_key="none", timeout=PATIENCE, max_retries=0) as client:
        [choice] = client.chat.completions.create(**asked, tool_choice="required").choices
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
        assert json.loads(call.function.arguments) == {"city": "Paris"}

        chunks = client.chat.completions.create(**asked, tool_choice="required", stream=True)
        pieces = [piece for chunk in chunks for piece in chunk.choices[0].delta.tool_calls or ()]
        assert "".join(piece.function.arguments or "" for piece in pieces) == call.function.arguments

        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees in Paris."}]
        [auto] = client.chat.completions.create(**asked).choices
        assert auto.message.content or auto.message.tool_calls[0].function.name == "weather"
        [last] = client.chat.completions.create(**asked, tool_choice="none").choices
        assert "23" in last.message.content


@pytest.mark.parametrize("tokenizer", ["auto", "none"])
def test_run_with_choices(llama, needs_redis, tmp_path, tokenizer):
    (tmp_path / "in.csv").write_text("country\nFrance\nItaly\n")
    asked = ["--template", "What is the capital of {country}?", "--choices", "Paris,Rome", "--temperature", "0"]
    settings = flags(front(llama, model=MODEL, upstream_tokenizer=tokenizer))
    command = [*HEADRACE, "run", "in.csv", "-o", "out.jsonl", *asked, *settings]
    done = subprocess.run(command, cwd=tmp_path, env=clean_environment(), capture_output=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    assert [json.loads(it)["answer"] for it in (tmp_path / "out.jsonl").read_text().splitlines()] == ["Paris", "Rome"]
