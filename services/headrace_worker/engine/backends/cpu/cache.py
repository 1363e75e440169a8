"""What grows with the context: the KV pages, the rotary angles and attention's scratch space."""

import numpy as np
from numpy.typing import NDArray

from headrace_worker.engine.backends.cpu.kernels.attention import attend, rotate_and_store, scratch_bytes
from headrace_worker.engine.backends.cpu.kernels.ops import Batch, Op
from headrace_worker.engine.backends.cpu.team import Block, Team
from headrace_worker.engine.backends.cpu.weights import Place, heads_axis
from headrace_worker.engine.models.config import LlamaShape
from headrace_worker.engine.paged.runner import PAGE

_ANGLES_AT_ONCE = 512  # positions


def page_bytes(shape: LlamaShape) -> int:
    """Pad a page to an odd multiple of 4 KB, so that one head's part of many pages spreads over the CPU's cache."""
    return (-(-len(shape.windows) * _layer_bytes(shape) // 4096) | 1) * 4096


def _layer_bytes(shape: LlamaShape) -> int:
    return heads_axis(shape, shape.kv_heads).padded * PAGE * 4


class Cache:
    def __init__(self, shape: LlamaShape, pages: int, team: Team) -> None:
        self.width = heads_axis(shape, 1).padded
        self.page_bytes = page_bytes(shape)
        self._scratch_pitch = scratch_bytes(team.target, self.width, pages)
        self._scratch = Block(team.threads * self._scratch_pitch)
        self._angles = Block((pages * PAGE + _ANGLES_AT_ONCE) * self.width * 4)
        self._shape = shape
        self._pages = Block(pages * self.page_bytes)
        self._positions = 0

    def store_op(self, layer: int, qkv: Place, gains: int = 0) -> Op:
        """Make the op that rotates queries and keys, and stores keys and values. With `gains`, heads have a norm."""
        shape = self._shape
        return rotate_and_store.op(
            Batch.ROWS,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            gains=gains,
            eps=float(shape.norm_eps),
            angles=self._angles.address,
            **self._addresses(layer, qkv),
        )

    def attend_op(self, layer: int, tiles: Batch, qkv: Place, out: Place, causal: bool = True) -> Op:
        """Make the op that attends to a layer's keys."""
        shape = self._shape
        return attend.op(
            tiles,
            each=shape.kv_heads,
            group=shape.heads // shape.kv_heads,
            scale=shape.head_dim**-0.5,
            window=shape.windows[layer] or 2**30,
            causal=causal,
            scratch=self._scratch.address,
            scratch_pitch=self._scratch_pitch,
            out=out.address,
            out_pitch=out.pitch,
            **self._addresses(layer, qkv),
        )

    def _addresses(self, layer: int, qkv: Place) -> dict[str, int]:
        pages, size = self._pages.address + layer * _layer_bytes(self._shape), self.page_bytes
        return {"qkv": qkv.address, "pitch": qkv.pitch, "width": self.width, "cache": pages, "page_bytes": size}

    def copy(self, source: int, target: int) -> None:
        pages, size = self._pages.bytes.data, self.page_bytes
        pages[target * size : (target + 1) * size] = pages[source * size : (source + 1) * size]

    def slab(self, layers: range) -> NDArray[np.uint8]:
        """These layers' bytes, a row for each page."""
        size = _layer_bytes(self._shape)
        return self._pages.bytes.reshape(-1, self.page_bytes)[:, layers.start * size : layers.stop * size]

    def discard(self) -> None:
        self._pages.discard()
        self._scratch.discard()

    def cover(self, positions: int) -> None:
        """Compute the rotary angles for so many positions, in float32 as transformers does."""
        while self._positions < positions:
            start, self._positions = self._positions, self._positions + _ANGLES_AT_ONCE
            frequencies = np.array(self._shape.inv_freq, np.float32)
            angles = np.outer(np.arange(start, self._positions, dtype=np.float32), frequencies).astype(np.float64)
            table = self._angles.floats.reshape(-1, 2, self.width // 2)[start : self._positions, :, : len(frequencies)]
            table[:] = np.stack([np.cos(angles), np.sin(angles)], axis=1) * self._shape.rope_scale
