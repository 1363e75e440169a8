"""What each step computes, with no weights."""

from collections import Counter

import pytest

from headrace_worker.engine.paged import scheduler
from headrace_worker.engine.paged.pool import PagePool
from headrace_worker.engine.paged.runner import PAGE, PageTables, Span
from headrace_worker.engine.paged.scheduler import Scheduler
from headrace_worker.engine.paged.state import SequenceState

HIGH, NORMAL, LOW = range(3)


class Bench(Scheduler):
    def __init__(self, pages=1000, budget=128, **more):
        super().__init__(PagePool(pages), budget, **more)
        self._prompts = 0

    def arrive(self, length, priority=NORMAL, like=None, salt=""):
        self._prompts += 1
        self.add(
            sequence := SequenceState((like.tokens if like else [self._prompts] * length)[:length], priority, salt)
        )
        return sequence

    def streams(self, number, priority=NORMAL):
        sequences = [self.arrive(1, priority) for _ in range(number)]
        self.step()
        return sequences

    def step(self):
        counts = self.plan().counts
        for sequence, tokens in counts.items():
            self.advance(sequence, tokens)
            if sequence.computed == len(sequence.tokens):
                sequence.tokens.append(0)
        return counts

    def step_by_priority(self):
        return Counter(sequence.priority for sequence in Counter(self.step()).elements())


def test_streams_go_on_while_a_long_prompt_is_read_in_chunks():
    bench = Bench()
    long, stream = bench.arrive(400), bench.arrive(1)
    assert [bench.step() for _ in range(4)][-1] == {long: 16, stream: 1}
    later = bench.arrive(300)
    assert [bench.step() for _ in range(3)] == [{long: 1, stream: 1, later: tokens} for tokens in (126, 126, 48)]


def test_prompts_that_arrive_together_compute_their_common_pages_once_within_a_salt():
    bench = Bench()
    first = bench.arrive(40)
    same, salted = bench.arrive(40, like=first), bench.arrive(40, like=first, salt="other")
    assert bench.step() == {first: 40, same: 8, salted: 40}


def test_a_prefix_is_reused_to_the_token():
    bench = Bench()
    first = bench.arrive(2 * PAGE)
    bench.step()
    second = bench.arrive(PAGE + 6, like=first)
    plan = bench.plan()
    assert (plan.counts[second], plan.copies) == (1, [(first.pages[1], second.pages[1])])


def test_the_newest_gives_way_when_pages_run_out_and_resumes_from_the_cache():
    bench = Bench(pages=4)
    older, newer = bench.arrive(PAGE), bench.arrive(3 * PAGE - 1)
    bench.step()
    assert (bench.step(), bench.preemptions, bench.kv_cache_full(NORMAL)) == ({older: 1}, 1, True)
    bench.remove(older)
    assert (bench.step(), bench.kv_cache_full(NORMAL)) == ({newer: PAGE}, False)


def test_a_small_prompt_does_not_overtake_a_large_one_that_waits_for_pages():
    bench = Bench(pages=4)
    [stream] = bench.streams(1)
    bench.arrive(4 * PAGE), bench.arrive(1)
    assert bench.step() == {stream: 1}


def test_lower_work_alone_has_the_whole_budget():
    bench = Bench()
    bench.arrive(999, LOW)
    assert bench.step_by_priority() == {LOW: 128}


def test_a_higher_prompt_shares_its_steps_with_no_more_than_a_slice_of_lower_streams():
    bench = Bench()
    bench.streams(32, LOW)
    bench.arrive(150)
    steps = [bench.step_by_priority() for _ in range(3)]
    assert steps == [{NORMAL: 120, LOW: 8}, {NORMAL: 30, LOW: 8}, {NORMAL: 1, LOW: 32}]


def test_each_lower_priority_keeps_its_slice_under_any_load():
    bench = Bench()
    for priority in (LOW, NORMAL, HIGH):
        bench.arrive(999, priority)
    assert bench.step_by_priority() == {HIGH: 112, NORMAL: 8, LOW: 8}


def test_steps_stay_short_while_higher_work_runs_and_for_a_while_after():
    bench = Bench()
    [chat] = bench.streams(1)
    bench.arrive(999, LOW)
    assert bench.step_by_priority() == {NORMAL: 1, LOW: 63}
    bench.remove(chat)
    assert bench.step_by_priority() == {LOW: 64}
    for _ in range(2048):
        bench.step()
    bench.arrive(999, LOW)
    assert bench.step_by_priority() == {LOW: 128}


def test_higher_work_takes_only_the_pages_that_it_needs_from_the_newest_lower_work():
    bench = Bench(pages=4)
    *kept, second, first = bench.streams(4, LOW)
    chat = bench.arrive(PAGE + 1)
    assert list(bench.step()) == [chat, *kept]
    assert (first.pages, second.pages, bench.kv_cache_full(NORMAL), bench.kv_cache_full(LOW)) == ([], [], False, True)


def test_lower_work_finishes_under_higher_work_that_would_take_every_page_for_ever():
    bench = Bench(pages=8, patience=10)
    low = bench.arrive(5 * PAGE, LOW)
    for _ in range(100):
        while len(bench.sequences) < 5:
            bench.arrive(2 * PAGE, HIGH)
        bench.step()
        for sequence in list(bench.sequences):
            if sequence is not low and len(sequence.tokens) > 2 * PAGE + 5:
                bench.remove(sequence)
        if len(low.tokens) == 7 * PAGE:
            break
    assert len(low.tokens) == 7 * PAGE


def test_a_prompt_that_waits_for_pages_is_not_hashed_or_looked_up_again(monkeypatch):
    bench = Bench(pages=48, budget=1024)
    first = bench.arrive(40 * PAGE + 1)
    bench.step()
    blocked = bench.arrive(48 * PAGE, like=SequenceState(first.tokens[: 30 * PAGE] + [9] * 18 * PAGE))
    bench.step()
    looked_up, find = [], bench.pool.find
    monkeypatch.setattr(bench.pool, "find", lambda name: looked_up.append(name) or find(name))
    monkeypatch.setattr(scheduler, "hash_of", None)
    assert [bench.step() for _ in range(10)] == [{first: 1}] * 10
    assert len(looked_up) == 10
    bench.remove(first)
    assert bench.step() == {blocked: 18 * PAGE}


def test_page_tables_take_only_the_new_pages_of_each_row():
    tables, rows = PageTables(8), [[1, 2], [3]]

    def written():
        offsets = tables.update([Span(row, [0], 0, pages, 1) for row, pages in enumerate(rows)])
        assert [tables.array[at : at + len(pages)].tolist() for at, pages in zip(offsets, rows, strict=True)] == rows
        return tables.array[tables.changed].tolist()

    assert [written(), written()] == [[1, 2, 3], []]
    rows[0].append(4)
    assert written() == [4]
    rows[1] = [5]  # as after a preemption, or for the row's next sequence
    assert written() == [5]
    copied = 0
    for page in range(1000):
        rows[0].append(page)
        copied += len(written())
    assert copied < 4000


def test_a_page_that_ends_in_a_placeholder_is_published_only_once_the_token_is_known():
    bench = Bench()
    sequence = bench.arrive(2 * PAGE)  # as if it had been preempted with its last token in flight
    sequence.pending = True
    assert (bench.plan().counts, sequence.published) == ({sequence: 2 * PAGE}, 1)
    sequence.tokens[-1], sequence.pending = 7, False
    bench.advance(sequence, 2 * PAGE)
    follower = bench.arrive(2 * PAGE + 1, like=SequenceState([*sequence.tokens, 8]))
    assert bench.plan().counts[follower] == 1


def choices(bench, number, salt):
    """A request with so many choices, all of which are decoding."""
    first = bench.arrive(1, salt=salt)
    bench.step()
    forks = [SequenceState(list(first.tokens), NORMAL, salt) for _ in range(number - 1)]
    for fork in forks:
        bench.fork(first, fork)
    return [first, *forks]


def by_tenant(counts):
    return Counter(sequence.salt for sequence in Counter(counts).elements())


def test_one_request_decodes_a_quarter_of_the_budget_and_its_other_choices_wait():
    bench = Bench()
    many = choices(bench, 128, "heavy")
    chat = bench.arrive(40, salt="heavy")
    assert bench.step() == dict.fromkeys(many[:32], 1) | {chat: 40}
    bench.remove(many[0])
    assert bench.step() == dict.fromkeys([*many[1:33], chat], 1)


def test_prompts_have_a_share_and_requests_take_turns_when_streams_could_fill_the_step():
    bench = Bench()
    for _ in range(6):
        choices(bench, 128, "")
    chat = bench.arrive(50)
    assert [(counts[chat], sum(counts.values())) for counts in (bench.step() for _ in range(3))] == [
        (tokens, 128) for tokens in (32, 18, 1)
    ]


def test_tenants_share_a_step_equally_and_leave_none_of_it_unused():
    bench = Bench()
    bench.arrive(999, salt="a"), bench.arrive(999, salt="a"), bench.arrive(999, salt="b"), bench.arrive(20, salt="c")
    assert [by_tenant(bench.step()) for _ in range(2)] == [{"a": 54, "b": 54, "c": 20}, {"a": 63, "b": 64, "c": 1}]


def test_a_tenant_takes_pages_from_a_larger_one_until_they_are_level():
    bench = Bench(pages=12, budget=999)
    hog = [bench.arrive(2 * PAGE - 8, salt="hog") for _ in range(9)]
    bench.step()
    light = [bench.arrive(2 * PAGE - 8, salt="light") for _ in range(9)]
    for _ in range(3):
        assert set(bench.step()) == {*light[:3], *hog[:3]}
    assert [bool(it.pages) for it in hog + light] == ([True] * 3 + [False] * 6) * 2 and bench.preemptions == 3


@pytest.mark.parametrize("length", [4000, 7000, 8100])
def test_a_long_prompt_ends_beside_another_tenants_endless_short_ones(length):
    bench, short = Bench(pages=512), []
    for step in range(3000):
        for ended in [it for it in short if len(it.tokens) > 100]:
            bench.remove(ended)
            short.remove(ended)
        if len(short) < 31:
            short.append(bench.arrive(20, salt="short"))
        if step == 100:
            long = bench.arrive(length, salt="long")
        bench.step()
        if step > 100 and len(long.tokens) > length + 50:
            return
    pytest.fail(f"it has computed {long.computed} tokens, after {bench.preemptions} preemptions")


def test_a_costly_stream_sits_out_steps_to_pay_and_then_has_its_turn_among_any_number():
    bench = Bench()
    [costly] = bench.streams(1)
    costly.cost = 999
    assert costly in bench.step()  # alone, it makes way for nobody
    bench.streams(120), bench.streams(120)
    costly.cost = 100
    assert [costly in bench.step() for _ in range(5)] == [False] * 4 + [True]
