"""`headrace run --embed`, and the same bits through kills."""

import csv
import json
import math
import sqlite3
from contextlib import closing

import httpx
import pyarrow
import pyarrow.parquet
import pytest

from headrace import Client
from headrace.tables.state import folder_for
from rig.deployment import LEASE, SHORT_LEASE
from rig.retrieval import EMBEDDER, short_texts
from rig.stack import HEADRACE, LOADING_PATIENCE, wait_for


def command(stack, texts, output, *flags):
    with (source := stack.directory / "texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    return stack.run("run", [*HEADRACE, "run", str(source), "-o", str(output), *flags])


def test_only_the_rows_at_fault_fail_and_a_retry_mends_them(library, stack, tmp_path):
    texts, output = list(short_texts(300, words=2)), tmp_path / "vectors.parquet"
    texts[7], texts[200] = "", "mill " * 300
    flags = ("--url", library.url, "--embed", "text")
    run = command(stack, texts, output, *flags)
    assert run.wait(LOADING_PATIENCE) == 1 and "the text has 302" in run.output
    table, expected = pyarrow.parquet.read_table(output), library.client.embed(texts, truncate=True)
    assert table.column_names == ["id", "text", "embedding", "error"]
    assert table.schema.field("embedding").type == pyarrow.list_(pyarrow.float32(), 384)
    for index, row in enumerate(table.to_pylist()):
        failed = index in (7, 200)
        assert (row["text"], bool(row["error"])) == (texts[index], failed)
        assert all(map(math.isnan, row["embedding"])) if failed else row["embedding"] == expected[index]

    assert command(stack, texts, output, *flags, "--retry-failed", "--truncate").wait() == 1
    assert pyarrow.parquet.read_table(output)["embedding"].to_pylist()[8:] == expected[8:]
    changed = command(stack, texts, output, *flags, "--dimensions", "8")
    assert changed.wait() == 2 and "--dimensions has changed" in changed.output


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "xlsx"])
def test_a_template_and_the_other_formats(library, stack, tmp_path, suffix):
    flags = ("--url", library.url, "--embed", "passage: {text}", "--dimensions", "4", "--limit", "1")
    output = tmp_path / f"vectors.{suffix}"
    assert command(stack, ["mill", "weir"], output, *flags).wait() == 0
    if suffix == "xlsx":
        import openpyxl

        vector = json.loads(openpyxl.load_workbook(output).active["C2"].value)
    elif suffix == "csv":
        vector = json.loads(next(csv.DictReader(output.read_text().splitlines()))["embedding"])
    else:
        vector = json.loads(output.read_text())["embedding"]
    assert [vector] == library.client.embed(["passage: mill"], dimensions=4)


def test_a_run_with_its_own_stack_resumes_after_a_kill(library, stack, tmp_path):
    texts, output = list(short_texts(1200, words=1)), tmp_path / "vectors.parquet"
    run = command(stack, texts, output, "--embed", "text", "--threads", "1")

    def is_under_way():
        assert run.alive, run.output
        if not (folder_for(output) / "stack").exists():
            return False
        with closing(sqlite3.connect(folder_for(output) / "state.sqlite")) as state:
            return state.execute("SELECT batch FROM parts WHERE batch IS NOT NULL").fetchone()

    wait_for(is_under_way, "the run's batch", LOADING_PATIENCE)
    run.restart()
    assert run.wait(LOADING_PATIENCE) == 0 and "Carrying on" in run.output
    assert pyarrow.parquet.read_table(output)["embedding"].to_pylist() == library.client.embed(texts)


def test_the_bits_are_the_same_alone_among_others_and_after_a_kill(needs_redis, stack):
    stack.common["lease_seconds"] = LEASE
    redis, texts = stack.redis(), [*short_texts(220, words=60), *short_texts(300, words=3)]
    services = [redis, stack.aggregator(), gateway := stack.gateway()]
    worker = stack.worker(model=EMBEDDER, tasks="embedding", threads=1, lease_seconds=SHORT_LEASE).ready()
    with Client(gateway.ready().url) as client:
        body = {"input": texts, "encoding_format": "base64", "request_id": "killed"}
        httpx.post(f"{gateway.url}/v1/requests", json=body).raise_for_status()
        wait_for(lambda: "finished" in [it.kind for it in client.timeline("killed")], "a first job to end")
        worker.kill()
        assert client.get("killed").status == "running"
        for process in [*services, worker]:
            process.restart().ready()
        disturbed = client.embed(texts, request_id="killed")
        events = client.timeline("killed")
        assert disturbed == client.embed(texts[::-1])[::-1]
        assert [client.embed([texts[at]])[0] for at in range(0, len(texts), 50)] == disturbed[::50]
    finished = [it.job for it in events if it.kind == "finished"]
    assert sorted(finished) == list(range(len(finished))) and len(finished) > 4
