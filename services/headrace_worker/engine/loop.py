"""The engine of a local model: a thread that takes commands, steps its core, and sends back chunks of tokens."""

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
from functools import partial
from typing import Any, Final

from headrace.messages import Card, Chunk
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.compiling import Compiler
from headrace_worker.engine.interface import BATCH_SIZE, Dead, EngineError, Generation, Inbox, post
from headrace_worker.engine.paged.connector import KVConnector
from headrace_worker.engine.sampling.grammar import Grammar, Grammars
from headrace_worker.engine.sequence import SequenceGroup
from headrace_worker.engine.suspects import Suspects

log = logging.getLogger(__name__)

Command = Callable[[], None]  # runs on the engine's thread, between two steps
_OutputBatch = list[tuple[Inbox, list[Chunk], Exception | None]]

_REST_SECONDS = 0.02
# What a flush costs the worker, Redis and a gateway together, in processor time. It hardly depends on the tokens.
_FLUSH_SECONDS, _FLUSH_SECONDS_A_SEQUENCE = 0.0008, 0.0002
SPARE_CORES = 0.25  # that flushes may take where the model leaves a core free


class EngineCore(ABC):
    """Computes the tokens of the groups that it is given. Only the last three methods are for other threads."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.busy = False  # a step is in flight, so `step` has work even with no group
        self._steps_by_size: Counter[int] = Counter()
        self._busy_seconds = 0.0

    @abstractmethod
    def add(self, group: SequenceGroup) -> None:
        """Add the group's live sequences to the batch, each with the tokens that it already has."""

    @abstractmethod
    def remove(self, group: SequenceGroup) -> None:
        """Forget a group that has no live sequence left."""

    @abstractmethod
    def step(self, exchange: Command) -> bool:
        """Advance some sequences. False if none can until a command comes. A long step calls `exchange` as it goes."""

    @abstractmethod
    def reset(self) -> None:
        """Forget every group and free the caches, after a step has raised."""

    def connect(self, send: Callable[[Command], None]) -> KVConnector | None:
        """Return what moves its KV pages to and from other workers, or None if they cannot move."""
        return None

    def close(self) -> None:  # noqa: B027
        """Free what it holds, once the thread has ended."""

    def count_step(self, sequences: int, seconds: float) -> None:
        self.counts["steps"] += 1
        self._steps_by_size[sequences] += 1
        self._busy_seconds += seconds

    @abstractmethod
    def progress(self) -> int:
        """A number that keeps changing while it works, also within a slow step."""

    def kv_cache_full(self, priority: int) -> bool:
        return False

    def figures(self) -> dict[str, Any]:
        work = {"busy_seconds": round(self._busy_seconds, 3), "steps_by_size": dict(self._steps_by_size)}
        return {**self.counts.copy(), **work}


class _Pace:
    """Spaces flushes so that they take no more than `spare_cores`, and at most `hold_seconds` apart."""

    def __init__(self, hold_seconds: float, spare_cores: float) -> None:
        self.sequences = 0
        self._hold_seconds, self._spare_cores = hold_seconds, spare_cores
        self._asked_at = self._flushed_at = time.monotonic()

    def is_due(self) -> bool:
        """Whether to flush after this step. Not while another as long would end within the tokens' longest wait."""
        cost = _FLUSH_SECONDS + _FLUSH_SECONDS_A_SEQUENCE * self.sequences
        now = time.monotonic()
        step, self._asked_at = now - self._asked_at, now
        if now - self._flushed_at + step < min(self._hold_seconds, cost / self._spare_cores):
            return False
        self._flushed_at = now
        return True


class EngineLoop:
    """Steps an EngineCore on its own thread. The event loop sends it commands, and gets chunks back in inboxes."""

    capabilities: Final = ("generate",)
    batch_size = BATCH_SIZE

    def __init__(
        self,
        card: Card,
        tokenizer: Tokenizer,
        core: EngineCore,
        hold_seconds: float = 0,
        spare_cores: float = SPARE_CORES,
    ) -> None:
        """Tokens wait for others, at most `hold_seconds`, so that sending them takes no more than `spare_cores`."""
        self.card, self.tokenizer, self.core = card, tokenizer, core
        self.setup: dict[str, Any] = {}  # how it was loaded, for `headrace doctor`
        self._compiler = Compiler(Grammars(card, tokenizer))
        self._commands: queue.SimpleQueue[list[Command]] = queue.SimpleQueue()
        self.connector = core.connect(lambda command: self._commands.put([command]))
        # The event loop's side.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._unsent: list[Command] = []
        self._compiling: dict[Inbox, asyncio.Future[Grammar]] = {}
        # The thread's side.
        self._groups: dict[Inbox, SequenceGroup] = {}
        self._waiting: dict[SequenceGroup, None] = {}  # the core does not have them
        self._urgent: dict[SequenceGroup, None] = {}
        self._suspects = Suspects()
        self._streamed: dict[SequenceGroup, None] = {}  # they have a pace of their own, which bulk work cannot slow
        self._pace, self._streams_pace = _Pace(hold_seconds, spare_cores), _Pace(hold_seconds, spare_cores)
        self._idle, self._closing = True, False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def generate(self, generation: Generation) -> Inbox:
        self._loop = asyncio.get_running_loop()
        inbox = Inbox(self._close)
        if generation.sampling.grammar:
            compiling = self._compiling[inbox] = self._compiler.compile(generation)
            compiling.add_done_callback(partial(self._compiled, inbox, generation))
        else:
            self._send(partial(self._start, inbox, generation, None))
        return inbox

    def kv_cache_full(self, priority: int) -> bool:
        waiting = list(self._waiting)  # in one go, since the engine's thread changes it
        return self.core.kv_cache_full(priority) or any(group.generation.priority <= priority for group in waiting)

    def progress(self) -> int | None:
        if not (self._thread.is_alive() or self._closing):
            raise Dead("the engine could not recover from a failed step")
        return None if self._idle else self.core.progress()

    def figures(self) -> dict[str, Any]:
        return {"engine": self.card.engine, "setup": self.setup, **self.core.figures()}

    def close(self) -> None:
        self._compiler.close()
        self._commands.put([self._stop])
        self._thread.join()
        self.core.close()

    def _compiled(self, inbox: Inbox, generation: Generation, grammar: asyncio.Future[Grammar]) -> None:
        if not self._compiling.pop(inbox, None):  # it was aborted
            return
        if error := EngineError("the engine was closed") if grammar.cancelled() else grammar.exception():
            inbox.deliver([], _for_client(error))
        else:
            self._send(partial(self._start, inbox, generation, grammar.result()))

    def _close(self, inbox: Inbox) -> None:
        if compiling := self._compiling.pop(inbox, None):
            compiling.cancel()
        else:
            self._send(partial(self._abort, inbox))

    def _send(self, command: Command) -> None:
        """Queue a command with the others of this turn of the event loop, so that they start in the same step."""

        def send_all() -> None:
            self._commands.put(self._unsent)
            self._unsent = []

        assert self._loop
        if not self._unsent:
            self._loop.call_soon(send_all)
        self._unsent.append(command)

    def _run(self) -> None:
        while not self._closing:
            if not (self._groups or self.core.busy):
                self._idle = True
                commands = self._commands.get()
                self._idle = False
                _obey(commands)
            if failure := self._step():  # recovery waits until here, since a traceback keeps the step's tensors alive
                self._recover(failure)
            self._exchange()

    def _step(self) -> EngineError | None:
        try:
            self._admit()
            if (len(self._groups) > len(self._waiting) or self.core.busy) and not self.core.step(self._in_mid_step):
                with suppress(queue.Empty):
                    _obey(self._commands.get(timeout=_REST_SECONDS))
        except Exception as error:
            self.core.counts["out_of_memory"] += _out_of_memory(error)
            log.warning("a step failed with %s", "no memory" if _out_of_memory(error) else type(error).__name__)
            log.debug("the cause of that failure", exc_info=True)  # its text may quote a prompt
            return _for_client(error)
        return None

    def _exchange(self) -> None:
        """Obey the commands that have come, and send the tokens that are due and the end of each group that is over."""
        while not self._commands.empty():
            _obey(self._commands.get())
        outputs: _OutputBatch = []
        for group in self._due():
            try:
                chunks = group.take_chunks()
            except Exception as error:  # in detokenizing, which fails this group alone
                chunks = []
                group.end(_for_client(error))
            end = None if group.unfinished else group.error or StopAsyncIteration()
            if chunks or end:
                outputs.append((group.inbox, chunks, end))
            if end:
                self._forget(group)
        self._urgent.clear()
        self._deliver(outputs)

    def _in_mid_step(self) -> None:
        self._exchange()
        self._admit()

    def _due(self) -> dict[SequenceGroup, None]:
        """Find the groups whose tokens go out now: the urgent ones, and those whose pace calls for a flush."""
        due = self._urgent | self._streamed if self._streams_pace.is_due() else self._urgent.copy()
        for group in self._groups.values() if self._pace.is_due() else ():
            self._note_if_streamed(group)  # a reader may have come since it started
            if group not in self._streamed:
                due[group] = None
        return due

    def _note_if_streamed(self, group: SequenceGroup) -> None:
        if group not in self._streamed and group.generation.is_streamed():
            self._streamed[group] = None
            self._streams_pace.sequences += len(group.sequences)

    def _deliver(self, outputs: _OutputBatch) -> None:
        def deliver() -> None:
            for inbox, chunks, end in outputs:
                inbox.deliver(chunks, end)

        if outputs and self._loop:
            post(self._loop, deliver)

    def _start(self, inbox: Inbox, generation: Generation, grammar: Grammar | None) -> None:
        try:
            group = SequenceGroup(generation, inbox, self.card, self.tokenizer, grammar, self._urgent.setdefault)
        except Exception as error:
            return self._deliver([(inbox, [], _for_client(error))])
        self._groups[inbox], self._waiting[group] = group, None
        self._pace.sequences += len(group.sequences)
        self._note_if_streamed(group)

    def _abort(self, inbox: Inbox) -> None:
        if inbox in self._groups:
            self._groups[inbox].end()

    def _stop(self) -> None:
        self._closing = True
        for group in self._groups.values():
            group.end(EngineError("the engine was closed"))

    def _admit(self) -> None:
        """Give the waiting groups to the core. After a failed step, suspects go one at a time."""
        for group in [suspect] if (suspect := self._suspects.next_to_try()) else list(self._waiting):
            if group in self._waiting and group.unfinished:
                del self._waiting[group]
                self.core.add(group)

    def _forget(self, group: SequenceGroup) -> None:
        del self._groups[group.inbox]
        self._suspects.forget(group)
        self._pace.sequences -= len(group.sequences)
        if group in self._streamed:
            del self._streamed[group]
            self._streams_pace.sequences -= len(group.sequences)
        if group in self._waiting:
            del self._waiting[group]
        else:
            self.core.remove(group)
        group.sequences = []  # breaking the reference cycle frees their grammars now

    def _recover(self, failure: EngineError) -> None:
        """Try the batch once more, and then its groups one at a time. Only a group that fails alone fails."""
        self.core.counts["failed_steps"] += 1
        batch = [group for group in self._groups.values() if group not in self._waiting]
        if (culprit := self._suspects.blame(batch)) and culprit.unfinished:
            culprit.end(failure)
        self._waiting = dict.fromkeys(self._groups.values())
        gc.collect()
        self.core.reset()


def _obey(commands: list[Command]) -> None:
    for command in commands:
        command()


def _out_of_memory(error: BaseException) -> bool:
    # torch reports a lack of the host's memory, and of MPS's, as a plain RuntimeError.
    said = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in said or "can't allocate memory" in said


def _for_client(error: BaseException) -> EngineError:
    if isinstance(error, EngineError):
        return error
    if _out_of_memory(error):
        return EngineError("the worker ran out of memory")
    return EngineError(f"the engine failed with {type(error).__name__}: {error}")
