"""Turns what Redis sends into records."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast
from urllib.parse import unquote

import msgspec

from headrace.broker.records import (
    CardChanged,
    Event,
    Listed,
    Notice,
    Queue,
    Queued,
    Revoked,
    Settled,
    State,
    Streamed,
    Survey,
    Wrote,
)
from headrace.lanes import Lane, Waiting, lane_named
from headrace.messages import Damaged, Entry, Outline, Record, Request, Result, Status, UnknownFormat, Work, decode


def pairs(flat: list[bytes]) -> dict[str, str]:
    return {key.decode(): value.decode() for key, value in zip(flat[::2], flat[1::2], strict=True)}


def backlog(rows: list[bytes]) -> dict[Lane, Waiting]:
    lanes = {}
    for row in rows:
        name, _, rest = row.decode().partition(" ")
        if lane := lane_named(name):
            jobs, served, owed = rest.split()
            lanes[lane] = Waiting(int(jobs), float(served), int(owed) / 1000)
    return lanes


def readable(payloads: list[bytes], kind: type[Record]) -> Iterator[Record]:
    for payload in payloads:
        with suppress(UnknownFormat):
            yield decode(payload, kind)


def state(reply: list[Any]) -> State | None:
    if not reply:
        return None
    _, status, record, answer, cancelled, *jobs = reply
    found = State(
        decode(record, Request), status.decode(), decode(answer, Result) if answer else None, cancelled.decode() or None
    )
    for index, result, failure, journal in jobs:
        if failure:
            found.failures[index] = failure.decode(errors="replace")
        try:
            if result:
                found.results[index] = decode(result, Result)
            for entry in (decode(it, Entry) for it in journal):
                found.journals.setdefault(index, []).append(entry)
        except Damaged as error:  # its job fails, and keeps the text that came before
            found.failures.setdefault(index, str(error))
    return found


def moved(fields: dict[bytes, bytes]) -> State | None:
    """The state of a request that was read from the file store."""
    return state([b"", *(fields[name] for name in (b"status", b"record", b"answer", b"cancel"))]) if fields else None


def ruined(uid: str, error: Damaged) -> State:
    """Make a state for a request whose own record is damaged, so that it can still fail and expire."""
    request = Request(uid=uid, id="", tenant="", created=0, outlines=[Outline("", 0, 1, 0)])
    return State(request, "running", None, None, failures={0: str(error)})


def timeline(listed: bytes | None, lines: bytes | None) -> list[Event]:
    if not listed:
        return []
    events = [Event(int(listed.partition(b":")[0]) // 1000 / 1000, "queued")]
    for line in (lines or b"").decode().splitlines():
        time, kind, job, worker, name, *_ = *line.split(" "), ""
        events.append(Event(int(time) / 1000, kind, int(job) if job else None, unquote(worker), unquote(name)))
    return events


def survey(reply: list[Any]) -> Survey:
    lanes, load, dead_count, dead = reply
    queues = [
        Queue(lane, waiting, held - waiting, age / 1000)
        for name, waiting, held, age in lanes
        if (lane := lane_named(name.decode()))
    ]
    letters = []
    for entry, flat in dead:
        fields = pairs(flat)
        if lane := lane_named(fields.get("lane", "")):
            time = int(entry.partition(b"-")[0]) / 1000
            told = {name: fields[name] for name in ("tenant", "id", "reason")}
            letters.append({"time": time, "index": int(fields["index"]), "task": lane.task, **told})
    return Survey(queues, {name: int(value) for name, value in pairs(load).items()}, dead_count, letters)


def notices(message: bytes) -> Iterator[Notice]:
    for line in message.split(b"\n"):
        kind, uid, detail, payload = line.split(b" ", 3)
        try:
            if kind == b"entry":
                yield Wrote(uid.decode(), int(detail), decode(payload, Entry) if payload else None)
            elif kind == b"result":
                yield Wrote(uid.decode(), int(detail), decode(payload, Result) if payload else None)
            elif kind == b"settled":
                yield Settled(uid.decode(), cast(Status, detail.decode()), decode(payload, Result) if payload else None)
            elif kind == b"revoked":
                yield Revoked(f"{uid.decode()}:{detail.decode()}")
            elif kind == b"streamed":
                yield Streamed(f"{uid.decode()}:{detail.decode()}")
            elif kind == b"queued":
                yield from (Queued(lane, waiting) for lane, waiting in backlog([payload]).items())
            elif kind == b"card":
                yield CardChanged()
        except UnknownFormat:
            continue


def listed(row: list[Any]) -> Listed:
    place, tenant, id, status, prompts, work = (field.decode() for field in row)
    created, described = int(place.partition(":")[0]) / 1e6, msgspec.json.decode(work, type=Work) if work else None
    return Listed(place, tenant, id, status, created, int(prompts), described)
