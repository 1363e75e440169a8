"""How one worker is shared: a chat beside a batch, a batch alone, and two tenants with unequal queues.

Exits 1 unless the chat's p95 time to first token is within 3 times that on an idle stack, the batch keeps 95% of the
rate of the same prompts sent interactively, and the tenants' tokens are within 20% of each other. It starts its own
`headrace serve`, and needs redis-server on PATH.
"""

import argparse
import json
import math
import os
import random
import secrets
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path
from typing import Any

import httpx
from driver import measure
from workloads import Workload, read_lines, workload

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from rig.stack import MODEL, Stack, wait_for

Row = tuple[str, int]  # a prompt, and the tokens to generate


class Tenant:
    def __init__(self, name: str, url: str, key: str, model: str) -> None:
        self.name, self.url, self.model = name, url, model
        self._http = httpx.Client(base_url=f"{url}/v1", headers={"Authorization": f"Bearer {key}"}, timeout=600)

    def call(self, method: str, path: str, **content: Any) -> httpx.Response:
        return self._http.request(method, path, **content).raise_for_status()

    def body(self, prompt: str | list[list[int]], tokens: int) -> dict[str, Any]:
        return {"model": self.model, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}

    def start_batch(self, rows: list[Row]) -> str:
        lines = [
            json.dumps({"custom_id": str(at), "method": "POST", "url": "/v1/completions", "body": self.body(*row)})
            for at, row in enumerate(rows)
        ]
        file = self.call("POST", "files", data={"purpose": "batch"}, files={"file": ("rows.jsonl", "\n".join(lines))})
        order = {"input_file_id": file.json()["id"], "endpoint": "/v1/completions", "completion_window": "24h"}
        return self.call("POST", "batches", json=order).json()["id"]

    def await_batch(self, id: str, status: str) -> None:
        wait_for(lambda: self.call("GET", f"batches/{id}").json()["status"] == status, f"it to be {status}", 3600, 0.1)

    def first_token_seconds(self, question: str) -> float:
        body = self.body("", 16) | {"messages": [{"role": "user", "content": question}], "stream": True}
        del body["prompt"]
        start, first = time.perf_counter(), math.inf
        with self._http.stream("POST", "chat/completions", json=body) as reply:
            for line in reply.raise_for_status().iter_lines():
                if line.startswith("data: {") and json.loads(line[6:])["choices"][0]["delta"].get("content"):
                    first = min(first, time.perf_counter())
        return first - start

    def queues(self) -> list[dict[str, Any]]:
        return self.call("GET", "status").json()["queues"]

    def waiting(self) -> int:
        return sum(queue["waiting"] for queue in self.queues())


def rows_of(data: Path, tags: Iterator[int], number: int) -> list[Row]:
    return list(islice((row for tag in tags for row in workload("batch", data, tag).requests), number))


@contextmanager
def saturated(tenant: Tenant, rows: list[Row]) -> Iterator[None]:
    id = tenant.start_batch(rows)
    wait_for(tenant.waiting, "the batch to fill the queue")
    yield
    if not tenant.waiting():
        raise SystemExit("the batch ran out before the chats did, so it did not saturate the worker")
    tenant.call("POST", f"batches/{id}/cancel")
    tenant.await_batch(id, "cancelled")


def chat(tenant: Tenant, data: Path, tags: Iterator[int], options: argparse.Namespace) -> dict[str, Any]:
    questions = [row["turns"][0] for row in read_lines(data / "chat.jsonl")[: options.chats]]

    def milliseconds() -> dict[str, float]:
        chance, waits = random.Random(1), []
        for question in questions:
            time.sleep(chance.uniform(0.02, 0.2))  # so that it arrives at any point of a step
            waits.append(1000 * tenant.first_token_seconds(f"{next(tags)} {question}"))
        waits.sort()
        return {"p50": round(statistics.median(waits)), "p95": round(waits[math.ceil(0.95 * len(waits)) - 1])}

    tenant.first_token_seconds("Hello.")
    idle = milliseconds()
    with saturated(tenant, rows_of(data, tags, 50 * len(questions))):
        busy = milliseconds()
    ratio = busy["p95"] / idle["p95"]
    return {"idle_ms": idle, "beside_batch_ms": busy, "ratio": round(ratio, 2), "met": ratio <= 3}


def batch(tenant: Tenant, data: Path, tags: Iterator[int], options: argparse.Namespace) -> dict[str, Any]:
    """From the upload to the finished output file."""
    interactive, batched = [], []

    def send_interactively(work: Workload) -> None:
        interactive.append(measure(tenant.url, tenant.model, work)["tokens_per_s"])

    def send_as_batch(work: Workload) -> None:
        start = time.perf_counter()
        tenant.await_batch(tenant.start_batch(work.requests), "completed")
        batched.append(sum(tokens for _, tokens in work.requests) / (time.perf_counter() - start))

    for number in range(options.rounds):
        for send in (send_interactively, send_as_batch)[:: -1 if number % 2 else 1]:  # so that drift favours neither
            send(workload("batch", data, next(tags)))
    ratio = statistics.median(ours / theirs for ours, theirs in zip(batched, interactive, strict=True))
    rates = {"interactive_tokens_per_s": list(map(round, interactive)), "batch_tokens_per_s": list(map(round, batched))}
    return rates | {"ratio": round(ratio, 3), "met": ratio >= 0.95}


def tenants(large: Tenant, small: Tenant, options: argparse.Namespace) -> dict[str, Any]:
    """The long queue is there first. Its jobs are three times the size, so sharing by jobs would not do."""
    jobs, shapes = {large: 100 * options.queue, small: options.queue}, {large: (96, 48), small: (32, 16)}

    def served() -> dict[Tenant, float] | None:
        """A running job counts as half. None once either has nothing waiting."""
        queues = {queue["tenant"]: queue for queue in large.queues() if queue["waiting"]}
        if len(queues) < 2:
            return None
        done = {it: jobs[it] - queues[it.name]["waiting"] - queues[it.name]["running"] / 2 for it in jobs}
        return {it: done[it] * (read + 2 * made) for it, (read, made) in shapes.items()}

    for tenant, (read, made) in shapes.items():
        for left in range(jobs[tenant], 0, -1000):
            prompts = [random.choices(range(100, 10_000), k=read) for _ in range(min(left, 1000))]
            tenant.call("POST", "requests", json=tenant.body(prompts, made))
    first = last = wait_for(served, "both to be backlogged")
    while now := served():
        last = now
        time.sleep(0.2)
    tokens = {tenant.name: round(last[tenant] - first[tenant]) for tenant in jobs}
    ratio = max(tokens.values()) / max(min(tokens.values()), 1)
    return {"queues": list(jobs.values()), "tokens": tokens, "ratio": round(ratio, 2), "met": ratio <= 1.2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with chat.jsonl")
    parser.add_argument("--only", choices=("batch", "chat", "tenants"))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=4, help="of the batch alone")
    parser.add_argument("--chats", type=int, default=60)
    parser.add_argument("--queue", type=int, default=400, help="the short one; the long one is 100 times that")
    options = parser.parse_args()
    keys = {"large": secrets.token_hex(24), "small": secrets.token_hex(24)}
    os.environ["OPENAI_API_KEY"] = keys["large"]  # for the driver
    env = {"HEADRACE_OPERATOR_KEYS": ",".join(map(":".join, keys.items()))}
    tags, met = count(1000), True
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        served = stack.serve(env, model=options.model, workers=options.workers).ready()
        large, small = (Tenant(name, served.url, key, options.model) for name, key in keys.items())
        parts = {
            "batch": lambda: batch(large, options.data, tags, options),
            "chat": lambda: chat(large, options.data, tags, options),
            "tenants": lambda: tenants(large, small, options),  # last, since it leaves its queue behind
        }
        for name in [options.only] if options.only else parts:
            print(json.dumps({name: (figures := parts[name]())}), flush=True)
            met &= figures["met"]
        served.terminate()
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
