"""Who is running, for one who looks on and sends no heartbeat."""

from operator import methodcaller
from typing import Any

from redis.asyncio import Redis

from headrace.broker import replies
from headrace.broker.redis_client import RedisClient
from headrace.messages import Member

_SCANS, _KEYS_A_SCAN = 20, 5000  # a hint is not worth a walk through a large Redis


async def living(client: RedisClient) -> list[Member]:
    """Only a heartbeat removes the dead, so the last services to die stay listed. This leaves them out."""

    def ask(redis: Redis) -> Any:
        pipeline = redis.pipeline(transaction=False)
        pipeline.hvals(client.prefix + "about")
        pipeline.zrange(client.prefix + "members", 0, -1, withscores=True)
        pipeline.hmget(client.prefix + "clock", ["time", "wall"])
        pipeline.time()
        return pipeline.execute()

    payloads, leases, (clock, wall), (seconds, micros) = await client.command(ask)
    silence = seconds * 1000 + micros // 1000 - int(wall) if wall else 0
    alive = {member.decode() for member, end in leases if end > int(clock or 0) + silence}
    return [member for member in replies.readable(payloads, Member) if member.id in alive]


async def namespaces(client: RedisClient) -> set[str]:
    """Those that list a service."""
    cursor, found = 0, set()
    for _ in range(_SCANS):
        cursor, keys = await client.command(methodcaller("scan", cursor, "headrace:{*}:about", _KEYS_A_SCAN))
        found |= {key.decode(errors="replace").partition("{")[2].partition("}")[0] for key in keys}
        if not cursor:
            break
    return found
