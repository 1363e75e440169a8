"""Runs one job's task to its end."""

import logging
from collections.abc import Awaitable, Callable
from functools import cache
from pkgutil import resolve_name

from msgspec.structs import replace

from headrace.messages import Job, Result
from headrace.observability.logs import about
from headrace.registry import TASKS
from headrace.settings.common import StoreSettings
from headrace.tasks.errors import TaskError
from headrace_worker.attachments import attachments_of
from headrace_worker.engine.interface import Engine, EngineError
from headrace_worker.journal import ForeignJournal, Journal
from headrace_worker.spans import job_span
from headrace_worker.tasks.context import TaskContext

log = logging.getLogger(__name__)

_CHARACTERS_A_TOKEN = 4  # for a task with no model, and so no tokenizer

Run = Callable[[Journal], Awaitable[Result]]


@cache
def task_named(name: str) -> Callable[..., Awaitable[Result]]:
    run: Callable[..., Awaitable[Result]] = resolve_name(TASKS[name].run)
    return run


def writer_of(task: str, engine: Engine | None, version: int | None = None) -> str:
    """Name the task version and model revision that a journal is written under. Only the same can continue it."""
    writer = f"{task} version {version or TASKS[task].version}"
    return f"{writer} on revision {engine.card.revision}" if engine else writer


async def run_job(
    journal: Journal,
    engine: Engine | None,
    speculation: str,
    store: StoreSettings | None = None,
    custom: Run | None = None,
) -> None:
    """Run the job, and end its journal with the job's result, or with why it failed. `custom` runs a user's task."""
    lease = journal.lease
    entries = len(lease.journal) - lease.job.journalled
    waited = None if entries > 0 else lease.age
    with about(lease.job.request_id, lease.ref), job_span(lease.job, lease.ref, lease.lane, waited) as span:
        if entries > 0:
            log.info("continuing job %s from %d journal entries", lease.ref, entries)
        elif lease.fresh or engine is None:  # those with no model are many, and nothing of theirs is lost
            log.debug("starting job %s (%s) after %.3f s in the queue", lease.ref, lease.lane.task, lease.age)
        else:
            log.info("starting job %s again", lease.ref)
        try:
            journal.check()
            result = await (custom(journal) if custom else _result(journal, engine, speculation, store))
        except (EngineError, ForeignJournal, TaskError) as error:
            log.info("job %s failed with %s", lease.ref, type(error).__name__)  # the text may quote the prompt
            span.fail(type(error).__name__)
            journal.finish(str(error))
        except Exception as error:
            log.error("job %s failed with %s", lease.ref, type(error).__name__)
            log.debug("the cause of that failure", exc_info=True)
            span.fail(type(error).__name__)
            journal.finish(f"the {lease.lane.task} task failed with {type(error).__name__}: {error}")
        else:
            log.debug("job %s has its result", lease.ref)
            journal.finish(result)


async def _result(journal: Journal, engine: Engine | None, speculation: str, store: StoreSettings | None) -> Result:
    lane, job = journal.lease.lane, journal.lease.job
    if engine is None:
        journal.charge(len(job.text) // _CHARACTERS_A_TOKEN)
        result = await task_named(lane.task)(job)
        journal.charge(0, sum(len(choice.text) for choice in result.choices) // _CHARACTERS_A_TOKEN)
        return result
    if job.tokenizer != engine.card.tokenizer:
        raise TaskError("the model's tokenizer has changed since the prompt was accepted; send it again")
    job = _with_transcripts(job, engine)
    context = TaskContext(
        engine,
        journal,
        priority=lane.rank,
        salt=lane.tenant,
        speculate=speculation == "on" or (speculation == "auto" and job.speculate),
        attachments=await attachments_of(job.media, store or StoreSettings.model_validate({})) if job.media else [],
        job=journal.lease.ref,
        task=lane.task,
    )
    result = await task_named(lane.task)(job, context)
    if job.check is None:
        return result
    from headrace_worker.checking import checked  # a worker with no model lacks its libraries

    return await checked(result, job.check, lane.tenant)


def _with_transcripts(job: Job, engine: Engine) -> Job:
    """Put the transcripts that the stage before made into the prompt, and tokenize it as if they had been typed."""
    if not (job.given and "gaps" in job.options):
        return job
    text, card = job.options.get("escaped", job.text), engine.card
    for gap, choice in zip(job.options["gaps"], job.given.choices, strict=True):
        text = text.replace(gap, engine.tokenizer.markers.escape(choice.text))
    tokens = engine.tokenizer.encode_chat(text)
    longest = min(job.options["longest"], card.context - 1)
    if (count := card.count(tokens)) > longest:
        message = f"this model's maximum context length leaves a prompt {longest} tokens"
        raise TaskError(f"{message}, but with its recordings transcribed this one has {count}")

    marks = {job.tokens[start] for media in job.media for start, _ in media.spans}
    before, after = ([at for at, token in enumerate(each) if token in marks] for each in (job.tokens, tokens))
    if len(before) != len(after):
        raise TaskError("a transcript has a special token that stands for media")
    moved = dict(zip(before, after, strict=True))
    media = [replace(it, spans=[(moved[start], length) for start, length in it.spans]) for it in job.media]
    sampling = replace(job.sampling, max_tokens=min(job.sampling.max_tokens, card.context - count))
    return replace(job, tokens=tokens, media=media, sampling=sampling)
