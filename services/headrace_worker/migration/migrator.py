"""A worker's part in a fleet: its role, whether it drains, and the moves that follow from those and from orders."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack

from msgspec.structs import replace

from headrace.broker import Broker
from headrace.broker.records import HeartbeatReply, Lease
from headrace.lanes import Lane, Waiting, lane_named, serves
from headrace.messages import Load, Member, Move, Role
from headrace.observability.logs import about
from headrace.settings.worker import WorkerSettings
from headrace_worker.engine.interface import Engine
from headrace_worker.journal import Journal
from headrace_worker.migration.peers import Candidate, Peers, compatibility_key, destination, migrants, places_for
from headrace_worker.migration.receiver import Receiver, TakeOver
from headrace_worker.migration.sender import Declined, Sender
from headrace_worker.migration.wire import FAILURES, Channel, Open

log = logging.getLogger(__name__)

_MIGRATIONS_AT_ONCE = 2
_QUICK_TRIES = 3  # peers that a job is offered to in a row; after those, one more each heartbeat
_FRESH_SECONDS = 0.1  # a worker that misses the other pool looks for it so often, while there are jobs to take


class Migrator:
    def __init__(
        self,
        broker: Broker,
        settings: WorkerSettings,
        member: Member,
        engine: Engine | None,
        batch_size: int,
        take_over: TakeOver,
        drop: Callable[[Lease], None],
    ) -> None:
        self.draining = False
        self.failures = 0
        self._batch_size = batch_size
        self._broker, self._settings, self._member, self._drop = broker, settings, member, drop
        self._connector = engine.connector if engine else None
        self._receiver, self._compatibility = None, ""
        if engine and self._connector:
            self._receiver = Receiver(settings, self._connector, self._refusal, take_over)
            self._compatibility = compatibility_key(engine.card, self._connector.runner.layout, self._receiver.endpoint)
        elif engine and settings.role != "mixed":
            log.warning("the %s engine cannot move jobs, so this worker's role is mixed", engine.card.engine)
        self._started_as: Role = settings.role if self._connector else "mixed"
        self._role = self._started_as
        self._peers = Peers(member.id, self._compatibility)
        self._journals: dict[str, Journal] = {}
        self._arrived: dict[str, float] = {}
        self._declined: dict[str, set[str]] = {}  # the peers, by job
        self._moving: dict[str, asyncio.Task[None]] = {}
        self._turns = asyncio.Semaphore(_MIGRATIONS_AT_ONCE)
        self._obeyed = ""  # the latest migration that was ordered

    async def run(self) -> None:
        try:
            if self._receiver:
                await self._receiver.run()
        finally:
            self._compatibility = ""
            for move in self._moving.values():
                move.cancel()

    def describe(self, places: int) -> Member:
        load = replace(
            self._connector.load() if self._connector else Load(),
            role=self._role,
            started_as=self._started_as,
            draining=self.draining,
            compatibility=self._compatibility,
            places=places,
            jobs=len(self._journals),
            high_jobs=sum(journal.lease.lane.priority == "high" for journal in self._journals.values()),
        )
        return replace(self._member, load=load, endpoint=self._receiver.endpoint if self._receiver else None)

    def may_take(self, backlog: Mapping[Lane, Waiting]) -> Mapping[Lane, Waiting]:
        """Filter the backlog by role: nothing while draining, and for decode only what no prefill worker would take."""
        if self.draining:
            return {}
        if self._role == "decode":
            return {lane: waiting for lane, waiting in backlog.items() if not self._peers.have("prefill", lane)}
        return backlog

    async def before_taking(self) -> None:
        alone = self._role != "mixed" and not self._peers.have("decode" if self._role == "prefill" else "prefill")
        if alone and time.monotonic() - self._peers.seen_at > _FRESH_SECONDS:
            self._peers.update(await self._broker.members())

    def started(self, journal: Journal, moved: bool) -> None:
        self._journals[journal.lease.ref] = journal
        if moved:
            self._arrived[journal.lease.ref] = time.monotonic()
        else:
            self._see_off(journal)

    def dropped(self, ref: str) -> None:
        del self._journals[ref]
        self._arrived.pop(ref, None)
        self._declined.pop(ref, None)
        if move := self._moving.pop(ref, None):
            move.cancel()

    async def follow(self, beat_reply: HeartbeatReply) -> None:
        """Apply a heartbeat's role, drain and order, and try again the moves that have failed since the last."""
        order = beat_reply.order
        role = order.role if order and self._started_as != "mixed" else self._started_as
        draining = self.draining if beat_reply.drain is None else beat_reply.drain
        if (role, draining) != (self._role, self.draining):
            log.info("draining" if draining else f"serving as a {role} worker")
        self._role, self.draining = role, draining
        ordered = order if order and order.migration not in ("", self._obeyed) else None
        if not self._connector or not (self._started_as != "mixed" or ordered or (draining and self._journals)):
            return
        self._peers.update(await self._broker.members())
        if ordered:
            self._obeyed = ordered.migration
            candidates = [
                Candidate(ref, it.lease.lane.rank, it.tokens, self._arrived.get(ref))
                for ref, it in self._journals.items()
                if ordered.target in self._peers.loads(it.lease.lane)
            ]
            for ref in migrants(candidates, ordered.jobs, time.monotonic()):
                self._begin(self._journals[ref], "migration", ordered.target)
        for ref, journal in self._journals.items():
            if ref in self._declined and not self._choose(journal.lease, None):
                del self._declined[ref]  # all have had their turn
            self._see_off(journal)

    def _see_off(self, journal: Journal) -> None:
        if self.draining:
            self._begin(journal, "migration")
        elif self._role == "prefill" and journal.lease.job.sampling.max_tokens > 1:
            self._begin(journal, "handover")

    def _begin(self, journal: Journal, kind: Move, target: str | None = None) -> None:
        lease = journal.lease
        if lease.ref not in self._moving and not lease.alone and self._choose(lease, target):
            with about(lease.job.request_id, lease.ref):
                self._moving[lease.ref] = asyncio.create_task(self._move(journal, kind, target))

    def _choose(self, lease: Lease, target: str | None) -> Member | None:
        """Choose the peer for a job.

        Those that have declined it are skipped, since one with no room may still have the shortest queue.
        """
        loads, declined = self._peers.loads(lease.lane), self._declined.get(lease.ref, ())
        chosen = target or destination({peer: it for peer, it in loads.items() if peer not in declined}, self.draining)
        return self._peers.members[chosen] if chosen and chosen in loads else None

    async def _move(self, journal: Journal, kind: Move, target: str | None) -> None:
        """Move a job to a peer.

        However that fails, the job goes on here; if its lease has gone after all, its next write is refused.
        """
        assert self._connector
        lease, peer = journal.lease, None
        try:
            async with AsyncExitStack() as stack:
                if kind == "migration":
                    await stack.enter_async_context(self._turns)
                departure = self._connector.depart(lease.ref, after_prompt=kind == "handover")
                stack.callback(lambda: departure.close(resume=self._journals.get(lease.ref) is journal))
                batch = await departure.batches.get()
                peer = self._choose(lease, target)  # only now, since a prompt may have waited long for its turn
                if peer and peer.endpoint and (target or self.draining or self._role == "prefill"):
                    self._peers.count(peer.id)
                    channel = await Channel.connect(peer.endpoint, self._settings.transfer_seconds)
                    stack.callback(channel.close)
                    await channel.send(Open(self._compatibility, lease.lane.name, lease.ref, self.draining))
                    await Sender(channel, departure, journal, self._member.id, kind).run(batch)
                    log.debug("job %s moved to %s", lease.ref, peer.name)
                    del self._moving[lease.ref]
                    self._drop(lease)
        except Declined as refusal:
            log.debug("job %s stays: %s", lease.ref, refusal)
            if peer and self._moving.get(lease.ref) is asyncio.current_task():
                del self._moving[lease.ref]
                declined = self._declined.setdefault(lease.ref, set())
                declined.add(peer.id)
                if len(declined) < _QUICK_TRIES:
                    self._see_off(journal)
        except Exception as error:
            self.failures += 1
            if peer:
                self._peers.shun(peer.id)
            why = str(error) or "no reply in time"
            log.warning("job %s could not move: %s", lease.ref, why, exc_info=not isinstance(error, FAILURES))
        finally:
            if self._moving.get(lease.ref) is asyncio.current_task():
                del self._moving[lease.ref]

    def _refusal(self, opening: Open, expected: int) -> str:
        lane = lane_named(opening.lane)
        if opening.compatibility != self._compatibility or not (lane and serves(self._member, lane)):
            return "it runs another model, revision, precision or task"
        if any(journal.on_trial for journal in self._journals.values()):
            return "it has to run a job alone"
        own = Load(places=self._batch_size, draining=self.draining)
        return "it is full or draining" if len(self._journals) + expected >= places_for(own, opening.draining) else ""
