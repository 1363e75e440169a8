"""The page pool, alone and under a scheduler whose keys are simulated."""

from collections import Counter

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from headrace_worker.engine.paged.pool import PagePool, hash_of, root_of
from headrace_worker.engine.paged.runner import PAGE
from headrace_worker.engine.paged.scheduler import Scheduler
from headrace_worker.engine.paged.state import SequenceState

ROOT = root_of("")
LONGEST = 5 * PAGE


def published(pool, *pages_of_tokens):
    pages, names = [], [ROOT]
    for tokens in pages_of_tokens:
        pages.append(pool.allocate())
        names.append(pool.publish(pages[-1], names[-1], tokens))
    return pages, names[1:]


def test_blank_pages_go_first_and_then_a_prefix_is_evicted_from_its_end():
    pool = PagePool(3)
    pages, names = published(pool, [1], [2])
    pool.release(pages)
    found = []
    for _ in range(3):
        pool.allocate()
        found.append([pool.find(name) for name in names])
    assert found == [pages, [pages[0], None], [None, None]]


def test_a_shared_page_is_free_only_once_its_last_user_has_gone():
    pool = PagePool(1)
    pages, _ = published(pool, [1])
    pool.share(pages)
    pool.release(pages)
    assert (pool.available, pool.cached) == (0, 0)
    pool.release(pages)
    assert (pool.available, pool.cached) == (1, 1)


def test_a_page_is_named_by_its_salt_and_all_tokens_before_it():
    parents = [ROOT, root_of("other"), hash_of(ROOT, [0])]
    assert len({hash_of(parent, [1]) for parent in parents}) == 3


def test_the_start_of_a_page_is_found_as_far_as_it_agrees():
    pool = PagePool(1)
    [page], _ = published(pool, [1, 2, 3])
    assert [pool.find_start(ROOT, tokens) for tokens in ([1, 2, 9], [1], [9], [])] == [(page, 2), (page, 1), None, None]


def next_token(tokens):
    return (sum(tokens) + len(tokens) // 3) % 2


class Paging(RuleBasedStateMachine):
    """Does what the engine does. A position's "key" is the salt and all the tokens up to it."""

    @initialize(pages=st.integers(5, 12), budget=st.sampled_from([1, 5, 16, 40, 200]), patience=st.integers(1, 20))
    def start(self, pages, budget, patience):
        self.scheduler, self.budget = Scheduler(PagePool(pages), budget, patience), budget
        self.keys = {page: [None] * PAGE for page in range(pages)}
        self.ends: dict[SequenceState, int] = {}
        self.forks: dict[SequenceState, int] = {}

    @rule(
        common=st.sampled_from([0, 5, PAGE, PAGE + 7, 2 * PAGE, 3 * PAGE - 1]),
        tails=st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=PAGE + 2), min_size=1, max_size=3),
        more=st.integers(1, 2 * PAGE),
        priority=st.integers(0, 2),
        salt=st.sampled_from("aab"),
        forks=st.sampled_from([0, 0, 2]),
        scored=st.sampled_from([None, None, None, 0]),
    )
    def arrive(self, common, tails, more, priority, salt, forks, scored):
        for tail in tails:
            sequence = SequenceState([7] * common + tail, priority, salt)
            sequence.scored_from = scored
            self.ends[sequence], self.forks[sequence] = min(len(sequence.tokens) + more, LONGEST), forks
            self.scheduler.add(sequence)

    @precondition(lambda self: self.ends)
    @rule(which=st.integers(0, 9))
    def abort(self, which):
        self.remove(list(self.ends)[which % len(self.ends)])

    @precondition(lambda self: self.ends)
    @rule(steps=st.integers(1, 12), guesses=st.lists(st.integers(0, 1), max_size=4))
    def run(self, steps, guesses):
        for _ in range(steps):
            if self.ends:
                self.step(guesses)

    def step(self, guesses):
        plan = self.scheduler.plan()
        assert plan.counts and all(plan.counts.values())
        assert 0 <= plan.spare <= self.budget - sum(plan.counts.values())
        for source, target in plan.copies:
            self.keys[target] = list(self.keys[source])
        spans = {}
        for sequence, count in plan.counts.items():
            tokens = sequence.tokens[: sequence.computed + count]
            assert sequence.scored_from is None or sequence.computed <= sequence.scored_from
            if count == 1 and tokens == sequence.tokens and not self.forks[sequence]:
                tokens += guesses[: self.scheduler.room_ahead(sequence, len(guesses))]
            spans[sequence] = tokens
            for at in range(sequence.computed, len(tokens)):
                self.keys[sequence.pages[at // PAGE]][at % PAGE] = sequence.salt, tokens[: at + 1]
        for sequence, tokens in spans.items():
            self.check_keys(sequence, tokens)
        for sequence, tokens in spans.items():
            self.take(sequence, plan.counts[sequence], tokens[len(sequence.tokens) :])

    def take(self, sequence, count, guesses):
        self.scheduler.advance(sequence, count)
        if sequence.scored_from is not None:
            scored = max(sequence.scored_from, sequence.computed)
            sequence.scored_from = scored if scored < len(sequence.tokens) - 1 else None
        if sequence.computed < len(sequence.tokens):
            return
        for token in range(self.forks[sequence]):
            child = SequenceState([*sequence.tokens, token], sequence.priority, sequence.salt)
            self.ends[child], self.forks[child] = self.ends[sequence], 0
            if copy := self.scheduler.fork(sequence, child):
                self.keys[copy[1]] = list(self.keys[copy[0]])
        self.forks[sequence] = 0
        for guess in (*guesses, None):
            if len(sequence.tokens) + 1 >= self.ends[sequence]:
                self.remove(sequence)
                return
            sequence.tokens.append(next_token(sequence.tokens))
            if guess != sequence.tokens[-1]:
                return
            self.scheduler.advance(sequence, 1)

    def remove(self, sequence):
        del self.ends[sequence]
        self.scheduler.remove(sequence)

    def check_keys(self, sequence, tokens):
        for at in range(len(tokens)):
            assert self.keys[sequence.pages[at // PAGE]][at % PAGE] == (sequence.salt, tokens[: at + 1])

    @invariant()
    def each_sequence_has_its_own_keys(self):
        for sequence in self.ends:
            self.check_keys(sequence, sequence.tokens[: sequence.computed])

    @invariant()
    def only_computed_pages_of_one_salt_are_shared(self):
        users = Counter(page for sequence in self.ends for page in sequence.pages)
        assert self.scheduler.pool.used == len(users)
        salts = {}
        for sequence in self.ends:
            assert all(users[page] == 1 for page in sequence.pages[sequence.computed // PAGE :])
            assert all(salts.setdefault(page, sequence.salt) == sequence.salt for page in sequence.pages)

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        for _ in range(6 * LONGEST * len(self.ends)):
            if self.ends:
                self.step([])
        assert (self.ends, self.scheduler.sequences, self.scheduler.pool.used) == ({}, [], 0)


TestPaging = Paging.TestCase
TestPaging.settings = settings(
    max_examples=150, stateful_step_count=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


def test_old_prefixes_make_the_pool_grow_only_so_far():
    pool, touched = PagePool(100, keep=3), set()
    for number in range(50):
        touched.add(page := pool.allocate())
        latest = pool.publish(page, b"", [number])
        pool.release([page])
    assert len(touched) == 4
    assert pool.find(latest) == page
    assert len({pool.allocate() for _ in range(100)}) == 100
