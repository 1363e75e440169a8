"""What grows with the context: the KV pages, the rotary angles and attention's scratch space."""

import numpy as np
from numpy.typing import NDArray

from headrace_worker.engine.backends.cpu.kernels.attention import scratch_bytes
from headrace_worker.engine.backends.cpu.memory import Block
from headrace_worker.engine.backends.cpu.team import Team
from headrace_worker.engine.backends.cpu.weights import heads_axis
from headrace_worker.engine.models.config import LlamaShape
from headrace_worker.engine.paged.runner import PAGE

_ANGLES_AT_ONCE = 512  # positions


def page_bytes(shape: LlamaShape) -> int:
    """An odd number of 4 KB, so that one head's part of many pages spreads over the processor's cache."""
    return (-(-len(shape.windows) * _layer_bytes(shape) // 4096) | 1) * 4096


def _layer_bytes(shape: LlamaShape) -> int:
    return heads_axis(shape, shape.kv_heads).padded * PAGE * 4


class Cache:
    def __init__(self, shape: LlamaShape, pages: int, team: Team) -> None:
        self.width = heads_axis(shape, 1).padded
        self.page_bytes = page_bytes(shape)
        self.scratch_pitch = scratch_bytes(team.target, self.width, pages)
        self.scratch = Block(team.threads * self.scratch_pitch)
        self.angles = Block((pages * PAGE + _ANGLES_AT_ONCE) * self.width * 4)
        self._shape = shape
        self._pages = Block(pages * self.page_bytes)
        self._positions = 0

    def layer(self, index: int) -> int:
        return self._pages.address + index * _layer_bytes(self._shape)

    def copy(self, source: int, target: int) -> None:
        pages, size = self._pages.bytes.data, self.page_bytes
        pages[target * size : (target + 1) * size] = pages[source * size : (source + 1) * size]

    def slab(self, layers: range) -> NDArray[np.uint8]:
        """These layers' bytes, a row for each page."""
        size = _layer_bytes(self._shape)
        return self._pages.bytes.reshape(-1, self.page_bytes)[:, layers.start * size : layers.stop * size]

    def discard(self) -> None:
        self._pages.discard()
        self.scratch.discard()

    def cover(self, positions: int) -> None:
        """Work out the angles that far, in float32 as transformers does."""
        while self._positions < positions:
            start, self._positions = self._positions, self._positions + _ANGLES_AT_ONCE
            frequencies = np.array(self._shape.inv_freq, np.float32)
            angles = np.outer(np.arange(start, self._positions, dtype=np.float32), frequencies).astype(np.float64)
            table = self.angles.floats.reshape(-1, 2, self.width // 2)[start : self._positions, :, : len(frequencies)]
            table[:] = np.stack([np.cos(angles), np.sin(angles)], axis=1) * self._shape.rope_scale
