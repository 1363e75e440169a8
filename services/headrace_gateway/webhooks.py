"""Checks the webhook that a request or a batch asks for."""

from contextlib import suppress

from headrace.messages.webhooks import Webhook
from headrace.requests.errors import invalid
from headrace.settings.common import listed, refusal_reason
from headrace.settings.gateway import GatewaySettings

_SHORTEST_KEY, _LONGEST_KEY = 16, 256


def checked_webhook(url: str | None, secret: str | None, settings: GatewaySettings) -> Webhook | None:
    """Return the webhook, or None if there is none. Raises a 400 unless its host is allowed and it can be signed."""
    if url is None:
        if secret is not None:
            raise invalid("webhook_url", "webhook_secret needs a webhook_url", "missing_required_parameter")
        return None
    if reason := refusal_reason(url, listed(settings.webhook_hosts)):
        raise invalid("webhook_url", f"webhook_url cannot be used: {reason}", "webhook_not_allowed")
    webhook = Webhook(url, secret or "")
    with suppress(ValueError):
        if _SHORTEST_KEY <= len(webhook.key()) <= _LONGEST_KEY:
            return webhook
    size = f"{_SHORTEST_KEY} to {_LONGEST_KEY} bytes"
    raise invalid("webhook_secret", f"a webhook needs a webhook_secret of {size}: plain text, or whsec_ and base64")
