"""Matches a task's calls with its journal, in a way that does not depend on the order in which they finish.

A call is known by its path. Each asyncio task numbers, from 0, the calls that it makes and the asyncio tasks that it
starts. So "2.1" is the second thing done by the asyncio task that was the third thing done by the function itself.
"""

import asyncio
import hashlib
from collections.abc import Coroutine, Iterable, Iterator
from itertools import count
from typing import Any, NoReturn, Protocol, TypeVar
from weakref import WeakKeyDictionary

from headrace.call_record import CallKind, CallRecord
from headrace.tasks.errors import TaskError, replay_mismatch

T = TypeVar("T")

MAX_CALLS = 10_000  # in one job; model calls, steps, texts and progress all count


class Backend(Protocol):
    """What answers and stores a task's calls: a worker, or a test."""

    async def ask(self, call: CallRecord, body: str, stream: bool) -> CallRecord:
        """Have a model answer a request's body. Returns the call with its end, once that is stored."""

    async def store(self, call: CallRecord) -> None:
        """Return once a call that has ended is stored."""


class Replay:
    """One run of one job's task. It takes the event loop for itself."""

    def __init__(self, task: str, job: str, records: Iterable[CallRecord], backend: Backend) -> None:
        self.backend = backend
        self._task, self._job = task, job
        self._records = {record.path: record for record in records}
        self._paths: WeakKeyDictionary[asyncio.Future[Any], Iterator[str]] = WeakKeyDictionary()
        self._calls = 0
        self._loop = asyncio.get_running_loop()
        self._fault: asyncio.Future[NoReturn] = self._loop.create_future()

    async def run(self, function: Coroutine[Any, Any, T]) -> T:
        """Run the task's function to its end, or until it breaks a rule of the replay."""
        self._loop.set_task_factory(self._start)
        main = asyncio.Task(function)
        self._paths[main] = map(str, count())
        try:
            ends: list[asyncio.Future[Any]] = [main, self._fault]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            main.cancel()
        return self._fault.result() if self._fault.done() else main.result()

    async def begin(self, kind: CallKind, name: str, arguments: str) -> CallRecord:
        """Give a call its place. Returns its record from the journal, or a new one that has not ended."""
        path = self._next_path()
        if path is None:
            raise RuntimeError(f"{name} was called inside a step, which a replay skips; call it in the task itself")
        call = CallRecord(path, kind, name, _digest(arguments))
        held = self._records.get(path, call)
        self._calls += 1
        if (held.kind, held.name, held.digest) != (kind, name, call.digest):
            await self._fail(replay_mismatch(self._task, path, _described(call), _described(held)))
        if self._calls > MAX_CALLS:
            await self._fail(TaskError(f"the {self._task} task made more than the limit of {MAX_CALLS:,} calls"))
        return held

    def key_of(self, step: CallRecord) -> str:
        """A name that every try of a step shares, and no other step has."""
        return _digest(f"{self._job} {step.path} {step.name} {step.digest}")

    def apart(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start work that a replay skips. It takes no path, so whatever it starts does not renumber later calls."""
        return asyncio.Task(work)

    def _start(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
        started = asyncio.Task(work, loop=loop, **options)
        if (path := self._next_path()) is not None:
            self._paths[started] = (f"{path}.{number}" for number in count())
        return started

    def _next_path(self) -> str | None:
        current = asyncio.current_task(self._loop)
        return next(self._paths[current]) if current is not None and current in self._paths else None

    async def _fail(self, error: TaskError) -> None:
        """End the run from outside the task's function, which must not be able to catch this and go on."""
        if not self._fault.done():
            self._fault.set_exception(error)
        await self._loop.create_future()


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _described(call: CallRecord) -> str:
    return f"the step {call.name}" if call.kind == "step" else f"context.{call.name}"
