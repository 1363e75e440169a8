"""Guesses the tokens that come next, so that one step can confirm several.

A guess is kept only if it is the very token that the model then draws, so guessing never changes an answer. It is made
only if its chance of being right, over what it costs, beats the rate at which the batch makes tokens without it.
"""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

from headrace_worker.engine.paged.cost import StepCost
from headrace_worker.engine.paged.lookup import Lookup, Odds
from headrace_worker.engine.paged.runner import ModelRunner, Span
from headrace_worker.engine.paged.scheduler import Plan, Scheduler, Sequence
from headrace_worker.engine.sequence import Branch

FIRST_LOOKAHEAD = 3
_MOST = 11  # guesses for one sequence in one step
_PRIOR = 0.65  # the share of a draft's tokens that is taken to be right, before any was tried


@dataclass(slots=True)
class _Follower:
    branch: Branch
    lookup: Lookup
    drafted: int = 0  # tokens whose keys the draft has in this sequence's pages
    pages: list[int] | None = None  # the page table that `drafted` goes with; preemption makes a new one
    source: Literal["lookup", "draft"] = "lookup"
    start: int = 0  # the position of the first guess
    guesses: list[int] | None = None


class Speculator:
    def __init__(self, model: ModelRunner, draft: ModelRunner | None, step_tokens: int) -> None:
        self.cost = StepCost.measure(model)
        self._draft = (draft, StepCost.measure(draft)) if draft else None
        self._step_tokens = step_tokens
        self._followers: dict[Sequence, _Follower] = {}
        self._odds = Odds()
        self._agreement = _PRIOR
        self._counts: Counter[tuple[str, str]] = Counter()

    def follow(self, sequence: Sequence, branch: Branch) -> None:
        self._followers[sequence] = _Follower(branch, Lookup(sequence.tokens, self._odds))

    def forget(self, sequence: Sequence) -> None:
        if follower := self._followers.pop(sequence, None):
            self._review(follower)

    def reset(self) -> None:
        self._followers.clear()

    def figures(self) -> dict[str, Any]:
        report = {}
        for source in ("lookup", "draft"):
            if proposed := self._counts[source, "proposed"]:
                accepted = self._counts[source, "accepted"]
                report[source] = {"proposed": proposed, "accepted": accepted, "share": round(accepted / proposed, 3)}
        return report

    def guess(self, plan: Plan, scheduler: Scheduler) -> dict[Sequence, list[int]]:
        streams = [
            (sequence, follower)
            for sequence, follower in self._followers.items()
            if plan.counts.get(sequence) == 1
            and sequence.computed + 1 == len(sequence.tokens)
            and follower.branch.tokens
        ]
        if not streams:
            return {}
        tokens = sum(plan.counts.values())
        worth = self.cost.of(tokens) / tokens  # seconds that a right guess saves
        lookahead, gain = self._lookahead(len(streams), worth)
        spare, wanted = plan.spare, {}
        for sequence, follower in streams:
            self._review(follower)
            most = min(_MOST, spare, follower.branch.limit - len(follower.branch.tokens) - 1)
            guesses, expected = follower.lookup.guesses(self.cost.per_token / worth, most)
            follower.start = len(sequence.tokens)
            if lookahead and gain > expected * worth - len(guesses) * self.cost.per_token:
                wanted[sequence] = scheduler.room_ahead(sequence, min(lookahead, most))
                follower.source, follower.guesses = "draft", []
                spare -= wanted[sequence]
            elif guesses:
                follower.source, follower.guesses = "lookup", guesses[: scheduler.room_ahead(sequence, len(guesses))]
                spare -= len(follower.guesses)
        if wanted:
            self._run_draft(wanted)
        return {sequence: follower.guesses for sequence, follower in streams if follower.guesses}

    def _lookahead(self, streams: int, worth: float) -> tuple[int, float]:
        """How many tokens the draft should guess for each stream, and the seconds that this saves each."""
        if self._draft is None:
            return 0, 0.0
        price = self._draft[1].of(streams) / streams + self.cost.per_token
        most = _MOST if self._counts["draft", "proposed"] else FIRST_LOOKAHEAD
        lookahead, gain = 0, 0.0
        # The faster the guesses make the batch, the less the next one is worth.
        while lookahead < most and (saved := self._agreement ** (lookahead + 1) * (worth - gain / 2) - price) > 0:
            lookahead, gain = lookahead + 1, gain + saved
        if not lookahead and self._agreement < _PRIOR:
            self._agreement += (_PRIOR - self._agreement) / 256  # so that it is tried again now and then
        return lookahead, gain

    def _run_draft(self, wanted: dict[Sequence, int]) -> None:
        assert self._draft
        draft, cost = self._draft
        spans: dict[Sequence, Span] = {}
        budget = self._step_tokens
        for sequence, lookahead in wanted.items():
            follower = self._followers[sequence]
            if follower.pages is not sequence.pages:
                follower.pages, follower.drafted = sequence.pages, 0
            # The draft reads a prompt only once it is to guess, and a long one over several steps.
            # It cannot see, and gets token 0 for media.
            tokens = [max(token, 0) for token in sequence.tokens[follower.drafted : follower.drafted + budget]]
            if tokens and lookahead:
                level = follower.drafted + len(tokens) == len(sequence.tokens)
                spans[sequence] = Span(tokens, follower.drafted, sequence.pages, int(level))
                budget -= len(tokens)
        while spans:
            start = time.perf_counter()
            logits = draft.step(list(spans.values()))
            guessing, draws = [], []
            for sequence, span in spans.items():
                follower = self._followers[sequence]
                follower.drafted += len(span.tokens)
                if span.outputs:
                    position = len(follower.branch.tokens) + follower.drafted - len(sequence.tokens)
                    guessing.append(sequence)
                    draws.append(follower.branch.sampler.draw_at(position))
            drawn = logits.draw(range(len(draws)), draws) if draws else []
            cost.observe(sum(len(span.tokens) for span in spans.values()), time.perf_counter() - start)
            spans = {}
            for sequence, token in zip(guessing, drawn, strict=True):
                follower = self._followers[sequence]
                follower.guesses = [*(follower.guesses or ()), token]
                if len(follower.guesses) < wanted[sequence]:
                    spans[sequence] = Span([token], follower.drafted, sequence.pages, 1)

    def _review(self, follower: _Follower) -> None:
        """Count how the last guesses fared."""
        guesses, follower.guesses = follower.guesses, None
        if not guesses:
            return
        made = follower.branch.tokens[follower.start - len(follower.branch.run.generation.prompt) :]
        pairs = list(zip(guesses, made, strict=False))
        right = next((at for at, (guess, token) in enumerate(pairs) if guess != token), len(pairs))
        self._counts[follower.source, "proposed"] += len(guesses)
        self._counts[follower.source, "accepted"] += right
        if follower.source == "draft":
            follower.drafted = min(follower.drafted, follower.start + right)
            for at in range(min(right + 1, len(pairs))):
                self._agreement += ((at < right) - self._agreement) / 64
