"""A simulated engine: the real scheduler and page pool, with a cost where the forward pass would be."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from headrace_planner.device import Device
from headrace_planner.simulation import Arrival, Clock, Outcome
from headrace_worker.engine.paged.pool import PagePool
from headrace_worker.engine.paged.runner import PAGE
from headrace_worker.engine.paged.scheduler import Scheduler
from headrace_worker.engine.paged.state import SequenceState

LONGEST_STRIDE = 32


@dataclass(eq=False, slots=True)
class Job:
    ref: str
    arrival: Arrival
    sequence: SequenceState
    made: int = 0
    last_token_at: float = 0.0
    moved_at: float | None = None


@dataclass(eq=False, slots=True)
class _Stride:
    """Steps that only decode have one plan until a sequence comes or goes, so several are one event."""

    counts: dict[SequenceState, int]
    start: float
    each: float  # seconds
    steps: int


class Engine:
    def __init__(self, device: Device, clock: Clock, outcome: Outcome, between: Callable[[list[Job]], None]) -> None:
        """`between` is called between steps, with the jobs that have just finished."""
        self.scheduler = Scheduler[SequenceState](PagePool(device.pages), device.step_tokens)
        self.jobs: dict[SequenceState, Job] = {}
        self.watched = False  # somebody needs `between` after every step
        self.on_plan: Callable[[dict[SequenceState, int]], None] = lambda counts: None
        self._costs, self._clock, self._outcome, self._between = device.costs, clock, outcome, between
        self._stride: _Stride | None = None
        self._awake = False

    def add(self, job: Job, wait: float = 0.0) -> None:
        self.jobs[job.sequence] = job
        self.scheduler.add(job.sequence)
        self.wake(wait)

    def remove(self, job: Job) -> None:
        """Drop a job. Call it only between steps."""
        del self.jobs[job.sequence]
        self.scheduler.remove(job.sequence)

    def wake(self, wait: float = 0.0) -> None:
        """Have it plan again: after `wait` if it is idle, and otherwise when the step under way ends."""
        if not self._awake:
            self._awake = True
            self._clock.at(self._clock.now + wait, self._begin)
        elif (old := self._stride) and (steps := math.floor((self._clock.now - old.start) / old.each) + 1) < old.steps:
            self._launch(_Stride(old.counts, old.start, old.each, steps))

    def _begin(self) -> None:
        counts = self.scheduler.plan().counts
        if not counts:
            self._awake = False
            return
        self.on_plan(counts)
        steps = self._repeats(counts)
        each = self._costs.of([(it.computed + (steps - 1) / 2, tokens) for it, tokens in counts.items()])
        self._launch(_Stride(counts, self._clock.now, each, steps))

    def _repeats(self, counts: dict[SequenceState, int]) -> int:
        """How many steps this plan is sure to hold for, if nothing arrives. It gets the pages for them."""
        if self.watched or any(it.computed + 1 < len(it.tokens) for it in counts):
            return 1
        pool = self.scheduler.pool
        left = min((job := self.jobs[it]).arrival.output - job.made for it in counts)
        steps = min(LONGEST_STRIDE, left, 1 + PAGE * (pool.available // len(counts)))
        for sequence in counts:
            while len(sequence.pages) * PAGE < sequence.computed + steps:
                sequence.pages.append(pool.allocate())
        return steps

    def _launch(self, stride: _Stride) -> None:
        self._stride = stride
        self._clock.at(stride.start + stride.steps * stride.each, partial(self._end, stride))

    def _end(self, stride: _Stride) -> None:
        if stride is not self._stride:  # it was cut short
            return
        self._stride = None
        outcome, now, steps = self._outcome, self._clock.now, stride.steps
        finished, steady = [], 0
        for sequence, tokens in stride.counts.items():
            yields = sequence.computed + tokens == len(sequence.tokens)
            if yields:
                sequence.tokens += sequence.tokens[:1] * steps
                job = self.jobs[sequence]
                if not job.made:
                    outcome.first[stride.start + stride.each - job.arrival.at] += 1
                elif job.last_token_at == stride.start:
                    steady += 1
                else:
                    outcome.gaps[stride.start + stride.each - job.last_token_at] += 1
                steady += steps - 1
                job.made, job.last_token_at = job.made + steps, now
                if job.made == job.arrival.output:
                    finished.append(job)
            self.scheduler.advance(sequence, tokens * steps)
        outcome.computed += sum(stride.counts.values()) * steps
        if steady:
            outcome.gaps[stride.each] += steady
        for job in finished:
            outcome.whole[now - job.arrival.at] += 1
            outcome.tokens += job.made
            self.remove(job)
        self._between(finished)
        self._begin()
