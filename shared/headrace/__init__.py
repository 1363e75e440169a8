"""Headrace answers language-model prompts from a durable queue. These names are its Python client."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from headrace.client.calls import Message, Options, Prompt
from headrace.client.parts import image, recording, user, video
from headrace.client.replies import (
    Answer,
    ApiError,
    Choice,
    Chunk,
    Event,
    HeadraceError,
    Listed,
    Ranked,
    Segment,
    Status,
    StillRunning,
    Transcript,
    Unreachable,
    Usage,
)
from headrace.client.sound import Sound

if TYPE_CHECKING:
    from headrace.client.asynchronous import AsyncClient
    from headrace.client.synchronous import Client
else:

    def __getattr__(name):
        # Every service imports this package, and none should wait for httpx to load.
        if module := {"AsyncClient": "asynchronous", "Client": "synchronous"}.get(name):
            return resolve_name(f"headrace.client.{module}:{name}")
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")


__all__ = [
    "Answer",
    "ApiError",
    "AsyncClient",
    "Choice",
    "Chunk",
    "Client",
    "Event",
    "HeadraceError",
    "Listed",
    "Message",
    "Options",
    "Prompt",
    "Ranked",
    "Segment",
    "Sound",
    "Status",
    "StillRunning",
    "Transcript",
    "Unreachable",
    "Usage",
    "image",
    "recording",
    "user",
    "video",
]
