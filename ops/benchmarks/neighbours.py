"""What a heavy request costs another tenant's short chat, and how long a stream pauses when its worker is killed.

Exits 1 unless each median time to first token is within 5 times the idle one, and the pause is under a second. It
starts its own stack, and needs redis-server on PATH.
"""

import argparse
import json
import math
import random
import secrets
import socket
import statistics
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import pairwise
from pathlib import Path

import httpx
import psutil
from sharing import Tenant

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from rig.heavy import labels, long_paths, optional_strings, strictly
from rig.stack import MODEL, Stack

_CHAT = {"messages": [{"role": "user", "content": "Go on."}]}
_LOW = _CHAT | {"n": 128, "priority": "low"}


@contextmanager
def queued(tenant, body):
    """Keep one such request open. Yields what became of each."""
    with repeated(lambda over: _outcome(tenant, body, over)) as outcomes:
        yield outcomes


def _outcome(tenant, body, over):
    id = tenant.call("POST", "requests", json=body).json()["id"]
    while (status := tenant.call("GET", f"requests/{id}/timeline").json()["status"]) in ("queued", "running"):
        if over.wait(0.2):
            tenant.call("POST", f"requests/{id}/abort")
            return status
    return status


@contextmanager
def repeated(work, at_once=1):
    def again():
        while not over.is_set():
            try:
                outcomes.add(work(over))
            except httpx.HTTPStatusError as error:
                outcomes.add(error.response.status_code)

    outcomes, over = set(), threading.Event()
    threads = [threading.Thread(target=again) for _ in range(at_once)]
    for thread in threads:
        thread.start()
    time.sleep(2)
    try:
        yield outcomes
    finally:
        over.set()
        for thread in threads:
            thread.join()


def posted(tenant, path, body, at_once=1):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return repeated(lambda _: tenant.call("POST", tenant.url + path, content=content).status_code, at_once)


@contextmanager
def unread(tenant, key, clients=20):
    id = tenant.call("POST", "requests", json={"prompt": long_paths(9_900)}).json()["id"]
    tenant.call("GET", f"requests/{id}", params={"wait": 300})
    with ExitStack() as connections:
        for _ in range(clients):
            connection = connections.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(tenant.url).port)))
            head = f"GET /v1/requests/{id} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n\r\n"
            connection.sendall(head.encode())
        yield {"unread"}


def beside_heavy_requests(stack, options):
    keys = {name: secrets.token_hex(24) for name in ("heavy", "light")}
    served = stack.serve({"HEADRACE_OPERATOR_KEYS": ",".join(map(":".join, keys.items()))}, model=MODEL).ready()
    heavy, light = (Tenant(name, served.url, key, MODEL) for name, key in keys.items())
    lists = b'{"messages": [' + b",".join([b"[]"] * 2_700_000) + b"]}"
    cases = {
        "nothing": nullcontext,
        "n: 128, max_tokens: 4096": lambda: queued(heavy, _CHAT | {"n": 128, "max_tokens": 4096, "ignore_eos": True}),
        "2,000 optional strings": lambda: queued(heavy, _LOW | strictly(optional_strings(2000))),
        "400 optional strings": lambda: queued(heavy, _LOW | {"guided_json": optional_strings(400)}),
        "4,096 labels": lambda: queued(heavy, _LOW | {"guided_choice": labels()}),
        "8 MB to /tokenize, three at once": lambda: posted(heavy, "/tokenize", {"prompt": "7" * 8_000_000}, 3),
        "2.7 million empty lists": lambda: posted(heavy, "/v1/chat/completions", lists),
        "20 clients that do not read": lambda: unread(heavy, keys["heavy"]),
        "a graph answer of 330 MB": lambda: queued(heavy, {"prompt": long_paths(9_900), "n": 42}),
    }

    def first_token():
        time.sleep(random.uniform(0.02, 0.2))  # so that it arrives at any point of a step
        return 1000 * light.first_token_seconds(f"{secrets.token_hex(2)} Name a river.")

    def megabytes(service):
        children = psutil.Process(served.pid).children()
        return max(it.memory_info().rss for it in children if service in it.cmdline()) >> 20

    print("| Beside | It got | Median first token, ms | Ratio | p95, ms | Worker, MB | Gateway, MB |")
    print("|---" * 7 + "|")
    first_token()
    medians = []
    for name, case in cases.items():
        with case() as outcomes:
            waits = sorted(first_token() for _ in range(options.chats))
            memory = megabytes("worker"), megabytes("gateway")
        medians.append(median := statistics.median(waits))
        figures = round(median), round(median / medians[0], 1), round(waits[math.ceil(0.95 * len(waits)) - 1])
        cells = name, ", ".join(map(str, outcomes or ())), *figures, *memory
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    served.terminate()
    return max(medians) <= 5 * medians[0]


def pause_after_a_kill(stack, options):
    stack.redis()
    stack.aggregator()
    gateway, pauses = stack.gateway().ready(), []
    workers = [stack.worker(tasks="completion", threads=1, kv_cache_mb=64, name=str(number)) for number in range(2)]
    for _ in range(options.kills):
        for worker in workers:
            worker.ready()
        time.sleep(2 + random.random())
        id, times = secrets.token_hex(8), []
        body = {"model": MODEL, "prompt": "Once upon a time", "max_tokens": 96, "ignore_eos": True, "request_id": id}
        with httpx.stream("POST", f"{gateway.url}/v1/completions", json=body | {"stream": True}, timeout=60) as reply:
            for _ in filter(lambda line: line.startswith("data: {"), reply.iter_lines()):
                times.append(time.perf_counter())
                if len(times) == 32:
                    events = httpx.get(f"{gateway.url}/v1/requests/{id}/timeline").json()["events"]
                    (victim := workers[int(events[-1]["worker"])]).kill()
        pauses.append(max(later - earlier for earlier, later in pairwise(times)))
        victim.start()
    median, worst = statistics.median(pauses), max(pauses)
    print(f"\nOver {options.kills} kills a stream paused for {median:.2f} s at the median, and {worst:.2f} s at most.")
    return worst < 1


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chats", type=int, default=20, help="beside each")
    parser.add_argument("--kills", type=int, default=8)
    options, met = parser.parse_args(), []
    for part in (beside_heavy_requests, pause_after_a_kill):
        with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
            met.append(part(stack, options))
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
