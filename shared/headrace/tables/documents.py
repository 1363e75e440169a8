"""Reads and writes JSONL and JSON arrays, one value at a time."""

import json
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from headrace.tables.cells import as_json, folded
from headrace.tables.errors import InputError
from headrace.tables.table import InputFile, Results, Row, Table
from headrace.tables.text import Text

_DECODER = json.JSONDecoder(strict=False)  # lets a string contain a literal tab
_COMMENTS = ("//", "#", "```")  # a line that begins with one of these is skipped
_GAP = re.compile(r"(?:[\s,\ufeff\x1a]+|(?://|#|```).*)*+")
_CHUNK = 1 << 16
_MAX_VALUE = 32 << 20


def read(text: Text) -> Table:
    lines = _first_lines(text)
    rows = _by_line if _is_jsonl(lines) else _by_value
    first = list(islice(rows(text), 2))
    if len(first) == 1 and "".join(lines).startswith("{") and (inner := _wrapped(first[0], text.source)):
        return Table(text.source, "json", lambda: (_row(first[0].line, value, text.source) for value in inner))
    return Table(text.source, "json", lambda: rows(text))


def is_json(text: Text) -> bool:
    """Whether a file with no telling extension is JSON. A prompt may begin with a bracket too, so it must parse."""
    lines = _first_lines(text)
    if not lines or not lines[0].startswith(("{", "[")):
        return False
    try:
        if not isinstance(_parsed(lines[0]), dict):
            deque(_by_value(text), maxlen=0)
    except InputError:
        return False
    return True


def _wrapped(row: Row, source: InputFile) -> list[Any]:
    """Return the rows inside a file's only object, as in `{"data": [...]}`, or none if that object is itself a row."""
    values = list(row.cells.values())
    if values and all(isinstance(value, dict) and "0" in value for value in values):
        raise source.error('it has an object for each column, not each row; save it with orient="records"')
    lists = {name: value for name, value in row.cells.items() if isinstance(value, list) and value}
    if len(lists) != 1 or not set(map(folded, source.wanted)).isdisjoint(map(folded, row.cells)):
        return []
    [(name, inner)] = lists.items()
    if len(values) > 1 and not isinstance(inner[0], dict):
        return []
    source.notes["wrapped"] = f"The rows are those of the array {name}."
    return inner


def _first_lines(text: Text) -> list[str]:
    """Return the first two lines that are neither blank nor comments."""
    with text.open() as file:
        lines = (line.strip("\ufeff \t\n") for line in iter(lambda: file.readline(16 * _CHUNK), ""))
        return list(islice((line for line in lines if line and not line.startswith(_COMMENTS)), 2))


def _is_jsonl(lines: list[str]) -> bool:
    if not lines or lines[0] == "{":
        return False
    return not lines[0].startswith("[") or (len(lines) > 1 and _parsed(lines[0]) is not None)


def _parsed(line: str) -> Any:
    try:
        return _DECODER.decode(line)
    except (ValueError, RecursionError):
        return None


def _by_line(text: Text) -> Iterator[Row]:
    """Read JSONL. A broken line fails only its own row, which keeps the line's text."""
    for number, line in text.lines():
        if not (line := line.strip()) or line.startswith(_COMMENTS):
            continue
        try:
            yield _row(number, _DECODER.decode(line.removesuffix(",")), text.source)
        except (ValueError, RecursionError) as error:
            yield Row(number, {"unread": line}, f"it is not JSON: {_cause(error)}")


def _by_value(text: Text) -> Iterator[Row]:
    """Read JSON values however they are spread over lines. The items of a top-level array are rows."""
    with text.open() as file:
        window = _Window(file, text.source)
        while start := window.peek():
            if start != "[":
                yield window.row()
                continue
            window.skip(1)
            while (start := window.peek()) != "]":
                if not start:
                    raise text.source.error("the array has no closing ]; the file may be cut short", window.line)
                yield window.row()
            window.skip(1)


class _Window:
    """A buffer that slides over a file, and grows until it holds the next JSON value."""

    def __init__(self, file: TextIO, source: InputFile) -> None:
        self._file, self._source = file, source
        self._text, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """Skip spaces, commas and comments, and return the next character, or "" at the end."""
        while True:
            gap = _GAP.match(self._text, self._at)
            length = len(gap[0]) if gap else 0
            if self._at + length + 3 < len(self._text) or not self._widen():  # a comment may run past the window
                self.skip(length)
                return self._text[self._at : self._at + 1]

    def skip(self, length: int) -> None:
        self.line += self._text.count("\n", self._at, self._at + length)
        self._at += length

    def row(self) -> Row:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                if len(self._text) < _MAX_VALUE and self._widen():
                    continue
                line = self.line + self._text.count("\n", self._at, getattr(error, "pos", 0))
                raise self._source.error(f"it is not JSON: {_cause(error)}", line) from error
            # A number may go on beyond the window: 1.5e+3 begins with 1, and with 1.5.
            if end + 2 < len(self._text) or not self._widen():
                row = _row(self.line, value, self._source)
                self.skip(end - self._at)
                return row

    def _widen(self) -> bool:
        if more := self._file.read(max(_CHUNK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _row(line: int, value: Any, source: InputFile) -> Row:
    if isinstance(value, dict):
        return Row(line, value)
    return Row(line, {"messages" if isinstance(value, list) else source.only_column: value})


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        cause = error.msg.removesuffix(" at")
        return f"{cause[0].lower()}{cause[1:]} at {error.doc[error.pos : error.pos + 20]!r}"
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)


def write_lines(results: Results, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{text}\n" for text in _objects(results))


def write_array(results: Results, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write("[")
        file.writelines(f"{',' * bool(index)}\n{text}" for index, text in enumerate(_objects(results)))
        file.write("\n]\n")


def _objects(results: Results) -> Iterator[str]:
    table, added = results.table, results.added
    for row, outcome in results.rows:
        cells = row.cells if table.kind == "json" else {name: row.cells.get(name) for name in table.columns}
        yield as_json(cells | dict(zip(added, results.form.cells(outcome), strict=True)))
