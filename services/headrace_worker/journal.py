"""A job's journal on the worker, and the writer that takes all of a worker's journals to Redis in one round trip."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from headrace.broker import Broker, persist
from headrace.broker.records import Lease, Verdict, Write
from headrace.call_record import CallRecord
from headrace.messages import FORMAT, Chunk, Entry, Result, Stage, common_fingerprint
from headrace_worker.meters import JobMeter
from headrace_worker.policy import Quotas

UNREAD_SECONDS = 0.5  # how long tokens that nobody streams wait to be stored; a crash repeats at most so much work

_EQUAL = Quotas()


class ForeignJournal(Exception):
    """Another kind of worker began this job's answer, and a client may have seen it."""


class Journal:
    """What a job generated before this lease, and what it has generated since that Redis does not have yet."""

    def __init__(
        self,
        lease: Lease,
        writer: str,
        stream_interval: int,
        due: Callable[["Journal", bool], None],
        quotas: Quotas = _EQUAL,
        meter: JobMeter | None = None,
        fingerprint: str | None = None,
    ) -> None:
        """`writer` names the task version and model revision.

        `due` is told when there is something to store, and whether that is urgent.
        `fingerprint` is the worker's, if the job makes text or vectors.
        """
        self.lease = lease
        self.stored = len(lease.journal)
        self.streamed = lease.streamed  # a client is reading its text
        self.end: Result | Stage | str | None = None
        self.owed = 0.0  # the seconds of its tenant's rate limit that Redis has counted under this lease
        self._writer = writer
        self._interval = stream_interval
        self._due = due
        self._quotas = quotas
        self._meter = meter
        self._served = self._owed = 0.0  # what has yet to be counted against its tenant
        self._open: dict[tuple[int, int], Entry] = {}  # by call and choice; they may still grow
        self._sealed: list[Entry] = []
        self._lengths: dict[tuple[int, int], tuple[int, int]] = defaultdict(lambda: (0, 0))  # tokens, characters
        self._wrote: asyncio.Event | None = None  # made only if someone waits for a write
        self._digests: dict[int, str] = {}  # by call, until its first entry has it

        # Entries of another task version or model revision cannot be continued. Unless a client may have seen them,
        # they are ignored and the task starts again.
        own = lease.journal[lease.job.journalled :]
        past = own[max((at for at, entry in enumerate(own) if entry.writer), default=0) :]
        self._past = past if past and past[0].writer == writer else []
        self._empty = not self._past
        seen = not self._past and any(entry.visible for entry in past)
        self._foreign = (past[0].writer or "another kind of worker") if seen else None
        before = common_fingerprint(entry.fingerprint for entry in self._past) or "" if self._past else None
        self._fingerprint = fingerprint and common_fingerprint([fingerprint, before])
        self._unsigned = {False, True}  # hidden and visible entries, until one of each has the fingerprint
        for entry in self._past:
            self._lengths[entry.call, entry.choice] = entry.position + len(entry.tokens), entry.offset + len(entry.text)

    @property
    def on_trial(self) -> bool:
        """Whether the job is suspected of killing workers, and has stored nothing yet that would clear it."""
        return self.lease.alone and self.stored == len(self.lease.journal)

    @property
    def tokens(self) -> int:
        """About how many tokens the engine holds for this job."""
        return len(self.lease.job.tokens) + sum(tokens for tokens, _ in self._lengths.values())

    def check(self) -> None:
        """Raise ForeignJournal if another kind of worker has begun the visible answer."""
        if self._foreign:
            raise ForeignJournal(
                f"the answer was begun by {self._foreign}, no such worker is left, and {self._writer} cannot go on"
                " with it; send the prompt again"
            )

    def replay(self, call: int) -> list[Entry]:
        """The call's chunks from earlier leases."""
        return [entry for entry in self._past if entry.call == call]

    def records(self) -> list[Entry]:
        """A custom task's entries from earlier leases."""
        return list(self._past)

    def sign(self, call: int, digest: str) -> None:
        """Store a digest of the call's arguments with its next entry, for a replay to compare."""
        self._digests[call] = digest

    def record(self, call: CallRecord, text: str = "", **fields: Any) -> Entry:
        """Append an entry of a custom task, and have it stored at once."""
        key = 0 if fields.get("visible") else 1, 0  # offsets count the answer's text apart from all else
        entry = self._open[key] = Entry(format=FORMAT, record=call, texts=[text] if text else [], **fields)
        entry.call, entry.offset = key[0], self._lengths[key][1]
        self.flush()
        return entry

    def add(self, call: int, chunk: Chunk, visible: bool, draft: bool = False) -> None:
        """Append tokens. Those of a `draft` are streamed, though they are no part of the answer."""
        key, is_read = (call, chunk.choice), self.streamed and (visible or draft)
        if (entry := self._open.get(key)) is None:
            if self._meter:
                self._meter.generated(key)
            position, offset = self._lengths[key]
            entry = self._open[key] = Entry(
                format=FORMAT,
                call=call,
                choice=chunk.choice,
                position=position,
                offset=offset,
                visible=visible,
                interval=self._interval,
                aside="draft" if draft else None,
                digest=self._digests.pop(call, ""),
            )
        entry.extend(chunk)
        if chunk.usage:  # a remote server may send several tokens as one
            self.charge(0, max(chunk.usage.completion_tokens - entry.position - len(entry.tokens), 0))
        if self.lease.alone or (is_read and chunk.finish):
            # A job suspected of killing workers stores each token at once: that clears it, or shows how far it got.
            self._seal(key)
        elif not is_read:
            # A lease's first token goes at once: the timeline tells when it came, and it counts as progress in a crash.
            if self._sealed or self.stored > len(self.lease.journal):
                return self._due(self, False)
            self._seal(key)
        elif len(entry.tokens) < self._interval:
            return None
        elif rest := len(entry.tokens) % self._interval:
            tail = Chunk(choice=entry.choice, tokens=entry.tokens[-rest:], texts=entry.texts[-rest:])
            tail.logprobs = entry.logprobs[-rest:]
            del entry.tokens[-rest:], entry.texts[-rest:], entry.logprobs[-rest:]
            self._seal(key)
            self.add(call, tail, visible, draft)
        else:
            self._seal(key)
        self._due(self, True)

    def charge(self, read: int, made: int = 0) -> None:
        """Count tokens against the job's tenant, with the next write. Those that `add` is given count by themselves."""
        self._served += self._quotas.served(self.lease.lane.tenant, read, made)
        self._owed += self._quotas.owed(self.lease.lane.tenant, read + made)

    def seal(self) -> None:
        """Close the open entries, so that whatever is added later is stored behind them."""
        for key in list(self._open):
            self._seal(key)

    def flush(self) -> None:
        """Have all its tokens stored now."""
        self.seal()
        if self._sealed:
            self._due(self, True)

    def set_streamed(self) -> None:
        if not self.streamed:
            self.streamed = True
            self.flush()

    async def flushed(self) -> int:
        """Wait until Redis has all its tokens. Returns the journal's length there."""
        self.flush()
        while self._sealed:
            await self.stored_so_far()
        return self.stored

    async def stored_so_far(self) -> None:
        """Wait until Redis has the entries that are sealed now."""
        length = self.stored + len(self._sealed)
        while self.stored < length:
            self._wrote = self._wrote or asyncio.Event()
            await self._wrote.wait()

    def finish(self, end: Result | str) -> None:
        """End with a result or with why it failed. A job that has a later stage goes on to that, with the result."""
        self.seal()
        if isinstance(end, Result):
            given = self.lease.job.given  # a spoken answer has the fingerprint of its text
            fingerprint = common_fingerprint([self._fingerprint, end.fingerprint, given.fingerprint if given else None])
            end = replace(end, fingerprint=fingerprint)
        self.end = end
        if isinstance(end, Result) and self.lease.job.then:
            stage, *later = self.lease.job.then
            job = replace(stage.job, given=end, then=later, journalled=self.stored + len(self._sealed))
            self.end = Stage(stage.lane, job)
        self._due(self, True)

    def unwritten(self) -> Write:
        return Write(self.lease, self.stored, list(self._sealed), self.end, self._served, self._owed)

    def written(self, write: Write) -> None:
        self.stored += len(write.entries)
        del self._sealed[: len(write.entries)]
        self._served -= write.served
        self._owed -= write.owed
        self.owed += write.owed
        if self._meter:
            self._meter.written(write)
        if self._wrote:
            self._wrote.set()
            self._wrote = None

    def _seal(self, key: tuple[int, int]) -> None:
        entry = self._open.pop(key)
        if self._empty:
            entry.writer, self._empty = self._writer, False
        if entry.visible in self._unsigned:
            self._unsigned.remove(entry.visible)
            entry.fingerprint = entry.fingerprint or self._fingerprint
        if entry.aside:
            entry.line = self.stored + len(self._sealed) + 1
        self._lengths[key] = entry.position + len(entry.tokens), entry.offset + len(entry.text)
        self._sealed.append(entry)
        self.charge(0, len(entry.tokens))


class JournalWriter:
    """Stores journals in Redis while the engine runs on. Whatever comes during one write goes with the next."""

    def __init__(self, broker: Broker, worker: str, over: Callable[[Lease], None], wrote: Callable[[], None]) -> None:
        """`over` is told of each job that has ended or whose write was refused, and `wrote` of each round trip."""
        self._broker, self._worker, self._over, self._wrote = broker, worker, over, wrote
        self._due: dict[Journal, None] = {}
        self._unread: dict[Journal, None] = {}
        self._writing: list[Journal] = []
        self._stir = asyncio.Event()

    def due(self, journal: Journal, urgent: bool) -> None:
        if urgent:
            self._due[journal] = None
            self._stir.set()
        else:
            if not self._unread:
                asyncio.get_running_loop().call_later(UNREAD_SECONDS, self._flush_unread)
            self._unread[journal] = None

    async def run(self) -> None:
        while True:
            await self._stir.wait()
            self._stir.clear()
            await persist(self.write)

    async def write(self) -> None:
        """Store what is due. Safe to repeat after it failed or was cancelled: Redis skips the entries that it has."""
        self._writing = list(dict.fromkeys([*self._writing, *self._due]))
        self._due.clear()
        writes = [journal.unwritten() for journal in self._writing]
        if not writes:
            return
        verdicts = await self._broker.write(self._worker, writes)
        journals, self._writing = self._writing, []
        for journal, write, verdict in zip(journals, writes, verdicts, strict=True):
            if verdict:
                journal.written(write)
            if write.end is not None or not verdict:
                self._over(write.lease)
            elif verdict is Verdict.STREAMED:
                journal.set_streamed()
        self._wrote()

    def _flush_unread(self) -> None:
        journals, self._unread = self._unread, {}
        for journal in journals:
            journal.flush()
