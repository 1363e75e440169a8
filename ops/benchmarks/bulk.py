"""A large batch through crashes.

It notes each process's memory once a tenth of the rows are done, and then kills Redis and every service in turn, and
the aggregator again while it writes the output. It exits 1 unless every row is answered once and in order, and no
process's later peak is more than a quarter, or 16 MB, above what it had at that mark.
It starts its own Redis and services, on loopback, and needs redis-server on PATH and Linux's /proc. A million rows take
about 1.5 GB in the temporary folder.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from openai.types import Batch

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


def memory_mb(process: Process, field: str) -> float:
    """Read VmRSS, which is the resident memory now, or VmHWM, which is its peak."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return round(int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024, 1)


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


def run_batch(stack: Stack, options: argparse.Namespace) -> dict[str, Any]:
    count, mark = options.rows, options.mark or options.rows // 10
    asked = partial(rows, count, options.model_every, options.model)
    processes, path = start(stack, options.model if options.model_every else None), stack.directory / "rows.jsonl"
    with path.open("wb") as file:
        file.writelines(jsonl([it]) for it in asked())
    api, began = Api(processes["gateway"].url), time.monotonic()
    id = api.start(api.files.create(file=path, purpose="batch").id)
    peaks, kills = dict.fromkeys(processes, 0.0), []

    def reach(done: int) -> Batch:
        batch = api.when(id, lambda it: it.request_counts.completed >= done or it.status in ENDINGS, "rows", PATIENCE)
        print(f"{time.monotonic() - began:5.0f} s: {batch.request_counts.completed:,} rows", file=sys.stderr)
        return batch

    def kill(name: str, batch: Batch) -> None:
        peaks[name] = max(peaks[name], memory_mb(processes[name], "VmHWM"))
        kills.append(f"{name} at {batch.request_counts.completed:,} rows, {batch.status}")
        processes[name].restart()

    reach(mark)
    marked = time.monotonic()
    at_mark = {name: memory_mb(process, "VmRSS") for name, process in processes.items()}
    earlier = {name: memory_mb(process, "VmHWM") for name, process in processes.items()}
    for process in processes.values():
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # starts its peak afresh

    for turn, name in enumerate(processes if options.kill else (), 1):
        batch = reach(mark + (count - mark) * turn // (len(processes) + 2))
        if batch.status != "in_progress":
            raise SystemExit(f"the batch was {batch.status} before the {name} was killed; give it more rows")
        kill(name, batch)
    batch = api.when(id, lambda it: it.status != "in_progress", "the last row", PATIENCE)
    if options.kill and batch.status == "finalizing":
        kill("aggregator", batch)
    batch = api.when(id, lambda it: it.status in ENDINGS, "the end", PATIENCE)
    ended = time.monotonic()

    with api.files.with_streaming_response.content(batch.output_file_id) as reply:
        pairs = zip(asked(), map(json.loads, reply.iter_lines()), strict=True)
        right = sum(
            line["custom_id"] == it["custom_id"] and (line["custom_id"].startswith("model") or solves(line))
            for it, line in pairs
        )
    peaks = {name: max(peaks[name], memory_mb(process.ready(), "VmHWM")) for name, process in processes.items()}
    return {
        "rows": count,
        "model_rows": len(range(0, count, options.model_every)) if options.model_every else 0,
        "right": right,
        "counts": batch.request_counts.to_dict(),
        "kills": kills,
        "seconds": round(ended - began, 1),
        "mark": mark,
        "rows_a_second": {"to_mark": round(mark / (marked - began)), "after": round((count - mark) / (ended - marked))},
        "peak_mb_before_mark": earlier,
        "mb_at_mark": at_mark,
        "peak_mb_after_mark": peaks,
    }


def passes(report: dict[str, Any]) -> bool:
    count, peaks = report["rows"], report["peak_mb_after_mark"]
    once = report["right"] == count and report["counts"] == {"completed": count, "failed": 0, "total": count}
    return once and all(peaks[name] <= mb + max(mb / 4, 16) for name, mb in report["mb_at_mark"].items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--mark", type=int, help="the row from which memory must be flat; a tenth of them by default")
    parser.add_argument("--model-every", type=int, default=200, help="one row in so many is the model's; 0 for none")
    parser.add_argument("--kill", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        report = run_batch(stack, options)
    print(json.dumps(report, indent=2))
    raise SystemExit(not passes(report))


if __name__ == "__main__":
    main()
