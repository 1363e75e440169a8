"""What one heavy generation may cost the others in a paged engine. Steps are counted, and nothing is timed."""

import asyncio
import threading
import weakref
from contextlib import nullcontext

import llguidance
import pytest

from headrace.messages import Sampling
from headrace_worker.engine.interface import EngineError, Generation
from headrace_worker.engine.sampling import grammar
from headrace_worker.engine.sampling.grammar import Grammars, Matcher
from rig.heavy import optional_strings
from rig.tiny import tiny_model
from rig.tokens import Tokens

PROMPT = list(range(40, 60))
LETTERS = llguidance.LLMatcher.grammar_from_regex("[a-z]{200}")


@pytest.fixture
def engine(loaded, tmp_path):
    with loaded(tiny_model(tmp_path), kv_cache_mb=1) as engine:
        yield engine


@pytest.fixture
def steps(engine, monkeypatch):
    """The spans' lengths in each step."""
    steps, launch = [], engine.core.runner.launch

    def note(spans):
        steps.append([len(span.tokens) for span in spans])
        return launch(spans)

    monkeypatch.setattr(engine.core.runner, "launch", note)
    return steps


def start(engine, salt="", prompt=PROMPT, **sampling):
    return Tokens(engine, Generation(prompt, Sampling(**{"max_tokens": 4, "ignore_eos": True} | sampling), salt=salt))


async def answer(running):
    return sorted([(it.choice, it.token) async for it in running], key=lambda it: it[0])


async def test_a_chat_is_answered_beside_128_long_choices_that_fill_the_cache(engine):
    expected = await answer(start(engine, "alone"))
    heavy = start(engine, "heavy", n=128, max_tokens=490)
    for _ in range(128 + 32 * 100):
        await anext(heavy)
    assert await answer(start(engine, "other")) == expected
    assert engine.figures()["sequences"] >= 128 and engine.figures()["preemptions"]  # none of those has ended
    heavy.close()


async def test_a_grammar_is_compiled_once_and_holds_up_nobody_else(engine, monkeypatch):
    compiled, proceed, compile = [], threading.Event(), Grammars.compile

    def slowly(self, source):
        compiled.append(source)
        if source == LETTERS:
            proceed.wait(60)
        return compile(self, source)

    monkeypatch.setattr(Grammars, "compile", slowly)
    heavy, aborted = (start(engine, "heavy", n=128, grammar=LETTERS) for _ in range(2))
    digits = llguidance.LLMatcher.grammar_from_regex("[0-9]{9}")
    assert len(await answer(start(engine, "other", grammar=digits))) == len(await answer(start(engine, "heavy"))) == 4
    aborted.close()
    await asyncio.sleep(0)
    proceed.set()
    assert len(await answer(heavy)) == 128 * 4
    assert sorted(compiled) == sorted([LETTERS, digits])


async def test_slow_masks_are_charged_to_their_request_and_change_no_token(engine, steps, monkeypatch):
    expected = await answer(start(engine, n=40, grammar=LETTERS))
    masks, bitmask_after = {}, Matcher.bitmask_after

    def slowly(self, tokens):
        bits = bitmask_after(self, tokens)
        if tokens:
            self.seconds = 0.05
            masks[len(steps)] = masks.get(len(steps), 0) + 1
        return bits

    monkeypatch.setattr(Matcher, "bitmask_after", slowly)
    assert await answer(start(engine, n=40, grammar=LETTERS)) == expected
    assert set(masks.values()) == {1} and len(masks) == 40 * 3


async def test_a_grammar_is_freed_with_its_generation(engine, monkeypatch):
    made = []
    monkeypatch.setattr(grammar, "Grammar", lambda it, new=grammar.Grammar: made.append(new(it)) or made[-1])
    await answer(start(engine, n=3, grammar=LETTERS))
    await answer(start(engine))
    compiled = weakref.ref(made.pop())
    assert compiled() is None


async def test_a_grammar_that_outgrows_the_parser_fails_alone_and_is_blamed(engine):
    schema = llguidance.LLMatcher.grammar_from_json_schema(optional_strings(600))
    bad, good = start(engine, grammar=schema), start(engine)
    with pytest.raises(EngineError, match=r"^the constraint cannot be met"):
        await answer(bad)
    assert len(await answer(good)) == 4


@pytest.mark.parametrize(("failing", "alone"), [({5, 60}, 0), ({5, 6}, 16)], ids=["far apart", "in a row"])
async def test_a_batch_runs_together_again_after_failed_steps(engine, steps, monkeypatch, failing, alone):
    expected = [await answer(start(engine, seed=seed, max_tokens=100)) for seed in range(3)]
    launch = engine.core.runner.launch
    steps.clear()

    def fail(spans):
        step = launch(spans)
        if len(steps) in failing:
            raise MemoryError
        return step

    monkeypatch.setattr(engine.core.runner, "launch", fail)
    running = [start(engine, seed=seed, max_tokens=100) for seed in range(3)]
    assert [await answer(it) for it in running] == expected
    assert sum(len(step) == 1 for step in steps[:50]) == alone and len(steps[70]) == 3


@pytest.mark.parametrize("is_transient", [True, False])
async def test_a_long_prompt_fails_only_if_it_fails_twice_and_gets_no_further(engine, monkeypatch, is_transient):
    launch, failing = engine.core.runner.launch, [128, 384]

    def fail(spans):
        if spans[0].start == (failing or [None])[0]:
            del failing[: int(is_transient)]
            raise MemoryError
        return launch(spans)

    monkeypatch.setattr(engine.core.runner, "launch", fail)
    with nullcontext() if is_transient else pytest.raises(EngineError, match="out of memory"):
        assert len(await answer(start(engine, prompt=[7] * 500))) == 4 and not failing
