"""Packs the token sequences of an embedding or reranking job into bytes."""

import struct
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise

from headrace.messages.jobs import Passages

Sequences = Sequence[tuple[Sequence[int], int]]  # each one's tokens, and how many of them are of a pair's second text


def pack(sequences: Sequences) -> Passages:
    tokens = list(chain.from_iterable(tokens for tokens, _ in sequences))
    data = struct.pack(f"<{len(tokens)}{'H' if max(tokens) < 1 << 16 else 'I'}", *tokens)
    seconds = [second for _, second in sequences]
    return Passages(data, [len(tokens) for tokens, _ in sequences], seconds if any(seconds) else [])


def unpack(passages: Passages) -> Sequences:
    count = sum(passages.lengths)
    tokens = struct.unpack(f"<{count}{'H' if len(passages.tokens) == 2 * count else 'I'}", passages.tokens)
    spans, seconds = pairwise(accumulate(passages.lengths, initial=0)), passages.seconds or [0] * len(passages.lengths)
    return [(tokens[start:end], second) for (start, end), second in zip(spans, seconds, strict=True)]
