"""Runs the processes of `headrace serve`, and says when they are ready."""

import asyncio
import logging
import sys
import time
from contextlib import ExitStack

from headrace.broker import Broker, persist
from headrace.observability.logs import configure_logs
from headrace.observability.otlp import check_traces
from headrace.registry import TASKS
from headrace.service import CannotStart, check_redis, default_name, run_until_signal, together
from headrace.settings.common import ServeSettings
from headrace.settings.gateway import GatewaySettings
from headrace.settings.worker import QUANTIZED, WorkerSettings
from headrace_cli.arguments import variables
from headrace_cli.host import port_error
from headrace_cli.serve.private_redis import private_redis
from headrace_cli.serve.recovery import Recovery
from headrace_cli.serve.scaler import Scaler
from headrace_cli.serve.supervisor import Child, Supervisor
from headrace_worker.engine.loading.host import gpus_for, total_memory, usable_cores

log = logging.getLogger(__name__)


def plan_workers(settings: WorkerSettings, model_workers: int, cores: int) -> dict[str, dict[str, str]]:
    """Name the workers to run, and give each its tasks and its share of the cores."""
    prefix = settings.name or default_name()
    light = [task for task in settings.task_names if TASKS[task].needs is None]
    heavy = settings.model_tasks
    plan = {f"{prefix}-graph": {"tasks": ",".join(light)}} if light else {}
    plan |= {f"{prefix}-{task}": {"tasks": task} for task in settings.other_models}
    for number in range(model_workers if heavy else 0):
        share = cores // model_workers + (number < cores % model_workers)
        plan[f"{prefix}-{number + 1}"] = {"tasks": ",".join(heavy), "threads": str(settings.threads or max(share, 1))}
    return plan


def with_a_worker_per_gpu(settings: ServeSettings, worker: WorkerSettings) -> ServeSettings:
    """Fill in the default of --workers. Each worker finds a GPU for itself."""
    if "workers" in settings.model_fields_set or worker.engine == "remote" or worker.weights in QUANTIZED:
        return settings
    return settings.model_copy(update={"workers": str(gpus_for(worker.device) or 1)})


def launch(settings: ServeSettings, gateway: GatewaySettings, worker: WorkerSettings) -> None:
    configure_logs("serve", settings)
    check_traces(settings)  # fail once here, and not in every child
    settings = with_a_worker_per_gpu(settings, worker)
    with ExitStack() as resources:
        redis, recovery = [], Recovery(settings.data_dir.expanduser().absolute(), gateway.disk_reserve_mb)
        if not settings.redis_url:
            child, url = resources.enter_context(private_redis(recovery, _maxmemory(settings)))
            redis, settings = [child], settings.model_copy(update={"redis_url": url})
        _await_port(gateway)
        supervisor = resources.enter_context(Supervisor())
        always, workers = (plan_workers(worker, count, usable_cores()) for count in settings.worker_range)
        spares = {name: workers.pop(name) for name in list(workers) if name not in always}
        services = _run_services(supervisor, settings, gateway, workers, spares, own_redis=bool(redis))
        run_until_signal(together(supervisor.supervise(redis), services, recovery.watch_disk()))


def _maxmemory(settings: ServeSettings) -> int:
    # A quarter leaves room for the models, for accepted work that writes past the bound, and for a rewrite's fork.
    return total_memory() // 4 if settings.redis_memory_mb is None else settings.redis_memory_mb << 20


def _await_port(gateway: GatewaySettings) -> None:
    """Fail before any child starts if the gateway's port is taken."""
    for _ in range(20):  # the gateway of a `serve` that was just killed may still hold it
        if not (cause := port_error(gateway.host, gateway.port)):
            return
        time.sleep(0.05)
    place = f"{gateway.host} port {gateway.port}"
    raise CannotStart(f"cannot listen on {place}: {cause}; choose another with --host or --port")


async def _run_services(
    supervisor: Supervisor,
    settings: ServeSettings,
    gateway: GatewaySettings,
    workers: dict[str, dict[str, str]],
    spares: dict[str, dict[str, str]],
    own_redis: bool,
) -> None:
    def service(title: str, command: str, **own: str) -> Child:
        # Settings go in variables, because any user can read a process's flags.
        env = variables({"redis_url": settings.redis_url, "model": settings.model, **own})
        return Child(title, [sys.executable, "-m", "headrace_cli", command], env)

    def as_children(planned: dict[str, dict[str, str]]) -> dict[str, Child]:
        return {name: service(f"worker {name}", "worker", name=name, **own) for name, own in planned.items()}

    async def announce_and_scale() -> None:
        wanted = {"gateway", "aggregator", *workers}
        while wanted - await ready_members():
            await asyncio.sleep(0.2)
        supervisor.has_been_ready = True
        host = f"[{gateway.host}]" if ":" in gateway.host else gateway.host
        print(f"Headrace is ready at http://{host}:{gateway.port}", flush=True)
        if spares:
            await Scaler(supervisor, broker.control, settings.model, least, as_children(spares)).run()
        await broker.close()

    async def ready_members() -> set[str]:
        fresh = [member for member in await persist(broker.members) if member.ready and member.id not in earlier]
        return {member.name if member.service == "worker" else member.service for member in fresh}

    broker, (least, most) = Broker(settings), settings.worker_range
    if not own_redis:  # the private Redis needs no check, and is still starting
        await check_redis(broker)
    earlier = {member.id for member in await persist(broker.members)}  # killed services stay listed for a while
    children = [*as_children(workers).values(), service("gateway", "gateway"), service("aggregator", "aggregator")]
    children += [service("controller", "controller")] if most > 1 else []
    await together(supervisor.supervise(children), announce_and_scale())
