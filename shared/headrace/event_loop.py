"""Keeps a service's event loop responsive, and one tenant's work from holding up another's.

Long computations go to threads, of which each tenant has its own share. Short ones take turns.
"""

import asyncio
import heapq
import threading
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import ContextVar, copy_context
from itertools import count
from typing import NamedTuple, TypeVar

T = TypeVar("T")

# Up to this many bytes of input, the usual work is quicker than a switch of threads, and the worst takes 25 ms.
SMALL = 4096
SMALL_JSON = 16 * SMALL  # the same for parsing JSON, which is much quicker for each byte
LARGE = 256 << 10  # beyond this many, the work can take seconds and a hundred megabytes
_HEAD_START = 256  # of each priority over the next, in arrivals; being finite, it starves nobody


class _Caller(NamedTuple):
    tenant: str = ""
    size: int = 0


_NOBODY = _Caller()
_caller = ContextVar("caller", default=_NOBODY)


def work_for(tenant: str, size: int = 0) -> None:
    """Charge what the current task does from now on to this tenant, and to an input of `size` bytes."""
    _caller.set(_Caller(tenant, size))


def current_tenant() -> str:
    return _caller.get().tenant


class Quota:
    """A semaphore for each tenant, which counts any unit. More than the whole is granted to a tenant that has none."""

    def __init__(self, each: int) -> None:
        self.each = each
        self.held: Counter[str] = Counter()
        self._lines: dict[str, deque[tuple[int, asyncio.Future[None]]]] = {}

    def try_acquire(self, tenant: str, amount: int = 1) -> bool:
        if granted := tenant not in self._lines and self._fits(tenant, amount):
            self.held[tenant] += amount
        return granted

    async def acquire(self, tenant: str, amount: int = 1) -> None:
        """Wait behind the tenant's earlier callers."""
        if self.try_acquire(tenant, amount):
            return
        turn = asyncio.get_running_loop().create_future()
        self._lines.setdefault(tenant, deque()).append((amount, turn))
        try:
            await turn
        except asyncio.CancelledError:
            self.release(tenant, 0 if turn.cancelled() else amount)
            raise

    def release(self, tenant: str, amount: int = 1) -> None:
        self.held[tenant] -= amount
        line = self._lines.get(tenant, deque())
        while line and (line[0][1].cancelled() or self._fits(tenant, line[0][0])):
            amount, turn = line.popleft()
            if not turn.cancelled():
                self.held[tenant] += amount
                turn.set_result(None)
        if not line:
            self._lines.pop(tenant, None)

    @asynccontextmanager
    async def holding(self, amount: int = 1) -> AsyncIterator[None]:
        """Hold some of the current tenant's share."""
        await self.acquire(tenant := current_tenant(), amount)
        try:
            yield
        finally:
            self.release(tenant, amount)

    def _fits(self, tenant: str, amount: int) -> bool:
        return not self.held[tenant] or self.held[tenant] + amount <= self.each


class Threads:
    """A pool of `total` threads, of which one tenant may use `each`."""

    def __init__(self, name: str, each: int, total: int) -> None:
        self._quota = Quota(each)
        self._pool = ThreadPoolExecutor(total, name)

    async def run(self, work: Callable[[], T]) -> T:
        async with self._quota.holding():
            return await asyncio.get_running_loop().run_in_executor(self._pool, copy_context().run, work)


_for_large = Threads("large", each=1, total=2)  # few, for the memory that each can take
_for_others = Threads("compute", each=4, total=256)  # started only when needed


async def computed(work: Callable[[], T], *, long: bool) -> T:
    """Run `work` at once, or if it is `long` on a thread. Only work on large inputs waits for other large inputs."""
    if not long:
        return work()
    return await (_for_large if _caller.get().size > LARGE else _for_others).run(work)


async def on_thread(work: Callable[[], T]) -> T:
    """Run `work` on a new thread. Unlike `asyncio.to_thread`, it does not keep the process alive once nobody waits."""
    outcome: Future[T] = Future()

    def attempt() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return await asyncio.wrap_future(outcome)


class PriorityGate:
    """Lets `width` callers through in a turn of the event loop, so that sockets are served between their work."""

    def __init__(self, width: int = 1) -> None:
        self._width = width
        self._line: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = count()

    async def enter(self, priority: int) -> None:
        """Wait for a turn. Lower goes first."""
        loop, arrival = asyncio.get_running_loop(), next(self._arrivals)
        if not self._line:
            loop.call_soon(self._let_in)
        turn = loop.create_future()
        heapq.heappush(self._line, (arrival + priority * _HEAD_START, arrival, turn))
        await turn

    def _let_in(self) -> None:
        for _ in range(min(self._width, len(self._line))):
            turn = heapq.heappop(self._line)[-1]
            if not turn.cancelled():
                turn.set_result(None)
        if self._line:
            asyncio.get_running_loop().call_soon(self._let_in)
