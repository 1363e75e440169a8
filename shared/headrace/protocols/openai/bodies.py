"""OpenAI's request bodies, with vLLM's extensions. A null field counts as absent, and an unknown one is ignored.

/openapi.json is made from these classes, so their names and docstrings are public.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from headrace.media import SpeechFormat
from headrace.messages import Priority
from headrace.protocols.parsing import REQUEST_ID
from headrace.requests.request import Json

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256
MAX_LOGPROBS = 20
MAX_TOOLS = 128

Count = Annotated[int, Meta(ge=1, le=128)]
Length = Annotated[int, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
Choices = Annotated[list[str], Meta(min_length=1, max_length=4096)]
RequestId = Annotated[str, Meta(extra_json_schema={"pattern": f"^{REQUEST_ID}$"})]
WebhookUrl = Annotated[str, Meta(max_length=2048)]
WebhookSecret = Annotated[str, Meta(extra_json_schema={"writeOnly": True})]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Prompts = Annotated[list[str | int | list[int]], Meta(min_length=1)]


class StreamOptions(Struct):
    include_usage: bool | None = None


class NamedSchema(Struct):
    schema: Json | None = None
    strict: bool | None = None


class ResponseFormat(NamedSchema, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: Json | None = None
    regex: str | None = None
    choice: Choices | None = None


class BaseBody(Struct, kw_only=True):
    """What every request takes."""

    model: str | None = None
    request_id: RequestId | None = None
    priority: Priority | None = None
    deadline_seconds: Annotated[float, Meta(gt=0, le=30 * 86_400)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    metadata: Json | None = None
    webhook_url: WebhookUrl | None = None
    webhook_secret: WebhookSecret | None = None


class Body(BaseBody, kw_only=True):
    """What both kinds of completion take."""

    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    n: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=10)] | None = None
    logit_bias: Annotated[dict[str, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=4096)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    ignore_eos: bool | None = None
    min_tokens: Annotated[int, Meta(ge=0, le=2**31 - 1)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    include_stop_str_in_output: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    json_schema: Json | None = None  # as llama.cpp and SGLang name these two
    regex: str | None = None

    task: str | None = None  # checked against the registry when the jobs are made
    speculate: bool | None = None


class CompletionBody(Body, kw_only=True):
    prompt: str | Prompts | None = None
    input: Any = None  # in place of the prompt: any JSON, for a task that takes it
    echo: bool | None = None
    logprobs: Alternatives | None = None
    best_of: int | None = None
    add_special_tokens: bool | None = None

    samples: Count | None = None
    method: Literal["vote", "score"] | None = None
    refine: bool | None = None
    stream_draft: bool | None = None


class Link(Struct):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


class Recording(Struct):
    data: str  # OpenAI's `format` beside it is ignored, since the decoder detects it


class VoiceId(Struct):
    id: str


class Spoken(Struct):
    voice: str | VoiceId | None = None
    format: Literal[SpeechFormat, "pcm16"] | None = None


class EarlierSpeech(Struct):
    transcript: str | None = None


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Link | str | None = None
    video_url: Link | str | None = None
    input_audio: Recording | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | Json = "{}"


class ToolCall(Struct):
    function: CalledFunction
    id: str = ""


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    audio: EarlierSpeech | None = None


class Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function
    strict: bool | None = None  # where some clients put the function's


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class ToolChoice(Struct):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


Messages = Annotated[list[Message], Meta(min_length=1)]
Tools = Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]


class ChatBody(Body, kw_only=True):
    messages: Messages
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    modalities: list[Literal["text", "audio"]] | None = None
    audio: Spoken | None = None
    confidence: bool | None = None


class TranscriptionBody(BaseBody, kw_only=True):
    file: str  # base64 or a URL, where the body is JSON
    language: str | None = None
    prompt: Annotated[str, Meta(max_length=16_384)] | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] | None = None
    temperature: Share | None = None
    timestamp_granularities: list[Literal["word", "segment"]] | None = None


class SpeechBody(BaseBody, kw_only=True):
    input: Annotated[str, Meta(max_length=4096)]
    voice: str | VoiceId | None = None
    response_format: SpeechFormat | None = None
    speed: Annotated[float, Meta(ge=0.25, le=4)] | None = None


class PoolingBody(BaseBody, kw_only=True):
    """What embedding and reranking both take."""

    prompt_name: str | None = None
    truncate: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None


class EmbeddingBody(PoolingBody, kw_only=True):
    input: str | Prompts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    add_special_tokens: bool | None = None


class Document(Struct):
    text: str


class RerankBody(PoolingBody, kw_only=True):
    query: str
    documents: Annotated[list[str | Document], Meta(min_length=1)]
    top_n: Length | None = None  # to vLLM, 0 means all
    return_documents: bool | None = None
    max_tokens_per_doc: Annotated[int, Meta(ge=1)] | None = None


AnyBody = CompletionBody | ChatBody | TranscriptionBody | SpeechBody | EmbeddingBody | RerankBody


class TokenizeBody(Struct):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    tools: Tools | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Struct):
    tokens: list[int]
    model: str | None = None


class AbortBody(Struct):
    request_id: str


# Fields of OpenAI's and vLLM's that would change the answer, each with the value at which it changes nothing.
NOT_OFFERED: Json = {
    "suffix": "",
    "web_search_options": None,
    "moderation": None,
    "verbosity": "medium",
    "functions": [],
    "function_call": "none",
    "use_beam_search": False,
    "skip_special_tokens": True,
    "truncate_prompt_tokens": None,
    "prompt_logprobs": None,
    "allowed_token_ids": None,
    "bad_words": [],
    "guided_grammar": None,
    "guided_whitespace_pattern": None,
    "structural_tag": None,
    "grammar": "",
    "ebnf": "",
    "chat_template": None,
}
_FOR_AUDIO: Json = {
    "stream": False,
    "stream_format": "audio",
    "instructions": "",
    "include": [],
    "keywords": [],
    "languages": [],
    "known_speaker_names": [],
    "known_speaker_references": [],
}
_FOR_POOLING: Json = {
    "stream": False,
    "truncation_side": "right",
    "truncation_direction": "right",
    "use_activation": True,
    "activation": True,
    "instruction": None,
}
# What each kind of body refuses unless it has that value. This includes the fields that only the other route takes.
REFUSED: dict[type[AnyBody], Json] = {
    ChatBody: NOT_OFFERED | {"prompt": None, "echo": False, "best_of": 1},
    CompletionBody: NOT_OFFERED
    | {"messages": None, "tools": [], "top_logprobs": 0, "audio": None, "modalities": ["text"], "confidence": False}
    | {"continue_final_message": False, "add_generation_prompt": True},
    TranscriptionBody: _FOR_AUDIO,
    SpeechBody: _FOR_AUDIO,
    EmbeddingBody: _FOR_POOLING
    | {"embed_dtype": "float32", "normalize": True, "late_chunking": False, "input_type": None, "task": None}
    | {"output_dimension": None, "output_dtype": "float", "embedding_type": "float", "normalized": True},
    RerankBody: _FOR_POOLING | {"rank_fields": ["text"], "max_chunks_per_doc": 1, "raw_scores": False},
}
