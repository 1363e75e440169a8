"""A job's journal on the worker: what was generated before, and what has yet to reach Redis."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator

from headrace.broker.records import Lease, Write
from headrace.messages import FORMAT, Entry, Result, Stage
from headrace_worker.engine.interface import Delta
from headrace_worker.meters import JobMeter
from headrace_worker.quotas import Quotas
from headrace_worker.stages import onward

_HIDDEN_INTERVAL = 16  # tokens an entry where no client reads them; a crash repeats at most so many
_EQUAL = Quotas()


class ForeignJournal(Exception):
    """Another kind of worker began this job's answer, and a client may have seen it."""


class Journal:
    def __init__(
        self,
        lease: Lease,
        writer: str,
        stream_interval: int,
        due: Callable[["Journal"], None],
        quotas: Quotas = _EQUAL,
        meter: JobMeter | None = None,
    ) -> None:
        self.lease = lease
        self.stored = len(lease.journal)
        self.end: Result | Stage | str | None = None
        self.owed = 0.0  # the seconds of its tenant's rate limit that Redis has counted under this lease
        self._writer = writer
        self._stream_interval = stream_interval
        self._due = due
        self._quotas = quotas
        self._meter = meter
        self._served = self._owed = 0.0  # not yet in Redis
        self._open: dict[tuple[int, int], Entry] = {}
        self._sealed: list[Entry] = []
        self._lengths: dict[tuple[int, int], tuple[int, int]] = defaultdict(lambda: (0, 0))  # tokens, characters
        self._fresh = True
        self._caught_up: asyncio.Event | None = None

        # Hidden work of another kind of worker is dropped, and the task starts again behind it.
        own = lease.journal[lease.job.journalled :]
        past = own[max((at for at, entry in enumerate(own) if entry.writer), default=0) :]
        self._past = past if past and past[0].writer == writer else []
        seen = not self._past and any(entry.visible for entry in past)
        self._foreign = (past[0].writer or "another kind of worker") if seen else None
        for entry in self._past:
            self._lengths[entry.call, entry.choice] = entry.position + len(entry.tokens), entry.offset + len(entry.text)

    @property
    def advanced(self) -> bool:
        """Whether Redis holds anything that was generated under this lease."""
        return self.stored > len(self.lease.journal)

    @property
    def tokens(self) -> int:
        """About as many as the engine holds for it."""
        return len(self.lease.job.tokens) + sum(tokens for tokens, _ in self._lengths.values())

    def check(self) -> None:
        if self._foreign:
            raise ForeignJournal(
                f"the answer was begun by {self._foreign}, no such worker is left, and {self._writer} cannot go on"
                " with it; send the prompt again"
            )

    def replay(self, call: int) -> Iterator[Delta]:
        """The call's deltas, as the engine once gave them."""
        for entry in self._past:
            if entry.call == call:
                last = len(entry.texts) - 1
                for at, text in enumerate(entry.texts):
                    yield Delta(
                        entry.choice,
                        entry.tokens[at] if at < len(entry.tokens) else None,
                        text,
                        entry.finish if at == last else None,
                        entry.logprobs[at] if at < len(entry.logprobs) else None,
                        entry.prompt_logprobs if at == 0 else [],
                        entry.cached_tokens if at == 0 else 0,
                        entry.usage if at == last else None,
                    )

    def add(self, call: int, delta: Delta, visible: bool) -> None:
        key = call, delta.choice
        entry = self._open.get(key)
        if entry is None:
            if self._meter:
                self._meter.generated(key)
            position, offset = self._lengths[key]
            entry = self._open[key] = Entry(
                format=FORMAT,
                call=call,
                choice=delta.choice,
                position=position,
                offset=offset,
                prompt_logprobs=delta.prompt_logprobs,
                cached_tokens=delta.cached_tokens,
                visible=visible,
            )
        if delta.token is not None:
            entry.tokens.append(delta.token)
        if delta.logprob:
            entry.logprobs.append(delta.logprob)
        entry.texts.append(delta.text)
        entry.finish, entry.usage = delta.finish, delta.usage
        if delta.usage:  # the tokens that came several to a delta
            self.charge(0, max(delta.usage.completion_tokens - entry.position - len(entry.tokens), 0))
        interval = self._stream_interval if visible else _HIDDEN_INTERVAL
        # A suspect's tokens do not wait: the first ends its time alone, and the last marks where it kills a worker.
        if delta.finish or len(entry.tokens) >= interval or self.lease.alone:
            self._seal(key)

    def charge(self, read: int, made: int = 0) -> None:
        """Count tokens against the job's tenant, with the next write. Those that `add` is given count by themselves."""
        self._served += self._quotas.served(self.lease.lane.tenant, read, made)
        self._owed += self._quotas.owed(self.lease.lane.tenant, read + made)

    def seal(self) -> None:
        """Queue all that is pending. A later call may depend on it, so it has to be stored first."""
        for key in list(self._open):
            self._seal(key)

    async def flushed(self) -> int:
        """Wait until Redis has all that is sealed. Returns the journal's length there."""
        if self._sealed:
            self._caught_up = asyncio.Event()
            await self._caught_up.wait()
        return self.stored

    def finish(self, end: Result | str) -> None:
        if isinstance(end, str) or self.lease.job.then:
            self.seal()
        self.end = end if isinstance(end, str) else onward(self.lease.job, end, self.stored + len(self._sealed))
        self._due(self)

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
        if self._caught_up and not self._sealed:
            self._caught_up.set()

    def _seal(self, key: tuple[int, int]) -> None:
        entry = self._open.pop(key)
        if self._fresh and not self._past:
            entry.writer = self._writer
        self._fresh = False
        self._lengths[key] = entry.position + len(entry.tokens), entry.offset + len(entry.text)
        self._sealed.append(entry)
        self.charge(0, len(entry.tokens))
        self._due(self)
