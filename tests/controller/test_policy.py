"""The controller's and the workers' policies, on made-up loads and a made-up clock."""

from typing import Any

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from headrace.lanes import Lane, Waiting
from headrace.messages import Load, Role
from headrace_controller.demand import unserved
from headrace_controller.migration import Migration
from headrace_controller.policy import Decision, Policy
from headrace_worker.migration.peers import Candidate, destination, migrants

JOB_PAGES = 10


def load(jobs: int = 0, role: Role = "mixed", **figures: Any) -> Load:
    usual = {"compatibility": "one", "places": 32, "pages": 1000, "step_tokens": 128, "pages_used": jobs * JOB_PAGES}
    return Load(jobs=jobs, sequences=jobs, role=role, started_as=role, **usual | figures)


class Cluster:
    def __init__(self, **loads: Load) -> None:
        self.loads, self.policy, self.now = loads, Policy(), 0
        self.migrations: list[Migration] = []

    def run(self, seconds: int, waiting: int = 0) -> Decision:
        """Carries out each decision at once."""
        for _ in range(seconds):
            self.now += 1
            decision = self.policy.decide(self.loads, waiting, self.now)
            self.migrations += decision.migrations
            self.loads = {worker: replace(it, role=decision.roles[worker]) for worker, it in self.loads.items()}
            for move in decision.migrations:
                pages = self.loads[move.source].pages_used * move.jobs // self.loads[move.source].jobs
                for worker, sign in ((move.source, -1), (move.target, 1)):
                    it = self.loads[worker]
                    jobs, used = it.jobs + sign * move.jobs, it.pages_used + sign * pages
                    self.loads[worker] = replace(it, jobs=jobs, pages_used=used, pages_awaited=0)
        return decision

    def jobs(self) -> list[int]:
        return [it.jobs for it in self.loads.values()]


def test_a_lasting_imbalance_is_evened_out_and_a_passing_one_is_not() -> None:
    cluster = Cluster(a=load(20), b=load(0))
    cluster.run(2)
    cluster.loads["b"] = load(18)
    cluster.run(10)
    assert cluster.migrations == []
    cluster.loads["b"] = load(0)
    cluster.run(60)
    assert cluster.migrations == [Migration("a", "b", 10)]


@given(st.lists(st.integers(0, 32), min_size=2, max_size=8))
def test_a_steady_load_comes_to_rest_and_no_move_is_undone(jobs: list[int]) -> None:
    cluster = Cluster(**{f"w{number}": load(count) for number, count in enumerate(jobs)})
    cluster.run(60)
    pairs = [(move.source, move.target) for move in cluster.migrations]
    cluster.run(30)
    assert len(cluster.migrations) == len(pairs) <= 2 * len(jobs)
    assert not {(target, source) for source, target in pairs} & set(pairs)
    assert max(cluster.jobs()) <= 2 * min(cluster.jobs()) + 1


def test_jobs_make_way_for_a_prompt_that_waits_for_room() -> None:
    def migrations(awaited: int) -> list[Migration]:
        cluster = Cluster(a=load(10, pages_used=600, pages_awaited=awaited), b=load(10, pages_used=600))
        cluster.run(5)
        return cluster.migrations

    assert migrations(0) == []
    assert [(move.source, move.jobs * 60 >= 100) for move in migrations(500)] == [("a", True)]


def test_a_high_priority_job_gets_a_smaller_batch() -> None:
    cluster = Cluster(a=load(12, high_jobs=1), b=load(12))
    cluster.run(30)
    assert cluster.jobs() == [8, 16]


def test_a_draining_worker_is_emptied_at_once_and_only_among_compatible_workers() -> None:
    cluster = Cluster(
        a=load(5, draining=True), b=load(20), stranger=load(0, compatibility="two"), c=load(0, draining=True)
    )
    assert cluster.run(1).migrations == [Migration("a", "b", 5)]


def test_a_worker_is_lent_while_the_other_side_is_backed_up_and_then_returned() -> None:
    cluster = Cluster(p=load(4, "prefill", prompt_tokens=20_000), busy=load(3, "decode"), idle=load(2, "decode"))
    assert cluster.run(2).roles == {"p": "prefill", "busy": "decode", "idle": "decode"}
    assert cluster.run(2).roles == {"p": "prefill", "busy": "decode", "idle": "mixed"}
    cluster.loads["p"] = load(0, "prefill")
    assert cluster.run(5).roles["idle"] == "mixed"
    assert cluster.run(10).roles["idle"] == "decode"


def test_pools_follow_the_demand_and_keep_one_worker_each() -> None:
    readers = {name: load(0, "prefill") for name in "abc"}
    cluster = Cluster(**readers, d=load(28, "decode"), always=load(28))
    assert sorted(cluster.run(35).roles.values()) == ["decode", "decode", "mixed", "prefill", "prefill"]
    cluster.loads = {name: replace(it, jobs=28 * (it.role != "prefill")) for name, it in cluster.loads.items()}
    for _ in range(10):
        cluster.run(30)
        cluster.loads = {name: replace(it, jobs=28 * (it.role != "prefill")) for name, it in cluster.loads.items()}
    assert sorted(cluster.run(1).roles.values()) == ["decode", "decode", "decode", "mixed", "prefill"]


def test_workers_are_wanted_soon_and_let_go_late() -> None:
    cluster = Cluster()
    assert cluster.run(1, waiting=1).wanted == {"mixed": 1}
    cluster.loads["a"] = load(32)
    assert cluster.run(30, waiting=96).wanted == {"mixed": 5}
    cluster.loads["a"] = load(4)
    assert cluster.run(55).wanted == {"mixed": 5}
    assert cluster.run(60).wanted == {"mixed": 1}
    cluster.loads["a"] = load(0)
    assert cluster.run(120).wanted == {"mixed": 0}


def test_jobs_that_wait_for_a_rate_limit_call_for_no_more_workers() -> None:
    def wanted(owed: float) -> int:
        backlog = {Lane("chat", 1, "model", "revision", "low", "tenant"): Waiting(256, owed=owed)}
        return Cluster(a=load(0)).run(1, unserved(backlog)["model"]).wanted["mixed"]

    assert [wanted(owed) for owed in (0, 1, 30)] == [10, 10, 1]


def test_a_job_goes_to_the_decode_worker_with_the_shortest_queue_in_tokens() -> None:
    peers = {"reading": load(1, "decode", prompt_tokens=500), "long": load(9, "decode"), "idle": load(0)}
    assert destination(peers, draining=False) == "long"
    no_room = {"full": load(32, "decode"), "leaving": load(0, "decode", draining=True), "p": load(0, "prefill")}
    assert destination(no_room | {"idle": load(0)}, draining=False) == "idle"
    assert destination(no_room, draining=False) is None
    assert destination(no_room, draining=True) == "full"


def test_low_priority_and_short_jobs_migrate_first_and_newcomers_stay() -> None:
    jobs = [Candidate("high", 0, 5), Candidate("long", 1, 900), Candidate("short", 1, 50), Candidate("new", 2, 5, 99.0)]
    assert migrants(jobs, 2, now=100.0) == ["short", "long"]
    assert migrants(jobs, 2, now=200.0) == ["new", "short"]
