"""Decides what each step computes. Integers only: no tensors, no I/O and no clock.

There are no phases. A sequence has tokens and a count of those whose keys are in its pages, and each step lets
the counts catch up under one budget. That covers prefill in chunks, decoding, prefix hits and resuming.

A higher priority has first claim on both the budget and the pages. Each lower one keeps a slice of every step, and
its oldest sequence gets pages in the end. Within a priority, tenants share both equally.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, filterfalse, groupby
from operator import attrgetter
from typing import Generic, NamedTuple

from headrace.messages import Load
from headrace_worker.engine.paged.fairness import Demand, demand_of, max_min_shares, pages_by_tenant
from headrace_worker.engine.paged.pool import PagePool, hash_of
from headrace_worker.engine.paged.runner import PAGE
from headrace_worker.engine.paged.state import S, SequenceState

_SCORED_AT_ONCE = 128  # each takes a row of logits
_SLICES = 16  # of the budget; each lower priority keeps one
_PROMPT_SHARE = 4  # streams leave prompts a quarter of their tenant's tokens, if those need it
_REQUEST_SHARE, _LEAST_REQUEST_BUDGET = 4, 8  # the streams of one request take at most a quarter of the budget
_WARY_STEPS = 2048  # for so long after a priority was last seen, more of it is expected
_PATIENCE = 256  # steps that the oldest sequence of a priority waits for pages before it outranks all others


_rank = attrgetter("rank")


@dataclass(slots=True)
class Plan(Generic[S]):
    """What one step computes."""

    counts: dict[S, int] = field(default_factory=dict)  # tokens to compute, from `computed` on
    copies: list[tuple[int, int]] = field(default_factory=list)  # source and target page, in order, before the step
    spare: int = 0  # what is left of the budget
    unwritten: set[int] = field(default_factory=set)  # pages that are published, and that only this step fills
    lacking: list[S] = field(default_factory=list)  # those that have just been found to need embeddings


class _Shortfall(NamedTuple):
    """Why a sequence found no room. Until one of the two changes, looking up its prefix again would be in vain."""

    sequence: SequenceState
    pages: int  # that have to be available
    next_hash: bytes  # of its first page that the cache lacked


class Scheduler(Generic[S]):
    """Holds the sequences in order of rank, and gives them pages and shares of each step."""

    def __init__(self, pool: PagePool, step_tokens: int, patience: int = _PATIENCE) -> None:
        self.pool = pool
        self.sequences: list[S] = []  # by rank
        self.preemptions = 0
        self.step_tokens = step_tokens
        self._request_budget = max(step_tokens // _REQUEST_SHARE, _LEAST_REQUEST_BUDGET)
        self._patience = patience
        self._arrivals = count()
        self._steps = 0
        self._last_seen: dict[int, int] = {}  # the step, by priority
        self._blocked: S | None = None  # the first that found no pages in the latest plan
        self._shortfall: _Shortfall | None = None

    def reset(self) -> None:
        """Forget every sequence and every page."""
        self.pool, self.sequences = PagePool(self.pool.size, self.pool.keep), []
        self._blocked = self._shortfall = None

    @property
    def awaited(self) -> int:
        """How many pages the first sequence that found no room needs."""
        blocked = self._blocked
        return blocked.pages_needed if blocked else 0

    def load(self) -> Load:
        """Report this scheduler's share of the worker's load. Safe to call from another thread."""
        unread = [len(it.tokens) - it.computed for it in self.sequences.copy()]
        return Load(
            sequences=len(unread),
            step_tokens=self.step_tokens,
            prompt_tokens=sum(tokens for tokens in unread if tokens > 1),
            pages=self.pool.size,
            pages_used=self.pool.used,
            pages_awaited=self.awaited,
        )

    def can_spare(self, pages: int) -> bool:
        """Whether a job that moves here can have so many pages, beside one for each sequence and those awaited."""
        return pages + len(self.sequences) + self.awaited <= self.pool.available

    def kv_cache_full(self, priority: int) -> bool:
        """Whether a new sequence of this priority would wait for pages."""
        blocked = self._blocked
        return blocked is not None and (blocked.priority <= priority or self._overdue(blocked))

    def add(self, sequence: S, sibling: S | None = None) -> None:
        """Queue a sequence. `sibling` is another choice of the same generation, which was added before."""
        arrival = next(self._arrivals)
        sequence.rank = (sequence.priority, sibling.request if sibling else arrival, arrival)
        insort(self.sequences, sequence, key=_rank)

    def fork(self, parent: S, child: S) -> tuple[int, int] | None:
        """Add a sequence that starts with all that `parent` has computed. Returns the page to copy at once, if any."""
        self.add(child, parent)
        full, rest = divmod(parent.computed, PAGE)
        child.hashes = parent.hashes[: full + 1]
        if not self.pool.available:
            return None  # it waits, and finds the full pages in the cache
        self.pool.share(parent.pages[:full])
        child.pages = [*parent.pages[:full], self.pool.allocate()]
        child.computed, child.published = parent.computed, full
        return (parent.pages[full], child.pages[full]) if rest else None

    def remove(self, sequence: S) -> None:
        del self.sequences[bisect_left(self.sequences, sequence.rank, key=_rank)]
        self._release(sequence)
        if not self.sequences:
            self._blocked = self._shortfall = None

    def plan(self) -> Plan[S]:
        """Plan the next step: grow the running sequences' pages, and then spend the token budget by priority."""
        plan = Plan[S]()
        classes = [list(group) for _, group in groupby(self.sequences, attrgetter("priority"))]
        self._steps += 1
        self._last_seen.update((group[0].priority, self._steps) for group in classes)
        expected = [priority for priority, step in self._last_seen.items() if self._steps - step < _WARY_STEPS]

        # Running sequences get their pages before anything is planned, so that no victim is ever in the plan.
        for sequence in [it for it in self.sequences if len(it.tokens) > len(it.pages) * PAGE]:
            self._grow(sequence)
        self._blocked = None
        for sequence in filter(attrgetter("moved"), self.sequences):
            sequence.moved = False
            self._admit(sequence, plan, preempting=False)
        for group in classes:
            if self._overdue(group[0]) and not group[0].pages:
                self._admit(group[0], plan)

        costly = [it for it in self.sequences if it.cost > 1]
        if len(costly) == len(self.sequences):  # there is nobody to make way for
            for sequence in costly:
                sequence.cost = min(sequence.cost, self._request_budget)

        budget, slice_ = self.step_tokens, -(-self.step_tokens // _SLICES)
        used, prompt_above = 0, False
        for level, group in enumerate(classes):
            allowed = max(1, budget - used - slice_ * (len(classes) - 1 - level))
            if group[0].priority > min(expected):
                # Keep lower work in a step small: it delays the first token of any more urgent request that arrives.
                allowed = min(allowed, slice_ if prompt_above else max(slice_, budget // 2 - used))
            plan.spare = allowed = min(allowed, budget - used)
            prompt_above |= self._serve(list(filterfalse(attrgetter("paused"), group)), plan)
            used += allowed - plan.spare
        for group in classes[1:]:
            group[0].waited += not group[0].pages
        for sequence in filterfalse(plan.counts.__contains__, costly):  # each step that it sits out pays a part
            sequence.cost = max(sequence.cost - self._request_budget, 1)
        return plan

    def room_ahead(self, sequence: S, wanted: int) -> int:
        """Make room for up to `wanted` draft tokens, preempting nobody. Returns how many fit."""
        while len(sequence.pages) * PAGE < len(sequence.tokens) + wanted and self.pool.available and not self._blocked:
            sequence.pages.append(self.pool.allocate())
        return min(wanted, len(sequence.pages) * PAGE - len(sequence.tokens))

    def advance(self, sequence: S, tokens: int) -> None:
        """Note that a step computes so many more of its tokens, none of which is pending any longer."""
        sequence.computed += tokens
        if sequence.computed // PAGE > sequence.published:
            self._publish(sequence, sequence.computed)

    def _serve(self, group: list[S], plan: Plan[S]) -> bool:
        """Spend what is spare on the sequences of one priority. True if any of it went to a prompt."""
        whole = demand_of(group, self._request_budget)
        is_ample = whole.tokens <= plan.spare and all(it.pages for it in whole.prompts)
        if is_ample or all(it.salt == group[0].salt for it in group):
            return self._serve_tenant(whole, plan)

        tenants: dict[str, list[S]] = defaultdict(list)
        for sequence in group:
            tenants[sequence.salt].append(sequence)
        demands = {tenant: demand_of(own, self._request_budget) for tenant, own in tenants.items()}
        shares = max_min_shares({tenant: demand.tokens for tenant, demand in demands.items()}, plan.spare)
        # A sequence that finds no pages holds up all later ones, so the tenant that would hold the fewest goes first.
        # One that has none at all moves up with each step, or a long prompt could wait for ever.
        claims = pages_by_tenant(group, group[0].priority)
        for tenant, demand in demands.items():
            if first := next((it for it in demand.prompts if not it.pages), None):
                first.passed_over += not claims[tenant]
                claims[tenant] += first.pages_needed - first.passed_over
        unshared, plan.spare, read = plan.spare - sum(shares.values()), 0, False
        for tenant in sorted(demands, key=claims.__getitem__):
            plan.spare += shares[tenant]
            read |= self._serve_tenant(demands[tenant], plan)
        plan.spare += unshared
        return read

    def _serve_tenant(self, demand: Demand[S], plan: Plan[S]) -> bool:
        # Running streams come first, so that a long prompt never holds them up for more than a step.
        streams = iter(demand.streams)
        self._serve_streams(streams, plan, min(demand.prompt_tokens, plan.spare // _PROMPT_SHARE))
        read = self._serve_prompts(demand.prompts, plan)
        self._serve_streams(streams, plan, 0)
        return read

    def _serve_streams(self, streams: Iterator[S], plan: Plan[S], leaving: int) -> None:
        spare, counts = plan.spare, plan.counts
        while spare > leaving and (sequence := next(streams, None)):
            if sequence.pages:  # or else another tenant's prompt has just taken them
                counts[sequence] = 1
                spare -= sequence.cost
        plan.spare = max(spare, leaving)

    def _serve_prompts(self, prompts: list[S], plan: Plan[S]) -> bool:
        spare = plan.spare
        for sequence in prompts:
            if not plan.spare:
                break
            if not (sequence.pages or self._admit(sequence, plan)):
                continue
            tokens = min(len(sequence.tokens) - sequence.computed, plan.spare)
            if sequence.scored_from is not None:
                tokens = min(tokens, _SCORED_AT_ONCE)
            plan.counts[sequence] = tokens
            plan.spare -= tokens
            # Pages are published ahead of the step, so that prompts which arrive together share their prefix too.
            end = min(sequence.computed + tokens, len(sequence.tokens) - sequence.pending)
            plan.unwritten.update(sequence.pages[sequence.computed // PAGE : end // PAGE])
            self._publish(sequence, end)
        return plan.spare < spare

    def _overdue(self, sequence: S) -> bool:
        return sequence.waited >= self._patience

    def _victim(self) -> S | None:
        """Choose whom to preempt: the newest sequence of the tenant with the most pages, at the lowest priority.

        A sequence that was overdue is spared if possible. The oldest of a priority goes last, so that one sequence
        always gets to its end.
        """
        holders = [it for it in reversed(self.sequences) if it.pages]
        if not (holders := list(filterfalse(self._overdue, holders)) or holders):
            return None
        pages = pages_by_tenant(holders, priority := holders[0].priority)
        *newer, oldest = (it for it in holders if it.priority == priority)
        return max(newer, key=lambda it: pages[it.salt], default=oldest)

    def _grow(self, sequence: S) -> None:
        """Find a page for a sequence's last token, by preempting if need be. The victim may be this sequence."""
        while sequence.pages and len(sequence.tokens) > len(sequence.pages) * PAGE:
            if self.pool.available:
                sequence.pages.append(self.pool.allocate())
            else:
                self._preempt(self._victim() or sequence)

    def _admit(self, sequence: S, plan: Plan[S], preempting: bool = True) -> bool:
        """Give a sequence pages for all its tokens, taking them from lower priorities or larger tenants if need be."""
        if sequence.lacking or self._blocked:  # overtaking a blocked sequence might starve it
            return False
        if preempting and self._still_short(sequence, plan):
            self._blocked = sequence
            return False
        reusable = len(sequence.tokens) - 1 if sequence.scored_from is None else sequence.scored_from
        found = self._cached_prefix(sequence, reusable)
        cached = len(found) * PAGE
        start = self.pool.find_start(
            sequence.hashes[len(found)], sequence.tokens[cached : min(cached + PAGE, reusable)]
        )
        if start and start[0] in plan.unwritten:
            start = None
        if cached + (start[1] if start else 0) < sequence.unembedded:
            sequence.lacking = True
            plan.lacking.append(sequence)
            return False
        needed = sequence.pages_needed
        while self.pool.available < (short := needed - sum(map(self.pool.in_use, found))):
            if not preempting:
                return False
            if (victim := self._victim_of(sequence, plan)) is None:
                next_hash = sequence.hashes[len(found) + 1] if len(found) < reusable // PAGE else b""
                self._blocked, self._shortfall = sequence, _Shortfall(sequence, short, next_hash)
                return False
            self._preempt(victim)

        self.pool.share(found)
        sequence.pages = found + [self.pool.allocate() for _ in range(needed - len(found))]
        sequence.computed, sequence.published = cached, len(found)
        if start:  # even if that page has just been evicted, it is intact until the step
            plan.copies.append((start[0], sequence.pages[len(found)]))
            sequence.computed += start[1]
        sequence.reused, sequence.passed_over = sequence.computed, 0
        if self._shortfall and self._shortfall.sequence is sequence:
            self._shortfall = None
        return True

    def _still_short(self, sequence: S, plan: Plan[S]) -> bool:
        known = self._shortfall
        if known is None or known.sequence is not sequence or self.pool.find(known.next_hash) is not None:
            return False
        return self.pool.available < known.pages and self._victim_of(sequence, plan) is None

    def _cached_prefix(self, sequence: S, tokens: int) -> list[int]:
        """Find the full pages that the prefix cache has of a sequence's first `tokens` tokens."""
        hashes, found = sequence.hashes, list[int]()
        for index in range(tokens // PAGE):
            if index + 1 == len(hashes):
                hashes.append(hash_of(hashes[index], sequence.tokens[index * PAGE : (index + 1) * PAGE]))
            if (page := self.pool.find(hashes[index + 1])) is None:
                break
            found.append(page)
        return found

    def _victim_of(self, sequence: S, plan: Plan[S]) -> S | None:
        """The sequence that has to give its pages to this one, if any does."""
        victim = self._victim()
        if not victim or self._overdue(victim) or victim in plan.counts or victim.priority < sequence.priority:
            return None
        if victim.priority > sequence.priority:
            return victim
        pages = pages_by_tenant(self.sequences, sequence.priority)
        is_larger = pages[victim.salt] - len(victim.pages) >= pages[sequence.salt] + sequence.pages_needed
        return victim if is_larger else None

    def _preempt(self, sequence: S) -> None:
        """Take a sequence's pages away. Later it computes its tokens again, except those still in the cache."""
        self.preemptions += 1
        self._release(sequence)

    def _release(self, sequence: S) -> None:
        self.pool.release(sequence.pages)
        sequence.pages = []
        sequence.computed = sequence.drafted = sequence.published = 0

    def _publish(self, sequence: S, computed: int) -> None:
        for index in range(sequence.published, computed // PAGE):
            tokens = sequence.tokens[index * PAGE : (index + 1) * PAGE]
            sequence.hashes[index + 1 : index + 2] = [
                self.pool.publish(sequence.pages[index], sequence.hashes[index], tokens)
            ]
            sequence.published = index + 1
