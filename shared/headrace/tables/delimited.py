"""Reads and writes CSV and TSV. Every cell stays text, so that 007 and 01/02/2024 come out as they went in."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from headrace.tables import grid
from headrace.tables.cells import as_text
from headrace.tables.errors import InputError
from headrace.tables.grid import Header, Record
from headrace.tables.table import Results, Table
from headrace.tables.text import Text

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column, whose commas are text
_HINT = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)  # a first line that tells Excel the delimiter
_MAX_CELL = 8 << 20  # bounds what a quote that never closes can swallow
_FORMULA = re.compile(r"\s*(?![+-]?[\d.,]*(?:\d[eE][+-]?\d+)?%?\s*\Z)[=+\-@＝＋－＠]")  # excludes signed numbers


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    spaced: bool = False  # a space follows each delimiter


def read(text: Text, usual: str) -> Table:
    dialect, header = _layout(text, usual)
    if len(header.titles) == 1:
        dialect = _Dialect(_NO_DELIMITER)

    def records() -> Iterator[Record]:
        return _records(text, dialect, header.line, len(header.titles))

    return Table(
        text.source,
        "delimited",
        lambda: grid.rows(records(), header, text.source, dialect.delimiter),
        header.announce(text.source),
        dialect.delimiter,
        like_excel=dialect.delimiter == ";" or text.encoding != "utf-8",
    )


def has_wanted_header(text: Text) -> bool:
    """Whether the text begins with a header of several columns, at least one of them wanted."""
    _, header = _layout(text, "\t")
    return header.matches > 0 and header.score[1] > 1 and header.fits


def _layout(text: Text, usual: str) -> tuple[_Dialect, Header]:
    """Try each delimiter, the `usual` one first, and return the one that gives the best header."""
    hint = _HINT.fullmatch(next(text.lines(), (0, ""))[1])
    layouts = []
    for delimiter in hint[1] if hint else usual + _DELIMITERS.replace(usual, ""):
        sample: list[Record] = []
        with suppress(InputError):  # the delimiter may be wrong; if it is right, reading the rows raises this again
            sample += islice(_records(text, _Dialect(delimiter), after=int(bool(hint))), grid.SAMPLE)
        header = grid.find_header(sample, text.source)
        raw = next((record.cells for record in sample if record.line >= header.line), [])
        dialect = _Dialect(delimiter, len(raw) > 1 and all(cell.startswith(" ") for cell in raw[1:]))
        if dialect.spaced and header.line:
            with suppress(InputError):
                below = islice(_records(text, dialect, header.line - 1), grid.SAMPLE)
                header = replace(grid.find_header(below, text.source), skipped=header.skipped)
        layouts.append((dialect, header))
    return max(layouts, key=lambda layout: layout[1].score)


def _records(text: Text, dialect: _Dialect, after: int = 0, width: int | None = None) -> Iterator[Record]:
    """Parse the lines that follow line `after`. Quoting is strict, or one stray quote would swallow later rows."""
    csv.field_size_limit(_MAX_CELL)
    lines = islice(text.lines(), after, None)
    taken: list[tuple[int, str]] = []  # the lines of the record being parsed
    again: deque[tuple[int, str]] = deque()  # lines that a stray quote swallowed, to be parsed again

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, None):
            taken.append(line)
            yield line[1]

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, strict=True):
                yield Record(taken[0][0], cells)
                taken.clear()
            return
        except csv.Error as error:
            number, line = taken[0]
            literal = _taken_literally(line, dialect.delimiter, width)
            if literal is None:
                cause = 'a quoted cell does not end where it should; close it, and write a quote inside it as ""'
                raise text.source.error(cause, number) from error
            again.extendleft(reversed(taken[1:]))
            taken.clear()
            yield Record(number, literal)


def _taken_literally(line: str, delimiter: str, width: int | None) -> list[str] | None:
    """Split a line whose quotes are only text, as in `"Great" film`. Return None if that is ambiguous."""
    line = line.removesuffix("\n")
    with suppress(csv.Error):  # spaces after a closing quote
        trimmed = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line)
        return next(csv.reader([trimmed], delimiter=delimiter, strict=True))
    cells = line.split(delimiter)
    balanced = delimiter == "\t" or all(cell.count('"') % 2 == 0 for cell in cells)
    return cells if width is None or (balanced and len(cells) == width) else None


def write(delimiter: str, results: Results, path: Path) -> None:
    def escaped(value: object) -> str:
        text = as_text(value)
        if delimiter == ";" and isinstance(value, float):
            text = text.replace(".", ",")
        if not _FORMULA.match(text):
            return text
        results.notes["formula"] = (
            "Text that a spreadsheet would take for a formula has a ' before it. Other formats keep it as it is."
        )
        return "'" + text

    # Cells that came from a CSV are copied unchanged. Text from any other format must not turn into a formula.
    copied = as_text if results.table.kind == "delimited" else escaped
    columns = results.table.columns
    if results.for_excel and (delimiter, results.table.delimiter) == (",", ";"):
        delimiter = ";"  # the only one that Excel splits at, where a comma is the decimal sign
    with path.open("w", encoding="utf-8-sig" if results.for_excel else "utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        titles, added = results.header[: len(columns)], results.added
        writer.writerow([*map(copied, titles), *map(escaped, added)])
        for row, outcome in results.rows:
            given = (copied(row.cells.get(name)) for name in columns)
            writer.writerow([*given, *map(escaped, results.form.cells(outcome))])
