"""Turns running totals into the rates and percentiles that the dashboard and `status --watch` draw."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from headrace_gateway.openapi import Percentiles, Recent

Reading = Mapping[str, Any]  # the totals of /v1/status

COUNTERS = ("completion_tokens", "prompt_tokens", "cached_tokens", "jobs")
HISTOGRAMS = ("first_token_seconds", "interactive_first_token_seconds", "token_gap_seconds", "queue_wait_seconds")
_RATE_SECONDS = 6  # totals advance with heartbeats, so a shorter window would flicker
_LATENCY_SECONDS = 20
_SPACING_SECONDS = 0.5  # at least, between the readings that are kept, however many clients ask
_PACE_SECONDS = 60
_LEAST_PACE_SECONDS = 3  # rows are counted in bursts, so a shorter span would mislead
_FORGET_SECONDS = 600


class Window:
    """The latest readings of the totals. Only calls of /v1/status add any, so an unwatched gateway does no work."""

    def __init__(self) -> None:
        self._readings: list[Reading] = []
        self._recent: Recent | None = None

    def add(self, reading: Reading) -> Recent | None:
        """Compare a reading with those before it. After a silence longer than the window, the figures cover that."""
        last = self._readings[-1] if self._readings else None
        if last and abs(reading["time"] - last["time"]) < _SPACING_SECONDS:
            return self._recent
        if last and _follows(reading, last):
            kept = [it for it in self._readings if reading["time"] - it["time"] <= _LATENCY_SECONDS]
            self._readings, self._recent = [*kept, reading], _compare(reading, kept or [last])
        else:
            self._readings, self._recent = [reading], None
        return self._recent


class Paces:
    """How far each running batch was when it was last listed, which gives its rows a second."""

    def __init__(self) -> None:
        self._marks: OrderedDict[str, list[tuple[float, int]]] = OrderedDict()  # times and rows done; stalest first

    def add(self, batch: str, now: float, done: int) -> float | None:
        """Note a batch's progress, and return its pace over the last minute. None until it is seen to advance."""
        while self._marks and now - next(iter(self._marks.values()))[-1][0] > _FORGET_SECONDS:
            self._marks.popitem(last=False)
        earlier = self._marks.pop(batch, [])
        marks = self._marks[batch] = [it for it in earlier if now - it[0] <= _PACE_SECONDS] or earlier[-1:]
        if not marks or now - marks[-1][0] >= _SPACING_SECONDS:
            marks.append((now, done))
        seconds, gained = now - marks[0][0], done - marks[0][1]
        return gained / seconds if seconds >= _LEAST_PACE_SECONDS and gained > 0 else None


def _compare(now: Reading, earlier: list[Reading]) -> Recent:
    base = next((it for it in reversed(earlier) if now["time"] - it["time"] >= _RATE_SECONDS), earlier[0])
    seconds = now["time"] - base["time"]

    def percentiles(name: str) -> Percentiles:
        bounds = now[name]["bounds"]
        counts = [new - old for new, old in zip(now[name]["counts"], earlier[0][name]["counts"], strict=True)]
        return {"p50": _quantile(bounds, counts, 0.5), "p95": _quantile(bounds, counts, 0.95)}

    return {
        "time": now["time"],
        "seconds": seconds,
        "per_second": {name: (now[name] - base[name]) / seconds for name in COUNTERS},
        "percentiles": {name: percentiles(name) for name in HISTOGRAMS},
    }


def _follows(reading: Reading, last: Reading) -> bool:
    """Whether these totals continue the last ones. They do not when they restart from an empty Redis."""

    def numbers(it: Reading) -> list[float]:
        return [it["time"], *(it[name] for name in COUNTERS), *(n for name in HISTOGRAMS for n in it[name]["counts"])]

    return all(new >= old for new, old in zip(numbers(reading), numbers(last), strict=True))


def _quantile(bounds: list[float], counts: list[int], share: float) -> float | None:
    """Estimate a quantile, interpolating in its bucket as Prometheus does. None where nothing was counted."""
    rank, lower = share * sum(counts), 0.0
    if not rank:
        return None
    for upper, count in zip(bounds, counts, strict=False):
        if rank <= count:
            return lower + (upper - lower) * rank / count
        rank, lower = rank - count, upper
    return lower
