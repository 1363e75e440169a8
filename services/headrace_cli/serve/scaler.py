"""Runs as many spare workers as the controller calls for. One that is no longer needed drains before it stops."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from headrace.broker import Unavailable
from headrace.broker.control import Control
from headrace_cli.failure import Failure
from headrace_cli.serve.supervisor import Child, Supervisor

log = logging.getLogger(__name__)
_POLL_SECONDS = 1.0
_RETRY_SECONDS = 60.0  # after a spare could not start


@dataclass
class Scaler:
    """Runs as many spare workers as the controller calls for. One that is no longer needed drains before it stops."""

    supervisor: Supervisor
    control: Control
    model: str
    least: int  # the workers that always run, which are not among the spares
    spares: Mapping[str, Child]  # by worker name, in the order in which they start

    def __post_init__(self) -> None:
        self._running: dict[str, asyncio.Task[None]] = {}
        self._draining: set[str] = set()
        self._retry_at = 0.0

    async def run(self) -> None:
        try:
            while True:
                with suppress(Unavailable):
                    await self.adjust()
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            for task in self._running.values():
                task.cancel()

    async def adjust(self) -> None:
        overview = await self.control.overview()
        if not overview.controller:  # with no controller the list is empty, which does not mean zero workers
            return
        wanted = sum(it.workers for it in overview.wanted if it.model == self.model)
        for place, name in enumerate(self.spares, self.least):
            if place >= wanted and name in self._running:
                await self._retire(name)
            elif place < wanted and name in self._draining:
                await self.control.drain(name, False)
                self._draining.discard(name)
                log.info("%s is wanted after all", name)
            elif place < wanted and name not in self._running and time.monotonic() >= self._retry_at:
                log.info("starting %s, since %d workers are wanted", name, wanted)
                self._running[name] = asyncio.create_task(self._supervise(name))

    async def _supervise(self, name: str) -> None:
        try:
            await self.supervisor.supervise_another(self.spares[name])
        except Failure as failure:  # memory may have run out, which is no reason to stop the others
            log.warning("%s; going on without it for %.0f s", failure, _RETRY_SECONDS)
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self._draining.discard(name)
            del self._running[name]

    async def _retire(self, name: str) -> None:
        if name not in self._draining:
            log.info("draining %s, which is no longer wanted", name)
            self._draining.add(name)
        progress = await self.control.drain(name)  # ask each time, since a worker that restarts forgets its drain
        if (progress is None or progress["drained"]) and (task := self._running.pop(name, None)):
            task.cancel()
            self._draining.discard(name)
            await self.supervisor.stop(self.spares[name])
            log.info("stopped %s", name)
