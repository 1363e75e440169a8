"""Spans, as the services make them. Until `otlp` supplies a recorder they do nothing, and import nothing."""

import asyncio
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import TracebackType
from typing import Literal, Self

from headrace.messages import Trace

Attributes = Mapping[str, str | int | float | bool | list[str]]
Kind = Literal["server", "consumer", "internal"]

REQUEST_ID = "headrace.request.id"

_current: ContextVar[Trace | None] = ContextVar("trace", default=None)
current = _current.get


class Span:
    """A span that records nothing, and the base of those that do. In a `with`, it is current, and ends with the block.

    Names and attributes leave the deployment, so they never hold a prompt, an answer, a key or an exception's text.
    """

    recording = False

    def __init__(self, trace: Trace | None = None) -> None:
        self.trace = trace  # what its children continue

    def note(self, attributes: Attributes) -> None:
        pass

    def rename(self, name: str) -> None:
        pass

    def event(self, name: str) -> None:
        pass

    def fail(self, kind: str) -> None:
        pass

    def end(self, error: BaseException | None = None) -> None:
        if isinstance(error, asyncio.CancelledError):  # an abort, a move or a stop, none of which is a fault
            self.note({"headrace.interrupted": True})
        elif error is not None:
            self.fail(type(error).__name__)

    def __enter__(self) -> Self:
        self._token = _current.set(self.trace)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        _current.reset(self._token)
        self.end(error)


Recorder = Callable[[str, Trace | None, Kind, float | None], Span]

_recorder: Recorder | None = None


def record_with(recorder: Recorder | None) -> None:
    global _recorder
    _recorder = recorder


def is_on() -> bool:
    return _recorder is not None


def server_span(name: str, caller: Trace | None) -> Span:
    """Begin a trace, or continue the caller's. Only here does the sampler decide whether to record it."""
    return _recorder(name, caller, "server", None) if _recorder else Span()


def span(name: str, parent: Trace | None, kind: Kind = "internal", start: float | None = None) -> Span:
    """Begin a span under `parent`; with none, the work is not traced. `start` backdates it, in Unix seconds."""
    return _recorder(name, parent, kind, start) if _recorder and parent else Span(parent)
