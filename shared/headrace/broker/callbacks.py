"""The operations on the callbacks that are owed. `scripts/common/webhooks.lua` lists their keys."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from headrace.broker.redis_client import Argument, RedisClient
from headrace.messages import encode
from headrace.messages.webhooks import Callback, WebhookState, WebhookStatus

_NEVER_QUEUED = "the request was settled by an aggregator of a release that has no webhooks for requests"


class Due(NamedTuple):
    """A callback that an aggregator has leased for one attempt."""

    id: str  # a request's uid, or a batch's id
    receiver: str
    record: bytes  # its Callback
    ending: str  # the last status of the request or batch
    time: int  # of that, in Unix seconds
    attempts: int  # before this one


class Attempt(NamedTuple):
    """What came of trying a callback."""

    id: str
    status: WebhookStatus
    attempts: int  # with this one
    error: str = ""
    pause_ms: int = 0  # until the next, if it is still pending


class Callbacks:
    """The queues of callbacks, which a request joins as it settles. Each operation is atomic and safe to repeat."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client

    async def owe_batch(self, callback: Callback) -> None:
        """Queue the callback of a batch that has ended."""
        await self._client.run("webhooks/owe_batch", callback.id, callback.receiver, encode(callback))

    async def exchange(
        self, finished: Collection[Attempt], under_way: Iterable[Due], lease_seconds: float, most_each: int, most: int
    ) -> list[Due]:
        """Record finished attempts, renew the leases of those under way, and lease more that are due.

        It tops up those under way to `most_each` for each receiver, and to `most` in all, beyond one for each receiver.
        """
        arguments: list[Argument] = [round(lease_seconds * 1000), most_each, most, len(finished)]
        arguments += (part for attempt in finished for part in attempt)
        arguments += (part for due in under_way for part in (due.id, due.receiver))
        taken = await self._client.run("webhooks/exchange", *arguments, confirm=True)
        return [
            Due(id.decode(), receiver.decode(), record, ending.decode(), int(time) // 1000, int(attempts))
            for id, receiver, record, ending, time, attempts in taken
        ]

    async def state(self, uid: str, url: str) -> WebhookState:
        """Say how the callback of a settled request stands."""
        key = f"{self._client.prefix}webhook:{uid}"
        status, attempts, error = await self._client.command(lambda it: it.hmget(key, ["status", "attempts", "error"]))
        if status is None:
            return WebhookState(url, "failed", 0, _NEVER_QUEUED)
        return WebhookState(url, status.decode(), int(attempts), error.decode() if error else None)
