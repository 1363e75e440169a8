"""On the CPU kernels a seed gives the same bits, whatever else happens in the engine. Logprobs make that visible."""

import asyncio
import random

import llguidance
import pytest

from headrace.messages import Sampling
from headrace_worker.engine.interface import Generation
from headrace_worker.engine.paged.speculation import StepCost
from rig.stack import MODEL
from rig.tiny import VOCAB_SIZE, tiny_model
from rig.tokens import Tokens

STORY = "The miller opened the sluice at dawn, and the water ran down the headrace to the wheel. " * 3 + "The miller"
SAMPLINGS = {
    "greedy": Sampling(max_tokens=24, temperature=0, ignore_eos=True),
    "sampled": Sampling(max_tokens=24, seed=5, temperature=0.8, top_p=0.9, ignore_eos=True),
    "forked": Sampling(max_tokens=24, seed=6, n=3, presence_penalty=0.4, logprobs=2, ignore_eos=True),
    "constrained": Sampling(max_tokens=24, seed=7, grammar=llguidance.LLMatcher.grammar_from_regex("( [a-z]+){30}")),
}

either_way = pytest.mark.parametrize("ahead", [False, True], ids=["step by step", "running ahead"])


async def answers(engine, prompt, **settings):
    async def one(sampling):
        deltas = [delta async for delta in Tokens(engine, Generation(prompt, sampling, **settings))]
        return [[(d.token, d.text, d.logprob) for d in deltas if d.choice == choice] for choice in range(sampling.n)]

    return dict(zip(SAMPLINGS, await asyncio.gather(*map(one, SAMPLINGS.values())), strict=True))


async def among_others(engine, prompt, others, **settings):
    async def other(number):
        chance = random.Random(number)
        noise = chance.choices(range(3, 250), k=chance.randint(1, 14))
        async for _ in Tokens(engine, Generation(noise, Sampling(max_tokens=chance.randint(1, 24), seed=number))):
            pass

    *_, ours = await asyncio.gather(*map(other, range(others)), answers(engine, prompt, **settings))
    return ours


@pytest.fixture(scope="module")
def reference(loaded):
    """Each sampling alone, from a cold cache, on one thread."""

    async def alone(engine, prompt):
        found = {}
        for name, sampling in SAMPLINGS.items():
            deltas = [delta async for delta in Tokens(engine, Generation(prompt, sampling, salt=name))]
            found[name] = [[(d.token, d.text, d.logprob) for d in deltas if d.choice == c] for c in range(sampling.n)]
        return found

    with loaded(MODEL, kv_cache_mb=64) as engine:
        prompt = engine.tokenizer.encode(STORY)
        return prompt, asyncio.run(alone(engine, prompt))


@either_way
async def test_among_31_others_and_from_a_warm_cache(loaded, reference, ahead):
    prompt, expected = reference
    with loaded(MODEL, kv_cache_mb=64, threads=2, ahead=ahead) as engine:
        assert await among_others(engine, prompt, 31) == expected
        before = engine.figures()["computed_tokens"]
        assert await answers(engine, prompt) == expected
        assert engine.figures()["computed_tokens"] - before < 6 * 24 + len(prompt)


@either_way
async def test_after_preemption_and_in_small_chunks(loaded, reference, ahead):
    prompt, expected = reference
    with loaded(MODEL, kv_cache_mb=4, step_tokens=7, threads=2, ahead=ahead) as engine:
        assert await answers(engine, prompt) == expected
        assert engine.figures()["preemptions"] > 0


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Whether to guess depends on measured times. Here the first model to load is dear, and the second nearly free."""
    costs = iter([StepCost(1.0, 1e-4), StepCost(1e-3, 1e-6)])
    monkeypatch.setattr(StepCost, "measure", lambda model: next(costs))
    monkeypatch.setattr(StepCost, "observe", lambda *_: None)


@pytest.mark.parametrize("source", ["lookup", "draft"])
@either_way
async def test_with_speculation(loaded, reference, cheap_drafts, source, ahead):
    prompt, expected = reference
    with loaded(
        MODEL, kv_cache_mb=64, threads=2, ahead=ahead, draft_model=MODEL if source == "draft" else None
    ) as engine:
        assert await answers(engine, prompt, speculate=True) == expected
        assert engine.figures()["speculation"][source]["accepted"] > 10


async def test_a_draft_that_shares_the_noise_is_always_right(loaded, tmp_path, cheap_drafts):
    folder = tiny_model(tmp_path)
    with loaded(folder, draft_model=str(folder), step_tokens=16) as engine:
        sampling = Sampling(max_tokens=100, seed=3, temperature=2, ignore_eos=True)
        assert len([_ async for _ in Tokens(engine, Generation(range(10, 60), sampling, speculate=True))]) == 100
        figures = engine.figures()
        assert figures["speculation"]["draft"]["share"] == 1
        assert figures["steps"] < 35


async def test_a_useless_draft_is_given_up_and_changes_nothing(loaded, tmp_path, monkeypatch):
    costs = iter([StepCost(1.0, 0.05), StepCost(0.3, 0.01)])
    monkeypatch.setattr(StepCost, "measure", lambda model: next(costs))
    monkeypatch.setattr(StepCost, "observe", lambda *_: None)
    target, draft = tiny_model(tmp_path / "target"), tiny_model(tmp_path / "draft", seed=1)
    prompt = random.Random(0).sample(range(3, VOCAB_SIZE), 20)
    sampling = Sampling(max_tokens=300, seed=1, temperature=0.2, ignore_eos=True)
    with loaded(target, draft_model=str(draft)) as engine:
        guessed, plain = [
            [delta.token async for delta in Tokens(engine, Generation(prompt, sampling, speculate=speculate))]
            for speculate in (True, False)
        ]
        assert guessed == plain
        assert 0 < engine.figures()["speculation"]["draft"]["proposed"] < 150


@pytest.mark.parametrize("paddings", [(0, 200), (200, 0)], ids=["wider draft", "wider model"])
async def test_a_draft_may_be_padded_differently(loaded, tmp_path, cheap_drafts, paddings):
    """Random weights make the padding as likely as any token, so both models meet tokens that the other lacks."""
    target, draft = (tiny_model(tmp_path / str(it), "granite", vocab_size=VOCAB_SIZE + it) for it in paddings)
    sampling = Sampling(max_tokens=30, seed=1, ignore_eos=True)
    with loaded(target, draft_model=str(draft)) as engine:
        drafted, plain = [
            [delta.token async for delta in Tokens(engine, Generation([5, 6], sampling, speculate=speculate))]
            for speculate in (True, False)
        ]
        assert drafted == plain and engine.figures()["speculation"]["draft"]["proposed"]
        assert "failed_steps" not in engine.figures()
