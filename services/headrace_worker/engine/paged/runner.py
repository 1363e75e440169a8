"""What the paged core asks of a back end: launch a forward pass, sample from it, and collect the tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from msgspec import Struct

from headrace.messages import Logprob
from headrace_worker.engine.sampling.draw import Draw, Floats, choose, draw

PAGE = 16  # tokens
EMBEDDED = -1  # in a span, the token of a position whose embedding is given

# An output of the step, how to choose a token from its logits, and the row whose latest token that becomes, if any.
Request = tuple[int, Draw, int | None]
Sampled = tuple[int, Logprob | None]


class Span(Struct, gc=False):
    """Consecutive tokens of one sequence. A runner reads it within `launch`, since its lists change afterwards."""

    row: int  # the sequence's, in the runner's tables
    tokens: Sequence[int]
    start: int  # the position of the first
    pages: Sequence[int]  # the sequence's page table; one list only ever grows, so a runner copies just what is new
    outputs: int  # logits are wanted for so many of the last tokens
    pending: bool = False  # the last token is a placeholder, which the runner fills with the row's latest token
    embeddings: Sequence[Floats] = ()  # one for each token that is EMBEDDED


class Step(Protocol):
    """A forward pass that was launched. Its outputs are numbered in the order of the spans."""

    def sample(self, requests: Sequence[Request]) -> None:
        """Queue these draws behind the forward pass. It may be called again, until the runner's next launch."""

    def collect(self) -> list[Sampled]:
        """Wait for the draws of the latest `sample`. The runner's next step may have been launched by then."""

    def logits(self, output: int) -> Floats:
        """Wait for these logits. The caller does not change them, and they last until the next launch."""


class ModelRunner(Protocol):
    """A model on one back end.

    Its calls, page transfers included, take effect in order, though perhaps after they have returned.
    """

    name: str  # of the path in use, for logs and status
    overlaps: bool  # it computes apart from the calling thread, and takes spans that are `pending`
    step_tokens: int  # the budget that suits this device
    pages: int  # 0 until `allocate`
    page_bytes: int
    layers: int
    layout: str  # equal where exported pages mean the same

    def allocate(self, pages: int) -> None:
        """Make the KV pool, once, before the first step."""

    def launch(self, spans: Sequence[Span]) -> Step:
        """Start a forward pass. In each layer all spans store their keys first, since one may read another's."""

    def copy_page(self, source: int, target: int) -> None: ...

    def export_pages(self, pages: Sequence[int], layers: range) -> memoryview:
        """Copy pages out, as bytes. This and the next two run on other threads, also during a step."""

    def import_pages(self, pages: Sequence[int], layers: range, data: bytes) -> None: ...

    def layers_since(self, mark: int) -> int:
        """How many layers have stored their keys, in the step that began when `progress` was at `mark`."""

    def free_caches(self) -> None:
        """Give back what memory it can. The pages' contents are no longer needed."""

    def progress(self) -> int:
        """A number that changes during a step. Another thread reads it."""

    def close(self) -> None: ...


class Proof(NamedTuple):
    """The result of a runner's checks at load: whether its output is independent of the batch."""

    fingerprint: str = ""  # of its code and hardware, if its bits do not depend on the batch
    reason: str = ""  # why a runner on CUDA has none
    fallback_reason: str = ""  # why it turned out slower than it could be


class HostStep:
    """A step that has already run. A subclass may keep its logits elsewhere, and draw from them there."""

    def __init__(self, logits: Floats) -> None:
        self._logits = logits

    def sample(self, requests: Sequence[Request]) -> None:
        simple = [request for request in requests if request[1].is_simple]
        drawn = iter(self.draw([it[0] for it in simple], [it[1] for it in simple]) if simple else ())
        self._sampled = [
            (next(drawn), None) if how.is_simple else choose(self.logits(output), how) for output, how, _ in requests
        ]

    def collect(self) -> list[Sampled]:
        return self._sampled

    def logits(self, output: int) -> Floats:
        logits: Floats = self._logits[output]
        return logits

    def draw(self, outputs: Sequence[int], draws: Sequence[Draw]) -> list[int]:
        """The tokens of draws that have no logits processors and need no logprobs."""
        return [draw(self.logits(output), how) for output, how in zip(outputs, draws, strict=True)]


@dataclass(slots=True)
class _Row:
    pages: Sequence[int]
    offset: int
    room: int
    copied: int = 0


class PageTables:
    """The page tables of a runner's sequences, in one array for its kernels. A step writes only the new pages."""

    def __init__(self, size: int = 4096) -> None:
        self.array = np.zeros(size, np.int32)
        self.changed: list[int] = []  # the indices that the latest update wrote
        self._rows: dict[int, _Row] = {}
        self._end = 0

    def update(self, spans: Sequence[Span]) -> list[int]:
        """Bring the spans' rows up to date, and return where each one's table starts."""
        offsets, self.changed = [], []
        for span in spans:
            row, length = self._rows.get(span.row), len(span.pages)
            if row is None or row.pages is not span.pages or row.room < length:
                if self._end + 2 * length > len(self.array):
                    return self._start_again(spans)
                row = self._rows[span.row] = _Row(span.pages, self._end, 2 * length)
                self._end += row.room
            if row.copied < length:
                self.array[row.offset + row.copied : row.offset + length] = span.pages[row.copied :]
                self.changed += range(row.offset + row.copied, row.offset + length)
                row.copied = length
            offsets.append(row.offset)
        return offsets

    def _start_again(self, spans: Sequence[Span]) -> list[int]:
        """Drop every row, which frees the room of those that have gone. At least half the array is then empty."""
        needed = 4 * sum(len(span.pages) for span in spans)
        if needed > len(self.array):
            self.array = np.zeros(needed, np.int32)
        self._rows, self._end = {}, 0
        return self.update(spans)
