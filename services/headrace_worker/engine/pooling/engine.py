"""Batches the passages of all jobs into steps, on one thread."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from headrace.messages import Card
from headrace.registry import Capability
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.interface import BATCH_SIZE, Dead, EngineError, Passage, one_line, post
from headrace_worker.engine.models.passages import most_passages
from headrace_worker.engine.sampling.draw import Floats

log = logging.getLogger(__name__)


class Network(Protocol):
    name: str  # of the path in use
    step_tokens: int

    def states(self, passages: Sequence[Passage]) -> Sequence[Floats]:
        """Each passage's last hidden states, or just the one that its pooling reads. They last until the next call.

        It is given one passage, or at most `most_passages` that have no more than `step_tokens` together.
        """

    def progress(self) -> int:
        """A number that changes during a step. Another thread reads it."""


@dataclass(eq=False)
class _Call:
    passages: Sequence[Passage]
    rank: tuple[int, float]  # its priority, and when it would end if all calls shared the engine equally
    outcome: "asyncio.Future[bytes]"
    vectors: list[Floats] = field(default_factory=list)

    def end(self, result: bytes | Exception) -> None:
        def settle() -> None:
            if self.outcome.done():
                return
            self.outcome.set_result(result) if isinstance(result, bytes) else self.outcome.set_exception(result)

        post(self.outcome.get_loop(), settle)


class PoolingEngine:
    """Serves calls by fair queueing: a query overtakes bulk jobs, and those end one after another, not all at once."""

    connector = None
    batch_size = BATCH_SIZE

    def __init__(self, card: Card, tokenizer: Tokenizer, network: Network, head: Callable[[Floats], Floats]) -> None:
        self.card, self.tokenizer = card, tokenizer
        self.capabilities: tuple[Capability] = ("score",) if card.kind == "rerank" else ("embed",)
        self._network, self._head = network, head
        self._calls: list[_Call] = []
        self._changed = threading.Condition()
        self._share = 0.0  # the tokens that one call's equal share has come to so far
        self._steps = self._tokens = 0
        self._closed, self._fault = False, ""
        self._thread = threading.Thread(target=self._run, name="pooling", daemon=True)
        self._thread.start()

    async def pool(self, passages: Sequence[Passage], priority: int = 0) -> bytes:
        if not passages:
            return b""
        passages = [Passage(np.asarray(it.tokens), it.second) for it in passages]  # type: ignore[arg-type]
        tokens = self._check(passages)
        call = _Call(passages, (priority, self._share + tokens), asyncio.get_running_loop().create_future())
        with self._changed:
            self._calls.append(call)
            self._changed.notify()
        try:
            return await call.outcome
        finally:
            self._drop(call)

    def kv_cache_full(self, priority: int) -> bool:
        return False

    def progress(self) -> int | None:
        if self._fault:
            raise Dead(self._fault)
        return self._steps + self._network.progress() if self._calls else None

    def figures(self) -> dict[str, Any]:
        return {"steps": self._steps, "tokens": self._tokens, "path": self._network.name}

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _check(self, passages: Sequence[Passage]) -> int:
        """Count the tokens. A kernel would read out of bounds for a passage that does not fit the model."""
        card, lengths = self.card, [len(it.tokens) for it in passages]
        if not 0 < min(lengths) <= max(lengths) <= card.context:
            raise EngineError(f"each input must have 1 to {card.context} tokens on this worker")
        tokens = np.concatenate([it.tokens for it in passages])
        if not 0 <= tokens.min() <= tokens.max() < card.vocab_size:
            raise EngineError(f"each token id must be from 0 to {card.vocab_size - 1}")
        return len(tokens)

    def _drop(self, call: _Call) -> None:
        with self._changed:
            self._calls = [it for it in self._calls if it is not call]

    def _run(self) -> None:
        try:
            while step := self._next_step():
                self._take_step(step)
        except Exception as error:  # the inputs were checked, so the device is at fault and the jobs go elsewhere
            log.exception("the engine has failed")
            self._fault = f"the engine has failed: {one_line(error)}"

    def _next_step(self) -> list[tuple[_Call, Passage]]:
        """Wait for work, and fill a step from the calls in their order. Empty once the engine is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._calls or self._closed)
            calls = [] if self._closed else sorted(self._calls, key=lambda call: call.rank)
        step: list[tuple[_Call, Passage]] = []
        most, tokens = most_passages(budget := self._network.step_tokens), 0
        for call in calls:
            for passage in call.passages[len(call.vectors) : len(call.vectors) + most - len(step)]:
                if step and tokens + len(passage.tokens) > budget:
                    break
                step.append((call, passage))
                tokens += len(passage.tokens)
        self._share, self._tokens = self._share + tokens / max(len(calls), 1), self._tokens + tokens
        return step

    def _take_step(self, step: list[tuple[_Call, Passage]]) -> None:
        for (call, _), states in zip(step, self._network.states([it for _, it in step]), strict=True):
            call.vectors.append(self._head(states))
            if len(call.vectors) == len(call.passages):
                self._drop(call)
                vectors = np.array(call.vectors, "<f4")
                is_finite = np.isfinite(vectors).all()
                call.end(vectors.tobytes() if is_finite else EngineError("the model gave numbers that are not finite"))
        self._steps += 1
