"""Linear layers. A task multiplies all rows by two strips: one from each half of the matrix."""

import math
from enum import IntEnum
from itertools import pairwise
from typing import Any

from headrace_worker.engine.backends.cpu.kernels import amx, four_bit
from headrace_worker.engine.backends.cpu.kernels.fixed import GROUP, GROUP_BYTES, PAIRS, pitch_of, read_pair
from headrace_worker.engine.backends.cpu.kernels.ir import (
    FLOAT,
    FLOATS,
    INT,
    VOID,
    Code,
    Value,
    exp,
)
from headrace_worker.engine.backends.cpu.kernels.ops import Kernel, Task
from headrace_worker.engine.backends.cpu.kernels.target import Target

_AHEAD = 2048  # bytes to prefetch ahead, where one tile reads the weights only once

# A minimax fit of (Phi(x) - 1/2) / x, in powers of 2 (x / reach)^2 - 1 from the highest. GELU's error is under 5e-6.
_GELU_REACH = 4.75
_GELU_TERMS = (
    *(0.0013785415, -0.0038889693, 0.0048683262, -0.0069725038, 0.013468605, -0.021754131),
    *(0.030397544, -0.040548652, 0.053234506, -0.073668472, 0.14874832),
)


class Ending(IntEnum):
    """What a linear layer does with its result."""

    STORE = 0
    ADD = 1
    SWIGLU = 2  # the matrix's first half is the gate
    TANH_GELU = 3
    GELU = 4


def emit_tiles(module: Any, target: Target) -> None:
    for rows in range(1, target.rows + 1):
        for bits in (16, 8):
            _tile(Code(module, f"tile_{bits}_{rows}", 8), target, bits, rows)
        four_bit.tile(Code(module, f"tile_4_{rows}", 8), target, rows)
    if target.has_amx:
        amx.emit_tiles(module)


def _tile(code: Code, target: Target, bits: int, rows: int) -> None:
    """Emit the sums of `rows` rows by the target's number of strips, `apart` bytes apart. It prefetches as it goes."""
    weights, apart, groups, inputs, pitch, out, fetch, fetch_step = code.arguments
    strips = range(target.vectors)
    sums = [[code.variable(0, target.sums) for _ in strips] for _ in range(rows)]
    fetching = code.variable(fetch)
    for group in code.range(0, groups):
        readers = [read_pair(code, weights + apart * strip + group * GROUP_BYTES[bits], bits) for strip in strips]
        for pair in code.range(0, GROUP // 2):
            for strip in strips:
                code.prefetch(fetching.value + apart * strip)
            fetching.value += fetch_step
            columns = [read(pair) for read in readers]
            for row in range(rows):
                both = code.load(INT, inputs + group * pitch + pair * 4 + row * GROUP * 2).spread().view(PAIRS)
                for total, column in zip(sums[row], columns, strict=True):
                    total.value = target.add_products(code, total.value, column, both)
    for row in range(rows):
        for strip in strips:
            code.store(out + (row * 2 + strip) * 64, target.gather(sums[row][strip].value).to(FLOATS))
    code.leave()


@Kernel
def linear(
    task: Task,
    weights: Value,
    weight_units: Value,
    bias: Value,
    half: Value,  # strips in each half of the matrix
    groups: Value,
    group_bytes: Value,  # which tells the format too
    inputs: Value,
    input_units: Value,
    ending: Value,
    out: Value,
    pitch: Value,
) -> None:
    code, target, rows = task.code, task.target, task.count
    strip_bytes = groups * group_bytes
    weights += task.number * strip_bytes
    columns = [task.number * 64, (task.number + half) * 64]
    tallest = amx.ROWS if target.has_amx else target.rows
    sums = code.stack(tallest * 128)
    on_amx = target.uses_amx(rows, groups)
    most = code.choose(on_amx, tallest, target.rows)  # rows in a tile
    tiles = (rows + most - 1) // most
    # With several tiles, each fetches its share of the strips that this thread will most likely take next.
    fetch_step = (group_bytes // (GROUP // 2) + tiles - 1) // tiles
    least, longer = rows // tiles, rows % tiles
    for tile in code.range(0, tiles):
        first, size = tile * least + code.smaller(tile, longer), code.choose(tile < longer, least + 1, least)
        ahead = code.choose(tiles > 1, strip_bytes + tile * fetch_step * groups * (GROUP // 2), _AHEAD)
        activations = (groups, inputs + first * (GROUP * 2), pitch_of(rows))
        for bits, size_of_group in GROUP_BYTES.items():
            with code.when(group_bytes.equals(size_of_group) & most.equals(target.rows)):  # not on AMX
                for side in code.range(0, 2, target.vectors):
                    start = weights + side * half * strip_bytes
                    where = (start, half * strip_bytes, *activations, sums + side * 64)
                    for case in code.cases(size, target.rows):
                        code.call(f"tile_{bits}_{case}", VOID, *where, start + ahead, fetch_step)
            if target.has_amx:
                with code.when(group_bytes.equals(size_of_group) & on_amx):
                    strips = (weights, weights + half * strip_bytes, weights + strip_bytes)
                    for at, (strip, following) in enumerate(pairwise(strips)):
                        code.call(f"amx_{bits}", VOID, strip, following, *activations, sums + at * 64, size)

        units = [code.load(FLOATS, weight_units + column) for column in columns]
        biases = [code.load(FLOATS, bias + column) for column in columns]
        for row in code.range(0, size):
            unit, place = code.load(FLOAT, input_units + (first + row) * 4), out + (first + row) * pitch
            values = [
                code.math("fma", code.load(FLOATS, sums + row * 128 + side * 64), units[side] * unit, biases[side])
                for side in (0, 1)
            ]
            with code.when(ending.equals(Ending.STORE)):
                for column, value in zip(columns, values, strict=True):
                    code.store(place + column, value)
            with code.when(ending.equals(Ending.ADD)):
                for column, value in zip(columns, values, strict=True):
                    code.store(place + column, code.load(FLOATS, place + column) + value)
            with code.when(ending.equals(Ending.SWIGLU)):
                gate, up = values
                code.store(place + columns[0], gate * up / (exp(0 - gate) + 1))
            with code.when(ending.equals(Ending.TANH_GELU)):
                for column, value in zip(columns, values, strict=True):
                    exponent = (value * value * 0.044715 + 1) * value * -math.sqrt(8 / math.pi)
                    code.store(place + column, value / (exp(exponent) + 1))
            with code.when(ending.equals(Ending.GELU)):
                for column, value in zip(columns, values, strict=True):
                    code.store(place + column, _gelu(value))


def _gelu(values: Value) -> Value:
    code = values.code
    values = code.larger(values, -_GELU_REACH)
    bounded = code.smaller(values, _GELU_REACH)
    square, series = code.math("fma", bounded * bounded, 2 / _GELU_REACH**2, -1), code.constant(FLOATS, _GELU_TERMS[0])
    for term in _GELU_TERMS[1:]:
        series = code.math("fma", series, square, term)
    return values * code.math("fma", series, bounded, 0.5)
