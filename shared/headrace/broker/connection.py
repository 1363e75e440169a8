"""Makes a Redis client from a URL, Sentinel's included."""

from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from redis import exceptions
from redis.asyncio import Redis, Sentinel
from redis.asyncio.connection import AbstractConnection
from redis.connection import HiredisRespSerializer

TIMEOUT = 5.0
_SLOWEST_LINK = 2 << 20  # bytes a second; a large command that always timed out would be tried for ever
_OPTIONS: dict[str, Any] = {"socket_timeout": TIMEOUT, "socket_connect_timeout": 2, "lib_name": "", "lib_version": ""}


class _Connection(AbstractConnection):
    """Sends a command in one turn of the event loop, where redis-py's own connection takes six."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._least_timeout = self.socket_timeout or TIMEOUT

    def pack_command(self, *arguments: Any) -> list[bytes]:
        # Of redis-py's clients only the synchronous one packs in C, and a journal write has thousands of arguments.
        packed: list[bytes] = HiredisRespSerializer().pack(*arguments)
        return packed

    async def can_read_destructive(self) -> bool:
        """Whether it has been closed. No reply is ever left over, since a command that is cut short closes it."""
        return not (self._reader and self._writer) or self._reader.at_eof() or self._writer.is_closing()

    async def send_packed_command(self, command: Any, check_health: bool = True) -> None:
        """Hand it to the transport. The wait for the reply has a timeout, which also covers the sending."""
        await self.connect()  # type: ignore[no-untyped-call]
        if self._writer is None or self._writer.is_closing():  # where uvloop would raise RuntimeError
            await self.disconnect(nowait=True)
            raise exceptions.ConnectionError("The connection was closed")
        self.socket_timeout = self._least_timeout + sum(map(len, command)) / _SLOWEST_LINK
        self._writer.writelines(command)


def connect(url: str) -> Redis:
    parts = urlsplit(url)
    if parts.scheme in ("redis", "rediss", "unix"):
        return _with_own_connections(Redis.from_url(url, **_OPTIONS))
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
        _with_own_connections(watcher)
    return _with_own_connections(client)


def _with_own_connections(client: Redis) -> Redis:
    pool = client.connection_pool
    pool.connection_class = type(pool.connection_class.__name__, (_Connection, pool.connection_class), {})
    return client
