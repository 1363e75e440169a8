"""`headrace drain`. It asks a gateway, or Redis itself, as it must in a worker's pod that knows no gateway."""

import json
import os
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from headrace import ApiError
from headrace_cli.failure import Failure
from headrace_cli.operate.command import connected, parse

_POLL_SECONDS = 0.2

Ask = Callable[[bool], Mapping[str, Any] | None]  # starts or undoes a drain; returns None if there is no such worker


def drain(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("worker", metavar="WORKER", help="Its name, as `headrace status` has it.")
    parser.add_argument("--undo", action="store_true", help="Let it take jobs again.")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="Fail after so long; the drain goes on.")
    parser.add_argument("--redis-url", help="Ask Redis itself. Default: HEADRACE_REDIS_URL, if no gateway is named.")
    options = parse(parser, arguments)
    gateway_named = options.url or os.environ.get("HEADRACE_URL")
    direct = options.redis_url or (os.environ.get("HEADRACE_REDIS_URL") and not gateway_named)
    name, start = options.worker, time.monotonic()
    with _through_redis(options) if direct else _through_gateway(options) as ask:
        if (progress := ask(not options.undo)) is None:
            raise Failure(f"no worker is named {name!r}; see `headrace status`")
        while not (options.undo or progress["drained"]):
            if options.timeout is not None and time.monotonic() - start >= options.timeout:
                raise Failure(f"{name} still has {progress['jobs']} jobs after {options.timeout:g} s, and drains on")
            time.sleep(_POLL_SECONDS)
            # Ask each time, since a worker that restarts forgets its drain. One that is gone counts as drained.
            progress = ask(True) or {"name": name, "jobs": 0, "drained": True}
    message = f"{name} takes jobs again" if options.undo else f"{name} has drained, and can be stopped"
    print(json.dumps(progress) if options.json else message)


@contextmanager
def _through_gateway(options: Namespace) -> Iterator[Ask]:
    def ask(on: bool) -> Mapping[str, Any] | None:
        try:
            return client.drain(options.worker, on)
        except ApiError as error:
            if error.code != "worker_not_found":
                raise
            return None

    with connected(options) as client:
        yield ask


@contextmanager
def _through_redis(options: Namespace) -> Iterator[Ask]:
    from headrace.broker import Unavailable
    from headrace_cli.redis_url import open_broker

    with open_broker(options.redis_url) as (broker, _, runner):
        try:
            yield lambda on: runner.run(broker.control.drain(options.worker, on))
        except Unavailable as error:
            raise Failure(f"{str(error).rstrip('.')}; check --redis-url") from error
