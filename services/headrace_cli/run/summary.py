"""What a run says when its output is written."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from headrace.tables.cells import as_text
from headrace.tables.table import Outcome, Results, Row, Table
from headrace_cli.run.options import Options
from headrace_cli.run.progress import clock, rate

_CAUSES = 5
_PREVIEWED = 20
_FIGURES = re.compile(r"\d+")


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
