"""Decides what each step computes. Integers only: no tensors, no I/O and no clock.

There are no phases. A sequence has tokens and a count of those whose keys are in its pages, and each step lets
the counts catch up under one budget. That covers prefill in chunks, decoding, prefix hits and resuming.

A higher priority has first claim on both the budget and the pages. Each lower one keeps a slice of every step, and
its oldest sequence gets pages in the end.
"""

from bisect import insort
from dataclasses import dataclass, field
from itertools import count, groupby

from headrace.messages import Load
from headrace_worker.engine.paged.pool import PagePool, hash_of, root_of
from headrace_worker.engine.paged.runner import PAGE

_SCORED_AT_ONCE = 128  # each takes a row of logits
_SLICES = 16  # of the budget; each lower priority keeps one
_WARY_STEPS = 2048  # for so long after a priority was last seen, more of it is expected
_PATIENCE = 256  # steps that the oldest sequence of a priority waits for pages before it outranks all others


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    priority: int = 0  # lower goes first
    salt: str = ""
    scored_from: int | None = None  # logits are wanted from this position on, and not only at the end
    computed: int = 0
    reused: int = 0  # tokens that the cache supplied when it was last admitted
    pages: list[int] = field(default_factory=list)  # none while it waits
    hashes: list[bytes] = field(default_factory=list)  # the root, then one for each page published
    arrival: int = 0
    waited: int = 0  # steps without pages, as the oldest of a lower priority
    moved: bool = False  # it was a stream on another worker, so it does not queue behind prompts
    paused: bool = False  # it keeps its pages, and computes nothing
    unembedded: int = 0  # up to here it has media with no embeddings, so it starts only if the cache has that much
    lacking: bool = False  # the cache did not, and it waits for those embeddings

    @property
    def rank(self) -> tuple[int, int]:
        return self.priority, self.arrival


@dataclass(slots=True)
class Plan:
    counts: dict[Sequence, int] = field(default_factory=dict)  # tokens to compute, from `computed` on
    copies: list[tuple[int, int]] = field(default_factory=list)  # source and target page, in order, before the step
    spare: int = 0  # what is left of the budget
    unwritten: set[int] = field(default_factory=set)  # pages that are published, and that only this step fills
    lacking: list[Sequence] = field(default_factory=list)  # those that have just been found to need embeddings


class Scheduler:
    def __init__(self, pool: PagePool, step_tokens: int, patience: int = _PATIENCE) -> None:
        self.pool = pool
        self.sequences: list[Sequence] = []  # by rank
        self.preemptions = 0
        self.step_tokens = step_tokens
        self._patience = patience
        self._arrivals = count()
        self._steps = 0
        self._last_seen: dict[int, int] = {}  # the step, by priority
        self._blocked: Sequence | None = None  # the first that found no pages in the latest plan

    @property
    def awaited(self) -> int:
        """The pages of the first sequence that has no room."""
        blocked = self._blocked
        return -(-len(blocked.tokens) // PAGE) if blocked else 0

    def load(self) -> Load:
        """Its part of the worker's. Another thread may ask."""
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
        """For a job that moves here. Each sequence keeps a page to grow into, and one that waits goes first."""
        return pages + len(self.sequences) + self.awaited <= self.pool.available

    def kv_cache_full(self, priority: int) -> bool:
        """Whether a newcomer of this priority would wait for pages."""
        blocked = self._blocked
        return blocked is not None and (blocked.priority <= priority or self._overdue(blocked))

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        insort(self.sequences, sequence, key=lambda it: it.rank)

    def fork(self, parent: Sequence, child: Sequence) -> tuple[int, int] | None:
        """Add a sequence that starts with all that `parent` has computed. Returns the page to copy at once, if any."""
        child.arrival = parent.arrival
        insort(self.sequences, child, key=lambda it: it.rank)
        full, rest = divmod(parent.computed, PAGE)
        if not self.pool.available:
            return None  # it waits, and finds the full pages in the cache
        self.pool.share(parent.pages[:full])
        child.pages = [*parent.pages[:full], self.pool.allocate()]
        child.hashes = parent.hashes[: full + 1]
        child.computed = parent.computed
        return (parent.pages[full], child.pages[full]) if rest else None

    def remove(self, sequence: Sequence) -> None:
        self.sequences.remove(sequence)
        self._release(sequence)
        if not self.sequences:
            self._blocked = None

    def plan(self) -> Plan:
        plan = Plan()
        classes = [list(group) for _, group in groupby(self.sequences, lambda it: it.priority)]
        self._steps += 1
        self._last_seen.update((group[0].priority, self._steps) for group in classes)
        expected = [priority for priority, step in self._last_seen.items() if self._steps - step < _WARY_STEPS]

        # Nothing is planned before the streams have their pages, so no victim is ever in the plan.
        for sequence in self.sequences:
            if sequence.pages:
                self._grow(sequence)
        self._blocked = None
        for sequence in self.sequences:
            if sequence.moved:
                sequence.moved = False
                self._admit(sequence, plan, preempting=False)
        for oldest, *_ in classes:
            if self._overdue(oldest) and not oldest.pages:
                self._admit(oldest, plan)

        budget, slice_ = self.step_tokens, -(-self.step_tokens // _SLICES)
        used, prompt_above = 0, False
        for level, group in enumerate(classes):
            allowed = max(1, budget - used - slice_ * (len(classes) - 1 - level))
            if group[0].priority > min(expected):
                # A newcomer waits out the step under way, and its first token all that shares the steps of its prompt.
                allowed = min(allowed, slice_ if prompt_above else max(slice_, budget // 2 - used))
            plan.spare = allowed = min(allowed, budget - used)
            prompt_above |= self._serve([it for it in group if not it.paused], plan)
            used += allowed - plan.spare
        for oldest, *_ in classes[1:]:
            oldest.waited += not oldest.pages
        return plan

    def room_ahead(self, sequence: Sequence, wanted: int) -> int:
        """Make room for up to `wanted` guesses behind its tokens, preempting nobody."""
        while len(sequence.pages) * PAGE < len(sequence.tokens) + wanted and self.pool.available and not self._blocked:
            sequence.pages.append(self.pool.allocate())
        return min(wanted, len(sequence.pages) * PAGE - len(sequence.tokens))

    def advance(self, sequence: Sequence, tokens: int) -> None:
        sequence.computed += tokens
        self._publish(sequence, sequence.computed)

    def _serve(self, group: list[Sequence], plan: Plan) -> bool:
        """Spend what is spare on the sequences of one priority. True if any of it went to a prompt."""
        # Running streams come first, so that a long prompt never holds them up for more than a step.
        streams = [it for it in group if it.pages and it.computed + 1 == len(it.tokens)][: plan.spare]
        plan.counts.update(dict.fromkeys(streams, 1))
        plan.spare = spare = plan.spare - len(streams)
        for sequence in group:
            if not plan.spare:
                break
            if sequence in plan.counts or not (sequence.pages or self._admit(sequence, plan)):
                continue
            tokens = min(len(sequence.tokens) - sequence.computed, plan.spare)
            if sequence.scored_from is not None:
                tokens = min(tokens, _SCORED_AT_ONCE)
            plan.counts[sequence] = tokens
            plan.spare -= tokens
            # Published ahead of the step, so that prompts which arrive together share their prefix too.
            plan.unwritten.update(sequence.pages[sequence.computed // PAGE : (sequence.computed + tokens) // PAGE])
            self._publish(sequence, sequence.computed + tokens)
        return plan.spare < spare

    def _overdue(self, sequence: Sequence) -> bool:
        return sequence.waited >= self._patience

    def _victim(self) -> Sequence | None:
        """The last in rank of those that hold pages, and one that was overdue only if there is no other."""
        return min((it for it in reversed(self.sequences) if it.pages), key=self._overdue, default=None)

    def _grow(self, sequence: Sequence) -> None:
        """Find a page for its last token, unless it has to give way itself."""
        while sequence.pages and len(sequence.tokens) > len(sequence.pages) * PAGE:
            if self.pool.available:
                sequence.pages.append(self.pool.allocate())
            else:
                self._preempt(self._victim() or sequence)

    def _admit(self, sequence: Sequence, plan: Plan, preempting: bool = True) -> bool:
        """Give it pages for all its tokens, taking them from lower priorities if need be."""
        if sequence.lacking:
            return False
        if self._blocked:
            return False  # or that one might never get its turn
        reusable = len(sequence.tokens) - 1 if sequence.scored_from is None else sequence.scored_from
        hashes, found = [root_of(sequence.salt)], []
        for end in range(PAGE, reusable + 1, PAGE):
            name = hash_of(hashes[-1], sequence.tokens[end - PAGE : end])
            if (page := self.pool.find(name)) is None:
                break
            hashes.append(name)
            found.append(page)
        start = self.pool.find_start(hashes[-1], sequence.tokens[len(found) * PAGE : reusable][:PAGE])
        if start and start[0] in plan.unwritten:
            start = None
        if len(found) * PAGE + (start[1] if start else 0) < sequence.unembedded:
            sequence.lacking = True
            plan.lacking.append(sequence)
            return False

        needed = -(-len(sequence.tokens) // PAGE)
        while self.pool.available < needed - sum(map(self.pool.in_use, found)):
            if not preempting:
                return False
            victim = self._victim()
            if victim is None or victim.priority <= sequence.priority or self._overdue(victim):
                self._blocked = sequence
                return False
            self._preempt(victim)

        sequence.computed = len(found) * PAGE
        self.pool.share(found)
        sequence.pages = found + [self.pool.allocate() for _ in range(needed - len(found))]
        sequence.hashes = hashes
        if start:  # if it has just been evicted, it is intact until the step
            plan.copies.append((start[0], sequence.pages[len(found)]))
            sequence.computed += start[1]
        sequence.reused = sequence.computed
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """It computes its tokens again later, but for those that are still in the cache."""
        self.preemptions += 1
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.hashes, sequence.computed = [], [], 0

    def _publish(self, sequence: Sequence, computed: int) -> None:
        for index in range(len(sequence.hashes) - 1, computed // PAGE):
            tokens = sequence.tokens[index * PAGE : (index + 1) * PAGE]
            sequence.hashes.append(self.pool.publish(sequence.pages[index], sequence.hashes[-1], tokens))
