"""The replies, as /openapi.json describes them."""

from typing import Any, Literal, NotRequired, TypedDict

from headrace.messages import Status
from headrace.observability.metrics.counts import Distribution

Json = dict[str, Any]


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


class Receipt(TypedDict):
    id: str
    status: Status
    warning: NotRequired[str]  # where no worker would take it


class Outcome(Receipt):
    result: Completion | None


class Summary(Receipt):
    created: float
    prompts: int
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


class Overview(TypedDict):
    workers: list[Json]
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
