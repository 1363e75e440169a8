"""Chooses one choice's tokens: penalties, bias and constraints, then the draw. Its state follows from the tokens."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

import numpy as np

from headrace.messages import Logprob, Sampling
from headrace_worker.engine.sampling.draw import COLDEST, Draw, Floats, draw, key_for
from headrace_worker.engine.sampling.grammar import Grammar

_LOWEST = -9999.0  # JSON has no infinity


class Sampler:
    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        stream: tuple[int, int],  # the call and the choice
        grammar: Callable[[str], Grammar],
        ends: Collection[int],
    ) -> None:
        self._sampling = sampling
        self._stream = (sampling.seed, *stream)
        self._ends = list(ends)
        self._grammar = grammar(sampling.grammar) if sampling.grammar else None
        self._counts: Counter[int] = Counter()
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._penalised = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._shaped = bool(self._penalised or self._seen or self._grammar or sampling.logit_bias or sampling.allowed)
        # A plain sampler needs only `draw_at`, so the logits can stay on their device.
        self.plain = not self._shaped and sampling.logprobs is None and not sampling.min_tokens

    def draw_at(self, position: int) -> Draw:
        sampling = self._sampling
        if sampling.temperature < COLDEST:
            return Draw(0, 0.0)
        key = key_for(*self._stream, position)
        return Draw(key, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)

    def choose(self, logits: Floats, position: int) -> tuple[int, Logprob | None]:
        sampling = self._sampling
        if sampling.allowed:
            whole, logits = logits, np.full_like(logits, -np.inf)
            logits[list(sampling.allowed)] = whole[list(sampling.allowed)]
        early = position < sampling.min_tokens
        token = draw(self._shape(logits, early) if self._shaped or early else logits, self.draw_at(position))
        return token, None if sampling.logprobs is None else logprob_of(token, logits, sampling.logprobs)

    def accept(self, token: int) -> None:
        if self._penalised:
            self._counts[token] += 1
        if self._seen:
            self._seen.add(token)
        if self._grammar:
            self._grammar.accept(token)

    def _shape(self, raw: Floats, early: bool) -> Floats:
        sampling, logits = self._sampling, raw.copy()
        if self._seen:
            seen = np.fromiter(self._seen, np.intp, len(self._seen))
            penalty = np.float32(sampling.repetition_penalty)
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if self._counts:
            counts = np.array(list(self._counts.values()), np.float32)
            logits[list(self._counts)] -= counts * sampling.frequency_penalty + sampling.presence_penalty
        if sampling.logit_bias:
            logits[list(sampling.logit_bias)] += np.array(list(sampling.logit_bias.values()), np.float32)
        if self._grammar:
            self._grammar.mask(logits)
        if early:
            logits[self._ends] = -np.inf
        return logits


def logprob_of(token: int, logits: Floats, alternatives: int) -> Logprob:
    """By the model's own distribution, before temperature and penalties."""
    shifted = logits - logits.max()
    total = np.log(np.exp(shifted).sum(dtype=np.float64))

    def value(index: int) -> float:
        found = float(shifted[index] - total)
        return found if found > _LOWEST else _LOWEST

    count = min(alternatives, len(logits))
    top = np.argpartition(shifted, -count)[-count:].tolist() if count > 1 else [int(shifted.argmax())][:count]
    top.sort(key=lambda index: (-shifted[index], index))
    return Logprob(token, value(token), [(index, value(index)) for index in top])
