"""What every engine offers, and the errors that it raises."""

import asyncio
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, Self

from headrace.messages import Card, Chunk, Media, Sampling
from headrace.registry import Capability

if TYPE_CHECKING:  # a graph worker is installed without a tokenizer
    from headrace.tokenizer import Tokenizer
    from headrace_worker.engine.paged.connector import KVConnector

UNNAMED = -1  # the token of a piece of text whose id a remote server did not give
BATCH_SIZE, CUDA_BATCH_SIZE = 32, 256  # the jobs that run together, unless --batch-max-size is given
QUANTIZED = {"8bit": 8, "4bit": 4}  # the values of --weights that only the CPU kernels run, with their bits


class EngineError(Exception):
    """A generation failed by itself. The message is for the client."""


class PassageRefused(EngineError):
    """A remote server will not take the passage of this index."""

    def __init__(self, message: str, index: int) -> None:
        super().__init__(message)
        self.index = index


class LoadError(Exception):
    """The model or the engine cannot run as configured. The message says what to change."""


class Hung(Exception):
    """The engine has stopped working. The worker ends its lease as if it had died, which counts against its jobs."""


class Dead(Hung):
    """The engine's thread has ended, as after a fault on a GPU."""


class MoveError(Exception):
    """A job's pages did not reach another worker, which costs no more than a cache miss."""


class Label(NamedTuple):
    """Names a page among workers. It has fewer tokens where the page is not full."""

    parent: bytes  # the hash of all that precedes it
    tokens: tuple[int, ...]


_OF_MODEL = (
    *("model", "revision", "draft_model", "engine", "weights", "max_model_len"),
    *("upstream_model", "upstream_tokenizer", "upstream_context"),
)


@dataclass(frozen=True)
class EngineConfig:
    model: str
    revision: str | None = None
    draft_model: str | None = None
    served_model_name: str | None = None
    chat_template: Path | None = None
    engine: str = "auto"  # one of `registry.ENGINES`
    device: str = "auto"
    weights: Literal["auto", "16bit", "8bit", "4bit"] = "auto"
    threads: int | None = None
    max_model_len: int | None = None
    kv_cache_mb: int | None = None
    memory_share: float | None = None
    step_tokens: int | None = None
    stream_hold_ms: float = 0
    batch_allow_vision: bool = False
    trust_remote_code: bool = False
    cache_dir: Path | None = None
    upstream_url: str | None = None
    upstream_key: str | None = field(default=None, repr=False)
    upstream_model: str | None = None
    upstream_kind: str = "auto"
    upstream_tokenizer: str = "auto"
    upstream_context: int | None = None
    upstream_concurrency: int = 32
    upstream_timeout_seconds: float = 300

    @classmethod
    def of(cls, settings: object, **changes: Any) -> Self:
        """Make one from a worker's settings, which have the same names."""
        return cls(**{it.name: getattr(settings, it.name) for it in fields(cls)} | changes)

    def beside(self, model: str) -> Self:
        """Derive the config of an --embedding-model or a --rerank-model, without the settings that describe --model."""
        plain = EngineConfig(model, engine="remote" if self.engine == "remote" else "auto")
        return replace(self, **{name: getattr(plain, name) for name in _OF_MODEL})


@dataclass(frozen=True)
class Attachment:
    media: Media
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class Generation:
    """One call to an engine. To resume is the same call, with each unfinished choice's tokens in `so_far`."""

    prompt: Sequence[int]
    sampling: Sampling
    call: int = 0  # with the seed, the choice and the position, it decides the noise
    so_far: Mapping[int, Sequence[int]] | None = None  # None: all `sampling.n` choices, from the start
    priority: int = 0  # lower goes first
    salt: str = ""  # only equal salts share cached pages
    speculate: bool = False
    said: Mapping[int, str] = field(default_factory=dict)  # the text that came with `so_far`
    job: str = ""  # by this name its pages are moved
    attachments: Sequence[Attachment] = ()  # their spans say which tokens of the prompt they stand for
    is_streamed: Callable[[], bool] = field(default=lambda: True, compare=False)  # a client is reading it by now

    @property
    def choices(self) -> Mapping[int, Sequence[int]]:
        """Each choice that is to run, with the tokens that it already has."""
        return dict.fromkeys(range(self.sampling.n), ()) if self.so_far is None else self.so_far


class Passage(NamedTuple):
    """A text to embed, or a query and a document to score, with the model's special tokens."""

    tokens: Sequence[int]
    second: int = 0  # how many of the last tokens have the token type 1, as a pair's second text has for BERT


class Chunks(Protocol):
    """A running generation, which ends when all its choices have finished."""

    def __aiter__(self) -> "Chunks": ...

    async def __anext__(self) -> Chunk: ...

    def close(self) -> None:
        """Abort what is left, within a step."""


class Inbox:
    """The chunks of a generation, which an engine delivers on the event loop."""

    def __init__(self, abort: Callable[["Inbox"], object]) -> None:
        self._abort = abort
        self._chunks: deque[Chunk] = deque()
        self._end: BaseException | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()

    def deliver(self, chunks: list[Chunk], end: BaseException | None = None) -> None:
        """Add chunks. `end` is raised once they are read: StopAsyncIteration, or why the generation failed."""
        self._chunks += chunks
        self._end = self._end or end
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def close(self) -> None:
        if self._end is None:
            self._abort(self)
            self.deliver([], StopAsyncIteration())

    def __aiter__(self) -> "Inbox":
        return self

    async def __anext__(self) -> Chunk:
        while not self._chunks:
            if self._end:
                raise self._end
            self._waiter = self._loop.create_future()
            await self._waiter
        return self._chunks.popleft()


def post(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *arguments: object) -> None:
    """Have the event loop run a callback, from another thread, unless the loop has closed."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *arguments)


class Engine(Protocol):
    card: Card
    tokenizer: "Tokenizer"
    batch_size: int  # the default of --batch-max-size

    @property
    def capabilities(self) -> Collection[Capability]:
        """What it can do. To generate or transcribe it is a `Generator`, to speak a `Speaker`, else a `Pooler`."""

    @property
    def connector(self) -> "KVConnector | None":
        """What moves its KV pages to and from other workers, or None if they cannot move."""

    def kv_cache_full(self, priority: int) -> bool:
        """Whether a new generation of this priority would have to wait for memory."""

    def progress(self) -> int | None:
        """A number that keeps changing while the engine works, also within a slow step. None while it is idle.

        Raises Dead if it knows that it will never work again.
        """

    def figures(self) -> dict[str, Any]:
        """Counts for /v1/status."""

    def close(self) -> None: ...


class Generator(Engine, Protocol):
    def generate(self, generation: Generation) -> Chunks:
        """Start at once. Generations that start in one turn of the event loop are batched together."""


class Speaker(Engine, Protocol):
    async def speak(self, text: str, voice: str) -> tuple[bytes, int]:
        """Mono 16-bit samples, and how many there are a second. Cancelling it aborts."""


class Pooler(Engine, Protocol):
    async def pool(self, passages: Sequence[Passage], priority: int = 0) -> bytes:
        """A vector of little-endian float32 for each passage; a reranker's holds its logit. Cancelling it aborts."""


class Unfit(Exception):
    """A forward pass cannot run this model, though another may. The message is the reason."""


def one_line(error: BaseException) -> str:
    kind, lines = type(error), str(error).strip().splitlines()
    if not lines:
        return kind.__name__
    # Our own messages stand by themselves, while a library's may be a bare key or path.
    return lines[0] if kind.__module__.startswith(__package__) else f"{kind.__name__}: {lines[0][:300]}"
