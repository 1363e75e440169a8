"""What CSV and worksheets share: finding the header in a grid of cells, and naming the cells below it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import multimode
from typing import Any, NamedTuple

from headrace.tables.cells import as_text, distinct, folded, is_blank, unused
from headrace.tables.table import InputFile, Row

SAMPLE = 60  # how many rows at the top are searched for the header


class Record(NamedTuple):
    line: int
    cells: Sequence[Any]
    formats: Sequence[str] = ()

    @property
    def filled(self) -> int:
        return sum(not is_blank(cell) for cell in self.cells)

    @property
    def last_column(self) -> int:
        return max((at for at, cell in enumerate(self.cells, 1) if not is_blank(cell)), default=0)


@dataclass(frozen=True)
class Header:
    line: int  # 0 where there is none
    titles: Sequence[str]
    matches: int = 0  # how many of the wanted columns it has
    skipped: int = 0  # the rows above it that are not blank
    fits: bool = False  # whether the rows below it usually have as many cells

    @property
    def score(self) -> tuple[int, int]:
        return self.matches, sum(map(bool, self.titles)) if self.line else len(self.titles)

    def announce(self, source: InputFile) -> dict[str, str]:
        """Return each column's name and title, and leave a note if rows above the header are skipped."""
        if self.skipped:
            source.notes["header"] = f"The header is on line {self.line}. What is above it is left out."
        return dict(zip(distinct(self.titles), self.titles, strict=True))


def find_header(sample: Iterable[Record], source: InputFile) -> Header:
    """Find the row with most of the wanted columns. Of several the first wins, unless it is a title or a note."""
    records = [record for record in sample if record.filled]
    if not records:
        return Header(0, [])
    if not source.header:
        width = max(multimode(len(record.cells) for record in records))
        return Header(0, [""] * width if width > 1 else [source.only_column])
    wanted = set(map(folded, source.wanted))
    headers = []
    for skipped, record in enumerate(records):
        titles = [" ".join(as_text(cell).split()) for cell in record.cells]
        # A row with numbers, under one that is as full, is data even if one of its values is a column's name.
        is_data = skipped and records[skipped - 1].filled >= record.filled and any(map(str.isdecimal, titles))
        matches = 0 if is_data else len(wanted & set(map(folded, {*titles, *distinct(titles)})))
        fits = len(titles) in multimode(len(below.cells) for below in records[skipped + 1 :])
        headers.append(Header(record.line, titles, matches, skipped, fits))
    usual = max(multimode(record.filled for record in records))
    best = max(headers, key=lambda header: header.matches)
    if not best.matches:
        return next(header for header in headers if header.score[1] >= min(usual, 2))
    for later in headers[best.skipped + 1 :]:
        if later.matches == best.matches and later.fits and _outranks(later.skipped, best.skipped, records):
            best = later
    return best


def _outranks(later: int, earlier: int, records: Sequence[Record]) -> bool:
    """Whether the earlier row is only a title (a lone cell) or a note (narrower, and set off by a blank row)."""
    if records[earlier].filled == 1:
        return records[later].filled > 1
    return (
        records[later].last_column > records[earlier].last_column and records[later].line > records[later - 1].line + 1
    )


def rows(records: Iterable[Record], header: Header, source: InputFile, delimiter: str = "") -> Iterator[Row]:
    names, width = distinct(header.titles), len(header.titles)
    for record in records:
        cells = record.cells
        if record.line <= header.line or all(map(is_blank, cells)):
            continue
        if width > 1 and cells[0] == header.titles[0] and list(cells) == header.titles:
            source.notes["repeat"] = f"Line {record.line} repeats the header, and is left out."
            continue
        problem, used = "", len(cells)
        while used > width and is_blank(cells[used - 1]):
            used -= 1
        while len(names) < used:
            names.append(unused(f"column_{len(names) + 1}", names))
        if used > width and delimiter:  # its cells may have moved, so the prompt could be another column's text
            problem = f"it has {used} cells and the header has {width}; put quotes around text with {delimiter!r} in it"
        formats = dict(zip(names, record.formats, strict=False)) if record.formats else None
        yield Row(record.line, dict(zip(names, cells[:used], strict=False)), problem, formats)
