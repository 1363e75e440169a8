"""Makes one vector of a passage's states. No sum goes through BLAS, whose order follows the machine's threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from headrace_worker.engine.sampling.draw import Floats

Transform = Callable[[Floats], Floats]


def _weighted_mean(states: Floats) -> Floats:
    weights = np.arange(1, len(states) + 1, dtype=np.float32)[:, None]
    mean: Floats = (states * weights).sum(0) / weights.sum()
    return mean


MODES: dict[str, Transform] = {  # by sentence-transformers' names, in the order in which it joins several
    "cls": lambda states: states[0],
    "max": lambda states: states.max(0),
    "mean": lambda states: states.sum(0) / len(states),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states: states[-1],
}
ACTIVATIONS: dict[str, Transform] = {"Identity": lambda it: it, "Tanh": np.tanh, "ReLU": lambda it: np.maximum(it, 0)}


def normalize(vector: Floats) -> Floats:
    unit: Floats = vector / max(float(np.square(vector).sum()) ** 0.5, 1e-12)
    return unit


@dataclass(frozen=True)
class Dense:
    weight: Floats
    bias: Floats | float = 0.0
    activation: str = "Identity"

    def __call__(self, vector: Floats) -> Floats:
        return ACTIVATIONS[self.activation]((self.weight * vector).sum(1) + self.bias)


@dataclass(frozen=True)
class Head:
    modes: tuple[str, ...]
    transforms: Sequence[Transform] = ()

    def __call__(self, states: Floats) -> Floats:
        vector = np.concatenate([MODES[mode](states) for mode in self.modes])
        for transform in self.transforms:
            vector = transform(vector)
        return vector
