"""The commands that run services. Each imports its service last, so that --help and a bad setting answer quickly."""

from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from typing import TypeVar

from headrace.settings.common import (
    AggregatorSettings,
    CommonSettings,
    ControllerSettings,
    ServeSettings,
    StoreSettings,
)
from headrace.settings.gateway import GatewaySettings
from headrace.settings.worker import WorkerSettings
from headrace.tables.errors import MissingExtra, needs_extra
from headrace_cli.failure import Exit, Failure
from headrace_cli.flags import export_flags, exported, load
from headrace_cli.host import missing_packages, try_folder
from headrace_cli.serve.config import KINDS, PER_PROCESS, apply_config

Settings = TypeVar("Settings", bound=CommonSettings)


def serve(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    """Check every service's settings, so that a bad one is reported before any process starts, and run them all."""
    export_flags(parser, arguments, *KINDS, without=PER_PROCESS)
    tables = apply_config()
    settings, gateway = load(ServeSettings), load(GatewaySettings)
    load(AggregatorSettings)
    load(ControllerSettings)
    if gateway.port == 0:
        raise Failure("--port is 0, but a restarted gateway has to keep its port; choose one", Exit.BAD_SETTING)
    from headrace_cli.serve.launch import launch
    from headrace_cli.serve.workers import partial_upstream, pools_of

    pools = pools_of(tables)
    with exported(partial_upstream()):
        worker = load(WorkerSettings)
    _check_extras(worker, has_model_workers=False)
    for pool in pools:
        _check_extras(pool.settings, has_model_workers=pool.most > 0)
        _check_template(pool.settings)
    _check_store(gateway)
    start(lambda settings: launch(settings, gateway, worker, pools), settings)


def gateway(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    _check_store(settings := _parse(parser, arguments, GatewaySettings))
    from headrace_gateway.main import run

    start(run, settings)


def worker(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    settings = _parse(parser, arguments, WorkerSettings)
    smaller_extra = "remote" if settings.engine == "remote" else "graph" if settings.task_names == ["graph"] else None
    with needs_extra(smaller_extra if settings.task_names else "tasks"):
        from headrace_worker.main import run

        _check_template(settings)
        start(run, settings)


def aggregator(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    _check_store(settings := _parse(parser, arguments, AggregatorSettings))
    from headrace_aggregator.main import run

    start(run, settings)


def controller(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    settings = _parse(parser, arguments, ControllerSettings)
    from headrace_controller.main import run

    start(run, settings)


def _parse(parser: ArgumentParser, arguments: Sequence[str], kind: type[Settings]) -> Settings:
    export_flags(parser, arguments, kind)
    return load(kind)


def _check_store(settings: StoreSettings) -> None:
    """Fail if a given --data-dir cannot be written. The default is not tested, since many deployments never use it."""
    is_given = "data_dir" in settings.model_fields_set and not settings.files_url
    if is_given and (cause := try_folder(settings.data_dir / "files").refusal):
        raise Failure(f"cannot write to --data-dir {settings.data_dir}: {cause}; give another", Exit.CANNOT_START)


def _check_template(settings: WorkerSettings) -> None:
    """Fail on a bad --chat-template now, and not once a model has been fetched."""
    if settings.chat_template and settings.model_tasks:
        from headrace_worker.engine.chat_template import read_template
        from headrace_worker.engine.interface import LoadError

        try:
            read_template(settings.chat_template)
        except LoadError as error:
            raise Failure(str(error), Exit.BAD_SETTING) from error


def start(run: Callable[[Settings], None], settings: Settings) -> None:
    from headrace.service import CannotStart
    from headrace_cli.redis_url import check_redis_url

    if settings.redis_url:  # `serve` may have none yet
        check_redis_url(settings.redis_url)
    try:
        run(settings)
    except CannotStart as error:
        raise Failure(str(error), Exit.CANNOT_START) from error


def _check_extras(worker: WorkerSettings, has_model_workers: bool) -> None:
    needed = ["gateway", *["graph"] * ("graph" in worker.task_names)]
    if (has_model_workers and worker.model_tasks) or worker.embedding_model or worker.rerank_model:
        needed.append("remote" if worker.engine == "remote" else "worker")
    missing = missing_packages()
    for extra in needed + ["voice"] * bool(worker.voice_model):
        if missing.get(extra):
            raise MissingExtra("this command", missing[extra][0], "voice" if extra == "voice" else "serve")
