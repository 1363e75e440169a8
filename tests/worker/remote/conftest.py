from collections.abc import Callable, Iterator

import pytest

from rig.stack import free_port
from rig.upstream import Upstream


@pytest.fixture
def serve() -> Iterator[Callable[..., Upstream]]:
    """Starts a mock upstream server of a kind."""
    servers: list[Upstream] = []

    def start(kind: str, port: int | None = None) -> Upstream:
        servers.append(Upstream(kind, port or free_port()))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
