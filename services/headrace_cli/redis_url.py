"""Checks a Redis URL, and connects the commands that ask Redis directly."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import parse_qsl

from redis.exceptions import RedisError

from headrace.broker import Broker
from headrace.broker.redis_client import RedisClient, Unavailable
from headrace.settings.common import CommonSettings
from headrace_cli.arguments import variables
from headrace_cli.failure import Exit, Failure
from headrace_cli.flags import load

_SETTING = "--redis-url (HEADRACE_REDIS_URL)"  # its value may hold a password, and is never shown
_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_PING_SECONDS = 1


def check_redis_url(url: str) -> None:
    """Fail on a mistake that waiting would not fix. An outage or a refused password is left to the caller."""
    for name, file in parse_qsl(url.partition("?")[2]):
        if name in _FILES and not os.access(file, os.R_OK):
            raise Failure(f"{_SETTING} has the {name} {file}, which cannot be read", Exit.BAD_SETTING)
    try:
        asyncio.run(_ping(url))
    except (TypeError, ValueError) as error:
        reason = str(error).rpartition("() ")[2].replace("got an unexpected keyword argument", "there is no option")
        raise Failure(f"{_SETTING} is not valid: {reason}", Exit.BAD_SETTING) from error
    except RedisError as error:
        message = f"the server at {_SETTING} does not answer as Redis should ({error}); check the port and database"
        raise Failure(message, Exit.CANNOT_START) from error


@contextmanager
def open_broker(url: str | None) -> Iterator[tuple[Broker, CommonSettings, asyncio.Runner]]:
    """Connect to this Redis, or else to the one in the settings. The runner makes the broker's calls block."""
    os.environ.update(variables({"redis_url": url or None}))
    settings = load(CommonSettings)
    check_redis_url(settings.redis_url)
    broker = Broker(settings)
    with asyncio.Runner() as runner:
        try:
            yield broker, settings, runner
        finally:
            runner.run(broker.close())


async def _ping(url: str) -> None:
    client = RedisClient(url, "")
    try:
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_PING_SECONDS):
                await client.command(lambda redis: redis.ping())
    finally:
        await client.close()
