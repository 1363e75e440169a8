"""Turns a batch's rows into requests, as the gateway that took the batch would."""

import asyncio
import dataclasses
import time
from collections.abc import Sequence
from typing import get_args

from msgspec.structs import replace

from headrace.broker.records import Submission
from headrace.event_loop import SMALL_JSON, computed, work_for
from headrace.messages.batches import Batch, Endpoint, in_full
from headrace.observability.tracing import Span
from headrace.protocols.openai.bodies import (
    AnyBody,
    ChatBody,
    CompletionBody,
    EmbeddingBody,
    RerankBody,
    SpeechBody,
    TranscriptionBody,
)
from headrace.protocols.openai.requests import parse
from headrace.protocols.openai.responses.requests import parse_response
from headrace.requests.errors import ApiError, invalid, shown, unsupported
from headrace.requests.jobs import prepare
from headrace.requests.media import MediaStore
from headrace.requests.models import Models
from headrace.requests.tasks import derived_seed
from headrace.settings.gateway import GatewaySettings
from headrace_aggregator.batches.input import Row
from headrace_aggregator.batches.output import contained, refused, row_uid

_KINDS: dict[str, type[AnyBody]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/audio/transcriptions": TranscriptionBody,
    "/v1/audio/speech": SpeechBody,
    "/v1/embeddings": EmbeddingBody,
    **dict.fromkeys(("/v1/rerank", "/v2/rerank"), RerankBody),
}
_MAX_JOBS, _MAX_TOKENS = 256, 1 << 19  # in the one script that submits the rows, during which Redis serves nobody else
_MAX_SECONDS = 2  # rows that fetch or decode media are slow, and workers must not wait for a whole slice of them
_TRACED_FIRST, _TRACED_EVERY = 16, 1000  # only these lines are traced, since no viewer opens a trace of 100,000 rows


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
            for _, job in submission.jobs:
                tokens -= job.size + len(job.sampling.grammar or "") + sum(map(len, job.sampling.forced))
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
    url = in_full(str(envelope.url or batch.endpoint))
    if url not in _KINDS and url != "/v1/responses":
        message = f"url is {shown(envelope.url)}, but must be one of {', '.join(get_args(Endpoint))}"
        raise invalid("url", message, "invalid_url")
    if not (data := bytes(envelope.body)):
        raise invalid("body", "the row needs a body", "missing_required_parameter")
    work_for(batch.tenant, len(data))
    if url in _KINDS:
        parsed = await computed(lambda: parse(data, _KINDS[url]), long=len(data) > SMALL_JSON)
    else:
        parsed = await parse_response(data, models, None, settings.max_body_bytes)
    if parsed.shape.webhook_url is not None or parsed.webhook_secret is not None:
        field = "webhook_secret" if parsed.shape.webhook_url is None else "webhook_url"
        raise unsupported(field, "in a batch's row; give it to the batch, or send the row to /v1/requests")
    parsed.shape.metadata = None  # no route reads a row as a request, so it would only take room
    parsed.priority, parsed.name = "low", None  # a row is identified by its line, and not by a name
    if parsed.seed is None:
        parsed.seed = derived_seed(batch.seed, row.line)
    submission = await prepare(parsed, batch.tenant, settings, models, store, row_uid(batch, row.line))
    edge = submission.request.edge | {"row": (row.line, row.custom_id)}
    return dataclasses.replace(submission, request=replace(submission.request, created=batch.created, edge=edge))
