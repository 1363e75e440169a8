"""The records of webhooks, for requests and batches."""

import base64
import hmac
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct

from headrace.messages.codec import FORMAT, encode

WebhookStatus = Literal["pending", "delivered", "failed"]

_ENCODED = "whsec_"  # begins a secret that is in base64


class Webhook(Struct, frozen=True):
    """Where to report the end of a request or a batch. It signs by the Standard Webhooks scheme, as OpenAI does."""

    url: str
    secret: str

    def key(self) -> bytes:
        """Return the signing key. Raises ValueError for a secret whose base64 is not valid."""
        if self.secret.startswith(_ENCODED):
            return base64.b64decode(self.secret.removeprefix(_ENCODED), validate=True)
        return self.secret.encode()

    def headers(self, id: str, time: int, body: bytes) -> dict[str, str]:
        """Sign one attempt to deliver `body`."""
        signature = base64.b64encode(hmac.digest(self.key(), f"{id}.{time}.".encode() + body, "sha256")).decode()
        return {"webhook-id": id, "webhook-timestamp": str(time), "webhook-signature": f"v1,{signature}"}


class Callback(Struct, frozen=True, kw_only=True):
    """All that is needed to report an end, so that the report does not depend on what has ended still being stored."""

    webhook: Webhook
    event_id: str  # the same in every attempt
    tenant: str
    kind: Literal["request", "batch"]
    id: str  # the name that clients know the request or batch by
    metadata: dict[str, Any] | None = None
    format: int = FORMAT

    @property
    def receiver(self) -> str:
        """Name the queue that it waits in. Each tenant has one for each host, so that none can hold up another."""
        url = urlsplit(self.webhook.url)
        return f"{self.tenant}:{url.hostname}:{url.port or (443 if url.scheme == 'https' else 80)}"

    def event(self, status: str, time: int) -> bytes:
        """Write the body that reports this ending, in the form of OpenAI's events."""
        data = {"id": self.id, "status": status, "metadata": self.metadata}
        kind = f"{self.kind}.{status}"
        return encode({"id": self.event_id, "object": "event", "created_at": time, "type": kind, "data": data})


class WebhookState(Struct):
    """How the delivery to a webhook stands."""

    url: str
    status: WebhookStatus
    attempts: int
    error: str | None
