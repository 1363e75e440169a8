"""`headrace status --watch`: polls a gateway and redraws its status, also through an outage."""

import json
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

from rich.console import Group
from rich.live import Live
from rich.text import Text

from headrace import ApiError, Client, HeadraceError
from headrace.terminal import UNLIMITED, Output, Row, literal, show, table
from headrace_cli.operate import report
from headrace_cli.operate.report import Snapshot, duration, fetch

T = TypeVar("T")

_RESIZE_SECONDS = 0.2  # between checks of the terminal's size

_LEVELS = "▁▂▃▄▅▆▇█"
_MAX_SPARKLINE = 60
_BAR = 8
_UNCOUNTED = (None, "embedding", "rerank")  # the kinds of worker whose jobs do not each take one place
_LATENCIES = {
    "interactive_first_token_seconds": "First token",
    "token_gap_seconds": "Token gap",
    "queue_wait_seconds": "Queue wait",
}


class History:
    """The gateway's recent figures from each snapshot so far, for the sparklines."""

    def __init__(self) -> None:
        self.points: deque[Row] = deque(maxlen=_MAX_SPARKLINE)
        self._began: float | None = None  # by the deployment's clock

    def add(self, snapshot: Snapshot) -> None:
        now, recent = snapshot.overview["totals"]["time"], snapshot.overview.get("recent")
        if self._began is None:
            self._began = now
        # The first figures are left out, since they may cover hours in which nobody asked.
        if recent and recent["time"] > self._began and recent not in self.points:
            self.points.append(recent)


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
                history.add(snapshot)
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


@dataclass
class _Section:
    title: str
    rows: list[Row]
    optional: Sequence[str] = ()  # the columns to drop, in this order, when the terminal is narrow
    hidden: int = 0  # the rows that are not shown

    @property
    def height(self) -> int:
        return 2 + bool(self.rows) + len(self.rows)

    def lines(self, width: int) -> list[Text]:
        if not self.rows:
            return [Text(), literal(f"{self.title}: {self.hidden or 'none'}", "bold")]
        rows = self.rows
        for column in self.optional:
            if max(line.cell_len for line in table(rows)) <= width:
                break
            rows = [_without(row, column) for row in rows]
        title = self.title + f" ({len(rows)} of {len(rows) + self.hidden})" * bool(self.hidden)
        return [Text(), literal(title, "bold"), *table(rows, width)]


def frame(title: str, outage: str, snapshot: Snapshot, history: History, width: int, height: int) -> list[Text]:
    """Fit the status into this size. During an `outage`, the snapshot is the last one received."""
    overview = snapshot.overview
    lines = [literal(title, "bold")]
    lines += [literal(f"! {it}", "bold yellow") for it in ([outage] if outage else report.warnings(overview))]
    lines += map(literal, ["", *_figures(overview, list(history.points), width)])

    queues = [_without(report.queue_row(queue), "revision") for queue in overview["queues"]]
    letters = [report.letter_row(letter) for letter in overview["dead_letters"]]
    sections = [
        _Section("Workers", [_worker(it) for it in overview["workers"]], ("tasks", "model", "sequences")),
        _Section("Queues", queues, ("model",)),
        _Section("Batches", [_batch(it) for it in snapshot.batches], ("age", "failed", "tenant")),
        _Section("Dead letters", letters, ("reason",), overview["dead_letter_count"] - len(letters)),
    ]
    while len(lines) + sum(it.height for it in sections) > height and any(it.rows for it in sections):
        longest = max(reversed(sections), key=lambda it: len(it.rows))
        if len(longest.rows) == 1 and len(lines) + sum(it.height - 1 for it in sections) <= height:
            break  # drop the blank lines before a section's last row
        longest.rows, longest.hidden = longest.rows[:-1], longest.hidden + 1
    lines += [line for section in sections for line in section.lines(width)]
    if len(lines) > height:
        lines = [line for line in lines if line][:height]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines


def _figures(overview: Row, points: list[Row], width: int) -> list[str]:
    queues = overview["queues"]
    jobs = f"{sum(it['running'] for it in queues):,} running, {sum(it['waiting'] for it in queues):,} waiting"
    if not points:
        return [f"{'Jobs':<13}{jobs}", *(f"{name:<13}measuring" for name in ("Throughput", *_LATENCIES.values()))]

    def line(name: str, figures: str, values: Sequence[float | None]) -> str:
        start = f"{name:<13}{figures:<32} "
        return (start + _sparkline(values, width - len(start))).rstrip()

    rates, moves = points[-1]["per_second"], overview["handovers"] + overview["migrations"]
    events = f"{overview['totals']['takeovers']:,.0f} takeovers, {moves:,} moves"
    tokens = f"{_rate(rates['completion_tokens'])} tokens/s out, {_rate(rates['prompt_tokens'])} in"
    lines = [f"{'Jobs':<13}{jobs}, {_rate(rates['jobs'])} done/s; {events}"]
    lines.append(line("Throughput", tokens, [it["per_second"]["completion_tokens"] for it in points]))
    for key, name in _LATENCIES.items():
        timed = [it["percentiles"][key] for it in points]
        figures = f"p50 {_latency(timed[-1]['p50']):<9}p95 {_latency(timed[-1]['p95'])}"
        lines.append(line(name, figures, [it["p50"] for it in timed]))
    return lines


def _worker(worker: Row) -> Row:
    row, use = report.worker_row(worker), report.kv_use(worker)
    jobs, places = row["jobs"], row["places"]
    return {name: row[name] for name in ("name", "model", "tasks", "role", "state")} | {
        "batch": f"{_bar(jobs / places)} {jobs}/{places}" if places and worker.get("kind") not in _UNCOUNTED else jobs,
        "sequences": row["sequences"],
        "kv": "" if use is None else f"{_bar(use)} {row['kv']}",
    }


def _without(row: Row, column: str) -> Row:
    return {name: value for name, value in row.items() if name != column}


def _batch(batch: Row) -> Row:
    row, share, left = report.batch_row(batch), report.progress(batch), batch.get("pace", {}).get("seconds_left")
    done = "" if share is None else f"{_bar(share)} {row['done']}"
    return row | {"done": done, "left": report.duration(left) if left else ""}


def _sparkline(values: Sequence[float | None], room: int) -> str:
    values = values[-room:] if room > 0 else []
    top = max(filter(None, values), default=1)
    return "".join(" " if it is None else _LEVELS[round((len(_LEVELS) - 1) * it / top)] for it in values)


def _bar(share: float) -> str:
    return ("█" * round(_BAR * min(share, 1))).ljust(_BAR, "░")


def _rate(value: float) -> str:
    return f"{value:.1f}" if 0 < value < 9.95 else f"{value:,.0f}"


def _latency(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{_rate(1000 * seconds)} ms" if seconds < 0.9995 else f"{_rate(seconds)} s"
