"""Fetches a deployment's status, and turns it into tables and into rates over time."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.text import Text

from headrace import Client
from headrace.terminal import Row, literal, table

_MAX_BATCHES = 100  # the most that a gateway lists at once
_ENDED_BATCHES = 3
_UNFINISHED = ("validating", "in_progress", "finalizing", "cancelling")

COUNTERS = ("completion_tokens", "prompt_tokens", "cached_tokens", "jobs")
HISTOGRAMS = ("interactive_first_token_seconds", "token_gap_seconds", "queue_wait_seconds")
_RATE_SECONDS = 6  # totals advance with heartbeats, so a shorter window would flicker
_LATENCY_SECONDS = 20
_PACE_SECONDS = 60
_KEPT_POINTS = 300


@dataclass(frozen=True)
class Snapshot:
    overview: Row
    batches: list[Row]  # the unfinished ones, and then the latest that ended


def fetch(client: Client) -> Snapshot:
    overview, batches = client.status(), client.batches(_MAX_BATCHES, tenant="*")
    ended = [batch for batch in batches if not is_unfinished(batch)]
    return Snapshot(overview, [*filter(is_unfinished, batches), *ended[:_ENDED_BATCHES]])


def report(snapshot: Snapshot) -> Iterator[str | Text]:
    def section(title: str, rows: list[Row]) -> list[str | Text]:
        return ["", literal(title, "bold"), *table(rows)] if rows else ["", literal(f"{title}: none", "bold")]

    overview = snapshot.overview
    yield f"Gateways: {len(overview['gateways'])}  Aggregators: {len(overview['aggregators'])}"
    models = [_pick(card, "model", "revision", "engine", "context", "fingerprint") for card in overview["models"]]
    yield from section("Models", models)
    yield from section("Workers", [worker_row(worker) for worker in overview["workers"]])
    if overview["wanted"]:
        yield from section("Workers wanted", overview["wanted"])
    if overview["handovers"] or overview["migrations"]:
        yield from ("", f"Handovers: {overview['handovers']}  Migrations: {overview['migrations']}")
    yield from section("Queues", [queue_row(queue) for queue in overview["queues"]])
    yield from section("Batches", [batch_row(batch) for batch in snapshot.batches])
    letters, count = [letter_row(letter) for letter in overview["dead_letters"]], overview["dead_letter_count"]
    yield from section("Dead letters" + f" (the latest of {count})" * (count > len(letters)), letters)
    if found := [literal(f"Warning: {warning}", "yellow") for warning in warnings(overview)]:
        yield from (Text(), *found)


def warnings(overview: Row) -> Iterator[str]:
    """Say what keeps prompts from being answered."""
    stranded = [queue for queue in overview["queues"] if queue["workers"] == 0 and queue["waiting"]]
    for model in dict.fromkeys(queue["model"] for queue in stranded):
        tasks = ", ".join(dict.fromkeys(queue["task"] for queue in stranded if queue["model"] == model))
        what = f"{tasks} on {model}" if model else tasks
        if any(worker["model"] == model and not worker["ready"] for worker in overview["workers"]):
            yield f"the worker for {what} is still loading"
        else:
            yield f"no worker takes {what}; see `headrace doctor`"
    if not overview["aggregators"]:
        yield "no aggregator is running; start one with `headrace aggregator`"


def worker_row(worker: Row) -> Row:
    state = "draining" if worker["draining"] else "ready" if worker["ready"] else "loading"
    doing = {"tasks": ",".join(worker["tasks"]), "state": state, "jobs": worker["figures"].get("jobs", 0)}
    room = {"places": worker["places"] or "", "kv": percent(kv_use(worker))}
    return _pick(worker, "name", "model", "revision") | doing | _pick(worker, "role", "sequences", "pages") | room


def queue_row(queue: Row) -> Row:
    named = _pick(queue, "task", "model", "revision", "priority", "tenant", "waiting", "running")
    return named | {"oldest": duration(queue["oldest_seconds"]), "workers": queue["workers"]}


def batch_row(batch: Row) -> Row:
    counts = batch["request_counts"]
    named = _pick(batch, "id", "tenant", "status")
    rows = {"rows": f"{rows_done(batch)}/{counts['total']}", "failed": counts["failed"]}
    return named | rows | {"done": percent(progress(batch)), "age": age(batch["created_at"])}


def letter_row(letter: Row) -> Row:
    return {"age": age(letter["time"])} | _pick(letter, "tenant", "id", "index", "task", "reason")


def kv_use(worker: Row) -> float | None:
    figures = worker["figures"]
    return figures["pages_used"] / figures["pages"] if figures.get("pages") else None


def is_unfinished(batch: Row) -> bool:
    return batch["status"] in _UNFINISHED


def rows_done(batch: Row) -> int:
    return int(batch["request_counts"]["completed"] + batch["request_counts"]["failed"])


def progress(batch: Row) -> float | None:
    return rows_done(batch) / total if (total := batch["request_counts"]["total"]) else None


def percent(share: float | None) -> str:
    """Format a share so that 100% means all and 0% means none."""
    if share is None:
        return ""
    return "<1%" if 0 < share < 0.01 else f"{int(100 * share + 1e-9)}%"


def age(moment: float) -> str:
    return duration(time.time() - moment)


def duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def _pick(record: Row, *names: str) -> Row:
    return {name: record[name][:12] if name == "revision" else record[name] for name in names}


@dataclass(frozen=True)
class Point:
    rates: dict[str, float]
    medians: dict[str, float | None]
    tails: dict[str, float | None]  # the 95th percentile


class History:
    """Turns the deployment's running totals into rates and percentiles, as the dashboard's status.js does."""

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
