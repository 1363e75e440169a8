"""A large batch through crashes.

It runs a batch and then one of ten times the size, each on a fresh stack in which every service and Redis is
killed once. It exits 1 unless every row is answered once and in order, time grows at most linearly, and no process's
peak memory grows by more than half.
It starts its own Redis and services, on loopback, and needs redis-server on PATH and Linux's /proc.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from rig.batching import ENDINGS, Api, Json, graph_row, jsonl, row, solves
from rig.stack import MODEL, Process, Stack

PATIENCE = 3600
SUBJECTS = ("rivers", "bread", "chess", "the moon", "trains", "bees", "glass", "maps")


def rows(count: int, model_every: int, model: str) -> Iterator[Json]:
    for number in range(count):
        if model_every and number % model_every == 0:
            prompt = f"Fact {number} about {SUBJECTS[number // model_every % len(SUBJECTS)]}:"
            yield row(f"model-{number}", model=model, prompt=prompt, max_tokens=4)
        else:
            yield graph_row(number)


def peak_mb(process: Process) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) / 1024


def start(stack: Stack, model: str | None) -> dict[str, Process]:
    processes = {
        "redis": stack.redis(),
        "gateway": stack.gateway(model=model or MODEL, data_dir=stack.directory),
        "aggregator": stack.aggregator(data_dir=stack.directory),
        "graph worker": stack.worker(tasks="graph"),
    }
    if model:
        processes["model worker"] = stack.worker(model=model, tasks="completion,chat", kv_cache_mb=512)
    return {name: process.ready() for name, process in processes.items()}


def run_batch(count: int, model_every: int, model: str, kill: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        processes, path = start(stack, model if model_every else None), Path(folder, "rows.jsonl")
        with path.open("wb") as file:
            file.writelines(jsonl([it]) for it in rows(count, model_every, model))
        api, began, peaks = Api(processes["gateway"].url), time.monotonic(), {}
        id = api.start(api.files.create(file=path, purpose="batch").id)
        for turn, (name, process) in enumerate(processes.items() if kill else (), 1):
            done = count * turn // (len(processes) + 2)
            batch = api.when(id, lambda it, done=done: it.request_counts.completed >= done, "progress", PATIENCE)
            if batch.status != "in_progress":
                raise SystemExit(f"the batch was {batch.status} before the {name} was killed; give it more rows")
            peaks[name] = peak_mb(process)
            process.restart()
        batch = api.when(id, lambda it: it.status in ENDINGS, "the end", PATIENCE)
        seconds = time.monotonic() - began

        with api.files.with_streaming_response.content(batch.output_file_id) as reply:
            pairs = zip(rows(count, model_every, model), map(json.loads, reply.iter_lines()), strict=True)
            right = sum(
                line["custom_id"] == asked["custom_id"] and (line["custom_id"].startswith("model") or solves(line))
                for asked, line in pairs
            )
        peaks = {name: round(max(peaks.get(name, 0), peak_mb(it.ready())), 1) for name, it in processes.items()}
    return {"rows": count, "right": right, "seconds": round(seconds, 1), "rows_a_second": round(count / seconds)} | {
        "model_rows": len(range(0, count, model_every)) if model_every else 0,
        "peak_mb": peaks,
    }


def crashes(options: argparse.Namespace) -> bool:
    small, large = (
        run_batch(count, options.model_every, options.model, options.kill)
        for count in (options.rows // 10, options.rows)
    )
    time_ratio = round(large["seconds"] / small["seconds"], 2)
    memory = {name: round(large["peak_mb"][name] / peak, 2) for name, peak in small["peak_mb"].items()}
    print(json.dumps({"small": small, "large": large, "time_ratio": time_ratio, "memory_ratios": memory}, indent=2))
    return all(it["right"] == it["rows"] for it in (small, large)) and time_ratio <= 11 and max(memory.values()) <= 1.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, default=100_000, help="in the large batch; the small one has a tenth")
    parser.add_argument("--model-every", type=int, default=200, help="one row in so many is the model's; 0 for none")
    parser.add_argument("--kill", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    raise SystemExit(not crashes(options))


if __name__ == "__main__":
    main()
