"""4-bit weights, and the 8-bit activations that they multiply.

A weight is `step * (code - zero)`, where each run of 32 columns in a row has a step and a zero of its own. Products
within such a group are summed as integers, and the groups are then added as floats from left to right, so a sum has the
same bits in any tile or batch.

A group of a strip holds its 16 rows' steps as float16, their zeros as bytes, and then four vectors of codes.
Vector `n` has four bytes for each row. Their low halves are columns `4n` to `4n + 3`, and their high halves the columns
16 further on.
"""

from collections.abc import Callable

from headrace_worker.engine.backends.cpu.kernels.fixed import GROUP, GROUP_BYTES, pitch_of, read_floats, rms
from headrace_worker.engine.backends.cpu.kernels.ir import (
    BYTE,
    FLOAT,
    FLOATS,
    HALF,
    HALVES,
    INT,
    INTS,
    LANES,
    Code,
    Operand,
    Value,
    nearest,
    vector,
)
from headrace_worker.engine.backends.cpu.kernels.ops import Kernel, Task
from headrace_worker.engine.backends.cpu.kernels.target import Target

_BYTES, _QUADS = vector(BYTE), vector(BYTE, 4 * LANES)
_ZEROS, _CODES = 2 * LANES, 3 * LANES  # where they start in a group
_ZERO_PARTS = 16  # a zero is stored in sixteenths of a step
_UNIT = 2**-8  # of a stored step, which keeps small ones clear of float16's subnormal range
_TINY = 1e-30

# How many steps a group's values may span. The whole numbers find again the grid of a checkpoint that is already
# quantized, whose groups need not use every code. Spans over 15 clip the extremes, which often suits the other values.
_SPANS = (*range(15, 0, -1), 14.5, 15.25, 15.5, 15.75, 16, 16.5)


@Kernel
def quantise_groups(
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
    """Do as `quantise`, but write each group as 32 bytes, their scale, and what a weight's zero is multiplied by."""
    code, row = task.code, task.number
    source += row * pitch
    for group in code.range(0, width // GROUP):
        places = [(group * GROUP + half) * 4 for half in (0, LANES)]
        halves = [code.load(FLOATS, source + place) * code.load(FLOATS, gains + place) for place in places]
        peak = code.larger(code.larger(*(code.math("fabs", it) for it in halves)).fold(code.larger), _TINY)
        low, high = (nearest(values * (127 / peak)).to(_BYTES) for values in halves)
        start, scale = out + group * pitch_of(task.count) + row * GROUP * 2, peak / 127
        code.store(start, low.pick(range(GROUP), high))
        code.store(start + GROUP, scale)
        code.store(start + GROUP + 4, (low.to(INTS) + high.to(INTS)).total().to(FLOAT) * scale * (-1 / _ZERO_PARTS))
    code.store(units + row * 4, 1 / rms(code, source, width, norm, eps))


def read_codes(code: Code, group: Value, quad: Operand, half: int) -> Value:
    """Load four columns' codes for each row of a strip's group, as bytes."""
    return (code.load(_QUADS, group + _CODES + quad * 64) >> 4 * half) & 15


def read_grid(code: Code, group: Value) -> tuple[Value, Value]:
    """Load the steps and the zeros of a strip's group."""
    zeros = code.load(_BYTES, group + _ZEROS).to(INTS, signed=False)
    return code.load(HALVES, group).to(FLOATS), zeros.to(FLOATS)


def add_group(total: Value, products: Value, grid: tuple[Value, Value], activations: Value) -> Value:
    """Scale a group's sums of codes times activations, and add them to `total`."""
    code, (step, zero) = total.code, grid
    scale, offset = (code.load(FLOAT, activations + GROUP + at) for at in (0, 4))
    return code.math("fma", code.math("fma", products.to(FLOATS), scale, zero * offset), step, total)


def tile(code: Code, target: Target, rows: int) -> None:
    """Emit a tile of `linear.py` for 4-bit weights."""
    weights, apart, groups, inputs, pitch, out, fetch, fetch_step = code.arguments
    strips = range(target.vectors)
    totals = [[code.variable(0, FLOATS) for _ in strips] for _ in range(rows)]
    fetching = code.variable(fetch)
    for group in code.range(0, groups):
        starts = [weights + apart * strip + group * GROUP_BYTES[4] for strip in strips]
        activations = [inputs + group * pitch + row * GROUP * 2 for row in range(rows)]
        sums = [[code.variable(0, target.byte_sums) for _ in strips] for _ in range(rows)]
        for strip in strips:
            code.prefetch(fetching.value + apart * strip)
        for quad in code.range(0, 4):
            fetching.value += fetch_step * 3
            for strip in strips:
                code.prefetch(fetching.value + apart * strip)
            for half in (0, 1):
                codes = [read_codes(code, start, quad, half) for start in starts]
                for row, start in enumerate(activations):
                    four = code.load(INT, start + half * LANES + quad * 4).spread().view(_QUADS)
                    for total, column in zip(sums[row], codes, strict=True):
                        total.value = target.add_byte_products(code, total.value, column, four)
        fetching.value += fetch_step * 4
        for strip, start in enumerate(starts):
            grid = read_grid(code, start)
            for row, place in enumerate(activations):
                products = target.gather_bytes(code, sums[row][strip].value)
                totals[row][strip].value = add_group(totals[row][strip].value, products, grid, place)
    for row in range(rows):
        for strip in strips:
            code.store(out + (row * 2 + strip) * 64, totals[row][strip].value)
    code.leave()


@Kernel
def pack_strip(task: Task, source: Value, stored: Value, width: Value, out: Value, units: Value) -> None:
    """Quantise 16 rows of a checkpoint's matrix into a strip. Each lane of a vector works on one of the rows."""
    code, strip = task.code, task.number
    code.store(units + strip * 64, code.constant(FLOATS, _UNIT))
    columns = code.stack(GROUP * 64)

    def column(index: Value) -> Value:
        return code.load(FLOATS, columns + index * 64)

    for group in code.range(0, width // GROUP):
        for row in code.range(0, LANES):
            for half in code.range(0, GROUP, LANES):
                values = read_floats(code, source, stored, (strip * LANES + row) * width + group * GROUP + half)
                for lane in range(LANES):
                    code.store(columns + (half + lane) * 64 + row * 4, values[lane] * (1 / _UNIT))
        step, zero = _best_grid(code, column)
        start = out + (strip * (width // GROUP) + group) * GROUP_BYTES[4]
        code.store(start, step.to(HALVES))
        code.store(start + _ZEROS, nearest(zero * _ZERO_PARTS).to(_BYTES))
        per_step = 1 / code.larger(step, _TINY)
        for quad in code.range(0, 4):
            codes = code.variable(0, INTS)
            for nibble in (0, 1):
                for at in range(4):
                    level = _rounded(code.math("fma", column(quad * 4 + nibble * LANES + at), per_step, zero), 15)
                    codes.value |= level.to(INTS) << (8 * at + 4 * nibble)
            code.store(start + _CODES + quad * 64, codes.value)


def _best_grid(code: Code, column: Callable[[Value], Value]) -> tuple[Value, Value]:
    """Return the step and zero with the least squared error. Each span gives codes, to which a line is fitted."""
    least, most, sum_v, sum_vv = (code.variable(0, FLOATS) for _ in range(4))
    for index in code.range(0, GROUP):
        value = column(index)
        least.value, most.value = code.smaller(value, least.value), code.larger(value, most.value)
        sum_v.value += value
        sum_vv.value = code.math("fma", value, value, sum_vv.value)
    spans = code.stack(4 * len(_SPANS))
    code.store(spans, code.constant(vector(FLOAT, len(_SPANS)), [float(span) for span in _SPANS]))
    best_step, best_zero, best_gain = (code.variable(0, FLOATS) for _ in range(3))
    for attempt in code.range(0, len(_SPANS)):
        span = code.load(FLOAT, spans + attempt * 4)
        per_step = span / code.larger(most.value - least.value, _TINY)
        first_zero = 0 - least.value * per_step - code.larger(span - 15, 0) / 2
        sum_c, sum_cc, sum_cv = (code.variable(0, FLOATS) for _ in range(3))
        for index in code.range(0, GROUP):
            level = _rounded(code.math("fma", column(index), per_step, first_zero), 15)
            sum_c.value += level
            sum_cc.value = code.math("fma", level, level, sum_cc.value)
            sum_cv.value = code.math("fma", level, column(index), sum_cv.value)
        c, cc, cv, v = sum_c.value, sum_cc.value, sum_cv.value, sum_v.value
        variance, covariance = cc * GROUP - c * c, cv * GROUP - c * v
        zero = code.choose(variance > 0, (c - v * variance / covariance) / GROUP, first_zero)
        zero = _rounded(zero * _ZERO_PARTS, 255) / _ZERO_PARTS
        along = cv - zero * v
        step = along / code.larger(cc - zero * (c * 2 - zero * GROUP), _TINY)
        gain = step * along  # the squared error is sum_vv less this
        better = gain > code.math("fma", sum_vv.value, 1e-6, best_gain.value)  # by more than rounding explains
        for best, found in ((best_step, step), (best_zero, zero), (best_gain, gain)):
            best.value = code.choose(better, found, best.value)
    return best_step.value, best_zero.value


def _rounded(values: Value, most: int) -> Value:
    code = values.code
    return code.math("rint", code.smaller(code.larger(values, 0), most))


@Kernel
def embed_codes(task: Task, weights: Value, width: Value, out: Value, pitch: Value) -> None:
    """Do as `embed`, from 4-bit weights."""
    code = task.code
    token, _, _ = task.row(task.number)
    with code.when(token >= 0):
        for group in code.range(0, width // GROUP):
            start, lane = weights + ((token // LANES) * (width // GROUP) + group) * GROUP_BYTES[4], token % LANES
            step = code.load(HALF, start + lane * 2).to(FLOAT) * _UNIT
            zero = code.load(BYTE, start + _ZEROS + lane).to(INT, signed=False).to(FLOAT) / _ZERO_PARTS
            for quad in code.range(0, 4):
                both = code.load(vector(BYTE, 4), start + _CODES + quad * 64 + lane * 4)
                for half in (0, 1):
                    values = (((both >> 4 * half) & 15).to(vector(FLOAT, 4)) - zero) * step
                    code.store(out + task.number * pitch + (group * GROUP + half * LANES + quad * 4) * 4, values)
