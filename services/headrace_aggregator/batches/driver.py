"""Takes a batch from validation to its end, in short steps. Any aggregator can take the next, or repeat the last."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Sequence
from functools import lru_cache, partial

from msgspec.structs import replace

from headrace.batches import BATCH_ID, Batch, Problem, Webhook
from headrace.broker import Broker, Full
from headrace.broker.batch_store import BatchState, BatchStore, Step
from headrace.broker.records import Bounds, Submission
from headrace.event_loop import SMALL, computed
from headrace.files import FileStore, Missing, StoreError
from headrace.messages import encode
from headrace.observability import tracing
from headrace.observability.logs import about
from headrace.observability.tracing import Span
from headrace.protocols.openai.bodies import AnyBody, ChatBody, CompletionBody, SpeechBody, TranscriptionBody
from headrace.protocols.openai.requests import parse
from headrace.requests.errors import ApiError, invalid, shown
from headrace.requests.jobs import prepare
from headrace.requests.media import MediaStore
from headrace.requests.models import Models
from headrace.requests.tasks import derived_seed
from headrace.settings.common import refusal_reason
from headrace.settings.gateway import GatewaySettings
from headrace_aggregator.background import Reschedule
from headrace_aggregator.batches.input import Row, Unusable, cut, rows_of
from headrace_aggregator.batches.output import contained, join_parts, parts_of, refused, row_uid, store_part

log = logging.getLogger(__name__)

_TURN_SECONDS = 1  # after which other batches go first
_REST_SECONDS = 10  # the longest sleep of a batch's job; finished rows wake it sooner
_WAIT_SECONDS = 1
_MOST_UNSTORED = 1024  # beyond so many finished rows, a slice no longer waits for its slow ones

_WEBHOOK_ATTEMPTS = 17  # the pauses double from one second, so the last comes after 18 hours
_WEBHOOK_SECONDS = 10

_KINDS: dict[str, type[AnyBody]] = {
    "/v1/completions": CompletionBody,
    "/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/audio/transcriptions": TranscriptionBody,
    "/v1/audio/speech": SpeechBody,
}
_MAX_JOBS, _MAX_TOKENS = 256, 1 << 19  # in the one script that submits the rows, during which Redis serves nobody else
_MAX_SECONDS = 2  # rows that fetch or decode media are slow, and workers must not wait for a whole slice of them
_TRACED_FIRST, _TRACED_EVERY = 16, 1000  # only these lines are traced, since no viewer opens a trace of 100,000 rows


class Driver:
    def __init__(self, broker: Broker, store: FileStore, feed_jobs: int) -> None:
        self._batch_store = broker.batch_store
        self._store = store
        self._media = MediaStore(broker.batch_store, store)
        self._feed_jobs = feed_jobs
        self._models = lru_cache(maxsize=4)(partial(Models, broker))  # by default model

    async def advance(self, id: str) -> Reschedule | None:
        """Work on a batch for one turn: until it ends, has to wait, or must let other batches go."""
        with about(id):
            turn_ends = time.monotonic() + _TURN_SECONDS
            while (step := await self._batch_store.next_step(id, _REST_SECONDS)) and not step.state.progress.ended:
                try:
                    worked = await self._take(step)
                except (NotYet, Full, StoreError) as obstacle:
                    return await self._wait(step.state, obstacle)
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
            bounds = Bounds(batch.settings["queue_max_jobs"], batch.settings["queue_max_bytes"])
            try:
                taken = await self._batch_store.feed(step, requests, self._feed_jobs, bounds)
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

    async def _store_part(self, models: Models, state: BatchState, slice: int) -> None:
        with _span("store part", state.batch):
            await store_part(self._batch_store, self._store, models, state, slice)

    async def _validate(self, state: BatchState) -> None:
        try:
            await self._batch_store.begin(state.batch.id, await cut(self._store, state.batch))
        except Unusable as error:
            await self._batch_store.end(state.batch, "failed", problem=error.problem)

    async def _wait(self, state: BatchState, obstacle: Exception) -> Reschedule:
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
        return Reschedule(_WAIT_SECONDS)


def _span(name: str, batch: Batch) -> tracing.Span:
    span = tracing.span(name, batch.trace)
    span.note({tracing.REQUEST_ID: batch.id})
    return span


class NotYet(Exception):
    """The next row's model is still loading."""


async def requests_of(
    batch: Batch, rows: Sequence[Row], jobs: int, models: Models, store: MediaStore
) -> list[Submission | bytes]:
    """Prepare the first rows as a gateway would, up to about `jobs` jobs. A refused row becomes its error line."""
    settings = GatewaySettings.model_construct(**batch.settings)
    made: list[Submission | bytes] = []
    jobs, tokens = min(jobs, _MAX_JOBS), _MAX_TOKENS
    ends = time.monotonic() + _MAX_SECONDS
    for row in rows:
        traced = row.line <= _TRACED_FIRST or row.line % _TRACED_EVERY == 0
        try:
            with contained(batch, row.line), Span(batch.trace if traced else None):
                submission = await _request(batch, row, settings, models, store)
        except ApiError as error:
            if error.code == "model_loading":
                if made:
                    break
                raise NotYet(str(error)) from None
            made.append(refused(batch, row.line, row.custom_id, error).packed())
        else:
            made.append(submission)
            jobs -= len(submission.jobs)
            tokens -= sum(len(job.tokens) + len(job.sampling.grammar or "") for _, job in submission.jobs)
        if jobs <= 0 or tokens <= 0 or time.monotonic() > ends:
            break
        await asyncio.sleep(0)  # let this loop settle other requests between rows
    return made


async def _request(batch: Batch, row: Row, settings: GatewaySettings, models: Models, store: MediaStore) -> Submission:
    envelope = row.content
    if isinstance(envelope, ApiError):
        raise envelope
    if envelope.method not in (None, "POST"):
        raise invalid("method", f"method is {shown(envelope.method)}, but must be POST")
    kind = _KINDS.get(str(envelope.url or batch.endpoint))
    if kind is None:
        message = (
            f"url is {shown(envelope.url)}, but must be /v1/chat/completions or /v1/completions, or an audio route"
        )
        raise invalid("url", message, "invalid_url")
    if not (data := bytes(envelope.body)):
        raise invalid("body", "the row needs a body", "missing_required_parameter")
    parsed = await computed(lambda: parse(data, kind), long=len(data) > 16 * SMALL)
    parsed.priority, parsed.name = "low", None  # a row is identified by its line, and not by a name
    if parsed.seed is None:
        parsed.seed = derived_seed(batch.seed, row.line)
    submission = await prepare(parsed, batch.tenant, settings, models, store, row_uid(batch, row.line))
    edge = submission.request.edge | {"row": (row.line, row.custom_id)}
    return dataclasses.replace(submission, request=replace(submission.request, created=batch.created, edge=edge))


async def send_webhook(batch_store: BatchStore, hosts: list[str], id: str) -> Reschedule | None:
    """Tell a batch's owner that it has ended."""
    state = await batch_store.batch(id)
    if state is None or state.batch.webhook is None or state.progress.webhook != "pending":
        return None
    webhook, attempts = state.batch.webhook, state.progress.webhook_attempts
    error = refusal_reason(webhook.url, hosts)  # again, since the operator may have changed the list
    if error is None:
        error, attempts = await _post(webhook, state), attempts + 1
        if error and attempts < _WEBHOOK_ATTEMPTS:
            await batch_store.note_webhook(id, "pending", attempts, error)
            return Reschedule(2 ** (attempts - 1))
    if error:
        log.warning("giving up the webhook of %s: %s", id, error)
    await batch_store.note_webhook(id, "failed" if error else "delivered", attempts, error)
    return None


async def _post(webhook: Webhook, state: BatchState) -> str:
    """Deliver the event once, and return what went wrong or "". It follows no redirect and reads no body."""
    import httpx  # most aggregators never need it

    batch, status = state.batch, state.progress.status
    id, ended = f"evt_{batch.id.removeprefix(BATCH_ID)}", getattr(state.progress, f"{status}_at") // 1000
    body = encode(
        {"id": id, "object": "event", "created_at": ended, "type": f"batch.{status}", "data": {"id": batch.id}}
    )
    headers = webhook.headers(id, int(time.time()), body) | {"Content-Type": "application/json"}
    try:
        async with (
            asyncio.timeout(_WEBHOOK_SECONDS),
            # On a thread, because making a client loads certificates from disk.
            await asyncio.to_thread(httpx.AsyncClient, timeout=None, trust_env=False) as client,
            client.stream("POST", webhook.url, content=body, headers=headers) as reply,
        ):
            return "" if reply.is_success else f"the receiver answered {reply.status_code}"
    except TimeoutError:
        return f"the receiver did not answer within {_WEBHOOK_SECONDS} s"
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        return f"the receiver is out of reach: {type(error).__name__}"
