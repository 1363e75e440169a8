"""The portable model with our kernels for its attention and sampling: their check at load, and CUDA graphs."""

import logging
import random
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from headrace_worker.engine.backends.cuda.attention import DecodeAttention, DeviceTables, PromptAttention, cut
from headrace_worker.engine.backends.cuda.sampling import DeviceStep
from headrace_worker.engine.backends.parity import PAGES, disagreement, parity_logits, sample_sequences
from headrace_worker.engine.backends.torch.attention import TorchAttention
from headrace_worker.engine.backends.torch.runner import LayerSample, Packed, TorchRunner, pack
from headrace_worker.engine.interface import Unfit, one_line
from headrace_worker.engine.paged.runner import PAGE, Span, Step
from headrace_worker.engine.sampling.draw import Draw, draw, key_for

log = logging.getLogger(__name__)

_REPLAY_TOLERANCE = 0.05  # a replay runs the very kernels that it captured, so it should differ by nothing

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # tokens
_LONGEST_SPAN = 16  # a token and the draft tokens behind it
_MOST = SIZES[-1]

TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # of the largest value in the output

# The start and the length of each span.
_PROMPTS = ((0, 37), (150, 1), (70, 20), (0, 1))
_DECODES = ((150, 1), (0, 1), (63, 2))
_SHORT_WINDOW = 50
_CUT_OFFS = ((0, 1.0, 0.0), (20, 1.0, 0.0), (0, 0.8, 0.0), (50, 0.9, 0.05))  # top-k, top-p and min-p


class DecodeSteps:
    """Decode steps in fixed sizes, at fixed addresses, so that each size can be replayed as one CUDA graph."""

    def __init__(self, model: TorchRunner, tables: DeviceTables, scratch_page: int) -> None:
        """The padding writes its keys to `scratch_page`, which no sequence holds."""
        self._model, self._tables = model, tables
        self._padding = Span(-1, [0], 0, [scratch_page], 0)
        # The tokens, the positions and the slots, and then four numbers for each tile.
        self._inputs = torch.zeros(7 * _MOST, dtype=torch.int64, device=model.device)
        self._every = torch.arange(_MOST, device=model.device)
        self._replays: dict[int, Callable[[], Tensor]] = {}
        self._captured_tables = tables.tensor

    def fits(self, spans: Sequence[Span]) -> bool:
        lengths = [len(span.tokens) for span in spans]
        return max(lengths) <= _LONGEST_SPAN and sum(lengths) <= _MOST and not any(span.embeddings for span in spans)

    def launch(self, spans: Sequence[Span]) -> DeviceStep:
        size = SIZES[bisect_left(SIZES, sum(len(span.tokens) for span in spans))]
        outputs = self._stage(spans, size)
        replayable = self._replays and self._tables.tensor is self._captured_tables
        return DeviceStep(self._replays[size]() if replayable else self._forward(size), outputs)

    def capture(self) -> None:
        """Capture a graph of each size. If that raises, every size goes on running uncaptured."""
        replays: dict[int, Callable[[], Tensor]] = {}
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        for size in reversed(SIZES):  # the smaller ones fit in the memory of the largest
            self._stage([], size)
            self._forward(size)  # compiles the kernels
            self._forward_without_waiting(size)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                logits = self._forward(size)
            replays[size] = partial(_replay, graph, logits)
        self._replays = replays

    def discard_graphs(self) -> None:
        self._replays = {}

    def _stage(self, spans: Sequence[Span], size: int) -> list[int]:
        """Send the step to the device in one copy. Returns the rows whose logits are wanted."""
        padding = size - sum(len(span.tokens) for span in spans)
        padded = [*spans, *[self._padding] * padding]
        *fields, outputs = pack(padded)
        staged = np.zeros(len(self._inputs), np.int64)
        staged[: 3 * _MOST].reshape(3, _MOST)[:, :size] = fields
        staged[3 * _MOST : 3 * _MOST + 4 * size] = cut(padded, self._tables.update(padded), 1)
        self._inputs.copy_(torch.from_numpy(staged))
        return outputs

    def _forward(self, size: int) -> Tensor:
        tokens, positions, slots = self._inputs[: 3 * _MOST].view(3, _MOST)[:, :size]
        attention = DecodeAttention(self._inputs[3 * _MOST : 3 * _MOST + 4 * size], self._tables.tensor)
        return self._model.forward(Packed(tokens, positions, slots, self._every[:size]), attention)

    def _forward_without_waiting(self, size: int) -> None:
        """Raise, ahead of a capture, if the model reads a result on the host as some expert routers do."""
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            self._forward(size)
        finally:
            torch.cuda.set_sync_debug_mode(mode)


def _replay(graph: torch.cuda.CUDAGraph, logits: Tensor) -> Tensor:
    graph.replay()
    return logits


class CudaRunner:
    overlaps = False

    def __init__(self, portable: TorchRunner) -> None:
        self.name = "triton"
        self.pages = 0
        self.page_bytes = portable.page_bytes
        self.step_tokens = portable.step_tokens
        self.layers, self.layout = portable.layers, portable.layout
        # The portable runner holds the pages and runs the layers, so these need no kernels of ours.
        self.copy_page, self.progress, self.layers_since = portable.copy_page, portable.progress, portable.layers_since
        self.export_pages, self.import_pages = portable.export_pages, portable.import_pages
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

    def free_caches(self) -> None:
        torch.cuda.empty_cache()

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


def check_kernels(model: TorchRunner) -> None:
    """Compare the kernels with their references, on this device and at this model's shapes. Raises if one fails."""
    kinds = {(*(entry.shape for entry in sample[:3]), sample.layer): sample for sample in model.samples}
    with torch.cuda.device_of(model.samples[0].key):
        for sample in kinds.values():
            shrunk = sample.layer._replace(window=min(sample.layer.window, _SHORT_WINDOW))
            for layer in {sample.layer, shrunk}:
                error = attention_error(sample._replace(layer=layer))
                if not error <= TOLERANCE[sample.key.dtype]:
                    raise Unfit(f"the attention kernel differs from the reference by {error:.2g}")
        _check_sampling(model.vocab_size, model.samples[0].key)


def attention_error(sample: LayerSample) -> float:
    """The worse of a step with prompts and a step of decodes, against float32 on random keys."""
    errors = []
    for extents in (_PROMPTS, _DECODES):
        spans, query, keys, values = _random_step(sample, extents)
        tables = DeviceTables(query.device)
        tiles = torch.from_numpy(cut(spans, tables.update(spans), 1)).to(query.device)
        attention = PromptAttention(spans, tables) if extents is _PROMPTS else DecodeAttention(tiles, tables.tensor)
        found = attention(query, keys, values, sample.layer)
        expected = TorchAttention(spans, query.device)(query.float(), keys.float(), values.float(), sample.layer)
        errors.append((found - expected).abs().max() / expected.abs().max())
    return float(torch.stack(errors).max())


def _random_step(sample: LayerSample, extents: Sequence[tuple[int, int]]) -> tuple[list[Span], Tensor, Tensor, Tensor]:
    """Pages are out of order, and the slots that no sequence has written hold NaN."""
    generator = torch.Generator().manual_seed(0)
    counts = [(start + length) // PAGE + 1 for start, length in extents]
    pages = random.Random(0).sample(range(sum(counts)), sum(counts))
    spans = [
        Span(row, [0] * length, start, [pages.pop() for _ in range(count)], 0)
        for row, ((start, length), count) in enumerate(zip(extents, counts, strict=True))
    ]
    _, _, written, _ = pack([Span(0, [0] * (span.start + len(span.tokens)), 0, span.pages, 0) for span in spans])

    def pool(entry: Tensor) -> Tensor:
        slots = torch.full((sum(counts) * PAGE, *entry.shape), torch.nan)
        slots[written] = torch.randn(len(written), *entry.shape, generator=generator)
        return slots.to(entry)

    query = torch.randn(sum(length for _, length in extents), *sample.query.shape, generator=generator)
    query *= 2 / (sample.layer.scale * query.shape[-1] ** 0.5)  # scores with a spread of 2, whatever the scale
    return spans, query.to(sample.query), pool(sample.key), pool(sample.value)


def _check_sampling(vocab_size: int, like: Tensor) -> None:
    draws = [Draw(key_for(0, 0, 0, at), 0.8, *cut_offs) for at, cut_offs in enumerate(_CUT_OFFS * 4)]
    rows = range(len(draws))
    step = DeviceStep(
        (3 * torch.randn(len(rows), vocab_size, generator=torch.Generator().manual_seed(0))).to(like), rows
    )
    wrong = sum(token != draw(step.logits(row), draws[row]) for row, token in enumerate(step.draw(rows, draws)))
    if wrong > 1:  # rounding may turn one close draw
        raise Unfit(f"the sampling kernel differs from the reference in {wrong} of {len(rows)} draws")
