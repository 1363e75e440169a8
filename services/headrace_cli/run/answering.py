"""Gets an outcome for every row: sends those that have none as batches, follows them, and stores what comes back."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from headrace import ApiError
from headrace.tables.errors import InputError
from headrace.tables.state import Part, State
from headrace.tables.table import Outcome, Table
from headrace_cli.failure import Failure
from headrace_cli.run.batches import Batches, Json
from headrace_cli.run.bodies import Bodies
from headrace_cli.run.progress import Progress
from headrace_cli.run.replies import outcomes_in
from headrace_cli.run.template import Unanswerable

_ENDED = ("completed", "failed", "expired", "cancelled")
_PART_BYTES = 100 << 20
_PARTS_AT_ONCE = 4
_REFUSED_AT_ONCE = 1000
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


@dataclass(frozen=True)
class Server:
    batches: Batches
    name: str  # its URL, or nothing for the run's own stack
    part_rows: int = 250_000


class Cancelled(Exception):
    """Someone cancelled a batch on the server. What it had finished is stored."""


class Answering:
    def __init__(self, server: Server, state: State, progress: Progress) -> None:
        self._server, self._batches, self._state, self._progress = server, server.batches, state, progress
        self._cancelled = False
        self._reported: set[str] = set()

    def answer(self, table: Table, bodies: Bodies) -> None:
        """A batch that expires or is lost leaves rows without an outcome, which the next round sends again."""
        total = self._progress.total
        while True:
            inherited, before = self._state.parts(), self._state.count(total)[0]
            if before == total and not inherited:
                return
            self._send(self._lines(table, bodies, inherited))
            self.follow()
            if not inherited and self._state.count(total)[0] == before:
                raise Failure("the server ended its batches without answering a row; see whether it has a worker")

    def follow(self, until: int = 0) -> None:
        """Returns once no more than so many parts are open, or raises Cancelled once none is."""
        pause, stored = _FIRST_PAUSE, self._state.count(self._progress.total)
        while True:
            parts = self._state.parts()
            running = [batch for part in parts if (batch := self._advance(part))]
            if len(running) < len(parts):
                stored = self._state.count(self._progress.total)
            counts = [batch.get("request_counts") or {} for batch in running]
            completed, failed = (sum(each.get(name, 0) for each in counts) for name in ("completed", "failed"))
            self._progress.update(stored[0] + completed + failed, stored[1] + failed)
            if self._cancelled and not running:
                raise Cancelled
            if len(running) <= until and not self._cancelled:
                return
            time.sleep(pause)
            pause = min(pause * 1.2, _LONGEST_PAUSE)

    def _advance(self, part: Part) -> Json | None:
        """The part's batch, while it runs."""
        try:
            batch = self._batches.get(part.batch) if part.batch else self._batches.create(part.file)
            if not part.batch:
                part.batch = batch["id"]
                self._state.save_part(part)
            if batch["status"] in _ENDED:
                self._collect(part, batch)
                return None
        except ApiError as error:
            if error.status != 404:
                raise
            self._give_up(part)
            return None
        for cause in set(filter(None, [*_causes(batch), batch.get("warning")])) - self._reported:
            self._reported.add(cause)
            self._progress.say(f"The server is waiting: {cause}")
        if self._cancelled and batch["status"] != "cancelling":
            self._batches.cancel(batch["id"])
        return batch

    def _collect(self, part: Part, batch: Json) -> None:
        files = [file for name in ("output_file_id", "error_file_id") if (file := batch.get(name))]
        for file in files:
            self._batches.download(file, path := self._state.scratch / "replies.jsonl")
            self._state.store(outcomes_in(path))
        self._state.delete_part(part)
        for file in (part.file, *files):
            self._batches.delete(file)
        self._cancelled |= batch["status"] == "cancelled"
        if batch["status"] == "failed":
            raise Failure(f"the server failed the batch {batch['id']}: {'; '.join(_causes(batch))}")

    def _give_up(self, part: Part) -> None:
        if part.server != self._server.name:
            remedy = f"give --url {part.server}" if part.server else "leave out --url"
            raise InputError(f"--url has changed, and this server lacks the run's unfinished rows; {remedy} to finish")
        self._progress.say(f"The server no longer has the batch {part.batch or part.file}. Its rows are sent again.")
        self._state.delete_part(part)

    def _lines(self, table: Table, bodies: Bodies, inherited: list[Part]) -> Iterator[tuple[int, bytes]]:
        """A batch line for each row that still needs one. A row that makes no request fails here."""
        refused: list[tuple[int, Outcome]] = []
        for index, row in enumerate(islice(table.rows(), self._progress.total)):
            if self._state.outcome(index):
                continue
            try:
                endpoint, body = bodies.of(row)
            except Unanswerable as error:
                refused.append((index, Outcome.failure(str(error))))
                if len(refused) == _REFUSED_AT_ONCE:
                    self._state.store(refused)
                    refused.clear()
                continue
            if not any(part.first <= index <= part.last for part in inherited):
                line = {"custom_id": str(index), "method": "POST", "url": endpoint, "body": body}
                yield index, json.dumps(line).encode() + b"\n"
        self._state.store(refused)

    def _send(self, lines: Iterator[tuple[int, bytes]]) -> None:
        path = self._state.scratch / "part.jsonl"
        for first, line in lines:
            with path.open("wb") as file:
                file.write(line)
                last = first
                for index, line in islice(lines, self._server.part_rows - 1):
                    file.write(line)
                    last = index
                    if file.tell() >= _PART_BYTES:
                        break
            self.follow(until=_PARTS_AT_ONCE - 1)
            self._state.save_part(Part(self._batches.upload(path), self._server.name, first, last))
            self.follow(until=_PARTS_AT_ONCE)  # which starts its batch


def _causes(batch: Json) -> list[str]:
    return [each["message"] for each in (batch.get("errors") or {}).get("data", [])]
