"""Plain columns, one line a row, so that grep and awk can read them."""

import unicodedata
from collections.abc import Sequence
from typing import Any

Row = dict[str, Any]

_GAP = "  "
_NARROWEST = 12  # that a column is cut to


def table(rows: Sequence[Row], room: int | None = None) -> str:
    """Given `room`, the widest columns are cut so that a line fits it, where that can be done."""
    lines = [[name.upper() for name in rows[0]], *([inert(str(it)) or "-" for it in row.values()] for row in rows)]
    widths = [max(map(width, column)) for column in zip(*lines, strict=True)]
    while room and sum(widths) + len(_GAP) * (len(widths) - 1) > room and max(widths) > _NARROWEST:
        widths[widths.index(max(widths))] -= 1
    return "\n".join(_GAP.join(map(_fitted, line, widths)).rstrip() for line in lines)


def duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def inert(text: str) -> str:
    """With control characters spelled out, so that a name cannot move the cursor or forge a row."""
    return text if text.isprintable() else "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)


def width(text: str) -> int:
    """In a terminal's cells."""
    return len(text) if text.isascii() else sum(map(_cells, text))


def cut(text: str, room: int) -> str:
    if width(text) <= room:
        return text
    used = 0
    return "".join(it for it in text if (used := used + _cells(it)) < room) + "…"


def _fitted(text: str, room: int) -> str:
    text = cut(text, room)
    return text + " " * (room - width(text))


def _cells(character: str) -> int:
    return 0 if unicodedata.combining(character) else 2 if unicodedata.east_asian_width(character) in "WF" else 1
