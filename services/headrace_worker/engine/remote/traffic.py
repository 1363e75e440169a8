"""Decides when a request may go upstream: so many at once, by priority, and none while the server is busy or down."""

import asyncio
import itertools
import logging
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from headrace_worker.engine.remote.server import Busy, Failure, Refused

log = logging.getLogger(__name__)

FIRST_WAIT, LONGEST_WAIT = 0.25, 10.0


def wait_after(failure: Failure, earlier: int) -> float:
    """Choose the seconds before a retry: backoff with jitter, and never less than the server asked for."""
    backoff = min(FIRST_WAIT * 2.0 ** min(earlier, 16), LONGEST_WAIT) * random.uniform(0.5, 1)
    return max(backoff, failure.retry_after if isinstance(failure, Busy) else 0)


class Traffic:
    def __init__(self, concurrency: int, trial: Callable[[], Awaitable[object]]) -> None:
        self.running = 0
        self.retries = 0
        self.outage: str | None = None
        self._concurrency = concurrency
        self._trial = trial
        self._queue: dict[tuple[int, int], asyncio.Future[None]] = {}  # by priority and arrival
        self._arrivals = itertools.count()
        self._paused_until = 0.0
        self._outages = 0
        self._probing = asyncio.Lock()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @property
    def paused(self) -> bool:
        return asyncio.get_running_loop().time() < self._paused_until

    def figures(self) -> dict[str, int | str]:
        return {
            "running": self.running,
            "sequences": self.running,
            "waiting": self.waiting,
            "upstream": self.outage or ("busy" if self.paused else "up"),
            "upstream_retries": self.retries,
        }

    def is_backed_up(self, priority: int) -> bool:
        """Whether a new request of this priority would have to wait."""
        return bool(self.outage) or self.paused or any(theirs <= priority for theirs, _ in self._queue)

    @asynccontextmanager
    async def place(self, priority: int) -> AsyncIterator[None]:
        key = priority, next(self._arrivals)
        turn = self._queue[key] = asyncio.get_running_loop().create_future()
        self._admit()
        try:
            await turn
            yield
        finally:
            self._queue.pop(key, None)
            if turn.done() and not turn.cancelled():
                self.running -= 1
                self._admit()

    async def clear(self) -> int:
        """Wait until a request may be sent. Pass what it returns to `recover`."""
        while self.outage or self.paused:
            await self._rest()
            async with self._probing:
                await self._probe()
        return self._outages

    async def recover(self, failure: Failure, earlier: int, outages: int) -> bool:
        """Wait before a request is repeated. True if the server has worked meanwhile, so the request is at fault."""
        self.retries += 1
        if isinstance(failure, Busy):
            self._pause(wait_after(failure, earlier))
            return False
        async with self._probing:
            await self._probe(suspected=outages == self._outages)
        if outages != self._outages:
            return False
        await asyncio.sleep(wait_after(failure, earlier))
        return True

    async def _probe(self, suspected: bool = False) -> None:
        """Send trial requests until the server works. The caller holds the lock, so only one is under way."""
        for earlier in itertools.count():
            if not (suspected or self.outage):
                return
            await self._rest()
            try:
                await self._trial()
            except Refused:
                pass  # it answers, at least
            except Failure as failure:
                if not self.outage:
                    self._outages += 1
                    log.warning("%s; its jobs wait", failure)
                self.outage = str(failure)
                self._pause(wait_after(failure, earlier))
                continue
            if self.outage:
                log.info("the upstream server answers again")
            self.outage, suspected = None, False

    def _pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, asyncio.get_running_loop().time() + seconds)

    async def _rest(self) -> None:
        while (left := self._paused_until - asyncio.get_running_loop().time()) > 0:
            await asyncio.sleep(max(left, 0.001))

    def _admit(self) -> None:
        while self._queue and self.running < self._concurrency:
            turn = self._queue.pop(min(self._queue))
            if not turn.cancelled():
                self.running += 1
                turn.set_result(None)
