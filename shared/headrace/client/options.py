"""The options that the client's calls take."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from headrace.media import SpeechFormat

Message = Mapping[str, Any]  # as in OpenAI's chat format: {"role": "user", "content": "..."}
Prompt = str | Sequence[str] | Sequence[Message]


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


class Options(Routing, total=False):
    """The request's fields, under their HTTP names. Those left out take the gateway's defaults."""

    task: str
    max_tokens: int
    n: int
    seed: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    stop: str | Sequence[str]
    ignore_eos: bool
    response_format: Mapping[str, Any]
    method: Literal["vote", "score"]
    samples: int
    refine: bool
    modalities: Sequence[Literal["text", "audio"]]
    audio: Mapping[str, str]  # voice and format
    extra: Mapping[str, Any]  # any other fields, sent as they are
