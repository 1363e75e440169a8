"""The parts of gpu_check.py that need only the runner."""

import asyncio
import random
import statistics
import time
from collections import Counter

from subject import DEVICE, ON_GPU, engine_of  # first, since it sets up Triton

# isort: split
import numpy as np
import torch
import transformers

from headrace.messages import Sampling
from headrace_worker.engine.backends.cuda import graphs
from headrace_worker.engine.backends.cuda.llama import Llama
from headrace_worker.engine.backends.cuda.load import prove
from headrace_worker.engine.backends.cuda.runner import CHECK_TOKENS, CudaRunner
from headrace_worker.engine.backends.cuda.weights import Weights
from headrace_worker.engine.backends.torch.device import precision
from headrace_worker.engine.interface import Generation
from headrace_worker.engine.paged.runner import PAGE, Span
from headrace_worker.engine.sampling.draw import Draw
from rig.gpu import RandomTensors, config_of, shape_of

# Sequences and the context of each; no sequences stands for one prompt of that length.
_STEPS = [(1, 1024), (1, 16_384), (8, 1024), (32, 1024), (128, 1024), (256, 1024), (0, 256), (0, 2048), (0, 8192)]
STEPS = _STEPS if ON_GPU else [(1, 40), (2, 20), (0, 20)]
USERS, PROMPT, OUTPUT = ((1, 32, 256), 256, 128) if ON_GPU else ((1, 2), 3, 3)


def against_transformers(name):
    """Two layers of the shape, as a prompt and then decoded."""
    changes = {"num_hidden_layers": min(config_of(name).num_hidden_layers, 2)}
    shape, tensors, dtype = shape_of(name, **changes), RandomTensors(name), precision(DEVICE)
    tokens = random.Random(0).choices(range(shape.vocab_size), k=300 if ON_GPU else 20)
    runner = CudaRunner(Llama(shape, Weights(shape, tensors, dtype, DEVICE), CHECK_TOKENS, CHECK_TOKENS), 1)
    runner.allocate(0)
    runner.launch([Span(0, tokens[:-1], 0, pages := range(CHECK_TOKENS // PAGE - 2), 0)])
    found = runner.launch([Span(0, tokens[-1:], len(tokens) - 1, pages, 1)]).logits(0)

    @torch.inference_mode()
    def theirs(dtype):
        with DEVICE:
            model = transformers.AutoModelForCausalLM.from_config(config_of(name, **changes), dtype=dtype)
            for key, weight in model.named_parameters():
                weight.copy_(tensors.read(key.removeprefix("model."), *weight.shape))
            return model(torch.tensor([tokens]), logits_to_keep=1).logits[0, 0].float().cpu().numpy()

    exact = theirs(torch.float32)
    ours, usual = (np.linalg.norm(it - exact) / np.linalg.norm(exact) for it in (found, theirs(torch.bfloat16)))
    print(f"The logits differ from transformers' in float32 by {ours:.2g}, and its own in bfloat16 by {usual:.2g}.")
    assert ours <= 2 * usual, "that is too much"


def same_bits(runner):
    fingerprint, *reasons = prove(runner)
    methods = Counter(str(method or "cuBLASLt") for method in runner.model.methods.values())
    print("Products:", ", ".join(f"{name} for {kinds}" for name, kinds in methods.most_common()) or "plain")
    print(f"The path is {runner.name}, and its fingerprint {fingerprint or 'none'}.")
    assert not any(reasons), "; ".join(filter(None, reasons))


def long_context(runner):
    """The checks at load stay within two segments of the attention. This has twenty."""
    length = 5000 if ON_GPU else 40
    tokens, pages = random.Random(0).choices(range(runner.model.vocab_size), k=length), list(range(length // PAGE + 1))

    def read(chunk):
        for start in range(0, length, chunk):
            step = runner.launch([Span(0, tokens[start : start + chunk], start, pages, 1)])
        return step.logits(0).copy()

    def decode(beside):
        others = [Span(row, [1], 0, [len(pages)], 0) for row in range(1, beside + 1)]
        return runner.launch([*others, Span(0, tokens[-1:], length - 1, pages, 1)]).logits(0).copy()

    expected = read(runner.step_tokens)
    found = {"in other chunks": read(length // 7)} | {f"decoded beside {it}": decode(it) for it in (0, 15, 16)}
    for case, logits in found.items():
        print(f"After {length:,} tokens, {(logits != expected).sum()} logits differ {case}.")
    assert all(np.array_equal(logits, expected) for logits in found.values()), "none should"


def step_times(name, runner):
    shape, (bandwidth, flops) = shape_of(name), _limits()
    width, layers = shape.heads * shape.head_dim, len(shape.windows)
    inner = layers * shape.hidden * (2 * width + 2 * shape.kv_heads * shape.head_dim + 3 * shape.intermediate)
    head = shape.hidden * shape.vocab_size

    def limit(sequences, context):
        if sequences:
            weights = max(2 * (inner + head) / bandwidth, 2 * (inner + head) * sequences / flops)
            return weights + sequences * context * runner.page_bytes / PAGE / bandwidth
        return max(2 * (inner + head) / bandwidth, (2 * inner * context + 2 * layers * width * context**2) / flops)

    def seconds(sequences, context):
        each = -(-context // PAGE)
        if max(sequences, 1) * each > runner.pages:
            return float("nan")
        tables = random.sample(range(runner.pages), max(sequences, 1) * each)
        steps = [[Span(row, [1], context - 1, tables[row * each :][:each], 1) for row in range(sequences)]]
        if not sequences:  # in chunks, as the scheduler would
            starts = range(0, context, runner.step_tokens)
            steps = [[Span(0, [1] * min(runner.step_tokens, context - at), at, tables, 1)] for at in starts]
        draws, times = [(row, Draw(row, 0.7), row) for row in range(sequences or 1)], []
        for _ in range(5 if ON_GPU else 1):
            start, before = time.perf_counter(), None
            for spans in steps * (repeats := 8 if ON_GPU and sequences else 1):  # with one in flight, as it serves
                step = runner.launch(spans)
                if before:
                    before.collect()
                step.sample(draws)
                before = step
            step.collect()
            times.append((time.perf_counter() - start) / repeats)
        return statistics.median(times)

    for pool in runner.model.attention.pools:
        pool.normal_()
    print("Milliseconds a step, with the draw. Decodes are sequences x context; nan does not fit in memory.\n")
    limits = f"the limit, at {bandwidth / 1e12:.2g} TB/s and {flops / 1e12:.3g} TFLOP/s"
    table(
        [f"{count}x{context:,}" if count else f"prompt of {context:,}" for count, context in STEPS],
        {
            row: [f"{1000 * of(*step):.2f}" for step in STEPS]
            for row, of in {"Headrace": seconds, limits: limit}.items()
        },
    )


def engine_rates(name, runner):
    """Output tokens a second with no stack around the engine. This closes the runner."""
    engine = engine_of(name, runner)

    async def user():
        for _ in range(2):
            prompt = random.choices(range(engine.card.vocab_size), k=PROMPT)
            sampling = Sampling(max_tokens=OUTPUT, temperature=0.7, ignore_eos=True)
            async for _ in engine.generate(Generation(prompt, sampling, is_streamed=lambda: False)):
                pass

    async def rate(users):
        start = time.perf_counter()
        await asyncio.gather(*(user() for _ in range(users)))
        return 2 * users * OUTPUT / (time.perf_counter() - start)

    try:
        return [asyncio.run(rate(users)) for users in USERS]
    finally:
        engine.close()


def table(columns, rows):
    print("| |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    for name, cells in rows.items():
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def _limits():
    """Bytes and floating-point operations a second, as torch reaches them."""

    def seconds(work):
        if ON_GPU:
            return graphs.seconds_of(work)
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    side = 8192 if ON_GPU else 256
    numbers = torch.randn(4, side, side, dtype=precision(DEVICE), device=DEVICE)
    copy = torch.empty_like(numbers)
    bandwidth = 2 * numbers.nbytes / seconds(lambda: torch.neg(numbers, out=copy))
    return bandwidth, 2 * side**3 / seconds(lambda: torch.mm(numbers[0], numbers[1].T, out=copy[0]))
