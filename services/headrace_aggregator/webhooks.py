"""Delivers the callbacks of requests and batches to their webhooks, at least once each.

They are not arq's jobs, because slow receivers would take all of its places, and because an aggregator of an earlier
release drops a job that it does not know.
"""

import asyncio
import logging
import ssl
import time
from contextlib import aclosing, suppress
from functools import cache

from headrace.broker import Broker, Unavailable
from headrace.broker.callbacks import Attempt, Due
from headrace.messages import UnknownFormat, decode
from headrace.messages.batches import BATCH_ID
from headrace.messages.webhooks import Callback
from headrace.observability.logs import about
from headrace.service import together
from headrace.settings.common import refusal_reason

log = logging.getLogger(__name__)

ATTEMPTS = 17  # the pauses double from one second, so the last comes after 18 hours
AT_ONCE_EACH, AT_ONCE = 32, 256  # attempts under way to one receiver, and to all
_ATTEMPT_SECONDS = 10
_LONGEST_LEASE_SECONDS = 4  # a lease only saves a second delivery, so it can be short


class WebhookSender:
    def __init__(self, broker: Broker, hosts: list[str]) -> None:
        self._broker = broker
        self._hosts = hosts
        self._lease_seconds = min(broker.lease_seconds, _LONGEST_LEASE_SECONDS)
        self._attempts: dict[asyncio.Task[Attempt], Due] = {}  # each stays until Redis has its outcome
        self._wake = asyncio.Event()

    async def run(self) -> None:
        try:
            await together(self._listen(), self._keep_sending())
        finally:
            for task in self._attempts:
                task.cancel()
            await asyncio.gather(*self._attempts, return_exceptions=True)

    async def _listen(self) -> None:
        async with aclosing(self._broker.client.listen(["webhooks"])) as messages:
            async for _ in messages:
                self._wake.set()

    async def _keep_sending(self) -> None:
        while True:
            self._wake.clear()
            with suppress(Unavailable):
                await self._exchange()
            timer = asyncio.get_running_loop().call_later(self._lease_seconds / 4, self._wake.set)
            await self._wake.wait()
            timer.cancel()

    async def _exchange(self) -> None:
        """Report the attempts that have ended, and begin those that are due."""
        ended = {task: task.result() for task in self._attempts if task.done()}
        under_way = [due for task, due in self._attempts.items() if task not in ended]
        taken = await self._broker.callbacks.exchange(
            ended.values(), under_way, self._lease_seconds, AT_ONCE_EACH, AT_ONCE
        )
        for task in ended:
            del self._attempts[task]
        for due in taken:
            task = asyncio.create_task(self._attempt(due))
            task.add_done_callback(lambda _: self._wake.set())
            self._attempts[task] = due

    async def _attempt(self, due: Due) -> Attempt:
        try:
            callback = decode(due.record, Callback)
        except UnknownFormat as damage:
            return _given_up(due, due.attempts, str(damage))
        with about(callback.id):
            # The gateway has checked the host too, but the operator may have changed the list since.
            if refusal := refusal_reason(callback.webhook.url, self._hosts):
                return _given_up(due, due.attempts, refusal)
            error, attempts = await _post(callback, callback.event(due.ending, due.time)), due.attempts + 1
            if not error:
                return Attempt(due.id, "delivered", attempts)
            if attempts >= ATTEMPTS:
                return _given_up(due, attempts, error)
            return Attempt(due.id, "pending", attempts, error, 1000 * 2**due.attempts)


async def queue_batch_callback(broker: Broker, id: str) -> None:
    """Hand the webhook of a batch that has ended to the senders. The script that ends it queues this job."""
    state = await broker.batch_store.batch(id)
    if state and (batch := state.batch).webhook:
        event_id = f"evt_{id.removeprefix(BATCH_ID)}"
        await broker.callbacks.owe_batch(
            Callback(
                webhook=batch.webhook,
                event_id=event_id,
                tenant=batch.tenant,
                kind="batch",
                id=id,
                metadata=batch.metadata,
            )
        )


def _given_up(due: Due, attempts: int, error: str) -> Attempt:
    log.warning("giving up a webhook after %d attempts: %s", attempts, error)
    return Attempt(due.id, "failed", attempts, error)


@cache
def _certificates() -> ssl.SSLContext:
    import httpx

    return httpx.create_ssl_context(trust_env=False)


async def _post(callback: Callback, body: bytes) -> str:
    """Deliver the event once, and return what went wrong or "". It follows no redirect and reads no body."""
    import httpx  # most aggregators never need it

    try:
        headers = callback.webhook.headers(callback.event_id, int(time.time()), body)
        headers["Content-Type"] = "application/json"
        async with (
            asyncio.timeout(_ATTEMPT_SECONDS),
            # Each attempt has a client of its own, so that no cookie or connection passes from one tenant to another.
            httpx.AsyncClient(verify=_certificates(), timeout=None, trust_env=False) as client,
            client.stream("POST", callback.webhook.url, content=body, headers=headers) as reply,
        ):
            return "" if reply.is_success else f"the receiver answered {reply.status_code}"
    except TimeoutError:
        return f"the receiver did not answer within {_ATTEMPT_SECONDS} s"
    except Exception as error:  # whatever a tenant's URL or server causes must not stop the aggregator
        return f"the receiver is out of reach: {type(error).__name__}"
