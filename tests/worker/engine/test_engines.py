"""What every engine promises, on each of its paths. A new engine is one more line in PATHS."""

import asyncio
import json
import re
import threading
from dataclasses import dataclass
from typing import Any

import llguidance
import pytest
import torch
from msgspec.structs import replace

from headrace.messages import Sampling
from headrace_worker.engine import loop
from headrace_worker.engine.detokenizer import Detokenizer
from headrace_worker.engine.interface import EngineError, Generation
from headrace_worker.engine.sampling.draw import Draw, draw, key_for
from rig.tiny import EOS, SMALLEST, VOCAB_SIZE, tiny_decoder, tiny_model
from rig.tokens import Token, Tokens


def model_steps(engine):
    runner = engine.core.runner
    return getattr(runner, "_runner", runner), "launch", lambda spans: [span.tokens for span in spans]


def embeddings(engine):
    return engine.core._decoder.get_input_embeddings(), "forward", lambda rows: rows.tolist()


# An architecture, the engine's name, and where a forward pass begins: an object, its method, and that call's tokens.
PATHS = {
    "kernels": ("llama", "paged", model_steps),
    "kernels, running ahead": ("llama", "paged", model_steps),
    "native on CUDA": ("llama", "paged", model_steps),
    "portable": ("granite", "paged", model_steps),
    "windowed": ("llama", "windowed", embeddings),
}
CONTEXT = 256
TOLERANCE = 0.02  # of a logprob, against transformers in float32
PROMPT = list(range(40, 77))


@dataclass
class Subject:
    path: str
    engine: Any
    reference: Any

    def start(self, prompt=PROMPT, *, call=0, so_far=None, salt="", priority=0, **sampling):
        settings = Sampling(**{"max_tokens": 12, "ignore_eos": True} | sampling)
        return Tokens(self.engine, Generation(prompt, settings, call=call, so_far=so_far, priority=priority, salt=salt))

    async def run(self, prompt=PROMPT, **settings) -> list[Token]:
        return await collect(self.start(prompt, **settings))

    def encode(self, text: str) -> list[int]:
        return self.engine.tokenizer.encode(text)

    @torch.inference_mode()
    def logprobs(self, tokens: list[int]):
        return self.reference(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()


@pytest.fixture(scope="module", params=PATHS)
def subject(request, loaded, tmp_path_factory):
    architecture, name, _ = PATHS[request.param]
    on_cuda = "CUDA" in request.param
    sizes = {"max_position_embeddings": CONTEXT} | (SMALLEST if on_cuda else {})
    folder = tiny_model(tmp_path_factory.mktemp("model"), architecture, **sizes)
    # Settings that come with a checkpoint must not override a request's.
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 3.0, "suppress_tokens": [50]}))
    where = {"device": "cuda"} if on_cuda else {"ahead": "ahead" in request.param}
    with loaded(folder, engine=name, step_tokens=24, **where) as engine:
        assert engine.figures()["engine"] == name
        assert bool(engine.card.fingerprint) == request.param.startswith(("kernels", "native"))
        yield Subject(request.param, engine, tiny_decoder(architecture, **sizes))


@pytest.fixture
def before_each_pass(subject, monkeypatch):
    """Installs a function that the engine's thread calls with each forward pass's tokens, a list a sequence."""

    def install(watch):
        owner, name, rows_of = PATHS[subject.path][2](subject.engine)
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda batch: watch(rows_of(batch)) or method(batch))

    return install


async def collect(deltas) -> list[Token]:
    return [delta async for delta in deltas]


def tokens_of(deltas, choice=0):
    return [delta.token for delta in deltas if delta.choice == choice]


def text_of(deltas):
    return "".join(delta.text for delta in deltas)


def regex(pattern):
    return llguidance.LLMatcher.grammar_from_regex(pattern)


async def test_greedy_tokens_and_their_logprobs_are_transformers(subject):
    deltas = await subject.run(temperature=0, max_tokens=30, logprobs=3)
    expected = subject.logprobs(PROMPT + tokens_of(deltas))[len(PROMPT) - 1 : -1]
    assert [delta.finish for delta in deltas] == [None] * 29 + ["length"]
    for delta, row in zip(deltas, expected, strict=True):
        assert delta.logprob.top[0] == (delta.token, delta.logprob.logprob)
        assert delta.logprob.logprob == pytest.approx(row[delta.token], abs=TOLERANCE)
        assert [value for _, value in delta.logprob.top] == pytest.approx(sorted(row)[:-4:-1], abs=TOLERANCE)


async def test_a_draw_follows_from_seed_call_choice_and_position(subject):
    deltas = await subject.run(seed=5, call=2, n=3, temperature=0.7, max_tokens=6)
    for choice in range(3):
        tokens = tokens_of(deltas, choice)
        rows = subject.logprobs(PROMPT + tokens)[len(PROMPT) - 1 : -1]
        assert tokens == [draw(row, Draw(key_for(5, 2, choice, at), 0.7)) for at, row in enumerate(rows)]
        assert [delta.finish for delta in deltas if delta.choice == choice] == [None] * 5 + ["length"]
    assert len({tuple(tokens_of(deltas, choice)) for choice in range(3)}) == 3


async def test_unlike_generations_share_a_batch_and_keep_their_answers(subject, before_each_pass):
    jobs = [
        (PROMPT[:3], {"temperature": 0, "max_tokens": 20}),
        (PROMPT, {"seed": 1, "top_p": 0.8, "max_tokens": 5}),
        (PROMPT[::-1] * 2, {"seed": 2, "top_k": 5, "repetition_penalty": 1.3}),
        (PROMPT[:20], {"seed": 3, "grammar": regex("[a-f]{9}")}),
    ]
    alone = [tokens_of(await subject.run(prompt, **settings)) for prompt, settings in jobs]
    sizes = []
    before_each_pass(lambda rows: sizes.append(len(rows)))
    constrained = subject.start(jobs[-1][0], **jobs[-1][1])
    await next(iter(subject.engine._compiling.values()))  # so that all start in the turn in which its grammar is ready
    together = [*(subject.start(prompt, **settings) for prompt, settings in jobs[:-1]), constrained]
    assert [tokens_of(await collect(deltas)) for deltas in together] == alone
    assert max(sizes) == len(jobs)


async def test_higher_work_overtakes_running_lower_work_whose_answer_stays_the_same(subject, before_each_pass):
    alone = tokens_of(await subject.run(max_tokens=60))
    passes, inside, proceed = [], threading.Event(), threading.Event()

    def pause_in_the_third(rows):
        passes.append(rows)
        if len(passes) == 3:
            inside.set()
            proceed.wait(10)

    before_each_pass(pause_in_the_third)
    low = subject.start(max_tokens=60, priority=2)
    await asyncio.to_thread(inside.wait, 10)
    high = subject.start(PROMPT[::-1][:9], max_tokens=2)
    await asyncio.sleep(0)
    proceed.set()
    await collect(high)
    assert tokens_of(await collect(low)) == alone
    assert any(PROMPT[::-1][:9] in rows for rows in passes[3:20])  # lower work may be having its turn


async def test_a_token_arrives_before_the_next_is_computed(subject, before_each_pass):
    permits = threading.Semaphore("CUDA" in subject.path)  # there the next is launched, and not waited for
    before_each_pass(lambda _: permits.acquire(timeout=10) and None)
    deltas = subject.start(PROMPT[:5], max_tokens=3, salt="streaming")
    for finish in (None, None, "length"):
        permits.release()
        assert (await asyncio.wait_for(anext(deltas), 5)).finish == finish


async def test_a_stop_string_across_tokens_is_never_streamed(subject):
    deltas = await subject.run(grammar=regex("one ST two STOP three"), stop=("STOP",), max_tokens=40)
    assert text_of(deltas) == "one ST two "
    assert (len(deltas), deltas[-1].finish) == (len("one ST two STOP"), "stop")


async def test_a_character_across_tokens_arrives_whole(subject):
    deltas = await subject.run(grammar=regex("é€😀"))
    assert [delta.text for delta in deltas if delta.text] == ["é", "€", "😀"]


async def test_the_end_token_stops_unless_ignored(subject):
    (ended,) = await subject.run(logit_bias={EOS: 100}, ignore_eos=False)
    assert (ended.token, ended.text, ended.finish) == (EOS, "", "stop")
    assert tokens_of(await subject.run(logit_bias={EOS: 100}, max_tokens=3)) == [EOS] * 3


async def test_nothing_stops_a_choice_before_min_tokens(subject):
    (a,) = subject.encode("a")
    ended = await subject.run(logit_bias={EOS: 100, a: 50}, ignore_eos=False, min_tokens=3)
    assert tokens_of(ended) == [a, a, a, EOS]
    stopped = {"logit_bias": {a: 100}, "stop": ("a",), "min_tokens": 3}
    assert text_of(await subject.run(**stopped)) == "aaa"
    assert text_of(await subject.run(**stopped, so_far={0: [a, a]})) == "a"


@pytest.mark.parametrize(("inclusive", "texts"), [(False, ["one ", "one S"]), (True, ["one ST", "one ST"])])
async def test_a_stop_string_or_token_is_kept_on_request(subject, inclusive, texts):
    settings = {"grammar": regex("one ST two"), "include_stop_str_in_output": inclusive}
    runs = [await subject.run(**settings, **it) for it in ({"stop": ("ST",)}, {"stop_token_ids": subject.encode("T")})]
    assert [(text_of(deltas), deltas[-1].finish) for deltas in runs] == [(text, "stop") for text in texts]


async def test_a_grammar_holds_for_each_choice(subject):
    pattern = r'\{"n": [0-9]{1,4}\}'
    deltas = await subject.run(grammar=regex(pattern), n=4, max_tokens=30)
    for choice in range(4):
        own = [delta for delta in deltas if delta.choice == choice]
        assert re.fullmatch(pattern, text_of(own))
        assert own[-1].finish == "stop"


async def test_prompt_logprobs_are_transformers_from_a_cold_and_a_warm_cache(subject):
    prompt = [3 + at * 7 % 250 for at in range(150)]
    expected = [row[token] for row, token in zip(subject.logprobs(prompt), prompt[1:], strict=False)]
    (cold,) = await subject.run(prompt, prompt_logprobs=True, logprobs=1, max_tokens=0)
    again = await subject.run(prompt, prompt_logprobs=True, logprobs=1, max_tokens=2, n=2)
    warm, *later = sorted(again, key=lambda delta: delta.choice)
    assert (cold.token, cold.finish) == (None, "length")
    assert not any(delta.prompt_logprobs for delta in later)
    for delta in (cold, warm):
        assert [entry.token for entry in delta.prompt_logprobs] == prompt[1:]
        assert [entry.logprob for entry in delta.prompt_logprobs] == pytest.approx(expected, abs=TOLERANCE)
    assert warm.prompt_logprobs == cold.prompt_logprobs


@pytest.mark.parametrize(
    "settings",
    [{}, {"frequency_penalty": 2, "allowed": (70, 71, 72)}, {"grammar": regex("[a-z]{3}é[0-9]{9}"), "stop": ("é!",)}],
    ids=["plain", "penalties", "grammar and held text"],
)
async def test_resuming_gives_the_rest_of_the_same_answer(subject, settings):
    whole = await subject.run(seed=9, n=3, **settings)
    done = {0: 4, 2: 0}  # choice 1 has finished
    rest = await subject.run(
        seed=9, n=3, so_far={choice: tokens_of(whole, choice)[:count] for choice, count in done.items()}, **settings
    )
    assert not tokens_of(rest, 1)
    for choice, count in done.items():
        before, after = ([(it.token, it.text, it.finish) for it in run if it.choice == choice] for run in (whole, rest))
        assert after == before[count:]


async def test_forced_tokens_have_transformers_logprobs_and_resume(subject):
    forced = ((60, EOS, 61), (60,), (62, 63))
    settings = {"n": 3, "forced": forced, "logprobs": 0, "max_tokens": 3, "salt": "forced"}
    before = subject.engine.core.counts["computed_tokens"]
    whole = await subject.run(**settings)
    if subject.path != "windowed":  # the prompt once, and each token that another follows
        assert subject.engine.core.counts["computed_tokens"] - before == len(PROMPT) + 3
    for choice, tokens in enumerate(forced):
        rows = subject.logprobs([*PROMPT, *tokens])[len(PROMPT) - 1 : -1]
        found = [(it.token, it.logprob.logprob) for it in whole if it.choice == choice]
        assert found == [(it, pytest.approx(row[it], abs=TOLERANCE)) for it, row in zip(tokens, rows, strict=True)]
    rest = [it.logprob for it in await subject.run(so_far={0: [60]}, **settings)]
    assert [it.token for it in rest] == [EOS, 61]
    if subject.engine.card.fingerprint:
        assert rest == [it.logprob for it in whole if it.choice == 0][1:]


async def test_generation_ends_at_the_context_without_cutting_a_neighbour_short(subject):
    long, short = subject.start([9] * (CONTEXT - 3), max_tokens=50), subject.start([9] * 200, max_tokens=20)
    assert [delta.finish for delta in await collect(long)] == [None, None, "length"]
    assert tokens_of(await collect(short)) == tokens_of(await subject.run([9] * 200, max_tokens=20))


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([], {}, "no tokens"),
        ([VOCAB_SIZE], {}, "outside the model's vocabulary"),
        ([5] * CONTEXT, {}, "maximum context length"),
        (PROMPT, {"grammar": "start: ("}, "constraint"),
    ],
)
async def test_a_bad_generation_fails_alone(subject, prompt, settings, message):
    bad, good = subject.start(prompt, **settings), subject.start()
    with pytest.raises(EngineError, match=message):
        await collect(bad)
    assert len(await collect(good)) == 12


async def test_an_abort_stops_within_a_step_and_frees_everything(subject, before_each_pass):
    passes, inside, proceed = [], threading.Event(), threading.Event()

    def pause_in_the_third(rows):
        passes.append(rows)
        if len(passes) == 3:
            inside.set()
            proceed.wait(10)

    before_each_pass(pause_in_the_third)
    deltas = subject.start(PROMPT[:5], n=2, max_tokens=200)
    await asyncio.to_thread(inside.wait, 10)
    deltas.close()
    await asyncio.sleep(0)  # the order leaves with the loop's next turn
    proceed.set()
    while subject.engine.progress() is not None:
        await asyncio.sleep(0.001)
    assert len(passes) == 3 + ("ahead" in subject.path)  # there the fourth was launched already
    assert not any(delta.finish for delta in await collect(deltas))
    assert subject.engine.figures().get("pages_used", 0) == 0
    assert not subject.engine.kv_cache_full(2)


async def test_out_of_memory_is_retried_as_a_batch(subject, before_each_pass):
    expected = [tokens_of(await subject.run(PROMPT[:5], seed=seed)) for seed in range(3)]
    sizes = []

    def fail_once(rows):
        sizes.append(len(rows))
        if len(sizes) == 4:
            raise torch.OutOfMemoryError("CUDA out of memory")

    before_each_pass(fail_once)
    running = [subject.start(PROMPT[:5], seed=seed) for seed in range(3)]
    assert [tokens_of(await collect(deltas)) for deltas in running] == expected
    assert sizes[4] == 3


async def test_out_of_memory_twice_goes_one_at_a_time_and_fails_only_the_cause(subject, before_each_pass):
    prompts = [PROMPT[:5], [200] * 5, PROMPT[5:10]]
    expected = [tokens_of(await subject.run(prompt)) for prompt in prompts[::2]]
    sizes = []

    def fail_with_the_second(rows):
        sizes.append(len(rows))
        if prompts[1] in rows:
            raise MemoryError

    before_each_pass(fail_with_the_second)
    first, second, third = (subject.start(prompt) for prompt in prompts)
    with pytest.raises(EngineError, match="ran out of memory"):
        await collect(second)
    assert [tokens_of(await collect(deltas)) for deltas in (first, third)] == expected
    assert sizes[:2] == [3, 3]
    assert set(sizes[2:]) == {1}


async def test_a_failed_step_logs_no_text(subject, before_each_pass, caplog):
    def fail(rows):
        raise ValueError("my secret")

    before_each_pass(fail)
    with pytest.raises(EngineError, match="my secret"):
        await subject.run()
    assert "ValueError" in caplog.text and "my secret" not in caplog.text


@pytest.mark.parametrize(("spare_cores", "sizes"), [(1e9, [1] * 12), (1e-9, [1, 11])], ids=["room", "no room"])
async def test_tokens_wait_for_others_only_if_the_cores_have_no_room(subject, monkeypatch, spare_cores, sizes):
    monkeypatch.setattr(subject.engine, "_streams_pace", loop._Pace(1e6, spare_cores))
    chunks = subject.engine.generate(Generation(PROMPT, Sampling(max_tokens=12, ignore_eos=True)))
    assert [len(chunk.tokens) async for chunk in chunks] == sizes


async def test_work_that_nobody_streams_does_not_hold_up_a_stream(subject, monkeypatch):
    monkeypatch.setattr(loop, "_FLUSH_SECONDS", -1e6)  # so that one sequence costs nothing, and two a great deal
    monkeypatch.setattr(loop, "_FLUSH_SECONDS_A_SEQUENCE", 1e6)
    for pace in ("_pace", "_streams_pace"):
        monkeypatch.setattr(subject.engine, pace, loop._Pace(1e6, 1))
    sampling = Sampling(max_tokens=12, ignore_eos=True)
    unread = subject.engine.generate(Generation(PROMPT[:5], replace(sampling, n=2), is_streamed=lambda: False))
    read = subject.engine.generate(Generation(PROMPT[:5], sampling))
    assert [len(chunk.tokens) async for chunk in read] == [1] * 12
    assert [len(chunk.tokens) async for chunk in unread] == [1, 1, 11, 11]


async def test_a_failure_in_detokenizing_fails_only_its_generation(subject, monkeypatch):
    add, doomed = Detokenizer.add, 77

    def failing(self, tokens, *rest):
        if doomed in tokens:
            raise MemoryError
        return add(self, tokens, *rest)

    monkeypatch.setattr(Detokenizer, "add", failing)
    bad, good = subject.start(logit_bias={doomed: 100}), subject.start(logit_bias={doomed + 1: 100})
    with pytest.raises(EngineError, match="ran out of memory"):
        await collect(bad)
    assert len(await collect(good)) == 12
