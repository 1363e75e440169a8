"""Reads a data frame or a list of dicts as a table, and adds columns to a copy of it."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import Any

import narwhals as nw

from headrace.tables.cells import builtin, distinct, folded
from headrace.tables.schemas import ColumnType, columnar
from headrace.tables.table import Form, InputFile, Row, Table

Cells = Sequence[Sequence[object]]  # by row

_SCALARS = {
    bool: nw.Boolean(),
    int: nw.Int64(),
    float: nw.Float64(),
    date: nw.Date(),
    datetime: nw.Datetime("us", "UTC"),
}
# NumPy's integers and booleans cannot be missing, so pandas gets its own types. Lists and records stay Python objects.
_IN_PANDAS: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "Int64",
    float: "float64",
    date: "datetime64[s]",
    datetime: "datetime64[us, UTC]",
}


def wrapped(frame: Any, wanted: Sequence[str]) -> "Dicts | DataFrame":
    """Wrap a data frame or a list of dicts for reading. Raises TypeError for anything else."""
    source = InputFile(Path(), "the table", wanted)
    if isinstance(frame, list | tuple):
        return Dicts(frame, source)
    found = nw.from_native(frame, eager_only=True, pass_through=True)
    if not isinstance(found, nw.DataFrame):
        kind = type(frame).__name__
        hint = {"LazyFrame": "; collect() it first", "Series": "; give its to_frame()"}.get(kind, "")
        raise TypeError(f"the rows must be a pandas, Polars or Arrow table, or a list of dicts, and not a {kind}{hint}")
    return DataFrame(found, source)


class Dicts:
    def __init__(self, items: Sequence[Any], source: InputFile) -> None:
        self._rows = [it if isinstance(it, Mapping) else {source.only_column: it} for it in items]
        self._source, self.count = source, len(items)

    def table(self, only_wanted: bool) -> Table:
        wanted = set(map(folded, self._source.wanted))
        unread = {name for name in self._names() if only_wanted and folded(name) not in wanted}

        def rows() -> Iterator[Row]:
            for at, row in enumerate(self._rows):
                yield Row(at, {str(name): builtin(value) for name, value in row.items() if str(name) not in unread})

        return Table(self._source, "json", rows, {name: name for name in self._names()}, index=range(self.count))

    def extended(self, form: Form, cells: Cells) -> Any:
        names = form.names(self._names())
        return [{**row, **dict(zip(names, its, strict=True))} for row, its in zip(self._rows, cells, strict=True)]

    def _names(self) -> list[str]:
        return list(dict.fromkeys(str(name) for row in self._rows for name in row))


class DataFrame:
    def __init__(self, frame: nw.DataFrame[Any], source: InputFile) -> None:
        self._frame, self._source, self.count = frame, source, len(frame)
        self._titles = [str(title) for title in frame.columns]  # pandas names columns with anything

    def table(self, only_wanted: bool) -> Table:
        """Read the frame's wanted columns. The others may hold anything, and decide no answer."""
        names, wanted = distinct(self._titles), set(map(folded, self._source.wanted))
        columns = zip(names, self._frame.iter_columns(), strict=True)
        read = {name: _values(column) for name, column in columns if folded(name) in wanted}
        index = nw.maybe_get_index(self._frame)
        return Table(
            self._source,
            "frame",
            lambda: (Row(at, {name: values[at] for name, values in read.items()}) for at in range(self.count)),
            dict(zip(names, self._titles, strict=True)),
            index=range(self.count) if index is None else index.tolist(),
        )

    def extended(self, form: Form, cells: Cells) -> Any:
        frame, names = self._frame, form.names(self._titles)
        columns = [(names[at], kind, [row[at] for row in cells]) for at, (_, kind) in enumerate(form.columns)]
        if frame.implementation.is_pandas_like():
            copy, pandas = frame.to_native().copy(deep=False), nw.get_native_namespace(frame)
            for name, kind, values in columns:
                dtype = _IN_PANDAS.get(kind, object) if isinstance(kind, type) else object
                copy[name] = pandas.Series(values, copy.index, dtype)
            return copy
        return frame.with_columns(
            nw.new_series(name, [columnar(it, kind) for it in values], _dtype(kind), backend=frame.implementation)
            for name, kind, values in columns
        ).to_native()


def _dtype(kind: ColumnType) -> Any:
    if isinstance(kind, dict):
        return nw.Struct({name: _dtype(its) for name, its in kind.items()})
    return nw.List(_dtype(kind[0])) if isinstance(kind, list) else _SCALARS.get(kind, nw.String())


def _values(column: nw.Series[Any]) -> list[Any]:
    values = [builtin(value) for value in column.to_list()]
    if column.dtype == nw.Float32:  # so that 0.1 does not become 0.10000000149
        return [value and float(f"{value:.7g}") for value in values]
    return values
