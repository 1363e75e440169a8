"""A worker's view of those that it can send jobs to."""

import hashlib
import ipaddress
import socket
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from headrace.lanes import Lane, serves
from headrace.messages import Card, Endpoint, Load, Member, Role

_SHUNNED_SECONDS = 5.0  # after a move to it failed; by then a dead one has all but lost its lease


def compatibility_key(card: Card, layout: str, endpoint: Endpoint) -> str:
    """A loopback address means nothing on another host."""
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
        """Of those that could run a job of this lane."""
        return {
            peer: replace(load, jobs=load.jobs + self._sent[peer], sequences=load.sequences + self._sent[peer])
            for peer, load in self._loads.items()
            if serves(self.members[peer], lane) and peer not in self._shunned_until
        }

    def count(self, peer: str) -> None:
        self._sent[peer] += 1

    def shun(self, peer: str) -> None:
        self._shunned_until[peer] = time.monotonic() + _SHUNNED_SECONDS
