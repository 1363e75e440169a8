"""Tells a batch's webhook that the batch has ended."""

import asyncio
import logging
import time

from headrace.batches import BATCH_ID, Webhook
from headrace.broker.batch_store import BatchState, BatchStore
from headrace.messages import encode
from headrace.settings.common import refusal_reason
from headrace_aggregator.background import Reschedule

log = logging.getLogger(__name__)
_WEBHOOK_ATTEMPTS = 17  # the pauses double from one second, so the last comes after 18 hours
_WEBHOOK_SECONDS = 10


async def send_webhook(batch_store: BatchStore, hosts: list[str], id: str) -> Reschedule | None:
    """Tell a batch's owner that it has ended."""
    state = await batch_store.batch(id)
    if state is None or state.batch.webhook is None or state.progress.webhook != "pending":
        return None
    webhook, attempts = state.batch.webhook, state.progress.webhook_attempts
    error = refusal_reason(webhook.url, hosts)  # again, since the operator may have changed the list
    if error is None:
        error, attempts = await _post(webhook, state), attempts + 1
        if error and attempts < _WEBHOOK_ATTEMPTS:
            await batch_store.note_webhook(id, "pending", attempts, error)
            return Reschedule(2 ** (attempts - 1))
    if error:
        log.warning("giving up the webhook of %s: %s", id, error)
    await batch_store.note_webhook(id, "failed" if error else "delivered", attempts, error)
    return None


async def _post(webhook: Webhook, state: BatchState) -> str:
    """Deliver the event once, and return what went wrong or "". It follows no redirect and reads no body."""
    import httpx  # most aggregators never need it

    batch, status = state.batch, state.progress.status
    id, ended = f"evt_{batch.id.removeprefix(BATCH_ID)}", getattr(state.progress, f"{status}_at") // 1000
    body = encode(
        {"id": id, "object": "event", "created_at": ended, "type": f"batch.{status}", "data": {"id": batch.id}}
    )
    headers = webhook.headers(id, int(time.time()), body) | {"Content-Type": "application/json"}
    try:
        async with (
            asyncio.timeout(_WEBHOOK_SECONDS),
            # On a thread, because making a client loads certificates from disk.
            await asyncio.to_thread(httpx.AsyncClient, timeout=None, trust_env=False) as client,
            client.stream("POST", webhook.url, content=body, headers=headers) as reply,
        ):
            return "" if reply.is_success else f"the receiver answered {reply.status_code}"
    except TimeoutError:
        return f"the receiver did not answer within {_WEBHOOK_SECONDS} s"
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        return f"the receiver is out of reach: {type(error).__name__}"
