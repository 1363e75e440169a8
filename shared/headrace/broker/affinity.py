"""Names the prefixes of a prompt, by which a conversation's turn finds the worker that ran the one before it."""

import hashlib
from array import array
from collections.abc import Sequence

_SHORTEST_STEP = 8  # tokens
_STEPS_A_DOUBLING = 16
_TAIL = 8  # tokens that open the reply, which a chat template may write differently once the reply is in the past


def prefix_names(lane: str, tokens: Sequence[int]) -> list[str]:
    """Hash the prompt up to each of a fixed series of lengths, shortest first. A longer prompt's list extends this one.

    The steps grow with the length, so 128,000 tokens have fewer than 200 names. The lane keeps tenants apart.
    """
    digest, names, start = hashlib.blake2b(lane.encode(), digest_size=8), [], 0
    while (end := start + max(_SHORTEST_STEP, start // _STEPS_A_DOUBLING)) <= len(tokens) - _TAIL:
        digest.update(array("q", tokens[start:end]))
        names.append(digest.hexdigest())
        start = end
    return names
