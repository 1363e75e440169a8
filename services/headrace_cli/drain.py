"""`headrace drain`: through a gateway, or straight through Redis, as beside a worker that knows no gateway."""

import asyncio
import json
import os
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from headrace import ApiError
from headrace_cli.failure import Failure
from headrace_cli.operate import connected, parse

_POLL_SECONDS = 0.2

Ask = Callable[[bool], Mapping[str, Any] | None]  # starts or undoes a drain; None: no such worker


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
            # Asked for each time, since a worker that has restarted knows of no drain. One that is gone has drained.
            progress = ask(True) or {"name": name, "jobs": 0, "drained": True}
    news = f"{name} takes jobs again" if options.undo else f"{name} has drained, and can be stopped"
    print(json.dumps(progress) if options.json else news)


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
    from headrace.broker import Broker, Unavailable
    from headrace.settings.common import CommonSettings
    from headrace_cli.flags import load, variable
    from headrace_cli.redis_url import check_redis_url

    if options.redis_url:
        os.environ[variable("redis_url")] = options.redis_url
    settings = load(CommonSettings)
    check_redis_url(settings.redis_url)
    broker = Broker(settings)
    with asyncio.Runner() as runner:
        try:
            yield lambda on: runner.run(broker.control.drain(options.worker, on))
        except Unavailable as error:
            raise Failure(f"{str(error).rstrip('.')}; check --redis-url") from error
        finally:
            runner.run(broker.close())
