"""Step costs from timing a loaded model."""

import time
from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate
from statistics import median

from headrace_planner.device import Costs
from headrace_planner.trace import Unplannable
from headrace_worker.engine.paged.runner import PAGE, ModelRunner, Span

_STREAMS, _CONTEXT = 8, 512
_TABLE = 2 * _CONTEXT // PAGE  # pages of each stream

Spans = tuple[tuple[int, int], ...]  # as Costs.of takes them


def measure(model: ModelRunner, step_tokens: int, rounds: int, clock: Callable[[], float] = time.perf_counter) -> Costs:
    """It overwrites the model's pages. Each round tries every kind of step, so a slow spell skews none alone."""
    needed = max(_STREAMS * _TABLE, -(-(_CONTEXT + step_tokens) // PAGE) + 1)
    if model.pages < needed:
        raise Unplannable(
            f"measuring needs a KV cache of {needed * model.page_bytes // 2**20 + 1} MB; raise --kv-cache-mb"
        )

    def timed(spans: Spans) -> float:
        batch = [
            Span(at, [0] * tokens, start, range(at * _TABLE, at * _TABLE + -(-(start + tokens) // PAGE)), 1)
            for at, (start, tokens) in enumerate(spans)
        ]
        began = clock()
        model.launch(batch).logits(0)  # which waits for a GPU
        return clock() - began

    timed(((0, PAGE),))
    for page in range(1, needed):  # memory that was never written is one page of zeros, and always in the CPU's cache
        model.copy_page(0, page)

    chunk = max(step_tokens, 2 * _STREAMS)
    sizes = sorted({_STREAMS, chunk, *(size for size in (1, 2, 4, 16, 32, 128, 512) if size < chunk)})
    fresh, streams, deep = ((0, 1),) * _STREAMS, ((_CONTEXT, 1),) * _STREAMS, ((_CONTEXT, chunk),)
    samples: dict[Spans, list[float]] = defaultdict(list)
    for _ in range(rounds):
        for spans in (*(((0, size),) for size in sizes), fresh, streams, deep):
            samples[spans].append(timed(spans))
    took = {spans: median(seconds) for spans, seconds in samples.items()}

    per_sequence = max(took[fresh] - took[((0, _STREAMS),)], 0) / (_STREAMS - 1)
    per_cached = max(took[streams] - took[fresh], 0) / (_STREAMS * _CONTEXT)
    per_pair = max(took[deep] - took[((0, chunk),)], 0) / (chunk * _CONTEXT)
    rest = (took[((0, size),)] - per_sequence - (size > 1) * per_pair * size * size / 2 for size in sizes)
    table = list(zip(sizes, accumulate((max(seconds, 1e-6) for seconds in rest), max), strict=True))
    return Costs(by_tokens=table, per_sequence=per_sequence, per_cached=per_cached, per_pair=per_pair)
