"""Lays out one screenful of `status --watch`. Pure: it is given the size, and returns lines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from headrace_cli.operate import report
from headrace_cli.operate.history import History, Point
from headrace_cli.operate.report import Snapshot
from headrace_cli.terminal import Row, cut, duration, inert, table, width

Style = Literal["plain", "title", "heading", "warning"]

_LEVELS = "▁▂▃▄▅▆▇█"
_LONGEST_SPARKLINE = 60
_BAR = 8
_LATENCIES = {
    "interactive_first_token_seconds": "First token",
    "token_gap_seconds": "Token gap",
    "queue_wait_seconds": "Queue wait",
}


class Line(NamedTuple):
    text: str
    style: Style = "plain"


@dataclass
class _Section:
    title: str
    rows: list[Row]
    spare: Sequence[str] = ()  # the columns that go where there is no room, the first one first
    unseen: int = 0  # rows that are not shown

    @property
    def height(self) -> int:
        return 2 + bool(self.rows) + len(self.rows)

    def lines(self, columns: int) -> list[Line]:
        if not self.rows:
            return [Line(""), Line(f"{self.title}: {self.unseen or 'none'}", "title")]
        rows, spare = self.rows, list(self.spare)
        while spare and max(map(width, table(rows).split("\n"))) > columns:
            gone = spare.pop(0)
            rows = [{name: value for name, value in row.items() if name != gone} for row in rows]
        heading, *body = table(rows, columns).split("\n")
        title = self.title + f" ({len(rows)} of {len(rows) + self.unseen})" * bool(self.unseen)
        return [Line(""), Line(title, "title"), Line(heading, "heading"), *map(Line, body)]


def frame(title: str, outage: str, snapshot: Snapshot, history: History, columns: int, height: int) -> list[Line]:
    """During an `outage` the snapshot is the last that was had."""
    overview = snapshot.overview
    lines = [Line(title, "title")]
    lines += [Line(f"! {inert(it)}", "warning") for it in ([outage] if outage else report.warnings(overview))]
    lines += [Line(""), *map(Line, _figures(overview, list(history.points), columns))]

    letters = [report.letter_row(letter) for letter in overview["dead_letters"]]
    sections = [
        _Section("Workers", [_worker(it) for it in overview["workers"]], ("tasks", "model", "sequences")),
        _Section("Queues", [_queue(it) for it in overview["queues"]], ("model",)),
        _Section("Batches", [_batch(it, history) for it in snapshot.batches], ("age", "failed", "tenant")),
        _Section("Dead letters", letters, ("reason",), overview["dead_letter_count"] - len(letters)),
    ]
    while len(lines) + sum(it.height for it in sections) > height and any(it.rows for it in sections):
        longest = max(reversed(sections), key=lambda it: len(it.rows))
        if len(longest.rows) == 1 and len(lines) + sum(it.height - 1 for it in sections) <= height:
            break  # the blank lines go first
        longest.rows, longest.unseen = longest.rows[:-1], longest.unseen + 1
    lines += [line for section in sections for line in section.lines(columns)]
    if len(lines) > height:
        lines = [line for line in lines if line.text]
    return [Line(cut(text, columns), style) for text, style in lines[:height]]


def _figures(overview: Row, points: list[Point], columns: int) -> list[str]:
    queues = overview["queues"]
    jobs = f"{sum(it['running'] for it in queues):,} running, {sum(it['waiting'] for it in queues):,} waiting"
    if "totals" not in overview:
        return [f"{'Jobs':<13}{jobs}", f"{'Throughput':<13}not known: the gateway is of an earlier release"]
    if not points:
        return [f"{'Jobs':<13}{jobs}", *(f"{name:<13}measuring" for name in ("Throughput", *_LATENCIES.values()))]

    def line(name: str, figures: str, values: Sequence[float | None]) -> str:
        start = f"{name:<13}{figures:<32} "
        return (start + _sparkline(values, min(columns - len(start), _LONGEST_SPARKLINE))).rstrip()

    now, moves = points[-1], overview["handovers"] + overview["migrations"]
    mishaps = f"{overview['totals']['takeovers']:,.0f} takeovers, {moves:,} moves"
    tokens = f"{_rate(now.rates['completion_tokens'])} tokens/s out, {_rate(now.rates['prompt_tokens'])} in"
    lines = [f"{'Jobs':<13}{jobs}, {_rate(now.rates['jobs'])} done/s; {mishaps}"]
    lines.append(line("Throughput", tokens, [it.rates["completion_tokens"] for it in points]))
    for key, name in _LATENCIES.items():
        figures = f"p50 {_latency(now.medians[key]):<9}p95 {_latency(now.tails[key])}"
        lines.append(line(name, figures, [it.medians[key] for it in points]))
    return lines


def _worker(worker: Row) -> Row:
    row, use = report.worker_row(worker), report.kv_use(worker)
    jobs, places = row["jobs"], row["places"]
    return {name: row[name] for name in ("name", "model", "tasks", "role", "state")} | {
        "batch": f"{_bar(jobs / places)} {jobs}/{places}" if places and worker["model"] else jobs,
        "sequences": row["sequences"],
        "kv": "" if use is None else f"{_bar(use)} {row['kv']}",
    }


def _queue(queue: Row) -> Row:
    return {name: value for name, value in report.queue_row(queue).items() if name != "revision"}


def _batch(batch: Row, history: History) -> Row:
    row, share, left = report.batch_row(batch), report.progress(batch), history.seconds_left(batch)
    done = "" if share is None else f"{_bar(share)} {row['done']}"
    return row | {"done": done, "left": duration(left) if left else ""}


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
