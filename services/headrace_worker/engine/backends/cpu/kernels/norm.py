"""LayerNorm. RMSNorm needs no kernel of its own: `quantise` does it on the way."""

from headrace_worker.engine.backends.cpu.kernels.ir import FLOAT, FLOATS, INT, INTS, LANES, Value
from headrace_worker.engine.backends.cpu.kernels.ops import Kernel, Task, as_float


@Kernel
def layer_norm(
    task: Task, source: Value, out: Value, pitch: Value, size: Value, gains: Value, bias: Value, eps: Value
) -> None:
    """Normalise one row. Rows, gains and bias are padded with zeros to whole vectors."""
    code = task.code
    source, out = source + task.number * pitch, out + task.number * pitch
    total, squares = code.variable(0, FLOATS), code.variable(0, FLOATS)
    for column in code.range(0, size, LANES):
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
