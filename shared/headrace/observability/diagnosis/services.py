"""Judges whether every prompt would find the services that answer it."""

import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from headrace.broker.records import Survey
from headrace.lanes import Lane, could_adopt, missing_worker, serves, workers_for
from headrace.messages import Card, Member
from headrace.observability.diagnosis.findings import Finding, Level, counted, some
from headrace.registry import MODEL_FLAGS, TASKS, tasks_needing

_RECENT_SECONDS = 86_400
_HARM_WITHOUT = {"gateway": "no request can come in", "aggregator": "requests do not finish and batches do not advance"}


def check_services(members: Collection[Member], flags: str = "") -> Iterator[Finding]:
    """Check that each kind of service runs. `flags` ends each suggested command."""
    running: Counter[str] = Counter(member.service for member in members)
    for service, harm in _HARM_WITHOUT.items():
        if running[service]:
            yield Finding("ok", "services", counted(running[service], service))
        else:
            remedy = f"start one, with the deployment's --data-dir or --files-url: headrace {service}{flags}"
            yield Finding("problem", "services", f"no {service} is running, so {harm}", remedy)
    if not running["worker"]:
        remedy = f"start one: headrace worker --model MODEL{flags}"
        yield Finding("problem", "services", "no worker is running", remedy)


def check_lanes(
    members: Collection[Member],
    cards: Collection[Card],
    survey: Survey,
    flags: str = "",
    default_model: str | None = None,
) -> Iterator[Finding]:
    """Check that workers take each lane that has jobs, or could get some. Tasks that fare alike share a line."""
    used = {default_model, *(it.model for it in members), *(queue.lane.model for queue in survey.queues)}
    kinds = {card.kind for card in cards if any(it.model == card.model for it in members)}
    # A card outlives its workers, so one with no worker and no job only means that the model was changed.
    former = [card for card in cards if card.model not in used and card.kind in kinds]
    if former:
        yield Finding("ok", "workers", f"no longer run, and no job waits for: {some(it.model for it in former)}")
    jobs: Counter[Lane] = Counter(dict.fromkeys(_offered(members, [it for it in cards if it not in former]), 0))
    for queue in survey.queues:  # the same workers take every tenant and priority
        jobs[replace(queue.lane, priority="normal", tenant="")] += queue.waiting + queue.running
    alike: dict[object, list[Lane]] = {}
    for lane in jobs:
        takers = frozenset(it.id for it in workers_for(lane, members))
        kind = (lane.model, lane.revision, takers or (_why_no_worker(lane, members), bool(jobs[lane])))
        alike.setdefault(kind, []).append(lane)
    for lanes in alike.values():
        yield _check_eligibility(lanes, sum(jobs[lane] for lane in lanes), members, flags)


def check_dead_letters(survey: Survey, now: float) -> Iterator[Finding]:
    if not survey.dead:
        yield Finding("ok", "dead letters", "none")
        return
    latest, count = survey.dead[0], counted(survey.dead_count, "prompt")
    if now - latest["time"] > _RECENT_SECONDS:
        yield Finding("ok", "dead letters", f"{count}, none in the last day")
        return
    text = f"{count} failed by killing or hanging workers, most recently in request {latest['id']!r}"
    remedy = "`headrace status` lists them; look in the workers' logs, and for the kernel's out-of-memory kills"
    yield Finding("warning", "dead letters", text, remedy)


def _offered(members: Collection[Member], cards: Collection[Card]) -> Iterator[Lane]:
    """Yield the lanes that a new request could go to, also for a model that is still loading and has no card."""
    wanted = [(name, "", "") for name in tasks_needing(None)]
    for card in sorted(cards, key=lambda card: card.model):
        tasks = tasks_needing("generate") if card.kind == "text" else [card.kind]
        wanted += [(task, card.model, card.revision) for task in tasks]
    known = {card.model for card in cards}
    wanted += [(task, it.model, "") for it in members if not it.ready and it.model not in known for task in it.tasks]
    for task, model, revision in wanted:
        if task in TASKS:
            yield Lane(task, TASKS[task].version, model, revision, "normal", "")


def _check_eligibility(lanes: Sequence[Lane], jobs: int, members: Collection[Member], flags: str) -> Finding:
    first = lanes[0]
    subject = ", ".join(lane.task for lane in lanes) + f" on {first.model}" * bool(first.model)
    held = f", with {counted(jobs, 'job')} queued or running" * bool(jobs)
    if takers := workers_for(first, members):
        return Finding("ok", "workers", f"{subject}: {counted(len(takers), 'worker')}{held}")
    why, remedy = _why_no_worker(first, members)
    temporary = (lack := missing_worker(first, members)) and lack.temporary
    level: Level = "problem" if jobs and not temporary else "warning"
    outcome = f"{counted(jobs, 'job')} cannot run" if jobs else "a request would wait"
    remedy = remedy or f"start one: {_command(lanes)}{flags}"
    return Finding(level, "workers", f"{subject}: {why}, so {outcome}", remedy)


def _why_no_worker(lane: Lane, members: Collection[Member]) -> tuple[str, str]:
    """Explain why no worker takes the lane's jobs, with a remedy if there is a better one than to start a worker."""
    if loading := [it.name for it in members if not it.ready and it.model == lane.model and lane.task in it.tasks]:
        return f"its worker is still loading ({some(loading)})", "wait; its log shows how far it is"
    if draining := sorted(it.name for it in members if serves(it, lane)):
        remedy = f"start another, or: headrace drain --undo {shlex.quote(draining[0])}"
        return f"every worker is draining ({some(draining)})", remedy
    kind = f"revision {lane.revision[:12]} and " * bool(lane.revision) + f"task version {lane.version}"
    if others := [it.name for it in members if could_adopt(it, lane) and not (it.load and it.load.draining)]:
        remedy = f"start a worker of that kind, or wait --adopt-seconds for {some(others)} to run them from the start"
        return f"no worker has {kind}", remedy
    if lane.task not in TASKS and not lane.model:
        return (
            f"no worker has {kind}",
            f"start one with the module of {lane.task}: headrace worker --task-modules MODULE",
        )
    if lane.task not in TASKS or lane.version > TASKS[lane.task].version:
        return f"no worker has {kind}", "start a worker of the newer release that accepted them"
    return "no worker is running", ""


def _command(lanes: Sequence[Lane]) -> str:
    model, task = lanes[0].model, lanes[0].task
    words = [MODEL_FLAGS.get(task, "--model"), model] if model else []
    return shlex.join(["headrace", "worker", *words, "--tasks", ",".join(lane.task for lane in lanes)])
