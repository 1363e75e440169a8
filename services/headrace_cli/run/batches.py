"""A client for a gateway's file and batch routes, which retries through an outage."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from headrace import ApiError, HeadraceError
from headrace.client.calls import Call
from headrace.client.gateways import TIMEOUT, Attempts, Gateways
from headrace.tables.errors import InputError

Json = dict[str, Any]

_OUTAGE_SECONDS = 600.0  # long, because a run is often unattended


@dataclass(frozen=True)
class Batches:
    gateways: Gateways
    http: httpx.Client
    server: str  # the gateways' URLs without their logins, or "" for the run's own stack
    check_alive: Callable[[], None] = lambda: None  # called before each try, and raises to end the retries
    part_rows: int = 250_000  # the most lines in one batch

    def model(self, name: str | None, kind: str | None = None) -> str | None:
        """Resolve a model's name on the server, unless it is still loading. Tries once, so a wrong URL fails fast."""
        try:
            call = Call("GET", f"/v1/models/{quote(name or 'auto')}", query={"kind": kind} if kind else {})
            return str(self._send(call, once=True)["id"])
        except ApiError as error:
            if error.code != "model_loading":
                raise
        return name

    def upload(self, path: Path) -> str:
        return str(self._send(Call("POST", "/v1/files"), upload=path)["id"])

    def create(self, file: str) -> Json:
        """Start a batch, keyed by the file's id so that a retry gets the same one. Each line names its own endpoint."""
        body = {"input_file_id": file, "endpoint": "/v1/chat/completions", "completion_window": "30d"}
        return self._send(Call("POST", "/v1/batches", body=body), headers={"Idempotency-Key": file})

    def get(self, batch: str) -> Json:
        return self._send(Call("GET", f"/v1/batches/{batch}"))

    def download(self, file: str, path: Path) -> None:
        self._send(Call("GET", f"/v1/files/{file}/content"), download=path)

    def cancel(self, batch: str) -> None:
        with suppress(HeadraceError):  # it has already ended, or will by itself
            self._send(Call("POST", f"/v1/batches/{batch}/cancel"), once=True)

    def delete(self, file: str) -> None:
        with suppress(HeadraceError):  # it is already gone, or will expire
            self._send(Call("DELETE", f"/v1/files/{file}"), once=True)

    def _send(
        self,
        call: Call,
        *,
        once: bool = False,
        headers: dict[str, str] | None = None,
        upload: Path | None = None,
        download: Path | None = None,
    ) -> Json:
        attempts = Attempts(self.gateways, 0 if once else float("inf"))
        while True:
            self.check_alive()
            try:
                with ExitStack() as resources:
                    request = attempts.request(call, headers)
                    if upload:
                        content = ("headrace-run.jsonl", resources.enter_context(upload.open("rb")))
                        request |= {"data": {"purpose": "batch"}, "files": {"file": content}}
                    response = resources.enter_context(self.http.stream(**request))
                    if response.is_success and download:
                        resources.enter_context(download.open("wb")).writelines(response.iter_bytes())
                        return {}
                    response.read()
                    if response.is_success:
                        return dict(attempts.read(response))
                    pause = attempts.refused(response)
            except httpx.TransportError as error:
                pause = attempts.broke(error)
            time.sleep(pause)


@contextmanager
def connected(url: str, api_key: str | None, use_proxy: bool = True) -> Iterator[Batches]:
    try:
        gateways = Gateways(url, api_key, _OUTAGE_SECONDS)
    except ValueError as error:
        raise InputError(str(error)) from error
    urls = (httpx.URL(each.strip()).copy_with(username=None, password=None) for each in url.split(","))
    with httpx.Client(timeout=TIMEOUT, trust_env=use_proxy) as http:
        yield Batches(gateways, http, ",".join(map(str, urls)))
