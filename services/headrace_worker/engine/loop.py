"""The engine thread that `paged` and `windowed` share: arrivals, aborts, delivery, and recovery from a failed step."""

import asyncio
import gc
import logging
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from headrace.messages import Card
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.interface import Delta, EngineError, Generation
from headrace_worker.engine.sampling.grammar import Grammars
from headrace_worker.engine.sequence import Inbox, Run

log = logging.getLogger(__name__)

_Order = tuple[Inbox, Generation | None]  # None aborts
_Orders = list[_Order] | Callable[[], None] | None  # a function is an errand, and None closes the engine
_Parcel = tuple[Inbox, list[Delta], Exception | None]
_FAILURES_BEFORE_ALONE = 2
_REST_SECONDS = 0.02


class ThreadedEngine(ABC):
    """Subclasses supply `admit`, `drop`, `step` and `reset`, which run on the engine thread alone."""

    def __init__(self, card: Card, tokenizer: Tokenizer) -> None:
        self.card = card
        self.tokenizer = tokenizer
        self.setup: dict[str, Any] = {}  # how it was loaded, for `headrace doctor`; the factory fills it in
        self.counts: Counter[str] = Counter()
        self.steps_by_size: Counter[int] = Counter()  # by how many sequences they ran
        self._busy_seconds = 0.0
        self._grammars = Grammars(card, tokenizer)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._unsent: list[_Order] = []
        self._orders: queue.SimpleQueue[_Orders] = queue.SimpleQueue()
        self._runs: dict[Inbox, Run] = {}
        self._admitted: set[Run] = set()
        self.hold_seconds = 0.0
        self._exchanged_at = self._released_at = 0.0
        self._exchanges = 0
        self.waiting = False  # the last step only waited for another thread, which is no progress
        self._idle = True
        self._closing = False
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    @abstractmethod
    def admit(self, run: Run) -> None:
        """Add the run's live branches to the batch, each with the tokens that it already has."""

    @abstractmethod
    def drop(self, run: Run) -> None:
        """Forget an admitted run that has no live branch left."""

    @abstractmethod
    def step(self) -> None:
        """Advance some branches. A long step calls `exchange` as it goes."""

    @abstractmethod
    def reset(self) -> None:
        """After a step raised: forget every run, and free caches."""

    def generate(self, generation: Generation) -> Inbox:
        self._loop = asyncio.get_running_loop()
        inbox = Inbox(lambda inbox: self._order(inbox, None))
        self._order(inbox, generation)
        return inbox

    def errand(self, work: Callable[[], None]) -> None:
        """From any thread: have the engine thread run this between two steps."""
        self._orders.put(work)

    def rest(self) -> None:
        """For a step with nothing to compute, until an order changes that."""
        with suppress(queue.Empty):
            self._obey(self._orders.get(timeout=_REST_SECONDS))

    def kv_cache_full(self, priority: int) -> bool:
        runs = list(self._runs.values())  # at once, since the engine thread changes them
        return any(run not in self._admitted and run.generation.priority <= priority for run in runs)

    def progress(self) -> int | None:
        return None if self._idle else self._exchanges

    def stepped(self, sequences: int, seconds: float) -> None:
        """Count one run of the model."""
        self.counts["steps"] += 1
        self.steps_by_size[sequences] += 1
        self._busy_seconds += seconds

    def figures(self) -> dict[str, Any]:
        work = {"busy_seconds": round(self._busy_seconds, 3), "steps_by_size": dict(self.steps_by_size)}
        return {"engine": self.card.engine, "setup": self.setup, **self.counts.copy(), **work}

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def exchange(self) -> None:
        """Take arrivals and aborts, deliver what was generated, and drop the runs that are over."""
        self._exchanges += not self.waiting
        parcels: list[_Parcel] = []
        while not self._orders.empty():
            self._obey(self._orders.get())
        # Storing and sending costs nearly as much for one token as for ten, on cores that the next step needs.
        # So tokens wait while another step like the last would still end in time. First and last ones never do.
        now = time.monotonic()
        release = (now - self._released_at) + (now - self._exchanged_at) >= self.hold_seconds
        self._exchanged_at = now
        if release:
            self._released_at = now
        for inbox, run in list(self._runs.items()):
            end = None if run.live else run.error or StopAsyncIteration()
            if end or run.urgent or (release and run.outbox):
                self.counts["tokens"] += len(run.outbox)
                parcels.append((inbox, run.outbox, end))
                run.outbox, run.urgent = [], False
            if end:
                del self._runs[inbox]
                if run in self._admitted:
                    self._admitted.remove(run)
                    self.drop(run)
        self._send(parcels)

    def _order(self, inbox: Inbox, generation: Generation | None) -> None:
        assert self._loop
        if not self._unsent:
            self._loop.call_soon(self._send_orders)
        self._unsent.append((inbox, generation))

    def _send_orders(self) -> None:
        self._orders.put(self._unsent)
        self._unsent = []

    def _send(self, parcels: list[_Parcel]) -> None:
        if parcels and self._loop:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(_deliver, parcels)

    def _obey(self, orders: _Orders) -> None:
        if callable(orders):
            return orders()
        if orders is None:
            self._closing = True
            for run in self._runs.values():
                run.error = EngineError("the engine was closed")
        for inbox, generation in orders or ():
            if generation is None:
                if inbox in self._runs:
                    self._runs[inbox].aborted = True
                continue
            try:
                self._runs[inbox] = Run(generation, self.card, self.tokenizer, self._grammars)
            except Exception as error:
                self._send([(inbox, [], _for_client(error))])

    def _work(self) -> None:
        while not self._closing:
            if not self._runs:
                self._idle = True
                orders = self._orders.get()
                self._idle = False
                self._obey(orders)
            failure = None
            try:
                self._admit_waiting()
                if self._admitted:
                    self.step()
            except Exception as error:
                failure = _for_client(error)
                self.counts["out_of_memory"] += _out_of_memory(error)
                log.warning("a step failed with %s", "no memory" if _out_of_memory(error) else type(error).__name__)
                log.debug("the cause of that failure", exc_info=True)  # its text may quote a prompt
            if failure:  # outside the handler, whose traceback keeps the step's tensors alive
                self._recover(failure)
            self.exchange()

    def _admit_waiting(self) -> None:
        if len(self._admitted) == len(self._runs):
            return
        runs = list(self._runs.values())
        suspects = [run for run in runs if run.failures >= _FAILURES_BEFORE_ALONE]
        for run in suspects[:1] or runs:
            if run not in self._admitted and run.live:
                self._admitted.add(run)
                self.admit(run)

    def _recover(self, failure: EngineError) -> None:
        """The batch is tried once more, and then its runs one at a time. Only a run that fails alone fails."""
        self.counts["failed_steps"] += 1
        for run in self._admitted:
            run.failures += 1
            if run.failures >= _FAILURES_BEFORE_ALONE and len(self._admitted) == 1:
                run.error = failure
        self._admitted.clear()
        gc.collect()
        self.reset()


def _deliver(parcels: list[_Parcel]) -> None:
    for inbox, deltas, end in parcels:
        inbox.deliver(deltas, end)


def _out_of_memory(error: Exception) -> bool:
    # torch reports the host's and MPS's as a plain RuntimeError.
    said = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in said or "can't allocate memory" in said


def _for_client(error: Exception) -> EngineError:
    if isinstance(error, EngineError):
        return error
    if _out_of_memory(error):
        return EngineError("the worker ran out of memory")
    return EngineError(f"the engine failed with {type(error).__name__}: {error}")
