"""`sampling/draw.py` on the device. No program sees more than one row, so a draw cannot depend on the others."""

import triton
import triton.language as tl

from headrace_worker.engine.sampling import draw

# A draw's record: 32-bit fields, of which those from TEMPERATURE on are floats.
OUTPUT, ROW, FORCED, KEY_LOW, KEY_HIGH, DRAW_MASK, LOGPROB_MASK, ALTERNATIVES, TOP_K = map(tl.constexpr, range(9))
TEMPERATURE, REACH, TOP_P, LOG_MIN_P, FIELDS = map(tl.constexpr, range(9, 14))
BLOCK = tl.constexpr(4096)  # tokens of the vocabulary
_MIXER, _OTHER_MIXER = map(tl.constexpr, draw.MIXERS)
_INFINITY = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(-1e30)  # where minus infinity marks an alternative as taken, this stands for it


@triton.jit
def _float(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.float32, bitcast=True)


@triton.jit
def _masked_logits(
    logits: tl.tensor,
    stride: int,
    record: tl.tensor,
    masks: tl.tensor,
    mask: tl.tensor,
    token: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    """A draw's logits in float32. They are minus infinity outside the bitmask of number `mask`, unless that is -1."""
    bits = tl.load(masks + mask * tl.cdiv(VOCABULARY, 8) + token // 8, mask=(token < VOCABULARY) & (mask >= 0), other=0)
    allowed = (mask < 0) | ((bits.to(tl.int32) >> token % 8) & 1 != 0)
    row = logits + tl.load(record + OUTPUT).to(tl.int64) * stride
    found = tl.load(row + token, mask=token < VOCABULARY, other=-_INFINITY).to(tl.float32)
    return tl.where(allowed, found, -_INFINITY)


@triton.jit
def gather(
    logits: tl.tensor, stride: int, records: tl.tensor, masks: tl.tensor, copies: tl.tensor, VOCABULARY: tl.constexpr
) -> None:
    """Give each draw a masked copy of its logits, which penalties and biases may then change."""
    record, token = records + tl.program_id(0) * FIELDS, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    found = _masked_logits(logits, stride, record, masks, tl.load(record + DRAW_MASK), token, VOCABULARY)
    tl.store(copies + tl.program_id(0) * VOCABULARY + token, found, mask=token < VOCABULARY)


@triton.jit
def _measure(
    row: tl.tensor,
    cut: tl.tensor,
    best: tl.tensor,
    coldness: tl.tensor,
    VOCABULARY: tl.constexpr,
    BY_WEIGHT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Count or weigh the logits from `cut` up. Also returns the lowest of them, and the highest of the rest."""
    amount = tl.zeros([BLOCK], tl.float32)
    lowest_in, highest_out = tl.full([BLOCK], _INFINITY, tl.float32), tl.full([BLOCK], -_INFINITY, tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        token = first + tl.arange(0, BLOCK)
        logit = tl.load(row + token, mask=token < VOCABULARY, other=-_INFINITY)
        amount += tl.where(logit >= cut, tl.exp((logit - best) * coldness) if BY_WEIGHT else 1.0, 0.0)
        lowest_in = tl.minimum(lowest_in, tl.where(logit >= cut, logit, _INFINITY))
        highest_out = tl.maximum(highest_out, tl.where(logit >= cut, -_INFINITY, logit))
    return tl.sum(amount.to(tl.float64)), tl.min(lowest_in), tl.max(highest_out)


@triton.jit
def _highest_cut(
    row: tl.tensor,
    low: tl.tensor,
    best: tl.tensor,
    coldness: tl.tensor,
    needed: tl.tensor,
    VOCABULARY: tl.constexpr,
    BY_WEIGHT: tl.constexpr,
) -> tl.tensor:
    """The highest cut from `low` up that keeps the `needed` count or weight. Each halving moves on to a real logit."""
    high = best
    while low < high:
        middle = (low + high) * 0.5
        middle = tl.where((middle > low) & (middle < high), middle, high)
        amount, lowest_in, highest_out = _measure(row, middle, best, coldness, VOCABULARY, BY_WEIGHT)
        low, high = tl.where(amount >= needed, lowest_in, low), tl.where(amount >= needed, high, highest_out)
    return low


@triton.jit
def find_cuts(
    copies: tl.tensor, records: tl.tensor, bests: tl.tensor, cuts: tl.tensor, VOCABULARY: tl.constexpr
) -> None:
    """Find each draw's lowest logit that top-k and then top-p keep, by bisection. Equal logits stay or go together."""
    number = tl.program_id(0)
    row, record, best = copies + number * VOCABULARY, records + number * FIELDS, tl.load(bests + number)
    cut, temperature = best - _float(record + REACH), _float(record + TEMPERATURE)
    if temperature > 0 and tl.abs(best) < _INFINITY:
        top_k, top_p = tl.load(record + TOP_K), _float(record + TOP_P)
        if top_k > 0:
            cut = _highest_cut(row, cut, best, 1 / temperature, top_k.to(tl.float64), VOCABULARY, False)
        if top_p < 1:
            weight, cut, _ = _measure(row, cut, best, 1 / temperature, VOCABULARY, True)
            cut = _highest_cut(row, cut, best, 1 / temperature, weight * top_p.to(tl.float64), VOCABULARY, True)
    tl.store(cuts + number, cut)


@triton.jit
def gumbel_argmax(
    copies: tl.tensor,
    records: tl.tensor,
    bests: tl.tensor,
    cuts: tl.tensor,
    peaks: tl.tensor,  # [draws, blocks], like the next
    winners: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:
    """One program adds the noise of `draw.gumbel` to one block of one draw, and reports the block's winner."""
    number, first = tl.program_id(0), tl.program_id(1) * BLOCK
    record, token = records + number * FIELDS, first + tl.arange(0, BLOCK)
    temperature = _float(record + TEMPERATURE)
    if temperature == 0:
        return
    bits = token.to(tl.uint32)
    mixer, other_mixer = tl.full([], _MIXER, tl.uint32), tl.full([], _OTHER_MIXER, tl.uint32)
    for half in tl.static_range(2):
        bits = (bits ^ tl.load(record + KEY_LOW + half).to(tl.uint32)) * (mixer if half == 0 else other_mixer)
        bits = (bits ^ (bits >> 15)) * mixer
        bits = bits ^ (bits >> 16)
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * (1 / 8388608)
    logit = tl.load(copies + number * VOCABULARY + token, mask=token < VOCABULARY, other=-_INFINITY)
    score = tl.div_rn(logit - tl.load(bests + number), temperature)
    kept = (logit >= tl.load(cuts + number)) & (score >= _float(record + LOG_MIN_P))
    peak, at = tl.max(tl.where(kept, score - tl.log(-tl.log(uniform)), -_INFINITY), 0, return_indices=True)
    place = number * tl.num_programs(1) + tl.program_id(1)
    tl.store(peaks + place, peak)
    tl.store(winners + place, first + at)


@triton.jit
def choose(
    records: tl.tensor,
    bests: tl.tensor,
    tokens: tl.tensor,  # comes with each draw's likeliest token, which a greedy draw keeps
    peaks: tl.tensor,
    winners: tl.tensor,
    latest: tl.tensor,
    BLOCKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Settle each draw's token, and note it as its row's latest."""
    number, lane = tl.program_id(0), tl.arange(0, LANES)
    record, token = records + number * FIELDS, tl.load(tokens + number).to(tl.int32)
    if _float(record + TEMPERATURE) > 0 and tl.abs(tl.load(bests + number)) < _INFINITY:
        block = tl.argmax(tl.load(peaks + number * BLOCKS + lane, mask=lane < BLOCKS, other=-_INFINITY), 0)
        token = tl.load(winners + number * BLOCKS + block)
    forced, row = tl.load(record + FORCED), tl.load(record + ROW)
    token = tl.where(forced >= 0, forced, token)
    tl.debug_barrier()  # every thread has read `tokens` before one writes it
    tl.store(tokens + number, token)
    tl.store(latest + row, token, mask=row >= 0)


@triton.jit
def _write_highest(values: tl.tensor, tokens: tl.tensor, count: tl.tensor, pairs: tl.tensor) -> None:
    """Write the `count` highest values, each with its token. Of equal ones, the first goes first."""
    lane = tl.arange(0, values.shape[0])
    for rank in range(count):
        value, at = tl.max(values, 0, return_indices=True)
        tl.store(pairs + 2 * rank, value)
        tl.store(pairs + 2 * rank + 1, tl.sum(tl.where(lane == at, tokens, 0)))
        values = tl.where(lane == at, -_INFINITY, values)


@triton.jit
def summarize_blocks(
    logits: tl.tensor,
    stride: int,
    records: tl.tensor,
    masks: tl.tensor,
    summaries: tl.tensor,  # [draws, blocks, 1 + MOST, 2]: the peak and the weight, then the highest logits and tokens
    VOCABULARY: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    """The first half of the logprobs: one program for each block of each draw that wants any."""
    record, token = records + tl.program_id(0) * FIELDS, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    alternatives = tl.load(record + ALTERNATIVES)
    if alternatives < 0:
        return
    logit = _masked_logits(logits, stride, record, masks, tl.load(record + LOGPROB_MASK), token, VOCABULARY)
    peak = tl.maximum(tl.max(logit), _LOWEST)
    summary = summaries + (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * (2 + 2 * MOST)
    tl.store(summary, peak)
    tl.store(summary + 1, tl.sum(tl.exp(logit - peak)))
    ranked = tl.where(token < VOCABULARY, tl.maximum(logit, _LOWEST), -_INFINITY)
    _write_highest(ranked, token, alternatives, summary + 2)


@triton.jit
def summarize(
    logits: tl.tensor,
    stride: int,
    records: tl.tensor,
    masks: tl.tensor,
    summaries: tl.tensor,
    tokens: tl.tensor,
    reports: tl.tensor,  # [draws, 2 + MOST, 2]: as a block's summary, but with the drawn token before the highest
    VOCABULARY: tl.constexpr,
    MOST: tl.constexpr,
    BLOCKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """The second half: one program joins the summaries of one draw's blocks."""
    number = tl.program_id(0)
    record, report = records + number * FIELDS, reports + number * (4 + 2 * MOST)
    alternatives, own = tl.load(record + ALTERNATIVES), summaries + number * BLOCKS * (2 + 2 * MOST)
    if alternatives < 0:
        return
    block = tl.arange(0, LANES)
    peaks = tl.load(own + block * (2 + 2 * MOST), mask=block < BLOCKS, other=_LOWEST)
    weights = tl.load(own + block * (2 + 2 * MOST) + 1, mask=block < BLOCKS, other=0.0)
    tl.store(report, tl.max(peaks))
    tl.store(report + 1, tl.sum(weights * tl.exp(peaks - tl.max(peaks))))
    token = tl.load(tokens + number)
    mask = tl.load(record + LOGPROB_MASK)
    tl.store(report + 2, _masked_logits(logits, stride, record, masks, mask, token, VOCABULARY))
    tl.store(report + 3, token)

    candidate = tl.arange(0, LANES * MOST)
    pair = own + candidate // MOST * (2 + 2 * MOST) + 2 + candidate % MOST * 2
    real = (candidate // MOST < BLOCKS) & (candidate % MOST < alternatives)
    values, candidates = tl.load(pair, mask=real, other=-_INFINITY), tl.load(pair + 1, mask=real, other=0.0)
    _write_highest(values, candidates, alternatives, report + 4)
