"""The operations for custom tasks: their cards, and the model calls that their jobs make."""

import hashlib
from collections.abc import Iterable
from urllib.parse import quote

from headrace.broker import replies
from headrace.broker.records import Lease, Submission
from headrace.broker.redis_client import Argument, RedisClient
from headrace.call_record import CallRecord
from headrace.messages import TaskCard, encode


class CustomStore:
    def __init__(self, client: RedisClient) -> None:
        self._client = client

    async def publish(self, cards: Iterable[TaskCard]) -> None:
        await self._client.run("publish_tasks", *(part for card in cards for part in (card.name, encode(card))))

    async def cards(self) -> dict[str, TaskCard]:
        payloads = await self._client.command(lambda redis: redis.hvals(self._client.prefix + "tasks"))
        return {card.name: card for card in replies.readable(payloads, TaskCard)}

    async def submit_call(self, worker: str, caller: Lease, call: Submission) -> bool:
        """Enqueue a job's model call, unless it is there already. False if the job's lease has gone."""
        request, deadline = call.request, max(1, round(call.deadline_seconds * 1000)) if call.deadline_seconds else 0
        arguments: list[Argument] = [request.uid, request.tenant, request.id, encode(request), deadline]
        for lane, job in call.jobs:
            arguments += (lane.name, encode(job), job.places)
        return bool(await self._client.run("call", worker, caller.ref, caller.token, *arguments))


def call_uid(caller: str, call: CallRecord) -> str:
    """The uid of a model call's request. Any worker that takes the calling job over finds the request by it."""
    return hashlib.blake2b(f"{caller} {call.path} {call.digest}".encode(), digest_size=12).hexdigest()


def ending_of(caller: str, call: CallRecord) -> str:
    """What `write.lua` does as it stores a record: "KIND NAME UID" notes it in the timeline, and drops its request."""
    if call.kind in ("text", "progress") or not call.ended:
        return "-"
    kind, uid = ("step", "-") if call.kind == "step" else ("call", call_uid(caller, call))
    return f"{kind}{'_failed' * (call.value is None)} {quote(call.name[:64])} {uid}"
