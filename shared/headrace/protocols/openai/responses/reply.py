"""Writes a request's answer as a response: the object, or its numbered events.

No event is stored. Any gateway makes the same ones again from the first, and leaves out those that the client has.
"""

import math
from collections.abc import Sequence
from typing import Self

from headrace.event_loop import SMALL, computed
from headrace.messages import Request, Result, Status, Usage, encode
from headrace.protocols.openai.logprobs import for_chat, spelling_of
from headrace.protocols.openai.reply import error_body, failure
from headrace.protocols.openai.responses.output import Output
from headrace.requests.errors import ApiError, invalid, shown
from headrace.requests.events import ChoiceReader, End, Event, Start, Text, details_of
from headrace.requests.models import Models
from headrace.requests.request import Json, Shape, shape_of
from headrace.tokenizer import Tokenizer

_STATUSES = {"stop": "completed", "length": "incomplete", "abort": "cancelled", "error": "failed"}


class ResponseReply:
    """Writes one answer as a response, whole or as a stream. It is its own ChoiceWriter."""

    numbered = True

    def __init__(self, request: Request, shape: Shape, tokenizer: Tokenizer | None) -> None:
        """`tokenizer` is None where there are no logprobs to spell, and there is no reasoning to count."""
        self.request, self.shape, self._tokenizer = request, shape, tokenizer
        self._output = Output(request, shape.response["tools"], self._emit)
        self._number = -1  # of the latest event
        self._after = math.inf  # the client wants only later ones, and none unless it streams
        self._unsent: list[bytes] = []

    @classmethod
    async def of(cls, request: Request, models: Models) -> Self:
        shape = shape_of(request)
        digest = shape.tokenizer or shape.reasoning_tokenizer
        return cls(request, shape, await models.tokenizer(digest) if digest else None)

    def unfinished(self, status: str) -> Json:
        """The response without any of its answer."""
        head = {"id": self.request.id, "object": "response", "created_at": int(self.request.created)}
        empty: Json = {"status": status, "error": None, "incomplete_details": None, "output": []}
        return head | {"model": self.shape.model} | empty | self.shape.response

    async def finished(self, answer: Result) -> Json:
        [choice] = answer.choices

        def read() -> Json:
            reader = ChoiceReader(self.shape.thinking, self.shape.calls, forms=self.shape.forms)
            self.write(reader.read(choice.text, end=End(choice.finish, details_of(choice))))
            return self._finish(answer)

        return await computed(read, long=len(choice.text) + 16 * len(choice.logprobs) > SMALL)

    async def whole(self, answer: Result) -> bytes:
        return encode(await self.finished(answer))

    def made_by(self, fingerprint: str | None) -> None:
        """Ignore the fingerprint, since a response has no field for it."""

    def first_events(self, last_event: str | None) -> bytes:
        if last_event and not (last_event.isascii() and last_event.isdigit() and len(last_event) < 20):
            raise invalid("Last-Event-ID", f"Last-Event-ID is {shown(last_event)}, which is no event's sequence_number")
        self._after = int(last_event or -1)
        background = self.shape.response["background"]
        self._emit("response.created", {"response": self.unfinished("queued" if background else "in_progress")})
        if background:
            self._emit("response.queued", {"response": self.unfinished("queued")})
        return self._take()

    def choice(self, job: int, index: int) -> Self:
        return self

    def write(self, events: Sequence[Event]) -> bytes:
        for event in events:
            if isinstance(event, Start):
                self._emit("response.in_progress", {"response": self.unfinished("in_progress")})
            self._output.add(event)
        return self._take()

    def write_text(self, text: str) -> bytes:
        return self.write([Text(text)])

    def usage_event(self, usage: Usage, /) -> bytes:
        return b""  # the last event has it

    def error_event(self, error: ApiError) -> bytes:
        """Write an error of this connection, which uses up no event number. Clients raise on its `error`."""
        body = error_body(error)
        fields = body["error"] | body | {"type": "error", "sequence_number": max(self._number, self._after)}
        return b"event: error\ndata: %b\n\n" % encode(fields)

    def last_events(self, status: Status, answer: Result) -> bytes:
        response = self._finish(answer)
        kind = "incomplete" if response["status"] == "cancelled" else response["status"]  # which has no event
        self._emit(f"response.{kind}", {"response": response})
        return self._take()

    def _finish(self, answer: Result) -> Json:
        [choice] = answer.choices
        logprobs = for_chat(choice.logprobs, spelling_of(self._tokenizer))["content"] if choice.logprobs else []
        self._output.finish(choice.finish == "stop", logprobs)
        response = self.unfinished(_STATUSES[choice.finish]) | choice.details
        response |= {"output": self._output.items, "usage": self._usage(answer.usage)}
        if choice.finish == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        elif choice.finish == "error":
            code = "invalid_prompt" if failure(answer).status == 400 else "server_error"
            response["error"] = {"code": code, "message": choice.error or "the model failed"}
        return response

    def _usage(self, usage: Usage) -> Json:
        thoughts = "".join(item["content"][0]["text"] for item in self._output.items if item["type"] == "reasoning")
        reasoning = len(self._tokenizer.encode(thoughts, add_special=False)) if self._tokenizer and thoughts else 0
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": min(reasoning, usage.completion_tokens)},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def _emit(self, kind: str, fields: Json) -> None:
        self._number += 1
        if self._number > self._after:
            data = encode({"type": kind, "sequence_number": self._number} | fields)
            self._unsent.append(b"id: %d\nevent: %b\ndata: %b\n\n" % (self._number, kind.encode(), data))

    def _take(self) -> bytes:
        events, self._unsent = self._unsent, []
        return b"".join(events)
