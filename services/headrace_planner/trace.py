"""Arrivals, and the stretch of them that a simulation plays."""

import math
from collections.abc import Sequence
from typing import NamedTuple

_FEWEST = 500  # requests; a 99th percentile of fewer is mostly chance


class Unplannable(Exception):
    """The inputs do not go together. The message says why."""


class Arrival(NamedTuple):
    at: float  # seconds
    prompt: int  # tokens
    output: int


def rate_of(trace: Sequence[Arrival]) -> float:
    """Requests a second."""
    if trace[-1].at == trace[0].at:
        raise Unplannable("all the trace's requests arrive at one moment, so it has no rate to plan for")
    return (len(trace) - 1) / (trace[-1].at - trace[0].at)


def busiest(trace: Sequence[Arrival], rate: float, seconds: float) -> list[Arrival]:
    """Scale the trace's clock to this mean rate, and return its densest stretch of about so many seconds."""
    own = rate_of(trace)
    count = max(math.ceil(rate * seconds), min(_FEWEST, len(trace)))
    period, rounds = len(trace) / own, -(-count // len(trace))
    played = [it._replace(at=it.at + turn * period) for turn in range(rounds) for it in trace]
    first = min(range(len(played) - count + 1), key=lambda at: played[at + count - 1].at - played[at].at)
    return [it._replace(at=(it.at - played[first].at) * own / rate) for it in played[first : first + count]]
