"""Speculative decoding: proposes draft tokens, so that one step can confirm several.

A draft token is kept only if it is the very token that the model then draws, so speculation never changes an answer.
It is proposed only if its chance of being accepted, over what it costs, beats the batch's rate without it.
"""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from headrace_worker.engine.paged.lookup import AcceptanceRates, Lookup
from headrace_worker.engine.paged.runner import PAGE, ModelRunner, Span
from headrace_worker.engine.paged.scheduler import Plan, Scheduler
from headrace_worker.engine.sequence import Sequence

FIRST_LOOKAHEAD = 3
_MOST = 11  # draft tokens for one sequence in one step
_PRIOR = 0.65  # the acceptance rate that is assumed of a draft model, before any of its tokens was tried
_FEW = 8  # tokens; up to here a step's time is mostly that of reading the weights
_MEMORY = 16  # steps that a cost is averaged over


class StepCost:
    """What a step takes, in seconds: `floor` for reading the weights, and `per_token` for each token's arithmetic."""

    def __init__(self, floor: float, per_token: float) -> None:
        self.floor = floor
        self.per_token = per_token

    @classmethod
    def measure(cls, runner: ModelRunner) -> "StepCost":
        """Time some trial steps, which also warm the runner. Its pages must not be in use yet."""

        def trial(tokens: int) -> float:
            start = time.perf_counter()
            runner.launch([Span(0, [0] * tokens, 0, range(-(-tokens // PAGE)), 1)]).logits(0)
            return time.perf_counter() - start

        many = min(2, runner.pages) * PAGE
        slow, quick = min(trial(many), trial(many)), min(trial(1), trial(1))
        return cls(quick, max(slow - quick, quick / 1000) / many)

    def of(self, tokens: int) -> float:
        return self.floor + self.per_token * tokens

    def observe(self, tokens: int, seconds: float) -> None:
        error = (min(seconds, 2 * self.of(tokens)) - self.of(tokens)) / _MEMORY  # one stall must not count for much
        if tokens <= _FEW:
            self.floor = max(self.floor + error, self.floor / 2)
        else:
            self.per_token = max(self.per_token + error / tokens, self.per_token / 2)


@dataclass(slots=True)
class Proposal:
    """The draft tokens that follow one sequence in a step."""

    source: Literal["lookup", "draft"]
    start: int  # the position of the first
    tokens: list[int]

    def holds(self, sequence: Sequence) -> bool:
        """Whether the token that the sequence has just drawn is the one that was proposed for its position."""
        at = len(sequence.tokens) - 1 - self.start
        return at < len(self.tokens) and self.tokens[at] == sequence.tokens[-1]


class Draft(NamedTuple):
    runner: ModelRunner
    shared_tokens: int  # beyond so many, the two models' vocabularies are padded differently

    def shared(self, token: int) -> int:
        """Token 0 stands in for padding, and for media, of which the draft model has no embeddings."""
        return token if 0 <= token < self.shared_tokens else 0


class Speculator:
    def __init__(self, runner: ModelRunner, draft: Draft | None, scheduler: Scheduler[Sequence]) -> None:
        self.cost = StepCost.measure(runner)
        # The latest step has draft tokens, or would have had them if its sequences' last tokens had been known.
        self.is_active = False
        self._draft = (draft, StepCost.measure(draft.runner)) if draft else None
        self._scheduler = scheduler
        self._lookup_rates, self._draft_rate = AcceptanceRates(), _PRIOR
        self._counts: Counter[tuple[str, str]] = Counter()

    def lookup_for(self, sequence: Sequence) -> Lookup:
        return Lookup(sequence.tokens, self._lookup_rates)

    def propose(self, plan: Plan[Sequence]) -> dict[Sequence, Proposal]:
        """Spend the plan's spare budget on draft tokens, each sequence's from the source that gains it more."""
        self.is_active = False
        asking = (it for it in plan.counts if it.lookup and it.cost == 1)  # each draft token would need a slow mask
        streams = [it for it in asking if it.generated and it.computed + 1 == len(it.tokens)]
        if not streams:
            return {}
        tokens = sum(plan.counts.values())
        worth = self.cost.of(tokens) / tokens  # seconds that an accepted token saves
        lookahead, gain = self._lookahead(len(streams), worth)
        spare, proposals, wanted = plan.spare, {}, {}
        for sequence in streams:
            assert sequence.lookup
            length = sequence.prompt_length + sequence.generated
            most = min(_MOST, spare, sequence.limit - sequence.generated - 1)
            found, expected = sequence.lookup.propose(length, self.cost.per_token / worth, most)
            by_draft = bool(lookahead and most) and gain > expected * worth - len(found) * self.cost.per_token
            self.is_active |= by_draft or bool(found)
            if sequence.pending:
                continue
            if by_draft:
                wanted[sequence] = self._scheduler.room_ahead(sequence, min(lookahead, most))
                spare -= wanted[sequence]
            elif found := found[: self._scheduler.room_ahead(sequence, len(found))]:
                proposals[sequence] = Proposal("lookup", length, found)
                spare -= len(found)
        return proposals | self._run_draft(wanted) if wanted else proposals

    def review(self, proposals: dict[Sequence, Proposal]) -> None:
        """Count how a step's draft tokens fared."""
        for sequence, proposal in proposals.items():
            made = sequence.tokens[proposal.start : sequence.prompt_length + sequence.generated]
            matches = [drafted == drawn for drafted, drawn in zip(proposal.tokens, made, strict=False)]
            accepted = sum(matches)  # none is drawn after one that differs
            self._counts[proposal.source, "proposed"] += len(proposal.tokens)
            self._counts[proposal.source, "accepted"] += accepted
            if proposal.source == "draft":
                sequence.drafted = min(sequence.drafted, proposal.start + accepted)
                for match in matches:
                    self._draft_rate += (match - self._draft_rate) / 64

    def figures(self) -> dict[str, Any]:
        report = {}
        for source in ("lookup", "draft"):
            if proposed := self._counts[source, "proposed"]:
                accepted = self._counts[source, "accepted"]
                report[source] = {"proposed": proposed, "accepted": accepted, "share": round(accepted / proposed, 3)}
        return report

    def _lookahead(self, streams: int, worth: float) -> tuple[int, float]:
        """How many tokens the draft model should propose for each stream, and the seconds that this saves each."""
        if self._draft is None:
            return 0, 0.0
        price = self._draft[1].of(streams) / streams + self.cost.per_token
        most = _MOST if self._counts["draft", "proposed"] else FIRST_LOOKAHEAD
        lookahead, gain = 0, 0.0
        # The faster that draft tokens make the batch, the less the next one is worth.
        while lookahead < most and (saved := self._draft_rate ** (lookahead + 1) * (worth - gain / 2) - price) > 0:
            lookahead, gain = lookahead + 1, gain + saved
        if not lookahead and self._draft_rate < _PRIOR:
            self._draft_rate += (_PRIOR - self._draft_rate) / 256  # so that it is tried again now and then
        return lookahead, gain

    def _run_draft(self, wanted: dict[Sequence, int]) -> dict[Sequence, Proposal]:
        """Step the draft model until it has proposed so many tokens for each sequence."""
        assert self._draft
        draft, cost = self._draft
        proposals: dict[Sequence, Proposal] = {}
        spans: dict[Sequence, Span] = {}
        budget = self._scheduler.step_tokens
        for sequence, lookahead in wanted.items():
            # The draft model reads a prompt only once it is needed, and a long one over several steps.
            tokens = [draft.shared(token) for token in sequence.tokens[sequence.drafted : sequence.drafted + budget]]
            if tokens and lookahead:
                assert sequence.row is not None
                caught_up = sequence.drafted + len(tokens) == len(sequence.tokens)
                spans[sequence] = Span(sequence.row, tokens, sequence.drafted, sequence.pages, int(caught_up))
                budget -= len(tokens)
        while spans:
            start = time.perf_counter()
            step = draft.runner.launch(list(spans.values()))
            for sequence, span in spans.items():
                sequence.drafted += len(span.tokens)
            drawing = [sequence for sequence, span in spans.items() if span.outputs]
            draws = (it.sampler.draw_at(it.drafted - it.prompt_length) for it in drawing)
            step.sample([(output, draw, None) for output, draw in enumerate(draws)])
            sampled = step.collect()
            cost.observe(sum(len(span.tokens) for span in spans.values()), time.perf_counter() - start)
            launched, spans = spans, {}
            for sequence, (token, _) in zip(drawing, sampled, strict=True):
                proposal = proposals.setdefault(sequence, Proposal("draft", len(sequence.tokens), []))
                proposal.tokens.append(token := draft.shared(token))
                if len(proposal.tokens) < wanted[sequence]:
                    spans[sequence] = Span(launched[sequence].row, [token], sequence.drafted, sequence.pages, 1)
        return proposals
