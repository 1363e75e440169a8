"""The kernels that treat each token by itself."""

import triton
import triton.language as tl

from headrace_worker.engine.backends.cuda.kernels import wait_for_previous
from headrace_worker.engine.paged import runner

PAGE, EMBEDDED = tl.constexpr(runner.PAGE), tl.constexpr(runner.EMBEDDED)
PENDING = tl.constexpr(-2)  # less its sequence's row, the token that stands for that row's latest draw


@triton.jit(do_not_specialize=["count"])
def resolve(
    tokens: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,  # comes with where each token's page table starts, or -1 for padding
    tables: tl.tensor,
    latest: tl.tensor,
    count: int,
    BLOCK: tl.constexpr,
) -> None:
    """Fill in the pending tokens, and look up the slot in the KV cache of each token."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(tokens + at, mask=at < count, other=0)
    tl.store(tokens + at, tl.load(latest + (PENDING - token), mask=token <= PENDING), mask=token <= PENDING)
    table = tl.load(slots + at, mask=at < count, other=-1)
    position = tl.load(positions + at, mask=table >= 0, other=0)
    page = tl.load(tables + table + position // PAGE, mask=table >= 0, other=0)
    tl.store(slots + at, page * PAGE + position % PAGE, mask=table >= 0)


@triton.jit
def embed(
    tokens: tl.tensor,
    table: tl.tensor,
    given: tl.tensor,  # has the embedding of each token that is EMBEDDED, in that token's row
    residual: tl.tensor,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, lane = tl.program_id(0), tl.arange(0, LANES)
    token = tl.load(tokens + row).to(tl.int64)
    looked_up = tl.load(table + token * STRIDE + lane, mask=(lane < STRIDE) & (token != EMBEDDED))
    ready = tl.load(given + row * STRIDE + lane, mask=(lane < STRIDE) & (token == EMBEDDED))
    tl.store(residual + row * STRIDE + lane, tl.where(token == EMBEDDED, ready, looked_up), mask=lane < STRIDE)


@triton.jit
def add_and_norm(
    residual: tl.tensor,  # [tokens, STRIDE], with zeros beyond WIDTH
    update: tl.tensor,  # is added to it first, unless it is None
    gains: tl.tensor,
    normed: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """RMSNorm, with one program for each token in a batch of any size."""
    lane = tl.arange(0, LANES)
    at, inside = tl.program_id(0) * STRIDE + lane, lane < STRIDE
    gain = tl.load(gains + lane, mask=inside).to(tl.float32)
    wait_for_previous(EARLY)
    state = tl.load(residual + at, mask=inside, other=0.0)
    if update is not None:
        added = state.to(tl.float32) + tl.load(update + at, mask=inside, other=0.0).to(tl.float32)
        state = added.to(state.dtype)
        tl.store(residual + at, state, mask=inside)
    exact = state.to(tl.float32)
    tl.store(normed + at, (exact * tl.rsqrt(tl.sum(exact * exact) / WIDTH + eps) * gain).to(state.dtype), mask=inside)


@triton.jit
def add_and_layer_norm(
    stream: tl.tensor,  # [tokens, STRIDE], with zeros beyond WIDTH; it gets the result
    update: tl.tensor,
    norm: tl.tensor,  # [2, STRIDE]: the gains and the bias
    eps: float,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    lane = tl.arange(0, LANES)
    at, inside = tl.program_id(0) * STRIDE + lane, lane < WIDTH
    state = tl.load(stream + at, mask=inside, other=0.0).to(tl.float32)
    state += tl.load(update + at, mask=inside, other=0.0).to(tl.float32)
    state = tl.where(inside, state - tl.sum(state) / WIDTH, 0.0)
    gain, bias = tl.load(norm + lane, mask=inside), tl.load(norm + STRIDE + lane, mask=inside)
    normed = state * tl.rsqrt(tl.sum(state * state) / WIDTH + eps) * gain.to(tl.float32) + bias.to(tl.float32)
    tl.store(stream + at, normed.to(stream.dtype.element_ty), mask=inside)


@triton.jit
def rope_and_store(
    qkv: tl.tensor,  # [tokens, STRIDE]: the heads of the query, then those of the key and of the value
    head_gains: tl.tensor,  # [2, WIDTH], for queries and keys; None where heads have no norm
    rotations: tl.tensor,  # [positions, WIDTH]: cosines, then sines
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,  # [pages, KV_HEADS, PAGE, WIDTH], like the next
    values: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    HALF_LANES: tl.constexpr,
    TOGETHER: tl.constexpr,  # heads in a program; it divides KV_HEADS, so they are all of one kind
    EARLY: tl.constexpr,
) -> None:
    """Norm and rotate the queries in place, and the keys on their way into the KV cache, beside the values."""
    HALF: tl.constexpr = WIDTH // 2
    wait_for_previous(EARLY)
    row, first_head = tl.program_id(0), tl.program_id(1) * TOGETHER
    slot = tl.load(slots + row).to(tl.int64)
    if slot < 0:
        return
    head, lane = first_head + tl.arange(0, TOGETHER)[:, None], tl.arange(0, HALF_LANES)[None, :]
    at, inside = qkv + row * STRIDE + head * WIDTH + lane, lane < HALF
    front = tl.load(at, mask=inside, other=0.0).to(tl.float32)
    back = tl.load(at + HALF, mask=inside, other=0.0).to(tl.float32)
    if first_head < HEADS + KV_HEADS:
        if head_gains is not None:
            gain = head_gains + (first_head >= HEADS) * WIDTH + lane
            inverse = tl.rsqrt(tl.sum(front * front + back * back, 1) / WIDTH + eps)[:, None]
            front = front * inverse * tl.load(gain, mask=inside).to(tl.float32)
            back = back * inverse * tl.load(gain + HALF, mask=inside).to(tl.float32)
        rotation = rotations + tl.load(positions + row) * WIDTH + lane
        cosine, sine = tl.load(rotation, mask=inside), tl.load(rotation + HALF, mask=inside)
        front, back = front * cosine - back * sine, back * cosine + front * sine
    if first_head >= HEADS:
        cache = keys if first_head < HEADS + KV_HEADS else values
        at = cache + ((slot // PAGE * KV_HEADS + (head - HEADS) % KV_HEADS) * PAGE + slot % PAGE) * WIDTH + lane
    tl.store(at, front.to(qkv.dtype.element_ty), mask=inside)
    tl.store(at + HALF, back.to(qkv.dtype.element_ty), mask=inside)


@triton.jit
def store(
    heads: tl.tensor,  # [tokens, KV_HEADS, WIDTH]
    slots: tl.tensor,
    cache: tl.tensor,  # [pages, KV_HEADS, PAGE, WIDTH]
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Put keys or values that transformers' modules made into the KV cache."""
    row, head, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, LANES)
    slot = tl.load(slots + row).to(tl.int64)
    vector = tl.load(heads + (row * KV_HEADS + head) * WIDTH + lane, mask=lane < WIDTH)
    at = ((slot // PAGE * KV_HEADS + head) * PAGE + slot % PAGE) * WIDTH + lane
    tl.store(cache + at, vector, mask=(lane < WIDTH) & (slot >= 0))
