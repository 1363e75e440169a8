"""Takes a batch from validation to its end, in short steps. Any aggregator can take the next, or repeat the last."""

import logging
import time
from functools import lru_cache, partial

from headrace.batches import Batch, Problem
from headrace.broker import Broker, Full
from headrace.broker.batch_store import Look, Standing
from headrace.broker.records import Bounds
from headrace.files import FileStore, Missing, StoreError
from headrace.media.store import MediaStore
from headrace.observability import tracing
from headrace.observability.logs import about
from headrace.requests.models import Models
from headrace_aggregator.background import Again
from headrace_aggregator.batches.input import Unusable, cut, rows_of
from headrace_aggregator.batches.output import join_parts, parts_of, store_part
from headrace_aggregator.batches.rows import NotYet, requests_of

log = logging.getLogger(__name__)

_TURN_SECONDS = 1  # after which other batches go first
_REST_SECONDS = 10  # finished rows end a rest sooner
_WAIT_SECONDS = 1
_MOST_UNSTORED = 1024  # beyond so many finished rows, a slice no longer waits for its slow ones


class Driver:
    def __init__(self, broker: Broker, store: FileStore, feed_jobs: int) -> None:
        self._batch_store = broker.batch_store
        self._store = store
        self._feed_jobs = feed_jobs
        self._models = lru_cache(maxsize=4)(partial(Models, broker))  # by default model

    async def advance(self, id: str) -> Again | None:
        with about(id):
            return await self._advance(id)

    async def _advance(self, id: str) -> Again | None:
        turn_ends = time.monotonic() + _TURN_SECONDS
        while (look := await self._batch_store.look(id, _REST_SECONDS)) and not look.standing.progress.ended:
            try:
                worked = await self._step(look)
            except (NotYet, Full, StoreError) as obstacle:
                return await self._wait(look.standing, obstacle)
            if not worked:
                return Again()
            if look.standing.problem:
                await self._batch_store.note_problem(id, None)
            if time.monotonic() > turn_ends:
                return Again(0)
        await self._store.remove(parts_of(id))
        if look:
            end = look.standing.progress
            with tracing.Span(look.standing.batch.trace):
                log.info("%s is %s: %d rows completed, %d failed", id, end.status, end.completed, end.failed)
        return None

    async def forget(self, id: str) -> None:
        await self._store.remove(parts_of(id))  # an aggregator that was frozen may have written one more
        await self._batch_store.forget(id)

    async def _step(self, look: Look) -> bool:
        """False if there is nothing to do until more rows finish."""
        batch, progress = look.standing.batch, look.standing.progress
        models = self._models(batch.settings["model"])
        if look.aborting:
            return True
        if progress.total is None:
            with _span("validate batch", batch):
                await self._validate(look.standing)
            return True

        feeding = progress.fed < progress.total and not progress.stop
        drained, crowded = not feeding and progress.open == 0, progress.unstored > _MOST_UNSTORED
        if look.fullest is not None and (look.whole or drained or crowded):
            await self._store_part(models, look.standing, look.fullest)
        elif drained:
            with _span("join parts", batch):
                await join_parts(self._batch_store, self._store, batch.id)
        elif feeding and progress.open < progress.window:
            assert look.next
            rows = await rows_of(self._store, batch, look.next, progress.fed)
            requests = await requests_of(
                batch, rows, progress.window, models, MediaStore(self._batch_store, self._store)
            )
            bounds = Bounds(batch.settings["queue_max_jobs"], batch.settings["queue_max_bytes"])
            try:
                taken = await self._batch_store.feed(look, requests, self._feed_jobs, bounds)
            except Full:
                if look.fullest is None:
                    raise
                # The finished rows that wait for the rest of their slice may be what fills Redis.
                await self._store_part(models, look.standing, look.fullest)
                return True
            if not taken:
                raise Full("the queue has no room for more work of low priority")
        else:
            return False
        return True

    async def _store_part(self, models: Models, standing: Standing, slice: int) -> None:
        with _span("store part", standing.batch):
            await store_part(self._batch_store, self._store, models, standing, slice)

    async def _validate(self, standing: Standing) -> None:
        try:
            await self._batch_store.begin(standing.batch.id, await cut(self._store, standing.batch))
        except Unusable as error:
            await self._batch_store.end(standing.batch, "failed", problem=error.problem)

    async def _wait(self, standing: Standing, obstacle: Exception) -> Again:
        """Finished work is never given up while a mended store could still save it."""
        batch, progress = standing.batch, standing.progress
        code = {NotYet: "model_loading", Full: "queue_full", Missing: "file_missing"}.get(type(obstacle))
        problem = Problem(code or "file_store_failed", str(obstacle))
        hopeless = isinstance(obstacle, Missing) and (progress.total is None or progress.stop)
        if hopeless and progress.open == 0:
            await self._batch_store.end(batch, "failed", problem=problem)
            return Again(0)
        if problem != standing.problem:
            log.warning("%s is waiting: %s", batch.id, problem.message)
            await self._batch_store.note_problem(batch.id, problem)
        return Again(_WAIT_SECONDS)


def _span(name: str, batch: Batch) -> tracing.Span:
    span = tracing.span(name, batch.trace)
    span.note({tracing.REQUEST_ID: batch.id})
    return span
