"""What the paged engine asks of a forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from headrace_worker.engine.sampling.draw import Draw, Floats, draw

PAGE = 16  # tokens
EMBEDDED = -1  # in a span, the token of a position whose embedding is given


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int  # the position of the first
    pages: Sequence[int]  # the sequence's page table, which covers these tokens at least
    outputs: int  # logits are wanted for so many of the last tokens
    embeddings: Sequence[Floats] = ()  # one for each token that is EMBEDDED


class Logits(Protocol):
    """One row for each output, in the spans' order. They last until the model's next step."""

    def row(self, index: int) -> Floats:
        """On the host. The caller does not change it."""

    def draw(self, rows: Sequence[int], draws: Sequence[Draw]) -> list[int]:
        """As `noise.draw` does for each row, but where the logits are."""


class ModelRunner(Protocol):
    pages: int  # 0 until `allocate`
    page_bytes: int
    step_tokens: int  # the budget that suits this device
    name: str  # of the path in use, for logs and status
    layers: int
    layout: str  # equal where exported pages mean the same

    def allocate(self, pages: int) -> None:
        """Make the KV pool, once, before the first step."""

    def step(self, spans: Sequence[Span]) -> Logits:
        """In each layer all spans store their keys before any attends, since one may read what another writes."""

    def copy_page(self, source: int, target: int) -> None: ...

    def export_pages(self, pages: Sequence[int], layers: range) -> memoryview:
        """A copy, in bytes. This and the next two run on other threads, also during a step."""

    def import_pages(self, pages: Sequence[int], layers: range, data: bytes) -> None: ...

    def layers_since(self, mark: int) -> int:
        """How many layers have stored their keys, in the step that began when `progress` was at `mark`."""

    def free_caches(self) -> None:
        """Give back what memory it can. The pages' contents are no longer needed."""

    def progress(self) -> int:
        """Changes during a step; read from another thread."""

    def close(self) -> None: ...


class HostLogits:
    def __init__(self, rows: Floats) -> None:
        self._rows = rows

    def row(self, index: int) -> Floats:
        row: Floats = self._rows[index]
        return row

    def draw(self, rows: Sequence[int], draws: Sequence[Draw]) -> list[int]:
        return [draw(self._rows[row], how) for row, how in zip(rows, draws, strict=True)]
