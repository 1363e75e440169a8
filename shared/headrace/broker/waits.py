"""The operations that tell what waits for a worker."""

from collections.abc import Iterable
from typing import NamedTuple

from headrace.broker.redis_client import RedisClient
from headrace.lanes import Lane, lane_named


class Wait(NamedTuple):
    uid: str
    lane: Lane
    job: int  # the first of the request's that wait there
    fresh: bool  # no worker has ever taken that job


async def waiting_lanes(client: RedisClient) -> list[Lane]:
    names = await client.command(lambda redis: redis.hkeys(client.prefix + "backlog"))
    return [lane for name in names if (lane := lane_named(name.decode()))]


async def waits_of(client: RedisClient, uids: Iterable[str] = (), batch: str = "") -> list[Wait]:
    rows = await client.run("awaited", batch, *uids)
    return [
        Wait(uid.decode(), lane, job, bool(fresh))
        for uid, name, job, fresh in rows
        if (lane := lane_named(name.decode()))
    ]
