"""A webhook's signature, which follows Standard Webhooks as OpenAI's do."""

import base64
import hmac

_ENCODED = "whsec_"


def key_of(secret: str) -> bytes:
    """Raises ValueError."""
    if secret.startswith(_ENCODED):
        return base64.b64decode(secret.removeprefix(_ENCODED), validate=True)
    return secret.encode()


def signed(secret: str, id: str, time: int, body: bytes) -> dict[str, str]:
    """The headers for one attempt."""
    signature = base64.b64encode(hmac.digest(key_of(secret), f"{id}.{time}.".encode() + body, "sha256")).decode()
    return {"webhook-id": id, "webhook-timestamp": str(time), "webhook-signature": f"v1,{signature}"}
