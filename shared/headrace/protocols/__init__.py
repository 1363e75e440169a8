"""An adapter for each wire protocol. The gateway and the aggregator share them, so a batch row equals a request.

On the way in, an adapter makes a neutral request. On the way out it is a `Reply`, which is given neutral events.
"""

from collections.abc import Sequence
from typing import Protocol

from headrace.messages import Request, Result, Status, Usage
from headrace.requests.errors import ApiError
from headrace.requests.events import Event
from headrace.requests.request import Shape


class ChoiceWriter(Protocol):
    """Writes one choice's server-sent events, with no line for their id unless the reply is `numbered`."""

    def write(self, events: Sequence[Event]) -> bytes | None:
        """Encode these as one event for the client, or return None if they tell it nothing."""

    def write_text(self, text: str) -> bytes:
        """Do as `write` for a lone `Text`. Nearly every token takes this way, so it has to be quick."""


class Reply(Protocol):
    """Writes one request's answer, whole or as a stream."""

    request: Request
    shape: Shape
    numbered: bool  # it gives its events their ids, and resumes from one, in place of the stream's positions

    def made_by(self, fingerprint: str | None) -> None:
        """Take note of the fingerprint of a part of the answer. Once two differ, the reply carries none."""

    async def whole(self, answer: Result) -> bytes: ...

    def first_events(self, last_event: str | None) -> bytes:
        """What a stream begins with, before any of the answer. `last_event` is the id that it goes on from."""

    def choice(self, job: int, index: int) -> ChoiceWriter: ...

    def usage_event(self, usage: Usage, /) -> bytes: ...

    def error_event(self, error: ApiError) -> bytes: ...

    def last_events(self, status: Status, answer: Result) -> bytes: ...
