"""Runs the jobs of custom tasks: starts each one's process, and keeps its journal."""

import asyncio
import logging
from collections.abc import Sequence

import msgspec

from headrace.broker import Broker
from headrace.call_record import CallRecord
from headrace.messages import Choice, Entry, Result, TaskCard, Usage, common_fingerprint
from headrace.protocols.parsing import MAX_NESTING, too_deep
from headrace.settings.worker import WorkerSettings
from headrace.tasks.errors import TaskError
from headrace_worker.custom.calls import ModelCalls
from headrace_worker.custom.link import Ask, Done, Failed, Start, Store, Stored
from headrace_worker.custom.processes import BEATS, Blocked, Host, JobProcess
from headrace_worker.journal import Journal

log = logging.getLogger(__name__)

_TRIES = 3  # in a row in which a job's process may die and store nothing


class CustomTasks:
    """The custom tasks of one worker."""

    def __init__(
        self, host: Host, cards: Sequence[TaskCard], broker: Broker, member: str, settings: WorkerSettings
    ) -> None:
        self.cards = cards
        self.calls = ModelCalls(broker, member, settings)
        self._host, self._settings = host, settings

    async def run(self, journal: Journal) -> Result:
        """Run a job to its result, in a new process if one dies. Raises TaskError."""
        job, deaths = _Job(journal, self.calls, self._settings), 0
        while deaths < _TRIES:
            before = len(job.entries)
            async with self._host.fork(job.beat_seconds) as process:
                if (output := await job.run_in(process)) is not None:
                    return job.result(output)
            log.warning("the process of job %s has died", journal.lease.ref)
            deaths = deaths + 1 if len(job.entries) == before else 1
        raise TaskError(f"the process of the {job.task} task crashed or exited on each of {_TRIES} tries")


class _Job:
    def __init__(self, journal: Journal, calls: ModelCalls, settings: WorkerSettings) -> None:
        self.task = journal.lease.lane.task
        self.entries: list[Entry] = journal.records()
        self.beat_seconds = settings.hang_seconds / BEATS
        self._journal, self._calls, self._settings = journal, calls, settings
        self._bytes = sum(map(_size, self.entries))

    async def run_in(self, process: JobProcess) -> str | None:
        """Replay the journal in a process, and go on from there. Returns the output, or None if the process dies."""
        lease = self._journal.lease
        await self._journal.stored_so_far()  # an earlier process's last entries must be safe before they are acted on
        records = [entry.record for entry in self.entries if entry.record]
        process.send(Start(self.task, lease.job.text, lease.ref, records, self.beat_seconds / 2))
        try:
            async with asyncio.TaskGroup() as group:
                replies = []
                while isinstance(message := await process.receive(), Ask | Store):
                    replies.append(group.create_task(self._reply(process, message)))
                for reply in replies:
                    reply.cancel()
        except* Blocked:
            log.error("job %s is blocked, and its process prints where", lease.ref)
            limit = f"{self._settings.hang_seconds:g} s (--hang-seconds)"
            advice = "run blocking code in a step that is a plain function"
            raise TaskError(f"the {self.task} task blocked its event loop for {limit}; {advice}") from None
        except* Exception as errors:
            raise errors.exceptions[0] from None
        if isinstance(message, Failed):
            if message.traceback:  # without the exception's text, which may quote the input
                log.error("job %s raised an exception here:\n%s", lease.ref, message.traceback.rstrip())
            raise TaskError(message.message)
        return message.output if isinstance(message, Done) else None

    def result(self, output: str) -> Result:
        """The choice's text is what the task streamed, or else its output."""
        value = msgspec.json.decode(output)
        if too_deep({"output": value}):
            raise TaskError(f"the output of the {self.task} task is nested more than {MAX_NESTING} levels deep")
        text = "".join(it.text for it in self.entries if it.visible) or (value if isinstance(value, str) else output)
        first = self._journal.lease.job.first_choice
        choice = Choice(index=first, task=self.task, text=text, finish="stop", details={"output": value})
        usage = sum((entry.usage for entry in self.entries if entry.usage), Usage())
        return Result([choice], usage, fingerprint=common_fingerprint(it.fingerprint for it in self.entries))

    async def _reply(self, process: JobProcess, message: Ask | Store) -> None:
        call = message.call
        if isinstance(message, Ask):
            call, answer = await self._ask(message)
            self._append(call, usage=answer.usage, fingerprint=answer.fingerprint)
        elif call.kind == "text":
            self._append(call, msgspec.json.decode(call.value or "", type=str), visible=True)
        elif call.kind == "progress":
            self._append(call, call.value or "", aside="progress")
        else:
            self._append(call)
        await self._journal.stored_so_far()
        process.send(Stored(call))

    async def _ask(self, message: Ask) -> tuple[CallRecord, Result]:
        call = message.call
        own = (it for it in self.entries if it.record and it.record.path == call.path)
        shown = sum(len(entry.text) for entry in own) if message.stream else 0  # under earlier leases

        def said(text: str) -> None:
            nonlocal shown
            if new := text[shown:]:
                self._append(call, new, visible=True)
            shown = max(shown - len(text), 0)

        return await self._calls.answer(self._journal.lease, call, message.body, said if message.stream else None)

    def _append(self, call: CallRecord, text: str = "", **fields: object) -> None:
        self._bytes += len(call.value or "")
        if self._bytes > (limit := self._settings.max_answer_bytes):
            raise TaskError(f"the results of the {self.task} task's calls pass {limit:,} bytes (--max-answer-bytes)")
        self.entries.append(self._journal.record(call, text, **fields))


def _size(entry: Entry) -> int:
    return len(entry.record.value or "") if entry.record else 0
