"""What a completion's body becomes, and what comes back."""

import asyncio
import threading
from datetime import datetime

import pytest
from msgspec.structs import replace

from headrace.tokenizer import Tokenizer
from headrace_worker.engine.interface import EngineError
from rig.scripted import TOKENIZER, ScriptedEngine, babble
from rig.stack import until

QUESTION = "Which is a planet?\nA. Mars\nB. Paris\nC. Oak\nAnswer:"


def by_prompt(generation, choice):
    prompt = TOKENIZER.decode(generation.prompt)
    if "fail" in prompt:
        raise EngineError("it broke")
    return "The answer is Mars" if "planet" in prompt else babble(generation, choice)


async def test_a_mixed_list_is_routed_and_answered_in_order(deployment, graph):
    client = await deployment.whole(ScriptedEngine(by_prompt))
    reply = await client.post("/completions", json={"prompt": ["Write a poem.", graph, QUESTION], "max_tokens": 20})
    answer = reply.json()
    assert reply.headers["x-request-id"] == answer["id"]
    assert [(it["index"], it["task"]) for it in answer["choices"]] == [(0, "infobench"), (1, "graph"), (2, "mmlu")]
    poem, path, letter = answer["choices"]
    assert (len(poem["text"]), poem["pass"]) == (len(poem["text"].strip()), "draft")
    assert "9" in path["text"]
    assert (letter["text"], letter["votes"]) == ("The answer is (A)", {"A": 4})


async def test_a_named_model_is_never_routed(deployment, graph):
    engine = ScriptedEngine()
    client = await deployment.whole(engine)
    answer = await client.ask(model="scripted", prompt=graph, unknown_field=1, stop=None, suffix=None)
    [choice] = answer["choices"]
    assert (choice["task"], len(choice["text"]), choice["finish_reason"]) == ("completion", 16, "length")
    assert list(engine.generations[0].prompt) == TOKENIZER.encode(graph)
    assert answer["usage"]["total_tokens"] == len(graph) + 16


async def test_sampling_fields_reach_the_engine(deployment):
    engine = ScriptedEngine()
    client = await deployment.whole(engine)
    same = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "presence_penalty": 1, "frequency_penalty": -1}
    same |= {"repetition_penalty": 1.2, "ignore_eos": True, "seed": 5.0, "n": 2}
    same |= {"min_tokens": 2, "stop_token_ids": (7,), "include_stop_str_in_output": True}
    await client.ask(
        model="scripted", prompt=[[1, 2], [3]], max_completion_tokens=3, logit_bias={"9": -5}, stop="x", **same
    )
    assert sorted(list(it.prompt) for it in engine.generations) == [[1, 2], [3]]
    for generation in engine.generations:
        sampling = generation.sampling
        assert {name: getattr(sampling, name) for name in same} == same
        assert (sampling.max_tokens, sampling.logit_bias, sampling.stop) == (3, {9: -5}, ("x",))


async def test_a_seed_is_drawn_once_for_a_request(deployment):
    client = await deployment.whole()
    first, second = [await client.ask(model="scripted", prompt=["a", "b"]) for _ in range(2)]
    assert first["choices"][0]["text"] == first["choices"][1]["text"] != second["choices"][0]["text"]


async def test_a_request_overrides_a_task_but_only_lowers_its_length(deployment):
    engine = ScriptedEngine(by_prompt)
    client = await deployment.whole(engine, infobench_max_tokens=12)

    async def first_call(**body):
        engine.generations.clear()
        await client.ask(**body)
        call = engine.generations[0]
        return call.sampling.n, call.sampling.temperature, call.sampling.max_tokens, call.speculate

    fixed = QUESTION.replace("Oak", "both A and B")  # its options keep their order, so one call has all the samples
    assert await first_call(prompt=fixed, max_tokens=2048) == (5, 0.3, 50, False)
    assert TOKENIZER.decode(engine.generations[0].prompt) == f"[user]{fixed}[assistant]"
    assert await first_call(prompt=fixed, max_tokens=20, samples=3, temperature=0, speculate=True) == (
        3,
        0,
        20,
        True,
    )
    assert await first_call(prompt="Write.") == (1, 0.7, 12, True)
    assert len(engine.generations) == 2
    assert await first_call(prompt="Write.", refine=False, speculate=False) == (1, 0.7, 12, False)
    assert len(engine.generations) == 1
    assert "probabilities" in (await client.ask(prompt=QUESTION, method="score"))["choices"][0]


async def test_n_on_a_routed_task_gives_choices_that_differ_and_repeat(deployment, graph):
    client = await deployment.whole()
    body = {"prompt": ["Write.", graph], "n": 3, "seed": 1, "max_tokens": 12, "refine": False}
    first, again = (await client.ask(**body))["choices"], (await client.ask(**body))["choices"]
    assert first == again
    assert [(it["index"], it["task"]) for it in first] == list(enumerate(["infobench"] * 3 + ["graph"] * 3))
    assert len({it["text"] for it in first[:3]}) == 3


async def test_echo_has_every_prompt_token_in_each_choice(deployment):
    client = await deployment.whole(ScriptedEngine(lambda *_: "xy"))
    answer = await client.ask(model="scripted", prompt=[[97, 98, 99]], echo=True, logprobs=1, max_tokens=1, n=2)
    for choice in answer["choices"]:
        logprobs = choice["logprobs"]
        assert (choice["text"], logprobs["tokens"], logprobs["text_offset"]) == ("abcx", list("abcx"), [0, 1, 2, 3])
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        assert [{t: p} for t, p in zip("abcx", logprobs["token_logprobs"], strict=True)][1:] == logprobs[
            "top_logprobs"
        ][1:]
    scored = await client.ask(model="scripted", prompt="abc", echo=True, logprobs=0, max_tokens=0)
    assert scored["choices"][0]["logprobs"]["tokens"] == list("abc")


async def test_one_prompt_of_a_list_fails_alone(deployment):
    client = await deployment.whole(ScriptedEngine(by_prompt))
    good, bad = (await client.ask(model="scripted", prompt=["fine", "fail"]))["choices"]
    assert ("error" in good, bad["error"], bad["finish_reason"]) == (False, "it broke", "error")

    reply = await client.post("/v1/completions", json={"model": "scripted", "prompt": "fail"})
    assert (reply.status_code, reply.headers["x-should-retry"]) == (500, "false")
    assert "it broke" in reply.json()["error"]["message"]
    *_, (_, last) = await client.events(model="scripted", prompt="fail")
    assert last == reply.json()


async def test_graphs_work_while_the_model_loads(deployment, graph):
    loaded = threading.Event()
    client = await deployment.gateway()

    async def readiness():
        reply = await client.get("/ready")
        return "ready" if reply.is_success else reply.json()["error"]["message"]

    assert await readiness() == "no aggregator is running"
    deployment.aggregator()
    deployment.loading_worker(lambda _: loaded.wait(60) and ScriptedEngine(), model="scripted")
    try:
        assert (await client.ask(prompt=graph))["choices"][0]["task"] == "graph"
        assert await readiness() == "the model is still loading"
        for body in ({"prompt": [graph, "Write."]}, {"prompt": "a", "model": "scripted"}):
            assert "scripted is still loading" in (await client.ask(expect=503, **body))["error"]["message"]
    finally:
        loaded.set()

    async def ready():
        return await readiness() == "ready"

    await until(ready, "the model")
    await client.ask(prompt="a", model="scripted")


async def test_several_models_each_get_their_own_prompts(deployment):
    other = ScriptedEngine(lambda *_: "other")
    other.card = replace(other.card, model="a/other")
    client = await deployment.whole(ScriptedEngine(lambda *_: "main"), model="scripted")
    await deployment.worker(other)
    answers = await asyncio.gather(*(client.chat(model=name) for name in ("a/other", "scripted", "auto", None)))
    assert [(it["model"], it["choices"][0]["message"]["content"]) for it in answers] == [
        ("a/other", "other"),
        *[("scripted", "main")] * 3,
    ]
    assert [it["id"] for it in (await client.get("/v1/models")).json()["data"]] == ["scripted", "a/other"]
    assert (await client.get("/v1/models/a/other")).json()["max_model_len"] == 8192
    error = (await client.chat(404, model="gpt-4"))["error"]
    assert error["code"] == "model_not_found" and "a/other, scripted" in error["message"]


async def test_a_model_leaves_the_list_a_while_after_its_last_worker(deployment):
    deployment.aggregator()
    patient, hasty = await deployment.gateway(), await deployment.gateway(unlist_seconds=0.2, lease_seconds=0.5)

    async def listed(client):
        return [it["id"] for it in (await client.get("/v1/models")).json()["data"]]

    async def gone():
        return not await listed(hasty)

    worker = await deployment.worker(ScriptedEngine(lambda *_: "first"))
    await hasty.chat(request_id="stored")
    assert await listed(hasty) == ["scripted"]
    worker.cancel()
    await until(gone, "the model to leave")
    assert await listed(patient) == ["scripted"]  # so a worker that restarts is not missed
    assert (await hasty.get("/v1/requests/stored")).json()["status"] == "completed"

    queued, loaded = asyncio.create_task(hasty.chat(model="scripted")), threading.Event()
    deployment.loading_worker(lambda _: loaded.wait() and ScriptedEngine(lambda *_: "second"), model="scripted")
    await until(lambda: listed(hasty), "a worker that is loading to count")
    loaded.set()
    assert (await queued)["choices"][0]["message"]["content"] == "second"


async def test_the_tokenizer_routes(deployment):
    client = await deployment.whole()
    assert (await client.ask("/tokenize", prompt="ab"))["tokens"] == [97, 98]
    chat = await client.ask("/tokenize", messages=[{"role": "user", "content": "ab"}])
    assert await client.ask("/detokenize", tokens=chat["tokens"]) == {"prompt": "[user]ab[assistant]"}
    await client.ask("/detokenize", 400, tokens=[128])
    assert (await client.get("/tokenizer_info")).json()["chat_template"] == TOKENIZER.vocabulary.chat_template


@pytest.mark.parametrize("prompt", ["Describe a mill.", QUESTION], ids=["infobench", "mmlu"])
async def test_a_template_that_prints_the_date_has_that_of_acceptance_in_later_calls(deployment, monkeypatch, prompt):
    class LongAgo(datetime):
        @classmethod
        def now(cls):
            return cls(1999, 12, 31, 23, 59)

    monkeypatch.setattr("headrace.requests.tasks.datetime", LongAgo)
    engine = ScriptedEngine()
    template = "{{ strftime_now('%Y-%m-%d') }}" + engine.tokenizer.vocabulary.chat_template
    engine.tokenizer = Tokenizer(replace(engine.tokenizer.vocabulary, chat_template=template))
    engine.card = replace(engine.card, tokenizer=engine.tokenizer.digest)
    await (await deployment.whole(engine)).ask(prompt=prompt, max_tokens=12)
    assert engine.tokenizer.decode(engine.generations[-1].prompt).startswith("1999-12-31[user]")
