"""Matrix products, and the SwiGLU that follows one."""

import triton
import triton.language as tl

from headrace_worker.engine.backends.cuda.kernels import dot, wait_for_previous

_BAND = tl.constexpr(8)  # tiles of rows that run side by side, so that they find the same weights in L2
_LINE = tl.constexpr(64)  # 16-bit numbers in a cache line


@triton.jit
def _swiglu(interleaved: tl.tensor) -> tl.tensor:
    """Gates and ups come in turns, already rounded, so the result is the same inside a product and after one."""
    pairs = tl.reshape(interleaved.to(tl.float32), [interleaved.shape[0], interleaved.shape[1] // 2, 2])
    gate, up = tl.split(pairs)
    return (gate * tl.sigmoid(gate) * up).to(interleaved.dtype)


@triton.jit(do_not_specialize=["rows"])
def matmul(
    inputs: tl.tensor,  # [rows, depth]
    weights: tl.tensor,  # [columns, depth]
    bias: tl.tensor,  # [columns], or None
    outputs: tl.tensor,  # [rows, columns], or half as wide if GATED
    rows: int,
    columns: int,
    depth: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,  # divides `columns`
    DEPTH: tl.constexpr,  # divides `depth`
    PREFETCH: tl.constexpr,  # how much of each row of weights to fetch while the kernel before is ending
    GATED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One program computes one tile. Its one accumulator runs through the depth in order, so all tiles agree."""
    per_band = _BAND * (columns // COLUMNS)
    top, place = tl.program_id(0) // per_band * _BAND, tl.program_id(0) % per_band
    band = tl.minimum(tl.cdiv(rows, ROWS) - top, _BAND)
    row = ((top + place % band) * ROWS + tl.arange(0, ROWS))[:, None]
    left = place // band * COLUMNS
    column = left + tl.arange(0, COLUMNS)
    weight_rows = weights + column.to(tl.int64) * depth
    if EARLY and PREFETCH > 0:
        lines = weight_rows[:, None] + tl.minimum(tl.arange(0, PREFETCH // _LINE) * _LINE, depth - _LINE)[None, :]
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)
    wait_for_previous(EARLY)

    input_tile = inputs + row * depth + tl.arange(0, DEPTH)[None, :]
    weight_tile = weight_rows[None, :] + tl.arange(0, DEPTH)[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for _ in range(depth // DEPTH):
        total = dot(tl.load(input_tile, mask=row < rows, other=0.0), tl.load(weight_tile), total)
        input_tile += DEPTH
        weight_tile += DEPTH
    if bias is not None:
        total += tl.load(bias + column).to(tl.float32)[None, :]

    product = total.to(outputs.dtype.element_ty)
    if GATED:
        half = left // 2 + tl.arange(0, COLUMNS // 2)
        tl.store(outputs + row * (columns // 2) + half[None, :], _swiglu(product), mask=row < rows)
    else:
        tl.store(outputs + row.to(tl.int64) * columns + column[None, :], product, mask=row < rows)


@triton.jit
def swiglu(product: tl.tensor, outputs: tl.tensor, BLOCK: tl.constexpr, EARLY: tl.constexpr) -> None:
    """What `matmul` does if GATED, for a product that cuBLAS made."""
    wait_for_previous(EARLY)
    start = tl.program_id(0) * (BLOCK // 2)
    interleaved = tl.load(product + 2 * start + tl.arange(0, BLOCK)[None, :])
    tl.store(outputs + start + tl.arange(0, BLOCK // 2)[None, :], _swiglu(interleaved))
