"""The commands that ask a gateway. They need only the client."""

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import islice
from typing import get_args

import httpx

from headrace import ApiError, Client, HeadraceError, Status, Unreachable
from headrace.client.gateways import DEFAULT_URL, TIMEOUT
from headrace_cli.arguments import positive
from headrace_cli.failure import Exit, Failure
from headrace_cli.status.report import age, look, report
from headrace_cli.status.watch import watch
from headrace_cli.tables import table

_RETRY_SECONDS = 1  # someone is waiting at a terminal
_WATCH_PATIENCE_SECONDS = 5  # a frozen gateway must not look like a quiet one


def status(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument(
        "--watch",
        nargs="?",
        const=1.0,
        type=_interval,
        metavar="SECONDS",
        help="Keep it up to date, with throughput and latency, until Ctrl-C. Default: every second.",
    )
    options = parse(parser, arguments)
    with connected(options, _WATCH_PATIENCE_SECONDS if options.watch else None) as client:
        if options.watch:
            watch(client, options.watch, options.json)
        else:
            print(json.dumps(client.status()) if options.json else "\n\n".join(report(look(client))))


def requests(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("--status", choices=get_args(Status), help="Only the requests in this state.")
    parser.add_argument("--limit", type=positive, default=50, metavar="N", help="The most to list. Default: 50.")
    options = parse(parser, arguments)
    with connected(options) as client:
        found = list(islice(client.requests(options.status), options.limit + 1))
    shown = found[: options.limit]
    if options.json:
        print(json.dumps([asdict(request) for request in shown]))
        return
    rows = [{"id": it.id, "status": it.status, "prompts": it.prompts, "age": age(it.created)} for it in shown]
    print(table(rows) if rows else "No requests.")
    if found != shown:
        print("There are more; raise --limit.")


def abort(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("ids", nargs="+", metavar="ID")
    options, unknown = parse(parser, arguments), []
    with connected(options) as client:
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


def parse(parser: ArgumentParser, arguments: Sequence[str]) -> Namespace:
    parser.add_argument("--url", help=f"The gateway. Default: HEADRACE_URL, or {DEFAULT_URL}.")
    parser.add_argument("--api-key", metavar="KEY", help="Default: HEADRACE_API_KEY, which other users cannot see.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    return parser.parse_args(arguments)


def _interval(text: str) -> float:
    with suppress(ValueError):
        if 0.1 <= float(text) <= 3600:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number of seconds from 0.1 to 3600")


@contextmanager
def connected(options: Namespace, patience_seconds: float | None = None) -> Iterator[Client]:
    try:
        with httpx.Client(timeout=patience_seconds or TIMEOUT) as http:
            yield Client(options.url, api_key=options.api_key, retry_seconds=_RETRY_SECONDS, http=http)
    except ValueError as error:
        raise Failure(str(error), Exit.BAD_SETTING) from error
    except Unreachable as error:
        raise Failure(f"{error}; start one with `headrace serve`, or give --url") from error
    except HeadraceError as error:
        needs_key = isinstance(error, ApiError) and error.status in (401, 403)
        raise Failure(f"{error}{' (here: --api-key or HEADRACE_API_KEY)' * needs_key}") from error
