"""The client to Redis: commands, scripts, subscriptions, and what an outage looks like to callers."""

import asyncio
import hashlib
import logging
import random
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from typing import Any, TypeVar

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.connection import AbstractConnection

from headrace.broker.connection import TIMEOUT, connect

log = logging.getLogger(__name__)

T = TypeVar("T")
Argument = str | bytes | int

CONNECTIONS = 8  # for commands; a subscription holds one more
ALWAYS_TAKEN = 900_000  # bytes in a command; neither of Redis's limits on it can be set below 1 MiB
_REPLICA_WAIT_MS = 2000
_NEW_WORK = ("submit", "keep_trail", "batches/reserve_file", "batches/claim_media", "batches/create", "batches/feed")
_PASSING = ("BUSY", "LOADING", "MASTERDOWN", "MISCONF", "NOREPLICAS", "READONLY", "UNBLOCKED")


class Unavailable(Exception):
    """Redis cannot serve now. A write that raised this may have been made all the same."""


class Refused(Unavailable):
    """Redis does not accept these credentials."""


class Full(Exception):
    """There is no room for new work, in the queue's bounds or in Redis's memory. Nothing was written."""


class TooLarge(Full):
    """Redis is up, and will never take a command of this size. Nothing was written."""


class RedisClient:
    """Runs commands and Lua scripts under one key prefix, and turns Redis's failures into the errors above."""

    def __init__(self, url: str, prefix: str, replicas: int = 0) -> None:
        self.prefix = prefix
        self.replicas = replicas
        self.redis = connect(url)
        self._turns = asyncio.Semaphore(CONNECTIONS)
        self._real: bool | None = None

    async def close(self) -> None:
        await self.redis.aclose(close_connection_pool=True)

    async def command(self, send: Callable[[Redis], Awaitable[T] | T]) -> Any:
        """Send what is safe to repeat. A pooled connection may date from before a restart, so it tries twice."""
        async with self._turns:
            with _translated():
                try:
                    return await send(self.redis)  # type: ignore[misc]
                except (exceptions.ConnectionError, exceptions.ReadOnlyError):
                    await self.redis.connection_pool.disconnect(inuse_connections=False)
                    return await send(self.redis)  # type: ignore[misc]

    async def run(self, script: str, *arguments: Argument, confirm: bool = False) -> Any:
        """Run a script. With `confirm`, return only once the configured replicas hold what it wrote."""
        source, sha = _script(script, await self.is_real())

        async def evaluate(redis: Redis, *command: str) -> Any:
            if not (confirm and self.replicas):
                return await redis.execute_command(*command, 1, self.prefix, *arguments)
            pipeline = redis.pipeline(transaction=False)
            pipeline.execute_command(*command, 1, self.prefix, *arguments)
            pipeline.publish(f"{self.prefix}confirm", "")  # WAIT covers only what precedes its connection's last write
            pipeline.execute_command("WAIT", self.replicas, _REPLICA_WAIT_MS)
            replies = await pipeline.execute(raise_on_error=False)
            for reply in replies:
                if isinstance(reply, Exception):
                    raise reply
            if replies[-1] < self.replicas:
                raise Unavailable(f"{replies[-1]} of {self.replicas} Redis replicas confirmed the write")
            return replies[0]

        async def send(redis: Redis) -> Any:
            try:
                return await evaluate(redis, "EVALSHA", sha)
            except exceptions.NoScriptError:
                return await evaluate(redis, "EVAL", source)

        try:
            return await self.command(send)
        except (Unavailable, exceptions.ResponseError) as error:
            cut_off = isinstance(error.__cause__, exceptions.ConnectionError) or _is_protocol_error(error)
            if cut_off and (size := size_of(arguments)) > ALWAYS_TAKEN and not await self._takes(arguments):
                limits = "proto-max-bulk-len and client-query-buffer-limit"
                raise TooLarge(f"Redis does not take a write of {size:,} bytes; raise its {limits}") from error
            raise

    async def _takes(self, arguments: Sequence[Argument]) -> bool:
        """Find out whether Redis reads a command with these arguments, by sending one that does nothing.

        Redis hangs up on a command that is too large, which looks like an outage, and it may withhold its limits. But
        an outage would end the connection beside it too.
        """
        witness, probe = (self.redis.connection_pool.make_connection() for _ in range(2))

        async def ask(connection: AbstractConnection, *command: Argument) -> None:
            await connection.send_command(*command)
            await connection.read_response()

        with _translated():
            try:
                await ask(witness, "PING")
                await ask(probe, "PING")
                try:
                    await ask(probe, "EVALSHA", "0" * 40, 1, self.prefix, *arguments)
                except exceptions.ResponseError as error:
                    return not _is_protocol_error(error)
                except exceptions.ConnectionError:
                    await ask(witness, "PING")
                return False
            finally:
                for connection in (witness, probe):
                    await connection.disconnect(nowait=True)

    async def run_on_arrival(self, stream: str, after: str, seconds: float, script: str, *arguments: Argument) -> Any:
        """Run a script once the stream has an entry behind `after`, or the time is up.

        The script is already in Redis when the entry comes, so the two writes share one fsync.
        """
        source, sha = _script(script, await self.is_real())

        async def send(redis: Redis) -> Any:
            pipeline = redis.pipeline(transaction=False)
            pipeline.xread({self.prefix + stream: after}, count=1, block=max(1, round(seconds * 1000)))
            pipeline.execute_command("EVALSHA", sha, 1, self.prefix, *arguments)
            waited, reply = await pipeline.execute(raise_on_error=False)
            if isinstance(reply, exceptions.NoScriptError):
                return await redis.execute_command("EVAL", source, 1, self.prefix, *arguments)
            for outcome in (reply, waited):
                if isinstance(outcome, Exception):
                    raise outcome
            return reply

        return await self.command(send)

    async def is_real(self) -> bool:
        """Whether the server is a real Redis. It is not fakeredis, which has neither INFO nor script flags."""
        if self._real is None:
            try:
                await self.command(lambda redis: redis.info("server"))
                self._real = True
            except exceptions.ResponseError as error:
                self._real = "unknown command" not in str(error).lower()
            except Refused as error:
                if not isinstance(error.__cause__, exceptions.NoPermissionError):
                    raise
                self._real = True  # access rules often withhold INFO
        return self._real

    async def listen(self, channels: Sequence[str]) -> AsyncGenerator[bytes | None, None]:
        """Yield these channels' messages for ever.

        None marks each new subscription, before which some may have been lost.
        """
        pauses = backoff()
        while True:
            subscription = self.redis.pubsub()
            try:
                with _translated():
                    await subscription.subscribe(*(self.prefix + channel for channel in channels))
                    pinged = False
                    while True:
                        message = await subscription.get_message(timeout=TIMEOUT)
                        if message is None:
                            if pinged:
                                raise Unavailable("Redis stopped answering")
                            await subscription.subscribe(self.prefix + "ping")  # every kind of server answers it
                        elif message["type"] == "message":
                            yield message["data"]
                        elif message["channel"] == (self.prefix + channels[-1]).encode():
                            pauses = backoff()
                            yield None
                        pinged = message is None
            except Unavailable as error:
                log.debug("subscription lost: %s", error)
            finally:
                await subscription.aclose()
            await asyncio.sleep(next(pauses))


def size_of(arguments: Sequence[Argument]) -> int:
    """About how many bytes these take in a command."""
    return sum(len(argument) for argument in arguments if not isinstance(argument, int))


def _is_protocol_error(error: Exception) -> bool:
    return str(error).startswith("Protocol error")


def backoff() -> Iterator[float]:
    """Yield pauses between tries. They stay well under a lease, so that a service is back before it is missed."""
    pause = 0.02
    while True:
        yield pause * random.uniform(0.5, 1)
        pause = min(pause * 2, 0.5)


async def persist(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat `attempt` until Redis serves it."""
    pauses = backoff()
    while True:
        try:
            return await attempt()
        except Unavailable:
            await asyncio.sleep(next(pauses))


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except exceptions.OutOfMemoryError as error:
        raise Full("Redis has reached its maxmemory") from error
    except (exceptions.AuthenticationError, exceptions.NoPermissionError) as error:
        raise Refused(f"Redis refused the credentials in the Redis URL: {error}") from error
    except (exceptions.ConnectionError, exceptions.TimeoutError, OSError) as error:
        raise Unavailable(f"Redis is out of reach: {error}") from error
    except exceptions.ResponseError as error:
        if isinstance(error, exceptions.ReadOnlyError | exceptions.MasterDownError) or str(error).startswith(_PASSING):
            raise Unavailable(f"Redis is not taking writes: {error}") from error
        raise


@cache
def _script(name: str, real: bool) -> tuple[str, str]:
    folder = files(__package__) / "scripts"
    # A full Redis refuses new work alone. All else has to go on, or it could never drain.
    flags = "#!lua\n" if name in _NEW_WORK else "#!lua flags=allow-oom\n"
    group = name.rpartition("/")[0]  # a folder of scripts has a prelude of its own too
    parts = [
        "prelude",
        "common/history",
        "common/affinity",
        "common/webhooks",
        "common/queue",
        *([f"{group}/prelude"] if group else []),
        name,
    ]
    source = flags * real + "".join((folder / f"{part}.lua").read_text() for part in parts)
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
