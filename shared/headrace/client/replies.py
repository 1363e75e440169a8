"""What the client returns, read from OpenAI's formats. `raw` has whatever is not picked out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from headrace.client.errors import HeadraceError
from headrace.client.sound import Sound, read_sound

Json = Mapping[str, Any]
Status = Literal["queued", "running", "completed", "failed", "aborted", "expired"]

UNFINISHED = ("queued", "running")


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


@dataclass(frozen=True)
class Answer:
    """A request's outcome. It has no choices while the request is queued or running."""

    id: str
    status: Status
    choices: tuple[Choice, ...] = ()
    usage: Usage = Usage()
    raw: Json = field(default_factory=dict, repr=False, compare=False)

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
class Chunk:
    """More text for the choice of this index. Its last chunk has a `finish_reason`."""

    index: int
    text: str
    finish_reason: str | None = None
    error: str | None = None
    raw: Json = field(default_factory=dict, repr=False, compare=False)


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


def read_answer(reply: Json) -> Answer:
    result = reply.get("result") or {}
    usage = result.get("usage") or {}
    choices = tuple(
        Choice(raw["index"], raw.get("task", ""), _text(raw, "message"), raw["finish_reason"], _error(raw), raw)
        for raw in result.get("choices", ())
    )
    counts = Usage(usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0))
    return Answer(reply["id"], reply["status"], choices, counts, result)


def read_transcript(answer: Answer) -> Transcript:
    raw = _completed(answer).raw
    segments = tuple(Segment(it["start"], it["end"], it["text"].strip()) for it in raw["segments"])
    return Transcript(answer.text, raw["language"], raw["duration"], segments)


def read_speech(answer: Answer) -> Sound:
    sound = _completed(answer).sound
    assert sound
    return sound


def _completed(answer: Answer) -> Choice:
    if answer.status != "completed":
        why = answer.choices[0].error
        raise HeadraceError(f"request {answer.id} ended as {answer.status}{f': {why}' if why else ''}", answer.id)
    return answer.choices[0]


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
    return [Event(it["time"], it["kind"], it["job"], it["worker"]) for it in reply["events"]]


def _text(choice: Json, chat_field: str) -> str:
    return choice.get("text") or (choice.get(chat_field) or {}).get("content") or ""


def _error(choice: Json) -> str | None:
    error = choice.get("error")
    return error.get("message") if isinstance(error, Mapping) else error
