"""Turns records into the arguments of scripts. `replies` is the way back."""

from collections.abc import Iterable, Iterator
from urllib.parse import quote

from headrace.broker.custom import ending_of
from headrace.broker.records import Write
from headrace.broker.redis_client import ALWAYS_TAKEN, Argument, size_of
from headrace.messages import Entry, Member, Result, Stage, encode
from headrace.observability.metrics.counts import Addition


def commands_of(items: Iterable[list[Argument]]) -> Iterator[tuple[list[int], list[Argument]]]:
    """Join the arguments of items into commands that Redis always takes. An item that it might refuse goes alone."""
    indexes: list[int] = []
    arguments: list[Argument] = []
    room = ALWAYS_TAKEN
    for index, item in enumerate(items):
        size = size_of(item)
        if indexes and size > room:
            yield indexes, arguments
            indexes, arguments, room = [], [], ALWAYS_TAKEN
        indexes.append(index)
        arguments += item
        room -= size
    if indexes:
        yield indexes, arguments


def write_arguments(write: Write, most_bytes: int, too_large: str) -> list[Argument]:
    """Spell one write for `write.lua`. One that is over `most_bytes` fails its request instead, with `too_large`."""
    lease, (kind, ending) = write.lease, _ending(write.end)
    bill, shown = f"{lease.lane.name} {write.served} {write.owed * 1000}", 0
    arguments: list[Argument] = [lease.ref, lease.token, write.start, kind, ending, bill, len(write.entries)]
    for entry in write.entries:
        size = _share_of_answer(entry) if entry.visible or entry.aside else -1
        arguments += (size, ending_of(lease.ref, entry.record) if entry.record else "", encode(entry))
        shown += size
    if max(shown, len(ending) if kind == b"result" else 0) > most_bytes:  # checked here to spare Redis the bytes
        return failure_arguments(write, too_large)
    return arguments


def failure_arguments(write: Write, reason: str) -> list[Argument]:
    """Spell a write that stores nothing, and fails the job's request with this reason."""
    return [write.lease.ref, write.lease.token, write.start, "unstorable", reason, f"{write.lease.lane.name} 0 0", 0]


def _ending(end: Result | Stage | str | None) -> tuple[bytes, bytes]:
    """Encode how a job ended. An end that cannot be encoded becomes a failure, or the job would run again for ever."""
    if end is None:
        return b"", b""
    if not isinstance(end, str):
        try:
            if isinstance(end, Stage):
                return b"onward " + end.lane.encode(), encode(end.job)
            return b"result", encode(end)
        except (TypeError, ValueError) as error:
            end = f"the answer cannot be stored: {error}"
    return b"failure", (end or "the task failed and gave no reason").encode(errors="replace")


def _share_of_answer(entry: Entry) -> int:
    """The bytes that an entry adds to the answer, at least. They do not depend on how tokens were cut into entries."""
    size = sum(map(len, entry.texts))
    for logprobs in (entry.logprobs, entry.prompt_logprobs):
        size += len(encode(logprobs)) - 1 if logprobs else 0
    return size


def kind_of(member: Member) -> str:
    """Spell a ready worker's fingerprint and the tasks whose jobs it can continue. Empty for any other member."""
    if member.service != "worker" or not member.ready:
        return ""
    takes = not (member.load and (member.load.draining or member.load.role == "decode"))
    tasks = [f"{quote(task)}:{version}:{quote(member.model)}" for task, version in member.tasks.items() if takes]
    return " ".join([member.fingerprint or "-", *tasks, ""])


def count_arguments(counted: Addition | None) -> list[Argument]:
    """Spell what a service has counted for the metrics: the number of this addition, then each series and amount."""
    if counted is None:
        return []
    return [counted.number, *(part for series, it in counted.amounts.items() for part in (series, f"{it:.6f}"))]
