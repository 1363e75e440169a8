"""`headrace status --watch`: polls a gateway and redraws its status, also through an outage."""

import json
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import TypeVar

from rich.console import Group
from rich.live import Live

from headrace import ApiError, Client, HeadraceError
from headrace_cli.operate.frame import frame
from headrace_cli.operate.history import History
from headrace_cli.operate.report import duration, fetch
from headrace_cli.terminal import UNLIMITED, Output, show

T = TypeVar("T")

_RESIZE_SECONDS = 0.2  # between checks of the terminal's size


def watch(client: Client, seconds: float, as_json: bool) -> None:
    """Run until Ctrl-C, which is the normal way to stop and so no failure."""
    with suppress(KeyboardInterrupt):
        (_print_json if as_json else _draw)(client, seconds)


def _print_json(client: Client, seconds: float) -> None:
    for overview, outage in _poll(client.status):
        if outage:
            show(f"headrace status: {outage}", file=sys.stderr)
        else:
            print(json.dumps(overview), flush=True)
        time.sleep(seconds)


def _draw(client: Client, seconds: float) -> None:
    history, readings = History(), _poll(lambda: fetch(client))
    first = next(readings)  # before the screen is taken over, so that a wrong URL or key is one plain line
    with _screen() as live:
        for snapshot, outage in chain([first], readings):
            if not outage:
                history.add(snapshot, time.monotonic())
            title = f"Headrace at {time.strftime('%H:%M:%S')}, every {seconds:g} s"
            if not live:
                show(*frame(title, outage, snapshot, history, UNLIMITED, UNLIMITED), "")
                time.sleep(seconds)
                continue
            size, end = None, time.monotonic() + seconds
            while size is None or time.monotonic() < end:
                if size != (size := live.console.size):
                    lines = frame(f"{title}; Ctrl-C ends", outage, snapshot, history, size.width - 1, size.height)
                    # Ctrl-Z has to wait, since its handler writes too and Rich cannot be entered twice.
                    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
                    live.update(Group(*lines), refresh=True)
                    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                time.sleep(max(0, min(end - time.monotonic(), _RESIZE_SECONDS)))


@contextmanager
def _screen() -> Iterator[Live | None]:
    """Take over the terminal, if stdout is one. It is restored on any exit, and while Ctrl-Z suspends the command."""
    console = Output(sys.stdout)
    if not console.is_terminal or console.is_dumb_terminal or sys.platform == "win32":
        yield None
        return
    live = Live(console=console, screen=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)

    def suspend(*_: object) -> None:
        live.stop()
        signal.raise_signal(signal.SIGSTOP)
        live.start(refresh=True)

    with ExitStack() as undo:
        undo.callback(live.stop)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            undo.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        undo.callback(signal.signal, signal.SIGTSTP, signal.signal(signal.SIGTSTP, suspend))
        live.start()
        yield live


def _poll(read: Callable[[], T]) -> Iterator[tuple[T, str]]:
    """Yield the latest reading, and why it is stale if it is. A failed first read or a refused key raises."""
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
