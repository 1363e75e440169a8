"""What a run asks of a gateway."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path
from urllib.parse import quote

from headrace.client import batching, calls
from headrace.client.batching import Json
from headrace.client.calls import Call
from headrace.client.replies import ApiError, HeadraceError

Send = Callable[[Call, float], Json]  # makes a call, and retries it until a deadline

_ONCE = 0.0


@dataclass(frozen=True)
class Batches:
    send: Send
    server: str = ""  # the gateways' URLs without their logins, where a run is tied to them
    part_rows: int = 250_000  # the most lines in one batch

    def model(self, name: str | None, kind: str | None = None, deadline: float = _ONCE) -> str | None:
        """Resolve a model's name on the server, unless it is still loading. By default a wrong URL fails fast."""
        try:
            call = Call("GET", f"/v1/models/{quote(name or 'auto')}", query={"kind": kind} if kind else {})
            return str(self.send(call, deadline)["id"])
        except ApiError as error:
            if error.code != "model_loading":
                raise
        return name

    def tasks(self, deadline: float = _ONCE) -> list[Json]:
        return list(self.send(calls.tasks(), deadline)["data"])

    def upload(self, path: Path) -> str:
        with path.open("rb") as content:
            return str(self.send(batching.upload("headrace-run.jsonl", content), inf)["id"])

    def create(self, file: str) -> Json:
        return self.send(batching.create(file, {}), inf)

    def get(self, batch: str) -> Json:
        return self.send(batching.get(batch), inf)

    def download(self, file: str, path: Path) -> None:
        self.send(batching.download(file, path), inf)

    def cancel(self, batch: str) -> None:
        with suppress(HeadraceError):  # it has already ended, or will by itself
            self.send(batching.cancel(batch), _ONCE)

    def delete(self, file: str) -> None:
        with suppress(HeadraceError):  # it is already gone, or will expire
            self.send(batching.delete(file), _ONCE)
