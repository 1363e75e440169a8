"""A batch through crashes, outages and races."""

import asyncio
import json
import tracemalloc
from contextlib import suppress
from itertools import count

import pytest

from headrace.broker import Unavailable
from headrace.broker.batch_store import BatchState
from headrace.files import FileStore
from headrace.messages.batches import Batch, File, Progress, content_of
from headrace.settings.common import AggregatorSettings
from headrace.settings.gateway import FOR_ROWS, GatewaySettings
from headrace_aggregator.batches import input, output
from headrace_aggregator.batches import rows as preparing
from headrace_aggregator.batches.driver import Driver
from headrace_aggregator.main import Aggregator
from rig.batching import Api, graph_row, ids_of, jsonl, solves, text_of, toy_row
from rig.deployment import SHORT_LEASE
from rig.queueing import connect, finish, leftovers
from rig.stack import wait_for
from rig.toy import toy_text


def test_every_row_is_answered_once_with_its_seed_when_everything_is_killed(deploy, stack):
    deployment = deploy(aggregators=0, data_dir=stack.directory)
    aggregator = stack.aggregator(data_dir=stack.directory, lease_seconds=SHORT_LEASE)
    graph, worker = stack.worker(tasks="graph", lease_seconds=SHORT_LEASE), deployment.worker(3)
    rows = [toy_row(number) if number % 50 == 49 else graph_row(number) for number in range(500)]
    with Api(deployment.gateway.ready().url) as api:
        id = api.start(rows)
        for turn, process in enumerate([aggregator, deployment.redis, graph, deployment.gateway], 1):
            api.completed(id, 60 * turn)
            process.restart()
        api.completed(id, 490)
        deployment.await_figure(worker, "held", 10)
        worker.terminate()
        successor = deployment.worker()
        output, errors = api.results(id)
    assert (ids_of(output), errors) == (ids_of(rows), [])
    for line in output:
        assert solves(line) if "graph" in line["custom_id"] else text_of(line) == toy_text(line["custom_id"])
    seeds = {token.seed for token in worker.gate.passed()}
    assert (len(seeds), {token.seed for token in successor.gate.passed()}) == (10, seeds)


def test_on_fakeredis_a_batch_waits_for_its_model_and_for_a_store_that_went_away(deploy, stack):
    files = stack.directory / "store"
    deployment = deploy(stack.fake_redis(), aggregators=0, files_url=files)
    stack.aggregator(files_url=files)
    with Api(deployment.gateway.ready().url) as api:

        def waits(id: str, code: str) -> None:
            assert api.when(id, lambda it: it.errors and it.errors.data[0].code == code, code).status == "in_progress"

        id, lost = api.start(map(toy_row, range(3))), api.upload([toy_row(0)])
        waits(id, "model_loading")
        files.rename(files.with_name("away"))
        waits(id, "file_missing")
        failed = api.ended(api.start(lost))
        assert (failed.status, "same --files-url" in failed.errors.data[0].message) == ("failed", True)
        files.with_name("away").rename(files)
        deployment.worker()
        assert [text_of(line) for line in api.results(id)[0]] == [toy_text(f"toy-{number}") for number in range(3)]
        assert api.ended(id).errors is None


def test_at_a_full_redis_batches_store_their_rows_and_end_and_only_further_rows_wait(deploy, stack):
    deployment = deploy(aggregators=0, data_dir=stack.directory)
    stack.aggregator(data_dir=stack.directory)
    with Api(deployment.gateway.ready().url) as api, deployment.redis.client() as redis:
        ids = [api.start(map(graph_row, range(rows))) for rows in (3, 400, 400)]
        wait_for(lambda: all(redis.keys(f"*open:{id}") for id in ids), "rows of each in the queue")
        short, cancelled, long = ids
        redis.config_set("maxmemory", 1)
        stack.worker(tasks="graph")

        assert len(api.results(short)[0]) == 3
        for id in (cancelled, long):
            api.when(id, lambda it: it.errors and "maxmemory" in it.errors.data[0].message, "the wait")
        api.completed(cancelled, 1)
        api.batches.cancel(cancelled)
        output, errors = api.results(cancelled)
        assert ids_of(output + errors) == ids_of(map(graph_row, range(400))) and output and errors
        api.completed(long, 1)
        wait_for(lambda: not redis.keys(f"*finished:{long}:*"), "the finished rows to leave Redis")

        redis.config_set("maxmemory", 0)
        assert ids_of(api.results(long)[0]) == ids_of(map(graph_row, range(400)))


async def created(broker, store, content: bytes, **settings) -> Batch:
    file = File(id="file-1", tenant="acme", name="", purpose="batch", size=len(content), created=0, expires=1e12)
    await broker.batch_store.reserve_file(file.id)
    async with store.writing(content_of(file.id)) as writer:
        await writer.write(content)
    await broker.batch_store.add_file(file)
    frozen = GatewaySettings(**settings).model_dump(include=set(FOR_ROWS))
    times = {"created": 0, "expires": 1e12, "completion_window": "24h", "retention_seconds": 3600}
    batch = Batch(id="batch_1", tenant="acme", endpoint="/v1/completions", input=file, seed=0, settings=frozen, **times)
    await broker.batch_store.create(batch, "", "")
    return batch


async def answer_some(broker, aggregator: Aggregator) -> None:
    for lease in (await broker.take("w", [(queue.lane, 2) for queue in (await broker.survey()).queues]))[0]:
        await finish(broker, "w", lease)
    await aggregator.settle("0", 0.001)


@pytest.fixture
def url(redis_url):
    return redis_url


@pytest.mark.parametrize("every", [4, 5, 7])
async def test_drivers_that_race_and_lose_replies_give_each_row_one_line(
    broker, redis_url, tmp_path, monkeypatch, every
):
    """No lock keeps them apart here, and a small queue makes them feed slices in pieces."""
    monkeypatch.setattr(input, "SLICE_ROWS", 7)
    settings = AggregatorSettings(data_dir=tmp_path)
    store, rows = FileStore(settings), [b"bad" if number % 9 == 4 else graph_row(number) for number in range(40)]
    batch = await created(broker, store, jsonl(rows), queue_max_jobs=5)

    async def drive(flaky: bool) -> None:
        own, calls = connect(redis_url), count(1)
        run = own.client.run

        async def losing(*arguments, **options):
            reply = await run(*arguments, **options)
            if flaky and next(calls) % every == 0:
                raise Unavailable("the reply was lost")
            return reply

        own.client.run = losing
        driver, again = Driver(own, store, feed_jobs=3), True
        while again:
            with suppress(Unavailable):
                again = await driver.advance(batch.id)
        await own.close()

    async def answer() -> None:
        aggregator = Aggregator(settings, broker)
        while True:
            await answer_some(broker, aggregator)

    answering = asyncio.create_task(answer())
    await asyncio.gather(drive(True), drive(True), drive(False))
    answering.cancel()

    progress = (await broker.batch_store.batch(batch.id)).progress
    output = map(json.loads, (await store.read(content_of(progress.output))).splitlines())
    errors = map(json.loads, (await store.read(content_of(progress.errors))).splitlines())
    assert ids_of(output) == ids_of(it for it in rows if it != b"bad")
    assert [line["error"]["line"] for line in errors] == [5, 14, 23, 32]
    assert (progress.status, progress.completed, progress.failed, progress.open) == ("completed", 36, 4, 0)
    assert len(await broker.batch_store.files("acme", "batch_output", "", True, 10)) == 2
    assert all(key.startswith(("arq:", "chores", "file", "batch")) for key in await leftovers(broker))


async def test_an_unforeseen_error_fails_its_row_alone(broker, tmp_path, monkeypatch):
    def failing(module, name: str) -> None:
        """Its first call fails."""
        real, calls = getattr(module, name), count()
        monkeypatch.setattr(module, name, lambda *arguments: real(*arguments) if next(calls) else 1 / 0)

    failing(preparing, "prepare")
    failing(output.CompletionReply, "completion")
    settings = AggregatorSettings(data_dir=tmp_path)
    store = FileStore(settings)
    batch, driver = await created(broker, store, jsonl(map(graph_row, range(3)))), Driver(broker, store, feed_jobs=8)
    while await driver.advance(batch.id):
        await answer_some(broker, Aggregator(settings, broker))
    progress = (await broker.batch_store.batch(batch.id)).progress
    assert (progress.status, progress.completed, progress.failed) == ("completed", 1, 2)
    errors = map(json.loads, (await store.read(content_of(progress.errors))).splitlines())
    assert [line["error"]["message"] for line in errors] == ["the aggregator failed with ZeroDivisionError"] * 2


async def test_large_answers_are_put_in_order_without_being_held_together(broker, tmp_path):
    store, rows = FileStore(AggregatorSettings(data_dir=tmp_path)), 64
    batch = await created(broker, store, jsonl(map(graph_row, range(rows))))
    state = BatchState(batch, Progress(status="finalizing", fed=rows), None)
    for part in range(rows // 2):
        async with store.writing(f"{output.parts_of(batch.id)}/{part}") as writer:
            for number in (rows - part, part + 1):
                await writer.write(output.Line(number, False, b"%02d" % number * (1 << 19)).packed() + b"\n")
    [slice], numbers = await input.cut(store, batch), []
    tracemalloc.start()
    try:
        async for line in output._lines(store, state, slice, [str(part) for part in range(rows // 2)]):
            assert line.text == b"%02d" % line.number * (1 << 19)
            numbers.append(line.number)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert numbers == list(range(1, rows + 1)) and peak < 20 << 20  # of 64 MB


async def test_a_file_of_too_many_rows_fails_the_batch(broker, tmp_path, monkeypatch):
    monkeypatch.setattr(input, "MAX_ROWS", 3)
    settings = AggregatorSettings(data_dir=tmp_path)
    batch = await created(broker, FileStore(settings), jsonl(map(graph_row, range(4))))
    await Driver(broker, FileStore(settings), feed_jobs=8).advance(batch.id)
    state = await broker.batch_store.batch(batch.id)
    assert (state.progress.status, state.problem.code) == ("failed", "too_many_tasks")
