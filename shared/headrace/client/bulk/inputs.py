"""Turns a row into the input of a custom task."""

import json
from contextlib import suppress

from headrace.client.batching import Json
from headrace.client.bulk.bodies import COMPLETIONS
from headrace.client.bulk.question import Question
from headrace.client.bulk.template import Column, RowError, Template, find_column, listing
from headrace.tables.cells import as_plain, as_text, is_blank
from headrace.tables.schemas import ColumnType
from headrace.tables.table import Row, Table

_AS_TEXT = ("str", "date", "datetime")  # the types of property that JSON writes as a string


class InputBuilder:
    """Builds each row's request. Creating it raises InputError if the table lacks a column that the task needs.

    A template makes the input a string. Without one, each property of the input comes from the column of its name. An
    input with no properties is the whole row if it is an object, and otherwise the column `prompt`.
    """

    def __init__(self, table: Table, question: Question) -> None:
        assert question.card
        self._question, schema, task = question, question.card["input_schema"], question.task
        self._fill = None if question.template is None else Template(question.template).bind(table)
        self._columns: dict[str, tuple[Column, ColumnType]] = {}
        self._required = schema.get("required", ())
        self._is_object = bool(types := question.input_types) or schema.get("type") == "object"
        self._has_types = table.kind in ("json", "frame", "parquet")
        if self._fill and self._is_object:
            raise table.source.error(f"the task {task} takes columns by their names; leave out --template")
        if not (types or self._fill):
            types = dict.fromkeys(table.columns, object) if self._is_object else {"prompt": _kind_of(schema)}
        for name, kind in types.items():
            if column := find_column(name, table):
                self._columns[name] = column, kind
            elif name in self._required or not self._is_object:
                hint = "" if self._is_object else ". Or make its input with --template"
                raise table.source.error(f"the task {task} needs a column {name}; it has: {listing(table)}{hint}")

    def build(self, row: Row) -> tuple[str, Json]:
        """Return the request for a row, or raise RowError."""
        if row.problem:
            raise RowError(row.problem)
        question = self._question
        cells = {name: (column.of(row), kind) for name, (column, kind) in self._columns.items()}
        fields = {name: self._value(*cell) for name, cell in cells.items() if not is_blank(cell[0])}
        given = self._fill(row) if self._fill else fields if self._is_object else fields.get("prompt")
        if given is None:
            raise RowError("it has no prompt")
        model = {"model": question.model} if question.model and question.remote else {}
        return COMPLETIONS, question.sampling | model | {"task": question.task, "input": given}

    def _value(self, cell: object, kind: ColumnType) -> object:
        """Give a cell its property's type: a CSV has only text, and a data frame may hold a name as a number."""
        if getattr(kind, "__name__", "") in _AS_TEXT:
            return cell.isoformat() if hasattr(cell, "isoformat") and kind is not str else as_text(cell)
        if isinstance(cell, str) and (kind is not object or (cell.lstrip()[0] in "[{" and not self._has_types)):
            with suppress(ValueError, RecursionError):
                return as_plain(json.loads(cell.lower() if kind is bool else cell))
        return as_plain(cell)


def _kind_of(schema: Json) -> ColumnType:
    return {"string": str, "integer": int, "number": float, "boolean": bool}.get(str(schema.get("type")), object)
