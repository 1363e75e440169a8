"""`headrace measure`: times a model's steps here, for `headrace plan`."""

from argparse import ArgumentParser
from collections.abc import Sequence

import msgspec

from headrace.settings.worker import WorkerSettings
from headrace_cli.failure import Exit, Failure
from headrace_cli.flags import export_flags, load

_FLAGS = (
    *("model", "revision", "device", "weights", "threads", "kv_cache_mb", "step_tokens", "batch_max_size"),
    *("trust_remote_code", "cache_dir"),
)
_ROUNDS = 5
_SERVICES_SECONDS = 0.002  # what the journal, Redis and a gateway add to a step, fitted on two CPU cores


def measure(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    export_flags(parser, arguments, WorkerSettings, without=WorkerSettings.model_fields.keys() - _FLAGS)
    settings = load(WorkerSettings).model_copy(update={"engine": "paged"})
    from headrace_planner.device import Device, measure_costs
    from headrace_planner.simulation import Unplannable
    from headrace_worker.engine.interface import EngineConfig, LoadError
    from headrace_worker.engine.loading.factory import load_engine

    try:
        engine = load_engine(EngineConfig.of(settings))
        assert engine.connector
        model = engine.connector.runner
        step_tokens = settings.step_tokens or model.step_tokens
        costs = measure_costs(model, step_tokens, _ROUNDS)
    except (LoadError, Unplannable) as error:
        raise Failure(str(error), Exit.CANNOT_START) from error
    device = Device(
        name=model.name,
        model=settings.model,
        measured=True,
        costs=msgspec.structs.replace(costs, per_step=_SERVICES_SECONDS),
        pages=model.pages,
        page_bytes=model.page_bytes,
        step_tokens=step_tokens,
        places=settings.batch_max_size or engine.batch_size,
    )
    engine.close()
    print(msgspec.json.encode(device).decode())
