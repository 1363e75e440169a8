"""Checks the Redis settings on which the promise "nothing acknowledged is lost" rests."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from redis.asyncio import Redis
from redis.exceptions import NoPermissionError, ResponseError

from headrace.broker.redis_client import RedisClient, Refused


class Need(NamedTuple):
    """The value that a Redis setting must have."""

    value: str
    harm: str  # what another value can cause
    topic: str
    grave: bool  # the harm can come even without a power cut


NEEDED = {
    "appendonly": Need("yes", "a restart of Redis loses the queue", "persistence", True),
    "appendfsync": Need("always", "a power cut can lose the last seconds of accepted work", "persistence", False),
    "no-appendfsync-on-rewrite": Need(
        "no", "a power cut during a rewrite can lose accepted work", "persistence", False
    ),
    "maxmemory-policy": Need("noeviction", "a full Redis deletes accepted work", "eviction", True),
}
_ASKED = (*NEEDED, "save", "stop-writes-on-bgsave-error")
_LEAST_VERSION = 7
CROWDED = 0.7  # of maxmemory; from there on, aggregators move all the finished requests that they can


@dataclass(frozen=True)
class RedisReport:
    """What a Redis says of itself. `info` and `config` are empty where it withholds them, as hosted ones often do."""

    real: bool = True  # not fakeredis
    info: Mapping[str, Any] = field(default_factory=dict)
    config: Mapping[str, str] = field(default_factory=dict)
    replicas: int = 0  # that a write waits for

    def setting(self, name: str) -> str | None:
        """Return a setting's value, from CONFIG or else from INFO, which shows two of them."""
        told = {
            "appendonly": {0: "no", 1: "yes"}.get(self.info.get("aof_enabled", -1)),
            "maxmemory-policy": self.info.get("maxmemory_policy"),
        }
        return self.config.get(name) or told.get(name)


class Weakness(NamedTuple):
    topic: str
    harm: str
    remedy: str
    grave: bool = False


async def _shown(client: RedisClient, send: Callable[[Redis], Awaitable[Any]]) -> Any:
    """Send a command that Redis may withhold, in which case the reply is empty."""
    try:
        return await client.command(send)
    except ResponseError:
        return {}
    except Refused as error:
        if isinstance(error.__cause__, NoPermissionError):
            return {}
        raise


def memory_of(info: Mapping[str, Any]) -> tuple[int, int]:
    """Return the bytes in use and maxmemory, or 0 for each that is unknown."""
    # Redis leaves its buffers for replicas and the append-only file out of the comparison.
    return info.get("used_memory", 0) - info.get("mem_not_counted_for_evict", 0), info.get("maxmemory", 0)


async def memory(client: RedisClient) -> tuple[int, int]:
    return memory_of(await _shown(client, lambda redis: redis.info("memory")) if await client.is_real() else {})


async def inspect(client: RedisClient) -> RedisReport:
    if not await client.is_real():
        return RedisReport(real=False)
    info = await _shown(client, lambda redis: redis.info())
    config = await _shown(client, lambda redis: redis.config_get(*_ASKED))  # type: ignore[arg-type]
    return RedisReport(True, info, config, client.replicas)


def too_old(redis: RedisReport) -> str | None:
    version = str(redis.info.get("redis_version", _LEAST_VERSION))
    if int(version.partition(".")[0]) < _LEAST_VERSION:
        return f"Redis is version {version}; Headrace needs {_LEAST_VERSION}.0 or later, or Valkey"
    return None


def weak_points(redis: RedisReport) -> Iterator[Weakness]:
    """Yield each way in which this Redis, a real one, can lose work."""
    if hidden := [f"{name} {need.value}" for name, need in NEEDED.items() if redis.setting(name) is None]:
        yield Weakness("persistence", "Redis does not show its settings", f"make sure that it has {', '.join(hidden)}")
    for name, need in NEEDED.items():
        if (value := redis.setting(name)) not in (None, need.value):
            harm = f"Redis has {name} {value}, so {need.harm}"
            yield Weakness(need.topic, harm, f"set {name} {need.value}", need.grave)
    if redis.info.get("connected_slaves") and not redis.replicas:
        harm = "Redis has replicas but --redis-replicas is 0, so a failover can lose accepted work"
        yield Weakness("replicas", harm, "set it to 1")


async def weaknesses(client: RedisClient) -> list[str]:
    """Describe each weak point in one sentence. Raises Refused for a version that is too old."""
    redis = await inspect(client)
    if not redis.real:
        return []  # whoever started fakeredis has already warned of it
    if old := too_old(redis):
        raise Refused(old)
    return [f"{it.harm}; {it.remedy}" for it in weak_points(redis)]
