"""Writes neutral events and errors as OpenAI's objects. A whole answer is one long piece of its stream."""

import hashlib
from collections.abc import Sequence
from typing import Any, Self

from headrace.event_loop import computed
from headrace.messages import (
    CONSTRAINT_FAILED,
    INPUT_REFUSED,
    SCHEMA_MISSED,
    Logprob,
    Request,
    Result,
    Status,
    Usage,
    common_fingerprint,
    encode,
)
from headrace.protocols.openai.logprobs import Spelling, characters_in, for_chat, for_completion, spelling_of
from headrace.protocols.openai.pooled import pooled_reply
from headrace.registry import TASKS, pooling_tasks
from headrace.requests.errors import NO_RETRY, ApiError
from headrace.requests.events import (
    Aside,
    ChoiceReader,
    End,
    Event,
    Logprobs,
    Reasoning,
    Start,
    Text,
    ToolCall,
    details_of,
)
from headrace.requests.models import Models
from headrace.requests.request import Shape, shape_of

Json = dict[str, Any]

_FEW_LOGPROBS = 256  # more take long enough to write that they would hold up the event loop
_FEW_VECTORS = 64 << 10  # likewise, in bytes

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class CompletionReply:
    """Writes one answer in OpenAI's format, whole or as a stream."""

    numbered = False

    def __init__(self, request: Request, shape: Shape, spelling: Spelling | None) -> None:
        """`spelling` is None where no logprobs were asked for."""
        self.request, self.shape, self.spelling = request, shape, spelling
        self._fingerprint: str | None = None
        self.head = self._head()  # how each event of the stream begins

    @classmethod
    async def of(cls, request: Request, models: Models) -> Self:
        shape = shape_of(request)
        return cls(request, shape, spelling_of(await models.tokenizer(shape.tokenizer)) if shape.tokenizer else None)

    async def whole(self, answer: Result) -> bytes:
        if self.shape.is_pooled:
            size = sum(len(choice.details.get("vectors", "")) for choice in answer.choices)
            return await computed(lambda: pooled_reply(self.request, self.shape, answer), long=size > _FEW_VECTORS)
        logprobs = sum(len(choice.logprobs) + len(choice.prompt_logprobs) for choice in answer.choices)
        return await computed(lambda: encode(self.completion(answer)), long=logprobs > _FEW_LOGPROBS)

    def made_by(self, fingerprint: str | None) -> None:
        if (common := common_fingerprint([self._fingerprint, fingerprint])) != self._fingerprint:
            self._fingerprint = common
            self.head = self._head()

    def completion(self, answer: Result) -> Json:
        self.made_by(answer.fingerprint)
        choices = []
        for job, outline in enumerate(self.request.outlines):
            own = answer.choices[outline.first_choice : outline.first_choice + outline.choices]
            for choice in own:
                reader = ChoiceReader(self.shape.thinking, self.shape.calls, own[0].prompt_logprobs, self.shape.forms)
                events = reader.read(choice.text, choice.logprobs, End(choice.finish, details_of(choice)))
                choices.append(self.choice(job, choice.index).fields(events, "message"))
        return self._envelope("chat.completion") | {"choices": choices, "usage": usage(answer.usage)}

    def first_events(self, last_event: str | None) -> bytes:
        return b""

    def choice(self, job: int, index: int) -> "_Choice":
        return _Choice(self, job, index)

    def usage_event(self, counts: Usage, /) -> bytes:
        return b'%b],"usage":%b}\n\n' % (self.head, encode(usage(counts)))

    def error_event(self, error: ApiError) -> bytes:
        return b"data: %b\n\n" % encode(error_body(error))

    def last_events(self, status: Status, answer: Result) -> bytes:
        return (self.error_event(failure(answer)) if status == "failed" else b"") + b"data: [DONE]\n\n"

    def _head(self) -> bytes:
        return b"data: " + encode(self._envelope("chat.completion.chunk"))[:-1] + b',"choices":['

    def _envelope(self, chat_object: str) -> Json:
        fields = {
            "id": self.request.id,
            "object": chat_object if self.shape.chat else "text_completion",
            "created": int(self.request.created),
            "model": self.shape.model,
        }
        # Where no worker has recorded one, it is the model's at the time that the request was accepted.
        fingerprint = self.shape.fingerprint if self._fingerprint is None else self._fingerprint
        return fields | {"system_fingerprint": fingerprint} if fingerprint else fields


class _Choice:
    def __init__(self, reply: CompletionReply, job: int, index: int) -> None:
        self._reply, self._index = reply, index
        self._task = reply.request.outlines[job].task
        self._echo = reply.shape.echoes[job] if reply.shape.echoes else None
        self._offset = 0  # in characters, of the next logprob's token
        self._head, self._around_text = b"", list[bytes]()

    def write(self, events: Sequence[Event]) -> bytes | None:
        return b"%b%b]}\n\n" % (self._reply.head, encode(self.fields(events, "delta"))) if events else None

    def write_text(self, text: str) -> bytes:
        if self._head is not self._reply.head:
            self._head = self._reply.head
            before, _, after = encode(self.fields([Text("*")], "delta")).partition(b'"*"')
            self._around_text = [self._head + before, after + b"]}\n\n"]
        return encode(text).join(self._around_text)

    def fields(self, events: Sequence[Event], key: str) -> Json:
        """The choice's object. A chat's has these events under `key`: delta, or message."""
        start, end = next((it for it in events if isinstance(it, Start)), None), events[-1]
        text = "".join(it.text for it in events if isinstance(it, Text))
        logprobs = [logprob for it in events if isinstance(it, Logprobs) for logprob in it.logprobs]
        details = dict(end.details) if isinstance(end, End | Aside) else {}
        content: Json
        if self._reply.shape.chat:
            content = {key: self._message(events, text, details, whole=key == "message")}
        else:
            content = {"text": self._echo.text + text if start and self._echo else text}
        written = self._logprobs(logprobs, start) if logprobs or start else None
        reason = end.cause if isinstance(end, End) else None
        fields = {"index": self._index, **content, "logprobs": written, "finish_reason": reason, "task": self._task}
        return fields | details

    def _message(self, events: Sequence[Event], text: str, details: Json, whole: bool) -> Json:
        """Build a chat's message or delta. Speech moves out of `details` and into it."""
        request = self._reply.request
        message: Json = {"role": "assistant", "content": ""} if isinstance(events[0], Start) else {}
        if reasoning := "".join(it.text for it in events if isinstance(it, Reasoning)):
            message["reasoning_content"] = reasoning
        if text:
            message["content"] = text
        if calls := [self._call(it, whole) for it in events if isinstance(it, ToolCall)]:
            message["tool_calls"] = calls
        if whole:
            message |= {"content": text or (None if calls else ""), "refusal": None}
        if "audio" in details:  # it is not kept for later turns, so it has already expired
            id = f"audio_{request.uid}_{self._index}"
            message["audio"] = {"id": id, "expires_at": int(request.created), **details.pop("audio")}
        return message

    def _call(self, call: ToolCall, whole: bool) -> Json:
        if call.name is None:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        id = call_id(self._reply.request, self._index, call.index)
        fields = {"id": id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        return fields if whole else {"index": call.index} | fields

    def _logprobs(self, logprobs: list[Logprob], start: Start | None) -> Json | None:
        spelling, echo = self._reply.spelling, self._echo
        if spelling is None:
            return None
        if self._reply.shape.chat:
            return for_chat(logprobs, spelling)
        if start and echo:
            # Offsets are right from the prompt's end backwards, since its tokens may begin with a BOS or a space.
            tokens = (echo.first_token, *(it.token for it in start.prompt_logprobs))
            offset = min(len(echo.text) - characters_in(b"".join(spelling(it)[1] for it in tokens)), 0)
            written, self._offset = for_completion([*start.prompt_logprobs, *logprobs], spelling, offset, tokens[0])
        else:
            written, self._offset = for_completion(logprobs, spelling, self._offset)
        return written


def call_id(request: Request, choice: int, call: int) -> str:
    """A tool call's id, which is the same on every gateway, each time that the answer is read."""
    return "call_" + hashlib.sha256(f"{request.uid} {choice} {call}".encode()).hexdigest()[:24]


def usage(counts: Usage) -> Json:
    return {
        "prompt_tokens": counts.prompt_tokens,
        "completion_tokens": counts.completion_tokens,
        "total_tokens": counts.prompt_tokens + counts.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": counts.cached_tokens},
    }


def failure(answer: Result) -> ApiError:
    """The error for a request that failed. The queue has already retried where that could help."""
    first = next((choice for choice in answer.choices if choice.error), answer.choices[0])
    if (first.error or "").startswith(SCHEMA_MISSED):  # for a protocol whose reply cannot carry an error
        return ApiError(422, str(first.error), code="schema_mismatch", headers=NO_RETRY)
    has_engine = first.task in TASKS and TASKS[first.task].needs
    status = 500 if has_engine or not first.task else 422  # otherwise the task itself has refused the prompt
    if (first.error or "").startswith((CONSTRAINT_FAILED, INPUT_REFUSED)):
        status = 400
    what = "the request" if first.task in pooling_tasks() else "prompt 0"
    return ApiError(status, f"{what} failed: {first.error}", code="generation_failed", headers=NO_RETRY)


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
