"""What the stack costs around the engine: throughput on `batch`, graph prompts, memory, start-up and idling.

It starts its own `headrace serve`, and needs redis-server on PATH. The model must have been served once before.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from driver import complete, measure, open_url
from workloads import Workload, read_lines, workload

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from headrace.messages import Sampling
from headrace.settings.worker import WorkerSettings
from headrace_worker.engine.interface import EngineConfig, Generation, Generator
from headrace_worker.engine.loading.factory import load_engine
from rig.stack import MODEL, Stack

_MB = 1 << 20


async def bare(engine: Generator, work: Workload) -> float:
    users = asyncio.Semaphore(work.users)

    async def ask(prompt: str, tokens: int) -> None:
        async with users:
            sampling = Sampling(max_tokens=tokens, temperature=0, ignore_eos=True)
            async for _ in engine.generate(Generation(engine.tokenizer.encode(prompt), sampling)):
                pass

    start = time.perf_counter()
    await asyncio.gather(*(ask(*request) for request in work.requests))
    return sum(tokens for _, tokens in work.requests) / (time.perf_counter() - start)


def throughput(url: str, model: str, data: Path, rounds: int) -> None:
    engine, alone, whole = load_engine(EngineConfig(model)), [], []
    for tag in range(1000, 1000 + rounds):
        alone.append(asyncio.run(bare(engine, workload("batch", data, tag))))
        whole.append(measure(url, model, workload("batch", data, tag))["tokens_per_s"])
    engine.close()
    share = statistics.median(ours / theirs for ours, theirs in zip(whole, alone, strict=True))
    print(f"batch: {statistics.median(whole):.0f} tokens/s; bare, {statistics.median(alone):.0f}; {share:.1%} is kept")


def graphs(url: str, data: Path) -> None:
    prompts = [row["prompt"] for row in read_lines(data / "mixed_gold.jsonl") if row["task"] == "graph"]
    waits = []
    for prompt in prompts:
        time.sleep(0.02)
        start = time.perf_counter()
        complete(url, prompt=prompt)
        waits.append(time.perf_counter() - start)
    start = time.perf_counter()
    with ThreadPoolExecutor(4) as clients:
        answered = sum(clients.map(lambda _: len(complete(url, prompt=prompts)["choices"]), range(50)))
    rate = answered / (time.perf_counter() - start)
    print(f"graph: {statistics.median(waits) * 1000:.1f} ms at the median alone, {rate:.0f} a second in lists")


def memory(url: str, processes: list[psutil.Process]) -> None:
    time.sleep(2)  # for a heartbeat
    with open_url(f"{url}/v1/status") as reply:
        figures = next(worker["figures"] for worker in json.load(reply)["workers"] if worker["model"])
    pages = (figures["pages_used"] + figures["pages_cached"]) * figures["page_bytes"]
    resident = max(process.memory_info().rss for process in processes)
    print(f"worker: {resident // _MB} MB resident, of which {pages // _MB} MB are KV pages that hold tokens")


def idling(processes: list[psutil.Process], seconds: float = 20) -> None:
    def spent() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = spent()
    time.sleep(seconds)
    print(f"idle: {(spent() - before) / seconds:.1%} of a core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--stream-hold-ms", type=float, default=WorkerSettings().stream_hold_ms)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        start = time.perf_counter()
        served = stack.serve(model=options.model, stream_hold_ms=options.stream_hold_ms).ready()
        print(f"ready after {time.perf_counter() - start:.1f} s")
        processes = [root := psutil.Process(served.pid), *root.children(recursive=True)]
        throughput(served.url, options.model, options.data, options.rounds)
        graphs(served.url, options.data)
        memory(served.url, processes)
        idling(processes)
        served.terminate()


if __name__ == "__main__":
    main()
