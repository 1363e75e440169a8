"""The KV connector: where a job's pages leave an engine, and enter another's prefix cache.

The engine thread does the accounting, between steps. The bytes are copied on other threads, from and to pages that
are pinned meanwhile, so no step waits for them.
"""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.messages import Load
from headrace_worker.engine.interface import Label, MoveError, post
from headrace_worker.engine.paged.pool import PagePool, hash_of
from headrace_worker.engine.paged.runner import PAGE, ModelRunner
from headrace_worker.engine.paged.scheduler import Plan, Scheduler
from headrace_worker.engine.sequence import Sequence

_LONG_PROMPT = 256  # tokens; a shorter one is not worth sending layer by layer


class PageBatch(NamedTuple):
    """The pages of a departing job that have filled since the last batch."""

    pages: dict[Label, int]
    sequences: int
    ahead: int  # pages that are yet to come, of the tokens that it has now
    final: bool = False  # it has stopped, and its tokens have been delivered
    layers_stored: Callable[[], int] | None = None  # for pages that the step under way is writing


@dataclass(eq=False)
class _Pin:
    """Pages that are pinned for a move."""

    connector: "KVConnector"
    job: str
    pinned: list[int] = field(default_factory=list)
    open: bool = True
    lock: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def copying(self) -> Iterator[ModelRunner]:
        with self.lock:
            if not self.open:
                raise MoveError("the engine has taken the pages back")
            yield self.connector.runner

    def release(self, pool: PagePool) -> None:
        with self.lock:
            self.open = False
        pool.release(self.pinned)
        self.pinned = []


@dataclass(eq=False)
class Departure(_Pin):
    """The sending end of a move."""

    batches: asyncio.Queue[PageBatch] = field(default_factory=asyncio.Queue)
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    after_prompt: bool = True  # or else it also leaves while it waits for pages
    stopping: bool = False  # set it, and the job stops as soon as a step leaves it with no prompt half read
    stopped: list[Sequence] = field(default_factory=list)
    begun: bool = False
    reported: set[bytes] = field(default_factory=set)

    def read(self, pages: list[int], layers: range) -> memoryview:
        with self.copying() as runner:
            return runner.export_pages(pages, layers)

    def close(self, resume: bool) -> None:
        self.connector.send(lambda: self.connector.end_departure(self, resume))


@dataclass(eq=False)
class Arrival(_Pin):
    """The receiving end of a move."""

    spare: list[int] = field(default_factory=list)
    places: dict[Label, int] = field(default_factory=dict)

    async def reserve(self, labels: list[Label], spare: int) -> list[bool] | None:
        """Pin room for these pages and `spare` more. Returns which the cache lacks, or None if there is no room."""
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[list[bool] | None] = loop.create_future()

        def reply(lacking: list[bool] | None) -> None:
            if not answer.cancelled():
                answer.set_result(lacking)

        self.connector.send(lambda: post(loop, reply, self.connector.reserve(self, labels, spare)))
        return await answer

    def write(self, labels: list[Label], layers: range, data: bytes) -> None:
        """Copy these layers of pages in. With their last layer, the pages enter the prefix cache."""
        with self.copying() as runner:
            new = [label for label in labels if label not in self.places]
            if len(new) > len(self.spare):
                raise MoveError("more pages came than were reserved")
            self.places |= {label: self.spare.pop() for label in new}
            runner.import_pages([self.places[label] for label in labels], layers, data)
        if layers.stop == runner.layers:
            self.connector.send(lambda: self.connector.publish(self, labels))

    def close(self) -> None:
        self.connector.send(lambda: self.connector.end_arrival(self))


class KVConnector:
    """Moves jobs' pages out of an engine and into it.

    `depart`, `arrive` and `load` are for the event loop, and all else runs on the engine's thread.
    """

    send: Callable[[Callable[[], None]], None]  # has the engine's thread run a command

    def __init__(self, runner: ModelRunner, scheduler: Scheduler[Sequence]) -> None:
        self.runner = runner
        self.departures: list[Departure] = []
        self._scheduler = scheduler
        self._arrivals: list[Arrival] = []

    def depart(self, job: str, after_prompt: bool) -> Departure:
        departure = Departure(self, job, after_prompt=after_prompt)
        self.send(lambda: self.departures.append(departure))
        return departure

    def arrive(self, job: str) -> Arrival:
        arrival = Arrival(self, job)
        self.send(lambda: self._arrivals.append(arrival))
        return arrival

    def load(self) -> Load:
        return self._scheduler.load()

    def reserve(self, arrival: Arrival, labels: list[Label], spare: int) -> list[bool] | None:
        scheduler = self._scheduler
        pool = scheduler.pool
        found = [pool.find(hash_of(*label)) for label in labels]
        cached = [page for page in found if page is not None]
        blank = max(0, len(found) - len(cached) + spare - len(arrival.spare))
        if not (arrival.open and scheduler.can_spare(blank + sum(not pool.in_use(page) for page in cached))):
            return None
        pool.share(cached)
        reserved = [pool.allocate() for _ in range(blank)]
        arrival.spare += reserved
        arrival.pinned += cached + reserved
        return [page is None for page in found]

    def publish(self, arrival: Arrival, labels: list[Label]) -> None:
        for label in labels if arrival.open else ():
            self._scheduler.pool.publish(arrival.places[label], *label)

    def claim(self, job: str) -> bool:
        """Unpin what was brought for the job, which is about to find it in the cache. True if it has just moved."""
        arrivals = [arrival for arrival in self._arrivals if arrival.job == job]
        for arrival in arrivals:
            self.end_arrival(arrival)
        return bool(arrivals)

    def end_arrival(self, arrival: Arrival) -> None:
        if arrival in self._arrivals:
            self._arrivals.remove(arrival)
            arrival.release(self._scheduler.pool)

    def end_departure(self, departure: Departure, resume: bool) -> None:
        if departure in self.departures:
            self.departures.remove(departure)
            departure.release(self._scheduler.pool)
            for sequence in departure.stopped:
                sequence.paused = not resume

    def reset(self) -> None:
        """Unpin everything, before the pool is replaced. Moves under way fail at their next copy."""
        for pin in (*self.departures, *self._arrivals):
            pin.release(self._scheduler.pool)
        self._arrivals.clear()

    def before_step(self, plan: Plan[Sequence]) -> None:
        """Tell of a job that begins, and of the pages that the last chunk of a long prompt is about to fill."""
        for departure, sequences in self._leaving():
            last = {
                it: len(it.tokens)
                for it in sequences
                if it.computed + PAGE < it.computed + plan.counts.get(it, 0) == len(it.tokens) >= _LONG_PROMPT
            }
            if last:
                self._report(departure, sequences, last, mark=self.runner.progress())
            elif not departure.begun and any(it in plan.counts for it in sequences):
                self._report(departure, sequences, {})

    def after_step(self) -> None:
        """Tell of the pages that have filled, and stop the jobs that are ready to go. No step may be in flight."""
        for departure, sequences in self._leaving():
            streams = [it for it in sequences if it.generated and it.computed + 1 == len(it.tokens)]
            waiting = [it for it in sequences if not it.pages and not departure.after_prompt]
            if departure.stopping and len({*streams, *waiting}) == len(sequences):
                departure.stopped = sequences
                for sequence in sequences:
                    sequence.paused = True
                # The job has to have all its tokens by the time that it hears that it has stopped.
                for group in {it.group for it in sequences}:
                    post(departure.loop, group.inbox.deliver, group.take_chunks())
            if departure.begun or streams or waiting:
                self._report(departure, sequences, {it: it.computed for it in sequences})

    def _leaving(self) -> list[tuple[Departure, list[Sequence]]]:
        if not self.departures:
            return []
        jobs: dict[str, list[Sequence]] = defaultdict(list)
        for sequence in self._scheduler.sequences:
            jobs[sequence.group.generation.job].append(sequence)
        return [(it, jobs[it.job]) for it in self.departures if it.job in jobs and not it.stopped]

    def _report(
        self, departure: Departure, sequences: list[Sequence], computed: dict[Sequence, int], mark: int | None = None
    ) -> None:
        """Pin the pages that are new within each sequence's `computed` tokens, and hand them to the sender."""
        final, pages = bool(departure.stopped), {}
        for sequence, end in computed.items() if departure.open else ():
            first = end // PAGE
            while first and sequence.hashes[first] not in departure.reported:
                first -= 1
            departure.reported.update(sequence.hashes[first + 1 : end // PAGE + 1])
            for index in range(first, -(-end // PAGE) if final else end // PAGE):
                tokens = sequence.tokens[index * PAGE : min((index + 1) * PAGE, end)]
                pages[Label(sequence.hashes[index], tuple(tokens))] = sequence.pages[index]
        if pages or final or not departure.begun:
            departure.begun = True
            self._scheduler.pool.share(list(pages.values()))
            departure.pinned += pages.values()
            ahead = sum((len(it.tokens) - computed.get(it, 0)) // PAGE for it in sequences)
            stored = None if mark is None else lambda: self.runner.layers_since(mark)
            post(departure.loop, departure.batches.put_nowait, PageBatch(pages, len(sequences), ahead, final, stored))
