"""A worker's view of its peers, and the pure functions that choose which jobs it sends, and to which peer."""

import hashlib
import ipaddress
import socket
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from headrace.lanes import Lane, serves
from headrace.messages import Card, Endpoint, Load, Member, Role

_SHUNNED_SECONDS = 5.0  # after a move to it failed; by then a dead one has all but lost its lease

_SETTLING_SECONDS = 10.0  # a job that has just come is not sent on, unless its worker drains
_PREFERENCE = {"decode": 0, "mixed": 1, "prefill": 2}


def compatibility_key(card: Card, layout: str, endpoint: Endpoint) -> str:
    """Digest what workers must share to exchange pages. One that listens on loopback matches only its own host."""
    local = endpoint.host == "localhost"
    with suppress(ValueError):
        local = ipaddress.ip_address(endpoint.host).is_loopback
    traits = card.model, card.revision, card.fingerprint, card.context, layout, local and socket.gethostname()
    return hashlib.blake2b(repr(traits).encode(), digest_size=8).hexdigest()


class Peers:
    def __init__(self, worker: str, compatibility: str) -> None:
        self.members: dict[str, Member] = {}
        self.seen_at = 0.0
        self._worker, self._compatibility = worker, compatibility
        self._loads: dict[str, Load] = {}
        self._sent: Counter[str] = Counter()  # jobs that its load does not show yet
        self._shunned_until: dict[str, float] = {}

    def update(self, members: Iterable[Member]) -> None:
        self.members = {
            it.id: it
            for it in members
            if it.load and it.load.compatibility == self._compatibility and it.id != self._worker
        }
        self._loads = {peer: member.load for peer, member in self.members.items() if member.load}
        self.seen_at = now = time.monotonic()
        self._sent.clear()
        self._shunned_until = {peer: until for peer, until in self._shunned_until.items() if until > now}

    def have(self, role: Role, lane: Lane | None = None) -> bool:
        return any(
            load.role == role and not load.draining and (lane is None or serves(self.members[peer], lane))
            for peer, load in self._loads.items()
        )

    def loads(self, lane: Lane) -> dict[str, Load]:
        """Return the loads of the peers that could run a job of this lane, counting the jobs just sent to them."""
        return {
            peer: replace(load, jobs=load.jobs + self._sent[peer], sequences=load.sequences + self._sent[peer])
            for peer, load in self._loads.items()
            if serves(self.members[peer], lane) and peer not in self._shunned_until
        }

    def count(self, peer: str) -> None:
        self._sent[peer] += 1

    def shun(self, peer: str) -> None:
        self._shunned_until[peer] = time.monotonic() + _SHUNNED_SECONDS


class Candidate(NamedTuple):
    ref: str
    priority: int  # lower goes first
    tokens: int
    arrived: float | None = None  # when it moved here


def places_for(load: Load, draining: bool) -> int:
    """Count the jobs that a peer may hold: double for a `draining` sender, whose jobs would otherwise queue again."""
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
    """Choose the jobs to move: the least urgent, and among those the shortest, which are the cheapest to copy."""
    settled = [it for it in candidates if it.arrived is None or now - it.arrived >= _SETTLING_SECONDS]
    return [it.ref for it in sorted(settled, key=lambda it: (-it.priority, it.tokens))[:jobs]]
