"""Plans the workers of `headrace serve`, and divides the machine among them. `headrace doctor` reads the same plan."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from headrace.registry import TASKS
from headrace.service import default_name
from headrace.settings.common import ServeSettings
from headrace.settings.worker import WorkerSettings
from headrace_cli.arguments import variable
from headrace_cli.failure import Exit, Failure
from headrace_cli.flags import exported, load
from headrace_worker.engine.interface import QUANTIZED
from headrace_worker.engine.loading.host import detect_device, gpus_for

Workers = dict[str, dict[str, str]]  # by name, each with the settings in which it differs from `serve`


class Pool(NamedTuple):
    """The workers of one --model."""

    settings: WorkerSettings
    least: int
    most: int
    own: Mapping[str, str] = {}  # its table in --config

    @property
    def tasks(self) -> list[str]:
        return self.settings.model_tasks

    @property
    def size(self) -> int:
        return self.most if self.tasks else 0

    @property
    def device(self) -> str | None:
        """Where its workers compute, or None if another server does."""
        if self.settings.engine == "remote":
            return None
        if self.settings.device != "auto":
            return self.settings.device
        return "cpu" if self.settings.weights in QUANTIZED else detect_device()


def pools_of(tables: Sequence[Mapping[str, str]]) -> list[Pool]:
    """Check the settings of each model of --config, or with none, those of --model. The first is the default one."""
    pools: dict[str, Pool] = {}
    for number, own in enumerate(tables or [{}], 1):
        try:
            with exported(own):
                serve, worker = load(ServeSettings), load(WorkerSettings)
        except Failure as failure:
            raise Failure(f"model {number} of --config: " * bool(own) + str(failure), failure.code) from None
        if worker.served_name in pools:
            message = f"--config has two models named {worker.served_name}; give one a served-model-name of its own"
            raise Failure(message, Exit.BAD_SETTING)
        least, most = with_a_worker_per_gpu(serve, worker, len(tables) or 1).worker_range
        pools[worker.served_name] = Pool(worker, least, most, own)
    return list(pools.values())


def with_a_worker_per_gpu(settings: ServeSettings, worker: WorkerSettings, models: int = 1) -> ServeSettings:
    """Fill in the default of --workers. Each worker finds a GPU for itself."""
    if "workers" in settings.model_fields_set or worker.engine == "remote" or worker.weights in QUANTIZED:
        return settings
    return settings.model_copy(update={"workers": str(gpus_for(worker.device) // models or 1)})


def partial_upstream() -> dict[str, str]:
    """Return blanks for the workers outside the pools, where --config's tables complete a remote engine's settings."""
    whole = os.environ.get(variable("engine")) == "remote" and os.environ.get(variable("upstream_url"))
    return {} if whole else {"engine": "", "upstream_url": ""}


def plan_other_workers(settings: WorkerSettings) -> Workers:
    """Name the workers that need no text model, and give each its tasks."""
    prefix = settings.name or default_name()
    light = [task for task in settings.task_names if TASKS[task].needs is None]
    plan = {f"{prefix}-graph": {"tasks": ",".join(light)}} if light else {}
    plan |= {f"{prefix}-custom": {"tasks": ",".join(custom)}} if (custom := settings.custom_tasks) else {}
    plan |= {f"{prefix}-{task}": {"tasks": task} for task in settings.other_models}
    return {name: own | partial_upstream() for name, own in plan.items()}


def plan_model_workers(pools: Sequence[Pool], cores: int) -> list[Workers]:
    """Name each pool's workers, and give each its tasks and its share of the cores and of its device's memory."""
    local = [pool for pool in pools if pool.device and pool.size]
    spare = cores - sum(pool.size * (pool.settings.threads or 0) for pool in local)
    sharing = sum(pool.size for pool in local if not pool.settings.threads)
    shares = (max(spare // sharing + (at < spare % sharing), 1) for at in range(sharing))
    plans: list[Workers] = []
    for pool in pools:
        settings, common = pool.settings, {**pool.own, "tasks": ",".join(pool.tasks)}
        if pool.device and len(local) > 1 and not settings.memory_share:
            common["memory_share"] = str(1 / max(workers_on(pool.device, local), 1))
        prefix, first = settings.name or default_name(), sum(map(len, plans)) + 1
        plans.append(
            {
                f"{prefix}-{number}": common
                | ({"threads": str(settings.threads or next(shares))} if pool.device else {})
                for number in range(first, first + pool.size)
            }
        )
    return plans


def workers_on(device: str, pools: Sequence[Pool]) -> int:
    """Count the workers that may share a device's memory. Those of `cuda` spread evenly over the GPUs."""
    return math.ceil(sum(pool.size for pool in pools if pool.device == device) / (gpus_for(device) or 1))
