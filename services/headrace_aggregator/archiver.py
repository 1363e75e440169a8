"""Keeps Redis's memory for finished requests within its budget, by moving the oldest to the file store.

A pack is reserved, written and then pointed to, so a crash at any step leaves each request whole in one place.
Any number of aggregators can do this at once: the first to point a request to a pack wins.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable

from headrace.broker import Broker, Unavailable, persist
from headrace.broker.archive import STORE_ID, Contents, pack_file
from headrace.broker.durability import CROWDED, memory
from headrace.files import FileStore, Missing, StoreError
from headrace.messages.batches import content_of
from headrace.service import together
from headrace.settings.common import AggregatorSettings

log = logging.getLogger(__name__)

_REST_SECONDS, _LONGEST_REST_SECONDS = 1, 30
_REFUSALS_BEFORE_WARNING = 10  # gateways take a few seconds to find a new store's id
_PACK_SPAN = 0.01  # of the retention: how much longer a request may stay, to expire with the rest of its pack


class Archiver:
    def __init__(self, settings: AggregatorSettings, broker: Broker) -> None:
        self._settings = settings
        self._broker = broker
        self._store = FileStore(settings)
        self._next_reconciling = 0.0
        self._refusals = 0  # in a row, for want of a store that the gateways share

    async def run(self) -> None:
        await persist(lambda: self._broker.archive.reconcile(thorough=True))
        await together(
            _keep_doing(self.move_oldest, "finished requests cannot be moved out of Redis"),
            _keep_doing(self.rewrite, "deleted requests cannot be erased from the file store"),
        )

    async def move_oldest(self) -> bool:
        """Move one pack's worth, if finished requests are over their budget or Redis is crowded. False if none is."""
        if (began := time.monotonic()) >= self._next_reconciling:
            await self._broker.archive.reconcile()
            self._next_reconciling = began + 20 * (time.monotonic() - began)  # it may have to walk through them all
        used, limit = await memory(self._broker.client)
        budget = 0 if limit and used >= CROWDED * limit else self._settings.finished_max_bytes
        if await self._broker.archive.kept_bytes() <= budget or not await self._gateways_share_store():
            return False
        return await self._write(await self._broker.archive.oldest(_PACK_SPAN * self._settings.retention_seconds))

    async def rewrite(self) -> bool:
        """Write one pack again, without the requests that were deleted from it. False if none needs that."""
        return await self._write(await self._broker.archive.to_rewrite(self._read))

    async def _gateways_share_store(self) -> bool:
        """Whether every gateway can read this aggregator's file store.

        One that cannot would take a moved request for unknown, and let another request have its name.
        """
        try:
            own = await self._store.read(STORE_ID)
        except Missing:
            own = b""
        if not own:
            async with self._store.writing(STORE_ID) as file:
                await file.write(own := secrets.token_bytes(8))
        shared = {it.store for it in await self._broker.members() if it.service == "gateway"} == {own.hex()}
        self._refusals = 0 if shared else self._refusals + 1
        if self._refusals == _REFUSALS_BEFORE_WARNING:
            log.warning(
                "finished requests stay in Redis until the gateways can read them in the file store;"
                " each needs this release, and this aggregator's --files-url or --data-dir"
            )
        return shared

    async def _read(self, id: str, start: int, end: int) -> bytes:
        return await self._store.read(content_of(id), start, end)

    async def _write(self, contents: Contents | None) -> bool:
        if contents is None:
            return False
        pack = secrets.token_hex(6)  # short, since Redis has it once for each request
        await self._broker.batch_store.reserve_output(id := pack_file(pack))
        try:
            async with self._store.writing(content_of(id)) as file:
                for request in contents.requests:
                    await file.write(request.data)
        except (StoreError, OSError):
            await self._broker.batch_store.delete_file(id)
            raise
        await persist(lambda: self._broker.archive.move(contents, pack))
        return True


async def _keep_doing(step: Callable[[], Awaitable[bool]], trouble: str) -> None:
    """Repeat a step while it finds work, and look again after a rest, which grows while the file store fails."""
    rest = _REST_SECONDS
    while True:
        try:
            while await step():
                pass
            rest = _REST_SECONDS
        except Unavailable:
            pass
        except (StoreError, OSError) as error:
            if rest == _REST_SECONDS:
                log.warning("%s: %s; trying again", trouble, error)
            rest = min(2 * rest, _LONGEST_REST_SECONDS)
        await asyncio.sleep(rest)
