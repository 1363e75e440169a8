"""A gateway's file and batch routes. Each call outlasts an outage."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from headrace import ApiError, HeadraceError
from headrace.client.calls import Call
from headrace.client.gateways import TIMEOUT, Attempts, Gateways
from headrace.tables.errors import InputError

Json = dict[str, Any]

_OUTAGE_SECONDS = 600.0  # nobody is there at night to start the command again


class Batches:
    """`check` is called before each try, and may raise to end the waiting."""

    def __init__(self, gateways: Gateways, http: httpx.Client, check: Callable[[], None]) -> None:
        self._gateways, self._http, self._check = gateways, http, check

    def model(self, name: str | None) -> str | None:
        """The model that answers under this name, if the server can tell yet. Someone is waiting, so it tries once."""
        try:
            return str(self._send(Call("GET", f"/v1/models/{quote(name or 'auto')}"), once=True)["id"])
        except ApiError as error:
            if error.code != "model_loading":
                raise
        return name

    def upload(self, path: Path) -> str:
        return str(self._send(Call("POST", "/v1/files"), upload=path)["id"])

    def create(self, file: str) -> Json:
        """Named after its file, so that a repeat attaches to the first. Each line's own url overrides the endpoint."""
        body = {"input_file_id": file, "endpoint": "/v1/chat/completions", "completion_window": "30d"}
        return self._send(Call("POST", "/v1/batches", body=body), headers={"Idempotency-Key": file})

    def get(self, batch: str) -> Json:
        return self._send(Call("GET", f"/v1/batches/{batch}"))

    def download(self, file: str, path: Path) -> None:
        self._send(Call("GET", f"/v1/files/{file}/content"), download=path)

    def cancel(self, batch: str) -> None:
        with suppress(HeadraceError):  # it has ended, or ends by itself
            self._send(Call("POST", f"/v1/batches/{batch}/cancel"), once=True)

    def delete(self, file: str) -> None:
        with suppress(HeadraceError):  # it is gone, or expires by itself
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
        attempts = Attempts(self._gateways, 0 if once else float("inf"))
        while True:
            self._check()
            try:
                with ExitStack() as resources:
                    request = attempts.request(call, headers)
                    if upload:
                        content = ("headrace-run.jsonl", resources.enter_context(upload.open("rb")))
                        request |= {"data": {"purpose": "batch"}, "files": {"file": content}}
                    response = resources.enter_context(self._http.stream(**request))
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
def connected(url: str, api_key: str | None, own_stack: Callable[[], None] | None = None) -> Iterator[Batches]:
    """`own_stack` raises once the run's own stack has died. No proxy is used for that one."""
    try:
        gateways = Gateways(url, api_key, _OUTAGE_SECONDS)
    except ValueError as error:
        raise InputError(str(error)) from error
    with httpx.Client(timeout=TIMEOUT, trust_env=own_stack is None) as http:
        yield Batches(gateways, http, own_stack or (lambda: None))
