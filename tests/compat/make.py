"""Makes the fixture of the current format: a deployment that was killed with every kind of work under way.

    PYTHONPATH=tests python -m compat.make

To have another release make it, put that release's shared/, services/ and tests/ first in PYTHONPATH.
Each time in it is either past, or a century away, so that it opens alike on any later day. Format 1's was made with
the clock set back two years, so a slow clock does no harm either.
"""

import base64
import io
import json
import shutil
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from PIL import Image

from compat.opening import OPEN, RUN_STATE, Api, Json, digest_of, observe, start_run, toy
from compat.toy import CENTURY, MODEL, POISON, VOICE
from headrace.messages import FORMAT
from rig.batching import graph_row, jsonl, row
from rig.deployment import PREFIX
from rig.stack import RedisServer, Stack, free_port, wait_for

HELD = 12  # the worker that is killed gives each choice so many tokens
SHORT, LONG = {"model": MODEL, "max_tokens": 8}, {"model": MODEL, "max_tokens": 30}
GRAPH = graph_row(0)["body"]["prompt"]
QUESTION = "Which is a fruit?\nA. stone\nB. apple"
SPOKEN = {"modalities": ["text", "audio"], "audio": {"voice": "high", "format": "pcm16"}}


class Maker:
    def __init__(self, stack: Stack, folder: Path, webhook_hosts: str = "", **aggregating: Any) -> None:
        self.stack, self.folder, self.sent = stack, folder, []
        (folder / "data").mkdir(parents=True)
        self.redis = stack.redis(dir=folder / "data", aof_use_rdb_preamble="no")
        stack.common |= {"data_dir": folder / "data", "lease_seconds": 2}
        self.aggregator = toy(stack, "aggregator", retention_seconds=CENTURY, feed_jobs=3, **aggregating)
        self.api = Api(f"http://127.0.0.1:{(port := free_port())}")
        hooks = {"webhook_hosts": webhook_hosts} if webhook_hosts else {}
        self.gateway = toy(stack, "gateway", model=MODEL, port=port, file_retention_seconds=CENTURY, **hooks)

    def settled_work(self) -> None:
        worker = self.worker(voice_model=VOICE)
        wait_for(self.api.is_up, "the stack")
        wait_for(lambda: len(self.api.read("/v1/status")["models"]) == 2, "both cards")
        self.ask("mixed", prompt=[GRAPH, QUESTION, "Say something."], max_tokens=8)
        self.ask("scored", prompt="Hi", echo=True, logprobs=1, model=MODEL, max_tokens=2)
        self.ask("spoken", messages=chat("Hi"), **SHORT, **SPOKEN)
        self.upload("notes.txt", "Grüße\n".encode(), "user_data")
        self.batch_until(self.batch([graph_row(0), toy_row(1, SHORT), b"not JSON"], "finished"), status="completed")
        (self.folder / "run").mkdir()
        (self.folder / "run/rows.csv").write_text("thing\nriver\nmill\nweir\nsluice\n")
        assert start_run(self.stack, self.folder / "run", self.api.url, "--limit", "2").wait() == 0
        worker.terminate()

        self.submit("dead", prompt=POISON, **SHORT)
        while self.api.statuses()["dead"] in OPEN:
            worker = self.worker(tasks="completion", lease_seconds=0.5)
            wait_for(lambda it=worker: not it.alive or self.api.statuses()["dead"] not in OPEN, "the poison to work")
        worker.terminate()

        worker = self.worker(tasks="chat")
        self.submit("between-stages", messages=chat("Say it"), **SHORT, **SPOKEN)
        wait_for(lambda: self.open_jobs("speech"), "its second stage")
        worker.terminate()

    def open_work(self) -> None:
        worker = self.worker(HELD, tasks="completion")
        self.submit("aborted", prompt="Stop me", **LONG)
        self.await_journals()
        self.api.post("/v1/requests/aborted/abort").raise_for_status()
        self.ask("expired", messages=chat("Too late"), deadline_seconds=0.1, **SHORT)

        tuned = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "repetition_penalty": 1.1, "logit_bias": {"70": 2}}
        self.submit("cut-off", prompt="Once upon a time", n=2, stop=["END"], **LONG, **tuned)
        prompts = [GRAPH, "Describe a weir.", GRAPH.replace("9", "1")]
        self.submit("half-a-list", prompt=prompts, refine=False, max_tokens=8)
        self.submit("queued", messages=chat("Wait for me"), priority="high", **SHORT)
        self.submit("to-score", prompt=QUESTION, method="score")
        self.submit("picture", messages=chat([{"type": "text", "text": "What is it?"}, picture()]), **SHORT, **SPOKEN)
        graph = self.worker(tasks="graph")
        # The slices: one that is stored; one with answers, a refusal and a row cut off; one cut off; one not yet fed.
        rows = [toy_row(number, LONG if 7 <= number < 12 else SHORT) for number in range(14)]
        rows[5]["body"]["temperature"] = 9
        self.batch_until(self.batch(rows, "half-done"), request_counts={"total": 14, "completed": 6, "failed": 1})
        run = start_run(self.stack, self.folder / "run", self.api.url)
        wait_for(lambda: len(self.keys("open:*")) == 2, "the run's rows to be queued")
        self.await_journals()
        run.terminate()
        wait_for(lambda: not self.open_jobs("graph"), "the graphs")
        graph.terminate()

        self.aggregator.terminate()
        aggregator = toy(self.stack, "aggregator", feed_jobs=3)
        self.ask("forgotten", prompt="Forget me", again=False, **SHORT)
        aggregator.terminate()
        with self.redis.client() as redis:  # a short --retention-seconds would end all the others too
            redis.zadd(PREFIX + "expiry", {redis.get(PREFIX + "name:default:forgotten"): 0})
        self.upload("lapsed.txt", b"gone\n", "user_data", **{"expires_after[seconds]": "1"})
        self.submit("unsettled", prompt=["One", "Two"], **SHORT)
        self.submit("overdue", messages=chat("Too late"), deadline_seconds=1, **SHORT)
        wait_for(lambda: self.redis.client().xlen(PREFIX + "results"), "the unsettled request")
        with self.api.stream("POST", "/v1/chat/completions", json={"messages": chat("Hi"), "stream": True}):
            for process in (self.gateway, worker):  # the request in the stream ends with its gateway
                process.kill()
        time.sleep(3)  # until the short times are past
        assert len(self.keys("held:*")) == len(self.keys("tethered:*")) == len(self.keys("parts:*")) == 1

    def save(self) -> None:
        """Redis's own rewrite of its log, and the run's database as SQL, so that both are text."""
        rewrite(self.redis)
        self.redis.terminate()
        with closing(sqlite3.connect(state := self.folder / RUN_STATE)) as database:
            [version] = database.execute("PRAGMA user_version").fetchone()
            lines = [*database.iterdump(), f"PRAGMA user_version = {version};", ""]
        state.with_suffix(".sql").write_text("\n".join(lines))
        state.unlink()
        write(self.folder / "sent.json", self.sent)

    def worker(self, hold: int | None = None, **settings: Any) -> Any:
        return toy(self.stack, "worker", hold, model=MODEL, **settings)

    def post(self, again: bool = True, **call: Any) -> str:
        self.sent += [call] * again
        return self.api.post(**call).raise_for_status().json()["id"]

    def submit(self, id: str, again: bool = True, **body: Any) -> None:
        self.post(again, url="/v1/requests", json={"request_id": id, "seed": 100 + len(self.sent), **body})

    def ask(self, id: str, **body: Any) -> None:
        self.submit(id, **body)
        assert self.api.read(f"/v1/requests/{id}?wait=30")["result"]

    def upload(self, name: str, content: bytes, purpose: str, **form: str) -> str:
        return self.post(False, url="/v1/files", files={"file": (name, content)}, data={"purpose": purpose, **form})

    def batch(self, rows: list[Any], name: str) -> str:
        body = {"endpoint": "/v1/completions", "metadata": {"name": name}}
        body["input_file_id"] = self.upload(f"{name}.jsonl", jsonl(rows), "batch")
        return self.post(url="/v1/batches", json=body, headers={"Idempotency-Key": name})

    def batch_until(self, id: str, **wanted: Any) -> None:
        wait_for(lambda: wanted.items() <= self.api.read(f"/v1/batches/{id}").items(), f"a batch to have {wanted}")

    def keys(self, pattern: str) -> list[str]:
        with self.redis.client() as redis:
            return redis.keys(PREFIX + pattern)

    def await_journals(self) -> None:
        """Until each open completion has its tokens, and stands still."""

        def held(key: str) -> bool:
            with self.redis.client() as redis:
                tokens = sum(len(json.loads(entry).get("tokens", ())) for entry in redis.lrange(key, 0, -1))
            return tokens > 0 and tokens % HELD == 0

        wait_for(lambda: sum(map(held, self.keys("journal:*"))) == self.open_jobs("completion"), "the journals")

    def open_jobs(self, task: str) -> int:
        return sum(it["waiting"] + it["running"] for it in self.api.read("/v1/status")["queues"] if it["task"] == task)


def chat(content: Any) -> list[Json]:
    return [{"role": "user", "content": content}]


def picture() -> Json:
    Image.new("RGB", (2, 2), "teal").save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def toy_row(number: int, body: Json) -> Json:
    return row(f"row-{number}", prompt=f"Row {number}", **body)


def rewrite(server: RedisServer) -> None:
    with server.client() as redis:
        redis.bgrewriteaof()
        wait_for(lambda: not redis.info("persistence")["aof_rewrite_in_progress"], "Redis to rewrite its log")


def write(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def main() -> None:
    target = Path(__file__).with_name(f"format-{FORMAT}")
    if target.exists():
        sys.exit(f"{target} exists, and a fixture is never made again; only a new format gets a new one")
    scratch = Path(tempfile.mkdtemp())
    print(f"Working in {scratch}, where the logs stay if this fails.")
    fixture = scratch / "fixture"
    with Stack(Path(tempfile.mkdtemp(dir=scratch))) as stack:
        maker = Maker(stack, fixture)
        maker.settled_work()
        maker.open_work()
        maker.save()
    with Stack(Path(tempfile.mkdtemp(dir=scratch))) as stack:
        write(fixture / "expected.json", observe(fixture, stack))
    shutil.copytree(fixture, target)
    shutil.rmtree(scratch)
    print(f'Add it to FIXTURES in test_stored.py: "{target.name}": "{digest_of(target)}"')


if __name__ == "__main__":
    main()
