"""Read-only queries behind the metrics, `headrace doctor` and the no-worker monitor."""

from collections.abc import Iterable
from operator import methodcaller
from typing import Any, NamedTuple
from urllib.parse import unquote

from redis.asyncio import Redis

from headrace.broker import replies
from headrace.broker.redis_client import RedisClient
from headrace.lanes import Lane, lane_named
from headrace.messages import Member
from headrace.observability.metrics.counts import Totals

_SCANS, _KEYS_A_SCAN = 20, 5000  # other namespaces are only a hint, which is not worth a walk through a large Redis


class Wait(NamedTuple):
    """A request that has jobs on this lane which no worker holds."""

    uid: str
    lane: Lane
    job: int  # the index of the first such job
    fresh: bool  # no worker has ever taken that job


class Readings:
    def __init__(self, client: RedisClient) -> None:
        self._client = client

    async def totals(self) -> Totals:
        time, flat = await self._client.run("totals")
        return Totals(int(time) / 1000, replies.pairs(flat))

    async def batches(self) -> dict[str, tuple[str, int]]:
        """Return the status, and the number of rows left, of each batch that has not ended."""
        cursor = 0
        found: dict[str, tuple[str, int]] = {}
        while True:
            cursor, page = await self._client.run("batches/underway", cursor)
            found |= {id.decode(): (status.decode(), rows) for id, status, rows in page}
            if not (cursor := int(cursor)):
                return found

    async def waiting_lanes(self) -> list[Lane]:
        """List the lanes that have jobs which no worker holds."""
        names = await self._client.command(lambda redis: redis.hkeys(self._client.prefix + "backlog"))
        return [lane for name in names if (lane := lane_named(name.decode()))]

    async def waits(self, uids: Iterable[str] = (), batch: str = "") -> list[Wait]:
        """Find the lanes on which these requests, and this batch's rows, are waiting for a worker."""
        rows = await self._client.run("awaited", batch, *uids)
        return [
            Wait(uid.decode(), lane, job, bool(fresh))
            for uid, name, job, fresh in rows
            if (lane := lane_named(name.decode()))
        ]

    async def live_members(self) -> list[Member]:
        """List the services whose lease has not run out.

        Only a heartbeat removes the dead, so `Broker.members` goes on listing the last services to die.
        """
        return [member for member, seconds in await self.leases() if seconds > 0]

    async def leases(self) -> list[tuple[Member, float]]:
        """List the services, each with the seconds that are left of its lease."""
        prefix = self._client.prefix

        def ask(redis: Redis) -> Any:
            pipeline = redis.pipeline(transaction=False)
            pipeline.hvals(prefix + "about")
            pipeline.zrange(prefix + "members", 0, -1, withscores=True)
            pipeline.hmget(prefix + "clock", ["time", "wall"])
            pipeline.time()
            return pipeline.execute()

        payloads, leases, (clock, wall), (seconds, micros) = await self._client.command(ask)
        silence = seconds * 1000 + micros // 1000 - int(wall) if wall else 0
        left = {member.decode(): (end - int(clock or 0) - silence) / 1000 for member, end in leases}
        return [(member, left.get(member.id, 0)) for member in replies.readable(payloads, Member)]

    async def deaths(self) -> dict[str, float]:
        """Name the latest workers that lost their leases, the newest first, each with the Unix time of that."""
        key = self._client.prefix + "deaths"
        found = await self._client.command(lambda redis: redis.zrevrange(key, 0, -1, withscores=True))
        return {unquote(name.decode()): time / 1000 for name, time in found}

    async def namespaces(self) -> set[str]:
        """Find the namespaces of this Redis that list a service."""
        cursor, found = 0, set()
        for _ in range(_SCANS):
            cursor, keys = await self._client.command(methodcaller("scan", cursor, "headrace:{*}:about", _KEYS_A_SCAN))
            found |= {key.decode(errors="replace").partition("{")[2].partition("}")[0] for key in keys}
            if not cursor:
                break
        return found
