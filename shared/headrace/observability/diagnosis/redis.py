"""Judges a Redis by what it says of itself."""

from collections.abc import Iterator

from headrace.broker.durability import NEEDED, RedisReport, memory_of, too_old, weak_points
from headrace.observability.diagnosis.findings import Finding, Level, counted, size

_FAKE = Finding(
    "warning",
    "redis",
    "fakeredis holds the queue, which will not survive a restart",
    "install redis-server or valkey-server, 7.0 or later, and start `headrace serve` again",
)
_NEARLY_FULL = 0.8


def check_redis(redis: RedisReport) -> Iterator[Finding]:
    if not redis.real:
        yield _FAKE
        return
    yield (server := _server(redis))
    if server.level == "problem":  # it cannot serve at all, whatever its settings
        return
    for it in weak_points(redis):
        yield Finding("problem" if it.grave else "warning", it.topic, it.harm, it.remedy)
    for topic in ("persistence", "eviction"):
        needs = {name: need.value for name, need in NEEDED.items() if need.topic == topic}
        if all(redis.setting(name) == value for name, value in needs.items()):
            yield Finding("ok", topic, ", ".join(f"{name} {value}" for name, value in needs.items()))
    if redis.info:
        yield from _disk(redis)
        yield _memory(redis)
        yield from _replicas(redis)


def _server(redis: RedisReport) -> Finding:
    info = redis.info
    if not info:
        text = "Redis withholds INFO, so its version, memory and replicas are not checked"
        return Finding("warning", "redis", text, "allow the Redis user +info")
    if old := too_old(redis):
        return Finding("problem", "redis", old, "upgrade it")
    if info.get("redis_mode", info.get("server_mode")) == "sentinel":
        remedy = "give --redis-url as redis+sentinel://HOST:PORT/MASTER"
        return Finding("problem", "redis", "this is a Sentinel, which holds no queue", remedy)
    if info.get("cluster_enabled"):
        remedy = "use a Redis with cluster-enabled no"
        return Finding("problem", "redis", "this is a Redis Cluster, whose protocol Headrace does not speak", remedy)
    if info.get("role") == "slave":
        remedy = f"point --redis-url at its master, {info.get('master_host')}:{info.get('master_port')}"
        return Finding("problem", "redis", "this Redis is a replica, which takes no writes", remedy)
    valkey = info.get("valkey_version")
    return Finding("ok", "redis", f"Valkey {valkey}" if valkey else f"Redis {info.get('redis_version')}")


def _disk(redis: RedisReport) -> Iterator[Finding]:
    stops = redis.config.get("stop-writes-on-bgsave-error") == "yes" and redis.config.get("save")
    outcomes: tuple[tuple[str, str, Level], ...] = (
        ("aof_last_write_status", "write to the append-only file", "problem"),
        ("aof_last_bgrewrite_status", "rewrite of the append-only file", "warning"),
        ("rdb_last_bgsave_status", "snapshot", "problem" if stops else "warning"),
    )
    for field, what, level in outcomes:
        if redis.info.get(field, "ok") != "ok":
            text = f"Redis's last {what} failed" + ", so it refuses writes" * (level == "problem")
            yield Finding(level, "persistence", text, "give its directory room and permissions; its log has the cause")


def _memory(redis: RedisReport) -> Finding:
    (used, limit), host = memory_of(redis.info), redis.info.get("total_system_memory", 0)
    text = f"Redis uses {size(used)}" + (f" of its maxmemory of {size(limit)}" if limit else ", and has no maxmemory")
    remedy = (
        "raise maxmemory (--redis-memory-mb for `serve`), or lower the aggregators' --retention-seconds; they also move"
        " finished requests to the file store by themselves, and their log says if they cannot"
    )
    if limit and used >= limit:
        return Finding("problem", "redis", f"{text}, so there is no room for new requests", remedy)
    if limit and used >= _NEARLY_FULL * limit:
        return Finding("warning", "redis", f"{text}, at which new requests get 429", remedy)
    if host and used >= _NEARLY_FULL * host:
        remedy = "set a maxmemory well below it, or lower the aggregators' --finished-max-bytes or --retention-seconds"
        return Finding("warning", "redis", f"{text}; its host has {size(host)}", remedy)
    return Finding("ok", "redis", text)


def _replicas(redis: RedisReport) -> Iterator[Finding]:
    known = (redis.info.get(f"slave{number}", {}) for number in range(redis.info.get("connected_slaves", 0)))
    online = sum(replica.get("state") == "online" for replica in known)
    text = f"{counted(online, 'replica')} online, and --redis-replicas is {redis.replicas}"
    if online < redis.replicas:
        remedy = "bring the replicas back, or lower --redis-replicas"
        yield Finding("problem", "replicas", f"{text}, so gateways answer 503", remedy)
    elif redis.replicas:
        yield Finding("ok", "replicas", text)
