"""The records that services exchange through Redis. They are stored as JSON, so their fields are a format."""

from collections.abc import Callable, Iterable, Sized
from functools import cache
from typing import Any, Literal, Protocol, TypeVar

import msgspec
from msgspec import Struct, field

from headrace.call_record import CallRecord

FORMAT = 1

Priority = Literal["high", "normal", "low"]
Status = Literal["queued", "running", "completed", "failed", "aborted", "expired"]
Finish = Literal["stop", "length", "abort", "error"]
MediaKind = Literal["image", "audio"]  # a video is its frames
ModelKind = Literal["text", "transcription", "speech", "embedding", "rerank"]
Aside = Literal["draft", "progress"]  # what a stream shows that is no part of the answer
Role = Literal["prefill", "decode", "mixed"]
Move = Literal["handover", "migration"]  # of a job that has its first token, or of any other

PRIORITIES: tuple[Priority, ...] = ("high", "normal", "low")
CONSTRAINT_FAILED = "the constraint cannot be met"  # begins the error of a job whose own grammar is at fault
DELEGATED = "%delegated"  # the grammar of a job that uses `Card.takes` or has labels, so that an older worker fails it
INPUT_REFUSED = "the text was refused"  # begins the error of a job with a passage that a remote server will not take
SCHEMA_MISSED = "the reply does not fit its schema"  # begins the error of a choice that its worker checked
_CHOICES_A_PLACE = 8
_PASSAGE_TOKENS_A_PLACE = 512


class Sampling(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """How to choose tokens and when to stop. With the prompt and the model it determines the output."""

    max_tokens: int
    seed: int = 0
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0: no limit
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    min_tokens: int = 0  # before these, nothing ends a choice but its length
    stop_token_ids: tuple[int, ...] = ()
    include_stop_str_in_output: bool = False
    logprobs: int | None = None  # how many alternatives to report beside each token's own
    prompt_logprobs: bool = False
    grammar: str | None = None  # in llguidance's format
    json_schema: dict[str, Any] | None = None  # in place of a grammar, where the card says `takes_schemas`
    # For a remote engine's server, where the card `takes` them. The first three are in place of a grammar.
    regex: str | None = None
    choices: tuple[str, ...] | None = None
    gbnf: str | None = None
    conversation: dict[str, Any] | None = None  # fields of OpenAI's chat request; the job's tokens only gauge its size
    allowed: tuple[int, ...] = ()  # choose among these tokens alone; logprobs are then shares among them
    forced: tuple[tuple[int, ...], ...] = ()  # each choice's tokens, where they are given and only logprobs are wanted
    keep_special: bool = False  # markers of reasoning and calls stay in the text, for the edge to parse


class Logprob(Struct, frozen=True, array_like=True):
    token: int
    logprob: float
    top: list[tuple[int, float]]


class Media(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A file that a job refers to."""

    kind: MediaKind
    digest: str  # SHA-256 of its bytes
    file: str = ""  # its name in the file store
    spans: list[tuple[int, int]] = []  # start and length of each run of prompt tokens that its embeddings replace
    options: dict[str, Any] = {}  # with the bytes and the model, they determine those embeddings


class Trace(Struct, frozen=True, omit_defaults=True):
    """A span that work elsewhere continues, as W3C's traceparent and tracestate headers have it."""

    parent: str
    state: str = ""

    @property
    def id(self) -> str:
        return self.parent[3:35]


class Passages(Struct, frozen=True, omit_defaults=True):
    """The texts that a job embeds, or the pairs that it scores. `headrace.passages` packs and unpacks them."""

    tokens: bytes  # of them all, end to end: little-endian, in 16 bits each if all fit, and else in 32
    lengths: list[int]
    seconds: list[int] = []  # how many of each one's last tokens have the token type 1


class Check(Struct, frozen=True):
    """The JSON Schemas that a job's finished choices must fit, as the client wrote them."""

    schema: dict[str, Any] | None  # of a reply's text
    tools: dict[str, dict[str, Any]]  # of a call's arguments, by the tool's name
    reader: dict[str, Any]  # how to find those in a reply: the `thinking`, `calls` and `forms` of its request's shape


class Job(Struct, frozen=True, kw_only=True):
    """One prompt, with all that decides its answer frozen at acceptance. Its lane holds the versions."""

    first_choice: int  # the index of its first choice within the request
    text: str = ""  # the prompt as written, for tasks that read it
    tokens: list[int] = []  # the prompt as the model takes it, chat template included
    tokenizer: str = ""  # the digest of the tokenizer that made `tokens`
    sampling: Sampling = Sampling(max_tokens=0)
    options: dict[str, Any] = {}  # the task's own settings; see `registry`
    speculate: bool = False
    media: list[Media] = []
    passages: Passages | None = None
    check: Check | None = None
    then: list["Stage"] = []  # what becomes of it once it has a result
    given: "Result | None" = None  # by the stage before
    journalled: int = 0  # the entries at the start of its journal that are earlier stages'
    request_id: str = ""  # the name that clients know its request by, for logs
    trace: Trace | None = None
    format: int = FORMAT

    @property
    def size(self) -> int:
        """The tokens that it holds."""
        return sum(self.passages.lengths) if self.passages else len(self.tokens)

    @property
    def places(self) -> int:
        """How many of a worker's places it takes."""
        if self.passages:
            return -(-self.size // _PASSAGE_TOKENS_A_PLACE)
        return -(-max(self.sampling.n, len(self.sampling.forced)) // _CHOICES_A_PLACE)


class Stage(Struct, frozen=True):
    """A job that takes another's place in its request."""

    lane: str
    job: Job


class Outline(Struct, frozen=True, array_like=True):
    """What is needed to answer for a job that never finished."""

    task: str
    first_choice: int
    choices: int
    prompt_tokens: int


class Request(Struct, frozen=True, kw_only=True):
    uid: str  # fresh for each use of a name
    id: str  # the name that clients know it by
    tenant: str
    created: float
    outlines: list[Outline]
    edge: dict[str, Any] = {}  # what any gateway needs to put the answer in the client's format
    trace: Trace | None = None
    format: int = FORMAT


class Chunk(Struct, omit_defaults=True, kw_only=True):
    """Consecutive tokens of one choice, as an engine gives them."""

    choice: int = 0  # within the call
    tokens: list[int] = []
    texts: list[str] = []  # the text that each token released, and one more for a finish that no token brought
    logprobs: list[Logprob] = []
    prompt_logprobs: list[Logprob] = []  # from the second prompt token on; with choice 0's first chunk
    cached_tokens: int = 0  # with each choice's first chunk
    finish: Finish | None = None
    stop_string: str | None = None  # with the finish, if one brought it
    usage: "Usage | None" = None  # with the finish, from an engine whose tokens do not tell it

    @property
    def text(self) -> str:
        return "".join(self.texts)

    def extend(self, later: "Chunk") -> None:
        if not self.texts:
            self.prompt_logprobs, self.cached_tokens = later.prompt_logprobs, later.cached_tokens
        self.tokens += later.tokens
        self.texts += later.texts
        self.logprobs += later.logprobs
        self.finish, self.stop_string, self.usage = later.finish, later.stop_string, later.usage


class Entry(Chunk, kw_only=True):
    """A line of a job's journal: a chunk, and where it belongs."""

    format: int
    writer: str = ""  # on the first entry: the task version and model revision that the journal is good for
    fingerprint: str | None = None  # as a Result's, so far; on a lease's first entry, and on its first visible one
    call: int = 0
    position: int = 0  # tokens of this choice before these
    offset: int = 0  # characters of this choice before these
    visible: bool = False  # whether the text belongs to the job's answer
    interval: int = 1  # tokens in each event of a stream
    aside: Aside | None = None
    line: int = 0  # of an aside: its place in the journal, from 1, by which a stream resumes
    digest: str = ""  # on a call's first entry: of its prompt and sampling, which a replay must repeat
    record: CallRecord | None = None  # on each entry of a custom task, which has these in place of tokens


class Usage(Struct, frozen=True):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            self.cached_tokens + other.cached_tokens,
        )


class Choice(Struct, frozen=True, omit_defaults=True, kw_only=True):
    index: int  # within the request
    task: str
    text: str
    finish: Finish
    stop_string: str | None = None  # the one that ended it
    logprobs: list[Logprob] = []
    prompt_logprobs: list[Logprob] = []  # on the job's first choice
    error: str | None = None
    details: dict[str, Any] = {}  # what the task adds for the client, such as votes


class Result(Struct, frozen=True):
    """The answer to a job or, once reassembled, to a whole request."""

    choices: list[Choice]
    usage: Usage = field(default_factory=Usage)
    format: int = FORMAT
    # Of the workers that generated it. Empty if they had none or differed, and None where nothing was recorded.
    fingerprint: str | None = None


def common_fingerprint(fingerprints: Iterable[str | None]) -> str | None:
    """The fingerprint of a text whose parts have these."""
    known = {it for it in fingerprints if it is not None}
    return "" if len(known) > 1 else next(iter(known), None)


class Vocabulary(Struct, frozen=True, kw_only=True):
    """All that is needed to render and tokenize a prompt as the model's own tokenizer does."""

    tokenizer_json: str
    chat_template: str | None = None
    special_tokens: dict[str, str] = {}  # bos_token, eos_token and the like, as templates name them
    format: int = FORMAT


class Tiling(Struct, frozen=True, kw_only=True):
    """How a model of the Idefics3 family cuts a picture into tiles."""

    longest: int  # pixels that the longer side is scaled to
    splits: bool
    resample: int  # Pillow's number for the filter
    tile: str  # the prompt's text for one tile, with {row} and {column}


class VisionConfig(Struct, frozen=True, kw_only=True):
    """How a model takes pictures, as far as is needed to count their tokens."""

    placeholder: str  # what the chat template writes for a picture
    whole: str  # the prompt's text for a picture that is not cut up
    token: int  # stands for one embedding
    tokens: int  # embeddings for that, or for one tile
    side: int  # of the square that the model is shown; 0 where any size makes the same tokens
    tiling: Tiling | None = None


class AudioConfig(Struct, frozen=True, kw_only=True):
    """How a model takes sound, as far as is needed to count its tokens."""

    placeholder: str  # what the chat template writes for a recording
    opening: str  # in its place come this, a mark for each embedding, and the closing
    mark: str
    closing: str
    token: int  # the mark's
    tokens: tuple[int, ...]  # embeddings for one second, for two, and so on up to the longest stretch


class PoolingConfig(Struct, frozen=True, kw_only=True):
    """How a model makes one vector of a text, as far as is needed to prepare the text and to shorten the vector."""

    dimensions: int  # 1 for a reranker
    normalized: bool = False  # its vectors have a length of one
    prompts: dict[str, str] = {}  # by name, such as "query": what to put before a text
    default_prompt: str | None = None  # one of those names


class Card(Struct, frozen=True, kw_only=True):
    """What a gateway knows of a model. A worker publishes it, and it outlives that worker."""

    model: str
    revision: str  # names the weights
    context: int  # the longest sequence that a worker can hold
    vocab_size: int
    eos_tokens: tuple[int, ...]
    tokenizer: str  # the digest of its Vocabulary
    engine: str
    fingerprint: str = ""  # equal among workers that give identical bytes; empty where that is not promised
    unsupported: tuple[str, ...] = ()  # fields of Sampling that the engine cannot honour
    vision: VisionConfig | None = field(default=None, name="sight")
    audio: AudioConfig | None = field(default=None, name="hearing")
    takes_schemas: bool = False  # it enforces a JSON Schema, though no grammar
    takes: tuple[str, ...] = ()  # fields of Sampling for a remote server, and "tools" and "template_variables"
    stand_in: bool = False  # the Vocabulary is not the model's: its tokens are the prompt's bytes
    kind: ModelKind = "text"
    languages: dict[str, str] = {}  # that it transcribes: code and name
    voices: tuple[str, ...] = ()
    sampling_defaults: dict[str, int | float] = {}  # fields of Sampling, as the checkpoint's authors set them
    pooling: PoolingConfig | None = None
    format: int = FORMAT

    def count(self, prompt: Sized) -> int:
        """The model's tokens in a prompt. With a stand-in vocabulary it is an estimate."""
        return -(-len(prompt) // 4) if self.stand_in else len(prompt)

    def lacks(self, sampling: Sampling) -> str | None:
        """A field that `sampling` uses and the engine cannot honour."""
        plain = Sampling(max_tokens=sampling.max_tokens, grammar=DELEGATED if sampling.grammar == DELEGATED else None)
        return next((it for it in self.unsupported if getattr(sampling, it, None) != getattr(plain, it, None)), None)


class TaskCard(Struct, frozen=True, kw_only=True):
    """What a gateway knows of a custom task. A worker publishes it, and it outlives that worker."""

    name: str
    version: int
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any]
    format: int = FORMAT


class Load(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """What decides a worker's role, and where jobs move."""

    role: Role = "mixed"
    started_as: Role = "mixed"
    draining: bool = False
    # Equal among workers that can reach one another and use one another's pages. Empty where jobs cannot move.
    compatibility: str = field(default="", name="kin")
    places: int = 1  # for jobs
    jobs: int = 0
    high_jobs: int = 0  # of high priority
    sequences: int = 0
    step_tokens: int = 1
    prompt_tokens: int = 0  # that it has yet to compute
    pages: int = 0
    pages_used: int = 0
    pages_awaited: int = 0  # by the first sequence that has no room


class Endpoint(Struct, frozen=True):
    """Where a worker takes pages in."""

    host: str
    port: int
    key: bytes  # drawn at each start; whoever may read Redis may send


class Member(Struct, frozen=True, kw_only=True):
    """A running service, as it describes itself with each heartbeat."""

    id: str  # fresh for each start
    service: Literal["gateway", "worker", "aggregator", "controller"]
    name: str
    ready: bool = True  # false while a worker loads its model
    model: str = ""
    revision: str = ""
    fingerprint: str = ""
    tasks: dict[str, int] = {}  # name and version
    figures: dict[str, Any] = {}  # running jobs, pages and the like
    load: Load | None = None  # of a worker that is ready
    endpoint: Endpoint | None = None
    store: str = ""  # of a gateway that reads moved requests: the id that it finds in its file store
    lease_seconds: float = 0  # for which each heartbeat renews its lease; 0 from an earlier release
    format: int = FORMAT


class Order(Struct, frozen=True, kw_only=True):
    """The controller's instruction to one worker. It stands until the next, or until no controller is left."""

    role: Role
    migration: str = ""  # fresh for each one, so that the worker begins it once
    target: str = ""  # the id of the worker to move jobs to
    jobs: int = 0  # how many to move
    format: int = FORMAT


class Wanted(Struct, frozen=True, kw_only=True):
    """How many workers the load calls for. Whatever starts them applies its own minimum and maximum."""

    model: str
    role: Role
    workers: int
    format: int = FORMAT


class UnknownFormat(Exception):
    """A record that another release wrote. It is left as it is."""


class Damaged(UnknownFormat):
    """A record of this format that cannot be read. It must not stop a service, which would only meet it again."""


class _Versioned(Struct):
    format: int


class _Stored(Protocol):
    @property
    def format(self) -> int: ...


Record = TypeVar("Record", bound=_Stored)

encode = msgspec.json.Encoder().encode
_decoder_of: Callable[[type], msgspec.json.Decoder[Any]] = cache(msgspec.json.Decoder)


def decode(data: bytes, kind: type[Record]) -> Record:
    try:
        record: Record = _decoder_of(kind).decode(data)
        found: int | None = record.format
    except msgspec.DecodeError as error:
        found = _format_of(data)
        if found in (FORMAT, None):  # every release writes its format, so a record with none is broken
            raise Damaged(f"a stored {kind.__name__} record cannot be read: {error}") from error
    if found != FORMAT:
        raise UnknownFormat(f"a {kind.__name__} record has format {found}, and this release reads format {FORMAT}")
    return record


def _format_of(data: bytes) -> int | None:
    try:
        return msgspec.json.decode(data, type=_Versioned).format
    except msgspec.DecodeError:
        return None
