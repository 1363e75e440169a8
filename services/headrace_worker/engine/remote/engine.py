"""Runs each choice as a streamed request of its own, and repeats it from where it was until it has finished."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from contextlib import aclosing, suppress
from typing import Any

from headrace_worker.engine.interface import Delta, EngineConfig, EngineError, Generation, LoadError
from headrace_worker.engine.remote.discovery import Upstream, discover
from headrace_worker.engine.remote.reply import Attempt
from headrace_worker.engine.remote.server import CHAT, Failure, Refused, Server
from headrace_worker.engine.remote.traffic import Traffic

STRIKES = 4  # failures in a row, with nothing gained, on a server that answers other requests

Deliver = Callable[[list[Delta]], None]


def load_remote(config: EngineConfig) -> "RemoteEngine":
    if config.draft_model:
        raise LoadError("the remote engine cannot use a draft model; give it to the upstream server")
    return RemoteEngine(config, asyncio.run(discover(config)))


class RemoteEngine:
    def __init__(self, config: EngineConfig, upstream: Upstream) -> None:
        self.card = upstream.card
        self.tokenizer = upstream.tokenizer
        self._upstream = upstream
        self._server = Server(config)
        self._traffic = Traffic(config.upstream_concurrency, lambda: self._server.trial(*upstream.trial))
        self._loop: asyncio.AbstractEventLoop | None = None

    def generate(self, generation: Generation) -> "Replies":
        self._loop = asyncio.get_running_loop()
        choices = range(generation.sampling.n) if generation.so_far is None else generation.so_far
        return Replies(choices, lambda choice, deliver: self._answer(generation, choice, deliver))

    def kv_cache_full(self, priority: int) -> bool:
        return self._traffic.kv_cache_full(priority)

    def progress(self) -> None:
        """Waiting for the server is no hang: each request has a timeout of its own."""

    def figures(self) -> dict[str, Any]:
        traffic = self._traffic
        return {
            "running": traffic.running,
            "sequences": traffic.running,
            "waiting": traffic.waiting,
            "upstream": traffic.outage or ("busy" if traffic.paused else "up"),
            "upstream_retries": traffic.retries,
        }

    def close(self) -> None:
        if self._loop and not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(self._server.close(), self._loop)

    async def _answer(self, generation: Generation, choice: int, deliver: Deliver) -> None:
        sampling, card = generation.sampling, self.card
        if name := card.lacks(sampling):  # the job was accepted under another worker's card
            raise EngineError(f"the remote engine does not support {name} with this server")
        tokens, texts = list((generation.so_far or {}).get(choice, ())), [generation.said.get(choice, "")]

        def give(deltas: list[Delta]) -> None:
            tokens.extend(delta.token for delta in deltas if delta.token is not None)
            texts.extend(delta.text for delta in deltas)
            deliver(deltas)

        failures = strikes = 0
        to_the_end = False
        async with self._traffic.place(generation.priority):
            while True:
                attempt, before = Attempt(self._upstream, generation, choice, tokens, "".join(texts)), len(tokens)
                if to_the_end:
                    attempt.body["max_tokens"] = None
                outages = await self._traffic.clear()
                try:
                    return await self._stream(attempt, give)
                except Refused as refusal:
                    # Only the server can tell how much room messages leave. With no limit, it uses all of that.
                    fits = len(generation.prompt) + sampling.max_tokens < card.context
                    if to_the_end or fits or attempt.route != CHAT:
                        raise EngineError(str(refusal)) from None
                    to_the_end = True
                except Failure as failure:
                    if len(tokens) > before:
                        failures = strikes = 0
                    strikes += await self._traffic.recover(failure, failures, outages)
                    failures += 1
                    if strikes >= STRIKES:
                        raise EngineError(f"{failure}, {STRIKES} times for this prompt alone") from None

    async def _stream(self, attempt: Attempt, give: Deliver) -> None:
        if not attempt.over:
            async with aclosing(self._server.stream(attempt.route, attempt.body)) as chunks:
                async for chunk in chunks:
                    give(attempt.read(chunk))
                    if attempt.over:
                        break
        give(attempt.end())


class Replies:
    """The deltas of a generation's choices. One that fails ends them all."""

    def __init__(self, choices: Iterable[int], answer: Callable[[int, Deliver], Coroutine[Any, Any, None]]) -> None:
        self._arrived: asyncio.Queue[Delta | BaseException] = asyncio.Queue()
        self._tasks = {asyncio.create_task(answer(choice, self._deliver)) for choice in choices}
        for task in self._tasks:
            task.add_done_callback(self._done)

    def __aiter__(self) -> "Replies":
        return self

    async def __anext__(self) -> Delta:
        if not self._tasks and self._arrived.empty():
            raise StopAsyncIteration
        arrived = await self._arrived.get()
        if isinstance(arrived, BaseException):
            raise arrived
        return arrived

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _deliver(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            self._arrived.put_nowait(delta)

    def _done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        with suppress(asyncio.CancelledError):
            if error := task.exception():
                self._arrived.put_nowait(error)
                self.close()
        if not self._tasks:
            self._arrived.put_nowait(StopAsyncIteration())
