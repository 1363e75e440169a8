"""`map` and batches from the client, against a gateway with a toy model."""

import asyncio
import json
from collections.abc import Iterator
from datetime import date, datetime
from pathlib import Path

import numpy
import pandas
import polars
import pyarrow
import pytest
from pydantic import BaseModel, field_validator

from headrace import AsyncClient, Client, StillRunning
from rig.deployment import ENDLESS_LEASE, Deployment, Worker
from rig.stack import Stack, until
from rig.toy import MODEL, SAY, toy_text

PLAIN = {"task": "completion", "max_tokens": 1}


class Part(BaseModel):
    name: str


class Order(BaseModel):
    count: int
    paid: bool
    day: date
    at: datetime | None = None
    parts: list[Part]

    @field_validator("count")
    @classmethod
    def is_lucky(cls, count: int) -> int:
        assert count != 13, "unlucky"
        return count


@pytest.fixture(scope="module")
def toy(needs_redis: None, tmp_path_factory: pytest.TempPathFactory) -> Iterator[tuple[Deployment, Worker]]:
    folder = tmp_path_factory.mktemp("bulk")
    with Stack(folder, lease_seconds=ENDLESS_LEASE) as stack:
        redis = stack.redis(appendonly="no")
        aggregator, gateway = stack.aggregator(data_dir=folder), stack.gateway(model=MODEL, data_dir=folder)
        with Client(gateway.url) as client:
            worker = (deployment := Deployment(stack, gateway, client, redis)).worker()
            for process in (aggregator, gateway, worker):
                process.ready()
            yield deployment, worker


@pytest.fixture
def client(toy, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Client]:
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield toy[0].client
    toy[1].gate.open()


def orders(*counts: int) -> list[str]:
    rest = {"paid": True, "day": "2026-03-02", "at": "2026-03-02T10:00:00Z", "parts": [{"name": "lid"}]}
    return [json.dumps({"count": count} | rest) for count in counts]


def test_a_pandas_frame_keeps_its_index_and_a_bad_row_fails_alone(client: Client, caplog, tmp_path: Path) -> None:
    texts = [*orders(7), " ", numpy.nan, "x" * 200_000, *orders(13, 8)]
    frame = pandas.DataFrame({"text": texts, 0: [object()] * 6, "count": 1.5}, index=[*"abcdea"])
    before = frame.copy()
    result = client.map(frame, SAY + "{text}", schema=Order, max_tokens=numpy.int64(200))
    assert frame.equals(before) and result[frame.columns].equals(before)
    assert result["count_2"].tolist() == [7, *[pandas.NA] * 4, 8]
    assert [str(result[name].dtype) for name in ("count_2", "paid", "day")] == ["Int64", "boolean", "datetime64[s]"]
    assert result["parts"].iloc[0] == [{"name": "lid"}] and "unlucky" in result["error"]["e"]
    assert "row 'b': it has nothing in text" in caplog.text and "row 'd': " in caplog.text
    assert not any((tmp_path / "headrace" / "runs").iterdir())


@pytest.mark.parametrize("kind", [polars.DataFrame, pyarrow.Table.from_pylist, list])
def test_the_other_kinds_come_back_as_they_went_in(client: Client, kind) -> None:
    frame = kind([{"text": text} for text in (*orders(7), None)])
    result = client.map(frame, SAY + "{text}", schema=Order, max_tokens=200)
    first, failed = result if kind is list else pyarrow.table(result).to_pylist()
    assert type(result) is type(frame)
    assert [first[name] for name in ("count", "day", "parts")] == [7, date(2026, 3, 2), [{"name": "lid"}]]
    assert (first["at"].hour, failed["count"], failed["error"]) == (10, None, "it has nothing in text")
    assert len(client.map(frame[:0], "{text}", schema=Order)) == 0


def test_json_that_does_not_fit_the_schema_fails_its_row(client: Client) -> None:
    schema = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 5}}}
    good, bad = client.map(['{"n": 5}', '{"n": 6}'], SAY + "{text}", schema=schema)
    assert (good["n"], bad["n"], bad["answer"]) == (5, None, '{"n": 6}') and "does not fit" in bad["error"]


def test_labels_come_with_their_probabilities(client: Client) -> None:
    [row] = client.map([{"text": "no"}], SAY + "{text}", choices=numpy.array(["yes", "no"]), confidence=True)
    assert row["answer"] == "no" and row["confidence"] == row["p_no"] > row["p_yes"]
    assert row["p_no"] + row["p_yes"] == pytest.approx(1, abs=1e-5)


def test_a_checkpoint_computes_only_what_has_changed(client: Client, toy, tmp_path: Path) -> None:
    before = len(toy[1].gate.passed())
    for texts in (["a", "b"], ["c", "b", "a", "c"]):
        rows = client.map(texts, "{text}", checkpoint=tmp_path / "kept", **PLAIN)
        assert [row["answer"] for row in rows] == [toy_text(text, 1) for text in texts]
    assert len(toy[1].gate.passed()) - before == 3


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([{"txet": "a"}], {}, "template has {text}, which is no column; did you mean {txet}"),
        (["a"], {"confidence": True}, "so it needs choices"),
        (["a"], {"choices": "yes,no"}, "two or more labels"),
        (["a"], {"choices": pandas.Series(["yes", "no", None]).unique()}, "empty or NaN"),
        (["a"], {"max_token": 1}, "takes no 'max_token'"),
        (polars.LazyFrame({"text": ["a"]}), {}, "collect"),
    ],
)
def test_a_bad_argument_is_refused_by_name(client: Client, rows, options, cause: str) -> None:
    with pytest.raises((TypeError, ValueError), match=cause):
        client.map(rows, "{text}", **options)


async def test_a_cancelled_map_is_picked_up_by_the_next(client: Client, toy) -> None:
    toy[1].gate.hold(0)
    async with AsyncClient(toy[0].gateway.url) as other:
        known = {it["id"] for it in await other.batches(100)}
        task = asyncio.create_task(other.map(["a", "b"], "{text}", **PLAIN))
        await until(lambda: {it["id"] for it in client.batches(100)} - known, "the batch")
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        toy[1].gate.open()
        rows = await other.map(["a", "b"], "{text}", **PLAIN)
        [batch] = {it["id"] for it in await other.batches(100)} - known
        assert (await other.wait_batch(batch))["request_counts"]["completed"] == 2
    assert [row["answer"] for row in rows] == [toy_text(text, 1) for text in "ab"]


async def test_a_batch_is_created_followed_and_fetched(client: Client, toy) -> None:
    toy[1].gate.hold(0)
    rows = [{"prompt": "a", "task": "completion", "max_tokens": numpy.int8(2)}, {"custom_id": "bad", "body": {}}]
    batch = client.create_batch(rows, endpoint="/v1/completions", seed=numpy.int64(1))
    with pytest.raises(StillRunning):
        client.wait_batch(batch, 0.1)
    toy[1].gate.open()
    good, bad = lines = list(client.batch_results(batch))
    assert (good["custom_id"], good["response"]["body"]["choices"][0]["text"]) == ("0", toy_text("a", 2))
    assert (bad["custom_id"], bad["response"]["status_code"]) == ("bad", 400)
    assert client.cancel_batch(batch)["status"] == "completed"
    async with AsyncClient(toy[0].gateway.url) as other:
        assert [line async for line in other.batch_results(batch)] == lines
    assert client.ask(numpy.array(["a"]), temperature=numpy.float32(0), **PLAIN).text == toy_text("a", 1)
