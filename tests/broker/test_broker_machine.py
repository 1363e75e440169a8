"""The broker against a plain model of it, under any order of calls, repeats and deaths."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field, replace

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from headrace.broker import Full
from headrace.broker.records import Bounds, Conflict, Lease
from headrace.lanes import Lane
from rig import queueing
from rig.queueing import LANE

BOUND = 6
WORKERS = st.sampled_from(["w1", "w2"])
LANES = st.sampled_from([LANE, replace(LANE, task="chat")])
ANY = st.integers(0, 7)  # counts back from the latest; refs are random, so they must not steer the search
TIMES = st.integers(1, 2)  # twice, as after a lost reply


@dataclass
class Job:
    lane: Lane
    journal: list[str] = field(default_factory=list)
    end: tuple[str, str] | None = None  # its text and finish
    holder: tuple[str, Lease] | None = None
    stalls: int = 0
    tries: int = 0

    def release(self) -> None:
        if len(self.journal) > len(self.holder[1].journal):
            self.stalls = self.tries = 0
        self.holder = None

    def close(self, finish: str, text: str | None = None) -> None:
        self.end, self.holder = (text or "".join(self.journal), finish), None


@dataclass
class Request:
    id: str
    digest: str
    abort_on_disconnect: bool
    jobs: list[Job]
    cancelled: str | None = None
    settled: bool = False

    def cancel(self, outcome: str) -> bool:
        unfinished = [job for job in self.jobs if not job.end]
        for job in unfinished:
            job.close("abort")
            self.cancelled = outcome
        return bool(unfinished)


class Queue(RuleBasedStateMachine):
    def __init__(self, url: str) -> None:
        super().__init__()
        self.loop = asyncio.new_event_loop()
        self.do = self.loop.run_until_complete
        self.broker = queueing.connect(url)
        self.do(self.broker.client.redis.flushall())
        self.requests: dict[str, Request] = {}
        self.uids: list[str] = []  # these two keep what has gone stale
        self.leases: list[tuple[str, Lease]] = []
        self.dead = 0

    def job(self, ref: str) -> Job | None:
        uid, _, index = ref.partition(":")
        return self.requests[uid].jobs[int(index)] if uid in self.requests else None

    def open_jobs(self) -> list[Job]:
        return [job for request in self.requests.values() for job in request.jobs if not job.end]

    def held_by(self, worker: str) -> list[Job]:
        return [job for job in self.open_jobs() if job.holder and job.holder[0] == worker]

    @rule(
        id=st.sampled_from("abcdef"), size=st.integers(1, 3), lane=LANES, abort_on_disconnect=st.booleans(), times=TIMES
    )
    def submit(self, id, size, lane, abort_on_disconnect, times):
        digest = str(size)
        submission = queueing.submission(
            id, size, lane, digest=digest, gateway="g", abort_on_disconnect=abort_on_disconnect
        )
        submission = replace(submission, deadline_seconds=600)
        for _ in range(times):
            known = next((uid for uid, request in self.requests.items() if request.id == id), None)
            if self.requests[known].digest != digest if known else len(self.open_jobs()) + size > BOUND:
                with pytest.raises(Conflict if known else Full):
                    self.do(self.broker.submit(submission, Bounds(BOUND)))
                continue
            uid = self.do(self.broker.submit(submission, Bounds(BOUND)))
            assert uid == (known or submission.request.uid)
            if not known:
                self.requests[uid] = Request(id, digest, abort_on_disconnect, [Job(lane) for _ in range(size)])
                self.uids.append(uid)

    @precondition(lambda self: self.uids)
    @rule(worker=WORKERS, wanted=st.integers(1, 3), which=ANY)
    def take(self, worker, wanted, which):
        lane = pick(self.open_jobs(), which).lane if self.open_jobs() else LANE
        waiting = [job for job in self.open_jobs() if job.lane == lane and not job.holder]
        leases = self.do(queueing.take(self.broker, worker, wanted, lane))
        alone = any(lease.alone for lease in leases)
        assert len(leases) == (1 if alone else min(wanted, len(waiting)))
        for job in self.held_by(worker) if alone else ():
            job.release()
        for lease in leases:
            job = self.job(lease.ref)
            assert (job.holder, job.end, lease.alone) == (None, None, job.stalls >= 2)
            assert [entry.text for entry in lease.journal] == job.journal
            job.holder = worker, lease
            self.leases.append(job.holder)

    @precondition(lambda self: self.leases)
    @rule(which=ANY, tokens=st.integers(0, 2), end=st.sampled_from([None, None, "stop", "error"]), times=TIMES)
    def write(self, which, tokens, end, times):
        worker, lease = pick(self.leases, which)
        job = self.job(lease.ref)
        start = len(job.journal) if job else 0
        texts = [f"{lease.token}.{start + at} " for at in range(tokens)]
        ending = {None: None, "stop": queueing.result(lease, lease.token), "error": "it failed"}[end]
        for time in range(times):
            good = bool(job and job.holder == (worker, lease))
            assert self.do(queueing.write(self.broker, worker, lease, start, *texts, end=ending)) == good
            if good and not time:
                job.journal += texts
                if end:
                    job.close(end, lease.token if end == "stop" else None)

    @precondition(lambda self: self.leases)
    @rule(which=ANY)
    def hand_back(self, which):
        worker, lease = pick(self.leases, which)
        self.do(self.broker.hand_back(worker, {lease.ref: lease.token}))
        if (job := self.job(lease.ref)) and job.holder == (worker, lease):
            job.release()

    @rule(worker=WORKERS, on_purpose=st.booleans())
    def stop(self, worker, on_purpose):
        self.do(self.broker.leave(worker) if on_purpose else queueing.outlive(self.broker, worker))
        for job in self.held_by(worker):
            lease = job.holder[1]
            if not on_purpose and len(job.journal) == len(lease.journal):
                job.stalls += 1
                job.tries += lease.alone
            if job.tries == 3:
                job.close("error")
                self.dead += 1
            else:
                job.release()

    @precondition(lambda self: self.uids)
    @rule(worker=WORKERS, deaths=st.integers(2, 5))
    def keep_dying(self, worker, deaths):
        for _ in range(deaths):
            self.take(worker, 3, 0)
            self.stop(worker, on_purpose=False)

    @precondition(lambda self: self.uids)
    @rule(which=ANY, how=st.sampled_from(["abort", "deadline", "gateway"]))
    def cancel(self, which, how):
        uid = pick(self.uids, which)
        if how == "abort":
            assert self.do(self.broker.abort(uid)) == (uid in self.requests and self.requests[uid].cancel("aborted"))
        elif how == "deadline":
            self.do(queueing.come_due(self.broker, "deadlines", uid))
            if uid in self.requests:
                self.requests[uid].cancel("expired")
        else:
            self.do(queueing.outlive(self.broker, "g"))
            for request in self.requests.values():
                if request.abort_on_disconnect:
                    request.cancel("aborted")

    @rule()
    def settle(self):
        self.do(queueing.settle(self.broker))
        for request in self.requests.values():
            request.settled = all(job.end for job in request.jobs)

    @precondition(lambda self: self.uids)
    @rule(which=ANY)
    def expire(self, which):
        uid = pick(self.uids, which)
        self.do(queueing.come_due(self.broker, "expiry", uid))
        if uid in self.requests and self.requests[uid].settled:
            del self.requests[uid]

    @invariant()
    def counts_are_right(self):
        survey, jobs = self.do(self.broker.survey()), self.open_jobs()
        waiting, running = (Counter(job.lane for job in jobs if bool(job.holder) == held) for held in (False, True))
        expected = {lane: (waiting[lane], running[lane]) for lane in waiting + running}
        assert {queue.lane: (queue.waiting, queue.running) for queue in survey.queues} == expected
        assert (survey.load.get("interactive:jobs", 0), survey.dead_count) == (len(jobs), self.dead)

    @invariant()
    def each_request_has_its_one_answer(self):
        for uid, found in self.do(self.broker.collect(self.uids)).items():
            request = self.requests.get(uid)
            assert bool(found) == bool(request)
            if request:
                assert (found.cancelled, bool(found.answer)) == (request.cancelled, request.settled)
            if request and request.settled:
                ends = [job.end for job in request.jobs]
                failed = all(finish == "error" for _, finish in ends)
                assert found.status == (request.cancelled or ("failed" if failed else "completed"))
                assert [(choice.text, choice.finish) for choice in found.answer.choices] == ends

    def teardown(self):
        try:
            for worker in ("w1", "w2"):
                self.stop(worker, on_purpose=True)
            for _ in range(2 * BOUND):
                if self.open_jobs():
                    self.take("w1", 1, 0)
                    self.write(0, 1, "stop", 1)
            self.settle()
            self.each_request_has_its_one_answer()
            if self.uids:
                self.do(queueing.come_due(self.broker, "expiry", *self.uids))
            assert self.do(queueing.leftovers(self.broker)) == set()
        finally:
            self.do(self.broker.close())
            self.loop.close()


def pick(items, back):
    return items[-1 - back % len(items)]


@pytest.mark.parametrize(("server", "examples"), [("redis_url", 100), ("fake_redis_url", 5)])
def test_the_broker_agrees_with_its_model(request, server, examples):
    url = request.getfixturevalue(server)
    run_state_machine_as_test(
        lambda: Queue(url),
        settings=settings(
            max_examples=examples,
            stateful_step_count=40,
            derandomize=True,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
