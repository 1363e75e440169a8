"""What a custom task's journal holds of each call. It is stored, and the plain install reads it, so it stands apart."""

from dataclasses import dataclass
from typing import Literal

CallKind = Literal["completion", "chat", "embedding", "rerank", "step", "text", "progress"]


@dataclass(frozen=True)
class CallRecord:
    """One use of a task's context. With neither `value` nor `error`, the call has begun and not ended."""

    path: str  # its place in the task, such as "2.0.1"; see `headrace.tasks.replay`
    kind: CallKind
    name: str  # a step's, or else the method's
    digest: str  # of its arguments
    value: str | None = None  # JSON
    error: str | None = None

    @property
    def ended(self) -> bool:
        return self.value is not None or self.error is not None
