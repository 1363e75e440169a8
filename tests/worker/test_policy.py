from collections import Counter, deque
from dataclasses import replace

import pytest
from msgspec.structs import replace as changed

from headrace.lanes import Waiting, lane_named
from headrace.messages import PRIORITIES, Member
from headrace.settings.worker import WorkerSettings
from headrace_worker.backlog import Backlog
from headrace_worker.policy import Quotas, plan
from rig.queueing import LANE

HIGH, LOW, OTHER = replace(LANE, priority="high"), replace(LANE, priority="low"), replace(LANE, tenant="other")
CHAT, EQUAL = replace(LANE, task="chat"), Quotas()
WORKER = Member(id="w", service="worker", name="w", model="scripted", revision="r1", tasks={"completion": 1, "chat": 1})


def planned(backlog, running=None, places=32, quotas=EQUAL, **more):
    waiting = {lane: Waiting(jobs) if isinstance(jobs, int) else jobs for lane, jobs in backlog.items()}
    return dict(plan(waiting, running or {}, places, quotas, **more))


def tokens_served(costs, jobs, places, quotas=EQUAL, head_start=None):
    """One worker, whose lanes never run dry, and whose jobs end in the order taken. `costs` is a job's, by lane."""
    backlog, running, tokens = Backlog(WORKER, 60), deque(), Counter()
    counters, taken = Counter(head_start), {}
    for _ in range(jobs):
        backlog.correct({lane: Waiting(999, counters[lane.tenant]) for lane in costs}, taken)
        taken = dict(plan(backlog.lanes, Counter(running), places, quotas, overdue=backlog.overdue))
        running += Counter(taken).elements()
        lane = running.popleft()
        tokens[lane] += costs[lane]
        counters[lane.tenant] += quotas.served(lane.tenant, costs[lane], 0)
    return tokens


def test_higher_priority_goes_first_and_only_what_fits_is_taken():
    assert list(planned({LOW: 9, LANE: 2, HIGH: 1}, places=5).items()) == [(HIGH, 1), (LANE, 2), (LOW, 2)]
    assert planned({LANE: 2}, {LANE: 32}) == planned({LANE: 0}) == {}


def test_a_worker_that_is_full_of_lower_work_takes_higher_work_and_then_drains_the_lower():
    assert planned({LOW: 99, LANE: 99}, {LOW: 32}) == {LANE: 32}
    assert planned({LOW: 99}, {LOW: 30, LANE: 3}) == {}


def test_each_lower_priority_keeps_a_share_of_the_places_even_where_memory_is_short():
    assert planned({HIGH: 99, LANE: 99, LOW: 99}, {HIGH: 32, LOW: 1}, cache_full=PRIORITIES) == {LANE: 2, LOW: 1}
    assert planned({LOW: 99}, {HIGH: 1}, places=1) == {LOW: 1}


def test_a_crowded_priority_does_not_hold_up_a_higher_one():
    assert planned({LOW: 99}, {LOW: 1}, cache_full=["low"]) == {}
    assert planned({LANE: 3, LOW: 99}, {LOW: 4}, cache_full=["low"]) == {LANE: 3}


def test_between_equal_tenants_places_go_to_the_one_with_fewer_jobs_here():
    assert planned({LANE: 99, OTHER: 99}, {LANE: 4}, 10) == {LANE: 1, OTHER: 5}


@pytest.mark.parametrize("places", [1, 32])
@pytest.mark.parametrize("weight", [1, 3])
def test_tenants_get_tokens_by_their_weights_whatever_their_jobs_and_lanes(places, weight):
    tokens = tokens_served({LANE: 2000, CHAT: 1000, OTHER: 100}, 2000, places, Quotas({"acme": weight}))
    assert (tokens[LANE] + tokens[CHAT]) / tokens[OTHER] == pytest.approx(weight, rel=0.1)
    assert min(tokens[LANE] / 2000, tokens[CHAT] / 1000) > 20


def test_a_tenants_lanes_take_turns_on_a_worker_with_one_place():
    assert tokens_served({LANE: 1, CHAT: 1}, 4, places=1) == {LANE: 2, CHAT: 2}


def test_a_lane_is_not_starved_by_what_its_tenant_is_served_elsewhere():
    assert tokens_served({LANE: 1, OTHER: 1}, 400, places=1, head_start={"acme": 1e9})[LANE] == 3


def test_a_rate_limit_holds_a_tenant_to_what_its_burst_pays_for_and_leaves_the_rest_to_others():
    quotas = Quotas(rates={"acme": 1024})
    taken = [planned({LANE: Waiting(99, owed=owed), OTHER: 99}, quotas=quotas) for owed in (0, 59, 60)]
    assert taken == [{LANE: 4, OTHER: 28}, {LANE: 1, OTHER: 31}, {OTHER: 32}]


def test_a_limited_tenants_batch_leaves_it_something_for_its_chat():
    assert planned(dict.fromkeys([LANE, LOW], Waiting(1, owed=30)), quotas=Quotas(rates={"*": 1024})) == {LANE: 1}


@pytest.mark.parametrize("entries", ["acme", "acme:0", "acme:-1", "acme:nan", "a b:1", "acme:1,acme:2"])
def test_a_bad_weight_or_rate_is_refused(entries):
    for name in ("tenant_weights", "tenant_rates"):
        with pytest.raises(ValueError, match=r"must be TENANT:NUMBER|is there twice"):
            WorkerSettings(**{name: entries})


def test_only_an_orphaned_lane_of_the_same_model_and_no_later_version_is_adopted():
    old = replace(LANE, revision="r0")
    lanes = [old, replace(LANE, version=2), replace(LANE, model="x"), replace(LANE, task="mmlu")]
    counts = dict.fromkeys(lanes, Waiting(1))

    def taken(members, adopt_seconds=0):
        backlog = Backlog(WORKER, adopt_seconds)
        backlog.correct(counts)
        backlog.adopt([WORKER, *members])
        backlog.correct(counts)
        return list(backlog.lanes)

    assert taken([]) == [old]
    assert taken([], adopt_seconds=600) == []
    assert taken([changed(WORKER, revision="r0")]) == []
    assert taken([changed(WORKER, revision="", ready=False)]) == []


def test_an_earlier_version_of_a_task_that_streams_nothing_is_adopted_without_waiting():
    worker, mmlu = changed(WORKER, tasks={"mmlu": 2, "chat": 2}), replace(LANE, task="mmlu")
    backlog, counts = Backlog(worker, 600), dict.fromkeys([mmlu, replace(mmlu, revision="r0"), CHAT], Waiting(1))
    backlog.correct(counts)
    assert not backlog.adopt([worker, changed(WORKER, tasks={"mmlu": 1})])
    assert backlog.adopt([worker])
    backlog.correct(counts)
    assert list(backlog.lanes) == [mmlu]


def test_a_lane_keeps_any_model_name():
    lane = replace(LANE, model="C:\\my models/a:b%3A\n")
    assert lane_named(lane.name) == lane
    assert len(lane.name.split()) == 1


def test_a_tenant_gets_its_share_of_a_worker_that_another_has_filled():
    assert planned({LANE: 99, OTHER: 99}, {LANE: 32}) == {OTHER: 16}
    assert planned({LANE: 99, OTHER: 99}, {LANE: 32, OTHER: 16}) == {}
    assert planned({OTHER: 99}, {LANE: 32}, quotas=Quotas({"other": 3})) == {OTHER: 24}
    assert planned({OTHER: 99}, {LANE: 1}, places=1) == {}  # batching is off


def test_a_tenant_gets_one_place_where_another_has_filled_the_cache():
    assert planned({LANE: 99, OTHER: 99}, {LANE: 4}, cache_full=PRIORITIES) == {OTHER: 1}


def test_however_many_tenants_wait_a_priority_holds_at_most_twice_the_places():
    crowd = {replace(LANE, tenant=str(number)): 9 for number in range(200)}
    assert sum(planned(crowd, {LANE: 32}).values()) == 32
