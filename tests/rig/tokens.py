"""Reads an engine's chunks a token at a time, so that a test does not depend on where they were cut."""

from collections import deque
from typing import NamedTuple

from headrace.messages import Chunk, Logprob, Usage


class Token(NamedTuple):
    choice: int
    token: int | None  # None for a finish that no token brought
    text: str
    finish: str | None
    logprob: Logprob | None
    prompt_logprobs: list[Logprob]
    cached_tokens: int
    usage: Usage | None


def split(chunk: Chunk) -> list[Chunk]:
    """A chunk for each token."""
    parts = [
        Chunk(choice=chunk.choice, tokens=chunk.tokens[at : at + 1], texts=[text], logprobs=chunk.logprobs[at : at + 1])
        for at, text in enumerate(chunk.texts)
    ]
    parts[0].prompt_logprobs, parts[0].cached_tokens = chunk.prompt_logprobs, chunk.cached_tokens
    parts[-1].finish, parts[-1].usage = chunk.finish, chunk.usage
    return parts


class Tokens:
    """Starts a generation at once, as `engine.generate` does."""

    def __init__(self, engine, generation):
        self._chunks, self._unread = engine.generate(generation), deque()
        self.close = self._chunks.close

    def __aiter__(self):
        return self

    async def __anext__(self) -> Token:
        if not self._unread:
            self._unread += split(await anext(self._chunks))
        it = self._unread.popleft()
        token, logprob = next(iter(it.tokens), None), next(iter(it.logprobs), None)
        return Token(it.choice, token, it.text, it.finish, logprob, it.prompt_logprobs, it.cached_tokens, it.usage)
