"""Moves finished rows from Redis into parts, and at last joins the parts into the output and error files."""

import asyncio
import time
from collections.abc import Sequence

from headrace.batches import FILE_ID, Batch, File, Slice, content_of, ordered_id
from headrace.broker.batch_store import BatchState, BatchStore
from headrace.files import FileStore, Missing
from headrace.messages import Request, Result, Usage, decode
from headrace.requests.errors import ApiError
from headrace.requests.models import Models
from headrace.service import new_id
from headrace_aggregator.batches.input import rows_of
from headrace_aggregator.batches.lines import Line, answered, refused, stopped

_PART_BYTES = 4 << 20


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
    for file_id in ids:
        await batch_store.reserve_output(file_id)
    try:
        async with store.writing(content_of(ids[0])) as output, store.writing(content_of(ids[1])) as errors:
            for slice, parts in slices:
                for line in await _lines(store, state, slice, parts):
                    await (errors if line.failed else output).write(line.text + b"\n")
    except Exception:
        for file_id in ids:
            await batch_store.delete_file(file_id)
        raise
    files = _file(batch, ids[0], "output", output.size), _file(batch, ids[1], "error", errors.size)
    first = await batch_store.end(batch, state.progress.stop or "completed", *files)
    for file_id, file in zip(ids, files, strict=True):
        if not (first and file):
            await batch_store.delete_file(file_id)


async def _lines(store: FileStore, state: BatchState, slice: Slice, parts: Sequence[str]) -> list[Line]:
    batch, progress = state.batch, state.progress
    lines: list[Line] = []
    for name in parts:
        lines += map(Line.unpacked, (await store.read(f"{parts_of(batch.id)}/{name}")).split(b"\n")[:-1])
    if progress.fed < slice.row + slice.rows:
        for row in await rows_of(store, batch, slice, progress.fed):
            if isinstance(row.content, ApiError):
                lines.append(refused(batch, row.line, row.custom_id, row.content))
            else:
                lines.append(stopped(batch, progress.stop, row.line, row.custom_id))
    if len(lines) != slice.rows:
        raise Missing(f"the file store has {len(lines)} of the {slice.rows} rows from line {slice.line} on")
    return sorted(lines, key=lambda line: line.number)


def _file(batch: Batch, id: str, kind: str, size: int) -> File | None:
    """Make an output file's record, or None if it is empty, as at OpenAI."""
    now, name = time.time(), f"{batch.id}_{kind}.jsonl"
    expires = now + batch.retention_seconds
    file = File(id=id, tenant=batch.tenant, name=name, purpose="batch_output", size=size, created=now, expires=expires)
    return file if size else None
