"""Whisper's rules for which token may come next."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.messages import Logprob, Sampling
from headrace_worker.engine.sampling.draw import Floats

_LATEST_START = 50  # time stamps, or one second


class Rules:
    """Chooses what follows start-of-transcript: the language, the task, and then text between rising time stamps."""

    def __init__(self, config: Any, no_speech: int) -> None:
        self.end: int = config.eos_token_id
        self.languages: dict[str, int] = config.lang_to_id if getattr(config, "is_multilingual", False) else {}
        self._task = config.task_to_id["transcribe"] if self.languages else None
        self._zero: int = config.no_timestamps_token_id + 1
        self._no_speech = no_speech
        self._banned = list(config.suppress_tokens or ())

    def choose(self, logits: Floats, made: Sequence[int], sampling: Sampling, call: int) -> Logprob:
        """Choose the next token. `sampling.allowed` may limit the language.

        The first token's only alternative carries the logprob that nobody speaks.
        """
        top = [] if made else [(self._no_speech, float(logits[self._no_speech] - _log_sum(logits)))]
        if self.languages and not made:
            return Logprob(max(sampling.allowed or self.languages.values(), key=lambda it: logits[it]), 0.0, top)
        if self._task and len(made) == 1:
            return Logprob(self._task, 0.0, top)
        self._restrict(logits, made[2:] if self.languages else made)
        scores = logits
        if sampling.temperature:
            noise = np.random.default_rng([sampling.seed, call, len(made)]).gumbel(size=len(logits))
            scores = (logits + sampling.temperature * noise).astype(np.float32)
        token = int(scores.argmax())
        return Logprob(token, float(logits[token] - _log_sum(logits)), top)

    def _restrict(self, logits: Floats, made: Sequence[int]) -> None:
        zero = self._zero
        logits[self._banned] = logits[self.end + 1 : zero] = -np.inf
        if not made:
            logits[:zero] = logits[zero + _LATEST_START + 1 :] = -np.inf
            return
        latest = max(made)
        if made[-1] < zero:  # within a segment, which must have some length
            logits[zero : latest + 1] = -np.inf
        elif len(made) == 1 or made[-2] >= zero:  # a segment has begun
            logits[zero:] = -np.inf
        else:  # one has ended, so the next begins or all ends
            logits[: self.end] = logits[zero:latest] = -np.inf
        # A time stamp's probability is spread over many neighbouring ones, so they count together.
        if np.isfinite(logits[zero:]).any() and _log_sum(logits[zero:]) > logits[:zero].max():
            logits[:zero] = -np.inf


def _log_sum(logits: Floats) -> float:
    most = logits.max()
    return float(most + np.log(np.exp(logits - most).sum()))
