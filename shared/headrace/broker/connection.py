"""Makes a Redis client from a URL, Sentinel's included."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from redis.asyncio import Redis, Sentinel
from redis.asyncio.connection import AbstractConnection
from redis.connection import HiredisRespSerializer

TIMEOUT = 5.0
_OPTIONS: dict[str, Any] = {"socket_timeout": TIMEOUT, "socket_connect_timeout": 2, "lib_name": "", "lib_version": ""}


class _Connection(AbstractConnection):
    def pack_command(self, *arguments: Any) -> list[bytes]:
        # Of redis-py's clients only the synchronous one packs in C, and a journal write has thousands of arguments.
        packed: list[bytes] = HiredisRespSerializer().pack(*arguments)
        return packed

    async def _send_packed_command(self, command: Iterable[bytes]) -> None:
        # Writing to a closed transport is a RuntimeError on uvloop, which redis-py does not take for a lost connection.
        if self._writer is None or self._writer.is_closing():
            raise ConnectionResetError("The connection was closed")
        await super()._send_packed_command(command)


def connect(url: str) -> Redis:
    parts = urlsplit(url)
    if parts.scheme in ("redis", "rediss", "unix"):
        return _closable(Redis.from_url(url, **_OPTIONS))
    master, _, database = parts.path.strip("/").partition("/")
    if parts.scheme not in ("redis+sentinel", "rediss+sentinel") or not master:
        raise ValueError("the Redis URL must begin redis://, rediss:// or unix://, or be redis+sentinel://HOSTS/MASTER")

    query = dict(parse_qsl(parts.query))
    sentinel_password = query.pop("sentinel_password", None)
    options: dict[str, Any] = _OPTIONS | ({"ssl": True, **query} if parts.scheme == "rediss+sentinel" else {})
    hosts = [urlsplit(f"//{host}") for host in parts.netloc.rpartition("@")[2].split(",")]
    sentinel = Sentinel(
        [(host.hostname, host.port or 26379) for host in hosts],
        sentinel_kwargs=options | {"password": sentinel_password, "socket_timeout": 1},
    )
    username, password = (unquote(part) if part else None for part in (parts.username, parts.password))
    client = sentinel.master_for(master, username=username, password=password, db=int(database or 0), **options)
    for watcher in sentinel.sentinels:
        _closable(watcher)
    return _closable(client)


def _closable(client: Redis) -> Redis:
    """Make the client treat a write to a closed connection as a lost connection."""
    pool = client.connection_pool
    pool.connection_class = type(pool.connection_class.__name__, (_Connection, pool.connection_class), {})
    return client
