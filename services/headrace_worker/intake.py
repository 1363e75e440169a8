"""Takes jobs from the lanes, in windows, and holds their leases while they run."""

import asyncio
import logging
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from headrace.broker import Broker, Unavailable, persist
from headrace.broker.records import (
    HeartbeatReply,
    Lease,
    LeaseTransfer,
    Missed,
    Queued,
    Revoked,
    Settled,
    Streamed,
    Wrote,
)
from headrace.event_loop import PriorityGate
from headrace.lanes import Lane, serves
from headrace.messages import PRIORITIES, Member, Move
from headrace.registry import TASKS
from headrace.service import Heartbeat, together
from headrace.settings.worker import WorkerSettings, numbers_by_tenant
from headrace_worker.backlog import Backlog
from headrace_worker.engine.interface import Engine, Hung
from headrace_worker.jobs import run_job, writer_of
from headrace_worker.journal import Journal, JournalWriter
from headrace_worker.lookout import Lookout
from headrace_worker.meters import Meters
from headrace_worker.migration.migrator import Migrator
from headrace_worker.policy import Quotas, plan

if TYPE_CHECKING:  # a graph worker is installed without what it imports
    from headrace_worker.custom.runner import CustomTasks

log = logging.getLogger(__name__)

_ROOM_WITHOUT_MODEL = 128
_BETWEEN_TAKES_SECONDS = 0.005


@dataclass(frozen=True)
class _Held:
    journal: Journal
    task: asyncio.Task[None]


class Intake:
    """Serves the tasks of `member`: those of one engine, the `custom` ones, or those that need no model."""

    def __init__(
        self,
        broker: Broker,
        settings: WorkerSettings,
        member: Member,
        engine: Engine | None,
        custom: "CustomTasks | None" = None,
    ) -> None:
        self.heartbeat = Heartbeat(broker, self._describe)
        self._broker = broker
        self._settings = settings
        self._member = member = replace(member, fingerprint=engine.card.fingerprint if engine else "")
        self._engine, self._custom = engine, custom
        room = settings.task_concurrency if custom else _ROOM_WITHOUT_MODEL
        self._size = (settings.batch_max_size or engine.batch_size) if engine else room
        self._quotas = Quotas(numbers_by_tenant(settings.tenant_weights), numbers_by_tenant(settings.tenant_rates))
        self._backlog = Backlog(member, settings.adopt_seconds)
        self._meters = Meters(self.heartbeat.counts, member.model)
        self._writer = JournalWriter(broker, member.id, self._drop, self._wake_if_needed)
        self._held: dict[str, _Held] = {}
        self._running: Counter[Lane] = Counter()  # the places of those jobs, by lane
        self._suspect: Journal | None = None  # a job that is suspected of killing workers, and so runs alone
        self._migrator = Migrator(broker, settings, member, engine, self._size, self._take_over, self._drop)
        self._lookout = Lookout(broker, member.id, self._beat)
        self._queued: deque[Queued] = deque()  # notices that the backlog has yet to count
        self._stir = asyncio.Event()
        self._unfilled_since: float | None = None  # since when it has had room for jobs that prefer other workers
        self._retry: asyncio.TimerHandle | None = None
        self._latest: Lane | None = None  # of its own lanes with no rate limit, the one that it last took from
        self._has_served = asyncio.Event()
        self._priority_gate = PriorityGate()
        self._window = asyncio.Event()  # set once the jobs that were taken may start
        self._asking = asyncio.Lock()  # a heartbeat's list of leases must not cross a take

    async def run(self) -> None:
        async def listen() -> None:
            await asyncio.shield(listening)

        # It outlasts the rest, since other workers take a closed subscription for a death.
        listening = asyncio.create_task(self._listen())
        try:
            await together(
                self._keep_taking(),
                self._stand_by(),
                self._keep_beating(),
                listen(),
                self._lookout.run(),
                self._writer.run(),
                self._migrator.run(),
            )
        except asyncio.CancelledError:
            await self._store_the_rest()
            listening.cancel()
            await self.heartbeat.leave()
            raise
        except Hung:
            with suppress(Unavailable):
                await self._broker.end_leases([self._member.id])
            raise
        finally:
            listening.cancel()
            for held in self._held.values():
                held.task.cancel()

    async def _keep_taking(self) -> None:
        while True:
            await self._stir.wait()
            self._stir.clear()
            await persist(self._take)
            if self._engine and self._held:  # new jobs wait for the next step anyway, so let them share a take
                await asyncio.sleep(_BETWEEN_TAKES_SECONDS)

    async def _take(self) -> None:
        """Lease as many waiting jobs as the plan has places for, and start them."""
        await self._migrator.before_taking()
        async with self._asking:
            while self._queued:  # only now, or the reply to an earlier take could wipe out these counts
                notice = self._queued.popleft()
                self._backlog.add(notice.lane, notice.waiting)
            wanted = self._plan()
            since, self._unfilled_since = self._unfilled_since or time.monotonic(), None
            if not wanted:
                return
            patience = self._settings.affinity_wait_ms
            starved = time.monotonic() - since >= patience / 1000
            leases, left = await self._broker.take(self._member.id, wanted, self._backlog.overdue, patience, starved)
            self._backlog.correct(left, Counter(lease.lane for lease in leases))
            self._start(leases)
            if patience and self._backlog.lanes and self._plan():
                self._unfilled_since = since
                self._take_again(patience / 4000)
        if leases:
            self._wake_if_needed()

    def _take_again(self, seconds: float) -> None:
        """Schedule another take, since no notice tells that a job has waited long enough for the worker it prefers."""
        if self._retry:
            self._retry.cancel()
        self._retry = asyncio.get_running_loop().call_later(seconds, self._stir.set)

    async def _take_over(self, transfer: LeaseTransfer, kind: Move) -> asyncio.Task[None] | None:
        async with self._asking:
            leases = await self._broker.take_over(self._member.id, transfer, kind)
            self._start(leases, moved=True)
        return self._held[transfer.ref].task if leases else None

    async def _stand_by(self) -> None:
        """Without a model, block on the latest lane, so that a job is leased in the write that submits it.

        Such a job spends most of its time on Redis's fsyncs, and this saves one.
        """
        if self._engine or self._custom or not await persist(self._broker.client.is_real):
            return
        await self._has_served.wait()
        while lane := self._latest:
            if self._migrator.draining:
                await asyncio.sleep(self.heartbeat.interval)
            elif leases := await persist(partial(self._broker.take_on_arrival, self._member.id, lane, wait_seconds=1)):
                async with self._asking:
                    self._start(leases)

    def _plan(self) -> list[tuple[Lane, int]]:
        """Decide how many places to fill from each lane.

        It runs after every write, so its cost must not grow with the number of jobs.
        """
        if self._suspect and self._suspect.on_trial:
            return []
        engine = self._engine if self._held else None
        cache_full = [priority for rank, priority in enumerate(PRIORITIES) if engine and engine.kv_cache_full(rank)]
        lanes = self._migrator.may_take(self._backlog.lanes)
        return plan(lanes, self._running, self._size, self._quotas, cache_full, self._backlog.overdue)

    def _wake_if_needed(self) -> None:
        if self._backlog.lanes:
            self._stir.set()

    def _start(self, leases: list[Lease], moved: bool = False) -> None:
        """Give each lease a journal and a task. On an idle engine they wait out the batch window first."""
        alone = any(lease.alone for lease in leases)
        for ref in list(self._held) if alone else [lease.ref for lease in leases if lease.ref in self._held]:
            self._drop(self._held[ref].journal.lease)
        if leases and self._engine and not self._held:
            self._window = asyncio.Event()
            asyncio.get_running_loop().call_later(self._settings.batch_window_ms / 1000, self._window.set)
        for lease in leases:
            task = lease.lane.task
            writer, meter = writer_of(task, self._engine, self._member.tasks[task]), self._meters.job(lease)
            signs = self._engine and TASKS[task].needs in ("generate", "embed", "score")
            fingerprint = self._member.fingerprint if signs else None
            interval = self._settings.stream_interval
            journal = Journal(lease, writer, interval, self._writer.due, self._quotas, meter, fingerprint)
            self._held[lease.ref] = _Held(journal, asyncio.create_task(self._run(journal, self._window)))
            self._running[lease.lane] += self._places_of(lease)
            self._suspect = journal if lease.alone else self._suspect
            self._migrator.started(journal, moved)
            if serves(self._member, lease.lane) and not self._quotas.rate(lease.lane.tenant):
                self._latest = lease.lane
                self._has_served.set()
        if alone or moved or self._engine is None or self._running.total() >= self._size:
            self._window.set()

    def _places_of(self, lease: Lease) -> int:
        """Count the places that a job takes: at most half of them, so that no one job fills a worker."""
        return max(1, min(lease.job.places, self._size // 2))

    async def _run(self, journal: Journal, window: asyncio.Event) -> None:
        await window.wait()
        if self._engine is None:
            await self._priority_gate.enter(journal.lease.lane.rank)
        custom = self._custom.run if self._custom else None
        await run_job(journal, self._engine, self._settings.speculation, self._settings, custom)

    def _drop(self, lease: Lease) -> None:
        """Stop a job and free its places, because it has ended or its lease has gone."""
        held = self._held.get(lease.ref)
        if held and held.journal.lease is lease:
            del self._held[lease.ref]
            self._running -= Counter({lease.lane: self._places_of(lease)})
            self._suspect = None if self._suspect is held.journal else self._suspect
            held.task.cancel()
            self._migrator.dropped(lease.ref)
            self._backlog.owe(lease.lane.tenant, held.journal.owed)
            self._wake_if_needed()

    async def _listen(self) -> None:
        async for notices in self._broker.notices(self._member.id, "wake"):
            for notice in notices:
                if isinstance(notice, Queued):
                    self._queued.append(notice)
                    self._stir.set()
                elif isinstance(notice, Revoked) and notice.ref in self._held:
                    self._drop(self._held[notice.ref].journal.lease)
                elif isinstance(notice, Streamed) and notice.ref in self._held:
                    self._held[notice.ref].journal.set_streamed()
                elif isinstance(notice, Settled | Wrote) and self._custom:
                    self._custom.calls.hear(notice)
                elif isinstance(notice, Missed):
                    if self._custom:
                        self._custom.calls.read_again()
                    self._lookout.start_again()
                    await self._beat()
                    with suppress(Unavailable):
                        await self._publish_card(always=False)

    async def _keep_beating(self) -> None:
        # Counted in beats, not by the clock, so that a process that was frozen does not take itself for hung.
        stalled, last = 0.0, None
        while True:
            progress = self._engine.progress() if self._engine else None
            stalled = stalled + self.heartbeat.interval if progress is not None and progress == last else 0.0
            last = progress
            if stalled >= self._settings.hang_seconds:
                raise Hung(f"the engine made no progress for {stalled:.0f} s (see --hang-seconds)")
            await self._beat()
            await asyncio.sleep(self.heartbeat.interval)

    async def _beat(self) -> None:
        with suppress(Unavailable):
            async with self._asking:
                if beat_reply := await self.heartbeat.beat():
                    await self._reconcile(beat_reply)
            if beat_reply:
                self._lookout.workers = beat_reply.workers
                await self._migrator.follow(beat_reply)
            if self._backlog.adopt(await self._broker.members() if self._backlog.foreign else ()):
                log.warning("taking on jobs that were accepted for another model revision or task version")
                await self._publish_card(always=True)
        self._wake_if_needed()

    async def _reconcile(self, beat_reply: HeartbeatReply) -> None:
        """Bring the backlog and the leases in line with Redis's, after any lost reply, lost notice or failover."""
        self._backlog.correct(beat_reply.backlog)
        for ref, held in list(self._held.items()):
            if beat_reply.held.get(ref) != held.journal.lease.token:
                self._drop(held.journal.lease)
        if unknown := {ref: token for ref, token in beat_reply.held.items() if ref not in self._held}:
            await self._broker.hand_back(self._member.id, unknown)

    async def _publish_card(self, always: bool) -> None:
        if self._engine and (always or self._engine.card.model not in await self._broker.cards()):
            await self._broker.publish_card(self._engine.card, self._engine.tokenizer.vocabulary)
        if self._custom:
            known = () if always else await self._broker.custom.cards()
            await self._broker.custom.publish(card for card in self._custom.cards if card.name not in known)

    async def _store_the_rest(self) -> None:
        for held in self._held.values():
            held.task.cancel()
            held.journal.flush()
        with suppress(Unavailable, TimeoutError):
            await asyncio.wait_for(self._writer.write(), 2)

    def _describe(self) -> Member:
        figures = self._engine.figures() if self._engine else {}
        self._meters.read(figures | {"failed_moves": self._migrator.failures})
        figures.pop("steps_by_size", None)  # too long for a heartbeat, and only the meters need it
        return replace(self._migrator.describe(self._size), figures={"jobs": len(self._held), **figures})
