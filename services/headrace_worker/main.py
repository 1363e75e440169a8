"""The worker process: graph jobs at once, and other jobs once their modules or their model have loaded."""

import asyncio
import gc
import logging
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pkgutil import resolve_name

from msgspec.structs import replace

from headrace.broker import Broker, TooLarge, persist
from headrace.event_loop import on_thread
from headrace.messages import Member
from headrace.observability.logs import configure_logs
from headrace.observability.otlp import sending_traces
from headrace.registry import CUSTOM, ENGINES, TASKS, pooling_tasks
from headrace.service import (
    CannotStart,
    Heartbeat,
    answer_probes,
    check_redis,
    default_name,
    new_id,
    run_until_signal,
    together,
)
from headrace.settings.common import listed
from headrace.settings.worker import WorkerSettings
from headrace_worker.engine.interface import Dead, Engine, EngineConfig, Hung, LoadError
from headrace_worker.intake import Intake
from headrace_worker.jobs import task_named

log = logging.getLogger(__name__)


def load_engine(config: EngineConfig) -> Engine:
    """Import and load the chosen engine. No other is imported, since a worker may lack the others' dependencies."""
    if ENGINES[config.engine] == ENGINES["auto"]:  # any other finds its model in its own way
        from headrace_worker.engine.pooling.plan import pooling_kind

        if kind := pooling_kind(config):
            return load_pooling(kind, config)
    load: Callable[[EngineConfig], Engine] = resolve_name(f"headrace_worker.engine.{ENGINES[config.engine]}")
    return load(config)


def load_pooling(kind: str, config: EngineConfig) -> Engine:
    path = "remote.pooler:load_remote_pooler" if config.engine == "remote" else "pooling.load:load_pooler"
    load: Callable[[EngineConfig, str], Engine] = resolve_name(f"headrace_worker.engine.{path}")
    return load(config, kind)


def load_beside(task: str, config: EngineConfig) -> Engine:
    """Load a model that has a flag of its own."""
    return load_pooling(task, config.beside(config.model)) if task in pooling_tasks() else load_audio(task, config)


def load_audio(task: str, config: EngineConfig) -> Engine:
    module, extra = ("whisper", "worker") if task == "transcription" else ("piper", "voice")
    try:
        load: Callable[[EngineConfig], Engine] = resolve_name(f"headrace_worker.engine.audio.{module}:load_{module}")
    except ImportError as error:
        raise LoadError(f'the {task} task needs {error.name}; install the "{extra}" extra') from error
    return load(config)


class Worker:
    def __init__(self, settings: WorkerSettings, broker: Broker, load: Callable[[EngineConfig], Engine]) -> None:
        self._settings = settings
        self._broker = broker
        self._name = settings.name or default_name()
        self._intakes: list[Intake] = []
        self._healthy = True
        tasks = {name: TASKS[name] for name in settings.task_names}
        self._plain = {name: task.version for name, task in tasks.items() if task.needs is None}
        modelled = {name: tasks[name].version for name in settings.model_tasks}
        if pooled := next((name for name in modelled if name in pooling_tasks()), None):
            load = partial(load_pooling, pooled)
        self._models = [(settings.model, modelled, load)] if modelled else []
        for name, model in settings.other_models.items():
            if name in settings.task_names:
                self._models.append((model, {name: TASKS[name].version}, partial(load_beside, name)))
        for name in settings.task_names:
            task_named(name)

    async def run(self) -> None:
        await together(answer_probes(self._settings, lambda: self._healthy, self._ready), self._serve())

    def _ready(self) -> bool:
        expected = bool(self._plain) + bool(self._settings.custom_tasks) + len(self._models)
        return self._healthy and sum(intake.heartbeat.connected for intake in self._intakes) == expected

    async def _serve(self) -> None:
        await check_redis(self._broker)
        try:
            with_models = (self._serve_with_model(*it) for it in self._models)
            await together(self._serve_without_model(), self._serve_custom(), *with_models)
        except Hung as error:
            log.error("%s; leaving its jobs to other workers", error)
            self._healthy = False
            if not isinstance(error, Dead):
                await asyncio.sleep(self._settings.lease_seconds)  # long enough for a health check to see it
            raise

    async def _serve_without_model(self) -> None:
        if self._plain:
            await self._take(Member(id=new_id(), service="worker", name=self._name, tasks=self._plain), None)

    async def _serve_custom(self) -> None:
        if not (wanted := self._settings.custom_tasks):
            return
        try:
            from headrace_worker.custom.processes import Host
            from headrace_worker.custom.runner import CustomTasks
        except ImportError as error:
            raise CannotStart(f'custom tasks need {error.name}; install the "tasks" extra') from error
        with closing(Host(listed(self._settings.task_modules))) as host:
            found = {card.name: card for card in await host.load()}
            if unknown := [name for name in wanted if name != CUSTOM and name not in found]:
                raise CannotStart(f"there is no task {unknown[0]!r}; choose among {', '.join([*TASKS, *found])}")
            cards = [card for name, card in found.items() if name in wanted or CUSTOM in wanted]
            await persist(lambda: self._broker.custom.publish(cards))
            tasks = {card.name: card.version for card in cards}
            log.info("loaded the custom tasks %s", ", ".join(tasks))
            member = Member(id=new_id(), service="worker", name=self._name, tasks=tasks)
            custom = CustomTasks(host, cards, self._broker, member.id, self._settings)
            self._intakes.append(intake := Intake(self._broker, self._settings, member, None, custom))
            await together(intake.run(), host.watch())

    async def _serve_with_model(
        self, model: str, tasks: dict[str, int], load: Callable[[EngineConfig], Engine]
    ) -> None:
        served = model if tasks.keys() & self._settings.other_models else self._settings.served_name
        member = Member(id=new_id(), service="worker", name=self._name, model=served, tasks=tasks)
        engine = await self._load_engine(model, replace(member, ready=False), load)
        if engine.card.pooling:  # a --model that embeds or reranks has that one task, in place of those that generate
            tasks = {engine.card.kind: TASKS[engine.card.kind].version}
            member = replace(member, tasks=tasks)
        for task in tasks:
            if TASKS[task].needs not in engine.capabilities:
                raise CannotStart(
                    f"the {engine.card.engine} engine cannot {TASKS[task].needs}; leave {task} out of --tasks"
                )
        try:
            await persist(lambda: self._broker.publish_card(engine.card, engine.tokenizer.vocabulary))
            await self._take(replace(member, model=engine.card.model, revision=engine.card.revision), engine)
        except TooLarge as error:
            raise CannotStart(f"the tokenizer of {model} cannot be published: {error}") from error
        except asyncio.CancelledError:
            with suppress(TimeoutError):
                await asyncio.wait_for(on_thread(engine.close), 5)
            raise

    async def _load_engine(self, model: str, loading: Member, load: Callable[[EngineConfig], Engine]) -> Engine:
        heartbeat = Heartbeat(self._broker, lambda: loading)

        async def keep_beating() -> None:
            async for _ in heartbeat.beats():
                pass

        template = self._settings.chat_template if loading.model == self._settings.served_name else None
        config = EngineConfig.of(self._settings, model=model, served_model_name=loading.model, chat_template=template)
        log.info("loading %s", config.model)
        start, beating = time.monotonic(), asyncio.create_task(keep_beating())
        try:
            engine = await on_thread(lambda: load(config))
        except BaseException as error:
            beating.cancel()
            await heartbeat.leave()
            if isinstance(error, LoadError):
                raise CannotStart(str(error)) from error
            raise
        beating.cancel()
        gc.freeze()  # what was loaded stays, so no collection need walk it while a step waits
        log.info(
            "%s is ready on the %s engine after %.1f s", config.model, engine.card.engine, time.monotonic() - start
        )
        return engine

    async def _take(self, member: Member, engine: Engine | None) -> None:
        intake = Intake(self._broker, self._settings, member, engine)
        self._intakes.append(intake)
        await intake.run()


def run(settings: WorkerSettings, load: Callable[[EngineConfig], Engine] = load_engine) -> None:
    async def main() -> None:
        await Worker(settings, Broker(settings), load).run()

    sys.setswitchinterval(0.001)  # the engine's thread must not wait out a whole step for the event loop's GIL
    configure_logs("worker", settings, settings.name)
    try:
        with sending_traces("worker", settings, settings.name):
            run_until_signal(main())
    except Hung:
        raise SystemExit(1) from None
