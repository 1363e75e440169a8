from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from headrace import Client
from rig.batching import Api
from rig.deployment import LEASE, Deployment, Worker
from rig.stack import Stack, free_port
from rig.toy import MODEL

KEY, OTHER_KEY = "a" * 16, "b" * 16


@dataclass
class Shared:
    """A whole deployment that tests share and must not break."""

    deployment: Deployment
    api: Api
    stranger: Api  # another tenant
    worker: Worker
    files: Path
    webhook_port: int


@pytest.fixture(scope="module")
def _shared(needs_redis: None, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Shared]:
    with Stack(tmp_path_factory.mktemp("batches"), lease_seconds=LEASE) as stack:
        redis, port = stack.redis(appendfsync="no"), free_port()
        both = {"data_dir": stack.directory, "webhook_hosts": f"127.0.0.1:{port}"}
        keys = f"default:{KEY},other:{OTHER_KEY}"
        gateway = stack.gateway(model=MODEL, api_keys=keys, max_body_bytes=100_000, max_file_bytes=5_000_000, **both)
        stack.aggregator(**both)
        stack.worker(tasks="graph")
        with Client(gateway.url, api_key=KEY) as client:
            deployment = Deployment(stack, gateway, client, redis)
            worker = deployment.worker().ready()
            gateway.ready()
            with Api(gateway.url, KEY) as api, Api(gateway.url, OTHER_KEY) as stranger:
                yield Shared(deployment, api, stranger, worker, stack.directory / "files", port)


@pytest.fixture
def shared(_shared: Shared) -> Iterator[Shared]:
    yield _shared
    _shared.worker.gate.open()
    for process in _shared.deployment.stack.processes:
        print(f"--- {process.log}\n{process.output[-2000:]}")


@pytest.fixture
def api(shared: Shared) -> Api:
    return shared.api
