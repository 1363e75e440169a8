"""Finds the encoding of a text file, and gives its lines with one kind of line end."""

import codecs
import re
from collections import deque
from collections.abc import Iterator
from typing import TextIO

from headrace.tables.table import InputFile

_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_UNDECODED = re.compile("[\udc80-\udcff]")  # what surrogateescape makes of a byte
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has no four such letters in a row; Cyrillic, Greek and East Asian code pages have little else.
# Quotes, dashes, bullets and the euro sign do come in runs.
_NOT_WESTERN = re.compile("[\udc82\udc83\udc86-\udc8e\udc98-\udc9f\udcc0-\udcff]{4}|[\udc81\udc8d\udc8f\udc90\udc9d]")
_BINARY = re.compile(b"[\x00-\x08\x0e-\x19]")
_FENCE = re.compile(r"```\w*\s*")  # around what was copied from a chat or a README
_REMEDY = "save it as UTF-8, or give --encoding"


class Text:
    def __init__(self, source: InputFile) -> None:
        self.source = source
        declared = source.encoding or self._declared()
        self._encoding = declared or self._inferred()
        self.is_plain = not declared and self._encoding == "utf-8"  # with no byte-order mark
        try:
            with self.open() as file:
                deque(_pieces(file), maxlen=0)
        except UnicodeError as error:
            with self.open("replace") as file:
                at = next((number for number, line in _pieces(file) if "\ufffd" in line), None)
            raise source.error(f"it is not valid {self._encoding}; {_REMEDY}", at) from error

    def open(self, errors: str = "strict") -> TextIO:
        return self.source.path.open(encoding=self._encoding, errors=errors)

    def lines(self) -> Iterator[tuple[int, str]]:
        with self.open() as file:
            fenced = False
            for number, line in enumerate(file, 1):
                line = line.lstrip("\ufeff")  # joined files have a mark each
                if (fenced or number == 1) and _FENCE.fullmatch(line):
                    fenced, line = True, "\n"
                if line != "\x1a":  # how DOS ended a file
                    yield number, line

    def _declared(self) -> str | None:
        with self.source.path.open("rb") as file:
            start = file.read(4096)
        for mark, encoding in _MARKS.items():
            if start.startswith(mark):
                return encoding
        even, odd = start[0::2].count(0), start[1::2].count(0)
        if max(even, odd) > max(len(start) // 16, 4 * min(even, odd)):  # UTF-16 without its mark
            return "utf-16-le" if odd > even else "utf-16-be"
        if len(_BINARY.findall(start)) > 2 + len(start) // 100:
            raise self.source.error("it is none of CSV, TSV, xlsx, Parquet, JSON, JSONL and plain text")
        return None

    def _inferred(self) -> str:
        legacy = utf8 = foreign = 0  # the first line with each
        with self.source.path.open(encoding="utf-8", errors="surrogateescape") as file:
            for number, line in _pieces(file):
                if line.isascii():
                    continue
                if _UNDECODED.search(line):
                    legacy = legacy or number
                    foreign = foreign or (number if _NOT_WESTERN.search(line) else 0)
                elif _DECODED.search(line):
                    utf8 = utf8 or number
        if not legacy:
            return "utf-8"
        if foreign:
            raise self.source.error(f"it is neither UTF-8 nor Windows-1252; {_REMEDY}, such as cp1251", foreign)
        if utf8:
            raise self.source.error(f"it is not UTF-8, though line {utf8} is; save all of it as UTF-8", legacy)
        self.source.notes["encoding"] = (
            f"Line {legacy} is not UTF-8, so the file is read as Windows-1252. If that is wrong, give --encoding."
        )
        return "cp1252"


def _pieces(file: TextIO) -> Iterator[tuple[int, str]]:
    """Numbered lines, a long one in several pieces: a JSON array may be all one line."""
    number = 1
    while piece := file.readline(1 << 16):
        yield number, piece
        number += piece.endswith("\n")
