"""Sends a request to the upstream server, and reads its events or what its failure means. The key stays here."""

import math
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import httpx
import msgspec
from msgspec import Struct

from headrace.messages import Logprob
from headrace_worker.engine.interface import EngineConfig
from headrace_worker.engine.remote.dialects import Json

COMPLETIONS, CHAT = "completions", "chat/completions"

T = TypeVar("T")

_LONGEST_REPLY = 1 << 27  # bytes
_CONNECT_SECONDS = 10
_LONGEST_PAUSE = 3600.0
_BUSY = (408, 429, 502, 503, 504, 529)
_REFUSED = (400, 413, 422)
_LONGEST_ERROR, _LONGEST_LISTING = 1 << 16, 1 << 24  # bytes
_QUOTED = 400  # characters of the server's own message

# How vLLM, SGLang, llama.cpp and OpenAI say that a request does not fit, and how much would.
_NO_ROOM = re.compile(r"context (length|size|window)|max_model_len|max_\w*tokens\W+is too large", re.IGNORECASE)
_CONTEXT = re.compile(r"(?:context (?:length|size|window)|max_model_len)(?: is| of)?[ =(]+(\d{1,9})", re.IGNORECASE)

_LONGEST_LINE = 16 << 20
_LEAST_LOGPROB = -9999.0  # JSON has no infinity, so servers write null or this


class Function(Struct, frozen=True):
    name: str | None = None
    arguments: str | None = None


class Call(Struct):
    index: int = 0
    function: Function = Function()


class Message(Struct):
    content: str | None = None
    tool_calls: list[Call] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class Scored(Struct):
    id: int | None = None
    logprob: float | None = None
    top_logprobs: list["Scored"] | None = None


class Logprobs(Struct):
    content: list[Scored] | None = None  # llama.cpp's form; the rest is vLLM's, with tokens spelled token_id:N
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class Piece(Struct):
    text: str | None = None
    delta: Message | None = None
    token_ids: list[int] | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None

    @property
    def content(self) -> str:
        return (self.delta.content if self.delta else self.text) or ""

    @property
    def thought(self) -> str:
        return (self.delta.reasoning_content or self.delta.reasoning or "") if self.delta else ""

    def scores(self, alternatives: int) -> list[Logprob]:
        """Return each token's logprob, with so many alternatives. Raises ValueError where they lack token ids."""
        found = self.logprobs or Logprobs()
        rows = [
            (it.id, it.logprob, [(top.id, top.logprob) for top in it.top_logprobs or ()]) for it in found.content or ()
        ] or [
            (_id(token), value, [(_id(other), its) for other, its in (top or {}).items()])
            for token, value, top in zip(
                found.tokens or (), found.token_logprobs or (), found.top_logprobs or (), strict=True
            )
        ]
        return [
            Logprob(*_pair(id, value), sorted((_pair(*it) for it in top), key=lambda it: -it[1])[:alternatives])
            for id, value, top in rows
        ]


class Details(Struct):
    cached_tokens: int | None = None


class Counts(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: Details | None = None


class Event(Struct):
    choices: list[Piece] | None = None
    usage: Counts | None = None
    error: Any = None


_decode = msgspec.json.Decoder(Event).decode


async def events_in(stream: AsyncIterator[bytes]) -> AsyncIterator[Event]:
    """Parse server-sent events, or raise ValueError. httpx's own lines will not do: they also end at U+2028."""
    rest = b""
    async for data in stream:
        *lines, rest = (rest + data).split(b"\n")
        if len(rest) > _LONGEST_LINE:
            raise ValueError("a line has no end")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) not in (b"", b"[DONE]"):
                yield _decode(payload)


def _id(token: str) -> int | None:
    return int(token.removeprefix("token_id:")) if token.startswith("token_id:") else None


def _pair(id: int | None, logprob: float | None) -> tuple[int, float]:
    if id is None:
        raise ValueError("a logprob has no token id")
    return id, _LEAST_LOGPROB if logprob is None else logprob


class Failure(Exception):
    """A request failed, by its own fault or the server's. The message is safe to log and to show."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Refused(Failure):
    """The server will never take this request."""

    @property
    def lacks_room(self) -> bool:
        return bool(_NO_ROOM.search(str(self)))

    @property
    def context(self) -> int | None:
        """The server's real context, if the refusal names it."""
        return int(found[1]) if (found := _CONTEXT.search(str(self))) else None


class Busy(Failure):
    """The server takes no requests for now."""

    retry_after: float = 0


class Server:
    def __init__(self, config: EngineConfig) -> None:
        self._key = config.upstream_key
        self._client = httpx.AsyncClient(
            base_url=config.upstream_url or "",
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(config.upstream_timeout_seconds, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),  # servers hang up after 5 s
        )

    async def models(self) -> list[Json]:
        """List the server's models, or none if it has no such route."""
        try:
            async with self._open("GET", "models") as response:
                return msgspec.json.decode(await _start_of(response, _LONGEST_LISTING), type=_Listing).data
        except Failure as failure:
            if failure.status in (404, 405):
                return []
            raise

    async def stream(self, route: str, body: Json) -> AsyncGenerator[Event]:
        """Stream a reply. Closing the generator hangs up, which is how a server learns of an abort."""
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        async with self._open("POST", route, body) as response:
            async for event in events_in(response.aiter_bytes()):
                if event.error:
                    code = event.error.get("code") if isinstance(event.error, dict) else None
                    raise self._failure(code if isinstance(code, int) else 500, event.error)
                yield event

    async def post(self, route: str, body: Json, kind: type[T]) -> T:
        """Ask for a whole reply."""
        async with self._open("POST", route, body) as response:
            return msgspec.json.decode(await _start_of(response, _LONGEST_REPLY), type=kind)

    async def trial(self, route: str, body: Json) -> Counts:
        """Ask for one token, to see whether the server works. Returns the usage that it reports."""
        counts, finished = Counts(), False
        async with aclosing(self.stream(route, body | {"max_tokens": 1})) as events:
            async for event in events:
                counts = event.usage or counts
                finished |= any(
                    piece.finish_reason in ("stop", "length", "tool_calls") for piece in event.choices or ()
                )
        if not finished:
            raise Failure("the upstream server's reply broke off")
        return counts

    async def close(self) -> None:
        await self._client.aclose()

    @asynccontextmanager
    async def _open(self, method: str, route: str, body: Json | None = None) -> AsyncIterator[httpx.Response]:
        # A library's own message may quote a header or a reply, so only its kind is passed on.
        try:
            async with self._client.stream(method, route, json=body) as response:
                if not response.is_success:
                    failure = self._failure(response.status_code, _parsed(await _start_of(response, _LONGEST_ERROR)))
                    if isinstance(failure, Busy):
                        failure.retry_after = retry_after(response.headers.get("Retry-After", ""), time.time())
                    raise failure
                yield response
        except httpx.HTTPError as error:
            raise Failure(f"the connection to the upstream server failed with {type(error).__name__}") from None
        except (ValueError, msgspec.DecodeError):
            raise Failure("the upstream server's reply is not in OpenAI's format") from None

    def _failure(self, status: int, error: Any) -> Failure:
        message = f"the upstream server answered {status}"
        if status not in _REFUSED:  # other replies may quote a part of the key, or describe the server's insides
            return Busy(message, status) if status in _BUSY else Failure(message, status)
        while isinstance(error, dict):
            error = error.get("error") or error.get("message") or error.get("detail")
        said = str(error or "no reason given")
        return Refused(f"{message}: {(said.replace(self._key, '***') if self._key else said)[:_QUOTED]}", status)


class _Listing(msgspec.Struct):
    data: list[Json]


def retry_after(header: str, now: float) -> float:
    """The seconds that the header asks for, as a number or a date. 0 where it says nothing."""
    seconds = 0.0
    try:
        seconds = float(header)
    except ValueError:
        with suppress(ValueError, OverflowError):
            seconds = parsedate_to_datetime(header).timestamp() - now
    return 0.0 if math.isnan(seconds) else min(max(seconds, 0.0), _LONGEST_PAUSE)


async def _start_of(response: httpx.Response, most: int) -> bytes:
    body = bytearray()
    async for data in response.aiter_bytes():
        body += data
        if len(body) >= most:
            break
    return bytes(body[:most])


def _parsed(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return body.decode(errors="replace")
