"""Sends rows' requests as batches, follows those, and stores what comes back."""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from headrace.client import batching
from headrace.client.batching import Json
from headrace.client.bulk.batches import Batches
from headrace.client.bulk.embedding import Line, grouped, vectors_in
from headrace.client.bulk.ordering import by_prefix
from headrace.client.bulk.progress import Progress
from headrace.client.replies import ApiError, HeadraceError
from headrace.tables.cells import as_json, as_text
from headrace.tables.errors import InputError
from headrace.tables.forms import Probabilities, Vectors
from headrace.tables.state import Part, State
from headrace.tables.table import Form, Outcome

_PART_BYTES = 100 << 20
_PART_VECTORS = 16_384  # since they take far more room than their texts
_PARTS_AT_ONCE = 4
_NEVER_RAN = ("batch_expired", "batch_cancelled")
_POSITION = re.compile(r"^prompt 0(?: failed)?: |(?<=^prompt) 0")  # "prompt 0" would be mistaken for a row number


class Cancelled(Exception):
    """Someone cancelled a batch on the server. The rows that it had finished are stored."""


class Runner:
    def __init__(self, batches: Batches, state: State, progress: Progress, form: Form) -> None:
        self._batches, self._state, self._progress, self._form = batches, state, progress, form
        self._groups = isinstance(form, Vectors)  # whether one request embeds many rows
        self._copies = 0  # the rows that will share another's answer, which count as done
        # The rows of a group that failed are sent again one by one, so that only those at fault fail.
        self._apart: set[int] = set()
        self._rows_in: dict[str, int] = {}  # by a part's file
        self._cancelled = False
        self._reported: set[str] = set()

    def answer(self, unanswered: Callable[[], Iterator[Line]]) -> None:
        """Get an outcome for every row. The rows of a batch that expires or is lost are sent again."""
        total = self._progress.total
        while True:
            inherited, before = self._state.parts(), self._state.count(total)[0]
            if before == total and not inherited:
                return
            apart, self._copies = len(self._apart), self._state.count_copies(total)
            lines = (it for it in unanswered() if not any(part.first <= it[0].start <= part.last for part in inherited))
            self._send(grouped(lines, self._apart.__contains__) if self._groups else by_prefix(lines))
            self.follow()
            self._state.share()
            if not inherited and self._state.count(total)[0] == before and len(self._apart) == apart:
                raise HeadraceError("the server ended its batches without answering a row; see whether it has a worker")

    def withdraw(self) -> None:
        """Cancel the open batches, and store the rows that they had finished."""
        self._cancelled = True
        with suppress(Cancelled):
            self.follow()
        self._state.share()

    def follow(self, until: int = 0) -> None:
        """Poll until at most `until` parts are open. After a cancellation, wait for all and raise Cancelled."""
        stored = self._state.count(self._progress.total)
        for pause in batching.pauses():
            parts = self._state.parts()
            running = [self._counts(part, batch) for part in parts if (batch := self._poll(part))]
            if len(running) < len(parts):
                stored = self._state.count(self._progress.total)
            completed, failed = (sum(it[name] for it in running) for name in ("completed", "failed"))
            self._progress.update(stored[0] + self._copies + completed + failed, stored[1] + failed)
            if self._cancelled and not running:
                self._cancelled = False
                raise Cancelled
            if len(running) <= until and not self._cancelled:
                return
            time.sleep(pause)

    def _counts(self, part: Part, batch: Json) -> dict[str, int]:
        """A running batch's completed and failed rows. Where it counts groups, they are estimated."""
        counts = batch["request_counts"]
        if not (self._groups and counts["total"]):
            return dict(counts)
        if part.file not in self._rows_in:
            self._rows_in[part.file] = part.last + 1 - part.first - self._state.count(part.last + 1, part.first)[0]
        return {"completed": counts["completed"] * self._rows_in[part.file] // counts["total"], "failed": 0}

    def _poll(self, part: Part) -> Json | None:
        """Start, check or collect a part's batch. Return the batch if it is still running."""
        try:
            batch = self._batches.get(part.batch) if part.batch else self._batches.create(part.file)
            if not part.batch:
                part.batch = batch["id"]
                self._state.save_part(part)
            if batch["status"] in batching.ENDED:
                self._collect(part, batch)
                return None
        except ApiError as error:
            if error.status != 404:
                raise
            self._forget_lost(part)
            return None
        for cause in set(filter(None, [*batching.errors(batch), batch.get("warning")])) - self._reported:
            self._reported.add(cause)
            self._progress.say(f"The server is waiting: {cause}")
        if self._cancelled and batch["status"] != "cancelling":
            self._batches.cancel(batch["id"])
        return batch

    def _collect(self, part: Part, batch: Json) -> None:
        files = batching.result_files(batch)
        for file in files:
            self._batches.download(file, path := self._state.scratch / "replies.jsonl")
            self._state.store(self._outcomes_in(path))
        self._state.delete_part(part)
        for file in (part.file, *files):
            self._batches.delete(file)
        self._cancelled |= batch["status"] == "cancelled"
        batching.unless_failed(batch)

    def _forget_lost(self, part: Part) -> None:
        if part.server != self._batches.server:
            remedy = f"give --url {part.server}" if part.server else "leave out --url"
            raise InputError(f"--url has changed, and this server lacks the run's unfinished rows; {remedy} to finish")
        self._progress.say(f"The server no longer has the batch {part.batch or part.file}. Its rows are sent again.")
        self._state.delete_part(part)

    def _send(self, lines: Iterator[Line]) -> None:
        path = self._state.scratch / "part.jsonl"
        for line in lines:
            first = last = line[0].start
            with path.open("wb") as file:
                for rows, endpoint, body in chain([line], islice(lines, self._batches.part_rows - 1)):
                    name = f"{rows[0]}-{rows[-1]}" if len(rows) > 1 else str(rows[0])
                    fields = {"custom_id": name, "method": "POST", "url": endpoint, "body": body}
                    file.write(json.dumps(fields).encode() + b"\n")
                    first, last = min(first, rows[0]), max(last, rows[-1])
                    if file.tell() >= _PART_BYTES or (self._groups and last - first >= _PART_VECTORS):
                        break
            self.follow(until=_PARTS_AT_ONCE - 1)
            self._state.save_part(Part(self._batches.upload(path), self._batches.server, first, last))
            self.follow(until=_PARTS_AT_ONCE)  # one poll, which starts the new part's batch

    def _outcomes_in(self, path: Path) -> Iterator[tuple[int, Outcome]]:
        with path.open("rb") as file:
            for line in map(json.loads, file):
                body = (line.get("response") or {}).get("body") or {}
                error = body.get("error") or line.get("error")
                if line.get("custom_id") is None or (error and error.get("code") in _NEVER_RAN):
                    continue
                first, _, last = line["custom_id"].partition("-")
                rows = range(int(first), int(last or first) + 1)
                if not error:
                    yield from zip(rows, self._read(body), strict=True)
                elif len(rows) > 1 and (error.get("param") or "input").startswith("input"):
                    self._apart.update(rows)
                else:
                    cause = _POSITION.sub("", error["message"]).replace("input[0]", "the text")
                    yield from zip(rows, repeat(Outcome.failure(cause)))

    def _read(self, reply: Json) -> list[Outcome]:
        if self._groups:
            return vectors_in(reply)
        outcome = self._form.checked(_outcome(reply))
        if isinstance(self._form, Probabilities) and outcome.error is None:
            if not (probabilities := (choice := reply["choices"][0]).get("probabilities")):
                return [outcome._replace(error="the server gave no probabilities; it may be of an earlier release")]
            outcome = outcome._replace(answer=as_json([_answer(choice), probabilities]))
        return [outcome]


def _outcome(body: dict[str, Any]) -> Outcome:
    choices = body["choices"]
    answers = [_answer(choice) for choice in choices]
    worst = next((choice for choice in choices if choice.get("error")), choices[0])
    error = worst.get("error") or ("it was aborted" if worst["finish_reason"] == "abort" else None)
    return Outcome(answers[0] if len(answers) == 1 else as_json(answers), worst["task"], worst["finish_reason"], error)


def _answer(choice: dict[str, Any]) -> str:
    if "output" in choice:
        return as_text(choice["output"])
    if (message := choice.get("message")) is None:
        return as_text(choice["text"])
    return as_text(message.get("tool_calls") or message["content"])
