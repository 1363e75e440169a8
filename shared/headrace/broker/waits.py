"""The operations that tell what waits for a worker."""

from collections.abc import Iterable
from typing import NamedTuple

from headrace.broker.link import Link
from headrace.lanes import Lane, lane_named


class Wait(NamedTuple):
    uid: str
    lane: Lane
    fresh: bool  # no worker has ever taken the request's first job there


async def waiting_lanes(link: Link) -> list[Lane]:
    names = await link.command(lambda redis: redis.hkeys(link.prefix + "backlog"))
    return [lane for name in names if (lane := lane_named(name.decode()))]


async def waits_of(link: Link, uids: Iterable[str] = (), batch: str = "") -> list[Wait]:
    rows = await link.run("awaited", batch, *uids)
    return [Wait(uid.decode(), lane, bool(fresh)) for uid, name, fresh in rows if (lane := lane_named(name.decode()))]
