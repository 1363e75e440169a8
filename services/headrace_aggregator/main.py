"""The aggregator's loops. Every copy reads the whole results stream, so none has to notice that another died."""

import asyncio
import logging
import time
from dataclasses import replace
from functools import partial

from headrace.broker import Broker, Unavailable, persist
from headrace.broker.records import State
from headrace.files import FileStore
from headrace.messages import Choice, Entry, Finish, Member, Outline, Request, Result, Status, Usage, common_fingerprint
from headrace.messages.batches import content_of
from headrace.observability import tracing
from headrace.observability.logs import about, configure_logs
from headrace.observability.otlp import sending_traces
from headrace.registry import pooling_tasks
from headrace.service import Heartbeat, answer_probes, check_redis, default_name, new_id, run_until_signal, together
from headrace.settings.common import AggregatorSettings, listed
from headrace_aggregator.archiver import Archiver
from headrace_aggregator.background import BackgroundJob, BackgroundJobs, Reschedule
from headrace_aggregator.batches.driver import Driver
from headrace_aggregator.webhooks import WebhookSender, queue_batch_callback

log = logging.getLogger(__name__)

_SWEEP = 200  # requests a script, so that Redis is never held for long

_Settling = tuple[str, str, tuple[Status, Result] | None]  # an entry of the results stream, its uid and its answer


class Aggregator:
    """Settles finished requests, and sweeps up those that are overdue or past their retention."""

    def __init__(self, settings: AggregatorSettings, broker: Broker) -> None:
        self._settings = settings
        self._broker = broker
        self._background = BackgroundJobs(broker, batch_jobs(settings, broker))
        self._archiver = Archiver(settings, broker)
        self._webhooks = WebhookSender(broker, listed(settings.webhook_hosts))
        member = Member(id=new_id(), service="aggregator", name=default_name())
        self._heartbeat = Heartbeat(broker, lambda: member)

    async def run(self) -> None:
        await together(answer_probes(self._settings, lambda: True, lambda: self._heartbeat.connected), self._serve())

    async def settle(self, after: str = "0", wait_seconds: float = 1) -> str:
        """Settle the next requests that have no open job. Returns where to go on from."""
        last, entries = await self._broker.finished(after, wait_seconds, self._settings.retention_seconds, _report)
        answers: list[_Settling] = []
        began = time.time()
        if entries:
            states = await self._broker.collect(entries.values())
            for entry, uid in entries.items():
                if uid in states:
                    state = states[uid]
                    answers.append((entry, uid, assemble(state) if state and not state.answer else None))
        if answers and await self._store(answers, states):
            for _, uid, answer in answers:
                if answer and (state := states[uid]):
                    _report(state.request, answer[0], len(state.failures), began)
        # Settling deletes an entry, so a position is needed only to get past what this release cannot read.
        # It is never kept for long: after a failover, new ids may be lower than those seen.
        return "0" if answers or last == after else last

    async def _store(self, answers: list[_Settling], states: dict[str, State | None]) -> int:
        """Store answers, and replace each that is too large by the reason. Returns how many it was first to settle."""
        retention = self._settings.retention_seconds
        settled, refused = await self._broker.settle(answers, retention)
        for index, (entry, uid, _) in enumerate(answers):
            if uid in refused and (state := states[uid]):
                for reason in (refused[uid], "too large"):  # each of many thousand choices repeats it
                    failures = dict.fromkeys(range(len(state.request.outlines)), reason)
                    answers[index] = entry, uid, assemble(replace(state, results={}, journals={}, failures=failures))
                    stored, again = await self._broker.settle([answers[index]], retention)
                    settled += stored
                    if not again:
                        break
        return settled

    async def _serve(self) -> None:
        await check_redis(self._broker)
        try:
            others = self._background.run(), self._archiver.run(), self._webhooks.run()
            await together(self._keep_settling(), self._keep_sweeping(), *others)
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
        # A forgotten flag must not delete what was stored for longer, so the default applies only to new answers.
        retention = self._settings.retention_seconds if "retention_seconds" in self._settings.model_fields_set else None
        async for _ in self._heartbeat.beats():
            while await persist(lambda: self._broker.sweep(_SWEEP, retention)) >= _SWEEP:
                await asyncio.sleep(0)


def assemble(state: State) -> tuple[Status, Result]:
    """Put a request's answer together from what its jobs left."""
    results, checked = [], state.request.edge.get("checked", False)
    for index, outline in enumerate(state.request.outlines):
        journal, failure = state.journals.get(index, []), state.failures.get(index)
        results.append(state.results.get(index) or unfinished(outline, journal, failure, checked))
    choices = [choice for result in results for choice in result.choices]
    fingerprint = common_fingerprint(result.fingerprint for result in results)
    answer = Result(choices, sum((result.usage for result in results), Usage()), fingerprint=fingerprint)
    # Prompts stand alone, but a list of vectors or a ranking is of no use with a hole in it.
    # A choice that missed its schema has an error too, but its job has a result.
    errors = [it.error and job not in state.results for job, result in enumerate(results) for it in result.choices]
    failed = (any if choices[0].task in pooling_tasks() else all)(errors)
    return state.cancelled or ("failed" if failed else "completed"), answer


def unfinished(outline: Outline, journal: list[Entry], error: str | None, checked: bool = False) -> Result:
    """Make the result of a job that failed, or with no `error` was aborted. It keeps the text that was visible.

    Where choices are to be `checked` against a schema, none has been, so none counts as finished.
    """
    visible: list[list[Entry]] = [[] for _ in range(outline.choices)]
    for entry in journal:
        if entry.visible:
            visible[entry.choice].append(entry)
    # If every choice had finished, it was a later stage that failed, and each choice gets that error.
    later = bool(error) and all(entries and entries[-1].finish for entries in visible)
    choices = []
    for number, entries in enumerate(visible):
        cut: Finish = "error" if error else "abort"
        finish = (entries[-1].finish if entries and not (later or checked) else None) or cut
        choices.append(
            Choice(
                index=outline.first_choice + number,
                task=outline.task,
                text="".join(entry.text for entry in entries),
                finish=finish,
                logprobs=[logprob for entry in entries for logprob in entry.logprobs],
                prompt_logprobs=entries[0].prompt_logprobs if entries else [],
                error=error if finish == "error" else None,
            )
        )
    made = sum(len(entry.tokens) for entry in journal)
    usage = Usage(outline.prompt_tokens, made, journal[0].cached_tokens if journal else 0)
    usage = sum((entry.usage for entry in journal if entry.record and entry.usage), usage)  # a custom task's calls
    return Result(choices, usage, fingerprint=common_fingerprint(entry.fingerprint for entry in journal))


def _report(request: Request, status: Status = "completed", failures: int = 0, began: float | None = None) -> None:
    """Log and trace a settled request. The defaults fit one that a script settled, with its only result."""
    # A batch's row or a custom task's call is a part of something that has its own line in the log.
    is_part = "row" in request.edge or "call" in request.edge
    level = logging.DEBUG if is_part else logging.INFO
    with about(request.id), tracing.span("settle", request.trace, start=began) as span:
        failed = f"; {failures} of {len(request.outlines)} prompts failed" if failures and status != "failed" else ""
        log.log(level, "%s after %.3f s%s", status, max(time.time() - request.created, 0), failed)
        if span.recording:
            span.note({tracing.REQUEST_ID: request.id, "headrace.status": status, "headrace.failures": failures})
            if status in ("failed", "expired"):
                span.fail(status)


def batch_jobs(settings: AggregatorSettings, broker: Broker) -> dict[str, BackgroundJob]:
    """Return the background jobs, under the names by which the scripts queue them."""
    store = FileStore(settings)
    driver = Driver(broker, store, settings.feed_jobs)

    async def discard_file(id: str) -> Reschedule | None:
        if not await broker.batch_store.discard_file(id):
            return Reschedule()
        await store.remove(content_of(id))
        return None

    async def discard_media(name: str) -> Reschedule | None:
        if not await broker.batch_store.discard_media(name):
            return Reschedule()
        await store.remove(name)
        return None

    return {
        "advance_batch": driver.advance,
        "forget_batch": driver.forget,
        "discard_file": discard_file,
        "discard_media": discard_media,
        "send_webhook": partial(queue_batch_callback, broker),
    }


def run(settings: AggregatorSettings) -> None:
    async def main() -> None:
        await Aggregator(settings, Broker(settings)).run()

    configure_logs("aggregator", settings)
    with sending_traces("aggregator", settings):
        run_until_signal(main())
