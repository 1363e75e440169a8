"""The controller's loop. It keeps nothing that matters, so a spare can take over at any moment."""

import logging
import time
from collections import defaultdict
from contextlib import suppress

from msgspec.structs import replace

from headrace.broker import Broker, Unavailable
from headrace.broker.records import HeartbeatReply
from headrace.messages import Load, Member, Order, Wanted
from headrace.observability.logs import configure_logs
from headrace.service import Heartbeat, answer_probes, check_redis, default_name, new_id, run_until_signal, together
from headrace.settings.common import ControllerSettings
from headrace_controller.demand import unserved
from headrace_controller.policy import Policy

log = logging.getLogger(__name__)

_ORDER_SECONDS = 3.0  # a migration stays in its worker's order for several heartbeats


class Controller:
    def __init__(self, settings: ControllerSettings, broker: Broker) -> None:
        self._settings = settings
        self._broker = broker
        self._member = Member(id=new_id(), service="controller", name=default_name())
        self._heartbeat = Heartbeat(broker, lambda: self._member)
        self._policies: dict[str, Policy] = defaultdict(Policy)
        self._migrating: dict[str, tuple[float, Order]] = {}  # by source, with when it was ordered
        self._leading = False

    async def run(self) -> None:
        await together(answer_probes(self._settings, lambda: True, lambda: self._heartbeat.connected), self._serve())

    async def _serve(self) -> None:
        await check_redis(self._broker)
        try:
            async for beat_reply in self._heartbeat.beats():
                with suppress(Unavailable):
                    await self._direct(beat_reply, time.monotonic())
        finally:
            await self._heartbeat.leave()

    async def _direct(self, beat_reply: HeartbeatReply, now: float) -> None:
        """Decide and publish orders. A spare decides too, so that its advice is sound as soon as it takes over."""
        members = {member.id: member for member in await self._broker.members()}
        loads: dict[str, dict[str, Load]] = defaultdict(dict)
        for member in members.values():
            if member.model and member.load:
                loads[member.model][member.id] = member.load
        waiting = unserved(beat_reply.backlog)

        self._migrating = {worker: it for worker, it in self._migrating.items() if now - it[0] < _ORDER_SECONDS}
        orders, wanted = {}, []
        for model in sorted({*loads, *waiting, *self._policies}):
            decision = self._policies[model].decide(loads[model], waiting[model], now)
            wanted += [Wanted(model=model, role=role, workers=workers) for role, workers in decision.wanted.items()]
            for move in decision.migrations if self._leading and self._settings.migration else ():
                order = Order(role="mixed", migration=new_id(), target=move.target, jobs=move.jobs)
                self._migrating[move.source] = now, order
                source, target = members[move.source].name, members[move.target].name
                log.info("moving %d jobs from %s to %s", move.jobs, source, target)
            for worker, role in decision.roles.items():
                _, order = self._migrating.get(worker, (now, Order(role=role)))
                orders[worker] = replace(order, role=role)

        leading = await self._broker.control.lead(self._member.id, orders, wanted)
        if leading != self._leading:
            log.info("in charge" if leading else "another controller is in charge; standing by")
        self._leading = leading


def run(settings: ControllerSettings) -> None:
    async def main() -> None:
        await Controller(settings, Broker(settings)).run()

    configure_logs("controller", settings)
    run_until_signal(main())
