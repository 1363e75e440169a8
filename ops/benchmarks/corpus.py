"""Embeds a corpus with `headrace run` through a kill of each service, and of the command itself.

It checks that every text has its own vector, in order, and was counted once, and reports each process's memory.
"""

import argparse
import csv
import json
import re
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from pathlib import Path

import httpx
import psutil
import pyarrow.parquet

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from headrace import Client
from headrace_worker.engine.remote.discovery import read_tokenizer
from rig.retrieval import EMBEDDER, short_texts
from rig.stack import HEADRACE, Process, Stack

LEASE_SECONDS = 4


def counted_tokens(url: str) -> int:
    """The tokens of the results that Redis has accepted, as of the worker's last heartbeat."""
    with suppress(httpx.TransportError):
        found = re.findall(r"^headrace_prompt_tokens_total\S* (\S+)$", httpx.get(f"{url}/metrics").text, re.MULTILINE)
        return int(sum(map(float, found)))
    return 0


def run_through_kills(victims: dict[str, Process], url: str, tokens: int) -> dict[str, list[int]]:
    """Kill each in turn, evenly spaced. Returns each one's peak megabytes in each quarter of the work."""
    peaks: dict[str, list[int]] = defaultdict(lambda: [0] * 4)
    waiting, share = list(victims), 0.0
    while victims["run"].alive:
        share = max(share, counted_tokens(url) / tokens)
        for name, process in victims.items():
            with suppress(psutil.Error):
                quarter, size = min(int(4 * share), 3), psutil.Process(process.pid).memory_info().rss >> 20
                peaks[name][quarter] = max(peaks[name][quarter], size)
        if waiting and share > (len(victims) - len(waiting) + 1) / (len(victims) + 2):
            print(f"killing {waiting[0]} at {share:.0%}", file=sys.stderr)
            victims[waiting.pop(0)].restart()
        time.sleep(0.5)
    assert victims["run"].wait() == 0, victims["run"].output
    assert not waiting, f"the run ended before {waiting} were killed; give more --texts"
    return peaks


def check(output: Path, count: int, url: str, every: int) -> int:
    """Compare the rows with the input, and some of their vectors with fresh ones, bit for bit. Returns how many."""
    texts, rows, compared, seen = short_texts(count), 0, 0, set()
    with Client(url) as client:
        for batch in pyarrow.parquet.ParquetFile(output).iter_batches(2048):
            own, vectors = list(islice(texts, len(batch))), batch["embedding"].to_pylist()
            assert batch["text"].to_pylist() == own and batch["error"].null_count == len(batch)
            assert vectors[::every] == client.embed(own[::every])
            seen.update(hash(tuple(it)) for it in vectors)
            rows, compared = rows + len(batch), compared + len(own[::every])
    assert rows == len(seen) == count
    return compared


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=100_000)
    parser.add_argument("--model", default=EMBEDDER)
    parser.add_argument("--check-every", type=int, default=7, help="Embed every Nth text again; 1 for all.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, Stack(folder := Path(name), lease_seconds=LEASE_SECONDS) as stack:
        with (source := folder / "texts.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["text"])
            writer.writerows([text] for text in short_texts(options.texts))
        redis, stack.common["data_dir"] = stack.redis(), folder
        victims = {"worker": stack.worker(model=options.model, tasks="embedding"), "aggregator": stack.aggregator()}
        victims |= {"gateway": stack.gateway(), "redis": redis}
        for process in victims.values():
            process.ready()
        url, output = victims["gateway"].url, folder / "vectors.parquet"
        tokenizer = read_tokenizer(options.model, None)
        tokens = sum(len(tokenizer.encode(text)) for text in short_texts(options.texts))

        began, flags = time.monotonic(), ["--embed", "text", "-o", str(output), "--url", url]
        victims["run"] = stack.run("run", [*HEADRACE, "run", str(source), *flags])
        peaks = run_through_kills(victims, url, tokens)
        seconds = time.monotonic() - began
        time.sleep(LEASE_SECONDS)  # for the worker's last counts
        counted = counted_tokens(url)
        assert counted <= tokens, "some texts were answered twice"  # a killed worker loses its last counts
        compared = check(output, options.texts, url, options.check_every)
    figures = {"texts": options.texts, "seconds": round(seconds, 1), "texts_a_second": round(options.texts / seconds)}
    figures |= {"tokens": tokens, "tokens_counted": counted, "vectors_compared": compared}
    print(json.dumps(figures | {"peak_mb_by_quarter": peaks}))


if __name__ == "__main__":
    main()
