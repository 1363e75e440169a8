"""Writes all the journals of a worker in one round trip, while the engine is already on its next step."""

import asyncio
from collections.abc import Callable

from headrace.broker import Broker, persist
from headrace.broker.records import Lease
from headrace_worker.journal import Journal


class Scribe:
    def __init__(self, broker: Broker, worker: str, over: Callable[[Lease], None]) -> None:
        self._broker = broker
        self._worker = worker
        self._over = over  # told of each job that has ended, or whose write was refused
        self._due: dict[Journal, None] = {}
        self._writing: list[Journal] = []
        self._stir = asyncio.Event()
        self.wrote: Callable[[], None] = lambda: None

    def due(self, journal: Journal) -> None:
        self._due[journal] = None
        self._stir.set()

    async def run(self) -> None:
        while True:
            await self._stir.wait()
            self._stir.clear()
            await persist(self.flush)

    async def flush(self) -> None:
        """Safe to repeat after it failed or was cancelled: Redis skips the entries that it already has."""
        self._writing = list(dict.fromkeys([*self._writing, *self._due]))
        self._due.clear()
        writes = [journal.unwritten() for journal in self._writing]
        if not writes:
            return
        verdicts = await self._broker.write(self._worker, writes)
        journals, self._writing = self._writing, []
        for journal, write, accepted in zip(journals, writes, verdicts, strict=True):
            if accepted:
                journal.written(write)
            if write.end is not None or not accepted:
                self._over(write.lease)
        self.wrote()
