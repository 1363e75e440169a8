from collections.abc import Iterator

import pytest

from headrace import Client
from rig.deployment import LEASE, Deployment
from rig.stack import PATIENCE, Stack
from rig.toy import MODEL


@pytest.fixture(scope="module")
def site(needs_redis: None, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Deployment]:
    """A deployment with the toy model, at `.model`. The workers of custom tasks are the module's own."""
    with Stack(tmp_path_factory.mktemp("site"), lease_seconds=LEASE) as stack:
        redis, gateway = stack.redis(), stack.gateway(model=MODEL)
        stack.aggregator()
        with Client(gateway.url, retry_seconds=PATIENCE) as client:
            site = Deployment(stack, gateway, client, redis)
            site.model = site.worker()
            gateway.ready(), site.model.ready()
            yield site
        for process in stack.processes:
            print(f"--- {process.log}\n{process.output[-4000:]}")
