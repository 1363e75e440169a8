"""Keeps a service's event loop responsive: long computations go to a thread, and short ones take turns."""

import asyncio
import heapq
from collections.abc import Callable
from itertools import count
from typing import TypeVar

T = TypeVar("T")

# Up to this many bytes of input, the usual work is quicker than a switch of threads, and the worst takes 25 ms.
SMALL = 4096
_HEAD_START = 256  # of each priority over the next, in arrivals; being finite, it starves nobody


async def computed(work: Callable[[], T], *, long: bool) -> T:
    """Run `work` on a thread if it is `long`, and otherwise at once."""
    return await asyncio.to_thread(work) if long else work()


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
