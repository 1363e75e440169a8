"""The remote engine against llama.cpp's own server, which is $LLAMA_SERVER or else llama-server on PATH."""

import asyncio
import json
import os

import pytest

from headrace.messages import Sampling
from headrace_worker.engine.interface import EngineConfig, Generation
from headrace_worker.engine.loading.locate import locate
from headrace_worker.engine.remote.discovery import discover
from headrace_worker.engine.remote.engine import RemoteEngine
from rig.gguf import write_gguf
from rig.stack import MODEL, Gateway, Stack, flags, free_port, needed, until
from rig.tokens import Tokens

KEY = "sk-very-secret"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    program = os.environ.get("LLAMA_SERVER") or needed("llama-server")
    folder, port = tmp_path_factory.mktemp("llama"), free_port()
    write_gguf(locate(MODEL, None, folder).folder, gguf := folder / "model.gguf")
    settings = {"model": gguf, "alias": MODEL, "host": "127.0.0.1", "port": port, "api_key": KEY}
    settings |= {"threads": 1, "ctx_size": 1024, "parallel": 1, "warmup": False}
    with Stack(folder) as stack:
        yield stack.run("llama", [program, *flags(settings)], f"http://127.0.0.1:{port}", Gateway).ready()
    gguf.unlink()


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
