"""Rotary positions, the KV cache, and attention.

One head's part of a page is its keys and then its values, as float16 blocks of 16 by 16: keys by dimension and slot,
values by slot and dimension. Scores and outputs are then the same product, of a tile of rows with such blocks.
Each sum runs in order of dimension or position, and a masked position adds an exact zero, so a row's result does not
depend on the tile that it is in.
"""

from typing import Any

from headrace_worker.engine.backends.cpu.kernels.ir import (
    FLOAT,
    FLOATS,
    HALVES,
    INT,
    INTS,
    LANES,
    VOID,
    Code,
    Value,
    Variable,
    exp,
)
from headrace_worker.engine.backends.cpu.kernels.ops import Batch, Kernel, Task, as_float
from headrace_worker.engine.backends.cpu.kernels.target import Target
from headrace_worker.engine.paged.runner import PAGE

_BLOCK = PAGE * LANES * 2  # bytes
_LARGEST_HALF = 65_504


def scratch_bytes(target: Target, width: int, pages: int) -> int:
    """Return the scratch space that one thread needs for a tile's queries, outputs and scores."""
    return target.rows * (2 * width + (pages + 1) * PAGE) * 4


def _halves(values: Value) -> Value:
    """Convert to float16, clamped to be finite: a masked slot is still multiplied by zero, and infinity gives NaN."""
    return values.code.smaller(values.code.larger(values, -_LARGEST_HALF), _LARGEST_HALF).to(HALVES)


@Kernel
def rotate_and_store(
    task: Task,
    qkv: Value,
    pitch: Value,
    heads: Value,
    kv_heads: Value,
    width: Value,  # of a head, padded
    head_dim: Value,
    gains: Value,  # of the query and the key norm, or 0
    eps: Value,
    angles: Value,  # for each position, cosines and then sines
    cache: Value,
    page_bytes: Value,
) -> None:
    """Apply any QK norm and RoPE to one token's queries and keys, and write its keys and values to the cache."""
    code = task.code
    _, position, table = task.row(task.number)
    qkv += task.number * pitch
    angles += position * width * 4
    cache += code.index(table, position // PAGE) * page_bytes
    slot, side = position % PAGE, width * 2  # bytes from a dimension to its partner
    for head in code.range(0, heads + kv_heads):
        start, is_key = qkv + head * width * 4, head >= heads
        with code.when(gains.differs(0)):
            _normalise(code, start, width, head_dim, code.choose(is_key, gains + width * 4, gains), as_float(eps))
        for at in code.range(0, side, 64):
            cos, sin = code.load(FLOATS, angles + at), code.load(FLOATS, angles + side + at)
            low, high = code.load(FLOATS, start + at), code.load(FLOATS, start + side + at)
            code.store(start + at, low * cos - high * sin)
            code.store(start + side + at, high * cos + low * sin)
        with code.when(is_key):
            keys = cache + (head - heads) * width * (PAGE * 4)
            for block in code.range(0, width // LANES):
                key = _halves(code.load(FLOATS, start + block * 64))
                for lane in range(LANES):
                    code.store(keys + block * _BLOCK + slot * 2 + lane * PAGE * 2, key[lane])
                value = _halves(code.load(FLOATS, start + kv_heads * width * 4 + block * 64))
                code.store(keys + width * (PAGE * 2) + block * _BLOCK + slot * (LANES * 2), value)


def _normalise(code: Code, start: Value, width: Value, size: Value, gains: Value, eps: Value) -> None:
    squares = code.variable(0, FLOATS)
    for at in code.range(0, width * 4, 64):
        squares.value = code.math("fma", code.load(FLOATS, start + at), code.load(FLOATS, start + at), squares.value)
    scale = 1 / code.math("sqrt", squares.value.total() / size.to(FLOAT) + eps)
    for at in code.range(0, width * 4, 64):
        code.store(start + at, code.load(FLOATS, start + at) * scale * code.load(FLOATS, gains + at))


def emit_tiles(module: Any, target: Target) -> None:
    for rows in range(1, target.rows + 1):
        _scores(Code(module, f"scores_{rows}", 7), target, rows)
        _outputs(Code(module, f"outputs_{rows}", 7), target, rows)


def _multiply(code: Code, sums: list[list[Variable]], left: Value, blocks: list[Value], fetch: list[Value]) -> None:
    """Add a tile's 16 columns at `left` times each block."""
    for line in code.range(0, LANES):
        for address in fetch:
            code.prefetch(address + line * 32)
        lines = [code.load(HALVES, block + line * 32).to(FLOATS) for block in blocks]
        for row, totals in enumerate(sums):
            factor = code.load(FLOAT, left + line * 4 + row * 64)
            for total, values in zip(totals, lines, strict=True):
                total.value = code.math("fma", values, factor, total.value)


def _keep(code: Code, target: Target, sums: list[list[Variable]], out: Value) -> None:
    for row, totals in enumerate(sums):
        for at, total in enumerate(totals):
            code.store(out + (at * target.rows + row) * 64, total.value)


def _scores(code: Code, target: Target, rows: int) -> None:
    queries, blocks, keys, page_bytes, table, pages, out = code.arguments
    for page in code.range(0, pages, target.vectors):
        starts = [
            keys + code.index(table, code.smaller(page + ahead, pages - 1)) * page_bytes
            for ahead in range(2 * target.vectors)
        ]
        sums = [[code.variable(0, FLOATS) for _ in range(target.vectors)] for _ in range(rows)]
        for block in code.range(0, blocks):
            places = [start + block * _BLOCK for start in starts]
            now, later = places[: target.vectors], places[target.vectors :]
            if rows <= target.rows // 2:  # so few rows leave the memory as the limit
                later += [place + blocks * _BLOCK for place in now]  # the values, for `_outputs`
            _multiply(code, sums, queries + block * (target.rows * 64), now, later)
        _keep(code, target, sums, out + page * (target.rows * 64))
    code.leave()


def _outputs(code: Code, target: Target, rows: int) -> None:
    weights, blocks, keys, page_bytes, table, pages, out = code.arguments
    for block in code.range(0, blocks, target.vectors):
        sums = [[code.variable(0, FLOATS) for _ in range(target.vectors)] for _ in range(rows)]
        for page in code.range(0, pages):
            now, later = (
                [
                    keys
                    + code.index(table, code.smaller(at, pages - 1)) * page_bytes
                    + (blocks + block + side) * _BLOCK
                    for side in range(target.vectors)
                ]
                for at in (page, page + 2)
            )
            _multiply(code, sums, weights + page * (target.rows * 64), now, later)
        _keep(code, target, sums, out + block * (target.rows * 64))
    code.leave()


def _softmax(code: Code, scores: Value, step: int, pages: Value, first: Value, last: Value) -> Value:
    """Turn the scores of slots `first` to `last` into unnormalised softmax weights, in place. Returns their sum."""
    lanes = code.constant(INTS, range(LANES))
    peak, total = code.variable(-3e38, FLOATS), code.variable(0, FLOATS)
    for page in code.range(0, pages):
        slots = lanes + (page * PAGE).to(INT)
        values = code.load(FLOATS, scores + page * step)
        values = code.choose((slots >= first.to(INT)) & (slots <= last.to(INT)), values, -3e38)
        code.store(scores + page * step, values)
        peak.value = code.larger(values, peak.value)
    top = peak.value.fold(code.larger)
    for page in code.range(0, pages):
        weights = exp(code.load(FLOATS, scores + page * step) - top)
        code.store(scores + page * step, weights)
        total.value += weights
    return total.value.total()


@Kernel
def attend(
    task: Task,
    qkv: Value,
    pitch: Value,
    group: Value,  # query heads for each key head
    width: Value,
    scale: Value,
    window: Value,
    causal: Value,  # if 0, every row sees its whole sequence, whose length comes before its page table
    cache: Value,
    page_bytes: Value,
    scratch: Value,
    scratch_pitch: Value,
    out: Value,
    out_pitch: Value,
) -> None:
    """Compute attention. A task is one key head of one tile, and each query head of each token is a row."""
    code, most, step = task.code, task.target.rows, task.target.rows * 64
    head, tile = task.number // task.count, task.number % task.count
    first_token, tokens = (code.index(task.field(Batch.TILE_LIST), tile * 2 + at) for at in (0, 1))
    _, start, table = task.row(first_token)
    last = code.variable(0)
    with code.when(causal.equals(0)):
        last.value = code.index(table, -1) - 1
    blocks = width // LANES
    queries = scratch + task.thread * scratch_pitch
    outputs, scores, totals = queries + blocks * step, queries + blocks * (2 * step), code.stack(most * 4)

    def place(row: Value, buffer: Value, buffer_pitch: Value) -> Value:
        return buffer + (first_token + row // group) * buffer_pitch + (head * group + row % group) * width * 4

    def last_seen(row: Value) -> Value:
        return code.choose(causal > 0, start + row // group, last.value)

    rows = tokens * group
    parts = (rows + (most - 1)) // most
    for part in code.range(0, parts):
        first = rows * part // parts
        size = rows * (part + 1) // parts - first
        first_page = code.larger(start + first // group - window + 1, 0) // PAGE
        pages = last_seen(first + size - 1) // PAGE + 1 - first_page
        where = (blocks, cache + head * width * (PAGE * 4), page_bytes, table + first_page * 4, pages)
        for row in code.range(0, size):
            query = place(first + row, qkv, pitch)
            for block in code.range(0, blocks):
                code.store(queries + block * step + row * 64, code.load(FLOATS, query + block * 64) * as_float(scale))
        for case in code.cases(size, most):
            code.call(f"scores_{case}", VOID, queries, *where, scores)
        for row in code.range(0, size):
            end = last_seen(first + row) - first_page * PAGE
            code.store(totals + row * 4, _softmax(code, scores + row * 64, step, pages, end - window + 1, end))
        for case in code.cases(size, most):
            code.call(f"outputs_{case}", VOID, scores, *where, outputs)
        for row in code.range(0, size):
            result, share = place(first + row, out, out_pitch), 1 / code.load(FLOAT, totals + row * 4)
            for block in code.range(0, blocks):
                code.store(result + block * 64, code.load(FLOATS, outputs + block * step + row * 64) * share)
