"""Chooses the reader or the writer for a file."""

import gzip
import shutil
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from headrace.tables import delimited, documents
from headrace.tables.errors import InputError, needs_extra
from headrace.tables.table import InputFile, Results, Row, Table
from headrace.tables.text import Text

Writer = Callable[[Results, Path], None]

_TEXT_WRITERS: dict[str, Writer] = {
    ".csv": partial(delimited.write, ","),
    ".tsv": partial(delimited.write, "\t"),
    ".jsonl": documents.write_lines,
    ".ndjson": documents.write_lines,
    ".json": documents.write_array,
}
_GZIP = b"\x1f\x8b"
_UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": "it is an old .xls workbook, or has a password; save it as .xlsx without one",
    _GZIP: "it is compressed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd; unpack it first",
    b"%PDF-": "it is a PDF; save its rows as CSV or xlsx",
    b"{\\rtf": "it is rich text; save it as plain text",
}


def unpacked(path: Path, name: str) -> Path:
    """Return the path of a file's content: its own, or that of an unpacked copy beside it if it is gzip."""
    with path.open("rb") as file:
        if file.read(2) != _GZIP:
            return path
    try:
        with gzip.open(path) as packed, (target := path.with_suffix(".unpacked")).open("wb") as copy:
            shutil.copyfileobj(packed, copy)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name}: it is damaged, or cut short: {error}") from error
    return target


def read(source: InputFile) -> Table:
    """Open a table. Its first bytes count for more than its extension, which is often wrong."""
    with source.path.open("rb") as file:
        start = file.read(8)
    if not start:
        raise source.error("it is empty")
    for magic, cause in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise source.error(cause)
    if start.startswith(b"PK\x03\x04"):
        with needs_extra("xlsx", f"reading {source.name}"):
            from headrace.tables import workbook
        return workbook.read(source)
    if source.sheet:
        raise source.error("--sheet is for xlsx workbooks, and this is not one")
    if start.startswith(b"PAR1"):
        with needs_extra("parquet", f"reading {source.name}"):
            from headrace.tables import parquet
        return parquet.read(source)

    suffix = Path(source.name.lower().removesuffix(".gz")).suffix
    if suffix in (".xlsx", ".xlsm", ".xls", ".parquet"):
        raise source.error(f"it is not a {suffix} file, despite its name; if it is text, rename it to .csv")
    text = Text(source)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return documents.read(text)
    if suffix in (".csv", ".tsv", ".tab"):
        return delimited.read(text, "," if suffix == ".csv" else "\t")
    if documents.is_json(text):
        return documents.read(text)
    if not source.header or delimited.has_wanted_header(text):  # Excel saves a table with tabs as .txt
        return delimited.read(text, "\t")
    name = source.only_column
    return Table(source, "text", lambda: (Row(at, {name: line.strip()}) for at, line in text.lines() if line.strip()))


def writer_for(output: Path, rows: int = 0, columns: int = 0) -> Writer:
    """Choose a writer by the file's extension, and check that its format can hold so many rows and columns."""
    suffix = output.suffix.lower()
    if suffix == ".xlsx":
        with needs_extra("xlsx", f"writing {output}"):
            from headrace.tables import workbook
        workbook.check_size(rows, columns)
        return workbook.write
    if suffix == ".parquet":
        with needs_extra("parquet", f"writing {output}"):
            from headrace.tables import parquet
        return parquet.write
    if suffix not in _TEXT_WRITERS:
        raise InputError(f"-o {output} must end in .csv, .tsv, .xlsx, .parquet, .jsonl or .json, which sets its format")
    return _TEXT_WRITERS[suffix]
