"""Pages go from one engine to another, on each kind of runner."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pytest

from headrace.messages import Sampling
from headrace_worker.engine.backends.torch.runner import TorchRunner
from headrace_worker.engine.interface import EngineConfig, Generation, Label, MoveError
from headrace_worker.engine.loading.factory import load_engine
from headrace_worker.engine.loop import EngineLoop
from headrace_worker.engine.paged.core import PagedCore
from rig.ahead import RunningAhead
from rig.stack import until
from rig.tokens import Tokens

PAGES, TOKENS = 40, 12
SAMPLING = Sampling(max_tokens=TOKENS, temperature=0, ignore_eos=True, logprobs=0)
JOB = Generation([3 + 7 * at % 250 for at in range(311)], SAMPLING, job="job", salt="acme")


@pytest.fixture(params=["kernels", "portable", "running ahead"])
def engines(request: pytest.FixtureRequest, model: str) -> Iterator[list[Any]]:
    from rig.tiny import tiny_decoder

    def make() -> Any:
        engine = load_engine(EngineConfig(model, threads=1, kv_cache_mb=1, step_tokens=64))
        if request.param == "kernels":
            return engine
        engine.close()
        portable = TorchRunner(tiny_decoder(num_hidden_layers=4))
        portable.allocate(PAGES)
        runner = portable if request.param == "portable" else RunningAhead(portable)
        return EngineLoop(engine.card, engine.tokenizer, PagedCore(runner, step_tokens=64))

    both = [make(), make()]
    yield both
    for engine in both:
        engine.close()


async def made(engine: Any, generation: Generation) -> list[tuple[int, float]]:
    return [(delta.token, delta.logprob.logprob) async for delta in Tokens(engine, generation)]


async def test_a_long_prompt_leaves_in_chunks_and_layers_and_none_of_it_is_computed_again(engines: list[Any]) -> None:
    source, target = engines
    expected = await made(source, replace(JOB, salt="another tenant"))
    departure, arrival = source.connector.depart("job", after_prompt=True), target.connector.arrive("job")
    departure.stopping = True
    deltas, shipments = Tokens(source, JOB), []
    while not (shipments and shipments[-1].final):
        shipments.append(batch := await departure.batches.get())
        labels, pages = list(batch.pages), list(batch.pages.values())
        assert await arrival.reserve(labels, 0) == [True] * len(labels)
        for layer in range(4) if labels else ():
            await until(lambda: not batch.layers_stored or batch.layers_stored() > layer, "a layer")  # noqa: B023
            arrival.write(labels, range(layer, layer + 1), bytes(departure.read(pages, range(layer, layer + 1))))
    assert [len(batch.pages) for batch in shipments] == [0, 4, 4, 4, 4, 3, 1]
    assert [bool(batch.layers_stored) for batch in shipments] == [False] * 5 + [True, False]

    first = await anext(deltas)
    assert await made(target, replace(JOB, so_far={0: [first.token]})) == expected[1:]
    assert target.figures()["computed_tokens"] == TOKENS - 1
    departure.close(resume=True)
    assert [delta.token async for delta in deltas] == [token for token, _ in expected[1:]]
    await until(lambda: not any(engine.figures()["pages_used"] for engine in engines), "all pages to be freed")


async def test_an_arrival_gets_only_what_is_spare_and_lacking(engines: list[Any]) -> None:
    connector = engines[0].connector
    label, layers = Label(b"parent", tuple(range(16))), range(4)
    first, second = connector.arrive("first"), connector.arrive("second")
    assert await first.reserve([label], connector.runner.pages) is None
    assert await first.reserve([label], 0) == [True]
    page = bytes(connector.runner.export_pages([0], layers))
    first.write([label], layers, page)
    with pytest.raises(MoveError, match="more pages came than were reserved"):
        first.write([label._replace(parent=b"other")], layers, page)
    assert await second.reserve([label], 0) == [False]
    assert connector.load().pages_used == 1


async def test_a_failed_step_ends_the_moves_under_way(engines: list[Any]) -> None:
    engine, label = engines[0], Label(b"parent", (1,))
    departure, arrival = engine.connector.depart("job", after_prompt=True), engine.connector.arrive("other")
    await arrival.reserve([label], 0)
    engine.connector.send(engine.core.reset)
    assert await arrival.reserve([], 0) is None
    for copy in (lambda: departure.read([0], range(4)), lambda: arrival.write([label], range(4), b"")):
        with pytest.raises(MoveError, match="taken the pages back"):
            await asyncio.to_thread(copy)
    assert len(await made(engine, JOB)) == TOKENS
