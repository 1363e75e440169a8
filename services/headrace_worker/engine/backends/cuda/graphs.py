"""Decode steps in fixed sizes, at fixed addresses, so that each size can be replayed as one CUDA graph."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from headrace_worker.engine.backends.cuda.attention import DecodeAttention, DeviceTables, cut
from headrace_worker.engine.backends.cuda.sampling import DeviceStep
from headrace_worker.engine.backends.torch.runner import Packed, TorchRunner, pack
from headrace_worker.engine.paged.runner import Span

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # tokens
_LONGEST_SPAN = 16  # a token and the draft tokens behind it
_MOST = SIZES[-1]


class DecodeSteps:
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
