"""Prints lines and tables through Rich. Text is never wrapped or read as markup, so grep and awk can read it."""

import codecs
import io
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

Row = dict[str, Any]

UNLIMITED = 1 << 30  # a width or height that nothing is cut to
_IN_ASCII = dict(zip("▁▂▃▄▅▆▇█░…", "_.,:-=+#.~", strict=True))


def _to_ascii(error: Any) -> tuple[str, int]:
    return _IN_ASCII.get(error.object[error.start], "?"), error.start + 1


codecs.register_error("headrace_ascii", _to_ascii)


class Output(Console):
    """A console that styles only a real terminal, and replaces the characters that its encoding lacks."""

    def __init__(self, file: TextIO) -> None:
        if isinstance(file, io.TextIOWrapper):
            file.reconfigure(errors="headrace_ascii")
        super().__init__(file=file, force_terminal=file.isatty())

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with status 1, but a reader that stops early is no failure


def literal(value: object, style: str = "") -> Text:
    """Make text with its control characters spelled out, so that a name cannot move the cursor or forge a row."""
    if isinstance(value, Text):
        return value
    escaped = "".join(it if it.isprintable() else ascii(it)[1:-1] for it in str(value))
    return Text(escaped, style, no_wrap=True, overflow="ellipsis")


def show(*lines: str | Text, file: TextIO | None = None) -> None:
    Output(file or sys.stdout).print(Text("\n").join(map(literal, lines)), soft_wrap=True)


def columns(rows: Iterable[Iterable[object]], width: int = UNLIMITED) -> list[Text]:
    """Align cells in columns, one line to a row. To fit `width`, the widest columns are cut."""
    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*map(literal, row))
    rendered = Console(width=width, height=UNLIMITED).render_lines(grid, pad=False)
    lines = [Text.assemble(*((segment.text, segment.style or "") for segment in line)) for line in rendered]
    for line in lines:
        line.rstrip()
    return lines


def table(rows: Sequence[Row], width: int = UNLIMITED) -> list[Text]:
    """Lay out rows under a heading. An empty cell shows as a dash, so that awk still counts it."""
    heading = [literal(name.upper(), "dim") for name in rows[0]]
    return columns([heading, *([str(value) or "-" for value in row.values()] for row in rows)], width)
