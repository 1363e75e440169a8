"""What a worker adds to the deployment's metrics."""

import time
from collections.abc import Mapping
from typing import Any

from headrace.broker.records import Lease, Write
from headrace.messages import Result, Stage
from headrace.observability.metrics import catalog
from headrace.observability.metrics.counts import Counts, Histogram
from headrace.registry import text_tasks

# The running counts among a worker's figures.
_FIGURES = {
    "busy_seconds": catalog.BUSY,
    "computed_tokens": catalog.COMPUTED_TOKENS,
    "preemptions": catalog.PREEMPTIONS,
    "failed_steps": catalog.FAILED_STEPS,
    "out_of_memory": catalog.OUT_OF_MEMORY,
    "failed_moves": catalog.FAILED_MOVES,
    "upstream_retries": catalog.UPSTREAM_RETRIES,
}


class Meters:
    def __init__(self, counts: Counts, model: str) -> None:
        self._counts, self._model = counts, model
        self._lanes: dict[tuple[str, str, str], _LaneMeters] = {}
        self._batch_size = Histogram(counts, catalog.BATCH_SIZE, model)
        self._series = {figure: metric.series(model) for figure, metric in _FIGURES.items()}
        self._seen: dict[str | int, float] = {}

    def job(self, lease: Lease) -> "JobMeter":
        labels = lease.lane.task, lease.lane.model, lease.lane.priority
        if labels not in self._lanes:
            self._lanes[labels] = _LaneMeters(self._counts, labels)
        return JobMeter(lease, self._lanes[labels])

    def read(self, figures: Mapping[str, Any]) -> None:
        """Count what an engine has done since the last time."""
        running = {series: figures[figure] for figure, series in self._series.items() if figure in figures}
        for source, drafts in figures.get("speculation", {}).items():
            running[catalog.DRAFT_TOKENS.series(self._model, source)] = drafts["proposed"]
            running[catalog.ACCEPTED_DRAFT_TOKENS.series(self._model, source)] = drafts["accepted"]
        for series, amount in running.items():
            if growth := self._growth(series, amount):
                self._counts.new[series] += growth
        for size, steps in figures.get("steps_by_size", {}).items():
            if growth := self._growth(size, steps):
                self._batch_size.observe(size, int(growth))

    def _growth(self, key: str | int, amount: float) -> float:
        """Return how much a figure has grown. Another thread changes figures, so one may seem to fall for a moment."""
        seen = self._seen.get(key, 0)
        self._seen[key] = max(seen, amount)
        return max(amount - seen, 0)


class _LaneMeters:
    def __init__(self, counts: Counts, labels: tuple[str, str, str]) -> None:
        self.new = counts.new
        self.queue_wait = Histogram(counts, catalog.QUEUE_WAIT, *labels)
        self.first_token = Histogram(counts, catalog.FIRST_TOKEN, *labels)
        self.job_time = Histogram(counts, catalog.JOB_TIME, *labels)
        # A recording's tokens come a stretch at a time.
        self.token_gap = Histogram(counts, catalog.TOKEN_GAP, *labels) if labels[0] in text_tasks() else None
        self.prompt_tokens = catalog.PROMPT_TOKENS.series(*labels)
        self.cached_tokens = catalog.CACHED_TOKENS.series(*labels)
        self.completion_tokens = catalog.COMPLETION_TOKENS.series(*labels)


class JobMeter:
    """Measures one job. It counts only what Redis has accepted, so that work repeated after a crash counts once."""

    def __init__(self, lease: Lease, lane: _LaneMeters) -> None:
        self._lane = lane
        self._queued_at = time.monotonic() - lease.age  # the wait is Redis's figure, since machines' clocks differ
        past = lease.journal[lease.job.journalled :]
        self._tokens = sum(len(entry.tokens) for entry in past)
        self._first_is_due = not past
        self._began: dict[tuple[int, int], float] = {}  # by call and choice, its first token under this lease
        self._stored: dict[tuple[int, int], float] = {}
        if lease.fresh:
            lane.queue_wait.observe(lease.age)

    def generated(self, key: tuple[int, int]) -> None:
        if key not in self._began:
            self._began[key] = time.monotonic()

    def written(self, write: Write) -> None:
        now, lane = time.monotonic(), self._lane
        made: dict[tuple[int, int], int] = {}
        for entry in (it for it in write.entries if not it.record):
            key = entry.call, entry.choice
            made[key] = made.get(key, 0) + len(entry.tokens)
        if made and self._first_is_due:
            self._first_is_due = False
            lane.first_token.observe(min(self._began.values()) - self._queued_at)
        for key, tokens in made.items():
            self._tokens += tokens
            lane.new[lane.completion_tokens] += tokens
            # Tokens that travel together share the time since those before them.
            gaps, since = (tokens, self._stored[key]) if key in self._stored else (tokens - 1, self._began[key])
            self._stored[key] = now
            if gaps > 0 and lane.token_gap:
                lane.token_gap.observe((now - since) / gaps, gaps)
        result = write.end.job.given if isinstance(write.end, Stage) else write.end
        if isinstance(result, Result):
            lane.job_time.observe(now - self._queued_at)
            # Speech only passes on the usage of the stage before, and a custom task that of its calls.
            if write.lease.lane.model and write.lease.lane.task != "speech":
                lane.new[lane.prompt_tokens] += result.usage.prompt_tokens
                lane.new[lane.cached_tokens] += result.usage.cached_tokens
                # A remote server may send several tokens as one piece.
                lane.new[lane.completion_tokens] += max(result.usage.completion_tokens - self._tokens, 0)
