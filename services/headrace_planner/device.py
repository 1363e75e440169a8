"""What one worker has, and what a step costs it."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import pairwise
from typing import Annotated

from msgspec import Meta, Struct

Positive = Annotated[float, Meta(gt=0, le=1e15)]
NotNegative = Annotated[float, Meta(ge=0, le=1e15)]
Count = Annotated[int, Meta(ge=1)]


class Costs(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a step costs, in seconds."""

    by_tokens: list[tuple[Count, Positive]]  # (tokens, seconds) with no context; linear between and beyond
    per_step: NotNegative = 0.0  # what storing and sending its tokens takes from the same cores
    per_sequence: NotNegative = 0.0  # for a sequence's logits and sampling
    per_cached: NotNegative = 0.0  # for each token of context that a decoding sequence reads
    per_pair: NotNegative = 0.0  # for each prompt token and each earlier token that it attends to

    def __post_init__(self) -> None:
        rising = all(one[0] < two[0] and one[1] <= two[1] for one, two in pairwise(self.by_tokens))
        if len(self.by_tokens) < 2 or not rising:
            raise ValueError("by_tokens needs two points or more, in rising order")

    def of(self, spans: Iterable[tuple[float, int]]) -> float:
        """Return one step's seconds. A span is the tokens that a sequence has computed, and those it computes now."""
        total, seconds = 0, self.per_step
        for start, tokens in spans:
            total += tokens
            attention = self.per_cached * start if tokens == 1 else self.per_pair * tokens * (start + tokens / 2)
            seconds += self.per_sequence + attention
        above = bisect_left(self.by_tokens, (total, 0.0), 1, len(self.by_tokens) - 1)
        (few, quick), (many, slow) = self.by_tokens[above - 1 : above + 1]
        return seconds + quick + (slow - quick) * max(total - few, 0) / (many - few)


class Device(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A device with one model on it. `headrace measure` writes one as JSON."""

    name: str
    model: str
    measured: bool = False
    costs: Costs
    pages: Count
    page_bytes: Count
    step_tokens: Count
    places: Count = 32  # as --batch-max-size
    link: Positive = 10.0  # to other workers, in gigabits a second
    price: NotNegative | None = None  # an hour
    watts: NotNegative | None = None
