"""From a service's memory to the totals in Redis."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from headrace.broker import Unavailable
from headrace.broker.records import Lease, Write
from headrace.messages import Job, Result, Sampling, Stage, Usage
from headrace.observability.metrics import catalog
from headrace.observability.metrics.counts import Counts, Histogram, Totals
from headrace.service import Heartbeat
from headrace_worker import meters
from headrace_worker.engine.interface import EngineError, Generation
from headrace_worker.engine.loop import EngineCore, EngineLoop
from rig.queueing import LANE, entry, member, outlive, submit, take
from rig.scripted import TOKENIZER, ScriptedEngine

MODEL = 'an org/a "model" = 100%\n'
SERIES = catalog.PREEMPTIONS.series(MODEL)


def totals_of(counts: Counts) -> Totals:
    return Totals(0, {series: str(amount) for series, amount in counts.new.items()})


@pytest.mark.parametrize("arrives", [True, False])
@pytest.mark.parametrize("then", ["beats", "leaves", "is forgotten"])
async def test_a_heartbeat_with_no_reply_counts_once(broker, monkeypatch, arrives, then):
    heartbeat, beat = Heartbeat(broker, lambda: member("w")), broker.beat

    async def unanswered(*arguments):
        if arrives:
            await beat(*arguments)
        raise Unavailable

    heartbeat.counts.new[SERIES] += 3
    with monkeypatch.context() as patch:
        patch.setattr(broker, "beat", unanswered)
        assert await heartbeat.beat() is None
    heartbeat.counts.new[SERIES] += 4
    if then == "is forgotten":
        await outlive(broker, "w")
    if then == "leaves":
        await heartbeat.leave()
    else:
        assert await heartbeat.beat() and await heartbeat.beat()
    assert (await broker.readings.totals()).counters[catalog.PREEMPTIONS] == {(MODEL,): 7}
    assert heartbeat.counts.addition() is None
    assert await broker.client.redis.ttl(broker.client.prefix + "counted:w") > 0


async def test_the_wait_is_by_the_clock_of_redis_and_only_the_first_take_is_fresh(broker, monkeypatch):
    await submit(broker, "r")
    monkeypatch.setattr("time.time", lambda: 4e9)
    (first,) = await take(broker, "a")
    await broker.leave("a")
    (second,) = await take(broker, "b")
    assert (first.fresh, second.fresh) == (True, False)
    assert 0 <= first.age <= second.age < 600


def test_a_value_on_a_bound_belongs_to_it_and_other_releases_totals_are_read():
    counts = Counts()
    for size in (1, 2, 3, 1000):
        Histogram(counts, catalog.BATCH_SIZE, "m").observe(size)
    counts.new |= {"batch_size model=m le=3": 5, "batch_size model=m shard=1 le=1": 2, "novelty a=b": 1}
    found = totals_of(counts).distribution(catalog.BATCH_SIZE)
    assert (found["counts"][:4], found["counts"][-1], found["sum"]) == ([3, 1, 6, 0], 1, 1006)


@pytest.mark.parametrize("seconds", [0.11, 1.1, 2.1, 5.1, 10.1, 21, 61, 181, 601, 1900])
def test_a_wait_is_in_a_bucket_that_ends_before_twice_its_length(seconds):
    """Percentiles are read from within the bucket, so they can be as high as its end."""
    counts = Counts()
    Histogram(counts, catalog.QUEUE_WAIT, "chat", "m", "low").observe(seconds)
    found = totals_of(counts).distribution(catalog.QUEUE_WAIT)
    assert seconds <= found["bounds"][found["counts"].index(1)] < 2 * seconds


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(meters, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_tokens_that_travel_together_share_their_time(clock):
    counts, lease = Counts(), Lease("u:0", "t", LANE, Job(first_choice=0), [], False, age=2, fresh=True)
    meter = meters.Meters(counts, "scripted").job(lease)
    clock.now += 1
    meter.generated((0, 0))
    meter.written(Write(lease, 0, [entry("a")]))
    clock.now += 0.5
    meter.written(Write(lease, 1, [entry(text) for text in "bcde"], Result([], Usage(10, 7, 8))))
    totals = totals_of(counts)
    times = (catalog.QUEUE_WAIT, catalog.FIRST_TOKEN, catalog.TOKEN_GAP, catalog.JOB_TIME)
    assert [totals.distribution(metric)["sum"] for metric in times] == [2, 3, 0.5, 3.5]
    gaps = totals.distribution(catalog.TOKEN_GAP)
    assert gaps["counts"][gaps["bounds"].index(0.15)] == sum(gaps["counts"]) == 4
    tokens = (catalog.PROMPT_TOKENS, catalog.COMPLETION_TOKENS, catalog.CACHED_TOKENS)
    assert [totals.count(metric) for metric in tokens] == [10, 7, 8]  # two more than were sent singly, as if remote


def test_a_spoken_answer_counts_its_tokens_once():
    counts, result = Counts(), Result([], Usage(10, 7))
    for task, end in [("chat", Stage("", Job(first_choice=0, given=result))), ("speech", result)]:
        lease = Lease("u:0", "t", replace(LANE, task=task), Job(first_choice=0), [], False)
        meters.Meters(counts, "scripted").job(lease).written(Write(lease, 0, [], end))
    totals = totals_of(counts)
    assert (totals.count(catalog.PROMPT_TOKENS), totals.count(catalog.COMPLETION_TOKENS)) == (10, 7)


def test_an_engines_figures_count_once_even_if_they_waver():
    counts = Counts()
    engine = meters.Meters(counts, "m")
    for preemptions in (2, 5, 4, 5, 6):
        engine.read({"preemptions": preemptions, "steps_by_size": {3: preemptions}})
    totals = totals_of(counts)
    assert (totals.count(catalog.PREEMPTIONS), totals.distribution(catalog.BATCH_SIZE)["sum"]) == (6, 18)
    counts.confirm(counts.addition())
    engine.read({"preemptions": 6, "steps_by_size": {3: 6}})
    assert counts.addition() is None


@pytest.mark.parametrize(("error", "out_of_memory"), [(MemoryError, 2), (ValueError, 0)])
async def test_each_step_that_runs_out_of_memory_is_counted(error, out_of_memory):
    class Failing(EngineCore):
        add = remove = reset = progress = lambda *_: None

        def step(self, exchange) -> None:
            raise error

    engine, counts = EngineLoop(ScriptedEngine().card, TOKENIZER, Failing()), Counts()
    with pytest.raises(EngineError):
        await anext(engine.generate(Generation([1], Sampling(max_tokens=1))))
    engine.close()
    meters.Meters(counts, "m").read(engine.figures())
    totals = totals_of(counts)
    assert (totals.count(catalog.FAILED_STEPS), totals.count(catalog.OUT_OF_MEMORY)) == (2, out_of_memory)
