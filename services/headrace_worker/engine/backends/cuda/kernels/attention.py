"""Paged attention whose bits are the same in a prompt, in any of its chunks and in a decode. Three things make them so:

- Blocks and segments of keys begin at fixed positions of the sequence, and segments are merged from left to right,
  whether one program works through them or each has its own.
- The softmax is in base 2 and its running peak is a whole number, so scaling to a new peak loses no bit. A block that
  a token cannot see then changes nothing, and it does not matter which other tokens share its tile.
- The softmax's denominator is a product with ones, since the order of `tl.sum` would follow the tile's layout.
"""

import triton
import triton.language as tl

from headrace_worker.engine.backends.cuda.kernels import dot, load_lanes, wait_for_previous
from headrace_worker.engine.backends.cuda.kernels.tokenwise import PAGE

BLOCK, SEGMENT = tl.constexpr(64), tl.constexpr(256)  # keys; other sizes would give other bits
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that subtracting it makes no NaN
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _first_seen(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    if WINDOW > 0:
        return tl.maximum(position - WINDOW + 1, 0)
    else:
        return 0


@triton.jit
def _softmax_over(
    first: tl.tensor,
    end: tl.tensor,
    query: tl.tensor,
    position: tl.tensor,  # of each row of the query
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    kv_head: tl.tensor,
    scale: float,
    KV_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Attend to the keys from `first` to `end`. Returns each row's peak, denominator and numerator."""
    ROWS: tl.constexpr = query.shape[0]
    peak = tl.full([ROWS], _NO_PEAK, tl.float32)
    denominator, numerator = tl.zeros([ROWS, 16], tl.float32), tl.zeros([ROWS, VALUE_LANES], tl.float32)
    ones = tl.full([BLOCK, 16], 1, query.dtype)
    exponent = (SOFTCAP if SOFTCAP > 0 else scale) * _LOG2_E
    for block in range(first, end, BLOCK):
        seen = block + tl.arange(0, BLOCK)
        # A slot that was never written may hold NaN, which a weight of zero would not hide.
        written = tl.minimum(seen, end - 1)
        slot = (tl.load(table + written // PAGE).to(tl.int64) * KV_HEADS + kv_head) * PAGE + written % PAGE
        key = load_lanes(keys + slot[None, :] * KEY, tl.arange(0, query.shape[1])[:, None], KEY)
        scores = dot(query, key, tl.zeros([ROWS, BLOCK], tl.float32))
        if SOFTCAP > 0:
            scores = 2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1  # tanh
        visible = seen[None, :] <= position[:, None]
        if WINDOW > 0:
            visible &= seen[None, :] > position[:, None] - WINDOW
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.ceil(tl.max(scores, 1) * exponent))
        weights = tl.exp2(tl.fma(scores, exponent, -new_peak[:, None])).to(query.dtype)
        decay = tl.exp2(peak - new_peak)[:, None]
        value = load_lanes(values + slot[:, None] * VALUE, tl.arange(0, VALUE_LANES)[None, :], VALUE)
        numerator = dot(weights, value, numerator * decay)
        denominator = dot(weights, ones, denominator * decay)
        peak = new_peak
    return peak, tl.max(denominator, 1), numerator


@triton.jit
def _nothing_yet(ROWS: tl.constexpr, VALUE_LANES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    peak = tl.full([ROWS], _NO_PEAK, tl.float32)
    return peak, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, VALUE_LANES], tl.float32)


@triton.jit
def _merge(
    peak: tl.tensor,
    denominator: tl.tensor,
    numerator: tl.tensor,
    later_peak: tl.tensor,
    later_denominator: tl.tensor,
    later_numerator: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_peak = tl.maximum(peak, later_peak)
    earlier, later = tl.exp2(peak - new_peak), tl.exp2(later_peak - new_peak)
    denominator = denominator * earlier + later_denominator * later
    return new_peak, denominator, numerator * earlier[:, None] + later_numerator * later[:, None]


@triton.jit
def attend(
    queries: tl.tensor,  # [tokens, QUERY_STRIDE], beginning with HEADS times KEY
    keys: tl.tensor,  # [pages, KV_HEADS, PAGE, KEY]
    values: tl.tensor,  # [pages, KV_HEADS, PAGE, VALUE]
    outputs: tl.tensor,  # [tokens, OUTPUT_STRIDE], beginning with HEADS times VALUE
    tiles: tl.tensor,  # [tiles, 4]: the first token's row and position, the count of tokens, where their table starts
    tables: tl.tensor,
    numerators: tl.tensor,  # [tokens, HEADS, segments, VALUE_LANES]; only if SPLIT, like the next
    statistics: tl.tensor,  # [tokens, HEADS, segments, 2]: the peak and the denominator
    segments: int,
    scale: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    CAUSAL: tl.constexpr,  # if not, all see the whole sequence, and a tile has its length in place of a position
    GROUP_LANES: tl.constexpr,  # the rows that one token takes: at least the heads that share a key
    ROWS: tl.constexpr,
    SPLIT: tl.constexpr,  # programs share out a tile's segments, and `merge_segments` has to follow
    EARLY: tl.constexpr,
) -> None:
    """One program takes a few tokens of one sequence, with all the heads that share one key."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    wait_for_previous(EARLY)
    kv_head = tl.program_id(0)
    tile = tiles + 4 * (tl.num_programs(1) - 1 - tl.program_id(1))  # a prompt's last tiles take longest
    start, count, table = tl.load(tile + 1), tl.load(tile + 2), tables + tl.load(tile + 3)
    first, end = _first_seen(start, WINDOW) // BLOCK * BLOCK, start + count if CAUSAL else start
    first_segment = first // SEGMENT + tl.program_id(2)
    if count == 0 or first_segment * SEGMENT >= end:
        return

    token, member = tl.arange(0, ROWS) // GROUP_LANES, tl.arange(0, ROWS) % GROUP_LANES
    row, head, real = tl.load(tile) + token, kv_head * GROUP + member, (token < count) & (member < GROUP)
    position = start + token if CAUSAL else tl.full([ROWS], end - 1, tl.int32)
    key_lane, lane = tl.arange(0, KEY_LANES)[None, :], tl.arange(0, VALUE_LANES)[None, :]
    query_at = queries + (row * QUERY_STRIDE + head * KEY)[:, None] + key_lane
    query = tl.load(query_at, mask=real[:, None] & (key_lane < KEY), other=0.0)

    peak, denominator, numerator = _nothing_yet(ROWS, VALUE_LANES)
    for segment in range(first_segment, tl.cdiv(end, SEGMENT), tl.num_programs(2) if SPLIT else 1):
        low, high = tl.maximum(segment * SEGMENT, first), tl.minimum(segment * SEGMENT + SEGMENT, end)
        own_peak, own_denominator, own_numerator = _softmax_over(
            *(low, high, query, position, keys, values, table, kv_head, scale),
            *(KV_HEADS, KEY, VALUE, VALUE_LANES, WINDOW, SOFTCAP),
        )
        if SPLIT:
            at = (row * HEADS + head) * segments + segment
            tl.store(statistics + 2 * at, own_peak, mask=real)
            tl.store(statistics + 2 * at + 1, own_denominator, mask=real)
            tl.store(numerators + at[:, None] * VALUE_LANES + lane, own_numerator, mask=real[:, None])
        else:
            peak, denominator, numerator = _merge(
                peak, denominator, numerator, own_peak, own_denominator, own_numerator
            )
    if not SPLIT:
        mixed = (numerator * (1 / denominator)[:, None]).to(query.dtype)
        output_at = outputs + (row * OUTPUT_STRIDE + head * VALUE)[:, None] + lane
        tl.store(output_at, mixed, mask=real[:, None] & (lane < VALUE))


@triton.jit
def merge_segments(
    numerators: tl.tensor,
    statistics: tl.tensor,
    outputs: tl.tensor,
    positions: tl.tensor,
    split_rows: tl.tensor,  # one number: so many tokens, at the start of the step, were in the tiles that were split
    segments: int,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One program finishes one head of one token, from what `attend` left for each segment."""
    wait_for_previous(EARLY)
    row, head, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, VALUE_LANES)[None, :]
    if row >= tl.load(split_rows):
        return
    position = tl.load(positions + row)
    end = position // SEGMENT + 1
    peak, denominator, numerator = _nothing_yet(1, VALUE_LANES)
    for eight in range(_first_seen(position, WINDOW) // SEGMENT, end, 8):
        for offset in tl.static_range(8):  # unrolled, so that their loads overlap
            at, real = (row * HEADS + head) * segments + eight + offset + tl.arange(0, 1), eight + offset < end
            peak, denominator, numerator = _merge(
                *(peak, denominator, numerator),
                tl.load(statistics + 2 * at, mask=real, other=_NO_PEAK),
                tl.load(statistics + 2 * at + 1, mask=real, other=0.0),
                tl.load(numerators + at[:, None] * VALUE_LANES + lane, mask=real, other=0.0),
            )
    mixed = (numerator * (1 / denominator)[:, None]).to(outputs.dtype.element_ty)
    tl.store(outputs + row * OUTPUT_STRIDE + head * VALUE + lane, mixed, mask=lane < VALUE)
