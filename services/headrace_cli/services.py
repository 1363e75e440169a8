"""The commands that run one service. Each imports it last, so that --help and a bad setting answer quickly."""

from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from typing import TypeVar

from headrace.settings.aggregator import AggregatorSettings
from headrace.settings.common import CommonSettings
from headrace.settings.controller import ControllerSettings
from headrace.settings.files import StoreSettings
from headrace.settings.gateway import GatewaySettings
from headrace.settings.worker import WorkerSettings
from headrace_cli.failure import Exit, Failure, needing
from headrace_cli.flags import export_flags, load
from headrace_cli.host import try_folder

Settings = TypeVar("Settings", bound=CommonSettings)


def gateway(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    export_flags(parser, arguments, GatewaySettings)
    settings = load(GatewaySettings)
    check_store(settings)
    from headrace_gateway.main import run

    start(run, settings)


def worker(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    export_flags(parser, arguments, WorkerSettings)
    settings = load(WorkerSettings)
    with needing("remote" if settings.engine == "remote" else "graph" if settings.task_names == ["graph"] else None):
        from headrace_worker.main import run

        start(run, settings)


def aggregator(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    export_flags(parser, arguments, AggregatorSettings)
    settings = load(AggregatorSettings)
    check_store(settings)
    from headrace_aggregator.main import run

    start(run, settings)


def controller(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    export_flags(parser, arguments, ControllerSettings)
    settings = load(ControllerSettings)
    from headrace_controller.main import run

    start(run, settings)


def check_store(settings: StoreSettings) -> None:
    """Fail if a given --data-dir cannot be written. The default is not tested, since many deployments never use it."""
    is_given = "data_dir" in settings.model_fields_set and not settings.files_url
    if is_given and (cause := try_folder(settings.data_dir / "files").refusal):
        raise Failure(f"cannot write to --data-dir {settings.data_dir}: {cause}; give another", Exit.CANNOT_START)


def start(run: Callable[[Settings], None], settings: Settings) -> None:
    from headrace.service import CannotStart
    from headrace_cli.redis_url import check_redis_url

    if settings.redis_url:  # `serve` may have none yet
        check_redis_url(settings.redis_url)
    try:
        run(settings)
    except CannotStart as error:
        raise Failure(str(error), Exit.CANNOT_START) from error
