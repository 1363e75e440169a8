"""Whether the host keeps up with a GPU: the whole stack, on a runner that only waits out an H100's step times.

It starts its own Redis (with appendfsync always), gateway, aggregator and worker, and needs redis-server on PATH.
Only the model's tokenizer is used. The client runs here too, on the same cores.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import psutil
import uvloop
from timed_runner import PAGES, STEP_TOKENS, TIMES

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from headrace_worker.engine.paged.pool import PagePool
from headrace_worker.engine.paged.scheduler import Scheduler
from headrace_worker.engine.paged.state import SequenceState
from headrace_worker.engine.remote.discovery import read_tokenizer
from rig.stack import MODEL, Stack

_CASES = {"8B streamed": ("8B", True, 6), "0.6B whole": ("0.6B", False, 20), "0.6B streamed": ("0.6B", True, 12)}


def runner_rate(times, requests, options):
    """Tokens a second if the host took no time: the real scheduler, and each user's next prompt there at once."""
    scheduler, numbers, seconds = Scheduler(PagePool(PAGES), STEP_TOKENS), count(), 0.0

    def arrive():
        if (number := next(numbers)) < requests:
            scheduler.add(SequenceState([number] * options.prompt))

    for _ in range(options.users):
        arrive()
    while counts := scheduler.plan().counts:
        seconds += times.seconds([(sequence.computed, tokens) for sequence, tokens in counts.items()])
        for sequence, tokens in counts.items():
            scheduler.advance(sequence, tokens)
            if sequence.computed == len(sequence.tokens):
                sequence.tokens.append(0)
            if len(sequence.tokens) == options.prompt + options.output:
                scheduler.remove(sequence)
                arrive()
    return requests * options.output / seconds


def http_requests(number, stream, options):
    """Each has a text prompt of its own, made of words that are one token each."""
    tokenizer = read_tokenizer(MODEL, None)
    pieces = (tokenizer.decode([token]) for token in range(tokenizer.backend.get_vocab_size()))
    words = [it for it in pieces if it[:1] == " " and it[1:].isalpha() and len(tokenizer.encode(it)) == 1]
    fields = {"model": MODEL, "max_tokens": options.output, "temperature": 0.7, "ignore_eos": True}
    if stream:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: "
    prompts = ("".join(random.choices(words, k=options.prompt)) for _ in range(number))
    bodies = (json.dumps(fields | {"prompt": prompt}).encode() for prompt in prompts)
    return [b"%b%d\r\n\r\n%b" % (head, len(body), body) for body in bodies]


class User(asyncio.Protocol):
    """Sends requests one after another on one connection. It counts the events, and parses only the usage."""

    def __init__(self, requests, stream, options):
        self.done = asyncio.get_running_loop().create_future()
        self.events = 0
        self._requests, self._received = requests, bytearray()
        self._ending = b"\r\n0\r\n\r\n" if stream else b"}}}"
        self._usage = b'"usage":{"prompt_tokens":%d,"completion_tokens":%d,' % (options.prompt, options.output)

    def connection_made(self, transport):
        self._transport = transport
        self._ask()

    def data_received(self, data):
        self._received += data
        if not self._received.startswith(b"HTTP/1.1 200"):
            self._fail()
        elif self._received.endswith(self._ending):
            self.events += self._received.count(b"\ndata: {")
            self._ask() if self._usage in self._received[-400:] else self._fail()

    def connection_lost(self, error):
        self._fail()

    def _ask(self):
        self._received.clear()
        if request := next(self._requests, None):
            self._transport.write(request)
        else:
            self.done.set_result(None)
            self._transport.close()

    def _fail(self):
        if not self.done.done():
            self.done.set_exception(SystemExit(f"a reply was not what was asked for: {bytes(self._received[-400:])}"))


async def send(port, requests, stream, options):
    """Returns the number of events."""
    loop, left = asyncio.get_running_loop(), iter(requests)
    opening = (
        loop.create_connection(lambda: User(left, stream, options), "127.0.0.1", port) for _ in range(options.users)
    )
    users = [user for _, user in await asyncio.gather(*opening)]
    await asyncio.gather(*(user.done for user in users))
    return sum(user.events for user in users)


def measure(case, options):
    """The runner's own rate, the stack's, events a token, and each process's microseconds a token."""
    size, stream, turns = _CASES[case]
    number = options.users * turns
    tokens = number * options.output
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        launcher = [sys.executable, str(Path(__file__).with_name("timed_runner.py")), size]
        hold = {} if options.stream_hold_ms is None else {"stream_hold_ms": options.stream_hold_ms}
        services = {
            "Redis": stack.redis(),
            "aggregator": stack.aggregator().ready(),
            "worker": stack.worker(launcher=launcher, tasks="completion", batch_max_size=options.users, **hold).ready(),
            "gateway": stack.gateway().ready(),
        }
        processes = {name: psutil.Process(it.pid) for name, it in services.items()} | {"client": psutil.Process()}
        port = int(services["gateway"].url.rpartition(":")[2])
        requests = http_requests(options.users + number, stream, options)
        uvloop.run(send(port, requests[: options.users], stream, options))  # to warm up

        before, start = {name: sum(it.cpu_times()[:4]) for name, it in processes.items()}, time.perf_counter()
        events = uvloop.run(send(port, requests[options.users :], stream, options))
        rate = tokens / (time.perf_counter() - start)
        spent = {name: (sum(it.cpu_times()[:4]) - before[name]) * 1e6 / tokens for name, it in processes.items()}
    own = runner_rate(TIMES[size], number, options)
    return {"runner": own, "stack": rate, "kept, %": 100 * rate / own, "events a token": events / tokens} | spent


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=list(_CASES))
    parser.add_argument("--users", type=int, default=256)
    parser.add_argument("--prompt", type=int, default=256, help="tokens")
    parser.add_argument("--output", type=int, default=128, help="tokens")
    parser.add_argument("--rounds", type=int, default=3, help="the median counts")
    parser.add_argument("--stream-hold-ms", type=float, help="the worker's")
    options = parser.parse_args()

    print("Rates are tokens a second. Under a process is its processor time for a token, in microseconds.\n")
    for case in options.cases:
        rounds = [measure(case, options) for _ in range(options.rounds)]
        if case == options.cases[0]:
            print("| |", " | ".join(rounds[0]), "|\n" + "|---" * (len(rounds[0]) + 1) + "|")
        medians = (statistics.median(each[name] for each in rounds) for name in rounds[0])
        print(f"| {case} |", " | ".join(f"{it:,.0f}" if it > 999 else f"{it:.1f}" for it in medians), "|", flush=True)


if __name__ == "__main__":
    main()
