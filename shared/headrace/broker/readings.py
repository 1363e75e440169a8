"""The reads behind metrics."""

from headrace.broker import replies
from headrace.broker.redis_client import RedisClient
from headrace.observability.metrics.totals import Totals


class Readings:
    def __init__(self, client: RedisClient) -> None:
        self._client = client

    async def totals(self) -> Totals:
        time, flat = await self._client.run("totals")
        return Totals(int(time) / 1000, replies.pairs(flat))

    async def batches(self) -> dict[str, tuple[str, int]]:
        """The status, and the rows that are left, of each batch that has not ended."""
        cursor = 0
        found: dict[str, tuple[str, int]] = {}
        while True:
            cursor, page = await self._client.run("batches/underway", cursor)
            found |= {id.decode(): (status.decode(), rows) for id, status, rows in page}
            if not (cursor := int(cursor)):
                return found
