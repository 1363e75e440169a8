"""Writes one choice in OpenAI's formats, piece by piece. A whole answer is a single piece, so the two agree."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from headrace.messages import Finish, Logprob, Request
from headrace.protocols.openai.logprobs import Spelling, characters_in, for_chat, for_completion, spelling_of
from headrace.requests.events import Call, MessageReader
from headrace.requests.models import Models
from headrace.requests.shape import Shape, shape_of

Json = dict[str, Any]


@dataclass(frozen=True)
class Form:
    """A request, with all that is needed to write its answer."""

    request: Request
    shape: Shape
    spelling: Spelling | None  # None where no logprobs were asked for

    @classmethod
    async def of(cls, request: Request, models: Models) -> "Form":
        shape = shape_of(request)
        return cls(request, shape, spelling_of(await models.tokenizer(shape.tokenizer)) if shape.tokenizer else None)

    def envelope(self, streamed: bool) -> Json:
        chat = "chat.completion.chunk" if streamed else "chat.completion"
        fields = {
            "id": self.request.id,
            "object": chat if self.shape.chat else "text_completion",
            "created": int(self.request.created),
            "model": self.shape.model,
        }
        return fields | {"system_fingerprint": self.shape.fingerprint} if self.shape.fingerprint else fields


class ChoiceWriter:
    def __init__(self, form: Form, job: int, index: int) -> None:
        shape = form.shape
        self.index = index
        self.task = form.request.outlines[job].task
        self._form = form
        self._echo = shape.echoes[job] if shape.echoes else None
        self._reader = MessageReader(shape.thinking, shape.calls) if shape.chat else None
        self._offset = 0
        self._begun = False

    def piece(
        self, text: str, logprobs: Sequence[Logprob], prompt_logprobs: Sequence[Logprob], finish: Finish | None = None
    ) -> Json:
        """A streamed choice. Only the first piece's `prompt_logprobs` count."""
        first, self._begun = not self._begun, True
        spelling, reason = self._form.spelling, str(finish) if finish else None
        written: Json | None = None
        content: Json
        if self._reader:
            content = {"delta": self._delta(self._reader, text, first, bool(finish))}
            written = for_chat(logprobs, spelling) if spelling and (logprobs or first) else None
            reason = "tool_calls" if finish == "stop" and self._reader.called else reason
        else:
            echo = self._echo if first else None
            content = {"text": echo.text + text if echo else text}
            if spelling and echo:
                # Offsets are right from the prompt's end backwards, since its tokens may begin with a BOS or a space.
                prompt = b"".join(spelling(it)[1] for it in (echo.first_token, *(it.token for it in prompt_logprobs)))
                start = min(len(echo.text) - characters_in(prompt), 0)
                written, self._offset = for_completion([*prompt_logprobs, *logprobs], spelling, start, echo.first_token)
            elif spelling and (logprobs or first):
                written, self._offset = for_completion(logprobs, spelling, self._offset)
        return {"index": self.index, **content, "logprobs": written, "finish_reason": reason, "task": self.task}

    def _delta(self, reader: MessageReader, text: str, first: bool, last: bool) -> Json:
        parts = reader.read(text, last)
        delta: Json = {"role": "assistant", "content": ""} if first else {}
        if parts.thinking:
            delta["reasoning_content"] = parts.thinking
        if parts.content:
            delta["content"] = parts.content
        if parts.calls:
            delta["tool_calls"] = [self._call(call) for call in parts.calls]
        return delta

    def _call(self, call: Call) -> Json:
        if call.name is None:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        # The same on every gateway, each time that the answer is read.
        id = hashlib.sha256(f"{self._form.request.uid} {self.index} {call.index}".encode()).hexdigest()[:24]
        function = {"name": call.name, "arguments": call.arguments}
        return {"index": call.index, "id": f"call_{id}", "type": "function", "function": function}
