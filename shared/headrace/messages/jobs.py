"""The records of a request on its way: its jobs, the entries of their journals, and their results."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct, field

from headrace.call_record import CallRecord
from headrace.messages.codec import FORMAT

Priority = Literal["high", "normal", "low"]
Status = Literal["queued", "running", "completed", "failed", "aborted", "expired"]
Finish = Literal["stop", "length", "abort", "error"]
MediaKind = Literal["image", "audio"]  # a video is its frames
Aside = Literal["draft", "progress"]  # what a stream shows that is no part of the answer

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
    keep_special: bool = False  # markers of reasoning and calls stay in the text, for the gateway to parse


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
    """The texts that a job embeds, or the pairs that it scores. The module `passages` packs and unpacks them."""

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
    """The next step of a job that needs several models: the job that follows it, and that job's lane."""

    lane: str
    job: Job


class Outline(Struct, frozen=True, array_like=True):
    """What is needed to answer for a job that never finished."""

    task: str
    first_choice: int
    choices: int
    prompt_tokens: int


class Work(Struct, frozen=True, array_like=True):
    """What a request asks for, as lists and timelines say it."""

    kind: str  # "chat", "response", "message", "completion", "task", or the kind of a model that does not generate
    inputs: int  # its prompts, the texts to embed, or the documents to rank
    task: str = ""  # the name of a custom task


class Request(Struct, frozen=True, kw_only=True):
    """What is stored of an accepted request, apart from its jobs."""

    uid: str  # fresh for each use of a name
    id: str  # the name that clients know it by
    tenant: str
    created: float
    outlines: list[Outline]
    edge: dict[str, Any] = {}  # its Shape: what any gateway needs to put the answer in the client's format
    trace: Trace | None = None
    work: Work | None = None  # None from an earlier release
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
    """One finished answer to one prompt."""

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
    """Return the fingerprint that all the parts of a text share: empty if they differ, and None if none has one."""
    known = {it for it in fingerprints if it is not None}
    return "" if len(known) > 1 else next(iter(known), None)
