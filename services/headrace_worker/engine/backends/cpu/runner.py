"""The Llama family on the CPU kernels."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from headrace_worker.engine.backends.cpu.cache import Cache, page_bytes
from headrace_worker.engine.backends.cpu.compiler import source_digest
from headrace_worker.engine.backends.cpu.forward import Forward
from headrace_worker.engine.backends.cpu.kernels.target import Target, targets
from headrace_worker.engine.backends.cpu.team import team_for
from headrace_worker.engine.backends.cpu.tower import CpuTower
from headrace_worker.engine.backends.cpu.weights import Weights
from headrace_worker.engine.models.config import LlamaShape, VisionShape
from headrace_worker.engine.models.precision import Precision
from headrace_worker.engine.models.weights import WeightFiles
from headrace_worker.engine.paged.runner import EMBEDDED, PageTables, Span, Step
from headrace_worker.engine.sampling.draw import Floats

_TILE = 12  # tokens that attend together


def fingerprint_of(precision: Precision, target: Target) -> str:
    return f"{precision.name}-{source_digest()}-{target.name}-numpy{np.__version__}"


class CpuRunner:
    overlaps = False  # the kernels need every core, the calling thread's too
    step_tokens = 128

    def __init__(
        self,
        shape: LlamaShape,
        files: WeightFiles,
        *,
        precision: Precision,
        threads: int,
        cache_dir: Path,
        target: Target | None = None,
    ) -> None:
        target = target or targets()[0]
        self.name = f"CPU kernels, {target.name}, {precision.bits}-bit weights"
        self.fingerprint = fingerprint_of(precision, target)
        self.pages = 0
        self.page_bytes = page_bytes(shape)
        self.layers, self.layout = len(shape.windows), self.fingerprint
        self._shape, self._files = shape, files
        self._team = team_for(target, threads, cache_dir)
        self._weights = Weights(shape, files, self._team, precision)
        self._forward: Forward | None = None
        self._tables = PageTables()

    def tower(self, shape: VisionShape) -> CpuTower:
        """Load the model's vision tower from the same files, to run on the same threads."""
        return CpuTower(shape, self._files, self._team)

    def allocate(self, pages: int) -> None:
        self.pages = pages
        self._cache = Cache(self._shape, pages, self._team)

    def launch(self, spans: Sequence[Span]) -> Step:
        """Run the step. The tokens whose logits are wanted come first, so that the last layer can skip the rest."""
        rows, tiles = array("i"), array("i")  # each row's token, position and page table; each tile's rows
        given: list[tuple[int, Floats]] = []  # rows and their embeddings

        def add(span: Span, first: int, end: int, table: int) -> None:
            for start in range(first, end, _TILE):
                tiles.extend((len(rows) // 3 + start - first, min(_TILE, end - start)))
            if span.embeddings:
                places = (at for at, token in enumerate(span.tokens) if token == EMBEDDED)
                pairs = zip(places, span.embeddings, strict=True)
                given.extend((len(rows) // 3 + at - first, row) for at, row in pairs if first <= at < end)
            for at in range(first, end):
                rows.extend((span.tokens[at], span.start + at, table))

        rest = []
        for span, table in zip(spans, self._tables.update(spans), strict=True):
            silent = len(span.tokens) - span.outputs
            add(span, silent, len(span.tokens), table)
            if silent:
                rest.append((span, 0, silent, table))
        outputs, output_tiles = len(rows) // 3, len(tiles) // 2
        for part in rest:
            add(*part)

        count = len(rows) // 3
        self._cache.cover(max(rows[1::3]) + 1)
        if self._forward is None or self._forward.rows < count:
            self._forward = Forward(self._shape, self._weights, self._cache, self._team, max(2 * count, 256))
        for row, embedding in given:
            self._forward.stream.floats[row, : len(embedding)] = embedding
        lists = (rows.buffer_info()[0], tiles.buffer_info()[0], self._tables.array.ctypes.data)
        self._team.run(self._forward.program, count, outputs, len(tiles) // 2, output_tiles, *lists)
        return self._forward.logits

    def copy_page(self, source: int, target: int) -> None:
        self._cache.copy(source, target)

    def export_pages(self, pages: Sequence[int], layers: range) -> memoryview:
        return self._cache.slab(layers)[list(pages)].reshape(-1).data

    def import_pages(self, pages: Sequence[int], layers: range, data: bytes) -> None:
        self._cache.slab(layers)[list(pages)] = np.frombuffer(data, np.uint8).reshape(len(pages), -1)

    def layers_since(self, mark: int) -> int:
        forward = self._forward
        return bisect_right(forward.layer_ends, self.progress() - mark) if forward else 0

    def free_caches(self) -> None:
        self._forward = None
        self._cache.discard()

    def progress(self) -> int:
        return self._team.progress

    def close(self) -> None:
        if self.pages:
            self.free_caches()
