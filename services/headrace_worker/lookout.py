"""Notices a worker's death by its closed connection to Redis, long before its lease would run out."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection

from headrace.broker import Broker, Unavailable

log = logging.getLogger(__name__)

_EVERY_SECONDS = 0.2
_CONFIRM_SECONDS = 0.1  # a worker that lives has subscribed again by then


class Lookout:
    """Ends the lease of a worker that has lost its subscription while this one has kept its own.

    When Redis restarts or fails over, all lose theirs, and so nobody is suspected. A false alarm counts as a death
    against the jobs, but changes no answer, since Redis refuses the writes of a worker whose lease has ended.
    """

    def __init__(self, broker: Broker, member: str, beat: Callable[[], Awaitable[None]]) -> None:
        """`beat` sends a heartbeat, which rescues the jobs of ended leases."""
        self.workers: Collection[str] = ()
        self._broker, self._member, self._beat = broker, member, beat
        self._seen: set[str] = set()  # listening, since this worker's own subscription began

    def start_again(self) -> None:
        """Forget who was listening, because this worker's own subscription is new."""
        self._seen.clear()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_EVERY_SECONDS)
            try:
                if len(self.workers) > 1 and (first := await self._missing()):
                    await asyncio.sleep(_CONFIRM_SECONDS)
                    if gone := first & await self._missing():
                        log.warning("another worker has lost its connection to Redis; its jobs go back at once")
                        await self._broker.end_leases(gone)
                        self._seen -= gone
                        await self._beat()
            except Unavailable:
                self.start_again()

    async def _missing(self) -> set[str]:
        workers = {self._member, *self.workers}
        listening = await self._broker.listening(workers)
        self._seen = (self._seen & workers) | listening if self._member in listening else set()
        return self._seen - listening
