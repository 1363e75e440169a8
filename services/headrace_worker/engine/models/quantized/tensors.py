"""Turns the arrays of each quantized layer into one matrix, whose rows are dequantized when they are read."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace_worker.engine.interface import LoadError
from headrace_worker.engine.models.quantized.settings import Layout, layout_for
from headrace_worker.engine.models.weights import ALL, Computed, StorageFormat, Stored, Weight, widened

Rows = Callable[[slice], NDArray[Any]]

_FLOATS = (*StorageFormat.__members__, "F8_E8M0")
_BYTES = ("F8_E4M3", "F8_E5M2", "I8")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight neighbouring rows is
# Activations and the KV cache are not rounded here, so they need no scales.
_FOR_ACTIVATIONS = re.compile(r"(input|output|activation|[qkv]|kv|prob)_(scale|scale_ub|zero_point)")
_OF_A_QUANTIZER = re.compile(r"qweight|qzeros|scales|g_idx|pre_quant_scale|weight_(scale|packed|zero_point).*")


def dequantized(arrays: Mapping[str, Stored], layouts: list[Layout]) -> dict[str, Weight]:
    """Return a checkpoint's tensors as a 16-bit one would name them. Raises LoadError for what is not understood."""
    layers: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, array in arrays.items():
        layer, _, part = name.rpartition(".")
        if not (layouts and _FOR_ACTIVATIONS.fullmatch(part)):
            layers[layer][part] = array
    tensors: dict[str, Weight] = {}
    for layer, parts in layers.items():
        bytes_wide = "weight" in parts and parts["weight"].dtype in _BYTES
        if quantized := bool(layouts and (bytes_wide or parts.keys() & {"qweight", "weight_packed"})):
            tensors[f"{layer}.weight"] = _Layer(layer, parts, layout_for(layer, layouts)).weight()
        for part, array in parts.items():
            name = f"{layer}.{part}".removeprefix(".")
            narrow = array.dtype.startswith("F8") or (part == "weight" and array.dtype[0] in "IU")
            if narrow or _OF_A_QUANTIZER.fullmatch(part) or (quantized and part != "bias"):
                raise LoadError(f"its tensor {name} ({array.dtype}) is not understood; use the 16-bit checkpoint")
            tensors[name] = array
    return tensors


class _Layer:
    """Takes the arrays that its layout explains out of `parts`, and checks their types and shapes."""

    def __init__(self, name: str, parts: dict[str, Stored], layout: Layout) -> None:
        self._name, self._parts, self._layout = name, parts, layout

    def weight(self) -> Computed:
        return {"none": self._bytes, "compressed": self._compressed}.get(self._layout.packing, self._transposed)()

    def _bytes(self) -> Computed:
        """A byte for each weight: FP8, or compressed-tensors' INT8."""
        codes = self._take("weight", _BYTES)
        values = _values_of(codes.dtype)
        scales, size = self._scales("weight_scale_inv" if "weight_scale_inv" in self._parts else "weight_scale", codes)
        zeros = None
        if "weight_zero_point" in self._parts:
            stored = self._take("weight_zero_point", (codes.dtype,), size, squeezed=True)
            zeros = lambda: values[stored.read().view(np.uint8)].reshape(size)  # noqa: E731
        return self._matrix(codes.shape, lambda rows: values[codes.read(rows).view(np.uint8)], scales, size, zeros)

    def _compressed(self) -> Computed:
        """compressed-tensors' words run along a row, and those of its zero points down a column."""
        bits, words = self._layout.bits, self._take("weight_packed", ("I32",))
        shape = (words.shape[0], words.shape[1] * 32 // bits)
        scales, size = self._scales("weight_scale", words._replace(shape=shape))
        stated = self._take("weight_shape", ("I32", "I64"), (2,))
        if stated.path.is_file() and tuple(stated.read()) != shape:
            raise LoadError(f"its tensor {self._name}.weight_packed does not hold the shape {stated.read().tolist()}")
        zeros = lambda: np.full(size, 1 << bits - 1, np.uint8)  # noqa: E731
        if "weight_zero_point" in self._parts:
            stored = self._take("weight_zero_point", ("I32",), (-(-size[0] * bits // 32), size[1]))
            zeros = lambda: _unpacked(stored.read().T, bits).T  # noqa: E731
        return self._matrix(shape, lambda rows: _unpacked(words.read(rows), bits), scales, size, zeros)

    def _transposed(self) -> Computed:
        """AWQ and GPTQ store the transposed matrix. AWQ's words run along the outputs, and GPTQ's along the inputs."""
        bits, packing, words = self._layout.bits, self._layout.packing, self._take("qweight", ("I32",))
        inputs, outputs = words.shape
        shape = (outputs * 32 // bits, inputs) if packing == "awq" else (outputs, inputs * 32 // bits)
        groups = -(-shape[1] // (self._layout.block[1] or shape[1]))
        scales = self._take("scales", _FLOATS, (groups, shape[0]))
        stored = self._take("qzeros", ("I32",), (groups, -(-shape[0] * bits // 32)))

        def by_output(words: NDArray[Any]) -> NDArray[Any]:
            codes = _unpacked(words, bits)
            return (codes.reshape(-1, 8)[:, _AWQ_ORDER].reshape(codes.shape) if packing == "awq" else codes).T

        def codes(rows: slice) -> NDArray[Any]:
            if packing != "awq":
                return _unpacked(words.read()[:, rows].T, bits)
            first, end, _ = rows.indices(shape[0])
            return by_output(words.read()[:, first // 8 : -(-end // 8)])[first % 8 : first % 8 + end - first]

        def zeros() -> NDArray[Any]:
            less = packing == "gptq"  # its first format stores each zero point less one
            return np.asarray((by_output(stored.read()) + less) & (1 << bits) - 1)

        return self._matrix(shape, codes, lambda: _floats(scales).T, (shape[0], groups), zeros)

    def _scales(self, part: str, codes: Stored) -> tuple[Callable[[], NDArray[Any]], tuple[int, int]]:
        """Take a scale for each block, for each row or for the whole, and return them with their rows and columns."""
        blocks = [-(-whole // (side or whole)) for whole, side in zip(codes.shape, self._layout.block, strict=True)]
        count = math.prod(self._parts[part].shape) if part in self._parts else 0
        size = (count, 1) if count in (1, codes.shape[0]) and count != math.prod(blocks) else (blocks[0], blocks[1])
        stored = self._take(part, _FLOATS, size, squeezed=True)
        return lambda: _floats(stored).reshape(size), size

    def _matrix(
        self,
        shape: tuple[int, ...],
        codes: Rows,
        scales: Callable[[], NDArray[Any]],
        size: tuple[int, int],
        zeros: Callable[[], NDArray[Any]] | None,
    ) -> Computed:
        layout, listed = self._layout, None
        height = 1 if size[0] == shape[0] else shape[0] if size[0] == 1 else layout.block[0]
        width = shape[1] if size[1] == 1 else layout.block[1]
        for part in self._parts.keys() & {"g_idx", "weight_g_idx"}:
            listed = self._take(part, ("I32", "I64"), shape[1:])
        if listed and listed.path.is_file() and not 0 <= listed.read().min() <= listed.read().max() < size[1]:
            raise LoadError(f"the g_idx of its layer {self._name} names groups that it has no scales for")

        def read(rows: slice) -> NDArray[np.float32]:
            down = np.arange(shape[0])[rows] // height
            across = listed.read() if listed else np.arange(shape[1]) // width
            values = np.ascontiguousarray(codes(rows), np.float32)
            if zeros:
                values -= zeros()[down].take(across, axis=1)
            values *= scales()[down].take(across, axis=1)
            return values

        on_a_grid = layout.bits <= 4 and not layout.shuffled and (width % 32 == 0 or size[1] == 1)
        return Computed(read, shape, 4 if on_a_grid else 8)

    def _take(self, part: str, dtypes: tuple[str, ...], shape: tuple[int, ...] = (), squeezed: bool = False) -> Stored:
        """Take an array of this shape, or any matrix. With `squeezed`, axes of one number do not count."""
        if (array := self._parts.pop(part, None)) is None:
            raise LoadError(f"it has no tensor {self._name}.{part}, which its quantization settings imply")
        found, wanted = ([size for size in it if size != 1 or not squeezed] for it in (array.shape, shape))
        if array.dtype not in dtypes or (found != wanted if shape else len(found) != 2 or 0 in found):
            raise LoadError(
                f"its tensor {self._name}.{part} is {array.dtype} {list(array.shape)}, and its quantization settings "
                f"imply {' or '.join(dtypes)} {list(shape) or 'in two dimensions'}"
            )
        return array


def _unpacked(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Cut each row of words into numbers of so many bits, lowest first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits:  # numbers that lie across bytes
        each = np.unpackbits(data, axis=1, bitorder="little").reshape(len(data), -1, bits)
        return np.packbits(each, axis=2, bitorder="little")[..., 0]
    return np.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], axis=2).reshape(len(data), -1)


def _values_of(dtype: str) -> NDArray[np.float32]:
    """List the number that each byte stands for."""
    byte = np.arange(256, dtype=np.uint16)
    if dtype == "I8":
        return byte.astype(np.int8).astype(np.float32)
    if dtype == "F8_E5M2":  # the upper half of a float16
        return (byte << 8).view(np.float16).astype(np.float32)
    # E4M3's exponent and mantissa fit into float16's, whose exponent's bias is greater by 8.
    values = ((byte & 0x80) << 8 | (byte & 0x7F) << 7).view(np.float16).astype(np.float32) * 256
    return np.where(byte & 0x7F == 0x7F, np.float32("nan"), values)


def _floats(scales: Stored) -> NDArray[np.float32]:
    if scales.dtype == "F8_E8M0":  # only an exponent
        return np.ldexp(np.float32(1), scales.read(ALL).astype(np.int32) - 127)
    return widened(scales.read(ALL))
