"""The parity check: a short run through all that the scheduler asks of a runner, to compare two runners' logits."""

import random
from collections.abc import Sequence

import numpy as np

from headrace_worker.engine.paged.runner import PAGE, ModelRunner, Span
from headrace_worker.engine.sampling.draw import Floats

# How many tokens each of three sequences takes in each step: chunks across pages, decodes beside prefills,
# late arrivals, and steps of decodes alone.
_STEPS = ((21, 5, 0), (18, 1, 0), (1, 1, 19), (1, 1, 1), (4, 0, 1), (1, 0, 0))
_LENGTHS = [sum(counts) for counts in zip(*_STEPS, strict=True)]
_PAGES_EACH = -(-max(_LENGTHS) // PAGE)
PAGES = _PAGES_EACH * len(_LENGTHS)


def sample_sequences(vocab_size: int) -> list[list[int]]:
    chance = random.Random(0)
    return [chance.choices(range(vocab_size), k=length) for length in _LENGTHS]


def parity_logits(runner: ModelRunner, sequences: Sequence[Sequence[int]]) -> Floats:
    """The logits at every position, sequence after sequence. It overwrites the runner's first PAGES pages."""
    rows: list[list[Floats]] = [[] for _ in sequences]
    tables = [list(range(PAGES))[::-1][index :: len(sequences)] for index in range(len(sequences))]
    for counts in _STEPS:
        spans, owners = [], []
        for row, (tokens, table, done, count) in enumerate(zip(sequences, tables, rows, counts, strict=True)):
            if count:
                spans.append(Span(row, tokens[len(done) : len(done) + count], len(done), table, count))
                owners += [done] * count
        step = runner.launch(spans)
        for index, done in enumerate(owners):
            done.append(step.logits(index).copy())
    return np.stack([row for done in rows for row in done])


def disagreement(found: Floats, expected: Floats) -> float:
    """The largest difference in a logit, as a share of the standard deviation of its row."""
    return float((np.abs(found - expected).max(axis=-1) / expected.std(axis=-1)).max())
