"""One request at a time to the upstream server, and what its failure means. The key stays in this file."""

import math
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
import msgspec

from headrace_worker.engine.interface import EngineConfig
from headrace_worker.engine.remote.chunks import Chunk, Counts, chunks_in
from headrace_worker.engine.remote.dialects import Json

COMPLETIONS, CHAT = "completions", "chat/completions"

_CONNECT_SECONDS = 10
_LONGEST_PAUSE = 3600.0
_BUSY = (408, 429, 502, 503, 504, 529)
_REFUSED = (400, 413, 422)
_LONGEST_ERROR, _LONGEST_LISTING = 1 << 16, 1 << 24  # bytes
_QUOTED = 400  # characters of the server's own message


class Failure(Exception):
    """A request failed, by its own fault or the server's. The message is safe to log and to show."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Refused(Failure):
    """The server will never take this request."""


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

    async def stream(self, route: str, body: Json) -> AsyncGenerator[Chunk]:
        """Stream a reply. Closing the generator hangs up, which is how a server learns of an abort."""
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        async with self._open("POST", route, body) as response:
            async for chunk in chunks_in(response.aiter_bytes()):
                if chunk.error:
                    code = chunk.error.get("code") if isinstance(chunk.error, dict) else None
                    raise self._failure(code if isinstance(code, int) else 500, chunk.error)
                yield chunk

    async def trial(self, route: str, body: Json) -> Counts:
        """Ask for one token, to see whether the server works. Returns the usage that it reports."""
        counts, finished = Counts(), False
        async with aclosing(self.stream(route, body | {"max_tokens": 1})) as chunks:
            async for chunk in chunks:
                counts = chunk.usage or counts
                finished |= any(piece.finish_reason in ("stop", "length") for piece in chunk.choices or ())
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
