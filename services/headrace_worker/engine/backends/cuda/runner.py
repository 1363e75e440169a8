"""The runner for CUDA. A step is one copy to the device, one graph and the draws, and the host waits for none."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from headrace_worker.engine.backends.cuda import graphs
from headrace_worker.engine.backends.cuda.attention import PagedAttention
from headrace_worker.engine.backends.cuda.batch import Batch, Inputs, StepShape, shapes_up_to, size_for
from headrace_worker.engine.backends.cuda.memory import Download, upload
from headrace_worker.engine.backends.cuda.sampler import DeviceSampler
from headrace_worker.engine.backends.torch.runner import export_pages, import_pages
from headrace_worker.engine.interface import one_line
from headrace_worker.engine.paged.runner import Request, Sampled, Span, Step
from headrace_worker.engine.sampling.draw import Floats

log = logging.getLogger(__name__)

STEP_TOKENS = 2048
CHECK_TOKENS, CHECK_PAGES = 384, 22  # every runner has room for so many, which the checks at load take


def room_for(step_tokens: int) -> int:
    """The rows that a runner's buffers need."""
    return size_for(max(step_tokens, CHECK_TOKENS))


class ForwardPass(Protocol):
    name: str
    vocab_size: int
    logit_columns: int  # with padding
    attention: PagedAttention
    given: Tensor  # a step's tokens that are EMBEDDED find their embeddings in their own rows of this

    def forward(self, inputs: Inputs, logits: Tensor) -> None:
        """Queue the pass. Its launches follow from the sizes of the inputs alone, and it reads none on the host."""


class CudaRunner:
    overlaps = True

    def __init__(self, model: ForwardPass, step_tokens: int = STEP_TOKENS) -> None:
        attention, room = model.attention, room_for(step_tokens)
        self.model, self.name, self.step_tokens, self.device = model, model.name, step_tokens, attention.device
        self.pages, self.layers = 0, len(attention.layers)
        page_shapes = [shape for layer in attention.layers for shape in layer.pages]
        self.page_bytes = sum(map(math.prod, page_shapes)) * attention.dtype.itemsize
        self.layout = repr((attention.dtype, page_shapes))
        self.fallback_reason = ""  # why it has no graphs
        self.sampler = DeviceSampler(model.vocab_size, self.device)
        self._batch = Batch(room, attention.tile_tokens, self.device)
        self._logits = torch.empty(room, model.logit_columns, dtype=attention.dtype, device=self.device)
        self._graphs: dict[StepShape, graphs.Work] = {}
        self._layers_queued = 0

    def allocate(self, pages: int) -> None:
        self._graphs = {}
        self.model.attention.allocate(max(pages, CHECK_PAGES))
        self.pages = pages

    def launch(self, spans: Sequence[Span]) -> Step:
        with torch.cuda.device_of(self._logits):  # Triton launches on the thread's current device
            tables = self._batch.tables
            shape, embedded = self._batch.stage(spans, self.sampler.latest)
            if self._graphs and self._batch.tables is not tables:  # they hold the address of the old ones
                self.capture()
                self._batch.stage(spans, self.sampler.latest)
            if embedded:
                self._give(embedded, np.stack([row for span in spans for row in span.embeddings]))
            self._graphs.get(shape, partial(self._forward, shape))()
        self._layers_queued += self.layers
        return DeviceStep(self.sampler, self._logits[:, : self.model.vocab_size])

    def copy_page(self, source: int, target: int) -> None:
        self.model.attention.copy_page(source, target)

    def export_pages(self, pages: Sequence[int], layers: range) -> memoryview:
        return export_pages(self.model.attention.pools, pages, layers)

    def import_pages(self, pages: Sequence[int], layers: range, data: bytes) -> None:
        import_pages(self.model.attention.pools, pages, layers, data)

    def layers_since(self, mark: int) -> int:
        """Count the layers that are queued, since an export queues behind them."""
        return min(self._layers_queued - mark, self.layers)

    def free_caches(self) -> None:
        """Raises if a kernel has faulted. CUDA is then lost to this process, and the jobs are not to blame."""
        Download([], self.device).wait()
        torch.cuda.empty_cache()

    def progress(self) -> int:
        return self._layers_queued

    def close(self) -> None:
        self._graphs = {}
        self.model.attention.free()
        torch.cuda.empty_cache()

    def discard_graphs(self, reason: str) -> None:
        log.warning("steps run without CUDA graphs, since %s", reason)
        self._graphs, self.name, self.fallback_reason = {}, self.model.name, reason

    def capture(self) -> None:
        """Capture a graph of every shape. The largest goes first, and the others fit in its memory."""
        with torch.cuda.device_of(self._logits):
            self._graphs, pool = {}, graphs.new_pool()
            try:
                for shape in shapes_up_to(self.step_tokens):
                    self._batch.stage_padding(shape, self.sampler.latest)
                    self._graphs[shape] = graphs.capture(partial(self._forward, shape), pool)
            except Exception as error:
                self.discard_graphs(f"a step could not be captured ({one_line(error)})")
            else:
                self.name = f"{self.model.name} with CUDA graphs"

    def _give(self, rows: Sequence[int], embeddings: Floats) -> None:
        given = self.model.given[:, : embeddings.shape[1]]
        given[upload(np.array(rows), self.device)] = upload(embeddings, self.device).to(given.dtype)

    def _forward(self, shape: StepShape) -> None:
        self.model.forward(self._batch.inputs(shape), self._logits[: shape.outputs])


class DeviceStep:
    def __init__(self, sampler: DeviceSampler, logits: Tensor) -> None:
        self._sampler, self._logits = sampler, logits

    def sample(self, requests: Sequence[Request]) -> None:
        with torch.cuda.device_of(self._logits):
            self._requests, self._download = requests, self._sampler.queue(self._logits, requests)

    def collect(self) -> list[Sampled]:
        return self._sampler.read(self._download, self._requests)

    def logits(self, output: int) -> Floats:
        return self._logits[output].float().cpu().numpy()
