"""What every reader returns, and what every writer is given."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from headrace.tables.cells import as_text, is_blank, unused
from headrace.tables.errors import InputError
from headrace.tables.schemas import ColumnType

Kind = Literal["delimited", "workbook", "parquet", "json", "text", "frame"]
Column = tuple[str, ColumnType]

PROMPT_COLUMNS = ("prompt", "messages")
_WIDEST_INTEGER = 2**63
_EXACT_IN_A_FLOAT = 2**53


@dataclass(frozen=True, slots=True)
class Row:
    line: int  # its line or row number in the file, for messages
    cells: dict[str, Any]
    problem: str = ""  # why it cannot be answered
    formats: Mapping[str, str] | None = None  # a spreadsheet's number formats, by column


@dataclass(frozen=True)
class InputFile:
    """A file to read, with the options for reading it."""

    path: Path
    name: str  # for messages, since `path` may be a temporary copy
    wanted: Sequence[str] = PROMPT_COLUMNS  # the columns to look for: the row that has them is the header
    encoding: str | None = None
    sheet: str | None = None
    header: bool = True
    notes: dict[str, str] = field(default_factory=dict)  # each guess that a reader made, by topic

    def error(self, cause: str, line: int | None = None) -> InputError:
        return InputError(f"{self.name}{f', line {line}' if line else ''}: {cause}")

    @property
    def only_column(self) -> str:
        """The column name for a file that holds only strings."""
        return self.wanted[0] if len(set(self.wanted)) == 1 else "prompt"


@dataclass
class Table:
    """A file's rows, and what one pass over them shows. That pass finds a fault before any row is computed."""

    source: InputFile
    kind: Kind
    rows: Callable[[], Iterator[Row]]  # each call reads the file again, so that it is never held in memory
    header: Mapping[str, str] = field(default_factory=dict)  # each column's unique name, and its title in the file
    delimiter: str = ""
    like_excel: bool = False  # whether the file looks as if Excel saved it
    index: Sequence[object] | None = None  # what a data frame calls its rows

    def __post_init__(self) -> None:
        self.count = 0
        self.types: dict[str, set[str]] = defaultdict(set)  # by column: the types of its values that are not blank
        self.filled = Counter[str]()  # by column: how many of its values are not blank
        seen, digest = dict.fromkeys(self.header), hashlib.sha256()
        for row in self.rows():
            self.count += 1
            digest.update(ascii(row.cells).encode())
            for name, value in row.cells.items():
                seen[name] = None
                if not is_blank(value):
                    self.filled[name] += 1
                    self.types[name].add(_type_of(value))
        if not self.count:
            raise self.source.error("it has no rows" + " below its header" * bool(self.header))
        self.digest = digest.hexdigest()  # it covers only the cells, so saving the file again does not change it
        self.titles = {name: self.header.get(name, name) for name in seen}
        self.columns = [name for name, title in self.titles.items() if title or name in self.types]

    def place(self, row: Row) -> str:
        if self.index is not None:
            return f"row {self.index[row.line]!r}"
        return f"{'row' if self.kind in ('workbook', 'parquet') else 'line'} {row.line}"


def _type_of(value: object) -> str:
    """Name a value's type. An integer is a "long" if a float would round it, and a "str" beyond 64 bits."""
    if type(value) is int:
        return "int" if abs(value) <= _EXACT_IN_A_FLOAT else "long" if abs(value) < _WIDEST_INTEGER else "str"
    return type(value).__name__


class Outcome(NamedTuple):
    answer: str | bytes | None = None  # a vector is bytes
    task: str | None = None
    finish_reason: str | None = None
    error: str | None = None

    @classmethod
    def failure(cls, cause: str) -> "Outcome":
        return cls(finish_reason="error", error=as_text(cause))


class Form:
    """Answers that are free text. Its subclasses check their answers, and add columns after `answer`."""

    labels: Sequence[str] = ()
    extra: Sequence[Column] = ()

    @property
    def columns(self) -> Sequence[Column]:
        """The usual name and the type of each column that is added to the input's."""
        return [("answer", str), *self.extra, ("task", str), ("finish_reason", str), ("error", str)]

    def checked(self, outcome: Outcome) -> Outcome:
        """Return the outcome, with an error if its answer does not have this form."""
        return outcome

    def values(self, answer: str) -> Sequence[object]:
        """Read a stored answer as the cells of `answer` and the extra columns."""
        return [answer]

    def cells(self, outcome: Outcome) -> Sequence[object]:
        answer, *rest = outcome
        if outcome.error is None and isinstance(answer, str):
            return [*self.values(answer), *rest]
        return [answer, *[None] * len(self.extra), *rest]

    def names(self, taken: Iterable[str]) -> list[str]:
        """Name the columns, with a number where a name is taken.

        The extra columns give way to the input's and the usual ones. Among themselves any difference counts, so that
        the labels -1 and 1 get `p_-1` and `p_1`.
        """
        used, names = list(taken), [as_text(name) or "column" for name, _ in self.columns]
        extra = range(1, 1 + len(self.extra))
        for at, name in enumerate(names):
            if at not in extra:
                names[at] = unused(name, used)
                used.append(names[at])
        for at in extra:
            if unused(names[at], used) != names[at] or names[at] in names[:at]:
                names[at] = unused(names[at], [*used, *names])
        return names


@dataclass(frozen=True)
class Results:
    """A table's rows, each with its outcome, ready to be written."""

    table: Table
    rows: Iterable[tuple[Row, Outcome]]
    notes: dict[str, str] = field(default_factory=dict)  # what the writer had to alter, by topic
    for_excel: bool = False
    form: Form = field(default_factory=Form)

    @property
    def added(self) -> list[str]:
        return self.form.names(self.table.columns)

    @property
    def header(self) -> list[str]:
        """The header row of a CSV or a worksheet. Unlike the column names, it may repeat a title."""
        return [*(self.table.titles[name] or name for name in self.table.columns), *self.added]
