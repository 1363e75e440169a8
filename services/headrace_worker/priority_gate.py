"""Starts jobs that compute on the event loop, one to a turn of it, so that it still hears of more urgent ones."""

import asyncio
import heapq
from itertools import count

_HEAD_START = 256  # of each priority over the next, in arrivals; being finite, it starves nobody


class PriorityGate:
    def __init__(self) -> None:
        self._line: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = count()

    async def enter(self, priority: int) -> None:
        """Lower goes first."""
        loop, arrival = asyncio.get_running_loop(), next(self._arrivals)
        if not self._line:
            loop.call_soon(self._let_one_in)
        turn = loop.create_future()
        heapq.heappush(self._line, (arrival + priority * _HEAD_START, arrival, turn))
        await turn

    def _let_one_in(self) -> None:
        *_, turn = heapq.heappop(self._line)
        if not turn.cancelled():
            turn.set_result(None)
        if self._line:
            asyncio.get_running_loop().call_soon(self._let_one_in)
