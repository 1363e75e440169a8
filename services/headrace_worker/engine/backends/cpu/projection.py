"""Buffers of rows, and the ops of a linear layer from one to another."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace_worker.engine.backends.cpu.kernels.fixed import GROUP, quantise
from headrace_worker.engine.backends.cpu.kernels.ir import LANES
from headrace_worker.engine.backends.cpu.kernels.linear import Ending, linear
from headrace_worker.engine.backends.cpu.kernels.ops import Batch, Op
from headrace_worker.engine.backends.cpu.memory import Block
from headrace_worker.engine.backends.cpu.weights import Matrix


class Place(NamedTuple):
    address: int
    pitch: int


class Rows:
    def __init__(self, rows: int, width: int) -> None:
        self.pitch = width * 4 + 64  # not a power of two, or a tile's rows would share one set of the cache
        self.block = Block(rows * self.pitch)
        self.floats: NDArray[np.float32] = self.block.floats.reshape(rows, -1)

    def at(self, row: int = 0) -> Place:
        return Place(self.block.address + row * self.pitch, self.pitch)


class Projection:
    """For up to `rows` rows of up to `widest` columns. `ones` is the address of so many ones."""

    def __init__(self, rows: int, widest: int, ones: int, norm_size: int = 0, norm_eps: float = 0) -> None:
        self._integers, self._units = Block((rows + 1) * widest * 2), Block(rows * 4)
        self._ones, self._norm_size, self._norm_eps = ones, norm_size, float(norm_eps)

    def ops(self, rows: Batch, source: Place, matrix: Matrix, ending: Ending, out: Place, gains: int = 0) -> list[Op]:
        """With `gains`, behind an RMSNorm."""
        half = matrix.rows // LANES // 2
        return [
            quantise.op(
                rows,
                source=source.address,
                pitch=source.pitch,
                width=matrix.width,
                gains=gains or self._ones,
                norm=self._norm_size if gains else 0,
                eps=self._norm_eps,
                out=self._integers.address,
                units=self._units.address,
            ),
            linear.op(
                rows,
                cap=1,
                each=half,
                weights=matrix.strips,
                weight_units=matrix.units,
                bias=matrix.bias,
                half=half,
                groups=matrix.width // GROUP,
                eight_bit=matrix.eight_bit,
                inputs=self._integers.address,
                input_units=self._units.address,
                ending=ending,
                out=out.address,
                pitch=out.pitch,
            ),
        ]
