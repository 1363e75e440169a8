"""Says how each of one choice's tokens is to be drawn. Its state follows from the tokens, so it can be made again."""

from array import array
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from msgspec.structs import replace

from headrace.messages import Sampling
from headrace_worker.engine.sampling.draw import COLDEST, Draw, Processors, key_for
from headrace_worker.engine.sampling.grammar import Grammar, Matcher

_GREEDY = Draw()


class _Tally:
    """Distinct tokens and how often each came. They are kept in arrays, since every draw takes a copy."""

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        self.tokens, self.counts = array("q"), array("f")
        self._places: dict[int, int] = {}
        for token in tokens:
            self.add(token)

    def add(self, token: int) -> None:
        if (place := self._places.setdefault(token, len(self.tokens))) == len(self.tokens):
            self.tokens.append(token)
            self.counts.append(0)
        self.counts[place] += 1


class Sampler:
    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        stream: tuple[int, int],  # the call and the choice
        grammar: Grammar | None,
        ends: Collection[int],
    ) -> None:
        self._sampling = sampling
        self._stream = (sampling.seed, *stream)
        self._ends = list(ends)
        self._forced = sampling.forced[stream[1]] if sampling.forced else ()
        self.matcher = Matcher(grammar) if grammar else None
        self._seen = _Tally(set(prompt)) if sampling.repetition_penalty != 1 else None
        self._generated = _Tally() if sampling.presence_penalty or sampling.frequency_penalty else None
        self._read = len(prompt)  # the tokens that the three above know of
        self._processed = bool(self._generated or self._seen or grammar or sampling.logit_bias or sampling.allowed)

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
        if self._forced:
            return Draw(logprobs=sampling.logprobs or 0, forced=self._forced[position])
        early = position < sampling.min_tokens
        if self._processed or early:
            return replace(draw, processors=self._processors(tokens, early), logprobs=sampling.logprobs)
        return draw if sampling.logprobs is None else replace(draw, logprobs=sampling.logprobs)

    def _processors(self, tokens: Sequence[int], early: bool) -> Processors:
        sampling = self._sampling
        for token in (new := tokens[self._read :]):
            if self._generated:
                self._generated.add(token)
            if self._seen:
                self._seen.add(token)
        self._read = len(tokens)
        biases = []
        if self._generated:
            penalties = np.array(self._generated.counts) * sampling.frequency_penalty + sampling.presence_penalty
            biases.append((np.array(self._generated.tokens), -penalties))
        if sampling.logit_bias:
            amounts = np.array(list(sampling.logit_bias.values()), np.float32)
            biases.append((np.array(list(sampling.logit_bias)), amounts))
        return Processors(
            allowed=list(sampling.allowed),
            repeated=np.array(self._seen.tokens if self._seen else (), np.intp),
            repetition_penalty=sampling.repetition_penalty,
            biases=biases,
            bitmask=self.matcher.bitmask_after(new) if self.matcher else None,
            banned=self._ends if early else [],
        )
