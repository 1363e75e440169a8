"""The probability of each of a few labels, for a chat's confidence and for multiple choice."""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from headrace.messages import Sampling
from headrace.tasks.errors import TaskError
from headrace_worker.tasks.context import TaskContext

Spelling = tuple[int, ...]  # a label's tokens

MOST_ALTERNATIVES = 20  # the logprobs that every back end is known to report for one position


class Scores(NamedTuple):
    probabilities: list[float]  # they sum to 1
    cached_tokens: int

    @property
    def winner(self) -> int:
        """The index of the most probable label, or of the first among equals."""
        return self.probabilities.index(max(self.probabilities))

    def by_label(self, labels: Sequence[str]) -> dict[str, float]:
        return {label: round(share, 6) for label, share in zip(labels, self.probabilities, strict=True)}


async def score_labels(context: TaskContext, prompt: list[int], spellings: Sequence[Spelling]) -> Scores:
    """Work out how likely the text after `prompt` is to begin with each label, given that it begins with one of them.

    A text counts for the longest label that it begins with, so "New York" gets none of the share of "New York City".
    It takes one call, whose choices share the prompt's pages.
    """
    if (needed := len(prompt) + max(map(len, spellings))) > context.card.context:
        limit = f"this model's maximum context length is {context.card.context} tokens"
        raise TaskError(f"{limit}, but the prompt and its longest label have {needed}")
    # A start that all labels have is a common factor, so it can be read with the prompt.
    columns = zip(*(spelling[:-1] for spelling in spellings), strict=False)
    start = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    rests = tuple(spelling[len(start) :] for spelling in spellings)
    longest = max(map(len, rests))
    logprobs: dict[Spelling, float]
    if longest == 1 and len(rests) <= MOST_ALTERNATIVES:  # the prompt's last logits have them all
        allowed = tuple(token for (token,) in rests)
        sampling = Sampling(max_tokens=1, temperature=0, allowed=allowed, logprobs=len(allowed), ignore_eos=True)
        samples = await context.sample(prompt + start, sampling)
        logprobs = {(token,): logprob for token, logprob in samples[0].logprobs[0].top}
    else:
        sampling = Sampling(max_tokens=longest, n=len(rests), temperature=0, forced=rests, logprobs=0, ignore_eos=True)
        samples = await context.sample(prompt + start, sampling)
        logprobs = {tuple(it.tokens): sum(each.logprob for each in it.logprobs) for it in samples}
    shares = _normalised(logprobs)
    return Scores([shares[rest] for rest in rests], min(samples[0].received.cached_tokens, len(prompt)))


def _normalised(logprobs: dict[Spelling, float]) -> dict[Spelling, float]:
    """Turn the logprob of beginning with each spelling into its share among them all."""
    best = max(logprobs.values())
    begins = {spelling: math.exp(logprob - best) for spelling, logprob in logprobs.items()}
    own = dict(begins)
    for spelling, weight in begins.items():
        prefixes = (spelling[:end] for end in range(len(spelling) - 1, 0, -1))
        if shorter := next(filter(begins.__contains__, prefixes), None):
            own[shorter] = max(own[shorter] - weight, 0.0)  # rounding could take it below
    total = sum(own.values())
    return {spelling: weight / total for spelling, weight in own.items()}
