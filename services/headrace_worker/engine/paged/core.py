"""Continuous batching. A step is: schedule, launch, collect.

On a runner that overlaps, step n+1 is launched before the tokens of step n are collected:

    host      schedule n+1, launch n+1 | collect n ......... | sample n+1 | schedule n+2, launch n+2 | collect n+1
    device    forward n .................... draw n | forward n+1 ................................. draw n+1 |

Meanwhile a sequence ends in a placeholder, which the runner fills from its own draw. So a stop is seen one step late,
and that step's output is ignored. A draw is queued only once the token before it is known, so penalties and grammars
are exact, and their work hides behind the forward pass.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from headrace.messages import MediaKind
from headrace_worker.engine.loop import Command, EngineCore
from headrace_worker.engine.media.embedder import Embedder, Embeddings, Encoder, tokens_of
from headrace_worker.engine.paged.connector import KVConnector
from headrace_worker.engine.paged.pool import PagePool
from headrace_worker.engine.paged.runner import EMBEDDED, ModelRunner, Request, Span, Step
from headrace_worker.engine.paged.scheduler import Plan, Scheduler
from headrace_worker.engine.paged.speculation import Draft, Proposal, Speculator
from headrace_worker.engine.sequence import Sequence, SequenceGroup

_SLOW_MASK_SECONDS = 0.002  # a quicker one hides behind the forward pass, or costs little beside it
_MASK_SECONDS_A_STEP = 0.04  # so much work on masks counts as a step's whole budget
_MOST_OVERDRAWN = 0.25


@dataclass(slots=True)
class _Launched:
    step: Step
    counts: dict[Sequence, int]
    spans: list[Span]
    proposals: dict[Sequence, Proposal]
    began: float
    # The draws that are queued, and whose they are: a sequence's next token, or a logprob of a group's prompt.
    requests: list[Request] = field(default_factory=list)
    owners: list[Sequence | SequenceGroup] = field(default_factory=list)


class PagedCore(EngineCore):
    """Steps a batch of sequences on a ModelRunner, with their keys and values in pages."""

    def __init__(
        self,
        runner: ModelRunner,
        draft: Draft | None = None,
        step_tokens: int | None = None,
        cached_pages: int | None = None,
        encoders: Mapping[MediaKind, Encoder] | None = None,
    ) -> None:
        super().__init__()
        self.runner = runner
        self.scheduler = Scheduler[Sequence](PagePool(runner.pages, cached_pages), step_tokens or runner.step_tokens)
        self._runners = [runner, draft.runner] if draft else [runner]
        self._speculator = Speculator(runner, draft, self.scheduler)  # its trial steps warm the runners
        self._connector = KVConnector(runner, self.scheduler)
        self._embedder = Embedder(encoders or {})
        self._embeddings: dict[SequenceGroup, Embeddings] = {}
        self._free_rows: list[int] = []
        self._overdrawn: defaultdict[tuple[int, str], float] = defaultdict(float)  # in steps, by priority and tenant
        self._in_flight: _Launched | None = None
        self._collected_at = 0.0
        self._turns = 0

    def step(self, exchange: Command) -> bool:
        began, plan = time.perf_counter(), self._schedule()
        launched = self._launch(plan) if plan.counts else None
        had_one_in_flight = self.busy
        self._collect()
        if launched:
            self._sample(launched)
            # Draft tokens and moves both need every token to be known before the next step is scheduled.
            if not self.runner.overlaps or self._speculator.is_active or self._connector.departures:
                self._collect()
            self.count_step(len(plan.counts), time.perf_counter() - began)
        if not self.busy:
            self._connector.after_step()
        # Every turn counts as progress, except one that did nothing but wait for a media file to be decoded.
        self._turns += bool(launched or not self._embedder)
        return bool(launched or had_one_in_flight or self._embedder)

    def _schedule(self) -> Plan[Sequence]:
        if self._embedder:
            self._embed()
        plan = self.scheduler.plan()
        for sequence in plan.lacking:
            self._embedder.add(sequence.group)
        for source, target in plan.copies:
            self.runner.copy_page(source, target)
        return plan

    def _launch(self, plan: Plan[Sequence]) -> _Launched:
        proposals = self._speculator.propose(plan)
        spans = [
            Span(cast(int, it.row), it.tokens[-1:], it.computed, it.pages, 1, it.pending)
            if it.generated and it.computed + 1 == len(it.tokens) and it not in proposals
            else self._span_of(it, count, proposals.get(it))
            for it, count in plan.counts.items()
        ]
        if not self.busy:
            self._connector.before_step(plan)
        began = time.perf_counter()
        step = self.runner.launch(spans)
        self.counts["computed_tokens"] += sum(plan.counts.values())
        return _Launched(step, plan.counts, spans, proposals, began)

    def _span_of(self, sequence: Sequence, count: int, proposal: Proposal | None) -> Span:
        """Build the span of a sequence that does more than decode one token."""
        assert sequence.row is not None
        start, end, length = sequence.computed, sequence.computed + count, len(sequence.tokens)
        first_output = length - 1 if sequence.scored_from is None else sequence.scored_from
        outputs, pending = max(0, end - first_output), sequence.pending and end == length
        span = Span(sequence.row, sequence.tokens[start:end], start, sequence.pages, outputs, pending)
        if proposal:
            span.tokens = [*span.tokens, *proposal.tokens]
            span.outputs = len(span.tokens)
        if embeddings := self._embeddings.get(sequence.group):
            span.embeddings = [embeddings[token] for token in span.tokens if token < 0]
            span.tokens = [max(token, EMBEDDED) for token in span.tokens]
        return span

    def _sample(self, launched: _Launched) -> None:
        """Queue a draw for each sequence whose last token the step computes. The step is then in flight."""
        end = 0
        self._overdrawn.clear()
        for (sequence, count), span in zip(launched.counts.items(), launched.spans, strict=True):
            output, end = end, end + span.outputs
            if sequence.finished:  # the step before ended it, after this one was launched
                continue
            if self._overdrawn and self._has_to_wait(sequence, count):
                count -= 1  # its last token is computed again, in a step that has time for its mask
            self.scheduler.advance(sequence, count)
            if sequence.scored_from is not None:
                output += self._score_prompt(launched, sequence, sequence.scored_from, output)
            if sequence.computed == len(sequence.tokens):
                if not sequence.generated:
                    self._begin_answer(launched, sequence, output)
                self._request_token(launched, sequence, output)
        launched.step.sample(launched.requests)
        self._in_flight, self.busy = launched, True

    def _collect(self) -> None:
        """Wait for the step in flight, and give its tokens to their sequences."""
        launched, self._in_flight, self.busy = self._in_flight, None, False
        if launched is None:
            return
        sampled, now = launched.step.collect(), time.perf_counter()
        tokens = sum([len(span.tokens) for span in launched.spans])
        self._speculator.cost.observe(tokens, now - max(launched.began, self._collected_at))
        self._collected_at = now
        while sampled:
            taken = zip(launched.owners, launched.requests, sampled, strict=True)
            launched.owners, launched.requests, generated = [], [], 0
            for owner, (output, _, _), (token, logprob) in taken:
                if isinstance(owner, SequenceGroup):
                    assert logprob
                    owner.prompt_logprobs.append(logprob)
                elif not owner.finished:  # or else it was aborted with this token in flight
                    owner.append(token, logprob)
                    generated += 1
                    if owner.finished:
                        self._retire(owner)
                    elif launched.proposals and owner in launched.proposals and launched.proposals[owner].holds(owner):
                        # The step has computed the draft token, so its next output is good too.
                        self.scheduler.advance(owner, 1)
                        self._request_token(launched, owner, output + 1)
            self.counts["tokens"] += generated
            if not launched.requests:
                break
            launched.step.sample(launched.requests)
            sampled = launched.step.collect()
        self._speculator.review(launched.proposals)

    def _request_token(self, launched: _Launched, sequence: Sequence, output: int) -> None:
        if draw := sequence.next_draw():
            if sequence.generated + 1 >= sequence.limit:  # whatever that token is, it is the last
                self._retire(sequence)  # first, since another draw of this step may be given its row
            launched.requests.append((output, draw, sequence.row))
            launched.owners.append(sequence)
            sequence.tokens.append(0)
            sequence.pending = True
            if sequence.sampler.matcher:
                self._charge(sequence, sequence.sampler.matcher.seconds)

    def _charge(self, sequence: Sequence, seconds: float) -> None:
        """Charge a slow grammar mask to the step's budget, as so many tokens for each choice of that grammar."""
        budget = self.scheduler.step_tokens
        cost = 1 + int(seconds / _MASK_SECONDS_A_STEP * budget) if seconds > _SLOW_MASK_SECONDS else 1
        if cost > sequence.cost:
            self._overdrawn[sequence.priority, sequence.salt] += (cost - sequence.cost) / budget
        if max(cost, sequence.cost) > 1:
            for choice in sequence.group.sequences:
                choice.cost = cost

    def _has_to_wait(self, sequence: Sequence, count: int) -> bool:
        """Whether it needs a mask now, and its tenant's masks have taken much longer than this step had planned."""
        masked = sequence.sampler.matcher and sequence.generated and sequence.computed + count == len(sequence.tokens)
        return bool(masked) and self._overdrawn[sequence.priority, sequence.salt] > _MOST_OVERDRAWN

    def _score_prompt(self, launched: _Launched, sequence: Sequence, first: int, output: int) -> int:
        """Ask for the logprobs of the prompt's tokens that the step reaches. Returns how many outputs that takes."""
        last = len(sequence.tokens) - 1
        positions = range(first, min(sequence.computed, last))
        launched.requests += [(output + at - first, sequence.group.scoring(at), None) for at in positions]
        launched.owners += [sequence.group] * len(positions)
        sequence.scored_from = max(first, sequence.computed) if sequence.computed < last else None
        return len(positions)

    def _begin_answer(self, launched: _Launched, sequence: Sequence, output: int) -> None:
        """Once the prompt is computed, start the group's other choices from its pages and its last logits."""
        sequence.group.cached_tokens = sequence.reused
        self.counts["cached_tokens"] += sequence.reused
        for fork in sequence.forks:
            if fork.limit > 1:
                fork.row = self._new_row()
                if copy := self.scheduler.fork(sequence, fork):
                    self.runner.copy_page(*copy)
            self._request_token(launched, fork, output)
        sequence.forks = []

    def _embed(self) -> None:
        running = min((it.priority for it in self.scheduler.sequences if it.pages and not it.paused), default=None)
        for group, embeddings in self._embedder.work(running).items():
            self._embeddings[group] = embeddings
            for sequence in group.sequences:
                sequence.unembedded, sequence.lacking = 0, False

    def add(self, group: SequenceGroup) -> None:
        generation = group.generation
        moved = self._connector.claim(generation.job)
        prompt = tokens_of(generation)
        unembedded = max((sum(span) for it in generation.attachments for span in it.media.spans), default=0)
        first: Sequence | None = None  # of those with no token yet, the one that computes the prompt for them all
        for sequence in group.sequences:  # after a failed step, they come with the state that it left
            sequence.restart([*prompt, *sequence.tokens[len(prompt) :][: sequence.generated]])
            sequence.row, sequence.forks, sequence.unembedded = None, [], unembedded
        added: Sequence | None = None
        for sequence in group.live:
            sequence.lookup = self._speculator.lookup_for(sequence) if generation.speculate else None
            if sequence.generated:
                sequence.moved = moved
            elif first:
                first.forks.append(sequence)
                continue
            else:
                first, sequence.scored_from = sequence, group.unscored
            sequence.row = self._new_row()
            self.scheduler.add(sequence, added)
            added = sequence

    def remove(self, group: SequenceGroup) -> None:
        self._embedder.forget(group)
        self._embeddings.pop(group, None)
        for sequence in group.sequences:
            self._retire(sequence)

    def _new_row(self) -> int:
        return self._free_rows.pop() if self._free_rows else len(self.scheduler.sequences)

    def _retire(self, sequence: Sequence) -> None:
        """Take a sequence out of the batch. A step in flight may still write to its pages, ahead of their next user."""
        if sequence.row is not None:
            self._free_rows.append(sequence.row)
            sequence.row = None
            self.scheduler.remove(sequence)

    def reset(self) -> None:
        self._in_flight, self.busy, self._free_rows = None, False, []
        self._connector.reset()
        self._embedder.reset()
        self._embeddings.clear()
        self.scheduler.reset()
        for runner in self._runners:
            runner.free_caches()

    def connect(self, send: Callable[[Command], None]) -> KVConnector:
        self._connector.send = send
        return self._connector

    def close(self) -> None:
        self._embedder.close()
        for runner in self._runners:
            runner.close()

    def progress(self) -> int:
        return self._turns + self._embedder.advances + sum(runner.progress() for runner in self._runners)

    def kv_cache_full(self, priority: int) -> bool:
        return self.scheduler.kv_cache_full(priority)

    def figures(self) -> dict[str, Any]:
        pool = self.scheduler.pool
        return super().figures() | {
            "path": self.runner.name,
            "sequences": len(self.scheduler.sequences),
            "pages": pool.size,
            "page_bytes": sum(runner.page_bytes for runner in self._runners),
            "pages_used": pool.used,
            "pages_cached": pool.cached,
            "preemptions": self.scheduler.preemptions,
            "speculation": self._speculator.figures(),
            "media": {"encoded": self._embedder.encoded, "reused": self._embedder.reused},
        }
