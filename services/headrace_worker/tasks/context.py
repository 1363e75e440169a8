"""The model as a task sees it. A task cannot tell a replay from a first run, nor in what order tokens arrived."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from headrace.messages import Finish, Logprob, Sampling, Usage
from headrace.observability import tracing
from headrace_worker.engine.interface import Attachment, Delta, Deltas, Engine, EngineError, Generation, Speaker
from headrace_worker.spans import CallSpan, model_span, operation_of


class TaskError(Exception):
    """The job cannot be answered. The message is for the client."""


class Journal(Protocol):
    """Where a job's tokens are kept, without the Redis behind it."""

    def replay(self, call: int) -> Iterator[Delta]: ...

    def add(self, call: int, delta: Delta, visible: bool) -> None: ...

    def charge(self, read: int) -> None: ...

    def seal(self) -> None: ...


@dataclass
class Sample:
    """One choice of a call, as far as the task has read it."""

    tokens: list[int] = field(default_factory=list)
    text: str = ""
    finish: Finish | None = None
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    cached_tokens: int = 0
    prompt_tokens: int = 0
    reported: Usage | None = None

    @property
    def usage(self) -> Usage:
        return self.reported or Usage(self.prompt_tokens, len(self.tokens), self.cached_tokens)


class TaskContext:
    def __init__(
        self,
        engine: Engine,
        journal: Journal,
        *,
        priority: int,
        salt: str,
        speculate: bool,
        attachments: Sequence[Attachment] = (),
        job: str = "",
        task: str = "",
    ) -> None:
        """With `attachments`, which are the job's media, every call's prompt has to begin with the job's."""
        self.attachments = attachments
        self.card = engine.card
        self.tokenizer = engine.tokenizer
        self._engine = engine
        self._journal = journal
        self._priority, self._salt, self._speculate = priority, salt, speculate
        self._job = job
        self._operation = operation_of(task)
        self._calls = 0

    def generate(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        visible: bool = False,
        attachments: Sequence[Attachment] | None = None,
    ) -> "Call":
        """Use in a `with`, whose end aborts what is left. `visible` text is the job's answer, and is streamed."""
        self._journal.seal()
        generation = Generation(prompt, sampling, self._calls, None, self._priority, self._salt, self._speculate)
        self._calls += 1
        generation = replace(generation, attachments=attachments or self.attachments, job=self._job)
        return Call(self._engine, self._journal, generation, visible, self._operation)

    async def complete(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        visible: bool = False,
        attachments: Sequence[Attachment] | None = None,
    ) -> list[Sample]:
        with self.generate(prompt, sampling, visible=visible, attachments=attachments) as call:
            async for _ in call:
                pass
        return call.samples

    async def speak(self, text: str, voice: str) -> tuple[bytes, int]:
        if not isinstance(self._engine, Speaker):
            raise TaskError(f"the model {self.card.model} does not speak")
        self._journal.charge(len(text) // 4)  # about its tokens
        with model_span("speech", self.card.model):
            return await self._engine.speak(text, voice)


class Call:
    """Yields a sample each time it grows by a token: by position, then by choice. So the shortest finishes first."""

    def __init__(self, engine: Engine, journal: Journal, generation: Generation, visible: bool, operation: str) -> None:
        choices = range(generation.sampling.n)
        read = engine.card.count(generation.prompt)
        self.samples = [Sample(prompt_tokens=read) for _ in choices]
        self._engine = engine
        self._journal = journal
        self._generation = generation
        self._visible = visible
        self._turns = deque(choices)
        self._unread: list[deque[Delta]] = [deque() for _ in choices]
        self._deltas: Deltas | None = None
        self._operation = operation
        self._span: CallSpan | None = None
        for delta in journal.replay(generation.call):
            self._unread[delta.choice].append(delta)
        if not any(self._unread):
            journal.charge(read)

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._deltas is not None:
            self._deltas.close()
        if self._span:
            usage = self.samples[0].usage
            usage = Usage(usage.prompt_tokens, self._tokens(), usage.cached_tokens)
            self._span.end(usage, [sample.finish for sample in self.samples], error)

    def __aiter__(self) -> "Call":
        return self

    async def __anext__(self) -> Sample:
        if not self._turns:
            raise StopAsyncIteration
        choice = self._turns[0]
        while not self._unread[choice]:
            first = self._deltas is None
            if self._deltas is None:
                self._deltas = self._resume()
            arrived = await anext(self._deltas, None)
            if arrived is None:
                raise EngineError("the engine ended a generation that had not finished")
            if first and self._span:
                self._span.first_token()
            self._journal.add(self._generation.call, arrived, self._visible)
            self._unread[arrived.choice].append(arrived)

        delta, sample = self._unread[choice].popleft(), self.samples[choice]
        if not sample.tokens:
            sample.prompt_logprobs, sample.cached_tokens = delta.prompt_logprobs, delta.cached_tokens
        if delta.token is not None:
            sample.tokens.append(delta.token)
        if delta.logprob:
            sample.logprobs.append(delta.logprob)
        sample.text += delta.text
        sample.finish, sample.reported = delta.finish, delta.usage
        if delta.finish:
            self._turns.popleft()
        else:
            self._turns.rotate(-1)
        return sample

    def _resume(self) -> Deltas:
        """The engine is asked only once the journal has run out, and only for the rest."""
        so_far, said = {}, {}
        for choice in sorted(self._turns):
            unread = self._unread[choice]
            if not (unread and unread[-1].finish):
                so_far[choice] = self.samples[choice].tokens + [d.token for d in unread if d.token is not None]
                said[choice] = self.samples[choice].text + "".join(d.text for d in unread)
        if tracing.current():
            self._span = CallSpan(self._operation, self._engine.card.model, self._generation.sampling, self._tokens())
        return self._engine.generate(replace(self._generation, so_far=so_far, said=said))

    def _tokens(self) -> int:
        """Of all choices so far, read or not."""
        unread = sum(delta.token is not None for deltas in self._unread for delta in deltas)
        return unread + sum(sample.usage.completion_tokens for sample in self.samples)
