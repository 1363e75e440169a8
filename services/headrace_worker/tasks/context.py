"""The model as a built-in task sees it. A task cannot tell a replay from a first run, nor the order of arrivals."""

import zlib
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Protocol, cast

from headrace.messages import Chunk, Entry, Finish, Job, Logprob, Sampling, Usage, encode
from headrace.observability import tracing
from headrace.tasks.errors import replay_mismatch
from headrace_worker.engine.interface import (
    Attachment,
    Chunks,
    Engine,
    EngineError,
    Generation,
    Generator,
    Passage,
    Pooler,
    Speaker,
)
from headrace_worker.spans import CallSpan, model_span, operation_of


class Journal(Protocol):
    """Where a job's tokens are kept, without the Redis behind it."""

    streamed: bool

    def replay(self, call: int) -> Iterable[Entry]: ...
    def sign(self, call: int, digest: str) -> None: ...
    def add(self, call: int, chunk: Chunk, visible: bool, draft: bool = False) -> None: ...
    def charge(self, read: int) -> None: ...
    def seal(self) -> None: ...


@dataclass
class Sample:
    """One choice of a call, as far as the task has read it. More may have been received."""

    prompt_tokens: int
    received: Chunk
    length: int = 0  # the tokens that were read

    @property
    def tokens(self) -> list[int]:
        return self.received.tokens[: self.length]

    @property
    def text(self) -> str:
        return "".join(self.received.texts[: self.length])

    @property
    def logprobs(self) -> list[Logprob]:
        return self.received.logprobs[: self.length]

    @property
    def finish(self) -> Finish | None:
        return self.received.finish if self.length == len(self.received.texts) else None

    @property
    def reported(self) -> Usage | None:
        """The usage that came with its finish, from an engine whose tokens do not tell it."""
        return self.received.usage if self.finish else None

    @property
    def usage(self) -> Usage:
        made = min(self.length, len(self.received.tokens))
        return self.reported or Usage(self.prompt_tokens, made, self.received.cached_tokens)


class TaskContext:
    """A job's way to its model. Each call replays its journalled tokens, and asks the engine for the rest."""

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
        self._job, self._task = job, task
        self._operation = operation_of(task)
        self._calls = 0

    def generate(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        visible: bool = False,
        draft: bool = False,
        attachments: Sequence[Attachment] | None = None,
    ) -> "Call":
        """Begin a call, in a `with` whose end aborts what is left.

        `visible` text is the answer, and is streamed. So is a `draft`, which is marked as one.
        """
        self._check_replay(prompt, sampling)
        self._journal.seal()  # this call may depend on the tokens so far, so they have to be stored ahead of its own
        generation = Generation(
            *(prompt, sampling, self._calls, None, self._priority, self._salt, self._speculate),
            job=self._job,
            attachments=attachments or self.attachments,
            is_streamed=lambda: (visible or draft) and self._journal.streamed,
        )
        self._calls += 1
        return Call(cast(Generator, self._engine), self._journal, generation, visible, draft, self._operation)

    async def sample(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        visible: bool = False,
        attachments: Sequence[Attachment] | None = None,
    ) -> list[Sample]:
        """Make a call, and wait for the end of all its choices."""
        with self.generate(prompt, sampling, visible=visible, attachments=attachments) as call:
            return await call.read_all()

    async def speak(self, text: str, voice: str) -> tuple[bytes, int]:
        self._journal.charge(len(text) // 4)  # about its tokens
        with model_span("speech", self.card.model):
            return await cast(Speaker, self._engine).speak(text, voice)

    async def pool(self, passages: Sequence[Passage], tokens: int) -> bytes:
        self._journal.charge(tokens)
        with model_span(self._operation, self.card.model) as span:
            span.note({"gen_ai.usage.input_tokens": tokens})
            return await cast(Pooler, self._engine).pool(passages, self._priority)

    def _check_replay(self, prompt: Sequence[int], sampling: Sampling) -> None:
        """Fail unless the next call is the one that the journal holds. An earlier release's entries always pass."""
        digest = f"{zlib.crc32(encode((prompt, sampling))):08x}"
        held = next((entry.digest for entry in self._journal.replay(self._calls) if entry.digest), None)
        if held is None:
            self._journal.sign(self._calls, digest)
        elif held != digest:
            raise replay_mismatch(self._task, self._calls, "a generation", "a generation")


class Call:
    """One running generation, which yields a sample each time that it grows by a token.

    The order is by position and then by choice, so the shortest choice finishes first.
    """

    def __init__(
        self, engine: Generator, journal: Journal, generation: Generation, visible: bool, draft: bool, operation: str
    ) -> None:
        choices = range(generation.sampling.n)
        read = engine.card.count(generation.prompt)
        self.samples = [Sample(read, Chunk(choice=choice)) for choice in choices]
        self._engine = engine
        self._journal = journal
        self._generation = generation
        self._visible, self._draft = visible, draft
        self._turns = deque(choices)
        self._chunks: Chunks | None = None
        self._operation = operation
        self._span: CallSpan | None = None
        for chunk in journal.replay(generation.call):
            self.samples[chunk.choice].received.extend(chunk)
        if not any(sample.received.texts for sample in self.samples):
            journal.charge(read)

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._chunks is not None:
            self._chunks.close()
        if self._span:
            usage = self.samples[0].usage
            usage = Usage(usage.prompt_tokens, self._tokens(), usage.cached_tokens)
            self._span.end(usage, [sample.finish for sample in self.samples], error)

    def __aiter__(self) -> "Call":
        return self

    async def __anext__(self) -> Sample:
        if not self._turns:
            raise StopAsyncIteration
        sample = self.samples[self._turns[0]]
        while sample.length == len(sample.received.texts):
            await self._receive()
        sample.length += 1
        if sample.finish:
            self._turns.popleft()
        else:
            self._turns.rotate(-1)
        return sample

    async def read_all(self) -> list[Sample]:
        """Read every choice to its end. It takes whole chunks, so it is cheaper than iterating token by token."""
        for sample in self.samples:
            while not sample.received.finish:
                await self._receive()
            sample.length = len(sample.received.texts)
        return self.samples

    async def _receive(self) -> None:
        """Take the engine's next chunk, and journal it."""
        first = self._chunks is None
        if self._chunks is None:
            self._chunks = self._resume()
        chunk = await anext(self._chunks, None)
        if chunk is None:
            raise EngineError("the engine ended a generation that had not finished")
        if first and self._span:
            self._span.first_token()
        self._journal.add(self._generation.call, chunk, self._visible, self._draft)
        self.samples[chunk.choice].received.extend(chunk)

    def _resume(self) -> Chunks:
        """Ask the engine for the rest, now that the journal has run out."""
        unfinished = [sample.received for sample in self.samples if not sample.received.finish]
        so_far, said = {it.choice: list(it.tokens) for it in unfinished}, {it.choice: it.text for it in unfinished}
        if tracing.current():
            self._span = CallSpan(self._operation, self._engine.card.model, self._generation.sampling, self._tokens())
        return self._engine.generate(replace(self._generation, so_far=so_far, said=said))

    def _tokens(self) -> int:
        """Count the tokens of all choices so far, read or not."""
        return sum(it.usage.completion_tokens + len(it.received.tokens[it.length :]) for it in self.samples)


def later_prompt(job: Job, context: TaskContext, message: str) -> list[int] | None:
    """The tokens of an instruction that follows the job's own, or None if they leave no room in the context."""
    # A vote from release 0.1.0 has no time, and today's would change a dated prompt between a run and its replay.
    now = datetime.fromisoformat(job.options.get("now", "2026-01-01"))
    prompt = context.tokenizer.encode_instruction(message, now)
    return prompt if context.card.count(prompt) < context.card.context else None
