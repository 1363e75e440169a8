"""A connection to Redis can close at any moment. These run on uvloop, as the services do."""

import asyncio
from contextlib import aclosing, suppress

import pytest
import uvloop
from redis import exceptions

from headrace.broker.link import Link

MOMENTS = range(12)  # turns of the loop; a command is sent well within them


async def reset(link):
    pool = link.redis.connection_pool
    for connection in (*pool._available_connections, *pool._in_use_connections):
        if connection.is_connected:
            connection._writer.transport.abort()


async def disconnect(link):
    await link.redis.connection_pool.disconnect()


async def command(link):
    return await link.command(lambda redis: redis.ping())


async def pipeline(link):
    return await link.command(lambda redis: redis.pipeline().ping().execute()) == [True]


async def subscription(link):
    async with aclosing(link.listen(["news"])) as messages:
        return await anext(messages) is None


async def bare_pool(link):
    """As arq uses it: an error is in order, if it is Redis's."""
    with suppress(exceptions.ConnectionError):
        await link.redis.ping()
    return await command(link)


@pytest.mark.parametrize("close", [reset, disconnect])
@pytest.mark.parametrize("use", [command, pipeline, subscription, bare_pool])
def test_work_goes_on_whenever_its_connection_closes(redis_url, use, close):
    async def closed_after(turns):
        link = Link(redis_url, "test:")
        await command(link)
        work = asyncio.create_task(use(link))
        for _ in range(turns):
            await asyncio.sleep(0)
        await close(link)
        try:
            return await work
        finally:
            await link.close()

    assert [uvloop.run(closed_after(turns)) for turns in MOMENTS] == [True] * len(MOMENTS)
