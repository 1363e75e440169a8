"""What a run tells its user: progress while it works, and a summary at the end."""

import re
import sys
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar
from rich.text import Text

from headrace.observability.diagnosis.findings import counted
from headrace.tables.cells import as_text
from headrace.tables.table import Form, Outcome, Row, Table
from headrace.terminal import Output, columns, show

_RATE_SECONDS = 120.0  # the rate is measured over this much of the recent past
_LOG_SECONDS = 15.0
_CAUSES = 5
_PREVIEWED = 20
_FIGURES = re.compile(r"\d+")


class Progress:
    """Shows the rows done, their rate and the time left: as a bar in a terminal or a notebook, or else as lines."""

    def __init__(self, total: int, quiet: bool = False) -> None:
        self.total, self._quiet = total, quiet
        self.done = 0
        self._history: deque[tuple[float, int]] = deque()
        self._first: tuple[float, int] | None = None
        self._logged: float | None = None
        layout = BarColumn(20), TextColumn("{task.description}")
        self._bar = Bar(*layout, console=Output(sys.stderr), auto_refresh=False, transient=True, redirect_stdout=False)
        self._task = self._bar.add_task("", total=total)
        self._display: Any = None  # the bar's place in a notebook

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
        if self._quiet:
            return
        self._bar.update(self._task, completed=self.done, description=(line := self._line(failed)))
        if self._bar.console.is_jupyter:  # Rich's own live display would need ipywidgets
            from IPython.display import display

            self._display = self._display or display(self._bar, display_id=True)
            self._display.update(self._bar)
        elif sys.stderr.isatty() and self._bar.console.is_interactive:
            with suppress(OSError):
                self._bar.start()
                self._bar.console.show_cursor()  # Rich hides it, and Ctrl-Z or a kill would leave it hidden
                self._bar.refresh()
        elif self._logged is None or now - self._logged >= _LOG_SECONDS:
            self._logged = now
            self.say(line)

    def say(self, message: str) -> None:
        if self._quiet:
            return
        self.clear()
        with suppress(OSError):  # a run goes on after its terminal or pipe has closed
            show(message, file=sys.stderr)

    def clear(self) -> None:
        with suppress(OSError):
            self._bar.live.stop()

    def _line(self, failed: int) -> str:
        parts = [f"{self.done:,}/{self.total:,} rows"] + [f"{failed:,} failed"] * bool(failed)
        (then, before), (now, _) = self._history[0], self._history[-1]
        if self.total > self.done > before and now > then:
            per_second = (self.done - before) / (now - then)
            parts += [_rate(per_second), f"{_clock((self.total - self.done) / per_second)} left"]
        return ", ".join(parts)


def _rate(per_second: float) -> str:
    return f"{per_second:,.0f} rows/s" if per_second >= 10 else f"{float(f'{per_second * 3600:.2g}'):,.0f} rows/h"


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(max(round(seconds), 1), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


class Summary:
    """Counts the outcomes as they pass to the writer, and then describes them."""

    def __init__(self, table: Table, form: Form, preview: bool = False) -> None:
        self._table, self._form, self._previewed = table, form, _PREVIEWED * preview
        self.rows = self.failed = self.cut = 0
        self._labels = Counter[object](dict.fromkeys(form.labels, 0))
        self._causes: dict[str, tuple[str, int]] = {}  # each kind of error's first example, and its count
        self._preview: list[tuple[str, str]] = []

    def counting(self, rows: Iterable[tuple[Row, Outcome]]) -> Iterator[tuple[Row, Outcome]]:
        for row, outcome in rows:
            self.rows += 1
            self.cut += outcome.finish_reason == "length"
            if outcome.error is not None:
                self._count_failure(row, outcome.error)
            elif self._labels and (label := self._form.cells(outcome)[0]) in self._labels:
                self._labels[label] += 1
            if self.rows <= self._previewed:
                longest = max(map(as_text, row.cells.values()), key=len, default="")
                self._preview.append((f"  {_shortened(longest, 48)}", _shortened(self._shown(outcome), 200)))
            yield row, outcome

    def preview(self) -> list[Text]:
        return columns(self._preview)

    def totals(self) -> str:
        return f"{self.rows - self.failed:,} answered" + f", {self.failed:,} failed" * bool(self.failed)

    def failures(self) -> Iterator[str]:
        for first, count in self._causes.values():
            yield f"  {first}" + f" (and {counted(count - 1, 'row')} like it)" * (count > 1)

    def details(self, computed: int, seconds: float) -> Iterator[str]:
        if computed > 0 and seconds:
            yield f"{counted(computed, 'row')} took {_clock(seconds)}: {_rate(computed / seconds)}."
        for (usual, _), name in zip(self._form.columns, self._form.names(self._table.columns), strict=True):
            if name != usual:
                yield f"There is already a column {usual}, so the new one is {name}."

    def labels(self) -> Iterator[str]:
        if self._labels:
            yield "  " + ", ".join(f"{label} {count:,}" for label, count in self._labels.most_common(_PREVIEWED))

    def _shown(self, outcome: Outcome) -> str:
        if outcome.error is not None:
            return f"failed: {outcome.error}"
        answer = self._form.cells(outcome)[0]
        return " ".join(f"{it:.4f}" for it in answer[:4]) + " ..." if isinstance(answer, list) else as_text(answer)

    def _count_failure(self, row: Row, error: str) -> None:
        self.failed += 1
        kind = _FIGURES.sub("", error)[:30]  # errors that differ only in their numbers are of one kind
        if kind in self._causes or len(self._causes) < _CAUSES:
            first, count = self._causes.get(kind, (f"{self._table.place(row)}: {_shortened(error, 300)}", 0))
            self._causes[kind] = first, count + 1


def _shortened(text: str, length: int) -> str:
    text = " ".join(text[: 4 * length].split())
    return text if len(text) <= length else f"{text[: length - 3]}..."
