"""Writes neutral events and errors as Anthropic's message, its stream's events, and its errors."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Self

import msgspec

from headrace.event_loop import SMALL, computed
from headrace.messages import Choice, Request, Result, Status, Usage, encode
from headrace.protocols.openai.reply import failure
from headrace.requests.errors import NO_RETRY, ApiError
from headrace.requests.events import ChoiceReader, End, Event, Reasoning, Text, ToolCall
from headrace.requests.models import Models
from headrace.requests.request import Json, shape_of

# By a block's type: the type of its deltas, and their field.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_SIGNATURE = "unsigned"  # clients send a thinking block back only if it has one


class MessageReply:
    """Writes one answer as an Anthropic message, whole or as a stream. It is its own ChoiceWriter."""

    numbered = True  # with no ids at all, as at Anthropic: a stream that is asked for again starts again

    def __init__(self, request: Request) -> None:
        self.request, self.shape = request, shape_of(request)
        self._index = -1  # of the latest block
        self._open = ""  # its type, until it is stopped
        self._cause = "stop"

    @classmethod
    async def of(cls, request: Request, models: Models) -> Self:
        return cls(request)

    def made_by(self, fingerprint: str | None) -> None:
        """Ignore the fingerprint, since a message has no field for it."""

    async def whole(self, answer: Result) -> bytes:
        if error := _error_in(answer):
            raise error
        [choice] = answer.choices
        content = await computed(lambda: self._content(choice), long=len(choice.text) > SMALL)
        return encode(self._message(answer.usage) | {"content": content} | self._stop(choice))

    def first_events(self, last_event: str | None) -> bytes:
        usage = Usage(self.request.outlines[0].prompt_tokens)  # the last events say how many of them were cached
        return _event({"type": "message_start", "message": self._message(usage)})

    def choice(self, job: int, index: int) -> Self:
        return self

    def write(self, events: Sequence[Event]) -> bytes:
        return b"".join(map(_event, self._block_events(events)))

    def write_text(self, text: str) -> bytes:
        return self.write([Text(text)])

    def usage_event(self, usage: Usage, /) -> bytes:
        return b""  # the last events have it

    def error_event(self, error: ApiError) -> bytes:
        return _event(error_body(error))

    def last_events(self, status: Status, answer: Result) -> bytes:
        if error := _error_in(answer):
            return self.error_event(error)
        delta = {"type": "message_delta", "delta": self._stop(answer.choices[0]), "usage": _usage(answer.usage)}
        return _event(delta) + _event({"type": "message_stop"})

    def _message(self, usage: Usage) -> Json:
        """The message without any of its answer."""
        head = {"id": self.request.id, "type": "message", "role": "assistant", "model": self.shape.model}
        skipped = {"skipped_tools": self.shape.skipped_tools} if self.shape.skipped_tools else {}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)} | skipped

    def _stop(self, choice: Choice) -> Json:
        """Why the choice ended, once all its events have been written."""
        matched = choice.stop_string if self._cause == "stop" else None
        return {"stop_reason": "stop_sequence" if matched else _STOP_REASONS[self._cause], "stop_sequence": matched}

    def _content(self, choice: Choice) -> list[Json]:
        """Put the blocks together from their events, as a client of the stream would."""
        reader = ChoiceReader(self.shape.thinking, self.shape.calls, forms=self.shape.forms)
        blocks: list[tuple[Json, list[str]]] = []
        for event in self._block_events(reader.read(choice.text, end=End(choice.finish))):
            if "content_block" in event:
                blocks.append((event["content_block"], []))
            elif "delta" in event:
                blocks[-1][1].append(event["delta"].get(_DELTAS[self._open][1], ""))
        return [_filled(block, "".join(pieces)) for block, pieces in blocks]

    def _block_events(self, events: Sequence[Event]) -> Iterator[Json]:
        for event in events:
            match event:
                case Text(text):
                    yield from self._start({"type": "text", "text": ""}) if self._open != "text" else ()
                case Reasoning(text):
                    block = {"type": "thinking", "thinking": "", "signature": ""}
                    yield from self._start(block) if self._open != "thinking" else ()
                case ToolCall(index, name, text):
                    yield from self._start(self._tool_use(index, name)) if name else ()
                case End(cause):
                    self._cause = cause
                    yield from self._close()
                    continue
                case _:
                    continue
            kind, field = _DELTAS[self._open]
            yield self._delta({"type": kind, field: text})

    def _tool_use(self, index: int, name: str) -> Json:
        # The id is the same on every gateway, each time that the answer is read.
        id = hashlib.sha256(f"{self.request.uid} {index}".encode()).hexdigest()[:24]
        return {"type": "tool_use", "id": f"toolu_{id}", "name": name, "input": {}}

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._index, self._open = self._index + 1, block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield self._delta({"type": "signature_delta", "signature": _SIGNATURE})
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}
        self._open = ""


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    # Agents know by these words that they have to compact their history.
    message = f"prompt is too long: {error}" if error.code == "context_length_exceeded" else str(error)
    fields: Json = {"type": kind, "message": message, "param": error.param, "code": error.code}
    if error.param == "thread":  # Anthropic's tool runner asks for one, and on this code sends whole histories instead
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields}


def _error_in(answer: Result) -> ApiError | None:
    """Make the error for an answer that failed or was aborted, since Anthropic has no stop reason for either."""
    if answer.choices[0].finish == "abort":
        message = "the request was aborted, or was not answered within its deadline_seconds"
        return ApiError(409, message, code="request_aborted", headers=NO_RETRY)
    return failure(answer) if answer.choices[0].finish == "error" else None


def _filled(block: Json, text: str) -> Json:
    if block["type"] == "text":
        return block | {"text": text}
    if block["type"] == "thinking":
        return block | {"thinking": text, "signature": _SIGNATURE}
    try:
        return block | {"input": msgspec.json.decode(text, type=msgspec.Raw)}
    except (msgspec.DecodeError, RecursionError):  # the call was cut short, as the stop reason says
        return block


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }


def _event(data: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), encode(data))
