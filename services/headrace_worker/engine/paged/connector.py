"""Where a job's pages leave an engine and enter another's prefix cache.

The engine thread does the accounting, between steps. The bytes are copied on other threads, from and to pages that
are pinned meanwhile, so no step waits for them.
"""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.messages import Load
from headrace_worker.engine.interface import Label, MoveError
from headrace_worker.engine.paged.pool import PagePool, hash_of
from headrace_worker.engine.paged.runner import PAGE, ModelRunner
from headrace_worker.engine.paged.scheduler import Plan, Scheduler, Sequence
from headrace_worker.engine.sequence import Branch

_LONG_PROMPT = 256  # tokens; a shorter one is not worth sending layer by layer


class Cargo(NamedTuple):
    """What is new of a job that is leaving."""

    pages: dict[Label, int]
    sequences: int
    ahead: int  # pages that are yet to come, of the tokens that it has now
    final: bool = False  # it has stopped, and its tokens have been delivered
    layers_stored: Callable[[], int] | None = None  # for pages that the step under way is writing


@dataclass(eq=False)
class _Stay:
    """Pages that are pinned for a move."""

    port: "Port"
    job: str
    pinned: list[int] = field(default_factory=list)
    open: bool = True
    lock: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def copying(self) -> Iterator[ModelRunner]:
        with self.lock:
            if not self.open:
                raise MoveError("the engine has taken the pages back")
            yield self.port.model

    def release(self, pool: PagePool) -> None:
        with self.lock:
            self.open = False
        pool.release(self.pinned)
        self.pinned = []


@dataclass(eq=False)
class Departure(_Stay):
    cargo: asyncio.Queue[Cargo] = field(default_factory=asyncio.Queue)
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    after_prompt: bool = True  # or else it also leaves while it waits for pages
    stopping: bool = False  # set it, and the job stops as soon as a step leaves it with no prompt half read
    stopped: list[Sequence] = field(default_factory=list)
    begun: bool = False
    reported: set[bytes] = field(default_factory=set)

    def read(self, pages: list[int], layers: range) -> memoryview:
        with self.copying() as model:
            return model.export_pages(pages, layers)

    def close(self, resume: bool) -> None:
        self.port.errand(lambda: self.port.end_departure(self, resume))


@dataclass(eq=False)
class Arrival(_Stay):
    spare: list[int] = field(default_factory=list)
    places: dict[Label, int] = field(default_factory=dict)

    async def reserve(self, labels: list[Label], spare: int) -> list[bool] | None:
        """Which of these pages the cache lacks. With room for those and `spare` more, or else None."""
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[list[bool] | None] = loop.create_future()

        def reply(lacking: list[bool] | None) -> None:
            if not answer.cancelled():
                answer.set_result(lacking)

        self.port.errand(lambda: _post(loop, reply, self.port.reserve(self, labels, spare)))
        return await answer

    def write(self, labels: list[Label], layers: range, data: bytes) -> None:
        """With their last layer the pages enter the cache."""
        with self.copying() as model:
            new = [label for label in labels if label not in self.places]
            if len(new) > len(self.spare):
                raise MoveError("more pages came than were reserved")
            self.places |= {label: self.spare.pop() for label in new}
            model.import_pages([self.places[label] for label in labels], layers, data)
        if layers.stop == model.layers:
            self.port.errand(lambda: self.port.publish(self, labels))

    def close(self) -> None:
        self.port.errand(lambda: self.port.end_arrival(self))


class Port:
    """`depart`, `arrive` and `load` are for the event loop. All else runs on the engine thread."""

    def __init__(
        self,
        model: ModelRunner,
        scheduler: Callable[[], Scheduler],
        branches: Callable[[], Iterable[tuple[Sequence, Branch]]],
        errand: Callable[[Callable[[], None]], None],
    ) -> None:
        self.model = model
        self.errand = errand
        self._scheduler = scheduler
        self._branches = branches
        self._departures: list[Departure] = []
        self._arrivals: list[Arrival] = []
        self._unsent: list[tuple[Departure, Cargo]] = []

    def depart(self, job: str, after_prompt: bool) -> Departure:
        departure = Departure(self, job, after_prompt=after_prompt)
        self.errand(lambda: self._departures.append(departure))
        return departure

    def arrive(self, job: str) -> Arrival:
        arrival = Arrival(self, job)
        self.errand(lambda: self._arrivals.append(arrival))
        return arrival

    def load(self) -> Load:
        return self._scheduler().load()

    def reserve(self, arrival: Arrival, labels: list[Label], spare: int) -> list[bool] | None:
        scheduler = self._scheduler()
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
            self._scheduler().pool.publish(arrival.places[label], *label)

    def welcome(self, job: str) -> bool:
        """Unpin what was brought for the job, which is about to find it in the cache. True if it has just moved."""
        arrivals = [arrival for arrival in self._arrivals if arrival.job == job]
        for arrival in arrivals:
            self.end_arrival(arrival)
        return bool(arrivals)

    def end_arrival(self, arrival: Arrival) -> None:
        if arrival in self._arrivals:
            self._arrivals.remove(arrival)
            arrival.release(self._scheduler().pool)

    def end_departure(self, departure: Departure, resume: bool) -> None:
        if departure in self._departures:
            self._departures.remove(departure)
            departure.release(self._scheduler().pool)
            for sequence in departure.stopped:
                sequence.paused = not resume

    def reset(self) -> None:
        """Before the pool is replaced. Moves under way fail at their next copy."""
        for stay in (*self._departures, *self._arrivals):
            stay.release(self._scheduler().pool)
        self._arrivals.clear()

    def before_step(self, plan: Plan) -> None:
        """Tell of a job that begins, and of the pages that the last chunk of a long prompt is about to fill."""
        for departure, sequences in self._leaving():
            last = {
                it: len(it.tokens)
                for it in sequences
                if it.computed + PAGE < it.computed + plan.counts.get(it, 0) == len(it.tokens) >= _LONG_PROMPT
            }
            if last:
                self._report(departure, sequences, last, mark=self.model.progress())
            elif not departure.begun and any(it in plan.counts for it in sequences):
                self._report(departure, sequences, {})
        self.send()

    def after_step(self) -> None:
        for departure, sequences in self._leaving():
            streams = [it for it, branch in sequences.items() if branch.tokens and it.computed + 1 == len(it.tokens)]
            waiting = [it for it in sequences if not it.pages and not departure.after_prompt]
            if departure.stopping and len(streams) + len(waiting) == len(sequences):
                departure.stopped = list(sequences)
                for sequence, branch in sequences.items():
                    sequence.paused = branch.run.urgent = True
            if departure.begun or streams or waiting:
                self._report(departure, sequences, {it: it.computed for it in sequences})

    def send(self) -> None:
        """After the tokens, so that a job which has stopped has them all by the time that it is told."""
        for departure, cargo in self._unsent:
            _post(departure.loop, departure.cargo.put_nowait, cargo)
        self._unsent.clear()

    def _leaving(self) -> list[tuple[Departure, dict[Sequence, Branch]]]:
        if not self._departures:
            return []
        jobs: dict[str, dict[Sequence, Branch]] = defaultdict(dict)
        for sequence, branch in self._branches():
            jobs[branch.run.generation.job][sequence] = branch
        return [(it, jobs[it.job]) for it in self._departures if it.job in jobs and not it.stopped]

    def _report(
        self,
        departure: Departure,
        sequences: dict[Sequence, Branch],
        computed: dict[Sequence, int],
        mark: int | None = None,
    ) -> None:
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
            self._scheduler().pool.share(list(pages.values()))
            departure.pinned += pages.values()
            ahead = sum((len(it.tokens) - computed.get(it, 0)) // PAGE for it in sequences)
            stored = None if mark is None else lambda: self.model.layers_since(mark)
            self._unsent.append((departure, Cargo(pages, len(sequences), ahead, final, stored)))


def _post(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *arguments: object) -> None:
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(callback, *arguments)
