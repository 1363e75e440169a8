"""The operations on files and batches. `scripts/batches/prelude.lua` lists their keys."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec

from headrace.broker.records import Bounds, Conflict, Submission
from headrace.broker.redis_client import Argument, RedisClient
from headrace.broker.replies import pairs
from headrace.messages import FORMAT, UnknownFormat, Usage, decode, encode
from headrace.messages.batches import Batch, Ending, File, Problem, Progress, Slice

_WRITING_MS = 86_400_000  # a file that is not whole after this long is removed
_CLAIM_MS = 3_600_000  # a claim on media lapses if its request is not submitted within this long
_FIRST_WINDOW = 64
_WHOLE_SLICE = 1_000_000  # as in the scripts


@dataclass(frozen=True)
class BatchState:
    """A batch at one moment."""

    batch: Batch
    progress: Progress
    problem: Problem | None


@dataclass(frozen=True)
class Step:
    """What an aggregator needs in order to choose a batch's next step."""

    state: BatchState
    next: Slice | None  # the slice to feed from
    fullest: int | None  # the slice that is most worth storing
    whole: bool  # whether all that slice's rows have finished
    aborting: bool  # whether the next step has more rows to abort


class BatchStore:
    """Files, media and batches in Redis. Like the broker's, each operation is atomic and safe to repeat."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self.background_queue = f"{client.prefix}chores:{FORMAT}"

    # Files.

    async def reserve_file(self, id: str) -> None:
        """Announce an upload before its bytes are written, so that they are removed unless `add_file` follows."""
        await self._run("reserve_file", id, _WRITING_MS)

    async def reserve_output(self, id: str) -> None:
        """Like `reserve_file`, for a batch's output, which a full Redis does not refuse."""
        await self._run("reserve_output", id, _WRITING_MS)

    async def add_file(self, file: File) -> bool:
        """Make a written file visible to clients. Returns False if its reservation has run out."""
        return bool(await self._run("add_file", *_file(file), confirm=True))

    async def file(self, id: str) -> File | None:
        record = pairs(await self._run("get", f"file:{id}", confirm=True)).get("record")
        return decode(record.encode(), File) if record else None

    async def files(self, tenant: str, purpose: str | None, after: str, newest_first: bool, limit: int) -> list[File]:
        listing = f"files:{tenant}:{purpose}" if purpose else f"files:{tenant}"
        page = await self._run("page", listing, "file", after, int(newest_first), limit)
        return [decode(fields["record"].encode(), File) for fields in _ours(page)]

    async def delete_file(self, id: str) -> None:
        await self._run("delete_file", id, confirm=True)

    async def discard_file(self, id: str) -> bool:
        """Forget a file that has expired or was deleted, unless a batch reads it. True if its bytes can go."""
        return bool(await self._run("discard_file", id, confirm=True))

    # Media. A file's name is its `contents`, a dot and a fresh id.

    async def claim_media(self, uid: str, contents: str, name: str = "") -> str:
        """Keep a file until this request is gone: the one named, or any with these contents. Returns its name or ""."""
        return str((await self._run("claim_media", uid, contents, name, _CLAIM_MS)).decode())

    async def share_media(self, contents: str, name: str) -> None:
        """Offer a file that is now fully written to later requests with the same contents."""
        await self._run("share_media", contents, name)

    async def discard_media(self, name: str) -> bool:
        """Forget a media file if no request claims it. True if its bytes can go."""
        return bool(await self._run("discard_media", name.rpartition(".")[0], name, confirm=True))

    # Batches, for gateways.

    async def create(self, batch: Batch, name: str, digest: str) -> BatchState | None:
        """Store a batch, or return the one that already has this idempotency key. None if its input is gone."""
        arguments = (batch.id, batch.tenant, name, digest, batch.input.id, _ms(batch.expires), _FIRST_WINDOW)
        return _named(await self._run("create", *arguments, encode(batch), confirm=True), name, digest)

    async def named(self, tenant: str, name: str, digest: str) -> BatchState | None:
        """Find the batch with this idempotency key. Raises Conflict if it was made from another body."""
        return _named(await self._run("named", tenant, name, confirm=True), name, digest)

    async def batch(self, id: str) -> BatchState | None:
        flat = await self._run("get", f"batch:{id}", confirm=True)
        return _state(pairs(flat)) if flat else None

    async def batches(self, tenants: Iterable[str], after: str, limit: int) -> list[BatchState]:
        """List these tenants' batches, newest first."""
        page = await self._client.run("newest", "batch", after, limit, *(f"batches:{tenant}" for tenant in tenants))
        return [_state(fields) for fields in _ours(page)]

    async def cancel(self, id: str) -> BatchState | None:
        flat = await self._run("cancel", id, confirm=True)
        return _state(pairs(flat)) if flat else None

    # Batches, for aggregators.

    async def next_step(self, id: str, rest_seconds: float) -> Step | None:
        """Read what the batch needs next, and put its background job to sleep. Aborts the rows of a stopped batch."""
        reply = await self._run("next_step", id, _ms(rest_seconds), confirm=True)
        if not reply:
            return None
        flat, upcoming, fullest, aborting = reply
        return Step(
            _state(pairs(flat)),
            decode(upcoming, Slice) if upcoming else None,
            int(fullest[0]) if fullest else None,
            bool(fullest) and float(fullest[1]) >= _WHOLE_SLICE,
            bool(aborting),
        )

    async def begin(self, id: str, slices: Sequence[Slice]) -> None:
        """Record the slices of a validated input file, which lets the feeding start."""
        await self._run("begin", id, sum(it.rows for it in slices), *map(encode, slices))

    async def feed(self, step: Step, rows: Sequence[Submission | bytes], widest: int, bounds: Bounds) -> bool:
        """Enqueue the next rows: each a request, or the error line of a refused one. False if the queue is full."""
        assert step.next
        progress = step.state.progress
        last = progress.fed + len(rows) == step.next.row + step.next.rows
        arguments: list[Argument] = [step.state.batch.id, progress.fed, progress.slice, step.next.rows, int(last)]
        arguments += (widest, bounds.jobs, bounds.bytes)
        for row in rows:
            if isinstance(row, bytes):
                arguments += ("", "", row, 0, 0)
                continue
            deadline = max(1, _ms(row.deadline_seconds)) if row.deadline_seconds else 0
            arguments += (row.request.uid, row.request.id, encode(row.request), deadline, len(row.jobs))
            for lane, job in row.jobs:
                arguments += (lane.name, encode(job), job.places)
        return bool(await self._run("feed", *arguments))

    async def unstored(self, id: str, slice: int, room: int) -> tuple[int, list[tuple[str, bytes]]]:
        """Return how many parts the batch has, and up to `room` bytes of the slice's finished rows, with outcomes."""
        parts, rows = await self._run("unstored", id, slice, room)
        return parts, [(outcome.decode(), row) for outcome, _, row in (it.partition(b" ") for it in rows)]

    async def stored(
        self, id: str, slice: int, parts: int, rows: int, name: str, usage: Usage, late_failures: int
    ) -> None:
        """Drop rows that are now in the part `name`. `late_failures` had counted as completed, but became errors."""
        changes = msgspec.structs.asdict(usage) | {"completed": -late_failures, "failed": late_failures}
        await self._run("stored", id, slice, parts, rows, name, *chain.from_iterable(changes.items()))

    async def finalize(self, id: str) -> tuple[BatchState, list[tuple[Slice, list[str]]]]:
        """Mark the batch as finalizing. Returns it, and each slice with the names of its parts."""
        flat, slices, parts = await self._run("finalize", id)
        found: list[tuple[Slice, list[str]]] = [(decode(it, Slice), []) for it in slices]
        for number, name in (part.decode().split(" ") for part in parts):
            found[int(number)][1].append(name)
        return _state(pairs(flat)), found

    async def end(
        self,
        batch: Batch,
        ending: Ending,
        output: File | None = None,
        errors: File | None = None,
        problem: Problem | None = None,
        stopped: int | None = None,
    ) -> bool:
        """Give the batch its last status and its files. Returns False if these files did not become the batch's."""
        arguments: list[Argument] = [batch.id, ending, encode(problem) if problem else ""]
        arguments += (_ms(batch.retention_seconds), int(batch.webhook is not None))
        arguments += (file.id if file else "" for file in (output, errors))
        arguments.append("" if stopped is None else stopped)
        arguments += (part for file in (output, errors) if file for part in _file(file))
        return bool(await self._run("end", *arguments, confirm=True))

    async def note_problem(self, id: str, problem: Problem | None) -> None:
        await self._run("note", id, "problem", encode(problem) if problem else "")

    async def forget(self, id: str) -> None:
        await self._run("forget", id)

    # Background jobs.

    async def due_background_jobs(self, limit: int) -> list[str]:
        """List the background jobs that are due. It goes by this machine's clock, because arq does."""
        queue, now = self.background_queue, _ms(time.time())
        due = await self._client.command(lambda redis: redis.zrangebyscore(queue, 0, now, 0, limit))
        return [job.decode() for job in due]

    async def renew_locks(self, keys: Iterable[str], seconds: float) -> None:
        await self._run("renew_locks", _ms(seconds), *keys)

    async def transact(self, commands: Iterable[Sequence[Argument]]) -> list[Any]:
        """Run one of arq's transactions as a script, which a full Redis still accepts."""
        return list(await self._run("transact", *(word for words in commands for word in (len(words), *words))))

    async def defer(self, job: str, seconds: float) -> None:
        await self._run("defer", job, _ms(seconds))

    async def _run(self, script: str, *arguments: Argument, confirm: bool = False) -> Any:
        return await self._client.run(f"batches/{script}", *arguments, confirm=confirm)


def _ms(seconds: float) -> int:
    return round(seconds * 1000)


def _file(file: File) -> tuple[Argument, ...]:
    return file.id, file.tenant, file.purpose, _ms(file.expires), encode(file)


def _ours(page: Iterable[list[bytes]]) -> list[dict[str, str]]:
    return [fields for fields in map(pairs, page) if fields.get("format") == str(FORMAT)]


def _named(reply: list[Any], name: str, digest: str) -> BatchState | None:
    if reply and reply[0].decode() != digest:
        raise Conflict(name)
    return _state(pairs(reply[1])) if reply else None


def _state(fields: dict[str, str]) -> BatchState:
    batch, problem = decode(fields["record"].encode(), Batch), None
    with suppress(KeyError, UnknownFormat):
        problem = decode(fields["problem"].encode(), Problem)
    return BatchState(batch, msgspec.convert(fields, Progress, strict=False), problem)
