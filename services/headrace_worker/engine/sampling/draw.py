"""Drawing a token. The noise is a function of seed, call, choice, position and token, so it has no state to lose.

The draw is Gumbel-max: the largest of logit / temperature + noise. A draft model that adds the same noise
mostly picks the same token, which is what lets speculation leave the output unchanged.
"""

import hashlib
import struct
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.messages import Logprob

Floats = NDArray[np.float32]

# The noise lies between -2.9 and 16.7, so a token further than this behind the best can never win.
REACH = 19.6
COLDEST = 1e-5  # below this temperature the draw is greedy
LOWEST_LOGPROB = -9999.0  # a logprob of minus infinity, which JSON cannot hold
MIXERS = (0x7FEB352D, 0x846CA68B)  # the multipliers of Wellons's lowbias32 hash
_HASHER, _PACK = hashlib.blake2b(digest_size=8), struct.Struct("<4Q").pack


class Processors(NamedTuple):
    """What is done to one position's logits before the draw, in this order. It is data, so a device can apply it."""

    allowed: list[int]  # if any, the only tokens that are left, also for logprobs
    repeated: NDArray[np.intp]
    repetition_penalty: float
    biases: list[tuple[NDArray[np.intp], Floats]]  # tokens, and what is added to their logits
    bitmask: bytes | None  # a grammar's: a bit for each token that may come, the lowest first
    banned: list[int]

    def apply(self, raw: Floats) -> Floats:
        logits, penalty = raw.copy(), np.float32(self.repetition_penalty)
        repeated = logits[self.repeated]
        logits[self.repeated] = np.where(repeated > 0, repeated / penalty, repeated * penalty)
        for tokens, amounts in self.biases:
            logits[tokens] += amounts
        if self.bitmask:
            bits = np.unpackbits(np.frombuffer(self.bitmask, np.uint8), count=len(logits), bitorder="little")
            logits[bits == 0] = -np.inf
        logits[self.banned] = -np.inf
        return logits


class Draw(Struct, frozen=True, gc=False):
    """All that decides one token, given its logits."""

    key: int = 0  # of the noise; 64 bits
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    processors: Processors | None = None
    logprobs: int | None = None  # how many alternatives to report beside the token's own
    forced: int | None = None  # the token is given, and only its logprob is wanted

    @property
    def is_simple(self) -> bool:
        """Whether `draw` alone gives all that is wanted."""
        return self.processors is None and self.logprobs is None


def key_for(seed: int, call: int, choice: int, position: int) -> int:
    hasher = _HASHER.copy()  # which is quicker than making one
    hasher.update(_PACK(seed % 2**64, call, choice, position))
    return int.from_bytes(hasher.digest(), "little")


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


def choose(logits: Floats, how: Draw) -> tuple[int, Logprob | None]:
    """Apply the processors, draw, and work out the logprobs. Every back end has to agree with this."""
    if how.processors and (allowed := how.processors.allowed):
        whole, logits = logits, np.full_like(logits, -np.inf)
        logits[allowed] = whole[allowed]
    token = how.forced
    if token is None:
        token = draw(how.processors.apply(logits) if how.processors else logits, how)
    return token, None if how.logprobs is None else logprob_of(token, logits, how.logprobs)


def draw(logits: Floats, how: Draw) -> int:
    """Draw within top-k, top-p and min-p, in transformers' order of them. The vocabulary is never sorted."""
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


def logprob_of(token: int, logits: Floats, alternatives: int) -> Logprob:
    """A token's logprob and its likeliest alternatives, before temperature and penalties."""
    shifted = logits - logits.max()
    total = np.log(np.exp(shifted).sum(dtype=np.float64))

    def value(index: int) -> float:
        found = float(shifted[index] - total)
        return found if found > LOWEST_LOGPROB else LOWEST_LOGPROB

    count = min(alternatives, len(logits))
    top = np.argpartition(shifted, -count)[-count:].tolist() if count > 1 else [int(shifted.argmax())][:count]
    top.sort(key=lambda index: (-shifted[index], index))
    return Logprob(token, value(token), [(index, value(index)) for index in top])
