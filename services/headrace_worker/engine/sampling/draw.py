"""Drawing a token. The noise is a function of seed, call, choice, position and token, so it has no state to lose.

The draw is Gumbel-max: the largest of logit / temperature + noise. A draft model that adds the same noise
mostly picks the same token, which is what lets speculation leave the output unchanged.
"""

import hashlib
import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# The noise lies between -2.9 and 16.7, so a token further than this behind the best can never win.
REACH = 19.6
COLDEST = 1e-5  # below this temperature the draw is greedy
MIXERS = (0x7FEB352D, 0x846CA68B)  # the multipliers of Wellons's lowbias32 hash


class Draw(NamedTuple):
    key: int  # 64 bits
    temperature: float
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def key_for(seed: int, call: int, choice: int, position: int) -> int:
    packed = struct.pack("<4Q", seed % 2**64, call, choice, position)
    return int.from_bytes(hashlib.blake2b(packed, digest_size=8).digest(), "little")


def gumbel(key: int, tokens: NDArray[np.intp]) -> Floats:
    bits = tokens.astype(np.uint32)
    for half, mixer in zip((key & 0xFFFFFFFF, key >> 32), MIXERS, strict=True):
        bits ^= np.uint32(half)
        bits *= np.uint32(mixer)
        bits ^= bits >> np.uint32(15)
        bits *= np.uint32(MIXERS[0])
        bits ^= bits >> np.uint32(16)
    uniform = ((bits >> np.uint32(9)).astype(np.float32) + np.float32(0.5)) * np.float32(2**-23)
    noise: Floats = -np.log(-np.log(uniform))
    return noise


def draw(logits: Floats, how: Draw) -> int:
    """Top-k, then top-p, then min-p, as transformers orders them. The vocabulary is never sorted."""
    best = int(logits.argmax())
    if how.temperature < COLDEST or how.top_k == 1 or not np.isfinite(logits[best]):
        return best
    tokens = np.flatnonzero(logits >= logits[best] - np.float32(REACH * how.temperature))
    scores = (logits[tokens] - logits[best]) / np.float32(how.temperature)
    if 0 < how.top_k < len(tokens):
        kept = scores >= np.partition(scores, -how.top_k)[-how.top_k]
        tokens, scores = tokens[kept], scores[kept]
    noisy = scores + gumbel(how.key, tokens)
    if how.min_p > 0:
        noisy[scores < np.log(np.float32(how.min_p))] = -np.inf
    winner = noisy.argmax()
    if how.top_p < 1:
        weights = np.exp(scores)
        nucleus = how.top_p * weights.sum(dtype=np.float64)
        # A winner outside the nucleus rules out itself and all that are no likelier.
        while scores[winner] < 0 and weights[scores > scores[winner]].sum(dtype=np.float64) >= nucleus:
            noisy[scores <= scores[winner]] = -np.inf
            winner = noisy.argmax()
    return int(tokens[winner])
