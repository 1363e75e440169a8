"""All that a custom task can do durably."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeVar, Unpack, overload

from headrace.call_record import CallKind, CallRecord
from headrace.client import calls, replies
from headrace.client.calls import EmbeddingOptions, Message, Options, Prompt, RerankOptions
from headrace.client.replies import Answer, Ranked
from headrace.tasks.errors import CallFailed, TaskError
from headrace.tasks.replay import Replay
from headrace.tasks.steps import result_type, run_step
from headrace.tasks.values import from_json, from_stored, inner_of, reason_of, reply_schema, to_json

T = TypeVar("T")

MAX_OPEN_CALLS = 64  # model calls that one job has in the queue at a time; its others wait


class TextOptions(calls.Sampling, total=False):
    """What `chat` and `complete` take besides a schema."""

    choices: Iterable[str]
    stream: bool  # pass the reply on to the client as it is written
    model: str
    ignore_eos: bool
    reasoning_effort: str
    extra: Mapping[str, Any]  # any other fields of the request


class Context:
    """A task's way to models, to the outside world and to its client.

    The result of each method is stored in the job's journal before it is returned. After a crash the task's function
    runs again from the top, and gets those results back at once. Use asyncio's `gather` or `TaskGroup` to run calls
    side by side.
    """

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._open_calls = asyncio.Semaphore(MAX_OPEN_CALLS)

    @overload
    async def chat(self, prompt: str | Sequence[Message], *, schema: type[T], **options: Unpack[TextOptions]) -> T: ...
    @overload
    async def chat(self, prompt: str | Sequence[Message], **options: Unpack[TextOptions]) -> str: ...
    @overload
    async def chat(
        self, prompt: str | Sequence[Message], *, schema: Mapping[str, Any], **options: Unpack[TextOptions]
    ) -> Any: ...
    async def chat(self, prompt: str | Sequence[Message], *, schema: Any = None, **options: Any) -> Any:
        """Answer a user's message, or a conversation. With a schema, the reply is returned as a value of it."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return await self._text("chat", messages, schema, options)

    @overload
    async def complete(self, prompt: str, *, schema: type[T], **options: Unpack[TextOptions]) -> T: ...
    @overload
    async def complete(self, prompt: str, **options: Unpack[TextOptions]) -> str: ...
    @overload
    async def complete(self, prompt: str, *, schema: Mapping[str, Any], **options: Unpack[TextOptions]) -> Any: ...
    async def complete(self, prompt: str, *, schema: Any = None, **options: Any) -> Any:
        """Continue a text, with no chat template."""
        return await self._text("complete", prompt, schema, options)

    async def ask(self, prompt: Prompt, **options: Unpack[Options]) -> Answer:
        """Make any request that `Client.ask` can, for its tool calls, its several choices or a built-in task."""
        return await self._ask("ask", calls.submit(prompt, options))

    async def embed(self, texts: Sequence[str], **options: Unpack[EmbeddingOptions]) -> list[list[float]]:
        """Make a vector of each text."""
        return replies.read_vectors(await self._ask("embed", calls.embed(texts, options), "embedding"))

    async def rerank(self, query: str, documents: Sequence[str], **options: Unpack[RerankOptions]) -> list[Ranked]:
        """Order documents for a query, the best first."""
        return replies.read_ranking(await self._ask("rerank", calls.rerank(query, documents, options), "rerank"))

    @overload
    async def step(
        self, function: Callable[..., Awaitable[T]], *args: Any, retries: int = 3, timeout: float = 30, pause: float = 1
    ) -> T: ...
    @overload
    async def step(
        self, function: Callable[..., T], *args: Any, retries: int = 3, timeout: float = 30, pause: float = 1
    ) -> T: ...
    async def step(
        self, function: Callable[..., Any], *args: Any, retries: int = 3, timeout: float = 30, pause: float = 1
    ) -> Any:
        """Run `function(key, *args)`, which may have side effects, at least once. A plain function runs on a thread.

        `key` is the same on every try, so a service can use it to ignore a repeat. A try that raises, or takes more
        than `timeout` seconds, is followed by up to `retries` more: the first after `pause` seconds, and each later
        one after twice as long. `TaskError` is not retried. The arguments and the result must be JSON or pydantic.
        """
        name = getattr(inner_of(function), "__name__", type(function).__name__)
        returns = result_type(function, name)
        step = await self._replay.begin("step", name, _arguments(f"the step {name}", args))
        if not step.ended:
            work = partial(function, self._replay.key_of(step), *args)
            step = await self._replay.apart(run_step(step, work, returns, retries, timeout, pause))
            await self._replay.backend.store(step)
        return from_stored(_value(step), returns)

    async def send(self, text: str) -> None:
        """Add to the answer's text, which a client that streams sees at once."""
        value = _arguments("context.send", text, str)
        if not (call := await self._replay.begin("text", "send", value)).ended:
            await self._replay.backend.store(replace(call, value=value))

    async def progress(self, value: Any) -> None:
        """Tell a client that streams how far the task is. It is any JSON, and no part of the answer."""
        # A count of finished parts depends on their order, so a replay does not compare the value.
        if not (call := await self._replay.begin("progress", "progress", "")).ended:
            await self._replay.backend.store(replace(call, value=_arguments("context.progress", value)))

    def fail(self, message: str) -> NoReturn:
        """Fail the job with a message for its client, by raising `TaskError`."""
        raise TaskError(message)

    async def _text(self, name: str, prompt: Prompt, schema: Any, options: Any) -> Any:
        if unknown := options.keys() - TextOptions.__annotations__.keys():
            known = ", ".join(["schema", *TextOptions.__annotations__])
            raise TypeError(f"context.{name} takes no {min(unknown)!r}; its options are {known}")
        stream, choices = options.pop("stream", False), options.pop("choices", None)
        if name == "complete":
            options["task"] = "completion"
        is_type = not (schema is None or isinstance(schema, Mapping))
        if isinstance(choices, str):
            raise TaskError(f"the choices of context.{name} must be a list of strings, and not one string")
        if choices is not None:
            options["guided_choice"] = list(choices)
        if schema is not None:
            options["guided_json"] = reply_schema(schema) if is_type else schema
        choice = (await self._ask(name, calls.submit(prompt, options), stream=stream)).choices[0]
        if choice.error:
            raise CallFailed(f"context.{name} failed: {choice.error}")
        if choice.finish_reason == "length" and (schema is not None or choices is not None):
            raise CallFailed(f"the reply to context.{name} was cut short before it was whole; raise its max_tokens")
        try:
            return choice.text if schema is None else from_json(choice.text, schema if is_type else Any)
        except ValueError as error:
            raise CallFailed(f"the reply to context.{name} does not fit its schema: {reason_of(error)}") from error

    async def _ask(self, name: str, request: calls.Call, kind: CallKind | None = None, stream: bool = False) -> Answer:
        fields = {field: value for field, value in (request.body or {}).items() if field != "request_id"}
        kind = kind or ("chat" if "messages" in fields else "completion")
        body = _arguments(f"context.{name}", fields)
        if not (call := await self._replay.begin(kind, name, body + " streamed" * stream)).ended:
            async with self._open_calls:
                call = await self._replay.backend.ask(call, body, stream)
        return replies.read_answer({"id": call.path, "status": "completed", "result": json.loads(_value(call))})


def _arguments(of: str, value: object, kind: Any = Any) -> str:
    try:
        return to_json(value, kind)
    except ValueError as error:
        raise TaskError(f"the arguments of {of} cannot be stored: {reason_of(error)}") from None


def _value(call: CallRecord) -> str:
    if call.value is None:
        raise CallFailed(call.error)
    return call.value
