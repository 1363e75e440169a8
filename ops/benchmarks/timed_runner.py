"""`python timed_runner.py TIMES worker FLAGS`: the real worker, on a runner that only waits out a GPU's step times."""

import sys
import time
from argparse import ArgumentParser
from typing import NamedTuple

from headrace.messages import Card
from headrace.settings.worker import WorkerSettings
from headrace_cli.flags import export_flags, load
from headrace_worker.engine.loop import EngineLoop
from headrace_worker.engine.paged.core import PagedCore
from headrace_worker.engine.paged.runner import PageTables
from headrace_worker.engine.remote.discovery import read_tokenizer
from headrace_worker.main import run

PAGES, STEP_TOKENS = 16_384, 2048


class StepTimes(NamedTuple):
    """In milliseconds."""

    floor: float
    per_token: float
    per_context_token: float  # of the sequences that decode

    def seconds(self, spans):
        """For a step of these spans, each given as its first position and its length."""
        tokens, contexts = sum(length for _, length in spans), sum(start for start, length in spans if length == 1)
        return (max(self.floor, self.per_token * tokens) + self.per_context_token * contexts) / 1000


# Fitted to a batch-invariant Triton step in Qwen3's shapes, on one H100.
TIMES = {"8B": StepTimes(5.9, 0.025, 0.000068), "0.6B": StepTimes(1.3, 0.003, 0.00005)}


class TimedRunner:
    """Keeps a device's clock: a step begins once it is launched and the one before has ended."""

    name = layout = "timed"
    overlaps = True
    pages, page_bytes, step_tokens, layers = PAGES, 1, STEP_TOKENS, 1

    def __init__(self, times, vocab_size):
        self.vocab_size, self.free_at = vocab_size, 0.0
        self._times, self._tables = times, PageTables()

    def launch(self, spans):
        self._tables.update(spans)
        seconds = self._times.seconds([(span.start, len(span.tokens)) for span in spans])
        self.free_at = max(self.free_at, time.perf_counter()) + seconds
        return TimedStep(self)

    def copy_page(self, source, target):
        pass

    def progress(self):
        return 0

    def close(self):
        pass


class TimedStep:
    def __init__(self, runner):
        self._runner = runner

    def sample(self, requests):
        self._sampled = [(draw.key % self._runner.vocab_size, None) for _, draw, _ in requests]
        self._ends_at = self._runner.free_at = max(self._runner.free_at, time.perf_counter())

    def collect(self):
        time.sleep(max(self._ends_at - time.perf_counter(), 0))
        return self._sampled

    def logits(self, output):
        self.sample([])
        self.collect()


def main():
    def timed(config):
        tokenizer = read_tokenizer(config.model, None)
        size = tokenizer.backend.get_vocab_size()
        card = Card(
            model=config.model,
            revision="timed",
            context=8192,
            vocab_size=size,
            eos_tokens=(),
            tokenizer=tokenizer.digest,
            engine="paged",
        )
        core = PagedCore(TimedRunner(TIMES[sys.argv[1]], size))
        return EngineLoop(card, tokenizer, core, config.stream_hold_ms / 1000)

    export_flags(ArgumentParser(), sys.argv[3:], WorkerSettings)
    run(load(WorkerSettings), timed)


if __name__ == "__main__":
    main()
