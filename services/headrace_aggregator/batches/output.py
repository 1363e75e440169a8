"""Writes each finished row as a line, stores the lines in parts, and joins those into the output and error files."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from headrace.broker.batch_store import BatchState, BatchStore
from headrace.files import FileStore, Missing, StoreError
from headrace.messages import Request, Result, Usage, decode, encode
from headrace.messages.batches import BATCH_ID, FILE_ID, Batch, File, Slice, content_of, ordered_id
from headrace.protocols.openai.reply import CompletionReply, error_body, failure
from headrace.protocols.openai.responses.reply import ResponseReply
from headrace.requests.errors import EXPECTED, ApiError
from headrace.requests.models import Models
from headrace.requests.request import shape_of
from headrace.service import new_id
from headrace_aggregator.batches.input import rows_of

log = logging.getLogger(__name__)

_PART_BYTES = 4 << 20


@dataclass(frozen=True, slots=True)
class Line:
    number: int  # of the row's line in the input
    failed: bool
    text: bytes

    def packed(self) -> bytes:
        """Encode the line as Redis and the parts hold it."""
        return b"%d %d %s" % (self.number, self.failed, self.text)

    @classmethod
    def unpacked(cls, data: bytes) -> "Line":
        number, failed, text = data.split(b" ", 2)
        return cls(int(number), failed == b"1", text)

    @property
    def is_stopped(self) -> bool:
        """Whether the batch was cancelled or expired before this row was answered."""
        return self.failed and msgspec.json.decode(self.text)["error"]["code"] in ("batch_cancelled", "batch_expired")


@dataclass(frozen=True, slots=True)
class _Place:
    """Where a line lies in the file store."""

    number: int
    part: str
    start: int
    end: int


def row_uid(batch: Batch, number: int) -> str:
    return f"{batch.id.removeprefix(BATCH_ID)}-{number}"


@contextmanager
def contained(batch: Batch, number: int) -> Iterator[None]:
    """Fail only this row on an unforeseen error, which would otherwise recur with each try and hold up the batch."""
    try:
        yield
    except (*EXPECTED, StoreError):
        raise
    except Exception as error:
        log.error("line %d of %s failed with %s", number, batch.id, type(error).__name__)
        log.debug("the cause of that failure", exc_info=True)
        raise ApiError(500, f"the aggregator failed with {type(error).__name__}", code="internal_error") from None


async def answered(
    batch: Batch, stop: str | None, outcome: str, request: Request, answer: Result, models: Models
) -> Line:
    number, custom_id = request.edge["row"]
    if outcome == "completed":
        try:
            with contained(batch, number):
                reply_of = ResponseReply.of if shape_of(request).response else CompletionReply.of
                body = msgspec.Raw(await (await reply_of(request, models)).whole(answer))
        except ApiError as cause:
            return refused(batch, number, custom_id, cause, request.id)
        return _line(batch, number, custom_id, {"status_code": 200, "request_id": request.id, "body": body}, None)
    if outcome == "failed":
        return refused(batch, number, custom_id, failure(answer), request.id)
    if outcome == "expired":
        error = _error(number, "deadline_exceeded", "the row was not answered within its deadline_seconds")
        return _line(batch, number, custom_id, None, error)
    return stopped(batch, stop, number, custom_id)


def refused(batch: Batch, number: int, custom_id: str | None, error: ApiError, request_id: str = "") -> Line:
    """Make the error line of a row, with the reply that the gateway would have given."""
    response = {
        "status_code": error.status,
        "request_id": request_id or row_uid(batch, number),
        "body": error_body(error),
    }
    return _line(batch, number, custom_id, response, _error(number, error.code, str(error), error.param))


def stopped(batch: Batch, stop: str | None, number: int, custom_id: str | None) -> Line:
    if stop == "expired":
        message = f"the batch's completion_window of {batch.completion_window} ended before this row was answered"
        return _line(batch, number, custom_id, None, _error(number, "batch_expired", message))
    message = "the batch was cancelled before this row was answered"
    return _line(batch, number, custom_id, None, _error(number, "batch_cancelled", message))


def _error(number: int, code: str | None, message: str, param: str | None = None) -> dict[str, object]:
    return {"code": code or "invalid_value", "message": message, "param": param, "line": number}


def _line(batch: Batch, number: int, custom_id: str | None, response: object, error: object) -> Line:
    fields = {"id": f"batch_req_{row_uid(batch, number)}", "custom_id": custom_id, "response": response, "error": error}
    return Line(number, error is not None, encode(fields))


def parts_of(batch_id: str) -> str:
    """Return the folder of a batch's parts in the file store."""
    return f"parts/{batch_id}"


async def store_part(batch_store: BatchStore, store: FileStore, models: Models, state: BatchState, slice: int) -> None:
    batch, name, usage, late_failures = state.batch, new_id(), Usage(), 0
    parts, rows = await batch_store.unstored(batch.id, slice, _PART_BYTES)
    if not rows:
        return
    async with store.writing(f"{parts_of(batch.id)}/{name}") as part:
        for index, (outcome, row) in enumerate(rows):
            if outcome != "refused":
                record, _, result = row.partition(b"\n")
                request, answer = decode(record, Request), decode(result, Result)
                line = await answered(batch, state.progress.stop, outcome, request, answer, models)
                row, usage = line.packed(), usage + answer.usage
                late_failures += line.failed and outcome == "completed"
            await part.write(row + b"\n")
            if index % 16 == 0:
                await asyncio.sleep(0)  # requests are settled on this loop too
    await batch_store.stored(batch.id, slice, parts, len(rows), name, usage, late_failures)


async def join_parts(batch_store: BatchStore, store: FileStore, id: str) -> None:
    """Write the output and error files, and end the batch. Each try writes its own; the first to finish wins."""
    state, slices = await batch_store.finalize(id)
    if state.progress.ended:
        return
    batch, ids = state.batch, (ordered_id(FILE_ID), ordered_id(FILE_ID))
    stopped_rows = 0
    for file_id in ids:
        await batch_store.reserve_output(file_id)
    try:
        async with store.writing(content_of(ids[0])) as output, store.writing(content_of(ids[1])) as errors:
            for slice, parts in slices:
                async for line in _lines(store, state, slice, parts):
                    await (errors if line.failed else output).write(line.text + b"\n")
                    stopped_rows += line.is_stopped
    except Exception:
        for file_id in ids:
            await batch_store.delete_file(file_id)
        raise
    files = _file(batch, ids[0], "output", output.size), _file(batch, ids[1], "error", errors.size)
    first = await batch_store.end(batch, state.progress.stop or "completed", *files, stopped=stopped_rows)
    for file_id, file in zip(ids, files, strict=True):
        if not (first and file):
            await batch_store.delete_file(file_id)


async def _lines(store: FileStore, state: BatchState, slice: Slice, parts: Sequence[str]) -> AsyncIterator[Line]:
    """Yield a slice's lines in the input's order. Beyond a part's worth, lines are read again and not held."""
    batch, progress, room = state.batch, state.progress, _PART_BYTES
    lines: list[Line | _Place] = []
    for name in (f"{parts_of(batch.id)}/{part}" for part in parts):
        start = 0
        for packed in (await store.read(name)).split(b"\n")[:-1]:
            line, end, room = Line.unpacked(packed), start + len(packed), room - len(packed)
            lines.append(line if room >= 0 else _Place(line.number, name, start, end))
            start = end + 1
    if progress.fed < slice.row + slice.rows:
        for row in await rows_of(store, batch, slice, progress.fed):
            if isinstance(row.content, ApiError):
                lines.append(refused(batch, row.line, row.custom_id, row.content))
            else:
                lines.append(stopped(batch, progress.stop, row.line, row.custom_id))
    if len(lines) != slice.rows:
        raise Missing(f"the file store has {len(lines)} of the {slice.rows} rows from line {slice.line} on")
    for it in sorted(lines, key=lambda line: line.number):
        yield it if isinstance(it, Line) else Line.unpacked(await store.read(it.part, it.start, it.end))


def _file(batch: Batch, id: str, kind: str, size: int) -> File | None:
    """Make an output file's record, or None if it is empty, as at OpenAI."""
    now, name = time.time(), f"{batch.id}_{kind}.jsonl"
    expires = now + batch.retention_seconds
    file = File(id=id, tenant=batch.tenant, name=name, purpose="batch_output", size=size, created=now, expires=expires)
    return file if size else None
