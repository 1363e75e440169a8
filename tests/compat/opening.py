"""Opens a copy of a fixture, and notes all that clients can see: first as it lies, then once its work is done.

The release that made the fixture did the same, and its notes are the fixture's `expected.json`.
"""

import hashlib
import json
import shutil
import sqlite3
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import httpx

from compat.toy import MODEL, VOICE
from headrace import Client
from rig.deployment import ENDLESS_LEASE, PYTHONPATH
from rig.gate import Gate
from rig.stack import HEADRACE, PATIENCE, Process, Stack, flags, http_status, wait_for

Json = dict[str, Any]

OPEN = ("queued", "running")
RUN_STATE = Path("run/.answers.csv.headrace/state.sqlite")
_SET_AT_THE_END = ("output_file_id", "error_file_id", "finalizing_at", "completed_at", "expired_at")


class Api(httpx.Client):
    def __init__(self, url: str) -> None:
        super().__init__(base_url=url, timeout=PATIENCE, verify=False, trust_env=False)
        self.url = url

    def is_up(self) -> bool:
        return http_status(f"{self.url}/ready") == 200

    def read(self, path: str) -> Any:
        return self.get(path).raise_for_status().json()

    def statuses(self) -> dict[str, str]:
        return {it["id"]: it["status"] for it in self.read("/v1/requests")["data"]}

    def content(self, file: str) -> str:
        return self.get(f"/v1/files/{file}/content").raise_for_status().text

    def lines(self, file: str | None) -> list[Json]:
        return [json.loads(line) for line in self.content(file).splitlines()] if file else []


def toy(stack: Stack, command: str, hold: int | None = None, env: Json | None = None, **settings: Any) -> Any:
    """A service, behind `compat.toy`. A worker's choices stop after `hold` tokens."""
    gate = Gate(stack.directory / f"{len(stack.processes)}.gate")
    gate.open() if hold is None else gate.hold(hold)
    process = stack.run(
        command,
        [sys.executable, "-m", "compat.toy", str(gate.path), command, *flags(stack.common | settings)],
        env={"PYTHONPATH": PYTHONPATH, **(env or {})},
    )
    process.gate = gate
    return process


def start_run(stack: Stack, folder: Path, url: str, *more: str) -> Process:
    files = [str(folder / "rows.csv"), "-o", str(folder / "answers.csv")]
    rest = ["--template", "Name {thing}", "--task", "completion", "--max-tokens", "20", "--seed", "4", "--url", url]
    return stack.run("run", [*HEADRACE, "run", *files, *rest, *more])


def digest_of(fixture: Path) -> str:
    files = sorted((it.relative_to(fixture).as_posix(), it) for it in fixture.rglob("*") if it.is_file())
    listed = "".join(f"{name} {hashlib.sha256(file.read_bytes()).hexdigest()}\n" for name, file in files)
    return hashlib.sha256(listed.encode()).hexdigest()


def observe(fixture: Path, stack: Stack) -> Json:
    with copy_of(fixture) as copy:
        stack.common["lease_seconds"] = ENDLESS_LEASE  # of the new services; a takeover by accident would repeat work
        stored = _as_stored(stack, copy, json.loads((fixture / "sent.json").read_text()))
        return {"stored": stored, "finished": _finished(stack, copy, stored)}


@contextmanager
def copy_of(fixture: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:  # short, for Redis's socket
        copy = shutil.copytree(fixture, Path(folder) / "copy")
        with closing(sqlite3.connect(copy / RUN_STATE)) as database:
            database.executescript((copy / RUN_STATE).with_suffix(".sql").read_text())
        yield copy


def _as_stored(stack: Stack, copy: Path, sent: list[Json]) -> Json:
    """With only a gateway, so that nothing moves on."""
    redis = stack.redis(dir=copy / "data")
    gateway = stack.gateway(model=MODEL, data_dir=copy / "data").ready()
    with Api(gateway.url) as api:
        status, files = api.read("/v1/status"), api.read("/v1/files")["data"]
        notes = {
            "list": api.read("/v1/requests")["data"],
            "requests": {id: api.read(f"/v1/requests/{id}") for id in api.statuses()},
            "sent again": [api.post(**it).raise_for_status().json()["id"] for it in sent],
            "files": files,
            "contents": {it["id"]: api.content(it["id"]) for it in files},
            "batches": api.read("/v1/batches")["data"],
            "cards": status["models"],
            "dead letters": status["dead_letters"],
            "tokens": api.post("/tokenize", json={"messages": [{"role": "user", "content": "Hi"}]}).json()["tokens"],
        }
    gateway.terminate()
    redis.terminate()
    return notes


def _finished(stack: Stack, copy: Path, stored: Json) -> Json:
    del stack.common["redis_url"]
    # Its aggregator sweeps with each heartbeat, and its services' heartbeats run out the leases of the dead.
    serve = stack.serve(model=MODEL, tasks="graph", data_dir=copy / "data", lease_seconds=4).ready()
    stack.common |= {"redis_url": f"unix://{copy}/data/redis.sock", "data_dir": copy / "data"}
    was_open = [id for id, it in stored["requests"].items() if it["status"] in OPEN]
    open_batches = [it["id"] for it in stored["batches"] if it["status"] == "in_progress" and it["metadata"]]
    with Api(serve.url) as api, Client(serve.url) as client:
        doomed = [id for id in was_open if id == "overdue" or id.startswith("chatcmpl-")]
        wait_for(lambda: not {api.statuses()[id] for id in doomed} & {*OPEN}, "the requests that need no worker to end")
        worker = toy(stack, "worker", model=MODEL, voice_model=VOICE, tasks="mmlu,infobench,chat,completion,speech")
        run = start_run(stack, copy / "run", serve.url)
        streams = {id: streamed(client, id) for id in was_open}
        notes = {
            "requests": {id: api.read(f"/v1/requests/{id}") for id in was_open},
            "streams": streams,
            "batches": {id: _ended(api, id) for id in open_batches},
            "run": {"exit": run.wait(), "output": (copy / "run/answers.csv").read_text()},
        }
        wait_for(lambda: "forgotten" not in api.statuses(), "the request that is past its retention to go")
        wait_for(lambda: not api.read("/v1/status")["load"], "the queue to be empty")
        wait_for(lambda: "lapsed.txt" not in _file_names(api), "the file that has expired to go")
        notes |= {"list": [*map(list, api.statuses().items())], "files": _file_names(api), "work": work_of(worker.gate)}
    worker.terminate()
    serve.terminate()
    return notes


def streamed(client: Client, id: str) -> list[str]:
    choices, texts = client.wait(id, PATIENCE).choices, defaultdict(str)
    for chunk in client.stream(id):
        texts[chunk.index] += chunk.text
    return [texts[choice.index] for choice in choices]


def _ended(api: Api, id: str) -> Json:
    wait_for(lambda: api.read(f"/v1/batches/{id}")["status"] not in ("in_progress", "finalizing"), "a batch to end")
    batch = api.read(f"/v1/batches/{id}")
    lines = {"output": api.lines(batch["output_file_id"]), "error lines": api.lines(batch["error_file_id"])}
    return {name: value for name, value in batch.items() if name not in _SET_AT_THE_END} | lines


def _file_names(api: Api) -> list[str]:
    return sorted(it["filename"] for it in api.read("/v1/files")["data"])


def work_of(gate: Gate) -> list[str]:
    """Each token that was generated. Work that is done again, or not taken up where it stopped, shows here."""
    positions = defaultdict(list)
    for token in gate.passed():
        positions[token.seed, token.call, token.choice].append(token.position)
    return [
        f"seed {seed} call {call} choice {choice}: {len(its)} tokens from {min(its)}"
        for (seed, call, choice), its in sorted(positions.items())
    ]
