"""Headrace answers language-model prompts from a durable queue. These names are its client, and its custom tasks."""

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
from headrace.tasks.errors import CallFailed, TaskError

if TYPE_CHECKING:
    from headrace.client.asynchronous import AsyncClient
    from headrace.client.synchronous import Client
    from headrace.tasks.context import Context
    from headrace.tasks.definition import task
    from headrace.tasks.testing import Trial, try_task
else:
    _LAZY = {"AsyncClient": "client.asynchronous", "Client": "client.synchronous", "Context": "tasks.context"}
    _LAZY |= {"task": "tasks.definition", "Trial": "tasks.testing", "try_task": "tasks.testing"}

    def __getattr__(name):
        # Every service imports this package, and none should wait for httpx or asyncio to load.
        if module := _LAZY.get(name):
            return resolve_name(f"headrace.{module}:{name}")
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")


__all__ = [
    "Answer",
    "ApiError",
    "AsyncClient",
    "CallFailed",
    "Choice",
    "Chunk",
    "Client",
    "Context",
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
    "TaskError",
    "Transcript",
    "Trial",
    "Unreachable",
    "Usage",
    "image",
    "recording",
    "task",
    "try_task",
    "user",
    "video",
]
