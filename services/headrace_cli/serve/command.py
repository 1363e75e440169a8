"""`headrace serve`: reads the settings of every service, so that a bad one is reported before anything starts."""

import os
from argparse import ArgumentParser
from collections.abc import Sequence

from headrace.catalog import TASKS
from headrace.settings.aggregator import AggregatorSettings
from headrace.settings.controller import ControllerSettings
from headrace.settings.gateway import GatewaySettings
from headrace.settings.serve import ServeSettings
from headrace.settings.worker import WorkerSettings
from headrace_cli.arguments import variable
from headrace_cli.failure import Exit, Failure
from headrace_cli.flags import export_flags, load
from headrace_cli.host import missing_packages
from headrace_cli.services import check_store, start

_PER_PROCESS = ("health_port", "health_host", "transfer_port")  # several children cannot share one port


def serve(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    kinds = (ServeSettings, GatewaySettings, WorkerSettings, AggregatorSettings, ControllerSettings)
    export_flags(parser, arguments, *kinds, without=_PER_PROCESS)
    for name in _PER_PROCESS:
        os.environ.pop(variable(name), None)
    settings, gateway, worker = load(ServeSettings), load(GatewaySettings), load(WorkerSettings)
    load(AggregatorSettings)
    load(ControllerSettings)
    if gateway.port == 0:
        raise Failure("--port is 0, but a restarted gateway has to keep its port; choose one", Exit.BAD_SETTING)
    _check_extras(worker, has_model_workers=settings.worker_range[1] > 0)
    check_store(gateway)
    from headrace_cli.serve.launch import launch

    start(lambda settings: launch(settings, gateway, worker), settings)


def _check_extras(worker: WorkerSettings, has_model_workers: bool) -> None:
    needed = ["gateway", *["graph"] * ("graph" in worker.task_names)]
    if has_model_workers and any(task in TASKS and TASKS[task].needs_model for task in worker.task_names):
        needed.append("remote" if worker.engine == "remote" else "worker")
    absent = missing_packages()
    for extra in needed:
        if absent.get(extra):
            raise Failure.missing(absent[extra][0], "serve")
    if worker.voice_model and absent.get("voice"):
        raise Failure.missing(absent["voice"][0], "voice")
