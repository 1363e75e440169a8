"""Reads an input file: once whole, to cut it into slices, and then a slice at a time."""

import asyncio
import codecs
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from headrace.files import FileStore
from headrace.messages import FORMAT
from headrace.messages.batches import MAX_ROWS, Batch, Problem, Slice, content_of
from headrace.protocols.parsing import check_structure, decoded
from headrace.requests.errors import ApiError, invalid, shown

SLICE_ROWS = 256
_SLICE_BYTES = 1 << 20
_LONGEST_ID = 512
_BEGINNING = 1 << 16  # of a line that is too long, where its custom_id is looked for
_CUSTOM_ID = re.compile(rb'"custom_id"\s*:\s*("(?:[^"\\]|\\.)*")')
_OTHER_FILES = {
    codecs.BOM_UTF16_LE: "UTF-16 text",
    codecs.BOM_UTF16_BE: "UTF-16 text",
    b"\x1f\x8b": "gzip",
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"PAR1": "Parquet",
}


class Unusable(Exception):
    """No row of the file can run."""

    def __init__(self, code: str, message: str) -> None:
        self.problem = Problem(code, message)


class Envelope(msgspec.Struct):
    """A line of the input. Its fields take any type, so that a row with a wrong one still has its custom_id."""

    custom_id: Any = None
    method: Any = None
    url: Any = None
    body: msgspec.Raw = msgspec.Raw()


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    custom_id: str | None
    content: Envelope | ApiError


_decode = msgspec.json.Decoder(Envelope).decode


async def cut(store: FileStore, batch: Batch) -> list[Slice]:
    """Validate the input file, and cut it into slices. Raises Unusable if no row of it can run."""
    slices: list[dict[str, Any]] = []
    seen, number, rows = _Seen(), 0, 0
    async for start, size, line in _lines(store, batch):
        number += 1
        if number == 1:
            _refuse_other_files(line)
        if number % 128 == 0:
            await asyncio.sleep(0)  # requests are settled on this loop too
        oversize = size if size > len(line) else 0
        if not oversize and _blank(line):
            continue
        if oversize:
            line = line[:_BEGINNING]
        end, last = start + len(line), slices[-1] if slices else None
        if oversize or not last or last["oversize"] or last["rows"] == SLICE_ROWS or end - last["start"] > _SLICE_BYTES:
            last = {"start": start, "line": number, "row": rows, "rows": 0, "repeats": [], "oversize": oversize}
            slices.append(last)
        last["end"], last["rows"], rows = end, last["rows"] + 1, rows + 1
        if rows > MAX_ROWS:
            raise Unusable("too_many_tasks", f"the file has more than {MAX_ROWS:,} rows; split it into several batches")
        custom_id = _row(batch, number, line, oversize).custom_id
        if custom_id is not None and not seen.add(custom_id):
            last["repeats"].append(number)
    if not slices:
        raise Unusable("empty_file", "the input file has no rows")
    return [Slice(format=FORMAT, **fields) for fields in slices]


async def rows_of(store: FileStore, batch: Batch, slice: Slice, fed: int) -> list[Row]:
    """Read the slice's rows, leaving out those among the batch's first `fed`."""
    lines = (await store.read(content_of(batch.input.id), slice.start, slice.end)).split(b"\n")
    numbered = [(number, line) for number, line in enumerate(lines, slice.line) if slice.oversize or not _blank(line)]
    rows = []
    for number, line in numbered[max(fed - slice.row, 0) :]:
        row = _row(batch, number, line, slice.oversize)
        if number in slice.repeats:
            message = f"an earlier line has the custom_id {shown(row.custom_id)}; give each row its own"
            row = Row(number, None, invalid("custom_id", message, "duplicate_custom_id"))
        rows.append(row)
    return rows


async def _lines(store: FileStore, batch: Batch) -> AsyncIterator[tuple[int, int, bytes]]:
    """Yield each line's offset, its length, and as much of it as a body may have."""
    longest, start, size, kept = batch.settings["max_body_bytes"], 0, 0, b""
    async for chunk in store.chunks(content_of(batch.input.id), batch.input.size):
        for index, piece in enumerate(chunk.split(b"\n")):
            if index:
                yield start, size, kept
                start, size, kept = start + size + 1, 0, b""
            size, kept = size + len(piece), kept + piece[: longest - len(kept)]
    yield start, size, kept


def _row(batch: Batch, number: int, line: bytes, oversize: int) -> Row:
    try:
        if oversize:
            message = f"the line has {oversize} bytes, and the limit is {batch.settings['max_body_bytes']}"
            raise ApiError(413, message, code="body_too_large")
        check_structure([line], "the line")
        envelope = decoded(line.removeprefix(codecs.BOM_UTF8), _decode)
    except ApiError as error:
        custom_id: Any = None
        if match := _CUSTOM_ID.search(line):
            with suppress(ValueError):
                custom_id = msgspec.json.decode(match[1])
        return Row(number, custom_id or None, error)
    except (ValueError, RecursionError) as error:
        message = f"the line is not a JSON object in UTF-8: {error}"
        return Row(number, _legible_id(line), invalid(None, message, "invalid_json_line"))
    custom_id = envelope.custom_id
    if custom_id is None:
        return Row(number, None, invalid("custom_id", "the row needs a custom_id", "missing_required_parameter"))
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= _LONGEST_ID:
        found = "nested" if isinstance(custom_id, list | dict) else shown(custom_id)
        message = f"custom_id is {found}, but must be a string of 1 to {_LONGEST_ID} characters"
        return Row(number, None, invalid("custom_id", message))
    return Row(number, custom_id, envelope)


def _legible_id(line: bytes) -> str | None:
    """Find the custom_id of a row that is only nearly JSON: with a NaN, a real tab or a byte of another encoding."""
    with suppress(ValueError, RecursionError):
        match json.loads(line.decode("utf-8-sig", "surrogateescape"), strict=False):
            case {"custom_id": str(custom_id)} if 0 < len(custom_id) <= _LONGEST_ID:
                return custom_id.encode().decode()  # which fails if the bad byte is in the id
    return None


def _blank(line: bytes) -> bool:
    return not line.removeprefix(codecs.BOM_UTF8).strip()


def _refuse_other_files(beginning: bytes) -> None:
    for mark, kind in _OTHER_FILES.items():
        if beginning.startswith(mark):
            message = f"the input file is {kind}, but must be JSON Lines in UTF-8; `headrace run` takes other files"
            raise Unusable("invalid_file_format", message)


class _Seen:
    """A set of strings at 12 bytes each. Python's own would take ten times that."""

    def __init__(self) -> None:
        self._buckets: defaultdict[int, bytearray] = defaultdict(bytearray)

    def add(self, text: str) -> bool:
        """Add a string. Returns False if it was there already."""
        digest = hashlib.blake2b(text.encode(), digest_size=14).digest()
        bucket = self._buckets[int.from_bytes(digest[:2]) % 4096]
        if digest[2:] in bucket:
            return False
        bucket += digest[2:]
        return True
