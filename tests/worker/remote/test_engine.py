"""The remote engine against a mock server."""

import asyncio
import logging

import httpx
import pytest

from headrace.messages import Sampling, Usage
from headrace_worker.engine.interface import UNNAMED, EngineConfig, EngineError, Generation, LoadError
from headrace_worker.engine.remote import traffic
from headrace_worker.engine.remote.discovery import discover
from headrace_worker.engine.remote.engine import STRIKES, RemoteEngine
from headrace_worker.engine.remote.server import Failure, Server, retry_after
from rig.schemas import holding
from rig.stack import until
from rig.tokens import Tokens
from rig.upstream import MODEL, PROMPT_TOKENS, TEXT, Fault, encode, write_tokenizer

KEY = "sk-very-secret"
WAYS = [("vllm", True), ("sglang", True), ("llamacpp", False), ("other", True)]  # each can be continued


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(traffic, "FIRST_WAIT", 0.002)
    monkeypatch.setattr(traffic, "LONGEST_WAIT", 0.02)


@pytest.fixture
async def load(tmp_path):
    engines = []

    async def load(server, tokenizer=True, **settings):
        own = {"model": MODEL, "upstream_tokenizer": write_tokenizer(tmp_path) if tokenizer else "none"}
        config = EngineConfig(engine="remote", upstream_url=server.url, **own | settings)
        engines.append(RemoteEngine(config, await discover(config)))
        return engines[-1]

    yield load
    for engine in engines:
        engine.close()
    await asyncio.sleep(0)


def start(engine, prompt="Count:", priority=0, so_far=None, said=None, **sampling):
    tokens = engine.tokenizer.encode_instruction(prompt)
    settings = Sampling(**{"max_tokens": 100} | sampling)
    return Tokens(engine, Generation(tokens, settings, so_far=so_far, said=said or {}, priority=priority))


async def drain(deltas):
    return [delta async for delta in deltas]


def text_of(deltas, choice=0):
    return "".join(delta.text for delta in deltas if delta.choice == choice)


async def test_a_schema_that_the_server_refuses_is_sent_again_as_its_structure(serve, load):
    server = serve("sglang")
    engine, schema = await load(server), holding({"type": "string", "pattern": "a"})
    server.faults.append(Fault(400, {"message": "unsupported keyword"}))
    assert text_of(await drain(start(engine, json_schema=schema))) == TEXT
    sent = [it["response_format"]["json_schema"]["schema"] for it in server.requests]
    assert sent == [schema, holding({"type": "string"})]

    server.faults.extend([Fault(400, {"message": "still no"})] * 2)
    with pytest.raises(EngineError, match="still no"):
        await drain(start(engine, json_schema=schema))


async def test_each_choice_is_a_request_with_a_seed_of_its_own(serve, load):
    server = serve("vllm")
    engine = await load(server)
    deltas = await drain(start(engine, n=3, seed=5))
    assert [text_of(deltas, choice) for choice in range(3)] == [TEXT] * 3
    assert [delta.token for delta in deltas if delta.choice == 1] == [*encode(TEXT), None]  # the mock has no end token
    await drain(start(engine, seed=5))
    *seeds, again = (request["seed"] for request in server.requests)
    assert len(set(seeds)) == 3 and again in seeds


async def test_a_server_is_sent_only_the_fields_that_it_honours(serve, load):
    llama, other = serve("llamacpp"), serve("other")
    await drain(start(await load(llama), repetition_penalty=1.2))
    assert {"repeat_penalty": 1.2, "top_k": -1, "min_p": 0}.items() <= llama.requests[0].items()
    engine = await load(other)
    await drain(start(engine))
    assert not other.requests[0].keys() & {"top_k", "min_p", "ignore_eos", "repetition_penalty", "cache_salt"}
    with pytest.raises(EngineError, match="top_k"):
        await drain(start(engine, top_k=3))


@pytest.mark.parametrize(("kind", "tokenizer"), WAYS)
@pytest.mark.parametrize(("stop", "whole"), [((), TEXT), (("three f", "twox"), "one two\u2028")])
async def test_a_reply_that_breaks_off_anywhere_is_continued(serve, load, kind, tokenizer, stop, whole):
    server = serve(kind)
    engine = await load(server, tokenizer)
    for cut in (0, 2, 6, 11):
        server.faults.append(Fault(after=cut))
        deltas = await drain(start(engine, stop=stop))
        assert (text_of(deltas), deltas[-1].finish) == (whole, "stop")
        assert stop or server.requests[-1]["max_tokens"] == 100 - cut


@pytest.mark.parametrize("last", [{"token_ids": [0]}, {"token_ids": [0], "text": "!", "finish_reason": "stop"}])
async def test_an_end_token_goes_out_only_with_the_finish(serve, load, last):
    server = serve("vllm")
    engine = await load(server)
    server.faults.append(Fault(after=2, body={"choices": [last]}))
    third = (await drain(start(engine)))[2]
    assert (third.token, third.finish) == ((0, "stop") if "finish_reason" in last else (encode("e")[0], None))


async def test_tokens_whose_text_was_held_back_are_not_generated_again(serve, load):
    server = serve("vllm")
    rest = await drain(start(await load(server), stop=("tx",), so_far={0: encode("one t")}, said={0: "one "}))
    assert "one " + text_of(rest) == TEXT and server.requests[0]["prompt"][-5:] == encode("one t")


@pytest.mark.parametrize(("kind", "tokenizer"), WAYS)
async def test_another_worker_continues_from_tokens_and_text(serve, load, kind, tokenizer):
    engine = await load(serve(kind), tokenizer)
    begun = (await drain(start(engine)))[:5]
    rest = await drain(start(engine, max_tokens=9, so_far={0: [it.token for it in begun]}, said={0: text_of(begun)}))
    assert (text_of(begun + rest), rest[-1].finish, rest[-1].usage.completion_tokens) == (TEXT[:9], "length", 9)


async def test_a_stop_string_is_found_across_the_seam(serve, load):
    engine = await load(serve("other"))
    rest = await drain(start(engine, stop=("e tw",), so_far={0: [UNNAMED] * 2}, said={0: "one "}))
    assert (text_of(rest), rest[-1].finish) == ("", "stop")


@pytest.mark.parametrize(
    ("kind", "thought", "sampling", "whole"),
    [
        ("other", "", {}, TEXT),
        ("vllm", "", {"json_schema": {}}, TEXT),
        ("vllm", "Hm.", {"keep_special": True}, f"<think>Hm.</think>{TEXT}"),
    ],
)
async def test_a_reply_that_cannot_be_continued_is_given_only_whole(serve, load, kind, thought, sampling, whole):
    server = serve(kind)
    engine = await load(server, tokenizer=False)
    server.thought = thought
    server.faults.append(Fault(after=9))
    [delta] = await drain(start(engine, **sampling))
    assert (delta.text, delta.finish, delta.usage.prompt_tokens) == (whole, "stop", PROMPT_TOKENS)
    assert server.requests[0] == server.requests[1]


async def test_logprobs_name_their_tokens_and_keep_to_the_number_asked(serve, load):
    engine = await load(serve("vllm"))
    *deltas, last = await drain(start(engine, max_tokens=3, logprobs=1))
    assert [(it.logprob.token, it.logprob.top) for it in deltas] == [(token, [(0, -1.0)]) for token in encode("one")]
    assert last.usage == Usage(len(engine.tokenizer.encode_instruction("Count:")), 3)


async def test_requests_are_bounded_go_by_priority_and_hang_up_on_abort(serve, load):
    server = serve("vllm")
    engine = await load(server, upstream_concurrency=2)
    server.faults.extend([Fault(after=1, stall=True)] * 2)
    first, second = start(engine), start(engine)
    await anext(first), await anext(second)
    low, gone, high = (start(engine, priority=rank, max_tokens=10 + rank) for rank in (2, 1, 0))
    await until(lambda: engine.figures()["waiting"] == 3, "three to wait")
    assert len(server.requests) == 2 and engine.kv_cache_full(0)
    gone.close()
    first.close()
    await drain(low), await drain(high)
    assert [request["max_tokens"] for request in server.requests[2:]] == [10, 12]
    second.close()
    await until(lambda: len(server.hung_up) == 2 and engine.figures()["running"] == 0, "both to hang up")


async def test_a_429_holds_back_every_request_for_as_long_as_it_says(serve, load):
    server = serve("vllm")
    engine = await load(server)
    server.faults.extend([Fault(429, headers={"Retry-After": "0.4"}), *[Fault(429)] * 3 * STRIKES])
    first = start(engine)
    await until(lambda: engine.figures()["upstream_retries"], "the 429")
    assert [text_of(await drain(deltas)) for deltas in (start(engine), first)] == [TEXT, TEXT]
    assert server.times[1] - server.times[0] >= 0.4


@pytest.mark.parametrize(
    ("header", "seconds"), [("2", 2), ("Thu, 01 Jan 1970 00:01:10 GMT", 10), ("", 0), ("nan", 0), ("1e9", 3600)]
)
def test_retry_after(header, seconds):
    assert retry_after(header, now=60) == seconds


@pytest.mark.parametrize("status", [401, 404, 500, 503])
async def test_no_job_fails_while_the_server_fails_every_request(serve, load, caplog, status):
    caplog.set_level(logging.DEBUG)
    server = serve("vllm")
    engine = await load(server, upstream_key=KEY)
    server.faults.append(Fault(after=4, then_down=status))
    answer = asyncio.create_task(drain(start(engine)))
    await until(lambda: len(server.turned_away) > 3 * STRIKES, "many failures")
    figures = engine.figures()
    assert str(status) in figures["upstream"] and engine.kv_cache_full(0)
    server.down = None
    assert text_of(await answer) == TEXT
    assert engine.figures()["upstream"] == "up" and KEY not in f"{figures}{caplog.text}"


async def test_a_server_may_start_late_and_restart(serve, load, caplog):
    server = serve("vllm")
    server.stop()
    loading = asyncio.create_task(load(server))
    await until(lambda: "waiting for it" in caplog.text, "the first try")
    server = serve("vllm", server.server_port)
    engine = await loading
    server.stop()
    answer = asyncio.create_task(drain(start(engine)))
    await until(lambda: "ConnectError" in engine.figures()["upstream"], "the outage")
    serve("vllm", server.server_port)
    assert text_of(await answer) == TEXT


@pytest.mark.parametrize(
    "fault",
    [
        Fault(500),
        Fault(after=0, body={"error": {"code": 500, "message": KEY}}),
        Fault(after=0, body={"choices": [{"finish_reason": "abort"}]}),
        Fault(after=0, body={"choices": KEY}),
    ],
)
async def test_a_prompt_that_a_healthy_server_keeps_failing_fails(serve, load, fault):
    server = serve("vllm")
    engine = await load(server)
    server.faults.extend([fault] * (STRIKES - 1) + [Fault(after=1)] + [fault] * (STRIKES - 2))
    assert text_of(await drain(start(engine))) == TEXT  # progress wipes the slate
    server.faults.extend([fault] * STRIKES)
    with pytest.raises(EngineError, match="for this prompt alone") as failure:
        await drain(start(engine))
    assert KEY not in str(failure.value)


async def test_a_silent_request_is_repeated(serve, load):
    server = serve("vllm")
    engine = await load(server, upstream_timeout_seconds=0.5)
    server.faults.append(Fault(after=3, stall=True))
    assert text_of(await drain(start(engine))) == TEXT


async def test_a_refusal_is_passed_on_at_once_without_the_key(serve, load):
    server = serve("vllm")
    engine = await load(server, upstream_key=KEY)
    server.faults.append(Fault(400, {"error": {"message": f"too long for {KEY}"}}))
    with pytest.raises(EngineError, match=r"400: too long for \*\*\*$"):
        await drain(start(engine))
    assert len(server.requests) == 1


async def test_a_length_that_may_not_fit_is_left_to_the_server(serve, load):
    server = serve("vllm")
    engine = await load(server, tokenizer=False)
    server.faults.append(Fault(400))
    assert text_of(await drain(start(engine, max_tokens=500))) == TEXT
    assert [request["max_tokens"] for request in server.requests] == [500, None]


async def test_a_chat_that_the_server_finds_too_long_is_tried_once_with_no_limit(serve, load):
    server = serve("sglang")
    engine = await load(server, tokenizer=False)
    too_long = Fault(400, {"message": "Requested token count exceeds the model's maximum context length."})
    server.faults.extend([too_long] * 3)
    with pytest.raises(EngineError, match="maximum context length"):
        await drain(start(engine))
    assert text_of(await drain(start(engine))) == TEXT
    assert [request["max_tokens"] for request in server.requests] == [100, None] * 2


async def test_the_limit_is_lowered_to_the_servers_real_context(serve, load):
    server = serve("vllm")
    engine = await load(server)
    server.context = (prompt := len(engine.tokenizer.encode_instruction("Count:"))) + 6
    server.faults.extend([Fault(), Fault(after=2)])
    deltas = await drain(start(engine))
    assert (text_of(deltas), deltas[-1].finish) == (TEXT[:6], "length")
    assert [request["max_tokens"] for request in server.requests] == [100, 6, 4]

    server.context = prompt
    with pytest.raises(EngineError, match=f"context length is {prompt}"):
        await drain(start(engine))
    assert len(server.requests) == 4


@pytest.mark.parametrize(
    ("message", "limits"),
    [
        ("max_tokens=100 cannot be greater than max_model_len=90.", [100, 67, 51, 25]),
        ("This exceeds the context window.", [100, 50, 25, 12]),
    ],
)
async def test_the_limit_falls_until_the_server_takes_it(serve, load, message, limits):
    server = serve("vllm")
    engine = await load(server)
    server.faults.extend([Fault(400, {"message": message})] * 3)
    await drain(start(engine))
    assert [request["max_tokens"] for request in server.requests] == limits


async def test_a_tokenizer_is_used_only_if_the_server_agrees_with_it(serve, load, tmp_path):
    server = serve("vllm")
    auto = {"model": write_tokenizer(tmp_path), "upstream_model": MODEL, "upstream_tokenizer": "auto"}
    agreed = (await load(server, **auto)).card
    server.miscount = 3
    other = (await load(server, **auto)).card
    assert (agreed.stand_in, other.stand_in, agreed.context) == (False, True, 512)
    assert agreed.revision != other.revision
    with pytest.raises(LoadError, match=r"counts \d+ tokens.*--upstream-tokenizer"):
        await load(server)


async def test_a_wrong_key_or_model_stops_the_start(serve, load):
    server = serve("vllm")
    server.key = KEY
    with pytest.raises(LoadError, match=r"^the upstream server answered 401; check --upstream-key$"):
        await load(server, upstream_key="sk-another")
    with pytest.raises(LoadError, match=f"--upstream-model: {MODEL}"):
        await load(server, upstream_key=KEY, upstream_model="absent")


@pytest.mark.parametrize("status", [200, 400])
async def test_a_reply_that_goes_on_and_on_is_not_read_to_its_end(status):
    megabytes = iter(range(64))

    async def body():
        for _ in megabytes:
            yield b"x" * (1 << 20)

    server = Server(EngineConfig(MODEL, upstream_url="http://127.0.0.1/v1"))
    server._client._transport = httpx.MockTransport(lambda _: httpx.Response(status, content=body()))
    server._client._mounts = {}  # any proxies of the environment
    with pytest.raises(Failure):
        await server.models()
    await server.close()
    assert next(megabytes, None)
