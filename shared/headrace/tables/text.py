"""Reads a text file as numbered lines, in the encoding that chardet finds or that the user names."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import chardet

from headrace.tables.table import InputFile

# Other code pages are left out, because chardet takes some short Windows-1252 files for them.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16le", "utf-16be", "utf-32", "utf-32le", "utf-32be", "cp1252")
# Nearly any bytes decode as Windows-1252. Another script shows as a run of accented letters, and UTF-8 as "Ã©" or "â€".
_MOJIBAKE = re.compile("[À-ÿ]{4}|[a-z][ÂÃ][\xa0-¿]|â€")
_FENCE = re.compile(r"```\w*\s*")  # around what was copied from a chat or a README
_PIECE = 1 << 16  # a JSON array may be all one line, so no line is read whole
_REMEDY = "save it as UTF-8, or give --encoding"


class Text:
    """A text file that is known to decode to its end."""

    def __init__(self, source: InputFile) -> None:
        self.source = source
        encoding = source.encoding or _detect(source.path)
        if encoding is None:
            raise source.error("it is none of CSV, TSV, xlsx, Parquet, JSON, JSONL and plain text")
        self.encoding = encoding
        is_guess = encoding == "cp1252" and not source.encoding
        try:
            for number, piece in self._pieces("strict"):
                if is_guess and not piece.isascii() and (_MOJIBAKE.search(piece) or _is_utf8(piece)):
                    raise source.error(f"it is neither UTF-8 nor Windows-1252; {_REMEDY}, such as cp1251", number)
        except UnicodeError as error:
            line = next((number for number, piece in self._pieces("replace") if "\ufffd" in piece), None)
            raise source.error(f"it is not valid {encoding} text; {_REMEDY}", line) from error
        if is_guess:
            source.notes["encoding"] = "The file is read as Windows-1252. If that is wrong, give --encoding."

    def open(self, errors: str = "strict") -> TextIO:
        return self.source.path.open(encoding=self.encoding, errors=errors)

    def lines(self) -> Iterator[tuple[int, str]]:
        with self.open() as file:
            fenced = False
            for number, line in enumerate(file, 1):
                line = line.lstrip("\ufeff")  # files that were concatenated have a byte-order mark each
                if (fenced or number == 1) and _FENCE.fullmatch(line):
                    fenced, line = True, "\n"
                if line != "\x1a":  # DOS's end-of-file mark
                    yield number, line

    def _pieces(self, errors: str) -> Iterator[tuple[int, str]]:
        with self.open(errors) as file:
            number = 1
            while piece := file.readline(_PIECE):
                yield number, piece
                number += piece.endswith("\n")


def _is_utf8(read_as_cp1252: str) -> bool:
    return "\ufffd" not in read_as_cp1252.encode("cp1252").decode(errors="replace")


def _detect(path: Path) -> str | None:
    """Ask chardet about the first line that is not ASCII, which may be megabytes in. None means binary."""
    with path.open("rb") as file:
        sample = file.read(4096)
        if sample.count(0) <= len(sample) // 100:  # UTF-16 and UTF-32 cannot be split into lines as bytes
            file.seek(0)
            while (line := file.readline(_PIECE)) and line.isascii():
                pass
            if line and not line.endswith(b"\n"):  # chardet forgives a last byte that could begin a UTF-8 character
                line += file.readline(_PIECE) or b"\n"
            # Its ASCII can only mislead: chardet takes a line that begins with "BMW" for a bitmap.
            sample = re.sub(rb"[\0-\x7f]+", b"    ", line)
    return chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
