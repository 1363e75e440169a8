"""A generation inside an engine. It holds all that was generated, so an engine may drop its own state at any time."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

from headrace.messages import Card, Finish, Logprob
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.detokenizer import Detokenizer, Stops
from headrace_worker.engine.interface import Delta, EngineError, Generation
from headrace_worker.engine.sampling.draw import Floats
from headrace_worker.engine.sampling.grammar import Grammars
from headrace_worker.engine.sampling.sampler import Sampler, logprob_of


class Inbox:
    """The event loop's end of a run."""

    def __init__(self, abort: Callable[["Inbox"], None]) -> None:
        self._abort = abort
        self._deltas: deque[Delta] = deque()
        self._end: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    def deliver(self, deltas: list[Delta], end: Exception | None) -> None:
        self._deltas += deltas
        self._end = self._end or end
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def close(self) -> None:
        if self._end is None:
            self._abort(self)
            self.deliver([], StopAsyncIteration())

    def __aiter__(self) -> "Inbox":
        return self

    async def __anext__(self) -> Delta:
        while not self._deltas:
            if self._end:
                raise self._end
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return self._deltas.popleft()


class Run:
    """The engine thread's end."""

    def __init__(self, generation: Generation, card: Card, tokenizer: Tokenizer, grammars: Grammars) -> None:
        _check(generation, card)
        self.generation = generation
        self.eos = frozenset(card.eos_tokens)
        self.context = card.context
        self.outbox: list[Delta] = []
        self.urgent = False  # the outbox has the first or last token of a choice
        self.error: EngineError | None = None
        self.aborted = False
        self.failures = 0  # steps that raised while it was in the batch
        self.cached_tokens = 0
        self.prompt_logprobs: list[Logprob] = []
        so_far = generation.so_far
        if so_far is None:
            so_far = dict.fromkeys(range(generation.sampling.n), ())
        self.branches = [Branch(self, choice, tokens, tokenizer, grammars) for choice, tokens in so_far.items()]
        self._scores_prompt = generation.sampling.prompt_logprobs and 0 in so_far and not so_far[0]

    @property
    def live(self) -> list["Branch"]:
        return [] if self.aborted or self.error else [branch for branch in self.branches if not branch.finished]

    @property
    def unscored(self) -> int | None:
        """The first prompt position whose logits `score` still needs."""
        done = len(self.prompt_logprobs)
        return done if self._scores_prompt and done < len(self.generation.prompt) - 1 else None

    def score(self, logits: Floats) -> None:
        """Take the logits at position `unscored`."""
        token = self.generation.prompt[len(self.prompt_logprobs) + 1]
        self.prompt_logprobs.append(logprob_of(token, logits, self.generation.sampling.logprobs or 0))


class Branch:
    """One choice of a run."""

    def __init__(self, run: Run, choice: int, so_far: Sequence[int], tokenizer: Tokenizer, grammars: Grammars) -> None:
        generation, sampling = run.generation, run.generation.sampling
        self.run = run
        self.choice = choice
        self.tokens = list(so_far)
        self.finished = False
        self.limit = min(sampling.max_tokens, run.context - len(generation.prompt))
        stops = Stops(sampling.stop, sampling.include_stop_str_in_output)
        self._detokenizer = Detokenizer(tokenizer, generation.prompt, stops, sampling.keep_special)
        # A grammar that is complete allows nothing but the end.
        eos = run.eos if sampling.grammar or not sampling.ignore_eos else frozenset()
        self._ends = eos.union(sampling.stop_token_ids)
        self._unspoken = eos if sampling.include_stop_str_in_output else self._ends
        self._min_tokens = sampling.min_tokens
        self.sampler = Sampler(sampling, generation.prompt, (generation.call, choice), grammars, self._ends)
        for position, token in enumerate(so_far):
            self.sampler.accept(token)
            self._detokenizer.add(token, position >= self._min_tokens)

    def advance(self, logits: Floats) -> None:
        """Choose the next token from `logits`. A constraint that cannot be met fails this run alone."""
        try:
            self.append(*self.sampler.choose(logits, len(self.tokens)))
        except EngineError as error:
            self.run.error = error

    def append(self, token: int, logprob: Logprob | None = None) -> None:
        first = not self.tokens
        if len(self.tokens) >= self.limit:
            delta = Delta(self.choice, None, self._detokenizer.flush(), "length")
        else:
            self.tokens.append(token)
            ended = token in self._ends
            may_stop = len(self.tokens) > self._min_tokens
            text = "" if token in self._unspoken else self._detokenizer.add(token, may_stop)
            finish: Finish | None = None
            if ended or self._detokenizer.stopped:
                finish = "stop"
            elif len(self.tokens) >= self.limit:
                finish = "length"
            else:
                self.sampler.accept(token)
            delta = Delta(self.choice, token, text + self._detokenizer.flush() if finish else text, finish, logprob)
        if first:
            delta.cached_tokens = self.run.cached_tokens
            if self.choice == 0:
                delta.prompt_logprobs = self.run.prompt_logprobs
        self.finished = delta.finish is not None
        self.run.urgent |= first or self.finished
        self.run.outbox.append(delta)


def _check(generation: Generation, card: Card) -> None:
    prompt, sampling = generation.prompt, generation.sampling
    if not prompt:
        raise EngineError("the prompt has no tokens")
    if len(prompt) + min(sampling.max_tokens, 1) > card.context:
        raise EngineError(f"the prompt has {len(prompt)} tokens, and the maximum context length is {card.context}")
    for tokens in (prompt, sampling.logit_bias, sampling.allowed, sampling.stop_token_ids):
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < card.vocab_size:
                raise EngineError(f"token {token} is outside the model's vocabulary of {card.vocab_size}")
