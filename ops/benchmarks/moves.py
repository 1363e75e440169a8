"""Measures moves on two workers of one thread each: a migration's pause, phase splitting, and a drain under load."""

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from driver import chunk_times, complete, p99

from headrace import Client
from rig.stack import MODEL, Stack, wait_for

WORDS = "the of and to in is was for on with as by at from that this water mill river stone wheel grain".split()  # noqa: SIM905
NAMES = "one", "two"


class Pair:
    def __init__(self, url: str, client: Client) -> None:
        self.url, self.client = url, client

    def stream(self, prompt: int, tokens: int) -> list[float]:
        """Each word is a token, and no two prompts begin alike."""
        return chunk_times(self.url, MODEL, " ".join(random.choices(WORDS, k=prompt)), tokens)

    def workers(self) -> dict[str, Any]:
        return {worker["name"]: worker for worker in self.client.status()["workers"]}

    def busiest(self) -> str | None:
        worker = max(self.workers().values(), key=lambda worker: worker["sequences"])
        return worker["name"] if worker["sequences"] else None

    def drain(self, name: str) -> None:
        self.client.drain(name)
        wait_for(lambda: self.client.drain(name, None)["drained"], f"{name} to drain", every=0.2)

    def total(self, figure: str) -> int:
        return sum(worker["figures"].get(figure, 0) for worker in self.workers().values())

    def rest(self) -> None:
        time.sleep(0.6)  # two heartbeats


@contextmanager
def pair(roles: tuple[str, str] = ("mixed", "mixed"), **settings: Any) -> Iterator[Pair]:
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder), lease_seconds=2) as stack:
        stack.redis()
        stack.aggregator()
        workers = [
            stack.worker(name=name, role=role, threads=1, tasks="completion", **settings)
            for name, role in zip(NAMES, roles, strict=True)
        ]
        gateway = stack.gateway()
        for process in (gateway, *workers):
            process.ready()
        with Client(gateway.url) as client:
            two = Pair(gateway.url, client)
            two.rest()
            two.stream(8, 8)
            yield two


def pause(repeats: int) -> None:
    """The longest gap in a stream while its worker drains, less an ordinary one. The receiver has none of its pages."""
    print("| Context | Of that generated | Step, ms | Pause, ms: median (range) | In steps |\n" + "|---" * 5 + "|")
    with pair(stream_hold_ms=0) as two, ThreadPoolExecutor(1) as user:
        for context, generated in ((256, 40), (4096, 40), (1024, 900)):
            steps, pauses = [], []
            for _ in range(repeats if generated < 100 else 1):
                made, moved = two.total("tokens"), two.client.status()["migrations"]
                streaming = user.submit(two.stream, context - generated, generated + 70)
                wait_for(lambda due=made + generated - 40: two.total("tokens") > due, "its tokens", every=0.1)
                source, start = two.busiest(), time.perf_counter()
                two.drain(source)
                end, times = time.perf_counter(), streaming.result()[1:]
                if two.client.status()["migrations"] != moved + 1:
                    raise SystemExit("the stream ended before it moved")
                two.client.drain(source, False)
                two.rest()
                steps.append(statistics.median(after - before for before, after in pairwise(times)))
                gaps = [after - before for before, after in pairwise(times) if after > start and before < end]
                pauses.append(1000 * (max(gaps) - steps[-1]))
            step, usual = 1000 * statistics.median(steps), statistics.median(pauses)
            spread = f"{usual:.1f} ({min(pauses):.1f} to {max(pauses):.1f})"
            print(f"| {context} | {generated} | {step:.1f} | {spread} | {usual / step:.1f} |")


def chats_and_long_prompts(two: Pair, seconds: float) -> str:
    """Eight users send chats of 64 tokens for 128, and one sends prompts of 2,048 for 16, each without a break."""

    def user(prompt: int, tokens: int, delay: float) -> list[list[float]]:
        time.sleep(delay)
        streams = []
        while time.perf_counter() < end:
            streams.append(two.stream(prompt, tokens))
        return streams

    start, made, computed = time.perf_counter(), two.total("tokens"), two.total("computed_tokens")
    end = start + seconds
    with ThreadPoolExecutor(9) as users:
        chats = [users.submit(user, 64, 128, number / 8) for number in range(8)]
        long = users.submit(user, 2048, 16, 1)
        time.sleep(seconds)
        made, computed = two.total("tokens") - made, two.total("computed_tokens") - computed
    streams = [times for chat in chats for times in chat.result()]
    gaps = [after - before for times in streams + long.result() for before, after in pairwise(times[1:])]
    firsts = [statistics.median(times[1] - times[0] for times in kind) for kind in (streams, long.result())]
    rates = f"{made / seconds:.0f} | {(computed - made) / seconds:.0f}"
    return f"{1000 * p99(gaps):.0f} | {rates} | {firsts[0]:.2f} | {firsts[1]:.2f}"


def split(seconds: float, hold: float) -> None:
    print("| Workers | p99 gap, ms | Output tokens/s | Prompt tokens/s | A chat's first token, s | A long prompt's |")
    print("|---" * 6 + "|")
    for roles in (("mixed", "mixed"), ("prefill", "decode")):
        with pair(roles, stream_hold_ms=hold) as two:
            print(f"| {' and '.join(roles)} | {chats_and_long_prompts(two, seconds)} |", flush=True)


def drain() -> None:
    """Sixteen users send two requests each. Every token but a request's last has to be computed, once."""

    def ask(number: int) -> dict[str, Any]:
        time.sleep(number % 16 / 20)
        prompt = " ".join(random.choices(WORDS, k=128))
        return complete(two.url, model=MODEL, prompt=prompt, max_tokens=96, ignore_eos=True)

    with pair() as two, ThreadPoolExecutor(16) as users:
        two.rest()
        computed = two.total("computed_tokens")
        replies = users.map(ask, range(32))
        time.sleep(1.5)
        start = time.perf_counter()
        two.drain(two.busiest())
        taken, replies = time.perf_counter() - start, list(replies)
        two.rest()
        usages = [reply["usage"] for reply in replies]
        needed = sum(it["total_tokens"] - 1 - it["prompt_tokens_details"]["cached_tokens"] for it in usages)
        failed = sum(reply["choices"][0]["finish_reason"] != "length" for reply in replies)
        again, moved = two.total("computed_tokens") - computed - needed, two.client.status()["migrations"]
        print(f"Drained in {taken:.1f} s: {moved} jobs moved, {failed} of 32 failed, {again} tokens computed again")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("pause", "split", "drain"))
    parser.add_argument("--repeats", type=int, default=5, help="migrations at each context")
    parser.add_argument("--seconds", type=float, default=20, help="of load on each kind of pair")
    parser.add_argument("--stream-hold-ms", type=float, default=50, help="for phase splitting")
    options = parser.parse_args()
    parts = {
        "pause": lambda: pause(options.repeats),
        "split": lambda: split(options.seconds, options.stream_hold_ms),
        "drain": drain,
    }
    for name in [options.only] if options.only else parts:
        parts[name]()
        print(flush=True)


if __name__ == "__main__":
    main()
