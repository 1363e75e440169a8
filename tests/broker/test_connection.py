"""A connection to Redis can close at any moment. These run on uvloop, as the services do."""

import asyncio
from contextlib import aclosing, suppress

import pytest
import uvloop
from redis import exceptions

from headrace.broker.redis_client import RedisClient

MOMENTS = range(12)  # turns of the loop; a command is sent well within them


async def reset(client):
    pool = client.redis.connection_pool
    for connection in (*pool._available_connections, *pool._in_use_connections):
        if connection.is_connected:
            connection._writer.transport.abort()


async def disconnect(client):
    await client.redis.connection_pool.disconnect()


async def command(client):
    return await client.command(lambda redis: redis.ping())


async def pipeline(client):
    return await client.command(lambda redis: redis.pipeline().ping().execute()) == [True]


async def subscription(client):
    async with aclosing(client.listen(["news"])) as messages:
        return await anext(messages) is None


async def bare_pool(client):
    """As arq uses it: an error is in order, if it is Redis's."""
    with suppress(exceptions.ConnectionError):
        await client.redis.ping()
    return await command(client)


@pytest.mark.parametrize("close", [reset, disconnect])
@pytest.mark.parametrize("use", [command, pipeline, subscription, bare_pool])
def test_work_goes_on_whenever_its_connection_closes(redis_url, use, close):
    async def closed_after(turns):
        client = RedisClient(redis_url, "test:")
        await command(client)
        work = asyncio.create_task(use(client))
        for _ in range(turns):
            await asyncio.sleep(0)
        await close(client)
        try:
            return await work
        finally:
            await client.close()

    assert [uvloop.run(closed_after(turns)) for turns in MOMENTS] == [True] * len(MOMENTS)
