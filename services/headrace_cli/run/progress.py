"""Rows done, their rate and the time left: one line that is redrawn at a terminal, or a line now and then in a log."""

import re
import shutil
import sys
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress

from headrace.tables.cells import as_text
from headrace.tables.table import Outcome, Results, Row, Table
from headrace_cli.run.options import Options

_RATE_SECONDS = 120.0  # the rate is that of so long a past
_LOG_SECONDS = 15.0
_BAR = 20
_CAUSES = 5
_PREVIEWED = 20
_FIGURES = re.compile(r"\d+")


class Progress:
    def __init__(self, total: int) -> None:
        self.total = total
        self.done = 0
        self._history: deque[tuple[float, int]] = deque()
        self._first: tuple[float, int] | None = None
        self._logged: float | None = None
        self._drawn = False

    @property
    def computed(self) -> tuple[int, float]:
        """The rows that this command has seen finish, and the seconds that they took."""
        if self._first is None:
            return 0, 0.0
        return self.done - self._first[1], self._history[-1][0] - self._first[0]

    def update(self, done: int, failed: int, now: float | None = None) -> None:
        now = time.monotonic() if now is None else now
        self.done = min(done, self.total)
        self._first = self._first or (now, self.done)
        self._history.append((now, self.done))
        while len(self._history) > 2 and now - self._history[1][0] > _RATE_SECONDS:
            self._history.popleft()
        line = self._line(failed)
        if sys.stderr.isatty():
            filled = _BAR * self.done // self.total
            line = f"[{'#' * filled}{'.' * (_BAR - filled)}] {line}"[: shutil.get_terminal_size().columns - 1]
            _emit(f"\r{line}\x1b[K")
            self._drawn = True
        elif self._logged is None or now - self._logged >= _LOG_SECONDS:
            self._logged = now
            self.say(line)

    def say(self, message: str) -> None:
        self.clear()
        _emit(f"{message}\n")

    def clear(self) -> None:
        if self._drawn:
            _emit("\r\x1b[K")
            self._drawn = False

    def _line(self, failed: int) -> str:
        parts = [f"{self.done:,}/{self.total:,} rows"] + [f"{failed:,} failed"] * bool(failed)
        (then, before), (now, _) = self._history[0], self._history[-1]
        if self.total > self.done > before and now > then:
            per_second = (self.done - before) / (now - then)
            parts += [rate(per_second), f"{clock((self.total - self.done) / per_second)} left"]
        return ", ".join(parts)


def rate(per_second: float) -> str:
    return f"{per_second:,.0f} rows/s" if per_second >= 10 else f"{float(f'{per_second * 3600:.2g}'):,.0f} rows/h"


def clock(seconds: float) -> str:
    minutes, seconds = divmod(max(round(seconds), 1), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def _emit(text: str) -> None:
    with suppress(OSError):  # a run outlives the pipe or terminal that it reports to
        print(text, end="", file=sys.stderr, flush=True)


class Summary:
    def __init__(self, table: Table, options: Options) -> None:
        self._table, self._options = table, options
        self.rows = self.failed = self._cut = 0
        self._labels = Counter(dict.fromkeys(options.choices or (), 0))
        self._causes: dict[str, tuple[str, int]] = {}  # by the message without its figures: the first, and how many
        self._preview: list[str] = []

    def counting(self, rows: Iterable[tuple[Row, Outcome]]) -> Iterator[tuple[Row, Outcome]]:
        for row, outcome in rows:
            self.rows += 1
            self._cut += outcome.finish_reason == "length"
            if outcome.error is not None:
                self._count_failure(row, outcome.error)
            elif outcome.answer and outcome.answer in self._labels:
                self._labels[outcome.answer] += 1
            if self._options.limit and self.rows <= _PREVIEWED:
                longest = max(map(as_text, row.cells.values()), key=len, default="")
                result = outcome.answer or "" if outcome.error is None else f"failed: {outcome.error}"
                self._preview.append(f"  {_shown(longest, 48):48}  {_shown(result, 200)}")
            yield row, outcome

    def lines(self, results: Results, computed: int, seconds: float) -> Iterator[str]:
        yield from self._preview
        outcome = f"{self.rows - self.failed:,} answered" + f", {self.failed:,} failed" * bool(self.failed)
        yield f"Wrote {_rows(self.rows)} to {self._options.output}: {outcome}."
        if self._labels:
            yield "  " + ", ".join(f"{label} {count:,}" for label, count in self._labels.most_common(_PREVIEWED))
        for first, count in self._causes.values():
            yield f"  {first}" + f" (and {_rows(count - 1)} like it)" * (count > 1)
        if computed > 0 and seconds:
            yield f"{_rows(computed)} took {clock(seconds)}: {rate(computed / seconds)}."
        if self._cut:
            yield f"{_rows(self._cut)} ran out of tokens; see finish_reason, and --max-tokens."
        for usual, name in zip(Outcome._fields, results.added, strict=True):
            if name != usual:
                yield f"The input has a column {usual}, so the new one is {name}."
        yield from results.notes.values()
        if self.rows < self._table.count:
            yield f"This is a preview. Without --limit, all {self._table.count:,} rows are answered."

    def _count_failure(self, row: Row, error: str) -> None:
        self.failed += 1
        kind = _FIGURES.sub("", error)[:30]
        if kind in self._causes or len(self._causes) < _CAUSES:
            first, count = self._causes.get(kind, (f"{self._table.place(row)}: {_shown(error, 300)}", 0))
            self._causes[kind] = first, count + 1


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def _shown(text: str, width: int) -> str:
    """On one line, and with nothing that a terminal would obey."""
    text = "".join(each if each.isprintable() else "?" for each in " ".join(text[: 4 * width].split()))
    return text if len(text) <= width else f"{text[: width - 3]}..."
