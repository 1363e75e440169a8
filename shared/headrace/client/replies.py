"""What the client returns and raises, read from OpenAI's formats. `raw` has whatever is not picked out."""

import json
from base64 import b64decode
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from headrace.client.sound import Sound, read_sound
from headrace.vectors import as_floats

Json = Mapping[str, Any]
Status = Literal["queued", "running", "completed", "failed", "aborted", "expired"]

UNFINISHED = ("queued", "running")


class HeadraceError(Exception):
    """The base of the client's errors. `request_id` names the request that the call was about, if any."""

    def __init__(self, message: str, request_id: str | None = None) -> None:
        super().__init__(message)
        self.request_id = request_id


class ApiError(HeadraceError):
    """The gateway refused, or stayed too busy for as long as the client keeps trying."""

    def __init__(self, message: str, request_id: str | None = None, status: int = 0, code: str | None = None) -> None:
        super().__init__(message, request_id)
        self.status = status
        self.code = code


class Unreachable(HeadraceError):
    """No gateway answered in time. A submission may have been accepted: send it again under `request_id`."""


class StillRunning(HeadraceError, TimeoutError):
    """A wait ran out. The request goes on, and can be waited for again."""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0


@dataclass(frozen=True)
class Choice:
    index: int
    task: str
    text: str
    finish_reason: str
    error: str | None = None  # why this prompt failed, where others of its request may not have
    raw: Json = field(default_factory=dict, repr=False, compare=False)

    @property
    def sound(self) -> Sound | None:
        return read_sound(self.raw)

    @property
    def output(self) -> Any:
        """What a custom task returned, as JSON's types."""
        return self.raw.get("output")


@dataclass(frozen=True)
class Answer:
    """A request's outcome. It has no choices while the request is queued or running."""

    id: str
    status: Status
    choices: tuple[Choice, ...] = ()
    usage: Usage = Usage()
    raw: Json = field(default_factory=dict, repr=False, compare=False)
    metadata: Json = field(default_factory=dict, hash=False)  # as it was submitted

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text if self.choices else ""

    @property
    def sound(self) -> Sound | None:
        """The first choice's sound, if it was spoken."""
        return self.choices[0].sound if self.choices else None

    @property
    def output(self) -> Any:
        """The first choice's output."""
        return self.choices[0].output if self.choices else None


@dataclass(frozen=True)
class Segment:
    start: float  # seconds
    end: float
    text: str


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str
    duration: float
    segments: tuple[Segment, ...]


@dataclass(frozen=True)
class Ranked:
    index: int  # the document's place among those that were given
    score: float  # from 0 to 1


@dataclass(frozen=True)
class Chunk:
    """More text for the choice of this index. Its last chunk has a `finish_reason`."""

    index: int
    text: str
    finish_reason: str | None = None
    error: str | None = None
    raw: Json = field(default_factory=dict, repr=False, compare=False)

    @property
    def draft(self) -> str:
        """More of the draft, where the request asked for `stream_draft`. It is no part of the answer."""
        return str(self.raw.get("draft", {}).get("text", ""))

    @property
    def progress(self) -> Any:
        """What a custom task has just reported, or None."""
        return self.raw.get("progress")


@dataclass(frozen=True)
class Listed:
    id: str
    status: Status
    created: float
    prompts: int


@dataclass(frozen=True)
class Event:
    """A step in a request's timeline. Later releases may add kinds."""

    time: float  # Unix seconds
    kind: str
    job: int | None = None  # the prompt's index; None for the request as a whole
    worker: str | None = None
    name: str | None = None  # of a custom task's step, or of the context's method that made a model call


def read_answer(reply: Json) -> Answer:
    result = reply.get("result") or {}
    usage = result.get("usage") or {}
    choices = tuple(
        Choice(raw["index"], raw.get("task", ""), _text(raw, "message"), raw["finish_reason"], _error(raw), raw)
        for raw in result.get("choices", ())
    )
    counts = Usage(usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0))
    return Answer(reply["id"], reply["status"], choices, counts, result, reply.get("metadata", {}))


def read_transcript(answer: Answer) -> Transcript:
    raw = _completed(answer).choices[0].raw
    segments = tuple(Segment(it["start"], it["end"], it["text"].strip()) for it in raw["segments"])
    return Transcript(answer.text, raw["language"], raw["duration"], segments)


def read_speech(answer: Answer) -> Sound:
    sound = _completed(answer).sound
    assert sound
    return sound


def read_vectors(answer: Answer) -> list[list[float]]:
    return [as_floats(b64decode(it["embedding"])) for it in _completed(answer).raw["data"]]


def read_ranking(answer: Answer) -> list[Ranked]:
    return [Ranked(it["index"], it["relevance_score"]) for it in _completed(answer).raw["results"]]


def _completed(answer: Answer) -> Answer:
    if answer.status != "completed":
        why = answer.choices[0].error if answer.choices else answer.raw.get("error")
        raise HeadraceError(f"request {answer.id} ended as {answer.status}{f': {why}' if why else ''}", answer.id)
    return answer


def read_chunks(event: Json) -> list[Chunk]:
    return [
        Chunk(raw["index"], _text(raw, "delta"), raw.get("finish_reason"), _error(raw), raw)
        for raw in event.get("choices", ())
    ]


def read_page(reply: Json) -> tuple[list[Listed], str | None]:
    """Return a page's requests, and the cursor of the next page."""
    rows = [Listed(row["id"], row["status"], row["created"], row["prompts"]) for row in reply["data"]]
    return rows, reply.get("next")


def read_timeline(reply: Json) -> list[Event]:
    return [Event(it["time"], it["kind"], it["job"], it["worker"], it.get("name")) for it in reply["events"]]


def _text(choice: Json, chat_field: str) -> str:
    return choice.get("text") or (choice.get(chat_field) or {}).get("content") or ""


def _error(choice: Json) -> str | None:
    error = choice.get("error")
    return error.get("message") if isinstance(error, Mapping) else error


class Events:
    """Parses a stream. An event counts only once it is whole, so one that was cut short is simply sent again."""

    def __init__(self, request_id: str, warn: Callable[[str], None]) -> None:
        self.done = False
        self._warn = warn
        self._request_id = request_id
        self._last_id = b""
        self._line = bytearray()
        self._data: list[bytes] = []
        self._id = b""

    def connect(self) -> dict[str, str]:
        """Drop any partial event, and return the headers that continue the stream on a new connection."""
        self._line, self._data, self._id = bytearray(), [], self._last_id
        return {"Last-Event-ID": self._last_id.decode()} if self._last_id else {}

    def feed(self, data: bytes) -> Iterator[Chunk]:
        # Bytes, since splitting text into lines would also split at a U+2028 inside the JSON.
        first, *rest = data.split(b"\n")
        self._line += first
        for following in rest:
            line, self._line = bytes(self._line).removesuffix(b"\r"), bytearray(following)
            name, _, value = line.partition(b":")
            if not line:
                yield from self._dispatch()
            elif name == b"data":
                self._data.append(value.removeprefix(b" "))
            elif name == b"id":
                self._id = value.removeprefix(b" ")
            elif not name and b" " in value.strip():  # a comment of several words is a warning; a keep-alive has one
                self._warn(value.strip().decode(errors="replace"))

    def _dispatch(self) -> list[Chunk]:
        data, self._data, self._last_id = b"\n".join(self._data), [], self._id
        self.done = self.done or data == b"[DONE]"
        if self.done or not data:
            return []
        event = json.loads(data)
        if error := event.get("error"):
            raise ApiError(error["message"], self._request_id, 200, error.get("code"))
        return read_chunks(event)
