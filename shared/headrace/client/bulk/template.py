"""Builds a prompt from a row: `Classify: {text}`."""

import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import NamedTuple

from headrace.tables.cells import as_text, folded, is_blank
from headrace.tables.errors import InputError
from headrace.tables.table import Row, Table

_TOKEN = re.compile(r"\{\{|\{[^{}]*\}|[{}]|[^{}]+")
_NAME = re.compile(r" *\w[\w .\-]*")
_LISTED = 20


class RowError(Exception):
    """One row cannot be made into a request. It fails, and the others go on."""


class Column(NamedTuple):
    spellings: tuple[str, ...]  # the objects of a JSON file may differ in how they write a key

    def of(self, row: Row) -> object:
        return next((row.cells[name] for name in self.spellings if name in row.cells), None)


def find_column(name: str, table: Table) -> Column | None:
    """Find a column by its exact name, or else ignoring case and spacing."""
    alike = [each for each in table.columns if folded(each) == folded(name)]
    if name in alike or len(alike) == 1 or (alike and table.kind == "json"):
        return Column(tuple(sorted(alike, key=lambda each: each != name)))
    if alike := [each for each in table.columns if folded(table.titles[each]) == folded(name)]:
        choices = " or ".join(f"{{{each}}}" for each in alike)
        raise table.source.error(f"{len(alike)} columns are called {name!r}; in --template, write {choices}")
    return None


def listing(table: Table) -> str:
    names = [name[:40] for name in table.columns[:_LISTED]]
    return ", ".join(names) + ", ..." * (len(table.columns) > _LISTED)


class Template:
    """Text with `{column}` placeholders. Other braces are literal, so JSON needs no escapes; `{{name}}` is too."""

    def __init__(self, text: str, may_be_fixed: bool = False) -> None:
        self._may_be_fixed = may_be_fixed  # it need not name a column when rows differ by their media
        self._pieces: list[tuple[str, bool]] = []  # each piece, and whether it is in single braces
        opened: list[str] = []
        closing = False
        for token in _TOKEN.findall(text):
            if token == "}" and closing:  # the second brace of the }} that closes a {{
                closing = False
                continue
            closing = token == "}" and bool(opened) and opened.pop() == "{{"
            if token in ("{", "{{"):
                opened.append(token)
            self._pieces.append(("{" if token == "{{" else token, len(token) > 2 and token[0] == "{"))
        braced = [piece[1:-1] for piece, is_braced in self._pieces if is_braced]
        self.names = [name.strip() for name in braced if not name.lstrip().startswith('"') and name.strip()]
        if not self.names and not may_be_fixed:
            raise InputError(
                '--template names no column, so every row would be alike; write one as in "Classify: {text}"'
            )

    def bind(self, table: Table) -> Callable[[Row], str]:
        """Check the placeholders against a table, and return the function that fills them from a row."""
        pieces = [_resolved(piece, table) if is_braced else piece for piece, is_braced in self._pieces]
        columns = [piece for piece in pieces if isinstance(piece, Column)]
        if not columns and not self._may_be_fixed:
            raise table.source.error(f"--template names none of its columns, which are: {listing(table)}")
        names = " and ".join(dict.fromkeys(column.spellings[0] for column in columns))
        for name, *others in (column.spellings for column in columns):
            if not others and (empty := table.count - table.filled[name]):
                table.source.notes[f"empty {name}"] = f"{{{name}}} is empty in {empty:,} of {table.count:,} rows."

        def fill(row: Row) -> str:
            if not self._may_be_fixed and all(is_blank(column.of(row)) for column in columns):
                raise RowError(f"it has nothing in {names}")
            return "".join(piece if isinstance(piece, str) else as_text(piece.of(row)).strip() for piece in pieces)

        return fill


def _resolved(piece: str, table: Table) -> str | Column:
    name = piece[1:-1]
    if column := find_column(name, table):
        return column
    by_folded = {folded(each): each for each in table.columns}
    is_name = bool(_NAME.fullmatch(name))
    close = get_close_matches(folded(name), by_folded, 1, 0.6 if is_name else 0.85)
    if not is_name and (not close or '"' in name):
        return piece
    hint = f"did you mean {{{by_folded[close[0]]}}}?" if close else f"for the text itself write {{{piece}}}."
    raise table.source.error(f"--template has {piece}, which is no column; {hint} The columns: {listing(table)}")
