"""An engine with no model. Its tokens are characters, and follow from the seed, call, choice and position alone."""

import asyncio
import json
import math
import random
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from headrace.broker.records import Lease, Write
from headrace.lanes import Lane
from headrace.messages import Card, Chunk, Entry, Job, Logprob, Sampling, Vocabulary, decode, encode
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.interface import EngineError, Generation, Inbox
from headrace_worker.jobs import run_job, writer_of
from headrace_worker.journal import Journal

EOS = 0
TEMPLATE = "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}[assistant]"
_MODEL = {"type": "BPE", "vocab": {chr(code): code for code in range(128)}, "merges": []}
TOKENIZER = Tokenizer(
    Vocabulary(tokenizer_json=json.dumps({"model": _MODEL, "decoder": {"type": "Fuse"}}), chat_template=TEMPLATE)
)

#: The whole text of one choice of a generation, after which it ends. It may raise EngineError.
Script = Callable[[Generation, int], str]


def babble(generation: Generation, choice: int) -> str:
    """Letters, up to max_tokens."""
    noise = random.Random(f"{generation.sampling.seed} {generation.call} {choice}")
    return "".join(noise.choices(string.ascii_lowercase + "    ", k=generation.sampling.max_tokens))


def saying(*calls: str | Sequence[str]) -> Script:
    """For each call in turn, its text or the texts of its choices."""

    def script(generation: Generation, choice: int) -> str:
        call = calls[generation.call]
        return call if isinstance(call, str) else call[choice]

    return script


def job(text: str = "Hello", first_choice: int = 0, options: dict[str, Any] | None = None, **sampling: Any) -> Job:
    return Job(
        first_choice=first_choice,
        text=text,
        tokens=TOKENIZER.encode(text),
        tokenizer=TOKENIZER.digest,
        sampling=Sampling(**{"max_tokens": 8} | sampling),
        options=options or {},
    )


@dataclass
class _Run:
    generation: Generation
    positions: dict[int, int]  # of each choice that has not finished
    texts: dict[int, str] = field(default_factory=dict)


class ScriptedEngine:
    """Steps once in each turn of the event loop, or every `pause` seconds. With `manual`, only `step()` does.

    With `shuffle`, a seed, choices advance unevenly, several tokens to a chunk, and arrive in any order. Where
    sampling has `allowed`, the script's next character gets nine tenths of the probability. So does a `forced`
    token that is the script's, and any other gets a hundredth.
    """

    capabilities = ("generate", "transcribe", "speak")
    connector = None
    batch_size = 32

    def __init__(
        self,
        script: Script = babble,
        *,
        manual: bool = False,
        pause: float = 0,
        shuffle: int | None = None,
        revision: str = "r1",
        context: int = 8192,
    ) -> None:
        self.tokenizer = TOKENIZER
        self.card = Card(
            model="scripted",
            revision=revision,
            context=context,
            vocab_size=128,
            eos_tokens=(EOS,),
            tokenizer=TOKENIZER.digest,
            engine="scripted",
        )
        self.generations: list[Generation] = []  # all that were asked for
        self.generated: list[tuple[int, int, int]] = []  # each token's call, choice and position
        self.batches: list[int] = []  # the generations in each step
        self.runs: dict[Inbox, _Run] = {}
        self.is_full = False
        self._script, self._manual, self._pause = script, manual, pause
        self._noise = None if shuffle is None else random.Random(shuffle)
        self._stepping: asyncio.Task[None] | None = None

    def generate(self, generation: Generation) -> Inbox:
        inbox = Inbox(self.runs.pop)
        self.generations.append(generation)
        self.runs[inbox] = _Run(generation, {choice: len(tokens) for choice, tokens in generation.choices.items()})
        if not self._manual and (self._stepping is None or self._stepping.done()):
            self._stepping = asyncio.create_task(self._keep_stepping())
        return inbox

    def step(self) -> None:
        self.batches.append(len(self.runs))
        for inbox, run in list(self.runs.items()):
            choices = list(run.positions)
            if self._noise:
                choices = self._noise.sample(choices, self._noise.randint(1, len(choices)))
            try:
                chunks, end = [self._chunk(run, c) for c in choices], None if run.positions else StopAsyncIteration()
            except EngineError as error:
                chunks, end = [], error
            inbox.deliver(chunks, end)
            if end:
                del self.runs[inbox]

    def kv_cache_full(self, priority: int) -> bool:
        return self.is_full

    def progress(self) -> int | None:
        return len(self.batches) if self.runs else None

    def figures(self) -> dict[str, Any]:
        return {"engine": "scripted", "tokens": len(self.generated)}

    def close(self) -> None:
        pass

    async def _keep_stepping(self) -> None:
        while self.runs:
            await asyncio.sleep(self._pause)
            if self.runs:
                self.step()

    def _chunk(self, run: _Run, choice: int) -> Chunk:
        chunk = Chunk(choice=choice)
        for _ in range(self._noise.randint(1, 3) if self._noise else 1):
            if not chunk.finish:
                chunk.extend(self._advance(run, choice))
        return chunk

    def _advance(self, run: _Run, choice: int) -> Chunk:
        generation, position = run.generation, run.positions[choice]
        sampling = generation.sampling
        if choice not in run.texts:
            run.texts[choice] = self._script(generation, choice) + chr(EOS)
            so_far = generation.choices[choice]
            own = sampling.forced[choice] if sampling.forced else [*map(ord, run.texts[choice])]
            assert [*own[: len(so_far)]] == [*so_far], "resumed from tokens that are not its own"
        self.generated.append((generation.call, choice, position))
        if sampling.forced:
            return self._advance_forced(run, choice)
        limit = min(sampling.max_tokens, self.card.context - len(generation.prompt))
        token = ord(run.texts[choice][position])
        if sampling.allowed and token not in sampling.allowed:
            token = sampling.allowed[0]
        chunk = Chunk(tokens=[token], texts=["" if token == EOS else chr(token)]) if limit else Chunk(texts=[""])
        chunk.finish = "stop" if chunk.tokens == [EOS] else "length" if position + 1 >= limit else None
        if sampling.logprobs is not None and limit:
            others = [other for other in sampling.allowed if other != token]
            top = [(token, math.log(0.9)), *((other, math.log(0.1 / len(others))) for other in others)]
            chunk.logprobs = [Logprob(token, top[0][1], top[: sampling.logprobs])]
        if sampling.prompt_logprobs and (choice, position) == (0, 0):
            chunk.prompt_logprobs = [Logprob(token, -1.0, []) for token in generation.prompt[1:]]
        run.positions[choice] += 1
        if chunk.finish:
            del run.positions[choice]
        return chunk

    def _advance_forced(self, run: _Run, choice: int) -> Chunk:
        forced, position = run.generation.sampling.forced[choice], run.positions[choice]
        token = forced[position]
        share = 0.9 if run.texts[choice].startswith(chr(token), position) else 0.01
        chunk = Chunk(tokens=[token], texts=[chr(token)], logprobs=[Logprob(token, math.log(share), [])])
        run.positions[choice] += 1
        if position + 1 == len(forced):
            chunk.finish = "length"
            del run.positions[choice]
        return chunk


def journal_of(job: Job, task: str, engine: ScriptedEngine | None, past: Sequence[Entry] = (), **more: Any) -> Journal:
    """A job's journal with no Redis behind it. `past` goes through the stored form."""
    lane = Lane(task, 1, "scripted", "r1", "normal", "acme")
    past, streamed = [decode(encode(it), Entry) for it in past], more.get("streamed", True)
    lease = Lease("uid:0", "token", lane, job, past, more.get("alone", False), streamed=streamed)
    unread = count(1)

    def due(journal: Journal, urgent: bool) -> None:
        if not urgent and next(unread) % more.get("unread_chunks", 5) == 0:  # in place of the writer's timer
            journal.seal()

    return Journal(lease, writer_of(task, engine), more.get("stream_interval", 1), due)


async def answered(
    job: Job, task: str, engine: ScriptedEngine | None, past: Sequence[Entry] = (), **more: Any
) -> Write:
    """Runs the job. Returns its new entries and its end."""
    journal = journal_of(job, task, engine, past, **more)
    await run_job(journal, engine, "auto")
    return journal.unwritten()
