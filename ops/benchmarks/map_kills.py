"""`Client.map` on a pandas frame, through a kill of its caller, of Redis and of each service in turn.

The model is the tests' toy, which records each token that it computes, and each row is one token. It exits 1 unless
every answer is right, every row was submitted once, and nothing was computed again before the worker's kill, which
comes last and loses the tokens that it had not yet stored. It starts its own Redis and services, on loopback.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import pandas

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from headrace import Client
from rig.deployment import LEASE, Deployment
from rig.stack import Stack, wait_for
from rig.toy import MODEL, toy_text

PATIENCE = 3600


def call(url: str, rows: int) -> None:
    frame = pandas.DataFrame({"text": [f"row {number}" for number in range(rows)]})
    with Client(url) as client:
        result = client.map(frame, "{text}", task="completion", max_tokens=1)
    print("right:", (result["answer"] == [toy_text(text, 1) for text in frame["text"]]).sum())


def measure(stack: Stack, client: Client, deployment: Deployment, rows: int) -> dict[str, Any]:
    aggregator, worker = stack.aggregator(data_dir=stack.directory), deployment.worker()
    command = [sys.executable, __file__, "--rows", str(rows), "--call", deployment.gateway.ready().url]
    worker.ready()
    began, caller = time.monotonic(), stack.run("caller", command, env={"XDG_CACHE_HOME": str(stack.directory)})

    def counted(name: str) -> int:
        assert caller.alive or "right:" in caller.output, caller.output
        return sum(batch["request_counts"][name] for batch in client.batches(100))

    def repeats() -> int:
        return sum(count - 1 for count in Counter(token.seed for token in worker.gate.passed()).values())

    victims = {"caller": caller, "gateway": deployment.gateway, "aggregator": aggregator, "redis": deployment.redis}
    kills, repeated = {}, 0
    for turn, (name, process) in enumerate((victims | {"worker": worker}).items(), 1):
        goal = max(rows * turn // 7, max(kills.values(), default=0) + 1)
        wait_for(lambda goal=goal: counted("completed") >= goal, f"{goal} rows", PATIENCE, every=0.1)
        if process is worker:
            repeated = repeats()
        process.kill()
        process.start()
        kills[name] = counted("completed")
        print(f"{time.monotonic() - began:4.0f} s: killed the {name} at {kills[name]:,} rows", file=sys.stderr)
    caller.wait(PATIENCE)
    return {
        "rows": rows,
        "right": int(caller.output.rpartition("right:")[2]),
        "submitted": counted("total"),
        "killed_at": kills,
        "computed_again": {"before_the_workers_kill": repeated, "in_all": repeats()},
        "seconds": round(time.monotonic() - began),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--call", metavar="URL", help="be the caller")
    options = parser.parse_args()
    if options.call:
        return call(options.call, options.rows)
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder), lease_seconds=2 * LEASE) as stack:
        redis, gateway = stack.redis(), stack.gateway(model=MODEL, data_dir=folder)
        with Client(gateway.url) as client:
            report = measure(stack, client, Deployment(stack, gateway, client, redis), options.rows)
    print(json.dumps(report, indent=2))
    is_whole = report["right"] == report["submitted"] == options.rows > max(report["killed_at"].values())
    raise SystemExit(not is_whole or report["computed_again"]["before_the_workers_kill"] > 0)


if __name__ == "__main__":
    main()
