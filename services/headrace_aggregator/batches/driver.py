"""Takes a batch from validation to its end, in short steps. Any aggregator can take the next, or repeat the last."""

import logging
import time
from functools import lru_cache, partial

from headrace.broker import Broker, Full, TooLarge
from headrace.broker.batch_store import BatchState, Step
from headrace.broker.records import Bounds, Submission
from headrace.files import FileStore, Missing, NoRoom, StoreError
from headrace.messages.batches import Batch, Problem
from headrace.observability import tracing
from headrace.observability.logs import about
from headrace.requests.errors import as_api_error
from headrace.requests.media import MediaStore
from headrace.requests.models import Models
from headrace_aggregator.background import Reschedule
from headrace_aggregator.batches.input import Row, Unusable, cut, rows_of
from headrace_aggregator.batches.output import join_parts, parts_of, refused, store_part
from headrace_aggregator.batches.rows import NotYet, requests_of

log = logging.getLogger(__name__)

_TURN_SECONDS = 1  # after which other batches go first
_REST_SECONDS = 10  # the longest sleep of a batch's job; finished rows wake it sooner
_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 1, 60
_MOST_UNSTORED = 1024  # beyond so many finished rows, a slice no longer waits for its slow ones


class Driver:
    def __init__(self, broker: Broker, store: FileStore, feed_jobs: int) -> None:
        self._batch_store = broker.batch_store
        self._store = store
        self._media = MediaStore(broker.batch_store, store)
        self._feed_jobs = feed_jobs
        self._models = lru_cache(maxsize=4)(partial(Models, broker))  # one for each default model

    async def advance(self, id: str) -> Reschedule | None:
        """Work on a batch for one turn: until it ends, has to wait, or must let other batches go."""
        with about(id):
            turn_ends = time.monotonic() + _TURN_SECONDS
            while (step := await self._batch_store.next_step(id, _REST_SECONDS)) and not step.state.progress.ended:
                began = time.monotonic()
                try:
                    worked = await self._take(step)
                except (NotYet, Full, StoreError) as obstacle:
                    return await self._wait(step.state, obstacle, time.monotonic() - began)
                if not worked:
                    return Reschedule()
                if step.state.problem:
                    await self._batch_store.note_problem(id, None)
                if time.monotonic() > turn_ends:
                    return Reschedule(0)
            await self._store.remove(parts_of(id))
            if step:
                end = step.state.progress
                with tracing.Span(step.state.batch.trace):
                    log.info("%s is %s: %d rows completed, %d failed", id, end.status, end.completed, end.failed)
            return None

    async def forget(self, id: str) -> None:
        await self._store.remove(parts_of(id))  # an aggregator that was frozen may have written one more
        await self._batch_store.forget(id)

    async def _take(self, step: Step) -> bool:
        """Take one step: validate, store, join or feed. False if there is nothing to do until more rows finish."""
        batch, progress = step.state.batch, step.state.progress
        models = self._models(batch.settings["model"])
        if step.aborting:
            return True
        if progress.total is None:
            with _span("validate batch", batch):
                await self._validate(step.state)
            return True

        feeding = progress.fed < progress.total and not progress.stop
        drained, overfull = not feeding and progress.open == 0, progress.unstored > _MOST_UNSTORED
        if step.fullest is not None and (step.whole or drained or overfull):
            await self._store_part(models, step.state, step.fullest)
        elif drained:
            with _span("join parts", batch):
                await join_parts(self._batch_store, self._store, batch.id)
        elif feeding and progress.open < progress.window:
            assert step.next
            rows = await rows_of(self._store, batch, step.next, progress.fed)
            requests = await requests_of(batch, rows, progress.window, models, self._media)
            try:
                taken = await self._feed(step, rows[0], requests)
            except Full:
                if step.fullest is None:
                    raise
                # The finished rows that wait for the rest of their slice may be what fills Redis.
                await self._store_part(models, step.state, step.fullest)
                return True
            if not taken:
                raise Full("the queue has no room for more work of low priority")
        else:
            return False
        return True

    async def _feed(self, step: Step, first: Row, requests: list[Submission | bytes]) -> bool:
        """Feed these rows, or as many of the first as Redis takes. A row that it will never take is refused."""
        batch = step.state.batch
        bounds = Bounds(batch.settings["queue_max_jobs"], batch.settings["queue_max_bytes"])
        while True:
            try:
                return await self._batch_store.feed(step, requests, self._feed_jobs, bounds)
            except TooLarge as error:
                refusal = refused(batch, first.line, first.custom_id, as_api_error(error))
                requests = requests[: len(requests) // 2] or [refusal.packed()]

    async def _store_part(self, models: Models, state: BatchState, slice: int) -> None:
        with _span("store part", state.batch):
            await store_part(self._batch_store, self._store, models, state, slice)

    async def _validate(self, state: BatchState) -> None:
        try:
            await self._batch_store.begin(state.batch.id, await cut(self._store, state.batch))
        except Unusable as error:
            await self._batch_store.end(state.batch, "failed", problem=error.problem)

    async def _wait(self, state: BatchState, obstacle: Exception, spent: float) -> Reschedule:
        """Record the obstacle and try again soon. The batch fails only if no mended store could save finished rows."""
        batch, progress = state.batch, state.progress
        code = {NotYet: "model_loading", Full: "queue_full", Missing: "file_missing"}.get(type(obstacle))
        problem = Problem(code or "file_store_failed", str(obstacle))
        hopeless = isinstance(obstacle, Missing) and (progress.total is None or progress.stop)
        if hopeless and progress.open == 0:
            await self._batch_store.end(batch, "failed", problem=problem)
            return Reschedule(0)
        if problem != state.problem:
            log.warning("%s is waiting: %s", batch.id, problem.message)
            await self._batch_store.note_problem(batch.id, problem)
        # A large output may fill the disk before it fails, and while it tries, no other file finds room.
        wasted = spent if isinstance(obstacle, NoRoom) else 0
        return Reschedule(min(_WAIT_SECONDS + 5 * wasted, _LONGEST_WAIT_SECONDS))


def _span(name: str, batch: Batch) -> tracing.Span:
    span = tracing.span(name, batch.trace)
    span.note({tracing.REQUEST_ID: batch.id})
    return span
