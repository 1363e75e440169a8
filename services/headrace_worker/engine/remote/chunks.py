"""Reads a streamed reply, of either route and of any dialect."""

from collections.abc import AsyncIterator
from typing import Any

import msgspec
from msgspec import Struct

from headrace.messages import Logprob

_LONGEST_LINE = 16 << 20
_LEAST_LOGPROB = -9999.0  # JSON has no infinity, so servers write null or this


class Message(Struct):
    content: str | None = None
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


class Chunk(Struct):
    choices: list[Piece] | None = None
    usage: Counts | None = None
    error: Any = None


_decode = msgspec.json.Decoder(Chunk).decode


async def chunks_in(stream: AsyncIterator[bytes]) -> AsyncIterator[Chunk]:
    """Parse server-sent events, or raise ValueError. httpx's own lines will not do: they also end at U+2028."""
    rest = b""
    async for data in stream:
        *lines, rest = (rest + data).split(b"\n")
        if len(rest) > _LONGEST_LINE:
            raise ValueError("a line has no end")
        for line in lines:
            if line.startswith(b"data:") and (event := line[5:].strip()) not in (b"", b"[DONE]"):
                yield _decode(event)


def _id(token: str) -> int | None:
    return int(token.removeprefix("token_id:")) if token.startswith("token_id:") else None


def _pair(id: int | None, logprob: float | None) -> tuple[int, float]:
    if id is None:
        raise ValueError("a logprob has no token id")
    return id, _LEAST_LOGPROB if logprob is None else logprob
