"""Where a worker sends a job, and which. Pure: no I/O and no clock."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from headrace.messages import Load

_SETTLING_SECONDS = 10.0  # a job that has just come is not sent on, unless its worker drains
_PREFERENCE = {"decode": 0, "mixed": 1, "prefill": 2}


class Candidate(NamedTuple):
    ref: str
    priority: int  # lower goes first
    tokens: int
    arrived: float | None = None  # when it moved here


def places_for(load: Load, draining: bool) -> int:
    """The jobs of a worker that drains may crowd another for a while, or they would queue behind the whole backlog."""
    return 0 if load.draining else load.places * (2 if draining else 1)


def destination(peers: Mapping[str, Load], draining: bool) -> str | None:
    """Choose the peer that a job moves to: among those with room, the one with the shortest queue in tokens.

    Decode workers are preferred to mixed ones. Prefill workers come last, and only for a worker that is draining.
    """
    open_ = {
        peer: load
        for peer, load in peers.items()
        if load.jobs < places_for(load, draining) and not load.pages_awaited and (draining or load.role != "prefill")
    }

    def queue(peer: str) -> tuple[int, int]:
        load = open_[peer]
        return _PREFERENCE[load.role], load.prompt_tokens + load.sequences

    return min(open_, key=queue, default=None)


def migrants(candidates: Iterable[Candidate], jobs: int, now: float) -> list[str]:
    """The least urgent go first, and among those the shortest, which are the cheapest to copy."""
    settled = [it for it in candidates if it.arrived is None or now - it.arrived >= _SETTLING_SECONDS]
    return [it.ref for it in sorted(settled, key=lambda it: (-it.priority, it.tokens))[:jobs]]
