"""Gathers the facts about this machine. It goes as far as the installed extras allow."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.observability.diagnosis import machine as checks
from headrace.observability.diagnosis.findings import Finding, counted, size
from headrace.registry import MODEL_FLAGS, MODEL_SETTINGS, pooling_tasks
from headrace.tables.errors import MissingExtra
from headrace_cli import host
from headrace_cli.arguments import unknown_variables, variable

if TYPE_CHECKING:
    from headrace_worker.engine.interface import EngineConfig


def diagnose(tables: Sequence[Mapping[str, str]], alone: bool) -> list[Finding]:
    """Check this machine, for the models of --config or else for --model.

    `alone` means that it is to run all of `headrace serve`, and not just a worker.
    """
    missing, has_model = host.missing_packages(), bool(tables or os.environ.get("HEADRACE_MODEL"))
    local = any(table.get("engine", os.environ.get("HEADRACE_ENGINE")) != "remote" for table in tables or [{}])
    beside = {task: name for task in pooling_tasks() if (name := os.environ.get(variable(MODEL_SETTINGS[task])))}
    if (has_model or beside) and missing[extra := "worker" if local else "remote"]:
        asker = "--config" if tables else "--model" if has_model else MODEL_FLAGS[min(beside)]
        raise MissingExtra(asker, missing[extra][0], extra)
    findings = [checks.check_extras(missing)]
    if alone and not os.environ.get("HEADRACE_REDIS_URL"):
        findings.append(checks.check_programs(host.redis_programs(), bool(find_spec("fakeredis"))))
    if not missing["service"]:
        findings += checks.check_variables(unknown_variables())
        findings += _port_and_data() if alone else ()
    _silence_logs()
    if has_model or (local and not missing["worker"]):
        findings += _models(tables) if has_model else _processor()
    if beside and os.environ.get(variable("engine")) != "remote":
        findings += _models_beside(beside)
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
    from headrace.settings.worker import WorkerSettings
    from headrace_cli.flags import load
    from headrace_worker.engine.interface import QUANTIZED, LoadError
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


def _models(tables: Sequence[Mapping[str, str]]) -> Iterator[Finding]:
    """Forecast each model's workers as `serve` would start them, and then weigh those on each device together."""
    from headrace.observability.diagnosis.workers import Setup, check_cache, check_host, check_path
    from headrace.settings.worker import WorkerSettings
    from headrace_cli.flags import exported, load
    from headrace_cli.serve.workers import plan_model_workers, pools_of, workers_on
    from headrace_worker.engine.chat_template import read_template
    from headrace_worker.engine.interface import EngineConfig, LoadError
    from headrace_worker.engine.loading.host import usable_cores

    pools = pools_of(tables)
    devices: dict[str, tuple[int, list[Setup]]] = {}  # the free bytes of each, and its workers
    caches: list[tuple[str, Finding]] = []
    for pool, plan in zip(pools, plan_model_workers(pools, usable_cores()), strict=True):
        with exported(next(reversed(plan.values()), pool.own)):  # the last worker has the smallest share
            config = EngineConfig.of(load(WorkerSettings))
        label = f"{pool.settings.served_name}: " * (len(pools) > 1)
        try:
            if config.chat_template:
                read_template(config.chat_template)
            if pool.device is None:
                from headrace_worker.engine.remote.engine import check_remote

                check_remote(config)
                yield Finding("ok", "path", f"{label}remote; its server is not asked until a worker starts")
                continue
            from headrace_worker.engine.loading.sizing import forecast
            from headrace_worker.engine.pooling.plan import pooling_kind

            if kind := next((it for it in pool.tasks if it in pooling_tasks()), None) or pooling_kind(config):
                yield from _pooler(config, kind, label)
                continue
            seen = forecast(config, workers := max(workers_on(pool.device, [pool]), 1))
        except LoadError as error:
            yield _refusal(error, label)
            continue
        yield _download(config.model, seen.download, seen.folder)
        path, cache = (replace(it, text=label + it.text) for it in (check_path(seen.setup), check_cache(seen.setup)))
        yield path
        caches.append((pool.device, cache))
        devices.setdefault(pool.device, (seen.free, []))[1].extend([seen.setup] * workers)
    for device, (free, setups) in devices.items():
        if (fit := check_host(setups, free)).level != "problem":
            yield from (cache for its, cache in caches if its == device)
        yield fit


def _models_beside(models: Mapping[str, str]) -> Iterator[Finding]:
    """Forecast --embedding-model and --rerank-model, which `models` has by task."""
    from headrace.settings.worker import WorkerSettings
    from headrace_cli.flags import exported, load
    from headrace_cli.serve.workers import partial_upstream
    from headrace_worker.engine.interface import EngineConfig, LoadError

    with exported(partial_upstream()):
        config = EngineConfig.of(load(WorkerSettings))
    for task, model in models.items():
        try:
            yield from _pooler(config.beside(model), task, f"{model}: ")
        except LoadError as error:
            yield _refusal(error, f"{MODEL_FLAGS[task]}: ")


def _pooler(config: "EngineConfig", task: str, label: str) -> Iterator[Finding]:
    """Forecast a model that embeds or reranks. Raises LoadError where its worker would refuse its description."""
    from huggingface_hub.constants import HF_HUB_CACHE

    from headrace_worker.engine.pooling.plan import plan_pooler

    plan = plan_pooler(config, task)
    yield _download(config.model, plan.checkpoint.absent_bytes(), Path(HF_HUB_CACHE))
    text = f"{label}the task {task} on {plan.device}, for up to {plan.context:,} tokens"
    if reason := plan.fallback_reason:
        remedy = "accept that; or choose a model of the BERT, XLM-RoBERTa or Llama family, on a CPU or CUDA"
        yield Finding("warning", "path", f"{text}, on the slower torch path, since {reason}", remedy)
    else:
        yield Finding("ok", "path", f"{text}, on our own kernels; its memory is not weighed")


def _download(model: str, needed: int, folder: Path) -> Finding:
    if needed:
        return checks.check_download(model, needed, host.try_folder(folder))
    return Finding("ok", "model", f"{model} is on this machine")


def _refusal(error: Exception, label: str) -> Finding:
    text, _, remedy = str(error).partition("; ")
    return Finding("problem", "model", label + text, remedy or "choose another model")


def _silence_logs() -> None:
    """Hide the worker's log, which the findings repeat. At a terminal, still announce the slow model inspection."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # huggingface_hub reads it on import
    logging.getLogger("headrace_worker").addHandler(logging.NullHandler())
    if sys.stderr.isatty():
        slow = logging.getLogger("headrace_worker.engine.loading.model_info")
        slow.setLevel(logging.INFO)
        slow.addHandler(logging.StreamHandler())
