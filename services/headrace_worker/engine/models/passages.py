"""Lays the passages of one step end to end, without padding, for an encoder on any back end."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace_worker.engine.interface import Passage
from headrace_worker.engine.models.config import BertShape


def most_passages(step_tokens: int) -> int:
    """Limit the passages in a step, since each takes a whole page of keys, however short it is."""
    return -(-step_tokens // 8)


def unfold(counts: NDArray[np.integer]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For runs of these lengths, laid end to end: each element's run, and its place in that run."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


class Packed(NamedTuple):
    lengths: NDArray[np.int64]  # of each passage, like the next; all others are of each token
    firsts: NDArray[np.int64]
    owners: NDArray[np.int64]
    offsets: NDArray[np.int64]  # within its passage
    tokens: NDArray[np.int64]  # the rows of the three embedding tables
    positions: NDArray[np.int64]
    types: NDArray[np.int64]


def pack(passages: Sequence[Passage], shape: BertShape) -> Packed:
    lengths = np.array([len(it.tokens) for it in passages])
    firsts, (owners, offsets) = np.cumsum(lengths) - lengths, unfold(lengths)
    tokens, positions = np.concatenate([it.tokens for it in passages]).astype(np.int64), offsets
    if shape.padding is not None:  # RoBERTa counts from its padding token's id, and does not count that token
        counted = np.cumsum(real := tokens != shape.padding)
        positions = (counted - (counted - real)[firsts][owners]) * real + shape.padding
    second_from = lengths - [it.second * shape.takes_types for it in passages]
    return Packed(lengths, firsts, owners, offsets, tokens, positions, (offsets >= second_from[owners]).astype(int))
