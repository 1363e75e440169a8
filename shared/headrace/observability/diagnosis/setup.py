"""How a worker runs its model, or would."""

from msgspec import Struct, field


class Setup(Struct, frozen=True, kw_only=True):
    """It is `setup` among a worker's figures. Sizes are in bytes."""

    path: str  # the forward pass, as logs name it
    fallback_reason: str = field(default="", name="detour")  # why it is not the device's fastest
    device: str
    fingerprint: str = ""
    weights: int  # as they are held, a draft model's included
    kv_bytes: int  # the cache when it is full
    kv_tokens: int
    context: int  # the model's own, which the cache may cut short
    host: str
    memory: int  # the host's, or its control group's limit; 0 where the model is on another device
