"""The calls of the file and batch routes, and the files that they send and fetch."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryFile
from typing import IO, Any, TypedDict
from urllib.parse import quote

from headrace.client.calls import Call
from headrace.client.replies import HeadraceError, StillRunning
from headrace.tables.cells import builtin

Json = dict[str, Any]
Rows = Iterable[Mapping[str, Any]] | str | os.PathLike[str]  # lines or bare bodies, or the path of a JSONL file

ENDED = ("completed", "failed", "expired", "cancelled")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


class BatchOptions(TypedDict, total=False):
    endpoint: str
    completion_window: str
    metadata: Mapping[str, str]
    seed: int
    output_expires_after: Mapping[str, Any]
    webhook_url: str
    webhook_secret: str


def upload(name: str, content: IO[bytes]) -> Call:
    return Call("POST", "/v1/files", body={"purpose": "batch"}, upload=(name, content))


def download(file: str, path: Path) -> Call:
    return Call("GET", f"/v1/files/{file}/content", download=path)


def delete(file: str) -> Call:
    return Call("DELETE", f"/v1/files/{file}")


def create(file: str, options: BatchOptions) -> Call:
    """Start a batch, keyed by the file's id so that a retry gets the same one."""
    body = {"endpoint": "/v1/chat/completions", "completion_window": "30d", **options, "input_file_id": file}
    return Call("POST", "/v1/batches", body=body, headers={"Idempotency-Key": file})


def get(batch: str) -> Call:
    return Call("GET", _path(batch))


def cancel(batch: str) -> Call:
    return Call("POST", f"{_path(batch)}/cancel")


def _path(batch: str) -> str:
    if not batch.strip("."):  # a URL's path would swallow it, and name another route
        raise ValueError(f"{batch!r} is not a batch's id")
    return f"/v1/batches/{quote(batch, safe='')}"


@contextmanager
def uploading(rows: Rows) -> Iterator[Call]:
    """Give the call that uploads these rows. A row with no `custom_id` gets its position."""
    if isinstance(rows, str | os.PathLike):
        with (path := Path(rows).expanduser()).open("rb") as given:
            yield upload(path.name, given)
        return
    with TemporaryFile() as file:
        for position, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise TypeError(f"row {position} is a {type(row).__name__}, but must be a dict: a line, or its body")
            line = {"custom_id": str(position), **(row if "body" in row else {"body": row})}
            file.write(json.dumps(builtin(line)).encode() + b"\n")
        file.flush()
        yield upload("rows.jsonl", file)


def errors(batch: Json) -> list[str]:
    return [each["message"] for each in batch["errors"]["data"]] if batch["errors"] else []


def unless_failed(batch: Json) -> Json:
    if batch["status"] == "failed":
        raise HeadraceError(f"the server failed the batch {batch['id']}: {'; '.join(errors(batch))}")
    return batch


def result_files(batch: Json) -> list[str]:
    return [file for name in ("output_file_id", "error_file_id") if (file := batch.get(name))]


@contextmanager
def downloading(file: str) -> Iterator[tuple[Call, Iterator[Json]]]:
    """Give the call that fetches a file, and its lines, which can be read once that call has been made."""
    with NamedTemporaryFile() as copy:
        yield download(file, Path(copy.name)), map(json.loads, copy)


def pauses() -> Iterator[float]:
    """Yield the seconds between two looks at a batch: short at first, since many batches are small."""
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(pause * 1.2, _LONGEST_PAUSE)


class Wait:
    """A wait for a batch to end."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout, self._pauses = timeout, pauses()
        self.deadline = time.monotonic() + (float("inf") if timeout is None else timeout)

    def pause(self, batch: Json) -> float:
        """Return how long to wait before the next look at this unfinished batch, or raise StillRunning."""
        if (left := self.deadline - time.monotonic()) <= 0:
            raise StillRunning(f"{batch['id']} is still {batch['status']} after {self._timeout:g} s")
        return min(next(self._pauses), left)
