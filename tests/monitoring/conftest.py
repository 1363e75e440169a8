from collections.abc import AsyncIterator

import pytest

from headrace.broker import Broker
from queueing import connect


@pytest.fixture(params=["redis_url", "fake_redis_url"])
def url(request: pytest.FixtureRequest) -> str:
    return request.getfixturevalue(request.param)


@pytest.fixture
async def broker(url: str) -> AsyncIterator[Broker]:
    broker = connect(url)
    yield broker
    await broker.close()
