"""The portable model with our kernels in the place of its attention and sampling."""

import logging
from collections.abc import Sequence

import torch

from headrace_worker.engine.backends.cuda.attention import DeviceTables, PromptAttention
from headrace_worker.engine.backends.cuda.graphs import DecodeSteps
from headrace_worker.engine.backends.cuda.sampling import DeviceStep
from headrace_worker.engine.backends.parity import PAGES, disagreement, parity_logits, sample_sequences
from headrace_worker.engine.backends.torch.runner import TorchRunner
from headrace_worker.engine.interface import Unfit, one_line
from headrace_worker.engine.paged.runner import Span, Step

log = logging.getLogger(__name__)

_REPLAY_TOLERANCE = 0.05  # a replay runs the very kernels that it captured, so it should differ by nothing


class CudaRunner:
    overlaps = False

    def __init__(self, portable: TorchRunner) -> None:
        self.name = "triton"
        self.pages = 0
        self.page_bytes = portable.page_bytes
        self.step_tokens = portable.step_tokens
        self.layers, self.layout = portable.layers, portable.layout
        self._portable = portable
        self._here = portable.samples[0].key  # Triton launches on the thread's current device, which must be this one's
        self._tables = DeviceTables(portable.device)
        self._decodes: DecodeSteps | None = None

    def allocate(self, pages: int) -> None:
        self.pages = pages
        scratch_page = max(pages, PAGES)
        self._portable.allocate(scratch_page + 1)
        self._decodes = DecodeSteps(self._portable, self._tables, scratch_page)
        if self._here.is_cuda:
            with torch.cuda.device_of(self._here):
                self._capture(self._decodes)

    def launch(self, spans: Sequence[Span]) -> Step:
        assert self._decodes
        with torch.cuda.device_of(self._here):
            if self._decodes.fits(spans):
                step = self._decodes.launch(spans)
            else:
                rows = self._portable.forward(self._portable.upload(spans), PromptAttention(spans, self._tables))
                step = DeviceStep(rows, range(len(rows)))
            if self._here.is_cuda:
                torch.cuda.synchronize()  # speculation plans by how long steps take
        return step

    def copy_page(self, source: int, target: int) -> None:
        self._portable.copy_page(source, target)

    def export_pages(self, pages: Sequence[int], layers: range) -> memoryview:
        return self._portable.export_pages(pages, layers)

    def import_pages(self, pages: Sequence[int], layers: range, data: bytes) -> None:
        self._portable.import_pages(pages, layers, data)

    def layers_since(self, mark: int) -> int:
        return self._portable.layers_since(mark)

    def free_caches(self) -> None:
        torch.cuda.empty_cache()

    def progress(self) -> int:
        return self._portable.progress()

    def close(self) -> None:
        self._decodes = None
        self._portable.close()

    def _capture(self, decodes: DecodeSteps) -> None:
        sequences = sample_sequences(self._portable.vocab_size)
        expected = parity_logits(self, sequences)
        try:
            decodes.capture()
            error = disagreement(parity_logits(self, sequences), expected)
            if not error <= _REPLAY_TOLERANCE:
                raise Unfit(f"replayed logits differ by {error:.2g} of their spread")
            self.name = "triton with CUDA graphs"
        except Exception as error:
            decodes.discard_graphs()
            log.warning("decode steps run without CUDA graphs: %s", one_line(error))
