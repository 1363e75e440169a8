"""Constrained decoding, with llguidance."""

from functools import cached_property

import llguidance

from headrace.messages import Card
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.interface import EngineError


class Grammar:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher
        self._check()

    def bitmask(self) -> bytes:
        bits = self._matcher.compute_bitmask()
        self._check()
        return bits

    def accept(self, token: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            # The lines after the first quote the text so far.
            raise EngineError(f"the constraint cannot be met: {self._matcher.get_error().splitlines()[0]}")


class Grammars:
    """Makes a model's grammars. Its index of the vocabulary is built for the first one."""

    def __init__(self, card: Card, tokenizer: Tokenizer) -> None:
        self._card = card
        self._tokenizer = tokenizer

    def __call__(self, source: str) -> Grammar:
        return Grammar(llguidance.LLMatcher(self._index, source, log_level=0))

    @cached_property
    def _index(self) -> llguidance.LLTokenizer:
        size = max(self._card.vocab_size, self._tokenizer.backend.get_vocab_size())
        ends = list(self._card.eos_tokens) or None
        return llguidance.LLTokenizer(self._tokenizer.vocabulary.tokenizer_json, n_vocab=size, eos_token=ends)
