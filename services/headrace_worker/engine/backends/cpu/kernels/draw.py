"""Sampling by Gumbel argmax, on all cores. It reports the winner's lead, so the caller can redo a close draw."""

import struct

from headrace_worker.engine.backends.cpu.kernels.ir import FLOAT, FLOATS, INT, INTS, LANES, LONG, SHORT, Value, exp, log
from headrace_worker.engine.backends.cpu.kernels.ops import Batch, Kernel, Task
from headrace_worker.engine.sampling.draw import MIXERS, REACH

# Row, temperature, key and whether to rank. Then, filled in: the token, its lead over the next, its score, and how
# many tokens are likelier, with their share of the probability.
RECORD = struct.Struct("<ifQi" + "iffif")


@Kernel
def draw_rows(task: Task, logits: Value, pitch: Value, width: Value) -> None:
    code = task.code
    record = task.field(Batch.ROW_LIST) + task.number * RECORD.size
    logits += code.index(record) * pitch
    temperature, lanes = code.load(FLOAT, record + 4), code.constant(INTS, range(LANES))

    peak = code.variable(-3e38, FLOATS)
    for at in code.range(0, width, 2 * LANES):
        both = (code.load(FLOATS, logits + at * 4 + side) for side in (0, 64))
        peak.value = code.larger(code.larger(*both), peak.value)
    top = peak.value.fold(code.larger)

    def scores(at: Value) -> Value:
        return (code.load(FLOATS, logits + at * 4) - top) * (1 / code.larger(temperature, 1e-9))

    best, second, tokens = code.variable(-3e38, FLOATS), code.variable(-3e38, FLOATS), code.variable(0, INTS)
    for at in code.range(0, width, LANES):
        near = code.load(FLOATS, logits + at * 4) >= top - temperature * REACH
        with code.when(near.view(SHORT).differs(0)):
            bits = here = lanes + at.to(INT)
            for half, mixer in enumerate(MIXERS):
                bits = (bits ^ code.load(INT, record + 8 + half * 4)) * mixer
                bits = (bits ^ (bits >> 15)) * MIXERS[0]
                bits ^= bits >> 16
            noise = 0 - log(0 - log(((bits >> 9).to(FLOATS) + 0.5) * 2**-23))
            noisy = code.choose(near, code.choose(temperature > 0, scores(at) + noise, 0), -3e38)
            second.value = code.larger(code.smaller(noisy, best.value), second.value)
            tokens.value = code.choose(noisy > best.value, here, tokens.value)
            best.value = code.larger(noisy, best.value)
    winning = best.value.fold(code.larger)
    token = code.choose(best.value.equals(winning), tokens.value, 2**31 - 1).fold(code.smaller)
    runner_up = code.choose(tokens.value.equals(token), second.value, best.value).fold(code.larger)
    own = code.load(FLOAT, logits + token.to(LONG) * 4)
    for offset, value in ((20, token), (24, winning - runner_up), (28, (own - top) / temperature)):
        code.store(record + offset, value)

    with code.when(code.index(record, 4) > 0):
        count, mass, total = code.variable(0, INTS), code.variable(0, FLOATS), code.variable(0, FLOATS)
        for at in code.range(0, width, LANES):
            likelier, weights = code.load(FLOATS, logits + at * 4) > own, exp(scores(at))
            count.value += likelier.to(INTS, signed=False)
            mass.value += code.choose(likelier, weights, 0)
            total.value += weights
        code.store(record + 32, count.value.total())
        code.store(record + 36, mass.value.total() / total.value.total())
