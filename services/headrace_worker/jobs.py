"""Runs one job's task to its end."""

import logging
from collections.abc import Awaitable, Callable
from pkgutil import resolve_name

from headrace.messages import Result
from headrace.observability.logs import about
from headrace.registry import TASKS
from headrace.settings.files import StoreSettings
from headrace_worker.attachments import attachments_of
from headrace_worker.engine.interface import Engine, EngineError
from headrace_worker.journal import ForeignJournal, Journal
from headrace_worker.spans import job_span
from headrace_worker.stages import with_transcripts
from headrace_worker.tasks.context import TaskContext, TaskError

log = logging.getLogger(__name__)

_CHARACTERS_A_TOKEN = 4  # for a task with no model, and so no tokenizer


def task_named(name: str) -> Callable[..., Awaitable[Result]]:
    run: Callable[..., Awaitable[Result]] = resolve_name(TASKS[name].run)
    return run


def writer_of(task: str, engine: Engine | None) -> str:
    """The kind of worker that alone can continue a journal of this one."""
    version = f"{task} version {TASKS[task].version}"
    return f"{version} on revision {engine.card.revision}" if engine else version


async def run_job(
    journal: Journal, engine: Engine | None, speculation: str, store: StoreSettings | None = None
) -> None:
    """Ends the journal with the job's result, or with why it failed."""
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
            result = await _result(journal, engine, speculation, store)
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
    journal.check()
    if engine is None:
        journal.charge(len(job.text) // _CHARACTERS_A_TOKEN)
        result = await task_named(lane.task)(job)
        journal.charge(0, sum(len(choice.text) for choice in result.choices) // _CHARACTERS_A_TOKEN)
        return result
    if job.tokenizer != engine.card.tokenizer:
        raise TaskError("the model's tokenizer has changed since the prompt was accepted; send it again")
    job = with_transcripts(job, engine)
    model = TaskContext(
        engine,
        journal,
        priority=lane.rank,
        salt=lane.tenant,
        speculate=speculation == "on" or (speculation == "auto" and job.speculate),
        attachments=await attachments_of(job.media, store or StoreSettings.model_validate({})) if job.media else [],
        job=journal.lease.ref,
        task=lane.task,
    )
    return await task_named(lane.task)(job, model)
