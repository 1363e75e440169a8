"""Rows of 16-bit integers, for weights and activations alike.

Each row is scaled to a length just under sqrt(2**31). By Cauchy and Schwarz the product of two such rows fits in 32
bits, so integer sums are exact whatever their order, tile or batch. Rounding costs a tenth of bfloat16's error at a
width of 576, and about as much as it at 30,000.

A matrix is stored in strips of 16 rows. A strip holds, for each pair of columns, that pair from each row. With 8-bit
weights a group of 32 columns starts with a factor for each row, and factor times weight is the 16-bit value.
"""

from collections.abc import Callable

from headrace_worker.engine.backends.cpu.kernels.ir import (
    BYTE,
    FLOAT,
    FLOATS,
    HALVES,
    INT,
    INTS,
    LANES,
    SHORT,
    SHORTS,
    Code,
    Operand,
    Value,
    nearest,
    vector,
)
from headrace_worker.engine.backends.cpu.kernels.ops import Kernel, Task, as_float
from headrace_worker.engine.models.precision import BYTES_PER_WEIGHT
from headrace_worker.engine.models.weights import StorageFormat

GROUP = 32  # columns; every width is padded to a multiple
GROUP_BYTES = {bits: int(size * GROUP * LANES) for bits, size in BYTES_PER_WEIGHT.items()}  # of a strip
PAIRS, _SMALL_PAIRS = vector(SHORT, 2 * LANES), vector(BYTE, 2 * LANES)
_LENGTH = 46_340


def pitch_of(rows: Value) -> Value:
    """Return the bytes from one group of activations to the next. An odd number of rows spreads them over the cache."""
    return (rows | 1) * (GROUP * 2)


def read_floats(code: Code, source: Value, stored: Value, at: Value) -> Value:
    """Load a vector from a checkpoint's tensor, whose StorageFormat is `stored`, starting at its number `at`."""
    values = code.variable(0, FLOATS)
    with code.when(stored.equals(StorageFormat.BF16)):
        values.value = (code.load(SHORTS, source + at * 2).to(INTS) << 16).view(FLOATS)
    with code.when(stored.equals(StorageFormat.F16)):
        values.value = code.load(HALVES, source + at * 2).to(FLOATS)
    with code.when(stored.equals(StorageFormat.F32)):
        values.value = code.load(FLOATS, source + at * 4)
    return values.value


def read_pair(code: Code, group: Value, bits: int) -> Callable[[Operand], Value]:
    """Return a function that loads the nth pair of columns, as 16-bit integers, from a strip's group."""
    if bits == 16:
        return lambda pair: code.load(PAIRS, group + pair * 64)
    factors = code.load(_SMALL_PAIRS, group).to(PAIRS, signed=False)
    return lambda pair: code.load(_SMALL_PAIRS, group + (pair + 1) * 32).to(PAIRS) * factors


def split_bytes(first: Value, second: Value) -> tuple[Value, Value]:
    """Return the low bytes of two vectors of 16-bit integers, taken in turn, and then their high bytes."""
    return (first & 255) | (second << 8), (first >> 8) | (second & -256)


def rms(code: Code, source: Value, width: Value, norm: Value, eps: Value) -> Value:
    """Return what an RMSNorm over `norm` numbers divides a row by, or 1 if `norm` is 0."""
    squares = code.variable(0, FLOATS)
    for column in code.range(0, code.choose(norm > 0, width, 0), LANES):
        values = code.load(FLOATS, source + column * 4)
        squares.value = code.math("fma", values, values, squares.value)
    return code.choose(norm > 0, code.math("sqrt", squares.value.total() / norm.to(FLOAT) + as_float(eps)), 1)


def _scale_for(code: Code, width: Value, read: Callable[[Value], Value], headroom: Value | float = 1.0) -> Value:
    squares, peak = code.variable(0, FLOATS), code.variable(0, FLOATS)
    for column in code.range(0, width, LANES):
        values = read(column)
        squares.value = code.math("fma", values, values, squares.value)
        peak.value = code.larger(code.math("fabs", values), peak.value)
    length = _LENGTH - 8 - code.math("sqrt", width.to(FLOAT)) / 2  # rounding may lengthen the row by this much
    by_length = length / code.larger(code.math("sqrt", squares.value.total()), 1e-15)
    return code.smaller(32_766 / peak.value.fold(code.larger), by_length) * headroom


@Kernel
def quantise(
    task: Task,
    source: Value,
    pitch: Value,
    width: Value,
    gains: Value,
    norm: Value,
    eps: Value,
    out: Value,
    units: Value,
) -> None:
    """Quantise a row of floats, times `gains`, to integers and their unit. `norm` asks for RMSNorm of that width."""
    code, row = task.code, task.number
    source += row * pitch

    def read(column: Value) -> Value:
        return code.load(FLOATS, source + column * 4) * code.load(FLOATS, gains + column * 4)

    scale = _scale_for(code, width, read)
    for column in code.range(0, width, LANES):
        place = (column // GROUP) * pitch_of(task.count) + (row * GROUP + column % GROUP) * 2
        code.store(out + place, nearest(read(column) * scale).to(SHORTS))
    if task.target.has_amx:
        with code.when(task.target.uses_amx(task.count, width // GROUP)):
            for group in code.range(0, width // GROUP, 2):
                places = [out + (group + at) * pitch_of(task.count) + row * GROUP * 2 for at in (0, 1)]
                for place, plane in zip(places, split_bytes(*(code.load(PAIRS, it) for it in places)), strict=True):
                    code.store(place, plane)
    code.store(units + row * 4, 1 / (scale * rms(code, source, width, norm, eps)))


@Kernel
def layer_norm(
    task: Task,
    source: Value,
    out: Value,
    pitch: Value,
    size: Value,
    gains: Value,
    bias: Value,
    eps: Value,
    centres: Value,
) -> None:
    """LayerNorm of one row, or RMSNorm if `centres` is 0. Rows, gains and bias are zero-padded to whole vectors."""
    code = task.code
    source, out = source + task.number * pitch, out + task.number * pitch
    total, squares = code.variable(0, FLOATS), code.variable(0, FLOATS)
    for column in code.range(0, size * centres, LANES):
        total.value += code.load(FLOATS, source + column * 4)
    mean = total.value.total() / size.to(FLOAT)

    def centred(column: Value) -> Value:
        inside = code.constant(INTS, range(LANES)) < (size - column).to(INT)
        return code.choose(inside, code.load(FLOATS, source + column * 4) - mean, 0)

    for column in code.range(0, size, LANES):
        squares.value = code.math("fma", centred(column), centred(column), squares.value)
    scale = 1 / code.math("sqrt", squares.value.total() / size.to(FLOAT) + as_float(eps))
    for column in code.range(0, size, LANES):
        gain, shift = code.load(FLOATS, gains + column * 4), code.load(FLOATS, bias + column * 4)
        code.store(out + column * 4, code.math("fma", centred(column) * scale, gain, shift))


@Kernel
def pack(task: Task, source: Value, stored: Value, width: Value, bits: Value, out: Value, units: Value) -> None:
    """Quantise one row of a checkpoint's matrix, and write it into its strip."""
    code, row = task.code, task.number
    narrow = bits.equals(8)
    group_bytes = code.choose(narrow, GROUP_BYTES[8], GROUP_BYTES[16])
    out += (row // LANES) * (width // GROUP) * group_bytes

    def read(column: Value) -> Value:
        return read_floats(code, source, stored, row * width + column)

    # Rounding to 8 bits may lengthen a row by sqrt(32) / 254 of itself.
    scale = _scale_for(code, width, read, code.choose(narrow, code.constant(FLOAT, 0.975), 1))
    code.store(units + row * 4, 1 / scale)
    for group in code.range(0, width // GROUP):
        halves = [read(group * GROUP + half) * scale for half in (0, LANES)]
        start = out + group * group_bytes
        with code.when(bits.equals(16)):
            for half, values in enumerate(halves):
                pairs = nearest(values).to(SHORTS).view(vector(INT, 8))
                for pair in range(8):
                    code.store(start + (row % LANES + (half * 8 + pair) * LANES) * 4, pairs[pair])
        with code.when(narrow):
            peak = code.larger(*(code.math("fabs", values) for values in halves)).fold(code.larger)
            factor = code.larger(code.math("ceil", peak / 127), 1)
            code.store(start + (row % LANES) * 2, factor.to(SHORT) * 0x0101)
            for half, values in enumerate(halves):
                pairs = nearest(values / factor).to(vector(BYTE)).view(vector(SHORT, 8))
                for pair in range(8):
                    code.store(start + (row % LANES + (1 + half * 8 + pair) * LANES) * 2, pairs[pair])


@Kernel
def embed(task: Task, weights: Value, units: Value, width: Value, bits: Value, out: Value, pitch: Value) -> None:
    """Unpack a token's embedding from its strip. A negative token's row is already in place, and is left alone."""
    code = task.code
    token, _, _ = task.row(task.number)
    unit = code.load(FLOAT, units + code.larger(token, 0) * 4)
    for case in (16, 8):
        with code.when(bits.equals(case) & (token >= 0)):
            for pair in code.range(0, width // 2):
                start = weights + ((token // LANES) * (width // GROUP) + pair // 16) * GROUP_BYTES[case]
                place = (pair % 16) * LANES + token % LANES
                if case == 8:
                    factor = code.load(BYTE, start + (token % LANES) * 2).to(SHORT, signed=False)
                    values = code.load(vector(BYTE, 2), start + (place + LANES) * 2).to(vector(SHORT, 2)) * factor
                else:
                    values = code.load(vector(SHORT, 2), start + place * 4)
                code.store(out + task.number * pitch + pair * 8, values.to(vector(FLOAT, 2)) * unit)
