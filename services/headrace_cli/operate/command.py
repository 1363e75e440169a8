"""`headrace status`, `requests`, `abort` and `drain`. The plain install is enough to ask a gateway."""

import json
import os
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice
from typing import Any, get_args

import httpx

from headrace import ApiError, Client, Status, Unreachable
from headrace.client.gateways import DEFAULT_URL, TIMEOUT
from headrace.terminal import show, table
from headrace_cli.arguments import number, positive
from headrace_cli.failure import Exit, Failure
from headrace_cli.operate.report import age, fetch, report
from headrace_cli.operate.watch import watch

_RETRY_SECONDS = 1  # short, because someone is waiting at a terminal
_WATCH_TIMEOUT_SECONDS = 5  # a frozen gateway must not look like a quiet one
_POLL_SECONDS = 0.2

Ask = Callable[[bool], Mapping[str, Any] | None]  # starts or undoes a drain; returns None if there is no such worker


def status(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument(
        "--watch",
        nargs="?",
        const=1.0,
        type=number("of seconds from 0.1 to 3600", lambda seconds: 0.1 <= seconds <= 3600),
        metavar="SECONDS",
        help="Keep it up to date, with throughput and latency, until Ctrl-C. Default: every second.",
    )
    options = _parse(parser, arguments)
    with _connected(options, _WATCH_TIMEOUT_SECONDS if options.watch else None) as client:
        if options.watch:
            watch(client, options.watch, options.json)
        elif options.json:
            print(json.dumps(client.status()))
        else:
            show(*report(fetch(client)))


def requests(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("--status", choices=get_args(Status), help="Only the requests in this state.")
    parser.add_argument("--limit", type=positive, default=50, metavar="N", help="The most to list. Default: 50.")
    options = _parse(parser, arguments)
    with _connected(options) as client:
        found = list(islice(client.requests(options.status), options.limit + 1))
    shown = found[: options.limit]
    if options.json:
        print(json.dumps([asdict(request) for request in shown]))
        return
    rows = [{"id": it.id, "status": it.status, "prompts": it.prompts, "age": age(it.created)} for it in shown]
    show(*table(rows) if rows else ["No requests."])
    if found != shown:
        print("There are more; raise --limit.")


def abort(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("ids", nargs="+", metavar="ID")
    options, unknown = _parse(parser, arguments), []
    with _connected(options) as client:
        for request_id in options.ids:
            try:
                outcome = client.abort(request_id)
            except ApiError as error:
                if error.code != "request_not_found":
                    raise
                unknown.append(str(error))
            else:
                print(json.dumps({"id": request_id, "status": outcome}) if options.json else f"{request_id} {outcome}")
    if unknown:
        raise Failure("; ".join(unknown))


def drain(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    """Drain a worker through a gateway, or through Redis, as in a worker's pod that knows no gateway."""
    parser.add_argument("worker", metavar="WORKER", help="Its name, as `headrace status` has it.")
    parser.add_argument("--undo", action="store_true", help="Let it take jobs again.")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="Fail after so long; the drain goes on.")
    parser.add_argument("--redis-url", help="Ask Redis itself. Default: HEADRACE_REDIS_URL, if no gateway is named.")
    options = _parse(parser, arguments)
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


def _parse(parser: ArgumentParser, arguments: Sequence[str]) -> Namespace:
    """Add the flags that all these commands share, and parse the arguments."""
    parser.add_argument("--url", help=f"The gateway. Default: HEADRACE_URL, or {DEFAULT_URL}.")
    parser.add_argument("--api-key", metavar="KEY", help="Default: HEADRACE_API_KEY, which other users cannot see.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    return parser.parse_args(arguments)


@contextmanager
def _connected(options: Namespace, timeout_seconds: float | None = None) -> Iterator[Client]:
    try:
        with httpx.Client(timeout=timeout_seconds or TIMEOUT) as http:
            yield Client(options.url, api_key=options.api_key, retry_seconds=_RETRY_SECONDS, http=http)
    except ValueError as error:
        raise Failure(str(error), Exit.BAD_SETTING) from error
    except Unreachable as error:
        raise Failure(f"{error}; start one with `headrace serve`, or give --url") from error


@contextmanager
def _through_gateway(options: Namespace) -> Iterator[Ask]:
    def ask(on: bool) -> Mapping[str, Any] | None:
        try:
            return client.drain(options.worker, on)
        except ApiError as error:
            if error.code != "worker_not_found":
                raise
            return None

    with _connected(options) as client:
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
