"""Runs each choice as a streamed request of its own, and repeats it from where it was until it has finished."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Final

from headrace.messages import Chunk
from headrace_worker.engine.interface import BATCH_SIZE, EngineConfig, EngineError, Generation, Inbox, LoadError
from headrace_worker.engine.remote.discovery import TEMPLATE_NEEDS_TOKENIZER, Upstream, discover
from headrace_worker.engine.remote.reply import Attempt
from headrace_worker.engine.remote.schemas import has_schemas, loosened, structure_only
from headrace_worker.engine.remote.server import CHAT, Failure, Refused, Server
from headrace_worker.engine.remote.traffic import Traffic

STRIKES = 4  # failures in a row, with nothing gained, on a server that answers other requests
_RESERVED = 16  # tokens of its context that a server may keep for itself, as SGLang does for speculation

Deliver = Callable[[list[Chunk]], None]


def load_remote(config: EngineConfig) -> "RemoteEngine":
    check_remote(config)
    return RemoteEngine(config, asyncio.run(discover(config)))


def check_remote(config: EngineConfig) -> None:
    """Raise LoadError for settings that no server could work with."""
    if config.draft_model:
        raise LoadError("the remote engine cannot use a draft model; give it to the upstream server")
    if config.chat_template and config.upstream_tokenizer == "none":
        raise LoadError(TEMPLATE_NEEDS_TOKENIZER)


class RemoteBase:
    """What the remote engines for text and for vectors share: a server, and the traffic to it."""

    connector = None
    batch_size = BATCH_SIZE

    def __init__(self, server: Server, traffic: Traffic) -> None:
        self._server, self._traffic = server, traffic
        self._loop: asyncio.AbstractEventLoop | None = None  # of the latest call, on which the server is closed

    def kv_cache_full(self, priority: int) -> bool:
        return self._traffic.is_backed_up(priority)

    def progress(self) -> None:
        """Report nothing, so that a slow server is not taken for a hang. Each request has its own timeout."""

    def figures(self) -> dict[str, Any]:
        return self._traffic.figures()

    def close(self) -> None:
        if self._loop and not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(self._server.close(), self._loop)


class RemoteEngine(RemoteBase):
    capabilities: Final = ("generate",)

    def __init__(self, config: EngineConfig, upstream: Upstream) -> None:
        server = Server(config)
        super().__init__(server, Traffic(config.upstream_concurrency, lambda: server.trial(*upstream.trial)))
        self.card = upstream.card
        self.tokenizer = upstream.tokenizer
        self._upstream = upstream

    def generate(self, generation: Generation) -> Inbox:
        self._loop = asyncio.get_running_loop()

        async def answer_all() -> None:
            try:
                async with asyncio.TaskGroup() as choices:  # one that fails ends them all
                    for choice in generation.choices:
                        choices.create_task(self._answer(generation, choice, inbox.deliver))
                inbox.deliver([], StopAsyncIteration())
            except ExceptionGroup as failures:
                inbox.deliver([], failures.exceptions[0])

        inbox = Inbox(lambda _: task.cancel())
        task = asyncio.create_task(answer_all())
        return inbox

    async def _answer(self, generation: Generation, choice: int, deliver: Deliver) -> None:
        sampling, card = generation.sampling, self.card
        if name := card.lacks(sampling):  # the job was accepted under another worker's card
            raise EngineError(f"the remote engine does not support {name} with this server")
        if (loosen := self._upstream.dialect.loosen) and has_schemas(sampling):
            generation = replace(generation, sampling=loosened(sampling, loosen))
        tokens, texts = list(generation.choices[choice]), [generation.said.get(choice, "")]

        def give(chunks: list[Chunk]) -> None:
            tokens.extend(token for chunk in chunks for token in chunk.tokens)
            texts.extend(chunk.text for chunk in chunks)
            deliver(chunks)

        failures = strikes = 0
        limits: list[int | None] = []  # on the answer's length, each in answer to a refusal
        async with self._traffic.place(generation.priority):
            while True:
                attempt, before = Attempt(self._upstream, generation, choice, tokens, "".join(texts)), len(tokens)
                if limits:
                    attempt.body["max_tokens"] = limits[-1] and max(limits[-1] - len(tokens), 1)
                outages = await self._traffic.clear()
                try:
                    return await self._stream(attempt, give)
                except Refused as refusal:
                    plain = generation.sampling if refusal.lacks_room else loosened(generation.sampling, structure_only)
                    if plain != generation.sampling:  # servers word the refusal of a schema in many ways
                        generation = replace(generation, sampling=plain)
                        continue
                    lower = self._lower_limit(refusal, attempt, generation, len(limits))
                    limits.append(lower and len(tokens) + lower)
                except Failure as failure:
                    if len(tokens) > before:
                        failures = strikes = 0
                    strikes += await self._traffic.recover(failure, failures, outages)
                    failures += 1
                    if strikes >= STRIKES:
                        raise EngineError(f"{failure}, {STRIKES} times for this prompt alone") from None

    def _lower_limit(self, refusal: Refused, attempt: Attempt, generation: Generation, tries: int) -> int | None:
        """Choose the `max_tokens` to repeat a refused request with. Raises EngineError if no limit would help."""
        asked, card = attempt.body["max_tokens"], self.card
        if attempt.route == CHAT:  # only the server can tell how much room messages leave, and None uses all of it
            may_not_fit = len(generation.prompt) + generation.sampling.max_tokens >= card.context
            if asked is not None and (refusal.lacks_room or may_not_fit):
                return None
        elif refusal.lacks_room:
            prompt = attempt.body["prompt"]
            if refusal.context and isinstance(prompt, list) and tries < 2:
                lower = min(refusal.context - len(prompt) - tries * _RESERVED, asked - 1)
            else:
                lower = asked // 2
            if lower > 0:
                return int(lower)
        raise EngineError(str(refusal)) from None

    async def _stream(self, attempt: Attempt, give: Deliver) -> None:
        if not attempt.over:
            async with aclosing(self._server.stream(attempt.route, attempt.body)) as events:
                async for event in events:
                    give(attempt.read(event))
                    if attempt.over:
                        break
        give(attempt.end())
