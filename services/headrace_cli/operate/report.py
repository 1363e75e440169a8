"""Fetches a deployment's status, and turns it into tables."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from rich.text import Text

from headrace import Client
from headrace.terminal import Row, literal, table

_MAX_BATCHES = 100  # the most that a gateway lists at once
_ENDED_BATCHES = 3
_UNFINISHED = ("validating", "in_progress", "finalizing", "cancelling")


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
    """Say what keeps prompts from being answered, and which workers have just died."""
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
    for death in overview.get("deaths", ()):
        ago = duration(overview["totals"]["time"] - death["time"])
        yield f"{death['name']} died or hung, and its jobs went back to the queue {ago} ago"


def _state(worker: Row) -> str:
    if worker.get("silent"):
        return "silent"
    return "draining" if worker["draining"] else "ready" if worker["ready"] else "loading"


def worker_row(worker: Row) -> Row:
    doing = {"tasks": ",".join(worker["tasks"]), "state": _state(worker), "jobs": worker["figures"].get("jobs", 0)}
    room = {"places": worker["places"] or "", "kv": percent(kv_use(worker))}
    generating = _pick(worker, "role", "sequences", "pages")
    if worker.get("kind", "text") != "text":
        generating = dict.fromkeys(generating, "")
    return _pick(worker, "name", "model", "revision") | doing | generating | room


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
