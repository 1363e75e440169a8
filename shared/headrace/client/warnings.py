"""Passes on what a gateway says of a request that is not moving, such as that it has no worker."""

import logging
import time
from typing import Any

log = logging.getLogger("headrace.client")

_LULL_SECONDS = 60.0  # well above the time between two replies to a wait, or two comments of a stream


class Warnings:
    """Each is logged once, however many requests it is about, and again only if it comes back after a lull."""

    def __init__(self) -> None:
        self._heard: dict[str, float] = {}

    def hear(self, warning: str) -> None:
        now = time.monotonic()
        recent = {it: at for it, at in self._heard.copy().items() if now - at < _LULL_SECONDS}
        self._heard = recent | {warning: now}
        if warning not in recent:
            log.warning("Headrace is waiting: %s", warning)

    def read(self, reply: Any) -> Any:
        """Gives the reply back."""
        if isinstance(reply, dict) and (warning := reply.get("warning")):
            self.hear(warning)
        return reply
