"""Runs the processes of `headrace serve`, and says when they are ready."""

import asyncio
import logging
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack

from headrace.broker import Broker, persist
from headrace.observability.logs import configure_logs
from headrace.observability.otlp import check_traces
from headrace.service import CannotStart, check_redis, run_until_signal, together
from headrace.settings.common import ServeSettings
from headrace.settings.gateway import GatewaySettings
from headrace.settings.worker import WorkerSettings
from headrace_cli.arguments import variables
from headrace_cli.host import port_error
from headrace_cli.serve.private_redis import private_redis
from headrace_cli.serve.recovery import Recovery
from headrace_cli.serve.scaler import Scaler
from headrace_cli.serve.supervisor import Child, Supervisor
from headrace_cli.serve.workers import Pool, Workers, plan_model_workers, plan_other_workers
from headrace_worker.engine.loading.host import total_memory, usable_cores

log = logging.getLogger(__name__)


def launch(settings: ServeSettings, gateway: GatewaySettings, worker: WorkerSettings, pools: Sequence[Pool]) -> None:
    configure_logs("serve", settings)
    check_traces(settings)  # fail once here, and not in every child
    with ExitStack() as resources:
        redis, recovery = [], Recovery(settings.data_dir.expanduser().absolute(), gateway.disk_reserve_mb)
        if not settings.redis_url:
            child, url = resources.enter_context(private_redis(recovery, _maxmemory(settings)))
            redis, settings = [child], settings.model_copy(update={"redis_url": url})
        _await_port(gateway)
        supervisor = resources.enter_context(Supervisor())
        workers, spares = plan_other_workers(worker), []
        for pool, plan in zip(pools, plan_model_workers(pools, usable_cores()), strict=True):
            workers |= dict(list(plan.items())[: pool.least])
            spares.append((pool, dict(list(plan.items())[pool.least :])))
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
    workers: Workers,
    spares: Sequence[tuple[Pool, Workers]],
    own_redis: bool,
) -> None:
    def service(title: str, command: str, **own: str) -> Child:
        # Settings go in variables, because any user can read a process's flags.
        env = variables({"redis_url": settings.redis_url, **own})
        return Child(title, [sys.executable, "-m", "headrace_cli", command], env)

    def as_children(planned: Workers) -> dict[str, Child]:
        return {name: service(f"worker {name}", "worker", name=name, **own) for name, own in planned.items()}

    async def announce_and_scale() -> None:
        wanted = {"gateway", "aggregator", *workers}
        while wanted - await ready_members():
            await asyncio.sleep(0.2)
        supervisor.has_been_ready = True
        host = f"[{gateway.host}]" if ":" in gateway.host else gateway.host
        print(f"Headrace is ready at http://{host}:{gateway.port}", flush=True)
        scalers = [
            Scaler(supervisor, broker.control, pool.settings.served_name, pool.least, as_children(its))
            for pool, its in spares
            if its
        ]
        await together(*(scaler.run() for scaler in scalers))
        await broker.close()

    async def ready_members() -> set[str]:
        fresh = [member for member in await persist(broker.members) if member.ready and member.id not in earlier]
        return {member.name if member.service == "worker" else member.service for member in fresh}

    broker, pools = Broker(settings), [pool for pool, _ in spares]
    if not own_redis:  # the private Redis needs no check, and is still starting
        await check_redis(broker)
    earlier = {member.id for member in await persist(broker.members)}  # killed services stay listed for a while
    children = [*as_children(workers).values(), service("gateway", "gateway", model=pools[0].settings.served_name)]
    children += [service("aggregator", "aggregator")]
    children += [service("controller", "controller")] if any(pool.most > 1 for pool in pools) else []
    await together(supervisor.supervise(children), announce_and_scale())
