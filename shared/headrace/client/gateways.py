"""Where a call goes, whether and when it is tried again, and the warnings that come back."""

import logging
import os
import random
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import httpx

from headrace.client.calls import Call
from headrace.client.replies import ApiError, HeadraceError, Unreachable
from headrace.tables.cells import builtin

log = logging.getLogger("headrace.client")

DEFAULT_URL = "http://127.0.0.1:8000"
# A stream has keep-alives and a wait is answered sooner, so a minute's silence means that the gateway is gone.
TIMEOUT = httpx.Timeout(60, connect=5)
LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=32)

_TRANSIENT = frozenset({408, 429, 502, 503, 504})
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_LULL_SECONDS = 60.0  # well above the time between two replies to a wait, or two comments of a stream


class Gateways:
    """The gateways of one deployment. Calls stay with one until it fails."""

    def __init__(self, url: str | Sequence[str] | None, api_key: str | None, retry_seconds: float) -> None:
        given = url or os.environ.get("HEADRACE_URL") or DEFAULT_URL
        self.urls = [_checked(each) for each in (given.split(",") if isinstance(given, str) else given)]
        self.current = 0
        self.retry_seconds = retry_seconds
        key = (api_key or os.environ.get("HEADRACE_API_KEY") or "").strip()
        if not (key.isascii() and key.isprintable()):  # httpx's own complaint would quote it
            raise ValueError("the API key has characters that cannot go in a header")
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}


class Attempts:
    """The attempts at one call: it chooses each one's gateway, and the pause after a failure."""

    def __init__(self, gateways: Gateways, deadline: float = float("inf")) -> None:
        self._gateways = gateways
        self._deadline = deadline
        self._tried = gateways.current
        self._request_id: str | None = None
        self.progressed()

    def progressed(self) -> None:
        """Reset the backoff, so that the time for retries counts from the next failure, however long a stream ran."""
        self._give_up_at: float | None = None
        self._pause = _FIRST_PAUSE
        self._failures = 0

    def request(self, call: Call, headers: Mapping[str, str] | None = None) -> dict[str, Any]:
        """Return httpx's arguments for the next attempt."""
        self._tried, self._request_id = self._gateways.current, call.request_id
        body = builtin(call.body)
        return {
            "method": call.method,
            "url": self._gateways.urls[self._tried] + call.path,
            "params": builtin(call.query),
            **({"json": body} if call.upload is None else {"data": body, "files": {"file": call.upload}}),
            "headers": {**self._gateways.headers, **call.headers, **(headers or {})},
        }

    def broke(self, cause: httpx.TransportError | None) -> float:
        """Note a failed connection, or with None a stream that ended early. Returns the pause before the next try."""
        reason = "the stream ended early" if cause is None else str(cause) or type(cause).__name__
        error = Unreachable(f"cannot reach the gateway at {self._where()}: {reason}", self._request_id)
        error.__cause__ = cause
        return self._next(error, 0)

    def refused(self, response: httpx.Response) -> float:
        """Note an error reply, and return the pause before the next try. Raises if trying again would not help."""
        message, code = f"{self._where()} answered {response.status_code} {response.reason_phrase}", None
        with suppress(ValueError, LookupError, TypeError):  # a proxy's page is not ours
            detail = response.json()["error"]
            message, code = detail["message"], detail.get("code")
        error = ApiError(message, self._request_id, response.status_code, code)
        if response.status_code not in _TRANSIENT or response.headers.get("x-should-retry") == "false":
            raise error
        asked = response.headers.get("retry-after", "")
        return self._next(error, int(asked) if asked.isdecimal() else 0)

    def read(self, response: httpx.Response) -> Any:
        try:
            return response.json()
        except ValueError:
            raise self._foreign(response) from None

    def expect_events(self, response: httpx.Response) -> None:
        if not response.headers.get("content-type", "").startswith("text/event-stream"):
            raise self._foreign(response)

    def _foreign(self, response: httpx.Response) -> ApiError:
        message = f"{self._where()} does not answer as a Headrace gateway does; check the URL"
        return ApiError(message, self._request_id, response.status_code)

    def _next(self, error: HeadraceError, at_least: float) -> float:
        now, gateways = time.monotonic(), self._gateways
        gateways.current = (self._tried + 1) % len(gateways.urls)
        self._failures += 1
        if self._give_up_at is None:
            self._give_up_at = min(now + gateways.retry_seconds, self._deadline)
        if self._failures < len(gateways.urls):
            return 0  # each gateway gets one try, however short the time
        if now >= self._give_up_at:
            raise error
        pause, self._pause = self._pause * random.uniform(0.5, 1), min(self._pause * 2, _LONGEST_PAUSE)
        return min(at_least + pause, self._give_up_at - now)

    def _where(self) -> str:
        return str(httpx.URL(self._gateways.urls[self._tried]).copy_with(username=None, password=None))


def _checked(url: str) -> str:
    with suppress(httpx.InvalidURL):
        parts = httpx.URL(url.strip())
        if parts.scheme in ("http", "https") and parts.host and (parts.port or 0) < 65536:
            return url.strip().rstrip("/").removesuffix("/v1")  # as OpenAI's clients are given it
    shown = re.sub(r"^(\w+://)?.*@", r"\1", url, flags=re.DOTALL)  # without any password
    raise ValueError(f"the gateway's URL must look like {DEFAULT_URL}, not {shown!r}")


class Warnings:
    """Logs why requests are not moving: each reason once, and again only if it comes back after a lull."""

    def __init__(self) -> None:
        self._last_seen: dict[str, float] = {}

    def warn(self, warning: str) -> None:
        now = time.monotonic()
        recent = {it: at for it, at in self._last_seen.copy().items() if now - at < _LULL_SECONDS}
        self._last_seen = recent | {warning: now}
        if warning not in recent:
            log.warning("Headrace is waiting: %s", warning)

    def read(self, reply: Any) -> Any:
        """Log the reply's warning, if it has one, and return the reply."""
        if isinstance(reply, dict) and (warning := reply.get("warning")):
            self.warn(warning)
        return reply
