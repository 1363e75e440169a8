"""A checkpoint's weights, padded and packed for the kernels, and the ops that multiply buffers of rows by them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace_worker.engine.backends.cpu.kernels.fixed import GROUP, GROUP_BYTES, embed, layer_norm, pack, quantise
from headrace_worker.engine.backends.cpu.kernels.four_bit import embed_codes, pack_strip, quantise_groups
from headrace_worker.engine.backends.cpu.kernels.ir import LANES
from headrace_worker.engine.backends.cpu.kernels.linear import Ending, linear
from headrace_worker.engine.backends.cpu.kernels.ops import Batch, Op
from headrace_worker.engine.backends.cpu.team import Block, Program, Team
from headrace_worker.engine.models.config import LlamaShape
from headrace_worker.engine.models.precision import Precision
from headrace_worker.engine.models.weights import StorageFormat, WeightFiles

_WEIGHTS_AT_ONCE = 1 << 20  # bounds what is mapped, dequantized or padded at a time


class Axis(NamedTuple):
    """`parts` runs of `size` numbers, each padded with zeros to a multiple of `unit`."""

    size: int
    parts: int = 1
    unit: int = GROUP

    @property
    def stored(self) -> int:
        return self.size * self.parts

    @property
    def padded(self) -> int:
        return (self.size + -self.size % self.unit) * self.parts

    def pad(self, values: NDArray[Any], axis: int = 0) -> NDArray[Any]:
        if self.padded == self.stored:
            return values
        result = np.zeros((*values.shape[:axis], self.padded, *values.shape[axis + 1 :]), values.dtype)
        index = np.arange(self.stored)
        np.moveaxis(result, axis, 0)[index // self.size * (self.padded // self.parts) + index % self.size] = (
            np.moveaxis(values, axis, 0)
        )
        return result


def heads_axis(shape: LlamaShape, heads: int) -> Axis:
    """Lay out attention heads so that the two halves of each, which RoPE rotates together, are whole vectors."""
    return Axis(shape.head_dim // 2, 2 * heads, LANES)


@dataclass(frozen=True)
class Matrix:
    rows: int
    width: int
    bits: int
    strips: int  # an address, like the next two
    units: int
    bias: int


class Norm(NamedTuple):
    gains: int  # an address, like the next
    bias: int
    size: int
    eps: float
    centres: bool = True  # as LayerNorm does, and RMSNorm does not

    def op(self, rows: Batch, source: "Place", out: "Place") -> Op:
        return layer_norm.op(rows, source=source.address, out=out.address, pitch=out.pitch, **self._asdict())


@dataclass(frozen=True)
class Layer:
    attention_gains: int
    qkv: list[Matrix]  # several, where the queries, keys and values have unlike bits
    head_gains: int  # 0 where heads have no norm
    out: Matrix
    mlp_gains: int
    gate_up: Matrix
    down: Matrix


class Packed:
    """Weights in one block, so that all of it lies in huge pages."""

    def __init__(self, files: WeightFiles, team: Team, precision: Precision, size: int, widest: int) -> None:
        """`size` is an upper bound, and the rest is never touched."""
        self._checkpoint, self._team, self._precision = files, team, precision
        self._block, self._used = Block(size + 8 * widest), 0
        self.ones = self._vector(np.ones(widest, np.float32))

    def _bits(self, name: str, output: bool = False) -> int:
        return self._precision.bits_for(self._checkpoint.bits(f"{name}.weight"), output=output)

    def _matrix(self, columns: Axis, *parts: tuple[str, Axis], output: bool = False) -> Matrix:
        """Pack these tensors into one matrix, with each one's rows after those of the one before."""
        rows, width = sum(axis.padded for _, axis in parts), columns.padded
        bits = max(self._bits(name, output) for name, _ in parts)
        row_bytes = width // GROUP * GROUP_BYTES[bits] // LANES
        units, bias, strips = (self._take(rows * size) for size in (4, 4, row_bytes))
        start = 0
        for name, axis in parts:
            if f"{name}.bias" in self._checkpoint:
                self._floats_at(bias + start * 4, axis.padded)[:] = self._floats(f"{name}.bias", axis)
            for first, values, stored in self._pieces(f"{name}.weight", axis, columns):
                op = (pack_strip if bits == 4 else pack).op(
                    Batch.ROWS,
                    source=values.ctypes.data,
                    stored=stored,
                    width=width,
                    bits=bits,
                    out=strips + (start + first) * row_bytes,
                    units=units + (start + first) * 4,
                )
                self._team.run(Program(self._team, [op]), len(values) // (LANES if bits == 4 else 1))
            start += axis.padded
        return Matrix(rows, width, bits, strips, units, bias)

    def _pieces(self, name: str, rows: Axis, columns: Axis) -> Iterator[tuple[int, NDArray[Any], StorageFormat]]:
        """Read a tensor in pieces of whole, padded strips. Each comes with the number of its first row."""
        whole = rows.parts > 1 and rows.padded > rows.stored  # its padding lies between its rows
        count = rows.stored if whole else -(-_WEIGHTS_AT_ONCE // columns.padded // LANES) * LANES
        for first in range(0, rows.stored, count):
            values, stored = self._checkpoint.raw(name, rows.stored, columns.stored, rows=slice(first, first + count))
            yield first, columns.pad((rows if whole else Axis(len(values), unit=LANES)).pad(values), 1), stored

    def _layer_norm(self, name: str, axis: Axis, eps: float) -> Norm:
        gains, bias = (self._vector(self._floats(f"{name}.{part}", axis)) for part in ("weight", "bias"))
        return Norm(gains, bias, axis.size, float(eps))

    def _floats(self, name: str, axis: Axis) -> NDArray[np.float32]:
        return axis.pad(self._checkpoint.floats(name, axis.stored))

    def _vector(self, values: NDArray[np.float32]) -> int:
        address = self._take(values.nbytes)
        self._floats_at(address, len(values))[:] = values
        return address

    def _floats_at(self, address: int, count: int) -> NDArray[np.float32]:
        start = address - self._block.address
        return self._block.bytes[start : start + count * 4].view(np.float32)

    def _take(self, size: int) -> int:
        address = self._block.address + self._used
        self._used += size + -size % 64
        assert self._used <= len(self._block.bytes)
        return address


class Weights(Packed):
    def __init__(self, shape: LlamaShape, files: WeightFiles, team: Team, precision: Precision) -> None:
        self.hidden, self.inner, self.vocabulary = Axis(shape.hidden), Axis(shape.intermediate), Axis(shape.vocab_size)
        self.head, self.queries, self.keys = (heads_axis(shape, heads) for heads in (1, shape.heads, shape.kv_heads))
        widest = max(self.queries.padded, self.inner.padded)
        rows = len(shape.windows) * (2 * self.queries.padded + 2 * self.keys.padded + 3 * self.inner.padded)
        rows += (1 if shape.tied else 2) * self.vocabulary.padded
        size = rows * (2 * self.hidden.padded + 64) + (len(shape.windows) << 18)
        super().__init__(files, team, precision, size, widest)

        self.embedding = self._matrix(self.hidden, ("embed_tokens", self.vocabulary), output=shape.tied)
        self.layers = [self._layer(f"layers.{index}") for index in range(len(shape.windows))]
        self.final_gains = self._vector(self._floats("norm.weight", self.hidden))
        self.output = self._output(shape)

    def _output(self, shape: LlamaShape) -> Matrix | Norm:
        if shape.headless:
            no_bias = self._take(4 * self.hidden.padded)
            return Norm(self.final_gains, no_bias, shape.hidden, float(shape.norm_eps), centres=False)
        output = self.embedding if shape.tied else self._matrix(self.hidden, ("lm_head", self.vocabulary), output=True)
        self._floats_at(output.bias, output.rows)[shape.vocab_size :] = -np.inf  # padding is never drawn
        return output

    def _layer(self, name: str) -> Layer:
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        norms = [f"{attention}.{part}_norm.weight" for part in "qk" if f"{attention}.q_norm.weight" in self._checkpoint]
        qkv = zip((f"{attention}.{part}_proj" for part in "qkv"), (self.queries, self.keys, self.keys), strict=True)
        return Layer(
            self._vector(self._floats(f"{name}.input_layernorm.weight", self.hidden)),
            [self._matrix(self.hidden, *parts) for _, parts in groupby(qkv, lambda part: self._bits(part[0]))],
            self._vector(np.concatenate([self._floats(norm, self.head) for norm in norms])) if norms else 0,
            self._matrix(self.queries, (f"{attention}.o_proj", self.hidden)),
            self._vector(self._floats(f"{name}.post_attention_layernorm.weight", self.hidden)),
            self._matrix(self.hidden, (f"{mlp}.gate_proj", self.inner), (f"{mlp}.up_proj", self.inner)),
            self._matrix(self.inner, (f"{mlp}.down_proj", self.hidden)),
        )


class Place(NamedTuple):
    address: int
    pitch: int


def embedding_op(table: Matrix, out: Place) -> Op:
    """Make the op that looks up each row's token."""
    return (embed_codes if table.bits == 4 else embed).op(
        Batch.ROWS,
        weights=table.strips,
        units=table.units,
        width=table.width,
        bits=table.bits,
        out=out.address,
        pitch=out.pitch,
    )


class Rows:
    def __init__(self, rows: int, width: int) -> None:
        self.pitch = width * 4 + 64  # not a power of two, or a tile's rows would share one set of the cache
        self.block = Block(rows * self.pitch)
        self.floats: NDArray[np.float32] = self.block.floats.reshape(rows, -1)

    def at(self, row: int = 0) -> Place:
        return Place(self.block.address + row * self.pitch, self.pitch)


class Projection:
    """A linear layer's buffers, for up to `rows` rows of `widest` columns. `ones` is the address of so many ones."""

    def __init__(self, rows: int, widest: int, ones: int, norm_size: int = 0, norm_eps: float = 0) -> None:
        self._integers, self._units = Block((rows + 16) * widest * 2), Block(rows * 4)  # AMX reads whole tiles
        self._ones, self._norm_size, self._norm_eps = ones, norm_size, float(norm_eps)

    def ops(self, rows: Batch, source: Place, matrix: Matrix, ending: Ending, out: Place, gains: int = 0) -> list[Op]:
        """Make the ops that quantise rows and multiply them by a matrix. With `gains`, an RMSNorm comes first."""
        half = matrix.rows // LANES // 2
        return [
            (quantise_groups if matrix.bits == 4 else quantise).op(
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
                group_bytes=GROUP_BYTES[matrix.bits],
                inputs=self._integers.address,
                input_units=self._units.address,
                ending=ending,
                out=out.address,
                pitch=out.pitch,
            ),
        ]
