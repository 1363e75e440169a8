"""What a step costs, as measured."""

import time

from headrace_worker.engine.paged.runner import PAGE, ModelRunner, Span

_FEW = 8  # tokens; up to here a step's time is mostly that of reading the weights
_MEMORY = 16  # steps


class StepCost:
    """In seconds: `floor` for reading the weights, and `per_token` for each token's arithmetic."""

    def __init__(self, floor: float, per_token: float) -> None:
        self.floor = floor
        self.per_token = per_token

    @classmethod
    def measure(cls, model: ModelRunner) -> "StepCost":
        """By trial steps, which also warm the model. Its pages must not be in use yet."""

        def trial(tokens: int) -> float:
            start = time.perf_counter()
            model.step([Span([0] * tokens, 0, range(-(-tokens // PAGE)), 1)]).row(0)
            return time.perf_counter() - start

        many = min(2, model.pages) * PAGE
        slow, quick = min(trial(many), trial(many)), min(trial(1), trial(1))
        return cls(quick, max(slow - quick, quick / 1000) / many)

    def of(self, tokens: int) -> float:
        return self.floor + self.per_token * tokens

    def observe(self, tokens: int, seconds: float) -> None:
        error = (min(seconds, 2 * self.of(tokens)) - self.of(tokens)) / _MEMORY  # one stall must not count for much
        if tokens <= _FEW:
            self.floor = max(self.floor + error, self.floor / 2)
        else:
            self.per_token = max(self.per_token + error / tokens, self.per_token / 2)
