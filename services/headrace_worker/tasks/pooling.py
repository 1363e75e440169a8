"""Embeds or scores a job's passages. It keeps no journal: a job is short, and a second run gives the same bits."""

import base64
import math

from headrace.messages import INPUT_REFUSED, Choice, Job, Result, Usage
from headrace.messages.passages import unpack
from headrace.tasks.errors import TaskError
from headrace.vectors import as_bytes, as_floats, split
from headrace_worker.engine.interface import Passage, PassageRefused
from headrace_worker.tasks.context import TaskContext


async def run(job: Job, context: TaskContext) -> Result:
    config, first = context.card.pooling, job.options["first"]
    assert config and job.passages
    passages = [Passage(*it) for it in unpack(job.passages)]
    tokens = sum(context.card.count(it.tokens) for it in passages)
    try:
        data = await context.pool(passages, tokens)
    except PassageRefused as error:
        raise TaskError(f"{INPUT_REFUSED} at index {first + error.index}: {error}") from None
    if (dimensions := job.options.get("dimensions", config.dimensions)) < config.dimensions:
        data = b"".join(_shortened(it, dimensions, config.normalized) for it in split(data, config.dimensions))
    details = {"first": first, "vectors": base64.b64encode(data).decode()}
    choice = Choice(index=job.first_choice, task=context.card.kind, text="", finish="stop", details=details)
    return Result([choice], Usage(tokens))


def _shortened(vector: bytes, dimensions: int, normalized: bool) -> bytes:
    values = as_floats(vector)[:dimensions]
    length = (math.hypot(*values) or 1.0) if normalized else 1.0
    return as_bytes([value / length for value in values])
