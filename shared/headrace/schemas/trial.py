"""Compiles and tries a grammar. A long chain of `$ref`s crashes the compiler, so this belongs in the sandbox."""

import random

import llguidance

_WALKS, _WALK_BYTES = 3, 256
LARGE = 4096  # characters; a smaller grammar is only compiled, since it seldom meets the parser's limits


def unsupported_reason(grammar: str) -> str:
    """Return why a grammar cannot be used, or "" if it can.

    Some limits of the parser are met only while it reads. A grammar is refused if every random text meets one.
    """
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    if matcher.is_error():  # which may only mean that it names tokens of a model
        return llguidance.LLMatcher.validate_grammar(grammar)
    errors = [_walk(matcher.deep_copy(), random.Random(seed)) for seed in range(_WALKS * (len(grammar) > LARGE))]
    return "it has too many alternatives at one point" if errors and all(errors) else ""


def _walk(matcher: llguidance.LLMatcher, chance: random.Random) -> bool:
    """Feed it bytes that it allows, and return whether the parser gave up."""
    for _ in range(_WALK_BYTES):
        bits = int.from_bytes(matcher.compute_bitmask()[:32], "little")
        if matcher.is_stopped() or not (allowed := [byte for byte in range(256) if bits >> byte & 1]):
            break
        closes = ord('"') in allowed and chance.random() < 0.5  # or it would never get out of a string
        matcher.consume_token(ord('"') if closes else chance.choice(allowed))
    return matcher.is_error()
