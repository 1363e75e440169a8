import gc
import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from headrace import Client
from headrace.broker import Broker
from headrace_worker.engine.loading.host import detect_device
from rig.deployment import LEASE, Deployment
from rig.queueing import connect
from rig.stack import PATIENCE, REDIS_PROGRAMS, Process, RedisServer, Served, Stack, needed
from rig.toy import MODEL

if detect_device() != "cuda":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, and any test's transformers may import Triton

# Tests run side by side, so a thread of NumPy's or torch's that spins while it waits takes a core from another test.
os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}
gc.set_threshold(50_000)  # as in the services


def pytest_collection_finish() -> None:
    gc.freeze()  # torch and transformers stay, so no collection need walk them


@pytest.fixture(scope="session")
def needs_redis() -> None:
    needed(*REDIS_PROGRAMS)


@pytest.fixture
def stack(tmp_path: Path) -> Iterator[Stack]:
    """An empty stack. If the test fails, its report shows what each process printed."""
    with Stack(tmp_path) as stack:
        yield stack
        for process in stack.processes:
            print(f"--- {process.log}\n{process.output[-4000:]}")


@pytest.fixture(scope="session")
def _session_stack(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Stack]:
    with Stack(tmp_path_factory.mktemp("session")) as stack:
        yield stack


@pytest.fixture(scope="session")
def _redis(needs_redis: None, _session_stack: Stack) -> RedisServer:
    return _session_stack.redis(appendonly="no")


@pytest.fixture(scope="session")
def _fake_redis(_session_stack: Stack) -> RedisServer:
    return _session_stack.fake_redis()


@pytest.fixture
def redis_url(_redis: RedisServer) -> str:
    """An empty real Redis, shared between tests. To kill or configure one, use `stack.redis()`."""
    return _emptied(_redis)


@pytest.fixture
def fake_redis_url(_fake_redis: RedisServer) -> str:
    """An empty fakeredis, served as `headrace serve` does where there is no Redis."""
    return _emptied(_fake_redis)


@pytest.fixture(params=["redis_url", "fake_redis_url"])
def url(request: pytest.FixtureRequest) -> str:
    """Each kind of Redis in turn. A module that needs only one has its own `url`."""
    return request.getfixturevalue(request.param)


@pytest.fixture
async def broker(url: str) -> AsyncIterator[Broker]:
    broker = connect(url)
    yield broker
    await broker.close()


# It ends with its module, since idling until the last test would cost more than starting it again.
@pytest.fixture(scope="module")
def served(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Served]:
    """`headrace serve` with the test model, at `.url`."""
    with Stack(tmp_path_factory.mktemp("served")) as stack:
        serve = stack.serve(kv_cache_mb=512).ready()
        yield serve
        serve.terminate()


@pytest.fixture(scope="module")
def _front(needs_redis: None, tmp_path_factory: pytest.TempPathFactory) -> Iterator[tuple[RedisServer, Process]]:
    with Stack(tmp_path_factory.mktemp("front"), lease_seconds=LEASE) as stack:
        redis = stack.redis()
        stack.aggregator()
        yield redis, stack.gateway(model=MODEL).ready()


@pytest.fixture
def deployment(_front: tuple[RedisServer, Process], stack: Stack) -> Iterator[Deployment]:
    """A Redis, a gateway and an aggregator that tests share and must not break. The workers are the test's own."""
    redis, gateway = _front
    stack.common |= {"redis_url": redis.url, "lease_seconds": LEASE}
    with Client(gateway.url, retry_seconds=PATIENCE) as client:
        yield Deployment(stack, gateway, client, redis)
        for request in [*client.requests("queued"), *client.requests("running")]:
            client.abort(request.id)
        for process in stack.processes:
            process.terminate()


@pytest.fixture
def deploy(needs_redis: None, stack: Stack) -> Iterator[Callable[..., Deployment]]:
    """Like `deployment`, but all the test's own. Takes a Redis, and settings for the gateway."""
    stack.common["lease_seconds"] = LEASE
    with ExitStack() as clients:

        def start(redis: RedisServer | None = None, aggregators: int = 1, **settings: Any) -> Deployment:
            redis = redis or stack.redis()
            for _ in range(aggregators):
                stack.aggregator()
            gateway = stack.gateway(model=MODEL, **settings)
            return Deployment(stack, gateway, clients.enter_context(Client(gateway.url, retry_seconds=PATIENCE)), redis)

        yield start


def _emptied(server: RedisServer) -> str:
    with server.client() as client:
        client.flushall()
    return server.url
