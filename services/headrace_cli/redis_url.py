"""Finds the mistakes in a Redis URL that waiting would not mend."""

import asyncio
import os
from contextlib import suppress
from urllib.parse import parse_qsl

from redis.exceptions import RedisError

from headrace.broker.redis_client import RedisClient, Unavailable
from headrace_cli.failure import Exit, Failure

_SETTING = "--redis-url (HEADRACE_REDIS_URL)"  # its value may hold a password, and is never shown
_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_PATIENCE_SECONDS = 1


def check_redis_url(url: str) -> None:
    """A Redis that is out of reach, or refuses the password, is for the caller to meet."""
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


async def _ping(url: str) -> None:
    client = RedisClient(url, "")
    try:
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await client.command(lambda redis: redis.ping())
    finally:
        await client.close()
