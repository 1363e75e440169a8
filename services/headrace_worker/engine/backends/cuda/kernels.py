# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The Triton kernels. Triton reads annotations as its own types, so only the compile-time constants have any."""

import triton
import triton.language as tl


@triton.jit
def attend(
    query,  # [tokens, HEADS, KEY]
    keys,  # [slots, KV_HEADS, KEY]
    values,  # [slots, KV_HEADS, VALUE]
    output,  # [tokens, HEADS, SPLITS, VALUE]
    log_sums,  # [tokens, HEADS, SPLITS]; written where SPLITS > 1
    tiles,  # [tiles, 4]: the first token's row and position, the count of tokens, and where their page table starts
    tables,
    scale,
    softcap,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    WINDOW: tl.constexpr,
    CAPPED: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """One program takes a few tokens of one sequence, and heads that share a key, through one split of the context."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    PARTS: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    tile = tiles + 4 * tl.program_id(0)
    first_row = tl.load(tile)
    start = tl.load(tile + 1).to(tl.int32)
    count = tl.load(tile + 2).to(tl.int32)
    table = tables + tl.load(tile + 3)
    kv_head = tl.program_id(1) // PARTS
    split = tl.program_id(2)

    token = tl.arange(0, ROWS) // TILE_HEADS
    member = tl.program_id(1) % PARTS * TILE_HEADS + tl.arange(0, ROWS) % TILE_HEADS
    real = (token < count) & (member < GROUP)
    row, head, position = first_row + token, kv_head * GROUP + member, start + token
    key_lane, value_lane = tl.arange(0, KEY_LANES), tl.arange(0, VALUE_LANES)
    asked = tl.load(
        query + (row * HEADS + head)[:, None] * KEY + key_lane[None, :],
        mask=real[:, None] & (key_lane < KEY)[None, :],
        other=0.0,
    )

    first = tl.maximum(start - WINDOW + 1, 0) if WINDOW > 0 else 0
    share = tl.cdiv(start + count - first, SPLITS * BLOCK) * BLOCK
    low = first + split * share
    high = tl.minimum(low + share, start + count)

    # The online softmax. The peak starts finite, so that a row that sees nothing of a block gets no NaN.
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, VALUE_LANES], tl.float32)
    for block in range(low, high, BLOCK):
        seen = block + tl.arange(0, BLOCK)
        held = seen < high
        page = tl.load(table + seen // PAGE, mask=held, other=0)
        slot = (page * PAGE + seen % PAGE) * KV_HEADS + kv_head
        key_mask = held[None, :] & (key_lane < KEY)[:, None]
        scores = tl.dot(asked, tl.load(keys + slot[None, :] * KEY + key_lane[:, None], mask=key_mask, other=0.0))
        scores *= scale
        if CAPPED:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        visible = held[None, :] & (seen[None, :] <= position[:, None])
        if WINDOW > 0:
            visible = visible & (seen[None, :] > position[:, None] - WINDOW)
        scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        fade = tl.exp(peak - higher)
        value_mask = held[:, None] & (value_lane < VALUE)[None, :]
        value = tl.load(values + slot[:, None] * VALUE + value_lane[None, :], mask=value_mask, other=0.0)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None])
        total = total * fade + tl.sum(weights, 1)
        peak = higher

    total = tl.where(total > 0, total, 1.0)
    place = (row * HEADS + head) * SPLITS + split
    tl.store(
        output + place[:, None] * VALUE + value_lane[None, :],
        (mixed / total[:, None]).to(output.dtype.element_ty),
        mask=real[:, None] & (value_lane < VALUE)[None, :],
    )
    if SPLITS > 1:
        tl.store(log_sums + place, peak + tl.log(total), mask=real)


@triton.jit
def join(parts, log_sums, output, VALUE: tl.constexpr, VALUE_LANES: tl.constexpr, SPLITS: tl.constexpr):
    """One program weighs the splits of one head of one token together."""
    places = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS)
    lane = tl.arange(0, VALUE_LANES)
    logs = tl.load(log_sums + places)
    weights = tl.exp(logs - tl.max(logs, 0))
    part = tl.load(parts + places[:, None] * VALUE + lane[None, :], mask=(lane < VALUE)[None, :], other=0.0)
    mixed = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + tl.program_id(0) * VALUE + lane, mixed.to(output.dtype.element_ty), mask=lane < VALUE)


@triton.jit
def gumbel_argmax(
    logits,  # [draws, VOCABULARY]
    keys,  # [draws, 2]: the halves of each draw's key
    bests,
    floors,  # a token whose logit is lower stays out
    temperatures,
    peaks,  # [draws, blocks]
    winners,  # [draws, blocks]
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    FIRST_MIXER: tl.constexpr,
    SECOND_MIXER: tl.constexpr,
):
    """One program adds the noise of `noise.gumbel` to one block of one row, and reports the block's winner."""
    draw, block = tl.program_id(0), tl.program_id(1)
    token = block * BLOCK + tl.arange(0, BLOCK)
    logit = tl.load(logits + draw.to(tl.int64) * VOCABULARY + token, mask=token < VOCABULARY, other=float("-inf"))
    first, second = tl.full([], FIRST_MIXER, tl.uint32), tl.full([], SECOND_MIXER, tl.uint32)
    bits = token.to(tl.uint32)
    for half in tl.static_range(2):
        bits = (bits ^ tl.load(keys + 2 * draw + half).to(tl.uint32)) * (first if half == 0 else second)
        bits = (bits ^ (bits >> 15)) * first
        bits = bits ^ (bits >> 16)
    uniform = ((bits >> 9).to(tl.float32) + 0.5) / 8388608.0
    noisy = (logit - tl.load(bests + draw)) / tl.load(temperatures + draw) - tl.log(-tl.log(uniform))
    peak, at = tl.max(tl.where(logit >= tl.load(floors + draw), noisy, float("-inf")), 0, return_indices=True)
    place = draw * tl.num_programs(1) + block
    tl.store(peaks + place, peak)
    tl.store(winners + place, block * BLOCK + at)
