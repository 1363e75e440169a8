"""Gathers the facts about this machine. It goes as far as the installed extras allow."""

import logging
import math
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec

from headrace.observability.diagnosis import machine as checks
from headrace.observability.diagnosis.findings import Finding, counted, size
from headrace.tables.errors import MissingExtra
from headrace_cli import host
from headrace_cli.arguments import unknown_variables


def diagnose(alone: bool) -> list[Finding]:
    """Check this machine. `alone` means that it is to run all of `headrace serve`, and not just a worker."""
    missing, model = host.missing_packages(), os.environ.get("HEADRACE_MODEL")
    if model and missing["worker"] and os.environ.get("HEADRACE_ENGINE") != "remote":
        raise MissingExtra("--model", missing["worker"][0], "worker")
    findings = [checks.check_extras(missing)]
    if alone and not os.environ.get("HEADRACE_REDIS_URL"):
        findings.append(checks.check_programs(host.redis_programs(), bool(find_spec("fakeredis"))))
    if not missing["service"]:
        findings += checks.check_variables(unknown_variables())
        findings += _port_and_data() if alone else ()
    if not missing["worker"] and os.environ.get("HEADRACE_ENGINE") != "remote":
        _silence_logs()
        findings += _model() if model else _processor()
    return findings


def _port_and_data() -> Iterator[Finding]:
    from headrace.settings.gateway import GatewaySettings
    from headrace_cli.doctor.deployment import has_gateway
    from headrace_cli.flags import load
    from headrace_cli.serve.private_redis import is_locked

    settings = load(GatewaySettings)
    address = settings.host, settings.port
    folder, port_error = host.try_folder(settings.data_dir, settings.disk_reserve_mb), host.port_error(*address)
    locked = is_locked(folder.path)
    own = locked and port_error and has_gateway()  # a running `serve` holds both, which is no problem
    yield checks.check_data(replace(folder, locked=locked and not own))
    yield checks.serving(*address) if own else checks.check_port(*address, port_error)


def _processor() -> Iterator[Finding]:
    from headrace.settings.worker import QUANTIZED, WorkerSettings
    from headrace_cli.flags import load
    from headrace_worker.engine.interface import LoadError
    from headrace_worker.engine.loading.host import detect_device, free_memory, total_memory, usable_cores
    from headrace_worker.engine.loading.selection import kernels_name

    settings = load(WorkerSettings)
    if (device := detect_device() if settings.device == "auto" else settings.device) != "cpu":
        yield Finding("ok", "path", f"models would run on {device}")
    else:
        try:
            kernels = kernels_name(QUANTIZED.get(settings.weights, 0))
            yield Finding("ok", "path", f"{kernels}, on {counted(usable_cores(), 'core')}, for the Llama family")
        except LoadError as lack:
            yield Finding("warning", "path", f"portable, which is slower, since {lack}", "use a newer processor")
    free, total = size(free_memory()), size(total_memory())
    yield Finding("ok", "memory", f"{free} free of {total}; --model weighs one against it")


def _model() -> Iterator[Finding]:
    from headrace_worker.engine.pooling.load import pooling_kind

    from headrace.observability.diagnosis.workers import check_cache, check_host, check_path
    from headrace.settings.common import ServeSettings
    from headrace.settings.worker import QUANTIZED, WorkerSettings
    from headrace_cli.flags import load
    from headrace_worker.engine.interface import EngineConfig, LoadError
    from headrace_worker.engine.loading.host import gpus_for, usable_cores
    from headrace_worker.engine.loading.sizing import forecast

    settings, workers = load(WorkerSettings), max(load(ServeSettings).worker_range[1], 1)
    config = EngineConfig.of(settings)
    config = replace(config, threads=config.threads or max(usable_cores() // workers, 1))
    if config.weights not in QUANTIZED:
        workers = math.ceil(workers / (gpus_for(config.device) or 1))  # those that share a device
    try:
        if kind := pooling_kind(config):
            yield Finding("ok", "model", f"{config.model} would take the task {kind}; its memory is not weighed")
            return
        seen = forecast(config, workers)
    except LoadError as error:
        text, _, remedy = str(error).partition("; ")
        yield Finding("problem", "model", text, remedy or "choose another model")
        return
    if seen.download:
        yield checks.check_download(config.model, seen.download, host.try_folder(seen.folder))
    else:
        yield Finding("ok", "model", f"{config.model} is on this machine")
    yield check_path(seen.setup)
    if (fit := check_host([seen.setup] * workers, seen.free)).level != "problem":
        yield check_cache(seen.setup)
    yield fit


def _silence_logs() -> None:
    """Hide the worker's log, which the findings repeat. At a terminal, still announce the slow model inspection."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # huggingface_hub reads it on import
    logging.getLogger("headrace_worker").addHandler(logging.NullHandler())
    if sys.stderr.isatty():
        slow = logging.getLogger("headrace_worker.engine.loading.model_info")
        slow.setLevel(logging.INFO)
        slow.addHandler(logging.StreamHandler())
