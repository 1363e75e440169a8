"""Constrained decoding, with llguidance."""

import threading
import time
from collections.abc import Sequence

import llguidance

from headrace.messages import CONSTRAINT_FAILED, Card
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.interface import EngineError


class Grammar:
    """A compiled grammar in its first state, which the choices of a generation share."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self.matcher = matcher
        self.first_bitmask = _bitmask(matcher)


class Matcher:
    """Follows one choice through a grammar. It takes a copy of its own only with its first token."""

    def __init__(self, grammar: Grammar) -> None:
        self.seconds = 0.0  # of processor time, for the latest bitmask
        self._grammar = grammar
        self._own: llguidance.LLMatcher | None = None

    def bitmask_after(self, tokens: Sequence[int]) -> bytes:
        """Take the tokens that have come since the last call, and return a bit for each that may follow."""
        if self._own is None and not tokens:
            return self._grammar.first_bitmask
        start = time.thread_time()
        self._own = self._own or self._grammar.matcher.deep_copy()
        for token in tokens:
            if not self._own.is_stopped():
                self._own.consume_token(token)
        bits = _bitmask(self._own)
        self.seconds = time.thread_time() - start
        return bits

    def release(self) -> None:
        self._own = None


class Grammars:
    """Compiles a model's grammars, on any thread. Its index of the vocabulary is built for the first one."""

    def __init__(self, card: Card, tokenizer: Tokenizer) -> None:
        self._card = card
        self._tokenizer = tokenizer
        self._index: llguidance.LLTokenizer | None = None
        self._indexing = threading.Lock()

    def compile(self, source: str) -> Grammar:
        with self._indexing:
            self._index = self._index or self._new_index()
        return Grammar(llguidance.LLMatcher(self._index, source, log_level=0))

    def _new_index(self) -> llguidance.LLTokenizer:
        size = max(self._card.vocab_size, self._tokenizer.backend.get_vocab_size())
        ends = list(self._card.eos_tokens) or None
        return llguidance.LLTokenizer(self._tokenizer.vocabulary.tokenizer_json, n_vocab=size, eos_token=ends)


def _bitmask(matcher: llguidance.LLMatcher) -> bytes:
    bits = matcher.compute_bitmask()
    if matcher.is_error():
        # The lines after the first quote the text so far.
        raise EngineError(f"{CONSTRAINT_FAILED}: {matcher.get_error().splitlines()[0]}")
    return bits
