"""Turns the deployment's running totals into rates and percentiles over time, as the dashboard's status.js does."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from headrace_cli.operate.report import Snapshot, is_unfinished, rows_done
from headrace_cli.terminal import Row

COUNTERS = ("completion_tokens", "prompt_tokens", "cached_tokens", "jobs")
HISTOGRAMS = ("interactive_first_token_seconds", "token_gap_seconds", "queue_wait_seconds")
_RATE_SECONDS = 6  # totals advance with heartbeats, so a shorter window would flicker
_LATENCY_SECONDS = 20
_PACE_SECONDS = 60
_KEPT_POINTS = 300


@dataclass(frozen=True)
class Point:
    rates: dict[str, float]
    medians: dict[str, float | None]
    tails: dict[str, float | None]  # the 95th percentile


class History:
    def __init__(self) -> None:
        self.points: deque[Point] = deque(maxlen=_KEPT_POINTS)
        self._samples: list[Row] = []
        self._progress: dict[str, list[tuple[float, int]]] = {}  # by batch: recent times, and the rows done by then

    def add(self, snapshot: Snapshot, time: float) -> None:
        self._add_totals(snapshot.overview["totals"])
        marks = {it["id"]: (time, rows_done(it)) for it in snapshot.batches if is_unfinished(it)}
        self._progress = {id: [*self._progress.get(id, ()), mark] for id, mark in marks.items()}
        for own in self._progress.values():
            while len(own) > 2 and time - own[0][0] > _PACE_SECONDS:
                del own[0]

    def seconds_left(self, batch: Row) -> float | None:
        if not (marks := self._progress.get(batch["id"])):
            return None
        (then, before), (now, done) = marks[0], marks[-1]
        return (batch["request_counts"]["total"] - done) * (now - then) / (done - before) if done > before else None

    def _add_totals(self, totals: Row) -> None:
        if self._samples and totals["time"] == self._samples[-1]["time"]:
            return
        if self._samples and not _follows(totals, self._samples[-1]):
            self._samples = []
        self._samples.append(totals)
        if len(self._samples) < 2:
            return
        base, oldest = self._before(_RATE_SECONDS), self._before(_LATENCY_SECONDS)
        del self._samples[: self._samples.index(oldest)]
        rates = {name: (totals[name] - base[name]) / (totals["time"] - base["time"]) for name in COUNTERS}

        def percentiles(share: float) -> dict[str, float | None]:
            return {name: _quantile(totals[name], oldest[name]["counts"], share) for name in HISTOGRAMS}

        self.points.append(Point(rates, percentiles(0.5), percentiles(0.95)))

    def _before(self, seconds: float) -> Row:
        """Return the latest sample that is at least this old, or else the oldest."""
        now = self._samples[-1]["time"]
        return next((it for it in reversed(self._samples) if now - it["time"] >= seconds), self._samples[0])


def _follows(totals: Row, last: Row) -> bool:
    """Whether these totals continue the last ones. They do not when they restart from an empty Redis."""

    def numbers(it: Row) -> list[float]:
        return [it["time"], *(it[name] for name in COUNTERS), *(n for name in HISTOGRAMS for n in it[name]["counts"])]

    after, before = numbers(totals), numbers(last)
    return len(after) == len(before) and all(new >= old for new, old in zip(after, before, strict=True))


def _quantile(histogram: Row, earlier: Sequence[int], share: float) -> float | None:
    """Estimate a quantile of what was counted since `earlier`, interpolating in its bucket as Prometheus does."""
    counts = [new - old for new, old in zip(histogram["counts"], earlier, strict=True)]
    rank, lower = share * sum(counts), 0.0
    if not rank:
        return None
    for upper, count in zip(histogram["bounds"], counts, strict=False):
        if rank <= count:
            return float(lower + (upper - lower) * rank / count)
        rank, lower = rank - count, upper
    return lower
