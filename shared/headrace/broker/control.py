"""The operations for the controller's orders, its advice on scale, and drains."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypedDict

from headrace.broker import replies
from headrace.broker.redis_client import Argument, RedisClient
from headrace.messages import Member, Order, Wanted, encode


@dataclass(frozen=True)
class Overview:
    controller: str  # the id of the one in charge, if any
    wanted: list[Wanted]  # empty without one
    handovers: int
    migrations: int


class Drain(TypedDict):
    """How far a worker has drained, as of its latest heartbeat."""

    name: str
    jobs: int
    drained: bool


class Control:
    def __init__(self, client: RedisClient) -> None:
        self._client = client

    async def lead(self, controller: str, orders: Mapping[str, Order], wanted: Iterable[Wanted]) -> bool:
        """Replace all orders and advice. False, with nothing written, while another controller has its lease."""
        arguments: list[Argument] = [controller, b"\n".join(map(encode, wanted))]
        for worker, order in orders.items():
            arguments += (worker, encode(order))
        return bool(await self._client.run("lead", *arguments))

    async def drain(self, name: str, on: bool | None = True) -> Drain | None:
        """Start the named worker's drain, undo it with False, or only look with None. None for an unknown worker."""
        payloads = await self._client.command(lambda redis: redis.hvals(self._client.prefix + "about"))
        parts = [it for it in replies.readable(payloads, Member) if (it.service, it.name) == ("worker", name)]
        if not parts:
            return None
        if on is not None:
            await self._client.run("drain", int(on), *(part.id for part in parts))  # its next heartbeat tells it
        loads = [part.load for part in parts if part.load]
        drained = on is not False and all(it.draining and not it.jobs for it in loads)
        return Drain(name=name, jobs=sum(it.jobs for it in loads), drained=drained)

    async def overview(self) -> Overview:
        controller, wanted, handovers, migrations = await self._client.run("overview")
        advice = list(replies.readable(wanted.splitlines(), Wanted))
        return Overview(controller.decode(), advice, int(handovers), int(migrations))
