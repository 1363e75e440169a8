"""The aggregator's loops. Every copy reads the whole results stream, so none has to notice that another died."""

import asyncio
import time

from headrace.broker import Broker, Unavailable, persist
from headrace.messages import Member
from headrace.observability.logs import configure_logs
from headrace.observability.otlp import sending_traces
from headrace.service import Heartbeat, answer_probes, check_redis, default_name, new_id, run_until_signal, together
from headrace.settings.background import AggregatorSettings
from headrace_aggregator.assembly import assemble
from headrace_aggregator.background import BackgroundJobs
from headrace_aggregator.batches.work import batch_jobs
from headrace_aggregator.outcomes import assembled, settled_alone

_SWEEP = 200  # requests a script, so that Redis is never held for long


class Aggregator:
    def __init__(self, settings: AggregatorSettings, broker: Broker) -> None:
        self._settings = settings
        self._broker = broker
        self._background = BackgroundJobs(broker, batch_jobs(settings, broker))
        member = Member(id=new_id(), service="aggregator", name=default_name())
        self._heartbeat = Heartbeat(broker, lambda: member)

    async def run(self) -> None:
        await together(answer_probes(self._settings, lambda: True, lambda: self._heartbeat.connected), self._serve())

    async def settle(self, after: str = "0", wait_seconds: float = 1) -> str:
        """Settle the next requests that have no open job. Returns where to go on from."""
        last, entries = await self._broker.finished(
            after, wait_seconds, self._settings.retention_seconds, settled_alone
        )
        answers, began = [], time.time()
        if entries:
            states = await self._broker.collect(entries.values())
            for entry, uid in entries.items():
                if uid in states:
                    state = states[uid]
                    answers.append((entry, uid, assemble(state) if state and not state.answer else None))
        if answers and await self._broker.settle(answers, self._settings.retention_seconds):
            for _, uid, answer in answers:
                if answer and (state := states[uid]):
                    assembled(state, answer[0], began)
        # Settling deletes an entry, so a position is needed only to get past what this release cannot read.
        # It is never kept for long: after a failover, new ids may be lower than those seen.
        return "0" if answers or last == after else last

    async def _serve(self) -> None:
        await check_redis(self._broker)
        try:
            await together(self._keep_settling(), self._keep_sweeping(), self._background.run())
        finally:
            await self._heartbeat.leave()

    async def _keep_settling(self) -> None:
        after = "0"
        while True:
            try:
                after = await self.settle(after)
            except Unavailable:
                after = await persist(self.settle)

    async def _keep_sweeping(self) -> None:
        async for _ in self._heartbeat.beats():
            while await persist(lambda: self._broker.sweep(_SWEEP)) >= _SWEEP:
                await asyncio.sleep(0)


def run(settings: AggregatorSettings) -> None:
    async def main() -> None:
        await Aggregator(settings, Broker(settings)).run()

    configure_logs("aggregator", settings)
    with sending_traces("aggregator", settings):
        run_until_signal(main())
