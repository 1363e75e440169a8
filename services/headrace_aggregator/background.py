"""Runs slow work on arq. A background job is a function of an id, safe to repeat, and tried until it succeeds.

arq is driven from here and not by its own loop, which polls twice a second, exits when Redis drops, needs INFO, and
leaves a killed process's jobs locked for as long as the longest might take.
"""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

import arq.worker
import msgspec
from arq import ArqRedis, Retry, Worker, func
from redis.asyncio.client import Pipeline
from redis.exceptions import ExecAbortError, OutOfMemoryError, RedisError

from headrace.broker import Broker, Unavailable
from headrace.broker.batch_store import BatchStore
from headrace.messages import encode
from headrace.service import together

log = logging.getLogger(__name__)

_AT_ONCE = 16
_POLL_SECONDS = 1  # for jobs that come due; a notice or the end of a job cuts it short
_RETRY_SECONDS = 5
_NO_TIMEOUT = 10 * 365 * 86_400  # arq would drop the job


@dataclass(frozen=True)
class Reschedule:
    """Returned by a job that is not done. With no `seconds`, a script has already set when it is next due."""

    seconds: float | None = None


BackgroundJob = Callable[[str], Awaitable[Reschedule | None]]


class _Transaction(Pipeline):
    """An arq transaction that also works when Redis is full, since background jobs are what frees it.

    In that case it runs as a script, without its WATCH on a lock.
    """

    batch_store: BatchStore

    async def execute(self, raise_on_error: bool = True) -> list[Any]:
        commands: list[Any] = [words for words, _ in self.command_stack]
        try:
            return list(await super().execute(raise_on_error))
        except (OutOfMemoryError, ExecAbortError):
            return await self.batch_store.transact(commands)


class _Redis(ArqRedis):
    def __init__(self, broker: Broker) -> None:
        super().__init__(broker.client.redis.connection_pool)
        self._batch_store = broker.batch_store

    def pipeline(self, transaction: bool = True, shard_hint: str | None = None) -> Pipeline:
        pipeline = _Transaction(self.connection_pool, self.response_callbacks, transaction, shard_hint)
        pipeline.batch_store = self._batch_store
        return pipeline


class BackgroundJobs:
    def __init__(self, broker: Broker, jobs: Mapping[str, BackgroundJob]) -> None:
        self._broker = broker
        self._functions = [func(self._retried(job), name=name) for name, job in jobs.items()]
        self._lock_seconds = min(broker.lease_seconds / 2, 4)
        self._wake = asyncio.Event()
        # arq has no setting for the names of its keys, and all of a deployment's share one prefix.
        self._lock_prefix = f"{broker.client.prefix}arq:lock:"
        vars(arq.worker).update(
            job_key_prefix=f"{broker.client.prefix}arq:job:",
            retry_key_prefix=f"{broker.client.prefix}arq:tries:",
            abort_jobs_ss=f"{broker.client.prefix}arq:abort",
            in_progress_key_prefix=self._lock_prefix,
        )

    async def run(self) -> None:
        await together(self._listen(), self._keep_working())

    async def _listen(self) -> None:
        async with aclosing(self._broker.client.listen(["chores"])) as messages:
            async for _ in messages:
                self._wake.set()

    async def _keep_working(self) -> None:
        while True:
            worker = self._worker()  # a new one, since an error leaves arq's count of its jobs wrong
            try:
                await together(self._keep_polling(worker), self._keep_locks(worker))
            except (RedisError, Unavailable, OSError) as error:
                log.debug("background jobs are waiting for Redis: %s", error)
            finally:
                tasks = list(worker.tasks.values())
                for task in tasks:
                    task.cancel()  # which gives its job back
                await asyncio.gather(*tasks, return_exceptions=True)
            await asyncio.sleep(_POLL_SECONDS / 4)

    async def _keep_polling(self, worker: Worker) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._wake.clear()
            due = await self._broker.batch_store.due_background_jobs(_AT_ONCE * 8)
            for id, task in list(worker.tasks.items()):
                if task.done():
                    worker.tasks.pop(id).result()
            for id in due:
                if id not in worker.tasks and len(worker.tasks) < _AT_ONCE:
                    await worker.start_jobs([id.encode()])
                    if id in worker.tasks:
                        worker.tasks[id].add_done_callback(lambda _: self._wake.set())
            timer = loop.call_later(_POLL_SECONDS, self._wake.set)
            await self._wake.wait()
            timer.cancel()

    async def _keep_locks(self, worker: Worker) -> None:
        """Renew the locks of the running jobs. A lock only saves double work, so it can be short."""
        while True:
            await asyncio.sleep(self._lock_seconds / 3)
            if locks := [self._lock_prefix + id for id in worker.job_tasks]:
                await self._broker.batch_store.renew_locks(locks, self._lock_seconds)

    def _worker(self) -> Worker:
        worker = Worker(
            self._functions,
            queue_name=self._broker.batch_store.background_queue,
            redis_pool=_Redis(self._broker),
            handle_signals=False,
            max_jobs=2 * _AT_ONCE,
            max_tries=sys.maxsize,
            job_timeout=_NO_TIMEOUT,
            keep_result=0,
            job_serializer=encode,
            job_deserializer=msgspec.json.decode,
        )
        worker.in_progress_timeout_s = self._lock_seconds
        return worker

    def _retried(self, job: BackgroundJob) -> Any:
        """Wrap a job for arq, so that it runs again if it fails or asks to be rescheduled."""

        async def attempt(context: dict[str, Any], id: str) -> None:
            try:
                again = await job(id)
            except Unavailable:
                again = Reschedule(0)
            except Exception as error:
                log.error("the background job %s failed with %s; trying again", context["job_id"], type(error).__name__)
                log.debug("the cause of that failure", exc_info=True)
                again = Reschedule(_RETRY_SECONDS)
            if again:
                # arq's own deferral adds to the time that it read at the start, which a script may have changed.
                if again.seconds is not None:
                    with suppress(Exception):
                        await self._broker.batch_store.defer(context["job_id"], again.seconds)
                raise Retry

        return attempt
