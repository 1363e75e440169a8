"""Describes routes and their replies for /openapi.json. FastAPI cannot infer bodies, because msgspec reads them."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec
from fastapi import FastAPI, Response
from fastapi.openapi.utils import get_openapi

from headrace.messages import ModelKind, Status
from headrace.messages.webhooks import WebhookState
from headrace.observability.metrics.counts import Distribution
from headrace.registry import text_tasks

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_components: dict[str, Json] = {}

_OTHER_TASKS = ({"type": "string", "description": "A custom task; see /v1/tasks."}, {"type": "null"})


def described(
    reply: Any = None, *bodies: Any, status: int = 200, streams: bool = False, public: bool = False
) -> dict[str, Any]:
    """The arguments for a route's decorator that describe its reply, its possible bodies and its need of a key."""
    content: Json = {"application/json": {"schema": _schema(reply)}} if reply else {}
    if streams:
        content["text/event-stream"] = {}
    error = {"description": "An error", "content": {"application/json": {"schema": _schema(Error)}}}
    extra: Json = {"security": [] if public else [{"key": []}, {}]}
    if bodies:
        schema = _schema(bodies[0]) if len(bodies) == 1 else {"anyOf": [_schema(body) for body in bodies]}
        extra["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
    return {
        "status_code": status,
        "response_class": Response,
        "response_model": None,
        "responses": {status: {"description": "Success", "content": content}, "4XX": error, "5XX": error},
        "openapi_extra": extra,
    }


def document(app: FastAPI) -> Json:
    found = get_openapi(title=app.title, version=app.version, routes=app.routes)
    components = found.setdefault("components", {})
    components.setdefault("schemas", {}).update(_components)
    for body in ("CompletionBody", "ChatBody"):  # only the registry knows the built-in tasks' names
        _components[body]["properties"]["task"]["anyOf"] = [{"enum": sorted(text_tasks())}, *_OTHER_TASKS]
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return found


def _schema(kind: Any) -> Json:
    (schema,), components = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
    _components.update(components)
    return schema


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(TypedDict):
    error: ErrorDetail


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]


class Choice(TypedDict):
    """It has `text` in a completion and `message` in a chat. A task may add fields, such as `votes` and `pass`."""

    index: int
    text: NotRequired[str]
    message: NotRequired[Json]
    logprobs: Json | None
    finish_reason: Literal["stop", "length", "tool_calls", "abort", "error"]
    task: str
    confidence: NotRequired[float]
    probabilities: NotRequired[dict[str, float]]
    output: NotRequired[Any]  # a custom task's
    error: NotRequired[str]


class Completion(TypedDict):
    id: str
    object: Literal["text_completion", "chat.completion"]
    created: int
    model: str
    system_fingerprint: NotRequired[str]
    choices: list[Choice]
    usage: Usage


class Transcript(TypedDict):
    """A transcription's reply. The fields that are not required come with verbose_json."""

    text: str
    usage: Json
    language: NotRequired[str]
    duration: NotRequired[float]
    segments: NotRequired[list[Json]]


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str  # in base64, it is little-endian float32


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, str]]


class _Pooled(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    system_fingerprint: NotRequired[str]
    usage: dict[str, int]
    error: NotRequired[str]  # in the result of a request that failed


class Embeddings(_Pooled):
    data: list[Embedding]


class Ranking(_Pooled):
    results: list[Ranked]


class Receipt(TypedDict):
    id: str
    status: Status
    warning: NotRequired[str]  # where no worker would take it


# msgspec describes no union of several objects.
_RESULTS = {"anyOf": [*(_schema(it) for it in (Completion, Embeddings, Ranking)), {"type": "null"}]}


class Accepted(Receipt):
    metadata: NotRequired[Json]


class Outcome(Accepted):
    webhook: NotRequired[WebhookState]
    result: Annotated[Completion | None, msgspec.Meta(extra_json_schema=_RESULTS)]


class WorkFields(TypedDict):
    """What a request asks for. All are null for one that an earlier release accepted."""

    kind: str | None  # chat, response, message, completion, task, embedding, rerank, transcription or speech
    inputs: int | None  # its prompts, the texts to embed, or the documents to rank
    task: str | None  # the name of a custom task


class Summary(Receipt, WorkFields):
    created: float
    prompts: int  # its jobs
    tenant: NotRequired[str]  # in a list that was asked for by tenant


class Page(TypedDict):
    object: Literal["list"]
    data: list[Summary]
    has_more: bool
    next: str | None


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    kind: ModelKind
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]


class Tokens(TypedDict):
    tokens: list[int]
    count: int
    max_model_len: int


class Text(TypedDict):
    prompt: str


class Totals(TypedDict):
    """All that the deployment has counted up to `time`."""

    time: float
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    jobs: int
    takeovers: int
    first_token_seconds: Distribution
    interactive_first_token_seconds: Distribution  # without low priority, which waits on purpose
    token_gap_seconds: Distribution
    queue_wait_seconds: Distribution


class Percentiles(TypedDict):
    p50: float | None  # null where nothing was timed
    p95: float | None


class Recent(TypedDict):
    """How the totals have grown lately, up to `time`."""

    time: float
    seconds: float  # that the rates cover
    per_second: dict[str, float]  # by the name of a counter among the totals
    percentiles: dict[str, Percentiles]  # by the name of a histogram among the totals


class Overview(TypedDict):
    workers: list[Json]
    deaths: list[Json]
    aggregators: list[Json]
    gateways: list[Json]
    controllers: list[Json]
    wanted: list[Json]
    handovers: int
    migrations: int
    queues: list[Json]
    load: dict[str, int]
    dead_letters: list[Json]
    dead_letter_count: int
    models: list[Json]
    totals: Totals
    recent: Recent | None  # null until this gateway has two readings of the totals
