import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from headrace import Client
from rig.deployment import ENDLESS_LEASE
from rig.fleet import Fleet
from rig.stack import PATIENCE, Stack


@pytest.fixture(scope="package")
def model(tmp_path_factory: pytest.TempPathFactory) -> str:
    from rig.tiny import tiny_model

    return str(tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=4))


@pytest.fixture(scope="package")
def _fleet(needs_redis: None, model: str, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Fleet]:
    # A socket's path has to be short. Unlike a port, it can be reached from any network namespace.
    with Stack(tmp_path_factory.mktemp("fleet")) as stack, tempfile.TemporaryDirectory(dir="/tmp") as short:
        socket = Path(short) / "redis"
        redis = stack.redis(appendonly="no", unixsocket=socket)
        stack.common |= {"redis_url": f"unix://{socket}", "lease_seconds": ENDLESS_LEASE}
        stack.aggregator()
        gateway = stack.gateway(model=model).ready()
        with Client(gateway.url, retry_seconds=PATIENCE) as client:
            yield Fleet(stack, gateway, client, redis, model)


@pytest.fixture(scope="module")
def fleet(_fleet: Fleet) -> Iterator[Fleet]:
    """With no worker. Those that a module starts are stopped after it."""
    front = len(_fleet.stack.processes)
    yield _fleet
    for process in _fleet.stack.processes[front:]:
        process.terminate()
        assert "Traceback" not in process.log.read_text(), process.log.read_text()
