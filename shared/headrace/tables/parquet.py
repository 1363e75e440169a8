"""Reads and writes Parquet, a batch of rows at a time."""

import math
from collections.abc import Iterator
from datetime import date, datetime
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from headrace.tables.cells import as_text, distinct, is_blank
from headrace.tables.forms import Vectors
from headrace.tables.schemas import ColumnType, columnar
from headrace.tables.table import Form, InputFile, Outcome, Results, Row, Table
from headrace.vectors import as_bytes

_BATCH_ROWS = 2048
_BUFFER_BYTES = 1 << 20
_GROUP_ROWS = 8192
_TYPES = [
    ({"bool"}, pyarrow.bool_()),
    ({"int", "long"}, pyarrow.int64()),
    ({"int", "float"}, pyarrow.float64()),
    ({"date"}, pyarrow.date32()),
    ({"datetime"}, pyarrow.timestamp("us")),
    ({"time"}, pyarrow.time64("us")),
]
_SCALARS = {
    bool: pyarrow.bool_(),
    int: pyarrow.int64(),
    float: pyarrow.float64(),
    date: pyarrow.date32(),
    datetime: pyarrow.timestamp("us", "UTC"),
}

Group = tuple[list[Any], list[Outcome]]  # some rows of the input as Arrow columns, and their outcomes


def read(source: InputFile) -> Table:
    try:
        titles = pyarrow.parquet.read_schema(source.path).names
    except (pyarrow.ArrowException, OSError) as error:
        raise source.error(f"it is damaged, or cut short: {error}") from error
    names = distinct(titles)

    def rows() -> Iterator[Row]:
        try:
            values = (row for batch in _batches(source.path) for row in zip(*map(_values, batch.columns), strict=True))
            for number, cells in enumerate(values, 1):
                yield Row(number, dict(zip(names, cells, strict=True)))
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise source.error(f"it cannot be read: {error}") from error

    return Table(source, "parquet", rows, {name: title or name for name, title in zip(names, titles, strict=True)})


def _batches(path: Path) -> Iterator[Any]:
    with pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        yield from file.iter_batches(_BATCH_ROWS, use_threads=False)


def _values(column: Any) -> list[Any]:
    if pyarrow.types.is_float32(column.type):  # so that 0.1 does not become 0.10000000149
        column = column.cast(pyarrow.string()).cast(pyarrow.float64())
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):  # nanoseconds, or a year that Python has no date for
        return list(column.cast(pyarrow.string()).to_pylist())


def write(results: Results, path: Path) -> None:
    """Keep a Parquet input's schema. Give any other column the one type that holds all its values, or else text."""
    table, rows = results.table, iter(results.rows)
    if table.kind == "parquet":
        types, groups = pyarrow.parquet.read_schema(table.source.path).types, _copied(table, rows)
    else:
        seen = [table.types.get(name, {"str"}) for name in table.columns]
        types = [next((kind for held, kind in _TYPES if each <= held), pyarrow.string()) for each in seen]
        groups = _converted(table, types, rows)
    types = [*types, *(column.type for column in _added([Outcome()], results.form))]
    schema = pyarrow.schema(zip(map(as_text, [*table.columns, *results.added]), types, strict=True))
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for columns, outcomes in groups:
            added = _added(outcomes, results.form)
            writer.write_batch(pyarrow.record_batch([*columns, *added], schema=schema))


def _added(outcomes: list[Outcome], form: Form) -> list[Any]:
    if isinstance(form, Vectors):
        return _vectors(outcomes, form.dimensions)
    columns = zip(form.columns, zip(*map(form.cells, outcomes), strict=True), strict=True)
    return [pyarrow.array([columnar(it, kind) for it in cells], _arrow_type(kind)) for (_, kind), cells in columns]


def _arrow_type(kind: ColumnType) -> Any:
    if isinstance(kind, dict):
        return pyarrow.struct({name: _arrow_type(its) for name, its in kind.items()})
    return pyarrow.list_(_arrow_type(kind[0])) if isinstance(kind, list) else _SCALARS.get(kind, pyarrow.string())


def _vectors(outcomes: list[Outcome], dimensions: int) -> list[Any]:
    missing = as_bytes([math.nan] * dimensions)  # some readers cannot open a file with a null fixed-size list
    data = b"".join(it.answer if isinstance(it.answer, bytes) else missing for it in outcomes)
    values = pyarrow.Array.from_buffers(pyarrow.float32(), len(outcomes) * dimensions, [None, pyarrow.py_buffer(data)])
    errors = pyarrow.array([it.error for it in outcomes], pyarrow.string())
    return [pyarrow.FixedSizeListArray.from_arrays(values, dimensions), errors]


def _copied(table: Table, rows: Iterator[tuple[Row, Outcome]]) -> Iterator[Group]:
    for batch in _batches(table.source.path):
        if not (outcomes := [outcome for _, outcome in islice(rows, len(batch))]):
            return  # a preview has fewer outcomes than the input has rows
        yield batch.slice(0, len(outcomes)).columns, outcomes


def _converted(table: Table, types: list[Any], rows: Iterator[tuple[Row, Outcome]]) -> Iterator[Group]:
    while group := list(islice(rows, _GROUP_ROWS)):
        columns = []
        for name, kind in zip(table.columns, types, strict=True):
            values = [row.cells.get(name) for row, _ in group]
            if kind == pyarrow.string():
                values = [None if value is None else as_text(value) for value in values]
            else:
                values = [None if is_blank(value) else value for value in values]
            columns.append(pyarrow.array(values, kind))
        yield columns, [outcome for _, outcome in group]
