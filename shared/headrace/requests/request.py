"""What a client asks for, in no protocol's terms. An adapter makes one of these, and `jobs.prepare` makes its jobs."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct, field

from headrace.families import DEFAULT_CALL, DEFAULT_THOUGHT
from headrace.media import SpeechFormat
from headrace.messages import ModelKind, Priority, Request, Sampling, Work
from headrace.registry import TASKS

Json = dict[str, Any]

Thinking = Literal["never", "possible", "begun"]  # begun: the prompt itself ends inside the thinking
Calls = Literal["never", "anywhere", "instead"]  # instead: the reply is either calls or formatted text


class Echo(Struct, array_like=True):
    text: str
    first_token: int  # the prompt's logprobs name all the others


class Forms(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """How a reply's reasoning and tool calls are written. The names are those of rows in `families`."""

    thought: str = DEFAULT_THOUGHT
    call: str = DEFAULT_CALL
    hidden: tuple[str, ...] = ()  # special tokens, which are dropped where they begin and end nothing
    texts: dict[str, dict[str, bool]] = {}  # by tool, XML's parameters that are bare text, and whether they may be null


class Shape(Struct, omit_defaults=True, kw_only=True):
    """What a request's record keeps so that any gateway can put its answer in the client's format."""

    chat: bool
    model: str
    fingerprint: str = ""
    usage: bool = False  # whether a stream ends with it
    tokenizer: str = ""  # its digest, where there are logprobs to spell
    echoes: list[Echo] = []  # one a job
    thinking: Thinking = "never"
    calls: Calls = "never"
    forms: Forms = Forms()
    staged: bool = False  # a choice has more to tell after its text has ended
    checked: bool = False  # a choice has not ended well until its worker has checked it against the schemas
    # Where the reply is no completion: "speech", a transcript's format, "rerank", or "float" or "base64" for vectors.
    reply: str = ""
    dimensions: int = 0  # of each vector
    top_n: int | None = None
    documents: list[str] = []  # to return with a ranking
    skipped_tools: list[str] = []  # the names of those that only a hosted service has
    response: Json = {}  # where the reply is one of the Responses API: the settings that it repeats
    reasoning_tokenizer: str = ""  # its digest, where the usage counts the tokens of reasoning
    metadata: Json | None = None  # the client's own, to be given back
    webhook_url: str | None = None

    @property
    def is_pooled(self) -> bool:
        return self.reply in ("float", "base64", "rerank")


def shape_of(request: Request) -> Shape:
    return msgspec.convert({"chat": False, "model": "auto"} | request.edge, Shape)


class MediaPart(Struct):
    kind: Literal["image", "video", "audio"]
    source: str  # a URL; a recording may also be base64
    param: str  # where the part is in the client's body, such as "messages[0].content[1]"
    label: str  # the client's name for this type of part, such as "image_url"
    detail: str | None = None  # "low" or "high"; by default pictures are high, and a video's frames low


class ToolCall(Struct):
    id: str
    name: str
    arguments: Json | str  # text only where they are no JSON object, as when the call was cut short


class Message(Struct):
    role: Literal["system", "user", "assistant", "tool"]
    parts: list[str | MediaPart]
    name: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None  # the call whose result this message is


class Tool(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None  # a JSON Schema
    strict: bool | None = None  # True refuses a keyword that can only be checked afterwards

    @property
    def schema(self) -> Json:
        """The schema of its arguments, which are an object whatever other types `parameters` allows."""
        return (self.parameters or {}) | {"type": "object"}

    name_param: str = "tools"  # where its name is in the client's body


class ToolChoice(Struct, frozen=True):
    names: list[str] | None = None  # the tools that the reply may call; None for all
    required: bool = False
    parallel: bool | None = None  # whether it may make several calls; None leaves that to what suits the model


class OutputFormat(Struct):
    """A constraint on the reply's text. Exactly one of the three kinds is set."""

    param: str
    schema: Json | None = None
    regex: str | None = None
    choices: list[str] | None = None
    strict: bool | None = None  # of a schema, as a tool's


class Speech(Struct):
    format: SpeechFormat
    voice: str | None = None
    aliases: tuple[str, ...] = ()  # the protocol's own voice names, which are mapped to the loaded voices in turn
    speed: float | None = None


class BaseRequest(Struct, kw_only=True):
    model: str | None = None
    model_is_alias: bool = False  # if no model has that name, the default one of its kind answers
    seed: int | None = None
    priority: Priority = "normal"
    deadline_seconds: float | None = None
    webhook_secret: str | None = None  # apart from the URL in `shape`, because no record may hold it
    stream: bool = False
    name: str | None = None  # the id that the client chose
    digest: str = ""  # of a named request's body
    id_prefix: str = ""  # of the id that an unnamed request is given
    size: int = 0  # of the body, in bytes
    stored_input: bytes = b""  # in the protocol's own form, to be kept for as long as the answer
    shape: Shape = field(default_factory=lambda: Shape(chat=False, model="auto"))  # `prepare` fills in the rest
    params: Mapping[str, str] = {}  # the client's names for fields of this request or of its `sampling`

    def param(self, field: str) -> str:
        """The client's name for a field, which is the one that an error must use."""
        return self.params.get(field, field)


class TextRequest(BaseRequest, kw_only=True):
    task: str | None = None
    sampling: Sampling = Sampling(max_tokens=0)
    given: frozenset[str] = (
        frozenset()
    )  # the fields of `sampling` that the client set, which no model's default replaces
    # These are apart from `sampling` because their defaults and checks depend on the task and the model.
    max_tokens: int | None = None
    cap_max_tokens: bool = False  # lower a `max_tokens` that does not fit, which is otherwise refused
    temperature: float | None = None
    logit_bias: dict[str, float] = {}  # by token id, as JSON's keys spell it
    format: OutputFormat | None = None
    speculate: bool | None = None
    task_options: Json = {}  # for the tasks' `prepare` functions, each of which reads those that it knows


class CompletionRequest(TextRequest, kw_only=True):
    kind: ClassVar[str] = "completion"
    prompts: list[str | list[int]]  # all texts, or all lists of token ids
    is_input: bool = False  # the one prompt is a task's input, as JSON
    echo: bool = False
    add_special_tokens: bool = True


class ChatRequest(TextRequest, kw_only=True):
    kind: Literal["chat", "response", "message"] = "chat"  # what its client calls it
    messages: list[Message]
    continues: bool = False  # the reply goes on from the last message's text, and is no turn of its own
    tools: list[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    reasoning_effort: str | None = None  # "none" switches reasoning off
    template_variables: Json = {}
    speech: Speech | None = None  # to have the answer spoken as well
    confidence: bool = False  # answer with the most probable of the format's choices, and with each one's probability

    def media_parts(self) -> list[MediaPart]:
        return [part for message in self.messages for part in message.parts if isinstance(part, MediaPart)]


class TranscriptionRequest(BaseRequest, kw_only=True):
    kind: ClassVar[ModelKind] = "transcription"  # of the model, and the name of the task
    recording: str | bytes  # a URL, base64, or the file itself
    language: str | None = None
    prompt: str = ""
    temperature: float = 0.0


class SpeechRequest(BaseRequest, kw_only=True):
    kind: ClassVar[ModelKind] = "speech"
    text: str
    speech: Speech


class PoolingRequest(BaseRequest, kw_only=True):
    kind: ClassVar[ModelKind]
    texts: list[str]  # to embed, or the documents to rank
    prompt_name: str | None = None
    truncate: bool = False
    max_length: int | None = None  # in tokens, to cut at in place of the model's limit


class EmbeddingRequest(PoolingRequest, kw_only=True):
    kind: ClassVar[ModelKind] = "embedding"
    tokens: list[list[int]] = []  # in place of the texts
    add_special_tokens: bool | None = None  # None: token ids must have them already
    dimensions: int | None = None


class RerankRequest(PoolingRequest, kw_only=True):
    kind: ClassVar[ModelKind] = "rerank"
    query: str
    document_tokens: int | None = None  # each document is cut to so many first


AnyRequest = CompletionRequest | ChatRequest | TranscriptionRequest | SpeechRequest | EmbeddingRequest | RerankRequest


def work_of(request: AnyRequest, task: str) -> Work:
    """Describe a request, given the task of its first job."""
    if isinstance(request, CompletionRequest):
        return Work(request.kind, len(request.prompts)) if task in TASKS else Work("task", len(request.prompts), task)
    if isinstance(request, EmbeddingRequest):
        return Work(request.kind, len(request.tokens or request.texts))
    return Work(request.kind, len(request.texts) if isinstance(request, RerankRequest) else 1)
