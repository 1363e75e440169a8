"""The HTTP calls that the client makes, and their options. Every one is safe to repeat."""

import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import IO, Any, Literal, Protocol, TypedDict, TypeVar, runtime_checkable
from urllib.parse import quote

from headrace.client.parts import Source, url_or_bytes
from headrace.client.replies import Answer, Status, StillRunning
from headrace.client.sound import Sound
from headrace.media import SpeechFormat

_LONGEST_WAIT = 20.0  # seconds for one call: well inside our read timeout, and that of most proxies
_PAGE = 100

Message = Mapping[str, Any]  # as in OpenAI's chat format: {"role": "user", "content": "..."}
Prompt = str | Sequence[str] | Sequence[Message]


@runtime_checkable
class _Model(Protocol):
    """A pydantic model."""

    def model_dump(self, *, mode: Any, by_alias: bool) -> dict[str, Any]: ...


Input = Mapping[str, Any] | _Model | None  # of a custom task, or of `graph`
Frame = TypeVar("Frame")  # a pandas, Polars or Arrow table, or a list of dicts


class Routing(TypedDict, total=False):
    request_id: str
    model: str
    priority: Literal["high", "normal", "low"]
    deadline_seconds: float


class TranscriptionOptions(Routing, total=False):
    language: str
    prompt: str
    temperature: float


class SpeechOptions(Routing, total=False):
    voice: str
    response_format: SpeechFormat
    speed: float


class PoolingOptions(Routing, total=False):
    prompt_name: str
    truncate: bool


class EmbeddingOptions(PoolingOptions, total=False):
    dimensions: int


class RerankOptions(PoolingOptions, total=False):
    top_n: int


class Sampling(TypedDict, total=False):
    max_tokens: int
    seed: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    stop: str | Sequence[str]


class Options(Routing, Sampling, total=False):
    """The request's fields, under their HTTP names. Those left out take the gateway's defaults."""

    task: str
    input: Any  # of a task, as any JSON; the prompt is then None
    n: int
    ignore_eos: bool
    response_format: Mapping[str, Any]
    method: Literal["vote", "score"]
    samples: int
    refine: bool
    stream_draft: bool
    modalities: Sequence[Literal["text", "audio"]]
    audio: Mapping[str, str]  # voice and format
    metadata: Mapping[str, Any]  # any JSON object, which the answer and the callback give back
    webhook_url: str
    webhook_secret: str
    extra: Mapping[str, Any]  # any other fields, sent as they are


class MapOptions(Sampling, total=False):
    """What `map` asks of every row, and how it runs."""

    system: str
    choices: Iterable[str]
    confidence: bool
    schema: Mapping[str, Any] | type  # a JSON Schema, or a Pydantic model
    model: str
    task: str
    reasoning_effort: Literal["none", "low", "medium", "high"]
    checkpoint: str | PathLike[str]
    progress: bool


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    request_id: str | None = None
    query: Mapping[str, str | float] = field(default_factory=dict)
    body: Mapping[str, Any] | None = None
    upload: bytes | tuple[str, IO[bytes]] | None = None  # with it, the body goes as a form
    download: Path | None = None  # where the reply goes, if it is a file
    headers: Mapping[str, str] = field(default_factory=dict)


def submit(prompt: Prompt | Input, options: Options) -> Call:
    """Build a submission. It always has a request id, so that a retry finds the first attempt's request."""
    body: dict[str, Any] = {**options.get("extra", {}), **options}
    body.pop("extra", None)
    body["request_id"] = body.get("request_id") or uuid.uuid4().hex
    if isinstance(prompt, str):
        body["prompt"] = prompt
    elif isinstance(prompt, Mapping):
        body["input"] = dict(prompt)
    elif isinstance(prompt, _Model):
        body["input"] = prompt.model_dump(mode="json", by_alias=True)
    elif prompt is not None:
        items = list(prompt)
        body["messages" if items and isinstance(items[0], Mapping) else "prompt"] = items
    return Call("POST", "/v1/requests", body["request_id"], body=body)


def transcribe(source: Source | Sound, options: TranscriptionOptions) -> Call:
    file, name = url_or_bytes(source), options.get("request_id") or uuid.uuid4().hex
    body = {**options, "request_id": name}
    if isinstance(file, str):
        return Call("POST", "/v1/requests", name, body=body | {"file": file})
    return Call("POST", "/v1/requests", name, body=body, upload=file)


def speak(text: str, options: SpeechOptions) -> Call:
    name = options.get("request_id") or uuid.uuid4().hex
    body = {"response_format": "wav", **options, "input": text, "request_id": name}
    return Call("POST", "/v1/requests", name, body=body)


def embed(texts: Sequence[str], options: EmbeddingOptions) -> Call:
    name = options.get("request_id") or uuid.uuid4().hex
    body = {**options, "input": _texts(texts), "encoding_format": "base64", "request_id": name}
    return Call("POST", "/v1/requests", name, body=body)


def rerank(query: str, documents: Sequence[str], options: RerankOptions) -> Call:
    name = options.get("request_id") or uuid.uuid4().hex
    body = {**options, "query": query, "documents": _texts(documents), "request_id": name}
    return Call("POST", "/v1/requests", name, body=body)


def _texts(texts: Sequence[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def get(request_id: str) -> Call:
    return Call("GET", _path(request_id), request_id)


def events(request_id: str) -> Call:
    return Call("GET", f"{_path(request_id)}/events", request_id)


def timeline(request_id: str, tenant: str | None) -> Call:
    return Call("GET", f"{_path(request_id)}/timeline", request_id, _given(tenant=tenant))


def abort(request_id: str, tenant: str | None = None) -> Call:
    return Call("POST", f"{_path(request_id)}/abort", request_id, _given(tenant=tenant))


def delete(request_id: str) -> Call:
    return Call("DELETE", _path(request_id), request_id)


def page(status: Status | None, after: str | None) -> Call:
    return Call("GET", "/v1/requests", query=_given(status=status, after=after, limit=_PAGE))


def batches(limit: int, tenant: str | None) -> Call:
    return Call("GET", "/v1/batches", query=_given(limit=limit, tenant=tenant))


def tasks() -> Call:
    return Call("GET", "/v1/tasks")


def status() -> Call:
    return Call("GET", "/v1/status")


def drain(worker: str, on: bool | None) -> Call:
    return Call({True: "POST", False: "DELETE", None: "GET"}[on], f"/v1/workers/{quote(worker, safe='')}/drain")


class Wait:
    """A wait for one request, as a series of calls that the gateway holds open."""

    def __init__(self, request_id: str, timeout: float | None) -> None:
        self._request_id = request_id
        self._timeout = timeout
        self.deadline = time.monotonic() + (float("inf") if timeout is None else timeout)

    def call(self) -> Call:
        seconds = min(_LONGEST_WAIT, max(0.0, self.deadline - time.monotonic()))
        return Call("GET", _path(self._request_id), self._request_id, {"wait": round(seconds, 3)})

    def is_over(self, answer: Answer) -> bool:
        if not answer.finished and time.monotonic() >= self.deadline:
            raise StillRunning(f"request {answer.id} is still {answer.status} after {self._timeout:g} s", answer.id)
        return answer.finished


def _given(**query: str | float | None) -> dict[str, str | float]:
    return {name: value for name, value in query.items() if value is not None}


def _path(request_id: str) -> str:
    if not request_id.strip("."):  # a URL's path would swallow it, and name another route
        raise ValueError(f"{request_id!r} is not a request id")
    return f"/v1/requests/{quote(request_id, safe='')}"
