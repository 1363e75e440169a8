"""Says how each of one choice's tokens is to be drawn. Its state follows from the tokens, so it can be made again."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

import numpy as np
from msgspec.structs import replace

from headrace.messages import Sampling
from headrace_worker.engine.sampling.draw import COLDEST, Draw, Processors, key_for
from headrace_worker.engine.sampling.grammar import Grammar

_GREEDY = Draw()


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
        self._read = len(prompt)  # the tokens that the three above know of
        self._penalised = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._processed = bool(
            self._penalised or self._seen or self._grammar or sampling.logit_bias or sampling.allowed
        )

    def draw_at(self, position: int) -> Draw:
        """The draw of this position of the answer, without logits processors or logprobs."""
        sampling = self._sampling
        if sampling.temperature < COLDEST:
            return _GREEDY
        key = key_for(*self._stream, position)
        return Draw(key, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)

    def next_draw(self, tokens: Sequence[int], position: int) -> Draw:
        """The draw that follows `tokens`: the prompt, and `position` tokens of the answer."""
        sampling, draw = self._sampling, self.draw_at(position)
        early = position < sampling.min_tokens
        if self._processed or early:
            return replace(draw, processors=self._processors(tokens, early), logprobs=sampling.logprobs)
        return draw if sampling.logprobs is None else replace(draw, logprobs=sampling.logprobs)

    def _processors(self, tokens: Sequence[int], early: bool) -> Processors:
        sampling = self._sampling
        for token in tokens[self._read :]:
            if self._penalised:
                self._counts[token] += 1
            if self._seen:
                self._seen.add(token)
            if self._grammar:
                self._grammar.accept(token)
        self._read = len(tokens)
        biases = []
        if self._counts:
            counts = np.array(list(self._counts.values()), np.float32)
            biases.append((list(self._counts), -(counts * sampling.frequency_penalty + sampling.presence_penalty)))
        if sampling.logit_bias:
            biases.append((list(sampling.logit_bias), np.array(list(sampling.logit_bias.values()), np.float32)))
        return Processors(
            allowed=list(sampling.allowed),
            repeated=np.fromiter(self._seen, np.intp, len(self._seen)),
            repetition_penalty=sampling.repetition_penalty,
            biases=biases,
            bitmask=self._grammar.bitmask() if self._grammar else None,
            banned=self._ends if early else [],
        )
