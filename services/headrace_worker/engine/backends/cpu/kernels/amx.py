"""Tiles of a linear layer on Intel's AMX, which multiplies matrices of bytes. The sums have the other tiles' bits.

A 16-bit integer is 256 times its signed high byte plus its unsigned low byte. So the product of two such rows is
made of four products of bytes, and is exact as before. Of each two neighbouring groups of activations, the first holds
the low bytes of both, and the second the high ones. Weights keep their layout, and are split a chunk at a time.
"""

from typing import Any

from headrace_worker.engine.backends.cpu.kernels import four_bit
from headrace_worker.engine.backends.cpu.kernels.fixed import GROUP, GROUP_BYTES, read_pair, split_bytes
from headrace_worker.engine.backends.cpu.kernels.ir import BYTE, FLOATS, INTS, Code, Value, vector

ROWS = 128  # the most in one call
_CHUNK = 24  # groups whose unpacked weights stay in the first-level cache
_TILE = 16 * 64  # bytes in one of the eight tile registers


def emit_tiles(module: Any) -> None:
    for bits in (16, 8):
        _tile(Code(module, f"amx_{bits}", 7), bits)
    _four_bit_tile(Code(module, "amx_4", 7))


def _configure(code: Code, shapes: list[tuple[int, int]]) -> None:
    """Give each tile register its rows, and its bytes in a row."""
    block = [1, *[0] * 63]
    for register, (rows, size) in enumerate(shapes):
        block[48 + register], block[16 + 2 * register] = rows, size
    place = code.stack(64)
    code.store(place, code.constant(vector(BYTE, 64), block))
    code.effect("ldtilecfg ($0)", place)


def _load(code: Code, register: int, address: Value, once: bool = False) -> None:
    """Load a tile. What is read only `once` is kept from pushing the weights out of the cache."""
    code.effect(f"tileloadd{'t1' * once} ($0,$1), %tmm{register}", address, 64)


def _store(code: Code, register: int, address: Value) -> None:
    code.effect(f"tilestored %tmm{register}, ($0,$1)", address, 64)


class _Prefetcher:
    """Fetches the chunk after this one, a little with each pair of groups that is multiplied."""

    def __init__(self, code: Code, following: Value, group_bytes: int, rows: Value) -> None:
        blocks = (rows + 15) // 16
        self._code, self._next = code, code.variable(following)
        self._lines = (blocks + (-(-2 * group_bytes // 64) - 1)) // blocks

    def step(self) -> None:
        for _ in self._code.range(0, self._lines):
            self._code.prefetch(self._next.value)
            self._next.value += 64


def _multiply(code: Code, activations: Value, pitch: Value, planes: Value) -> None:
    """Add low by low, low by high, high by low and high by high to the first four registers."""
    _load(code, 4, activations, once=True)
    _load(code, 6, planes)
    code.effect("tdpbuud %tmm6, %tmm4, %tmm0")
    _load(code, 7, planes + _TILE)
    code.effect("tdpbusd %tmm7, %tmm4, %tmm1")
    _load(code, 5, activations + pitch, once=True)
    code.effect("tdpbsud %tmm6, %tmm5, %tmm2")
    code.effect("tdpbssd %tmm7, %tmm5, %tmm3")


def _tile(code: Code, bits: int) -> None:
    """Emit the sums of `rows` rows by one strip. `following` is the strip that is likely to come next."""
    weights, following, groups, inputs, pitch, out, rows = code.arguments
    planes, parts = code.stack(_CHUNK * _TILE), code.stack(4 * _TILE)
    _configure(code, [(16, 64)] * 8)
    for first in code.range(0, groups, _CHUNK):
        count, start = code.smaller(groups - first, _CHUNK), weights + first * GROUP_BYTES[bits]
        last = first + count >= groups
        for group in code.range(0, count, 2):
            readers = [read_pair(code, start + (group + at) * GROUP_BYTES[bits], bits) for at in (0, 1)]
            for pair in range(GROUP // 2):
                for at, plane in enumerate(split_bytes(*(read(pair) for read in readers))):
                    code.store(planes + (group + at) * _TILE + pair * 64, plane)
        ahead = code.choose(last, following, start + count * GROUP_BYTES[bits])
        prefetcher = _Prefetcher(code, ahead, GROUP_BYTES[bits], rows)
        # A block's four products are put together while AMX is busy with the next block.
        for block in code.range(0, rows + 16, 16):
            with code.when(block < rows):
                for register in range(4):
                    code.effect(f"tilezero %tmm{register}")
                for group in code.range(0, count, 2):
                    _multiply(code, inputs + (first + group) * pitch + block * 64, pitch, planes + group * _TILE)
                    prefetcher.step()
            with code.when(block > 0):
                for row in range(16):
                    low, *middle, high = (code.load(INTS, parts + part * _TILE + row * 64) for part in range(4))
                    place = out + (block - 16 + row) * 128
                    total = code.choose(first > 0, code.load(INTS, place), 0)
                    total += low + (middle[0] + middle[1] + (high << 8) << 8)
                    code.store(place, code.choose(last, total.to(FLOATS).view(INTS), total))
            with code.when(block < rows):
                for register in range(4):
                    _store(code, register, parts + register * _TILE)
    code.effect("tilerelease")
    code.leave()


def _four_bit_tile(code: Code) -> None:
    """Do as `_tile`. Each group has a scale of its own, so AMX sums two groups while the two before are scaled."""
    weights, following, groups, inputs, pitch, out, rows = code.arguments
    codes, products = code.stack(_CHUNK * _TILE // 2), code.stack(4 * _TILE)
    _configure(code, [(16, 64), (16, GROUP), (GROUP // 4, 64)] * 2)
    for first in code.range(0, groups, _CHUNK):
        count, start = code.smaller(groups - first, _CHUNK), weights + first * GROUP_BYTES[4]
        for group in code.range(0, count):
            for quad in range(8):
                values = four_bit.read_codes(code, start + group * GROUP_BYTES[4], quad % 4, quad // 4)
                code.store(codes + (group * 8 + quad) * 64, values)
        ahead = code.choose(first + count >= groups, following, start + count * GROUP_BYTES[4])
        prefetcher = _Prefetcher(code, ahead, GROUP_BYTES[4], rows)
        for block in code.range(0, rows, 16):
            activations, places = inputs + first * pitch + block * 64, [out + (block + at) * 128 for at in range(16)]
            totals = [code.variable(code.choose(first > 0, code.load(FLOATS, place), 0)) for place in places]
            for upto in code.range(0, count + 2, 2):
                with code.when(upto < count):
                    for at in (0, 1):
                        code.effect(f"tilezero %tmm{3 * at}")
                        _load(code, 3 * at + 1, activations + (upto + at) * pitch)
                        _load(code, 3 * at + 2, codes + (upto + at) * (8 * 64))
                        code.effect(f"tdpbsud %tmm{3 * at + 2}, %tmm{3 * at + 1}, %tmm{3 * at}")
                    prefetcher.step()
                with code.when(upto > 0):
                    pair = [upto - 2, upto - 1]
                    grids = [four_bit.read_grid(code, start + group * GROUP_BYTES[4]) for group in pair]
                    for row, total in enumerate(totals):
                        with code.when(block + row < rows):  # what lies beyond may be subnormal, and so slow
                            for group, grid in zip(pair, grids, strict=True):
                                sums = code.load(INTS, products + group % 4 * _TILE + row * 64)
                                place = activations + group * pitch + row * 64
                                total.value = four_bit.add_group(total.value, sums, grid, place)
                with code.when(upto < count):
                    for at in (0, 1):
                        _store(code, 3 * at, products + (upto + at) % 4 * _TILE)
            for place, total in zip(places, totals, strict=True):
                code.store(place, total.value)
    code.effect("tilerelease")
    code.leave()
