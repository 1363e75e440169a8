"""How the pooling engine orders and ends calls. The network is a stand-in that takes a step when it is let."""

import asyncio
import threading

import numpy as np
import pytest

from headrace.messages import Card
from headrace_worker.engine.interface import Dead, EngineError, Passage
from headrace_worker.engine.pooling.engine import PoolingEngine

CARD = Card(model="m", revision="", context=50, vocab_size=100, eos_tokens=(), tokenizer="", engine="pooling")
NOT_FINITE, FAULT = 98, 99


class Gated:
    name, step_tokens = "gated", 32

    def __init__(self):
        self.steps, self.entered, self.open = [], threading.Event(), threading.Event()

    def states(self, passages):
        self.steps.append([int(it.tokens[0]) for it in passages])
        self.entered.set()
        self.open.wait()
        if FAULT in self.steps[-1]:
            raise RuntimeError("the device is lost")
        return [np.float32([np.nan if it.tokens[0] == NOT_FINITE else it.tokens[0], len(it.tokens)]) for it in passages]

    def progress(self):
        return 0


@pytest.fixture
async def held():
    """An engine whose first step has begun, and waits."""
    network = Gated()
    engine = PoolingEngine(CARD, None, network, lambda states: states)
    first = asyncio.create_task(engine.pool([Passage([0])]))
    await asyncio.to_thread(network.entered.wait)
    yield engine, network
    network.open.set()
    await first
    engine.close()


async def queued(engine, mark, count, length=16, priority=0):
    task = asyncio.create_task(engine.pool([Passage([mark] * length)] * count, priority))
    await asyncio.sleep(0)
    return task


async def test_a_query_overtakes_bulk_jobs_which_end_in_turn(held):
    engine, network = held
    calls = [(1, 4), (2, 4), (3, 1, 16, 1), (4, 1), (5, 3, 16, -1)]
    tasks = [await queued(engine, *call) for call in calls]
    network.open.set()
    results = await asyncio.gather(*tasks)
    assert network.steps[1:] == [[5, 5], [5, 4], [1, 1], [1, 1], [2, 2], [2, 2], [3]]
    assert [np.frombuffer(it, "<f4").tolist() for it in results] == [[mark, 16] * count for mark, count, *_ in calls]
    assert engine.progress() is None


async def test_endless_queries_do_not_starve_a_large_job(held):
    engine, network = held
    large = await queued(engine, 1, 10)
    network.open.set()

    async def ask():
        for _ in range(200):
            if not large.done():
                await engine.pool([Passage([2] * 32)])
        return large.done()

    assert all(await asyncio.gather(*(ask() for _ in range(8))))


async def test_a_step_keeps_to_its_tokens_and_passages_but_for_one_long_passage(held):
    engine, network = held
    tasks = [await queued(engine, 1, 6, 1), await queued(engine, 2, 2, 50)]
    network.open.set()
    await asyncio.gather(*tasks)
    assert network.steps[1:] == [[1] * 4, [1] * 2, [2], [2]]


async def test_a_cancelled_call_runs_no_further(held):
    engine, network = held
    gone, kept = await queued(engine, 1, 2), await queued(engine, 2, 2)
    gone.cancel()
    await asyncio.wait([gone])
    network.open.set()
    await kept
    assert network.steps[1:] == [[2, 2]]


@pytest.mark.parametrize(
    ("tokens", "said"), [([], "1 to 50"), ([1] * 51, "1 to 50"), ([100], "0 to 99"), ([-1], "0 to")]
)
async def test_a_passage_that_does_not_fit_fails_its_call(held, tokens, said):
    with pytest.raises(EngineError, match=said):
        await held[0].pool([Passage([1]), Passage(tokens)])


async def test_numbers_that_are_not_finite_fail_only_their_call(held):
    engine, network = held
    bad, good = await queued(engine, NOT_FINITE, 1), await queued(engine, 2, 1)
    network.open.set()
    with pytest.raises(EngineError, match="not finite"):
        await bad
    assert await good and network.steps[1:] == [[NOT_FINITE, 2]]


async def test_a_fault_ends_the_engine_and_leaves_its_jobs_to_others(held):
    engine, network = held
    waiting = await queued(engine, FAULT, 1)
    network.open.set()
    with pytest.raises(Dead, match="the device is lost"):
        for _ in range(3000):
            engine.progress()
            await asyncio.sleep(0.01)
    assert waiting.cancel()
