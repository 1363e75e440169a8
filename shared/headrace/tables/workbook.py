"""Reads and writes xlsx. A cell keeps its type and number format, and a formula gives its last computed value."""

import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.styles import Font
from openpyxl.utils import column_index_from_string, get_column_letter

from headrace.tables import grid
from headrace.tables.cells import as_text
from headrace.tables.errors import InputError
from headrace.tables.grid import Record
from headrace.tables.table import InputFile, Results, Table

_ESCAPED = re.compile(r"_x(00[01][0-9A-F]|FFF[EF])_")  # how a workbook spells what XML cannot hold
_PADDED = re.compile(r"00+")
_MERGE = re.compile(rb'mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')
_MAX_ROWS, _MAX_COLUMNS = 1_048_575, 16_384
_MAX_CELL = 32_767  # in UTF-16 units
_MAX_DIGITS = 15
_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_PIECE = re.compile(r"(?:_x[0-9A-F]{4}_|.){1,4600}", re.DOTALL)  # fits a cell even if it is all escapes

Merges = dict[int, dict[int, int]]  # first row -> column, from 0 -> last row of a merged cell


def read(source: InputFile) -> Table:
    with _opened(source) as book:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        if source.sheet:
            sheets = [sheet for sheet in book.worksheets if sheet.title.casefold() == source.sheet.casefold()]
        merges = {sheet.title: _merges(sheet) for sheet in sheets}
        headers = {it.title: grid.find_header(_sample(it, merges[it.title], source), source) for it in sheets}
        if not headers:
            raise source.error(f"it has no sheet {source.sheet!r}, only {', '.join(book.sheetnames)}")
    filled = [name for name, header in headers.items() if header.titles] or list(headers)[:1]
    most = max(headers[name].matches for name in filled)
    name, *rivals = [name for name in filled if headers[name].matches == most]
    if rivals:
        raise source.error(f"the rows could be on any of {', '.join([name, *rivals])}; choose one with --sheet")
    if len(filled) > 1:
        source.notes["sheet"] = f"The rows are those of the sheet {name}. For another, give --sheet."

    def records() -> Iterator[Record]:
        with _opened(source) as book:
            yield from _spread(_records(book[name], source), merges[name])

    header = headers[name]
    header = replace(header, line=max(merges[name].get(header.line, {}).values(), default=header.line))
    titles = header.announce(source)
    return Table(source, "workbook", lambda: grid.rows(records(), header, source), titles, like_excel=True)


@contextmanager
def _opened(source: InputFile, formulas: bool = False) -> Iterator[Any]:
    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which do not matter here
    with source.path.open("rb") as file:
        try:
            yield openpyxl.load_workbook(file, read_only=True, data_only=not formulas, keep_links=False)
        except InputError:
            raise
        except Exception as error:  # a damaged file raises whatever the zip or XML parser happens to
            raise source.error(f"it is damaged, or not an xlsx workbook ({error}); save it as .xlsx") from error


def _sample(sheet: Any, merges: Merges, source: InputFile) -> Iterator[Record]:
    return islice((record for record in _spread(_records(sheet, source), merges) if record.filled), grid.SAMPLE)


def _merges(sheet: Any) -> Merges:
    """Find the merged cells that span rows. They are listed after the cells, where openpyxl's streaming stops."""
    merges: Merges = {}
    with sheet._get_source() as xml:
        text = b""
        while chunk := xml.read(1 << 16):
            text = text[-64:] + chunk
            for column, first, last in _MERGE.findall(text):
                if first != last:
                    merges.setdefault(int(first), {})[column_index_from_string(column.decode()) - 1] = int(last)
    return merges


def _spread(records: Iterator[Record], merges: Merges) -> Iterator[Record]:
    """Copy a merged cell's value into each row that it spans, except a row that is otherwise blank."""
    spanning: dict[int, tuple[int, Any, str]] = {}  # by column: the last row, the value and its format
    for record in records:
        spanning = {at: merge for at, merge in spanning.items() if merge[0] >= record.line}
        if spanning and record.filled:
            missing = max(spanning) + 1 - len(record.cells)
            cells, formats = [*record.cells, *[None] * missing], [*record.formats, *["General"] * missing]
            for at, (_, value, number_format) in spanning.items():
                cells[at], formats[at] = value, number_format
            record = Record(record.line, cells, formats)
        for at, last in merges.get(record.line, {}).items():
            if at < len(record.cells):
                spanning[at] = last, record.cells[at], record.formats[at]
        yield record


def _cells(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some programs record a size that would hide rows
    return enumerate(sheet.iter_rows(), 1)


def _records(sheet: Any, source: InputFile) -> Iterator[Record]:
    with ExitStack() as resources:
        formulas = None  # a second pass over the sheet, begun only if a cell has no value
        for line, cells in _cells(sheet):
            values = [_value(cell) for cell in cells]
            if empty := [at for at, cell in enumerate(cells) if _may_be_uncomputed(cell)]:
                formulas = formulas or _cells(resources.enter_context(_opened(source, formulas=True))[sheet.title])
                written = next(row for number, row in formulas if number == line)
                for at in empty:
                    if isinstance(written[at].value, str):
                        values[at] = written[at].value
                        source.notes.setdefault(
                            "formula",
                            f"The formula in {sheet.title}!{cells[at].coordinate} was never computed, so it is read "
                            "as text. To compute it, open the workbook and save it.",
                        )
            yield Record(line, values, [cell.number_format for cell in cells])


def _may_be_uncomputed(cell: Any) -> bool:
    return isinstance(cell, ReadOnlyCell) and cell.value is None and cell.data_type == "n"


def _value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return _ESCAPED.sub(lambda code: chr(int(code[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, datetime) and value.time() == time() and "h" not in cell.number_format.lower():
        return value.date()
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e21:
        value = int(Decimal(repr(value)))  # a long id, with the digits that the sheet shows
    if type(value) is int and _PADDED.fullmatch(cell.number_format):  # a postcode, shown with its zeros
        return f"{value:0{len(cell.number_format)}}"
    return value


def check_size(rows: int, columns: int) -> None:
    for count, most, unit in ((rows, _MAX_ROWS, "rows"), (columns, _MAX_COLUMNS, "columns")):
        if count > most:
            raise InputError(
                f"xlsx holds {most:,} {unit}, and the output has {count:,}; write .csv or .parquet instead"
            )


def write(results: Results, path: Path) -> None:
    with _temporary_files_in(path.parent):
        book = Workbook(write_only=True)
        sheet = book.create_sheet("answers")
        sheet.freeze_panes = "A2"
        header = [_text_cell(sheet, _escaped(as_text(title))) for title in results.header]
        for number, cell in enumerate(header, 1):
            cell.font = Font(name="Calibri", size=11, bold=True)
            sheet.column_dimensions[get_column_letter(number)].width = 20
        sheet.append(header)
        for number, (row, outcome) in enumerate(results.rows, 2):
            formats, rest = row.formats or {}, list[Any]()
            cells = [_cell(sheet, row.cells.get(name), formats.get(name), rest) for name in results.table.columns]
            cells += [_cell(sheet, value, None, rest) for value in results.form.cells(outcome)]
            if rest:
                news = f"Row {number} has more text than a cell holds. The rest is in the cells after the last column."
                results.notes.setdefault("long", news)
            sheet.append(cells + rest)
        book.save(path)


@contextmanager
def _temporary_files_in(folder: Path) -> Iterator[None]:
    """Keep openpyxl's temporary copy of the rows out of /tmp, which may be memory and is not cleared after a crash."""
    before, tempfile.tempdir = tempfile.tempdir, str(folder)
    try:
        yield
    finally:
        tempfile.tempdir = before


def _cell(sheet: Any, value: object, number_format: str | None, rest: list[Any]) -> Any:
    """Make a cell, as text if a spreadsheet would alter the value. Text that overflows it is added to `rest`."""
    if _is_exact(value):
        if number_format in (None, "General") and isinstance(value, int) and abs(value) >= 10**11:
            number_format = "0"  # General would show 1.23E+11
        if number_format in (None, "General"):
            return value
        cell = WriteOnlyCell(sheet, value)  # type: ignore[arg-type]
        cell.number_format = number_format or "General"
        return cell
    text = _escaped(as_text(value))
    if len(text.encode("utf-16-le")) // 2 > _MAX_CELL:
        text, *more = _pieces(text)
        rest += [_text_cell(sheet, piece) for piece in more]
    return _text_cell(sheet, text) if text else None


def _is_exact(value: object) -> bool:
    """Whether a spreadsheet can hold this number, date or time without changing it."""
    match value:
        case int() | Decimal():
            return len(Decimal(value).as_tuple().digits) <= _MAX_DIGITS
        case float():
            return abs(value) < 1e308
        case date() | time():
            return getattr(value, "tzinfo", None) is None and getattr(value, "year", 1900) >= 1900
    return isinstance(value, timedelta)


def _escaped(text: str) -> str:
    return _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def _pieces(text: str) -> list[str]:
    pieces = [""]
    for piece in _PIECE.findall(text):
        if len((pieces[-1] + piece).encode("utf-16-le")) // 2 > _MAX_CELL:
            pieces.append("")
        pieces[-1] += piece
    return pieces


def _text_cell(sheet: Any, text: str) -> Any:
    cell: Any = WriteOnlyCell(sheet, text)
    cell.data_type = "s"
    if text.startswith(("=", "+", "-", "@")):
        cell.quotePrefix = True  # so that it stays text when someone edits it
    return cell
