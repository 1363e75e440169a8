"""`headrace status --watch`: asks again and again, and outlasts a gateway that goes away."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import TypeVar

from headrace import ApiError, Client, HeadraceError
from headrace_cli.operate.frame import frame
from headrace_cli.operate.history import History
from headrace_cli.operate.report import look
from headrace_cli.operate.screen import Terminal, screen
from headrace_cli.terminal import duration, inert

T = TypeVar("T")

_GLANCE_SECONDS = 0.2  # between looks at the terminal's size


def watch(client: Client, seconds: float, as_json: bool) -> None:
    """Until Ctrl-C, which is the usual way to end it and so no failure."""
    with suppress(KeyboardInterrupt):
        (_print_json if as_json else _draw)(client, seconds)


def _print_json(client: Client, seconds: float) -> None:
    for overview, outage in _readings(client.status):
        if outage:
            print(f"headrace status: {inert(outage)}", file=sys.stderr)
        else:
            print(json.dumps(overview), flush=True)
        time.sleep(seconds)


def _draw(client: Client, seconds: float) -> None:
    history, readings = History(), _readings(lambda: look(client))
    first = next(readings)  # before the screen changes, so that a wrong URL or key is one plain line
    with screen() as output:
        for snapshot, outage in chain([first], readings):
            if not outage:
                history.add(snapshot, time.monotonic())
            title = f"Headrace at {time.strftime('%H:%M:%S')}, every {seconds:g} s"
            title += "; Ctrl-C ends" * isinstance(output, Terminal)
            size, end = None, time.monotonic() + seconds
            while size is None or time.monotonic() < end:
                if size != (size := output.size()):
                    output.show(frame(title, outage, snapshot, history, *size))
                time.sleep(max(0, min(end - time.monotonic(), _GLANCE_SECONDS)))


def _readings(read: Callable[[], T]) -> Iterator[tuple[T, str]]:
    """The latest reading, and why it is stale if it is. The first has to succeed, and a refusal ends them."""
    latest, read_at = read(), time.monotonic()
    yield latest, ""
    while True:
        try:
            latest, read_at, outage = read(), time.monotonic(), ""
        except HeadraceError as error:
            if isinstance(error, ApiError) and error.status in (401, 403):
                raise
            outage = f"no news for {duration(time.monotonic() - read_at)}: {error}"
        yield latest, outage
