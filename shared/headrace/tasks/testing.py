"""Runs a custom task in a test, with no server and no model."""

import asyncio
import json
from base64 import b64encode
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Generic

from headrace.call_record import CallRecord
from headrace.tasks.definition import Definition, Out
from headrace.tasks.errors import CallFailed, TaskError
from headrace.tasks.execution import Output, execute
from headrace.tasks.values import to_json
from headrace.vectors import as_bytes

Json = dict[str, Any]

_TURNS = 20  # of the event loop, in which calls that were started together all arrive


@dataclass(frozen=True)
class Trial(Generic[Out]):
    """What a client of the task would have got, and what the task asked of the models."""

    output: Out
    text: str  # all that it streamed
    progress: list[Any]
    requests: list[Json]  # the body of each model call
    crashes: int


def try_task(
    task: Definition[Any, Out],
    input: Any,
    *,
    reply: Callable[[Json], Any] | None = None,
    embed: Callable[[str], Sequence[float]] | None = None,
    rerank: Callable[[str, str], float] | None = None,
    crashes: bool = False,
) -> Trial[Out]:
    """Run a task with these functions in place of models. Its steps really run, and its exceptions are raised here.

    `reply` gets a chat's or a completion's request body, and returns the text, or a value for its schema. `embed` gets
    a text, and `rerank` a query and a document. Each may raise `CallFailed`.

    With `crashes`, the task is killed after every entry of its journal, just as it is about to store the next. So each
    step runs at least twice with one key. A task that does not replay to the same calls and output raises `TaskError`.
    """
    backend, given = _Backend(reply, embed, rerank), to_json(input)
    # Each life has an event loop of its own, which it cannot have in a thread that already runs one.
    with ThreadPoolExecutor(1) as thread:

        def life(entries: float) -> Output | None:
            return thread.submit(lambda: asyncio.run(backend.live(task, given, entries))).result()

        died = 0
        while (output := life(min(died, 1) if crashes else float("inf"))) is None:
            died += 1
        if crashes and (again := life(float("inf"))) and again.json != output.json:
            raise TaskError(f"the {task.name} task gave {output.json:.200}, but its replay gave {again.json:.200}")
    progress = [json.loads(it.value) for it in backend.journal if it.kind == "progress" and it.value]
    requests = list(backend.requests.values())
    return Trial(output.value, backend.text, progress, requests, died)


@dataclass
class _Backend:
    reply: Callable[[Json], Any] | None
    embed: Callable[[str], Sequence[float]] | None
    rerank: Callable[[str, str], float] | None
    journal: list[CallRecord] = field(default_factory=list)
    requests: dict[str, Json] = field(default_factory=dict)  # by path
    text: str = ""
    _room: float = 0  # for entries, before this life ends
    _waiting: list[CallRecord] = field(default_factory=list)
    _end: asyncio.Future[None] = field(init=False)

    async def live(self, task: Definition[Any, Any], input: str, entries: float) -> Output | None:
        """Run the task until it ends, or return None when it tries to store more than so many entries."""
        self._room, self._end = entries, asyncio.get_running_loop().create_future()
        running = asyncio.create_task(execute(task, input, "trial", list(self.journal), self))
        ends: list[asyncio.Future[Any]] = [running, self._end]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        return self._end.result() if self._end.done() else running.result()

    async def ask(self, call: CallRecord, body: str, stream: bool) -> CallRecord:
        self.journal.append(call)  # not ended, so that a later life has to make the same call here
        self.requests[call.path] = request = json.loads(body)
        await self._after_later_calls(call)
        try:
            answer = self._answer(call, request)
        except CallFailed as error:
            answer, call = {}, replace(call, error=str(error))
        else:
            call = replace(call, value=json.dumps(answer))
        await self.store(call)
        self.text += answer["choices"][0]["text"] if stream and answer else ""
        return call

    async def store(self, call: CallRecord) -> None:
        if self._room <= 0:
            self.journal.append(replace(call, value=None, error=None))
            if not self._end.done():
                self._end.set_result(None)
            await asyncio.Future()
        self._room -= 1
        self.journal.append(call)
        self.text += json.loads(call.value) if call.kind == "text" and call.value else ""

    async def _after_later_calls(self, call: CallRecord) -> None:
        """End calls in the opposite order to a replay's, which shows up a task that depends on the order."""
        self._waiting.append(call)
        try:
            for _ in range(_TURNS):
                await asyncio.sleep(0)
            while self._waiting[-1] is not call:
                await asyncio.sleep(0)
        finally:
            self._waiting.remove(call)

    def _answer(self, call: CallRecord, body: Json) -> Json:
        """The reply that a server would give, as far as the context reads it."""
        if call.kind == "embedding" and self.embed:
            return {"data": [{"embedding": b64encode(as_bytes(self.embed(it))).decode()} for it in body["input"]]}
        if call.kind == "rerank" and self.rerank:
            scores = [self.rerank(body["query"], it) for it in body["documents"]]
            best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.get("top_n")]
            return {"results": [{"index": index, "relevance_score": scores[index]} for index in best]}
        if call.kind in ("chat", "completion") and self.reply:
            said = self.reply(body)
            text = said if isinstance(said, str) else to_json(said)
            return {"choices": [{"index": 0, "text": text, "finish_reason": "stop"}]}
        wanted = {"embedding": "embed", "rerank": "rerank"}.get(call.kind, "reply")
        raise TypeError(f"the task calls context.{call.name}, so try_task needs {wanted}=")
