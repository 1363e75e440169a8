"""Continuous batching. A step is: plan, guess ahead, run the model once, take the tokens."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from headrace.messages import Card, MediaKind
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.loop import ThreadedEngine
from headrace_worker.engine.media.embedder import Embedder, Embeddings, Encoder, tokens_of
from headrace_worker.engine.paged.connector import Port
from headrace_worker.engine.paged.pool import PagePool
from headrace_worker.engine.paged.runner import EMBEDDED, Logits, ModelRunner, Span
from headrace_worker.engine.paged.scheduler import Scheduler, Sequence
from headrace_worker.engine.paged.speculation import Speculator
from headrace_worker.engine.sequence import Branch, Run


@dataclass(slots=True)
class _Owner:
    branch: Branch
    forks: list[Branch] = field(default_factory=list)  # they branch off once the prompt is computed


class PagedEngine(ThreadedEngine):
    def __init__(
        self,
        card: Card,
        tokenizer: Tokenizer,
        model: ModelRunner,
        draft: ModelRunner | None = None,
        step_tokens: int | None = None,
        cached_pages: int | None = None,
        encoders: Mapping[MediaKind, Encoder] | None = None,
    ) -> None:
        self._model = model
        self._models = [model, draft] if draft else [model]
        self._step_tokens = step_tokens or model.step_tokens
        self._speculator = Speculator(model, draft, self._step_tokens)  # its trial steps warm the models
        self._scheduler = Scheduler(PagePool(model.pages, cached_pages), self._step_tokens)
        self._owners: dict[Sequence, _Owner] = {}
        self._embedder = Embedder(encoders or {})
        self._embeddings: dict[Run, Embeddings] = {}
        self.port = Port(
            model, lambda: self._scheduler, lambda: ((it, own.branch) for it, own in self._owners.items()), self.errand
        )
        super().__init__(card, tokenizer)

    def admit(self, run: Run) -> None:
        moved = self.port.welcome(run.generation.job)
        run.urgent |= moved
        fresh = [branch for branch in run.live if not branch.tokens]
        owners = [_Owner(fresh[0], fresh[1:])] if fresh else []
        for owner in owners + [_Owner(branch) for branch in run.live if branch.tokens]:
            sequence = self._sequence_for(owner)
            sequence.scored_from = None if owner.branch.tokens else run.unscored
            sequence.moved = moved and bool(owner.branch.tokens)
            self._scheduler.add(sequence)

    def drop(self, run: Run) -> None:
        self._embedder.forget(run)
        self._embeddings.pop(run, None)
        for sequence in [sequence for sequence, owner in self._owners.items() if owner.branch.run is run]:
            self._remove(sequence)

    def reset(self) -> None:
        self.port.reset()
        self._owners.clear()
        self._embedder.reset()
        self._embeddings.clear()
        self._speculator.reset()
        self.counts["preemptions"] += self._scheduler.preemptions
        self._scheduler = Scheduler(PagePool(self._model.pages, self._scheduler.pool.keep), self._step_tokens)
        for model in self._models:
            model.free_caches()

    def step(self) -> None:
        began = time.perf_counter()
        if self._embedder:
            self._embed()
        plan = self._scheduler.plan()
        for sequence in plan.lacking:
            self._embedder.add(self._owners[sequence].branch.run)
        for source, target in plan.copies:
            self._model.copy_page(source, target)
        self.waiting = bool(self._embedder) and not plan.counts
        if not plan.counts:  # all are paused, or wait for pages that a move has pinned
            return None if self._embedder else self.rest()
        guesses = self._speculator.guess(plan, self._scheduler)
        spans = [_span(sequence, tokens, guesses.get(sequence)) for sequence, tokens in plan.counts.items()]
        if self._embeddings:
            spans = [self._with_media(sequence, span) for sequence, span in zip(plan.counts, spans, strict=True)]
        self.port.before_step(plan)
        start = time.perf_counter()
        logits = self._model.step(spans)
        drawn = self._draw(list(plan.counts), spans, logits)
        self._speculator.cost.observe(sum(len(span.tokens) for span in spans), time.perf_counter() - start)
        row = 0
        for sequence, span in zip(plan.counts, spans, strict=True):
            self._take(sequence, span, logits, row, drawn)
            row += span.outputs
        self.stepped(len(spans), time.perf_counter() - began)
        self.counts["computed_tokens"] += sum(plan.counts.values())

    def exchange(self) -> None:
        self.port.after_step()
        super().exchange()
        self.port.send()

    def kv_cache_full(self, priority: int) -> bool:
        return self._scheduler.kv_cache_full(priority) or super().kv_cache_full(priority)

    def progress(self) -> int | None:
        own = super().progress()
        return None if own is None else own + self._embedder.advances + sum(model.progress() for model in self._models)

    def figures(self) -> dict[str, Any]:
        pool = self._scheduler.pool
        return super().figures() | {
            "path": self._model.name,
            "sequences": len(self._owners),
            "pages": pool.size,
            "page_bytes": sum(model.page_bytes for model in self._models),
            "pages_used": pool.used,
            "pages_cached": pool.cached,
            "preemptions": self.counts["preemptions"] + self._scheduler.preemptions,
            "speculation": self._speculator.figures(),
            "media": {"encoded": self._embedder.encoded, "reused": self._embedder.reused},
        }

    def close(self) -> None:
        super().close()
        self._embedder.close()
        for model in self._models:
            model.close()

    def _embed(self) -> None:
        running = min((it.priority for it in self._owners if it.pages and not it.paused), default=None)
        ready = self._embedder.work(running)
        self._embeddings |= ready
        for sequence, owner in self._owners.items():
            if owner.branch.run in ready:
                sequence.unembedded, sequence.lacking = 0, False

    def _with_media(self, sequence: Sequence, span: Span) -> Span:
        if embeddings := self._embeddings.get(self._owners[sequence].branch.run):
            span.embeddings = [embeddings[token] for token in span.tokens if token < 0]
            span.tokens = [max(token, EMBEDDED) for token in span.tokens]
        return span

    def _draw(self, sequences: list[Sequence], spans: list[Span], logits: Logits) -> dict[int, int]:
        """The token for each row whose sampler can leave the logits where they are."""
        rows, draws, row = [], [], 0
        for sequence, span in zip(sequences, spans, strict=True):
            branch = self._owners[sequence].branch
            if branch.sampler.plain and sequence.scored_from is None:
                for ahead in range(span.outputs):
                    rows.append(row + ahead)
                    draws.append(branch.sampler.draw_at(len(branch.tokens) + ahead))
            row += span.outputs
        return dict(zip(rows, logits.draw(rows, draws), strict=True)) if rows else {}

    def _take(self, sequence: Sequence, span: Span, logits: Logits, row: int, drawn: dict[int, int]) -> None:
        owner = self._owners[sequence]
        branch, run = owner.branch, owner.branch.run
        known = min(len(span.tokens), len(sequence.tokens) - span.start)
        self._scheduler.advance(sequence, known)
        if sequence.scored_from is not None:
            for _ in range(sequence.scored_from, min(sequence.computed, len(sequence.tokens) - 1)):
                run.score(logits.row(row))
                row += 1
            sequence.scored_from = run.unscored
        if sequence.computed < len(sequence.tokens):
            return

        if not branch.tokens:
            run.cached_tokens = sequence.reused
            self.counts["cached_tokens"] += sequence.reused
        self._fork(sequence, owner, logits, row)
        for guess in (*span.tokens[known:], None):
            if row in drawn:
                branch.append(drawn[row])
            else:
                branch.advance(logits.row(row))
            if branch.finished or run.error:
                self._remove(sequence)
                return
            sequence.tokens.append(branch.tokens[-1])
            if guess != branch.tokens[-1]:
                return
            self._scheduler.advance(sequence, 1)
            row += 1

    def _fork(self, parent: Sequence, owner: _Owner, logits: Logits, row: int) -> None:
        while owner.forks:
            branch = owner.forks.pop(0)
            branch.advance(logits.row(row))
            if not (branch.finished or branch.run.error) and (
                copy := self._scheduler.fork(parent, self._sequence_for(_Owner(branch)))
            ):
                self._model.copy_page(*copy)

    def _sequence_for(self, owner: _Owner) -> Sequence:
        generation = owner.branch.run.generation
        sequence = Sequence(tokens_of(generation) + owner.branch.tokens, generation.priority, generation.salt)
        if owner.branch.run not in self._embeddings:
            sequence.unembedded = max(
                (sum(span) for it in generation.attachments for span in it.media.spans), default=0
            )
        self._owners[sequence] = owner
        if generation.speculate:
            self._speculator.follow(sequence, owner.branch)
        return sequence

    def _remove(self, sequence: Sequence) -> None:
        del self._owners[sequence]
        self._speculator.forget(sequence)
        self._scheduler.remove(sequence)


def _span(sequence: Sequence, tokens: int, guesses: list[int] | None) -> Span:
    start, end = sequence.computed, sequence.computed + tokens
    if guesses:
        return Span(sequence.tokens[start:end] + guesses, start, sequence.pages, 1 + len(guesses))
    first_output = len(sequence.tokens) - 1 if sequence.scored_from is None else sequence.scored_from
    return Span(sequence.tokens[start:end], start, sequence.pages, max(0, end - first_output))
