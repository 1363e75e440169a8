"""The whole deployment's metrics, from any one gateway."""

import asyncio

from fastapi import APIRouter, Request, Response

from headrace.broker import Unavailable
from headrace.broker.records import Bounds
from headrace.observability.metrics import catalog
from headrace.observability.metrics.counts import Totals
from headrace_gateway.answer import formats
from headrace_gateway.metrics.exposition import exposition, outage
from headrace_gateway.metrics.gauges import Gauges
from headrace_gateway.openapi import described
from headrace_gateway.routes.context import gateway_of

router = APIRouter()

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_PATIENCE_SECONDS = 4  # for Redis; well within the 10 s that Prometheus gives a scrape


@router.get("/metrics", **described())
async def metrics(request: Request) -> Response:
    """The whole deployment, in Prometheus's text format. Where there are keys, it needs an operator's."""
    gateway = gateway_of(request)
    gateway.access.operator(request.headers)
    broker, settings = gateway.broker, gateway.settings
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            members, survey = await broker.members(), await broker.survey(dead_letters=1)
            control, batches = await broker.control.overview(), await broker.readings.batches()
            totals = await broker.readings.totals()
    except (Unavailable, TimeoutError):
        return Response(outage(), media_type=_TEXT_FORMAT)
    gauges = Gauges()
    gauges.add_members(members, control.wanted)
    gauges.add_queues(survey, members, Bounds(settings.queue_max_jobs, settings.queue_max_bytes))
    gauges.add_batches(batches.values())
    return Response(exposition(totals, gauges, members), media_type=_TEXT_FORMAT)


def summary(totals: Totals) -> formats.Totals:
    """The part that /v1/status shows."""
    return {
        "time": totals.time,
        "prompt_tokens": totals.count(catalog.PROMPT_TOKENS),
        "completion_tokens": totals.count(catalog.COMPLETION_TOKENS),
        "cached_tokens": totals.count(catalog.CACHED_TOKENS),
        "jobs": totals.count(catalog.JOBS, outcome=("completed", "failed")),
        "takeovers": totals.count(catalog.TAKEOVERS),
        "first_token_seconds": totals.distribution(catalog.FIRST_TOKEN),
        "interactive_first_token_seconds": totals.distribution(catalog.FIRST_TOKEN, priority=("high", "normal")),
        "token_gap_seconds": totals.distribution(catalog.TOKEN_GAP),
        "queue_wait_seconds": totals.distribution(catalog.QUEUE_WAIT),
    }
