"""A decoder as an embedding network. Its runner has no output layer, so that its logits are its last states."""

from collections.abc import Sequence
from itertools import accumulate, count, islice

import numpy as np

from headrace_worker.engine.interface import Passage
from headrace_worker.engine.models.passages import most_passages
from headrace_worker.engine.paged.runner import PAGE, ModelRunner, Span
from headrace_worker.engine.sampling.draw import Floats


class PoolingDecoder:
    def __init__(self, runner: ModelRunner, context: int, *, last_only: bool) -> None:
        """With `last_only`, the last layer is finished for each passage's last token alone."""
        self.name, self.step_tokens, self.progress = runner.name, runner.step_tokens, runner.progress
        self._runner, self._last_only = runner, last_only
        runner.allocate(max(context, self.step_tokens) // PAGE + most_passages(self.step_tokens))

    def states(self, passages: Sequence[Passage]) -> list[Floats]:
        """Run the passages together, or in several steps the one that is too long for one."""
        sizes = [-(-len(it.tokens) // PAGE) for it in passages]
        tables = [list(range(end - size, end)) for size, end in zip(sizes, accumulate(sizes), strict=True)]
        states: list[list[Floats]] = [[] for _ in passages]
        for start in range(0, max(len(it.tokens) for it in passages), self.step_tokens):
            spans, end = [], start + self.step_tokens
            for row, (passage, pages) in enumerate(zip(passages, tables, strict=True)):
                tokens = list(map(int, passage.tokens[start:end]))
                outputs = int(end >= len(passage.tokens)) if self._last_only else len(tokens)
                spans.append(Span(row, tokens, start, pages, outputs))
            step, numbers = self._runner.launch(spans), count()
            for own, span in zip(states, spans, strict=True):
                own += (step.logits(output).copy() for output in islice(numbers, span.outputs))
        return [np.stack(own) for own in states]
