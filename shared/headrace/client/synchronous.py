"""The blocking client."""

import time
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import Any, Self, Unpack

import httpx

from headrace.client import batching, calls, replies
from headrace.client.batching import BatchOptions, Rows
from headrace.client.calls import (
    EmbeddingOptions,
    Frame,
    Input,
    MapOptions,
    Options,
    Prompt,
    RerankOptions,
    SpeechOptions,
    TranscriptionOptions,
)
from headrace.client.gateways import LIMITS, TIMEOUT, Attempts, Gateways, Warnings
from headrace.client.parts import Source
from headrace.client.replies import Answer, ApiError, Chunk, Event, Events, Listed, Ranked, Status, Transcript
from headrace.client.sound import Sound
from headrace.client.transport import send


class Client:
    """Talks to one deployment, through its gateway's URL or several. Threads can share it.

    `url` and `api_key` default to HEADRACE_URL and HEADRACE_API_KEY. A call that meets an outage or a full queue
    keeps trying for `retry_seconds`. Give `http` for certificates or timeouts of your own; you then close it.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        api_key: str | None = None,
        retry_seconds: float = 120,
        http: httpx.Client | None = None,
    ) -> None:
        self._gateways = Gateways(url, api_key, retry_seconds)
        self._http = http or httpx.Client(timeout=TIMEOUT, limits=LIMITS)
        self._owns_http = http is None
        self._warnings = Warnings()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._owns_http:
            self._http.close()

    def submit(self, prompt: Prompt | Input, **options: Unpack[Options]) -> str:
        """Queue a prompt, a list of them, a chat's messages or a task's input. Returns its id once it is stored."""
        return str(self._send(calls.submit(prompt, options))["id"])

    def ask(self, prompt: Prompt | Input, **options: Unpack[Options]) -> Answer:
        """Submit and wait."""
        return self.wait(self.submit(prompt, **options))

    def transcribe(self, source: Source | Sound, **options: Unpack[TranscriptionOptions]) -> Transcript:
        """Transcribe a recording. Raises HeadraceError unless its request completes."""
        receipt = self._send(calls.transcribe(source, options))
        return replies.read_transcript(self.wait(receipt["id"]))

    def speak(self, text: str, **options: Unpack[SpeechOptions]) -> Sound:
        """Speak a text, as WAV by default. Raises HeadraceError unless its request completes."""
        receipt = self._send(calls.speak(text, options))
        return replies.read_speech(self.wait(receipt["id"]))

    def embed(self, texts: Sequence[str], **options: Unpack[EmbeddingOptions]) -> list[list[float]]:
        """Make a vector of each text. Raises HeadraceError unless its request completes."""
        receipt = self._send(calls.embed(texts, options))
        return replies.read_vectors(self.wait(receipt["id"]))

    def rerank(self, query: str, documents: Sequence[str], **options: Unpack[RerankOptions]) -> list[Ranked]:
        """Order documents for a query, the best first. Raises HeadraceError unless its request completes."""
        receipt = self._send(calls.rerank(query, documents, options))
        return replies.read_ranking(self.wait(receipt["id"]))

    def map(self, frame: Frame, template: str | None = None, **options: Unpack[MapOptions]) -> Frame:
        """Answer each row of a pandas, Polars or Arrow table or a list of dicts, and return it with the new columns.

        A row that fails has its cause in `error`. After an interruption, the same call carries on.
        """
        from headrace.client.bulk import mapping  # here, so that other calls do not wait for its imports

        return mapping.answer(partial(send, self._gateways, self._http), frame, template, options)

    def get(self, request_id: str) -> Answer:
        """Return the request as it is now, without waiting."""
        return replies.read_answer(self._send(calls.get(request_id)))

    def wait(self, request_id: str, timeout: float | None = None) -> Answer:
        """Wait until the request has ended, however it did: see its `status`. Raises StillRunning at the timeout."""
        wait = calls.Wait(request_id, timeout)
        while True:
            answer = replies.read_answer(self._send(wait.call(), wait.deadline))
            if wait.is_over(answer):
                return answer

    def stream(self, request_id: str) -> Generator[Chunk, None, None]:
        """Yield the request's text from its start, each piece once. Leaving the loop does not abort it."""
        events, attempts = Events(request_id, self._warnings.warn), Attempts(self._gateways)
        while True:
            try:
                with self._http.stream(**attempts.request(calls.events(request_id), events.connect())) as response:
                    if response.is_success:
                        attempts.expect_events(response)
                        for data in response.iter_bytes():
                            attempts.progressed()
                            yield from events.feed(data)
                            if events.done:
                                return
                        pause = attempts.broke(None)
                    else:
                        response.read()
                        pause = attempts.refused(response)
            except httpx.TransportError as error:
                pause = attempts.broke(error)
            time.sleep(pause)

    def timeline(self, request_id: str, *, tenant: str | None = None) -> list[Event]:
        """What has happened to the request, oldest first. An operator may name another `tenant`, as in `abort`."""
        return replies.read_timeline(self._send(calls.timeline(request_id, tenant)))

    def abort(self, request_id: str, *, tenant: str | None = None) -> Status:
        """Stop what is left of the request. The status is `aborted` unless it was too late; `wait` has the text."""
        return replies.read_answer(self._send(calls.abort(request_id, tenant))).status

    def delete(self, request_id: str) -> bool:
        """Delete a finished request and its answer. False if there was none, which a retried call may also find."""
        try:
            self._send(calls.delete(request_id))
        except ApiError as error:
            if error.code != "request_not_found":
                raise
            return False
        return True

    def requests(self, status: Status | None = None) -> Iterator[Listed]:
        """The tenant's requests, newest first."""
        after = None
        while True:
            rows, after = replies.read_page(self._send(calls.page(status, after)))
            yield from rows
            if after is None:
                return

    def batches(self, limit: int = 20, *, tenant: str | None = None) -> list[dict[str, Any]]:
        """The newest batches, as /v1/batches has them. An operator may name another `tenant`, or "*" for all."""
        return list(self._send(calls.batches(limit, tenant))["data"])

    def create_batch(self, rows: Rows, **options: Unpack[BatchOptions]) -> str:
        """Upload a batch's lines, their bare bodies or a JSONL file, and start the batch. Returns its id."""
        with batching.uploading(rows) as upload:
            file = self._send(upload)
        batch = self._send(batching.create(file["id"], options))
        return str(batch["id"])

    def get_batch(self, batch_id: str) -> dict[str, Any]:
        """Return the batch as it is now, with its `status` and `request_counts`."""
        return dict(self._send(batching.get(batch_id)))

    def wait_batch(self, batch_id: str, timeout: float | None = None) -> dict[str, Any]:
        """Wait until the batch has ended, however it did: see its `status`. Raises StillRunning at the timeout."""
        wait = batching.Wait(timeout)
        while (batch := self._send(batching.get(batch_id), wait.deadline))["status"] not in batching.ENDED:
            time.sleep(wait.pause(batch))
        return dict(batch)

    def cancel_batch(self, batch_id: str) -> dict[str, Any]:
        """Stop a batch and keep what is done. One that has ended is returned as it is."""
        try:
            return dict(self._send(batching.cancel(batch_id)))
        except ApiError as error:
            if error.code != "batch_not_cancellable":
                raise
        return self.get_batch(batch_id)

    def batch_results(self, batch_id: str) -> Iterator[dict[str, Any]]:
        """Wait for the batch to end, and yield its output lines, then its error lines. Raises if it failed whole."""
        for file in batching.result_files(batching.unless_failed(self.wait_batch(batch_id))):
            with batching.downloading(file) as (download, lines):
                self._send(download)
                yield from lines

    def tasks(self) -> list[dict[str, Any]]:
        """The custom tasks, each with its `name`, `version`, `input_schema` and `output_schema`."""
        return list((self._send(calls.tasks()))["data"])

    def status(self) -> dict[str, Any]:
        """Queues, workers and dead letters, as /v1/status has them. Where there are keys, it needs an operator's."""
        return dict(self._send(calls.status()))

    def drain(self, worker: str, on: bool | None = True) -> dict[str, Any]:
        """Start a worker's drain, undo it with False, or only look with None. Gives its `jobs` and `drained`."""
        return dict(self._send(calls.drain(worker, on)))

    def _send(self, call: calls.Call, deadline: float = float("inf")) -> Any:
        return self._warnings.read(send(self._gateways, self._http, call, deadline))
