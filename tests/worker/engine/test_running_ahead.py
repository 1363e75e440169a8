"""Two paged cores with a step in flight. Whatever happens, each choice gets the tokens that it would get alone."""

import zlib
from collections import Counter
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import ClassVar

import llguidance
import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from headrace.messages import Card, Chunk, Sampling, Vocabulary
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.interface import Generation
from headrace_worker.engine.paged.connector import Departure
from headrace_worker.engine.paged.core import PagedCore
from headrace_worker.engine.paged.runner import PAGE, HostStep, PageTables
from headrace_worker.engine.paged.speculation import Draft, StepCost
from headrace_worker.engine.sampling.draw import choose
from headrace_worker.engine.sampling.grammar import Grammars
from headrace_worker.engine.sequence import SequenceGroup
from rig.ahead import RunningAhead
from rig.tiny import EOS, VOCAB_SIZE, tiny_tokenizer

TOKENIZER = Tokenizer(Vocabulary(tokenizer_json=tiny_tokenizer().backend_tokenizer.to_str()))
CONTEXT = 5 * PAGE
CARD = Card(model="", revision="", context=CONTEXT, vocab_size=VOCAB_SIZE, eos_tokens=(EOS,), tokenizer="", engine="")
GRAMMARS = Grammars(CARD, TOKENIZER)
LETTERS = TOKENIZER.encode("abc")
AT_ONCE = SimpleNamespace(call_soon_threadsafe=lambda callback, *arguments: callback(*arguments))  # an event loop

SAMPLINGS = st.builds(
    Sampling,
    max_tokens=st.integers(0, 2 * PAGE),
    seed=st.integers(0, 3),
    n=st.sampled_from([1, 1, 3]),
    temperature=st.sampled_from([0.0, 1.0]),
    ignore_eos=st.booleans(),
    stop=st.sampled_from([(), ("cb",), ("aa", "bac")]),
    frequency_penalty=st.sampled_from([0.0, 0.0, 0.5]),
    logprobs=st.sampled_from([None, 1]),
    prompt_logprobs=st.sampled_from([False, False, False, True]),
    grammar=st.sampled_from([None, None, llguidance.LLMatcher.grammar_from_regex("([ab]{2}c){2,9}")]),
)


def key_after(keys, token):
    """It depends on every key before it, so a wrong page shows in all that follows."""
    return zlib.crc32(np.array([*keys, token], np.int64))


def logits_after(key, token):
    """The letters mostly follow one another in a ring, so that prompt lookup is often right."""
    logits = np.full(VOCAB_SIZE, -50, np.float32)
    logits[[EOS, *LETTERS]] = np.random.default_rng(key).normal([-2.5, 0, 0, 0], 1)
    logits[LETTERS[(token + 1) % 3]] += 1.5
    return logits


class Toy:
    """A runner of one layer, whose keys are checksums."""

    name = layout = "toy"
    page_bytes, layers, step_tokens = 8 * PAGE, 1, 0

    def __init__(self, pages, seconds=0.1):
        self.cost = StepCost(seconds, seconds / 1000)  # so that draft tokens are worth trying
        self.pages, self.keys, self.tables = pages, np.zeros((pages, PAGE), np.int64), PageTables(4)

    def launch(self, spans):
        rows = []
        for span, offset in zip(spans, self.tables.update(spans), strict=True):
            table = self.tables.array[offset : offset + len(span.pages)]
            for at, token in enumerate(span.tokens, span.start):
                assert 0 <= token < VOCAB_SIZE
                self.keys[table[at // PAGE], at % PAGE] = key_after([at], token)
        for span in spans:
            keys = self.keys[span.pages].ravel()
            for at in range(len(span.tokens) - span.outputs, len(span.tokens)):
                rows.append(logits_after(key_after(keys[: span.start + at + 1], 0), span.tokens[at]))
        return HostStep(np.array(rows))

    def copy_page(self, source, target):
        self.keys[target] = self.keys[source]

    def export_pages(self, pages, layers):
        return self.keys[pages].data

    def import_pages(self, pages, layers, data):
        self.keys[pages] = np.frombuffer(data, np.int64).reshape(-1, PAGE)

    def free_caches(self):
        self.keys[:] = 0

    def progress(self):
        return 0


@dataclass(eq=False)
class Job:
    generation: Generation
    core: PagedCore = None
    group: SequenceGroup = None
    received: dict = field(default_factory=dict)  # a chunk of all its tokens, by choice
    departure: Departure = None
    arrival: object = None
    left_in_flight: bool = False

    def start(self):
        unfinished = {choice: it.tokens[:] for choice, it in self.received.items() if not it.finish}
        generation = replace(self.generation, so_far=unfinished)
        grammar = generation.sampling.grammar and GRAMMARS.compile(generation.sampling.grammar)
        self.group = SequenceGroup(generation, self, CARD, TOKENIZER, grammar, lambda group: None)

    def deliver(self, chunks):
        for chunk in chunks:
            assert not self.received[chunk.choice].finish
            self.received[chunk.choice].extend(chunk)


def new_job(generation):
    job = Job(generation, received={choice: Chunk(choice=choice) for choice in generation.choices})
    job.start()
    return job


def alone(generation):
    """With no scheduler, no pages and no step in flight."""
    job = new_job(generation)

    def logits(tokens):
        return logits_after(key_after([key_after([at], token) for at, token in enumerate(tokens)], 0), tokens[-1])

    while (at := job.group.unscored) is not None:
        job.group.prompt_logprobs.append(choose(logits(generation.prompt[: at + 1]), job.group.scoring(at))[1])
    for sequence in job.group.sequences:
        while not sequence.finished:
            sequence.append(*choose(logits(sequence.tokens), sequence.next_draw()))
    job.deliver(job.group.take_chunks())
    return job.received


class Cores(RuleBasedStateMachine):
    seen: ClassVar = Counter()  # over all examples, so that the test can tell that it met each case

    @initialize(pages=st.integers(6, 14), budget=st.sampled_from([5, 16, 40, 200]), draft=st.booleans())
    def start(self, pages, budget, draft):
        self.cores, self.jobs, self.ended, self.names = [], [], [], 0
        for _ in range(2):
            small = Draft(RunningAhead(Toy(pages, 0.001)), CARD.vocab_size) if draft else None
            core = PagedCore(RunningAhead(Toy(pages)), small, budget)
            core.connector = core.connect(lambda command: command())
            self.cores.append(core)

    @rule(
        common=st.sampled_from([0, 5, PAGE - 2, PAGE + 7, 2 * PAGE]),
        tails=st.lists(st.lists(st.sampled_from(LETTERS), min_size=1, max_size=PAGE), min_size=1, max_size=3),
        sampling=SAMPLINGS,
        priority=st.integers(0, 2),
        speculate=st.sampled_from([False, False, True]),
        core=st.sampled_from([0, 0, 1]),
    )
    def arrive(self, common, tails, sampling, priority, speculate, core):
        for tail in tails:
            self.names += 1
            prompt = (LETTERS * PAGE)[:common] + tail
            job = new_job(Generation(prompt, sampling, priority=priority, speculate=speculate, job=str(self.names)))
            job.core = self.cores[core]
            job.core.add(job.group)
            self.jobs.append(job)

    @precondition(lambda self: self.jobs)
    @rule(steps=st.integers(1, 9), flush=st.booleans())
    def run(self, steps, flush):
        for _ in range(steps):
            for core in self.cores:
                self.step(core)
            for job in list(self.jobs):
                if flush or not job.group.unfinished:
                    job.deliver(job.group.take_chunks())
                if not job.group.unfinished:
                    self.end(job, whole=True)
                elif job.departure:
                    self.carry(job)

    def step(self, core):
        pending = [it for it in core.scheduler.sequences if it.pending]
        running = [it for it in pending if it.pages]
        core.step(lambda: None)
        self.seen["stop"] += any(it.finished for it in running)
        self.seen["grammar"] += any(it.group.generation.sampling.grammar for it in running)
        self.seen["preemption"] += any(not it.finished and it.row is not None and not it.pages for it in running)
        for source, counts in core.figures()["speculation"].items():
            self.seen[source] += 0 < counts["accepted"] < counts["proposed"]

    @precondition(lambda self: self.jobs)
    @rule(which=st.integers(0, 9))
    def abort(self, which):
        job = self.jobs[which % len(self.jobs)]
        self.seen["abort"] += any(it.pending for it in job.group.sequences)
        job.group.end()
        job.deliver(job.group.take_chunks())
        self.end(job, whole=False)

    @precondition(lambda self: self.jobs)
    @rule(which=st.integers(0, 9))
    def fail_a_step(self, which):
        core = self.jobs[which % len(self.jobs)].core
        self.seen["failure"] += core.busy
        for job in self.jobs:
            self.end_move(job)
        core.reset()
        for job in self.jobs:
            if job.core is core:
                core.add(job.group)

    @precondition(lambda self: self.jobs)
    @rule(which=st.integers(0, 9), after_prompt=st.booleans(), steps=st.integers(0, 3))
    def migrate(self, which, after_prompt, steps):
        jobs = [job for job in self.jobs if any(it.pending for it in job.group.sequences)] * 2 + self.jobs
        job = jobs[which % len(jobs)]
        if not job.departure:
            name, source = job.generation.job, job.core.connector
            job.departure = Departure(source, name, loop=AT_ONCE, after_prompt=after_prompt, stopping=True)
            source.departures.append(job.departure)
            job.arrival = self.other(job).connector.arrive(name)
            job.left_in_flight = any(it.pending for it in job.group.sequences)
        self.run(steps, flush=False)

    def other(self, job):
        return self.cores[job.core is self.cores[0]]

    def carry(self, job):
        """As a sender and a receiver do."""
        while not job.departure.batches.empty():
            batch, target = job.departure.batches.get_nowait(), self.other(job)
            lacking = target.connector.reserve(job.arrival, list(batch.pages), 0)
            if lacking is None:
                return self.end_move(job)
            if labels := [label for label, lacks in zip(batch.pages, lacking, strict=True) if lacks]:
                pages = job.departure.read([batch.pages[label] for label in labels], range(1))
                job.arrival.write(labels, range(1), bytes(pages))
            if batch.final:
                self.seen["migration"] += job.left_in_flight
                job.departure.close(resume=False)
                job.group.end()
                job.core.remove(job.group)
                job.core, job.departure = target, None
                job.start()
                return target.add(job.group)

    def end_move(self, job):
        if job.departure:
            job.departure.close(resume=True)
            job.arrival.close()
            job.departure = None

    def end(self, job, whole):
        self.end_move(job)
        self.jobs.remove(job)
        self.ended.append(job)
        job.core.remove(job.group)
        assert job.group.error is None
        for choice, expected in alone(job.generation).items():
            found = job.received[choice]
            found.cached_tokens, length = 0, len(found.texts)
            if whole:
                assert found == expected
            else:
                assert (found.tokens, found.texts) == (expected.tokens[:length], expected.texts[:length])

    def teardown(self):
        for _ in range(CONTEXT * len(getattr(self, "jobs", ()))):
            if self.jobs:
                self.run(9, flush=False)
        for core in getattr(self, "cores", ()):
            core.step(lambda: None)
            assert (self.jobs, core.scheduler.sequences, core.scheduler.pool.used, core.busy) == ([], [], 0, False)
            assert [job.group.take_chunks() for job in self.ended] == [[]] * len(self.ended)


def test_no_token_is_doubled_lost_or_changed(monkeypatch):
    monkeypatch.setattr(StepCost, "measure", lambda runner: runner.cost)
    monkeypatch.setattr(StepCost, "observe", lambda *_: None)
    limits = settings(max_examples=150, stateful_step_count=25, derandomize=True, deadline=None)
    run_state_machine_as_test(Cores, settings=settings(limits, suppress_health_check=list(HealthCheck)))
    cases = ("stop", "abort", "preemption", "migration", "lookup", "draft", "grammar", "failure")
    assert {case: Cores.seen[case] for case in cases if Cores.seen[case] < 10} == {}


def test_a_step_is_launched_before_the_last_is_read_and_none_is_wasted_at_the_length():
    runner = RunningAhead(Toy(8))
    core, grammar = PagedCore(runner, step_tokens=64), llguidance.LLMatcher.grammar_from_regex("[ab]{30}")
    job = new_job(Generation(LETTERS, Sampling(max_tokens=20, grammar=grammar)))
    core.add(job.group)
    while job.group.unfinished:
        core.step(lambda: None)
    assert (core.figures()["steps"], runner.overlapped) == (20, 19)
