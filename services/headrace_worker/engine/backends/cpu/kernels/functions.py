"""Elementary functions on vectors, from basic operations alone, so that every processor gives the same bits."""

import math

from headrace_worker.engine.backends.cpu.kernels.ir import FLOATS, INTS, Value

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_LN2_HIGH = 355 / 512
_NEGLIGIBLE = -60.0  # exp of less is 0, which keeps slow subnormal numbers out of later sums


def nearest(x: Value) -> Value:
    """Round to the nearest integer. Only the low 22 bits of the result are meaningful."""
    return (x + _ROUNDER).view(INTS)


def exp(x: Value) -> Value:
    code = x.code
    bounded = code.smaller(code.larger(x, _NEGLIGIBLE), -_NEGLIGIBLE)
    shifted = code.math("fma", bounded, 1 / math.log(2), _ROUNDER)
    power = shifted - _ROUNDER
    rest = code.math("fma", power, _LN2_HIGH - math.log(2), code.math("fma", power, -_LN2_HIGH, bounded))
    series = code.constant(FLOATS, 1 / 120)
    for order in (4, 3, 2, 1, 0):
        series = code.math("fma", series, rest, 1 / math.factorial(order))
    return code.choose(x > _NEGLIGIBLE, (series.view(INTS) + (shifted.view(INTS) << 23)).view(FLOATS), 0)


def log(x: Value) -> Value:
    """The natural logarithm of positive numbers. Its error is relative, also near 1."""
    code, bits = x.code, x.view(INTS)
    power = ((bits + (0x3F800000 - 0x3F3504F3)) >> 23) - 127  # leaves a factor between sqrt(1/2) and sqrt(2)
    factor = (bits - (power << 23)).view(FLOATS)
    ratio = (factor - 1) / (factor + 1)
    series = code.constant(FLOATS, 2 / 7)
    for order in (5, 3, 1):
        series = code.math("fma", series, ratio * ratio, 2 / order)
    return code.math("fma", power.to(FLOATS), math.log(2), series * ratio)
